"""What is compared of each kind of result. A measure's name says enough that only like is compared with like."""

import functools

import numpy as np
import pandas as pd

from relrecall.datasets.examples import Examples
from relrecall.errors import RelrecallError
from relrecall.flow.conflict_result import SIDES, Conflict
from relrecall.flow.direct_result import DirectEffects
from relrecall.flow.knockout_result import Knockout
from relrecall.flow.logit_lens_result import POSITIONS, LogitLens
from relrecall.flow.story import Dissection
from relrecall.knowledge_scores.result import Knowledge, knowledge_measures
from relrecall.probing.evaluation.episodic import Episodic
from relrecall.results.pairing import Measures, facts_in
from relrecall.results.result import Result
from relrecall.tracing.result import MEASURE_WORDS, Trace
from relrecall.tracing.studies.averages import ROLES
from relrecall.tracing.studies.known_result import KnownFacts


@functools.singledispatch
def measures_of(result: Result) -> Measures:
    """Each fact's measures, and any curves over layers."""
    raise RelrecallError(
        f"A {type(result).__name__} cannot be paired. help(rr.compare) lists the results that can."
    )


measures_of.register(Knowledge, knowledge_measures)


@measures_of.register
def _of_knockout(result: Knockout) -> Measures:
    means = {
        f"blocking {group}, mean change over layers": own.nanmean(1) for group, own in result.changes.items()
    }
    values = pd.DataFrame(means).assign(probability=result.facts["p_clean"])
    return Measures(
        facts_in(result.facts), values, (), result.changes, "relative change in the target's probability"
    )


@measures_of.register
def _of_lens(result: LogitLens) -> Measures:
    facts, ranks = result.facts, np.log10(_at_last_token(result, "rank"))
    values = {
        "probability of what is read": facts["probability"],
        "on top": facts["rank"] == 1,
        "log10 rank, mean over layers": ranks.mean(1),
        "depth from which it is on top": facts["first_layer"] / max(1, ranks.shape[1] - 1),
    }
    if "logit_diff" in result.cells:
        values["logit difference"] = _at_last_token(result, "logit_diff")[:, -1]
    return Measures(
        facts_in(facts), pd.DataFrame(values), ("on top",), {"": ranks}, "log10 of the target's rank"
    )


@measures_of.register
def _of_direct_effects(result: DirectEffects) -> Measures:
    facts = result.facts
    logit = "logit difference" if "rival" in facts else "logit"
    values = {logit: facts["logit"], f"{logit} by heads": facts["heads"], f"{logit} by MLPs": facts["mlps"]}
    if result.source_effects is not None:
        by_source = zip(result.sources, result.source_effects.sum((1, 2)).T, strict=True)
        values |= {f"{logit} by heads, from {source}": effects for source, effects in by_source}
    curves = {"heads": result.head_effects.sum(2), "MLPs": result.mlp_effects}
    return Measures(facts_in(facts), pd.DataFrame(values), (), curves, f"direct effect on the {logit}")


@measures_of.register
def _of_traces(result: KnownFacts) -> Measures:
    facts, settings = result.facts, result.settings
    passes, unit = (
        f"total effect of {settings['threshold']} or more",
        MEASURE_WORDS[settings.get("measure", "probability")],
    )
    values = facts[["total_effect", "p_clean", "p_corrupted"]].set_axis(
        ["total effect", "clean probability", "corrupted probability"], axis=1
    )
    values = values.assign(**{passes: facts["total_effect"] >= settings["threshold"]})
    curves = {}
    for (corruption, kind), effects in result.effects.items():
        if corruption == "noise" and kind != "head":
            name = f"{kind}, {settings['sever']} severed" if "sever" in settings else kind
            curves[name] = _spread(effects[:, ROLES.index("last subject token")], facts["traced"])
            values[f"{name}: effect in {unit} at the subject, mean over layers"] = curves[name].mean(1)
    return Measures(
        facts_in(facts), values, (passes,), curves, f"indirect effect at the subject's last token ({unit})"
    )


@measures_of.register
def _of_conflict(result: Conflict) -> Measures:
    facts = result.facts
    follows = {f"follows {side}": (facts["follows"] == side).astype(float) for side in SIDES[:2]}
    shares = {f"{name}, if known": own.where(facts["known"]) for name, own in follows.items()}
    shares |= follows | {"known": facts["known"]}
    values = pd.DataFrame(shares | {"logit difference": facts["logit_diff"]})
    curves = (
        {}
        if result.lens is None
        else {"": _spread(_at_last_token(result.lens, "logit_diff"), facts["known"])}
    )
    return Measures(
        facts_in(facts), values, tuple(shares), curves, "the object's logit less the rival's, if known"
    )


@measures_of.register
def _of_dissection(result: Dissection) -> Measures:
    """Its knowledge may hold facts that the other parts leave out, and the lens says what it would."""
    results = (result.lens, result.knockout, result.direct_effects, result.traces.get("resid"))
    parts = [measures_of(part) for part in results if part is not None and not isinstance(part, Trace)]
    values = pd.concat([part.values for part in parts], axis=1)
    if isinstance(trace := results[-1], Trace):
        values["total effect"] = trace.total_effect
    return parts[0]._replace(values=values, shares=tuple(name for part in parts for name in part.shares))


@measures_of.register
def _of_episodes(result: Episodic) -> Measures:
    queries = result.queries
    accuracy = (queries["relation"] == queries["prediction"]).groupby(queries["example"]).mean()
    examples = Examples(result.examples).to_frame().iloc[accuracy.index].reset_index(drop=True)
    facts = facts_in(examples.assign(prompt=examples["text"]))
    return Measures(facts, pd.DataFrame({"accuracy": accuracy.to_numpy()}), ("accuracy",))


def _at_last_token(lens: LogitLens, column: str) -> np.ndarray:
    cells = lens.cells[lens.cells["position"] == POSITIONS[0]]
    return cells.pivot(index="fact", columns="layer", values=column).to_numpy(float)


def _spread(rows: object, has_a_row: pd.Series) -> np.ndarray:
    """[fact, layer], with NaN for the facts that have no row."""
    return (
        pd.DataFrame(np.asarray(rows), index=np.flatnonzero(has_a_row))
        .reindex(range(len(has_a_row)))
        .to_numpy()
    )
