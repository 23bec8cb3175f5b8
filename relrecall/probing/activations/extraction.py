"""One cached pass over the examples."""

import contextlib
import tempfile
from collections.abc import Sequence

from relrecall.datasets.examples import Example, Examples, ExamplesLike, as_examples
from relrecall.errors import RelrecallError
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_model
from relrecall.models.model import Model, runner_of
from relrecall.network.runner import Runner
from relrecall.network.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import BosOptions, RunningOptions
from relrecall.options.probing import WordingOptions
from relrecall.plurals import counted
from relrecall.probing.activations.features import FEATURES, FeatureName, needed_factors
from relrecall.probing.activations.prompts import FILL_IN, Position, Prompter, Wording
from relrecall.probing.activations.recall import Extraction, Recall, folder_of
from relrecall.probing.activations.storing import stored_factors
from relrecall.questions.framing import Framing
from relrecall.runs.jobs import Client


@analysis(WordingOptions, BosOptions, RunningOptions)
def extract(
    model: ModelLike,
    examples: ExamplesLike,
    *,
    features: Sequence[FeatureName] | None = None,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
    layout: str = WordingOptions.layout,
    position: Position = WordingOptions.position,
    bos: Bos | NotGiven = BosOptions.bos,
) -> Recall:
    """Run the model up to the position that is read in each example, and keep what the features are made from.

    A prompt that is already in the cache is not run again, whichever set of examples it came in. Without the cache,
    or under a `Hook`, a temporary folder is used, which lasts as long as the result. A cluster's workers must share
    the cache's folder.

    The default layout stands in the model's chat template, with the date pinned to 26 July 2024 and thinking off. A
    model with no template gets the turns as plain text. A control token's text in a sentence is read as ordinary
    text. The plain layout and the `e1` features need sentences in which the subject comes first. On Gemma 2 and OLMo
    2, "att_h" is taken before the norm that follows attention, and propagation includes that norm.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        examples: `Examples`, `Facts` (one example for each fact and template), or anything that `load_examples`
            takes.
        features: The features that will be asked for, so that one pass serves them all. By default it keeps only
            each head's `z`, which gives "z", "att_h" and "attention", and any other feature takes a further pass
            when it is first used. Under a `Hook`, it keeps all that are exact on the model.
    """
    model, examples = load_model(model), as_examples(examples)
    wording = _wording(runner_of(model), layout, position, bos)
    require_subject_first(wording, examples)
    return extract_in(wording, model, examples, features, cache, client)


def extract_in(
    wording: Wording,
    model: Model,
    examples: Examples,
    features: Sequence[str] | None,
    cache: bool = True,
    client: Client | None = None,
) -> Recall:
    runner = runner_of(model)
    prompts = tuple(map(Prompter(runner.tokenizer, wording).prompt, examples))
    runner.warn_of_idle_edits([prompt.path for prompt in prompts])
    runner = runner.measured_on([prompt.token_ids for prompt in prompts])
    scratch = None if cache and runner.is_cacheable else tempfile.TemporaryDirectory(prefix="relrecall-")
    store = stored_factors(runner, prompts, _factors(runner, features), folder_of(runner, scratch), client)
    return Recall(model, examples, prompts, Extraction.of(runner, store, scratch, wording))


def _wording(runner: Runner, layout: str, position: Position, bos: Bos | NotGiven) -> Wording:
    """Plain text gets the token that starts a text, and a chat template decides its own opening."""
    is_chat = layout == FILL_IN and bool(runner.tokenizer.source.chat_template)
    opening = Framing.of(runner, bos).opening(in_chat=is_chat)
    return Wording(layout, position, opening).pinned(runner.tokenizer)


def require_subject_first(wording: Wording, examples: Sequence[Example]) -> None:
    """Before such an object, a plain prompt may hold nothing but the BOS."""
    if (wording.layout, wording.position) != ("plain", "before-object"):
        return
    if late := [example for example in examples if example.order == "object-first"]:
        raise RelrecallError(
            f"In {len(late):,} of {counted(len(examples), 'sentence')}, such as {late[0].text[:60]!r}, the subject "
            "comes after the object, so a plain prompt would never show it. Load the examples with "
            "order='subject-first' (--order subject-first), or extract with layout='{text}' if that is meant."
        )


def _factors(runner: Runner, features: Sequence[str] | None) -> list[str]:
    if features is not None:
        asked = [features] if isinstance(features, str) else features
        if not asked:
            raise RelrecallError("features is empty. Name at least one, or leave it out.")
        return sorted({name for feature in asked for name in needed_factors(runner, feature)})
    if runner.is_cacheable and runner.holds("heads"):
        return ["z"]
    # A Hook may act differently in a second pass.
    names: set[str] = set()
    for feature in FEATURES:
        with contextlib.suppress(RelrecallError):  # asking for it later gives the reason
            names.update(needed_factors(runner, feature))
    return sorted(names or needed_factors(runner, "att_h"))
