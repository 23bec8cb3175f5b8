"""Are the heads that a probe reads the heads that write the answer?"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy import stats
from torch import Tensor

from relrecall.errors import RelrecallError, require_count
from relrecall.flow.direct_effects.splitting import split_logits
from relrecall.flow.probe_against_model.result import PAIRINGS, HeadComparison
from relrecall.models.analysis import analysis
from relrecall.models.model import runner_of
from relrecall.models.recognition import fitted_on
from relrecall.options.general import RunningOptions
from relrecall.options.probing import HeadComparisonOptions
from relrecall.probing.activations.recall import (
    Recall,
    example_clusters,
    questions_of,
    require_recall,
    settings_of,
)
from relrecall.probing.explaining.probe import Probe, require_probe, true_head_scores
from relrecall.questions.corruption import Noise, noise_level
from relrecall.questions.resuming import Run
from relrecall.results.intervals import OF_A_CORRELATION, mean_over_first_axis
from relrecall.runs.jobs import Client
from relrecall.tracing.restoring.restoration import Case, Restoration
from relrecall.tracing.studies.study import Study

SHUFFLES = 10


@analysis(HeadComparisonOptions, RunningOptions)
def probe_against_model(
    probe: Probe,
    recall: Recall,
    *,
    samples: int = HeadComparisonOptions.samples,
    seed: int = HeadComparisonOptions.seed,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
) -> HeadComparison:
    """Put each head's HeadScore beside its direct effect and its restoration effect.

    Args:
        probe: Any probe that has HeadScores.
        recall: Examples that it has not seen, read before the object, whose prompts show the subject.
    """
    require_count(2, examples=len(require_recall(recall)))
    runner = runner_of(recall.model)
    questions = questions_of(recall)
    for example, question in zip(recall.examples, questions, strict=True):
        if not question.subject_tokens:
            raise RelrecallError(
                f"The prompt for {example.text[:60]!r} never shows the subject, so there is nothing to corrupt. "
                "Load the examples with order='subject-first'."
            )
    run, noise = (
        Run(runner, cache, client),
        Noise(noise_level(runner, None), samples, seed, shared_noise=False),
    )
    head_scores = true_head_scores(require_probe(probe), recall)
    splits = split_logits(run, questions, by_source=False)
    restoration = Restoration.of(runner.n_layers, "head", None, subject_only=False)
    traces = Study(run, noise).traces(list(map(Case, questions)), restoration)
    scores = {
        "head_score": head_scores,
        "direct_effect": torch.stack([split.heads for split in splits]),
        "restoration": torch.stack(
            [(runs.restored[0].mean(0) - runs.corrupted[0].mean()).T for runs in traces]
        ),
    }
    # A hybrid's absent heads would tie at zero in every measure, and so look like agreement.
    existing = {name: by_head[:, list(runner.attention_layers)] for name, by_head in scores.items()}
    return HeadComparison(
        settings={"fitted_on": fitted_on(probe.settings)} | settings_of(recall) | vars(noise),
        correlations=correlations(existing, np.random.default_rng(seed), example_clusters(recall.examples)),
        scores=scores,
    )


def correlations(
    scores: dict[str, Tensor], generator: np.random.Generator, clusters: Sequence[Any] = ()
) -> pd.DataFrame:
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
            leads = mean_over_first_axis(rho[:, :1] - rho, "lead", clusters=clusters, pairing=PAIRINGS).iloc[
                1:
            ]
            table = mean_over_first_axis(
                rho, "spearman", clusters=clusters, bounds=OF_A_CORRELATION, pairing=PAIRINGS
            )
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
