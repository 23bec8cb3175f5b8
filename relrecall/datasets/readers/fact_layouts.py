"""The fields of a fact and of a template, and how the public layouts give them.

Keys that mean something in one layout alone, such as zsRE's `src`, are no synonyms: other tables use them otherwise.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from relrecall.datasets.readers.rows import Row, whole_number
from relrecall.datasets.readers.schema import Schema
from relrecall.errors import RelrecallError

_OPTIONAL = (
    *("prompt", "subject_offset", "other_objects", "space_before_object", "candidates", "aliases"),
    *("context", "rival", "spans", "paraphrases", "neighbours"),
)
SPAN_COLUMN = "spans."  # followed by a span's name
MAPPABLE = ("subject", "object", "relation", "template", *_OPTIONAL)
TRUE_OBJECTS = ("ground_truth", "answers", "target_true")  # never an edit's new target, or a model's answer
_ANSWER_PLACES = ("correct", "answer_idx")  # among BEAR's answer_options
_LAYOUT_KEYS = (
    *TRUE_OBJECTS,
    "requested_rewrite",
    "target_new",
    "alt",
    "question",
    "src",
    "sub",
    "pred",
    "predicate_id",
    "answer_options",
    *_ANSWER_PLACES,
)
_LOCALITY_FIELDS = {"locality": (), "locality_prompt": ("loc",), "locality_ground_truth": ("loc_ans",)}
_ANSWER_WORDS = ("answer", "object", "target")
_NO_GROUND_TRUTH = "<|endoftext|>"  # EasyEdit's placeholder
_ENTITY_ID = re.compile(r"/[mg]/\w+|Q\d+")  # Freebase's or Wikidata's


def _derived_fields(row: Row) -> dict[str, Any]:
    cells = row.cells
    fields: dict[str, Any] = {}
    if "paraphrase" in cells and "paraphrases" not in cells:
        fields["paraphrases"] = row.values("paraphrase")  # as a list, so that no text is split
    if edits := row.values("requested_rewrite"):
        return fields | _from_counterfact(edits)
    _require_names(row)
    if "subject" not in cells and "sub" in cells:
        fields["subject"] = cells["sub"]
    if "object" not in cells:
        fields |= _true_object(row)
    is_zsre = "src" in cells and "answers" in cells and "object" not in cells
    if "prompt" not in cells and is_zsre:
        fields |= {"prompt": cells["src"], "target_new": cells.get("alt")}
    elif "prompt" not in cells and "relation" not in cells:
        lamas_relation = cells.get("predicate_id") or (cells.get("pred") if "sub" in cells else None)
        if lamas_relation:
            fields["relation"] = lamas_relation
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
            return {"object": [value for value in row.values(key) if str(value).strip() != _NO_GROUND_TRUTH]}
    return {}


def _from_counterfact(edits: Sequence[Any]) -> dict[str, Any]:
    rewrite = edits[0]
    if len(edits) > 1 or not isinstance(rewrite, Mapping):
        raise RelrecallError(
            "requested_rewrite must hold records, not text. Save the file as JSON or Parquet."
        )
    fields = {
        name: rewrite.get(name) for name in ("subject", "prompt", "template", "subject_offset", "target_new")
    }
    return fields | {"object": rewrite.get("target_true"), "relation": rewrite.get("relation_id")}


TEMPLATE_SCHEMA = Schema(
    {"relation": ("label", "rel", "predicate", "relation_id"), "template": ("templates", "pattern")},
    required=("relation", "template"),
    rare_synonyms={"relation": ("prop", "property")},
    alternatives=(("template",),),
)
SCHEMA = Schema(
    {
        "subject": ("head", "subj", "sub_label"),
        "object": ("tail", "obj", "obj_label", "attribute", "answer", "target"),
        **TEMPLATE_SCHEMA.synonyms,
        **dict.fromkeys((*_OPTIONAL, *_LAYOUT_KEYS), ()),
        **_LOCALITY_FIELDS,
        "paraphrase": (),
        "paraphrases": ("paraphrase_prompts",),
        "neighbours": ("neighbors", "neighborhood_prompts", "neighbourhood_prompts"),
    },
    required=("subject", "object"),
    rare_synonyms={
        "object": (
            "ans",
            *(f"{kind}_{word}" for kind in ("right", "true", "correct", "gold") for word in _ANSWER_WORDS),
        ),
        "prompt": ("messages",),
        "context": ("passage",),
        "paraphrase": ("rephrase", "rephrase_prompt"),
        "rival": tuple(
            f"{kind}_{word}"
            for kind in ("wrong", "false", "incorrect", "fake", "counterfactual")
            for word in _ANSWER_WORDS
        ),
        "candidates": ("candidate_ans", "candidate_answers"),
        **TEMPLATE_SCHEMA.rare_synonyms,
    },
    repeated="requested_rewrite",
    unshared=("paraphrase", "paraphrases", "neighbours", *_LOCALITY_FIELDS),
    open_prefix=SPAN_COLUMN,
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
