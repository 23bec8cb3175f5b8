"""What the model says next, and whether an answer ends where it should."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import regex
import torch

from relrecall.datasets.mentions import is_inside_word
from relrecall.errors import RelrecallError
from relrecall.network.runner import Runner
from relrecall.network.running.passes import Ids
from relrecall.network.running.tokenizer import Tokenizer
from relrecall.questions.engine.batches import Batch, first_read, run_paths
from relrecall.questions.question import Question
from relrecall.questions.resuming import Task
from relrecall.questions.searches import (
    Continuation,
    Continued,
    Search,
    continues_a_word,
    run_search,
    together,
)
from relrecall.questions.targets import NUMBER, PART_OF_A_LETTER, SIGNS, read_tokens, with_target

LONGEST_PREDICTION = 12  # tokens
# Spaces and signs belong to what follows them. A line break is a prediction of its own.
OPENING = regex.compile(rf"[\p{{Zs}}\t]*{SIGNS}")
SEPARATORS = ".,"  # within a number


class Prediction(NamedTuple):
    tokens: Ids
    log_probability: float


class Ending(NamedTuple):
    is_said: bool  # whether the model's top prediction ends the answer
    log_probability: float


def after(
    tokenizer: Tokenizer, question: Question, tokens: Ids = (), wanted: Sequence[int] = ()
) -> Continuation:
    """The continuation that looks at what comes after the prompt and these tokens."""
    is_blank = not tokenizer.decode(tokens).strip()
    start = len(tokens) if is_blank else read_tokens(tokenizer, tokens).start
    any_token = 0  # a target's last token is never run
    return Continuation(
        replace(question, target=(*tokens, any_token), read=range(start, start + 1)).path(), wanted
    )


def prediction(
    runner: Runner, question: Question, first: Continued | None = None, *, any_number: bool = True
) -> Search[Prediction]:
    """Find the top prediction: greedily, past any spaces, and to the end of a letter or a number.

    Each further token costs a pass. Unless `any_number`, a first token that shows a digit is enough.
    """
    tokenizer = runner.tokenizer
    steps = [first] if first is not None else (yield [after(tokenizer, question)])
    most_steps = min(LONGEST_PREDICTION, tokenizer.max_tokens + 1 - len(question.ids))
    tokens: Ids = (steps[0].top,)
    text = tokenizer.decode(tokens)
    if not any_number and not OPENING.fullmatch(text) and not _lacks_a_letter(text):
        most_steps = 1
    while len(tokens) < most_steps and is_unfinished(tokenizer.decode(tokens)):
        steps += yield [after(tokenizer, question, tokens)]
        tokens += (steps[-1].top,)
    read = read_tokens(tokenizer, tokens)
    is_broken = tokenizer.decode(tokens).lstrip().startswith(PART_OF_A_LETTER)  # no letter came of it
    length = read.start + 1 if is_broken else read.stop
    return Prediction(tokens[:length], sum(step.top_log_probability for step in steps[:length]))


def ending(runner: Runner, question: Question, answer: Ids, longer: Collection[int] = ()) -> Search[Ending]:
    """Find whether the model ends an answer's last word or number there.

    `longer` are tokens that would make it another answer. They count against its ending, as letters and digits do.
    """
    tokenizer = runner.tokenizer
    text = tokenizer.decode(answer)
    has_room = len(question.ids + answer) < tokenizer.max_tokens
    if not is_inside_word(f"{text}a", len(text)) or not has_room:  # a script without spaces shows no end
        return Ending(True, 0.0)
    separators = _separators(tokenizer) if text[-1].isdecimal() else []
    others = [
        token
        for token in longer
        if token not in separators and not continues_a_word(tokenizer.decode([token]))
    ]
    next_, *after_separators = yield [
        after(tokenizer, question, answer, [*separators, *others]),
        *(after(tokenizer, question, (*answer, separator)) for separator in separators),
    ]
    # After "1", a full stop ends the answer unless a digit follows it.
    goes_on = [following.p_digit for following in after_separators] + [1.0] * len(others)
    p_end = next_.p_word_end - sum(
        math.exp(chance) * share for chance, share in zip(next_.wanted, goes_on, strict=False)
    )
    is_said = not continues_a_word(tokenizer.decode([next_.top]))
    if next_.top in separators:
        is_said = not tokenizer.decode([after_separators[separators.index(next_.top)].top])[:1].isdecimal()
    return Ending(is_said, math.log(p_end) if p_end > 0 else -math.inf)


def top_predictions(runner: Runner, questions: Sequence[Question]) -> list[Prediction]:
    return run_search(runner, together(prediction(runner, question) for question in questions))


PREDICTIONS = Task(
    "predictions", 2, "Predicting", top_predictions, Prediction, lambda question: len(question.ids)
)


def with_top_predictions(
    runner: Runner, questions: Sequence[Question], *, whole: bool = False
) -> list[Question]:
    """The questions, each with the model's top prediction as its target."""
    found = top_predictions(runner, questions)
    return [
        replace(with_target(runner, question, top.tokens, whole=whole), is_guess=True)
        for question, top in zip(questions, found, strict=True)
    ]


def with_top_rivals(
    runner: Runner, questions: Sequence[Question], prompts: Sequence[Ids] = ()
) -> list[Question]:
    """The questions, each with the likeliest other token at `last` as its rival; if given, on one of `prompts`."""
    if any(len(question.read) > 1 for question in questions):
        raise RelrecallError(
            "A target is a number or a letter of several tokens, and the default rival is one token. Name one with "
            "rival=."
        )
    paths = [question.path() for question in questions]
    if prompts:
        paths = [path._replace(prompt=prompt) for path, prompt in zip(paths, prompts, strict=True)]

    def top_two(batch: Batch) -> torch.Tensor:
        last = batch.tokens([question.last] for question in batch.own(questions))
        return batch.run(logits_at=last).logits.topk(2).indices

    rivalled, firsts = [], first_read(paths, ([question.last] for question in questions))
    for question, tops in zip(
        questions, torch.cat(list(run_paths(runner, paths, top_two, read_from=firsts))).tolist(), strict=True
    ):
        shared, own = question.target[: question.read.start], question.target[question.read.start]
        rivalled.append(replace(question, rival=(*shared, next(token for token in tops if token != own))))
    return rivalled


def is_unfinished(text: str) -> bool:
    """Whether a prediction that begins with this text goes on."""
    without_separator = text[:-1] if text[-1:] in SEPARATORS else text
    return bool(
        text and (OPENING.fullmatch(text) or NUMBER.fullmatch(without_separator) or _lacks_a_letter(text))
    )


def _lacks_a_letter(text: str) -> bool:
    return set(text.lstrip()) == {PART_OF_A_LETTER}


def _separators(tokenizer: Tokenizer) -> list[int]:
    return [tokenizer.encode(f"1{separator}", bos=False).ids[-1] for separator in SEPARATORS]
