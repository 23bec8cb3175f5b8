"""The prompts in which a model knows some facts, and the halves of their subjects."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import pandas as pd
import xxhash

from relrecall.datasets.facts import Facts
from relrecall.experiments.questions import Questions
from relrecall.knowledge_scores.asking import known_without_copying
from relrecall.questions.asking import Asked
from relrecall.questions.framing import Framing
from relrecall.questions.question import Question
from relrecall.questions.replies import Answers, replies_to
from relrecall.questions.resuming import Run
from relrecall.questions.targets import with_target

CHOOSING, TESTING, UNUSED = "choosing", "testing", "unused"
FEWEST_SUBJECTS = 4
MORE_KNOWN = (
    "Add facts or templates, or open the assistant's turn of a chat. With only_known=False (--all-facts), facts "
    "that the model gets wrong are used too."
)


class Prompts(NamedTuple):
    """Some facts in each of their templates.

    Attributes:
        table: Each prompt's `relation`, `subject`, `object`, `paraphrase` (its template's number) and `prompt`, and
            whether it is `known`. Its index is the place among the questions.
    """

    run: Run
    questions: list[Question]
    table: pd.DataFrame
    settings: dict[str, Any]
    fast: bool

    @classmethod
    def of(cls, run: Run, framing: Framing, facts: Facts, *, only_known: bool, fast: bool) -> "Prompts":
        """Without `only_known`, a prompt counts as known unless it gets a reply that names no answer."""
        runner = run.runner
        posed = [(fact, *each) for fact in facts for each in enumerate(framing.of_fact(runner, facts, fact))]
        replies = replies_to(
            run, [each for *_, each in posed], [Answers.of(facts, fact) for fact, *_ in posed]
        )
        questions = [
            with_target(runner, reply.question, fact.object)
            for (fact, *_), reply in zip(posed, replies, strict=True)
        ]
        runner.warn_of_idle_edits([question.path() for question in questions])
        table = pd.DataFrame(
            [(fact.relation, fact.subject, fact.object, number, each.prompt) for fact, number, each in posed],
            columns=["relation", "subject", "object", "paraphrase", "prompt"],
        ).assign(known=[not reply.lacks_answer for reply in replies])
        if only_known:
            table["known"] &= pd.Series(known_without_copying(run, questions, fast=fast))
        settings = runner.settings | facts.settings | framing.settings(runner, questions[0])
        return cls(run, questions, table, settings | {"only_known": only_known}, fast)

    def ask(self, rows: Iterable[int]) -> Questions:
        return Questions(self.run, Asked([self.questions[row] for row in rows], {}), fast=self.fast)


def shuffled(subjects: Iterable[str], seed: int) -> list[str]:
    """In an order that does not depend on the one given."""
    return sorted(set(subjects), key=lambda name: xxhash.xxh3_64_intdigest(f"{seed} {name}".encode()))


def halves(table: pd.DataFrame, seed: int) -> pd.Series:
    """Each row's half. A subject has one in all relations, and subjects of the same relations are split evenly."""
    relations = table.groupby("subject")["relation"].agg(lambda own: sorted(set(own)))
    subjects = sorted(shuffled(table["subject"], seed), key=relations.get)
    return table["subject"].map({name: (TESTING, CHOOSING)[place % 2] for place, name in enumerate(subjects)})
