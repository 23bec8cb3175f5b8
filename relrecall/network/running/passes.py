"""A forward pass as data: what goes in, what is changed on the way, and what comes out."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import DynamicCache

from relrecall.network.running.places import Place
from relrecall.runs.transfers import upload

Ids = tuple[int, ...]
Spans = Mapping[str, tuple[int, ...]]  # positions, by name


class Path(NamedTuple):
    """One sequence to run. It is all that the engine knows of a question.

    Attributes:
        prompt: Its first tokens.
        target: The tokens whose probabilities are wanted. All but the last are run, after the prompt.
        spans: The positions that an edit can name.
        marks: By position, anything that says what an analysis will change there. Two paths share a token's
            computation only up to where their marks differ.
    """

    prompt: Ids
    target: Ids = ()
    spans: Spans = {}  # noqa: RUF012 (it is never changed)
    marks: Mapping[int, Hashable] = {}

    @property
    def ids(self) -> Ids:
        """The tokens that are run."""
        return self.prompt + self.target[:-1]


class Tokens(NamedTuple):
    """Some tokens of a [batch, token] grid."""

    rows: Int[Tensor, " chosen"]
    columns: Int[Tensor, " chosen"]

    @classmethod
    def numbered(cls, numbers: Sequence[int] | Tensor, width: int, device: torch.device) -> "Tokens":
        """The tokens with these numbers, counting row by row through a grid of `width` columns."""
        numbers = torch.as_tensor(numbers, dtype=torch.long)
        return cls(*upload(torch.stack([numbers // width, numbers % width]), device))

    def beside(self, state: Tensor) -> "Tokens":
        """These tokens on the state's device, which on a split model differs from layer to layer."""
        return Tokens(self.rows.to(state.device), self.columns.to(state.device))

    def of(self, state: Float[Tensor, "batch token ..."]) -> Float[Tensor, "chosen ..."]:
        """A copy of the state at these tokens."""
        return state[self.beside(state)]


class Patch(NamedTuple):
    """`apply` returns a new state, or None if it only looks. It never changes its argument."""

    place: Place
    apply: Callable[[Tensor], Tensor | None]
    is_first: bool = False  # it completes the state, so it acts before all others there
    is_last: bool = False  # it must see the state as the model goes on with it


class Past(DynamicCache):
    """Keys and values. Once frozen, passes of any batch size read them and add nothing."""

    is_frozen = False
    rows: Tensor | None = None
    prefix: "Past | None" = None  # a frozen one of one row, which comes before every row and is held once
    # As in `Pass`, so that an edit finds the tokens that are attended to.
    edited: Int[Tensor, "batch key"] | None = None

    def freeze(self) -> None:
        self.is_frozen = True

    def of_rows(self, rows: Int[Tensor, " batch"]) -> "Past":
        """The same frozen past, for a pass in which each row continues one of `rows`."""
        view = copy.copy(self)
        view.rows = rows
        return view

    def first(self, n_tokens: int) -> "Past":
        """That of the first tokens, which can go on without changing this one."""
        cut = copy.copy(self)
        cut.is_frozen, cut.layers = False, [copy.copy(layer) for layer in self.layers]
        cut.edited = None if self.edited is None else self.edited[:, :n_tokens]
        for layer in cut.layers:
            if layer.is_initialized:
                layer.keys, layer.values = layer.keys[:, :, :n_tokens], layer.values[:, :, :n_tokens]
        return cut

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if self.is_frozen:
            layer = self.layers[layer_idx]
            keys, values = self._joined(layer.keys, keys), self._joined(layer.values, values)
        else:
            keys, values = super().update(keys, values, layer_idx, *args, **kwargs)
        return (keys, values) if self.prefix is None else self.prefix.update(keys, values, layer_idx)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return super().get_seq_length(layer_idx) + self._n_before(layer_idx)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        n_keys, offset = super().get_mask_sizes(query_length, layer_idx)
        return n_keys + self._n_before(layer_idx), offset

    def edited_with(self, new: Int[Tensor, "batch token"]) -> Int[Tensor, "batch key"]:
        """`edited` for all that a pass attends over, given that of its own tokens."""
        whole = new if self.edited is None else self._joined(self.edited, new, axis=1)
        if not self.is_frozen:
            self.edited = whole
        return whole if self.prefix is None else self.prefix.edited_with(whole)

    def _n_before(self, layer: int) -> int:
        return 0 if self.prefix is None else self.prefix.get_seq_length(layer)

    def _joined(self, earlier: Tensor, new: Tensor, axis: int = 2) -> Tensor:
        if self.rows is not None:
            earlier = earlier.index_select(0, self.rows.to(earlier.device))
        return torch.cat([earlier.expand(len(new), *earlier.shape[1:]), new], dim=axis)


class Packing(NamedTuple):
    """Several sequences laid end to end in each row. It needs the `packing` invariant."""

    positions: Int[Tensor, "batch token"]
    visible: Bool[Tensor, "batch token key"]


class Resume(NamedTuple):
    """Skip the blocks below `layer`, which gets `residual` instead."""

    layer: int
    residual: Float[Tensor, "batch token d_model"]


class Shortcuts(NamedTuple):
    past: Past | None = None
    packing: Packing | None = None
    resume: Resume | None = None


@dataclass(frozen=True)
class Pass:
    """At each place, the model's edits act first, then `patches` in their order, and then it is recorded.

    Attributes:
        tokens: [batch, token] ids.
        patches: Changes to states.
        record: States to return.
        logits_at: The tokens to unembed: the same columns of every row, or any `Tokens`. With none, the pass ends
            at the last place that it needs.
        shortcuts: Work that it may skip.
        mode: "plain" leaves every module its own arithmetic. "gradient" keeps the graph.
        edited: [batch, token]: what `Runner.edited` gives for each token's path, so that an edit finds its tokens
            wherever they lie. Without it, each row is taken to be a whole prompt with no span but `last`.
    """

    tokens: Int[Tensor, "batch token"] | Sequence[Sequence[int]]
    patches: Sequence[Patch] = ()
    record: Sequence[Place] = ()
    logits_at: Sequence[int] | Tokens = ()
    shortcuts: Shortcuts = Shortcuts()  # noqa: RUF009 (it is immutable)
    mode: Literal["fast", "plain", "gradient"] = "fast"
    edited: Int[Tensor, "batch token"] | Sequence[Sequence[int]] | None = None


class Output(NamedTuple):
    logits: Tensor  # float32: [batch, column, vocab], or for `Tokens` [chosen, vocab]; empty if none were asked for
    states: dict[Place, Tensor]
