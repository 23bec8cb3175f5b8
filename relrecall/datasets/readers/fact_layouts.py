"""The fields of a fact and of a template, and how the public layouts give them.

Keys that mean something in one layout alone, such as zsRE's `src`, are no synonyms: other tables use them otherwise.
"""

import re
from collections.abc import Mapping
from typing import Any

from relrecall.datasets.readers.rows import Row, is_blank, whole_number
from relrecall.datasets.readers.schema import Schema
from relrecall.errors import RelrecallError

MAPPABLE = ("subject", "object", "relation", "prompt", "template", "subject_offset", "other_objects")
TRUE_OBJECTS = ("ground_truth", "answers", "target_true")  # never an edit's new target, or a model's answer
_ANSWER_PLACES = ("correct", "answer_idx")  # among BEAR's answer_options
_LAYOUT_KEYS = (
    *TRUE_OBJECTS,
    "requested_rewrite",
    "src",
    "sub",
    "pred",
    "predicate_id",
    "answer_options",
    *_ANSWER_PLACES,
)
_NO_GROUND_TRUTH = "<|endoftext|>"  # EasyEdit's placeholder
_ENTITY_ID = re.compile(r"/[mg]/\w+|Q\d+")  # Freebase's or Wikidata's


def _derived_fields(row: Row) -> dict[str, Any]:
    cells = row.cells
    if "requested_rewrite" in cells and not is_blank(cells["requested_rewrite"]):
        return _from_counterfact(cells["requested_rewrite"])
    _require_names(row)
    fields: dict[str, Any] = {}
    if "subject" not in cells and "sub" in cells:
        fields["subject"] = cells["sub"]
    if "object" not in cells:
        fields |= _true_object(row)
    is_zsre = "src" in cells and "answers" in cells and "object" not in cells
    if "prompt" not in cells and is_zsre:
        fields["prompt"] = cells["src"]
    elif "prompt" not in cells and "relation" not in cells:  # LAMA's, or else one relation to a file
        named = cells.get("predicate_id") or (cells.get("pred") if "sub" in cells else None)
        fields["relation"] = named or (row.file and row.file.stem)
    return fields


def _require_names(row: Row) -> None:
    """LAMA's `sub` and `obj` are names in its ConceptNet part, and ids in Google-RE."""
    record = row.record if isinstance(row.record, Mapping) else {}
    unlabelled = [key for key in ("sub", "obj") if f"{key}_label" not in record]
    if len(unlabelled) == 1 and _ENTITY_ID.fullmatch(str(record.get(unlabelled[0]))):
        raise RelrecallError(f"{unlabelled[0]}_label is missing, and an id is no name. Add it.")


def _true_object(row: Row) -> dict[str, Any]:
    for key in _ANSWER_PLACES:
        if "answer_options" in row.cells and key in row.cells:
            options, place = row.texts("answer_options"), whole_number(row.cells[key], key)
            return {"object": options[place] if place < len(options) else None}
    for key in TRUE_OBJECTS:
        if key in row.cells:
            return {"object": [text for text in row.texts(key) if text != _NO_GROUND_TRUTH]}
    return {}


def _from_counterfact(rewrite: Any) -> dict[str, Any]:
    if isinstance(rewrite, list) and len(rewrite) == 1:
        (rewrite,) = rewrite
    if not isinstance(rewrite, Mapping):
        raise RelrecallError(
            "requested_rewrite must hold one fact, as a record. Use the file as it was published."
        )
    true_target = rewrite.get("target_true")
    object_ = true_target.get("str") if isinstance(true_target, Mapping) else true_target
    fields = {name: rewrite.get(name) for name in ("subject", "prompt", "template", "subject_offset")}
    return fields | {"object": object_, "relation": rewrite.get("relation_id")}


TEMPLATE_SCHEMA = Schema(
    {"relation": ("label", "rel", "predicate", "relation_id"), "template": ("templates", "pattern")},
    required=("relation", "template"),
    alternatives=(("template",),),
)
SCHEMA = Schema(
    {
        "subject": ("head", "subj", "sub_label"),
        "object": ("tail", "obj", "obj_label", "attribute", "answer", "target"),
        **TEMPLATE_SCHEMA.synonyms,
        **dict.fromkeys(
            ("prompt", "subject_offset", "space_before_object", "other_objects", *_LAYOUT_KEYS), ()
        ),
    },
    required=("subject", "object"),
    other_headers=(
        ("sub", "object"),
        ("subject", "answer_options"),
        *(("subject", key) for key in TRUE_OBJECTS),
    ),
    derive=_derived_fields,
    families=(
        "those of LAMA, ParaRel, mParaRel, BEAR, Hernandez et al.'s relations, ROME, CounterFact, EasyEdit and zsRE"
    ),
)
