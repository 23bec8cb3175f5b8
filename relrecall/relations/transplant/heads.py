"""Moving only some heads: they are chosen on half of the subjects, and tested on the rest."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.errors import RelrecallError
from relrecall.experiments.scores import TARGET, Scores
from relrecall.models.model import Model
from relrecall.network.editing.edits import Replace
from relrecall.probing.explaining.probe import Probe
from relrecall.probing.explaining.read_heads import heads_read_by
from relrecall.questions.head_sets import (
    GivenHeads,
    Heads,
    all_heads,
    given_heads,
    head_counts,
    ranked,
    with_random_sets,
)
from relrecall.relations.known import CHOOSING, MORE_KNOWN, TESTING, Prompts
from relrecall.relations.transplant.pairs import END
from relrecall.relations.transplant.result import MOVED

USUAL_SEARCH, USUAL_MOST_HEADS = 16, 32
Orders = dict[str, Heads]  # by the donor's relation


class HeadTest:
    """A case is a recipient, with a relation to move into it. Its donors are that relation's choosing prompts."""

    def __init__(self, prompts: Prompts, facts: pd.DataFrame, pairs: pd.DataFrame, seed: int) -> None:
        self._prompts, self._runner, self._seed = prompts, prompts.run.runner, seed
        self._runner.require("heads", "Moving heads")
        self._donors = facts[facts["half"] == CHOOSING]
        cases = pairs.drop_duplicates(["donor", "recipient_row"])
        cases = cases[self._gives(cases).any(1)]
        cases = cases.assign(half=facts["half"][cases["recipient_row"]].to_numpy())
        self._cases = cases[cases.groupby("donor")["half"].transform("nunique") == 2]
        if self._cases.empty:
            raise RelrecallError(
                f"Heads are chosen on half of the subjects and tested on the rest, and no relation's pairs, of "
                f"{len(pairs)} in all, reach both halves. {MORE_KNOWN}"
            )
        self._relations = list(self._cases["donor"].unique())
        self._z = prompts.ask(self._donors.index).read("z", token=END)

    def run(
        self,
        model: Model,
        heads: GivenHeads | Probe | None,
        search: int,
        counts: Sequence[int] | None,
        random_sets: int,
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The result's fields, and its settings."""
        orders: dict[str, Orders] = {}
        if isinstance(heads, Probe):
            rows = self._donors.index[self._donors["relation"].isin(self._relations)]
            questions = [self._prompts.questions[row] for row in rows]
            orders["probe"] = heads_read_by(heads, model, self._prompts.run, questions)
        elif heads is not None:
            orders["given"] = given_heads(self._runner, heads, self._relations)
        available = min(map(len, orders.get("given", {}).values()), default=len(all_heads(self._runner)))
        counts = head_counts(counts, available, USUAL_MOST_HEADS, are_given="given" in orders)
        if search:
            orders["search"] = self._searched(search)
        listed = [
            (origin, relation, rank, *head)
            for origin, own in orders.items()
            for relation, order in own.items()
            for rank, head in enumerate(order[: counts[-1]], 1)
        ]
        fields = {
            "heads": pd.DataFrame(listed, columns=["chosen_by", "relation", "rank", "layer", "head"]),
            "head_trials": self._tested(orders, counts, random_sets),
        }
        settings = {"search": search, "counts": counts, "random_sets": random_sets}
        return fields, settings | ({"probe": heads.settings} if isinstance(heads, Probe) else {})

    def _searched(self, most: int) -> Orders:
        """By how far each head alone raises the log-probability of the moved relation's answer."""
        cases = self._cases[self._cases["half"] == CHOOSING]
        cases = cases.sample(frac=1, random_state=self._seed % 2**32).groupby("donor").head(most)
        means, heads = self._means(cases), all_heads(self._runner)
        variants = {
            (layer, head): Replace("z", layer, means[:, layer, head], head=head, token=END)
            for layer, head in heads
        }
        gains = torch.zeros(len(cases), self._runner.n_layers, self._runner.n_heads)
        gains[:, *torch.tensor(heads).T] = self._scores(cases, variants).changes[MOVED]
        return {
            relation: ranked(self._runner, gains[cases["donor"].eq(relation).tolist()].mean(0))
            for relation in self._relations
        }

    def _tested(self, orders: dict[str, Orders], counts: list[int], random_sets: int) -> pd.DataFrame:
        cases = self._cases[self._cases["half"] == TESTING]
        means, generator, variants = self._means(cases), np.random.default_rng(self._seed), {}
        for origin, own in orders.items():
            sets = torch.stack(
                [
                    with_random_sets(self._runner, own[name], counts, random_sets, generator)
                    for name in cases["donor"]
                ]
            )  # [case, count, draw, layer, head], in which draw 0 is the chosen heads
            for step, draw in np.ndindex(*sets.shape[1:3]):
                variants[origin, counts[step], draw] = Replace(
                    "z", None, means, share=sets[:, step, draw], token=END
                )
        scores = self._scores(cases, variants)
        keys = pd.DataFrame(list(variants), columns=["chosen_by", "heads", "draw"])
        return (
            cases[["donor", "recipient", "recipient_subject"]]
            .merge(keys, how="cross")
            .assign(
                own=scores.is_top(TARGET).ravel() == 1,
                relation_moved=scores.is_top(MOVED).ravel() == 1,
                gain=scores.changes[MOVED].flatten().double().numpy(),
            )
        )

    def _gives(self, cases: pd.DataFrame) -> np.ndarray:
        """[case, donor]. No donor has the answer that is looked for, so a mean cannot simply carry it."""
        is_of_relation = cases[["donor"]].to_numpy() == self._donors["relation"].to_numpy()
        return is_of_relation & (cases[[MOVED]].to_numpy() != self._donors["object"].to_numpy())

    def _means(self, cases: pd.DataFrame) -> Float[Tensor, "case layer head d_head"]:
        gives = torch.tensor(self._gives(cases), dtype=self._z.dtype)
        return torch.tensordot(gives / gives.sum(1, keepdim=True), self._z, dims=1)

    def _scores(self, cases: pd.DataFrame, variants: Mapping[Any, Replace]) -> Scores:
        return self._prompts.ask(cases["recipient_row"]).score(variants, answers={MOVED: list(cases[MOVED])})
