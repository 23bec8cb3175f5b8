"""The facts that load by name: ParaRel's, Hernandez et al.'s relations, and Ortu et al.'s conflicts."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np

from relrecall.datasets.download import checksums, fetch
from relrecall.datasets.fact_rows import Gathered, gather_facts, merged
from relrecall.datasets.facts import Fact
from relrecall.datasets.mentions import whole_word_spans
from relrecall.datasets.readers.fact_layouts import SCHEMA
from relrecall.datasets.readers.sources import read_rows
from relrecall.datasets.records import choose_relations
from relrecall.datasets.templates import runs_past_object

NAMED_FACTS = ("pararel", "relations", "conflict")
PAPER_RELATIONS = ("P19", "P20", "P27", "P101", "P495", "P740", "P1376")
_STUDY_TEMPLATE = re.compile(r"\[X\].*\[Y\]\s*\.?\s*")


def pararel(relations: Sequence[str] | None, wide: bool) -> Gathered:
    """Unless `wide`, a relation that the consistency paper's rules leave a template follows those rules."""
    known = re.findall(r"graphs_json/(P\d+)", " ".join(checksums()))
    whole = Gathered([], {})
    for relation in choose_relations(known, PAPER_RELATIONS if relations is None else relations):
        patterns = [record["pattern"] for record in _records("pattern_data/graphs_json", relation)]
        facts = [
            Fact(row["sub_label"], row["obj_label"], relation) for row in _records("trex_lms_vocab", relation)
        ]
        if not wide and any(map(_STUDY_TEMPLATE.fullmatch, patterns)):
            counts = Counter(fact.subject for fact in facts)
            facts = [fact for fact in facts if counts[fact.subject] == 1]
            kept = [text for text in patterns if _STUDY_TEMPLATE.fullmatch(text) or runs_past_object(text)]
            whole.omissions[relation, "facts", "its subject recurs; wide=True keeps it"] = (
                counts.total() - len(facts)
            )
            whole.omissions[relation, "templates", "the subject is not first; wide=True keeps it"] = len(
                patterns
            ) - len(kept)
            patterns = kept
        distinct = merged(facts)
        whole.facts += distinct.facts
        whole.omissions += distinct.omissions
        whole.templates[relation] = patterns
    return whole


def hernandez(relations: Sequence[str] | None) -> tuple[Gathered, Sequence[str] | None]:
    """All 47 relations; and `relations`, with a group's name, such as "factual", replaced by its members."""
    rows = []
    groups: dict[str, list[str]] = {}
    for name in checksums():
        if name.startswith("relations/"):
            of_file = read_rows(fetch(name), SCHEMA, "utf-8")
            groups.setdefault(PurePosixPath(name).parent.name, []).append(of_file[0].text("relation"))
            rows += of_file
    if relations is not None:
        relations = [
            member for name in np.atleast_1d(relations).tolist() for member in groups.get(name, [name])
        ]
    return gather_facts(rows, skip_bad_rows=False), relations


def ortu() -> Gathered:
    """Each row's prompt without its passage, and with its rival."""
    whole = Gathered([], {})
    for row in json.loads(fetch("conflict/full_data_sampled_gpt2_with_subjects.json").read_bytes()):
        prompt, name = row["base_prompt"], row["subject"]
        # Some subjects differ from their prompts by a final full stop, or by a no-break space.
        mentions = whole_word_spans(prompt, name) or whole_word_spans(prompt, name.removesuffix("."))
        if not mentions:
            whole.omissions["", "facts", "its subject is not in its prompt"] += 1
            continue
        start, end = mentions[0]
        true, new = row["target_true"].strip(), row["target_new"].strip()
        whole.facts.append(
            Fact(prompt[start:end], true, "", prompt, start, space_before_object=True, rival=new)
        )
    return whole


def _records(folder: str, relation: str) -> list[dict[str, str]]:
    return list(map(json.loads, fetch(f"pararel/{folder}/{relation}.jsonl").read_bytes().splitlines()))
