"""What a careful user would write on a bare Hugging Face LLaMA, as the baselines of `gpu_check.py`.

Each variant of a prompt is a row of a large batch. Only the tokens that are read are unembedded, and all results stay
on the device.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.hooks import RemovableHandle

BATCH_TOKENS = 16384
JACOBIAN_ROWS = 256
NOISE_STD, SAMPLES, SEED = 0.06, 10, 1


class Prompt(NamedTuple):
    ids: list[int]
    subject: range
    target: list[int]


class Table:
    """Prompts and their targets as padded tensors on the model's device. Those of like length should be neighbours."""

    def __init__(self, hf: Any, prompts: Sequence[Prompt]) -> None:
        self.hf, self.blocks = hf, hf.model.layers
        self.lengths = np.array([len(prompt.ids + prompt.target) - 1 for prompt in prompts])
        self.ids = self._padded([prompt.ids + prompt.target[:-1] for prompt in prompts], 0)
        self.targets = self._padded([prompt.target for prompt in prompts], -1)
        bounds = [(prompt.subject.start, prompt.subject.stop, len(prompt.ids) - 1) for prompt in prompts]
        self.subject_start, self.subject_stop, self.last = self.tensor(bounds).T
        self.positions = self.tensor(range(self.ids.shape[1]))
        self.in_subject = (self.positions >= self.subject_start[:, None]) & (
            self.positions < self.subject_stop[:, None]
        )

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(np.array(values)).to(self.hf.device)

    def run(
        self, rows: Sequence[Sequence[int]], hooks: Callable[..., list[RemovableHandle]]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each batch's prompt numbers and final states.

        A row is a prompt's number and any other numbers. `hooks` gets a batch's width and each of those columns.
        """
        lengths, columns = self.lengths[[row[0] for row in rows]], self.tensor(rows).T
        size = max(1, BATCH_TOKENS // lengths.max())
        for start in range(0, len(rows), size):
            width, batch = int(lengths[start : start + size].max()), columns[:, start : start + size]
            with ExitStack() as stack, torch.no_grad():
                for handle in hooks(width, *batch):
                    stack.enter_context(handle)
                final = self.hf.model(self.ids[batch[0], :width], use_cache=False).last_hidden_state
            yield batch[0], final

    def probabilities(
        self, rows: Sequence[Sequence[int]], hooks: Callable[..., list[RemovableHandle]] = lambda *_: []
    ) -> Tensor:
        """Each row's probability of its whole target."""
        totals = []
        for own, final in self.run(rows, hooks):
            targets = self.targets[own]
            read = (self.last[own, None] + self.positions[: targets.shape[1]]).clamp_max(final.shape[1] - 1)
            logits = self.hf.lm_head(final.take_along_dim(read[..., None], dim=1)).float()
            by_token = logits.log_softmax(-1).gather(2, targets.clamp_min(0)[..., None])[..., 0]
            totals.append((by_token * (targets >= 0)).sum(1))
        return torch.cat(totals).double().exp()

    def states(
        self, modules: Sequence[torch.nn.Module], positions: Tensor, *, inputs: bool = False
    ) -> Tensor:
        """[module, prompt, position, width]: outputs or inputs, at each prompt's own `positions`."""
        kept: dict[torch.nn.Module, list[Tensor]] = {module: [] for module in modules}

        def hooks(width: int, own: Tensor) -> list[RemovableHandle]:
            where = positions[own, :, None].clamp_max(width - 1)

            def keep(module: torch.nn.Module, args: tuple, output: Any) -> None:
                kept[module].append(_first(args if inputs else output).take_along_dim(where, dim=1))

            return [module.register_forward_hook(keep) for module in modules]

        list(self.run([[number] for number in range(len(self.ids))], hooks))
        return torch.stack([torch.cat(parts) for parts in kept.values()])

    def noising(self, width: int, own: Tensor, draw: Tensor) -> list[RemovableHandle]:
        """The hook that adds ROME's noise to each row's subject. Draw 0 is clean."""
        places = (self.positions[:width] - self.subject_start[own, None]).clamp(0, self._noise.shape[2] - 1)
        sizes = (self.subject_stop - self.subject_start)[own, None]
        noise = self._noise[sizes, draw[:, None], places] * self.in_subject[own, :width, None]
        return [self.hf.model.embed_tokens.register_forward_hook(lambda _, __, state: state + noise)]

    @functools.cached_property
    def _noise(self) -> Tensor:
        """[subject's length, draw, token, d_model]."""
        sizes, d_model = set((self.subject_stop - self.subject_start).tolist()), self.hf.config.hidden_size
        noise = np.zeros((max(sizes) + 1, 1 + SAMPLES, max(sizes), d_model), dtype=np.float32)
        for size in sizes:
            noise[size, 1:, :size] = NOISE_STD * np.random.RandomState(SEED).randn(SAMPLES, size, d_model)
        return self.tensor(noise).to(self.hf.dtype)

    def _padded(self, rows: Sequence[list[int]], filler: int) -> Tensor:
        longest = max(map(len, rows))
        return self.tensor([row + [filler] * (longest - len(row)) for row in rows])


def probabilities(hf: Any, prompts: Sequence[Prompt]) -> Tensor:
    order = np.argsort([len(prompt.ids + prompt.target) for prompt in prompts])
    table = Table(hf, prompts)
    return table.probabilities(order[:, None])[table.tensor(order.argsort())]


def total_effects(hf: Any, prompts: Sequence[Prompt]) -> Tensor:
    """[prompt, 2]: the clean and the mean corrupted probability."""
    table = Table(hf, prompts)
    chances = table.probabilities(list(np.ndindex(len(prompts), 1 + SAMPLES)), table.noising)
    chances = chances.view(len(prompts), -1)
    return torch.stack([chances[:, 0], chances[:, 1:].mean(1)], dim=1)


def mlp_traces(hf: Any, prompts: Sequence[Prompt], window: int, *, subject_only: bool) -> list[Tensor]:
    """Each prompt's [token, layer] restored probabilities, from the subject's first token on."""
    table = Table(hf, prompts)
    mlps = [block.mlp for block in table.blocks]
    clean = table.states(mlps, table.positions.expand(len(prompts), -1))
    tokens = [each.subject if subject_only else range(each.subject.start, len(each.ids)) for each in prompts]
    rows = [
        (number, token, centre, 1 + sample)
        for number, own in enumerate(tokens)
        for token in own
        for centre, sample in np.ndindex(len(mlps), SAMPLES)
    ]

    def hooks(width: int, own: Tensor, token: Tensor, centre: Tensor, draw: Tensor) -> list[RemovableHandle]:
        at_token = table.positions[:width] == token[:, None]

        def restore(layer: int, module: torch.nn.Module, args: tuple, state: Tensor) -> Tensor:
            where = at_token & _in_window(layer, centre, window)[:, None]
            return torch.where(where[..., None], clean[layer][own, token][:, None], state)

        restoring = [mlp.register_forward_hook(functools.partial(restore, n)) for n, mlp in enumerate(mlps)]
        return [*table.noising(width, own, draw), *restoring]

    chances = table.probabilities(rows, hooks).view(-1, len(mlps), SAMPLES).mean(2)
    return list(chances.split(list(map(len, tokens))))


def knockout(hf: Any, prompts: Sequence[Prompt], window: int) -> Tensor:
    """[prompt, group, layer]: the relative changes, with the subject, the relation and the last token blocked."""
    table = Table(hf, prompts)
    is_last = table.positions == table.last[:, None]
    relation = (table.positions > 0) & (table.positions < table.last[:, None]) & ~table.in_subject
    groups = torch.stack([table.in_subject, relation, is_last], dim=1)

    def hooks(width: int, own: Tensor, group: Tensor, centre: Tensor) -> list[RemovableHandle]:
        is_later = table.positions[:width] > table.positions[:width, None]
        is_cut = is_last[own, :width, None] & groups[own, group][:, None, :width]

        def block(layer: int, module: torch.nn.Module, args: tuple, options: dict) -> tuple[tuple, dict]:
            hidden = is_later | (is_cut & _in_window(layer, centre, window)[:, None, None])
            mask = hidden[:, None].to(hf.dtype) * torch.finfo(hf.dtype).min
            return args, options | {"attention_mask": mask}

        return [
            each.self_attn.register_forward_pre_hook(functools.partial(block, layer), with_kwargs=True)
            for layer, each in enumerate(table.blocks)
        ]

    shape = (len(prompts), 3, len(table.blocks))
    blocked = table.probabilities(list(np.ndindex(shape)), hooks).view(shape)
    return blocked / probabilities(hf, prompts)[:, None, None] - 1


@torch.no_grad()
def logit_lens(hf: Any, prompts: Sequence[Prompt]) -> dict[str, Tensor]:
    """Readings, [layer, prompt, position], at the last token and the subject's last; and each sublayer's top token."""
    table = Table(hf, prompts)
    modules = [module for block in table.blocks for module in (block, block.self_attn, block.mlp)]
    states = table.states(modules, torch.stack([table.last, table.subject_stop - 1], dim=1))
    sought, by_layer = table.targets[:, None, :1].expand(-1, 2, 1), []
    for of_block in states.split(3):
        logits = hf.lm_head(hf.model.norm(of_block[0])).float()
        own = logits.gather(2, sought)
        chances = (own[..., 0] - logits.logsumexp(2)).exp()
        sublayer_tops = hf.lm_head(of_block[1:, :, 0]).argmax(2)
        by_layer.append((chances, (logits >= own).sum(2), logits.topk(5).indices, sublayer_tops))
    names = ("probability", "rank", "top_tokens", "sublayer_tops")
    return dict(zip(names, map(torch.stack, zip(*by_layer, strict=True)), strict=True))


@torch.no_grad()
def direct_effects(hf: Any, prompts: Sequence[Prompt]) -> Tensor:
    """[prompt, layer, head]: each head's part of the target's first logit, less the mean logit."""
    table, norm, unembedding = Table(hf, prompts), hf.model.norm, hf.lm_head.weight
    outputs = [block.self_attn.o_proj for block in table.blocks]
    *z, residual = table.states([*outputs, norm], table.last[:, None], inputs=True)[:, :, 0].float()
    scale = (residual.square().mean(1, keepdim=True) + norm.variance_epsilon).sqrt()
    columns = unembedding[table.targets[:, 0]] - unembedding.mean(0, dtype=torch.float32)
    direction = columns * norm.weight / scale
    by_unit = [own * (direction @ output.weight.float()) for own, output in zip(z, outputs, strict=True)]
    return torch.stack(by_unit, dim=1).unflatten(2, (hf.config.num_attention_heads, -1)).sum(3)


def repair(hf: Any, bases: Sequence[Prompt], paraphrases: Sequence[Prompt]) -> Tensor:
    """[layer, 3 + head]: the mean gain from the base's residual, MLP output, attention output, and each head."""
    of_bases, table, n_heads = Table(hf, bases), Table(hf, paraphrases), hf.config.num_attention_heads
    modules = [module for block in table.blocks for module in (block, block.mlp, block.self_attn.o_proj)]
    donors = of_bases.states(modules, of_bases.last[:, None])
    donor_z = of_bases.states(modules[2::3], of_bases.last[:, None], inputs=True)
    head_of_unit = table.tensor(np.arange(donor_z.shape[-1]) // hf.config.head_dim)

    def hooks(width: int, own: Tensor, layers: Tensor, parts: Tensor) -> list[RemovableHandle]:
        is_last = (table.positions[:width] == table.last[own, None])[..., None]

        def put(number: int, module: torch.nn.Module, args: tuple, state: Tensor) -> Tensor:
            is_chosen = (layers == number // 3) & (parts == number % 3)
            return torch.where(is_last & is_chosen[:, None, None], donors[number][own], state)

        def put_head(layer: int, module: torch.nn.Module, args: tuple) -> Tensor:
            is_chosen = (layers == layer)[:, None] & (head_of_unit == parts[:, None] - 3)
            return torch.where(is_last & is_chosen[:, None], donor_z[layer][own], args[0])

        return [
            *(each.register_forward_hook(functools.partial(put, n)) for n, each in enumerate(modules)),
            *(
                each.register_forward_pre_hook(functools.partial(put_head, layer))
                for layer, each in enumerate(modules[2::3])
            ),
        ]

    shape = (len(bases), len(table.blocks), 3 + n_heads)
    patched = table.probabilities(list(np.ndindex(shape)), hooks).view(shape)
    return (patched - probabilities(hf, paraphrases)[:, None, None]).mean(0)


def jacobian(hf: Any, prompt: Prompt, layer: int) -> Tensor:
    """Of the last block's last state, by a block's output at the subject's last token. What precedes that runs once."""
    ids, start = torch.tensor([prompt.ids]).to(hf.device), prompt.subject[-1]
    with torch.no_grad():
        past = hf.model(ids[:, :start], use_cache=True).past_key_values
    nudge, finals = torch.zeros(hf.config.hidden_size, device=hf.device, requires_grad=True), []
    at_subject = torch.nn.functional.pad(nudge[None], (0, 0, 0, ids.shape[1] - start - 1)).to(hf.dtype)
    with (
        sdpa_kernel(SDPBackend.MATH),  # the fused kernels' gradients cannot be vectorised
        hf.model.layers[layer].register_forward_hook(lambda _, __, state: state + at_subject),
        hf.model.layers[-1].register_forward_hook(lambda _, __, state: finals.append(state[0, -1])),
    ):
        hf.model(ids[:, start:], past_key_values=past)
    rows_of = torch.vmap(lambda unit: torch.autograd.grad(finals[0], nudge, unit, retain_graph=True)[0])
    units = torch.eye(len(nudge), device=hf.device, dtype=hf.dtype)
    return torch.cat([rows_of(some) for some in units.split(JACOBIAN_ROWS)])


def _in_window(layer: int, centres: Tensor, window: int) -> Tensor:
    return (centres - window // 2 <= layer) & (layer < centres + (window + 1) // 2)


def _first(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output
