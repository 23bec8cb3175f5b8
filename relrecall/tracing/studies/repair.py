"""Why does a paraphrase fail? Patch in last-token states from a prompt that recalls the fact."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from relrecall.errors import RelrecallError, require_count
from relrecall.models.load import load_runner
from relrecall.models.runner import Runner
from relrecall.models.running.passes import Ids
from relrecall.models.running.places import Place
from relrecall.models.workers import run_on_model
from relrecall.questions.framing import Framing
from relrecall.questions.query import with_target
from relrecall.questions.scoring import score_target
from relrecall.questions.variants import Replacement, score_variants
from relrecall.results.intervals import mean_intervals
from relrecall.results.phrases import counted, describe_model, share_of
from relrecall.results.result import Page, Result
from relrecall.tracing.engine.restoration import KINDS
from relrecall.tracing.studies.consistency import Consistency
from relrecall.views.blocks import Curves, Heading, HeatMaps, Lead, Map, Table

WHOLE = -1  # in place of a head's number


class _Pair(NamedTuple):
    base: Ids
    paraphrase: Ids
    target: Ids


class _Variant(NamedTuple):
    kind: str
    layer: int
    head: int = WHOLE


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Repair(Result):
    """What each patched state does for a paraphrase.

    Attributes:
        layers: By kind of state and layer: the mean `gain` in the target's probability, its 95% interval
            from `low` to `high`, and the share of pairs in which the target is `restored` as the top answer.
        heads: The same for each head's `z`.
        pairs: Each pair, with the target's probability on both prompts, and the `first_layer` whose residual
            brings the answer back.
    """

    layers: pd.DataFrame
    heads: pd.DataFrame
    pairs: pd.DataFrame

    def summary(self) -> dict[str, Any]:
        return {"layers": self.layers, "heads": self.heads}

    def page(self) -> Page:
        layers = self.pairs["first_layer"].dropna()
        back = f", from layer {layers.median():g} in the median" if len(layers) else ""
        yield Lead(
            f"In {counted(len(self.pairs), 'pair')} of prompts, "
            f"{describe_model(self.settings)} gives the answer a mean "
            f"probability of {self.pairs['p_base'].mean():.3f} after the base prompt, "
            f"and {self.pairs['p_paraphrase'].mean():.3f} "
            "after its paraphrase. Copying the first's last residual into the second brings the answer back for "
            f"{share_of(len(layers), len(self.pairs))}{back}."
        )
        title = "Patching the base prompt's last-token state into the paraphrase"
        yield Curves(
            self.layers,
            x="layer",
            y="gain",
            by="kind",
            title=title,
            y_title="gain in p(target), 95% interval",
            caption="Where a curve rises, that state holds what the paraphrase lacks.",
        )
        heads = Map(self.heads.pivot_table("gain", "head", "layer"))
        yield HeatMaps(
            [heads],
            title="Patching one head at a time",
            x_title="layer",
            y_title="head",
            unit="gain in p(target)",
            caption="The bluer a head, the more its output alone repairs the paraphrase.",
        )
        yield Heading("The first layer whose residual brings the answer back")
        yield Table(self.pairs, rows=10)

    def __repr__(self) -> str:
        best, layers = self.heads.loc[self.heads["gain"].idxmax()], self.pairs["first_layer"].dropna()
        back = (
            f"the answer is back from layer {layers.median():g} (median)"
            if len(layers)
            else "no answer comes back"
        )
        head = f"{int(best['layer'])}.{int(best['head'])}"
        return f"Repair({len(self.pairs)} pairs: {back}; best head {head} adds {best['gain']:.3f})"


def repair(
    model: Any,
    pairs: Any,
    *,
    limit: int | None = None,
    seed: int = 0,
    client: Any = None,
    bos: bool | None = None,
    chat: bool | str = False,
) -> Repair:
    """Patch each layer's states and each head, one at a time, from base prompts into their paraphrases.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        pairs: A list of (base prompt, paraphrase, target). Or a `Consistency` study, of which those pairs are
            taken whose base prompt recalls a fact and whose paraphrase predicts something else.
        limit: Draw at most this many pairs.
        seed: The seed of that draw.
        client: A Dask client, to spread the pairs over its workers.
        bos: For listed pairs, as in `trace`. A study's pairs are run as the study ran them.
        chat: Likewise.
    """
    runner = load_runner(model)
    if isinstance(pairs, Consistency):
        if bos is not None or chat:
            raise RelrecallError(
                "A study's pairs are run as the study ran them. Give bos and chat to consistency."
            )
        table = _failing(runner, pairs)
        framing: dict[str, Any] = {
            name: pairs.settings[name] for name in ("bos", "chat") if name in pairs.settings
        }
    else:
        table, framing = _listed(runner, pairs, Framing(bos, chat))
    if limit is not None:
        require_count(limit=limit)
        table = table.sample(min(limit, len(table)), random_state=seed).sort_index()
    jobs = list(table["job"])
    outputs = run_on_model(_patch_pair, runner, jobs, "Patching pairs", client)
    p_base, chances, is_top = map(
        np.stack, zip(*outputs, strict=True)
    )  # column 0 is the unpatched paraphrase

    origin = {}
    if isinstance(pairs, Consistency):
        origin = {"study": pairs.settings}
        if not np.allclose(p_base, pairs.pairs["base_p_clean"][table.index], atol=runner.rounding):
            raise RelrecallError(
                f"{runner.name} no longer gives the study's probabilities. Run the study again."
            )

    variants = pd.DataFrame(_variants(runner))
    cells = pd.concat([variants] * len(table), ignore_index=True)
    cells["gain"] = (chances[:, 1:] - chances[:, :1]).ravel()
    means = mean_intervals(cells, list(variants), "gain").assign(restored=is_top[:, 1:].mean(0))
    # An answer that never left does not come back.
    comes_back = is_top[:, 1:][:, variants["kind"] == "resid"] & ~is_top[:, :1]
    return Repair(
        settings=runner.settings | framing | origin | {"pairs": len(table), "limit": limit, "seed": seed},
        layers=means[means["kind"] != "z"].drop(columns="head"),
        heads=means[means["kind"] == "z"].drop(columns="kind").reset_index(drop=True),
        pairs=table.drop(columns="job").assign(
            p_base=p_base,
            p_paraphrase=chances[:, 0],
            first_layer=np.where(comes_back.any(1), comes_back.argmax(1), np.nan),
        ),
    )


def _failing(runner: Runner, study: Consistency) -> pd.DataFrame:
    if study.settings["model"] != runner.name:
        raise RelrecallError(
            f"The study was run on {study.settings['model']}, not {runner.name}. Use that model."
        )
    if study.settings.get("edits") != runner.settings.get("edits"):
        raise RelrecallError(
            "The study was run with other edits. Give repair the model with the study's edits."
        )
    pairs = study.pairs[(study.pairs["target_type"] == "top") & study.pairs["factual"]]
    pairs = pairs[~pairs["consistent"] & (pairs["base_total_effect"] >= study.settings["threshold"])]
    if pairs.empty:
        raise RelrecallError(
            "The study has no inconsistent pair whose base prompt passes. Add facts or templates."
        )
    columns = ["relation", "base_prompt", "prompt", "target", "prediction"]
    encode = functools.partial(runner.tokenizer.prompt_ids, bos=study.settings.get("bos"))
    jobs = [
        _Pair(encode(row.base_prompt), encode(row.prompt), (int(row.target_id),))
        for row in pairs.itertuples()
    ]
    return pairs[columns].assign(job=pd.Series(jobs, pairs.index, object))


def _listed(runner: Runner, pairs: Any, framing: Framing) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The pairs, and the settings of their framing."""
    is_list = isinstance(pairs, list | tuple) and len(pairs) > 0
    if not is_list or any(isinstance(pair, str) or len(pair) != 3 for pair in pairs):
        raise RelrecallError("pairs must be a study, or a list of (base prompt, paraphrase, target).")
    rows = []
    for base, paraphrase, target in pairs:
        first = framing.query(runner, base, None)
        second = with_target(runner, framing.query(runner, paraphrase, None), target)
        job = _Pair(first.ids, second.ids, second.target)
        rows.append((first.text, second.text, runner.tokenizer.decode(second.target), job))
    return pd.DataFrame(rows, columns=["base_prompt", "prompt", "target", "job"]), framing.settings(
        runner, first
    )


def _variants(runner: Runner) -> list[_Variant]:
    layers = range(runner.n_layers)
    whole_states = [_Variant(kind, layer) for kind in KINDS for layer in layers]
    return whole_states + [_Variant("z", layer, head) for layer in layers for head in range(runner.n_heads)]


def _patch_pair(runner: Runner, pair: _Pair) -> tuple[float, np.ndarray, np.ndarray]:
    """The target's probability on the base prompt; then on the paraphrase by variant, and whether it is top."""
    variants = _variants(runner)
    places: list[Place] = list(dict.fromkeys((variant.kind, variant.layer) for variant in variants))
    base = score_target(runner, pair.base, pair.target, record=places)
    replacements = {}
    for place, states in base.states.items():
        state = states[0, len(pair.base) - 1]
        replacements[place] = Replacement(
            torch.zeros(1 + len(variants), *state.shape[:-1], dtype=torch.bool), state
        )
    for row, variant in enumerate(variants, 1):  # row 0 is left unpatched
        where = replacements[variant.kind, variant.layer].where
        if variant.head == WHOLE:
            where[row] = True
        else:
            where[row, variant.head] = True
    patched = score_variants(runner, pair.paraphrase, pair.target, replacements)
    return float(base.log_probability.exp()), patched.log_probability.exp().numpy(), patched.is_greedy.numpy()
