"""What `head` returns, and its page."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from relrecall.datasets.facts import SPANS
from relrecall.flow.phrases import describe_question, describe_setting, name_span, over_facts, what_is_read
from relrecall.plurals import counted
from relrecall.results.intervals import OF_A_PROBABILITY, UNBOUNDED, clustered_mean, fact_clusters
from relrecall.results.peaks import HEAD_NAMES, Peak, leaders
from relrecall.results.result import Page, Result
from relrecall.views.blocks import AttentionView, Bars, Lead, Map, Note, Table

DOMINANCE = 10
SMALLEST_EFFECT = 0.1  # in logits
RULE = (
    f"A subject head takes over {DOMINANCE} times as much of its mean direct effect from the subject as from the "
    "relation, by size; a relation head does the reverse; and a mixed head lies between. It is none of these if the "
    f"two give under {SMALLEST_EFFECT} logits together, or less than the other spans do. The rule goes "
    "by position, and tokens after the subject may hold what they have read from it."
)
FIGURES = {  # by column of `spans`: a title, a unit and a caption
    "attention": ("The last token's attention", "share", "The prefix is any BOS and chat template."),
    "effect": ("Direct effect by source", "logits", "The bars sum to the head's direct effect."),
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Head(Result):
    """What one head reads and writes at the last token.

    Attributes:
        facts: One row per prompt. `top_tokens` are those whose logits the head's output raises most, and `rank` is
            the place among them of the `token` that is read. `attention_subject` is the share of its attention on
            the subject, and likewise for each other span. Its direct `effect` is the sum
            of `from_subject` and the like, which are left out if that sum would not be exact.
        tokens: For each of the first 24 prompts, the text of its tokens, or of the last 96.
        patterns: For each of those, [query, key]: the attention among them.
    """

    facts: pd.DataFrame
    tokens: tuple[tuple[str, ...], ...]
    patterns: tuple[Float[Tensor, "query key"], ...]

    @property
    def spans(self) -> pd.DataFrame:
        """By `span`: the mean `attention` on it and `effect` from it, with 95% intervals such as `effect_low`."""
        table = pd.DataFrame({"span": [span for span in SPANS if f"attention_{span}" in self.facts]})
        for name, prefix, bounds in (
            ("attention", "attention", OF_A_PROBABILITY),
            ("effect", "from", UNBOUNDED),
        ):
            values = self.facts.reindex(columns=[f"{prefix}_{span}" for span in table["span"]])
            mean = clustered_mean(values, fact_clusters(self.facts), bounds=bounds)
            if f"{prefix}_last" in self.facts:
                table = table.assign(**{name: mean.value, f"{name}_low": mean.low, f"{name}_high": mean.high})
        return table

    @property
    def kind(self) -> str | None:
        """Its kind by the rule on its page, after Chughtai et al. 2024: "subject", "relation", "mixed" or "other".

        It is None if a prompt has no subject, or the effect is not split by span.
        """
        if "from_subject" not in self.facts or (self.facts["subject"] == "").any():
            return None
        sizes = self.spans.set_index("span")["effect"].abs()
        subject, relation = sizes.pop("subject"), sizes.pop("relation")
        if subject + relation < max(SMALLEST_EFFECT, sizes.sum()):
            return "other"
        if subject > DOMINANCE * relation:
            return "subject"
        return "relation" if relation > DOMINANCE * subject else "mixed"

    def summary(self) -> dict[str, Any]:
        return {"kind": self.kind, "spans": self.spans}

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"facts": self.facts, "spans": self.spans}

    def page(self) -> Page:
        yield Lead(f"{describe_question(self.facts, self.settings)} {self._finding}")
        yield HEAD_NAMES
        if "from_subject" not in self.facts:
            yield Note(
                "The head gets no kind: on this model, with its edits, effects do not split exactly by token."
            )
        else:
            yield Note(
                RULE
                if self.kind
                else "A prompt has no subject, so all its words count as the relation, and the head gets no kind."
            )
        spans, of_head = self.spans, f"{self._name}: {describe_setting(self.settings)}"
        for name, (title, unit, caption) in FIGURES.items():
            if name in spans:
                yield Bars(
                    list(spans["span"]),
                    {"": spans[name]},
                    errors={"": (spans[f"{name}_low"], spans[f"{name}_high"])},
                    title=f"{title}, head {of_head}",
                    y_title=unit,
                    caption=caption + over_facts(len(self.facts)),
                )
        named_by = "subject" if self.facts["subject"].is_unique and self.facts["subject"].all() else "prompt"
        yield Table(
            self.facts[[named_by, "token", "rank", "effect", "top_tokens"]],
            caption="What the head writes: the top tokens of its output, unembedded alone, and the token's rank there.",
        )
        yield AttentionView(
            [
                Map(pattern, prompt, tokens, tokens)
                for pattern, prompt, tokens in zip(
                    self.patterns, self.facts["prompt"], self.tokens, strict=False
                )
            ],
            title=f"Attention of head {of_head}",
            caption="Each row shows where one token attends. Of a long prompt, only the end is drawn.",
        )

    def __repr__(self) -> str:
        return f"Head({counted(len(self.facts), 'prompt')}. {self._finding})"

    @property
    def _name(self) -> str:
        return "{}.{}".format(*self.settings["head"])

    @property
    def _finding(self) -> str:
        spans, ranks = self.spans["span"], self.facts["rank"]
        most = Peak.over(self.facts[[f"attention_{span}" for span in spans]], fact_clusters(self.facts))
        share = f"{most.value:.0%}" + (
            f" to {name_span(spans[most.place[0]])}" if most.is_near.sum() > 1 else ""
        )
        adds = "On average it adds" if len(ranks) > 1 else "It adds"
        kinds = {None: "", "other": " It is neither a subject, a relation nor a mixed head."}
        return (
            f"Head {self._name} attends most to {leaders(most, list(map(name_span, spans)))}: {share}. {adds} "
            f"{self.facts['effect'].mean():+.2f} to the logit of the {what_is_read(self.facts)}, which has the "
            f"{'median ' * (len(ranks) > 1)}rank {ranks.median():,g} in what it writes."
            f"{kinds.get(self.kind, f' By its effects, it is a {self.kind} head here.')}"
        )
