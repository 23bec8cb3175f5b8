"""How the final state `z` moves with the subject's state `s`, at any layers.

Nothing before the subject's last token depends on `s`, so that part runs once. One backward sweep then gives every
layer's Jacobian. Where only a few products with it are needed, forward derivatives give those alone.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd import forward_ad

from relrecall.errors import RelrecallError
from relrecall.network.runner import Runner
from relrecall.network.running.passes import Patch, Resume
from relrecall.network.running.places import Place, every_layer
from relrecall.questions.engine.batches import LAST, Batch, run_paths
from relrecall.questions.engine.budget import memory_of, token_bytes
from relrecall.questions.engine.prefixes import Prefix, opening_of
from relrecall.questions.question import Question
from relrecall.runs.resources import batches, readable_size, shrinking
from relrecall.runs.transfers import upload

MOST_ROWS_ON_CPU = 256  # more no longer fit the cache


class Tail:
    """A prompt from its subject's last token on. If the model cannot reuse a prefix, the whole prompt."""

    def __init__(self, runner: Runner, question: Question, memory_budget: float | None) -> None:
        runner.require("patches", "A linear relational embedding")
        self._runner, self._budget, self._path = runner, memory_of(runner, memory_budget), question.path()
        self._prefix = Prefix(runner, opening_of(runner, [self._path], question.subject_tokens[-1]))
        self._subject = question.subject_tokens[-1] - self._prefix.length
        self._final: Place = ("resid", runner.n_layers - 1)

    def jacobians(self, layers: Sequence[int]) -> Float[Tensor, "layer d_model d_model"]:
        """`dz / ds` at each layer, on the model's device."""
        runner, width = self._runner, self._runner.d_model
        with torch.inference_mode(False), torch.enable_grad():
            nudges = [torch.zeros(width, device=runner.device, requires_grad=True) for _ in layers]
            patches = [self._adding(layer, nudge) for layer, nudge in zip(layers, nudges, strict=True)]
            step = replace(self._prefix.followed_by([self._path], patches, [self._final]), mode="gradient")
            z = runner.run(step).states[self._final][0, -1]
            if not z.requires_grad:
                raise RelrecallError(
                    "A Hook cuts the gradient between the subject and the last token. Do not detach in it."
                )

            def row_of(direction: Tensor) -> Tensor:
                return torch.stack(
                    torch.autograd.grad(z, nudges, direction, retain_graph=True, materialize_grads=True)
                )

            def rows_of(units: Sequence[int]) -> Tensor:
                directions = upload(units, z.device)[:, None] == torch.arange(width, device=z.device)
                return torch.vmap(row_of)(directions.to(z))

            result = torch.empty(len(layers), width, width, device=runner.device)
            done = 0
            for units in batches(range(width), self._rows_at_once(len(layers))):
                for rows in shrinking(rows_of, units):
                    result[:, done : done + len(rows)] = rows.transpose(0, 1)
                    done += len(rows)
        return result

    @property
    def has_forward_derivatives(self) -> bool:
        return (
            self._runner.network.dtype == "float32"
            and self._prefix.length > 0
            and not self._runner.network.layers.experts  # torch's grouped products have none
            and self._runner.holds("packing")
        )

    def products(
        self, layer: int, vectors: Float[Tensor, "vector d_model"]
    ) -> Float[Tensor, "vector d_model"]:
        """`vectors @ jacobian.T`, without the Jacobian."""

        def run(rows: Sequence[int]) -> Tensor:
            residual = self._residuals[layer].repeat(len(rows), 1, 1)
            tangent = torch.zeros_like(residual)
            tangent[:, self._subject] = vectors[rows[0] : rows[-1] + 1].to(residual)
            with torch.inference_mode(False), forward_ad.dual_level():
                resume = Resume(layer + 1, forward_ad.make_dual(residual, tangent))
                step = self._prefix.followed_by([self._path] * len(rows), record=[self._final], resume=resume)
                z = self._runner.run(step).states[self._final][:, -1]
                return forward_ad.unpack_dual(z).tangent.to(self._runner.device)

        parts = [
            part
            for rows in batches(range(len(vectors)), self._rows_at_once(0))
            for part in shrinking(run, rows)
        ]
        return torch.cat(parts)

    @functools.cached_property
    def _residuals(self) -> list[Float[Tensor, "1 token d_model"]]:
        places = every_layer("resid", self._runner.n_layers)
        with torch.inference_mode(False):
            states = self._runner.run(self._prefix.followed_by([self._path], record=places)).states
        return [states[place] for place in places]

    def _adding(self, layer: int, change: Float[Tensor, " d_model"]) -> Patch:
        def add(residual: Tensor) -> Tensor:
            at_subject = torch.arange(residual.shape[1], device=residual.device) == self._subject
            return residual + at_subject[:, None] * change.to(residual)

        return Patch(("resid", layer), add)

    def _rows_at_once(self, n_jacobians: int) -> int:
        """A row holds one block's activations and keys at a time, and its part of each Jacobian."""
        runner = self._runner
        width = max(runner.d_model, runner.n_heads * runner.d_head)
        d_mlp = runner.network.bridge.cfg.d_mlp or 4 * width
        n_keys = len(self._path.ids)
        per_token = 12 * width + 6 * d_mlp + 4 * runner.n_heads * n_keys
        row_bytes = 4 * (
            (n_keys - self._prefix.length) * per_token + 8 * n_keys * width + 3 * n_jacobians * width
        )
        if self._budget < row_bytes:
            raise RelrecallError(
                f"One row of a Jacobian takes {readable_size(row_bytes)} here. Raise memory_budget."
            )
        most = int(self._budget // row_bytes)
        return min(most, MOST_ROWS_ON_CPU) if runner.device.type == "cpu" else most


def after_edits(
    runner: Runner,
    questions: Sequence[Question],
    layers: Sequence[int],
    changes: Float[Tensor, "edit fact d_model"],
) -> Float[Tensor, "edit fact d_model"]:
    """Each question's `z` when each of its changes is added to `s`, at that edit's layer."""
    paths = [
        question.path({question.subject_tokens[-1]: (edit, fact)})
        for fact, question in enumerate(questions)
        for edit in range(len(layers))
    ]
    own_layers, final = upload(layers, runner.device), ("resid", runner.n_layers - 1)

    def run(batch: Batch) -> Tensor:
        marks = batch.marked()
        subjects = batch.numbered(list(marks))
        edits, facts = upload(list(marks.values()), runner.device).T

        def add(layer: int, residual: Tensor) -> Tensor:
            change = changes[edits, facts] * (own_layers[edits, None] == layer)
            return residual.index_put(subjects.beside(residual), subjects.of(residual) + change.to(residual))

        patches = [Patch(("resid", layer), functools.partial(add, layer)) for layer in set(layers)]
        last = batch.tokens([-1] for _ in batch.paths)
        return last.of(batch.run(patches, [final]).states[final]).to(runner.device, torch.float32)

    each = token_bytes(runner, unembedded=0)
    finals = torch.cat(list(run_paths(runner, paths, run, read_from=LAST, bytes_per_token=each)))
    return finals.unflatten(0, (len(questions), -1)).transpose(0, 1)
