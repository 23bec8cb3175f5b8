"""Many facts, each traced for its own object: total effects, and ROME's maps averaged by token role."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from relrecall.datasets.fact_sources import as_facts
from relrecall.datasets.facts import base_prompt, with_one_object
from relrecall.models.load import load_runner
from relrecall.questions.corruption import Noise, draw_subjects, noise_level
from relrecall.questions.framing import Framing, Occurrence, describe_framing
from relrecall.questions.query import Query, with_rival, with_target
from relrecall.results.intervals import mean_over_first_axis, with_interval
from relrecall.results.phrases import counted, describe_model, share_of
from relrecall.results.result import Page, Result
from relrecall.tracing.engine.paths import MEMORY_BUDGET
from relrecall.tracing.engine.restoration import KINDS, Kind, Restoration, Sever, Token
from relrecall.tracing.gate import THRESHOLD, require_threshold, warn_of_rounding
from relrecall.tracing.result import MEASURE_WORDS, Measure, Trace, make_trace, restored_in_words
from relrecall.tracing.similarity import similarity
from relrecall.tracing.studies.averages import Averages
from relrecall.tracing.studies.study import Study, warn_of_unused_window
from relrecall.tracing.trace import require_measure
from relrecall.views.blocks import HeatMaps, Histograms, Lead, Map


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class KnownFacts(Result):
    """Total effects of many facts, and the mean maps of those that pass.

    Attributes:
        facts: One row per fact: its object's `p_clean`, `p_corrupted` and `total_effect`, whether it was
            `traced`, and with a swap, each kind's `agreement` with the noise map (a cosine).
        maps: The mean `indirect_effect` by corruption, kind, token role and layer, over that many `tokens`,
            with its 95% interval over facts from `low` to `high`.
        heads: For the kind "head", the same by corruption, layer and head.
        effects: By corruption and kind, as in `effects["noise", "mlp"]`: each traced fact's own map, in the order
            of `facts`. It is [fact, role, layer], with NaN for a role that a prompt lacks; or [fact, layer, head].
    """

    facts: pd.DataFrame
    maps: pd.DataFrame
    heads: pd.DataFrame | None = None
    effects: dict[tuple[str, str], Tensor] = field(default_factory=dict)

    def summary(self) -> dict[str, Any]:
        return {"facts": self.facts}

    def page(self) -> Page:
        effects, settings = self.facts["total_effect"], self.settings
        (mean,) = mean_over_first_axis(effects, "mean").itertuples()
        framing = f" ({words})" if (words := describe_framing(settings)) else ""
        yield Lead(
            f"{describe_model(settings)} was given {counted(len(effects), 'fact')}{framing}, "
            "with and without noise on the subject. The mean total effect on the object is "
            f"{with_interval(mean.mean, (mean.low, mean.high), '.3f')}, and "
            f"{share_of(int((effects >= settings['threshold']).sum()), len(effects))} reach the threshold of "
            f"{settings['threshold']}. The maps are means over the {self.facts['traced'].sum():,} that were traced."
        )
        yield Histograms(
            {"": {"": effects}},
            title="Total effect on each fact's object",
            x_title="total effect",
            y_title="facts",
            log=True,
            caption="To the right, the answer depends on the subject. Near zero it does not, or is not given at all.",
        )
        unit = f"indirect effect ({MEASURE_WORDS[settings.get('measure', 'probability')]})"
        for (kind, window), cells in self.maps.groupby(
            ["kind", "window"], sort=False
        ):  # a scale for each kind
            but_last = cells.loc[cells["role"] != "last token", "indirect_effect"].abs()
            yield HeatMaps(
                [_role_map(rows, f"under {name}") for name, rows in cells.groupby("corruption", sort=False)],
                title="Mean indirect effect: "
                f"{restored_in_words(settings | {'kind': kind, 'window': window})}{framing}",
                x_title="layer",
                y_title="token",
                unit=unit,
                limit=but_last.max() if kind == "resid" and len(but_last) else None,
                caption="The bluer a cell, the more of the answer comes back when that state alone is restored.",
            )
        if self.heads is not None:
            by_corruption = self.heads.groupby("corruption", sort=False)
            yield HeatMaps(
                [
                    Map(rows.pivot_table("indirect_effect", "head", "layer"), f"under {name}")
                    for name, rows in by_corruption
                ],
                title=f"Mean indirect effect of each head{framing}",
                x_title="layer",
                y_title="head",
                unit=unit,
                caption="The bluer a head, the more of the answer comes back when it alone is restored.",
            )
        agreements = self.facts.filter(like="_agreement")
        if len(agreements.columns):
            yield Histograms(
                {str(name).removesuffix("_agreement"): {"": cosines} for name, cosines in agreements.items()},
                title="Agreement of the swap map with the noise map",
                x_title="cosine over the subject's rows",
                y_title="facts",
                caption="Near 1, another subject and noise point to the same states.",
            )

    def __repr__(self) -> str:
        parts = [
            f"{len(self.facts)} facts",
            f"{self.facts['traced'].sum()} traced",
            f"mean total effect {self.facts['total_effect'].mean():.3f}",
        ]
        parts += [
            f"mean {name} {mean:.3f}"
            for name, mean in self.facts.filter(like="agreement").mean().dropna().items()
        ]
        return f"KnownFacts({', '.join(parts)})"


def trace_facts(
    model: Any,
    facts: Any,
    *,
    kinds: Sequence[Kind] | None = None,
    window: int | None = None,
    threshold: float = THRESHOLD,
    swap: bool = False,
    noise_std: float | str | None = None,
    samples: int = 10,
    seed: int = 1,
    memory_budget: float = MEMORY_BUDGET,
    cache: bool = True,
    client: Any = None,
    bos: bool | None = None,
    chat: bool | str = False,
    occurrence: Occurrence = None,
    sever: Sever | None = None,
    token: Token | None = None,
    measure: Measure = "probability",
    rival: str | None = None,
) -> KnownFacts:
    """Measure each fact on its own prompt, or its relation's base template, and trace those that pass.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        facts: `Facts`, or anything that `load_facts` takes. Those with several objects are left out, and counted.
        kinds: The states to restore, one map for each: by default "resid", "mlp" and "attn", or with `sever`, the
            first. "head" is averaged by layer and head. With an empty list, only total effects are measured.
        window: How many layers of "mlp" or "attn" to restore at once, as in `trace`.
        threshold: The total effect that a fact must reach to be traced.
        swap: Also trace each fact with other subjects of its relation swapped in, and compare the two maps.
        noise_std: As in `trace`; or "subjects", for three standard deviations of the subjects' embeddings.
        samples: How many draws of noise, or the most other subjects, to average over.
        seed: The seed of those draws.
        memory_budget: The most bytes of activations to hold.
        cache: Keep finished work, and reuse what was kept.
        client: A Dask client, to spread the facts over its workers.
        bos: True puts a BOS first if the tokenizer has one, False leaves it out, and None follows the tokenizer.
        chat: True makes the prompt a user's turn, in the model's chat template. A text is the user's turn, and
            the prompt then opens the assistant's.
        occurrence: "all" corrupts every mention of a subject, not only the one that the fact means.
        sever: As in `trace`.
        token: As in `trace`.
        measure: As in `trace`. The table of facts keeps probabilities.
        rival: As in `trace`, for every fact.
    """
    framing = Framing(bos, chat, occurrence)
    runner, facts = load_runner(model), with_one_object(as_facts(facts))
    require_threshold(threshold)
    require_measure(measure, rival)
    if kinds is None:
        kinds = ["resid"] if sever else KINDS
    listed_kinds = list(dict.fromkeys(np.atleast_1d(kinds).tolist()))
    restorations = [
        Restoration.of(runner.n_layers, kind, window, subject_only=False, sever=sever, token=token)
        for kind in listed_kinds
    ]
    warn_of_unused_window(listed_kinds, window)
    noise = Noise(noise_level(runner, noise_std, facts), samples, seed)
    study = Study(runner, noise, memory_budget, cache, client)

    queries = [
        with_target(runner, framing.located(runner, *base_prompt(facts, fact)), fact.object) for fact in facts
    ]
    table = facts.to_frame().assign(prompt=[query.text for query in queries])
    table[["p_clean", "p_corrupted"]] = study.total_effects(queries)
    table["total_effect"] = table["p_clean"] - table["p_corrupted"]
    table["traced"] = table["total_effect"] >= threshold if restorations else False
    warn_of_rounding(runner, table["p_clean"], table["p_corrupted"], threshold)
    passing = {row: queries[row] for row in table.index[table["traced"]].tolist()}
    swaps = {}
    for row, query in passing.items() if swap else ():
        if others := draw_subjects(runner, query, facts, samples, seed, facts[row].relation):
            swaps[row] = others

    asked = {
        row: [query, with_rival(runner, query, rival)] if measure == "logit_diff" else [query]
        for row, query in passing.items()
    }
    averages = Averages()
    for restoration in restorations:
        with_noise = _traces(study, restoration, measure, asked)
        averages.add("noise", restoration, list(with_noise.values()))
        if swap:
            with_swaps = _traces(
                study, restoration, measure, {row: asked[row] for row in swaps}, list(swaps.values())
            )
            averages.add("swap", restoration, list(with_swaps.values()))
            agreement = {row: similarity(with_swaps[row], with_noise[row]) for row in swaps}
            table[f"{restoration.kind}_agreement"] = pd.Series(agreement, dtype=float)
    windows = {restoration.kind: restoration.window for restoration in restorations}
    choices = {"threshold": threshold, "swap": swap, "windows": windows, "measure": measure}
    choices |= {
        name: value
        for name, value in (("sever", sever), ("token", token), ("rival", rival))
        if value is not None
    }
    return KnownFacts(
        settings=runner.settings
        | facts.settings
        | vars(noise)
        | choices
        | framing.settings(runner, queries[0]),
        facts=table,
        maps=averages.maps,
        heads=averages.heads,
        effects=averages.effects,
    )


def _traces(
    study: Study,
    restoration: Restoration,
    measure: Measure,
    asked: Mapping[int, Sequence[Query]],
    swaps: Sequence[Sequence[str]] = (),
) -> dict[int, Trace]:
    """Each fact has its query, and perhaps its rival's."""
    runs, settings = (
        iter(study.traces(list(asked.values()), restoration, swaps)),
        restoration.settings | {"measure": measure},
    )
    return {
        row: make_trace(
            study.runner, query, restoration, next(runs), settings, next(runs) if rivals else None
        )
        for row, (query, *rivals) in asked.items()
    }


def _role_map(cells: pd.DataFrame, title: str) -> Map:
    grid = cells.pivot_table("indirect_effect", "role", "layer", sort=False)
    return Map(grid, title, [role.removesuffix("s").removesuffix(" token") for role in grid.index])
