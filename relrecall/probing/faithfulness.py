"""Which token attribution is faithful? Block attention to its top tokens, and rerun the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from relrecall.datasets.examples import as_examples
from relrecall.errors import RelrecallError, require_count
from relrecall.probing.capture import capture
from relrecall.probing.probe import Probe
from relrecall.probing.prompts import Prompter
from relrecall.probing.recall import Recall
from relrecall.probing.store import Rows
from relrecall.runs.jobs import progress
from relrecall.runs.results import Result
from relrecall.runs.statistics import mean_intervals


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Faithfulness(Result):
    """`margin` is the logit of the first prediction less the best other. Intervals are 95%, over examples.

    `lead` is how much further TokenScore lowers it than each other method, averaged over the counts.
    """

    curves: pd.DataFrame
    lead: pd.DataFrame
    examples: pd.DataFrame

    def summary(self) -> dict[str, Any]:
        return {"curves": self.curves, "lead": self.lead}

    def __repr__(self) -> str:
        last = self.curves[self.curves["blocked"] == self.curves["blocked"].max()]
        margins = ", ".join(f"{row.method} {row.margin:.2f}" for row in last.itertuples())
        before, blocked = self.curves["margin"].iloc[0], last["blocked"].iloc[0]
        return f"Faithfulness(margin {before:.2f}; with {blocked} tokens blocked: {margins})"


def faithfulness(
    probe: Probe, examples: Any, *, counts: Sequence[int] = (1, 2, 4, 8), seed: int = 0
) -> Faithfulness:
    """Compare TokenScore, GxA, attention and chance by how fast the probe's margin falls.

    Only the sentence's own tokens are blocked, in both turns: not the scaffolding, whose first token is the
    attention sink, and not the recall position. A sentence with fewer than a count loses them all.
    """
    counts = np.unique(counts).tolist()
    require_count(counts=min(counts, default=0))
    require_count(0, seed=seed)
    if isinstance(examples, Recall):
        probe, examples = probe._attached(examples.model), examples.examples
    examples = as_examples(examples)
    classifier = probe._classifier()
    model, factors = classifier.projection.model, classifier.projection.factors
    prompter, generator, rows = Prompter(model.tokenizer), np.random.default_rng(seed), []
    for number, why in enumerate(
        progress(probe._explanations(examples, gxa=True), "Blocking tokens", len(examples))
    ):
        eligible = np.flatnonzero(np.array(why.roles[:-1]) != "scaffold")
        scores = {name: own.sum(0).numpy() for name, own in why._methods().items()}
        scores["random"] = generator.random(len(why.tokens))
        prompt = prompter.prompt(why.example)
        variants = {
            (name, count): replace(
                prompt, blocked=tuple(sorted(eligible[np.argsort(-own[eligible])[:count]].tolist()))
            )
            for name, own in scores.items()
            for count in (0, *counts)
        }
        distinct = list(dict.fromkeys(variants.values()))
        logits = torch.cat(
            [
                classifier.logits(Rows(each, factors, model.device))
                for each in capture(model, distinct, factors)
            ]
        )
        if len(distinct) > 1 and bool((logits == logits[0]).all()):
            raise RelrecallError(
                f"{model.name} ignores edits to its attention scores. Use another architecture."
            )
        chosen = probe.relations.index(why.prediction)
        margins = logits[:, chosen] - logits[:, torch.arange(logits.shape[1]) != chosen].amax(1)
        by_prompt = dict(zip(distinct, margins.tolist(), strict=True))
        rows += [(number, *key, by_prompt[variant]) for key, variant in variants.items()]
    table = pd.DataFrame(rows, columns=["example", "method", "blocked", "margin"])
    curves = mean_intervals(table, ["method", "blocked"], "margin")
    curves["flipped"] = (
        (table["margin"] < 0).groupby([table["method"], table["blocked"]], sort=False).mean().to_numpy()
    )
    means = table[table["blocked"] > 0].pivot_table("margin", "example", "method")
    gaps = means.drop(columns="token_score").sub(means["token_score"], axis=0).melt(value_name="lead")
    return Faithfulness(
        settings={"fitted_on": probe.settings}
        | model._settings
        | examples.settings
        | {"counts": counts, "seed": seed},
        curves=curves,
        lead=mean_intervals(gaps, ["method"], "lead"),
        examples=table,
    )
