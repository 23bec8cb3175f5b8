"""From `chat=`, a prompt and a fact's words to turns, with their slots filled."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

import regex

from relrecall.datasets.messages import Messages
from relrecall.errors import RelrecallError, warn
from relrecall.questions.chats import ASSISTANT, USER, Chat, Piece, Turn, is_chat, roles_and_contents

FACT_SLOTS = ("context", "subject", "relation", "object", "rival")
_SLOT = re.compile(r"\{(\{\w+\})\}|\{(\w+)\}")  # doubled braces are only text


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
    """A turn's pieces. An empty slot takes with it the blanks around it, and a label such as "Passage:"."""
    for name in (name for name, value in values.items() if not value and f"{{{name}}}" in content):
        slot = rf"(^[\w ]+:\s*)?(?<!\{{)\{{{name}\}}\s*"
        content = re.sub(slot, "", content, flags=re.MULTILINE).rstrip()
    pieces = []
    for place, text in enumerate(_SLOT.split(content)):
        if text and place % 3 == 2:
            pieces.append(Piece(values[text], text) if text in values else Piece(f"{{{text}}}"))
        elif text:
            pieces.append(Piece(text))
    return pieces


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


def clean_prompt(prompt: object) -> str:
    """The text with its accents composed, and without a trailing space."""
    if not isinstance(prompt, str):
        raise RelrecallError(
            f"A prompt is a text, or a list of messages with a role and a content; not a {type(prompt).__name__}."
        )
    text = unicodedata.normalize("NFC", prompt)
    trimmed = regex.sub(r"(?r)[\p{Zs}\t]+\Z", "", text)
    if trimmed != text:
        warn("The prompt's trailing space was removed: it belongs to the next word's token.")
    return trimmed


def typed(prompt: str | Messages, values: Mapping[str, str]) -> str | Messages:
    """A typed prompt, with its subject's slots filled."""

    def with_subject(text: str) -> str:
        for name in slots_in([("", text)]):
            if name in FACT_SLOTS and name not in values:
                raise RelrecallError(_unfilled(name, f"the prompt {text!r:.80}"))
        pattern = rf"\{{(\{{(?:{'|'.join(FACT_SLOTS)})\}})\}}|\{{subject\}}"
        return re.sub(pattern, lambda slot: slot[1] or values["subject"], text)

    if not is_chat(prompt):
        return with_subject(str(prompt))
    return [{"role": role, "content": with_subject(content)} for role, content in roles_and_contents(prompt)]


def chat_turns(chat: Chat, values: Mapping[str, str]) -> list[Turn]:
    """The turns that `chat=` stands for, with every slot filled."""
    turns = turns_of(chat)
    if unfilled := [name for name in slots_in(turns) if name not in values]:
        raise RelrecallError(_unfilled(unfilled[0], "the chat"))
    return [Turn(role, filled(content, values)) for role, content in turns]


def own_turns(messages: Messages, context: str | None) -> list[Turn]:
    """The turns of a prompt that is a chat. All their words are the prompt's, but for a fact's context."""

    def pieces(content: str) -> list[Piece]:
        has_slot = context is not None and "{context}" in content
        own = filled(content, {"context": context or ""}) if has_slot else [Piece(content)]
        return [Piece(piece.text, piece.slot or "prompt") for piece in own if piece.text]

    *earlier, (role, last) = roles_and_contents(messages)
    turns = [Turn(role, pieces(content)) for role, content in [*earlier, (role, clean_prompt(last))]]
    if not any(turn.pieces for turn in turns):
        raise RelrecallError("A prompt is empty. Give some text.")
    return turns


def _unfilled(name: str, where: str) -> str:
    fix = (
        f"The slots are {{prompt}}, a fact's {', '.join(f'{{{slot}}}' for slot in FACT_SLOTS)}, and its spans"
    )
    if name in FACT_SLOTS:
        fix = f"Ask facts that have their {name}" + ", or give an analysis subject=" * (name == "subject")
    return f"Nothing fills {{{name}}} in {where}. {fix}. For the braces themselves, write {{{{{name}}}}}."
