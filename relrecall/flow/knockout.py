"""Attention knockout (Geva et al. 2023): when does the last token need which others?"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.datasets.mentions import whole_word_spans
from relrecall.errors import RelrecallError, require_choice, require_count
from relrecall.flow.blocking import Blocking, Variant, score_blockings
from relrecall.flow.questions import Target, describe_question, over_facts, questions_of
from relrecall.flow.resuming import Run
from relrecall.models.load import load_runner
from relrecall.models.runner import Runner
from relrecall.questions.framing import Framing, Occurrence, describe_framing
from relrecall.questions.query import Query
from relrecall.results.intervals import mean_over_first_axis
from relrecall.results.result import Page, Result
from relrecall.tracing.engine.restoration import default_window, window_around
from relrecall.views.blocks import Curves, Lead, Table

GROUPS = ("subject", "relation", "last")
Groups = Sequence[str] | Mapping[str, str | Sequence[int]]
FACTS_PER_JOB = 24


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Knockout(Result):
    """How the target's probability changes when the last token cannot attend to a group of tokens.

    Attributes:
        facts: One row per prompt, with its target's `p_clean`.
        changes: By group, [fact, layer]: `p_blocked / p_clean - 1`, for the window centred on that layer. It is
            NaN where a prompt has no token of the group.
    """

    facts: pd.DataFrame
    changes: dict[str, Float[Tensor, "fact layer"]]

    @property
    def change(self) -> dict[str, Float[Tensor, " layer"]]:
        """By group, [layer]: the mean of `changes` over facts."""
        return {group: values.nanmean(0) for group, values in self.changes.items()}

    @property
    def layers(self) -> pd.DataFrame:
        """By `group` and `layer`: the mean `change`, with its 95% interval over facts from `low` to `high`."""
        values = torch.stack(list(self.changes.values()), dim=1)
        return mean_over_first_axis(values, "change", group=list(self.changes), layer=None)

    @property
    def strongest(self) -> pd.DataFrame:
        """Each group's row of `layers` with the lowest change."""
        layers = self.layers.dropna(subset="change")
        return layers.loc[layers.groupby("group", sort=False)["change"].idxmin()]

    def summary(self) -> dict[str, Any]:
        return {"change": self.change, "layers": self.layers}

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"layers": self.layers, "facts": self.facts}

    def page(self) -> Page:
        yield Lead(
            f"{describe_question(self.facts, self.settings)} Blocking the last token's attention "
            f"costs most for {self._peaks}."
        )
        yield knockout_curves(self)
        yield Table(
            self.strongest, caption="Each group's most costly window. -1 would remove all of the probability."
        )

    def __repr__(self) -> str:
        return f"Knockout({len(self.facts)} prompt(s), window {self.settings['window']}: {self._peaks})"

    @property
    def _peaks(self) -> str:
        return ", ".join(
            f"{row.group} at layer {row.layer} ({row.change:+.0%})" for row in self.strongest.itertuples()
        )


def knockout_curves(result: Knockout) -> Curves:
    layers, window = result.layers, result.settings["window"]
    return Curves(
        layers.assign(**{name: 100 * layers[name] for name in ("change", "low", "high")}),
        x="layer",
        y="change",
        by="group",
        title=f"Attention knockout, window {window}, {describe_framing(result.settings)}",
        x_title="layer at the window's centre",
        y_title="change in the answer's probability (%)",
        caption=(
            f"In {window} layer(s) at a time, the last token may not attend to one group of tokens. A dip shows where "
            f"it needs them.{over_facts(len(result.facts))}"
        ),
    )


def knockout(
    model: Any,
    prompt: Any,
    *,
    subject: str | None = None,
    target: Target = None,
    groups: Groups = GROUPS,
    window: int | None = None,
    bos: bool | None = True,
    chat: bool | str = False,
    occurrence: Occurrence = None,
    fast: bool = True,
    cache: bool = True,
    client: Any = None,
) -> Knockout:
    """Block the last token's attention to a group of tokens, in all heads of a window of layers.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        prompt: One prompt, as a text or a chat's messages; or `Facts`, or anything that `load_facts` takes.
        subject: For one prompt: its subject, as it stands there.
        target: For one prompt: the answer, as text or token ids. By default the model's top prediction.
        groups: Any of "subject", "relation" (all others but a BOS and the last) and "last" (itself). Or your own,
            by name: each a list of positions, which count any BOS, or words of the prompt.
        window: How many layers to block at once. By default as in `trace`.
        bos: True puts a BOS first if the tokenizer has one, False leaves it out, and None follows the tokenizer.
        chat: As in `trace`.
        occurrence: As in `trace`.
        fast: If false, run one masked pass per cell.
        cache: Keep finished work, and reuse what was kept.
        client: A Dask client, to spread the facts over its workers.
    """
    runner = load_runner(model)
    runner.require("scores", "Knockout")
    window = default_window(runner.n_layers) if window is None else window
    require_count(window=window)
    asked = questions_of(runner, prompt, subject, target, Framing(bos, chat, occurrence))
    groups = [groups] if isinstance(groups, str) else groups
    if not groups:
        raise RelrecallError("groups is empty. Name at least one, or leave it out.")
    blocked = [_blocked(runner, query, groups) for query in asked.queries]
    windows = [window_around(centre, window, runner.n_layers) for centre in range(runner.n_layers)]

    blockings, identities = [], []
    for query, by_group in zip(asked.queries, blocked, strict=True):
        variants = [Variant(tokens, layers) for tokens in by_group.values() for layers in windows]
        blockings.append(Blocking(query.ids, query.target, [Variant((), range(0)), *variants]))
        identities.append((query.ids, query.target, list(by_group.values()), window, fast))
    work = functools.partial(score_blockings, fast)
    scores = np.array(
        Run(runner, cache, client).map(
            work, blockings, identities, label="Knocking out", per_job=FACTS_PER_JOB
        )
    )

    changes = np.expm1(scores[:, 1:] - scores[:, :1]).reshape(len(scores), -1, runner.n_layers)
    changes[np.array([[not tokens for tokens in by_group.values()] for by_group in blocked])] = np.nan
    return Knockout(
        settings=asked.settings
        | {"window": window, "groups": blocked[0] if len(blocked) == 1 else list(blocked[0])},
        facts=asked.table.assign(p_clean=np.exp(scores[:, 0])),
        changes=dict(zip(blocked[0], torch.from_numpy(changes).float().unbind(1), strict=True)),
    )


def _blocked(runner: Runner, query: Query, groups: Groups) -> dict[str, list[int]]:
    if isinstance(groups, Mapping):
        by_group = {str(name): _positions(runner, query, given) for name, given in groups.items()}
    else:
        last, first = len(query.ids) - 1, runner.tokenizer.bos_length(query.ids)
        standard = {
            "subject": [token for token in query.subject_tokens if token != last],
            "relation": [token for token in range(first, last) if token not in query.subject_tokens],
            "last": [last],
        }
        for name in groups:
            require_choice("groups", name, GROUPS)
            if name != "last" and not query.mentions:
                raise RelrecallError(f"The group {name!r} needs subject=, as it stands in the prompt.")
        by_group = {name: standard[name] for name in groups}
    for name, tokens in by_group.items():
        if len(tokens) == len(query.ids):
            raise RelrecallError(
                f"The group {name!r} is all of {query.text[-60:]!r}, which leaves nothing to attend to. "
                "Keep a BOS, or choose fewer tokens."
            )
    return by_group


def _positions(runner: Runner, query: Query, given: Any) -> list[int]:
    if isinstance(given, str):
        spans = whole_word_spans(query.text, given) if given.strip() else ()
        if not spans:
            raise RelrecallError(
                f"{given!r} is not in {query.text[-60:]!r} as whole words. Match its spelling and case."
            )
        encoding = runner.tokenizer.encode(query.text, query.literal, query.bos)
        return sorted({token for span in spans for token in range(*encoding.covering(span))})
    length, positions = len(query.ids), np.atleast_1d(given).tolist()
    if not positions or not all(
        isinstance(place, Integral) and -length <= int(place) < length for place in positions
    ):
        raise RelrecallError(
            f"A group is words, or positions from 0 to {length - 1} in {query.text[-60:]!r}; not {given!r:.60}."
        )
    return sorted({place % length for place in positions})
