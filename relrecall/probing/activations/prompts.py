"""Examples laid out as prompts, and cut at the position that is read."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from relrecall.datasets.examples import Example
from relrecall.datasets.templates import spaced
from relrecall.errors import RelrecallError, require_bos, require_choice
from relrecall.extents import Extent, overlap
from relrecall.network.running.passes import Path
from relrecall.network.running.tokenizer import AS_WRITTEN, Bos, Encoding, Tokenizer
from relrecall.options.probing import WordingOptions
from relrecall.questions.framing import bos_token
from relrecall.questions.question import Question
from relrecall.questions.targets import read_tokens
from relrecall.runs.cache import content_key

Position = Literal["before-object", "subject", "last"]
POSITIONS = ("before-object", "subject", "last")
FILL_IN = WordingOptions.layout
SYSTEM = "You are a helpful assistant."
USER = "Fill in the blanks in the following text:\n\n{}\n\nProvide only the completed text as your answer."
WITHOUT_CHAT_TEMPLATE = "System: {system}\n\nUser: {user}\n\nAssistant: {assistant}"
BLANK = "[_]"
_MASKED, _ANSWER = "\ue000", "\ue001"  # stand-ins, so that no template ever sees a user's text
_SLOT = re.compile(r"\{(text|masked|subject)\}")


@dataclass(frozen=True)
class Wording:
    """What surrounds a sentence, and where it is read."""

    layout: str = FILL_IN
    position: Position = "before-object"
    bos: Bos = None

    def __post_init__(self) -> None:
        require_choice("position", self.position, POSITIONS)
        require_bos(self.bos)
        if self.layout in (FILL_IN, "plain"):
            return
        slots = re.findall(r"\{(\w*)\}", self.layout) if isinstance(self.layout, str) else []
        if not slots or not all(_SLOT.fullmatch(f"{{{slot}}}") for slot in slots) or slots.count("text") > 1:
            raise RelrecallError(
                f"layout={self.layout!r:.80} is not known. Choose '{FILL_IN}' or 'plain', or write your own with "
                "{text} (once), {masked} or {subject}, as in 'Complete: {masked}\\n{text}'."
            )

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Wording":
        """The wording that a result records, for its page to describe."""
        return cls(settings["layout"], settings["position"], settings["bos"])

    def pinned(self, tokenizer: Tokenizer) -> "Wording":
        """With the BOS by name, so that what is saved keeps its token."""
        ids = Prompter(tokenizer, self).scaffold_ids
        if self.bos == AS_WRITTEN:  # which is what the tokenizer does, unless that adds a BOS to the template
            usual = replace(self, bos=None)
            return usual if Prompter(tokenizer, usual).scaffold_ids == ids else replace(self, bos=False)
        if not self.bos:
            return self
        return replace(self, bos=bos_token(tokenizer, ids[: tokenizer.bos_length(ids, self.bos)]) or True)

    @property
    def settings(self) -> dict[str, Any]:
        token = {"bos_token": self.bos if isinstance(self.bos, str) else None} if self.bos else {}
        return {"layout": self.layout, "position": self.position, "bos": self.bos and True} | token

    def __str__(self) -> str:
        layout = (
            f"the {self.layout} layout"
            if self.layout in (FILL_IN, "plain")
            else f"the layout {self.layout!r}"
        )
        place = {"subject": "at the subject's last token", "last": "at the last token"}
        bos = {True: ", with BOS", False: ", without BOS", None: ""}[self.settings["bos"]]
        return f"{layout}{bos}, read {place.get(self.position, 'before the object')}"


@dataclass(frozen=True)
class ProbePrompt:
    """One example as the model gets it.

    Attributes:
        token_ids: The tokens up to the position that is read, which is the last.
        object_ids: The object's tokens, if they follow. `extract` never runs them.
        subject_position: The subject's last token so far, in the sentence; None if it has not come yet.
        blocked: Tokens that no other may attend to.
        prefix: The tokens of the layout and of any BOS, before the last.
        relation: The sentence's tokens before the last, but for the subject's.
        subject: The tokens that spell the subject, and not those of its blank.
    """

    token_ids: tuple[int, ...]
    object_ids: tuple[int, ...]
    subject_position: int | None
    blocked: tuple[int, ...] = ()
    prefix: tuple[int, ...] = ()
    relation: tuple[int, ...] = ()
    subject: tuple[int, ...] = ()

    @property
    def key(self) -> str:
        """Prompts with one key have the same activations."""
        return content_key(self.token_ids, self.subject_position, self.blocked, dict(self.path.spans))

    @property
    def path(self) -> Path:
        return Path(
            self.token_ids, spans={"prefix": self.prefix, "subject": self.subject, "relation": self.relation}
        )


THE_PAPERS = Wording()


class _LaidOut(NamedTuple):
    """An example's whole text, and where its parts stand in it."""

    encoding: Encoding
    spans: dict[
        str, list[Extent]
    ]  # by role: "text", and the "subject" and "object" that are shown or blanked
    subjects: list[Extent]  # the mentions that may be read
    object: Extent
    end: int  # before an object that the layout has no place for

    @property
    def spelt_subjects(self) -> list[Extent]:
        """The subject's mentions that are not blanked."""
        return [span for span in self.spans["subject"] if self.encoding.text[slice(*span)] not in (BLANK, "")]


class Prompter:
    """Lays examples out. The fill-in-the-blanks layout is in the chat template as it stands now."""

    def __init__(self, tokenizer: Tokenizer, wording: Wording = THE_PAPERS) -> None:
        self.tokenizer, self.wording = tokenizer, wording
        if wording.layout == FILL_IN:
            turns = {"system": SYSTEM, "user": USER.format(_MASKED), "assistant": _ANSWER}
            chat = tokenizer.chat(**turns) or WITHOUT_CHAT_TEMPLATE.format(**turns)
            opening, middle = chat.split(_ANSWER)[0].split(_MASKED)
            pieces = [opening, "masked", middle, "text", ""]
        else:
            pieces = _SLOT.split("{text}" if wording.layout == "plain" else wording.layout)
        self._scaffold, self._slots = pieces[::2], pieces[1::2]

    @property
    def scaffold_ids(self) -> tuple[int, ...]:
        """The tokens around the sentences. They change if the template does."""
        return self.tokenizer.encode(BLANK.join(self._scaffold), bos=self.wording.bos).ids

    def prompt(self, example: Example) -> ProbePrompt:
        laid_out = self._lay_out(example)
        encoding, length = laid_out.encoding, self._length(laid_out, example)
        self.tokenizer.require_fit(length, example.text)
        object_start, object_end = encoding.covering(laid_out.object)
        is_before_object = self.wording.position == "before-object"
        seen = [span for span in laid_out.subjects if encoding.covering(span)[0] < length]
        if is_before_object:
            seen = [span for span in laid_out.subjects if span < laid_out.object]
        # Without a space between them, one token can hold both the subject's end and the object's start.
        subject_position = min(encoding.covering(seen[-1])[1], length) - 1 if seen else None
        object_ids = encoding.ids[object_start:object_end] if is_before_object else ()
        written = {place for span in laid_out.spans["text"] for place in _tokens_in(encoding, span)}
        spelt = laid_out.spelt_subjects
        subject = tuple(
            sorted({place for span in spelt for place in range(*encoding.covering(span)) if place < length})
        )
        prefix = tuple(place for place in range(length - 1) if place not in written)
        relation = tuple(place for place in range(length - 1) if place in written and place not in subject)
        return ProbePrompt(
            encoding.ids[:length],
            object_ids,
            subject_position,
            prefix=prefix,
            relation=relation,
            subject=subject,
        )

    def whole(self, example: Example) -> tuple[int, ...]:
        """The tokens of the whole text, of which a prompt's are the first."""
        return self._lay_out(example).encoding.ids[: self.tokenizer.max_tokens]

    def question(self, example: Example) -> Question:
        """The prompt, with its object as its target."""
        laid_out, prompt = self._lay_out(example), self.prompt(example)
        encoding, length = laid_out.encoding, len(prompt.token_ids)
        self.tokenizer.require_fit(length + len(prompt.object_ids) - 1, example.text)
        return Question(
            Encoding(encoding.text, prompt.token_ids, encoding.offsets[:length]),
            mentions=tuple(span for span in laid_out.spelt_subjects if encoding.covering(span)[0] < length),
            subject_tokens=prompt.subject,
            prefix=prompt.prefix,
            target=prompt.object_ids,
            read=read_tokens(self.tokenizer, prompt.object_ids),
        )

    def describe(self, example: Example) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Each run token's text, and its role: scaffold, text, subject or object (or its blank)."""
        laid_out = self._lay_out(example)
        length = self._length(laid_out, example)

        def role_of(token: Extent) -> str:
            for role in ("object", "subject", "text"):
                if any(overlap(token, span) for span in laid_out.spans[role]):
                    return role
            return "scaffold"

        roles = tuple(map(role_of, laid_out.encoding.offsets[:length]))
        return self.tokenizer.pieces(laid_out.encoding)[:length], roles

    def _length(self, laid_out: _LaidOut, example: Example) -> int:
        """How many tokens are run."""
        encoding = laid_out.encoding
        if self.wording.position == "last":
            return sum(start < laid_out.end for start, _ in encoding.offsets)
        if self.wording.position == "subject":
            if not laid_out.subjects:
                raise RelrecallError("This layout never shows the subject. Add {subject} or {text} to it.")
            earlier = [span for span in laid_out.subjects if span < laid_out.object]
            return encoding.covering(earlier[-1] if earlier else laid_out.subjects[0])[1]
        object_start, _ = encoding.covering(laid_out.object)
        if object_start == 0:
            raise RelrecallError(
                f"No token precedes the object in {example.text[:60]!r}. Load the examples with "
                "order='subject-first'."
            )
        return object_start

    def _lay_out(self, example: Example) -> _LaidOut:
        text = self._scaffold[0]
        spans: dict[str, list[Extent]] = defaultdict(list)
        shown: dict[str, dict[str, list[Extent]]] = {}
        for slot, scaffold in zip(self._slots, self._scaffold[1:], strict=True):
            filling, mentions = _filling(slot, example)
            shown[slot] = {
                role: [(len(text) + a, len(text) + b) for a, b in found] for role, found in mentions.items()
            }
            for role, found in shown[slot].items():
                spans[role] += found
            spans["text"].append((len(text), len(text + filling)))
            text += filling + scaffold
        end = len(text)
        if "text" in shown:
            subjects, object_ = shown["text"]["subject"], shown["text"]["object"][0]
        else:  # the object is the answer to the layout
            text += spaced(text, example.object)
            subjects, object_ = (
                shown.get("subject", {}).get("subject", []),
                (len(text) - len(example.object), len(text)),
            )
        encoding = self.tokenizer.encode(text, [*spans["text"], object_], self.wording.bos)
        return _LaidOut(encoding, spans, subjects, object_, end)


def _tokens_in(encoding: Encoding, span: Extent) -> list[int]:
    return [place for place, token in enumerate(encoding.offsets) if overlap(token, span)]


def _filling(slot: str, example: Example) -> tuple[str, dict[str, list[Extent]]]:
    """A slot's text, and its mentions by role."""
    if slot == "subject":
        return example.subject, {"subject": [(0, len(example.subject))]}
    if slot == "text":
        return example.text, {"subject": list(example.subject_spans), "object": list(example.object_spans)}
    mentions = [(span, "subject") for span in example.subject_spans]
    mentions += [(span, "object") for span in example.object_spans]
    spans: dict[str, list[Extent]] = {"subject": [], "object": []}
    text, copied = "", 0
    for (start, end), role in sorted(mentions):
        text += example.text[copied:start]
        if role == "subject" and example.order == "object-first":  # a subject after its object stays visible
            shown = example.text[max(start, copied) : end]
        else:
            shown = BLANK if start >= copied else ""  # overlapping mentions share a blank
        spans[role].append((len(text), len(text + shown)))
        text += shown
        copied = max(copied, end)
    return text + example.text[copied:], spans
