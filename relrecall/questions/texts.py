"""From texts, chats, examples or facts to the tokens that are run, where no answer is followed."""

from collections.abc import Iterable
from typing import Any, Protocol, runtime_checkable

from relrecall.datasets.examples import Example
from relrecall.datasets.fact_sources import as_facts
from relrecall.datasets.facts import Fact, Facts
from relrecall.errors import RelrecallError
from relrecall.network.runner import Runner
from relrecall.network.running.passes import Path
from relrecall.questions.engine.generation import generate as generate
from relrecall.questions.framing import Framing, Prompt, is_chat

Text = Prompt | Example | Fact
Texts = Text | Iterable[Text]  # what a verb takes: one, or many


@runtime_checkable
class Posed(Protocol):
    """Questions that have their framing already."""

    def prompt_paths(self) -> list[Path]: ...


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
    if isinstance(source, Posed):
        return source.prompt_paths()
    items = _items(source)
    if isinstance(items, Facts):
        return [framing.of_fact(runner, items, fact, 1)[0].path() for fact in items]
    texts_of([item for item in items if not is_chat(item)])  # for its error
    return [framing.verbatim(runner, item).path() for item in items]


def _items(source: Any) -> Any:
    """`Facts`, or a list in which each example stands by its sentence."""
    if is_one(source):
        source = [source]
    source = getattr(source, "examples", source)  # a Recall's
    items = list(source) if hasattr(source, "__iter__") else [source]
    if items and all(isinstance(item, Fact) for item in items):
        return source if isinstance(source, Facts) else as_facts(items)
    return [item.text if isinstance(item, Example) else item for item in items]
