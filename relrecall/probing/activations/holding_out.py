"""Splitting examples into a part to fit on and a part to test on, so that the two have no fact in common."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from relrecall.datasets.examples import Example
from relrecall.errors import warn


class Parts(NamedTuple):
    fitting: list[int]
    unseen: list[int]


def fact_numbers(examples: Iterable[Example]) -> np.ndarray:
    """Each example's fact, as a number. Templates ask a subject one question, whichever of its objects follows."""
    numbers: dict[tuple[str, str, str], int] = {}
    facts = [(each.relation, each.subject, "" if each.template else each.object) for each in examples]
    return np.array([numbers.setdefault(fact, len(numbers)) for fact in facts])


def hold_out(examples: Sequence[Example], rows: Sequence[int], one_in: int) -> Parts:
    """Hold out one in `one_in` of each relation's facts, from among `rows`.

    Templated examples are split by subject and by template, as far as that leaves each relation in both parts.
    A row whose subject falls in one part and whose template falls in the other is in neither.
    """
    by_relation = defaultdict(list)
    for row in rows:
        by_relation[examples[row].relation].append(row)
    facts = fact_numbers(examples).tolist()
    by_fact = _is_held_out(by_relation.values(), facts, one_in)
    if not any(example.template for example in examples):
        return _parts(by_fact, by_fact)
    by_subject = _is_held_out(by_relation.values(), [example.subject for example in examples], one_in)
    templates = [example.template for example in examples]
    reworded = [own for own in by_relation.values() if len({templates[row] for row in own}) > 1]
    by_template = by_subject | _is_held_out(reworded, templates, one_in)

    def relations(parts: Parts) -> list[set[str]]:
        return [{examples[row].relation for row in part} for part in parts]

    weakest = _parts(by_fact, by_fact)
    stronger = (_parts(by_subject, by_template), _parts(by_subject, by_subject))
    return next((parts for parts in stronger if relations(parts) == relations(weakest)), weakest)


def warn_of_overlap(examples: Sequence[Example], parts: Parts) -> None:
    if not any(example.template for example in examples):
        return
    for name in ("template", "subject"):
        seen = {getattr(examples[row], name) for row in parts.fitting} - {""}
        if count := sum(getattr(examples[row], name) in seen for row in parts.unseen):
            warn(
                f"These facts have too few {name}s to keep them apart: {count:,} of the {len(parts.unseen):,} test "
                f"sentences have a {name} that the probe was fitted on, which flatters it."
            )


def _is_held_out(relations: Iterable[list[int]], groups: Sequence[Hashable], one_in: int) -> dict[int, bool]:
    """By row. A group that several relations share is on one side in all of them."""
    sides: dict[Hashable, bool] = {}
    by_row: dict[int, bool] = {}
    for rows in relations:
        for place, group in enumerate(dict.fromkeys(groups[row] for row in rows)):
            sides.setdefault(group, place % one_in == 1)
        by_row |= {row: sides[groups[row]] for row in rows}
    return by_row


def _parts(first: dict[int, bool], second: dict[int, bool]) -> Parts:
    """The rows on whose side the two agree."""
    return Parts(*([row for row in first if first[row] == second[row] == side] for side in (False, True)))
