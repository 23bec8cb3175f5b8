"""The uncertainty of a mean."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from scipy import stats


def standard_error(values: Any) -> float:
    """NaN for a single value."""
    return float(pd.Series(values, dtype=float).sem())


def mean_intervals(table: pd.DataFrame, by: Sequence[str], value: str) -> pd.DataFrame:
    """Each group's mean of `value`, with the `low` and `high` ends of its 95% t interval."""
    groups = table.groupby(list(by), sort=False)[value].agg(["mean", "sem", "count"]).reset_index()
    reach = groups.pop("sem") * stats.t.ppf(0.975, groups["count"] - 1)
    return groups.assign(low=groups["mean"] - reach, high=groups["mean"] + reach).rename(
        columns={"mean": value}
    )
