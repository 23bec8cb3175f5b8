"""Fill-in-the-blanks prompts, cut at the recall position: the last token before the object."""

from dataclasses import dataclass

from relrecall.datasets.examples import Example
from relrecall.errors import RelrecallError
from relrecall.models.tokenizer import Encoding, Span, Tokenizer

SYSTEM = "You are a helpful assistant."
USER = "Fill in the blanks in the following text:\n\n{}\n\nProvide only the completed text as your answer."
PLAIN_LAYOUT = "System: {system}\n\nUser: {user}\n\nAssistant: {assistant}"
BLANK = "[_]"
_MASKED, _ANSWER = "\ue000", "\ue001"  # stand-ins, so that no template ever sees a user's text


@dataclass(frozen=True)
class Prompt:
    token_ids: tuple[int, ...]  # ends at the recall position
    object_ids: tuple[int, ...]  # what follows it, never run by `extract`
    subject_position: int | None  # j_e1; None when the object comes first
    blocked: tuple[int, ...] = ()  # tokens that no other may attend to


class Prompter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        turns = {"system": SYSTEM, "user": USER.format(_MASKED), "assistant": _ANSWER}
        layout = tokenizer.chat(**turns) or PLAIN_LAYOUT.format(**turns)
        self._opening, self._middle = layout.split(_ANSWER)[0].split(_MASKED)

    def prompt(self, example: Example) -> Prompt:
        encoding, marks = self._encode(example)
        first, end = encoding.covering(marks["object"][0])
        self.tokenizer.require_fit(first, example.text)
        if first == 0:
            raise RelrecallError(
                f"No token precedes the object in {example.text[:60]!r}. Check the tokenizer."
            )
        earlier = [span for span in marks["answer_subject"] if span < marks["object"][0]]
        # Without a space between them, one token can hold both the subject's end and the object's start.
        subject = min(encoding.covering(earlier[-1])[1], first) - 1 if earlier else None
        return Prompt(encoding.ids[:first], encoding.ids[first:end], subject)

    def describe(self, example: Example) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Each run token's text, and its role: scaffold, text, subject or object (its blank)."""
        encoding, marks = self._encode(example)
        length = encoding.covering(marks["object"][0])[0]
        roles = ["scaffold"] * len(encoding.ids)
        for role, spans in (
            ("text", marks["text"]),
            ("subject", marks["masked_subject"] + marks["answer_subject"]),
            ("object", marks["masked_object"]),
        ):
            for token, (a, b) in enumerate(encoding.offsets):
                if any(max(a, start) < min(b, end) for start, end in spans):
                    roles[token] = role
        return self.tokenizer.pieces(encoding)[:length], tuple(roles[:length])

    def _encode(self, example: Example) -> tuple[Encoding, dict[str, list[Span]]]:
        mentions = [(span, "subject") for span in example.subject_spans]
        mentions += [(span, "object") for span in example.object_spans]
        marks: dict[str, list[Span]] = {"masked_subject": [], "masked_object": []}
        text, done = self._opening, 0
        for (start, end), role in sorted(mentions):
            text += example.text[done:start]
            hidden = role == "object" or example.order == "subject-first"
            shown = BLANK * (start >= done) if hidden else example.text[max(start, done) : end]
            marks[f"masked_{role}"].append((len(text), len(text) + len(shown)))
            text, done = text + shown, max(done, end)
        text += example.text[done:]
        answer = len(text + self._middle)
        marks["text"] = [(len(self._opening), len(text)), (answer, answer + len(example.text))]
        marks["answer_subject"] = [(a + answer, b + answer) for a, b in example.subject_spans]
        marks["object"] = [(a + answer, b + answer) for a, b in example.object_spans]
        return self.tokenizer.encode(text + self._middle + example.text, marks["text"]), marks
