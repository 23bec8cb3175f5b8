"""What the analyses that follow a fact are asked: one prompt, or a set of facts."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from relrecall.datasets.fact_sources import as_facts
from relrecall.datasets.facts import base_prompt, with_one_object
from relrecall.datasets.named_facts import NAMED_FACTS
from relrecall.errors import RelrecallError
from relrecall.models.runner import Runner
from relrecall.questions.framing import Framing, describe_framing
from relrecall.questions.query import Query, with_target
from relrecall.results.phrases import describe_model

Target = str | Sequence[int] | None


class Questions(NamedTuple):
    queries: list[Query]
    table: pd.DataFrame  # `relation`, `subject`, `prompt` and `target`
    settings: dict[str, Any]


def is_prompt(source: Any, subject: str | None) -> bool:
    """A text that names a data set or a file means facts, unless a subject is given."""
    if isinstance(source, str):
        names_facts = source in ("sample", *NAMED_FACTS) or os.path.exists(os.path.expanduser(source))
        looks_like_a_file = source.lower().endswith((".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx"))
        return subject is not None or not (names_facts or looks_like_a_file)
    is_list = isinstance(source, list | tuple) and len(source) > 0
    return is_list and isinstance(source[0], dict) and "role" in source[0] and "content" in source[0]


def questions_of(
    runner: Runner, source: Any, subject: str | None, target: Target, framing: Framing
) -> Questions:
    if is_prompt(source, subject):
        queries = [with_target(runner, framing.query(runner, source, subject), target)]
        relations, of_data = [""], {}
    else:
        if subject is not None or target is not None:
            raise RelrecallError("Facts bring their own subjects and objects. Leave subject and target out.")
        facts = with_one_object(as_facts(source))
        queries = [
            with_target(runner, framing.located(runner, *base_prompt(facts, fact)), fact.object)
            for fact in facts
        ]
        relations, of_data = [fact.relation for fact in facts], facts.settings
    rows = [
        (
            relation,
            query.subject_text if query.mentions else "",
            query.text,
            runner.tokenizer.decode(query.target),
        )
        for relation, query in zip(relations, queries, strict=True)
    ]
    table = pd.DataFrame(rows, columns=["relation", "subject", "prompt", "target"])
    return Questions(queries, table, runner.settings | of_data | framing.settings(runner, queries[0]))


def describe_question(facts: pd.DataFrame, settings: dict[str, Any]) -> str:
    """A page's first sentence."""
    asked = f"{len(facts):,} facts"
    if len(facts) == 1:
        asked = f"{facts['prompt'][0]!r}, for the answer {facts['target'][0]!r}"
    return f"{describe_model(settings)} was given {asked} ({describe_framing(settings)})."


def over_facts(count: int) -> str:
    """For a caption."""
    return "" if count == 1 else f" Values are means over {count:,} facts; bars are 95% intervals."
