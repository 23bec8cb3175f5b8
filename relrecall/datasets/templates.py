"""Templates, which turn a subject into a prompt. They are kept as "[X] was born in"."""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from relrecall.datasets.readers.rows import Row, Schema, convert_rows
from relrecall.datasets.readers.sources import read_rows
from relrecall.errors import RelrecallError
from relrecall.spans import Span

Templates = dict[str, list[str]]  # by relation, the base template first
SCHEMA = Schema(
    {"relation": ("label", "rel", "predicate", "relation_id"), "template": ("templates", "pattern")},
    required=("relation", "template"),
)


def fill(template: str, subject: str) -> tuple[str, Span]:
    """The prompt, and where the subject stands in it."""
    before, after = template.split("[X]")
    return before + subject + after, (len(before), len(before) + len(subject))


def parse_template(text: str) -> str:
    """Any accepted spelling, with the subject marked as [X] and the object cut off."""
    template = text if "[X]" in text else text.replace("{}", "[X]", 1)
    template = template.replace("{}", "[Y]").replace("[MASK]", "[Y]")
    before, _, after = template.partition("[Y]")
    if template.count("[X]") != 1 or "[X]" not in before or re.search(r"\w", after):
        raise RelrecallError(
            f"the template {text!r} must hold the subject once, as [X] or {{}}, and end at the object, "
            "as in '[X] was born in [Y].'"
        )
    require_open_end(before.partition("[X]")[2], text)
    return before.rstrip()


def require_open_end(ending: str, text: str) -> None:
    """A full stop or an unknown placeholder would be run as part of the prompt."""
    if re.search(r"(\.|__|\{\w*\}|\[\w+\]|<mask>)\s*$", ending):
        raise RelrecallError(
            f"{text!r} must end at the object. Cut it there, or in a template write the object as [Y]."
        )


def templates_in(row: Row, *, required: bool) -> list[str]:
    """A row's template, or its list of them."""
    cell = row.cells.get("template")
    cells = cell if isinstance(cell, list | tuple | np.ndarray) else [cell]
    texts = [Row(row.where, {"template": value}).text("template", required=required) for value in cells]
    return [parse_template(text) for text in texts if text]


def read_templates(source: Any, encoding: str | None) -> Templates:
    if isinstance(source, str | os.PathLike) and not os.path.exists(os.path.expanduser(source)):
        raise RelrecallError(f"No templates file {source}. Give a table with relation and template columns.")
    if isinstance(source, Mapping):
        source = [{"relation": relation, "template": forms} for relation, forms in source.items()]
    rows, _ = convert_rows(
        read_rows(source, SCHEMA, encoding),
        lambda row: (row.text("relation"), templates_in(row, required=True)),
        skip_bad_rows=False,
    )
    templates: Templates = {}
    for relation, forms in rows:
        templates.setdefault(relation, []).extend(forms)
    return templates
