"""Direct effects (Chughtai et al. 2024): which heads write the answer, and from which tokens."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.errors import RelrecallError
from relrecall.extents import overlap
from relrecall.flow.questions import Target, describe_question, over_facts, questions_of
from relrecall.flow.resuming import Run
from relrecall.flow.splitting import Logit, Split, split_logits
from relrecall.models.load import load_runner
from relrecall.models.runner import Runner
from relrecall.models.running.weights import Unembedding
from relrecall.questions.framing import Framing, Occurrence, describe_framing
from relrecall.questions.query import Query, target_ids
from relrecall.results.intervals import mean_over_first_axis
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Bars, HeatMaps, Lead, Map, Note, Table, TokenView

SOURCES = ("prefix", "subject", "relation", "last")
PARTS = ("embedding", "biases", "edits", "heads", "mlps")
FACTS_PER_JOB = 32


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DirectEffects(Result):
    """The target's first token's logit, less the mean logit or a rival's, as a sum of parts.

    Attributes:
        facts: One row per prompt: that `logit`, and the parts that sum to it: the `embedding`, the `biases`, what
            `edits` add to the residual stream, all `heads` and all `mlps`.
        head_effects: [fact, layer, head].
        mlp_effects: [fact, layer].
        source_effects: [fact, layer, head, source]: each head's effect by the tokens that it reads: the prefix (a
            BOS and a chat template's own tokens), the subject, the relation (all others) and the last token.
        tokens: For one prompt, each token's text.
        token_effects: For one prompt, [layer, head, token].
    """

    facts: pd.DataFrame
    head_effects: Float[Tensor, "fact layer head"]
    mlp_effects: Float[Tensor, "fact layer"]
    source_effects: Float[Tensor, "fact layer head source"] | None
    tokens: tuple[str, ...] = ()
    token_effects: Float[Tensor, "layer head token"] | None = None

    @property
    def heads(self) -> pd.DataFrame:
        """By `layer` and `head`: the mean `effect`, its 95% interval over facts, and its part from each source."""
        table = mean_over_first_axis(self.head_effects, "effect", layer=None, head=None)
        if self.source_effects is not None:
            table[[f"from_{source}" for source in SOURCES]] = (
                self.source_effects.mean(0).flatten(0, 1).numpy()
            )
        return table

    @property
    def mlps(self) -> pd.DataFrame:
        """By `layer`: the mean `effect`, and its 95% interval over facts."""
        return mean_over_first_axis(self.mlp_effects, "effect", layer=None)

    @property
    def parts(self) -> pd.DataFrame:
        """Each `part`'s mean `effect`, with its 95% interval. They sum to the mean logit."""
        parts = self.facts[list(PARTS)]
        if self.source_effects is not None:
            by_source = pd.DataFrame(self.source_effects.sum((1, 2)).numpy(), columns=list(SOURCES))
            parts = parts.drop(columns="heads").join(by_source.add_prefix("heads, from "))
        parts = parts.loc[:, parts.any()]
        return mean_over_first_axis(parts, "effect", part=list(parts))

    def top_heads(self, count: int = 8) -> pd.DataFrame:
        """The rows of `heads` with the largest effect.

        Args:
            count: How many to list.
        """
        return self.heads.nlargest(count, "effect")

    def summary(self) -> dict[str, Any]:
        return {
            "logit": float(self.facts["logit"].mean()),
            "parts": self.parts,
            "heads": self.heads,
            "mlps": self.mlps,
        }

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {"heads": self.heads, "mlps": self.mlps, "parts": self.parts, "facts": self.facts}
        if self.token_effects is not None:
            cells = mean_over_first_axis(
                self.token_effects[None], "effect", layer=None, head=None, position=None
            )
            tables["tokens"] = cells.drop(columns=["low", "high"]).assign(
                token=np.array(self.tokens)[cells["position"]]
            )
        return tables

    def page(self) -> Page:
        yield Lead(f"{describe_question(self.facts, self.settings)} {describe_writers(self)}")
        yield from direct_effect_blocks(self)

    def __repr__(self) -> str:
        return f"DirectEffects({len(self.facts)} prompt(s). {describe_writers(self)})"


def describe_writers(result: DirectEffects) -> str:
    means, top = result.facts[["logit", "heads", "mlps"]].mean(), result.top_heads(3)
    against = f"that of {result.settings['rival']!r}" if result.settings.get("rival") else "the mean"
    sources = top.filter(like="from_")
    heads = [f"{row.layer}.{row.head} ({row.effect:+.2f}" for row in top.itertuples()]
    if len(sources.columns):
        largest = sources.idxmax(axis=1).str.removeprefix("from_").replace("last", "last token")
        heads = [
            f"{head}, most of all from the {source}" for head, source in zip(heads, largest, strict=True)
        ]
    return (
        f"The answer's logit is {means['logit']:+.2f} against {against}, to which heads add {means['heads']:+.2f} and "
        f"MLPs {means['mlps']:+.2f}. The heads that add most are {'), '.join(heads)})."
    )


def direct_effect_blocks(result: DirectEffects) -> Page:
    framing, means, parts = describe_framing(result.settings), over_facts(len(result.facts)), result.parts
    if cap := result.settings.get("soft_cap"):
        yield Note(f"This model caps its logits at {cap:g}. These are parts of the logit before the cap.")
    yield HeatMaps(
        [Map(result.head_effects.mean(0).T)],
        title=f"Each head's direct effect on the answer, {framing}",
        x_title="layer",
        y_title="head",
        unit="logits",
        caption="Blue heads write towards the answer at the last token, red ones against it.",
    )
    yield Table(
        result.top_heads().dropna(axis=1, how="all"),
        caption="The heads that add most, and the tokens that they take it from.",
    )
    yield Bars(
        list(parts["part"]),
        {"": parts["effect"]},
        errors={"": (parts["low"], parts["high"])},
        title=f"What the answer's logit is made of, {framing}",
        y_title="logits",
        caption=f"The bars sum to the answer's logit.{means}",
    )
    if result.token_effects is not None:
        yield TokenView(
            result.tokens,
            ["text"] * len(result.tokens),
            {"Direct effect of all heads, by source token": result.token_effects.sum(1)},
            caption="Blue tokens are read in favour of the answer, red ones against it.",
        )


def direct_effects(
    model: Any,
    prompt: Any,
    *,
    subject: str | None = None,
    target: Target = None,
    rival: Target = None,
    by_source: bool = True,
    bos: bool | None = True,
    chat: bool | str = False,
    occurrence: Occurrence = None,
    fast: bool = True,
    cache: bool = True,
    client: Any = None,
) -> DirectEffects:
    """Split the logit of the target's first token exactly, by head, by source token and by MLP.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        prompt: One prompt, as a text or a chat's messages; or `Facts`, or anything that `load_facts` takes.
        subject: For one prompt: its subject, as it stands there.
        target: For one prompt: the answer, as text or token ids. By default the model's top prediction.
        rival: Subtract the logit of this answer's first token, instead of the mean logit.
        by_source: Also split each head by the tokens that it reads. A mean-ablated head cannot be.
        bos: True puts a BOS first if the tokenizer has one, False leaves it out, and None follows the tokenizer.
        chat: As in `trace`.
        occurrence: As in `trace`.
        fast: If false, run one plain pass per prompt.
        cache: Keep finished work, and reuse what was kept.
        client: A Dask client, to spread the facts over its workers.
    """
    runner = load_runner(model)
    asked = questions_of(runner, prompt, subject, target, Framing(bos, chat, occurrence))
    logits = [Logit(query.ids, query.target[0], _rival(runner, query, rival)) for query in asked.queries]
    splits = run_splits(Run(runner, cache, client), logits, by_source, fast)

    head_effects, mlp_effects = (
        torch.tensor([split.heads for split in splits]),
        torch.tensor([split.mlps for split in splits]),
    )
    totals = pd.DataFrame([split[:4] for split in splits], columns=list(Split._fields[:4]))
    by_token = [torch.tensor(split.sources) for split in splits] if by_source else []
    grouped = [
        terms @ _source_of(runner, query) for terms, query in zip(by_token, asked.queries, strict=False)
    ]
    is_single = by_source and len(splits) == 1
    rival_token = logits[0].rival
    return DirectEffects(
        settings=asked.settings
        | {
            "rival": None if rival_token is None else runner.tokenizer.decode([rival_token]),
            "soft_cap": Unembedding(runner.network).soft_cap,
        },
        facts=asked.table.join(totals).assign(
            heads=head_effects.sum((1, 2)).numpy(), mlps=mlp_effects.sum(1).numpy()
        ),
        head_effects=head_effects,
        mlp_effects=mlp_effects,
        source_effects=torch.stack(grouped) if by_source else None,
        tokens=asked.queries[0].pieces(runner) if is_single else (),
        token_effects=by_token[0] if is_single else None,
    )


def run_splits(run: Run, logits: Sequence[Logit], by_source: bool, fast: bool) -> list[Split]:
    """Edits may break what the model itself keeps, so each prompt's sums are also checked as it runs."""
    for identity in ("heads", "additive", "unembedding", *(["tokens"] if by_source else [])):
        run.runner.unedited.require(identity, "Direct effects")
    work, identities = (
        functools.partial(split_logits, by_source, fast),
        [(logit, by_source, fast) for logit in logits],
    )
    return [
        Split(*parts)
        for parts in run.map(work, logits, identities, label="Splitting logits", per_job=FACTS_PER_JOB)
    ]


def _rival(runner: Runner, query: Query, rival: Target) -> int | None:
    if rival is None:
        return None
    token = target_ids(runner, query.text, rival)[0]
    if token == query.target[0]:
        raise RelrecallError(
            f"The rival and the target of {query.text[-60:]!r} have the same first token. Choose another."
        )
    return token


def _source_of(runner: Runner, query: Query) -> Float[Tensor, "token source"]:
    encoding = runner.tokenizer.encode(query.text, query.literal, query.bos)
    is_chat, n_bos = len(query.literal) > len(query.mentions), runner.tokenizer.bos_length(query.ids)

    def source(token: int) -> str:
        if token == len(query.ids) - 1:
            return "last"
        if token in query.subject_tokens:
            return "subject"
        is_templates = is_chat and not any(overlap(encoding.offsets[token], span) for span in query.literal)
        return "prefix" if token < n_bos or is_templates else "relation"

    return torch.eye(len(SOURCES))[[SOURCES.index(source(token)) for token in range(len(query.ids))]]
