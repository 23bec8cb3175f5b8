"""Every way of following a fact, in one call."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from relrecall.datasets.fact_sources import as_facts
from relrecall.datasets.facts import Fact, with_one_object
from relrecall.datasets.mentions import whole_word_spans
from relrecall.datasets.templates import spaced
from relrecall.errors import RelrecallError
from relrecall.flow.direct import DirectEffects, direct_effects
from relrecall.flow.knockout import Knockout, knockout
from relrecall.flow.logit_lens import LogitLens, logit_lens
from relrecall.flow.questions import Target, is_prompt
from relrecall.flow.story import TRACES, Parts, story, story_page
from relrecall.knowledge_scores.knowledge import Knowledge, knowledge
from relrecall.models.load import load_model
from relrecall.models.model import runner_of
from relrecall.questions.framing import Occurrence
from relrecall.questions.query import clean_prompt
from relrecall.results.result import Page, Result
from relrecall.tracing.gate import THRESHOLD
from relrecall.tracing.result import Trace
from relrecall.tracing.studies.known import KnownFacts, trace_facts
from relrecall.tracing.trace import trace


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Dissection(Result):
    """A fact's story, or a set's. Each part is a result of its own.

    Attributes:
        knowledge: Whether the model knows it. None for a prompt that is no plain text with a target in words.
        traces: By name, "resid", "mlp severed", "attn severed" and "head": a `Trace`, or for facts, `KnownFacts`.
        knockout: When the last token needs the relation and the subject.
        lens: When the answer can be read.
        direct_effects: Which heads write it, and from which tokens.
    """

    knowledge: Knowledge | None
    traces: dict[str, Trace | KnownFacts]
    knockout: Knockout
    lens: LogitLens
    direct_effects: DirectEffects

    @property
    def story(self) -> dict[str, str]:
        """Each question with its computed answer."""
        return story(self._parts)

    def summary(self) -> dict[str, Any]:
        return {"story": self.story}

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
        return story_page(self._parts)

    def __repr__(self) -> str:
        return "\n".join(
            [
                f"Dissection({len(self.lens.facts)} prompt(s))",
                *(f"  {answer}" for answer in self.story.values()),
            ]
        )

    @property
    def _parts(self) -> Parts:
        return Parts(self.knowledge, self.traces, self.knockout, self.lens, self.direct_effects)


def dissect(
    model: Any,
    prompt: Any,
    *,
    subject: str | None = None,
    target: Target = None,
    window: int | None = None,
    samples: int = 10,
    seed: int = 1,
    threshold: float = THRESHOLD,
    bos: bool | None = True,
    chat: bool | str = False,
    occurrence: Occurrence = None,
    cache: bool = True,
    client: Any = None,
) -> Dissection:
    """Tell a fact's story: is it known, where is the subject enriched, when does it travel, and who writes it?

    Args:
        model: A `Model`, or anything that `load_model` takes.
        prompt: One prompt, as a text or a chat's messages; or `Facts`, or anything that `load_facts` takes.
        subject: For one prompt: its subject, as it stands there.
        target: For one prompt: the answer, as text or token ids. By default the model's top prediction.
        window: How many layers a knockout blocks at once.
        samples: How many draws of noise the traces average over.
        seed: The seed of that noise.
        threshold: The total effect that counts as recall. Of a set, only the facts that reach it are traced.
        bos: True puts a BOS first if the tokenizer has one, False leaves it out, and None follows the tokenizer.
        chat: As in `trace`.
        occurrence: As in `trace`.
        cache: Keep finished work, and reuse what was kept.
        client: A Dask client, to spread the facts over its workers.
    """
    model = load_model(model)
    framing: dict[str, Any] = {"bos": bos, "chat": chat, "occurrence": occurrence}
    running: dict[str, Any] = {"cache": cache, "client": client}
    noise: dict[str, Any] = {"samples": samples, "seed": seed, "threshold": threshold}
    if is_one := is_prompt(prompt, subject):
        if subject is None:
            raise RelrecallError("Give subject=, as it stands in the prompt.")
    else:
        prompt = with_one_object(as_facts(prompt))

    # The quick parts come first, so that what is refused is refused early.
    asked: dict[str, Any] = {"subject": subject, "target": target} | framing | running
    effects = direct_effects(model, prompt, by_source=runner_of(model).holds("tokens"), **asked)
    knocked_out, lens = knockout(model, prompt, window=window, **asked), logit_lens(model, prompt, **asked)
    traces: dict[str, Trace | KnownFacts] = {}
    for name, (kind, options) in TRACES.items():
        if is_one:
            traces[name] = trace(
                model, prompt, subject=subject, target=target, kind=kind, **options, **framing, **noise
            )
        else:
            traces[name] = trace_facts(model, prompt, kinds=[kind], **options, **framing, **noise, **running)
    facts = _as_fact(prompt, subject, target, occurrence, lens) if is_one else prompt
    return Dissection(
        settings=knocked_out.settings | noise,
        knowledge=None if facts is None else knowledge(model, facts, bos=bos, chat=chat, **running),
        traces=traces,
        knockout=knocked_out,
        lens=lens,
        direct_effects=effects,
    )


def _as_fact(
    prompt: Any, subject: str | None, target: Target, occurrence: Occurrence, lens: LogitLens
) -> list[Fact] | None:
    """None unless a fact would be asked in the very same tokens."""
    answer = lens.facts["target"][0]
    if not isinstance(prompt, str) or subject is None or not answer.strip():
        return None
    text = clean_prompt(prompt)
    mentions = whole_word_spans(text, subject)
    is_same_answer = isinstance(target, str) or spaced(lens.facts["prompt"][0], answer.strip()) == answer
    if not is_same_answer or len(mentions) != 1 or occurrence not in (None, 1, "all"):
        return None
    return [Fact(subject, answer.strip(), "", text, mentions[0][0])]
