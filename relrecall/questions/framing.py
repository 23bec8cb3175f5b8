"""How a prompt is put to the model: with or without a BOS, as it is or as a chat, and which mentions count."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from relrecall.datasets.mentions import find_mentions, whole_word_spans
from relrecall.errors import RelrecallError, require_bos, require_count, require_text
from relrecall.extents import Extent, overlap
from relrecall.models.runner import Runner
from relrecall.questions.query import Query, clean_prompt, make_query

Prompt = str | Sequence[Mapping[str, str]]  # a text, or a chat's messages
Occurrence = int | Literal["all"] | None
_STAND_IN = "\ue000{}\ue001"  # so that no template ever sees a user's text


class _Framed(NamedTuple):
    text: str
    parts: list[Extent]  # what the user wrote. The prompt itself is the last.
    is_chat: bool


@dataclass(frozen=True)
class Framing:
    bos: bool | None
    chat: bool | str = False
    occurrence: Occurrence = None

    def __post_init__(self) -> None:
        require_bos(self.bos)
        if not isinstance(self.chat, bool | str):
            raise RelrecallError(
                "chat must be True, for the prompt as the user's turn, or the text of a user's turn to which the "
                f"prompt opens the answer; not {self.chat!r:.60}."
            )
        if self.occurrence not in (None, "all"):
            require_count(occurrence=self.occurrence)

    def query(self, runner: Runner, prompt: Prompt, subject: str | None) -> Query:
        """For a typed prompt. Without a `subject`, the query has none."""
        framed = self._framed(runner, prompt if _is_chat(prompt) else clean_prompt(prompt))
        if subject is None:
            return self._query(runner, framed, [])
        require_text(subject=subject)
        subject = unicodedata.normalize("NFC", subject)
        mentions = _mentions(framed, subject) if subject.strip() else []
        if not mentions:
            try:
                find_mentions(framed.text[slice(*framed.parts[-1])], subject, "subject")
            except RelrecallError as error:
                raise RelrecallError(f"Cannot locate the subject: {error}") from None
        if self.occurrence == "all" or (self.occurrence is None and len(mentions) == 1):
            return self._query(runner, framed, mentions)
        if self.occurrence is None or self.occurrence > len(mentions):
            raise RelrecallError(
                f"{subject!r} occurs {len(mentions)} time(s) in the prompt. Pass occurrence= from 1 (the first) "
                f"to {len(mentions)}, or 'all'."
            )
        return self._query(runner, framed, [mentions[self.occurrence - 1]])

    def located(self, runner: Runner, prompt: str, subject: Extent) -> Query:
        """For a fact's prompt, in which the subject's place is known."""
        if self.occurrence not in (None, "all"):
            raise RelrecallError(
                "Facts say which mention is their subject. Leave occurrence out, or pass 'all'."
            )
        framed = self._framed(runner, prompt)
        start = framed.parts[-1][0]
        meant = (start + subject[0], start + subject[1])
        others = _mentions(framed, prompt[slice(*subject)]) if self.occurrence == "all" else []
        return self._query(
            runner, framed, sorted([meant, *(span for span in others if not overlap(span, meant))])
        )

    def settings(self, runner: Runner, query: Query) -> dict[str, Any]:
        """`bos` says whether there was one, whatever was asked for."""
        is_chat = len(query.literal) > len(query.mentions)
        chosen = {"chat": self.chat or is_chat, "occurrence": self.occurrence}
        return {"bos": bool(runner.tokenizer.bos_length(query.ids))} | {
            name: value for name, value in chosen.items() if value
        }

    def _query(self, runner: Runner, framed: _Framed, mentions: Sequence[Extent]) -> Query:
        literal = framed.parts if framed.is_chat else ()
        return make_query(runner, framed.text, *mentions, literal=literal, bos=self.bos)

    def _framed(self, runner: Runner, prompt: Prompt) -> _Framed:
        if not isinstance(prompt, str):
            if isinstance(self.chat, str):
                raise RelrecallError("These messages are a chat already. Leave chat out.")
            return _in_chat_template(runner, _turns(prompt))
        if not prompt:
            raise RelrecallError("A prompt is empty. Give some text.")
        if self.chat is True:
            return _in_chat_template(runner, [("user", prompt)])
        if self.chat:
            return _in_chat_template(runner, [("user", self.chat), ("assistant", prompt)])
        return _Framed(prompt, [(0, len(prompt))], is_chat=False)


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def _turns(messages: Sequence[Mapping[str, str]]) -> list[tuple[str, str]]:
    for message in messages:
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise RelrecallError(
                f"Each message needs a role and a content, as text. {message!r:.60} has not."
            )
    *earlier, last = messages
    turns = [(message["role"], unicodedata.normalize("NFC", message["content"])) for message in earlier]
    return [*turns, (last["role"], clean_prompt(last["content"]))]


def _in_chat_template(runner: Runner, turns: Sequence[tuple[str, str]]) -> _Framed:
    """A last turn of the assistant's is left open. After any other, the template asks for the answer."""
    if not runner.tokenizer.source.chat_template:
        raise RelrecallError(f"{runner.name} has no chat template. Give a plain prompt, and leave chat out.")
    is_continued = turns[-1][0] == "assistant"
    stand_ins = [(role, _STAND_IN.format(number)) for number, (role, _) in enumerate(turns)]
    rendered = runner.tokenizer.render_chat(stand_ins, ask_for_answer=not is_continued) or ""
    pieces = re.split(_STAND_IN.format(r"(\d+)"), rendered)
    if pieces[1::2] != [str(number) for number in range(len(turns))]:
        roles = ", ".join(role for role, _ in turns)
        raise RelrecallError(
            f"The chat template of {runner.name} does not take the turns {roles}. Use others."
        )
    text, parts = "", []
    for scaffold, (_, content) in zip(pieces[::2], turns, strict=False):
        parts.append((len(text + scaffold), len(text + scaffold + content)))
        text += scaffold + content
    return _Framed(text if is_continued else text + pieces[-1], parts, is_chat=True)


def _mentions(framed: _Framed, subject: str) -> list[Extent]:
    """Not in the template's own words."""
    return [
        (start + first, start + last)
        for start, end in framed.parts
        for first, last in whole_word_spans(framed.text[start:end], subject)
    ]


def describe_framing(settings: Mapping[str, Any]) -> str:
    """For a figure's title. Older results do not say."""
    words = []
    if settings.get("bos") is not None:
        words.append("with BOS" if settings["bos"] else "without BOS")
    if settings.get("chat"):
        words.append("as a chat")
    if settings.get("occurrence") == "all":
        words.append("all mentions")
    return ", ".join(words)
