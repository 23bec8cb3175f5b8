"""How the final state `z` moves with the subject's state `s`, at any layers.

Nothing before the subject's last token depends on `s`, so that part runs once. One backward sweep then gives every
layer's Jacobian. Where only a few products with it are needed, forward derivatives give those alone.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd import forward_ad

from relrecall.errors import RelrecallError
from relrecall.models.runner import Runner
from relrecall.models.running.passes import Pass, Past, Patch, Resume, Shortcuts
from relrecall.models.running.places import Place
from relrecall.questions.query import Query
from relrecall.runs.resources import batches, readable_size, shrinking

MOST_ROWS_ON_CPU = 256  # more no longer fit the cache


class Tail:
    """A prompt from its subject's last token on. If the model cannot reuse a prefix, the whole prompt."""

    def __init__(self, runner: Runner, query: Query, memory_budget: float) -> None:
        runner.require("patches", "A linear relational embedding")
        self._runner, self._budget, self._n_keys = runner, memory_budget, len(query.ids)
        position, self._past = query.subject[1] - 1, None
        start = position if runner.can_reuse_prefix(len(query.ids)) else 0
        if start:
            self._past = Past()
            with torch.inference_mode(False):
                runner.run(Pass([query.ids[:start]], shortcuts=Shortcuts(self._past)))
            self._past.freeze()
        self._ids, self._subject = query.ids[start:], position - start
        self._final: Place = ("resid", runner.n_layers - 1)

    def jacobians(self, layers: Sequence[int]) -> Float[Tensor, "layer d_model d_model"]:
        """On the CPU."""
        runner, width = self._runner, self._runner.d_model
        with torch.inference_mode(False), torch.enable_grad():
            nudges = [torch.zeros(width, device=runner.device, requires_grad=True) for _ in layers]
            patches = [self._adding(layer, nudge[None]) for layer, nudge in zip(layers, nudges, strict=True)]
            step = Pass([self._ids], patches, [self._final], shortcuts=Shortcuts(self._past), mode="gradient")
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
                directions = torch.nn.functional.one_hot(torch.tensor(units), width).to(z)
                return torch.vmap(row_of)(directions).float().cpu()

            result = torch.empty(len(layers), width, width)
            done = 0
            for units in batches(range(width), self._rows_at_once(len(layers))):
                for rows in shrinking(rows_of, units):
                    result[:, done : done + len(rows)] = rows.transpose(0, 1)
                    done += len(rows)
        return runner.require_finite(result)

    @property
    def has_forward_derivatives(self) -> bool:
        return (
            self._runner.network.dtype == "float32"
            and self._past is not None
            and self._runner.holds("packing")
        )

    def products(
        self, layer: int, vectors: Float[Tensor, "vector d_model"]
    ) -> Float[Tensor, "vector d_model"]:
        """`vectors @ jacobian.T`, without the Jacobian."""

        def run(rows: Sequence[int]) -> Tensor:
            residual = self._residuals[layer].repeat(len(rows), 1, 1)
            tangent = torch.zeros_like(residual)
            tangent[:, self._subject] = vectors[list(rows)].to(residual)
            with torch.inference_mode(False), forward_ad.dual_level():
                z = self._finals(len(rows), resume=Resume(layer + 1, forward_ad.make_dual(residual, tangent)))
                return forward_ad.unpack_dual(z).tangent.cpu()

        return self._runner.require_finite(self._in_pieces(run, len(vectors)))

    def after_edits(
        self, layers: Sequence[int], changes: Float[Tensor, "edit d_model"]
    ) -> Float[Tensor, "edit d_model"]:
        """`z`, with each change added to `s` at its own layer."""

        def run(rows: Sequence[int]) -> Tensor:
            own_layers, own_changes = torch.tensor(layers)[list(rows), None], changes[list(rows)]
            patches = [
                self._adding(layer, own_changes * (own_layers == layer))
                for layer in own_layers.unique().tolist()
            ]
            return self._finals(len(rows), patches).float().cpu()

        return self._in_pieces(run, len(changes))

    @functools.cached_property
    def _residuals(self) -> list[Float[Tensor, "1 token d_model"]]:
        places: list[Place] = [("resid", layer) for layer in range(self._runner.n_layers)]
        with torch.inference_mode(False):
            states = self._runner.run(
                Pass([self._ids], record=places, shortcuts=Shortcuts(self._past))
            ).states
        return [states[place] for place in places]

    def _finals(self, copies: int, patches: Sequence[Patch] = (), resume: Resume | None = None) -> Tensor:
        step = Pass(
            [self._ids] * copies, patches, [self._final], shortcuts=Shortcuts(self._past, resume=resume)
        )
        return self._runner.run(step).states[self._final][:, -1]

    def _adding(self, layer: int, changes: Float[Tensor, "copy d_model"]) -> Patch:
        def add(residual: Tensor) -> Tensor:
            at_subject = torch.arange(residual.shape[1], device=residual.device) == self._subject
            return residual + at_subject[:, None] * changes.to(residual)[:, None]

        return Patch(("resid", layer), add)

    def _in_pieces(self, run: Callable[[Sequence[int]], Tensor], count: int) -> Tensor:
        return torch.cat(
            [part for rows in batches(range(count), self._rows_at_once(0)) for part in shrinking(run, rows)]
        )

    def _rows_at_once(self, n_jacobians: int) -> int:
        """A row holds one block's activations and keys at a time, and its part of each Jacobian."""
        runner = self._runner
        width = max(runner.d_model, runner.n_heads * runner.d_head)
        d_mlp = runner.network.bridge.cfg.d_mlp or 4 * width
        per_token = 12 * width + 6 * d_mlp + 4 * runner.n_heads * self._n_keys
        row_bytes = 4 * (len(self._ids) * per_token + 8 * self._n_keys * width + 3 * n_jacobians * width)
        if self._budget < row_bytes:
            raise RelrecallError(
                f"One row of a Jacobian takes {readable_size(row_bytes)} here. Raise memory_budget."
            )
        most = int(self._budget // row_bytes)
        return min(most, MOST_ROWS_ON_CPU) if runner.device.type == "cpu" else most
