"""The text that a model's chat template makes of some turns, and where their parts stand in it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from relrecall.datasets.mentions import whole_word_spans
from relrecall.datasets.messages import Messages, checked_messages
from relrecall.errors import RelrecallError
from relrecall.extents import Extent, overlap
from relrecall.network.runner import Runner

Chat = bool | str | Messages
USER, ASSISTANT = "user", "assistant"
_STAND_IN = "\ue000{}\ue001"  # so that no template ever sees a user's text


class Piece(NamedTuple):
    text: str
    slot: str = ""  # the one that it fills


class Turn(NamedTuple):
    role: str
    pieces: list[Piece]


class Framed(NamedTuple):
    """A whole text for the model.

    Attributes:
        text: With any chat template.
        turns: In a chat, what each turn says. The rest is the template's.
        slots: By name, where each slot was filled.
        gap: What the template puts between `text` and an answer, if that would open the assistant's turn.
        awaits_reply: Whether the last turn is not the assistant's.
    """

    text: str
    turns: list[Extent]
    slots: dict[str, list[Extent]]
    gap: str | None = None
    awaits_reply: bool = False

    @property
    def prompt(self) -> Extent:
        """The prompt's characters, with those of a context that stands right before it."""
        start, end = self.slots["prompt"][-1]
        for first, last in self.slots.get("context", ()):
            is_in_one_turn = any(own <= first and end <= stop for own, stop in self._written)
            if is_in_one_turn and last <= start and not self.text[last:start].strip():
                return first, end
        return start, end

    def mentions(self, subject: str, beside: Iterable[Extent]) -> list[Extent]:
        """The subject's mentions beside some known ones. None lies in the template's own words, or in a context."""
        taken = [*beside, *self.slots.get("context", ())]
        mentions = [
            (start + first, start + last)
            for start, end in self._written
            for first, last in whole_word_spans(self.text[start:end], subject)
        ]
        return [mention for mention in mentions if not any(overlap(mention, other) for other in taken)]

    @property
    def _written(self) -> list[Extent]:
        return self.turns or [(0, len(self.text))]


def is_chat(prompt: object) -> bool:
    is_list = isinstance(prompt, list | tuple) and len(prompt) > 0
    return is_list and isinstance(prompt[0], Mapping) and "role" in prompt[0]  # type: ignore[index]


def roles_and_contents(messages: Any) -> list[tuple[str, str]]:
    checked = checked_messages(messages)
    return [(message["role"], unicodedata.normalize("NFC", message["content"])) for message in checked]


def as_plain_text(turns: Sequence[Turn]) -> Framed:
    return _joined([""] * len(turns), turns)._replace(turns=[])


def in_chat_template(runner: Runner, turns: Sequence[Turn]) -> Framed:
    """The text up to an answer in the assistant's turn.

    That turn is always rendered, as a template's generation prompt may lack a line break or a channel that stands
    before an answer, or may open a block of reasoning.
    """
    if not runner.tokenizer.source.chat_template:
        raise RelrecallError(f"{runner.name} has no chat template. Give a plain prompt, and leave chat out.")
    awaits_reply = turns[-1].role != ASSISTANT
    turns = [*turns, Turn(ASSISTANT, [])] if awaits_reply else turns
    stand_ins = [(turn.role, _STAND_IN.format(number)) for number, turn in enumerate(turns)]
    parts = re.split(_STAND_IN.format(r"(\d+)"), runner.tokenizer.render_chat(stand_ins) or "")
    if parts[1::2] != [str(number) for number in range(len(turns))]:
        roles = ", ".join(turn.role for turn in turns)
        raise RelrecallError(
            f"The chat template of {runner.name} does not take the turns {roles}. Use others."
        )
    scaffolds = parts[:-1:2]
    if turns[-1].pieces:
        *earlier, last = turns[-1].pieces  # a space at its end belongs to the answer's token
        opened = Turn(
            ASSISTANT, [*earlier, last._replace(text=last.text if last.slot else last.text.rstrip(" "))]
        )
        return _joined(scaffolds, [*turns[:-1], opened])
    framed, opening = _joined(scaffolds[:-1], turns[:-1]), scaffolds[-1].rstrip(" ")
    gap = scaffolds[-1][len(opening) :]  # a space belongs to the next word's token
    return framed._replace(text=framed.text + opening, gap=gap, awaits_reply=awaits_reply)


def _joined(scaffolds: Sequence[str], turns: Sequence[Turn]) -> Framed:
    text, extents, slots = "", [], defaultdict(list)
    for scaffold, turn in zip(scaffolds, turns, strict=True):
        text += scaffold
        start = len(text)
        for piece in turn.pieces:
            slots[piece.slot].append((len(text), len(text) + len(piece.text)))
            text += piece.text
        extents.append((start, len(text)))
    return Framed(text, extents, dict(slots))
