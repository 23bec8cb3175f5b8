"""Words that the pages of knockout, the lens and direct effects share."""

from typing import Any

import pandas as pd

from relrecall.datasets.facts import SPANS
from relrecall.results.phrases import describe_framing, describe_model, label_models


def describe_question(facts: pd.DataFrame, settings: dict[str, Any]) -> str:
    """A page's first sentence."""
    n_guesses = int(guesses(facts).sum())
    opening, framing = f"{describe_model(settings)} was given", describe_framing(settings)
    if len(facts) == 1 and n_guesses:
        return (
            f"{opening} {facts['prompt'][0]!r} ({framing}) and no target, so its own top prediction is followed, right "
            f"or wrong: {facts['target'][0]!r}."
        )
    if len(facts) == 1:
        return f"{opening} {facts['prompt'][0]!r}, for the answer {facts['target'][0]!r} ({framing})."
    if n_guesses:
        return (
            f"{opening} {len(facts):,} prompts ({framing}). For {n_guesses:,} no target was given, so its own top "
            "prediction is followed, right or wrong."
        )
    return f"{opening} {len(facts):,} facts ({framing})."


def guesses(facts: pd.DataFrame) -> pd.Series:
    """For each, whether the target is only the model's own prediction."""
    return facts["is_guess"] if "is_guess" in facts else pd.Series(False, facts.index)


def what_is_followed(facts: pd.DataFrame) -> str:
    """The model's own guess is never called the answer."""
    is_guess = guesses(facts)
    return "prediction" if is_guess.all() else "target" if is_guess.any() else "answer"


def what_is_read(facts: pd.DataFrame) -> str:
    """Such as "answer's first token". Results that name no `token` read the first, even if that was blank."""
    noun = what_is_followed(facts)
    if "token" not in facts:
        return f"{noun}'s first token"
    if (facts["token"].str.strip() == facts["target"].str.strip()).all():
        return noun
    if len(facts) == 1:
        return f"{noun}'s {facts['token'][0]!r}"
    return f"part of the {noun} that is read"


def name_span(span: str) -> str:
    """A span's name within a sentence."""
    return f"the {'last token' if span == 'last' else span}" if span in SPANS else repr(span)


def describe_setting(settings: dict[str, Any]) -> str:
    """The end of a figure's title, such as "gpt2, with BOS"."""
    return f"{label_models([settings])[0]}{', edited' if settings.get('edits') else ''}, {describe_framing(settings)}"


def over_facts(count: int, means: str = "means") -> str:
    """A caption's last sentence."""
    return "" if count == 1 else f" Values are {means} over {count:,} facts; bars are 95% intervals."
