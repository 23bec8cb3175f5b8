"""How linear each relation is: faithfulness and causality, beside baselines."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from relrecall.datasets.fact_sources import FactsLike
from relrecall.datasets.facts import with_one_object
from relrecall.errors import RelrecallError, require_count
from relrecall.linear_maps.estimation import require_layers, require_numbers
from relrecall.linear_maps.prompts import Demonstrated, objects_of, template_of
from relrecall.linear_maps.scores import METRICS, LREScores
from relrecall.linear_maps.trials import TRIALS, Outcome, Protocol, Relation
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_runner
from relrecall.network.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import FramingOptions, MemoryOptions, RunningOptions
from relrecall.options.recall import MapTrialOptions
from relrecall.questions.framing import Chat, Framing
from relrecall.questions.resuming import Run
from relrecall.runs.jobs import Client

RANK_SHARES = (1 / 96, 1 / 48, 1 / 24, 1 / 12, 1 / 6, 1 / 3)  # of d_model
MOST_LAYERS = 12


@analysis(MapTrialOptions, FramingOptions, MemoryOptions, RunningOptions)
def evaluate_lre(
    model: ModelLike,
    facts: FactsLike,
    *,
    layers: Sequence[int] | None = MapTrialOptions.layers,
    betas: Sequence[float] = MapTrialOptions.betas,
    ranks: Sequence[int] | None = MapTrialOptions.ranks,
    causality: bool = MapTrialOptions.causality,
    n_train: int = MapTrialOptions.n_train,
    draws: int = MapTrialOptions.draws,
    most_facts: int = MapTrialOptions.most_facts,
    seed: int = MapTrialOptions.seed,
    context: bool = MapTrialOptions.context,
    bos: Bos | NotGiven = FramingOptions.bos,
    chat: Chat | NotGiven = FramingOptions.chat,
    memory_budget: float | None = MemoryOptions.memory_budget,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
) -> LREScores:
    """Fit and test a linear map for each relation. Half of a draw's other known facts choose its settings.

    A draw needs four known facts in each half, and more than one object, or a map that ignores the subject would be
    faithful. The prompt ends in whatever tokens all the relation's objects begin with, such as " 19". Objects that
    then share a token which is only a part of a number or a letter are left out.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        facts: `Facts`, or anything that `load_facts` takes. Each relation's first template is used.
    """
    runner = load_runner(model)
    framing = Framing.of(runner, bos, chat, context=context)
    facts = with_one_object(framing.facts(facts))
    runner.require("unembedding", "A linear relational embedding")
    require_count(2, n_train=n_train)
    require_count(draws=draws, most_facts=most_facts)
    require_count(0, seed=seed)
    if layers is None:
        layers = np.linspace(0, max(0, runner.n_layers - 2), MOST_LAYERS).round().astype(int).tolist()
    if ranks is None:
        ranks = [max(1, round(share * runner.d_model)) for share in RANK_SHARES]
    layers, betas, ranks = (
        _choices(name, given) for name, given in (("layers", layers), ("betas", betas), ("ranks", ranks))
    )
    require_layers(runner, layers)
    require_numbers(beta=betas[0])
    require_count(rank=ranks[0])
    runner.warn_of_rounding("scores")
    protocol = Protocol(layers, betas, ranks if causality else (), n_train, draws, most_facts, seed)

    relations, samples = [], []
    for name in dict.fromkeys(fact.relation for fact in facts):
        own, template = tuple(fact for fact in facts if fact.relation == name), template_of(facts, name, None)
        samples.append(Demonstrated(runner, framing, template).question(own[0], own[:n_train]))
        relations.append(Relation(name, template, own, objects_of(facts, name), samples[-1].ids))
    runner.warn_of_idle_edits(
        [
            Demonstrated(runner, framing, relation.template).question(fact, ()).path()
            for relation in (relations if runner.named_tokens else ())
            for fact in relation.facts
        ]
    )
    outcomes = Run(runner, cache, client).map(
        TRIALS, relations, unkeyed={"budget": memory_budget}, protocol=protocol, framing=framing
    )
    options = {
        name: list(value) if isinstance(value, tuple) else value for name, value in protocol._asdict().items()
    }
    return LREScores(
        settings=runner.settings | facts.settings | options | framing.settings(runner, samples[0]),
        **_tables(
            {relation.name: outcome for relation, outcome in zip(relations, outcomes, strict=True)}, layers
        ),
    )


def _choices(name: str, given: Any) -> tuple[Any, ...]:
    values = np.atleast_1d(given)
    if not values.size or values.dtype.kind not in "iuf":
        raise RelrecallError(f"{name} must be one number or a list of them, not {given!r:.60}.")
    return tuple(np.unique(values).tolist())


def _tables(results: dict[str, Outcome], layers: Sequence[int]) -> dict[str, Any]:
    draws = [
        ({"relation": name, "draw": number}, trial)
        for name, result in results.items()
        for number, trial in enumerate(result.trials)
    ]
    tested = [pd.DataFrame(key | trial["facts"]) for key, trial in draws]
    facts = (
        pd.concat(tested, ignore_index=True) if tested else pd.DataFrame(columns=["relation", "faithfulness"])
    )
    metrics = [metric for metric in METRICS if metric in facts]
    facts = facts.astype(dict.fromkeys(metrics, float))
    relations = pd.DataFrame(
        [(name, result.asked, result.known, result.status) for name, result in results.items()],
        columns=["relation", "asked", "known", "status"],
    )
    by_layer = [
        (*key.values(), *cell) for key, trial in draws for cell in zip(layers, trial["by_layer"], strict=True)
    ]
    return {
        "relations": relations.join(facts.groupby("relation")[metrics].mean(), on="relation"),
        "trials": pd.DataFrame(
            [key | trial["settings"] for key, trial in draws],
            columns=["relation", "draw", "layer", "beta", "edit_layer", "rank"],
        ),
        "facts": facts,
        "layers": pd.DataFrame(by_layer, columns=["relation", "draw", "layer", "faithfulness"]),
    }
