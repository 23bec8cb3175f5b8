"""A TransformerLens model behind one way to run it."""

import functools
import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from relrecall.errors import RelrecallError, Unsupported
from relrecall.network.running import hooks
from relrecall.network.running.kernels import Forwards, fast_forwards, replace_forwards
from relrecall.network.running.layers import NORMS, Layers, Point
from relrecall.network.running.passes import Output, Pass, Patch, Resume, Tokens
from relrecall.network.running.places import Place, hook_name
from relrecall.network.running.precision import compute_in_float32, dtype_name, pin_arithmetic
from relrecall.runs.threads import Guard, Undo
from relrecall.runs.transfers import upload

Value = TypeVar("Value")
# Configuration options that name a length beyond which attention works differently.
WINDOW_OPTIONS = ("sliding_window", "window_size", "attention_chunk_size", "original_max_position_embeddings")
FIXED_ROPES = (
    "llama3",
    "yarn",
)  # they name an original length, but turn a position alike in a prompt of any length

_guards: "weakref.WeakKeyDictionary[Any, Guard]" = weakref.WeakKeyDictionary()


class Network:
    """It holds nothing that depends on the weights' values, and lasts as long as the modules stay the same."""

    def __init__(self, bridge: Any) -> None:
        self.bridge = bridge
        self.wraps_module = hasattr(bridge, "original_model")
        self.module: Any = bridge.original_model if self.wraps_module else bridge
        self.n_layers: int = bridge.cfg.n_layers
        self.n_heads: int = bridge.cfg.n_heads
        self.layers = Layers(bridge)
        self.d_head = self.layers.d_head
        self.d_model: int = bridge.cfg.d_model
        self.hook_watch = hooks.HookWatch({*self.module.modules(), *bridge.hook_dict.values()})
        self._guard = _guards.setdefault(bridge, Guard())
        self._embeddings: Tensor = bridge.W_E
        self._dtypes = {weight.dtype for weight in self.module.parameters()}
        self.devices = {weight.device for weight in self.module.parameters()}
        self.weight_bytes = sum(weight.nbytes for weight in self.module.parameters())
        self._points = self.layers.points
        self._fast_forwards = fast_forwards(self.module)
        self._blocks_return_tuples: bool | None = None

    @property
    def device(self) -> torch.device:
        return self._embeddings.device

    @property
    def dtype(self) -> str:
        """The narrowest: weights with an adapter folded in are float32 whatever the rest are."""
        return dtype_name(min(self._dtypes, key=lambda dtype: dtype.itemsize))

    @property
    def vocabulary(self) -> int:
        return len(self._embeddings)

    @property
    def config(self) -> Any:
        return self.module.config if self.wraps_module else self.bridge.cfg

    @functools.cached_property
    def windows(self) -> dict[str, int]:
        """Each of `WINDOW_OPTIONS` that is set. A multimodal model keeps them in its text configuration."""
        if not self.wraps_module:
            return {}
        config = self.config.get_text_config()
        options = config.to_dict() | (getattr(config, "rope_parameters", None) or {})
        if options.get("rope_type") in FIXED_ROPES and not options.get("llama_4_scaling_beta"):
            options.pop("original_max_position_embeddings", None)
        return {
            name: options[name]
            for name in WINDOW_OPTIONS
            if isinstance(options.get(name), int) and options[name]
        }

    @property
    def longest_in_pieces(self) -> float:
        """In a longer prompt, LongRoPE turns even the first tokens otherwise."""
        return self.windows.get("original_max_position_embeddings", math.inf)

    @property
    def hook_names(self) -> list[str]:
        return [name for name in self._points if isinstance(name, str)]

    def has(self, place: Place) -> bool:
        return place in self._points

    def having(self, *sites: str) -> list[str]:
        """Return those of the sites that the model has."""
        return [site for site in sites if self.has((site, 0))]

    def guarded(self, work: Callable[[Undo], Value]) -> Value:
        """Run `work` while no other thread uses the modules."""
        self.require_idle()
        return self._guard.run(work)

    def require_idle(self) -> None:
        if self._guard.is_held_here:
            raise RelrecallError(
                "A Hook cannot use the model that it is attached to. Compute what it needs beforehand."
            )

    def run(self, step: Pass, edits: Sequence[Patch] = (), *, in_float32: bool = False) -> Output:
        if step.shortcuts.resume is not None and self._blocks_return_tuples is None:
            self.guarded(self._learn_what_blocks_return)
        return self.guarded(functools.partial(self._run, step, edits, in_float32))

    def prepare(self, undo: Undo, *, in_float32: bool, gradient: bool = False) -> None:
        """Shield a computation from the modes that its caller has set."""
        if self.bridge.training or self.module.training:
            self.bridge.eval()
            self.module.eval()
        undo.later(torch.set_grad_enabled, torch.is_grad_enabled())
        torch.set_grad_enabled(gradient)
        pin_arithmetic(self.device, undo)
        if in_float32 and self.dtype != "float32":
            compute_in_float32(undo)

    def _run(self, step: Pass, edits: Sequence[Patch], in_float32: bool, undo: Undo) -> Output:
        self.hook_watch.require_none()
        ids = upload(step.tokens, self.device)
        kept = _as_tokens(step.logits_at, ids)
        options = self._options(step, torch.float32 if in_float32 else self._embeddings.dtype)

        self.prepare(undo, in_float32=in_float32, gradient=step.mode == "gradient")
        resume = step.shortcuts.resume
        if step.mode != "plain":
            replace_forwards(self._fast_forwards, undo)
        if resume is not None:
            replace_forwards(self._skipping(resume), undo)
        if step.mode != "plain" and kept is not None:
            replace_forwards(self._unembedding_only(kept), undo)
        needs_logits_alone = step.shortcuts.packing is not None and not step.record
        if step.mode == "fast" and kept is not None and (resume is not None or needs_logits_alone):
            replace_forwards(self._trimming(kept, ids.shape), undo)
        visitor = self._attach(step, edits, undo)
        try:
            logits = self.bridge(ids, **options)
        except _Finished:
            return Output(torch.empty(0), visitor.states)

        visitor.require_visited(edits=resume is None)
        if kept is None:
            return Output(torch.empty(0), visitor.states)
        logits = kept.of(logits) if step.mode == "plain" else logits[0]
        if not isinstance(step.logits_at, Tokens):
            logits = logits.unflatten(0, (len(ids), -1))
        return Output(logits.to(self.device, torch.float32), visitor.states)

    def _options(self, step: Pass, dtype: torch.dtype) -> dict[str, Any]:
        past, packing, _ = step.shortcuts
        options: dict[str, Any] = {}
        if past is not None:
            options["past_key_values"] = past
        elif self.wraps_module:
            options["use_cache"] = False
        if packing is not None:
            visible = upload(packing.visible, self.device)[:, None]
            hidden = torch.full(visible.shape, torch.finfo(dtype).min, dtype=dtype, device=self.device)
            options["attention_mask"] = hidden.masked_fill_(visible, 0)
            options["position_ids"] = upload(packing.positions, self.device)
        return options

    def _attach(self, step: Pass, edits: Sequence[Patch], undo: Undo) -> "_Visitor":
        awaited = [*(patch.place for patch in step.patches), *step.record]
        past = step.shortcuts.past
        if past is not None and not past.is_frozen:  # it needs the keys of every layer
            awaited.append(("resid", self.n_layers - 1))
        visitor = _Visitor(self._points, step, awaited, [edit.place for edit in edits])

        places: dict[Any, list[Place]] = defaultdict(list)  # several names may mean one point
        patches: dict[Any, list[Patch]] = defaultdict(list)
        for place in dict.fromkeys([*(edit.place for edit in edits), *awaited]):
            if not self.has(place):
                raise Absent(place)
            if isinstance(place, str):
                hooks.switch_on(self.bridge, place, undo)
            places[self._points[place].source].append(place)
        for patch in sorted([*edits, *step.patches], key=lambda patch: patch.is_last - patch.is_first):
            patches[self._points[patch.place].source].append(patch)
        for point, names in places.items():
            hooks.attach(point, functools.partial(visitor.visit, names, patches[point]), undo)
        return visitor

    def _skipping(self, resume: Resume) -> Forwards:
        # The bridge's start_at_layer would still run the lower blocks.
        output = (resume.residual,) if self._blocks_return_tuples else resume.residual
        return dict.fromkeys(self.bridge.blocks[: resume.layer], lambda *args, **kwargs: output)

    def _unembedding_only(self, kept: Tokens) -> Forwards:
        """The kept tokens become one row on their way into the unembedding. All that follows is token by token."""
        unembed = self.bridge.unembed.forward
        return {self.bridge.unembed: lambda x, **options: unembed(kept.of(x)[None], **options)}

    def _trimming(self, kept: Tokens, shape: torch.Size) -> Forwards:
        """In the last block, a token that is not unembedded matters only for its key and value."""
        block = self.bridge.blocks[-1]
        attention = getattr(block, "attn", None)
        parts = (getattr(block, "mlp", None), getattr(attention, "q", None), getattr(attention, "o", None))
        return {
            module: functools.partial(_only_at, kept, shape, self._fast_forwards[module])
            for part in parts
            if part is not None
            for module in part.modules()
            if module in self._fast_forwards
        }

    def _learn_what_blocks_return(self, undo: Undo) -> None:
        block = self.bridge.blocks[0]
        forward = block.forward

        def learn(*args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            self._blocks_return_tuples = isinstance(output, tuple)
            return output

        replace_forwards({block: learn}, undo)
        self._run(Pass([[0]], logits_at=[0]), (), False, undo)


def _as_tokens(logits_at: Sequence[int] | Tokens, ids: Tensor) -> Tokens | None:
    if isinstance(logits_at, Tokens):
        return logits_at
    n_rows, width = ids.shape
    numbers = [row * width + column % width for row in range(n_rows) for column in logits_at]
    return Tokens.numbered(numbers, width, ids.device) if numbers else None


def _only_at(kept: Tokens, shape: torch.Size, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A token-wise `forward` on the `kept` tokens of a [batch, token] `shape`, with zeros for the rest."""
    if x.shape[:-1] != shape:
        return forward(x)
    at_kept = forward(kept.of(x))
    return at_kept.new_zeros(*shape, at_kept.shape[-1]).index_put_(kept.beside(at_kept), at_kept)


class _Finished(Exception):
    """Ends a forward pass that need go no further."""


class _Visitor:
    """Applies one pass's patches and keeps its records. A place that is never reached is an error."""

    def __init__(
        self, points: Mapping[Place, Point], step: Pass, awaited: Sequence[Place], edited: Sequence[Place]
    ) -> None:
        self._points, self._n_rows = points, len(step.tokens)
        self.states: dict[Place, Tensor] = {}
        self._recorded, self._awaited, self._edited = set(step.record), set(awaited), set(edited)
        self._keeps_graph = step.mode == "gradient"
        self._may_finish = not step.logits_at and step.mode != "plain"
        self._visits: Counter[Place] = Counter()

    def visit(self, places: Sequence[Place], patches: Sequence[Patch], original: Tensor) -> Tensor | None:
        self._visits.update(places)
        state = original
        for patch in patches:
            if (patched := patch.apply(self._shown(patch.place, state))) is not None:
                if self._visits[patch.place] > 1:
                    raise RelrecallError(
                        f"TransformerLens passes {hook_name(patch.place)} twice on this model, so a change there "
                        "would act twice. Choose another hook point."
                    )
                state = self._points[patch.place].take_back(patched, state)
        for place in self._recorded.intersection(places):
            shown = self._shown(place, state)
            # Some architectures go on to change a state in place.
            self.states[place] = shown if self._keeps_graph else shown.clone()
        self._awaited.difference_update(places)
        if self._may_finish and not self._awaited:
            raise _Finished
        return None if state is original else state

    def _shown(self, place: Place, state: Tensor) -> Tensor:
        # OPT runs the rows' tokens through its second norm as one list.
        if place[0] in NORMS and state.ndim == 2:
            state = state.unflatten(0, (self._n_rows, -1))
        return self._points[place].show(state)

    def require_visited(self, *, edits: bool) -> None:
        for place in self._awaited | (self._edited if edits else set()):
            if not self._visits[place]:
                raise Absent(place)


class Absent(Unsupported):
    """A pass needs a state that the model does not show."""

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self.cause = f"TransformerLens gives no {hook_name(place)} for this model"

    def __str__(self) -> str:
        return f"{self.cause}, and this analysis needs it. `relrecall check` lists what the model supports."
