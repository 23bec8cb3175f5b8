"""A question: a prompt as tokens, with its spans and the answer that is followed."""

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from relrecall.datasets.facts import SPANS, Fact
from relrecall.extents import Extent, overlap
from relrecall.network.running.passes import Ids, Path, Spans
from relrecall.network.running.tokenizer import Bos, Encoding, Tokenizer


@dataclass(frozen=True)
class Question:
    """What every analysis of prompts starts from. `Framing` makes them.

    Attributes:
        encoding: The prompt as the model gets it, with any BOS and chat template.
        bos: How its opening was chosen.
        turns: In a chat, the characters that the user wrote. Those of the prompt itself come last.
        mentions: The subject's characters.
        subject_tokens: Their tokens.
        subject_range: The last mention's tokens, as (first, one past the last).
        prefix: The tokens of the BOS and of the chat template.
        context: Those of a fact's passage.
        named: By name, those of the rival's mentions in that passage, and of the fact's own spans.
        target: The answer's tokens.
        rival: Those of an answer to compare it with.
        read: The places in `target` whose predictions are read. The tokens before them join the prompt.
        is_guess: Whether the target is only the model's own top prediction, as none was given.
        fact: The fact that it came from.
        template: That fact's template, which decides the space before an answer.
        gap: That space, where a chat template or the model's own reply has decided it.
        awaits_reply: Whether the model's reply is still to come, so that an answer may stand anywhere in it.
    """

    encoding: Encoding
    bos: Bos = None
    turns: tuple[Extent, ...] = ()
    mentions: tuple[Extent, ...] = ()
    subject_tokens: tuple[int, ...] = ()
    subject_range: Extent = (0, 0)
    prefix: tuple[int, ...] = ()
    context: tuple[int, ...] = ()
    named: Spans = field(default_factory=dict, hash=False)
    target: Ids = ()
    rival: Ids = ()
    read: range = range(1)
    is_guess: bool = False
    fact: Fact | None = None
    template: str = ""
    gap: str | None = None
    awaits_reply: bool = False

    @classmethod
    def of(
        cls,
        tokenizer: Tokenizer,
        text: str,
        bos: Bos,
        mentions: Sequence[Extent] = (),
        turns: Sequence[Extent] = (),
    ) -> "Question":
        """The question in a text that is already framed. In `mentions` and `turns`, a control token is only text."""
        encoding = tokenizer.encode(text, [*turns, *mentions], bos)
        tokenizer.require_fit(len(encoding.ids), text)
        ranges = [encoding.covering(mention) for mention in mentions]
        prefix = list(range(tokenizer.bos_length(encoding.ids, bos)))
        if turns:
            is_written = [any(overlap(token, turn) for turn in turns) for token in encoding.offsets]
            prefix = [position for position, written in enumerate(is_written) if not written]
        return cls(
            encoding,
            bos,
            tuple(turns),
            tuple(mentions),
            subject_tokens=tuple(sorted({token for tokens in ranges for token in range(*tokens)})),
            subject_range=ranges[-1] if ranges else (0, 0),
            prefix=tuple(prefix),
        )

    @property
    def text(self) -> str:
        return self.encoding.text

    @property
    def ids(self) -> Ids:
        return self.encoding.ids

    @property
    def prompt(self) -> str:
        """The prompt itself, after any context that stands right before it."""
        return self.text[slice(*self.turns[-1])] if self.turns else self.text

    @property
    def written(self) -> tuple[Extent, ...]:
        """The characters that are not a chat template's."""
        return self.turns or ((0, len(self.text)),)

    @property
    def subject_offset(self) -> int | None:
        """The character of `prompt` at which the subject's last mention there starts; None if it has none."""
        first, last = self.written[-1]
        return max((start - first for start, end in self.mentions if first <= start < last), default=None)

    @property
    def subject(self) -> str:
        """The subject's words; empty if there is none."""
        return self.text[slice(*self.mentions[-1])] if self.mentions else ""

    @property
    def last(self) -> int:
        """The position whose prediction is read first."""
        return len(self.ids) - 1 + self.read.start

    @property
    def read_positions(self) -> range:
        """The positions that predict the tokens that are read."""
        return range(self.last, self.last + len(self.read))

    @functools.cached_property
    def spans(self) -> dict[str, tuple[int, ...]]:
        """The positions up to `last`, divided into "prefix", "context", "subject", "relation" and "last".

        The `named` ones follow, which lie on top of those.
        """
        parts: dict[str, list[int]] = {name: [] for name in SPANS}
        name_of = (
            dict.fromkeys(self.context, "context")
            | dict.fromkeys(self.prefix, "prefix")
            | dict.fromkeys(self.subject_tokens, "subject")
            | {self.last: "last"}
        )
        for token in range(self.last + 1):
            parts[name_of.get(token, "relation")].append(token)
        return {name: tuple(tokens) for name, tokens in parts.items()} | dict(self.named)

    def tokens_in(self, extents: Iterable[Extent]) -> tuple[int, ...]:
        """The positions of the tokens that cover some characters."""
        return tuple(
            sorted({token for extent in extents for token in range(*self.encoding.covering(extent))})
        )

    @property
    def cache_key(self) -> tuple[object, ...]:
        """All that shapes this question's numbers."""
        return (
            self.ids,
            self.subject_tokens,
            self.prefix,
            self.context,
            sorted(self.named.items()),
            self.target,
            self.rival,
            self.read.start,
            self.read.stop,
        )

    def path(self, marks: Mapping[int, Hashable] | None = None) -> Path:
        """What the engine runs. To an edit, a subject that ends the prompt includes the last token."""
        return Path(self.ids, self.target, self.spans | {"subject": self.subject_tokens}, marks or {})

    def followed_by(
        self, tokenizer: Tokenizer, opening: str, mentions: Sequence[Extent], gap: str
    ) -> "Question":
        """This question, with the opening of its reply. `mentions` are the subject's in that."""
        end = len(self.text)
        changed = Question.of(
            tokenizer,
            self.text + opening,
            self.bos,
            [*self.mentions, *((end + first, end + last) for first, last in mentions)],
            [(end, end + len(opening)), *self.turns] if opening else self.turns,
        )
        return replace(
            changed, context=self.context, named=self.named, fact=self.fact, template=self.template, gap=gap
        )

    def reworded(self, tokenizer: Tokenizer, changes: Mapping[Extent, str]) -> "Question":
        """This question with other words in some places, and its spans where they then stand. It has no target."""

        def moved(extents: Iterable[Extent]) -> list[Extent]:
            return [(_moved(start, changes), _moved(end, changes)) for start, end in extents]

        text = with_changes(self.text, changes)
        changed = Question.of(tokenizer, text, self.bos, moved(self.mentions), moved(self.turns))

        def carried(tokens: Sequence[int]) -> tuple[int, ...]:
            before = [self.encoding.offsets[token] for token in tokens]
            touched = [change for change in changes if any(overlap(change, own) for own in before)]
            kept = [own for own in before if not any(overlap(change, own) for change in touched)]
            characters = {place for extent in moved([*kept, *touched]) for place in range(*extent)}
            offsets = enumerate(changed.encoding.offsets)
            return tuple(token for token, own in offsets if not characters.isdisjoint(range(*own)))

        return replace(
            changed,
            context=carried(self.context),
            named={name: carried(tokens) for name, tokens in self.named.items()},
            template=self.template,
            gap=self.gap,
            awaits_reply=self.awaits_reply,
        )

    def up_to_read(self) -> "Question":
        """This question, without the tokens of its target that follow those that are read."""
        return replace(self, target=self.target[: self.read.stop])

    def for_rival(self) -> "Question":
        """This question, with its rival as its target."""
        return replace(self, target=self.rival, rival=self.target)

    def pieces(self, tokenizer: Tokenizer, count: int | None = None) -> tuple[str, ...]:
        """The text of each token up to `last`, or of the first `count` tokens of the prompt and its target."""
        of_target = self.target[: (self.last + 1 if count is None else count) - len(self.ids)]
        return (*tokenizer.pieces(self.encoding), *(tokenizer.decode([token]) for token in of_target))


def with_changes(text: str, changes: Mapping[Extent, str]) -> str:
    for (start, end), words in sorted(changes.items(), reverse=True):
        text = text[:start] + words + text[end:]
    return text


def _moved(place: int, changes: Mapping[Extent, str]) -> int:
    return place + sum(len(words) - (end - start) for (start, end), words in changes.items() if end <= place)
