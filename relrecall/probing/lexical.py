"""Does TokenScore follow the words that happen to mark a relation in the support set?

Values are too large to keep, so episodes are fitted first, their directions are set aside on disk, and
then each distinct query is run once and scored under every episode that drew it.
"""

import functools
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch import Tensor

from relrecall.probing import attribution
from relrecall.probing.capture import each_example
from relrecall.probing.classifier import Method, ProbeName
from relrecall.probing.episodes import Bench, Episode, Sampler, Seeds, run_episodes
from relrecall.probing.episodic import EpisodeLog, Episodic
from relrecall.probing.recall import Recall, require_recall
from relrecall.probing.selection import Ties
from relrecall.runs.jobs import progress
from relrecall.runs.resources import announce
from relrecall.runs.shards import read_rows, write_shard

STRONG_RHO = 0.30
STRONG_MASS = 0.50


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LexicalCues(Episodic):
    """`queries` holds each query's `rho` and `mass`. The means leave out those where one is undefined."""

    @property
    def rho(self) -> float:
        return float(self.queries["rho"].mean())

    @property
    def mass(self) -> float:
        return float(self.queries["mass"].mean())

    @property
    def strong_align(self) -> float:
        """The share of wrong predictions that look like lexical shortcuts."""
        errors = len(self.errors())
        return len(self.shortcuts()) / errors if errors else float("nan")

    def shortcuts(self) -> pd.DataFrame:
        """Errors whose TokenScore follows the predicted relation's words. Give an index to `explain`."""
        errors = self.errors()
        strong = errors[(errors["rho"] >= STRONG_RHO) & (errors["mass"] >= STRONG_MASS)]
        return strong.sort_values("rho", ascending=False)

    def summary(self) -> dict[str, Any]:
        return {"rho": self.rho, "mass": self.mass, "strong_align": self.strong_align} | super().summary()

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"queries": self.queries} | super().tables() | {"shortcuts": self.shortcuts()}

    def __repr__(self) -> str:
        cues = f"rho {self.rho:.3f}, Mass {self.mass:.3f}, StrongAlign {self.strong_align:.1%}"
        return f"LexicalCues({cues}; {self._headline()})"


def lexical_cues(
    recall: Recall,
    *,
    n_way: int | None = None,
    k_shot: int = 5,
    n_query: int = 15,
    probe: ProbeName = "adam",
    n_features: int = 3000,
    ties: Ties = "effect",
    episodes: int = 100,
    seed: Seeds = 42,
    client: Any = None,
) -> LexicalCues:
    """Compare `att_h`'s TokenScore with each episode's TF-IDF profile of the predicted relation."""
    method, model = Method(probe, n_features, ties), require_recall(recall).model
    sampler = Sampler(recall, n_way, k_shot, n_query, episodes, seed)
    attribution.require_attributable(recall._projection("att_h"), tokens=True)
    log, shape = EpisodeLog(recall, sampler), (sampler.n_way, model.n_layers, model.n_heads, model.d_head + 1)
    draws: dict[int, list[tuple[int, int]]] = defaultdict(list)  # example -> (episode, query in it)
    n_episodes, n_queries = episodes * len(sampler.seeds), sampler.n_way * n_query
    cues = np.empty((n_episodes, n_queries, 2))
    longest = max(len(prompt.token_ids) for prompt in recall.prompts)
    with tempfile.TemporaryDirectory(prefix="relrecall-") as scratch:
        disk = 4 * n_episodes * int(np.prod(shape) + n_queries * (sampler.n_way + longest))
        announce(
            "Lexical cues",
            memory=4096 * 4 * int(np.prod(shape[1:])),
            device=model.device,
            disk=disk,
            folder=Path(scratch),
        )
        fitted = run_episodes(recall, sampler, "att_h", functools.partial(_episode, method), client)
        for number, (episode, (logits, readings)) in enumerate(fitted):
            log.add(episode, logits.softmax(1).numpy())
            profiles = lexical_profiles(
                [[recall.prompts[row].token_ids for row in own] for own in episode.support]
            )
            on_tokens = torch.zeros(n_queries, longest)
            for query, (row, label) in enumerate(
                zip(episode.query.flat, logits.argmax(1).tolist(), strict=True)
            ):
                ids = recall.prompts[row].token_ids
                on_tokens[query, : len(ids)] = torch.tensor(
                    [profiles[label].get(token, 0.0) for token in ids]
                )
                draws[row].append((number, query))
            write_shard(Path(f"{scratch}/{number}.readings"), readings[None])
            write_shard(Path(f"{scratch}/{number}.queries"), torch.cat([logits, on_tokens], dim=1))

        rows = sorted(draws, key=lambda row: len(recall.prompts[row].token_ids))
        captured = each_example(model, [recall.prompts[row] for row in rows], {"pattern", "v"})
        for row, factors in progress(zip(rows, captured, strict=True), "Scoring queries", len(rows)):
            for number, query in draws[row]:
                readings = read_rows([(f"{scratch}/{number}.readings", 0)], shape)[0]
                stored = read_rows([(f"{scratch}/{number}.queries", query)], [sampler.n_way + longest])
                mixed = torch.tensordot(attribution.contrast_mix(stored[:, : sampler.n_way]), readings, 1).to(
                    model.device
                )
                read = attribution.Reading(mixed[..., :-1], mixed[..., -1])
                scores = attribution.token_scores(read, factors["pattern"][0], factors["v"][0]).sum((0, 1))
                cues[number, query] = alignment(
                    scores.cpu().numpy(), stored[0, sampler.n_way :][: len(scores)].numpy()
                )
    fields = log.fields("att_h", method)
    fields["queries"][["rho", "mass"]] = cues.reshape(-1, 2)
    return LexicalCues(**fields)


def lexical_profiles(support: Sequence[Sequence[Sequence[int]]]) -> list[dict[int, float]]:
    """Per class of prompts: each token's mean TF-IDF, less the mean of the other classes' means."""
    prompts = [prompt for own in support for prompt in own]
    vocabulary = np.unique(np.concatenate(prompts))
    tf = np.stack(
        [np.bincount(vocabulary.searchsorted(p), minlength=len(vocabulary)) / len(p) for p in prompts]
    )
    idf = np.log((1 + len(prompts)) / (1 + (tf > 0).sum(0))) + 1
    means = (tf * idf).reshape(len(support), -1, len(vocabulary)).mean(1)
    profiles = means - (means.sum(0) - means) / (len(support) - 1)
    profiles[np.abs(profiles) < 1e-12] = 0  # rounding must not make a neutral token supportive
    return [dict(zip(vocabulary.tolist(), profile.tolist(), strict=True)) for profile in profiles]


def alignment(scores: np.ndarray, profile: np.ndarray) -> tuple[float, float]:
    """Spearman's rho, and the share of positive score on tokens whose profile is positive."""
    positive = scores.clip(min=0)
    rho = stats.spearmanr(scores, profile).statistic if np.ptp(scores) and np.ptp(profile) else np.nan
    return float(rho), float(positive[profile > 0].sum() / positive.sum()) if positive.any() else np.nan


def _episode(method: Method, bench: Bench, episode: Episode) -> tuple[Tensor, Tensor]:
    support = bench.support(episode.support, episode.labels)
    classifier = support.fit(method, episode.probe_seed)
    readings = torch.cat([classifier.directions, classifier.head_offsets(support.rows)[..., None]], dim=-1)
    return classifier.logits(bench.rows(episode.query)).cpu(), readings.cpu()
