"""Which prompts are paired, so that each outcome has an answer of its own."""

import itertools
from collections import Counter

import pandas as pd

from relrecall.datasets.facts import Facts, leaving_out
from relrecall.errors import RelrecallError, warn
from relrecall.network.editing.positions import Span
from relrecall.questions.naming import in_context, in_subject
from relrecall.relations.known import FEWEST_SUBJECTS, MORE_KNOWN, Prompts, shuffled
from relrecall.results.phrases import listed

END = Span("the token whose state is moved")
NAMED_COUNTS = 5


def with_shared_subjects(facts: Facts) -> Facts:
    n_relations = Counter(subject for subject, _ in {(fact.subject, fact.relation) for fact in facts})
    if not (kept := [row for row, fact in enumerate(facts) if n_relations[fact.subject] > 1]):
        raise RelrecallError(
            "A transplant needs relations that share subjects, such as some countries' capitals and languages. None "
            f"of these {len(n_relations):,} subjects has facts in two relations."
        )
    return leaving_out(facts, kept, "has a subject that no other relation has")


def in_best_templates(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each relation and subject, in the template in which most of that relation's facts are known."""
    n_known = table.groupby(["paraphrase", "relation"])["known"].sum().unstack()
    chosen = table[table["paraphrase"] == table["relation"].map(n_known.idxmax())]
    return (
        chosen.sort_values("known", kind="stable", ascending=False)
        .drop_duplicates(["relation", "subject"])
        .sort_index()
    )


def paired(prompts: Prompts, facts: pd.DataFrame, donors: int, seed: int) -> pd.DataFrame:
    """`Transplant.pairs`, with the places of each `donor_row` and `recipient_row` among the prompts.

    The subjects stand in a ring, and each takes the next ones that fit, so that none is the donor of most pairs.
    """
    known = {
        relation: {row.subject: row for row in own[own["known"]].itertuples()}
        for relation, own in facts.groupby("relation", sort=False)
    }
    shared = {(A, B): known[A].keys() & known[B].keys() for A, B in itertools.permutations(known, 2)}
    rows = []
    for (A, B), subjects in shared.items():
        ring = shuffled(subjects, seed) if len(subjects) >= FEWEST_SUBJECTS else []
        for place, b in enumerate(ring):
            recipient = known[B][b]
            candidates = (
                (
                    a,
                    [
                        known[relation][subject].object
                        for relation, subject in ((B, b), (A, b), (A, a), (B, a))
                    ],
                )
                for a in ring[place + 1 :] + ring[:place]
            )
            fitting = (each for each in candidates if _tell_apart(prompts, recipient.Index, each[1]))
            for a, answers in itertools.islice(fitting, donors):
                rows.append((A, B, a, b, *answers[:3], known[A][a].Index, recipient.Index))
    columns = ["donor", "recipient", "donor_subject", "recipient_subject"]
    pairs = pd.DataFrame(
        rows, columns=[*columns, "own", "relation_moved", "answer_moved", "donor_row", "recipient_row"]
    )
    if pairs.empty:
        raise RelrecallError(_too_few(facts, {pair: len(subjects) for pair, subjects in shared.items()}))
    if unpaired := [repr(name) for name in known if name not in {*pairs["donor"], *pairs["recipient"]}]:
        warn(
            f"There is no pair for {listed(unpaired)}. That takes {FEWEST_SUBJECTS} subjects that are known in "
            "another relation too, and answers that differ."
        )
    return pairs


def _tell_apart(prompts: Prompts, recipient: int, answers: list[str]) -> bool:
    """Whether no answer begins another, and the two that would show a move cannot be copied from the recipient."""
    question, moved = prompts.questions[recipient], answers[1:3]
    if any(one.lower().startswith(other.lower()) for one, other in itertools.permutations(answers, 2)):
        return False
    return not in_subject(question.subject, moved) and not in_context(question, moved)


def _too_few(facts: pd.DataFrame, shared: dict[tuple[str, str], int]) -> str:
    most = Counter({pair: count for pair, count in shared.items() if pair[0] < pair[1]}).most_common(
        NAMED_COUNTS
    )
    in_both = listed([f"{count} in both {A!r} and {B!r}" for (A, B), count in most])
    if most and most[0][1] >= FEWEST_SUBJECTS:
        return (
            f"No two subjects have four different answers in two relations, though the model knows {in_both}. So no "
            "outcome could be told from another. Use relations and subjects whose objects differ."
        )
    named = facts[facts["relation"].isin([name for pair, _ in most for name in pair])]
    in_each = listed(
        [
            f"{own.sum()} of {len(own)} in {name!r}"
            for name, own in named.groupby("relation", sort=False)["known"]
        ]
    )
    return (
        f"A transplant needs {FEWEST_SUBJECTS} subjects that the model knows in two relations. It knows {in_both}; "
        f"and {in_each}. {MORE_KNOWN}"
    )
