"""What `dissect` returns, in words and figures. Every sentence is computed from its parts."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.flow.direct_effects.result import DirectEffects, describe_writers, direct_effect_blocks
from relrecall.flow.dissection.dependence import caveat, describe_swaps
from relrecall.flow.knockout.result import Knockout, costs, describe_costs, is_notable, knockout_curves
from relrecall.flow.lens.logit_lens_result import LogitLens, describe_emergence, rank_curves
from relrecall.flow.phrases import describe_question, guesses, what_is_followed
from relrecall.knowledge_scores.result import Knowledge, describe_said
from relrecall.plurals import counted
from relrecall.results.peaks import HEAD_NAMES, Peak
from relrecall.results.phrases import decimals
from relrecall.results.result import Page, Result
from relrecall.tracing.phrases import describe_at_subject
from relrecall.tracing.result import Trace, describe_strongest
from relrecall.tracing.severing import maps_of, severed_curves
from relrecall.tracing.studies.averages import ROLES
from relrecall.tracing.studies.known_result import (
    KnownFacts,
    describe_gated,
    describe_heads,
    traced_clusters,
)
from relrecall.views.blocks import Heading, Lead, Note

KNOWS, ENRICHED, TRAVELS, EMERGES, WRITES = QUESTIONS = (
    "Does the model know it?",
    "Where is the subject enriched?",
    "When do the relation and the subject reach the last token?",
    "When does the answer appear?",
    "Which heads write the answer, and from which tokens?",
)
ROUTES = ("relation", "subject")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Dissection(Result):
    """A fact's story, or a set's. Each part is a result of its own.

    Attributes:
        knowledge: Whether the model knows it. None for a prompt that is no plain text with a target in words. Where
            none was given, the model's own prediction stands as the object, and its row is marked `is_guess`.
        traces: By name, "resid", "mlp severed", "attn severed" and "head": a `Trace`, or for facts, `KnownFacts`.
        knockout: When the last token needs the relation and the subject.
        lens: When the answer can be read.
        direct_effects: Which heads write it, and from which tokens.
        left_out: Why each part that would not be exact on the model was left out. It is then None, or not in `traces`.
        swaps: For each `fact` and each `other` subject that was put in its prompt, the `probability` of the fact's own
            target. None if no other subject was at hand.
    """

    knowledge: Knowledge | None
    traces: dict[str, Trace | KnownFacts]
    knockout: Knockout | None
    lens: LogitLens
    direct_effects: DirectEffects | None
    left_out: dict[str, str] = field(default_factory=dict)
    swaps: pd.DataFrame | None = None

    @property
    def story(self) -> dict[str, str]:
        """Each question with its computed answer. A doubt that it is recall stands in every answer that it touches."""
        doubts = _doubts(self)
        return {
            question: f"{answer} {doubts.get(question, '')}".strip()
            for question, answer in _story(self).items()
        }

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
        return tables | ({} if self.swaps is None else {"swaps": self.swaps})

    def page(self) -> Page:
        return _page(self)

    def __repr__(self) -> str:
        lines = [f"Dissection({counted(len(self.lens.facts), 'prompt')})", *_story(self).values()]
        return "\n  ".join(filter(None, [*lines, _doubts(self)[WRITES]]))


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
        KNOWS: f"{_knows(parts)} {describe_swaps(parts.lens.facts, parts.swaps)}",
        ENRICHED: _enriched(parts) if "resid" in traces else missing("resid trace"),
        TRAVELS: _travels(parts.knockout) if parts.knockout else missing("knockout"),
        EMERGES: describe_emergence(parts.lens),
        WRITES: " ".join(filter(None, writes)),
    }


def _doubts(parts: Dissection) -> dict[str, str]:
    """By question. The trace's own answer has the gate already."""
    facts = parts.lens.facts
    later = caveat(facts, parts.traces.get("resid"), parts.swaps)
    return {ENRICHED: caveat(facts, None, parts.swaps)} | dict.fromkeys((TRAVELS, EMERGES, WRITES), later)


def _page(parts: Dissection) -> Page:
    answers, doubts, effects, traces = _story(parts), _doubts(parts), parts.direct_effects, parts.traces
    yield Lead(f"{describe_question(parts.lens.facts, parts.lens.settings)} {answers[KNOWS]}")
    figures: dict[str, list[Any]] = {
        ENRICHED: [*maps_of(traces["resid"]), *_severed_curves(parts)] if "resid" in traces else [],
        TRAVELS: [knockout_curves(parts.knockout)] if parts.knockout else [],
        EMERGES: [rank_curves(parts.lens)],
        WRITES: [
            *(direct_effect_blocks(effects) if effects else [HEAD_NAMES] * ("head" in traces)),
            *(maps_of(traces["head"]) if "head" in traces else ()),
        ],
    }
    said = set()
    for question, blocks in figures.items():
        yield Heading(question.replace("answer", what_is_followed(parts.lens.facts)))
        yield Lead(answers[question])
        if doubt := doubts[question]:
            yield Note("The warning above holds here too.") if doubt in said else Note(doubt, warning=True)
            said.add(doubt)
        yield from blocks


def _knows(parts: Dissection) -> str:
    facts = parts.lens.facts
    p_clean = parts.knockout.facts["p_clean"] if parts.knockout else facts["whole_probability"]
    first = None if parts.knowledge is None else parts.knowledge.prompts.query("paraphrase == 0")
    noun, is_guess = what_is_followed(facts), guesses(facts).to_numpy()
    if len(facts) > 1:
        assert first is not None
        text = f"The {noun}s' mean probability is {p_clean.mean():{decimals(p_clean.mean())}}."
        return text if is_guess.all() else f"{describe_said(first[~is_guess])} {text}"
    (fact,) = facts.itertuples()
    text = f"It gives that {noun} a probability of {p_clean[0]:{decimals(p_clean[0])}}"
    if is_guess.all():
        text += "."
    else:
        text += (
            ", and begins it as its top prediction."
            if fact.rank == 1
            else f", but predicts {fact.prediction!r}."
        )
    if first is not None and first["in_subject"].any():
        text += f" The {noun} stands in the subject's own text, so it may need no recall."
    elif first is not None and first["guessable"].any():
        text += f" The {noun} is among the top 10 with a pronoun for the subject, so it may need no recall."
    return text


def _enriched(parts: Dissection) -> str:
    whole, effects = parts.traces["resid"], _at_subject(parts)
    gate = whole.verdict if isinstance(whole, Trace) else describe_gated(whole)
    if not effects or (isinstance(whole, Trace) and whole.total_effect <= 0):
        return gate
    peak = Peak.over(effects["resid"], _clusters(whole))
    text = f"{gate} {describe_at_subject(peak)}"
    if not peak.is_clear:
        return text
    if isinstance(whole, Trace) and len(whole.subject_tokens) == 1:
        text += " The subject is one token, so in the first layers this merely undoes the noise."
    means, style = {name: values.mean(0) for name, values in effects.items()}, f"+{decimals(peak.value)}"
    if last := int(torch.nonzero(means["resid"] >= peak.value / 2).max()):
        early = {name: format(float(values[:last].mean()), style) for name, values in means.items()}
        text += (
            f" Layer {last} is the last with half of that or more. Below it, {early['resid']} comes back"
            f"{' on average' * (last > 1)}: {early['mlp severed']} with that token's later MLPs severed, and "
            f"{early['attn severed']} with its attention severed."
        )
    return text


def _travels(result: Knockout) -> str:
    sentences = [describe_costs(result, ROUTES)]
    peaks = costs(result)
    routes = {group: peaks[group].layers for group in ROUTES if group in peaks and is_notable(peaks[group])}
    if len(routes) == 2:
        early, late = sorted(routes, key=routes.__getitem__)
        sentences.append(
            f"So the {early} is needed most at earlier layers than the {late}."
            if routes[early][-1] < routes[late][0]
            else "Those layers give no order."
        )
    if not result.settings["bos"] and not result.settings.get("chat"):
        sentences.append(
            "Without a BOS the first token is also where attention rests, so blocking it does harm of its own."
        )
    if "attention_layers" in result.settings:
        sentences.append("Both can also pass through the layers without attention, which are not blocked.")
    return " ".join(sentences)


def _best_restored_head(result: Trace | KnownFacts) -> str:
    return describe_strongest(result) if isinstance(result, Trace) else describe_heads(result)


def _clusters(result: Trace | KnownFacts) -> list[Any]:
    return [] if isinstance(result, Trace) else traced_clusters(result)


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
    names = ("resid", "mlp severed", "attn severed")
    return severed_curves({name.replace("resid", "nothing severed"): parts.traces[name] for name in names})
