"""From a user's edits to checked writes, and from those to each question's scores."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from jaxtyping import Bool
from torch import Tensor

from relrecall.errors import RelrecallError
from relrecall.network.editing.edits import AddLowRank, Edit, Hook
from relrecall.network.editing.positions import Named, Span, token_in
from relrecall.network.editing.writes import Write, in_turns
from relrecall.network.runner import Runner
from relrecall.network.running.passes import Path
from relrecall.plurals import counted
from relrecall.questions.engine.marks import marks_of, positions_written
from relrecall.questions.engine.variants import Predicted, score_variants
from relrecall.questions.framing import Framing
from relrecall.questions.preparing import prepared, prepared_writes
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run, Task
from relrecall.runs.transfers import download, upload

Edits = Edit | Iterable["Edits"] | None
Answers = Sequence[Question]  # one prompt, with each answer as its target


class Variant(NamedTuple):
    """Some edits, ready to run. Those that need a runner of their own act first."""

    of_runner: tuple[Hook | AddLowRank, ...]
    writes: tuple[Write, ...]

    @classmethod
    def of(cls, runner: Runner, framing: Framing, edits: Edits, n_questions: int) -> "Variant":
        of_runner, writes = [], []
        for edit in as_edits(edits):
            if isinstance(edit, Hook | AddLowRank):
                prepared(runner, framing, edit)
                of_runner.append(edit)
            else:
                writes += prepared_writes(runner, framing, edit, n_questions)
        return cls(tuple(of_runner), in_turns(writes))

    @property
    def named(self) -> list[Named]:
        """All that it names in a prompt."""
        tokens = [*(edit.token for edit in self.of_runner), *(write.token for write in self.writes)]
        return [each for each in (*tokens, *(write.keys for write in self.writes)) if each is not None]

    def on(self, runner: Runner) -> Runner:
        return runner.with_only([*runner.edits, *self.of_runner]) if self.of_runner else runner


def as_edits(edits: Any) -> list[Edit]:
    """One edit, or several in any nesting of lists."""
    if isinstance(edits, Iterable) and not isinstance(edits, str | Tensor | dict):
        return [edit for each in edits for edit in as_edits(each)]
    return [] if edits is None else [edits]


class Places:
    """Where the tokens that edits name stand in some paths."""

    def __init__(self, runner: Runner, paths: Sequence[Path]) -> None:
        self._runner, self._paths = runner, paths
        self._found: dict[Named, list[list[int]]] = {}

    def of(self, named: Named) -> list[list[int]]:
        if named not in self._found:
            self._found[named] = [self._runner.positions(named, path) for path in self._paths]
        return self._found[named]

    def having(self, named: Iterable[Named]) -> Bool[np.ndarray, " path"]:
        """Whether each path has all of them."""
        has_all = np.ones(len(self._paths), dtype=bool)
        for each in named:
            has_all &= list(map(bool, self.of(each)))
        return has_all

    def require_in_some(self, named: Iterable[Named]) -> None:
        for each in named:
            if not any(self.of(each)):
                raise RelrecallError(f"No question has the token {each!r}. {self._advice(each)}")

    def require_in_all(self, named: Iterable[Named]) -> None:
        for each in named:
            self.require_in_some([each])
            if n_lacking := sum(not own for own in self.of(each)):
                raise RelrecallError(
                    f"{n_lacking:,} of these {len(self._paths):,} questions lack the token {each!r}. Choose the "
                    f"others, as in questions[questions.has({each!r})]."
                )

    def require_fit(self, writes: Iterable[Write]) -> None:
        """A value with an axis of tokens, or of tokens attended to, must be as long as what it replaces."""
        for write in writes:
            n_keys = (
                write.value.shape[-1] if write.site in ("scores", "pattern") and write.keys is None else 0
            )
            for row, path in enumerate(self._paths if write.lengths or n_keys else ()):
                positions = positions_written(self._runner, write, path)
                if write.lengths and positions and len(positions) != write.lengths[row]:
                    raise RelrecallError(
                        f"Question {row} has {counted(len(positions), 'token')} at {write.token!r}, but its value has "
                        f"{write.lengths[row]}. Give one state for each token, or one for them all."
                    )
                for ordinal, position in enumerate(positions if n_keys else ()):
                    value = write.value[row % len(write.value), ordinal % write.value.shape[1]]
                    nothing = 0 if write.site == "pattern" else torch.finfo(value.dtype).min
                    if position >= n_keys or (value[..., position + 1 :] != nothing).any():
                        raise RelrecallError(
                            f"Token {position} of question {row} attends over {counted(position + 1, 'token')}, and "
                            f"its value at {write.site!r} over others. Take it from a prompt of the same length."
                        )

    def _advice(self, named: Named) -> str:
        if isinstance(token := token_in(named), str):
            return "A text must stand in the prompt as whole words, in the same case."
        if not isinstance(token, Span):
            return f"The longest has {counted(max(len(path.ids) for path in self._paths), 'token')}."
        present = dict.fromkeys(name for path in self._paths for name, own in path.spans.items() if own)
        hint = " Give a prompt's subject as subject=." if token.name == "subject" else ""
        return f"Their spans are {', '.join(present)}.{hint}"


class _Trial(NamedTuple):
    """One question under every variant."""

    answers: Answers
    variants: Sequence[Sequence[Write]]
    row: int  # of its values in the writes
    cache_key: object


def scored(
    run: Run,
    questions: Sequence[Answers],
    variants: Sequence[Variant],
    *,
    fast: bool,
    memory_budget: float | None,
) -> Predicted:
    """[question, answer, 1 + variant] on the CPU, with no edit first.

    These are each whole answer's log-probability, the worst rank of its tokens, and the top token where it is read.
    """
    options = {"fast": fast, "unkeyed": {"memory_budget": memory_budget}}
    tensors = download(
        [[[part.detach() for part in write.tensors] for write in each.writes] for each in variants]
    )
    writes = [
        [write.with_tensors(own) for write, own in zip(each.writes, of_variant, strict=True)]
        for each, of_variant in zip(variants, tensors, strict=True)
    ]
    sharing = [[] if each.of_runner else own for each, own in zip(variants, writes, strict=True)]
    found = _mapped(run, questions, sharing, options)
    for number, (variant, own) in enumerate(zip(variants, writes, strict=True), 1):
        if variant.of_runner:
            apart = _mapped(run._replace(runner=variant.on(run.runner)), questions, [own], options)
            for part, of_variant in zip(found, apart, strict=True):
                part[..., number] = of_variant[..., 1]
    return found


def _mapped(
    run: Run, questions: Sequence[Answers], variants: Sequence[Sequence[Write]], options: dict[str, Any]
) -> Predicted:
    keys = _digests(variants, len(questions)) if run.cache else range(len(questions))
    trials = [
        _Trial(answers, variants, row, ([each.cache_key for each in answers], key))
        for row, (answers, key) in enumerate(zip(questions, keys, strict=True))
    ]
    if run.client is not None:  # so that a job is sent its own questions' values, and no others
        trials = [
            each._replace(
                variants=[[write.for_question(each.row) for write in own] for own in variants], row=0
            )
            for each in trials
        ]
    return Predicted(*map(torch.stack, zip(*run.map(_SCORING, trials, **options), strict=True)))


def _digests(variants: Sequence[Sequence[Write]], n_questions: int) -> list[str]:
    """For each question, a hash of all that the variants do to it."""
    shared, own = xxhash.xxh3_128(), []
    for writes in variants:
        shared.update(b"variant")
        for write in writes:
            shapes = [(len(part) > 1, *part.shape[1:]) for part in write.tensors]
            places = (write.site, write.layers, write.token, write.keys)
            shared.update(
                repr((places, write.hides, write.spares_sink, bool(write.lengths), shapes)).encode()
            )
            for part in write.tensors:
                if len(part) > 1:
                    own.append(part.numpy())
                else:
                    shared.update(np.ascontiguousarray(part.numpy()).data)
    digests = []
    for row in range(n_questions):
        digest = shared.copy()
        for values in own:
            digest.update(np.ascontiguousarray(values[row]).data)
        digests.append(digest.hexdigest())
    return digests


def _score(
    runner: Runner, trials: Sequence[_Trial], fast: bool, memory_budget: float | None
) -> list[Predicted]:
    asked = [(trial, answer, answer.path()) for trial in trials for answer in trial.answers]
    marks = [
        [marks_of(runner, writes, trial.row, path) for writes in trial.variants] for trial, _, path in asked
    ]
    found = score_variants(
        runner, [path for *_, path in asked], marks, fast=fast, memory_budget=memory_budget
    )
    read = upload([answer.read.start for _, answer, _ in asked], runner.device)
    tops = found.tops.take_along_dim(read[:, None, None], 2)[..., 0]
    by_trial = functools.partial(torch.unflatten, dim=0, sizes=(len(trials), -1))
    return list(map(Predicted, *map(by_trial, (found.log_probabilities.sum(2), found.ranks.amax(2), tops))))


def _tokens(trial: _Trial, fast: bool) -> float:
    """It takes each variant to change the last token and about one more, and half of the layers."""
    of_answers = sum(len(answer.target) for answer in trial.answers)
    return len(trial.answers[0].ids) + len(trial.variants) * (1 + of_answers) / 2


_SCORING = Task("variants", 1, "Scoring variants", _score, Predicted, _tokens)
