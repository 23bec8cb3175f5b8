"""How a probe or a map knows its model again: by what one reference prompt does to it, without any edits.

Unlike a hash of the weights, this survives other devices, dtypes and TransformerLens versions.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxtyping import Float
from torch import Tensor

from relrecall.errors import RelrecallError
from relrecall.models.load import model_from_settings
from relrecall.models.model import Model
from relrecall.network.runner import Runner
from relrecall.network.running.invariants import relative_error
from relrecall.network.running.precision import ROUNDING

REFERENCE_SENTENCE = (
    "The Tay Bridge spans the River Tay.",
    "Tay Bridge",
    "River Tay",
)  # part of the saved format


class ReferenceStates(NamedTuple):
    states: Float[Tensor, "layer unit"]
    ids: tuple[int, ...]  # empty in a probe that was saved without them


class ModelLink:
    """The model that a result runs. That of a saved result is loaded when it is first needed."""

    def __init__(self, model: Model | None = None) -> None:
        self._model = model

    def model(self, settings: Mapping[str, Any]) -> Model:
        if self._model is None:
            self._model = model_from_settings(settings)
        return self._model


def require_same_states(
    runner: Runner, found: ReferenceStates, saved: ReferenceStates, settings: Mapping[str, Any], what: str
) -> None:
    precisions = [runner.compute_dtype, settings.get("compute_dtype") or settings["dtype"]]
    if runner.network.dtype != settings["dtype"]:  # then the weights' own rounding differs too
        precisions += [runner.network.dtype, settings["dtype"]]
    tolerance = max(ROUNDING[precision] for precision in precisions)
    has_same_states = (
        found.states.shape == saved.states.shape and relative_error(found.states, saved.states) <= tolerance
    )
    if not has_same_states or saved.ids not in ((), found.ids):
        raise RelrecallError(
            f"This {what} was fitted on {settings['model']}; the weights, tokenizer or chat template of "
            f"{runner.name} are not the ones it saw. Load that model, or fit a {what} on this one."
        )


def fitted_on(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with which a probe or a map was fitted, whatever edits it has been set to read since."""
    return dict(settings.get("fitted_on", settings))


def with_edits_of(runner: Runner, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a probe or a map that is set to read this model, so that its edits are saved with it."""
    original, edits = fitted_on(settings), runner.settings.get("edits")
    if edits == original.get("edits"):
        return original
    unedited = {name: value for name, value in original.items() if name != "edits"}
    return unedited | ({"edits": edits} if edits else {}) | {"fitted_on": original}
