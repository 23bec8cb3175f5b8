"""Scoring an edit to a model's weights, as ROME does (Meng et al. 2022)."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pandas as pd
import torch

from relrecall.comparing.edit_scores import EFFICACY, NEIGHBOURHOOD, PARAPHRASE, EditScores, warn_of_damage
from relrecall.datasets.fact_sources import FactsLike
from relrecall.datasets.facts import Fact, Facts
from relrecall.datasets.mentions import whole_word_spans
from relrecall.datasets.prose import ProseLike, held_out_prose
from relrecall.datasets.templates import cut_at_object, fill, warn_of_unfilled_slots, with_spacing
from relrecall.errors import RelrecallError
from relrecall.extents import Extent
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_runner
from relrecall.network.editing.positions import Span, token_in
from relrecall.network.runner import Runner
from relrecall.network.running.passes import Path
from relrecall.network.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import FramingOptions, MentionOptions, RunningOptions
from relrecall.options.recall import ContextOptions
from relrecall.options.rewriting import PerplexityOptions
from relrecall.plurals import counted
from relrecall.questions.framing import Chat, Framing, Occurrence, with_spans
from relrecall.questions.passages import passages
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run
from relrecall.questions.searches import Continuation, continued
from relrecall.questions.slots import slots_in, turns_of
from relrecall.questions.targets import with_target
from relrecall.runs.cache import content_key
from relrecall.runs.jobs import Client

FEWEST_TEXTS = 3  # on which one of many edits, each alone, has its perplexity measured


@analysis(PerplexityOptions, ContextOptions, MentionOptions, RunningOptions)
def score_edit(
    before: ModelLike,
    after: ModelLike | Sequence[ModelLike] | Callable[[Fact], ModelLike],
    facts: FactsLike,
    *,
    held_out: ProseLike | None = PerplexityOptions.held_out,
    context: bool = ContextOptions.context,
    occurrence: Occurrence = MentionOptions.occurrence,
    bos: Bos | NotGiven = FramingOptions.bos,
    chat: Chat | NotGiven = FramingOptions.chat,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
) -> EditScores:
    """Measure whether an edit made the model prefer each fact's rival, on its prompt, its paraphrases and no others.

    The change in perplexity on ordinary text shows whether the model survived it.

    Args:
        before: The model as it was: a `Model`, or anything that `load_model` takes. Its framing serves both.
        after: The edited model. If your tool edits in place, give it a `copy.deepcopy` of the model. To score each
            edit alone, give a list with a model for each fact, or a function that makes a fact's model. The edits
            then share the held-out texts out, at least three to each.
        facts: `Facts`, or anything that `load_facts` takes, with the new object as each one's `rival`. A fact's
            paraphrases are its `paraphrases` and its relation's other templates. They get its context, and its
            neighbours, which are about other subjects, do not. An edit by `Span("subject")` must reach every prompt:
            a paraphrase then needs the subject, in any case or as `[X]`, and there can be no neighbours.
    """
    original = load_runner(before)
    framing = Framing.of(original, bos, chat, occurrence, context)
    facts = framing.facts(facts, rival=True)

    def edited(model: ModelLike) -> Run:
        runner = load_runner(model)
        if runner.framing and Framing.of(runner, bos, chat, occurrence, context) != framing:
            raise RelrecallError(
                "The two models are framed in different ways. Pass bos= and chat=, which serve both."
            )
        _require_two_models(original, runner)
        runner.warn_of_rounding("scores")
        return Run(runner, cache, client)

    if isinstance(after, list | tuple) and len(after) != len(facts):
        raise RelrecallError(
            f"after has {counted(len(after), 'model')} for {counted(len(facts), 'fact')} with a rival, repeats aside. "
            "Give one model for them all, or one for each."
        )
    original.warn_of_rounding("scores")
    exam = Exam(Run(original, cache, client), framing, facts, held_out_prose(held_out))
    if isinstance(after, list | tuple):
        scores = exam.each_alone(map(edited, after))
    elif callable(after) and not isinstance(after, torch.nn.Module):
        scores = exam.each_alone(edited(after(fact)) for fact in facts)
    else:
        scores = exam.together(edited(cast(ModelLike, after)))
    warn_of_damage(scores)
    return scores


class Exam:
    """Some facts' prompts and some texts. The model as it was answers at once, before any editor can change it."""

    def __init__(self, before: Run, framing: Framing, facts: Facts, texts: Sequence[str]) -> None:
        self._framing, self._facts, self._texts = framing, facts, texts
        asked = self._asked(before.runner, range(len(facts)))
        rows = [
            (number, fact.relation, fact.subject, fact.object, fact.rival, measure, question.prompt)
            for number, fact, measure, question in asked
        ]
        prompts = pd.DataFrame(
            rows, columns=["fact", "relation", "subject", "object", "rival", "measure", "prompt"]
        )
        warn_of_unfilled_slots(prompts["prompt"][prompts["measure"] != EFFICACY])
        self._prompts = prompts.join(_answers(before, asked).add_suffix("_before"))
        self._read = self._reading(before, range(len(texts))).rename(columns={"loss": "loss_before"})
        if not self._read["tokens"].all():
            raise RelrecallError(
                "A held-out text is a single token, which nothing predicts. Give longer texts."
            )
        self._before = before.runner.settings
        self._settings = facts.settings | framing.settings(before.runner, asked[0][-1])
        self._settings |= {"held_out_hash": content_key(list(texts))[:12]}

    def together(self, after: Run) -> EditScores:
        answers = _answers(after, self._asked(after.runner, range(len(self._facts))))
        return self._scores(after.runner.settings, answers, self._reading(after, range(len(self._texts))))

    def each_alone(self, afters: Iterable[Run]) -> EditScores:
        """One model for each fact. None is kept once it has answered."""
        n_texts, answers, readings = len(self._texts), [], []
        share = min(n_texts, max(FEWEST_TEXTS, math.ceil(n_texts / len(self._facts))))
        for number, after in enumerate(afters):
            answers.append(_answers(after, self._asked(after.runner, [number])))
            own = [(number * share + place) % n_texts for place in range(share)]
            readings.append(self._reading(after, own).assign(fact=number))
        return self._scores(
            self._before, pd.concat(answers, ignore_index=True), pd.concat(readings), alone=True
        )

    def _scores(
        self, model: dict[str, Any], answers: pd.DataFrame, reading: pd.DataFrame, *, alone: bool = False
    ) -> EditScores:
        after = reading.drop(columns="tokens").rename(columns={"loss": "loss_after"})
        texts = after.merge(self._read, "left", "text")
        return EditScores(
            settings=model | self._settings | {"before": self._before},
            prompts=self._prompts.join(answers.add_suffix("_after")),
            texts=texts.filter(["fact", "text", "tokens", "loss_before", "loss_after"]),
            alone=alone,
        )

    def _asked(self, runner: Runner, numbers: Iterable[int]) -> list[tuple[int, Fact, str, Question]]:
        facts, named = self._facts, map(token_in, runner.named_tokens)
        needs_subject = any(isinstance(each, Span) and each.name in ("subject", "relation") for each in named)
        if needs_subject and any(fact.neighbours for fact in facts):
            raise RelrecallError(
                "A neighbour's prompt does not say where its subject is, so an edit by that span would miss it and "
                "look specific. Name the edit's token by its text, as in token='Paris', or leave the neighbours out."
            )
        return [
            (number, facts[number], measure, question)
            for number in numbers
            for measure, question in _questions(runner, self._framing, facts, facts[number], needs_subject)
        ]

    def _reading(self, run: Run, numbers: Sequence[int]) -> pd.DataFrame:
        """By `text`, how many `tokens` are predicted, and their summed negative log-probability."""
        owners, paths = [], []
        for number in numbers:
            for passage in passages(run.runner, self._framing, self._texts[number]):
                ids, start = passage.prompt + passage.target, len(passage.prompt) or 1
                if ids[start:]:  # to an edit, a passage's last token is the last that is run
                    owners.append(number)
                    paths.append(Path(ids[:start], ids[start:], {"last": (len(ids) - 2,)}))
        found = continued(run, list(map(Continuation, paths)))
        rows = [
            (number, len(path.target), -sum(own.log_probabilities))
            for number, path, own in zip(owners, paths, found, strict=True)
        ]
        totals = pd.DataFrame(rows, columns=["text", "tokens", "loss"]).groupby("text").sum()
        return totals.reindex(numbers, fill_value=0).reset_index()


def _answers(run: Run, asked: Sequence[tuple[int, Fact, str, Question]]) -> pd.DataFrame:
    """For each prompt, its `margin`, and the rival's probability `p`."""
    paths = [
        with_target(run.runner, question, str(answer)).path()
        for _, fact, _, question in asked
        for answer in (fact.rival, fact.object)
    ]
    run.runner.warn_of_idle_edits(paths)
    totals = np.array([sum(own.log_probabilities) for own in continued(run, list(map(Continuation, paths)))])
    per_token = totals / [len(path.target) for path in paths]
    return pd.DataFrame({"margin": per_token[::2] - per_token[1::2], "p": np.exp(totals[::2])})


def _require_two_models(before: Runner, after: Runner) -> None:
    """An editor that works in place changes every `Model` that was made of those weights."""
    has_same_code = (before.is_cacheable and after.is_cacheable) or (
        before.tracker is after.tracker and before.edits == after.edits
    )
    if has_same_code and before.fingerprint == after.fingerprint:
        raise RelrecallError(
            "before and after have the same weights and edits, so there is nothing to score. If your tool edits "
            "in place, it has changed both: give it a copy.deepcopy of the model, or load before afresh."
        )


def _questions(
    runner: Runner, framing: Framing, facts: Facts, fact: Fact, needs_subject: bool
) -> Iterator[tuple[str, Question]]:
    """Each of a fact's prompts, with the measure that it counts for."""
    own, *templated = framing.of_fact(runner, facts, fact)
    yield EFFICACY, own
    yield from ((PARAPHRASE, question) for question in templated)
    yield from (
        (PARAPHRASE, _paraphrase(runner, framing, fact, text, needs_subject)) for text in fact.paraphrases
    )
    if fact.neighbours and "subject" in slots_in(turns_of(framing.chat)):
        raise RelrecallError(
            "The chat has a slot for {subject}, and a neighbour's prompt does not say what its subject is. Use a chat "
            "without that slot, or leave the neighbours out."
        )
    for prompt, has_space in (_cut(text, fact) for text in fact.neighbours):
        yield NEIGHBOURHOOD, _spaced(with_spans(framing.question(runner, prompt), fact), has_space)


def _paraphrase(runner: Runner, framing: Framing, fact: Fact, text: str, needs_subject: bool) -> Question:
    """`needs_subject` says that an edit acts by a span that depends on the subject's place."""
    prompt, has_space = _cut(text.replace("{}", "[X]", 1) if fact.subject not in text else text, fact)
    if prompt.count("[X]") == 1:
        prompt, place = fill(prompt, fact.subject)
        mentions: tuple[Extent, ...] = (place,)
    else:
        mentions = _mentions(prompt, fact.subject)
    if needs_subject and len(mentions) > 1 and framing.occurrence is None:
        raise RelrecallError(
            f"The paraphrase {text!r:.80} names its subject more than once. Say which mention the edit means: write "
            "it as [X], or pass occurrence=."
        )
    if mentions:
        return _spaced(framing.located(runner, prompt, mentions[-1], fact), has_space)
    if needs_subject or (framing.context and fact.context):
        raise RelrecallError(
            f"The paraphrase {text!r:.80} does not have the subject {fact.subject!r}, which an edit by span and a "
            "context need. Write the subject there as it is, or as [X]. An edit may also name its token by a text."
        )
    return _spaced(with_spans(framing.question(runner, prompt), fact), has_space)


def _spaced(question: Question, has_space: bool | None) -> Question:
    """The question, with the spacing that its slot gave the answer, if it had one."""
    return (
        question
        if has_space is None
        else replace(question, template=with_spacing(question.prompt, has_space))
    )


def _cut(text: str, fact: Fact) -> tuple[str, bool | None]:
    """The prompt before any slot for the object, and whether a space stands before that."""
    prompt, has_space = cut_at_object(text)
    ending = prompt.rstrip(". ")
    if has_space is None and ending.endswith(f" {fact.object}") and not ending.endswith(fact.subject):
        raise RelrecallError(
            f"The prompt {text!r:.80} already ends in its object. Cut it there, or mark the answer's place with [Y]."
        )
    return prompt, has_space


def _mentions(prompt: str, subject: str) -> tuple[Extent, ...]:
    """Where the subject stands as it is written; failing that, in another case, as after a sentence's start."""
    lower = (
        "".join(letter.lower()[0] for letter in text) for text in (prompt, subject)
    )  # of the same length
    return whole_word_spans(prompt, subject) or whole_word_spans(*lower)
