"""A chat's messages, which a fact may have as its prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

from relrecall.errors import RelrecallError

Messages = Sequence[Mapping[str, str]]


class HashableDict(dict[str, str]):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def checked_messages(given: Any) -> Messages:
    """The messages as a tuple of hashable dicts, each with a `role` and a `content` alone."""
    if not isinstance(given, list | tuple) or not given:
        raise RelrecallError(
            f"a prompt is a text, or a list of messages with a role and a content; not {given!r:.60}."
        )
    for message in given:
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise RelrecallError(
                f"each message needs a role and a content, as text. {message!r:.60} has not."
            )
    return tuple(HashableDict(role=message["role"], content=message["content"]) for message in given)


def plain_text(prompt: str | Messages) -> str:
    """A text itself, or what the messages say, a line each. It is for searching and showing, not for a model."""
    return prompt if isinstance(prompt, str) else "\n".join(message["content"] for message in prompt)
