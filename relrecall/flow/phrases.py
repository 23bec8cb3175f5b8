"""Words that the pages of knockout, the lens and direct effects share."""

from typing import Any

import pandas as pd

from relrecall.results.phrases import describe_framing, describe_model, label_models


def describe_question(facts: pd.DataFrame, settings: dict[str, Any]) -> str:
    """A page's first sentence."""
    asked = f"{len(facts):,} facts"
    if len(facts) == 1:
        asked = f"{facts['prompt'][0]!r}, for the answer {facts['target'][0]!r}"
    return f"{describe_model(settings)} was given {asked} ({describe_framing(settings)})."


def what_is_read(facts: pd.DataFrame) -> str:
    """Such as "answer's first token". Results that name no `token` read the first, even if that was blank."""
    if "token" not in facts:
        return "answer's first token"
    if (facts["token"].str.strip() == facts["target"].str.strip()).all():
        return "answer"
    if len(facts) == 1:
        return f"answer's {facts['token'][0]!r}"
    return "part of the answer that is read"


def describe_setting(settings: dict[str, Any]) -> str:
    """The end of a figure's title, such as "gpt2, with BOS"."""
    return f"{label_models([settings])[0]}{', edited' if settings.get('edits') else ''}, {describe_framing(settings)}"


def over_facts(count: int) -> str:
    """A caption's last sentence."""
    return "" if count == 1 else f" Values are means over {count:,} facts; bars are 95% intervals."
