"""Which rows of two results are about the same fact."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import pandas as pd

FACT = ["relation", "subject", "object"]
# What tells one fact's rows apart, the surest first. Each applies to the rows that are still without a partner.
_CLUES = (("prompt", "rival"), ("own_words", "rival"), ("rival",), ("prompt",), ("own_words",), ())


class _Row(NamedTuple):
    number: int
    prompt: str
    rival: str
    own_words: frozenset[str]  # those that the fact's other prompts lack, which no framing changes


def matching_rows(first: pd.DataFrame, other: pd.DataFrame) -> dict[int, int]:
    """For each row of `first` that has one, its row of `other`. Both are as `Measures.facts`.

    Where nothing tells a fact's rows apart and both have as many, they match in order. Their mean difference and its
    interval are the same in any order, as they are in one cluster.
    """
    theirs = _by_fact(other)
    matches: dict[int, int] = {}
    for fact, rows in _by_fact(first).items():
        candidates = theirs.get(fact, [])
        for clue in _CLUES:
            if not (rows and candidates):
                break
            groups = _grouped(candidates, clue)
            for key, own in _grouped(rows, clue).items():
                if len(own) == len(groups[key]) or clue == _CLUES[0]:  # mere repeats are all alike
                    matches.update(zip(own, groups[key], strict=False))
            taken = {matches[row.number] for row in rows if row.number in matches}
            rows = [row for row in rows if row.number not in matches]
            candidates = [row for row in candidates if row.number not in taken]
    return matches


def rivals_of(facts: pd.DataFrame) -> list[str]:
    """Each row's rival without its spacing; empty if it has none."""
    return [
        rival.strip() if isinstance(rival, str) else "" for rival in facts.get("rival", [""] * len(facts))
    ]


def _by_fact(facts: pd.DataFrame) -> dict[Hashable, list[_Row]]:
    """Without a subject, only its prompt names a fact."""
    asked = defaultdict(list)
    columns = [facts[name] for name in (*FACT, "prompt")]
    for number, (relation, subject, answer, prompt, rival) in enumerate(
        zip(*columns, rivals_of(facts), strict=True)
    ):
        asked[relation, subject, answer, "" if subject else prompt].append((number, prompt, rival))
    by_fact: dict[Hashable, list[_Row]] = {}
    for fact, rows in asked.items():
        words = [frozenset(re.findall(r"\w+", prompt)) for _, prompt, _ in rows]
        shared = frozenset.intersection(*words)
        by_fact[fact] = [_Row(*row, own - shared) for row, own in zip(rows, words, strict=True)]
    return by_fact


def _grouped(rows: Iterable[_Row], clue: tuple[str, ...]) -> dict[Hashable, list[int]]:
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for row in rows:
        groups[tuple(getattr(row, name) for name in clue)].append(row.number)
    return groups
