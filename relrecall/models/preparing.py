"""Making an edit ready for a model: checking that it fits and acts, and computing its means."""

from dataclasses import replace

import torch
from torch import Tensor

from relrecall.errors import RelrecallError
from relrecall.models import verbs
from relrecall.models.editing.edits import Ablate, Edit, Hook, ScaleAttention, ScaleHeads, Steer, scaled_site
from relrecall.models.engine.batches import Batch, run_paths
from relrecall.models.framing import Framing
from relrecall.models.runner import Runner
from relrecall.models.running.places import Place, hook_name


def prepared(runner: Runner, framing: Framing, edit: Edit) -> Edit:
    """The edit, with any means computed. `runner` has the earlier edits in force."""
    if isinstance(edit, Hook):
        verbs.require_hook_point(runner, edit.name)
        runner.invariants.takes_effect(edit.name)  # which fails if no pass reaches it
    elif isinstance(edit, Steer):
        verbs.require_layer(runner, edit.layer)
        if len(edit.vector) != runner.d_model:
            raise RelrecallError(
                f"Steer's vector has {len(edit.vector)} numbers, and d_model is {runner.d_model}."
            )
        _require_effect(runner, [("resid", edit.layer)])
    elif isinstance(edit, Ablate):
        return _prepared_ablation(runner, framing, edit)
    elif isinstance(edit, ScaleHeads | ScaleAttention):
        verbs.require_heads(runner, edit.heads)
        _require_effect(runner, [(scaled_site(edit), layer) for layer, _ in edit.heads])
    else:
        raise RelrecallError(
            f"with_edits takes rr.Ablate, rr.Steer, rr.ScaleHeads, rr.ScaleAttention and rr.Hook, not {edit!r:.60}."
        )
    return edit


def _prepared_ablation(runner: Runner, framing: Framing, edit: Ablate) -> Ablate:
    verbs.require_heads(runner, edit.heads)
    for layer in edit.mlps:
        verbs.require_layer(runner, layer)
        runner.unedited.require("additive", "Ablating an MLP")
    places: list[Place] = [("z", layer) for layer, _ in edit.heads]
    places += [("mlp", layer) for layer in edit.mlps]
    _require_effect(runner, places)
    if edit.mean_over is not None:
        return replace(edit, mean_over=None, means=_means(runner, framing, edit, places))
    sizes = [runner.d_head] * len(edit.heads) + [runner.d_model] * len(edit.mlps)
    if edit.means is not None and list(map(len, edit.means)) != sizes:
        raise RelrecallError(
            "This Ablate's means are of another model. Give mean_over= to compute them afresh."
        )
    return edit


def _require_effect(runner: Runner, places: list[Place]) -> None:
    for place in places:
        if not runner.invariants.takes_effect(place):
            raise RelrecallError(
                f"{runner.name} ignores changes to {hook_name(place)}, so this edit would do nothing. "
                "Change the weights instead."
            )


def _means(runner: Runner, framing: Framing, edit: Ablate, places: list[Place]) -> list[Tensor]:
    assert edit.mean_over is not None
    if isinstance(edit.mean_over, str) or not (paths := verbs.paths_of(runner, framing, edit.mean_over)):
        raise RelrecallError(
            "mean_over takes a list of one or more texts, or what load_examples or load_facts returns."
        )

    def sums(batch: Batch) -> list[Tensor]:
        tokens = batch.tokens([range(len(path.ids)) for path in batch.paths])
        states = batch.run(record=places).states
        at_tokens = [tokens.of(states["z", layer])[:, head] for layer, head in edit.heads]
        at_tokens += [tokens.of(states["mlp", layer]) for layer in edit.mlps]
        return [state.cpu().double().sum(0) for state in at_tokens]

    n_tokens = sum(len(path.ids) for path in paths)
    by_part = zip(*run_paths(runner, paths, sums), strict=True)
    return [runner.require_finite(torch.stack(totals).sum(0) / n_tokens) for totals in by_part]
