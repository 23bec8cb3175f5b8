"""The forward pass of probing: read a few small tensors at each prompt's recall position.

Prompts are batched by length and padded on the right, where causal attention never looks. Their common
prefix runs once, and nothing is unembedded.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile

import torch
from torch import Tensor

from relrecall.models.identities import per_query_head, record
from relrecall.models.model import Hook, Model, Past, Place
from relrecall.probing.prompts import Prompt
from relrecall.runs.resources import shrinking

Factors = dict[str, Tensor]
BATCH_TOKENS = {"cpu": 1024, "other": 16384}  # a CPU is fastest while activations stay in its cache


def factor_shapes(model: Model, names: Collection[str]) -> dict[str, tuple[int, ...]]:
    """The shape of each stored factor, for one example."""
    shapes = dict.fromkeys(("z", "z_e1"), (model.n_heads, model.d_head)) | {"scale": (1,)}
    if "gate" in names:
        shapes |= {name: (weight.shape[1],) for name, weight in model._weights(0).mlp_inputs.items()}
    return {name: (model.n_layers, *shapes[name]) for name in names}


def capture(model: Model, prompts: Sequence[Prompt], names: Collection[str]) -> Iterator[Factors]:
    """Yield the named factors, [example, layer, ...], batch by batch in the prompts' order.

    Besides the stored factors, `pattern` is [example, layer, head, token] and `v` is
    [example, layer, token, kv_head, d_head], padded to the batch's longest prompt.
    """
    prefix = Prefix(model, prompts)
    limit = BATCH_TOKENS.get(model.device.type, BATCH_TOKENS["other"])
    batches: list[list[Prompt]] = [[]]
    for prompt in prompts:
        longest = max(len(each.token_ids) for each in [*batches[-1], prompt]) - prefix.length
        if batches[-1] and (len(batches[-1]) + 1) * longest > limit:
            batches.append([])
        batches[-1].append(prompt)
    for batch in batches:
        yield from shrinking(functools.partial(_capture_batch, model, prefix, names), batch)


def each_example(model: Model, prompts: Sequence[Prompt], names: Collection[str]) -> Iterator[Factors]:
    """As `capture`, with `pattern` and `v` among the names: batches of one, without padding."""
    lengths = (len(prompt.token_ids) for prompt in prompts)
    for batch in capture(model, prompts, names):
        for row, length in zip(range(len(batch["v"])), lengths, strict=False):
            own = {name: factor[row : row + 1] for name, factor in batch.items()}
            yield own | {"pattern": own["pattern"][..., :length], "v": own["v"][:, :, :length]}


class Prefix:
    """The tokens that all prompts open with, run once; none if the model cannot reuse them."""

    def __init__(self, model: Model, prompts: Sequence[Prompt]) -> None:
        columns = zip(*(prompt.token_ids[:-1] for prompt in prompts), strict=False)
        shared = list(takewhile(lambda column: len(set(column)) == 1, columns))
        subjects = [prompt.subject_position for prompt in prompts if prompt.subject_position is not None]
        reusable = len(prompts) > 1 and model._abilities.holds("prefix")
        blocked = [token for prompt in prompts for token in prompt.blocked]
        self.length = min([len(shared), *subjects, *blocked]) if reusable else 0
        self.past = Past() if self.length else None
        self.values: dict[Place, Tensor] = {}
        if self.length:
            hooks = record(self.values, (("v", layer) for layer in range(model.n_layers)))
            model._run([prompts[0].token_ids[: self.length]], hooks, past=self.past)


def _capture_batch(model: Model, prefix: Prefix, names: Collection[str], batch: Sequence[Prompt]) -> Factors:
    own = [torch.tensor(prompt.token_ids[prefix.length :]) for prompt in batch]
    rows, last = torch.arange(len(batch)), torch.tensor([len(ids) - 1 for ids in own])
    subject = torch.tensor([prompt.subject_position or prefix.length for prompt in batch])
    seen: dict[str, list[Tensor]] = defaultdict(list)

    def keep(site: str, layer: int, activation: Tensor) -> None:
        if site == "pattern":
            activation = activation[rows, :, last]
        elif site != "v":
            activation = activation[rows, last]
        else:
            seen["v_e1"].append(activation[rows, subject - prefix.length].to(model.device, torch.float32))
            if "v" not in names:
                return
            if prefix.length:
                activation = torch.cat(
                    [prefix.values["v", layer].expand(len(batch), -1, -1, -1), activation], 1
                )
        seen[site].append(activation.to(model.device, torch.float32))

    sources = {"z_e1": ("pattern", "v"), "scale": model._abilities.norms}
    sites = {site for name in names for site in sources.get(name, (name,))}
    hooks: dict[Place, Hook] = {
        (s, layer): functools.partial(keep, s, layer) for s in sites for layer in range(model.n_layers)
    }
    if any(prompt.blocked for prompt in batch):
        hooks |= dict.fromkeys(
            (("scores", layer) for layer in range(model.n_layers)), _blocker(batch, prefix.length)
        )
    model._run(torch.nn.utils.rnn.pad_sequence(own, batch_first=True), hooks, past=prefix.past)

    found = {site: torch.stack(layers, dim=1) for site, layers in seen.items()}
    if "z_e1" in names:
        weight = found["pattern"][rows, :, :, subject, None]
        weight[torch.tensor([prompt.subject_position is None for prompt in batch])] = 0
        found["z_e1"] = weight * per_query_head(found["v_e1"], model.n_heads)
    if "scale" in names:
        ones = torch.ones(len(batch), model.n_layers, 1, device=model.device)
        found["scale"] = functools.reduce(torch.mul, (found[norm] for norm in sources["scale"]), ones)
    return {name: model._finite(found[name]) for name in names}


def _blocker(batch: Sequence[Prompt], skipped: int) -> Hook:
    length = max(len(prompt.token_ids) for prompt in batch)
    hidden = torch.zeros(len(batch), 1, length, length, dtype=torch.bool)
    for row, prompt in enumerate(batch):
        hidden[row, :, :, list(prompt.blocked)] = True
    hidden = (hidden & ~torch.eye(length, dtype=torch.bool))[:, :, skipped:]
    return lambda scores: scores.masked_fill(hidden.to(scores.device), torch.finfo(scores.dtype).min)
