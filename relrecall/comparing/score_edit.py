"""Scoring an edit to a model's weights, as ROME does (Meng et al. 2022)."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from relrecall.comparing.edit_scores import EFFICACY, MODELS, NEIGHBOURHOOD, PARAPHRASE, EditScores
from relrecall.datasets.fact_sources import FactsLike
from relrecall.datasets.facts import Fact, Facts
from relrecall.datasets.mentions import whole_word_spans
from relrecall.datasets.templates import cut_at_object, fill, warn_of_unfilled_slots, with_spacing
from relrecall.errors import RelrecallError
from relrecall.extents import Extent
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_runner
from relrecall.network.editing.positions import Span, token_in
from relrecall.network.runner import Runner
from relrecall.network.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import FramingOptions, MentionOptions, RunningOptions
from relrecall.options.recall import ContextOptions
from relrecall.questions.framing import Chat, Framing, Occurrence, with_spans
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run
from relrecall.questions.searches import Continuation, continued
from relrecall.questions.targets import with_target
from relrecall.runs.jobs import Client


@analysis(ContextOptions, MentionOptions, RunningOptions)
def score_edit(
    before: ModelLike,
    after: ModelLike,
    facts: FactsLike,
    *,
    context: bool = ContextOptions.context,
    occurrence: Occurrence = MentionOptions.occurrence,
    bos: Bos | NotGiven = FramingOptions.bos,
    chat: Chat | NotGiven = FramingOptions.chat,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
) -> EditScores:
    """Measure whether an edit made the model prefer each fact's rival, on its prompt, its paraphrases and no others.

    Args:
        before: The model as it was: a `Model`, or anything that `load_model` takes. Its framing serves both.
        after: The edited model. If your tool edits in place, give it a `copy.deepcopy` of the model.
        facts: `Facts`, or anything that `load_facts` takes, with the new object as each one's `rival`. A fact's
            paraphrases are its `paraphrases` and its relation's other templates. They get its context, and its
            neighbours, which are about other subjects, do not.
    """
    runners = dict(zip(MODELS, map(load_runner, (before, after)), strict=True))
    framing = Framing.of(runners["before"], bos, chat, occurrence, context)
    if runners["after"].framing and Framing.of(runners["after"], bos, chat, occurrence, context) != framing:
        raise RelrecallError(
            "The two models are framed in different ways. Pass bos= and chat=, which serve both."
        )
    _require_two_models(*runners.values())
    facts = framing.facts(facts, rival=True)
    named = [token_in(token) for runner in runners.values() for token in runner.named_tokens]
    needs_subject = any(isinstance(each, Span) and each.name in ("subject", "relation") for each in named)
    if needs_subject and any(fact.neighbours for fact in facts):
        raise RelrecallError(
            "A neighbour's prompt does not say where its subject is, so an edit by that span would miss it and look "
            "specific. Name the edit's token by its text, as in token='Paris', or leave the neighbours out."
        )

    table = pd.DataFrame()
    for model, runner in runners.items():
        runner.warn_of_rounding("scores")
        asked = [
            (number, fact, measure, question)
            for number, fact in enumerate(facts)
            for measure, question in _questions(runner, framing, facts, fact, needs_subject)
        ]
        paths = [
            with_target(runner, question, str(answer)).path()
            for _, fact, _, question in asked
            for answer in (fact.rival, fact.object)
        ]
        runner.warn_of_idle_edits(paths)
        found = continued(Run(runner, cache, client), list(map(Continuation, paths)))
        per_token = np.array(
            [sum(own.log_probabilities) / len(path.target) for own, path in zip(found, paths, strict=True)]
        )
        table[f"margin_{model}"] = per_token[::2] - per_token[1::2]
    rows = [
        (number, fact.relation, fact.subject, fact.object, fact.rival, measure, question.prompt)
        for number, fact, measure, question in asked
    ]
    prompts = pd.DataFrame(
        rows, columns=["fact", "relation", "subject", "object", "rival", "measure", "prompt"]
    )
    warn_of_unfilled_slots(prompts["prompt"][prompts["measure"] != EFFICACY])
    settings = runner.settings | facts.settings | framing.settings(runner, asked[0][-1])
    return EditScores(settings=settings | {"before": runners["before"].settings}, prompts=prompts.join(table))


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
