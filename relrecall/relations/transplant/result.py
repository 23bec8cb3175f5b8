"""What `transplant` returns, and its page."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from relrecall.experiments.scores import maps_of
from relrecall.plurals import counted
from relrecall.results.intervals import Mean, clustered_mean, paired_mean, with_interval
from relrecall.results.peaks import HEAD_NAMES, Peak, head_names, in_layers
from relrecall.results.phrases import describe_model, framing_in_brackets
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Curves, Heading, HeatMaps, Lead, Note, Table

OWN, MOVED, ANSWER = OUTCOMES = ("own", "relation_moved", "answer_moved")
OTHER, DONOR, CONTROL = "other", "donor", "control"
LINES = {
    OWN: "own answer",
    MOVED: "relation moved",
    ANSWER: "answer moved",
    CONTROL: "control: relation moved",
}
ORIGINS = {"probe": "the probe's", "given": "the given", "search": "the searched"}
OTHER_TOKENS = 3


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Transplant(Result):
    """What a recipient answers with a donor's state at its last token.

    The donor asks relation A of subject a, and the recipient asks B of b. The outcome is `own` if greedy decoding
    gives B(b), `relation_moved` if it gives A(b), `answer_moved` if it gives A(a), and otherwise `other`.

    Attributes:
        facts: Each fact in the template that was used, whether it is `known` there, and its subject's `half`.
        pairs: The `donor`'s and the `recipient`'s relations, their subjects, each outcome's answer, and the
            `control`'s text.
        trials: By `pair`, `state` ("donor" or "control") and `layer`: the `outcome`, and the `top_token`.
        heads: The heads that were moved for each `relation`, and what they were `chosen_by`.
        head_trials: For each recipient of the testing half and each set of `heads`: the outcomes, and the `gain` in
            the log-probability of A(b). `draw` is 0 for the chosen heads, and counts the random sets from 1.
    """

    facts: pd.DataFrame
    pairs: pd.DataFrame
    trials: pd.DataFrame
    heads: pd.DataFrame | None = None
    head_trials: pd.DataFrame | None = None

    @property
    def layers(self) -> pd.DataFrame:
        """By `layer`, each outcome's share of all the `pairs`.

        `control` is the share in which the control's state moves the relation, and `lead` is `relation_moved` less
        that. Each has a 95% interval, from `_low` to `_high`, that allows for both subjects of a pair.
        """
        return self._shares(self.pairs)

    @property
    def curves(self) -> pd.DataFrame:
        """`layers`, for each relation of a `donor` and of a `recipient`."""
        return _by(self.pairs, ["donor", "recipient"], self._shares)

    @property
    def others(self) -> pd.DataFrame:
        """By `state` and `layer`: the `share` of pairs that get none of the three answers, and their first `tokens`."""
        rows = []
        for (state, layer), own in self.trials.groupby(["state", "layer"], sort=False):
            tokens = own["top_token"][own["outcome"] == OTHER].value_counts()
            named = ", ".join(f"{token!r} ({count})" for token, count in tokens[:OTHER_TOKENS].items())
            rows.append((state, layer, tokens.sum() / len(own), named))
        return pd.DataFrame(rows, columns=["state", "layer", "share", "tokens"])

    @property
    def head_curves(self) -> pd.DataFrame | None:
        """By `chosen_by` and the number of `heads`: the shares `own` and `relation_moved`, and the mean `gain`.

        `random` and `random_gain` are the last two for random heads, and `lead` and `gain_lead` are the paired
        differences. Each has a 95% interval over the recipients' subjects.
        """
        return None if self.head_trials is None else _by(self.head_trials, ["chosen_by", "heads"], _of_heads)

    def summary(self) -> dict[str, Any]:
        return {
            name: table
            for name, table in self.tables().items()
            if name in ("layers", "curves", "head_curves")
        }

    def tables(self) -> dict[str, pd.DataFrame]:
        names = (
            "curves",
            "layers",
            "others",
            "head_curves",
            "heads",
            "head_trials",
            "pairs",
            "trials",
            "facts",
        )
        return {name: table for name in names if (table := getattr(self, name)) is not None}

    def page(self) -> Page:
        yield Lead(
            f"{describe_model(self.settings)} was given {self._size}{framing_in_brackets(self.settings)}. In each, a "
            "donor prompt gave its residual at the last token to a recipient of another relation and subject, one "
            f"layer at a time. {self._finding}"
        )
        pair, layers = self.pairs.iloc[0], self.layers
        yield Note(
            f"For example, the donor asks for {pair['donor']!r} of {pair['donor_subject']}, and the recipient for "
            f"{pair['recipient']!r} of {pair['recipient_subject']}. Its own answer is {pair[OWN]!r}. If it says "
            f"{pair[MOVED]!r}, the relation has moved; if {pair[ANSWER]!r}, the answer has. The control's residual is "
            f"from {pair[CONTROL]!r}, which ends as the donor does."
        )
        yield Curves(
            _lines(layers, LINES),
            x="layer",
            y="share",
            by="line",
            title="What the recipient answers",
            y_title="share of pairs",
            caption="Where the control moves the relation too, the last token alone explains it. Bars are 95% "
            "intervals that allow for both subjects of a pair.",
        )
        curves = self.curves.assign(way=lambda table: table["donor"] + " into " + table["recipient"])
        by_outcome = curves.melt(["way", "layer"], [MOVED, ANSWER], "outcome", "share").replace(
            {"outcome": LINES}
        )
        yield HeatMaps(
            maps_of(by_outcome, "way", "layer", "share", by="outcome"),
            title="What moves, for each two relations",
            x_title="layer",
            y_title="donor into recipient",
            unit="share of pairs",
            signed=False,
            limit=1,
            caption="Each row has the pairs of one donor's relation and one recipient's.",
        )
        yield from self._head_blocks()
        yield Table(self.others, rows=2 * len(layers), folded_under="What else the model says")
        yield Table(self.pairs, folded_under="The pairs, and each outcome's answer")

    def __repr__(self) -> str:
        return f"Transplant({self._size}. {' '.join([self._finding, *self._head_findings])})"

    @property
    def _size(self) -> str:
        subjects = {*self.pairs["donor_subject"], *self.pairs["recipient_subject"]}
        relations = {*self.pairs["donor"], *self.pairs["recipient"]}
        return (
            f"{counted(len(self.pairs), 'pair')}, of {len(subjects):,} subjects in {len(relations)} relations"
        )

    def _is(self, outcome: str, state: str = DONOR) -> np.ndarray:
        """[pair, layer]."""
        own = self.trials[self.trials["state"] == state]
        return (own["outcome"] == outcome).to_numpy(dtype=float).reshape(len(self.pairs), -1)

    def _shares(self, pairs: pd.DataFrame) -> pd.DataFrame:
        values = {outcome: self._is(outcome) for outcome in (*OUTCOMES, OTHER)} | {
            CONTROL: self._is(MOVED, CONTROL)
        }
        means = {
            name: clustered_mean(*by_both_subjects(own[pairs.index], pairs), is_share=True)
            for name, own in values.items()
        }
        means["lead"] = _difference(means[MOVED], means[CONTROL])
        return _columns(means).assign(pairs=len(pairs)).rename_axis("layer").reset_index()

    @property
    def _finding(self) -> str:
        layers, sentences = self.layers, []
        for outcome, what in ((MOVED, "The relation"), (ANSWER, "The donor's answer")):
            peak = Peak.over(*by_both_subjects(self._is(outcome), self.pairs))
            if not peak.value:
                sentences.append(f"{what} moves in no layer.")
                continue
            row = layers.iloc[peak.place[0]]
            sentences.append(
                f"{what} moves most often {in_layers(peak, _written(row, outcome) + ' of pairs')}."
            )
            if outcome == MOVED:
                doubt = "" if row["lead_low"] > 0 else ", and the donor is not clearly ahead of it"
                sentences.append(f"The control moves it in {_written(row, CONTROL)} there{doubt}.")
        return " ".join(sentences)

    @property
    def _head_findings(self) -> list[str]:
        if (curves := self.head_curves) is None:
            return []
        return [
            f"With {ORIGINS[row['chosen_by']]} {counted(row['heads'], 'head')}, the relation moves in "
            f"{_written(row, MOVED)} of recipients, against {_written(row, 'random')} with random ones: "
            f"{'no' if row['lead_low'] <= 0 <= row['lead_high'] else 'a'} clear difference."
            for _, row in curves[curves["heads"] == curves["heads"].max()].iterrows()
        ]

    def _head_blocks(self) -> Page:
        if (curves := self.head_curves) is None or self.heads is None:
            return
        yield Heading("Moving only some heads")
        yield Note(
            f"In {counted(curves['recipients'].max(), 'recipient')}, some heads' outputs at the last token were "
            "replaced by their mean over the donor's relation. That mean, and any search, used only the other half of "
            f"the subjects. A recipient counts once for each relation that it is given. "
            f"Random sets have as many heads in each layer. {' '.join(self._head_findings)}"
        )
        lines = [
            _lines(own, {MOVED: f"{ORIGINS[origin]} heads", "random": f"random, like {ORIGINS[origin]}"})
            for origin, own in curves.groupby("chosen_by", sort=False)
        ]
        yield Curves(
            pd.concat(lines),
            x="heads",
            y="share",
            by="line",
            title="How often some heads move the relation",
            y_title="share of recipients",
            x_ticks=list(curves["heads"].unique()),
            log_x=True,
            caption="Bars are 95% intervals over the recipients' subjects.",
        )
        yield HEAD_NAMES
        names = self.heads.assign(heads=head_names(self.heads)).groupby(["chosen_by", "relation"], sort=False)
        yield Table(names["heads"].agg(", ".join).reset_index(), folded_under="The heads, in order")


def by_both_subjects(values: np.ndarray, pairs: pd.DataFrame) -> tuple[np.ndarray, list[list[str]]]:
    """Values and clusterings for `clustered_mean`, under which a subject's pairs may be alike in either role.

    Each pair stands once for each of its subjects. That halves a subject's total, so the variance is taken four times.
    """
    return np.concatenate([values, values]), [[*pairs["donor_subject"], *pairs["recipient_subject"]]] * 4


def _difference(first: Mean, second: Mean) -> Mean:
    """Of two shares, with Newcombe's interval, which has width even where no pair differs."""
    value = first.value - second.value
    below = np.hypot(first.value - first.low, second.high - second.value)
    above = np.hypot(first.high - first.value, second.value - second.low)
    return Mean(value, value - below, value + above, first.observations)


def _of_heads(trials: pd.DataFrame) -> pd.DataFrame:
    by_case = ["donor", "recipient", "recipient_subject"]
    chosen, random = (
        trials[is_own].groupby(by_case)[[OWN, MOVED, "gain"]].mean()
        for is_own in (trials["draw"] == 0, trials["draw"] > 0)
    )
    subjects = list(chosen.index.get_level_values("recipient_subject"))
    shares = {OWN: chosen[OWN], MOVED: chosen[MOVED], "random": random[MOVED]}
    gains = {
        "gain": chosen["gain"],
        "random_gain": random["gain"],
        "gain_lead": chosen["gain"] - random["gain"],
    }
    means = {name: clustered_mean(own, [subjects], is_share=True) for name, own in shares.items()}
    means["lead"] = paired_mean(chosen[MOVED] - random[MOVED], subjects, is_share=True)
    means |= {name: clustered_mean(own, [subjects]) for name, own in gains.items()}
    return _columns(means).assign(recipients=len(chosen))


def _by(
    table: pd.DataFrame, keys: list[str], summed_up: Callable[[pd.DataFrame], pd.DataFrame]
) -> pd.DataFrame:
    parts = {key: summed_up(own) for key, own in table.groupby(keys, sort=False)}
    return pd.concat(parts, names=keys).reset_index(keys).reset_index(drop=True)


def _columns(means: dict[str, Mean]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            name + end: np.atleast_1d(part).round(12)  # or a share of all is not quite 1
            for name, mean in means.items()
            for end, part in zip(("", "_low", "_high"), mean, strict=False)
        }
    )


def _lines(table: pd.DataFrame, names: dict[str, str]) -> pd.DataFrame:
    """The table once for each named column, as a line with its interval."""
    return pd.concat(
        table.assign(line=name, share=table[column], low=table[f"{column}_low"], high=table[f"{column}_high"])
        for column, name in names.items()
    )


def _written(row: pd.Series, column: str) -> str:
    return with_interval(row[column], (row[f"{column}_low"], row[f"{column}_high"]), ".0%")
