"""Precision, recall and F1 for each relation, with where its evidence sits among the heads."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support
from torch import Tensor
from torch.nn.functional import one_hot

from relrecall.probing import attribution
from relrecall.probing.classifier import Method, ProbeName
from relrecall.probing.episodes import Bench, Episode, Sampler, Seeds, run_episodes
from relrecall.probing.episodic import EpisodeLog, Episodic
from relrecall.probing.features import FeatureName
from relrecall.probing.recall import Recall
from relrecall.probing.selection import Ties


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RelationScores(Episodic):
    """Scores pooled over episodes. `head_scores` averages each relation's correctly answered queries."""

    relations: pd.DataFrame
    confusion: pd.DataFrame  # rows are true relations, columns predicted ones
    head_scores: Float[Tensor, "relation layer head"]

    @property
    def macro(self) -> dict[str, float]:
        return {name: float(self.relations[name].mean()) for name in ("precision", "recall", "f1")}

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"macro": self.macro, "relations": self.relations}

    def tables(self) -> dict[str, pd.DataFrame]:
        relation, layer, head = np.indices(self.head_scores.shape).reshape(3, -1)
        heads = pd.DataFrame(
            {"relation": self.relations["relation"].to_numpy()[relation], "layer": layer, "head": head}
        )
        heads["head_score"] = self.head_scores.flatten().numpy()
        return {"relations": self.relations} | super().tables() | {"head_scores": heads}

    def __repr__(self) -> str:
        return f"RelationScores({self._headline()}, macro F1 {self.macro['f1']:.1%})"


def score_relations(
    recall: Recall,
    *,
    n_way: int | None = None,
    k_shot: int = 5,
    n_query: int = 15,
    feature: FeatureName = "att_h",
    probe: ProbeName = "adam",
    n_features: int = 3000,
    ties: Ties = "effect",
    episodes: int = 100,
    seed: Seeds = 42,
    client: Any = None,
) -> RelationScores:
    """Few-shot episodes, by default over all relations at once, scored per relation."""
    method = Method(probe, n_features, ties)
    sampler = Sampler(recall, n_way, k_shot, n_query, episodes, seed)
    log, widths, names = EpisodeLog(recall, sampler), [], list(sampler.relations)
    totals = torch.zeros(len(names), recall.model.n_layers, recall.model.n_heads)
    work = functools.partial(_episode, method)
    for episode, (chances, k95, evidence) in run_episodes(recall, sampler, feature, work, client):
        log.add(episode, chances)
        widths.append(k95)
        totals[episode.relations] += evidence
    fields = log.fields(feature, method)
    queries = fields["queries"] = fields["queries"].assign(k95=np.concatenate(widths))
    relations, confusion = per_relation(queries["relation"].cat.codes, queries["prediction"].cat.codes, names)
    relations.insert(1, "name", [recall.examples.relation_names.get(name, name) for name in names])
    relations["k95"] = queries.groupby("relation", observed=False)["k95"].mean().to_numpy()
    correct = torch.tensor(np.diag(confusion))[:, None, None]
    return RelationScores(**fields, relations=relations, confusion=confusion, head_scores=totals / correct)


def per_relation(gold: Any, predicted: Any, names: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A relation never predicted has precision 0. One never drawn has no scores."""
    labels = list(range(len(names)))
    precision, recall, f1, count = precision_recall_fscore_support(
        gold, predicted, labels=labels, zero_division=0
    )
    table = pd.DataFrame(
        {"relation": names, "precision": precision, "recall": recall, "f1": f1, "queries": count}
    )
    table.loc[count == 0, ["precision", "recall", "f1"]] = np.nan
    counts = confusion_matrix(gold, predicted, labels=labels)
    return table, pd.DataFrame(counts, index=pd.Index(names, name="true relation"), columns=names)


def _episode(method: Method, bench: Bench, episode: Episode) -> tuple[np.ndarray, np.ndarray, Tensor]:
    support, queries = bench.support(episode.support, episode.labels), bench.rows(episode.query)
    classifier = support.fit(method, episode.probe_seed)
    logits = classifier.logits(queries)
    if bench.projection.source is None:  # mlp has no HeadScore
        return logits.softmax(1).cpu().numpy(), np.full(len(logits), np.nan), torch.tensor(torch.nan)
    offsets = classifier.head_offsets(support.rows)
    read = attribution.reading(classifier, offsets, queries, attribution.contrast_mix(logits))
    scores = attribution.head_scores(read, queries.whole(str(bench.projection.source))).cpu()
    gold = torch.from_numpy(episode.gold)
    correct = one_hot(gold) * (logits.argmax(1).cpu() == gold)[:, None]
    evidence = torch.tensordot(correct.T.float(), scores, 1)
    return logits.softmax(1).cpu().numpy(), attribution.heads_for_share(scores).numpy(), evidence
