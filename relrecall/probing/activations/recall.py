"""Examples together with the model's state at their recall positions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from relrecall.datasets.examples import Examples
from relrecall.errors import RelrecallError, gathering_warnings, with_warnings
from relrecall.models.model import Model, runner_of
from relrecall.network.runner import Runner
from relrecall.network.running.precision import in_full_precision
from relrecall.probing.activations.features import FeatureName, Projection
from relrecall.probing.activations.holding_out import fact_numbers, hold_out, warn_of_overlap
from relrecall.probing.activations.prompts import THE_PAPERS, ProbePrompt, Prompter, Wording
from relrecall.probing.activations.store import ExampleFactors, Store
from relrecall.probing.activations.storing import stored_factors
from relrecall.questions.question import Question
from relrecall.runs.cache import cache_folder
from relrecall.runs.jobs import Client
from relrecall.runs.resources import announce
from relrecall.views.markup import preview


@dataclass(frozen=True)
class Extraction:
    """Stored factors, and the state of the model that gave them."""

    store: Store
    model_settings: dict[str, Any]
    fingerprint: str
    scaffold_ids: tuple[int, ...]
    errors_under_edits: dict[str, float]
    scratch: Any  # keeps an uncached run's temporary folder alive
    wording: Wording

    @classmethod
    def of(
        cls, runner: Runner, store: Store, scratch: Any = None, wording: Wording = THE_PAPERS
    ) -> "Extraction":
        scaffold_ids = Prompter(runner.tokenizer, wording).scaffold_ids
        return cls(
            store,
            runner.settings,
            runner.fingerprint,
            scaffold_ids,
            runner.errors_under_edits,
            scratch,
            wording,
        )


@dataclass(frozen=True, eq=False, repr=False)
class Recall:
    """What `extract` returns. `recall[rows]` takes a slice, row numbers or a mask, and copies nothing.

    Attributes:
        model: The model, with its edits.
        examples: The sentences.
        prompts: Each one's `token_ids` up to the position that is read, its `object_ids` and its `subject_position`.
        warnings: What was warned of while it was made. Results that use it keep them.
    """

    model: Model
    examples: Examples
    prompts: tuple[ProbePrompt, ...]
    _extraction: Extraction
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, rows: Any) -> "Recall":
        index = rows if isinstance(rows, slice) else np.atleast_1d(rows)
        chosen = np.arange(len(self))[index].tolist() if np.size(index) else []  # type: ignore[arg-type]
        if not chosen:
            raise RelrecallError("That selects no examples. Choose at least one row.")
        extraction = replace(self._extraction, store=self._extraction.store.subset(chosen))
        prompts = tuple(self.prompts[row] for row in chosen)
        return replace(self, examples=self.examples.take(chosen), prompts=prompts, _extraction=extraction)

    def __repr__(self) -> str:
        return f"Recall({len(self)} examples of {self.examples.settings.get('data')}, {self.model.name})"

    @in_full_precision()
    def features(self, feature: FeatureName = "att_h") -> Tensor:
        """A feature's values: [example, layer, head, unit] for a per-head feature, else [example, layer, unit].

        Args:
            feature: "att_h", "z", "att_e1_h", "mlp_h" or "mlp_e1_h", which are per head; or "attention",
                "att_e1", "mlp_e1" or "mlp". A unit is one of d_model; for `z`, of d_head; and for the `mlp`
                features, of d_mlp.
        """
        source = open_feature(self, feature)
        projection = source.projection
        announce(f"Computing {feature}", memory=4 * len(self) * projection.size, device=projection.device)
        values = projection.everything(source.rows(np.arange(len(self))))
        return values if projection.per_head else values[:, :, 0]

    def halves(self) -> tuple["Recall", "Recall"]:
        """One half to fit a probe on, and one to test it on. Each has every other fact of each relation.

        Templated facts are halved by subject and by template, as far as they allow, so that the probe is tested on
        neither one that it has seen. Of identical prompts, only the first is kept.
        """
        parts = hold_out(self.examples, distinct_rows(self), one_in=2)
        if not parts.unseen:
            raise RelrecallError(
                "Half of each relation's facts are held out, and none has two. Give more facts."
            )
        with gathering_warnings() as gathered:
            warn_of_overlap(self.examples, parts)
        whole = with_warnings(self, gathered)
        return whole[parts.fitting], whole[parts.unseen]

    @property
    def labels(self) -> np.ndarray:
        """Each example's relation, as scikit-learn's `y`."""
        return np.array([example.relation for example in self.examples])

    def to_frame(self) -> pd.DataFrame:
        """One row per example, with the number of its prompt's `tokens`."""
        return self.examples.to_frame().assign(tokens=[len(prompt.token_ids) for prompt in self.prompts])

    def _repr_html_(self) -> str:
        return preview(repr(self), self.to_frame())


@dataclass(frozen=True)
class FeatureSource:
    """One feature of a `Recall`'s examples, on whichever machine works on them."""

    projection: Projection
    store: Store

    def rows(self, numbers: np.ndarray) -> ExampleFactors:
        return ExampleFactors(
            self.store.subset(numbers.ravel().tolist()), self.projection.factors, self.projection.device
        )


def folder_of(runner: Runner, scratch: Any) -> Path:
    """Where a model's factors are stored: in the cache, unless there is a temporary folder."""
    return Path(scratch.name) if scratch else cache_folder("activations") / runner.fingerprint


def open_feature(recall: Recall, feature: str, client: Client | None = None) -> FeatureSource:
    return open_features(recall, [feature], client)[0]


def open_features(recall: Recall, features: Sequence[str], client: Client | None) -> list[FeatureSource]:
    """What they need and was not extracted takes one more pass. Refuses an inexact one, and a changed model."""
    extraction, runner = require_recall(recall)._extraction, runner_of(recall.model)
    if runner.fingerprint != extraction.fingerprint:
        raise RelrecallError("The model's weights or adapters have changed since extract(). Call it again.")
    if Prompter(runner.tokenizer, extraction.wording).scaffold_ids != extraction.scaffold_ids:
        raise RelrecallError(
            "The model's chat template or tokenizer has changed since extract(). Call it again."
        )
    runner, store = runner.knowing(extraction.errors_under_edits), extraction.store
    projections = [Projection(runner, feature) for feature in features]
    for projection in projections:
        require_subjects(projection, recall.prompts)
        if not (runner.is_cacheable or set(projection.factors) <= set(store.shapes)):
            raise RelrecallError(f"{projection.name} was not extracted. Add it to extract(features=...).")
    if missing := sorted({name for each in projections for name in each.factors} - set(store.shapes)):
        store.add(
            stored_factors(runner, recall.prompts, missing, folder_of(runner, extraction.scratch), client)
        )
    return [FeatureSource(projection, store) for projection in projections]


def settings_of(recall: Recall) -> dict[str, Any]:
    extraction = recall._extraction
    return (
        extraction.model_settings
        | recall.examples.settings
        | {"examples": len(recall)}
        | extraction.wording.settings
    )


def wording_of(recall: Recall) -> Wording:
    return recall._extraction.wording


def questions_of(recall: Recall) -> list[Question]:
    """Each example's prompt, with the object that comes next as its target."""
    if wording_of(recall).position != "before-object":
        raise RelrecallError(
            "This watches the object that comes next. Extract with position='before-object'."
        )
    prompter = Prompter(runner_of(recall.model).tokenizer, wording_of(recall))
    return list(map(prompter.question, recall.examples))


def example_clusters(examples: Examples, rows: Iterable[int] | None = None) -> list[np.ndarray]:
    """One clustering of some of the examples, by default all: by fact, or by subject if they have templates."""
    is_templated = any(example.template for example in examples)
    subjects = np.array([example.subject for example in examples])
    groups = pd.factorize(subjects)[0] if is_templated else fact_numbers(examples)
    return [groups if rows is None else groups[list(rows)]]


def distinct_rows(recall: Recall) -> list[int]:
    """The first row of each distinct prompt."""
    first_rows: dict[tuple[int, ...], int] = {}
    for row, prompt in enumerate(recall.prompts):
        first_rows.setdefault(prompt.token_ids, row)
    return list(first_rows.values())


def relation_names_of(recall: Recall) -> dict[str, str]:
    """Those of its own examples' relations, and not of any that were sliced away."""
    relations = set(recall.labels)
    return {label: name for label, name in recall.examples.relation_names.items() if label in relations}


def require_recall(recall: Recall) -> Recall:
    if not isinstance(recall, Recall):
        raise RelrecallError("This takes what extract(model, examples) returns. Call that first.")
    return recall


def require_subjects(projection: Projection, prompts: Sequence[ProbePrompt]) -> None:
    if projection.source == "z_e1" and any(prompt.subject_position is None for prompt in prompts):
        raise RelrecallError(
            f"{projection.name} reads the subject before the object, and some examples have it after. "
            "Load them with order='subject-first'."
        )
