"""The forward pass of probing: read a few small tensors, the factors, at each prompt's recall position.

Prompts are batched and padded on the right, where causal attention never looks. Their common prefix runs
once, and nothing is unembedded.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from relrecall.models.runner import Runner
from relrecall.models.running.invariants import per_query_head
from relrecall.models.running.passes import Pass, Past, Patch, Shortcuts
from relrecall.models.running.places import Place, every_layer
from relrecall.models.states import padded_batches, states_of
from relrecall.probing.activations.prompts import Prompt
from relrecall.runs.resources import shrinking

Factors = dict[str, Tensor]


def factor_shapes(runner: Runner, names: Collection[str]) -> dict[str, tuple[int, ...]]:
    """The shape of each stored factor, for one example."""
    heads = (runner.n_heads, runner.d_head)
    shapes: dict[str, tuple[int, ...]] = {"z": heads, "z_e1": heads, "scale": (1,)}
    if "gate" in names or "up" in names:
        shapes |= {name: (weight.shape[1],) for name, weight in runner.weights[0].mlp_inputs.items()}
    return {name: (runner.n_layers, *shapes[name]) for name in names}


def capture(runner: Runner, prompts: Sequence[Prompt], names: Collection[str]) -> Iterator[Factors]:
    """Yield the named factors, [example, layer, ...], batch by batch in the prompts' order.

    Besides the stored factors, `pattern` is [example, layer, head, token] and `v` is
    [example, layer, token, kv_head, d_head], padded to the batch's longest prompt.
    """
    prefix = _Prefix(runner, prompts)
    for rows in padded_batches(runner, [len(prompt.token_ids) for prompt in prompts], prefix.length):
        batch = prompts[rows.start : rows.stop]
        yield from shrinking(functools.partial(_capture_batch, runner, prefix, names), batch)


def capture_each(runner: Runner, prompts: Sequence[Prompt], names: Collection[str]) -> Iterator[Factors]:
    """As `capture`, with `pattern` and `v` added, in batches of one without padding."""
    lengths = (len(prompt.token_ids) for prompt in prompts)
    for batch in capture(runner, prompts, {*names, "pattern", "v"}):
        for row in range(len(batch["v"])):
            length = next(lengths)
            factors = {name: factor[row : row + 1] for name, factor in batch.items()}
            yield factors | {"pattern": factors["pattern"][..., :length], "v": factors["v"][:, :, :length]}


def capture_every_token(
    runner: Runner, texts: Sequence[Sequence[int]], names: Collection[str]
) -> Iterator[Factors]:
    """Yield each text's factors as [token, layer, ...], so that every token stands as an example."""
    sites = {site for name in names for site in (runner.norm_names if name == "scale" else [name])}
    for ids, states in zip(texts, states_of(runner, list(map(tuple, texts)), sites), strict=True):
        if "scale" in names:
            ones = torch.ones(len(ids), runner.n_layers, 1, device=runner.device)
            states["scale"] = functools.reduce(torch.mul, [states[site] for site in runner.norm_names], ones)
        yield {name: states[name] for name in names}


class _Prefix:
    """The tokens that all prompts open with, run once; none if the model cannot reuse them."""

    def __init__(self, runner: Runner, prompts: Sequence[Prompt]) -> None:
        longest = max(len(prompt.token_ids) for prompt in prompts)
        self.length = _shared_length(prompts) if len(prompts) > 1 and runner.can_reuse_prefix(longest) else 0
        self.past: Past | None = None
        self.values: dict[Place, Tensor] = {}
        if self.length:
            self.past = Past()
            ids = [prompts[0].token_ids[: self.length]]
            step = Pass(ids, record=every_layer("v", runner.n_layers), shortcuts=Shortcuts(self.past))
            self.values = runner.run(step).states
            self.past.freeze()


def _shared_length(prompts: Sequence[Prompt]) -> int:
    """It ends before any token that is read or blocked."""
    columns = zip(*(prompt.token_ids[:-1] for prompt in prompts), strict=False)
    shared = list(takewhile(lambda column: len(set(column)) == 1, columns))
    subjects = [prompt.subject_position for prompt in prompts if prompt.subject_position is not None]
    blocked = [token for prompt in prompts for token in prompt.blocked]
    return min([len(shared), *subjects, *blocked])


def _capture_batch(
    runner: Runner, prefix: _Prefix, names: Collection[str], batch: Sequence[Prompt]
) -> Factors:
    reader = _Reader(runner, prefix, batch, keeps_all_values="v" in names)
    sites_behind = {"z_e1": ("pattern", "v"), "scale": runner.norm_names}
    sites = {site for name in names for site in sites_behind.get(name, (name,))}
    patches = [
        Patch((site, layer), functools.partial(reader.read, site, layer))
        for site in sites
        for layer in range(runner.n_layers)
    ]
    if any(prompt.blocked for prompt in batch):
        patches += _blocking(runner, batch, prefix.length)
    ids = pad_sequence(
        [torch.tensor(prompt.token_ids[prefix.length :]) for prompt in batch], batch_first=True
    )
    runner.run(Pass(ids, patches, shortcuts=Shortcuts(prefix.past)))
    return {name: runner.require_finite(reader.factor(name)) for name in names}


class _Reader:
    """Keeps the little that is needed of each state, as a pass goes by."""

    def __init__(
        self, runner: Runner, prefix: _Prefix, batch: Sequence[Prompt], keeps_all_values: bool
    ) -> None:
        self._runner, self._prefix, self._keeps_all_values = runner, prefix, keeps_all_values
        self._rows = torch.arange(len(batch))
        self._last = torch.tensor([len(prompt.token_ids) - 1 - prefix.length for prompt in batch])
        self._has_subject = torch.tensor([prompt.subject_position is not None for prompt in batch])
        self._subject = torch.tensor([prompt.subject_position or prefix.length for prompt in batch])
        self._layers: dict[str, list[Tensor]] = defaultdict(list)

    def read(self, site: str, layer: int, state: Tensor) -> None:
        if site == "pattern":
            self._keep(site, state[self._rows, :, self._last])
        elif site == "v":
            self._keep("subject_v", state[self._rows, self._subject - self._prefix.length])
            if self._keeps_all_values:
                earlier = self._prefix.values.get((site, layer), state[:1, :0])
                self._keep(site, torch.cat([earlier.expand(len(state), -1, -1, -1), state], dim=1))
        else:
            self._keep(site, state[self._rows, self._last])

    def factor(self, name: str) -> Tensor:
        runner = self._runner
        if name == "z_e1":
            attention = self.factor("pattern")[self._rows, :, :, self._subject]
            counts = self._has_subject[:, None, None] & runner.live_heads
            values = per_query_head(self.factor("subject_v"), runner.n_heads)
            return (attention * counts.to(attention))[..., None] * values
        if name == "scale":
            ones = torch.ones(len(self._rows), runner.n_layers, 1, device=runner.device)
            return functools.reduce(torch.mul, map(self.factor, runner.norm_names), ones)
        return torch.stack(self._layers[name], dim=1)

    def _keep(self, name: str, values: Tensor) -> None:
        self._layers[name].append(values.to(self._runner.device, torch.float32))


def _blocking(runner: Runner, batch: Sequence[Prompt], skipped: int) -> list[Patch]:
    """Hide each prompt's blocked tokens from all but themselves."""
    length = max(len(prompt.token_ids) for prompt in batch)
    hidden = torch.zeros(len(batch), 1, length, length, dtype=torch.bool)  # [example, head, query, key]
    for row, prompt in enumerate(batch):
        hidden[row, :, :, list(prompt.blocked)] = True
    hidden = (hidden & ~torch.eye(length, dtype=torch.bool))[:, :, skipped:].to(runner.device)

    def block(scores: Tensor) -> Tensor:
        return scores.masked_fill(hidden.to(scores.device), torch.finfo(scores.dtype).min)

    return [Patch(place, block) for place in every_layer("scores", runner.n_layers)]
