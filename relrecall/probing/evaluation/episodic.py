"""What every result over episodes holds: accuracy, each query's answer, and a way to explain it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from torch import Tensor

from relrecall.datasets.examples import Example, Examples
from relrecall.errors import RelrecallError
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_model
from relrecall.models.recognition import ModelLink
from relrecall.plurals import counted
from relrecall.probing.activations.extraction import extract_in
from relrecall.probing.activations.prompts import FILL_IN, Wording
from relrecall.probing.activations.recall import Recall, settings_of
from relrecall.probing.evaluation.episodes import SPLITS, Episode, EpisodeSampler, probe_seed, sampling_units
from relrecall.probing.evaluation.uncertainty import Draws
from relrecall.probing.explaining.explanation import Explanation
from relrecall.probing.explaining.probe import explanations, fit_classes, runner_for
from relrecall.probing.explaining.probed import Probed, probed_fields
from relrecall.probing.fitting.method import Method
from relrecall.results.intervals import OF_A_GAIN, Interval, standard_error, with_interval
from relrecall.results.phrases import describe_model, share_of
from relrecall.results.result import Page
from relrecall.views.blocks import Heading, Headline, Lead, Note, Table

REFIT_TOLERANCE = 0.05  # in probability: Adam magnifies the rounding of another device
SHOWN_ERRORS = 6


class Difference(NamedTuple):
    difference: float
    low: float
    high: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Episodic(Probed):
    """A result over episodes, any of whose queries can be explained.

    Attributes:
        episodes: One row per episode: its `seed`, its number, its `accuracy`, and its `support`, as rows of `examples`.
        queries: One row per query: its episode, its `example` row, the true `relation`, the `prediction` and
            that one's `probability`, and its `margin`: its logit less the true relation's.
        examples: The sentences that were drawn, by their row in the `Recall`.
        pool_sizes: How many distinct examples each relation's were drawn from.
        sampling_units: [row]: a number that the sentences of one fact share, by which intervals group them.
        method: The options with which each probe was fitted.
    """

    episodes: pd.DataFrame
    queries: pd.DataFrame
    examples: dict[int, Example]
    pool_sizes: dict[str, int]
    sampling_units: Int[np.ndarray, " row"]
    method: dict[str, Any]
    _recall: Recall | None = None

    @property
    def accuracy(self) -> float:
        """The mean over episodes of the share of queries answered rightly."""
        return float(self.episodes["accuracy"].mean())

    @property
    def interval(self) -> Interval:
        """(low, high): the 95% interval of `accuracy`, over both episodes and the choice of examples."""
        return self._draws.share_interval(self._is_correct)

    @property
    def std(self) -> float:
        """The standard deviation of accuracy over episodes; NaN with one episode."""
        return float(self.episodes["accuracy"].std())

    @property
    def standard_error(self) -> float:
        """Over episodes, for these examples. `interval` also covers the choice of examples."""
        return standard_error(self.episodes["accuracy"])

    @property
    def seed_std(self) -> float:
        """The standard deviation of the seeds' mean accuracies; NaN with one seed."""
        return float(self.episodes.groupby("seed")["accuracy"].mean().std())

    def errors(self) -> pd.DataFrame:
        """The wrong queries, by falling `margin`. Give a row's index to `explain`."""
        wrong = self.queries[self.queries["relation"] != self.queries["prediction"]]
        sentences = Examples(tuple(self.examples.values())).to_frame().set_axis(list(self.examples))
        wrong = wrong.join(sentences[["text", "subject", "object"]], on="example")
        return wrong.sort_values(["margin", "probability"], ascending=False, kind="stable")

    def difference(self, other: "Episodic") -> Difference:
        """This accuracy less another's on the same episodes, as (difference, low, high): a paired 95% interval.

        Args:
            other: A result of another probe, feature or model, on the same examples with the same seed and sizes.
        """
        is_paired = (
            isinstance(other, Episodic)
            and self.examples == other.examples
            and np.array_equal(self._draws.query, other._draws.query)
            and np.array_equal(self._draws.support, other._draws.support)
        )
        if not is_paired:
            raise RelrecallError(
                "A paired interval needs the same episodes. Run both on the same examples, with the same n_way, "
                "k_shot, n_query, episodes, seed and split_by."
            )
        gains = self._is_correct.astype(float) - other._is_correct
        return Difference(float(gains.mean()), *self._draws.mean_interval(gains, OF_A_GAIN))

    @analysis()
    def explain(self, query: int) -> Explanation:
        """Refit the probe of a query's episode, and explain its answer.

        Args:
            query: An index of `queries` or of `errors()`.
        """
        if query not in self.queries.index:
            raise RelrecallError(f"There is no query {query!r}. Take one from the index of errors().")
        asked, settings = self.queries.loc[query], self.settings
        support = self._support(asked["seed"], asked["episode"])
        relations = list(dict.fromkeys(example.relation for example in support.examples))
        seed = probe_seed(asked["seed"], asked["episode"])
        probe = fit_classes(
            support, relations, self.feature, Method(**self.method), seed, among=len(self.episodes)
        )
        example = self.examples[asked["example"]]
        why = next(explanations(probe, runner_for(probe), [example], gxa=True, by_class=True))
        if abs(why.probabilities[asked["prediction"]] - asked["probability"]) > REFIT_TOLERANCE:
            raise RelrecallError(
                f"The refitted probe answers differently. Use {settings['model']}, unchanged."
            )
        return why

    def with_model(self, model: ModelLike) -> Self:
        """This result, set to run `model` in `explain`.

        Args:
            model: The model that the episodes were run on, with the same edits.
        """
        return replace(self, _recall=None, _link=ModelLink(load_model(model)))

    def summary(self) -> dict[str, Any]:
        return {
            name: getattr(self, name)
            for name in ("accuracy", "interval", "standard_error", "std", "seed_std")
        }

    def tables(self) -> dict[str, pd.DataFrame]:
        return super().tables() | {"episodes": self.episodes.drop(columns="support"), "errors": self.errors()}

    def _support(self, seed: int, episode: int) -> Recall:
        rows = self.episodes.set_index(["seed", "episode"])["support"].loc[seed, episode]
        if self._recall is not None:
            return self._recall[rows]
        examples = Examples(tuple(self.examples[row] for row in rows), {}, self.relation_names)
        return extract_in(self.wording, self._link.model(self.settings), examples, [self.feature])

    @functools.cached_property
    def _draws(self) -> Draws:
        relations = self.queries["relation"].cat
        codes = relations.codes.to_numpy(int).reshape(len(self.episodes), -1)
        shape = (len(codes), len(set(codes[0])), -1)
        return Draws(
            relations=codes.reshape(shape)[..., 0],
            support=np.stack(self.episodes["support"]).reshape(shape),
            query=self.queries["example"].to_numpy().reshape(shape),
            pool_sizes=np.array([self.pool_sizes[relation] for relation in relations.categories]),
            facts=self.sampling_units,
        )

    @property
    def _is_correct(self) -> np.ndarray:
        return (self.queries["relation"] == self.queries["prediction"]).to_numpy()

    @property
    def _task(self) -> str:
        task = "{n_way}-way {k_shot}-shot, {probe} on {feature}".format_map(self.settings)
        if (self.layout, self.position) != (FILL_IN, "before-object"):
            task += f", in {Wording.of(self.settings)}"
        return f"{task}, on unseen {unseen}" if (unseen := _kept_apart(self.settings)) else task

    @property
    def _accuracy_in_words(self) -> str:
        count = counted(len(self.episodes), "episode")
        return f"{self._task}: {with_interval(self.accuracy, self.interval, '.1%')} over {count}"

    def _opening(self, finding: str, more: Mapping[str, object]) -> Page:
        yield Lead(
            f"{describe_episodes(self.settings)} With {self.settings['probe']} on {self.settings['feature']}, it named "
            f"the relation of {share_of(int(self._is_correct.sum()), len(self.queries))} test sentences. {finding}"
        )
        figures = {
            "accuracy (95% interval)": with_interval(self.accuracy, self.interval, ".1%"),
            "chance": f"{1 / self.settings['n_way']:.1%}",
        }
        yield Headline({**figures, **more})

    def _error_blocks(self, title: str, errors: pd.DataFrame) -> Page:
        shown = errors.drop(columns=["seed", "episode", "example"]).drop_duplicates("text")
        repeats = ", as episodes reuse them. Each is listed once" if len(shown) < len(errors) else ""
        yield Heading(title)
        yield Note(
            f"{counted(len(errors), 'error')} fell on {counted(len(shown), 'different sentence')}{repeats}. "
            "In Python, result.explain(query) explains any."
        )
        yield Table(shown, rows=SHOWN_ERRORS, index=True)


def describe_episodes(settings: Mapping[str, Any]) -> str:
    def listed(name: str) -> str:
        return " or ".join(map(str, np.atleast_1d(settings[name])))

    count = counted(settings["episodes"] * len(settings["seed"]), "episode")
    shots = "1 example" if listed("k_shot") == "1" else f"{listed('k_shot')} examples"
    unseen = f", and was tested on {apart} that it had not seen" if (apart := _kept_apart(settings)) else ""
    repeats = counted(settings["duplicates"], "sentence repeats", "sentences repeat")
    return (
        f"{describe_model(settings)} read {counted(settings['examples'], 'sentence')} in {Wording.of(settings)}. "
        + (f"{repeats} an earlier prompt, and could not be drawn. " if settings["duplicates"] else "")
        + f"In {count}, a probe learnt to tell {listed('n_way')} relations apart from {shots} of each{unseen}."
    )


def _kept_apart(settings: Mapping[str, Any]) -> str:
    return " and ".join(f"{name}s" for name in SPLITS[settings["split_by"]])


class EpisodeLog:
    """Gathers the fields of an `Episodic` result, keeping a few bytes per query."""

    def __init__(self, recall: Recall, sampler: EpisodeSampler) -> None:
        self._recall, self._sampler = recall, sampler
        self._episodes: list[dict[str, Any]] = []
        self._queries: list[dict[str, np.ndarray]] = []

    def add(self, episode: Episode, logits: Float[Tensor, "query class"], **measures: float) -> None:
        probabilities, scores = logits.softmax(1).numpy(), logits.numpy()
        predicted = probabilities.argmax(1)
        row = {
            "seed": episode.seed,
            "episode": episode.number,
            "accuracy": float(np.mean(predicted == episode.gold)),
        }
        self._episodes.append(row | measures | {"support": episode.support.ravel()})
        self._queries.append(
            {
                "seed": np.full(len(predicted), episode.seed),
                "episode": np.full(len(predicted), episode.number),
                "example": episode.query.ravel(),
                "relation": episode.relations[episode.gold].astype(np.int32),
                "prediction": episode.relations[predicted].astype(np.int32),
                "probability": probabilities.max(1),
                "margin": scores.max(1) - scores[np.arange(len(scores)), episode.gold],
            }
        )

    def fields(self, feature: str, method: Method) -> dict[str, Any]:
        queries = pd.DataFrame(
            {name: np.concatenate([part[name] for part in self._queries]) for name in self._queries[0]}
        )
        for name in ("relation", "prediction"):
            queries[name] = pd.Categorical.from_codes(queries[name], list(self._sampler.relations))
        examples = self._recall.examples
        drawn = np.unique(np.concatenate([queries["example"], *(row["support"] for row in self._episodes)]))
        return probed_fields(self._recall, feature) | {
            "settings": settings_of(self._recall)
            | self._sampler.settings
            | {"feature": feature, **vars(method)},
            "episodes": pd.DataFrame(self._episodes),
            "queries": queries.rename_axis("query"),
            "examples": {row: examples[row] for row in drawn.tolist()},
            "pool_sizes": self._sampler.pool_sizes,
            "sampling_units": sampling_units(examples),
            "method": dict(vars(method)),
            "_recall": self._recall,
        }
