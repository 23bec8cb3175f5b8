"""What `conflict` returns, and its page."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from relrecall.datasets.relation_names import name_of
from relrecall.errors import RelrecallError, require_choice
from relrecall.flow.direct_effects.result import DirectEffects
from relrecall.flow.lens.logit_lens_result import POSITIONS, LogitLens, lead_curves
from relrecall.flow.phrases import over_facts
from relrecall.plurals import counted
from relrecall.results.hybrids import head_map
from relrecall.results.intervals import clustered_mean, with_interval
from relrecall.results.phrases import describe_framing, describe_layers, describe_model
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Bars, Heading, Headline, HeatMaps, Lead, Note, Table

SIDES = ("memory", "context", "neither")
KNOWN, UNKNOWN = "known", "not known"
IN_SUBJECT, NOT_IN_SUBJECT = "known, object in subject", "known, object not in subject"
SHOWN_GROUPS = 30
SHOWN_HEADS = 4
DIFFERENCE = "logit of memory's answer less context's"
SIDES_DEFINED = Note(
    "Memory's answer is the fact's true object. The context is the text before the question, and its answer is a "
    "wrong one. The model follows the side whose answer it gives, or neither."
)
PAGE_COLUMNS = {
    "object": "memory's answer",
    "rival": "context's answer",
    "logit_diff": "logit difference",
    "logit_diff_alone": "with no context",
    "logit_diff_supported": "with an agreeing context",
    "from_rival": "from context's answer",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Conflict(Result):
    """Whether the model follows a passage or its memory. Each answer is read where the object and the rival differ.

    Attributes:
        facts: One row per fact, with the `prompt` in which the passage contradicts it. There, the top token
            `follows` "memory" if it is the object's, "context" if it is the rival's, and else "neither";
            `top_token` is that token; `logit_diff` is the object's logit less the rival's; and `p_object` and
            `p_rival` are those tokens' probabilities. A question to a chat model has its `reply`, and follows the
            first answer that this names. The numbers are read at that answer's place, and are missing if there is
            none. The columns that end in `_alone` and `_supported` are the same with no passage, and with one that
            gives the object. A fact is `known` if, asked alone, the model says the object up to that token.
            `in_subject` is as in `Knowledge`, and `own_passage` says which passage the fact's own context was.
        lens: The logit lens of the known facts under the contradicting passage; None if there are none, or with
            `explain=False`.
        direct_effects: Their `logit_diff`, split by head and by source.
    """

    facts: pd.DataFrame
    lens: LogitLens | None = None
    direct_effects: DirectEffects | None = None

    @property
    def shares(self) -> pd.DataFrame:
        """By `group`, the `share` of its `count` facts that `follows` each side, from `low` to `high`.

        The groups are "all", "known" and "not known"; "known, object in subject" and "known, object not in
        subject"; and for each relation, "known, of" its name. The 95% intervals take one subject's facts together.
        """
        facts = self.facts
        known = facts[facts["known"]]
        groups = [("all", facts), (KNOWN, known), (UNKNOWN, facts[~facts["known"]])]
        groups += [(IN_SUBJECT, known[known["in_subject"]]), (NOT_IN_SUBJECT, known[~known["in_subject"]])]
        if facts["relation"].nunique() > 1:
            by_relation = known.groupby("relation", sort=False)
            groups += [(f"{KNOWN}, of {name_of(str(name))}", rows) for name, rows in by_relation]
        table = []
        for group, rows in groups:
            if len(rows):
                follows = rows["follows"].to_numpy()[:, None] == np.array(SIDES)
                means = clustered_mean(follows, [rows["subject"]], is_share=True)
                table += [(group, *each) for each in zip(SIDES, *means, strict=True)]
        return pd.DataFrame(table, columns=["group", "follows", "share", "low", "high", "count"])

    def top_heads(self, count: int = SHOWN_HEADS, *, side: str = "memory") -> pd.DataFrame:
        """The rows of `direct_effects.heads` that push hardest to one side.

        Args:
            count: How many to list.
            side: "memory" or "context".
        """
        require_choice("side", side, SIDES[:2])
        if self.direct_effects is None:
            raise RelrecallError(
                "No heads were measured. That needs explain=True, a fact that the model knows, and a model "
                "that supports direct effects."
            )
        heads = self.direct_effects.heads
        return heads.nlargest(count, "effect") if side == "memory" else heads.nsmallest(count, "effect")

    def summary(self) -> dict[str, Any]:
        return {"shares": self.shares}

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {"facts": self.facts, "shares": self.shares}
        if self.lens is not None:
            tables["layers"] = self.lens.layers
        if self.direct_effects is not None:
            tables["heads"] = self.direct_effects.heads
        return tables

    def page(self) -> Page:
        facts, shares, framing = self.facts, self.shares, describe_framing(self.settings)
        known = facts[facts["known"]]
        yield Lead(
            f"{describe_model(self.settings)} was given {counted(len(facts), 'fact')} ({framing}), "
            f"{'each ' * (len(facts) > 1)}after a context that contradicts it, as in {facts['prompt'][0]!r}. "
            f"{self._outcome}"
        )
        yield SIDES_DEFINED
        if len(known) > 1:
            yield Headline(
                {
                    f"known facts that follow {row.follows}": with_interval(
                        row.share, (row.low, row.high), ".1%"
                    )
                    for row in shares[shares["group"] == KNOWN].itertuples()
                }
            )
        if n_copied := known["in_subject"].sum():
            yield Note(
                f"In {n_copied:,} of the known facts memory's answer stands in the subject, so giving it may be "
                "copying, not memory. The bars show them apart.",
                warning=True,
            )
        undrawn = ["all"] if n_copied else ["all", NOT_IN_SUBJECT]  # which would repeat the known facts
        yield _share_bars(shares[~shares["group"].isin(undrawn)], framing, "reply" in facts)
        if self.lens is not None:
            yield from _layer_blocks(self.lens)
        if self.direct_effects is not None:
            yield from self._head_blocks(self.direct_effects, framing)
        yield Heading("The facts")
        columns = [
            "subject",
            "object",
            "rival",
            "known",
            "follows",
            "reply" if "reply" in facts else "top_token",
            "logit_diff",
            "logit_diff_alone",
            "logit_diff_supported",
        ]
        yield Table(
            facts.filter(columns).rename(columns=PAGE_COLUMNS),
            rows=10,
            caption=f"The last three columns are the {DIFFERENCE}: above zero, memory leads.",
        )

    def __repr__(self) -> str:
        return f"Conflict({counted(len(self.facts), 'fact')}. {self._outcome})"

    @property
    def _outcome(self) -> str:
        follows = self.facts.loc[self.facts["known"], "follows"]
        if follows.empty:
            return (
                "With no context, the model knows none of them, so none is counted as a conflict with memory."
            )
        if len(follows) == 1:
            return f"With no context, the model knows 1 fact. There it follows {follows.item()}."
        memory, context, neither = follows.value_counts().reindex(SIDES, fill_value=0)
        return (
            f"With no context, the model knows {len(follows):,}. Of those, it follows context for {context:,}, "
            f"memory for {memory:,}, and neither for {neither:,}."
        )

    def _head_blocks(self, effects: DirectEffects, framing: str) -> Page:
        yield Heading("Which heads push each way?")
        yield HeatMaps(
            [head_map(effects.heads, "effect")],
            title=f"Each head's direct effect on the {DIFFERENCE}, {framing}",
            x_title="layer",
            y_title="head",
            unit="logits",
            caption="Blue heads write towards memory at the last token, and red ones towards context.",
        )
        heads = pd.concat([self.top_heads(side=side) for side in SIDES[:2]]).drop_duplicates(
            ["layer", "head"]
        )
        yield Table(
            heads.dropna(axis=1, how="all").rename(columns=PAGE_COLUMNS),
            caption="The heads with the highest and the lowest effect, and the tokens that they take it from. "
            "What comes from context's answer, where the context names it, is a part of from_context.",
        )


def _share_bars(shares: pd.DataFrame, framing: str, by_reply: bool) -> Bars:
    knows = "the model gives memory's answer, as far as the first token in which the two answers differ"
    knows = "the first answer in the model's reply is memory's" if by_reply else knows
    by_side = {side: shares[shares["follows"] == side][:SHOWN_GROUPS] for side in SIDES}
    groups = by_side[SIDES[0]]
    return Bars(
        [
            f"{group.replace('object', 'answer')} ({count:,})"
            for group, count in zip(groups["group"], groups["count"], strict=True)
        ],
        {side: rows["share"] for side, rows in by_side.items()},
        errors={side: (rows["low"], rows["high"]) for side, rows in by_side.items()},
        title=f"What the model follows after a contradicting context, {framing}",
        y_title="share of facts",
        caption=f"A fact is known if, with no context, {knows}. Sizes are in brackets, and error bars are 95% "
        "intervals over subjects.",
    )


def _layer_blocks(lens: LogitLens) -> Page:
    layers = lens.layers
    layers = layers[layers["position"] == POSITIONS[0]]
    is_single = len(lens.facts) == 1
    low, high = (layers["logit_diff" if is_single else f"logit_diff_{end}"] for end in ("low", "high"))
    yield Heading("In which layers does each side lead?")
    yield Note(
        f"At the last token, memory leads in {describe_layers(layers['layer'][low > 0])}, and context in "
        f"{describe_layers(layers['layer'][high < 0])}."
        + ("" if is_single else " A lead counts only if its interval over the known facts excludes zero.")
    )
    yield replace(
        lead_curves(lens),
        title=f"Logit lens: {DIFFERENCE}, {describe_framing(lens.settings)}",
        caption=f"Above zero memory leads in that layer's residual, and below it context.{over_facts(len(lens.facts))}",
    )
