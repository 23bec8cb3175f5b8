"""Flags and output that the analysis scripts share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import relrecall as rr

PUBLISHED = Path(__file__).parent.parent / "data" / "published"
COUNTRIES = str(Path(__file__).parent.parent / "data" / "facts" / "countries.csv")
BOOTSTRAPS = 1000
PROBES = {  # each with the feature that it reads
    "adam-scaled": "att_h",
    "adam": "att_h",
    "ridge": "att_h",
    "focus": "att_h",
    "dense": "z",
    "dense-focus": "z",
}


def _parser(purpose: str | None, model: str, per_relation: int | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=purpose, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--model", default=model, help="hub name or folder")
    parser.add_argument(
        "--dtype", default="float32", help="the precision of the weights and of the arithmetic"
    )
    parser.add_argument(
        "--per-relation", type=int, default=per_relation, help="rows of each relation; None is all"
    )
    parser.add_argument("--out", type=Path, default=Path("out/analyses"), help="reports go under this folder")
    parser.add_argument(
        "--tables", type=Path, help="keep the full tables under this folder, as analyses/results"
    )
    return parser


def probing_flags(
    purpose: str | None, episodes: int, seeds: list[int], per_relation: int | None = None
) -> argparse.Namespace:
    """Sizes default to the paper's. Its probe and tie rule are `--probe adam --ties index`."""
    parser = _parser(purpose, "HuggingFaceTB/SmolLM2-135M-Instruct", per_relation)
    parser.add_argument("--probe", default="adam-scaled", help="the paper's own is adam, which may overshoot")
    parser.add_argument("--ties", default="effect", help="index is the nearest to the paper's rule")
    parser.add_argument("--n-way", type=int, nargs="+", default=[5, 10], help="the sizes of a grid's tasks")
    parser.add_argument("--data", default="fewrel", help="a data set's name or a file")
    parser.add_argument("--episodes", type=int, default=episodes, help="episodes per seed")
    parser.add_argument("--seed", type=int, nargs="+", default=seeds, help="the seeds")
    return parser.parse_args()


def tracing_flags(purpose: str | None, data: str = "pararel", **counts: int) -> argparse.Namespace:
    """`counts` are further flags, with their defaults."""
    parser = _parser(purpose, "openai-community/gpt2", None)
    for name, default in counts.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default, help="a count")
    parser.add_argument("--data", default=data, help="a data set's name or a file")
    parser.add_argument("--threshold", type=float, default=0.1, help="the total effect that counts as recall")
    return parser.parse_args()


def model_of(flags: argparse.Namespace, **framing: Any) -> rr.Model:
    """Each script states the `framing` of its published rows. With `bos=None`, a BOS is up to the tokenizer."""
    return rr.load_model(flags.model, dtype=flags.dtype, compute_dtype=flags.dtype, **framing)


def recall_of(flags: argparse.Namespace, features: Any = ("att_h",)) -> rr.Recall:
    """Both entity orders, so that every script reads the same cached pass."""
    examples = rr.load_examples(flags.data, per_relation=flags.per_relation)
    return rr.extract(model_of(flags, bos=None), examples, features=features)


def subject_first(flags: argparse.Namespace, features: Any = ("att_h",)) -> rr.Recall:
    if flags.per_relation:  # drawn after the filter, or some relations would be left with too few
        examples = rr.load_examples(flags.data, order="subject-first", per_relation=flags.per_relation)
        return rr.extract(model_of(flags, bos=None), examples, features=features)
    recall = recall_of(flags, features)
    return recall[[example.order == "subject-first" for example in recall.examples]]


def probe_of(flags: argparse.Namespace) -> dict[str, Any]:
    return {"probe": flags.probe, "ties": flags.ties}


def episodes_of(flags: argparse.Namespace) -> dict[str, Any]:
    return probe_of(flags) | {"episodes": flags.episodes, "seed": flags.seed, "split_by": None}


def support_and_unseen(flags: argparse.Namespace, support: int, unseen: int) -> tuple[rr.Recall, rr.Recall]:
    """That many examples of each relation."""
    recall = recall_of(flags)
    shuffled = recall.to_frame().sample(frac=1, random_state=flags.seed[0])
    rank = shuffled.groupby("relation").cumcount().sort_index()
    return recall[rank < support], recall[rank.between(support, support + unseen - 1)]


def under_protocol(flags: argparse.Namespace, name: str) -> str:
    """Each probe and tie rule has a folder of its own, as one model is run under several."""
    return f"{name}/{flags.probe}_{flags.ties}"


def in_percent(table: pd.DataFrame, keys: list[str], value: str) -> pd.DataFrame:
    """Each row's value and interval, by its `keys`."""
    return 100 * table.set_index(keys)[[value, "low", "high"]]


def resampled(
    table: pd.DataFrame, unit: str, statistic: Callable[[pd.DataFrame], float], second_unit: str | None = None
) -> dict[str, float]:
    """A statistic with its 95% bootstrap interval. Rows of one `unit` are drawn together.

    A row that also rests on a `second_unit` is taken once for each way of pairing the two's draws.
    """
    if table.empty:
        return {}
    codes, units = pd.factorize(pd.concat([table[unit], table[second_unit or unit]]), sort=True)
    first, second = codes.reshape(2, -1)
    values = []
    for drawn in np.random.default_rng(0).integers(len(units), size=(BOOTSTRAPS, len(units))):
        times = np.bincount(drawn, minlength=len(units))
        repeats = times[first] * np.where(first == second, 1, times[second])
        values.append(statistic(table.iloc[np.repeat(np.arange(len(table)), repeats)]))
    low, high = pd.Series(values).quantile([0.025, 0.975])
    return {"value": statistic(table), "low": low, "high": high, "rows": len(table), "units": len(units)}


def all_facts(flags: argparse.Namespace, **options: Any) -> rr.Facts:
    """Of ParaRel, every relation with every template that ends in the object."""
    wide = {"relations": "all", "wide": True} if flags.data == "pararel" else {}
    return rr.load_facts(flags.data, per_relation=flags.per_relation, **wide | options)


def drawn(facts: rr.Facts, count: int, seed: int = 0) -> rr.Facts:
    """A larger count draws a superset."""
    return facts.take(sorted(np.random.default_rng(seed).permutation(len(facts))[:count].tolist()))


def mean_of(values: Any, clusters: Any = None) -> dict[str, float]:
    """`rr.interval` as a row of a table. It is empty without values."""
    columns = ("value", "low", "high", "count")
    return dict(zip(columns, rr.interval(values, clusters), strict=True)) if len(values) else {}


def published(name: str) -> pd.DataFrame:
    return pd.read_csv(PUBLISHED / f"{name}.csv")


def folder(flags: argparse.Namespace, name: str) -> Path:
    path = flags.out / Path(flags.model).name / name
    path.mkdir(parents=True, exist_ok=True)
    return path


def keep(flags: argparse.Namespace, name: str, title: str, table: pd.DataFrame) -> None:
    """Print a table, keep it beside the report as it was printed, and write it under any `--tables` as CSV."""
    if table.columns.nlevels > 1:  # a CSV file has one header row
        table = table.set_axis([" ".join(map(str, levels)) for levels in table.columns], axis=1)
    text = f"{title}\n{table.to_string(float_format='{:.4g}'.format)}\n"
    print(text)
    stem = title.partition(":")[0].lower().replace(" ", "_")
    (folder(flags, name) / f"{stem}.txt").write_text(text, "utf-8")
    if flags.tables:
        path = flags.tables / name / f"{Path(flags.model).name}_{stem}.csv"
        path.parent.mkdir(parents=True, exist_ok=True)
        only_counts_rows = table.index.names == [None] and table.index.dtype.kind == "i"
        table.to_csv(path, index=not only_counts_rows, float_format="%.4g")
