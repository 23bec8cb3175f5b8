"""The forward pass of probing: read a few small tensors, the factors, at each prompt's recall position.

Prompts are batched and padded on the right, where causal attention never looks. Their common prefix runs
once, and nothing is unembedded.
"""

import functools
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from relrecall.errors import warn
from relrecall.network.editing.patches import hidden
from relrecall.network.editing.positions import Span, token_in
from relrecall.network.runner import Runner
from relrecall.network.running.layers import per_query_head
from relrecall.network.running.passes import Patch, Path, Tokens
from relrecall.network.running.places import every_layer
from relrecall.probing.activations.prompts import ProbePrompt
from relrecall.questions.engine.batches import group_prompts, read_states
from relrecall.questions.engine.budget import budget_of, token_bytes
from relrecall.questions.engine.prefixes import Prefix, opening_of
from relrecall.runs.resources import batches, shrinking
from relrecall.runs.transfers import upload

Factors = dict[str, Tensor]
TEXTS_AT_ONCE = 32


def factor_shapes(runner: Runner, names: Collection[str]) -> dict[str, tuple[int, ...]]:
    """The shape of each stored factor, for one example."""
    heads = (runner.n_heads, runner.d_head)
    shapes: dict[str, tuple[int, ...]] = {"z": heads, "z_e1": heads, "scale": (1,)}
    if "gate" in names or "up" in names:
        shapes |= {name: (weight.shape[1],) for name, weight in runner.weights[0].mlp_inputs.items()}
    return {name: (runner.n_layers, *shapes[name]) for name in names}


def capture(runner: Runner, prompts: Sequence[ProbePrompt], names: Collection[str]) -> Iterator[Factors]:
    """Yield the named factors, [example, layer, ...], batch by batch in the prompts' order.

    Besides the stored factors, `pattern` is [example, layer, head, token] and `v` is
    [example, layer, token, kv_head, d_head], padded to the batch's longest prompt. Where a head's output is gated,
    `v` holds the recall position's gate.
    """
    opening = opening_of(runner, [prompt.path for prompt in prompts], _shareable(prompts))
    prefix = Prefix(runner, opening, every_layer("v", runner.n_layers) if "v" in names else ())
    longest = max(len(prompt.token_ids) for prompt in prompts)
    budget = budget_of(runner, token_bytes(runner, keys=longest, unembedded=0, states=int("v" in names)))
    for rows in group_prompts(runner, [prompt.token_ids for prompt in prompts], budget, prefix.length):
        batch = prompts[rows]
        yield from shrinking(functools.partial(_capture_batch, runner, prefix, names), batch)


def capture_each(runner: Runner, prompts: Sequence[ProbePrompt], names: Collection[str]) -> Iterator[Factors]:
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
    if any(isinstance(token_in(token), Span) for token in runner.named_tokens):
        warn(
            "A scan reads whole texts, in which the only span is the last token. So an edit by Span does not act as in "
            "extract. Name its token by a text."
        )
    sites = {site for name in names for site in (runner.norm_names if name == "scale" else [name])}
    for some in batches(texts, TEXTS_AT_ONCE):
        states = read_states(
            runner, [Path(tuple(ids)) for ids in some], [range(len(ids)) for ids in some], sites
        )
        if "scale" in names:
            ones = torch.ones(sum(map(len, some)), runner.n_layers, 1, device=runner.device)
            states["scale"] = functools.reduce(torch.mul, [states[site] for site in runner.norm_names], ones)
        for own in zip(*(states[name].split(list(map(len, some))) for name in names), strict=True):
            yield dict(zip(names, own, strict=True))


def _shareable(prompts: Sequence[ProbePrompt]) -> int:
    """The most tokens that a shared prefix may have. It ends before any token that is read or blocked."""
    if len(prompts) == 1:
        return 0
    subjects = [prompt.subject_position for prompt in prompts if prompt.subject_position is not None]
    blocked = [token for prompt in prompts for token in prompt.blocked]
    return min([*(len(prompt.token_ids) - 1 for prompt in prompts), *subjects, *blocked])


def _capture_batch(
    runner: Runner, prefix: Prefix, names: Collection[str], batch: Sequence[ProbePrompt]
) -> Factors:
    reader = _Reader(runner, prefix, batch, keeps_all_values="v" in names)
    values = ("v", *runner.network.having("z_gate"))
    sites_behind = {"z_e1": ("pattern", *values), "v": values, "scale": runner.norm_names}
    sites = {site for name in names for site in sites_behind.get(name, (name,))}
    patches = [
        Patch((site, layer), functools.partial(reader.read, site, layer))
        for site in sites
        for layer in range(runner.n_layers)
    ]
    if any(prompt.blocked for prompt in batch):
        patches += _blocking(runner, batch, prefix.length)
    runner.run(prefix.followed_by([prompt.path for prompt in batch], patches))
    return {name: runner.require_finite(reader.factor(name)) for name in names}


class _Reader:
    """Keeps the little that is needed of each state, as a pass goes by."""

    def __init__(
        self, runner: Runner, prefix: Prefix, batch: Sequence[ProbePrompt], keeps_all_values: bool
    ) -> None:
        self._runner, self._prefix, self._keeps_all_values = runner, prefix, keeps_all_values
        places = [
            (row, len(prompt.token_ids) - 1 - prefix.length, prompt.subject_position or prefix.length)
            for row, prompt in enumerate(batch)
        ]
        self._rows, last, self._subject = upload(places, runner.device).T
        self._at_last, self._at_subject = (
            Tokens(self._rows, last),
            Tokens(self._rows, self._subject - prefix.length),
        )
        self._has_subject = torch.tensor([prompt.subject_position is not None for prompt in batch])
        self._layers: dict[tuple[str, int], Tensor] = {}

    def read(self, site: str, layer: int, state: Tensor) -> None:
        if site == "pattern":
            self._keep(site, layer, self._at_last.of(state.transpose(1, 2)))
        elif site == "v":
            self._keep("subject_v", layer, self._at_subject.of(state))
            if self._keeps_all_values:
                earlier = self._prefix.states.get((site, layer), state[:1, :0])
                self._keep(site, layer, torch.cat([earlier.expand(len(state), -1, -1, -1), state], dim=1))
        else:
            self._keep(site, layer, self._at_last.of(state))

    def factor(self, name: str) -> Tensor:
        runner = self._runner
        if name == "z_e1":
            attention = self.factor("pattern")[self._rows, :, :, self._subject]
            counts = self._has_subject[:, None, None] * runner.head_factors
            values = per_query_head(self.factor("subject_v"), runner.n_heads)
            return (attention * upload(counts, runner.device))[..., None] * values
        if name == "scale":
            ones = torch.ones(len(self._rows), runner.n_layers, 1, device=runner.device)
            return functools.reduce(torch.mul, map(self.factor, runner.norm_names), ones)
        factor = torch.stack([self._layers[name, layer] for layer in range(runner.n_layers)], dim=1)
        if name in ("v", "subject_v") and runner.network.having("z_gate"):
            gate = self.factor("z_gate")
            return per_query_head(factor, runner.n_heads) * (gate[:, :, None] if name == "v" else gate)
        return factor

    def _keep(self, name: str, layer: int, values: Tensor) -> None:
        self._layers[name, layer] = values.to(self._runner.device, torch.float32)


def _blocking(runner: Runner, batch: Sequence[ProbePrompt], skipped: int) -> list[Patch]:
    """Hide each prompt's blocked tokens from all but themselves."""
    length = max(len(prompt.token_ids) for prompt in batch)
    chosen = torch.zeros(len(batch), 1, length, length, dtype=torch.bool)  # [example, head, query, key]
    for row, prompt in enumerate(batch):
        chosen[row, :, :, list(prompt.blocked)] = True
    chosen = (chosen & ~torch.eye(length, dtype=torch.bool))[:, :, skipped:].to(runner.device)
    site = runner.hiding_site()
    return [
        Patch(
            (site, layer), functools.partial(hidden, chosen=chosen, layer=layer, require=runner.require_true)
        )
        for layer in range(runner.n_layers)
    ]
