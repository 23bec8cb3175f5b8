"""Examples together with the model's state at their recall positions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from relrecall.datasets.examples import Examples
from relrecall.errors import RelrecallError
from relrecall.models.model import Model
from relrecall.probing.features import FeatureName, Projection
from relrecall.probing.prompts import Prompt
from relrecall.probing.store import Rows, Store
from relrecall.runs.resources import announce


@dataclass(frozen=True, eq=False, repr=False)
class Recall:
    """What `extract` returns. `recall[rows]` takes a slice, row numbers or a mask, and copies nothing."""

    model: Model
    examples: Examples
    prompts: tuple[Prompt, ...]
    _store: Store
    _fingerprint: str
    _scratch: Any = None  # keeps an uncached run's temporary folder alive

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, rows: Any) -> "Recall":
        index = np.arange(len(self))[rows] if isinstance(rows, slice) else np.atleast_1d(rows)
        chosen = np.arange(len(self))[index] if index.size else index
        if not chosen.size:
            raise RelrecallError("That selects no examples. Choose at least one row.")
        examples = replace(
            self.examples,
            items=tuple(self.examples[row] for row in chosen),
            settings=self.examples.settings
            | {"subset_of": self.examples.settings.get("subset_of", len(self))},
        )
        prompts = tuple(self.prompts[row] for row in chosen)
        return replace(self, examples=examples, prompts=prompts, _store=self._store.subset(chosen.tolist()))

    def __repr__(self) -> str:
        return f"Recall({len(self)} examples of {self.examples.settings.get('data')}, {self.model.name})"

    def features(self, feature: FeatureName = "att_h") -> Tensor:
        """[example, layer, head, unit] for a per-head feature, else [example, layer, unit]."""
        projection = self._projection(feature)
        announce(f"Computing {feature}", memory=4 * len(self) * projection.size, device=self.model.device)
        values = projection.everything(self._rows(projection))
        return values if projection.per_head else values[:, :, 0]

    def to_frame(self) -> pd.DataFrame:
        return self.examples.to_frame().assign(tokens=[len(prompt.token_ids) for prompt in self.prompts])

    def _repr_html_(self) -> str:
        from relrecall.views.blocks import preview

        return preview(repr(self), self.to_frame())

    @property
    def _settings(self) -> dict[str, Any]:
        return self.model._settings | self.examples.settings | {"examples": len(self)}

    def _projection(self, feature: str) -> Projection:
        projection = Projection(self.model, feature)
        if not set(projection.factors) <= set(self._store.shapes):
            raise RelrecallError(f"{feature} was not extracted. Add it to extract(features=...).")
        require_subjects(projection, self.prompts)
        if self.model._fingerprint() != self._fingerprint:
            raise RelrecallError("The model's weights have changed since extract(). Call it again.")
        return projection

    def _distinct_rows(self) -> list[int]:
        """The first row of each distinct prompt."""
        return sorted(
            {prompt.token_ids: row for row, prompt in reversed(list(enumerate(self.prompts)))}.values()
        )

    def _rows(self, projection: Projection) -> Rows:
        return Rows(self._store, projection.factors, self.model.device)


def require_recall(recall: Recall) -> Recall:
    if not isinstance(recall, Recall):
        raise RelrecallError("This takes what extract(model, examples) returns. Call that first.")
    return recall


def require_subjects(projection: Projection, prompts: Sequence[Prompt]) -> None:
    if projection.source == "z_e1" and any(prompt.subject_position is None for prompt in prompts):
        raise RelrecallError(
            f"{projection.name} reads the subject before the object, and some examples have it after. "
            "Load them with order='subject-first'."
        )
