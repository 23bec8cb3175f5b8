"""What is added to the subject's embeddings: ROME's noise, or the step to another subject's."""

import math
import weakref
from collections.abc import Sequence
from numbers import Real

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.datasets.facts import Facts
from relrecall.errors import RelrecallError
from relrecall.models.model import Model
from relrecall.tracing.query import Query, make_query

Corruption = Float[Tensor, "sample subject_token d_model"]
NOISE_FACTOR = 3
_defaults: "weakref.WeakKeyDictionary[Model, tuple[float, float]]" = weakref.WeakKeyDictionary()


def noise(model: Model, n_subject: int, std: float, samples: int, seed: int) -> Corruption:
    """ROME's own stream, so that results match its code's."""
    draw = np.random.RandomState(seed).randn(samples, n_subject, model.d_model)
    return torch.from_numpy(std * draw).float()


def noise_level(model: Model, noise_std: float | str | None, facts: Facts | None = None) -> float:
    """Three standard deviations of the vocabulary's embeddings, or of the `"subjects"`' (ROME's way)."""
    if noise_std is None:
        size = float(model._embeddings.detach().norm())  # notices edits made in place
        if model not in _defaults or _defaults[model][0] != size:
            _defaults[model] = size, _spread(model, range(min(len(model.tokenizer), len(model.lens.W_E))))
        return _defaults[model][1]
    if noise_std == "subjects" and facts is not None:
        skip = len(model.tokenizer.bos)
        encoded = (model.tokenizer.encode(fact.subject, [(0, len(fact.subject))]) for fact in facts)
        return _spread(model, [token for each in encoded for token in each.ids[skip:]])
    if not isinstance(noise_std, Real) or not 0 <= float(noise_std) < math.inf:
        raise RelrecallError(
            f"noise_std must be a number from 0 up (or 'subjects', in a study), not {noise_std!r}."
        )
    return float(noise_std)


def swapped(model: Model, query: Query, others: Sequence[str]) -> Corruption:
    """One sample for each other subject."""
    own = model._embed(query.ids[slice(*query.subject)])
    steps = []
    for other in others:
        if (ids := _in_place(model, query, other)) is None:
            raise RelrecallError(
                f"{other!r} does not take the place of the subject's {query.n_subject} token(s) one for one. "
                "Choose a subject of that length, or pass swap= a set of facts to draw from."
            )
        steps.append(model._embed(ids) - own)
    return torch.stack(steps).cpu()


def draw_subjects(
    model: Model, query: Query, facts: Facts, count: int, seed: int, relation: str | None = None
) -> list[str]:
    """Up to `count` subjects of the same relation and token length, with another object."""
    subject = query.text[slice(*query.span)]
    own = [fact for fact in facts if fact.subject == subject and relation in (None, fact.relation)]
    if len({fact.relation for fact in own}) != 1:
        raise RelrecallError(
            f"To draw a swap, {subject!r} must be a subject of exactly one relation in the facts. "
            "Load them with relations=, or name the other subjects yourself."
        )
    pool = sorted(
        {f.subject for f in facts if f.relation == own[0].relation and f.object != own[0].object} - {subject}
    )
    drawn: list[str] = []
    for place in np.random.default_rng(seed).permutation(len(pool)):
        if len(drawn) < count and _in_place(model, query, pool[place]) is not None:
            drawn.append(pool[place])
    return drawn


def _in_place(model: Model, query: Query, other: str) -> tuple[int, ...] | None:
    (start, end), (first, last) = query.span, query.subject
    if not other.strip():
        return None
    changed = make_query(model, query.text[:start] + other + query.text[end:], (start, start + len(other)))
    same_rest = (changed.ids[:first], changed.ids[last:]) == (query.ids[:first], query.ids[last:])
    return changed.ids[first:last] if same_rest and changed.subject == query.subject else None


def _spread(model: Model, ids: Sequence[int]) -> float:
    total = squares = 0.0
    for start in range(0, len(ids), 2048):
        embeddings = model._embed(ids[start : start + 2048]).cpu().double()
        total, squares = total + float(embeddings.sum()), squares + float(embeddings.square().sum())
    count = len(ids) * model.d_model
    # Rounded, so that the same noise and the same cache key come out on any machine.
    return float(f"{NOISE_FACTOR * math.sqrt((squares - total**2 / count) / (count - 1)):.6g}")
