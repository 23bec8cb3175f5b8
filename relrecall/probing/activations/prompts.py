"""Fill-in-the-blanks prompts, cut at the recall position: the last token before the object."""

from dataclasses import dataclass
from typing import NamedTuple

from relrecall.datasets.examples import Example
from relrecall.errors import RelrecallError
from relrecall.models.tokenizer import Encoding, Tokenizer
from relrecall.runs.cache import content_key
from relrecall.spans import Span, overlap

SYSTEM = "You are a helpful assistant."
USER = "Fill in the blanks in the following text:\n\n{}\n\nProvide only the completed text as your answer."
PLAIN_LAYOUT = "System: {system}\n\nUser: {user}\n\nAssistant: {assistant}"
BLANK = "[_]"
_MASKED, _ANSWER = "\ue000", "\ue001"  # stand-ins, so that no template ever sees a user's text


@dataclass(frozen=True)
class Prompt:
    """One example as the model gets it.

    Attributes:
        token_ids: The tokens up to the recall position, which is the last.
        object_ids: The object's tokens, which follow. `extract` never runs them.
        subject_position: The subject's last token in the answer; None when the object comes first.
        blocked: Tokens that no other may attend to.
    """

    token_ids: tuple[int, ...]
    object_ids: tuple[int, ...]
    subject_position: int | None
    blocked: tuple[int, ...] = ()

    @property
    def key(self) -> str:
        """Prompts with one key have the same activations."""
        return content_key(self.token_ids, self.subject_position, self.blocked)


class _Layout(NamedTuple):
    """An example's whole text, and where its parts stand in it."""

    encoding: Encoding
    sentences: list[Span]  # the masked one, and the answer
    masked_subjects: list[Span]
    masked_objects: list[Span]
    answer_subjects: list[Span]
    answer_object: Span


class Prompter:
    """Lays examples out in the chat template as it stands now."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        turns = {"system": SYSTEM, "user": USER.format(_MASKED), "assistant": _ANSWER}
        chat = tokenizer.chat(**turns) or PLAIN_LAYOUT.format(**turns)
        self._opening, self._middle = chat.split(_ANSWER)[0].split(_MASKED)

    @property
    def scaffold_ids(self) -> tuple[int, ...]:
        """The tokens around the sentences. They change if the template does."""
        return self.tokenizer.encode(self._opening + BLANK + self._middle).ids

    def prompt(self, example: Example) -> Prompt:
        layout = self._lay_out(example)
        ids = layout.encoding.ids
        object_start, object_end = layout.encoding.covering(layout.answer_object)
        self.tokenizer.require_fit(object_start, example.text)
        if object_start == 0:
            raise RelrecallError(
                f"No token precedes the object in {example.text[:60]!r}. Check the tokenizer."
            )
        subject_position = None
        if earlier := [span for span in layout.answer_subjects if span < layout.answer_object]:
            _, subject_end = layout.encoding.covering(earlier[-1])
            # Without a space between them, one token can hold both the subject's end and the object's start.
            subject_position = min(subject_end, object_start) - 1
        return Prompt(ids[:object_start], ids[object_start:object_end], subject_position)

    def describe(self, example: Example) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Each run token's text, and its role: scaffold, text, subject or object (its blank)."""
        layout = self._lay_out(example)
        length, _ = layout.encoding.covering(layout.answer_object)
        spans_by_role = {  # the first that fits counts
            "object": layout.masked_objects,
            "subject": layout.masked_subjects + layout.answer_subjects,
            "text": layout.sentences,
        }

        def role_of(token: Span) -> str:
            fitting = (
                role for role, spans in spans_by_role.items() if any(overlap(token, span) for span in spans)
            )
            return next(fitting, "scaffold")

        return self.tokenizer.pieces(layout.encoding)[:length], tuple(
            map(role_of, layout.encoding.offsets[:length])
        )

    def _lay_out(self, example: Example) -> _Layout:
        question, masked = self._question(example)
        answer_start = len(question + self._middle)
        sentences = [(len(self._opening), len(question)), (answer_start, answer_start + len(example.text))]

        def in_answer(span: Span) -> Span:
            return span[0] + answer_start, span[1] + answer_start

        return _Layout(
            encoding=self.tokenizer.encode(question + self._middle + example.text, sentences),
            sentences=sentences,
            masked_subjects=masked["subject"],
            masked_objects=masked["object"],
            answer_subjects=list(map(in_answer, example.subject_spans)),
            answer_object=in_answer(example.object_spans[0]),
        )

    def _question(self, example: Example) -> tuple[str, dict[str, list[Span]]]:
        """The text up to the masked sentence's end, and its mentions. A subject after its object stays visible."""
        mentions = [(span, "subject") for span in example.subject_spans]
        mentions += [(span, "object") for span in example.object_spans]
        spans: dict[str, list[Span]] = {"subject": [], "object": []}
        text, copied = self._opening, 0
        for (start, end), role in sorted(mentions):
            text += example.text[copied:start]
            if role == "subject" and example.order == "object-first":
                shown = example.text[max(start, copied) : end]
            else:
                shown = BLANK if start >= copied else ""  # overlapping mentions share a blank
            spans[role].append((len(text), len(text + shown)))
            text += shown
            copied = max(copied, end)
        return text + example.text[copied:], spans
