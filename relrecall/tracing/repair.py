"""Why does a paraphrase fail? Patch in last-token states from a prompt that recalls the fact."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from relrecall.errors import RelrecallError, require_count
from relrecall.models.identities import record
from relrecall.models.interventions import score_patches
from relrecall.models.loading import load_model
from relrecall.models.model import Model, Place
from relrecall.runs.jobs import run_jobs
from relrecall.runs.results import Result
from relrecall.runs.statistics import mean_intervals
from relrecall.tracing.consistency import Consistency
from relrecall.tracing.plain import KINDS
from relrecall.tracing.query import clean_prompt, target_ids

Ids = tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Repair(Result):
    """`gain` is the rise in the target's probability; `restored` the share of pairs where it is top again."""

    layers: pd.DataFrame
    heads: pd.DataFrame
    pairs: pd.DataFrame

    def summary(self) -> dict[str, Any]:
        return {"layers": self.layers, "heads": self.heads}

    def __repr__(self) -> str:
        head = self.heads.loc[self.heads["gain"].idxmax()]
        return (
            f"Repair({len(self.pairs)} pairs: the answer is back from layer {self.pairs['first_layer'].median():g} "
            f"(median); best head {int(head['layer'])}.{int(head['head'])} adds {head['gain']:.3f})"
        )


def repair(model: Any, pairs: Any, *, limit: int | None = None, seed: int = 0, client: Any = None) -> Repair:
    """Patch each layer's states and each head, one at a time, from base prompts into their paraphrases.

    `pairs` is a list of (base prompt, paraphrase, target), or a `Consistency` study, of which the pairs
    are taken whose base prompt recalls a fact and whose paraphrase predicts something else. `limit` draws
    at most that many at random.
    """
    model = load_model(model)
    table = _failing(model, pairs) if isinstance(pairs, Consistency) else _listed(model, pairs)
    if limit is not None:
        require_count(limit=limit)
        table = table.sample(min(limit, len(table)), random_state=seed).sort_index()
    jobs = [
        (_ids(model, base), _ids(model, other), ids)
        for base, other, ids in table[["base_prompt", "prompt", "ids"]].to_numpy()
    ]
    p_base, chances, wins = map(
        np.stack, zip(*run_jobs(_patch_pair, model, jobs, "Patching pairs", client), strict=True)
    )

    origin = {}
    if isinstance(pairs, Consistency):
        origin = {"study": pairs.settings}
        if not np.allclose(p_base, pairs.pairs["base_p_clean"][table.index], atol=model._abilities.tolerance):
            raise RelrecallError(
                f"{model.name} no longer gives the study's probabilities. Run the study again."
            )

    variants = pd.DataFrame(_variants(model), columns=["kind", "layer", "head"])
    cells = pd.concat([variants] * len(table), ignore_index=True)
    cells = cells.assign(gain=(chances[:, 1:] - chances[:, :1]).ravel(), restored=wins[:, 1:].ravel())
    means = mean_intervals(cells, list(variants), "gain").assign(restored=wins[:, 1:].mean(0))
    back = wins[:, 1 : 1 + model.n_layers] & ~wins[:, :1]  # an answer that never left does not come back
    return Repair(
        settings=model._settings | origin | {"pairs": len(table), "limit": limit, "seed": seed},
        layers=means[means["kind"] != "z"].drop(columns="head"),
        heads=means[means["kind"] == "z"].drop(columns="kind").reset_index(drop=True),
        pairs=table.drop(columns="ids").assign(
            p_base=p_base,
            p_paraphrase=chances[:, 0],
            first_layer=np.where(back.any(1), back.argmax(1), np.nan),
        ),
    )


def _failing(model: Model, study: Consistency) -> pd.DataFrame:
    if study.settings["model"] != model.name:
        raise RelrecallError(
            f"The study was run on {study.settings['model']}, not {model.name}. Use that model."
        )
    pairs = study.pairs[(study.pairs["target_type"] == "top") & study.pairs["factual"]]
    pairs = pairs[~pairs["consistent"] & (pairs["base_total_effect"] >= study.settings["threshold"])]
    if pairs.empty:
        raise RelrecallError(
            "The study has no inconsistent pair whose base prompt passes. Add facts or templates."
        )
    columns = ["relation", "base_prompt", "prompt", "target", "prediction"]
    return pairs[columns].assign(ids=[(int(token),) for token in pairs["target_id"]])


def _listed(model: Model, pairs: Any) -> pd.DataFrame:
    if (
        not isinstance(pairs, list | tuple)
        or not pairs
        or any(isinstance(pair, str) or len(pair) != 3 for pair in pairs)
    ):
        raise RelrecallError("pairs must be a study, or a list of (base prompt, paraphrase, target).")
    rows = []
    for base, other, target in pairs:
        ids = target_ids(model, other := clean_prompt(other), target)
        rows.append((clean_prompt(base), other, model.tokenizer.decode(ids), ids))
    return pd.DataFrame(rows, columns=["base_prompt", "prompt", "target", "ids"])


def _ids(model: Model, text: str) -> Ids:
    if not text:
        raise RelrecallError("A prompt is empty. Give both the base prompt and its paraphrase.")
    ids = model.tokenizer.encode(text).ids
    model.tokenizer.require_fit(len(ids), text)
    return ids


def _variants(model: Model) -> list[tuple[str, int, int]]:
    layers = range(model.n_layers)
    whole = [(kind, layer, -1) for kind in KINDS for layer in layers]
    return whole + [("z", layer, head) for layer in layers for head in range(model.n_heads)]


def _patch_pair(model: Model, job: tuple[Ids, Ids, Ids]) -> tuple[float, np.ndarray, np.ndarray]:
    base, paraphrase, target = job
    variants, states = _variants(model), dict[Place, Tensor]()
    places = {(kind, layer) for kind, layer, _ in variants}
    logits = model._run([base + target[:-1]], record(states, places), logits_at=range(-len(target), 0))
    p_base = logits[0].log_softmax(-1)[range(len(target)), target].sum().exp()
    patches = {
        place: (torch.zeros(1 + len(variants), *state.shape[2:-1], dtype=torch.bool), state[0, len(base) - 1])
        for place, state in states.items()
    }
    for row, (kind, layer, head) in enumerate(variants, 1):  # row 0 is left unpatched
        patches[kind, layer][0][(row, head) if kind == "z" else row] = True
    scores, wins = score_patches(model, paraphrase, target, patches)
    return float(p_base), scores.exp().numpy(), wins.numpy()
