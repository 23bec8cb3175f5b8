"""What `direct_effects` returns, and its page."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from torch import Tensor

from relrecall.flow.phrases import describe_question, name_span, over_facts, what_is_followed, what_is_read
from relrecall.plurals import counted
from relrecall.results.hybrids import existing_heads
from relrecall.results.intervals import fact_clusters, mean_over_first_axis
from relrecall.results.peaks import HEAD_NAMES, Peak, head_names, leaders, runners_up
from relrecall.results.phrases import describe_framing, listed
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Bars, HeatMaps, Lead, Map, Note, Table, TokenView

SOURCES = ("prefix", "subject", "relation", "last")
PARTS = {
    "embedding": "the embedding",
    "biases": "biases",
    "edits": "edits",
    "layer_embeddings": "the layers' embeddings",
    "heads": "heads",
    "mixers": "layers without heads",
    "mlps": "MLPs",
}
NAMED_HEADS = 3


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DirectEffects(Result):
    """The logit of the token that is read, less the mean logit or a rival's, as a sum of parts.

    Attributes:
        facts: One row per prompt. `token` is what is read of the target, as in `LogitLens`; the logits of several
            tokens are summed. That `logit` is the sum of the `embedding`, the `biases`, what `edits` add to the
            residual stream, all `heads` and all `mlps`; and where the model has them, of its `mixers` and its
            `layer_embeddings`. `whole_probability` is that of the whole target.
        head_effects: [fact, layer, head].
        mlp_effects: [fact, layer].
        source_effects: [fact, layer, head, source]: each head's effect by the tokens that it reads: the prefix (a
            BOS and a chat template's own tokens), any context, the subject, the relation (all others) and the last
            token, which includes any of the target's own.
        mixer_effects: In a hybrid model, [fact, layer]: the effect of each recurrent or convolutional layer, which
            has no heads.
        sources: The sources' names, in that order.
        has_sources: [fact, source]: whether the prompt has any such token. None means that all do.
        span_effects: [fact, layer, head], for the "rival" in a context and for each of the facts' own spans. Their
            tokens belong to one of the `sources` too. It is NaN for a fact that lacks the span.
        tokens: For one prompt, each token's text.
        token_effects: For one prompt, [layer, head, token].
    """

    facts: pd.DataFrame
    head_effects: Float[Tensor, "fact layer head"]
    mlp_effects: Float[Tensor, "fact layer"]
    source_effects: Float[Tensor, "fact layer head source"] | None
    mixer_effects: Float[Tensor, "fact layer"] | None = None
    tokens: tuple[str, ...] = ()
    token_effects: Float[Tensor, "layer head token"] | None = None
    sources: tuple[str, ...] = SOURCES
    has_sources: Bool[Tensor, "fact source"] | None = None
    span_effects: dict[str, Float[Tensor, "fact layer head"]] = field(default_factory=dict)

    @property
    def by_source(self) -> Float[Tensor, "fact layer head source"] | None:
        """`source_effects`, with NaN where a fact lacks the source, so that a mean leaves that fact out."""
        if self.source_effects is None or self.has_sources is None:
            return self.source_effects
        return self.source_effects.masked_fill(~self.has_sources[:, None, None], float("nan"))

    @property
    def heads(self) -> pd.DataFrame:
        """By `layer` and `head`: the mean `effect`, its 95% interval over facts, and its part from each source.

        A part's mean is over the facts that have that source or span.
        """
        table = mean_over_first_axis(
            self.head_effects, "effect", clusters=fact_clusters(self.facts), layer=None, head=None
        )
        if self.by_source is not None:
            table[[f"from_{source}" for source in self.sources]] = (
                self.by_source.nanmean(0).flatten(0, 1).numpy()
            )
        for name, effects in self.span_effects.items():
            table[f"from_{name}"] = effects.nanmean(0).flatten().numpy()
        return existing_heads(table, self.settings)

    @property
    def mlps(self) -> pd.DataFrame:
        """By `layer`: the mean `effect`, and its 95% interval over facts."""
        return mean_over_first_axis(
            self.mlp_effects, "effect", clusters=fact_clusters(self.facts), layer=None
        )

    @property
    def parts(self) -> pd.DataFrame:
        """Each `part`'s mean `effect`, with its 95% interval. All are over every fact, and sum to the mean logit."""
        parts = self.facts.filter(PARTS)
        if self.source_effects is not None:
            by_source = pd.DataFrame(self.source_effects.sum((1, 2)).numpy(), columns=list(self.sources))
            parts = parts.drop(columns="heads").join(by_source.add_prefix("heads, from "))
        parts = parts.loc[:, parts.any()]
        return mean_over_first_axis(parts, "effect", clusters=fact_clusters(self.facts), part=list(parts))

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
        if self.mixer_effects is not None:
            mixers = mean_over_first_axis(
                self.mixer_effects, "effect", clusters=fact_clusters(self.facts), layer=None
            )
            tables["mixers"] = mixers[~mixers["layer"].isin(self.settings["attention_layers"])]
        if self.token_effects is not None:
            cells = mean_over_first_axis(
                self.token_effects[None], "effect", layer=None, head=None, position=None
            )
            cells = existing_heads(cells, self.settings)
            tables["tokens"] = cells.drop(columns=["low", "high"]).assign(
                token=np.array(self.tokens)[cells["position"]]
            )
        return tables

    def page(self) -> Page:
        yield Lead(f"{describe_question(self.facts, self.settings)} {describe_writers(self)}")
        yield from direct_effect_blocks(self)

    def __repr__(self) -> str:
        return f"DirectEffects({counted(len(self.facts), 'prompt')}. {describe_writers(self)})"


def describe_writers(result: DirectEffects) -> str:
    """The logit as the sum of all its parts, and the heads that add most."""
    against = "the rival's" if "rival" in result.facts else "the vocabulary's mean"
    if result.settings.get("rival"):
        against = f"that of {result.settings['rival']!r}"
    means = result.facts.filter(PARTS).mean()
    parts = [f"{means[part]:+z.2f} from {words}" for part, words in PARTS.items() if means.get(part, 0)]
    return (
        f"{'On average, the' if len(result.facts) > 1 else 'The'} logit of the {what_is_read(result.facts)} is "
        f"{result.facts['logit'].mean():+.2f} against {against}: {listed(parts)}. {_describe_heads(result)}"
    )


def _describe_heads(result: DirectEffects) -> str:
    top = result.top_heads(NAMED_HEADS).query("effect > 0")
    if top.empty:
        return "No head adds to it."
    heads = []
    for name, (place, effect) in zip(head_names(top), top["effect"].items(), strict=True):
        source = ""
        if result.by_source is not None:
            by_source = result.by_source[:, top["layer"][place], top["head"][place]]
            peak = Peak.over(by_source, fact_clusters(result.facts))
            source = f", most of all from {leaders(peak, list(map(name_span, result.sources)))}"
            source = (
                ", from no clear source"
                if (peak.is_near | by_source.isnan().all(0).numpy()).all()
                else source
            )
        heads.append(f"{name} with {effect:+.2f}{source}")
    opening = "The only head that adds to it is" if len(heads) == 1 else "The heads that add most are"
    return f"{opening} {'; '.join(heads)}.{runners_up(result.heads, 'effect', len(top))}"


def _lacking(result: DirectEffects) -> str:
    """A sentence, with a space before it, if only some facts have a source or a span."""
    having = {name: ~effects[:, 0, 0].isnan() for name, effects in result.span_effects.items()}
    if result.by_source is not None:
        having |= zip(result.sources, ~result.by_source[:, 0, 0].isnan().T, strict=True)
    counts = [
        f"{int(own.sum()):,} for {name_span(name)}"
        for name, own in having.items()
        if own.any() and not own.all()
    ]
    return f" Each mean is over the facts that have those tokens: {listed(counts)}." if counts else ""


def direct_effect_blocks(result: DirectEffects) -> Page:
    framing, means, parts = describe_framing(result.settings), over_facts(len(result.facts)), result.parts
    read, noun = what_is_read(result.facts), what_is_followed(result.facts)
    sources = "" if result.source_effects is None else ", and the tokens that they take it from"
    yield HEAD_NAMES
    if cap := result.settings.get("soft_cap"):
        yield Note(f"This model caps its logits at {cap:g}. These are parts of the logit before the cap.")
    yield HeatMaps(
        [Map(result.head_effects.mean(0).T)],
        title=f"Each head's direct effect on the {read}, {framing}",
        x_title="layer",
        y_title="head",
        unit="logits",
        caption=f"Blue heads write towards the {noun} at the last token, red ones against it.",
    )
    yield Table(
        result.top_heads().dropna(axis=1, how="all"),
        caption=f"The heads that add most{sources}.{_lacking(result)}",
    )
    yield Bars(
        list(parts["part"]),
        {"": parts["effect"]},
        errors={"": (parts["low"], parts["high"])},
        title=f"What the logit of the {read} is made of, {framing}",
        y_title="logits",
        caption=f"The bars sum to that logit.{means}",
    )
    if result.token_effects is not None:
        yield TokenView(
            result.tokens,
            ["text"] * len(result.tokens),
            {"Direct effect of all heads, by source token": result.token_effects.sum(1)},
            title=f"Where the heads take the {read} from",
            caption=f"Blue tokens are read in favour of the {noun}, red ones against it.",
        )
