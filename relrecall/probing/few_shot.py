"""n-way k-shot accuracy of a linear probe."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

from relrecall.probing.classifier import Method, ProbeName
from relrecall.probing.controls import shuffled_predictions, tfidf_predictions
from relrecall.probing.episodes import Bench, Episode, Sampler, Seeds, run_episodes
from relrecall.probing.episodic import EpisodeLog, Episodic
from relrecall.probing.features import FeatureName
from relrecall.probing.recall import Recall
from relrecall.probing.selection import Ties

EXTRAS = ("shuffled_accuracy", "tfidf_accuracy", "auroc")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FewShot(Episodic):
    """Accuracy and its spread. The controls, `auroc` and `layers` are None unless asked for."""

    layers: pd.DataFrame | None
    shuffled_accuracy: float | None
    tfidf_accuracy: float | None
    auroc: float | None

    def summary(self) -> dict[str, Any]:
        asked = {name: getattr(self, name) for name in (*EXTRAS, "layers")}
        return super().summary() | {name: value for name, value in asked.items() if value is not None}

    def __repr__(self) -> str:
        extras = "".join(f", {name} {self.summary()[name]:.3f}" for name in EXTRAS if name in self.summary())
        return f"FewShot({self._headline()}{extras})"


def few_shot(
    recall: Recall,
    *,
    n_way: int = 5,
    k_shot: int = 5,
    n_query: int = 15,
    feature: FeatureName = "att_h",
    probe: ProbeName = "adam",
    n_features: int = 3000,
    ties: Ties = "effect",
    episodes: int = 100,
    seed: Seeds = 42,
    controls: bool = False,
    per_layer: bool = False,
    held_out: bool = False,
    client: Any = None,
) -> FewShot:
    """Run `episodes` episodes for each seed. A seed gives the same episodes whatever the feature or probe.

    `controls` adds shuffled-label and TF-IDF accuracy. `per_layer` adds a probe on each layer alone.
    `held_out` adds the AUROC with which the top probability tells queries from those of other relations.
    """
    method = Method(probe, n_features, ties)
    sampler = Sampler(recall, n_way, k_shot, n_query, episodes, seed, held_out=held_out)
    work = functools.partial(_episode, method, controls, per_layer)
    log, by_layer = EpisodeLog(recall, sampler), []
    for episode, (chances, extras, layers) in run_episodes(recall, sampler, feature, work, client):
        if controls:
            extras["tfidf_accuracy"] = np.mean(tfidf_predictions(recall.examples, episode) == episode.gold)
        log.add(episode, chances, **extras)
        by_layer.append(layers)
    fields = log.fields(feature, method)
    fields |= dict.fromkeys(EXTRAS) | fields["episodes"].filter(EXTRAS).mean().to_dict()
    each = pd.DataFrame(by_layer)
    table = pd.DataFrame({"layer": each.columns, "accuracy": each.mean(), "standard_error": each.sem()})
    return FewShot(**fields, layers=table if per_layer else None)


def _episode(
    method: Method, controls: bool, per_layer: bool, bench: Bench, episode: Episode
) -> tuple[np.ndarray, dict[str, Any], list[float]]:
    support, queries = bench.support(episode.support, episode.labels), bench.rows(episode.query)
    classifier = support.fit(method, episode.probe_seed)
    logits = classifier.logits(queries).cpu()
    extras, layers = {}, []
    if controls:
        extras["shuffled_accuracy"] = np.mean(
            shuffled_predictions(bench, episode, method, queries) == episode.gold
        )
    if len(episode.unseen):
        both = torch.cat([logits, classifier.logits(bench.rows(episode.unseen)).cpu()]).sort().values
        log_odds = both[:, -1] - both[:, :-1].logsumexp(
            1
        )  # ranks as the probability does, but never saturates
        extras["auroc"] = roc_auc_score(np.arange(len(both)) < len(logits), log_odds)
    for layer in range(bench.projection.model.n_layers if per_layer else 0):
        predicted = support.fit(method, episode.probe_seed, layer=layer).logits(queries).argmax(1)
        layers.append(float(np.mean(predicted.cpu().numpy() == episode.gold)))
    return logits.softmax(1).numpy(), extras, layers
