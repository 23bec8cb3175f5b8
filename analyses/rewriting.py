"""Rewriting CounterFact's facts in three models, and whether a fact's trace predicts where its edit works."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import relrecall as rr

PARTS = ("gpt2", "llama", "medium", "trace")
SIZES = {"gpt2": 100, "llama": 100, "medium": 100, "trace": 50}
BOOTSTRAPS = 1000

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--counterfact", required=True, help="CounterFact, or another file of edits")
parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="what to measure")
parser.add_argument("--model", default="openai-community/gpt2", help="for the parts gpt2 and trace")
parser.add_argument("--llama", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model of LLaMA's kind")
parser.add_argument(
    "--medium", default="openai-community/gpt2-medium", help="rewritten at a third of its depth"
)
parser.add_argument("--facts", type=int, help=f"how many in each part; None is {SIZES}")
parser.add_argument("--texts", help="a file of ordinary texts; None is FewRel's")
parser.add_argument("--threshold", type=float, default=0.1, help="the total effect of a fact that is known")
parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results", help="tables go under it")
flags = parser.parse_args()

every = rr.load_facts(flags.counterfact)
every = every.take(every.to_frame().drop_duplicates("subject").index)  # a subject may have only one key
prose = {}
if flags.texts:
    lines = Path(flags.texts).read_text("utf-8").splitlines()
    prose = {"held_out": lines[:3], "texts": lines[3:]}


def write(name: str, table: pd.DataFrame) -> None:
    (folder := flags.out / "rewriting").mkdir(parents=True, exist_ok=True)
    table.round(4).to_csv(folder / f"{name}.csv", index=False)
    print(f"{name}\n{table.round(3).to_string(index=False)}\n", flush=True)


def table_of(scores: rr.EditScores) -> pd.DataFrame:
    """The measures' intervals, the score with that of resampled facts, and perplexity."""
    shares = scores.facts.pivot(index="fact", columns="measure", values=["before", "after"])
    draws = np.random.default_rng(0).integers(len(shares), size=(BOOTSTRAPS, len(shares)))
    rows = []
    for model, value in scores.scores.set_index("model")["score"].items():
        with np.errstate(divide="ignore"):
            resampled = 1 / (1 / np.nanmean(shares[model].to_numpy(float)[draws], axis=1)).mean(1)
        rows.append(("score", model, value, *np.quantile(resampled, [0.025, 0.975]), len(shares)))
    perplexity, n_texts = scores.perplexity, scores.texts["text"].nunique()
    rows += [
        ("perplexity", model, perplexity[model], np.nan, np.nan, n_texts) for model in ("before", "after")
    ]
    rows.append(("perplexity", "ratio", *(perplexity[name] for name in ("ratio", "low", "high")), n_texts))
    return pd.concat([scores.intervals, pd.DataFrame(rows, columns=scores.intervals.columns)])


def with_no_option(part: str, name: str) -> None:
    rewriting = rr.rewrite(name, every[: flags.facts or SIZES[part]], **prose)
    write(f"{part}_trial", rewriting.trial.scores)
    write(part, table_of(rewriting).assign(layer=rewriting.layer))


def as_rome_does() -> None:
    """Each edit in a model of its own."""
    model, facts = rr.load_model(flags.medium), every[: flags.facts or SIZES["medium"]]
    rewriting = rr.rewrite(model, facts, layer=model.n_layers // 3, **prose)
    alone = rr.score_edit(model, rewriting.apply_each(model), facts, held_out=prose.get("held_out"))
    write("medium", table_of(alone).assign(layer=rewriting.layer))


def against_the_trace() -> None:
    """On the first facts that the model knows, as only those have a trace."""
    model, size = rr.load_model(flags.model), flags.facts or SIZES["trace"]
    likely = every.take(np.flatnonzero(rr.ask(model, every).log_probability().exp().cpu() >= flags.threshold))
    effects = rr.trace_facts(model, likely, kinds=[]).facts["total_effect"]
    known = likely.take(np.flatnonzero(effects >= flags.threshold)[:size])
    tried = rr.rewrite_layers(model, known, **prose)
    write("trace_layers", tried.scores)
    write("trace_facts", tried.facts.filter(["layer", "fact", "success", "indirect_effect", "total_effect"]))
    if not (explained := tried.explained):
        return
    traced = tried.facts.dropna().eval("trace = indirect_effect / total_effect")
    grids = [
        traced.pivot(index="fact", columns="layer", values=name).to_numpy() for name in ("success", "trace")
    ]

    def within_layers(rows: np.ndarray) -> float:
        return np.corrcoef(*((grid[rows] - grid[rows].mean(0)).ravel() for grid in grids))[0, 1]

    count = len(grids[0])
    resampled = list(map(within_layers, np.random.default_rng(0).integers(count, size=(BOOTSTRAPS, count))))
    low, high = np.quantile(resampled, [0.025, 0.975])
    row = explained | {"correlation_within_layers": within_layers(np.arange(count)), "low": low, "high": high}
    write("trace", pd.DataFrame([row | {"facts": count}]))


for part in flags.parts:
    if part == "medium":
        as_rome_does()
    elif part == "trace":
        against_the_trace()
    else:
        with_no_option(part, flags.model if part == "gpt2" else flags.llama)
