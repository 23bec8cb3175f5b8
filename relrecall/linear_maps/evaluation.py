"""How linear each relation is: faithfulness and causality, beside baselines."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from relrecall.datasets.fact_sources import as_facts
from relrecall.datasets.facts import with_one_object
from relrecall.errors import RelrecallError, require_count
from relrecall.flow.resuming import Run
from relrecall.knowledge_scores.knowledge import ALL_RELATIONS, share_bars
from relrecall.linear_maps.estimation import require_layers, require_numbers
from relrecall.linear_maps.prompts import Demonstrated, template_of
from relrecall.linear_maps.trials import FEWEST_TESTED, SCORED, Protocol, Relation, run_relations
from relrecall.models.load import load_runner
from relrecall.questions.framing import Framing, describe_framing
from relrecall.results.intervals import NORMAL_QUANTILE, mean_intervals, wilson_interval, with_interval
from relrecall.results.phrases import counted, describe_model
from relrecall.results.result import Page, Result
from relrecall.tracing.engine.paths import MEMORY_BUDGET
from relrecall.views.blocks import Curves, Heading, Headline, Lead, Note, Table

METRICS = ("faithfulness", "prefix_faithfulness", "causality", "identity", "translation", "most_common")
BETAS = (0.5, 1.0, 1.5, 2.25, 3.0, 4.0, 5.0)
RANK_SHARES = (1 / 96, 1 / 48, 1 / 24, 1 / 12, 1 / 6, 1 / 3)  # of d_model
CAPTION = (
    "Longer is more linear. Identity unembeds the subject's state as it is, translation adds one vector to it, "
    "and most common always gives one object. Bars are 95% intervals over facts and draws."
)
MOST_LAYERS = 12


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LREScores(Result):
    """How well one linear map stands in for the model, on each relation.

    Attributes:
        relations: One row per `relation`: how many facts were `asked` and are `known`; its `status`, "scored",
            "too few known facts" or "known facts share one object"; and the metrics. `faithfulness` is the share of
            tested facts whose object's first token is the map's top one; for `prefix_faithfulness`, as for the
            authors, any start of the object will do. `causality` is the share whose edit makes the model say another
            subject's object. The baselines are `identity` (unembed `s`), `translation` (add the mean `z - s`) and
            the `most_common` object.
        trials: One row per relation and `draw`: the `layer` and `beta` chosen, and for edits `edit_layer` and `rank`.
        facts: One row per tested fact of each draw, with the map's `prediction` and each metric's outcome.
        layers: By relation, draw and `layer`: the `faithfulness` at the best beta, on the facts that chose it.
    """

    relations: pd.DataFrame
    trials: pd.DataFrame
    facts: pd.DataFrame
    layers: pd.DataFrame

    @property
    def intervals(self) -> pd.DataFrame:
        """Each `relation`'s metrics with 95% intervals over facts and draws; and their means, over relations."""
        rows = [
            (relation, metric, *_share(outcomes.dropna(subset=metric), metric))
            for relation, outcomes in self.facts.groupby("relation", sort=False)
            for metric in METRICS
            if metric in outcomes and outcomes[metric].notna().any()
        ]
        table = pd.DataFrame(rows, columns=["relation", "metric", "value", "low", "high"])
        if table.empty:
            return table
        means = (
            mean_intervals(table, ["metric"], "value").drop(columns="count").assign(relation=ALL_RELATIONS)
        )
        return pd.concat(
            [table, means.assign(low=means["low"].clip(0), high=means["high"].clip(upper=1))],
            ignore_index=True,
        )

    def summary(self) -> dict[str, Any]:
        return {"relations": self.relations, "intervals": self.intervals}

    def tables(self) -> dict[str, pd.DataFrame]:
        return super().tables() | {"intervals": self.intervals}

    def page(self) -> Page:
        intervals, is_scored = self.intervals, self.relations["status"] == SCORED
        yield Lead(
            f"On {describe_model(self.settings)} ({describe_framing(self.settings)}), a linear map was fitted to "
            f"each relation from {self.settings['n_train']} facts, and tested on others that the model knows. "
            f"{self._finding}"
        )
        if not is_scored.any():
            yield Note(
                f"A relation needs {self.settings['n_train'] + 2 * FEWEST_TESTED} known facts to be scored, "
                "and more than one object among them.",
                warning=True,
            )
        else:
            means = intervals[intervals["relation"] == ALL_RELATIONS]
            yield Headline(
                {
                    row.metric.replace("_", " "): with_interval(row.value, (row.low, row.high), ".2f")
                    for row in means.itertuples()
                }
            )
            names = list(self.relations[is_scored].sort_values("faithfulness", ascending=False)["relation"])
            for title, metrics in (
                ("How linear is each relation?", METRICS[:3:2]),
                ("The map against its baselines", (METRICS[0], *METRICS[3:])),
            ):
                groups = {
                    metric.replace("_", " "): intervals[intervals["metric"] == metric] for metric in metrics
                }
                yield share_bars(groups, names, title, CAPTION)
            by_relation = self.layers.groupby(["relation", "layer"], as_index=False)["faithfulness"].mean()
            yield Curves(
                mean_intervals(by_relation, ["layer"], "faithfulness")
                .set_index("layer")
                .clip(0, 1)
                .reset_index()
                .drop(columns="count"),
                x="layer",
                y="faithfulness",
                title="Faithfulness by the subject's layer",
                caption="Means over relations at the best beta, on the facts that chose it, so they run a little high.",
            )
        yield Heading("Each relation")
        yield Table(self.relations, rows=len(self.relations))
        yield Table(self.trials, folded_under="The settings that each draw chose")

    def __repr__(self) -> str:
        return f"LREScores({self.settings['model']}. {self._finding})"

    @property
    def _finding(self) -> str:
        scored = self.relations[self.relations["status"] == SCORED]
        text = f"{len(scored)} of {counted(len(self.relations), 'relation')} could be scored"
        means = scored.filter(["faithfulness", "causality"]).mean().dropna()
        figures = " and ".join(f"{name} {value:.2f}" for name, value in means.items())
        return f"{text}, with mean {figures}." if figures else f"{text}."


def evaluate_lre(
    model: Any,
    facts: Any,
    *,
    layers: Sequence[int] | None = None,
    betas: Sequence[float] = BETAS,
    ranks: Sequence[int] | None = None,
    causality: bool = True,
    n_train: int = 5,
    draws: int = 3,
    most_facts: int = 100,
    seed: int = 0,
    bos: bool | None = True,
    chat: bool | str = False,
    memory_budget: float = MEMORY_BUDGET,
    cache: bool = True,
    client: Any = None,
) -> LREScores:
    """Fit and test a linear map for each relation. Half of a draw's other known facts choose its settings.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        facts: `Facts`, or anything that `load_facts` takes. Each relation's first template is used.
        layers: The layers to choose from. By default all but the last; of a deep model, 12 spread evenly.
        betas: The values of beta to choose from.
        ranks: The ranks of an edit to choose from. By default six, from d_model / 96 to d_model / 3.
        causality: If false, only faithfulness is measured, which is several times quicker.
        n_train: The training facts of each draw.
        draws: How many times to draw them.
        most_facts: Ask at most this many facts of a relation.
        seed: The seed of the draws.
        bos: True puts a BOS first if the tokenizer has one, False leaves it out, and None follows the tokenizer.
        chat: As in `trace`.
        memory_budget: The most bytes of activations to hold. Each layer's map takes 8 d_model² bytes more.
        cache: Keep each finished relation, and reuse what was kept.
        client: A Dask client, to spread the relations over its workers.
    """
    framing, facts, runner = Framing(bos, chat), with_one_object(as_facts(facts)), load_runner(model)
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
    require_numbers(beta=betas[0], memory_budget=memory_budget)
    require_count(rank=ranks[0])
    protocol = Protocol(
        layers, betas, ranks if causality else (), n_train, draws, most_facts, seed, bos, chat
    )

    by_relation = {
        name: tuple(fact for fact in facts if fact.relation == name)
        for name in dict.fromkeys(fact.relation for fact in facts)
    }
    relations = [Relation(name, template_of(facts, name, None), own) for name, own in by_relation.items()]
    # Workers tokenise, so the tokens of one prompt stand for the tokenizer and its chat template.
    samples = [
        Demonstrated(runner, framing, template).query(own[0].subject, own[:n_train])
        for _, template, own in relations
    ]
    identities = [
        (protocol, name, template, [(fact.subject, fact.object) for fact in own], sample.ids)
        for (name, template, own), sample in zip(relations, samples, strict=True)
    ]
    work = functools.partial(run_relations, protocol, memory_budget)
    results = Run(runner, cache, client).map(
        work, relations, identities, label="Fitting linear maps", per_job=1
    )
    options = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in protocol._asdict().items()
        if name != "chat"
    }
    return LREScores(
        settings=runner.settings | facts.settings | options | framing.settings(runner, samples[0]),
        **_tables(dict(zip(by_relation, results, strict=True)), layers),
    )


def _choices(name: str, given: Any) -> tuple[Any, ...]:
    values = np.atleast_1d(given)
    if not values.size or values.dtype.kind not in "iuf":
        raise RelrecallError(f"{name} must be one number or a list of them, not {given!r:.60}.")
    return tuple(np.unique(values).tolist())


def _tables(results: dict[str, Any], layers: Sequence[int]) -> dict[str, Any]:
    draws = [
        ({"relation": name, "draw": number}, trial)
        for name, result in results.items()
        for number, trial in enumerate(result["trials"])
    ]
    tested = [pd.DataFrame(key | trial["facts"]) for key, trial in draws]
    facts = (
        pd.concat(tested, ignore_index=True) if tested else pd.DataFrame(columns=["relation", "faithfulness"])
    )
    metrics = [metric for metric in METRICS if metric in facts]
    facts = facts.astype(dict.fromkeys(metrics, float))
    relations = pd.DataFrame(
        [(name, result["asked"], result["known"], result["status"]) for name, result in results.items()],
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


def _share(outcomes: pd.DataFrame, metric: str) -> tuple[float, float, float]:
    """A fact may be tested in several draws, and a draw's facts share one map: both count as clusters."""
    share, variance = float(outcomes[metric].mean()), 0.0
    for cluster in ("subject", "draw"):
        sums = (outcomes[metric] - share).groupby(outcomes[cluster]).sum()
        variance += (sums**2).sum() * len(sums) / max(1, len(sums) - 1) / len(outcomes) ** 2
    n_facts = outcomes["subject"].nunique()
    trials = min(n_facts, share * (1 - share) / variance) if variance else n_facts
    return share, *wilson_interval(share, trials, NORMAL_QUANTILE)
