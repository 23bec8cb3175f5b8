"""Many facts' traces as one map: by ROME's token roles, or by head."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from relrecall.results.intervals import clustered_mean, mean_over_first_axis
from relrecall.tracing.restoring.restoration import SUBJECT, Restoration
from relrecall.tracing.result import Trace, effect_bounds

AT_SUBJECT = "last subject token"
ROLES = (
    "first subject token",
    "middle subject tokens",
    AT_SUBJECT,
    "first subsequent token",
    "further tokens",
    "last token",
)
MAP_COLUMNS = ["corruption", "kind", "window", "role", "layer", "indirect_effect", "tokens", "low", "high"]


class Averages:
    """Gathers the fields of `KnownFacts`."""

    def __init__(self) -> None:
        self.effects: dict[tuple[str, str], Tensor] = {}
        self._cells: list[tuple[Any, ...]] = []
        self._heads: list[pd.DataFrame] = []

    @property
    def maps(self) -> pd.DataFrame:
        return pd.DataFrame(self._cells, columns=MAP_COLUMNS)

    @property
    def heads(self) -> pd.DataFrame | None:
        return pd.concat(self._heads, ignore_index=True) if self._heads else None

    def add(
        self, corruption: str, restoration: Restoration, traces: Sequence[Trace], clusters: Sequence[Any]
    ) -> None:
        if not traces:
            return
        bounds = effect_bounds(traces[0].measure)
        if restoration.kind == "head":
            effects = torch.stack([trace.indirect_effect for trace in traces])
            self._heads.append(
                mean_over_first_axis(
                    effects, "indirect_effect", clusters=clusters, bounds=bounds, layer=None, head=None
                )
            )
            self._heads[-1].insert(0, "corruption", corruption)
        else:
            sums, counts = map(
                torch.stack, zip(*(_by_role(trace, restoration) for trace in traces), strict=True)
            )
            effects = sums / counts[..., None]
            for number, role in enumerate(ROLES):
                if n_tokens := int(counts[:, number].sum()):
                    mean = clustered_mean(effects[:, number], clusters, counts[:, number], bounds=bounds)
                    key = (corruption, restoration.kind, restoration.window, role)
                    self._cells += [
                        (*key, layer, value, n_tokens, low, high)
                        for layer, (value, low, high) in enumerate(
                            zip(mean.value, mean.low, mean.high, strict=True)
                        )
                    ]
        self.effects[corruption, restoration.kind] = effects


def _by_role(trace: Trace, restoration: Restoration) -> tuple[Tensor, Tensor]:
    """Each role's summed rows, and how many tokens had it. As in ROME, one token can have two roles."""
    tokens = np.arange(len(trace.tokens))
    subject, after = tokens[slice(*trace.subject_range)], tokens[trace.subject_range[1] :]
    parts = (subject[:1], subject[1:-1], subject[-1:], after[:1], after[1:-1], tokens[-1:])
    has_role = torch.tensor(np.array([np.isin(trace.rows, part) for part in parts]), dtype=torch.float32)
    if restoration.token == SUBJECT:  # or one-token subjects alone would make up the first's row
        has_role[np.arange(len(ROLES)) != ROLES.index(AT_SUBJECT)] = 0
    return has_role @ trace.indirect_effect, has_role.sum(1)
