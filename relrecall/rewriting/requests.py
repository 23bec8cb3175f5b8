"""From facts to the prompts on which their new objects are learnt, and the facts that cannot be rewritten."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from relrecall.datasets.fact_sources import FactsLike, as_facts
from relrecall.datasets.facts import Fact, Facts
from relrecall.errors import RelrecallError
from relrecall.network.editing.positions import SINK
from relrecall.network.runner import Runner
from relrecall.plurals import counted
from relrecall.questions.framing import Framing
from relrecall.questions.question import Question
from relrecall.questions.targets import with_target
from relrecall.results.phrases import listed


class Request(NamedTuple):
    """One fact to rewrite.

    Attributes:
        prompts: Its prompt alone, and then after each prefix. Their target is the new object.
        subject: Its subject alone, after which the model should go on as it did.
    """

    prompts: Sequence[Question]
    subject: Question

    @property
    def cache_key(self) -> object:
        return [each.cache_key for each in (*self.prompts, self.subject)]


def facts_to_rewrite(framing: Framing, source: FactsLike) -> Facts:
    facts = as_facts(source, ["context", "rival"])
    if lacking := [fact for fact in facts if not (fact.rival or "").strip()]:
        raise RelrecallError(
            f"{counted(len(lacking), 'fact has', 'facts have')} no rival, such as that of {lacking[0].subject!r}. The "
            "rival is the new object: add a rival column, or make each with Fact(..., rival=...)."
        )
    return framing.facts(facts, rival=True)


def requests_of(runner: Runner, framing: Framing, facts: Facts, prefixes: Sequence[str]) -> list[Request]:
    return [_request(runner, framing, facts, fact, prefixes) for fact in facts]


def require_own_keys(facts: Facts, requests: Sequence[Request]) -> None:
    """A key depends only on the tokens up to the subject's last, and it can be given only one value."""
    by_prompt, by_key = defaultdict(list), defaultdict(list)
    for row, ((own, *_), _) in enumerate(requests):
        by_prompt[own.ids].append(row)
        by_key[own.ids[: own.subject_tokens[-1] + 1]].append(row)
    for rows in by_prompt.values():
        if len({requests[row].prompts[0].target for row in rows}) > 1:
            raise RelrecallError(f"One prompt has several new objects: {named(facts, rows)}. Keep one.")
    for rows in by_key.values():
        if rows[1:]:
            raise RelrecallError(
                f"These facts read alike up to the subject's end, so they have one key, which can take only one "
                f"value: {named(facts, rows)}. Keep one. Another wording of it belongs among its paraphrases."
            )


def named(facts: Facts, rows: Iterable[int]) -> str:
    prompts = facts.prompts()
    return listed([f"{prompts[row]!r:.80} → {facts[row].rival!r}" for row in rows])


def _request(runner: Runner, framing: Framing, facts: Facts, fact: Fact, prefixes: Sequence[str]) -> Request:
    tokenizer = runner.tokenizer
    own = with_target(runner, framing.of_fact(runner, facts, fact, 1)[0], str(fact.rival))
    if own.subject_tokens[-1] == SINK:
        raise RelrecallError(
            f"The subject of {own.prompt!r:.80} is the very first token. Its key is the attention sink's, and changing "
            "that wrecks a model. Put a BOS first (bos=True), or some words before the subject."
        )
    start = own.written[-1][0]
    prefixed = [
        with_target(runner, own.reworded(tokenizer, {(start, start): f"{prefix}. "}), own.target)
        for prefix in prefixes
    ]
    alone = Question.of(tokenizer, own.subject, framing.opening(in_chat=False), [(0, len(own.subject))])
    return Request([own, *prefixed], replace(alone, target=own.target[:1]))
