"""Loading facts with their templates, and counting all that is left out on the way."""

import contextlib
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from relrecall.datasets.fact_checks import require_filled_slots, warn_of_doubts
from relrecall.datasets.fact_rows import (
    Gathered,
    gather_facts,
    pooled_over_contexts,
    with_questions_as_prompts,
    with_relations_of_files,
)
from relrecall.datasets.facts import (
    Fact,
    Facts,
    bare,
    base_prompt,
    commonest_objects,
    require_spans,
    with_omissions,
    without_repeats,
)
from relrecall.datasets.named_facts import NAMED_FACTS, hernandez, ortu, pararel
from relrecall.datasets.readers.fact_layouts import MAPPABLE, SCHEMA, TEMPLATE_SCHEMA
from relrecall.datasets.readers.rows import Row
from relrecall.datasets.readers.schema import Schema, UnknownLayout
from relrecall.datasets.readers.sources import (
    is_collection,
    pass_over,
    read_rows,
    read_source,
    require_one_version,
    source_record,
)
from relrecall.datasets.records import choose_relations, sample_per_relation
from relrecall.datasets.templates import (
    gather_templates,
    read_templates,
    runs_past_object,
    split_template,
    with_spacing,
)
from relrecall.errors import RelrecallError, keeps_warnings, warn
from relrecall.options import documented
from relrecall.options.general import ChoosingOptions, FactOptions, ReadingOptions
from relrecall.plurals import counted

FactsLike: TypeAlias = Facts | Fact | str | os.PathLike[str] | pd.DataFrame | Iterable[Any]
TemplatesLike: TypeAlias = str | os.PathLike[str] | pd.DataFrame | Mapping[str, Any] | Sequence[Any]


@keeps_warnings
@documented(FactOptions, ChoosingOptions, ReadingOptions)
def load_facts(
    source: FactsLike,
    *,
    templates: TemplatesLike | None = FactOptions.templates,
    relations: Sequence[str] | None = ChoosingOptions.relations,
    per_relation: int | None = ChoosingOptions.per_relation,
    seed: int = ChoosingOptions.seed,
    skip_bad_rows: bool = ReadingOptions.skip_bad_rows,
    encoding: str | None = ReadingOptions.encoding,
    columns: Mapping[str, str] | None = ReadingOptions.columns,
    wide: bool = FactOptions.wide,
    keep_slots: bool = FactOptions.keep_slots,
) -> Facts:
    """Read facts. Whatever cannot be used is counted in `.left_out`, with its reason.

    A template marks the subject as `[X]`, `{subject}`, `{}` or `%s`. The object's slot is `[Y]`, `{object}`, a second
    `{}` or `%s`, `[MASK]`, `<mask>` or `__`, and a prompt may end in one too. The space before that slot decides how
    the object is tokenised. Without a slot, a space follows a template's last word; otherwise spelling decides, so
    that none follows an opening bracket or stands in a script without spaces. In a prompt with a `{}`, the subject is
    what fills it. A `prompt` or `messages` column may hold a chat that names the subject.

    An object or a subject may be a record, whose `label`, `name`, `text`, `str`, `chosen` or `value` is read, with an
    object's `aliases` or `alternatives`. A cell lists several names as a list, or with a bar and spaces between them.
    Candidates may also be separated by semicolons or, if no name holds one, by commas. Spans are a record, a cell
    such as `bridge=France | year=1889`, or columns such as `spans.bridge`.

    Other sets' names for the columns are understood, such as `passage`, `target_new`, `wrong_answer` and
    `paraphrase_prompts`. A rival that is also right is refused. Locality prompts become neighbours if their answer is
    the fact's object. A record with several edits gives a fact for each, without paraphrases or neighbours. A fact
    with several contexts or rivals is listed once for each, and each context has its own right answers.

    Files of one name are told apart by their folders, and the names of splits, such as `train`, are ignored.
    Relations whose names differ only in case or a final full stop are refused. A full stop that ends an object is
    scored as a part of it, with a warning. In `first + second`, relations with the same templates pool their
    candidates, and one with other templates is renamed, with a warning.

    Args:
        source: "sample", "pararel", "relations" (Hernandez et al.'s), "conflict" (Ortu et al.'s), a file, a
            folder, a list of files, a DataFrame, a Hugging Face Dataset, or a list of dicts or of `Fact`s. A table
            needs `subject` and `object`, and either `prompt` or `relation`; without those, a file's name is its
            relation. A `question` is the prompt where there is no template. Any other field of `Fact` may be a column.
    """
    settings: dict[str, Any] = {"per_relation": per_relation, "data_seed": seed}
    settings |= {
        name: value for name, value in (("columns", columns and dict(columns)), ("wide", wide)) if value
    }
    is_named = isinstance(source, str) and source in NAMED_FACTS
    if wide and not (is_named and source == "pararel"):
        raise RelrecallError("wide=True is for 'pararel'. Other sources are always read whole: leave it out.")
    if is_named and source == "pararel":
        whole = pararel(relations, wide)
    elif is_named and source == "conflict":
        whole = ortu()
    elif is_named:
        whole, relations = hernandez(relations)
    else:
        schema = SCHEMA.with_columns(columns, MAPPABLE)
        whole = _read(source, schema, skip_bad_rows, encoding, has_templates=templates is not None)

    present = dict.fromkeys(fact.relation for fact in whole.facts)
    wanted = choose_relations(present, relations)
    if templates is not None:
        if isinstance(templates, Mapping) and not any(
            isinstance(forms, Mapping) for forms in templates.values()
        ):
            choose_relations(present, list(templates))  # in a dict that was typed, another relation is a slip
        given, skipped = read_templates(templates, present, wanted, encoding, skip_bad_rows)
        whole.templates |= given
        whole.skipped += skipped
    omissions = Counter({key: count for key, count in whole.omissions.items() if key[0] in wanted})
    usable = {}
    for relation, forms in whole.templates.items():
        distinct = list(dict.fromkeys(forms))
        if relation in wanted:
            parsed = [with_spacing(*split_template(text)) for text in distinct if not runs_past_object(text)]
            usable[relation] = tuple(dict.fromkeys(parsed))
            omissions[relation, "templates", "words follow the object"] = len(distinct) - len(parsed)
            omissions[relation, "templates", "repeats another"] = len(parsed) - len(usable[relation])
        elif relation not in present:
            omissions[relation, "templates", "its relation has no facts"] = len(distinct)

    facts = [fact for fact in whole.facts if fact.relation in wanted]
    # Of a whole collection, the relations that can be asked about are wanted. One that is named must be.
    takes_all = relations is None or np.atleast_1d(relations).tolist() == ["all"]
    unaskable = _without_prompts(facts, usable)
    if (
        takes_all
        and len(unaskable) < len(wanted)
        and (is_collection(source) or all(map(whole.templates.get, unaskable)))
    ):
        omissions.update(
            (fact.relation, "facts", "no usable template") for fact in facts if fact.relation in unaskable
        )
        facts = [fact for fact in facts if fact.relation not in unaskable]
        wanted = [relation for relation in wanted if relation not in unaskable]
        if unaskable:
            warn(
                f"The facts of {counted(len(unaskable), 'relation')} are left out.",
                aside=f"No template ends in the object for {', '.join(unaskable)}.",
            )
    _require_prompts(facts, usable)

    loaded = Facts(
        items=tuple(facts if per_relation is None else _drawn(facts, per_relation, seed)),
        templates={relation: usable.get(relation, ()) for relation in wanted},
        objects=_objects(facts, wanted, source.objects if isinstance(source, Facts) else {}),
        settings=(whole.record or {"data": source})
        | settings
        | {"relations": wanted, "skipped_rows": len(whole.skipped)},
        skipped=whole.skipped,
        commonest={
            relation: source.commonest.get(relation, name) if isinstance(source, Facts) else name
            for relation, name in commonest_objects(facts).items()
        },
    )
    if not keep_slots and (templates is not None or not isinstance(source, Facts)):
        require_filled_slots(loaded)
    return _with_sound_spans(with_omissions(loaded, omissions))


@keeps_warnings
def as_facts(source: Any, used: Collection[str] = ()) -> Facts:
    """The facts that an analysis runs on: each has a prompt, and none repeats another in what is `used` of it."""
    if not isinstance(source, Facts):
        source = load_facts(source)
    if not source:
        raise RelrecallError("There are no facts. Choose at least one.")
    _require_prompts(source, source.templates)
    if "context" not in used:
        source = replace(source, items=pooled_over_contexts(source, keep_rivals="rival" in used))
    return without_repeats(_with_sound_spans(source), used)


def _with_sound_spans(facts: Facts) -> Facts:
    for fact in facts:
        if fact.spans:
            require_spans(fact, base_prompt(facts, fact)[0])
    return facts


def _read(
    source: Any, schema: Schema, skip_bad_rows: bool, encoding: str | None, has_templates: bool
) -> Gathered:
    if isinstance(source, Facts):
        templates = {relation: list(forms) for relation, forms in source.templates.items()}
        omissions = Counter(
            (entry.relation, entry.what, entry.reason)
            for entry in source.left_out
            for _ in range(entry.count)
        )
        record = {name: value for name, value in source.settings.items() if name in ("data", "data_hash")}
        return Gathered(list(source), templates, source.skipped, omissions, record or {"data": "Facts"})
    if isinstance(source, Fact):
        source = [source]
    if isinstance(source, list | tuple) and not has_templates:
        _require_same_templates(fact for fact in source if isinstance(fact, Fact))
    if is_sample := isinstance(source, str) and source == "sample":
        source, encoding = files(__package__) / "sample/facts.tsv", "utf-8"
    rows, other_files = read_source(source, schema, encoding)
    require_one_version(rows)

    # Templates may lie beside the facts, as ParaRel's and BEAR's do.
    template_rows: list[Row] = []
    for path in list(other_files):
        with contextlib.suppress(UnknownLayout):
            template_rows += read_rows(path, TEMPLATE_SCHEMA, encoding)
            del other_files[path]
    pass_over(source, other_files)

    rows = with_relations_of_files(rows)
    if "target_new" in schema.mapped.get("object", ""):  # then it is no rival
        rows = [replace(row, cells={**row.cells, "target_new": None}) for row in rows]
    if not (has_templates or template_rows):
        rows = with_questions_as_prompts(rows)
    whole = gather_facts(rows, skip_bad_rows)
    whole.record = {} if is_sample else source_record(source, rows)
    warn_of_doubts(whole.facts, rows, schema)
    if template_rows:
        present = {fact.relation for fact in whole.facts}
        templates, skipped = gather_templates(template_rows, present, present, skip_bad_rows)
        for relation, forms in templates.items():
            whole.templates.setdefault(relation, []).extend(forms)
        whole.skipped += skipped
    return whole


def _require_same_templates(facts: Iterable[Fact]) -> None:
    first: dict[str, tuple[str, ...]] = {}
    for fact in facts:
        if fact.templates and first.setdefault(fact.relation, fact.templates) != fact.templates:
            raise RelrecallError(
                f"The facts of {fact.relation!r} come from sets with different templates. Join slices, as in "
                "first[:1] + second[:1], which keeps them apart, or give load_facts templates=."
            )


def _drawn(facts: Sequence[Fact], per_relation: int, seed: int) -> list[Fact]:
    """Some facts of each relation, each with all its contexts and rivals."""
    keys = [Fact(fact.subject, "", fact.relation) if fact.prompt is None else bare(fact) for fact in facts]
    drawn = set(sample_per_relation(list(dict.fromkeys(keys)), per_relation, seed))
    return [fact for fact, key in zip(facts, keys, strict=True) if key in drawn]


def _objects(
    facts: Iterable[Fact], relations: Iterable[str], undrawn: Mapping[str, Sequence[str]]
) -> dict[str, tuple[str, ...]]:
    objects = {relation: set(undrawn.get(relation, ())) for relation in relations}
    for fact in facts:
        objects[fact.relation].update(fact.objects)
    return {relation: tuple(sorted(names)) for relation, names in objects.items()}


def _without_prompts(facts: Iterable[Fact], templates: Mapping[str, Collection[str]]) -> list[str]:
    return sorted(
        {fact.relation for fact in facts if fact.prompt is None and not templates.get(fact.relation)}
    )


def _require_prompts(facts: Iterable[Fact], templates: Mapping[str, Collection[str]]) -> None:
    if unaskable := _without_prompts(facts, templates):
        raise RelrecallError(
            f"No template that ends in the object for: {', '.join(unaskable)}. Add a template column or "
            "pass templates= (--templates) to load_facts, with text such as '[X] was born in [Y].'"
        )
