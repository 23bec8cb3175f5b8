"""The work behind `Model`'s public verbs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.errors import RelrecallError
from relrecall.network.editing.edits import Edit, Hook
from relrecall.network.runner import Runner
from relrecall.network.running.passes import Packing, Pass, Path, Resume, Shortcuts
from relrecall.network.running.places import Place
from relrecall.network.sites import require_hook_point, site_and_layers
from relrecall.questions.engine.batches import LAST, Batch, run_by_length
from relrecall.questions.engine.budget import budget_of, token_bytes
from relrecall.runs.resources import batches, shrinking
from relrecall.runs.transfers import upload

Value = TypeVar("Value")
_AFTER_THE_BLOCKS = ("ln_final.", "unembed.", "hook_unembed")


def logits(runner: Runner, paths: Sequence[Path], last: bool) -> list[Tensor]:
    runner.warn_of_idle_edits(paths)

    def run(batch: Batch, _: Sequence[int]) -> Sequence[Tensor]:
        positions = [[-1] if last else range(len(path.ids)) for path in batch.paths]
        found = batch.run(logits_at=batch.tokens(positions)).logits
        return list(found) if last else found.split(list(map(len, positions)))

    return run_by_length(runner, paths, run, LAST if last else 0)


def activations(runner: Runner, paths: Sequence[Path], site: str, layer: int | None) -> list[Tensor]:
    places = _places(runner, site, layer)
    is_hook_point = isinstance(places[0], str)
    runner.warn_of_idle_edits(paths)

    def run(batch: Batch, _: Sequence[int]) -> list[Tensor]:
        states = batch.run(record=places).states
        stacked = torch.stack([states[place].to(runner.device, torch.float32) for place in places])
        if site != "scores" and not site.endswith("attn_scores"):  # a mask may be -inf
            runner.require_finite(stacked)
        if is_hook_point:  # a few have no batch axis
            return [stacked[0].squeeze(0)]
        return list(stacked.transpose(0, 1) if layer is None else stacked[0])

    if is_hook_point:
        return [state for path in paths for state in run_by_length(runner, [path], run)]
    return run_by_length(runner, paths, run)


def unembed(runner: Runner, residual: Any) -> Float[Tensor, "*batch vocab"]:
    is_array = isinstance(residual, Tensor) or hasattr(residual, "__array__")
    if not is_array or residual.shape[-1:] != (runner.d_model,):
        raise RelrecallError(
            f"unembed takes a tensor whose last axis is d_model = {runner.d_model}, as activations(text, 'resid') is."
        )
    rows = torch.as_tensor(residual).reshape(-1, runner.d_model)
    return torch.cat(list(unembedded(runner, rows, lambda logits, _: logits))).reshape(
        *residual.shape[:-1], -1
    )


def unembedded(
    runner: Runner, residuals: Float[Tensor, "row d_model"], read: Callable[[Tensor, slice], Value]
) -> Iterator[Value]:
    """Yield `read(logits, rows)` for the residuals, as many rows at a time as the budget allows."""
    runner.require("unembedding", "unembed")
    final = runner.with_only([edit for edit in runner.edits if _acts_after_the_blocks(edit)])
    residuals = upload(residuals, runner.device).to(getattr(torch, runner.compute_dtype))
    at_once = max(1, budget_of(runner, token_bytes(runner)).tokens)
    if final.has_hooks:
        at_once = int(min(runner.tokenizer.max_tokens, runner.window))
    # Given no mask, transformers waits for the device to learn whether the rows are packed.
    gives_mask = runner.device.type != "cpu" and final.can_pack(1, 1)

    def run(numbers: Sequence[int]) -> Value:
        rows = slice(numbers[0], numbers[-1] + 1)
        # A Hook sees a prompt's tokens together. Otherwise, rows of one token need no attention mask.
        states = residuals[None, rows] if final.has_hooks else residuals[rows, None]
        ids = torch.zeros(states.shape[:2], dtype=torch.long)
        packing = Packing(ids, torch.ones(len(ids), 1, 1, dtype=torch.bool)) if gives_mask else None
        shortcuts = Shortcuts(packing=packing, resume=Resume(runner.n_layers, states.clone()))
        return read(
            final.run(Pass(ids, logits_at=range(ids.shape[1]), shortcuts=shortcuts)).logits.flatten(0, 1),
            rows,
        )

    for numbers in batches(range(len(residuals)), at_once):
        yield from shrinking(run, numbers)


def _places(runner: Runner, site: str, layer: int | None) -> list[Place]:
    if isinstance(site, str) and "hook_" in site:
        require_hook_point(runner, site)
        if layer is not None:
            raise RelrecallError(f"{site} names one place. Leave layer out.")
        return [site]
    site, layers = site_and_layers(runner, site, layer)
    return [(site, each) for each in layers]


def _acts_after_the_blocks(edit: Edit) -> bool:
    return isinstance(edit, Hook) and edit.name.startswith(_AFTER_THE_BLOCKS)
