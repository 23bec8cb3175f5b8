"""From rows to facts: each subject's objects gathered, and each prompt's subject located."""

import contextlib
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from relrecall.datasets.fact_extras import with_extras, without_foreign_fields
from relrecall.datasets.facts import (
    OBJECT_SEPARATOR,
    REPEAT,
    Fact,
    Omissions,
    bare,
    question_of,
    require_spans,
)
from relrecall.datasets.mentions import find_mentions, whole_word_spans
from relrecall.datasets.messages import Messages, checked_messages, plain_text
from relrecall.datasets.readers.fact_layouts import TRUE_OBJECTS
from relrecall.datasets.readers.file_relations import relations_of_files
from relrecall.datasets.readers.rows import Row, convert_rows, simplified, tidy, whole_number
from relrecall.datasets.readers.slots import SUBJECT_SLOT, respelt
from relrecall.datasets.templates import (
    Templates,
    cut_at_object,
    fill,
    require_open_end,
    split_template,
    templates_in,
)
from relrecall.errors import RelrecallError


@dataclass
class Gathered:
    """All that a source holds, before any relations are chosen."""

    facts: list[Fact]
    templates: Templates
    skipped: tuple[str, ...] = ()
    omissions: Omissions = field(default_factory=Counter)
    record: dict[str, Any] = field(default_factory=dict)  # of the source, for the settings


def gather_facts(rows: Sequence[Row], skip_bad_rows: bool) -> Gathered:
    sound: dict[int, tuple[Fact, list[str]]] = {}
    right: dict[object, set[str]] = defaultdict(set)
    for row in (row for row in rows if not row.problem):
        with contextlib.suppress(RelrecallError):  # it is raised again below, with the row's place
            fact, _ = sound[id(row)] = _read(row)
            right[question_of(fact)].update(fact.objects, fact.aliases)

    def checked(row: Row) -> tuple[Fact, list[str]]:
        fact, forms = sound.get(id(row)) or _read(row)
        if fact.rival in right[question_of(fact)]:
            raise RelrecallError(
                f"the rival {fact.rival!r} is a right answer for {fact.subject!r} in another row. Choose a wrong "
                "one, or keep the rows apart by their relations, prompts or contexts."
            )
        return fact, forms

    read, skipped = convert_rows(rows, checked, skip_bad_rows)
    gathered = merged([fact for fact, _ in read])
    gathered.skipped = skipped
    for fact, forms in read:
        gathered.templates.setdefault(fact.relation, []).extend(forms)
    return gathered


def merged(facts: Iterable[Fact]) -> Gathered:
    """One fact for each subject of a relation and each context, with all its objects.

    Facts with prompts of their own stay apart. One that comes with several rivals is listed once for each.
    """
    by_question: dict[object, Fact] = {}
    variants: dict[object, dict[str | None, list[Fact]]] = defaultdict(lambda: defaultdict(list))
    omissions: Omissions = Counter()
    for fact in facts:
        own = bare(fact, used=["context"])
        question = own if fact.prompt is not None else question_of(fact)
        alike = variants[question][fact.rival]
        if first := by_question.get(question):
            by_question[question] = _pooled(first, own)
            if alike and set(fact.objects) <= set(first.objects):
                omissions[fact.relation, "facts", REPEAT] += 1
        else:
            by_question[question] = own
        alike.append(fact)
    listed = [
        _variant(fact, alike)
        for question, fact in by_question.items()
        for alike in variants[question].values()
    ]
    return Gathered(list(dict.fromkeys(listed)), {}, omissions=omissions)


def pooled_over_contexts(facts: Sequence[Fact], *, keep_rivals: bool) -> tuple[Fact, ...]:
    """For an analysis that uses no context: each subject with the objects that it has in any of them."""
    groups: dict[object, list[Fact]] = defaultdict(list)
    for fact in facts:
        if fact.prompt is None:
            groups[fact.relation, fact.subject].append(fact)
    pools = {
        key: functools.reduce(_pooled, map(bare, group))
        for key, group in groups.items()
        if len({fact.context for fact in group}) > 1
    }

    def widened(fact: Fact) -> Fact:
        if fact.prompt is not None or not (pool := pools.get((fact.relation, fact.subject))):
            return fact
        is_right = fact.rival in (*pool.objects, *pool.aliases)
        names = {name: getattr(pool, name) for name in ("object", "other_objects", "candidates", "aliases")}
        return replace(fact, **names, rival=None if is_right and not keep_rivals else fact.rival)

    return tuple(map(widened, facts))


def _variant(fact: Fact, alike: Sequence[Fact]) -> Fact:
    """The fact, with what some of its rows of one rival add to it."""
    return replace(
        fact,
        rival=alike[0].rival,
        spans={name: words for each in reversed(alike) for name, words in each.spans.items()},
        paraphrases=tuple(dict.fromkeys(text for each in alike for text in each.paraphrases)),
        neighbours=tuple(dict.fromkeys(text for each in alike for text in each.neighbours)),
    )


def with_questions_as_prompts(rows: Iterable[Row]) -> list[Row]:
    """The rows, where those with no column for a prompt or a template are asked by their question."""
    return [
        replace(row, cells={**row.cells, "prompt": row.cells["question"]})
        if "question" in row.cells and not row.cells.keys() & {"prompt", "template"}
        else row
        for row in rows
    ]


def with_relations_of_files(rows: Sequence[Row]) -> list[Row]:
    """The rows, where those with no column for a prompt or a relation take their file's."""

    def needs_one(row: Row) -> bool:
        return not row.cells.keys() & {"prompt", "relation"}

    relations = relations_of_files({row.file for row in rows if row.file and needs_one(row)})
    return [
        replace(row, cells={**row.cells, "relation": relations[row.file]})
        if row.file and needs_one(row)
        else row
        for row in rows
    ]


def _pooled(first: Fact, second: Fact) -> Fact:
    """The first fact, with the second's objects, candidates and aliases too."""
    return _with_names(
        first,
        objects=first.objects + second.objects,
        candidates=first.candidates + second.candidates,
        aliases=first.aliases + second.aliases,
    )


def _with_names(
    fact: Fact, objects: Sequence[str], candidates: Sequence[str], aliases: Sequence[str]
) -> Fact:
    """The fact with these names, each once. If it has candidates, its objects are among them."""
    return replace(
        fact,
        other_objects=tuple(name for name in dict.fromkeys(objects) if name != fact.object),
        candidates=tuple(dict.fromkeys([*candidates, *objects])) if candidates else (),
        aliases=tuple(name for name in dict.fromkeys(aliases) if name not in objects),
    )


def _read(row: Row) -> tuple[Fact, list[str]]:
    row = without_foreign_fields(row)
    subject = row.text("subject")
    objects = [*(_names(row, "object") or [_missing_object(row)]), *_names(row, "other_objects")]
    messages = _messages(row)
    has_prompt = bool(messages or row.text("prompt", required=False))
    fact = _with_names(
        Fact(subject, objects[0], row.text("relation", required=not has_prompt)),
        objects=objects,
        candidates=_candidates(row, objects),
        aliases=[*row.aliases("object"), *_names(row, "aliases")],
    )
    fact = with_extras(fact, row)
    if not has_prompt:
        return fact, templates_in(row)
    fact = _with_messages(fact, messages, row) if messages else _with_own_prompt(fact, row)
    require_spans(fact, plain_text(fact.prompt or ""))
    return fact, []


def _messages(row: Row) -> Messages:
    """The row's prompt, if that is a chat."""
    values = row.values("prompt")
    if not any(isinstance(value, Mapping) and "role" in value for value in values):
        return ()
    # A chat template would write a role such as "User" as it stands.
    return [
        {"role": simplified(message["role"]), "content": tidy(message["content"])}
        for message in checked_messages(values)
    ]


def _with_messages(fact: Fact, messages: Messages, row: Row) -> Fact:
    """A last turn of the assistant's is cut at its object, as a text is. One that is the answer alone goes."""
    messages = [{**each, "content": each["content"].replace("{subject}", fact.subject)} for each in messages]
    *earlier, last = messages
    has_space = None
    if last["role"] == "assistant":
        opening, has_space = cut_at_object(last["content"])
        if opening.strip().removesuffix(".") in ("", *fact.objects, *fact.aliases):
            messages, has_space = earlier, None
        else:
            require_open_end(opening, last["content"])
            messages = [*earlier, {**last, "content": opening}]
    find_mentions(plain_text(messages), fact.subject, "subject")
    offset = row.text("subject_offset", required=False)
    return replace(
        fact,
        prompt=messages,
        subject_offset=whole_number(offset, "subject_offset") if offset else None,
        space_before_object=row.flag("space_before_object") if has_space is None else has_space,
    )


def _names(row: Row, field: str) -> list[str]:
    texts = row.texts(field)
    return (
        texts if row.holds_list(field) else [name for text in texts for name in text.split(OBJECT_SEPARATOR)]
    )


def _candidates(row: Row, objects: Sequence[str]) -> list[str]:
    """The row's list of candidates, or its text split at bars, or else at semicolons, or else at commas."""
    texts = row.texts("candidates")
    if not texts or row.holds_list("candidates") or texts[0] in objects:
        return texts
    (text,) = texts
    separator = next((mark for mark in "|;" if mark in text), ",")
    if separator == "," and any("," in name for name in objects):
        raise RelrecallError(
            f"the object holds a comma, so commas cannot separate the candidates. Write {OBJECT_SEPARATOR!r} "
            "between them."
        )
    return [name.strip() for name in text.split(separator) if name.strip()]


def _missing_object(row: Row) -> str:
    """Raises the error of a blank cell, which an empty list is too."""
    cell = row.cells.get("object")
    return Row(row.where, {"object": cell if isinstance(cell, float) else None}).text("object")


def _with_own_prompt(fact: Fact, row: Row) -> Fact:
    """The fact with the row's prompt, filled in and cut at its object. A sole mention needs no offset."""
    subject, written = fact.subject, row.text("prompt")
    given_offset = row.text("subject_offset", required=False)
    offset: int | None
    if not given_offset and _has_slot_for(subject, respelt(written)):
        opening, has_space = split_template(written)
        prompt, (offset, _) = fill(opening, subject)
    else:
        offset = _checked_offset(row, given_offset) if given_offset else _offset_by_template(row)
        subject_end = _last_mention_end(written, subject) if offset is None else offset + len(subject)
        ending, has_space = cut_at_object(written[subject_end:])
        prompt = written[:subject_end] + ending
        # A question, or an editing set's prompt, may be a whole sentence, such as "Name the family of X."
        is_question = any(key in row.cells for key in (*TRUE_OBJECTS, "question"))
        if not given_offset:
            require_open_end(ending.removesuffix(".") if is_question else ending, written)
    if [start for start, _ in whole_word_spans(prompt, subject)] == [offset]:
        offset = None
    if has_space is None:
        has_space = row.flag("space_before_object")
    return replace(fact, prompt=prompt, subject_offset=offset, space_before_object=has_space)


def _last_mention_end(prompt: str, subject: str) -> int:
    _, end = find_mentions(prompt, subject, "subject")[-1]
    return end


def _checked_offset(row: Row, given: str) -> int:
    subject, offset = row.text("subject"), whole_number(given, "subject_offset")
    if not row.text("prompt").startswith(subject, offset):
        raise RelrecallError(f"the subject {subject!r} does not start at character {offset} of the prompt.")
    return offset


def _has_slot_for(subject: str, prompt: str) -> bool:
    """Whether a placeholder stands for the subject, even if the subject's word occurs elsewhere too."""
    slot = SUBJECT_SLOT.search(prompt)
    if not slot or (SUBJECT_SLOT.search(respelt(subject)) and respelt(subject) in prompt):
        return False
    is_final_blank = slot[0] == "{}" and not re.search(r"[\w{]", prompt[slot.end() :])
    return not (is_final_blank and whole_word_spans(prompt, subject))  # that blank would be the object's


def _offset_by_template(row: Row) -> int | None:
    """ROME's facts come with the template that their prompt began as, which says which mention is meant."""
    template = row.cells.get("template")
    if isinstance(template, str) and SUBJECT_SLOT.search(template):
        opening = SUBJECT_SLOT.split(row.text("template"))[0]
        if row.text("prompt").startswith(opening + row.text("subject")):
            return len(opening)
    return None
