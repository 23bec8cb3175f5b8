"""The logit lens, and Geva et al.'s extraction events."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from relrecall.errors import require_count
from relrecall.flow.questions import Target, describe_question, over_facts, questions_of
from relrecall.flow.resuming import Run
from relrecall.models.load import load_runner
from relrecall.models.runner import Runner
from relrecall.models.running.weights import Unembedding
from relrecall.models.states import states_of
from relrecall.models.verbs import unembed
from relrecall.questions.framing import Framing, Occurrence, describe_framing
from relrecall.questions.query import Query
from relrecall.results.intervals import mean_intervals
from relrecall.results.phrases import share_of
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Curves, Lead, Table

POSITIONS = ("last token", "last subject token")
SUBLAYERS = ("attn", "mlp")
FACTS_PER_JOB = 16


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LogitLens(Result):
    """What each layer's residual would predict. A target of several tokens stands by its first.

    Attributes:
        facts: One row per prompt: the model's `prediction`; the target's final `probability` and `rank`, from 1;
            the `first_layer` from which it stays the top token; and whether an `attn_event` or `mlp_event` occurs.
        cells: By `fact`, `position` and `layer`: the target's `probability` and `rank`, and the `top_tokens`.
        events: By `fact`, `sublayer` and `layer`: the `top_token` of that sublayer's last-token output, unembedded
            with no norm, and whether that is the final prediction, which makes an extraction `event`.
    """

    facts: pd.DataFrame
    cells: pd.DataFrame
    events: pd.DataFrame

    @property
    def layers(self) -> pd.DataFrame:
        """By `position` and `layer`: the mean `probability` and the geometric mean `rank`, with 95% intervals."""
        by = ["position", "layer"]
        ranks = mean_intervals(self.cells.assign(rank=np.log(self.cells["rank"])), by, "rank")
        ranks = (
            np.exp(ranks[["rank", "low", "high"]])
            .clip(lower=1)
            .set_axis(["rank", "rank_low", "rank_high"], axis=1)
        )
        return mean_intervals(self.cells, by, "probability").join(ranks)

    @property
    def extraction(self) -> pd.DataFrame:
        """By `sublayer` and `layer`: the share of facts with an `event`, and its 95% interval."""
        shares = mean_intervals(self.events.astype({"event": float}), ["sublayer", "layer"], "event")
        return shares.assign(low=shares["low"].clip(0, 1), high=shares["high"].clip(0, 1))

    def summary(self) -> dict[str, Any]:
        return {"layers": self.layers, "extraction": self.extraction}

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"layers": self.layers, "extraction": self.extraction} | super().tables()

    def page(self) -> Page:
        yield Lead(f"{describe_question(self.facts, self.settings)} {describe_emergence(self)}")
        yield from lens_curves(self)
        if len(self.facts) == 1:
            tops = self.cells.pivot(index="layer", columns="position", values="top_tokens").reset_index()
            yield Table(
                tops,
                rows=len(tops),
                caption="The tokens that each layer's residual would predict, the likeliest first.",
            )
        else:
            yield Table(self.facts, rows=8)

    def __repr__(self) -> str:
        return f"LogitLens({len(self.facts)} prompt(s). {describe_emergence(self)})"


def describe_emergence(result: LogitLens) -> str:
    facts, says = result.facts, result.facts["rank"] == 1
    if len(facts) > 1:
        emerges = f", from layer {facts['first_layer'].median():g} on in the median" if says.any() else ""
        events = [share_of(facts[f"{sublayer}_event"].sum(), len(facts)) for sublayer in SUBLAYERS]
        return (
            f"The answer is the top token for {share_of(says.sum(), len(facts))}{emerges}. Attention writes the "
            f"prediction outright for {events[0]}, and an MLP for {events[1]}."
        )
    (fact,) = facts.itertuples()
    text = f"The answer is the top token from layer {fact.first_layer:g} on."
    if not says.all():
        text = f"The answer ends at rank {fact.rank:,}, behind {fact.prediction!r}."
    found = result.events[result.events["event"]]
    writers = ", ".join(f"{row.sublayer} {row.layer}" for row in found.itertuples())
    return f"{text} " + (
        f"The prediction is written outright by {writers}."
        if writers
        else "No sublayer writes the prediction outright."
    )


def lens_curves(result: LogitLens) -> Page:
    layers, framing, means = result.layers, describe_framing(result.settings), over_facts(len(result.facts))
    yield Curves(
        layers.assign(low=layers["rank_low"], high=layers["rank_high"]),
        x="layer",
        y="rank",
        by="position",
        title=f"Logit lens: the answer's rank, {framing}",
        y_title="rank (1 is the top token)",
        log_y=True,
        caption=f"Each layer's residual is read as if it were the last. Lower is nearer to being said.{means}",
    )
    yield Curves(
        layers,
        x="layer",
        y="probability",
        by="position",
        title=f"Logit lens: the answer's probability, {framing}",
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


def logit_lens(
    model: Any,
    prompt: Any,
    *,
    subject: str | None = None,
    target: Target = None,
    top: int = 5,
    bos: bool | None = True,
    chat: bool | str = False,
    occurrence: Occurrence = None,
    fast: bool = True,
    cache: bool = True,
    client: Any = None,
) -> LogitLens:
    """Unembed each layer's residual, at the last token and at the subject's last, and find extraction events.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        prompt: One prompt, as a text or a chat's messages; or `Facts`, or anything that `load_facts` takes.
        subject: For one prompt: its subject, as it stands there.
        target: For one prompt: the answer, as text or token ids. By default the model's top prediction.
        top: How many of each reading's top tokens to keep.
        bos: True puts a BOS first if the tokenizer has one, False leaves it out, and None follows the tokenizer.
        chat: As in `trace`.
        occurrence: As in `trace`.
        fast: If false, run one plain pass per prompt.
        cache: Keep finished work, and reuse what was kept.
        client: A Dask client, to spread the facts over its workers.
    """
    runner = load_runner(model)
    runner.require("unembedding", "The logit lens")
    require_count(top=top)
    asked = questions_of(runner, prompt, subject, target, Framing(bos, chat, occurrence))
    readings = read_lens(Run(runner, cache, client), asked.queries, top, fast)
    decode = functools.cache(lambda token: runner.tokenizer.decode([token]))

    cells, events, facts = [], [], []
    for fact, (positions, sublayer_tops) in enumerate(readings):
        for position, layers in zip(POSITIONS, positions, strict=False):
            cells += [
                (
                    fact,
                    position,
                    layer,
                    math.exp(log_probability),
                    rank,
                    ", ".join(repr(decode(token)) for token in tops),
                )
                for layer, (log_probability, rank, tops) in enumerate(layers)
            ]
        log_probability, rank, (prediction, *_) = positions[0][-1]
        for sublayer, tops in zip(SUBLAYERS, sublayer_tops, strict=True):
            events += [
                (fact, sublayer, layer, decode(token), token == prediction)
                for layer, token in enumerate(tops)
            ]
        behind = [layer for layer, reading in enumerate(positions[0]) if reading[1] > 1]
        first_layer = math.nan if rank > 1 else max(behind, default=-1) + 1.0
        facts.append(
            (
                decode(prediction),
                math.exp(log_probability),
                rank,
                first_layer,
                *(prediction in tops for tops in sublayer_tops),
            )
        )
    columns = ["prediction", "probability", "rank", "first_layer", "attn_event", "mlp_event"]
    return LogitLens(
        settings=asked.settings | {"top": top},
        facts=asked.table.join(pd.DataFrame(facts, columns=columns)),
        cells=pd.DataFrame(cells, columns=["fact", "position", "layer", "probability", "rank", "top_tokens"]),
        events=pd.DataFrame(events, columns=["fact", "sublayer", "layer", "top_token", "event"]),
    )


def read_lens(run: Run, queries: Sequence[Query], top: int, fast: bool) -> list[Any]:
    """For each query, two lists. By position and layer: the target's log-probability, its rank, and the top tokens.

    By sublayer and layer: the top token.
    """
    identities = [(query.identity, bool(query.mentions), top, fast) for query in queries]
    return run.map(
        functools.partial(_read, top, fast),
        queries,
        identities,
        label="Reading the lens",
        per_job=FACTS_PER_JOB,
    )


def _read(top: int, fast: bool, runner: Runner, queries: Sequence[Query]) -> list[Any]:
    residuals, outputs = [], []
    recorded = states_of(
        runner, [query.ids for query in queries], ["resid", *SUBLAYERS], "fast" if fast else "plain"
    )
    for query, states in zip(queries, recorded, strict=True):
        residuals.append(states["resid"][[-1, *query.subject_tokens[-1:]]])
        outputs.append(torch.stack([states[sublayer][-1] for sublayer in SUBLAYERS]))
    sublayer_tops = Unembedding(runner.network).project(torch.stack(outputs)).argmax(-1).tolist()

    readings = []
    by_query = unembed(runner, torch.cat(residuals)).split(list(map(len, residuals)))
    for query, logits, tops in zip(queries, by_query, sublayer_tops, strict=True):
        of_target = logits[..., query.target[0]]
        parts = (
            of_target - logits.logsumexp(-1),
            (logits > of_target[..., None]).sum(-1) + 1,
            logits.topk(min(top, logits.shape[-1])).indices,
        )
        by_position = zip(*(part.tolist() for part in parts), strict=True)
        readings.append([[list(zip(*position, strict=True)) for position in by_position], tops])
    return readings
