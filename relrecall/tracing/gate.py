"""The consistency paper's gate: it reads a map only if the total effect reaches a threshold."""

from numbers import Real
from typing import Any

import numpy as np
from scipy.special import expit, logit

from relrecall.errors import RelrecallError, warn
from relrecall.network.runner import Runner

# The predictions that the consistency paper's Table 5 drops, with its "tradgedy" in both spellings.
_TABLE_5 = """a the collaboration response public " order partnership honor AD open H age creating disgrace
her his in left not providing tradgedy tragedy which whom"""
NON_FACTUAL = frozenset(_TABLE_5.split())


def require_threshold(threshold: float) -> None:
    if not isinstance(threshold, Real) or not -1 <= float(threshold) <= 1:
        raise RelrecallError(f"threshold is a difference of probabilities, from -1 to 1, not {threshold!r}.")


def is_uncertain(runner: Runner, p_clean: Any, p_corrupted: Any, threshold: float) -> np.ndarray:
    """Whether the model's rounding, which shifts log-odds, could carry each total effect over the threshold."""
    if runner.compute_dtype == "float32":
        return np.zeros(np.shape(p_clean), dtype=bool)
    shift = runner.invariants.logit_rounding
    clean, corrupted = (logit(np.asarray(p, dtype=float).clip(0, 1)) for p in (p_clean, p_corrupted))
    lowest = expit(clean - shift) - expit(corrupted + shift)
    highest = expit(clean + shift) - expit(corrupted - shift)
    return np.asarray((lowest < threshold) & (threshold <= highest))


def warn_of_rounding(runner: Runner, p_clean: Any, p_corrupted: Any, threshold: float) -> None:
    uncertain = is_uncertain(runner, p_clean, p_corrupted, threshold)
    if uncertain.any():
        which = (
            "the total effect is"
            if uncertain.size == 1
            else f"{uncertain.sum()} of {uncertain.size} total effects are"
        )
        warn(
            f"In {runner.compute_dtype}, {which} so near the threshold {threshold} that rounding can decide the "
            "gate. Load the model without compute_dtype (--compute-dtype): dtype alone keeps the weights small."
        )
