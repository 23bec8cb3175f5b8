"""One function per command: from the parsed flags to results by title."""

from __future__ import annotations

import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import relrecall as rr
from relrecall.cli.parser import PROBING_MODEL, TRACING_MODEL
from relrecall.errors import RelrecallError

Options = dict[str, Any]
Results = dict[str, Any]
PRINTED_TABLES = {
    "RelationScores": "relations",
    "Consistency": "overview",
    "Predictions": "predictions",
    "Ablation": "curves",
    "Faithfulness": "lead",
    "FewShot": "layers",
}


def describe(result: Any) -> str:
    table = getattr(result, PRINTED_TABLES.get(type(result).__name__, ""), None)
    if isinstance(result, rr.Explanation):
        table = result.top_heads(5)
    if table is None:
        return repr(result)
    return f"{result!r}\n{table.to_string(index=False, max_rows=50, max_colwidth=60, float_format='%.3f')}"


def demo(options: Options) -> Results:
    model = _model(options, PROBING_MODEL)
    recall = rr.extract(model, rr.load_examples("sample"), features=["att_h"])
    probe = rr.fit_probe(recall, probe="ridge")
    sentence = "The Margaret Bridge carries trams over the Danube."
    return {
        "Explanation": probe.explain(sentence, subject="Margaret Bridge", object="Danube"),
        "Causal trace": rr.trace(model, "Nairobi is the capital of", subject="Nairobi", target="Kenya"),
        "Adam probe": rr.few_shot(recall, probe="adam", episodes=20),
        "Ridge probe": rr.few_shot(recall, probe="ridge", episodes=20),
    }


def probe(options: Options) -> Results:
    return {"Few-shot probe": _call(rr.few_shot, options, _recall(options))}


def grid(options: Options) -> Results:
    return {"Few-shot grid": _call(rr.few_shot_grid, options, _recall(options))}


def relations(options: Options) -> Results:
    scores = _call(rr.score_relations, options, _recall(options))
    try:
        found = _call(rr.correlates, options | ({"endpoint": None} if options.get("offline") else {}), scores)
    except RelrecallError as error:  # the episodes are worth more than two correlates
        warnings.warn(f"{error} Going on without it.", stacklevel=1)
        found = rr.correlates(scores, endpoint=None)
    return {"Relations": scores, "Correlates": found}


def lexical(options: Options) -> Results:
    return {"Lexical cues": _call(rr.lexical_cues, options, _recall(options))}


def fit(options: Options) -> Results:
    fitted = _call(rr.fit_probe, options, _recall(options))
    fitted.save(options["save"])
    return {"Probe": fitted}


def explain(options: Options) -> Results:
    given = [flag in options for flag in ("text", "subject", "object")]
    if not any(given):
        examples = _input(options, "--text with --subject and --object, or --input FILE")
        return {"Explanations": _call(_probe(options).predict, options, examples, explain=True)}
    if not all(given) or "input" in options:
        raise RelrecallError("Give --text, --subject and --object together, or else --input FILE.")
    return {"Explanation": _call(_probe(options).explain, options)}


def predict(options: Options) -> Results:
    examples = _input(options, "--input FILE")
    return {"Predictions": _call(_probe(options).predict, options, examples)}


def ablate(options: Options) -> Results:
    return {"Head ablation": _call(rr.ablate_heads, options, *_probe_and_unseen(options))}


def faithfulness(options: Options) -> Results:
    return {"Faithfulness": _call(rr.faithfulness, options, *_probe_and_unseen(options))}


def trace(options: Options) -> Results:
    if "swap_from" in options:
        if "swap" in options:
            raise RelrecallError("Give --swap or --swap-from, not both.")
        options["swap"] = rr.load_facts(options["swap_from"])
    model, kinds = _model(options, TRACING_MODEL), options.get("kind", ["resid"])
    traces = []
    for prompt in options["prompt"]:
        for kind in kinds:
            window = None if kind == "resid" and len(kinds) > 1 else options.get("window")
            traces.append(
                _call(
                    rr.trace,
                    options,
                    model,
                    prompt=prompt,
                    kind=kind,
                    window=window,
                    fast=not options.get("plain"),
                )
            )
            options.setdefault("target", traces[0].target_ids)  # compared maps must trace one target
    return {"Causal trace": traces[0] if len(traces) == 1 else rr.compare(traces)}


def consistency(options: Options) -> Results:
    facts = _data(rr.load_facts, options)
    study = _call(rr.consistency, options, _model(options, TRACING_MODEL), facts)
    if "judgements" in options or study.fact_similarity["same_fact"].nunique() == 2:
        return {"Consistency": study, "Metric choice": _call(rr.choose_metric, options, study)}
    return {"Consistency": study}


def trace_facts(options: Options) -> Results:
    facts = _data(rr.load_facts, options)
    if "kind" in options or "effects_only" in options:
        options["kinds"] = [] if options.get("effects_only") else options["kind"]
    model = _model(options, TRACING_MODEL)
    return {"Known facts": _call(rr.trace_facts, options, model, facts, swap=options.get("with_swap", False))}


def repair(options: Options) -> Results:
    facts, model = _data(rr.load_facts, options), _model(options, TRACING_MODEL)
    return {"Repair": _call(rr.repair, options, model, _call(rr.consistency, options, model, facts))}


def check(options: Options) -> Results:
    return {"Check": rr.check(_model(options, PROBING_MODEL))}


def cache(options: Options) -> Any:
    if "clear" in options:
        rr.clear_cache(options["clear"])
    return rr.cache_info()


def _call(function: Callable[..., Any], options: Options, *args: Any, **overrides: Any) -> Any:
    """Call `function` with every flag that names one of its remaining parameters."""
    names = list(inspect.signature(function).parameters)[len(args) :]
    given = options | {"cache": not options.get("no_cache")} | overrides
    return function(*args, **{name: given[name] for name in names if name in given})


def _model(options: Options, default: str) -> rr.Model:
    return _call(rr.load_model, options, options.get("model", default))


def _data(load: Callable[..., Any], options: Options) -> Any:
    return _call(load, options, options.get("data", "sample"), seed=options.get("data_seed", 0))


def _recall(options: Options) -> rr.Recall:
    examples, feature = _data(rr.load_examples, options), options.get("feature", "att_h")
    features = feature if isinstance(feature, list) else [feature]
    if any("e1" in name for name in features) and any(each.order != "subject-first" for each in examples):
        raise RelrecallError("The e1 features read the subject before the object. Add --order subject-first.")
    return _call(rr.extract, options, _model(options, PROBING_MODEL), examples, features=features)


def _input(options: Options, flags: str) -> rr.Examples:
    if "input" in options and "load" in options:
        if "data" in options:
            raise RelrecallError("With --load, give --data or --input, not both.")
        return _data(rr.load_examples, options | {"data": options["input"]})
    if "input" in options:  # the other data flags choose what the probe is fitted on
        return rr.load_examples(options["input"], skip_bad_rows=options.get("skip_bad_rows", False))
    if "load" not in options or "data" not in options:
        raise RelrecallError(f"There is nothing to apply the probe to. Give {flags}.")
    return _data(rr.load_examples, options)


def _probe(options: Options) -> rr.Probe:
    if "load" not in options:
        return _call(rr.fit_probe, options, _recall(options))
    return _saved_probe(options)[0]


def _saved_probe(options: Options) -> tuple[rr.Probe, rr.Model]:
    saved = rr.load(options["load"])
    if not isinstance(saved, rr.Probe):
        raise RelrecallError(
            f"{options['load']} holds a {type(saved).__name__}. Save a probe with `relrecall fit`."
        )
    if fixed := [
        name
        for name in ("probe", "feature", "n_features", "ties")
        if options.get(name, saved.settings[name]) != saved.settings[name]
    ]:
        raise RelrecallError(
            f"The saved probe has {fixed[0]}={saved.settings[fixed[0]]!r}. Leave that flag out, or fit another."
        )
    model = _model({"dtype": saved.settings["dtype"]} | options, saved.settings["model"])
    return rr.load(options["load"], model=model), model


def _probe_and_unseen(options: Options) -> tuple[rr.Probe, rr.Recall]:
    """A saved probe and the data; or a probe fitted on half of each relation, and the other half."""
    if "load" in options:
        if "data" not in options:
            raise RelrecallError(
                "There is nothing to test the probe on. Give --data, with sentences it has not seen."
            )
        saved, model = _saved_probe(options)
        features = [saved.settings["feature"], "att_h"]
        return saved, _call(rr.extract, options, model, _data(rr.load_examples, options), features=features)
    recall = _recall(options | {"feature": [options.get("feature", "att_h"), "att_h"]})
    by_relation = defaultdict(list)
    for row in recall._distinct_rows():  # a repeated prompt must not land in both halves
        by_relation[recall.examples[row].relation].append(row)
    fitted, unseen = (
        recall[[row for rows in by_relation.values() for row in rows[half::2]]] for half in (0, 1)
    )
    return _call(rr.fit_probe, options, fitted), unseen
