"""Build the manual as a site: `python docs/site/build.py FOLDER`. A broken link or anchor fails the build.

The Markdown is written to be read in the repository. So it is first copied, with the README and the glossary, and
the reference of Python and of the commands is generated beside it.
"""

import contextlib
import io
import os
import posixpath
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from sphinx.cmd.build import build_main

import relrecall as rr
from relrecall.cli.running import QUESTIONS, parse

ROOT = Path(__file__).resolve().parents[2]
BORROWED = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "relrecall/views/glossary.md": "glossary.md",
}
CONTENTS = {
    "Start": ("tutorial", "questions"),
    "Guides": ("extending", "data", "prompts", "models", "edits", "reference", "scaling"),
    "Methods": (
        "methods",
        "recall-methods",
        "tracing-methods",
        "probing-methods",
        "comparing-methods",
        "rewriting",
        "relations",
    ),
    "Measurements": ("recall-results", "tracing-results", "probing-results", "benchmarks"),
    "Reference": ("api/index", "commands", "glossary", "architecture", "changelog"),
}
API_PAGES = {  # by the parts of the package that define their names
    "Models and edits": ("models", "network", "self_check"),
    "Your own experiment": ("experiments",),
    "Examples and facts": ("datasets",),
    "Knowledge": ("knowledge_scores",),
    "Following a fact": ("flow",),
    "Traces": ("tracing",),
    "Probes": ("probing",),
    "Linear maps": ("linear_maps",),
    "Where a relation is held": ("relations",),
    "Rewriting": ("rewriting",),
    "Comparisons": ("comparing",),
    "Results and files": ("results", "saved", "runs", "errors"),
    "Blocks of a page": ("views",),
}
CODE_OR_LINK = re.compile(
    r"```.*?```|`[^`]*`|\[(?P<text>[^\]]*)\]\((?P<path>[^)#:]+)(?P<anchor>#[^)]*)?\)", re.DOTALL
)


def build(site: Path) -> int:
    """Write the site, and return Sphinx's exit status."""
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        gather(source)
        options = ["--fail-on-warning", "--quiet", "--doctree-dir", f"{scratch}/doctrees"]
        return build_main([*options, "--conf-dir", str(ROOT / "docs/site"), str(source), str(site)])


def gather(source: Path) -> None:
    shutil.copytree(ROOT / "docs", source, ignore=shutil.ignore_patterns("site"))
    written = BORROWED | {f"docs/{page.name}": page.name for page in source.glob("*.md")}
    pages = {name: relinked(path) for path, name in written.items()}
    for caption, names in CONTENTS.items():
        pages["index.md"] += "\n".join(
            ["\n```{toctree}", ":hidden:", f":caption: {caption}", *names, "```\n"]
        )
    pages |= api_pages() | {"commands.md": "\n\n".join(commands())}
    (source / "api").mkdir()
    for name, text in pages.items():
        (source / name).write_text(text, "utf-8")


def relinked(page: str) -> str:
    """Return a page with its links as the site needs them. Those to the repository's other files become text."""

    def relink(match: re.Match[str]) -> str:
        if not match["path"]:
            return match[0]
        path = posixpath.normpath(posixpath.join(posixpath.dirname(page), match["path"]))
        if path not in BORROWED and not path.startswith("docs/") and (ROOT / path).exists():
            return match["text"]
        return f"[{match['text']}]({BORROWED.get(path, path.removeprefix('docs/'))}{match['anchor'] or ''})"

    return CODE_OR_LINK.sub(relink, (ROOT / page).read_text("utf-8"))


def api_pages() -> dict[str, str]:
    """Return the pages that document every public name, as `help` does after the package is imported."""
    page_of = {part: f"api/{parts[0]}.rst" for parts in API_PAGES.values() for part in parts}
    pages = {page_of[parts[0]]: f"API: {title.lower()}\n{'=' * 40}\n" for title, parts in API_PAGES.items()}
    contents = "\n".join(page.removeprefix("api/") for page in pages)
    for module in (rr, rr.blocks):
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):  # functions first
            public = getattr(module, name)
            directive = "autoclass" if isinstance(public, type) else "autofunction"
            pages[page_of[public.__module__.split(".")[1]]] += (
                f"\n.. {directive}:: {module.__name__}.{name}\n"
            )
    lead = "After `import relrecall as rr`, each name is an attribute of `rr`, and each block of `rr.blocks`."
    return pages | {"api/index.md": f"# Python\n\n{lead}\n\n```{{toctree}}\n:maxdepth: 2\n{contents}\n```\n"}


def commands() -> Iterator[str]:
    yield "# Commands"
    yield "This is each command's `--help`. [Results and commands](reference.md#commands) has examples."
    for question, names in QUESTIONS.items():
        yield f"## {question}"
        for name in names:
            with (
                mock.patch.dict(os.environ, COLUMNS="88", NO_COLOR="1"),
                contextlib.redirect_stdout(io.StringIO()) as printed,
                contextlib.suppress(SystemExit),
            ):
                parse([name, "--help"])
            yield f"### relrecall {name}\n\n```text\n{printed.getvalue()}```"


if __name__ == "__main__":
    (folder,) = sys.argv[1:]
    sys.exit(build(Path(folder)))
