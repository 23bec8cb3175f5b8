"""Turns with slots, and the text that a model's chat template makes of them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from relrecall.datasets.messages import Messages, checked_messages
from relrecall.errors import RelrecallError
from relrecall.extents import Extent
from relrecall.models.runner import Runner

Chat = bool | str | Messages
USER, ASSISTANT = "user", "assistant"
_SLOT = re.compile(r"\{(\{\w+\})\}|\{(\w+)\}")  # doubled braces are only text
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


def is_chat(prompt: object) -> bool:
    is_list = isinstance(prompt, list | tuple) and len(prompt) > 0
    return is_list and isinstance(prompt[0], Mapping) and "role" in prompt[0]  # type: ignore[index]


def roles_and_contents(messages: Any) -> list[tuple[str, str]]:
    checked = checked_messages(messages)
    return [(message["role"], unicodedata.normalize("NFC", message["content"])) for message in checked]


def turns_of(chat: Chat) -> list[tuple[str, str]]:
    """The roles and contents that `chat=` stands for. Without a slot of its own, the prompt is the next turn."""
    if isinstance(chat, bool) or not chat:
        return [(USER, "{prompt}")]
    turns = roles_and_contents([{"role": USER, "content": chat}] if isinstance(chat, str) else chat)
    if "prompt" in slots_in(turns):
        return turns
    return [*turns, (ASSISTANT if turns[-1][0] == USER else USER, "{prompt}")]


def slots_in(turns: Sequence[tuple[str, str]]) -> list[str]:
    return [slot[2] for _, content in turns for slot in _SLOT.finditer(content) if slot[2]]


def filled(content: str, values: Mapping[str, str]) -> list[Piece]:
    """A turn's pieces. An empty value takes the blanks after it along, or at the turn's end those before it."""
    pieces: list[Piece] = []
    for place, text in enumerate(_SLOT.split(content)):
        if text and place % 3 == 2:
            pieces.append(Piece(values[text], text) if text in values else Piece(f"{{{text}}}"))
        elif text:
            pieces.append(Piece(text.lstrip() if pieces and not pieces[-1].text else text))
    while pieces and not pieces[-1].slot and not pieces[-1].text.strip():
        pieces.pop()
    if len(pieces) > 1 and not pieces[-1].text:
        pieces[-2] = pieces[-2]._replace(text=pieces[-2].text.rstrip())
    return [piece for piece in pieces if piece.text]


def with_context(turns: Sequence[Turn], context: str) -> list[Turn]:
    """The turns, with a passage at the start of the user's last, unless a slot has placed it."""
    if not context or any(piece.slot == "context" for turn in turns for piece in turn.pieces):
        return list(turns)
    own = max((place for place, turn in enumerate(turns) if turn.role == USER), default=0)
    opening = [Piece(context, "context"), Piece(" " if context[-1].strip() else "")]
    return [
        turn._replace(pieces=opening + turn.pieces) if place == own else turn
        for place, turn in enumerate(turns)
    ]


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
        return _joined(scaffolds, turns)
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
