"""From facts to the table of a model's answers: one row for each fact and template."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from relrecall.datasets.facts import Facts, all_prompts, right_objects
from relrecall.datasets.templates import spaced
from relrecall.errors import RelrecallError
from relrecall.extents import Extent
from relrecall.flow.resuming import Run
from relrecall.knowledge_scores.answers import Answer, Question, answer_questions
from relrecall.models.runner import Runner
from relrecall.models.running.passes import Ids
from relrecall.questions.framing import Framing
from relrecall.questions.query import Query
from relrecall.runs.cache import content_key

PROMPTS_PER_JOB = 256


class _Candidates(NamedTuple):
    places: dict[str, int]  # by name
    tokens: tuple[Ids, ...]
    key: str


def ask(
    run: Run, facts: Facts, framing: Framing, pronoun: str, fast: bool
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The table, and the settings of the framing."""
    runner, tokenised = run.runner, _Tokenised(run.runner, facts)
    rows, asked, without_subject = [], [], []
    for number, (fact, objects) in enumerate(zip(facts, right_objects(facts), strict=True)):
        for place, (template, (prompt, subject)) in enumerate(all_prompts(facts, fact)):
            query = framing.located(runner, prompt, subject)
            candidates = tokenised.after(query, fact.relation)
            asked.append((query, candidates, [candidates.places[name] for name in objects]))
            without_subject.append(_with_pronoun(prompt, subject, pronoun))
            in_subject = any(name.casefold() in fact.subject.casefold() for name in objects)
            rows.append(
                (number, fact.relation, fact.subject, fact.object, place, template, prompt, in_subject)
            )

    guesses = {text: framing.query(runner, text, None).ids for text in dict.fromkeys(without_subject)}
    questions = [Question(query.ids, candidates.tokens, right) for query, candidates, right in asked]
    identities: list[object] = [
        (query.ids, candidates.key, right, fast) for query, candidates, right in asked
    ]
    questions += [Question(ids, [(0,)], [0]) for ids in guesses.values()]  # only their top tokens are used
    identities += [(ids, fast) for ids in guesses.values()]
    work = functools.partial(answer_questions, fast)
    stored = run.map(work, questions, identities, label="Asking the model", per_job=PROMPTS_PER_JOB)
    answers = [Answer(*values) for values in stored]
    guessed = {
        text: set(answer.top_tokens) for text, answer in zip(guesses, answers[len(asked) :], strict=True)
    }

    columns = ["fact", "relation", "subject", "object", "paraphrase", "template", "prompt", "in_subject"]
    table = pd.DataFrame(rows, columns=columns)
    measured = pd.DataFrame(
        _columns(runner, candidates, right, answer, guessed[text])
        for (_, candidates, right), answer, text in zip(asked, answers, without_subject, strict=False)
    )
    table = table.drop(columns="in_subject").join(measured).assign(in_subject=table["in_subject"])
    return table, framing.settings(runner, asked[0][0])


class _Tokenised:
    """Each relation's objects as tokens. They depend on a prompt's end alone, and are made once for each."""

    def __init__(self, runner: Runner, facts: Facts) -> None:
        self._tokenizer = runner.tokenizer
        self._names = {relation: dict.fromkeys(names) for relation, names in facts.objects.items()}
        for fact in facts:  # a set that was joined from others may have more
            self._names.setdefault(fact.relation, {}).update(dict.fromkeys(fact.objects))
        self._known: dict[tuple[str, int, str], tuple[_Candidates, int]] = {}

    def after(self, query: Query, relation: str) -> _Candidates:
        ending = (relation, query.ids[-1], query.text[-2:])
        if ending not in self._known:
            names = self._names[relation]
            tokens = tuple(self._continuation(query.text, spaced(query.text, name)) for name in names)
            places = {name: place for place, name in enumerate(names)}
            self._known[ending] = _Candidates(places, tokens, content_key(tokens)), max(map(len, tokens))
        candidates, longest = self._known[ending]
        self._tokenizer.require_fit(len(query.ids) + longest - 1, query.text)
        return candidates

    def _continuation(self, prompt: str, text: str) -> Ids:
        try:
            return self._tokenizer.continuation(prompt, text)
        except RelrecallError:  # without spaces, as in Chinese, a token may straddle the prompt's end
            return self._tokenizer.continuation("\n", text)


def _with_pronoun(prompt: str, subject: Extent, pronoun: str) -> str:
    before, after = prompt[: subject[0]], prompt[subject[1] :]
    if pronoun == "it" and after.startswith(("'s ", "\N{RIGHT SINGLE QUOTATION MARK}s ")):
        pronoun, after = "its", after[2:]
    if before.lower().split()[-1:] in (["the"], ["a"], ["an"]):
        before = before[: before.rstrip().rfind(" ") + 1]
    return before + (pronoun if before.strip() else pronoun.capitalize()) + after


def _columns(
    runner: Runner, candidates: _Candidates, right: Sequence[int], answer: Answer, guessed: set[int]
) -> dict[str, Any]:
    return {
        "probability": math.exp(answer.log_probability),
        "log_probability": answer.log_probability,
        "rank": answer.rank,
        "top_prediction": runner.tokenizer.decode(answer.top_tokens[:1]),
        "top_probability": math.exp(answer.top_log_probability),
        "is_top": answer.is_top,
        "candidate": next(itertools.islice(candidates.places, answer.candidate, None)),
        "candidate_probability": math.exp(answer.candidate_log_probability),
        "correct": answer.candidate in right,
        "guessable": any(candidates.tokens[place][0] in guessed for place in right),
    }
