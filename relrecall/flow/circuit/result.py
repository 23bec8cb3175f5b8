"""What `circuit` returns, and its page."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from relrecall.datasets.relation_names import name_of
from relrecall.flow.phrases import describe_setting
from relrecall.plurals import counted
from relrecall.results.hybrids import existing_heads
from relrecall.results.intervals import clustered_mean, clustered_ratio, mean_over_first_axis, with_interval
from relrecall.results.peaks import HEAD_NAMES, head_names, runners_up
from relrecall.results.phrases import describe_framing, describe_model, listed
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Curves, Heading, HeatMaps, Lead, Map, Note, Table

CHOOSING, TESTING, UNUSED = "choosing", "testing", "unused"
TESTED, TOO_FEW, NO_EFFECT = "tested", "too few known facts", "no clear effect"
FEWEST_SUBJECTS = 8  # four in each half
SMALLEST_EFFECT = 0.01  # in nats. A share of less would be a share of nothing that matters.
MEASURES = ("alone", "without")
ORIGINS = {"search": "top heads", "given": "given heads", "probe": "probe heads"}
MEANS = {
    "relation": "the relation. Those keep what its prompts share, so the test misses a head that carries only that.",
    "all": "all the relations that have enough facts.",
}
SHOWN_RELATIONS = 12
NAMED_HEADS = 8


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Circuit(Result):
    """What each relation's heads do on facts that did not choose them.

    A share is of the heads' whole effect: the log-probability of what is read of the object with all heads kept,
    less that with all replaced by their means at the last token. `alone` is the share that is there with only some
    heads kept, and `without` the share with only those replaced. Neither is bound to lie from 0 to 1.

    Attributes:
        facts: One row per fact, with the `token` that is read, whether it is `known` (if that was asked), and its
            `half`: "choosing", "testing" or "unused".
        heads: The heads that were tested, by `relation` and `rank`. Each one's `drop` is the fall in log-probability
            on the choosing half when it alone is replaced.
        found: The same for the heads with the largest drops. It differs from `heads` only if those were given.
        drops: By relation, [layer, head]: every head's drop.
        scores: For each tested `fact` (its row in `facts`), number of `heads` and `set`, the log-probabilities
            `all_kept`, `none_kept`, `alone` and `without`. The sets are "chosen" (those of `heads`), "random" (a mean
            over draws), "search" (those of `found`, if they differ), and "borrowed" from the relation `source`.
    """

    facts: pd.DataFrame
    heads: pd.DataFrame
    found: pd.DataFrame
    drops: dict[str, Float[Tensor, "layer head"]]
    scores: pd.DataFrame

    @functools.cached_property
    def relations(self) -> pd.DataFrame:
        """Each `relation`'s facts by half, the heads' whole `effect` in nats with its 95% interval, and its `status`.

        Only a relation whose status is "tested" has shares.
        """
        once, rows = self._scores.drop_duplicates("fact"), []
        for relation, halves in self.facts.groupby("relation", sort=False)["half"]:
            tested = once[once["relation"] == relation]
            effect, low, high, status = math.nan, math.nan, math.nan, TOO_FEW
            if len(tested):
                effect, low, high = map(float, clustered_mean(tested["effect"], [tested["subject"]])[:3])
                status = TESTED if low > SMALLEST_EFFECT else NO_EFFECT
            rows.append(
                (relation, len(halves), (halves == CHOOSING).sum(), len(tested), effect, low, high, status)
            )
        return pd.DataFrame(
            rows, columns=["relation", "asked", CHOOSING, TESTING, "effect", "low", "high", "status"]
        )

    @functools.cached_property
    def curves(self) -> pd.DataFrame:
        """By `relation` and number of `heads`: the shares `alone` and `without`, and those of random heads.

        `alone_random` is the latter, and `alone_less_random` the paired difference. Beside heads that were given
        stand `alone_search` and `alone_less_search`. Each has a 95% interval, as from `alone_low` to `alone_high`.
        """
        groups = self._scores.groupby(["relation", "heads"], sort=False)
        return pd.DataFrame(
            {"relation": relation, "heads": count} | self._shares(own) for (relation, count), own in groups
        )

    @functools.cached_property
    def overall(self) -> pd.DataFrame:
        """`curves` over the facts of all relations that have shares, each fact with its own relation's heads."""
        groups = self._scores.groupby("heads")
        return pd.DataFrame({"heads": count} | self._shares(own) for count, own in groups)

    @functools.cached_property
    def transfer(self) -> pd.DataFrame:
        """By `relation`, `source` and number of `heads`: the shares of the source's heads on the relation's facts.

        The means are the relation's own. Subjects that chose the source's heads are left out, and `count` facts remain.
        """
        scores = self._scores[self._scores["set"].isin(["chosen", "borrowed"])]
        choosing, rows = self.facts[self.facts["half"] == CHOOSING], []
        for (relation, source, count), own in scores.groupby(["relation", "source", "heads"], sort=False):
            unseen = own[~own["subject"].isin(choosing["subject"][choosing["relation"] == source])]
            row = {"relation": relation, "source": source, "heads": count, "count": len(unseen)}
            for measure in MEASURES:
                row |= self._share(measure, unseen, unseen[measure] - unseen["none_kept"])
            rows.append(row)
        return pd.DataFrame(rows)

    @property
    def overlap(self) -> pd.DataFrame:
        """By `relation`, `source` and number of `heads`: how many of their first heads the two have `shared`."""
        orders = {relation: head_names(own) for relation, own in self.heads.groupby("relation", sort=False)}
        rows = [
            (relation, source, count, len(set(orders[relation][:count]) & set(orders[source][:count])))
            for relation, source, count in itertools.product(orders, orders, self.overall["heads"])
        ]
        return pd.DataFrame(rows, columns=["relation", "source", "heads", "shared"])

    def summary(self) -> dict[str, Any]:
        return {"curves": self.curves, "heads": self.heads, "relations": self.relations}

    def tables(self) -> dict[str, pd.DataFrame]:
        between = {
            name: getattr(self, name) for name in ("overall", "transfer", "overlap") if len(self.drops) > 1
        }
        return self.summary() | between | super().tables()

    def page(self) -> Page:
        yield from _page(self)

    def __repr__(self) -> str:
        return f"Circuit({counted(len(self.drops), 'relation')}. {_finding(self)})"

    @functools.cached_property
    def _scores(self) -> pd.DataFrame:
        scores = self.scores.join(self.facts[["relation", "subject"]], on="fact")
        return scores.assign(effect=scores["all_kept"] - scores["none_kept"])

    def _shares(self, scores: pd.DataFrame) -> dict[str, float]:
        """From the scores of one count, in which each set has a row for each fact."""
        sets = {
            name: own.set_index("fact") for name, own in scores[scores["set"] != "borrowed"].groupby("set")
        }
        chosen = sets.pop("chosen")
        shares: dict[str, float] = {}
        for measure in MEASURES:
            shares |= self._share(measure, chosen, chosen[measure] - chosen["none_kept"])
        for (name, control), measure in itertools.product(sets.items(), MEASURES):
            shares |= self._share(f"{measure}_{name}", chosen, control[measure] - chosen["none_kept"])
            shares |= self._share(f"{measure}_less_{name}", chosen, chosen[measure] - control[measure])
        return shares

    def _share(self, name: str, scores: pd.DataFrame, gains: pd.Series) -> dict[str, float]:
        """The gains as a share of the effect. Relations on which the heads make no difference are left out."""
        scores = scores[
            scores["relation"].isin(self.relations["relation"][self.relations["status"] == TESTED])
        ]
        ends = clustered_ratio(gains[scores.index], scores["effect"], [scores["subject"]])
        return dict(zip((name, f"{name}_low", f"{name}_high"), ends, strict=True))


def obstacles(result: Circuit) -> Iterator[str]:
    """Why some relations have no shares."""
    by_status = result.relations.groupby("status")["relation"].agg(
        lambda own: ", ".join(repr(name_of(name)) for name in own)
    )
    if TOO_FEW in by_status:
        yield f"There are too few known facts of {by_status[TOO_FEW]}: a circuit needs {FEWEST_SUBJECTS} subjects."
    if NO_EFFECT in by_status:
        yield (
            f"The heads make no clear difference to {by_status[NO_EFFECT]}: replacing them all by their means is not "
            f"shown to lower the log-probability by {SMALLEST_EFFECT}, so no share of that is given. Add facts, with "
            "objects that differ."
        )


def _setting(settings: dict[str, Any]) -> str:
    return describe_setting(settings) + (
        ", means over all relations" if settings["mean_over"] == "all" else ""
    )


def _written(row: pd.Series, name: str) -> str:
    return with_interval(row[name], (row[f"{name}_low"], row[f"{name}_high"]), ".2f")


def _finding(result: Circuit) -> str:
    row, origin = result.overall.iloc[-1], result.settings["heads"]
    if math.isnan(row["alone"]):
        return "The heads make no clear difference here, so no share is given."
    count = int(row["heads"])
    kind, near_tie = ORIGINS[origin].removesuffix("s"), ""
    which = f"each relation's {counted(count, kind)}"
    if len(result.drops) == 1:
        names = head_names(result.heads)
        more = [f"{count - NAMED_HEADS} more"] if count > NAMED_HEADS else []
        which = f"the {kind}{'s' * (count > 1)} {listed([*names[:NAMED_HEADS], *more])}"
        if origin == "search":
            (drops,) = result.drops.values()
            every_head = mean_over_first_axis(drops[None], "drop", layer=None, head=None)
            near_tie = runners_up(existing_heads(every_head, result.settings), "drop", count)
    keep, them = ("keep", "them") if count > 1 else ("keeps", "it")
    finding = (
        f"Alone, with all other heads replaced by their means, {which} {keep} {_written(row, 'alone')} of all heads' "
        f"effect, and random ones {row['alone_random']:.2f}: a lead of {_written(row, 'alone_less_random')}. Without "
        f"{them}, {_written(row, 'without')} is left, and without random ones {row['without_random']:.2f}: a "
        f"difference of {_written(row, 'without_less_random')}."
    )
    if origin != "search":
        finding += f" The search's heads keep {row['alone_search']:.2f} alone, and leave {row['without_search']:.2f}."
    return finding + near_tie


def _page(result: Circuit) -> Page:
    settings, relations = result.settings, result.relations
    yield Lead(
        f"{describe_model(settings)} was given {len(result.facts):,} facts ({describe_framing(settings)}). The search "
        f"ran on {relations[CHOOSING].sum():,}{' that it knows' if settings['only_known'] else ''}, and the test on "
        f"{relations[TESTING].sum():,} of other subjects. {_finding(result)}"
    )
    yield HEAD_NAMES
    yield from (Note(obstacle, warning=True) for obstacle in obstacles(result))
    used = result.facts[result.facts["half"] != UNUSED]
    if copies := sum(row.target.strip().casefold() in row.subject.casefold() for row in used.itertuples()):
        yield Note(
            f"In {copies} of the {len(used)} facts the object stands in the subject, so heads may merely copy it."
        )
    if settings["heads"] == "given":
        yield Note("If the given heads were chosen on any of the tested facts, this test favours them.")
    yield Note(
        "All heads' effect is how far the object's log-probability falls when every head is replaced. Alone means that "
        "some heads are kept and all others replaced. Without means that only those heads are replaced. Each gives a "
        "share of that effect: 1 is the whole model, and 0 the model with every head replaced. Heads are replaced at "
        f"the last token only, by their means over {MEANS[settings['mean_over']]}"
    )
    tested = list(relations["relation"][relations["status"] == TESTED])
    if len(tested) > 1:
        yield _curves(result.overall, f"{len(tested)} relations together", settings)
    for relation in tested[:SHOWN_RELATIONS]:
        yield _curves(result.curves[result.curves["relation"] == relation], name_of(relation), settings)
    if len(tested) > SHOWN_RELATIONS:
        yield Note(f"Only the first {SHOWN_RELATIONS} relations are drawn. The tables have them all.")
    if tested:
        yield _against_random(result.overall)
    yield HeatMaps(
        [Map(drops.T, name_of(relation)) for relation, drops in list(result.drops.items())[:SHOWN_RELATIONS]],
        title=f"Each head replaced by its mean: {_setting(settings)}",
        x_title="layer",
        y_title="head",
        unit="fall in log-probability",
        caption="On the facts that chose the heads. The object gets less likely without a blue head, and likelier "
        "without a red one.",
    )
    by_origin = {ORIGINS[settings["heads"]]: result.heads, ORIGINS["search"]: result.found}
    orders = {
        name: heads.groupby("relation").apply(lambda own: ", ".join(head_names(own)))
        for name, heads in by_origin.items()
    }
    yield Table(
        relations.join(pd.DataFrame(orders), on="relation").fillna(dict.fromkeys(orders, "")),
        rows=50,
        caption="Each relation's facts, all heads' effect with its 95% interval, and its heads in order.",
    )
    if len(tested) > 1:
        yield from _between_relations(result, tested[:SHOWN_RELATIONS])


def _curves(rows: pd.DataFrame, name: str, settings: dict[str, Any]) -> Curves:
    sets = {"": ORIGINS[settings["heads"]], "_random": "random heads", "_search": ORIGINS["search"]}
    lines = [
        rows[["heads", column, f"{column}_low", f"{column}_high"]]
        .set_axis(["heads", "share", "low", "high"], axis=1)
        .assign(set=label, measure=measure)
        for (suffix, label), measure in itertools.product(sets.items(), MEASURES)
        if (column := measure + suffix) in rows
    ]
    return Curves(
        pd.concat(lines),
        x="heads",
        y="share",
        by="set",
        dash_by="measure",
        title=f"The circuit of {name or 'these facts'}: {_setting(settings)}",
        x_title="number of heads",
        y_title="share of all heads' effect",
        x_ticks=settings["counts"],
        log_x=True,
        caption=(
            "Heads suffice where they reach 1 alone, and are needed where the share without them falls below that "
            "without random heads of the same layers. Bars are 95% intervals over the tested subjects."
        ),
    )


def _against_random(overall: pd.DataFrame) -> Table:
    names = {
        f"{measure}{suffix}": f"{measure}{words}"
        for measure in MEASURES
        for suffix, words in (("", ""), ("_random", ": random heads"), ("_less_random", ": difference"))
    }
    rows = [
        {"heads": int(row["heads"])} | {words: _written(row, name) for name, words in names.items()}
        for _, row in overall.iterrows()
    ]
    return Table(
        pd.DataFrame(rows),
        caption="Shares of all heads' effect over all tested facts, with 95% intervals. The heads beat random ones "
        "where the paired difference is above zero alone, and below zero without.",
    )


def _between_relations(result: Circuit, relations: list[str]) -> Page:
    count, names = result.settings["counts"][-1], list(map(name_of, relations))
    cells = result.transfer.merge(result.overlap).query("heads == @count")
    heads, setting = (
        counted(count, ORIGINS[result.settings["heads"]].removesuffix("s")),
        _setting(result.settings),
    )

    def panel(value: str, title: str = "") -> Map:
        grid = cells.pivot(index="relation", columns="source", values=value).loc[relations, relations]
        return Map(grid.to_numpy(), title, names, names)

    axes: dict[str, Any] = {
        "x_title": "the heads' relation",
        "y_title": "the facts' relation",
        "signed": False,
    }
    yield Heading("Between relations")
    yield HeatMaps(
        [panel("shared")],
        title=f"Overlap of the relations' {heads}: {setting}",
        unit="heads in common",
        digits=".0f",
        caption="How many heads two relations share.",
        **axes,
    )
    yield HeatMaps(
        [panel("alone", "alone"), panel("without", "without")],
        title=f"One relation's {heads} on another's facts: {setting}",
        unit="share of all heads' effect",
        digits=".2f",
        caption="Heads serve another relation where a cell is near its row's diagonal one. transfer.csv has intervals.",
        **axes,
    )
