"""What `Questions.score` returns, and its page."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from torch import Tensor

from relrecall.errors import RelrecallError
from relrecall.plurals import counted
from relrecall.results.intervals import clustered_mean, fact_clusters
from relrecall.results.peaks import Peak, in_layers, leaders
from relrecall.results.phrases import describe_framing, describe_model
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Bars, Chart, Curves, HeatMaps, Lead, Map, Note, Table

Key = int | float | str | tuple[int | float | str, ...]
TARGET, RIVAL, NO_EDIT = "target", "rival", "no edit"
COLUMNS = ("question", "variant", "answer", "log_probability", "rank", "top_token", "change")
MEANS = ("count", "low", "high", "probability", "on_top", "on_top_low", "on_top_high", "edits")
MOST_LINES = 8
NAMED_ANSWERS = 3
SHOWN_CHARACTERS = 200  # of a variant's edits
CHANGE = "change in log-probability"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scores(Result):
    """Each question's answers, with no edit and under each variant.

    Attributes:
        questions: One row per question.
        variants: Each variant's edits in words, by its key.
        names: What the keys are, or each of their parts.
        unedited: By `answer` and `question`: its `text`, and with no edit its `log_probability`, `rank` and
            `top_token`.
        log_probabilities: By answer, [question, variant]: that of the whole answer. The first answer is "target". It is
            NaN where the question lacks a token that the variant names.
        ranks: Likewise, the worst rank of the answer's tokens. So it is 1 where greedy decoding gives the answer.
        top_tokens: Likewise, the id of the likeliest token where the answer is first read.
        token_texts: The texts of those ids.
    """

    questions: pd.DataFrame
    variants: dict[Key, str]
    names: tuple[str, ...]
    unedited: pd.DataFrame
    log_probabilities: dict[str, Float[Tensor, "question variant"]]
    ranks: dict[str, Int[Tensor, "question variant"]]
    top_tokens: dict[str, Int[Tensor, "question variant"]]
    token_texts: dict[int, str]

    @classmethod
    def of(
        cls,
        *,
        answers: Mapping[str, Sequence[str]],
        found: Sequence[Tensor],
        **fields: Any,
    ) -> Self:
        """For the package's own use. `found` has log-probabilities, ranks and tops: [question, answer, 1 + variant]."""
        log_probabilities, ranks, tops = (part[..., 0].T.flatten() for part in found)
        unedited = pd.DataFrame(
            [(row, name, text) for name, texts in answers.items() for row, text in enumerate(texts)],
            columns=["question", "answer", "text"],
        ).assign(
            log_probability=log_probabilities.double().numpy(),
            rank=ranks.numpy(),
            top_token=[fields["token_texts"][token] for token in tops.tolist()],
        )
        by_answer = [dict(zip(answers, part[..., 1:].unbind(1), strict=True)) for part in found]
        return cls(
            unedited=unedited,
            log_probabilities=by_answer[0],
            ranks=by_answer[1],
            top_tokens=by_answer[2],
            **fields,
        )

    @property
    def changes(self) -> dict[str, Float[Tensor, "question variant"]]:
        """By answer, [question, variant]: the log-probability less that with no edit."""
        return {
            answer: values - values.new_tensor(self.with_no_edit("log_probability", answer))[:, None]
            for answer, values in self.log_probabilities.items()
        }

    @property
    def is_by_layer(self) -> bool:
        """Whether the variants are the layers, from 0 and in order."""
        return self.names == ("layer",) and list(self.variants) == list(range(len(self.variants)))

    def with_no_edit(self, column: str, answer: str = TARGET) -> np.ndarray:
        """A column of `unedited`, with one value for each question.

        Args:
            column: Such as "log_probability" or "rank".
            answer: Whose it is.
        """
        return self.unedited.loc[self.unedited["answer"] == answer, column].to_numpy(copy=True)

    def probabilities(self, answer: str = TARGET) -> np.ndarray:
        """An answer's probability with no edit, for each question.

        Args:
            answer: Its name.
        """
        return np.exp(self.with_no_edit("log_probability", answer))

    @property
    def means(self) -> pd.DataFrame:
        """By `variant` and `answer`, the means over the `count` questions that have the variant's tokens.

        They are the `change`, with its 95% interval from `low` to `high`; the `probability`; and the share in which the
        answer is `on_top`, with its interval. The questions about one subject count as one cluster.
        """
        clusters, tables = fact_clusters(self.questions), []
        for answer, changes in self.changes.items():
            change = clustered_mean(changes, clusters)
            on_top = clustered_mean(self.is_top(answer), clusters, is_share=True)
            columns = {"answer": answer, "change": change.value, "low": change.low, "high": change.high}
            columns |= {"probability": self.log_probabilities[answer].double().exp().nanmean(0).numpy()}
            columns |= {"on_top": on_top.value, "on_top_low": on_top.low, "on_top_high": on_top.high}
            tables.append(self._keys.assign(**columns, count=change.observations))
        return pd.concat(tables, ignore_index=True)

    def is_top(self, answer: str = TARGET) -> Float[np.ndarray, "question variant"]:
        """1 where greedy decoding gives an answer, 0 where it does not, and NaN where the question was left out.

        Args:
            answer: Its name.
        """
        return np.where(self.log_probabilities[answer].isnan(), np.nan, self.ranks[answer] == 1)

    def summary(self) -> dict[str, Any]:
        return {"means": self.means}

    def tables(self) -> dict[str, pd.DataFrame]:
        return {
            "scores": self._scores,
            "means": self.means,
            "unedited": self.unedited,
            "questions": self.questions,
            "variants": self._edits,
        }

    def page(self) -> Page:
        means, framing = self.means, describe_framing(self.settings)
        yield Lead(
            f"{describe_model(self.settings)} was given {counted(len(self.questions), 'question')} ({framing}), under "
            f"{counted(len(self.variants), 'variant')}, each a set of edits. {self._finding}"
        )
        key, edits = next(iter(self.variants.items()))
        example = textwrap.shorten(edits, SHOWN_CHARACTERS, placeholder=" ...") or "nothing is edited"
        yield Note(f"Under {self._label(key)}, for example, {example}.")
        if (fewest := means["count"].min()) < len(self.questions):
            yield Note(
                "A question that lacks a token that a variant names is left out of that variant. So the means are not "
                f"all over the same questions: the fewest are {fewest:,}."
            )
        over = (
            ""
            if len(self.questions) == 1
            else " Values are means over questions, and any bars are 95% intervals."
        )
        yield from self._charts(
            means,
            "change",
            CHANGE,
            f"How far each variant moves an answer's log-probability from that with no edit.{over}",
        )
        if len(self.questions) > 1:
            yield from self._charts(
                means.assign(low=means["on_top_low"], high=means["on_top_high"]),
                "on_top",
                "share of questions with the answer on top",
                "An answer is on top where greedy decoding gives all of it. With no edit, the target's share is "
                f"{(self.with_no_edit('rank') == 1).mean():.2f}. Any bars are 95% intervals.",
            )
        repeated = ["variant"] if self.names else []
        yield Table(
            means.drop(columns=repeated).dropna(axis=1, how="all"),
            caption="The means that are drawn, and the mean probability.",
        )
        yield Table(self._edits.drop(columns=repeated), folded_under="Each variant's edits")

    def __repr__(self) -> str:
        sizes = f"{counted(len(self.questions), 'question')}, {counted(len(self.variants), 'variant')}"
        return f"Scores({sizes}. {self._finding})"

    @property
    def _edits(self) -> pd.DataFrame:
        return self._keys.assign(edits=list(self.variants.values()))

    @property
    def _keys(self) -> pd.DataFrame:
        """A row for each variant, with its key, and that key's parts under their names."""
        parts = {
            name: [key[place] if isinstance(key, tuple) else key for key in self.variants]
            for place, name in enumerate(self.names)
        }
        return pd.DataFrame({"variant": pd.Series(list(self.variants)), **parts})

    @property
    def _scores(self) -> pd.DataFrame:
        n_questions, tables = len(self.questions), []
        keys = self._keys.iloc[np.tile(np.arange(len(self.variants)), n_questions)].reset_index(drop=True)
        keys.insert(0, "question", np.arange(n_questions).repeat(len(self.variants)))
        for answer, changes in self.changes.items():
            is_scored = ~changes.flatten().isnan().numpy()
            columns = {
                "log_probability": self.log_probabilities[answer].flatten().double().numpy(),
                "rank": pd.Series(self.ranks[answer].flatten().numpy(), dtype="Int64").where(is_scored),
                "top_token": pd.Series(self.top_tokens[answer].flatten().numpy())
                .map(self.token_texts)
                .where(is_scored),
                "change": changes.flatten().double().numpy(),
            }
            tables.append(keys.assign(answer=answer, **columns))
        return pd.concat(tables, ignore_index=True)

    @property
    def _finding(self) -> str:
        sentences, labels = [], [self._label(key) for key in self.variants]
        for answer, changes in list(self.changes.items())[:NAMED_ANSWERS]:
            is_top = self.with_no_edit("rank", answer) == 1
            name = f"the {answer}" if answer in (TARGET, RIVAL) else f"the answer {answer!r}"
            sentences.append(f"With no edit, {name} is on top for {is_top.sum():,} of {len(is_top):,}.")
            means = changes.nanmean(0).nan_to_num()
            if not means.any():
                continue
            first = math.copysign(1, means[means.abs().argmax()])
            for sign in (first, -first):
                peak = Peak.over(sign * changes, fact_clusters(self.questions))
                size = f"{'rises' if sign > 0 else 'falls'} most"
                if peak.is_clear:
                    change = f"by {peak.written('.2f')}"
                    where = (
                        in_layers(peak, change)
                        if self.is_by_layer
                        else f"under {leaders(peak, labels)}, {change}"
                    )
                    sentences.append(f"Its log-probability {size} {where}.")
                elif sign == first:
                    sentences.append(
                        f"Where its log-probability {size}, that is not clear of zero: {peak.written('.2f')}."
                    )
        return " ".join(sentences)

    def _label(self, key: Key) -> str:
        if not self.names:
            return repr(key) if isinstance(key, str) else f"variant {key}"
        parts = key if isinstance(key, tuple) else (key,)
        words = [f"{name} {part}" for name, part in zip(self.names, parts, strict=True)]
        return words[0] if len(words) == 1 else f"({', '.join(words)})"

    def _charts(self, means: pd.DataFrame, column: str, unit: str, caption: str) -> Iterable[Chart]:
        keys, by_answer = list(self.variants), means.groupby("answer", sort=False)
        words: dict[str, Any] = {
            "title": f"{unit.capitalize()}, {describe_framing(self.settings)}",
            "caption": caption,
        }
        if are_numbers(keys):
            x_title = self.names[0] if self.names else "variant"
            yield Curves(
                means.sort_values("variant", kind="stable"),
                x="variant",
                y=column,
                by="answer",
                x_title=x_title,
                y_title=unit,
                **words,
            )
        elif len(self.names) == 2:
            rows, columns = (list(dict.fromkeys(means[name])) for name in self.names)
            yield HeatMaps(
                maps_of(means, self.names[0], self.names[1], column, by="answer"),
                y_title=self.names[0],
                x_title=self.names[1],
                unit=unit,
                signed=column == "change",
                **words,
            )
            if (
                are_numbers(columns) and len(rows) * len(by_answer) <= MOST_LINES
            ):  # a map has no room for intervals
                lines = means[self.names[0]].astype(str)
                lines = lines if len(by_answer) == 1 else means["answer"] + ", " + lines
                words["title"] += f", by {self.names[1]}"
                yield Curves(
                    means.assign(variant=lines),
                    x=self.names[1],
                    y=column,
                    by="variant",
                    y_title=unit,
                    **words,
                )
        else:
            yield Bars(
                list(map(str, keys)),
                {str(answer): own[column].to_numpy() for answer, own in by_answer},
                errors={
                    str(answer): (own["low"].to_numpy(), own["high"].to_numpy()) for answer, own in by_answer
                },
                x_title=", ".join(self.names) or "variant",
                y_title=unit,
                **words,
            )


def maps_of(means: pd.DataFrame, row: str, column: str, value: str, *, by: str) -> list[Map]:
    """A table's values as maps, one for each value of `by`. Rows and columns keep the table's order."""
    rows, columns = (list(dict.fromkeys(means[name])) for name in (row, column))
    return [
        Map(
            own.pivot(index=row, columns=column, values=value).loc[rows, columns].to_numpy(),
            str(title),
            list(map(str, rows)),
            list(map(str, columns)),
        )
        for title, own in means.groupby(by, sort=False)
    ]


def as_key(given: Any, *, is_part: bool = False) -> Any:
    """A variant's key in plain types, so that it can be saved."""
    given = given.item() if getattr(given, "ndim", None) == 0 else given
    if isinstance(given, tuple) and given and not is_part:
        return tuple(as_key(part, is_part=True) for part in given)
    if not isinstance(given, int | float | str) or given != given:
        raise RelrecallError(f"A variant's key is a number, a text or a tuple of those; not {given!r:.60}.")
    return given


def key_names(keys: Sequence[Key], given: str | Sequence[str]) -> tuple[str, ...]:
    """The names that were given for the keys' parts. Pairs are otherwise a map's "row" and "column"."""
    sizes = {len(key) if isinstance(key, tuple) else 1 for key in keys}
    names = (given,) if isinstance(given, str) else tuple(given)
    if not names:
        return ("row", "column") if sizes == {2} else ()
    if (
        sizes != {len(names)}
        or len(set(names)) < len(names)
        or not all(isinstance(name, str) for name in names)
    ):
        raise RelrecallError(
            f"names={given!r:.60} must have one name for each part of a key, such as {keys[0]!r}."
        )
    if taken := set(names) & {*COLUMNS, *MEANS}:
        raise RelrecallError(f"The name {taken.pop()!r} is a column of the scores already. Choose another.")
    return names


def are_numbers(values: Sequence[object]) -> bool:
    return len(values) > 1 and all(
        isinstance(value, Real) and not isinstance(value, bool) for value in values
    )
