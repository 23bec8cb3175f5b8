"""What `consistency` returns, and its page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from relrecall.errors import RelrecallError
from relrecall.plurals import counted
from relrecall.results.intervals import if_defined, with_interval
from relrecall.results.phrases import describe_model, framing_in_brackets, share_of
from relrecall.results.result import Page, Result
from relrecall.tracing.comparison import Comparison, compare_traces
from relrecall.tracing.phrases import shared_noise_notes
from relrecall.tracing.result import Trace
from relrecall.tracing.similarity import METRICS, MetricName, Values, metric_title
from relrecall.tracing.studies import findings
from relrecall.tracing.studies.controls import OTHER_FACT, PARAPHRASE, control_overview
from relrecall.views.blocks import Curves, Heading, HeatMaps, Histograms, Lead, Map, Note, Table

TARGET_TYPES = {"top": "top prediction", "candidate": "top candidate"}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Consistency(Result):
    """Whether paraphrases of a fact get the same answer, and by the same route.

    Attributes:
        pairs: One row per paraphrase and type of target. `target` is the base prompt's answer, and `correct`
            says whether that is the fact's object. `prediction` is the paraphrase's own answer, and
            `paraphrase_correct` says the same of it. Either is missing where the token only begins an object of
            several. `p_clean` and `total_effect` are the target's on the
            paraphrase. `base_trace` and `trace` are places in `traces`.
        counts: How many pairs each filter leaves, by type of target and relation.
        fact_similarity: The similarity of drawn pairs of traces, of one fact or of different ones.
        two_objects: The similarity of two targets' traces on one prompt.
        traces: Every trace that the pairs needed, over the subject's tokens. After those come any that
            `fact_similarity` needed under another subject's draws of noise.
        threshold: The gate on the total effect.
        metric: How two maps were compared.
        values: Which maps those were.
        controls: For each `subject` that passes the gate in two facts, one row per `comparison` of one of its traces:
            with another seed's, a paraphrase's, its other fact's, and another subject's in that relation. `first`
            and `second` are places in `control_traces`. None if there is no such subject.
        control_traces: The traces of those comparisons.
    """

    pairs: pd.DataFrame
    counts: pd.DataFrame
    fact_similarity: pd.DataFrame
    two_objects: pd.DataFrame
    traces: tuple[Trace, ...]
    threshold: float
    metric: MetricName
    values: Values
    controls: pd.DataFrame | None = None
    control_traces: tuple[Trace, ...] = ()

    @property
    def overview(self) -> pd.DataFrame:
        """Total effect and similarity of factual pairs, by target type and consistency."""
        return findings.overview(self.pairs)

    def compare(self, pair: int) -> Comparison:
        """The two maps of a pair.

        Args:
            pair: The index of a row of `pairs` that was traced.
        """
        if pair not in self.pairs.index[self.pairs["traced"]]:
            raise RelrecallError(f"Pair {pair} was not traced. Choose a row of pairs whose `traced` is true.")
        both = [self.traces[self.pairs.loc[pair, column]] for column in ("base_trace", "trace")]
        return compare_traces(both, self.metric, self.values)

    def summary(self) -> dict[str, Any]:
        return {"counts": self.counts, "overview": self.overview}

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = super().tables()
        of_pairs = {*self.pairs["base_trace"].dropna(), *self.pairs["trace"].dropna()}
        if self.controls is not None:
            tables["control_overview"] = control_overview(self.controls, self.metric)
        return tables | {
            "steps": findings.steps(self.pairs, self.threshold),
            "factual_targets": findings.factual_targets(self.pairs),
            "overview": self.overview,
            "base_prompts": findings.base_prompts(self.pairs),
            "peak_tokens": findings.peak_tokens([self.traces[place] for place in of_pairs]),
            "surviving_targets": findings.surviving_targets(self.pairs),
        }

    def page(self) -> Page:
        return _page(self)

    def __repr__(self) -> str:
        top = self.pairs[self.pairs["target_type"] == "top"]
        factual = top[top["factual"]]
        consistent = f", {factual['consistent'].mean():.1%} of them consistent" if len(factual) else ""
        return (
            f"Consistency({len(top)} pairs; {len(factual)} have a factual top prediction{consistent}; "
            f"{top['traced'].sum()} traced, "
            f"mean {self.metric} {if_defined(top['similarity'].mean(), '.3f')})"
        )


def _page(study: Consistency) -> Page:
    tables, settings = study.tables(), study.settings
    pairs, base = tables["pairs"], tables["base_prompts"]
    top = pairs[pairs["target_type"] == "top"]
    factual, traced = top[top["factual"]], pairs[pairs["traced"]]
    n_traced = len(traced.drop_duplicates(["fact", "paraphrase"]))
    framing = framing_in_brackets(settings)
    yield Lead(
        f"{describe_model(settings)} was asked {counted(top['fact'].nunique(), 'fact')} "
        "in a base prompt and in paraphrases"
        f"{framing}, which makes {counted(len(top), 'pair')}. "
        f"In {len(factual):,} the base prompt's top prediction counts as "
        "factual, and of those the paraphrase predicts the same for "
        f"{share_of(factual['consistent'].sum(), len(factual))}."
    )
    yield Heading("What became of each pair")
    yield Table(
        tables["steps"],
        caption=(
            "Each pair is followed twice: for the base prompt's top prediction, and for its top candidate. "
            "So do not add "
            f"the two: {n_traced:,} different pairs were traced, {len(traced) - n_traced:,} of them for both. The "
            f"threshold is {study.threshold}."
        ),
    )
    yield Table(tables["counts"], rows=80, folded_under="The same for each relation")
    yield Heading("The commonest top predictions that count as factual")
    yield Table(
        tables["factual_targets"],
        rows=8,
        caption="Add any that states no fact, such as a year's first digits, to non_factual.",
    )
    yield Heading("Consistency and total effect")
    yield Table(tables["overview"], caption="Factual pairs only, under each type of target.")
    yield Histograms(
        _panels(pairs[pairs["factual"]], "total_effect", split_by="consistent"),
        title="Total effect on the paraphrase, by consistency",
        x_title="total effect",
        y_title="pairs",
        log=True,
        caption="If inconsistent pairs lie near zero, the model was not recalling a fact there at all.",
    )
    yield Histograms(
        _panels(base[base["factual"]].dropna(subset="correct"), "base_total_effect", split_by="correct"),
        title="Total effect on the base prompt, by correctness (candidates: those not also top)",
        x_title="total effect",
        y_title="prompts",
        log=True,
        caption="An incorrect answer far to the right depends on the subject all the same.",
    )
    if n_begun := base["correct"][base["factual"]].isna().sum():
        yield Note(
            f"The study follows one token. {counted(n_begun, 'target only begins', 'targets only begin')} an object of "
            "several, and that figure leaves out what is neither correct nor incorrect."
        )
    if pairs["traced"].any():
        yield from shared_noise_notes(settings)
        yield from _similarities(tables, study.metric, [trace.subject for trace in study.traces])
    else:
        yield Note("No pair passed the total-effect threshold, so nothing was traced.", warning=True)
    yield Table(tables["surviving_targets"], rows=12, folded_under="The commonest targets that were traced")
    if pairs["traced"].any():
        yield from _controls(tables, study.metric)
    yield Heading("Two objects traced on one prompt")
    yield Table(tables["two_objects"], rows=8)


def _similarities(tables: Mapping[str, pd.DataFrame], name: MetricName, subjects: Sequence[str]) -> Page:
    pairs, metric = tables["pairs"], metric_title(name)
    yield Histograms(
        _panels(pairs[pairs["traced"]], "similarity", split_by="consistent"),
        title="Similarity of a pair's two maps, by consistency",
        x_title=metric,
        y_title="pairs",
        log=True,
        caption="Only the subject's rows are compared. Similarity tells consistent pairs from inconsistent ones "
        "only if the two groups lie apart.",
    )
    if len(tables["fact_similarity"]):
        means = findings.similarity_by_length(tables["fact_similarity"], subjects, METRICS[name].bounds)
        yield Curves(
            means.assign(facts=means["same_fact"].map({True: "same fact", False: "different facts"})),
            x="subject_tokens",
            y="similarity",
            by="facts",
            title="Same fact against different facts, with 95% intervals",
            x_title="subject tokens",
            y_title=metric,
            x_ticks=means["subject_tokens"].unique().tolist(),
            caption="Different facts also have different subjects here, so a gap may come from the subject alone.",
        )
    peaks = tables["peak_tokens"].pivot_table("traces", "subject_tokens", "peak_token")
    lengths = range(1, peaks.index.max() + 1)
    peaks = peaks.reindex(index=lengths, columns=lengths)  # on equal axes, the last token is the diagonal
    yield HeatMaps(
        [Map(peaks, rows=list(map(str, peaks.index)), columns=list(map(str, peaks.columns)))],
        title="The subject token with the largest summed effect",
        x_title="peak token",
        y_title="subject tokens",
        unit="traces",
        signed=False,
        digits=".0f",
        caption="On the diagonal, the subject's last token matters most. Cells count traces.",
    )


def _controls(tables: Mapping[str, pd.DataFrame], metric: MetricName) -> Page:
    yield Heading("Does a map belong to its fact, or only to its subject?")
    if "controls" not in tables:
        yield Note(
            "This study has no subject that was traced in two facts, with different targets and as many tokens in "
            "both. So alike maps may only show a shared subject. To test that, add such facts for some subjects."
        )
        return
    controls, overview = tables["controls"], tables["control_overview"]
    paraphrase, other = (overview.set_index("comparison").loc[name] for name in (PARAPHRASE, OTHER_FACT))
    finding = (
        f"For the {counted(controls['subject'].nunique(), 'subject')} that passed in two facts, a map's {metric} is "
        f"{if_defined(paraphrase.similarity, '.3f')} with a paraphrase's, and {if_defined(other.similarity, '.3f')} "
        "with that of the same subject in another fact."
    )
    if other["count"] > 1:
        finding += (
            " The AUROC for telling those two apart is "
            f"{with_interval(other.auroc, (other.auroc_low, other.auroc_high), '.2f')}, where 0.5 is chance."
        )
    yield Lead(finding)
    yield Histograms(
        {name: {"": rows["similarity"]} for name, rows in controls.groupby("comparison", sort=False)},
        title="A base prompt's map against others",
        x_title=metric_title(metric),
        y_title="subjects",
        caption="Another seed shows how much the noise alone changes a map. All the others share the base "
        "prompt's noise.",
    )
    yield Table(
        overview, caption="Intervals are 95%, over subjects. Each AUROC is for a paraphrase against that row."
    )
    yield Table(controls.drop(columns=["first", "second"]), rows=12, folded_under="Each comparison")


def _panels(table: pd.DataFrame, value: str, split_by: str) -> dict[str, dict[str, pd.Series]]:
    """One panel for each type of target, split into "correct" and "incorrect" or the like."""
    by_type = {title: table[table["target_type"] == kind] for kind, title in TARGET_TYPES.items()}
    return {
        title: {split_by: rows[value][rows[split_by]], f"in{split_by}": rows[value][~rows[split_by]]}
        for title, rows in by_type.items()
    }
