"""The work behind `Model`'s public verbs."""

import difflib
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.datasets.examples import Example
from relrecall.datasets.fact_sources import as_facts
from relrecall.datasets.facts import Fact, Facts
from relrecall.errors import RelrecallError, require_count
from relrecall.models.editing.edits import Hook
from relrecall.models.runner import Runner
from relrecall.models.running.passes import BATCH_TOKENS, Ids, Pass, Past, Resume, Shortcuts
from relrecall.models.running.places import LENS_SPELLINGS, SITES, Place, every_layer
from relrecall.runs.progress import progress
from relrecall.runs.resources import batches, shrinking

Value = TypeVar("Value")
_AFTER_THE_BLOCKS = ("ln_final.", "unembed.", "hook_unembed")


def texts_of(source: Any) -> list[str]:
    """Sentences of examples, prompts of facts, or the texts themselves."""
    if isinstance(source, str | Example | Fact):
        source = [source]
    source = getattr(source, "examples", source)  # a Recall's
    items = list(source) if hasattr(source, "__iter__") else [source]
    if items and all(isinstance(item, Fact) for item in items):
        return as_facts(source if isinstance(source, Facts) else items).prompts()
    texts = [item.text if isinstance(item, Example) else item for item in items]
    for text in texts:
        if not isinstance(text, str):
            raise RelrecallError(
                f"Give a text, a list of texts, Examples or Facts, not a {type(text).__name__}."
            )
    return texts


def map_prompts(
    runner: Runner,
    texts: Sequence[str],
    work: Callable[[list[Ids]], Sequence[Value]],
    *,
    singly: bool = False,
    bos: bool | None = None,
) -> list[Value]:
    """`work` gets batches of prompts of one length, so that nothing is padded."""
    prompts = [runner.tokenizer.prompt_ids(text, bos) for text in texts]
    rows_by_length = defaultdict(list)
    for row, ids in enumerate(prompts):
        rows_by_length[len(ids)].append(row)
    groups = [
        batch
        for length, rows in rows_by_length.items()
        for batch in batches(rows, 1 if singly or runner.has_hooks else max(1, BATCH_TOKENS // length))
    ]
    values: dict[int, Value] = {}
    for group in progress(groups, "Running the model"):
        parts = shrinking(lambda rows: work([prompts[row] for row in rows]), group)
        values.update(zip(group, (value for part in parts for value in part), strict=True))
    return [values[row] for row in range(len(prompts))]


def logits(runner: Runner, texts: Sequence[str], last: bool) -> list[Tensor]:
    def run(prompts: list[Ids]) -> list[Tensor]:
        output = runner.run(Pass(prompts, logits_at=[-1] if last else range(len(prompts[0]))))
        return list(output.logits[:, 0] if last else output.logits)

    return map_prompts(runner, texts, run)


def activations(runner: Runner, texts: Sequence[str], site: str, layer: int | None) -> list[Tensor]:
    places = _places(runner, site, layer)
    is_stacked = layer is None and not isinstance(places[0], str)

    def run(prompts: list[Ids]) -> list[Tensor]:
        states = runner.run(Pass(prompts, record=places)).states
        stacked = torch.stack([states[place].to(runner.device, torch.float32) for place in places])
        if site != "scores" and not site.endswith("attn_scores"):  # a mask may be -inf
            runner.require_finite(stacked)
        if isinstance(places[0], str):  # a few hook points have no batch axis
            return [stacked[0].squeeze(0)]
        return list(stacked.transpose(0, 1) if is_stacked else stacked[0])

    return map_prompts(runner, texts, run, singly=isinstance(places[0], str))


def unembed(runner: Runner, residual: Any) -> Float[Tensor, "*batch vocab"]:
    is_array = isinstance(residual, Tensor) or hasattr(residual, "__array__")
    if not is_array or residual.shape[-1:] != (runner.d_model,):
        raise RelrecallError(
            f"unembed takes a tensor whose last axis is d_model = {runner.d_model}, as activations(text, 'resid') is."
        )
    runner.require("unembedding", "unembed")
    final_hooks = [
        edit for edit in runner.edits if isinstance(edit, Hook) and edit.name.startswith(_AFTER_THE_BLOCKS)
    ]
    final = Runner(runner.tracker, runner.name, final_hooks)
    rows = (
        torch.as_tensor(residual)
        .to(runner.device, getattr(torch, runner.compute_dtype))
        .reshape(-1, runner.d_model)
    )

    def run(part: Tensor) -> Tensor:
        # As one sequence where it fits, so that a Hook sees a prompt's tokens together.
        shortcuts = Shortcuts(resume=Resume(runner.n_layers, part[None].clone()))
        return final.run(Pass([[0] * len(part)], logits_at=range(len(part)), shortcuts=shortcuts)).logits[0]

    longest = int(min(runner.tokenizer.max_tokens, runner.window))
    return torch.cat([run(part) for part in rows.split(longest)]).reshape(*residual.shape[:-1], -1)


def generate(runner: Runner, texts: Sequence[str], max_new_tokens: int, bos: bool | None = None) -> list[str]:
    require_count(max_new_tokens=max_new_tokens)
    for text in texts:
        runner.tokenizer.require_fit(len(runner.tokenizer.prompt_ids(text, bos)) + max_new_tokens - 1, text)
    return map_prompts(runner, texts, functools.partial(_continue, runner, max_new_tokens), bos=bos)


def require_hook_point(runner: Runner, name: str) -> None:
    if not runner.network.has(name):
        similar = difflib.get_close_matches(name, runner.network.hook_names, n=3, cutoff=0)
        raise RelrecallError(
            f"{runner.name} has no hook point {name!r}. The nearest are {', '.join(similar)}; "
            "model.lens.hook_dict lists all."
        )


def require_layer(runner: Runner, layer: int) -> None:
    if layer >= runner.n_layers:
        raise RelrecallError(
            f"There is no layer {layer}: {runner.name} has layers 0 to {runner.n_layers - 1}."
        )


def require_heads(runner: Runner, heads: Sequence[tuple[int, int]]) -> None:
    for layer, head in heads:
        require_layer(runner, layer)
        if head >= runner.n_heads:
            raise RelrecallError(f"There is no head {head}: each layer has heads 0 to {runner.n_heads - 1}.")


def _places(runner: Runner, site: str, layer: int | None) -> list[Place]:
    if isinstance(site, str) and "hook_" in site:
        require_hook_point(runner, site)
        if layer is not None:
            raise RelrecallError(f"{site} names one place. Leave layer out.")
        return [site]
    site = LENS_SPELLINGS.get(site, site)
    if site not in SITES:
        raise RelrecallError(
            f"site={site!r} is not known. Give a hook point's full name, or one of: {', '.join(SITES)}."
        )
    if layer is None:
        return every_layer(site, runner.n_layers)
    require_count(-runner.n_layers, layer=layer)
    require_layer(runner, layer)
    return [(site, layer % runner.n_layers)]


def _continue(runner: Runner, max_new_tokens: int, prompts: list[Ids]) -> list[str]:
    ids, length = torch.tensor(prompts), len(prompts[0])
    past = Past() if runner.can_reuse_prefix(length + max_new_tokens) else None
    endings = torch.tensor(_ending_tokens(runner), dtype=torch.long)
    for step in range(max_new_tokens):
        unread = ids[:, -1:] if past is not None and step else ids
        chosen = runner.run(Pass(unread, logits_at=[-1], shortcuts=Shortcuts(past))).logits.argmax(-1)
        ids = torch.cat([ids, chosen.cpu()], dim=1)
        if torch.isin(ids[:, length:], endings).any(1).all():
            break
    return [
        runner.tokenizer.decode(new[torch.isin(new, endings).cumsum(0) == 0].tolist())
        for new in ids[:, length:]
    ]


def _ending_tokens(runner: Runner) -> list[int]:
    configured = getattr(getattr(runner.network.module, "generation_config", None), "eos_token_id", None)
    tokens = [
        *(configured if isinstance(configured, list) else [configured]),
        runner.tokenizer.source.eos_token_id,
    ]
    return [token for token in tokens if token is not None]
