"""From a prompt, a subject and a target in words to token ids."""

import operator
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import regex

from relrecall.datasets.templates import spaced
from relrecall.errors import RelrecallError
from relrecall.extents import Extent
from relrecall.models.runner import Runner
from relrecall.models.running.passes import Ids, Pass
from relrecall.questions.scoring import top_prediction


@dataclass(frozen=True)
class Query:
    text: str
    mentions: tuple[Extent, ...]  # the subject's characters
    ids: Ids
    subject: Extent  # the last mention's tokens
    target: Ids = ()
    earlier: tuple[int, ...] = ()  # the other mentions' tokens
    literal: tuple[Extent, ...] = ()  # where a control token's text is only text
    bos: bool | None = None

    @property
    def subject_text(self) -> str:
        return self.text[slice(*self.mentions[-1])]

    @property
    def subject_tokens(self) -> list[int]:
        return [*self.earlier, *range(*self.subject)]

    @property
    def n_subject(self) -> int:
        return len(self.subject_tokens)

    @property
    def identity(self) -> tuple[object, ...]:
        """Queries with one identity give the same numbers."""
        of_one_mention = (self.ids, self.subject, self.target)
        return (*of_one_mention, self.earlier) if self.earlier else of_one_mention

    def pieces(self, runner: Runner) -> tuple[str, ...]:
        """Each token's text."""
        return runner.tokenizer.pieces(runner.tokenizer.encode(self.text, self.literal, self.bos))


def clean_prompt(prompt: object) -> str:
    if not isinstance(prompt, str):
        raise RelrecallError(
            f"A prompt is one string, not a {type(prompt).__name__}. Give several one by one."
        )
    text = unicodedata.normalize("NFC", prompt)
    trimmed = regex.sub(r"(?r)[\p{Zs}\t]+\Z", "", text)
    if trimmed != text:
        warnings.warn(
            "The prompt's trailing space was removed: it belongs to the next word's token.", stacklevel=4
        )
    return trimmed


def make_query(
    runner: Runner, text: str, *mentions: Extent, literal: Sequence[Extent] = (), bos: bool | None = None
) -> Query:
    literal = (*literal, *mentions)
    encoding = runner.tokenizer.encode(text, literal, bos)
    runner.tokenizer.require_fit(len(encoding.ids), text)
    *others, last = [encoding.covering(span) for span in mentions] or [(0, 0)]
    earlier = sorted({token for span in others for token in range(*span) if token < last[0]})
    return Query(text, mentions, encoding.ids, last, (), tuple(earlier), literal, bos)


def with_target(runner: Runner, query: Query, target: str | Sequence[int] | None) -> Query:
    """By default, the model's top prediction."""
    ids = (top_prediction(runner, query.ids),) if target is None else target_ids(runner, query.text, target)
    runner.tokenizer.require_fit(len(query.ids) + len(ids) - 1, query.text)
    return replace(query, target=ids)


def with_rival(
    runner: Runner, query: Query, rival: str | Sequence[int] | None, asked: Query | None = None
) -> Query:
    """The query with a rival as its target. By default that is the best other token, on the prompt `asked`."""
    if rival is None:
        logits = runner.run(Pass([(asked or query).ids], logits_at=[-1])).logits[0, 0]
        rival = [token for token in logits.topk(2).indices.tolist() if token != query.target[0]][:1]
    other = with_target(runner, query, rival)
    if other.target == query.target:
        raise RelrecallError(f"The rival is the target of {query.text[-60:]!r}. Choose another.")
    return other


def target_ids(runner: Runner, prompt: str, target: str | Sequence[int]) -> Ids:
    """The target's tokens after `prompt`. A word gets the space that would stand before it."""
    return _ids_of_text(runner, prompt, target) if isinstance(target, str) else _given_ids(runner, target)


def _ids_of_text(runner: Runner, prompt: str, target: str) -> Ids:
    if not target.strip():
        raise RelrecallError("The target is empty. Give its text, or leave it out for the top prediction.")
    target = unicodedata.normalize("NFC", target.rstrip())
    return runner.tokenizer.continuation(prompt, spaced(prompt, target))


def _given_ids(runner: Runner, target: Iterable[int]) -> Ids:
    try:
        ids = tuple(map(operator.index, target))
    except TypeError:
        raise RelrecallError(f"The target must be text or a list of token ids, not {target!r:.60}.") from None
    if not ids or not all(0 <= token < runner.vocabulary for token in ids):
        raise RelrecallError(f"Target ids must lie from 0 to {runner.vocabulary - 1}, not {list(ids)}.")
    return ids
