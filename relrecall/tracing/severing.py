"""Restoring the subject's last token with and without severing, for one prompt or for facts."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from relrecall.results.intervals import mean_over_first_axis
from relrecall.results.phrases import framing_in_brackets
from relrecall.tracing.phrases import OWN_BASELINE
from relrecall.tracing.result import MEASURE_WORDS, Trace, effect_bounds, effect_maps
from relrecall.tracing.studies.averages import AT_SUBJECT, ROLES
from relrecall.tracing.studies.known_result import KnownFacts, mean_maps, traced_clusters
from relrecall.views.blocks import Curves, HeatMaps


def maps_of(result: Trace | KnownFacts) -> list[HeatMaps]:
    """Maps of tokens outline the strongest cell of the subject's last token."""
    if isinstance(result, Trace):
        return [effect_maps([result], at_subject=result.kind != "head")]
    return list(mean_maps(result))


def severed_curves(results: Mapping[str, Trace | KnownFacts]) -> list[Curves]:
    """A curve for each named resid trace, with its 95% intervals; no figure if nothing was traced."""
    first, tables = next(iter(results.values())), []
    if isinstance(first, KnownFacts) and not first.effects:
        return []
    for name, result in results.items():
        effects, clusters = _at_subject(result)
        tables.append(
            mean_over_first_axis(
                effects, "effect", clusters=clusters, bounds=effect_bounds(result.measure), layer=None
            ).assign(trace=name)
        )
    over = "draws of noise" if isinstance(first, Trace) else "facts"
    bars = f" Bars are 95% intervals over {len(effects):,} {over}." if len(effects) > 1 else ""
    curves = Curves(
        pd.concat(tables, ignore_index=True),
        x="layer",
        y="effect",
        by="trace",
        title=f"Restoring the subject's last token{framing_in_brackets(first.settings)}",
        y_title=f"indirect effect ({MEASURE_WORDS[first.measure]})",
        caption=(
            "Where a severed curve lies below the unsevered one, the restored state needs that token's later MLPs, or "
            f"its attention, to act. {OWN_BASELINE}{bars}"
        ),
    )
    return [curves]


def _at_subject(result: Trace | KnownFacts) -> tuple[Float[Tensor, "observation layer"], list[Any]]:
    """The effects by draw for a prompt, or by fact; and their clusters."""
    if isinstance(result, Trace):
        return result.effect_samples[:, result.rows.index(result.subject_tokens[-1])], []
    return result.effects["noise", "resid"][:, ROLES.index(AT_SUBJECT)], traced_clusters(result)
