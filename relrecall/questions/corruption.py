"""How a subject is corrupted: by ROME's noise on its embeddings, or by other words in its place."""

import functools
import itertools
import math
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from jaxtyping import Float
from torch import Tensor

from relrecall.datasets.facts import Facts
from relrecall.errors import RelrecallError, require_count
from relrecall.network.loading.fingerprint import marks
from relrecall.network.loading.tracking import Tracker
from relrecall.network.runner import Runner
from relrecall.network.running.passes import Ids, Patch, Path
from relrecall.plurals import counted
from relrecall.questions.engine.batches import Batch
from relrecall.questions.question import Question
from relrecall.runs.resources import batches
from relrecall.runs.transfers import upload

NOISE_FACTOR = 3
EMBEDDED_AT_ONCE = 2048

_default_levels: "weakref.WeakKeyDictionary[Tracker, tuple[object, float]]" = weakref.WeakKeyDictionary()


class _Mark(NamedTuple):
    """Which vector of noise a token gets."""

    subject: str
    n_tokens: int
    draw: int
    place: int


@dataclass(frozen=True)
class Noise:
    """Unless `shared_noise`, each subject has draws of its own. Subjects are then independent, so that an interval
    over them also covers the draws.
    """

    noise_std: float
    samples: int
    seed: int
    shared_noise: bool

    def __post_init__(self) -> None:
        require_count(samples=self.samples)
        require_count(0, seed=self.seed)
        if self.seed >= 2**32:
            raise RelrecallError(f"seed must be under 2**32, not {self.seed}.")
        if not isinstance(self.shared_noise, bool):
            raise RelrecallError(f"shared_noise must be True or False, not {self.shared_noise!r:.60}.")

    @classmethod
    def of(
        cls,
        runner: Runner,
        questions: Iterable[Question],
        noise_std: float | str | None,
        samples: int,
        seed: int,
        shared_noise: bool,
    ) -> "Noise":
        """The noise that a user's options ask for."""
        subjects = (question.subject for question in questions)
        return cls(noise_level(runner, noise_std, subjects), samples, seed, shared_noise)

    def seed_of(self, subject: str) -> int:
        """It follows the subject's text, so that neither the wording nor the other facts of a run change it."""
        return self.seed if self.shared_noise else xxhash.xxh32_intdigest(subject.encode(), int(self.seed))

    def patches(self, batch: Batch) -> list[Patch]:
        """What adds the noise to a batch of `noised` paths."""
        marks: dict[int, Any] = batch.marked()
        if not marks:
            return []
        distinct = {each: place for place, each in enumerate(dict.fromkeys(marks.values()))}
        places = upload([distinct[each] for each in marks.values()], batch.runner.device)
        noise = upload(self._vectors(distinct, batch.runner.d_model), batch.runner.device)[places]
        tokens = batch.numbered(list(marks))

        embeddings: list[Tensor] = []

        def add(residual: Tensor) -> Tensor:
            embeddings[:] = [tokens.of(residual)]
            return residual.index_put(tokens.beside(residual), embeddings[0] + noise.to(residual))

        def add_in_proportion(layer: int, inputs: Tensor) -> Tensor:
            """A per-layer embedding would tell its block the subject's ids, so it is drowned as deeply."""
            own, width = tokens.of(inputs), inputs.shape[-1]
            drawn = self._vectors(distinct, width, layer)
            share = _size(own) / _size(embeddings[0]).to(own.device)
            change = share * upload(drawn, own.device)[places.to(own.device)]
            return inputs.index_put(tokens.beside(inputs), own + change.to(own))

        layers = range(batch.runner.n_layers) if batch.runner.network.having("layer_input") else ()
        by_layer = [
            Patch(("layer_input", layer), functools.partial(add_in_proportion, layer)) for layer in layers
        ]
        return [Patch(("resid_pre", 0), add), *by_layer]

    def _vectors(
        self, marks: Collection[_Mark], width: int, layer: int | None = None
    ) -> Float[Tensor, "mark width"]:
        count = self.samples * (1 + max(mark.draw for mark in marks) // self.samples)
        draws = {
            (subject, n_tokens): _draws(
                self.noise_std, self.seed_of(subject), (count, n_tokens, width), layer
            )
            for subject, n_tokens in {(mark.subject, mark.n_tokens) for mark in marks}
        }
        return torch.stack([draws[mark.subject, mark.n_tokens][mark.draw, mark.place] for mark in marks])


def noised(question: Question, draw: int, subject: str | None = None) -> Path:
    """The question's path under one draw of its own subject's noise, or of another's."""
    tokens, subject = question.subject_tokens, subject or question.subject
    return question.path(
        {token: _Mark(subject, len(tokens), draw, place) for place, token in enumerate(tokens)}
    )


@functools.lru_cache(maxsize=64)
def _draws(
    noise_std: float, seed: int, shape: tuple[int, int, int], layer: int | None
) -> Float[Tensor, "draw subject_token width"]:
    """ROME's own stream, so that results match its code's. Its severed traces go on to as many draws again.

    Each `layer` has another stream, for its own embeddings.
    """
    stream = np.random.RandomState(seed if layer is None else [seed, layer])
    return torch.from_numpy(noise_std * stream.randn(*shape)).float()


def _size(vectors: Float[Tensor, "token width"]) -> Float[Tensor, "token 1"]:
    return vectors.float().square().mean(-1, keepdim=True).sqrt()


def noise_level(runner: Runner, noise_std: float | str | None, subjects: Iterable[str] = ()) -> float:
    """Three standard deviations of the vocabulary's embeddings, or of the `"subjects"`' (ROME's way)."""
    if noise_std is None:
        return _vocabulary_level(runner)
    if noise_std == "subjects":
        encoded = (runner.tokenizer.encode(subject, [(0, len(subject))], bos=False) for subject in subjects)
        return _level(runner, [token for subject in encoded for token in subject.ids])
    if not isinstance(noise_std, Real) or not 0 <= float(noise_std) < math.inf:
        raise RelrecallError(f"noise_std must be a number from 0 up, or 'subjects', not {noise_std!r}.")
    return float(noise_std)


def swapped(runner: Runner, question: Question, others: Sequence[str]) -> tuple[Ids, ...]:
    """The prompt's tokens with each other subject."""
    prompts = []
    for other in others:
        if (ids := _one_for_one(runner, question, other)) is None:
            raise RelrecallError(
                f"{other!r} does not take the place of the subject's "
                f"{counted(len(question.subject_tokens), 'token')} one for one. Choose a subject of that length, or "
                "pass swap= a set of facts to draw from."
            )
        prompts.append(ids)
    return tuple(prompts)


def where_they_differ(runner: Runner, question: Question, second: Question) -> Question:
    """The question, with every token that the second prompt changes counted as the subject's."""
    if len(second.ids) != len(question.ids):
        pieces = [runner.tokenizer.pieces(each.encoding)[-20:] for each in (question, second)]
        raise RelrecallError(
            f"The two prompts must have as many tokens, and have {len(question.ids)} and {len(second.ids)}: "
            f"{pieces[0]} and {pieces[1]}. Reword one."
        )
    differing = [place for place, token in enumerate(second.ids) if token != question.ids[place]]
    if not differing:
        raise RelrecallError("The two prompts have the same tokens. Change some words in corrupted_prompt.")
    tokens = tuple(sorted({*differing, *question.subject_tokens}))
    first = end = tokens[-1] + 1
    while first - 1 in tokens:
        first -= 1
    start, stop = question.encoding.offsets[first][0], question.encoding.offsets[end - 1][1]
    words = (stop - len(question.text[start:stop].lstrip()), stop)
    return replace(
        question, mentions=question.mentions or (words,), subject_tokens=tokens, subject_range=(first, end)
    )


def draw_subjects(
    runner: Runner, question: Question, facts: Facts, noise: Noise, relation: str | None = None
) -> list[str]:
    """For each sample, if there are enough: a subject of the same relation and token length, with another object."""
    pool = other_subjects(question.subject, facts, relation)
    order = np.random.default_rng(noise.seed_of(question.subject)).permutation(len(pool))
    return list(itertools.islice(fitting(runner, question, (pool[place] for place in order)), noise.samples))


def fitting(runner: Runner, question: Question, others: Iterable[str]) -> Iterator[str]:
    """Those of the other subjects that take the place of the question's own, token for token."""
    return (other for other in others if other != question.subject and _one_for_one(runner, question, other))


def other_subjects(subject: str, facts: Facts, relation: str | None = None) -> list[str]:
    """Those of the subject's relation that have another object."""
    about_subject = [fact for fact in facts if fact.subject == subject and relation in (None, fact.relation)]
    if len({fact.relation for fact in about_subject}) != 1:
        raise RelrecallError(
            f"To draw a swap, {subject!r} must be a subject of exactly one relation in the facts. "
            "Load them with relations=, or name the other subjects yourself."
        )
    asked = about_subject[0]
    rivals = {
        fact.subject for fact in facts if fact.relation == asked.relation and fact.object != asked.object
    }
    return sorted(rivals - {subject})


def with_subject(runner: Runner, question: Question, other: str) -> Question:
    """The question about another subject, with its spans in their new places. It has no target yet."""
    return question.reworded(runner.tokenizer, dict.fromkeys(question.mentions, other))


def _one_for_one(runner: Runner, question: Question, other: str) -> Ids | None:
    """The prompt's tokens with another subject; None unless only the subject's change, one for one."""
    if not isinstance(other, str) or not other.strip():
        return None
    changed = with_subject(runner, question, other)

    def rest(ids: Ids) -> list[int]:
        return [token for place, token in enumerate(ids) if place not in question.subject_tokens]

    is_one_for_one = changed.subject_tokens == question.subject_tokens and rest(changed.ids) == rest(
        question.ids
    )
    return changed.ids if is_one_for_one else None


def _vocabulary_level(runner: Runner) -> float:
    """Kept for as long as the embeddings, and what the model makes of one, stay the same."""
    vocabulary = range(min(len(runner.tokenizer), runner.vocabulary))
    state = (vocabulary, marks([runner.network.bridge.W_E, runner.embed(vocabulary[-1:])]))
    known = _default_levels.get(runner.tracker)
    if known is None or known[0] != state:
        known = _default_levels[runner.tracker] = state, _level(runner, vocabulary)
    return known[1]


def _level(runner: Runner, ids: Sequence[int]) -> float:
    total = squares = 0.0
    for part in batches(ids, EMBEDDED_AT_ONCE):
        embeddings = runner.embed(part).cpu().double()
        total += float(embeddings.sum())
        squares += float(embeddings.square().sum())
    count = len(ids) * runner.d_model
    deviation = math.sqrt((squares - total**2 / count) / (count - 1))
    return float(f"{NOISE_FACTOR * deviation:.6g}")  # rounded, so that any machine gets the same noise
