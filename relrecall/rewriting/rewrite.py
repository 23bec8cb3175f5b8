"""Rewriting facts, as ROME does (Meng et al. 2022), for one fact or for many in one model."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd
import torch

from relrecall.comparing.edit_scores import warn_of_damage
from relrecall.comparing.score_edit import Exam
from relrecall.datasets.fact_sources import FactsLike
from relrecall.datasets.facts import Facts
from relrecall.datasets.prose import ProseLike
from relrecall.errors import RelrecallError, require_count
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_runner
from relrecall.network.runner import Runner
from relrecall.network.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import MentionOptions, PathOptions, RunningOptions
from relrecall.options.recall import ContextOptions
from relrecall.options.rewriting import EditedLayerOptions, PerplexityOptions, RewritingOptions
from relrecall.questions.engine.generation import generate
from relrecall.questions.framing import Chat, Framing, Occurrence
from relrecall.questions.resuming import Run
from relrecall.rewriting.layers_result import RewritingByLayer
from relrecall.rewriting.moments import reads_of
from relrecall.rewriting.requests import Request, facts_to_rewrite, named, requests_of, require_own_keys
from relrecall.rewriting.result import Rewriting, reference_states
from relrecall.rewriting.rewriter import Rewriter, Solution, checked_layers, checked_prefixes, layers_at
from relrecall.rewriting.trial_facts import TRIAL_FACTS
from relrecall.runs.jobs import Client

TRIAL_DEPTHS = (0.15, 0.25, 0.35, 0.45)  # published edits lie at 0.16 to 0.35
TRIAL_SIZE, FEWEST_TRIED, TRIAL_TEXTS = 8, 4, 24
TRIAL_CHAT = "Tell me a fact."
SHOWN_FACTS, SHOWN_TOKENS = 5, 12
MOST_CROSSTALK = 1e-2  # the share of one fact's change that another's key may get
OPTIONS = (RewritingOptions, PerplexityOptions, ContextOptions, MentionOptions, PathOptions, RunningOptions)


@analysis(EditedLayerOptions, *OPTIONS)
def rewrite(
    model: ModelLike,
    facts: FactsLike,
    *,
    layer: int | None = EditedLayerOptions.layer,
    texts: ProseLike | None = RewritingOptions.texts,
    prefixes: Sequence[str] = RewritingOptions.prefixes,
    ridge: float = RewritingOptions.ridge,
    held_out: ProseLike | None = PerplexityOptions.held_out,
    context: bool = ContextOptions.context,
    occurrence: Occurrence = MentionOptions.occurrence,
    bos: Bos | NotGiven = MentionOptions.bos,
    chat: Chat | NotGiven = MentionOptions.chat,
    fast: bool = PathOptions.fast,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
) -> Rewriting:
    """Write each fact's rival into one MLP's weights, all in one model, and score that edit.

    The model is not changed. The result's `apply` gives the edited one.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        facts: `Facts`, or anything that `load_facts` takes, with the new object as each one's `rival`. Their
            `paraphrases` and `neighbours` are only scored, as by `score_edit`, and never learnt.
    """
    runner = load_runner(model)
    framing, prefixes = Framing.of(runner, bos, chat, occurrence, context), checked_prefixes(prefixes)
    if layer is not None:
        require_count(0, layer=layer)
    layers = layers_at(runner, TRIAL_DEPTHS) if layer is None else checked_layers(runner, "layer", layer)
    facts = facts_to_rewrite(framing, facts)
    requests = requests_of(runner, framing, facts, prefixes)
    require_own_keys(facts, requests)
    run = Run(runner, cache, client)
    rewriter = Rewriter.of(run, framing, layers, texts, held_out, ridge, fast=fast)
    exam = Exam(run, framing, facts, rewriter.held_out)

    trial = _trial(rewriter, layers, prefixes, facts) if layer is None else None
    ((solution, losses),) = rewriter.solved(requests, layers if trial is None else [trial.best_layer])
    _require_apart(facts, solution)
    edited = runner.with_only([*runner.edits, solution.edit()])
    scores = exam.together(run._replace(runner=edited))
    warn_of_damage(scores)
    return Rewriting(
        settings=scores.settings | rewriter.settings | {"layer": solution.layer, "prefixes": prefixes},
        prompts=scores.prompts,
        texts=scores.texts,
        rewritten=facts.keeping(*["context"] * context, "rival", "spans", "paraphrases", "neighbours"),
        **solution._asdict(),
        losses=losses,
        continuations=_continuations(runner, edited, facts, requests[:SHOWN_FACTS]),
        trial=trial,
        reference=reference_states(runner).states,
    )


def _trial(
    rewriter: Rewriter, layers: Sequence[int], prefixes: Sequence[str], facts: Facts
) -> RewritingByLayer:
    """On other subjects and other texts than those that are reported."""
    subjects = {fact.subject.casefold().removeprefix("the ") for fact in facts}
    others = [fact for fact in TRIAL_FACTS if fact.subject.casefold().removeprefix("the ") not in subjects]
    if len(others) < FEWEST_TRIED:
        raise RelrecallError(
            "These are the facts on which layers are tried, so none can be chosen. Give layer=."
        )
    # A user's own turns are about their facts, so these get a turn that fits any.
    chat = TRIAL_CHAT if rewriter.framing.chat else False
    runner, framing = (
        rewriter.run.runner,
        replace(rewriter.framing, chat=chat, context=False, occurrence=None),
    )
    rewriter = replace(rewriter, framing=framing)
    tried = facts_to_rewrite(framing, others[:TRIAL_SIZE])
    requests = requests_of(runner, framing, tried, prefixes)
    by_layer = rewriter.tried(tried, requests, layers, rewriter.sample.texts[:TRIAL_TEXTS])
    return RewritingByLayer(settings=by_layer[layers[0]].settings, by_layer=by_layer)


def _require_apart(facts: Facts, solution: Solution) -> None:
    keys = solution.keys
    errors = (reads_of(solution.directions, keys) @ keys.T - torch.eye(len(keys))).abs()
    if len(keys) > keys.shape[1]:
        raise RelrecallError(
            f"An MLP with {keys.shape[1]:,} neurons cannot tell {len(keys):,} keys apart. Rewrite fewer facts."
        )
    if not errors.max() <= MOST_CROSSTALK:
        units = torch.nn.functional.normalize(keys, dim=1)
        nearest = divmod(int((units @ units.T).fill_diagonal_(-1).argmax()), len(keys))
        raise RelrecallError(
            f"Layer {solution.layer} cannot tell these facts' keys apart. The most alike are {named(facts, nearest)}. "
            "Leave one of them out, or choose a later layer."
        )


def _continuations(before: Runner, after: Runner, facts: Facts, requests: Sequence[Request]) -> pd.DataFrame:
    questions = [request.prompts[0] for request in requests]
    paths = [replace(each, target=(), read=range(1)).path() for each in questions]
    room = before.tokenizer.max_tokens + 1 - max(len(path.ids) for path in paths)
    return pd.DataFrame(
        {
            "prompt": [each.prompt for each in questions],
            "rival": [fact.rival for fact in facts[: len(requests)]],
            "before": generate(before, paths, min(SHOWN_TOKENS, room)),
            "after": generate(after, paths, min(SHOWN_TOKENS, room)),
        }
    )
