"""What `dissect` returns, in words and figures. Every sentence is computed from its parts."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.flow.direct_result import DirectEffects, describe_writers, direct_effect_blocks
from relrecall.flow.knockout_result import Knockout, knockout_curves
from relrecall.flow.logit_lens_result import LogitLens, describe_emergence, rank_curves
from relrecall.flow.phrases import describe_question, over_facts
from relrecall.knowledge_scores.result import Knowledge
from relrecall.plurals import counted
from relrecall.results.intervals import fact_clusters, mean_over_first_axis
from relrecall.results.phrases import describe_framing, share_of
from relrecall.results.result import Page, Result
from relrecall.tracing.result import Trace, effect_maps
from relrecall.tracing.studies.averages import ROLES
from relrecall.tracing.studies.known_result import KnownFacts, mean_maps
from relrecall.views.blocks import Curves, Heading, HeatMaps, Lead, Note

KNOWS, ENRICHED, TRAVELS, EMERGES, WRITES = QUESTIONS = (
    "Does the model know it?",
    "Where is the subject enriched?",
    "When do the relation and the subject reach the last token?",
    "When does the answer appear?",
    "Which heads write the answer, and from which tokens?",
)
NOTABLE_FALL = -0.1  # a knockout that costs less is not called a route


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Dissection(Result):
    """A fact's story, or a set's. Each part is a result of its own.

    Attributes:
        knowledge: Whether the model knows it. None for a prompt that is no plain text with a target in words.
        traces: By name, "resid", "mlp severed", "attn severed" and "head": a `Trace`, or for facts, `KnownFacts`.
        knockout: When the last token needs the relation and the subject.
        lens: When the answer can be read.
        direct_effects: Which heads write it, and from which tokens.
        left_out: Why each part that would not be exact on the model was left out. It is then None, or not in `traces`.
    """

    knowledge: Knowledge | None
    traces: dict[str, Trace | KnownFacts]
    knockout: Knockout | None
    lens: LogitLens
    direct_effects: DirectEffects | None
    left_out: dict[str, str] = field(default_factory=dict)

    @property
    def story(self) -> dict[str, str]:
        """Each question with its computed answer."""
        return _story(self)

    def summary(self) -> dict[str, Any]:
        return {"story": self.story} | ({"left_out": self.left_out} if self.left_out else {})

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {"story": pd.DataFrame(self.story.items(), columns=["question", "answer"])}
        parts = {
            "knowledge": self.knowledge,
            "knockout": self.knockout,
            "lens": self.lens,
            "direct": self.direct_effects,
        }
        parts_and_traces: dict[str, Result | None] = {
            **parts,
            **{f"{name} trace": part for name, part in self.traces.items()},
        }
        for name, part in parts_and_traces.items():
            if part is not None:
                tables |= {f"{name}_{key}".replace(" ", "_"): table for key, table in part.tables().items()}
        return tables

    def page(self) -> Page:
        return _page(self)

    def __repr__(self) -> str:
        return "\n".join(
            [
                f"Dissection({counted(len(self.lens.facts), 'prompt')})",
                *(f"  {answer}" for answer in self.story.values()),
            ]
        )


def _story(parts: Dissection) -> dict[str, str]:
    def missing(name: str) -> str:
        return f"Left out: {name}. {parts.left_out[name]}"

    effects, traces = parts.direct_effects, parts.traces
    writes = [
        describe_writers(effects) if effects else missing("direct effects"),
        missing("direct effects by source") if "direct effects by source" in parts.left_out else "",
        _best_restored_head(traces["head"]) if "head" in traces else missing("head trace"),
    ]
    return {
        KNOWS: _knows(parts),
        ENRICHED: _enriched(parts) if "resid" in traces else missing("resid trace"),
        TRAVELS: _travels(parts.knockout) if parts.knockout else missing("knockout"),
        EMERGES: describe_emergence(parts.lens),
        WRITES: " ".join(filter(None, writes)),
    }


def _page(parts: Dissection) -> Page:
    answers, effects, traces = parts.story, parts.direct_effects, parts.traces
    yield Lead(f"{describe_question(parts.lens.facts, parts.lens.settings)} {answers[KNOWS]}")
    figures: dict[str, list[Any]] = {
        ENRICHED: [*_heat_maps(traces["resid"]), *_severed_curves(parts)] if "resid" in traces else [],
        TRAVELS: [knockout_curves(parts.knockout)] if parts.knockout else [],
        EMERGES: [rank_curves(parts.lens)],
        WRITES: [
            *(direct_effect_blocks(effects) if effects else ()),
            *(_heat_maps(traces["head"]) if "head" in traces else ()),
        ],
    }
    for question, blocks in figures.items():
        yield Heading(question)
        yield Lead(answers[question])
        yield from blocks


def _knows(parts: Dissection) -> str:
    facts = parts.lens.facts
    p_clean = parts.knockout.facts["p_clean"] if parts.knockout else facts["whole_probability"]
    first = None if parts.knowledge is None else parts.knowledge.prompts.query("paraphrase == 0")
    if len(facts) > 1:
        assert first is not None
        flagged = (first["is_top"] & (first["in_subject"] | first["guessable"])).sum()
        return (
            f"It says the object for {share_of(first['is_top'].sum(), len(first))}, and {flagged:,} of those answers "
            f"may need no recall. The objects' mean probability is {p_clean.mean():.3f}."
        )
    (fact,) = facts.itertuples()
    text = f"It gives that answer a probability of {p_clean[0]:.3g}"
    text += (
        ", and begins it as its top prediction." if fact.rank == 1 else f", but predicts {fact.prediction!r}."
    )
    if first is not None and first["in_subject"].any():
        text += " The answer stands in the subject's own text, so it may need no recall."
    elif first is not None and first["guessable"].any():
        text += " The answer is among the top 10 with a pronoun for the subject, so it may be a guess."
    return text


def _enriched(parts: Dissection) -> str:
    whole, effects = parts.traces["resid"], _at_subject(parts)
    if isinstance(whole, Trace):
        gate, passes = whole.verdict, whole.recalled
    else:
        passes = bool(whole.facts["traced"].any())
        gate = f"The total effect reaches the threshold for {share_of(whole.facts['traced'].sum(), len(whole.facts))}."
    if not passes:
        return gate
    means = {name: values.mean(0) for name, values in effects.items()}
    peak = int(means["resid"].argmax())
    if means["resid"][peak] <= 0:
        return f"{gate} Restoring the subject's last token alone brings nothing back."
    last = int(torch.nonzero(means["resid"] >= means["resid"][peak] / 2).max())
    text = (
        f"{gate} Restoring the subject's last token brings most back at layer {peak} ({means['resid'][peak]:+.3f}), "
        f"and half of that or more as late as layer {last}."
    )
    if isinstance(whole, Trace) and len(whole.subject_tokens) == 1:
        text += " The subject is one token, so in the first layers this merely undoes the noise."
    if last:
        early = {name: float(values[:last].mean()) for name, values in means.items()}
        text += (
            f" Below layer {last} it brings back {early['resid']:+.3f} on average: {early['mlp severed']:+.3f} with "
            f"that token's later MLPs severed, and {early['attn severed']:+.3f} with its attention severed."
        )
    return text


def _travels(result: Knockout) -> str:
    strongest = result.strongest.set_index("group")
    routes, sentences = {}, []
    for group in ("relation", "subject"):
        if group not in strongest.index:
            sentences.append(f"No token before the last belongs to the {group}.")
        elif (change := strongest.loc[group, "change"]) > NOTABLE_FALL:
            sentences.append(
                f"No window needs the {group} much: blocking it costs at most {max(0, -change):.0%} of the probability."
            )
        else:
            routes[group] = strongest.loc[group, "layer"]
            sentences.append(f"Blocking the {group} costs most around layer {routes[group]} ({change:+.0%}).")
    if len(set(routes.values())) == 2:
        sentences.append(f"So the {min(routes, key=routes.__getitem__)} arrives first.")
    if not result.settings["bos"] and not result.settings.get("chat"):
        sentences.append(
            "Without a BOS the first token is also where attention rests, so blocking it does harm of its own."
        )
    if "attention_layers" in result.settings:
        sentences.append("Both can also pass through the layers without attention, which are not blocked.")
    return " ".join(sentences)


def _best_restored_head(result: Trace | KnownFacts) -> str:
    heads = result.to_frame() if isinstance(result, Trace) else result.heads
    if heads is None or (isinstance(result, Trace) and not result.recalled):
        return ""
    (best,) = heads.nlargest(1, "indirect_effect").itertuples()
    return f"Restored alone under noise, head {best.layer}.{best.head} brings most back ({best.indirect_effect:+.3f})."


def _at_subject(parts: Dissection) -> dict[str, Float[Tensor, "fact layer"]]:
    """The effect of restoring the last subject token's residual, with and without severing."""
    effects = {}
    for name in ("resid", "mlp severed", "attn severed"):
        result = parts.traces[name]
        if isinstance(result, Trace):
            effects[name] = result.indirect_effect[[result.rows.index(result.subject_tokens[-1])]]
        elif result.effects:
            effects[name] = result.effects["noise", "resid"][:, ROLES.index("last subject token")]
    return effects


def _severed_curves(parts: Dissection) -> Page:
    effects = _at_subject(parts)
    if not effects:
        yield Note("No fact passed the threshold, so none was traced.", warning=True)
        return
    names = [name.replace("resid", "nothing severed") for name in effects]
    whole = parts.traces["resid"]
    clusters = [] if isinstance(whole, Trace) else fact_clusters(whole.facts[whole.facts["traced"]])
    table = mean_over_first_axis(
        torch.stack(list(effects.values()), 1), "effect", clusters=clusters, trace=names, layer=None
    )
    yield Curves(
        table,
        x="layer",
        y="effect",
        by="trace",
        title=f"Restoring the subject's last token, {describe_framing(parts.lens.settings)}",
        y_title="indirect effect (probability)",
        caption=(
            "Where a severed curve lies below the other, the restored state needs that token's later MLPs, or its "
            f"attention, to act.{over_facts(len(effects['resid']))}"
        ),
    )


def _heat_maps(result: Trace | KnownFacts) -> list[HeatMaps]:
    return [effect_maps([result])] if isinstance(result, Trace) else list(mean_maps(result))
