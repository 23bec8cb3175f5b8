"""Which layer takes an edit, beside where the facts' trace points (Hase et al. 2023)."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from relrecall.datasets.fact_sources import FactsLike
from relrecall.datasets.facts import Facts, bare, with_one_object
from relrecall.datasets.prose import ProseLike
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_model, load_runner
from relrecall.network.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import MentionOptions, PathOptions, RunningOptions
from relrecall.options.recall import ContextOptions
from relrecall.options.rewriting import PerplexityOptions, RewritingOptions, TriedLayersOptions
from relrecall.questions.framing import Chat, Framing, Occurrence
from relrecall.questions.resuming import Run
from relrecall.rewriting.layers_result import RewritingByLayer
from relrecall.rewriting.requests import facts_to_rewrite, requests_of
from relrecall.rewriting.rewrite import OPTIONS
from relrecall.rewriting.rewriter import Rewriter, checked_layers, checked_prefixes, layers_at
from relrecall.runs.jobs import Client
from relrecall.tracing.restoring.restoration import SUBJECT
from relrecall.tracing.studies.averages import AT_SUBJECT, ROLES
from relrecall.tracing.studies.known_result import KnownFacts
from relrecall.tracing.trace import trace_facts

MOST_LAYERS = 12


@analysis(TriedLayersOptions, *OPTIONS)
def rewrite_layers(
    model: ModelLike,
    facts: FactsLike,
    *,
    layers: Sequence[int] | None = TriedLayersOptions.layers,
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
) -> RewritingByLayer:
    """Rewrite each fact in each layer, in a model of its own, and set the scores beside the facts' causal trace.

    The trace is of the true object, and restores MLPs at the subject's last token. The best layer's scores here are
    flattered by its choice, so report those of `rewrite` on other facts.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        facts: As for `rewrite`. Those with several objects are left out, and counted.
    """
    model = load_model(model)
    runner = load_runner(model)
    framing, prefixes = Framing.of(runner, bos, chat, occurrence, context), checked_prefixes(prefixes)
    if layers is None:
        layers = layers_at(runner, np.linspace(0, 1 - 2 / runner.n_layers, MOST_LAYERS))
    layers = checked_layers(runner, "layers", layers)
    facts = with_one_object(facts_to_rewrite(framing, facts))
    requests = requests_of(runner, framing, facts, prefixes)
    rewriter = Rewriter.of(Run(runner, cache, client), framing, layers, texts, held_out, ridge, fast=fast)
    plain = [bare(fact, ["context"]) for fact in facts]  # one fact may come with several rivals
    distinct = replace(facts, items=tuple(dict.fromkeys(plain)))
    trace = trace_facts(
        model,
        distinct,
        kind="mlp",
        token=SUBJECT,
        context=context,
        occurrence=occurrence,
        bos=bos,
        chat=chat,
        fast=fast,
        cache=cache,
        client=client,
    )
    by_layer = rewriter.tried(facts, requests, layers, rewriter.held_out)
    return RewritingByLayer(
        settings=by_layer[layers[0]].settings | rewriter.settings | {"layers": layers, "prefixes": prefixes},
        by_layer=by_layer,
        trace=trace,
        effects=_effects(trace, distinct, plain),
    )


def _effects(trace: KnownFacts, traced: Facts, facts: Sequence[object]) -> pd.DataFrame:
    """For each of `facts` that passed the gate, and each layer."""
    passing = trace.facts[trace.facts["traced"]]
    places = {traced[row]: place for place, row in enumerate(np.flatnonzero(trace.facts["traced"]))}
    rows = [
        (number, layer, effect, passing["total_effect"].iloc[places[fact]])
        for number, fact in enumerate(facts)
        if fact in places
        for layer, effect in enumerate(
            trace.effects["noise", "mlp"][places[fact], ROLES.index(AT_SUBJECT)].tolist()
        )
    ]
    columns = {"fact": int, "layer": int, "indirect_effect": float, "total_effect": float}
    return pd.DataFrame(rows, columns=list(columns)).astype(columns)
