"""Making an edit ready for a model: checking that it fits and acts, and computing its means."""

from dataclasses import replace

import torch
from torch import Tensor

from relrecall.errors import RelrecallError
from relrecall.models import verbs
from relrecall.models.editing.edits import Ablate, Edit, Hook, Steer
from relrecall.models.runner import Runner
from relrecall.models.running.passes import Pass
from relrecall.models.running.places import Place, hook_name


def prepared(runner: Runner, edit: Edit) -> Edit:
    """`runner` has the earlier edits in force."""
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
        if isinstance(edit.token, str):
            return replace(edit, token_ids=_spellings(runner, edit.token))
    elif isinstance(edit, Ablate):
        return _prepared_ablation(runner, edit)
    else:
        raise RelrecallError(f"with_edits takes rr.Ablate, rr.Steer and rr.Hook, not {edit!r:.60}.")
    return edit


def _spellings(runner: Runner, text: str) -> list[tuple[int, ...]]:
    tokenizer, text = runner.tokenizer, text.strip()
    first = tokenizer.encode(text, [(0, len(text))], bos=False).ids
    return sorted({first, tokenizer.continuation("in\n", text), tokenizer.continuation("in", f" {text}")})


def _prepared_ablation(runner: Runner, edit: Ablate) -> Ablate:
    verbs.require_heads(runner, edit.heads)
    for layer in edit.mlps:
        verbs.require_layer(runner, layer)
        runner.unedited.require("additive", "Ablating an MLP")
    places: list[Place] = [("z", layer) for layer, _ in edit.heads]
    places += [("mlp", layer) for layer in edit.mlps]
    _require_effect(runner, places)
    if edit.mean_over is not None:
        return replace(edit, mean_over=None, means=_means(runner, edit, places))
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


def _means(runner: Runner, edit: Ablate, places: list[Place]) -> list[Tensor]:
    if isinstance(edit.mean_over, str) or not (texts := verbs.texts_of(edit.mean_over)):
        raise RelrecallError(
            "mean_over takes a list of one or more texts, or what load_examples or load_facts returns."
        )
    totals: dict[Place, Tensor] = dict.fromkeys(places, torch.zeros(()))

    def add(prompts: list[verbs.Ids]) -> list[int]:
        for place, state in runner.run(Pass(prompts, record=places)).states.items():
            totals[place] = totals[place] + state.cpu().double().sum((0, 1))
        return list(map(len, prompts))

    n_tokens = sum(verbs.map_prompts(runner, texts, add))
    sums = [totals["z", layer][head] for layer, head in edit.heads] + [
        totals["mlp", layer] for layer in edit.mlps
    ]
    return [runner.require_finite(total / n_tokens) for total in sums]
