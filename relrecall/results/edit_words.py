"""The edits that a result's settings record, in words."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from relrecall.results.phrases import describe_layers, listed

NAMED = 8  # the most heads, neurons or edits that are listed


def describe_edits(edits: Sequence[Mapping[str, Any]]) -> str:
    """Such as "heads 9.8 and 10.0 are set to zero; a vector is added to the residual stream in layer 3"."""
    return "; ".join(_first([_describe(edit) for edit in edits]))


def _describe(edit: Mapping[str, Any]) -> str:
    token = edit.get("token")
    at = "" if token is None else f", at {_token(token)}"
    match edit["edit"]:
        case "Ablate":
            heads, mlps, neurons = (edit.get(name) or () for name in ("heads", "mlps", "neurons"))
            parts = [
                _units("head", heads),
                f"the MLP{'s' * (len(mlps) > 1)} of {describe_layers(mlps)}" if mlps else "",
                _units("neuron", neurons),
            ]
            verb = "is" if len(heads) + len(mlps) + len(neurons) == 1 else "are"
            value = "zero" if edit.get("means") is None and "mean_over" not in edit else "the mean"
            return f"{listed(list(filter(None, parts))) or 'no parts'} {verb} set to {value}{at}"
        case "Steer":
            scale, layers = _factor(edit["scale"]), _layers(edit["layer"])
            return f"a vector times {scale} is added to the residual stream in {layers}{at}"
        case "ScaleHeads":
            return f"the output of {_units('head', edit['heads'])} is multiplied by {_factor(edit['factor'])}{at}"
        case "ScaleAttention":
            return (
                f"the attention of {_units('head', edit['heads'])} to {_token(edit['to'], is_whole=True)} is "
                f"multiplied by {_factor(edit['factor'])}{' before the softmax' * bool(edit.get('before_softmax'))}{at}"
            )
        case "BlockAttention":
            return f"attention to {_token(edit['to'], is_whole=True)} is blocked in {_layers(edit['layers'])}{at}"
        case "Replace":
            head = "" if edit["head"] is None else f" of head {edit['head']}"
            how = "replaced by" if isinstance(edit["share"], Real) and edit["share"] == 1 else "mixed with"
            return f"{edit['site']!r}{head} in {_layers(edit['layer'])} is {how} a given value{at}"
        case "AddLowRank":
            return f"a change of low rank is added to the MLP's output matrix in {_layers(edit['layer'])}"
        case "Hook":
            return f"the function {edit['fn']} runs on {edit['name']}{at}"
    return f"a {edit['edit']} is in force"


def _first(words: list[str]) -> list[str]:
    return words if len(words) <= NAMED else [*words[:NAMED], f"{len(words) - NAMED:,} more"]


def _units(noun: str, places: Sequence[Sequence[int]]) -> str:
    """Each as its layer and its place in it."""
    names = _first([f"{layer}.{place}" for layer, place in places])
    return f"{noun}{'s' * (len(places) > 1)} {listed(names)}" if places else ""


def _layers(layers: Any) -> str:
    return "every layer" if layers is None else describe_layers(np.ravel(layers).tolist())


def _factor(factor: Any) -> str:
    return f"{factor:.3g}" if isinstance(factor, Real) else "a given factor"


def _token(token: Any, *, is_whole: bool = False) -> str:
    if isinstance(token, str):
        return repr(token)
    if not isinstance(token, Mapping):
        places = list(map(str, np.ravel(token)))
        return f"position{'s' * (len(places) > 1)} {listed(_first(places))}"
    if token["span"] == "last":
        return "the last token"
    return f"the {token['span']}" + ("" if is_whole or token.get("whole") else "'s last token")
