"""The uncertainty of a mean, and how it is written."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd
from scipy import stats


def standard_error(values: Any) -> float:
    """NaN for a single value."""
    return float(pd.Series(values, dtype=float).sem())


def mean_intervals(table: pd.DataFrame, by: Sequence[str], value: str) -> pd.DataFrame:
    """Each group's mean of `value`, with the `low` and `high` ends of its 95% t interval."""
    groups = table.groupby(list(by), sort=False)[value].agg(**{value: "mean"}, sem="sem", count="count")
    reach = groups.pop("sem") * stats.t.ppf(0.975, groups["count"] - 1)
    return groups.assign(low=groups[value] - reach, high=groups[value] + reach).reset_index()


def with_error(value: float, error: float, style: str) -> str:
    """Such as "81.0% ± 1.2%". A single observation has no error to show."""
    return f"{value:{style}}" if math.isnan(error) else f"{value:{style}} ± {error:{style}}"


def if_defined(value: float, style: str) -> str:
    return "undefined" if math.isnan(value) else f"{value:{style}}"
