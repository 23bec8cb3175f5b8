"""n-way k-shot accuracy of a linear probe."""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from sklearn.metrics import roc_auc_score
from torch import Tensor

from relrecall.probing.activations.features import FeatureName
from relrecall.probing.activations.recall import FeatureSource, Recall, open_feature
from relrecall.probing.evaluation.controls import shuffled_labels, tfidf_predictions
from relrecall.probing.evaluation.episodes import Episode, Sampler, Seeds
from relrecall.probing.evaluation.episodic import EpisodeLog, Episodic
from relrecall.probing.evaluation.running import MAIN, main_support, run_episodes
from relrecall.probing.fitting.ranking import Ties
from relrecall.probing.fitting.selection import Request
from relrecall.probing.fitting.support import Method, ProbeName, Support
from relrecall.results.result import Page
from relrecall.views.blocks import Curves, Histograms

CONTROL_TITLES = {"shuffled_accuracy": "shuffled labels", "tfidf_accuracy": "TF-IDF probe"}
SHUFFLED = "shuffled"
MEASURES = (*CONTROL_TITLES, "auroc")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FewShot(Episodic):
    """Few-shot `accuracy` and its spread. The fields below are None unless they were asked for.

    Attributes:
        layers: One row per `layer`: the `accuracy` of a probe on it alone, and its `standard_error`.
        shuffled_accuracy: The accuracy after the support set's labels are permuted.
        tfidf_accuracy: The accuracy of ridge on the sentences' words, without any model.
        auroc: How well the top probability tells an episode's queries from those of other relations.
    """

    layers: pd.DataFrame | None
    shuffled_accuracy: float | None
    tfidf_accuracy: float | None
    auroc: float | None

    def summary(self) -> dict[str, Any]:
        optional = {name: getattr(self, name) for name in (*MEASURES, "layers")}
        return super().summary() | {name: value for name, value in optional.items() if value is not None}

    def page(self) -> Page:
        controls = {
            title: self.episodes[name] for name, title in CONTROL_TITLES.items() if name in self.episodes
        }
        figures = {title: f"{accuracies.mean():.1%}" for title, accuracies in controls.items()}
        if self.auroc is not None:
            figures["AUROC, held-out relations"] = f"{self.auroc:.3f}"
        yield self._headline(figures)
        groups = {"probe": self.episodes["accuracy"]} | controls
        yield Histograms(
            {"": groups}, title="Accuracy of each episode", x_title="accuracy", y_title="episodes"
        )
        if self.layers is not None:
            layers = self.layers.assign(high=self.layers["accuracy"] + self.layers["standard_error"])
            title = "A probe on each layer alone"
            yield Curves(layers, x="layer", y="accuracy", title=title, y_title="accuracy ± standard error")
        yield from self._error_blocks("The most confident errors", self.errors())

    def __repr__(self) -> str:
        measures = "".join(
            f", {name} {value:.3f}" for name, value in self.summary().items() if name in MEASURES
        )
        return f"FewShot({self._accuracy_in_words}{measures})"


class _Outcome(NamedTuple):
    probabilities: np.ndarray  # [query, class]
    measures: dict[str, float]
    accuracy_by_layer: list[float]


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
    """Measure how well a probe tells relations apart from a few examples of each.

    Args:
        recall: Labelled examples, as `extract` returns them.
        n_way: The relations in an episode.
        k_shot: The support examples of each relation, on which features are selected and the probe is fitted.
        n_query: The examples of each relation that it is tested on.
        feature: What the probe reads; see `Recall.features`.
        probe: "adam" (the paper's), "ridge", or "focus" (ridge with each head weighted by its usefulness).
        n_features: How many features each relation selects, by average precision.
        ties: How equal average precisions are ordered: by "effect" size, or by "index".
        episodes: How many to run for each seed.
        seed: One seed or several. A seed gives the same episodes whatever the feature or probe.
        controls: Add the accuracy with shuffled labels, and that of TF-IDF.
        per_layer: Add a probe on each layer alone.
        held_out: Add the AUROC for rejecting queries of relations outside the episode.
        client: A Dask client to spread the episodes over.
    """
    method = Method(probe, n_features, ties)
    sampler = Sampler(recall, n_way, k_shot, n_query, episodes, seed, held_out=held_out)
    n_layers_alone = recall.model.n_layers if per_layer else 0
    plan = functools.partial(_plan, method, controls, n_layers_alone)
    work = functools.partial(_run_episode, method, n_layers_alone)
    log, accuracies_by_layer = EpisodeLog(recall, sampler), []
    for episode, outcome in run_episodes(open_feature(recall, feature), sampler, plan, work, client):
        if controls:
            outcome.measures["tfidf_accuracy"] = np.mean(
                tfidf_predictions(recall.examples, episode) == episode.gold
            )
        log.add(episode, outcome.probabilities, **outcome.measures)
        accuracies_by_layer.append(outcome.accuracy_by_layer)

    fields = log.fields(feature, method)
    means = dict.fromkeys(MEASURES) | fields["episodes"].filter(MEASURES).mean().to_dict()
    by_layer = pd.DataFrame(accuracies_by_layer)
    layers = pd.DataFrame(
        {"layer": by_layer.columns, "accuracy": by_layer.mean(), "standard_error": by_layer.sem()}
    )
    return FewShot(**fields, **means, layers=layers if per_layer else None)


def _plan(method: Method, controls: bool, n_layers_alone: int, episode: Episode) -> dict[Hashable, Request]:
    requests = main_support(method, episode)
    if controls:
        requests[SHUFFLED] = method.request(episode.support, shuffled_labels(episode))
    for layer in range(n_layers_alone):
        requests[layer] = method.request(episode.support, episode.labels, layer)
    return requests


def _run_episode(
    method: Method,
    n_layers_alone: int,
    source: FeatureSource,
    episode: Episode,
    supports: Mapping[Any, Support],
) -> _Outcome:
    queries = source.rows(episode.query)

    def accuracy_of(support: Support) -> float:
        predicted = support.fit(method, episode.probe_seed).logits(queries).argmax(1)
        return float(np.mean(predicted.cpu().numpy() == episode.gold))

    classifier = supports[MAIN].fit(method, episode.probe_seed)
    logits, measures = classifier.logits(queries).cpu(), {}
    if SHUFFLED in supports:
        measures["shuffled_accuracy"] = accuracy_of(supports[SHUFFLED])
    if len(episode.unseen):
        measures["auroc"] = _auroc(logits, classifier.logits(source.rows(episode.unseen)).cpu())
    by_layer = [accuracy_of(supports[layer]) for layer in range(n_layers_alone)]
    return _Outcome(logits.softmax(1).numpy(), measures, by_layer)


def _auroc(seen: Float[Tensor, "query class"], unseen: Float[Tensor, "other class"]) -> float:
    ascending = torch.cat([seen, unseen]).sort().values
    # The top class's log-odds rank as its probability does, but never saturate.
    log_odds = ascending[:, -1] - ascending[:, :-1].logsumexp(1)
    return float(roc_auc_score(np.arange(len(ascending)) < len(seen), log_odds))
