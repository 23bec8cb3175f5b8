"""Are the heads that a probe reads the heads that write the answer?"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy import stats
from torch import Tensor

from relrecall.errors import RelrecallError, require_count
from relrecall.flow.direct import run_splits
from relrecall.flow.resuming import Run
from relrecall.flow.splitting import Logit
from relrecall.models.model import runner_of
from relrecall.models.runner import Runner
from relrecall.probing.activations.prompts import Prompter
from relrecall.probing.activations.recall import Recall, require_recall, settings_of, wording_of
from relrecall.probing.explaining.probe import Probe, require_probe, true_head_scores
from relrecall.questions.corruption import Noise, noise_level
from relrecall.questions.query import Query
from relrecall.results.intervals import mean_over_first_axis, with_interval
from relrecall.results.phrases import counted, describe_model
from relrecall.results.result import Page, Result
from relrecall.tracing.engine.paths import MEMORY_BUDGET
from relrecall.tracing.engine.restoration import Restoration
from relrecall.tracing.studies.study import Study
from relrecall.views.blocks import Bars, HeatMaps, Lead, Map, Table

TITLES = {"head_score": "HeadScore", "direct_effect": "direct effect", "restoration": "restoration effect"}
PAIRINGS = ("same head and prompt", "heads shuffled within layers", "prompts shuffled")
SHUFFLES = 10


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HeadComparison(Result):
    """Three measures of each head, on the same prompts.

    Attributes:
        correlations: For each two measures, `first` and `second`, by their signed `values` or their sizes: the mean
            over prompts of the `spearman` correlation over heads, with its 95% interval. A `pairing` other than
            the true one is a control, and `lead` is the true one less it, from `lead_low` to `lead_high`.
        scores: By measure, [example, layer, head]: "head_score" for the true relation, in the probe's logits;
            "direct_effect" on the object's first token, in the model's; and "restoration", the gain in the
            object's log-probability when the head is restored under noise on the subject.
    """

    correlations: pd.DataFrame
    scores: dict[str, Float[Tensor, "example layer head"]]

    @property
    def heads(self) -> pd.DataFrame:
        """By `layer` and `head`: each measure's mean over the prompts."""
        means = {
            name: mean_over_first_axis(values, name, layer=None, head=None)
            for name, values in self.scores.items()
        }
        return pd.concat(
            [table.set_index(["layer", "head"])[name] for name, table in means.items()], axis=1
        ).reset_index()

    def summary(self) -> dict[str, Any]:
        return {"correlations": self.correlations}

    def tables(self) -> dict[str, pd.DataFrame]:
        return super().tables() | {"heads": self.heads}

    def page(self) -> Page:
        prompts = counted(len(self.scores["head_score"]), "prompt")
        yield Lead(
            f"On {prompts} to {describe_model(self.settings)}, each head was measured in three ways. {self._finding}"
        )
        for values, rows in self.correlations.groupby("values", sort=False):
            groups = dict(iter(rows.groupby("pairing", sort=False)))
            pairs = groups[PAIRINGS[0]]
            yield Bars(
                [f"{TITLES[row.first]} and {TITLES[row.second]}" for row in pairs.itertuples()],
                {name: group["spearman"] for name, group in groups.items()},
                errors={name: (group["low"], group["high"]) for name, group in groups.items()},
                title=f"Do the measures rank heads alike? By {values}",
                y_title="Spearman correlation over heads",
                caption=(
                    "Two measures agree on which heads matter where the first bar stands above both controls: "
                    "one keeps only each head's layer, the other its usual size. Bars are 95% intervals."
                ),
            )
        means = {name: values.mean(0) for name, values in self.scores.items()}
        yield HeatMaps(
            [Map(values.T / values.abs().max(), TITLES[name]) for name, values in means.items()],
            title="Each head's mean, in the three measures",
            x_title="layer",
            y_title="head",
            unit="relative to the panel's largest",
            caption="Blue heads speak for the true relation or object, red ones against. The panels' units differ.",
        )
        yield Table(
            self.heads.sort_values("head_score", ascending=False), rows=8, caption="The probe's top heads."
        )

    def __repr__(self) -> str:
        return f"HeadComparison({len(self.scores['head_score'])} prompts. {self._finding})"

    @property
    def _finding(self) -> str:
        rows = self.correlations.query("values == 'signed value' and first == 'head_score'").set_index(
            ["second", "pairing"]
        )
        parts = []
        for name in ("direct_effect", "restoration"):
            true, control = rows.loc[name, PAIRINGS[0]], rows.loc[name, PAIRINGS[1]]
            correlation = with_interval(true["spearman"], (true["low"], true["high"]), ".2f")
            parts.append(
                f"{correlation} with the {TITLES[name]}, against {control['spearman']:.2f} for shuffled heads"
            )
        return f"Over heads, HeadScore has a rank correlation of {'; and '.join(parts)}."


def probe_against_model(
    probe: Probe, recall: Recall, *, samples: int = 3, seed: int = 1, cache: bool = True, client: Any = None
) -> HeadComparison:
    """Put each head's HeadScore beside its direct effect and its restoration effect.

    Args:
        probe: Any probe that has HeadScores.
        recall: Examples that it has not seen, read before the object, whose prompts show the subject.
        samples: How many draws of noise each restoration averages over.
        seed: The seed of the noise and of the shuffles.
        cache: Keep finished work, and reuse what was kept.
        client: A Dask client, to spread the examples over its workers.
    """
    require_count(2, examples=len(require_recall(recall)))
    runner = runner_of(recall.model)
    queries, noise = _queries(runner, recall), Noise(noise_level(runner, None), samples, seed)
    head_scores = true_head_scores(require_probe(probe), recall)
    logits = [Logit(query.ids, query.target[0], None) for query in queries]
    splits = run_splits(Run(runner, cache, client), logits, by_source=False, fast=True)
    restoration = Restoration.of(runner.n_layers, "head", None, subject_only=False)
    traces = Study(runner, noise, MEMORY_BUDGET, cache, client).traces(
        [[query] for query in queries], restoration
    )
    scores = {
        "head_score": head_scores,
        "direct_effect": torch.tensor([split.heads for split in splits]),
        "restoration": torch.stack([(runs.restored.mean(0) - runs.corrupted.mean()).T for runs in traces]),
    }
    return HeadComparison(
        settings={"fitted_on": probe.settings} | settings_of(recall) | vars(noise),
        correlations=correlations(scores, np.random.default_rng(seed)),
        scores=scores,
    )


def correlations(scores: dict[str, Tensor], generator: np.random.Generator) -> pd.DataFrame:
    tables = []
    for values, transform in (("signed value", np.asarray), ("size", np.abs)):
        ranks = {name: _unit_ranks(transform(by_head.numpy())) for name, by_head in scores.items()}
        for first, second in itertools.combinations(scores, 2):
            own, other = ranks[first], ranks[second]
            by_shuffled_heads = np.mean([generator.permuted(other, axis=2) for _ in range(SHUFFLES)], axis=0)
            of_other_prompts = (other.sum(0) - other) / (len(other) - 1)  # the mean over every shuffle
            rho = np.stack(
                [(own * paired).sum((1, 2)) for paired in (other, by_shuffled_heads, of_other_prompts)],
                axis=1,
            )
            leads = mean_over_first_axis(rho[:, :1] - rho, "lead", pairing=PAIRINGS).iloc[1:]
            table = mean_over_first_axis(rho, "spearman", pairing=PAIRINGS)
            table = table.assign(lead=leads["lead"], lead_low=leads["low"], lead_high=leads["high"])
            tables.append(
                pd.DataFrame({"values": values, "first": first, "second": second}, table.index).join(table)
            )
    return pd.concat(tables, ignore_index=True)


def _unit_ranks(values: Float[np.ndarray, "example layer head"]) -> Float[np.ndarray, "example layer head"]:
    """Centred and of unit length, so that an inner product is a Spearman correlation."""
    ranks = stats.rankdata(values.reshape(len(values), -1), axis=1)
    ranks -= ranks.mean(1, keepdims=True)
    return np.asarray(ranks / np.linalg.norm(ranks, axis=1, keepdims=True).clip(1e-12)).reshape(values.shape)


def _queries(runner: Runner, recall: Recall) -> list[Query]:
    wording = wording_of(recall)
    if wording.position != "before-object":
        raise RelrecallError(
            "The model's measures are of the object that comes next. Extract with position='before-object'."
        )
    prompter, queries = Prompter(runner.tokenizer, wording), []
    for example, prompt in zip(recall.examples, recall.prompts, strict=True):
        if not (tokens := prompter.subject_tokens(example)):
            raise RelrecallError(
                f"The prompt for {example.text[:60]!r} never shows the subject, so there is nothing to corrupt. "
                "Load the examples with order='subject-first'."
            )
        *earlier, last = tokens
        runner.tokenizer.require_fit(len(prompt.token_ids + prompt.object_ids) - 1, example.text)
        queries.append(Query("", (), prompt.token_ids, (last, last + 1), prompt.object_ids, tuple(earlier)))
    return queries
