"""Greedy continuations."""

import functools
from collections.abc import Sequence

import torch

from relrecall.errors import require_count
from relrecall.network.editing.positions import token_in
from relrecall.network.editing.writes import Write
from relrecall.network.runner import Runner
from relrecall.network.running.passes import Pass, Past, Path, Shortcuts
from relrecall.questions.engine.batches import Batch, run_by_length
from relrecall.questions.engine.marks import marks_of, patches_of_marks


def generate(
    runner: Runner, paths: Sequence[Path], max_new_tokens: int, writes: Sequence[Write] = ()
) -> list[str]:
    """Each path's continuation. A write's values for each question are those of the paths, in order."""
    require_count(max_new_tokens=max_new_tokens)
    for path in paths:
        runner.tokenizer.require_fit(len(path.ids) + max_new_tokens - 1, runner.tokenizer.decode(path.ids))
    seen: list[Path] = []  # an edit may name words that only the model goes on to say
    firsts = [
        min([len(path.prompt) - 1, *marks_of(runner, writes, question, path)])
        if _can_keep_past(runner, writes, len(path.ids) + max_new_tokens)
        else 0
        for question, path in enumerate(paths)
    ]
    texts = run_by_length(runner, paths, functools.partial(_continue, max_new_tokens, writes, seen), firsts)
    runner.warn_of_idle_edits(seen)
    return texts


def _continue(
    max_new_tokens: int, writes: Sequence[Write], seen: list[Path], batch: Batch, questions: Sequence[int]
) -> list[str]:
    runner, length = batch.runner, batch.start + batch.width
    ids = torch.tensor([path.ids for path in batch.paths])
    past = None
    if _can_keep_past(runner, writes, length + max_new_tokens):
        past = Past()
        past.prefix = batch.prefix.past
    endings = torch.tensor(_ending_tokens(runner), dtype=torch.long)
    for step in range(max_new_tokens):
        n_read = ids.shape[1] - 1 if past is not None and step else batch.start
        width = ids.shape[1] - n_read
        so_far = [
            path._replace(prompt=tuple(row), target=())
            for path, row in zip(batch.paths, ids.tolist(), strict=True)
        ]
        seen += so_far if runner.named_tokens else ()
        marked = {
            row * width + position - n_read: acts
            for row, (question, path) in enumerate(zip(questions, so_far, strict=True))
            for position, acts in marks_of(runner, writes, question, path).items()
            if position >= n_read
        }
        patches = patches_of_marks(runner, marked, width, None, n_read)
        edited = [runner.edited(path)[n_read:] for path in so_far]
        found = runner.run(Pass(ids[:, n_read:], patches, (), [-1], Shortcuts(past), edited=edited)).logits
        ids = torch.cat([ids, found.argmax(-1).cpu()], dim=1)
        if torch.isin(ids[:, length:], endings).any(1).all():
            break
    return [
        runner.tokenizer.decode(new[torch.isin(new, endings).cumsum(0) == 0].tolist())
        for new in ids[:, length:]
    ]


def _can_keep_past(runner: Runner, writes: Sequence[Write], length: int) -> bool:
    """Whether a text is a whole word depends on the token after it, so under such an edit nothing can be kept."""
    named = [*runner.named_tokens, *(each for write in writes for each in (write.token, write.keys) if each)]
    return not any(isinstance(token_in(each), str) for each in named) and runner.can_reuse_prefix(length)


def _ending_tokens(runner: Runner) -> list[int]:
    configured = getattr(getattr(runner.network.module, "generation_config", None), "eos_token_id", None)
    tokens = [
        *(configured if isinstance(configured, list) else [configured]),
        runner.tokenizer.source.eos_token_id,
    ]
    return [token for token in tokens if token is not None]
