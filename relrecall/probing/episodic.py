"""What every result over episodes holds: accuracy, each query's answer, and a way to explain it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from relrecall.datasets.examples import Example, Examples
from relrecall.errors import RelrecallError
from relrecall.models.loading import load_model
from relrecall.probing.classifier import Method
from relrecall.probing.episodes import Episode, Sampler, probe_seed
from relrecall.probing.explanation import Explanation
from relrecall.probing.extraction import extract
from relrecall.probing.probe import fit_classes
from relrecall.probing.recall import Recall
from relrecall.runs.results import Result
from relrecall.runs.statistics import standard_error


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Episodic(Result):
    """A result over episodes, any of whose queries can be explained."""

    episodes: pd.DataFrame
    queries: pd.DataFrame
    examples: tuple[Example, ...]
    relation_names: dict[str, str]
    _recall: Recall | None = None
    _model: Any = None

    @property
    def accuracy(self) -> float:
        return float(self.episodes["accuracy"].mean())

    @property
    def std(self) -> float:
        """The standard deviation of accuracy over episodes."""
        return float(self.episodes["accuracy"].std())

    @property
    def standard_error(self) -> float:
        """Over episodes, for these examples. Another sample of examples adds variation of its own."""
        return standard_error(self.episodes["accuracy"])

    @property
    def seed_std(self) -> float:
        """The standard deviation of the seeds' mean accuracies; NaN with one seed."""
        return float(self.episodes.groupby("seed")["accuracy"].mean().std())

    def errors(self) -> pd.DataFrame:
        """The wrong queries, most confident first. Give a row's index to `explain`."""
        wrong = self.queries[self.queries["relation"] != self.queries["prediction"]]
        sentences = Examples(self.examples).to_frame()[["text", "subject", "object"]]
        return wrong.join(sentences, on="example").sort_values("probability", ascending=False, kind="stable")

    def explain(self, query: int) -> Explanation:
        """Refit the probe of a query's episode, and explain its answer. `query` indexes `queries`."""
        if query not in self.queries.index:
            raise RelrecallError(f"There is no query {query!r}. Take one from the index of errors().")
        seed, number, row, prediction = self.queries.loc[query, ["seed", "episode", "example", "prediction"]]
        rows = self.episodes.set_index(["seed", "episode"])["support"].loc[seed, number]
        settings = self.settings
        if self._recall is not None:
            support = self._recall[rows]
        else:
            model = self._model or load_model(settings["model"], dtype=settings["dtype"])
            examples = Examples(tuple(self.examples[r] for r in rows), {}, self.relation_names)
            support = extract(model, examples, features=[settings["feature"]])
        relations = list(dict.fromkeys(example.relation for example in support.examples))
        method = Method(settings["probe"], settings["n_features"], settings["ties"])
        probe = fit_classes(support, relations, settings["feature"], method, probe_seed(seed, number))
        why = probe.explain(self.examples[row])
        if abs(why.probabilities[prediction] - self.queries.loc[query, "probability"]) > 0.05:
            raise RelrecallError(
                f"The refitted probe answers differently. Use {settings['model']}, unchanged."
            )
        return why

    def summary(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("accuracy", "standard_error", "std", "seed_std")}

    def tables(self) -> dict[str, pd.DataFrame]:
        return super().tables() | {"episodes": self.episodes.drop(columns="support"), "errors": self.errors()}

    def _attached(self, model: Any) -> Self:
        return replace(self, _model=load_model(model))

    @property
    def _task(self) -> str:
        return "{n_way}-way {k_shot}-shot, {probe} on {feature}".format_map(self.settings)

    def _headline(self) -> str:
        return f"{self._task}: {self.accuracy:.1%} ± {self.standard_error:.1%} over {len(self.episodes)} episodes"


class EpisodeLog:
    """Gathers the fields of an `Episodic` result, keeping a few bytes per query."""

    def __init__(self, recall: Recall, sampler: Sampler) -> None:
        self._recall, self._sampler = recall, sampler
        self._episodes: list[dict[str, Any]] = []
        self._queries: list[tuple[np.ndarray, ...]] = []

    def add(self, episode: Episode, chances: np.ndarray, **extras: float) -> None:
        predicted = chances.argmax(1)
        accuracy = float(np.mean(predicted == episode.gold))
        own = {"seed": episode.seed, "episode": episode.number, "accuracy": accuracy}
        self._episodes.append(own | extras | {"support": episode.support.ravel()})
        labels = (episode.relations[label].astype(np.int32) for label in (episode.gold, predicted))
        self._queries.append((episode.query.ravel(), *labels, chances.max(1)))

    def fields(self, feature: str, method: Method) -> dict[str, Any]:
        episodes = pd.DataFrame(self._episodes)
        rows, gold, predicted, chance = map(np.concatenate, zip(*self._queries, strict=True))
        queries = pd.DataFrame(
            {key: episodes[key].to_numpy().repeat(len(rows) // len(episodes)) for key in ("seed", "episode")}
        )
        queries = queries.assign(
            example=rows,
            relation=pd.Categorical.from_codes(gold, list(self._sampler.relations)),
            prediction=pd.Categorical.from_codes(predicted, list(self._sampler.relations)),
            probability=chance,
        )
        return {
            "settings": self._recall._settings
            | self._sampler.settings
            | {"feature": feature, **vars(method)},
            "episodes": episodes,
            "queries": queries.rename_axis("query"),
            "examples": self._recall.examples.items,
            "relation_names": self._recall.examples.relation_names,
            "_recall": self._recall,
        }
