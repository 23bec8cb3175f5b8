"""The work behind `Model`'s public verbs."""

import difflib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.datasets.examples import Example
from relrecall.datasets.fact_sources import as_facts
from relrecall.datasets.facts import Fact, Facts
from relrecall.errors import RelrecallError, require_count
from relrecall.models.editing.edits import Edit, Hook
from relrecall.models.engine.batches import Batch, run_paths
from relrecall.models.engine.budget import budget_of, token_bytes
from relrecall.models.framing import Framing, Prompt, is_chat
from relrecall.models.runner import Runner
from relrecall.models.running.passes import Packing, Pass, Past, Path, Resume, Shortcuts
from relrecall.models.running.places import LENS_SPELLINGS, SITES, Place, every_layer
from relrecall.runs.progress import progress
from relrecall.runs.resources import batches, shrinking
from relrecall.runs.transfers import upload

Value = TypeVar("Value")
Texts = Prompt | Example | Fact | Iterable[Prompt | Example | Fact]  # what a verb takes: one, or many
_AFTER_THE_BLOCKS = ("ln_final.", "unembed.", "hook_unembed")


def is_one(source: Texts) -> bool:
    """Whether a verb was given one text, and not many."""
    return isinstance(source, str | Example | Fact) or is_chat(source)


def texts_of(source: Texts) -> list[str]:
    """Sentences of examples, prompts of facts, or the texts themselves."""
    items = _items(source)
    if isinstance(items, Facts):
        return items.prompts()
    for text in items:
        if not isinstance(text, str):
            raise RelrecallError(
                f"Give a text, a list of texts, Examples or Facts, not a {type(text).__name__}."
            )
    return items


def paths_of(runner: Runner, framing: Framing, source: Texts) -> list[Path]:
    """The paths of texts, chats, examples or facts. A fact's knows its subject."""
    items = _items(source)
    if isinstance(items, Facts):
        return [framing.of_fact(runner, items, fact, 1)[0].path() for fact in items]
    texts_of([item for item in items if not is_chat(item)])  # for its error
    return [framing.verbatim(runner, item).path() for item in items]


def logits(runner: Runner, paths: Sequence[Path], last: bool) -> list[Tensor]:
    runner.warn_of_idle_edits(paths)

    def run(batch: Batch) -> Sequence[Tensor]:
        positions = [[-1] if last else range(len(path.ids)) for path in batch.paths]
        found = batch.run(logits_at=batch.tokens(positions)).logits
        return list(found) if last else found.split(list(map(len, positions)))

    return _by_length(runner, paths, run)


def activations(runner: Runner, paths: Sequence[Path], site: str, layer: int | None) -> list[Tensor]:
    places = _places(runner, site, layer)
    is_hook_point = isinstance(places[0], str)
    runner.warn_of_idle_edits(paths)

    def run(batch: Batch) -> list[Tensor]:
        states = batch.run(record=places).states
        stacked = torch.stack([states[place].to(runner.device, torch.float32) for place in places])
        if site != "scores" and not site.endswith("attn_scores"):  # a mask may be -inf
            runner.require_finite(stacked)
        if is_hook_point:  # a few have no batch axis
            return [stacked[0].squeeze(0)]
        return list(stacked.transpose(0, 1) if layer is None else stacked[0])

    if is_hook_point:
        return [state for path in paths for state in _by_length(runner, [path], run)]
    return _by_length(runner, paths, run)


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


def generate(runner: Runner, paths: Sequence[Path], max_new_tokens: int) -> list[str]:
    require_count(max_new_tokens=max_new_tokens)
    for path in paths:
        runner.tokenizer.require_fit(len(path.ids) + max_new_tokens - 1, runner.tokenizer.decode(path.ids))
    seen: list[Path] = []  # an edit may name words that only the model goes on to say
    texts = _by_length(runner, paths, functools.partial(_continue, max_new_tokens, seen))
    runner.warn_of_idle_edits(seen)
    return texts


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


def require_attention(runner: Runner, layer: int) -> None:
    if layer not in runner.attention_layers:
        raise RelrecallError(
            f"Layer {layer} of {runner.name} has no attention heads. Choose from {list(runner.attention_layers)}."
        )


def require_heads(runner: Runner, heads: Sequence[tuple[int, int]]) -> None:
    for layer, head in heads:
        require_layer(runner, layer)
        require_attention(runner, layer)
        runner.unedited.require("heads", "Naming a head")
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
    if site == "scores":  # a model that ignores edits shows its pattern there
        runner.unedited.require("scores", "Reading the scores")
    if layer is None:
        return every_layer(site, runner.n_layers)
    require_count(-runner.n_layers, layer=layer)
    require_layer(runner, layer)
    if SITES[site].startswith("attn."):
        require_attention(runner, layer % runner.n_layers)
    return [(site, layer % runner.n_layers)]


def _items(source: Any) -> Any:
    """`Facts`, or a list in which each example stands by its sentence."""
    if is_one(source):
        source = [source]
    source = getattr(source, "examples", source)  # a Recall's
    items = list(source) if hasattr(source, "__iter__") else [source]
    if items and all(isinstance(item, Fact) for item in items):
        return source if isinstance(source, Facts) else as_facts(items)
    return [item.text if isinstance(item, Example) else item for item in items]


def _by_length(
    runner: Runner, paths: Sequence[Path], work: Callable[[Batch], Sequence[Value]]
) -> list[Value]:
    """Each path's value. `work` gets batches of one length, so that nothing in them is padding."""
    places_by_length = defaultdict(list)
    for place, path in enumerate(paths):
        places_by_length[len(path.ids)].append(place)
    values: dict[int, Value] = {}
    for places in progress(places_by_length.values(), "Running the model"):
        parts = run_paths(runner, [paths[place] for place in places], work, pack=False)
        values.update(zip(places, (value for part in parts for value in part), strict=True))
    return [values[place] for place in range(len(paths))]


def _acts_after_the_blocks(edit: Edit) -> bool:
    return isinstance(edit, Hook) and edit.name.startswith(_AFTER_THE_BLOCKS)


def _continue(max_new_tokens: int, seen: list[Path], batch: Batch) -> list[str]:
    runner, length = batch.runner, batch.width
    ids = torch.tensor([path.ids for path in batch.paths])
    # Whether a text is a whole word depends on the token after it, so under such an edit nothing can be kept.
    past = Past() if runner.can_reuse_prefix(length + max_new_tokens) and not runner.names_a_text else None
    endings = torch.tensor(_ending_tokens(runner), dtype=torch.long)
    for step in range(max_new_tokens):
        unread = slice(-1, None) if past is not None and step else slice(None)
        so_far = [
            path._replace(prompt=tuple(row)) for path, row in zip(batch.paths, ids.tolist(), strict=True)
        ]
        seen += so_far if runner.named_tokens else ()
        edited = [runner.edited(path)[unread] for path in so_far]
        found = runner.run(
            Pass(ids[:, unread], logits_at=[-1], shortcuts=Shortcuts(past), edited=edited)
        ).logits
        ids = torch.cat([ids, found.argmax(-1).cpu()], dim=1)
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
