"""One causal trace: corrupt the subject, then restore one state at a time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from relrecall.datasets.fact_sources import as_facts
from relrecall.datasets.facts import Fact, Facts
from relrecall.errors import RelrecallError, require_choice
from relrecall.models.load import load_runner
from relrecall.models.runner import Runner
from relrecall.questions.corruption import (
    Corruption,
    Noise,
    draw_subjects,
    noise_level,
    swapped,
    towards,
    where_they_differ,
)
from relrecall.questions.framing import Framing, Occurrence, Prompt
from relrecall.questions.query import Query, with_rival, with_target
from relrecall.tracing.engine.paths import MEMORY_BUDGET, run_traces
from relrecall.tracing.engine.restoration import Kind, Restoration, Sever, Token
from relrecall.tracing.gate import THRESHOLD, require_threshold, warn_of_rounding
from relrecall.tracing.result import MEASURE_WORDS, Measure, Trace, make_trace
from relrecall.tracing.similarity import similarity


def trace(
    model: Any,
    prompt: Prompt,
    *,
    subject: str | None = None,
    kind: Kind = "resid",
    target: str | Sequence[int] | None = None,
    window: int | None = None,
    noise_std: float | None = None,
    samples: int = 10,
    seed: int = 1,
    occurrence: Occurrence = None,
    subject_only: bool = False,
    swap: str | Sequence[str] | Facts | None = None,
    threshold: float = THRESHOLD,
    memory_budget: float = MEMORY_BUDGET,
    fast: bool = True,
    bos: bool | None = None,
    chat: bool | str = False,
    sever: Sever | None = None,
    token: Token | None = None,
    measure: Measure = "probability",
    rival: str | Sequence[int] | None = None,
    corrupted_prompt: Prompt | None = None,
) -> Trace:
    """Trace where the subject's effect on a target passes through the model.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        prompt: The text up to the answer, such as "The Eiffel Tower is in"; or a chat, as a list of messages.
        subject: The words to corrupt, as they stand in the prompt.
        kind: What to restore: a block's output ("resid"), its MLP's ("mlp"), its attention's ("attn"), or one
            head's at a time ("head"), which gives a [layer, head] map.
        target: The answer, as text or token ids. By default the model's top prediction.
        window: How many layers of "mlp" or "attn" to restore at once. By default 10 of 48, in proportion.
        noise_std: The noise's standard deviation. By default three times that of the vocabulary's embeddings.
        samples: How many draws of noise to average over.
        seed: The seed of the noise.
        occurrence: Which mention of a repeated subject is meant, from 1; or "all", to corrupt them at once.
        subject_only: Restore the subject's tokens only.
        swap: Corrupt with other subjects instead of noise: the ones given, or up to `samples` drawn from facts.
        threshold: The total effect, a difference of probabilities, that counts as recall.
        memory_budget: The most bytes of activations to hold.
        fast: If false, run one plain pass per cell.
        bos: True puts a BOS first if the tokenizer has one, False leaves it out, and None follows the tokenizer.
        chat: True makes the prompt a user's turn, in the model's chat template. A text is the user's turn, and
            the prompt then opens the assistant's.
        sever: While a token's residual is restored, hold its "mlp" or "attn" outputs at their corrupted values.
            As in ROME's code, the run around them then has the next draw of noise.
        token: Restore at this one token: a position, or "subject" for its last. For "head", by default the last.
        measure: What effects are differences of: "probability"; "log_prob", which shows them where probabilities
            are tiny; or "logit_diff", the target's logit less a rival's. The gate always takes probabilities.
        rival: For "logit_diff", as text or token ids. By default the likeliest token but the target's first, on
            `corrupted_prompt` if there is one.
        corrupted_prompt: A second prompt of as many tokens, as the corrupted run. The tokens that differ then
            count as the subject's.
    """
    runner, framing = load_runner(model), Framing(bos, chat, occurrence)
    restoration = Restoration.of(
        runner.n_layers, kind, window, subject_only=subject_only, sever=sever, token=token
    )
    if kind in ("resid", "head") and window not in (None, 1):
        raise RelrecallError(
            f"A {kind} trace restores one layer at a time. Leave window out, or use mlp or attn."
        )
    require_threshold(threshold)
    require_measure(measure, rival)
    if subject is None and corrupted_prompt is None:
        raise RelrecallError("Give subject=, the words to corrupt; or corrupted_prompt=, a second prompt.")
    if swap is not None and corrupted_prompt is not None:
        raise RelrecallError("Give swap or corrupted_prompt, not both.")
    query = with_target(runner, framing.query(runner, prompt, subject), target)
    settings = (
        runner.settings | restoration.settings | {"threshold": threshold} | framing.settings(runner, query)
    )
    second = None if corrupted_prompt is None else framing.query(runner, corrupted_prompt, None)
    if second is not None:
        query = where_they_differ(runner, query, second)
    queries = [query]
    if measure != "probability":
        settings["measure"] = measure
    if measure == "logit_diff":
        queries.append(with_rival(runner, query, rival, second))
        settings["rival"] = runner.tokenizer.decode(queries[1].target)

    def run(corruption: Corruption, of_corruption: dict[str, Any], again: Corruption | None = None) -> Trace:
        runs, *rival_runs = run_traces(
            runner, queries, corruption, restoration, memory_budget, fast=fast, again=again
        )
        return make_trace(runner, query, restoration, runs, settings | of_corruption, *rival_runs)

    if second is not None:
        result = run(towards(runner, query, [second.ids]), {"corrupted_prompt": second.text, "samples": 1})
    else:
        noise = Noise(noise_level(runner, noise_std), samples, seed)
        others = [] if swap is None else _other_subjects(runner, query, swap, noise)
        to_others = swapped(runner, query, others) if others else None
        result = run(noise.draw(runner, query), vars(noise), noise.draw_again(runner, query))
        if to_others is not None:
            with_swap = run(to_others, vars(noise) | {"swap": others, "samples": len(others)})
            result = replace(with_swap, noise_agreement=similarity(with_swap, result))
    warn_of_rounding(runner, result.p_clean, result.p_corrupted, threshold)
    return result


def require_measure(measure: Measure, rival: object) -> None:
    require_choice("measure", measure, MEASURE_WORDS)
    if rival is not None and measure != "logit_diff":
        raise RelrecallError("A rival is for measure='logit_diff'. Pass that, or leave rival out.")


def _other_subjects(runner: Runner, query: Query, swap: Any, noise: Noise) -> list[str]:
    others = [swap] if isinstance(swap, str) else list(swap)
    if others and isinstance(others[0], Fact | dict):
        facts = as_facts(swap if isinstance(swap, Facts) else others)
        others = draw_subjects(runner, query, facts, noise.samples, noise.seed)
    if not others:
        raise RelrecallError(f"There is no other subject of {query.n_subject} token(s) to swap in. Add one.")
    return others
