"""What `neurons` returns, and its page."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from relrecall.errors import RelrecallError, require_choice, require_count
from relrecall.experiments.scores import maps_of
from relrecall.plurals import counted
from relrecall.relations.known import CHOOSING, TESTING
from relrecall.results.intervals import clustered_mean, mean_intervals, with_interval
from relrecall.results.phrases import describe_model, framing_in_brackets, listed
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Curves, HeatMaps, Lead, Note, Table

ATTRIBUTION, SELECTIVITY = RANKINGS = ("attribution", "selectivity")
TOP, RANDOM = "top", "random"
LINES = {"own": "own neurons", "others": "another relation's", RANDOM: "random neurons"}
FALL = "fall in log-probability"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Neurons(Result):
    """Each relation's neurons, and how far answers fall on unseen prompts when they are set to zero.

    Attributes:
        facts: Each fact in each template, whether it is `known` there, and its `half`.
        neurons: The top neurons of each `relation` and `ranking`. The `score` of "attribution" is activation times
            gradient at the last token, and that of "selectivity" is the average precision of the mean activation over
            a prompt. The first few have the tokens that each `writes`, at that mean `activation`.
        trials: For each prompt of the testing half (its row of `facts` is `fact`), and each set of `neurons` of a
            `source` relation: the `fall` in the object's log-probability, and whether it stays `on_top`.
    """

    facts: pd.DataFrame
    neurons: pd.DataFrame
    trials: pd.DataFrame

    def top_neurons(
        self, relation: str, count: int | None = None, ranking: str = ATTRIBUTION
    ) -> pd.DataFrame:
        """One relation's rows of `neurons`, as `Ablate(neurons=)` takes them.

        Args:
            relation: Its name.
            count: How many. By default the most that were tested.
            ranking: "attribution" or "selectivity".
        """
        require_choice("relation", relation, list(self.neurons["relation"].unique()))
        require_choice("ranking", ranking, RANKINGS)
        own = self.neurons[(self.neurons["relation"] == relation) & (self.neurons["ranking"] == ranking)]
        if count is not None:
            require_count(count=count)
            if count > len(own):
                raise RelrecallError(f"Only {len(own):,} neurons were kept. Run it again with larger counts.")
        return own[:count].reset_index(drop=True)

    @property
    def matrix(self) -> pd.DataFrame:
        """The mean `fall` that each `source` relation's top neurons cause in each `relation`, with its 95% interval."""
        top = self.trials[self.trials["set"] == TOP]
        return mean_intervals(top, ["ranking", "neurons", "source", "relation"], "fall", [top["subject"]])

    @property
    def overall(self) -> pd.DataFrame:
        """By `ranking` and the number of `neurons`, the mean falls over all the testing `prompts`.

        They are under the relation's `own` neurons, under those of the `others` on average, and under `random` ones.
        `over_others` and `over_random` are the paired differences. Each has a 95% interval over subjects.
        """
        return self._falls(["ranking", "neurons"])

    @property
    def curves(self) -> pd.DataFrame:
        """`overall`, for each `relation`."""
        return self._falls(["relation", "ranking", "neurons"])

    @property
    def seen_templates(self) -> list[str]:
        """The relations whose neurons were tested in a template that also chose them."""
        choosing, testing = (self.facts[self.facts["half"] == half] for half in (CHOOSING, TESTING))
        keys = ["relation", "paraphrase"]
        return list(
            choosing[keys].drop_duplicates().merge(testing[keys].drop_duplicates())["relation"].unique()
        )

    def summary(self) -> dict[str, Any]:
        return {"overall": self.overall, "curves": self.curves, "matrix": self.matrix}

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"neurons": self.neurons, **self.summary(), "trials": self.trials, "facts": self.facts}

    def page(self) -> Page:
        n_prompts, overall = self.facts["half"].value_counts(), self.overall
        most = overall["neurons"].max()
        yield Lead(
            f"The neurons of {describe_model(self.settings)} were ranked for each of "
            f"{self.neurons['relation'].nunique()} relations on {n_prompts[CHOOSING]:,} prompts, and the top ones were "
            f"set to zero in {n_prompts[TESTING]:,} prompts about other subjects{framing_in_brackets(self.settings)}. "
            f"{self._finding}"
        )
        yield Note(
            "A neuron is one input of an MLP's output matrix. Its attribution is its activation times the gradient of "
            "the answer's log-probability, at the last token. Its selectivity is how well its mean activation over a "
            "prompt tells one relation from the others."
        )
        if seen := self.seen_templates:
            yield Note(
                f"For {listed(list(map(repr, seen)))}, there were too few known prompts in other templates to test "
                "in. So those neurons may serve the words of a template, and not the relation."
            )
        matrix = self.matrix
        yield HeatMaps(
            maps_of(matrix[matrix["neurons"] == most], "source", "relation", "fall", by="ranking"),
            title=f"What each relation's top {counted(most, 'neuron')} do to each relation",
            x_title="relation that is asked",
            y_title="relation whose neurons are zero",
            unit=FALL,
            digits=".2f",
            caption="Neurons that serve one relation alone show only on the diagonal.",
        )
        for ranking, own in overall.groupby("ranking", sort=False):
            lines = pd.concat(
                own.assign(line=name, fall=own[column], low=own[f"{column}_low"], high=own[f"{column}_high"])
                for column, name in LINES.items()
            )
            yield Curves(
                lines,
                x="neurons",
                y="fall",
                by="line",
                title=f"Neurons ranked by {ranking}",
                y_title=FALL,
                x_ticks=list(own["neurons"]),
                log_x=True,
                caption="Random sets have as many neurons in each layer. Bars are 95% intervals over subjects.",
            )
        first = self.neurons[self.neurons["writes"] != ""]
        yield Table(
            first.drop(columns="activation"),
            rows=len(first),
            folded_under="The first neurons, and the tokens whose logits they raise most",
        )

    def __repr__(self) -> str:
        return f"Neurons({self.neurons['relation'].nunique()} relations. {self._finding})"

    def _falls(self, keys: list[str]) -> pd.DataFrame:
        trials = self.trials
        kind = trials["source"].eq(trials["relation"]).map({True: "own", False: "others"})
        falls = trials.assign(kind=kind.mask(trials["set"] == RANDOM, RANDOM)).pivot_table(
            "fall", ["relation", "ranking", "neurons", "subject", "fact"], "kind", sort=False
        )[list(LINES)]
        falls = falls.assign(
            over_others=falls["own"] - falls["others"], over_random=falls["own"] - falls[RANDOM]
        )
        rows = []
        for key, own in falls.groupby(keys):
            mean = clustered_mean(own, [own.index.get_level_values("subject")])
            rows.append(
                (*key, *(part[place] for place in range(own.shape[1]) for part in mean[:3]), len(own))
            )
        columns = [name + end for name in falls for end in ("", "_low", "_high")]
        return pd.DataFrame(rows, columns=[*keys, *columns, "prompts"])

    @property
    def _finding(self) -> str:
        overall, sentences = self.overall, []
        for _, row in overall[overall["neurons"] == overall["neurons"].max()].iterrows():
            own, others, random = (
                with_interval(row[name], (row[f"{name}_low"], row[f"{name}_high"]), ".2f") for name in LINES
            )
            sentences.append(
                f"Without its relation's top {row['neurons']:,} by {row['ranking']}, an answer's log-probability falls "
                f"by {own}; without another relation's, by {others}; and without random ones, by {random}."
            )
        return " ".join(sentences)
