"""Templates, which turn a subject into a prompt.

They are kept as "[X] was born in", where a space follows a word. Any other spacing is kept with the object's
slot, as in "[X] est la capitale de l'[Y]".
"""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import regex

from relrecall.datasets.readers.fact_layouts import TEMPLATE_SCHEMA
from relrecall.datasets.readers.json_files import templates_by_relation
from relrecall.datasets.readers.rows import Row, convert_rows
from relrecall.datasets.readers.slots import PRINTF_SLOT, respelt
from relrecall.datasets.readers.sources import read_rows, require_one_version
from relrecall.datasets.records import choose_relations
from relrecall.errors import RelrecallError, warn
from relrecall.extents import Extent

Templates = dict[str, list[str]]  # as written, by relation, the base template first
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
# "$5" and ".NET" are words too, but not "'s" or "-based".
_OPENS_A_WORD = regex.compile(rf"(?!['\u2019]s(\s|$)|-\p{{L}})[^\w\s]*(?![{_UNSPACED}])\w")
_ENDS_A_WORD = regex.compile(rf"""(?<![\s\p{{Ps}}\p{{Pi}}$/>\-{_UNSPACED}]|\s["'])\Z""")
_ENDS_BEFORE_A_SPACE = regex.compile(rf"(?![{_UNSPACED}ー])\w( ?[,:;?!)])*\Z")
_ANY_SLOT = re.compile(
    r"(?<![A-Za-z0-9_^}])\{\w*\}"  # but not LaTeX's x^{2}
    r"|\[[A-Z][A-Z0-9_;:]*\]|<[A-Z][A-Z0-9_]*>|(?i:[\[<](subject|object|entity|mask|blank)[\]>])"
    f"|{PRINTF_SLOT}"
)
_FINAL_SLOT = re.compile(r"(\[Y\]|\[MASK\]|\{\}|<mask>|(?<![A-Za-z0-9_])_{2,})(?=\W*\Z)")


def fill(template: str, subject: str) -> tuple[str, Extent]:
    """The prompt, and where the subject stands in it."""
    before, after = template.split("[X]")
    if after.endswith("[Y]"):
        after = after.removesuffix("[Y]").rstrip()
    return before + subject + after, (len(before), len(before) + len(subject))


def spaced(prompt: str, answer: str) -> str:
    """The answer, with the space that would stand before it after `prompt`."""
    return f" {answer}" if _OPENS_A_WORD.match(answer) and _ENDS_A_WORD.search(prompt[-2:]) else answer


def spaced_in(template: str, prompt: str, name: str) -> str:
    """The object `name`, with the space that a stored `template` puts before it. `prompt` is that template, filled."""
    if template.endswith("[Y]"):
        return f" {name}" if template.endswith(" [Y]") else name
    return f" {name}" if _ENDS_BEFORE_A_SPACE.search(template) else spaced(prompt, name)


def with_spacing(opening: str, has_space: bool | None) -> str:
    """The stored form of a template that runs up to its object. None means that its spacing was not given."""
    if has_space is None or (has_space and _ENDS_BEFORE_A_SPACE.search(opening)):
        return opening
    return f"{opening} [Y]" if has_space else f"{opening}[Y]"


def parse_template(text: str) -> str:
    """The stored form of a template in any accepted spelling."""
    opening, has_space = split_template(text)
    warn_of_unfilled_slots([opening.replace("[X]", "…")])
    return with_spacing(opening, has_space)


def split_template(text: str) -> tuple[str, bool | None]:
    """A template up to its object, with the subject as [X], and whether a space follows if it says so."""
    template = _with_named_slots(text)
    opening, has_space = cut_at_object(template)
    if opening.count("[X]") != 1 or runs_past_object(text):
        raise RelrecallError(
            f"the template {text!r} must hold the subject once, as [X], {{}} or %s, and end at the object, "
            "as in '[X] was born in [Y].'"
        )
    require_open_end(opening.partition("[X]")[2], text)
    return opening, has_space


def cut_at_object(text: str) -> tuple[str, bool | None]:
    """The text before a final slot or mask, and whether a space stood before that. None means there is no slot."""
    slot = _FINAL_SLOT.search(text)
    if slot is None:
        return text.rstrip(), None
    opening = text[: slot.start()]
    return opening.rstrip(), opening[-1:].isspace()


def runs_past_object(text: str) -> bool:
    """Whether words follow the object. A causal model would not have seen them when it answers."""
    return bool(re.search(r"\w", _with_named_slots(text).partition("[Y]")[2]))


def require_open_end(ending: str, text: str) -> None:
    """A full stop or an unknown placeholder would be run as part of the prompt."""
    if re.search(r"(\.|__|\{\w*\}|\[\w+\]|<mask>)\s*$", ending):
        raise RelrecallError(
            f"{text!r} must end at the object. Cut it there, or in a template write the object as [Y]."
        )


def warn_of_unfilled_slots(texts: Iterable[str]) -> None:
    """Warn once if typed prompts still hold a slot."""
    if found := [(slots[0], text) for text in texts if (slots := slots_in(text))]:
        slot, text = found[0]
        others = f" and in {len(found) - 1} more" if len(found) > 1 else ""
        warn(
            f"Nothing fills {slot} in {text!r}{others}, so the model reads it as it stands. "
            "Write its text in, unless that is meant."
        )


def slots_in(text: str, names: Iterable[str] = ()) -> list[str]:
    """What looks like a placeholder in a text. `names`, such as the film [REC], may stand in it as they are."""
    for name in names:
        text = text.replace(name, " ") if _ANY_SLOT.search(name) else text
    return [slot[0] for slot in _ANY_SLOT.finditer(text)]


def templates_in(row: Row) -> list[str]:
    """A row's template, or its list of them. Each is sound, or runs past its object and is left out later."""
    texts = row.texts("template")
    for text in texts:
        if not runs_past_object(text):
            split_template(text)
    return texts


def read_templates(
    source: Any,
    relations: Collection[str],
    wanted: Collection[str],
    encoding: str | None,
    skip_bad_rows: bool,
) -> tuple[Templates, tuple[str, ...]]:
    """What `templates=` gives for facts of some `relations`, and the messages of the rows skipped."""
    listed = [source] if isinstance(source, str) else source
    if isinstance(listed, list | tuple) and listed and all(map(_is_template, listed)):
        source = dict.fromkeys(wanted, listed)
        if len(wanted) > 1:
            warn(
                f"{len(wanted)} relations are asked in the same template, so their prompts do not say which is "
                "meant. Give a dict of templates by relation, or choose one with relations=."
            )
    if isinstance(source, str | os.PathLike) and not os.path.exists(os.path.expanduser(source)):
        raise RelrecallError(
            f"No templates file {source}. Give a table with relation and template columns, or a template such as "
            "'[X] was born in [Y].'"
        )
    if isinstance(source, Mapping):
        source = templates_by_relation(source) or [
            {"relation": relation, "template": forms} for relation, forms in source.items()
        ]
    return gather_templates(read_rows(source, TEMPLATE_SCHEMA, encoding), relations, wanted, skip_bad_rows)


def gather_templates(
    rows: Sequence[Row], relations: Collection[str], wanted: Collection[str], skip_bad_rows: bool
) -> tuple[Templates, tuple[str, ...]]:
    """Only those of the `wanted` relations are checked, as the rest are passed over."""

    def read(row: Row) -> tuple[str, list[str]]:
        relation = (
            row.text("relation") if "relation" in row.cells else _relation_by_name(row, relations, wanted)
        )
        if not row.texts("template"):
            raise RelrecallError("the template is missing.")
        return relation, templates_in(row) if relation in wanted else row.texts("template")

    require_one_version(rows)
    pairs, skipped = convert_rows(rows, read, skip_bad_rows)
    templates: Templates = {}
    for relation, forms in pairs:
        templates.setdefault(relation, []).extend(forms)
    if not any(relation in relations for relation in templates):
        choose_relations(relations, list(templates))  # for its error
    return templates, skipped


def _relation_by_name(row: Row, relations: Collection[str], wanted: Collection[str]) -> str:
    """The relation that the file's name holds, as "P17_patterns" does; or else its folder, or the only one."""
    stem = row.file.stem if row.file else ""
    named = [name for name in relations if re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", stem, re.I)]
    if named:
        return max(named, key=len)
    if other_property := re.search(r"(?<![^\W_])P\d+", stem):
        return other_property[0]
    if row.file and row.file.parent.name in relations:
        return row.file.parent.name
    if len(wanted) != 1:
        raise RelrecallError(
            f"a table of templates with no relation column fits facts of one relation, and these have "
            f"{len(wanted)}. Say which relation each is for, or choose one with relations=."
        )
    return next(iter(wanted))


def _is_template(value: Any) -> bool:
    return isinstance(value, str) and "[X]" in _with_named_slots(value) and not os.path.exists(value)


def _with_named_slots(text: str) -> str:
    text = respelt(text)
    template = text if "[X]" in text else text.replace("{}", "[X]", 1)
    return template.replace("{}", "[Y]").replace("[MASK]", "[Y]")
