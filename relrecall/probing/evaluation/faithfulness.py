"""Which token attribution is faithful? Block attention to its top tokens, and rerun the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from relrecall.datasets.examples import ExamplesLike, as_examples
from relrecall.errors import require_count
from relrecall.models.analysis import analysis
from relrecall.models.model import runner_of
from relrecall.models.recognition import fitted_on
from relrecall.options.probing import BlockingOptions
from relrecall.plurals import counted
from relrecall.probing.activations.capture import capture
from relrecall.probing.activations.extraction import require_subject_first
from relrecall.probing.activations.features import Projection
from relrecall.probing.activations.prompts import ProbePrompt, Prompter
from relrecall.probing.activations.recall import Recall, example_clusters, wording_of
from relrecall.probing.activations.store import ExampleFactors
from relrecall.probing.explaining.explanation import METHOD_TITLES, Explanation, scores_by_method
from relrecall.probing.explaining.probe import (
    Probe,
    classifier_of,
    explanations,
    require_probe,
    runner_for,
    warn_of_other_wording,
)
from relrecall.probing.fitting.classifier import Classifier
from relrecall.results.intervals import mean_intervals, titled_with_interval
from relrecall.results.phrases import describe_model, listed
from relrecall.results.result import Page, Result
from relrecall.runs.progress import progress
from relrecall.views.blocks import Curves, Heading, Lead, Table


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Faithfulness(Result):
    """How fast the `margin`, the first prediction's logit less the best other's, falls as tokens are blocked.

    Attributes:
        curves: For each `method` and number of tokens `blocked`: the mean `margin`, its 95% interval over
            facts from `low` to `high`, and the share of predictions `flipped`.
        lead: How much further TokenScore lowers the margin than each other method, averaged over the counts.
        examples: Each example's margins.
    """

    curves: pd.DataFrame
    lead: pd.DataFrame
    examples: pd.DataFrame

    def summary(self) -> dict[str, Any]:
        return {"curves": self.curves, "lead": self.lead}

    def page(self) -> Page:
        yield Lead(
            f"In {counted(self.examples['example'].nunique(), 'sentence')} given to {describe_model(self.settings)}, "
            f"the probe's mean margin is {self.curves['margin'].iloc[0]:.2f}. The tokens that each attribution ranks "
            f"highest were blocked from attention, up to {self.curves['blocked'].max()} at a time. {self._finding}"
        )
        yield Curves(
            self.curves,
            x="blocked",
            y="margin",
            by="method",
            title="Which attribution is faithful?",
            x_title="tokens blocked",
            x_ticks=self.curves["blocked"].unique().tolist(),
            y_title=titled_with_interval("probe's margin", self.curves),
            caption="The faster a curve falls, the better that method finds the tokens that the probe needs.",
        )
        yield Heading("How much further TokenScore lowers the margin")
        yield Table(self.lead)

    def __repr__(self) -> str:
        before, most = self.curves["margin"].iloc[0], self.curves["blocked"].max()
        last_step = self.curves[self.curves["blocked"] == most]
        margins = ", ".join(f"{row.method} {row.margin:.2f}" for row in last_step.itertuples())
        return f"Faithfulness(margin {before:.2f}; with {most} tokens blocked: {margins})"

    @property
    def _finding(self) -> str:
        """Only a paired interval that excludes zero puts one method ahead of another."""
        titles = self.lead["method"].map(lambda method: METHOD_TITLES.get(method, "a random choice"))
        is_ahead, is_behind = self.lead["low"] > 0, self.lead["high"] < 0
        groups = {
            "lower than": is_ahead,
            "higher than": is_behind,
            "not clearly other than": ~is_ahead & ~is_behind,
        }
        parts = [f"{words} with {listed(list(titles[rows]))}" for words, rows in groups.items() if rows.any()]
        return f"Over those counts, the margin with TokenScore is {'; and '.join(parts)}."


@analysis(BlockingOptions)
def faithfulness(
    probe: Probe,
    examples: Recall | ExamplesLike,
    *,
    counts: Sequence[int] = BlockingOptions.counts,
    seed: int = BlockingOptions.seed,
) -> Faithfulness:
    """Compare TokenScore, GxA, attention and chance by how fast the probe's margin falls.

    Only the sentence's own tokens are blocked, in both turns: not the scaffolding, not the prompt's first token,
    which is the attention sink, and not the recall position.

    Args:
        probe: The probe whose predictions are explained.
        examples: A `Recall`, whose model and edits are then used; or anything that `load_examples` takes.
    """
    require_probe(probe)
    counts = np.unique(counts).tolist()
    require_count(counts=min(counts, default=0))
    require_count(0, seed=seed)
    if isinstance(examples, Recall):
        warn_of_other_wording(probe, examples)
        runner, wording, examples = runner_of(examples.model), wording_of(examples), examples.examples
    else:
        runner, wording, examples = runner_for(probe), probe.wording, as_examples(examples)
    require_subject_first(wording, examples)
    runner.hiding_site("Blocking attention")  # which refuses a model before any work
    classifier = classifier_of(probe, Projection(runner, probe.feature))
    prompter, generator, rows = Prompter(runner.tokenizer, wording), np.random.default_rng(seed), []
    explained = progress(
        explanations(probe, runner, examples, gxa=True, wording=wording), "Blocking tokens", len(examples)
    )
    for number, why in enumerate(explained):
        variants = _variants(why, prompter.prompt(why.example), counts, generator)
        margins = _margins(
            classifier, list(dict.fromkeys(variants.values())), probe.relations.index(why.prediction)
        )
        rows += [(number, method, count, margins[prompt]) for (method, count), prompt in variants.items()]

    table = pd.DataFrame(rows, columns=["example", "method", "blocked", "margin"])
    curves = mean_intervals(
        table, ["method", "blocked"], "margin", example_clusters(examples, table["example"])
    )
    is_flipped = table["margin"] < 0
    curves["flipped"] = is_flipped.groupby([table["method"], table["blocked"]], sort=False).mean().to_numpy()
    means = table[table["blocked"] > 0].pivot_table("margin", "example", "method")
    leads = (
        means.drop(columns="token_score")
        .sub(means["token_score"], axis=0)
        .melt(value_name="lead", ignore_index=False)
    )
    return Faithfulness(
        settings={"fitted_on": fitted_on(probe.settings)}
        | runner.settings
        | examples.settings
        | wording.settings
        | {"counts": counts, "seed": seed},
        curves=curves,
        lead=mean_intervals(leads, ["method"], "lead", example_clusters(examples, leads.index)),
        examples=table,
    )


def _variants(
    why: Explanation, prompt: ProbePrompt, counts: Sequence[int], generator: np.random.Generator
) -> dict[tuple[str, int], ProbePrompt]:
    """By method and count, the prompt with that many of the method's top tokens blocked."""
    eligible = 1 + np.flatnonzero(np.array(why.roles[1:-1], dtype=str) != "scaffold")
    totals = {method: scores.sum(0).numpy() for method, scores in scores_by_method(why).items()}
    totals["random"] = generator.random(len(why.tokens))
    variants = {}
    for method, scores in totals.items():
        ranked = eligible[np.argsort(-scores[eligible])].tolist()
        for count in (0, *counts):
            variants[method, count] = replace(prompt, blocked=tuple(sorted(ranked[:count])))
    return variants


def _margins(classifier: Classifier, prompts: Sequence[ProbePrompt], label: int) -> dict[ProbePrompt, float]:
    projection = classifier.projection
    captured = capture(projection.runner, prompts, projection.factors)
    logits = torch.cat(
        [
            classifier.logits(ExampleFactors(batch, projection.factors, projection.device))
            for batch in captured
        ]
    ).cpu()
    best_other = logits[:, torch.arange(logits.shape[1]) != label].amax(1)
    return dict(zip(prompts, (logits[:, label] - best_other).tolist(), strict=True))
