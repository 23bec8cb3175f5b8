"""Build the manual as a site: `python docs/site/build.py FOLDER`. A broken link or anchor fails the build.

The Markdown is written to be read in the repository. So it is first copied, with the pages in `BORROWED`, and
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
    "analyses/README.md": "tables.md",
}
TABLES = "analyses/results"  # copied too, as downloads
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
    "Measurements": ("results", "tables", "benchmarks"),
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
FORMULAS = {  # the section that defines each public name's numbers
    "methods.md#intervals": ("interval",),
    "edits.md#edits": (
        "Replace",
        "Ablate",
        "Steer",
        "ScaleHeads",
        "ScaleAttention",
        "BlockAttention",
        "AddLowRank",
        "Hook",
    ),
    "edits.md#questions": ("ask",),
    "recall-methods.md#what-a-model-knows": ("knowledge",),
    "recall-methods.md#the-logit-lens": ("logit_lens", "lens_map"),
    "recall-methods.md#knockout": ("knockout",),
    "recall-methods.md#direct-effects": ("direct_effects",),
    "recall-methods.md#dissections": ("dissect",),
    "recall-methods.md#why-is-a-fact-wrong": ("diagnose",),
    "recall-methods.md#circuits": ("circuit",),
    "recall-methods.md#inside-a-head": ("head",),
    "recall-methods.md#linear-relational-embeddings": ("fit_lre", "evaluate_lre"),
    "tracing-methods.md#causal-tracing": ("trace",),
    "tracing-methods.md#many-facts": ("trace_facts",),
    "tracing-methods.md#similarity": ("similarity",),
    "tracing-methods.md#the-consistency-study": ("consistency", "choose_metric"),
    "tracing-methods.md#repair": ("repair",),
    "probing-methods.md#features": ("extract",),
    "probing-methods.md#episodes-and-probes": ("few_shot", "few_shot_grid", "score_relations"),
    "probing-methods.md#the-six-probes": ("fit_probe", "ProbeClassifier"),
    "probing-methods.md#headscore-and-tokenscore": ("Explanation",),
    "probing-methods.md#interventions": ("ablate_heads", "probe_against_model", "faithfulness"),
    "probing-methods.md#correlates-of-precision": ("correlates",),
    "probing-methods.md#lexical-cues": ("lexical_cues",),
    "probing-methods.md#scans": ("Scan",),
    "comparing-methods.md#context-against-memory": ("conflict",),
    "comparing-methods.md#comparing-results": ("compare",),
    "rewriting.md": ("rewrite", "rewrite_layers", "score_edit"),
    "relations.md": ("transplant", "neurons"),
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
    shutil.copytree(ROOT / TABLES, source / TABLES)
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
        is_copied = path in BORROWED or path.startswith(("docs/", TABLES))
        if (ROOT / path).is_dir() or (not is_copied and (ROOT / path).exists()):
            return match["text"]
        return f"[{match['text']}]({BORROWED.get(path, path.removeprefix('docs/'))}{match['anchor'] or ''})"

    return CODE_OR_LINK.sub(relink, (ROOT / page).read_text("utf-8"))


def api_pages() -> dict[str, str]:
    """Return the pages that document every public name, as `help` does after the package is imported."""
    page_of = {part: f"api/{parts[0]}.md" for parts in API_PAGES.values() for part in parts}
    pages = {page_of[parts[0]]: f"# API: {title.lower()}\n" for title, parts in API_PAGES.items()}
    contents = "\n".join(page.removeprefix("api/") for page in pages)
    formula_of = {getattr(rr, name): section for section, names in FORMULAS.items() for name in names}
    for module in (rr, rr.blocks):
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):  # functions first
            public = getattr(module, name)
            directive = "autoclass" if isinstance(public, type) else "autofunction"
            entry = f"\n```{{eval-rst}}\n.. {directive}:: {module.__name__}.{name}\n```\n"
            if public in formula_of:
                entry += f"\nThe manual has [the formula and limits of `{name}`](../{formula_of[public]}).\n"
            pages[page_of[public.__module__.split(".")[1]]] += entry
    lead = "After `import relrecall as rr`, each name is an attribute of `rr`, and each block of `rr.blocks`."
    return pages | {"api/index.md": f"# Python\n\n{lead}\n\n```{{toctree}}\n:maxdepth: 2\n{contents}\n```\n"}


def commands() -> Iterator[str]:
    yield "# Commands"
    yield "This is each command's `--help`. [Files and commands](reference.md#commands) has examples."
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
