"""Questions that can be read, changed and scored."""

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, overload

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from relrecall.datasets.facts import OWN_SPANS, Facts
from relrecall.errors import RelrecallError, require_count
from relrecall.excerpts import excerpt
from relrecall.experiments.own_spans import GivenSpan, positions_in
from relrecall.experiments.scores import NO_EDIT, RIVAL, TARGET, Key, Scores, as_key, key_names
from relrecall.experiments.states import DIFFERENTIATING, READING, Sought, States, states_of
from relrecall.experiments.variants import Edits, Places, Variant, as_edits, scored
from relrecall.models.analysis import analysis
from relrecall.network.editing.edits import AddLowRank, Edit
from relrecall.network.editing.positions import LAST, Span, Token, as_token, names_several, token_in
from relrecall.network.runner import Runner
from relrecall.network.running.passes import Path
from relrecall.network.running.places import has_heads
from relrecall.network.sites import site_and_layers
from relrecall.plurals import counted
from relrecall.questions.asking import Asked, Targets, for_each
from relrecall.questions.engine.generation import generate
from relrecall.questions.engine.marks import marks_of
from relrecall.questions.engine.variants import Kept, score_variants
from relrecall.questions.framing import Framing
from relrecall.questions.preparing import require_effect
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run, Task
from relrecall.questions.targets import with_target
from relrecall.results.edit_words import describe_edits

OneToken = int | str | Span


@dataclass
class _Loop:
    """What kept questions and their slices share. It has no run once its block has ended."""

    run: Run | None
    passes: Kept = field(default_factory=dict)


class Questions:
    """Prompts with their targets, put to one model, as `ask` returns them.

    `len`, slices, lists of places and masks work as on an array. Wherever an edit has one value for each question,
    they are in this order. Each method runs the model's weights as they then are.

    Attributes:
        warnings: What was warned of while they were posed.
    """

    def __init__(
        self,
        run: Run,
        asked: Asked,
        *,
        fast: bool = True,
        memory_budget: float | None = None,
        framing: Framing | None = None,
        current_runner: Callable[[], Runner] | None = None,
    ) -> None:
        """Without `current_runner`, they last for one analysis, as the runner does."""
        self.warnings: tuple[str, ...] = ()
        self._first_run, self._asked, self._current_runner = run, asked, current_runner
        self._framing = framing or Framing.of(run.runner)
        self._options: dict[str, Any] = {"fast": fast, "memory_budget": memory_budget}
        self._loop = _Loop(None)

    def __len__(self) -> int:
        return len(self._asked.questions)

    def __getitem__(self, chosen: int | slice | Iterable[int] | Iterable[bool]) -> Self:
        if not isinstance(chosen, slice):
            chosen = np.atleast_1d(chosen.tolist() if hasattr(chosen, "tolist") else chosen)  # type: ignore[arg-type]
            if chosen.size and (chosen.dtype.kind not in "biu" or chosen.ndim > 1):
                raise RelrecallError("Questions are chosen by a slice, by places from 0, or by a mask.")
            if chosen.dtype.kind == "b" and len(chosen) != len(self):
                raise RelrecallError(
                    f"This mask has {len(chosen):,} values for {counted(len(self), 'question')}."
                )
            chosen = chosen if chosen.size else slice(0)
        if not (rows := np.arange(len(self))[chosen].tolist()):
            raise RelrecallError("That chooses no question. Choose at least one.")
        questions, _, facts = self._asked
        return self._with(questions=[questions[row] for row in rows], facts=facts and facts.take(rows))

    def __repr__(self) -> str:
        first, runner = self._asked.questions[0], self._first_run.runner
        example = f"{excerpt(first.text)!r} → {runner.tokenizer.decode(first.target)!r}"
        return f"Questions({len(self):,} for {runner.name}, such as {example})"

    @property
    def facts(self) -> Facts | None:
        """The facts that are asked, one for each question; None for prompts that were typed."""
        return self._asked.facts

    def to_frame(self) -> pd.DataFrame:
        """A row for each question, as in any result's `facts`. `text` is all that the model gets, with any BOS."""
        tokenizer = self._first_run.runner.tokenizer
        texts = ["".join(tokenizer.pieces(each.encoding)) for each in self._asked.questions]
        return self._asked.table(self._first_run.runner).assign(text=texts).rename_axis("question")

    def has(self, token: Token) -> Bool[np.ndarray, " question"]:
        """Whether each question has a token, as a mask.

        Args:
            token: As for `read`.
        """
        named = as_token(token)
        return Places(self._first_run.runner, self.prompt_paths()).having([] if named is None else [named])

    def with_spans(self, **spans: GivenSpan | Sequence[GivenSpan]) -> Self:
        """These questions with more spans, which a `Span` can then name.

        Args:
            spans: By name, words that stand in every prompt, or a list of positions; or a list with either for each
                question, in which None means that it has no such span.
        """
        if taken := spans.keys() & set(OWN_SPANS):
            raise RelrecallError(f"The span {taken.pop()!r} is relrecall's own. Choose another name.")
        found = {name: positions_in(self._asked.questions, name, given) for name, given in spans.items()}
        return self._with(
            questions=[
                replace(each, named={**each.named, **{name: own[row] for name, own in found.items()}})
                for row, each in enumerate(self._asked.questions)
            ]
        )

    @overload
    def read(
        self, site: str, *, token: OneToken = ..., layer: int | None = ..., head: int | None = ...
    ) -> Tensor: ...
    @overload
    def read(
        self, site: str, *, token: Sequence[int] | None, layer: int | None = ..., head: int | None = ...
    ) -> list[Tensor]: ...
    @analysis()
    def read(
        self, site: str, *, token: Token = LAST, layer: int | None = None, head: int | None = None
    ) -> Tensor | list[Tensor]:
        """A state at one token of each question, in float32 on the CPU: [question, layer, ...].

        Args:
            site: Any site of `Model.activations`. Attention is [head, key], padded to the longest question.
            token: A `Span`, a position or a text, as for `Steer`. Several tokens are named by a whole `Span`, a list of
                positions, or None for all. They give a list, with a [layer, token, ...] for each question.
            layer: Give this layer alone, without the layer axis.
            head: Give this head alone, without the head axis.
        """
        return self._states(READING, site, token, layer, head)

    @overload
    def gradient(
        self, site: str, *, token: OneToken = ..., layer: int | None = ..., head: int | None = ...
    ) -> Tensor: ...
    @overload
    def gradient(
        self, site: str, *, token: Sequence[int] | None, layer: int | None = ..., head: int | None = ...
    ) -> list[Tensor]: ...
    @analysis()
    def gradient(
        self, site: str, *, token: Token = LAST, layer: int | None = None, head: int | None = None
    ) -> Tensor | list[Tensor]:
        """The gradient of each target's log-probability with respect to a state, in the shape that `read` gives.

        Args:
            site: As for `read`.
            token: As for `read`.
            layer: As for `read`.
            head: As for `read`.
        """
        return self._states(DIFFERENTIATING, site, token, layer, head)

    @analysis()
    def score(
        self,
        variants: Mapping[Any, Edits] | Edit | None = None,
        *,
        answers: Mapping[str, Targets] | None = None,
        names: str | Sequence[str] = (),
    ) -> Scores:
        """Score each question's target with no edit, and under every variant.

        A question that lacks a token that a variant names is left out of that variant, as NaN.

        Args:
            variants: Each variant's edit, or its list of edits, which act in order. A key is a number, a text or a
                tuple of those. Numbers are drawn as curves, and pairs as a map. One edit alone is one variant.
            answers: By name, further answers to score: a text for all questions, or a list with one for each. Any
                rival is scored too.
            names: What the keys are, such as "layer"; for tuples, one name for each part.
        """
        run = self._run()
        runner, by_key = run.runner, _by_key(variants)
        names = key_names(list(by_key), names)
        ready = [Variant.of(runner, self._framing, edits, len(self)) for edits in by_key.values()]
        asked = self._answered(runner, answers or {})
        places = {name: Places(runner, [each.path() for each in own]) for name, own in asked.items()}
        places[TARGET].require_in_some(named for each in ready for named in each.named)
        for own in places.values():
            own.require_fit(write for each in ready for write in each.writes)
        found = scored(run, list(zip(*asked.values(), strict=True)), ready, **self._options)
        has_tokens = [[own.having(each.named) for each in ready] for own in places.values()]
        found.log_probabilities[..., 1:][~torch.from_numpy(np.array(has_tokens)).permute(2, 0, 1)] = torch.nan
        decode = functools.cache(runner.tokenizer.decode)
        return Scores.of(
            settings=self._asked.settings | runner.settings,
            questions=self._asked.table(runner),
            variants={
                key: describe_edits([edit.record() for edit in edits]) for key, edits in by_key.items()
            },
            names=names,
            answers={name: [decode(each.target) for each in own] for name, own in asked.items()},
            found=found,
            token_texts={token: decode((token,)) for token in found.tops.unique().tolist()},
        )

    @analysis()
    def log_probability(self, *edits: Edits, answer: Targets = None) -> Float[Tensor, " question"]:
        """Each target's log-probability under some edits, on the model's device. It is differentiable in their tensors.

        The graph is kept for all these questions, so take slices of a large set.

        Args:
            edits: Any edits, which act in order.
            answer: Another answer than the target: a text for all questions, or a list with one for each.
        """
        runner = self._run().runner
        questions = self._asked.questions if answer is None else self._with_answer(runner, "answer", answer)
        return self._under(runner, edits, [each.path() for each in questions]).sum(1)

    @analysis()
    def distribution(self, *edits: Edits) -> Float[Tensor, "question vocab"]:
        """Every token's log-probability after each question's last token, as for a KL divergence.

        It is on the model's device, and differentiable as `log_probability` is.

        Args:
            edits: Any edits, which act in order.
        """
        paths = [path._replace(prompt=path.ids, target=path.target[-1:]) for path in self.prompt_paths()]
        return self._under(self._run().runner, edits, paths, of_vocabulary=True)[:, 0]

    @contextlib.contextmanager
    def kept(self) -> Iterator[Self]:
        """For a loop: `with questions.kept() as kept:` gives questions that run without edits only once.

        Their `log_probability` and `distribution`, and those of their slices, then run only what the edits change.
        The keys, values and residuals stay in memory until the block ends. The weights must not change within it.
        """
        run, kept = self._run(), copy.copy(self)
        is_users = self._current_runner is not None
        weights = is_users and run.runner.hash_weights(with_buffers=True)
        vars(kept).update(_loop=(loop := _Loop(run)))
        try:
            yield kept
        finally:
            loop.run = None
            loop.passes.clear()
        if is_users and self._run().runner.hash_weights(with_buffers=True) != weights:
            raise RelrecallError(
                "The weights changed while the questions were kept, so their scores mixed two models. Change the "
                "weights outside that block."
            )

    @analysis()
    def generate(self, max_new_tokens: int = 20, *edits: Edits) -> list[str]:
        """Each prompt's greedy continuation, under some edits.

        Args:
            max_new_tokens: Where to stop, unless an end-of-text token comes first.
            edits: Any edits. `Span("last")` stays at the prompt's last token, and one with no token acts on the new
                ones too.
        """
        require_count(max_new_tokens=max_new_tokens)
        runner = self._run().runner
        variant = Variant.of(runner, self._framing, edits, len(self))
        paths = [replace(each, target=(), read=range(1)).path() for each in self._asked.questions]
        places = Places(runner, paths)
        # A text or a position may be among the tokens that the model goes on to say.
        places.require_in_all(each for each in variant.named if isinstance(token_in(each), Span))
        places.require_fit(variant.writes)
        return generate(variant.on(runner), paths, max_new_tokens, variant.writes)

    def prompt_paths(self) -> list[Path]:
        """For the package's own use: the tokens of each prompt, up to the one whose prediction is read."""
        return [
            replace(each, target=each.target[: each.read.start + 1]).path() for each in self._asked.questions
        ]

    def _under(
        self, runner: Runner, edits: Edits, paths: Sequence[Path], *, of_vocabulary: bool = False
    ) -> Float[Tensor, "question place ..."]:
        variant = Variant.of(runner, self._framing, edits, len(self))
        places = Places(runner, paths)
        places.require_in_all(variant.named)
        places.require_fit(variant.writes)
        runner = variant.on(runner)
        matrices = [edit for edit in variant.of_runner if isinstance(edit, AddLowRank)]
        learns_weights = any(edit.reads.requires_grad or edit.writes.requires_grad for edit in matrices)
        tensors = [part for write in variant.writes for part in write.tensors]
        may_learn = runner.has_hooks or learns_weights or any(part.requires_grad for part in tensors)
        found = score_variants(
            runner,
            paths,
            [[marks_of(runner, variant.writes, row, path)] for row, path in enumerate(paths)],
            gradient=may_learn and torch.is_grad_enabled(),
            of_vocabulary=of_vocabulary,
            kept=self._loop.passes if self._loop.run and not variant.of_runner else None,
            **self._options | ({"fast": False} if learns_weights else {}),  # a first pass keeps no graph
        )
        return found.log_probabilities[:, 1]

    def _run(self) -> Run:
        if self._loop.run is not None:
            return self._loop.run
        if self._current_runner is None:
            return self._first_run
        return self._first_run._replace(runner=self._current_runner())

    def _with(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(_asked=self._asked._replace(**changes))
        return changed

    def _answered(self, runner: Runner, answers: Mapping[str, Targets]) -> dict[str, Sequence[Question]]:
        """By answer, the questions with that as their target."""
        questions = self._asked.questions
        own: dict[str, Sequence[Question]] = {TARGET: questions}
        if questions[0].rival:
            own[RIVAL] = [each.for_rival() for each in questions]
        if not isinstance(answers, Mapping) or not all(
            isinstance(name, str) and name not in own for name in answers
        ):
            raise RelrecallError(
                f"answers maps names of your own to answers, as in {{'donor': ['Paris', ...]}}. "
                f"These names are taken: {', '.join(own)}."
            )
        return own | {name: self._with_answer(runner, name, given) for name, given in answers.items()}

    def _with_answer(self, runner: Runner, name: str, given: Targets) -> list[Question]:
        questions = self._asked.questions
        return [
            with_target(runner, replace(question, rival=()), answer)
            for question, answer in zip(questions, for_each(questions, name, given), strict=True)
        ]

    def _states(
        self, task: Task[States], site: str, token: Token, layer: int | None, head: int | None
    ) -> Tensor | list[Tensor]:
        run, token, paths = self._run(), as_token(token), self.prompt_paths()
        runner = run.runner
        site, layers = site_and_layers(runner, site, layer)
        if task is DIFFERENTIATING:
            require_effect(runner, site, list(runner.invariants.slots(site, layers)))
        if head is not None:
            require_count(0, head=head)
            n_heads = runner.invariants.shape((site, layers[0]))[0] if has_heads(site) else 0
            if head >= n_heads:
                raise RelrecallError(f"There is no head {head}: {site!r} has {counted(n_heads, 'head')}.")
        if token is None:
            positions = [list(range(len(path.ids))) for path in paths]
        else:
            places = Places(runner, paths)
            places.require_in_all([token])
            positions = places.of(token)
        if not names_several(token) and max(map(len, positions)) > 1:
            raise RelrecallError(
                f"{token!r} stands more than once in a prompt. Name one place by a Span or a position."
            )
        found = states_of(
            task, run, list(map(Sought, self._asked.questions, positions)), site, layers, **self._options
        )
        found = [states if head is None else states[:, :, head] for states in found]
        found = [states.transpose(0, 1) if layer is None else states[:, 0] for states in found]
        return (
            found
            if names_several(token)
            else torch.stack([each.select(int(layer is None), 0) for each in found])
        )


def _by_key(variants: Mapping[Hashable, Edits] | Edit | None) -> dict[Key, list[Edit]]:
    if variants is None:
        return {NO_EDIT: []}
    if isinstance(variants, Edit):
        return {repr(variants): [variants]}
    if not isinstance(variants, Mapping) or not variants:
        raise RelrecallError(
            "variants is a dict with an edit, or a list of edits, for each variant, as in "
            f"{{layer: rr.Ablate(mlps=[layer]) for layer in range(3)}}; not {variants!r:.60}."
        )
    by_key = {as_key(key): as_edits(edits) for key, edits in variants.items()}
    if len(by_key) < len(variants):
        raise RelrecallError("Two variants have the same key. Give each its own.")
    return by_key
