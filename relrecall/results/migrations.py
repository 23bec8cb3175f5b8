"""What turns a file of format 1 into today's as it is opened. No other code knows of old files.

A step changes the fields of one stored object, in place. Tables and tensors have been read by then, and the objects
within it have been built. A step spells out what format 1 meant, and does not call code that may change.
"""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

Fields = dict[str, Any]
Step = Callable[[Fields], None]
_COMPARISONS = ("Comparison", "KnowledgeComparison", "Paired")  # their settings are only those that all share
_EPISODIC = ("FewShot", "RelationScores", "LexicalCues")
_NO_INTERVAL = {"low": np.nan, "high": np.nan}

_steps: dict[str, list[Step]] = {}


def from_format_1(name: str, fields: Fields) -> tuple[str, Fields]:
    """The name and the fields that a stored object has today."""
    if "versions" in fields:  # a result
        fields.setdefault("warnings", ())
        _update_edits(fields["settings"])
        _update_edits(fields.get("own_settings", {}) if name == "Paired" else {})
        if name.isidentifier():  # a user's class has a prefix, and settings of its own
            _keep_braces(fields["settings"])
            if name not in _COMPARISONS:
                _name_the_bos(fields["settings"])
    for step in _steps.get(name, ()):
        step(fields)
    return name, fields


def _step(*names: str) -> Callable[[Step], Step]:
    def add(step: Step) -> Step:
        for name in names:
            _steps.setdefault(name, []).append(step)
        return step

    return add


def _update_edits(settings: Fields) -> None:
    """Settings may hold those of other models and results."""
    if isinstance(edits := settings.get("edits"), list) and all(isinstance(edit, dict) for edit in edits):
        settings["edits"] = [today for edit in edits for today in _edits_for(edit)]
    for nested in settings.values():
        if isinstance(nested, dict):
            _update_edits(nested)


def _edits_for(edit: Fields) -> list[Fields]:
    edit = {
        name: value for name, value in edit.items() if name != "token_ids"
    }  # a Steer's `token` says the same
    for name in ("token", "to"):
        if edit.get(name) in ("prefix", "context", "subject", "relation", "last"):
            edit[name] = f" {edit[name]}"  # it meant that word, and not the span
    if edit.get("edit") == "Ablate" and edit.get("means") is not None and edit.get("token") is None:
        return [edit, edit | {"token": 0}]  # a mean replaced the first token too
    return [edit]


def _keep_braces(settings: Fields) -> None:
    """A chat had no slots, and was sent as it stood."""
    if isinstance(settings.get("chat"), str):
        settings["chat"] = re.sub(r"\{\w+\}", r"{\g<0>}", settings["chat"])


def _name_the_bos(settings: Fields) -> None:
    """Where no token is named, it was the tokenizer's `bos_token`, even if that opens a chat's turns."""
    if settings.get("bos"):
        settings.setdefault("bos_token", "bos_token")


@_step("KnowledgeComparison")
def _pair_knowledge_by_order(fields: Fields) -> None:
    """Its results had the same facts."""
    fields["by"] = "order"
    fields["settings"] |= {"kind": "Knowledge", "by": "order"}


@_step("Knockout")
def _average_ratios(fields: Fields) -> None:
    """Its curve was the plain mean of the facts' relative changes, and it did not record which are known."""
    fields["average"] = "ratios"
    fields["facts"]["on_top"] = pd.array([pd.NA] * len(fields["facts"]), "boolean")


@_step("Knowledge")
def _flag_answers_in_the_context(fields: Fields) -> None:
    """It did not look for an answer outside the subject."""
    prompts = fields["prompts"]
    prompts["in_context"] = [
        bool(
            re.search(
                rf"(?<!\w){re.escape(name)}(?!\w)",
                prompt.replace(subject, " ") if subject else prompt,
                re.IGNORECASE,
            )
        )
        for name, subject, prompt in zip(
            prompts["object"], prompts["subject"], prompts["prompt"], strict=True
        )
    ]


@_step("Trace", "HeadTrace")
def _give_a_trace_its_restoration(fields: Fields) -> None:
    """Its settings alone said what was restored."""
    settings, length = fields["settings"], len(fields["tokens"])
    subject, token = (
        [*fields.get("earlier_mentions", ()), *range(*fields["subject_range"])],
        settings.get("token"),
    )
    if token is None:
        rows = subject if settings["subject_only"] else list(range(length))
    else:
        rows = subject[-1:] if token == "subject" else [token % length]
    fields |= {"kind": settings["kind"], "window": settings["window"], "rows": rows}


@_step("Trace", "HeadTrace", "KnownFacts")
def _give_traces_their_measure(fields: Fields) -> None:
    settings = fields["settings"]
    fields["measure"] = settings.get("measure", "probability")
    fields |= {"threshold": settings["threshold"], "sever": settings.get("sever")}


@_step("Trace", "HeadTrace", "KnownFacts", "Consistency", "MetricChoice", "HeadComparison")
def _record_shared_noise(fields: Fields) -> None:
    """All subjects got the same draws."""
    fields["settings"]["shared_noise"] = True


@_step("Comparison")
def _give_a_comparison_its_metric(fields: Fields) -> None:
    fields["metric"] = fields["settings"]["metric"]


@_step("Consistency")
def _complete_a_consistency_study(fields: Fields) -> None:
    fields |= {name: fields["settings"][name] for name in ("threshold", "metric", "values")}
    pairs = fields["pairs"]
    if "paraphrase_correct" not in pairs:
        is_object = pairs["prediction"].astype("string").str.strip() == pairs["object"]
        pairs["paraphrase_correct"] = is_object.fillna(False).astype(bool)


@_step(*_EPISODIC, "Grid", "Probe", "Explanation", "Scan")
def _record_the_wording(fields: Fields) -> None:
    """Where none is recorded, it was the paper's, and a BOS was up to the tokenizer."""
    papers = {"layout": "fill-in-the-blanks", "position": "before-object", "bos": None}
    fields["settings"] |= papers | fields["settings"]


@_step(*_EPISODIC, "Probe")
def _keep_the_wording_in_fields(fields: Fields) -> None:
    settings = fields["settings"]
    fields |= {name: settings[name] for name in ("feature", "layout", "position")}
    fields["bos"] = settings["bos"] and (settings["bos_token"] or True)


@_step(*_EPISODIC, "Grid")
def _record_no_split(fields: Fields) -> None:
    fields["settings"].setdefault("split_by", None)


@_step(*_EPISODIC)
def _keep_examples_by_row(fields: Fields) -> None:
    """The sentences of one fact are one sampling unit, but in a relation of one fact, each is its own."""
    examples, settings = fields["examples"], fields["settings"]
    numbers: dict[tuple[str, str, str], int] = {}
    keys = [(each.relation, each.subject, "" if each.template else each.object) for each in examples]
    facts = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
    n_facts = Counter(relation for relation, _, _ in numbers)
    is_alone = [n_facts[each.relation] == 1 for each in examples]
    fields["sampling_units"] = np.where(is_alone, len(facts) + np.arange(len(facts)), facts)
    fields["pool_sizes"] = fields.get("pool_sizes") or dict(Counter(each.relation for each in examples))
    fields["examples"] = dict(enumerate(examples))
    fields["method"] = {name: settings[name] for name in ("probe", "n_features", "ties")}
    fields["method"]["keep_duplicates"] = settings.get("keep_duplicates", False)
    if "margin" not in fields["queries"]:
        fields["queries"]["margin"] = np.nan


@_step("FewShot")
def _tabulate_the_controls(fields: Fields) -> None:
    if fields["layers"] is not None and "high" not in fields["layers"]:
        fields["layers"] = fields["layers"].assign(**_NO_INTERVAL)
    titles = {"shuffled_accuracy": "shuffled labels", "tfidf_accuracy": "TF-IDF probe"}
    rows = [
        {"control": title, "accuracy": fields[name], "standard_error": fields["episodes"][name].sem()}
        for name, title in titles.items()
        if fields[name] is not None
    ]
    if fields.get("controls") is None:
        fields["controls"] = pd.DataFrame(rows).assign(**_NO_INTERVAL) if rows else None


@_step("Grid")
def _leave_the_grids_intervals_open(fields: Fields) -> None:
    if "high" not in fields["cells"]:
        fields["cells"] = fields["cells"].assign(**_NO_INTERVAL)
    if fields.get("differences") is None:
        axes = ["feature", "n_way", "k_shot", "probe", "n_features", "ties"]
        fields["differences"] = pd.DataFrame(
            columns=[*axes, "varied", "against", "difference", "low", "high"]
        )


@_step("Probe")
def _know_no_prompt(fields: Fields) -> None:
    fields.setdefault("witness_ids", ())


@_step("Detector")
def _know_no_sentences(fields: Fields) -> None:
    fields.setdefault("fitted_on", ())


@_step("Predictions")
def _name_no_relations(fields: Fields) -> None:
    fields.setdefault("relation_names", {})


@_step("Scan")
def _share_the_threshold(fields: Fields) -> None:
    fields["settings"]["last_threshold"] = fields["settings"]["threshold"]


@_step("LensMap")
def _say_what_a_map_sought(fields: Fields) -> None:
    cells = fields["cells"]
    facts = cells["fact"] if "fact" in cells else np.zeros(len(cells))
    places = cells["target"].groupby(facts).transform(lambda targets: pd.factorize(targets)[0] + 1)
    fields["cells"] = cells.assign(role="prompt", sought=[f"target {place}" for place in places])
