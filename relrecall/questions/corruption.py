"""What is added to the subject's embeddings: ROME's noise, or the step to another subject's."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.datasets.facts import Facts
from relrecall.errors import RelrecallError, require_count
from relrecall.models.loading.fingerprint import mark
from relrecall.models.loading.tracking import Tracker
from relrecall.models.runner import Runner
from relrecall.models.running.passes import Ids, Pass, Patch
from relrecall.questions.query import Query, make_query
from relrecall.runs.resources import batches

Corruption = Float[Tensor, "sample subject_token d_model"]
NOISE_FACTOR = 3
EMBEDDED_AT_ONCE = 2048

_default_levels: "weakref.WeakKeyDictionary[Tracker, tuple[object, float]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Noise:
    noise_std: float
    samples: int
    seed: int

    def __post_init__(self) -> None:
        require_count(samples=self.samples)
        require_count(0, seed=self.seed)
        if self.seed >= 2**32:
            raise RelrecallError(f"seed must be under 2**32, not {self.seed}.")

    def draw(self, runner: Runner, query: Query) -> Corruption:
        """ROME's own stream, so that results match its code's."""
        normal = np.random.RandomState(self.seed).randn(self.samples, query.n_subject, runner.d_model)
        return torch.from_numpy(self.noise_std * normal).float()

    def draw_again(self, runner: Runner, query: Query) -> Corruption:
        """The stream's next draw. ROME's severed traces hold states of the first draw in a run under this one."""
        return replace(self, samples=2 * self.samples).draw(runner, query)[self.samples :]


def corrupting(tokens: Sequence[int], corruption: Corruption) -> Patch:
    def add(residual: Tensor) -> Tensor:
        residual = residual.clone()
        residual[:, tokens] += corruption.to(residual)
        return residual

    return Patch(("resid_pre", 0), add)


def with_clean_run(corruption: Corruption) -> Corruption:
    """One more sample, in front, that changes nothing."""
    return torch.cat([torch.zeros_like(corruption[:1]), corruption])


def noise_level(runner: Runner, noise_std: float | str | None, facts: Facts | None = None) -> float:
    """Three standard deviations of the vocabulary's embeddings, or of the `"subjects"`' (ROME's way)."""
    if noise_std is None:
        return _vocabulary_level(runner)
    if noise_std == "subjects" and facts is not None:
        tokenizer = runner.tokenizer
        subjects = (tokenizer.encode(fact.subject, [(0, len(fact.subject))]) for fact in facts)
        return _level(runner, [token for subject in subjects for token in subject.ids[len(tokenizer.bos) :]])
    if not isinstance(noise_std, Real) or not 0 <= float(noise_std) < math.inf:
        raise RelrecallError(
            f"noise_std must be a number from 0 up (or 'subjects', in a study), not {noise_std!r}."
        )
    return float(noise_std)


def swapped(runner: Runner, query: Query, others: Sequence[str]) -> Corruption:
    """One sample for each other subject."""
    prompts = []
    for other in others:
        if (ids := _with_subject(runner, query, other)) is None:
            raise RelrecallError(
                f"{other!r} does not take the place of the subject's {query.n_subject} token(s) one for one. "
                "Choose a subject of that length, or pass swap= a set of facts to draw from."
            )
        prompts.append(ids)
    return towards(runner, query, prompts)


def towards(runner: Runner, query: Query, prompts: Sequence[Ids]) -> Corruption:
    """One sample for each prompt, which differs from the query's at the subject's tokens alone."""
    embedded = runner.run(Pass([query.ids, *prompts], record=[("resid_pre", 0)])).states["resid_pre", 0]
    subjects = embedded[:, query.subject_tokens].float().cpu()
    return subjects[1:] - subjects[0]


def where_they_differ(runner: Runner, query: Query, second: Query) -> Query:
    """The query, with every token that the second prompt changes counted as the subject's."""
    if len(second.ids) != len(query.ids):
        raise RelrecallError(
            f"The two prompts must have as many tokens, and have {len(query.ids)} and {len(second.ids)}: "
            f"{query.pieces(runner)[-20:]} and {second.pieces(runner)[-20:]}. Reword one."
        )
    differing = [place for place, token in enumerate(second.ids) if token != query.ids[place]]
    if not differing:
        raise RelrecallError("The two prompts have the same tokens. Change some words in corrupted_prompt.")
    tokens = sorted({*differing, *query.subject_tokens})
    first = end = tokens[-1] + 1
    while first - 1 in tokens:
        first -= 1
    offsets = runner.tokenizer.encode(query.text, query.literal, query.bos).offsets
    start, stop = offsets[first][0], offsets[end - 1][1]
    words = (stop - len(query.text[start:stop].lstrip()), stop)
    earlier = tuple(token for token in tokens if token < first)
    return replace(query, mentions=query.mentions or (words,), subject=(first, end), earlier=earlier)


def draw_subjects(
    runner: Runner, query: Query, facts: Facts, count: int, seed: int, relation: str | None = None
) -> list[str]:
    """Up to `count` subjects of the same relation and token length, with another object."""
    subject = query.subject_text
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
    pool = sorted(rivals - {subject})
    drawn: list[str] = []
    for place in np.random.default_rng(seed).permutation(len(pool)):
        if len(drawn) < count and _with_subject(runner, query, pool[place]) is not None:
            drawn.append(pool[place])
    return drawn


def _with_subject(runner: Runner, query: Query, other: str) -> Ids | None:
    """The prompt's tokens with another subject; None unless only the subject's change, one for one."""
    if not isinstance(other, str) or not other.strip():
        return None

    def moved(place: int) -> int:
        return place + sum(len(other) - (end - start) for start, end in query.mentions if end <= place)

    text = query.text
    for start, end in reversed(query.mentions):
        text = text[:start] + other + text[end:]
    mentions, literal = (
        [(moved(start), moved(end)) for start, end in spans] for spans in (query.mentions, query.literal)
    )
    changed = make_query(runner, text, *mentions, literal=literal, bos=query.bos)

    def rest(ids: Ids) -> list[int]:
        return [token for place, token in enumerate(ids) if place not in query.subject_tokens]

    is_one_for_one = changed.subject_tokens == query.subject_tokens and rest(changed.ids) == rest(query.ids)
    return changed.ids if is_one_for_one else None


def _vocabulary_level(runner: Runner) -> float:
    """Kept for as long as the embeddings, and what the model makes of one, stay the same."""
    vocabulary = range(min(len(runner.tokenizer), runner.vocabulary))
    state = (vocabulary, mark(runner.network.bridge.W_E), mark(runner.embed(vocabulary[-1:])))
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
