"""Does an answer depend on its subject? Noise cannot tell, as it also destroys one that every subject gets."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from relrecall.datasets.fact_sources import as_facts
from relrecall.datasets.facts import Fact, Facts
from relrecall.errors import RelrecallError
from relrecall.experiments.questions import Questions
from relrecall.questions.asking import Asked
from relrecall.questions.corruption import other_subjects, with_subject
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run
from relrecall.questions.targets import with_target

Swap = str | Sequence[str] | Facts | None


def subjects_to_swap(questions: Sequence[Question], swap: Swap, samples: int, seed: int) -> list[list[str]]:
    """For each question: those that were named, or some drawn from the facts given, or from the other questions."""
    given: list[Any] = [] if swap is None else list(swap) if _is_collection(swap) else [swap]
    if swap is None:
        pools = _of_other_questions(questions)
    elif given and isinstance(given[0], Fact | dict):
        facts = as_facts(swap if isinstance(swap, Facts) else given)
        pools = [other_subjects(each.subject, facts, _relation(each) or None) for each in questions]
    elif given and all(isinstance(name, str) and name.strip() for name in given):
        return [[name for name in dict.fromkeys(given) if name != each.subject] for each in questions]
    else:
        raise RelrecallError(
            f"swap takes other subjects' names, or facts to draw them from; not {swap!r:.60}."
        )
    generator = np.random.default_rng(seed)
    return [[pool[place] for place in generator.permutation(len(pool))[:samples]] for pool in pools]


def swapped_probabilities(
    run: Run, questions: Sequence[Question], others: Sequence[Sequence[str]]
) -> pd.DataFrame | None:
    """`Dissection.swaps`."""
    rows, swapped = [], []
    for fact, (question, names) in enumerate(zip(questions, others, strict=True)):
        for name in names:
            rows.append((fact, question.subject, name))
            swapped.append(with_target(run.runner, with_subject(run.runner, question, name), question.target))
    if not rows:
        return None
    probabilities = Questions(run, Asked(swapped, {})).score().probabilities()
    return pd.DataFrame(rows, columns=["fact", "subject", "other"]).assign(probability=probabilities)


def _relation(question: Question) -> str:
    return question.fact.relation if question.fact else ""


def _is_collection(swap: object) -> bool:
    return hasattr(swap, "__iter__") and not isinstance(swap, str)


def _of_other_questions(questions: Sequence[Question]) -> list[list[str]]:
    """The subjects of the same relation, or without one, of the same wording. They must not have the same object."""

    def asked_of(question: Question) -> tuple[str, str]:
        name = _relation(question)
        return name, "" if name else question.prompt.replace(question.subject, "\0")

    subjects: dict[tuple[str, str], set[str]] = defaultdict(set)
    sharing: dict[tuple[object, ...], set[str]] = defaultdict(set)
    answers = [(asked_of(each), each.fact.object if each.fact else each.target) for each in questions]
    for question, answer in zip(questions, answers, strict=True):
        subjects[answer[0]].add(question.subject)
        if not question.is_guess:  # that many subjects get one guess is just what is to be found
            sharing[answer].add(question.subject)
    return [
        sorted(subjects[answer[0]] - sharing[answer] - {question.subject})
        for question, answer in zip(questions, answers, strict=True)
    ]
