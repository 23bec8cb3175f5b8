"""What is compared of each kind of result. A measure's name says enough that only like is compared with like."""

import functools
from collections.abc import Collection
from fractions import Fraction

import numpy as np
import pandas as pd

from relrecall.comparing.edit_scores import EFFICACY, MEASURES, EditScores
from relrecall.datasets.examples import Examples
from relrecall.errors import RelrecallError
from relrecall.experiments.scores import Scores
from relrecall.flow.conflict.result import SIDES, Conflict
from relrecall.flow.direct_effects.result import DirectEffects
from relrecall.flow.dissection.story import Dissection
from relrecall.flow.knockout.result import Knockout
from relrecall.flow.lens.logit_lens_result import POSITIONS, LogitLens
from relrecall.knowledge_scores.result import Knowledge, knowledge_measures
from relrecall.probing.evaluation.episodic import Episodic
from relrecall.results.intervals import OF_A_LOG_RANK, OF_A_RELATIVE_CHANGE
from relrecall.results.matching import rivals_of
from relrecall.results.pairing import Condition, Measures, facts_in
from relrecall.results.pooling import Pooled
from relrecall.results.result import Result
from relrecall.tracing.restoring.restoration import default_window
from relrecall.tracing.result import MEASURE_WORDS, Trace, effect_bounds
from relrecall.tracing.studies.averages import ROLES
from relrecall.tracing.studies.known_result import KnownFacts


@functools.singledispatch
def measures_of(result: Result) -> Measures:
    """Each fact's measures, and any curves over layers."""
    raise RelrecallError(
        f"A {type(result).__name__} cannot be paired. help(rr.compare) lists the results that can."
    )


@measures_of.register
def _of_knowledge(result: Knowledge) -> Measures:
    measures, facts = knowledge_measures(result), result.facts
    of_relation = {relation: set(objects) for relation, objects in facts.objects.items()}
    for fact in facts:
        of_relation.setdefault(fact.relation, set()).update(fact.objects)
    candidates = [
        {*fact.candidates, *fact.objects} if fact.candidates else of_relation[fact.relation] for fact in facts
    ]
    among_candidates = ("accuracy", "consistency", "consistent accuracy")
    conditions = (
        Condition("candidates", among_candidates, candidates, is_wording=True),
        Condition("number of candidates", among_candidates, list(map(len, candidates))),
        Condition(
            "number of templates", ["consistent accuracy"], list(result.prompts.groupby("fact").size())
        ),
        _same_rival(measures.facts, ["beats rival"]),
    )
    return measures._replace(conditions=conditions)


@measures_of.register
def _of_knockout(result: Knockout) -> Measures:
    """Weighted by the clean probability, the mean of the facts' relative changes is that of the mean probability."""
    clean = result.facts["p_clean"].to_numpy(float)
    pooled: dict[str, Pooled] = {}
    for group, changes in result.changes.items():
        size = Pooled(np.asarray(changes, dtype=float), "size", -1, clean)
        pooled |= {
            f"blocking {group}, change at the peak": size,
            f"blocking {group}, depth of the peak": size._replace(of="depth"),
            f"blocking {group}, mean change over layers": size._replace(of="mean"),
        }
    return Measures(
        facts_in(result.facts),
        _having(pooled).assign(probability=clean),
        curves=result.changes,
        curve_title="relative change in the target's mean probability",
        curve_bounds=OF_A_RELATIVE_CHANGE,
        weights=clean,
        pooled=pooled,
        conditions=(_same_window(result.settings["window"], size.curves, pooled),),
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
    conditions = (_same_rival(facts, ["logit difference"]), _same_reading(result, facts, values))
    return Measures(
        facts_in(facts),
        pd.DataFrame(values),
        ("on top",),
        {"": ranks},
        "log10 of the target's rank",
        OF_A_LOG_RANK,
        conditions=conditions,
    )


@measures_of.register
def _of_direct_effects(result: DirectEffects) -> Measures:
    facts = result.facts
    logit = "logit difference" if "rival" in facts else "logit"
    values = {logit: facts["logit"], f"{logit} by heads": facts["heads"], f"{logit} by MLPs": facts["mlps"]}
    if result.by_source is not None:
        by_source = zip(result.sources, result.by_source.sum((1, 2)).T, strict=True)
        values |= {f"{logit} by heads, from {source}": effects for source, effects in by_source}
    curves = {"heads": result.head_effects.sum(2), "MLPs": result.mlp_effects}
    return Measures(
        facts_in(facts),
        pd.DataFrame(values),
        (),
        curves,
        f"direct effect on the {logit}",
        conditions=(_same_rival(facts, values), _same_reading(result, facts, values)),
    )


@measures_of.register
def _of_traces(result: KnownFacts) -> Measures:
    facts, settings = result.facts, result.settings
    passes, unit = (
        f"total effect of {result.threshold} or more",
        MEASURE_WORDS[result.measure],
    )
    values = facts[["total_effect", "p_clean", "p_corrupted"]].set_axis(
        ["total effect", "clean probability", "corrupted probability"], axis=1
    )
    values = values.assign(**{passes: facts["total_effect"] >= result.threshold})
    curves, conditions = {}, []
    pooled: dict[str, Pooled] = {}
    for (corruption, kind), effects in result.effects.items():
        if corruption == "noise" and kind != "head":
            name = f"{kind}, {result.sever} severed" if result.sever else kind
            curves[name] = _spread(effects[:, ROLES.index("last subject token")], facts["traced"])
            effect = f"{name}: effect in {unit} at the subject"
            peak = {f"{effect}, {of} of the peak": Pooled(curves[name], of) for of in ("size", "depth")}
            values = values.assign(**{f"{effect}, mean over layers": curves[name].mean(1)}).join(
                _having(peak)
            )
            pooled |= peak
            own = [*peak, f"{effect}, mean over layers"]
            conditions.append(_same_window(settings["windows"][kind], curves[name], own))
            if result.measure == "logit_diff":
                conditions.append(_same_rival(facts, own))
    return Measures(
        facts_in(facts),
        values,
        (passes,),
        curves,
        f"indirect effect at the subject's last token ({unit})",
        effect_bounds(result.measure),
        pooled=pooled,
        conditions=tuple(conditions),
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
        else {
            "": _spread(
                _at_last_token(result.lens, "logit_diff"), facts["known"] & facts["logit_diff"].notna()
            )
        }
    )
    return Measures(
        facts_in(facts),
        values,
        tuple(shares),
        curves,
        "logit of memory's answer less context's, if known",
        conditions=(_same_rival(facts, list(values)),),
    )


@measures_of.register
def _of_dissection(result: Dissection) -> Measures:
    """Its knowledge may hold facts that the other parts leave out, and the lens says what it would."""
    results = (result.lens, result.knockout, result.direct_effects, result.traces.get("resid"))
    parts = [measures_of(part) for part in results if part is not None and not isinstance(part, Trace)]
    values = pd.concat([part.values for part in parts], axis=1)
    if isinstance(trace := results[-1], Trace):
        values["total effect"] = trace.total_effect
    return parts[0]._replace(
        values=values,
        shares=tuple(name for part in parts for name in part.shares),
        pooled={name: each for part in parts for name, each in part.pooled.items()},
        conditions=tuple(each for part in parts for each in part.conditions),
    )


@measures_of.register
def _of_scores(result: Scores) -> Measures:
    """Answers and variants are paired by their names and keys."""
    values: dict[str, np.ndarray] = {}
    conditions = []
    for answer, changes in result.changes.items():
        own = {f"{answer}: log-probability with no edit": result.with_no_edit("log_probability", answer)}
        by_key = zip(result.variants, changes.numpy().T, strict=True)
        own |= {f"{answer}: change under {key!r}": change for key, change in by_key}
        texts = [text.strip() for text in result.with_no_edit("text", answer)]
        conditions.append(Condition(f"answer {answer!r}", own, texts, is_wording=True))
        values |= own
    return Measures(
        facts_in(result.questions),
        pd.DataFrame(values),
        curves=result.changes if result.is_by_layer else {},
        curve_title="change in log-probability",
        conditions=tuple(conditions),
    )


@measures_of.register
def _of_edit_scores(result: EditScores) -> Measures:
    """The shares after the edit. Perplexity is of no one fact, but a wrecked model's warning comes along."""
    facts = result.prompts[result.prompts["measure"] == EFFICACY].set_index("fact")
    shares = result.facts.pivot(index="fact", columns="measure", values="after").filter(MEASURES)
    asked = result.prompts.groupby(["measure", "fact"])["prompt"].agg(frozenset)
    conditions = [
        Condition(
            f"prompts for {name}", [name], [asked[name].get(fact) for fact in facts.index], is_wording=True
        )
        for name in shares.columns.drop(EFFICACY)
    ]
    return Measures(
        facts_in(facts.reset_index(drop=True)),
        shares.reset_index(drop=True).rename_axis(columns=None),
        tuple(shares),
        conditions=(_same_rival(facts, list(shares)), *conditions),
    )


@measures_of.register
def _of_episodes(result: Episodic) -> Measures:
    queries = result.queries
    accuracy = (queries["relation"] == queries["prediction"]).groupby(queries["example"]).mean()
    examples = Examples(tuple(result.examples[row] for row in accuracy.index)).to_frame()
    facts = facts_in(examples.assign(prompt=examples["text"]))
    return Measures(facts, pd.DataFrame({"accuracy": accuracy.to_numpy()}), ("accuracy",))


class _AnyOf(tuple[object, ...]):
    """Equal to another if one of their parts is, which None never is."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _AnyOf) and any(
            own is not None and own == theirs for own, theirs in zip(self, other, strict=True)
        )


def _same_rival(facts: pd.DataFrame, measures: Collection[str]) -> Condition:
    return Condition("rival", measures, rivals_of(facts), is_wording=True)


def _same_reading(result: Result, facts: pd.DataFrame, measures: Collection[str]) -> Condition:
    """A rival and `whole` decide which tokens are read. Two tokenizers may still cut one answer differently."""
    tokens, whole = facts.get("token", [None] * len(facts)), result.settings.get("whole", False)
    readings = [
        _AnyOf((token, (rival, whole))) for token, rival in zip(tokens, rivals_of(facts), strict=True)
    ]
    return Condition("rival or whole=", measures, readings, is_wording=True)


def _same_window(window: int, curves: np.ndarray, measures: Collection[str]) -> Condition:
    """As many layers, or the same share of them, or each model's default."""
    n_facts, n_layers = curves.shape
    alike = _AnyOf((window, Fraction(window, n_layers), window == default_window(n_layers) or None))
    return Condition("window", measures, [alike] * n_facts)


def _having(pooled: dict[str, Pooled]) -> pd.DataFrame:
    """Zero for the facts that have each measure, and NaN for the others."""
    return pd.DataFrame(
        {name: np.where(np.isnan(each.curves).all(1), np.nan, 0) for name, each in pooled.items()}
    )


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
