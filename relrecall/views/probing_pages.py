"""How probing results are shown."""

import numpy as np
import pandas as pd
from plotly.subplots import make_subplots

from relrecall.probing.ablation import Ablation
from relrecall.probing.correlates import Correlates
from relrecall.probing.episodic import Episodic
from relrecall.probing.explanation import Explanation, Predictions, named
from relrecall.probing.faithfulness import Faithfulness
from relrecall.probing.few_shot import EXTRAS, FewShot
from relrecall.probing.grid import AXES, Grid
from relrecall.probing.lexical import LexicalCues
from relrecall.probing.probe import Probe
from relrecall.probing.relations import RelationScores
from relrecall.views.blocks import folded, heading, headline, note, table
from relrecall.views.charts import COLOURS, Map, bars, curves, finish, heat_maps, histograms, label
from relrecall.views.pages import Page, page
from relrecall.views.tokens import TokenView

SHOWN_EXPLANATIONS = 10
CORRELATE_TITLES = {
    "output_range": "distinct objects in Wikidata",
    "mean_connections": "mean connection count",
    "tfidf_similarity": "median TF-IDF similarity",
    "k95": "heads holding 95% of HeadScore",
}


@page.register
def _explanation(why: Explanation) -> Page:
    ranked = sorted(why.probabilities.items(), key=lambda item: -item[1])
    best, second = (f"{named(name, why.relation_names)}, p = {chance:.2f}" for name, chance in ranked[:2])
    truth = {"true relation": named(why.example.relation, why.relation_names)} if why.example.relation else {}
    yield headline({"prediction": best, "runner-up": second, **truth, "contrast": f"{why.contrast:.2f}"})
    yield note(why.example.text)
    yield TokenView(why)
    title = "HeadScore: each head's share of the contrast"
    yield heat_maps([Map(why.head_scores.T)], title, "layer", "head", "HeadScore")
    yield heading("Top heads")
    yield table(why.top_heads(8))
    yield folded("Top token in each layer", table(why.top_tokens(), rows=len(why.token_scores)))


@page.register
def _predictions(result: Predictions) -> Page:
    accuracy = {} if np.isnan(result.accuracy) else {"accuracy": f"{result.accuracy:.1%}"}
    rows = result.predictions
    yield headline({"sentences": len(rows), **accuracy, "none of these": rows["prediction"].isna().sum()})
    yield table(rows.drop(columns="order"))
    counts = rows["prediction"].fillna("none of these").value_counts()
    yield bars(list(counts.index), {"": counts}, "Predicted relations", "sentences")
    for why in result.explanations[:SHOWN_EXPLANATIONS]:
        yield heading(f"{named(why.prediction, why.relation_names)}: {why.example.text}")
        yield TokenView(why)


@page.register
def _probe(probe: Probe) -> Page:
    yield note(repr(probe))
    yield note("Relations: " + ", ".join(named(name, probe.relation_names) for name in probe.relations))
    n_layers, n_heads, width = probe.feature_shape
    counts = np.bincount(probe.index.numpy() // width, minlength=n_layers * n_heads).reshape(
        n_layers, n_heads
    )
    yield heat_maps(
        [Map(counts.T)], "Where the selected features lie", "layer", "head", "features", signed=False
    )


def _accuracy(result: Episodic, more: dict[str, object]) -> str:
    accuracy = f"{result.accuracy:.1%} ± {result.standard_error:.1%}"
    chance = f"{1 / result.settings['n_way']:.1%}"
    return headline(
        {
            "task": result._task,
            "accuracy ± standard error": accuracy,
            "chance": chance,
            "episodes": len(result.episodes),
            **more,
        }
    )


def _wrong(result: Episodic, title: str, rows: pd.DataFrame) -> Page:
    names = {relation: named(relation, result.relation_names) for relation in rows["relation"].cat.categories}
    shown = rows.drop(columns=["seed", "episode", "example"]).drop_duplicates("text")
    yield heading(title)
    yield table(
        shown.assign(**{key: shown[key].map(names) for key in ("relation", "prediction")}), rows=6, index=True
    )
    yield note("result.explain(query) explains any of them.")


@page.register
def _few_shot(result: FewShot) -> Page:
    titles = dict(zip(EXTRAS, ("shuffled labels", "TF-IDF probe", "AUROC, held-out relations"), strict=True))
    summary = result.summary()
    yield _accuracy(
        result,
        {
            title: format(summary[k], ".3f" if k == "auroc" else ".1%")
            for k, title in titles.items()
            if k in summary
        },
    )
    groups = {"probe": result.episodes["accuracy"]} | {
        titles[k]: result.episodes[k] for k in EXTRAS[:2] if k in summary
    }
    yield histograms({"": groups}, "Accuracy of each episode", "accuracy", "episodes")
    if result.layers is not None:
        layers = result.layers.assign(high=result.layers["accuracy"] + result.layers["standard_error"])
        yield curves(
            layers,
            "layer",
            "accuracy",
            None,
            "A probe on each layer alone",
            "layer",
            "accuracy ± standard error",
        )
    yield from _wrong(result, "The most confident errors", result.errors())


@page.register
def _grid(result: Grid) -> Page:
    varying = [axis for axis in AXES if result.cells[axis].nunique() > 1] or ["feature"]
    cells = result.cells.assign(
        group=[", ".join(f"{k} {row[k]}" for k in varying[1:]) for _, row in result.cells.iterrows()]
    )
    groups = dict(iter(cells.groupby("group", sort=False)))
    accuracy, errors = (
        {name: own[key] for name, own in groups.items()} for key in ("accuracy", "standard_error")
    )
    names = list(cells[varying[0]].unique())
    figure = bars(names, accuracy, "Few-shot accuracy", "accuracy ± standard error", errors)
    yield figure.update_xaxes(title=varying[0])
    yield table(result.cells.dropna(axis=1, how="all"), rows=64)


@page.register
def _relations(result: RelationScores) -> Page:
    yield _accuracy(result, {f"macro {name}": f"{value:.1%}" for name, value in result.macro.items()})
    yield table(result.relations.sort_values("f1", ascending=False), rows=64)
    names = list(result.relations["name"])
    shares = 100 * result.confusion.div(result.confusion.sum(axis=1), axis=0)
    confusion = [Map(shares, rows=names, columns=names)]
    yield heat_maps(
        confusion, "Confusion", "predicted", "true", "% of the true relation", signed=False, digits=".0f"
    )
    scores = result.head_scores / result.head_scores.abs().amax((1, 2), keepdim=True)
    maps = [Map(own.T, name) for name, own in zip(names[:32], scores, strict=False)]
    if not scores.isnan().all():
        yield heat_maps(
            maps,
            "Mean HeadScore of correct answers",
            "layer",
            "head",
            "share of the relation's largest",
            per_row=4,
        )
    yield from _wrong(result, "The most confident errors", result.errors())


@page.register
def _correlates(result: Correlates) -> Page:
    found = result.correlations.set_index("correlate")
    shown = [name for name in CORRELATE_TITLES if found.loc[name, "relations"]]
    titles = [
        f"Spearman {found.loc[name, 'spearman']:.2f}, p = {found.loc[name, 'spearman_p']:.1g}"
        for name in shown
    ]
    figure = make_subplots(1, len(shown), subplot_titles=titles, shared_yaxes=True, horizontal_spacing=0.04)
    rows = result.relations
    for column, name in enumerate(shown, 1):
        points = {
            "text": list(map(label, rows["name"])),
            "hoverinfo": "text+x+y",
            "marker": {"color": COLOURS[0], "size": 8},
        }
        figure.add_scatter(x=rows[name], y=rows["precision"], mode="markers", **points, row=1, col=column)
        scale = {"type": "log", "dtick": 1} if name == "output_range" else {}
        figure.update_xaxes(title=CORRELATE_TITLES[name], **scale, row=1, col=column)
    yield finish(
        figure.update_layout(showlegend=False, yaxis_title="precision"),
        "What predicts a relation's precision",
    )
    yield table(result.correlations)
    yield folded("Each relation", table(rows, rows=len(rows)))


@page.register
def _lexical(result: LexicalCues) -> Page:
    yield _accuracy(
        result,
        {
            "rho": f"{result.rho:.3f}",
            "Mass": f"{result.mass:.3f}",
            "StrongAlign": f"{result.strong_align:.1%}",
        },
    )
    right = result.queries["relation"] == result.queries["prediction"]
    panels = {
        name: {"correct": result.queries[key][right], "wrong": result.queries[key][~right]}
        for name, key in (("rho", "rho"), ("Mass", "mass"))
    }
    yield histograms(
        panels, "TokenScore against the predicted relation's lexical profile", "value", "queries"
    )
    yield from _wrong(result, "Errors that look like lexical shortcuts", result.shortcuts())


@page.register
def _ablation(result: Ablation) -> Page:
    yield note(
        "Each relation's top HeadScore heads are mean-ablated at the recall position, "
        "against random heads from the same layers."
    )
    figure = curves(
        result.curves,
        "heads",
        "drop",
        "ablated",
        "Does the model use these heads?",
        "heads ablated",
        "fall in log p(object), 95% interval",
    )
    yield figure.update_xaxes(type="log", tickvals=result.settings["counts"])
    yield table(result.curves, rows=64)


@page.register
def _faithfulness(result: Faithfulness) -> Page:
    yield note(
        "Attention to each method's top tokens is blocked. The faster the margin falls, the more faithful the method."
    )
    yield curves(
        result.curves,
        "blocked",
        "margin",
        "method",
        "Which attribution is faithful?",
        "tokens blocked",
        "probe's margin, 95% interval",
    )
    yield heading("How much further TokenScore lowers the margin")
    yield table(result.lead)
