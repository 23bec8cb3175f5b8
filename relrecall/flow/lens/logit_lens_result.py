"""What `logit_lens` returns, and its page."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from relrecall.flow.phrases import describe_question, over_facts, what_is_followed, what_is_read
from relrecall.plurals import counted
from relrecall.results.intervals import OF_A_LOG_RANK, OF_A_PROBABILITY, fact_clusters, mean_intervals
from relrecall.results.phrases import describe_framing, describe_layers, share_of
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Curves, Lead, Table

POSITIONS = ("last token", "last subject token")
SUBLAYERS = ("attn", "mlp")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LogitLens(Result):
    """What each layer's residual would predict.

    Attributes:
        facts: One row per prompt. `token` is what is read of the target: its first token that is not blank, or all
            of a number. That has a final `probability` and `rank`, from 1, and a `first_layer` from which it stays
            on top. Of several tokens, the probability is their product and the rank their worst. `whole_probability`
            is that of the whole target. `prediction` is the model's top token, or its whole number
            where the target is one, and `attn_event`
            and `mlp_event` say whether an extraction event occurs. A prompt's target `is_guess` if none was given.
        cells: By `fact`, `position` and `layer`: that `probability` and `rank`, and the `top_tokens`. At the
            subject, only the first token that is read counts. With a rival, there are also its `rival_probability`
            and `rival_rank`, and `logit_diff`, the target's logit less the rival's.
        events: By `fact`, `sublayer` and `layer`: the `top_token` of that sublayer's last-token output, unembedded
            with no norm, and whether that is the final prediction, which makes an extraction `event`.
    """

    facts: pd.DataFrame
    cells: pd.DataFrame
    events: pd.DataFrame

    @property
    def layers(self) -> pd.DataFrame:
        """By `position` and `layer`: the mean `probability` and the geometric mean `rank`, with 95% intervals.

        With a rival, the mean `logit_diff` follows, with its own.
        """
        by = ["position", "layer"]
        clusters = self._clusters(self.cells)
        logs = self.cells.assign(rank=np.log(self.cells["rank"]))
        means = mean_intervals(logs, by, "rank", clusters, bounds=OF_A_LOG_RANK)
        ranks = np.exp(means[["rank", "low", "high"]]).set_axis(["rank", "rank_low", "rank_high"], axis=1)
        layers = mean_intervals(self.cells, by, "probability", clusters, bounds=OF_A_PROBABILITY).join(ranks)
        if "logit_diff" in self.cells:
            differences = mean_intervals(self.cells, by, "logit_diff", clusters)[
                ["logit_diff", "low", "high"]
            ]
            layers[["logit_diff", "logit_diff_low", "logit_diff_high"]] = differences
        return layers

    @property
    def extraction(self) -> pd.DataFrame:
        """By `sublayer` and `layer`: the share of facts with an `event`, and its 95% interval."""
        events = self.events.astype({"event": float})
        return mean_intervals(events, ["sublayer", "layer"], "event", self._clusters(events), is_share=True)

    def summary(self) -> dict[str, Any]:
        return {"layers": self.layers, "extraction": self.extraction}

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"layers": self.layers, "extraction": self.extraction} | super().tables()

    def page(self) -> Page:
        yield Lead(f"{describe_question(self.facts, self.settings)} {describe_emergence(self)}")
        yield rank_curves(self)
        if "logit_diff" in self.cells:
            yield lead_curves(self)
        yield from _other_curves(self)
        if len(self.facts) == 1:
            tops = self.cells.pivot(index="layer", columns="position", values="top_tokens").reset_index()
            yield Table(
                tops,
                rows=len(tops),
                caption="The tokens that each layer's residual would predict, the likeliest first.",
            )
        else:
            yield Table(
                self.facts.filter(
                    ["prompt", "token", "prediction", "probability", "rank", "first_layer"]
                ).astype({"first_layer": "Int64"}),
                rows=8,
                caption="The token is the part of the target that is read. Its probability and rank are the model's "
                "own, and from the first layer on it stays on top.",
            )

    def __repr__(self) -> str:
        return f"LogitLens({counted(len(self.facts), 'prompt')}. {describe_emergence(self)})"

    def _clusters(self, rows: pd.DataFrame) -> list[Any]:
        return fact_clusters(self.facts.loc[rows["fact"]])


def describe_emergence(result: LogitLens) -> str:
    facts = result.facts
    says, read = facts["rank"] == 1, what_is_read(facts)
    if len(facts) > 1:
        median = " in the median" if says.sum() > 1 else ""
        emerges = f", from layer {facts['first_layer'].median():g} on{median}" if says.any() else ""
        events = [share_of(facts[f"{sublayer}_event"].sum(), len(facts)) for sublayer in SUBLAYERS]
        return (
            f"The {read} is on top for {share_of(says.sum(), len(facts))}{emerges}. Attention writes the "
            f"prediction outright for {events[0]}, and an MLP for {events[1]}."
        )
    (fact,) = facts.itertuples()
    text = f"The {read} is on top from layer {fact.first_layer:g} on."
    if not says.all():
        text = f"The {read} ends at rank {fact.rank:,}, and the model predicts {fact.prediction!r}."
    cells = result.cells[result.cells["position"] == POSITIONS[0]]
    is_settled = cells["layer"] >= fact.first_layer  # never, if that is NaN
    if len(earlier := cells["layer"][(cells["rank"] == 1) & ~is_settled]):
        leads = "also leads" if says.all() else "leads"
        text += f" The {read} {leads} in {describe_layers(earlier)}, and is then overtaken."
    found = result.events[result.events["event"]]
    writers = ", and by ".join(
        f"{'attention' if sublayer == 'attn' else 'the MLP'} in {describe_layers(own['layer'])}"
        for sublayer, own in found.groupby("sublayer")
    )
    return f"{text} " + (
        f"The prediction is written outright by {writers}."
        if writers
        else "No sublayer writes the prediction outright."
    )


def rank_curves(result: LogitLens) -> Curves:
    layers, framing = result.layers, describe_framing(result.settings)
    means = over_facts(len(result.facts), "geometric means")
    return Curves(
        layers.assign(low=layers["rank_low"], high=layers["rank_high"]),
        x="layer",
        y="rank",
        by="position",
        title=f"Logit lens: rank of the {what_is_read(result.facts)}, {framing}",
        y_title="rank (1 is the top token)",
        log_y=True,
        caption=f"Each layer's residual is read as if it were the last. Lower is nearer to being said.{means}",
    )


def lead_curves(result: LogitLens) -> Curves:
    layers, noun = result.layers, what_is_followed(result.facts)
    return Curves(
        layers.assign(low=layers["logit_diff_low"], high=layers["logit_diff_high"]),
        x="layer",
        y="logit_diff",
        by="position",
        title=f"Logit lens: the {noun}'s logit less the rival's, {describe_framing(result.settings)}",
        y_title="logit difference",
        caption=f"Above zero the {noun} leads in that layer's residual, and below it the rival."
        f"{over_facts(len(result.facts))}",
    )


def _other_curves(result: LogitLens) -> Page:
    framing, means = describe_framing(result.settings), over_facts(len(result.facts))
    yield Curves(
        result.layers,
        x="layer",
        y="probability",
        by="position",
        title=f"Logit lens: probability of the {what_is_read(result.facts)}, {framing}",
        caption=f"The same readings as probabilities. The last token's last point is the model's own output.{means}",
    )
    if len(result.facts) > 1:
        yield Curves(
            result.extraction,
            x="layer",
            y="event",
            by="sublayer",
            title=f"Extraction events, {framing}",
            y_title="share of facts",
            caption=f"How often one sublayer's output, read alone, already has the final prediction on top.{means}",
        )
