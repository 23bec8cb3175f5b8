"""Figures show their result's numbers, each under the right label."""

import html
import re
from importlib.metadata import distribution

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import plotly.io
import pytest
from conftest import ROOT
from numpy.testing import assert_allclose
from plotly.offline import get_plotlyjs

import relrecall as rr
from relrecall.views.blocks import Bars, Curves, HeatMaps, Histograms, Map, Table
from relrecall.views.charts import draw
from relrecall.views.layout import caption_of
from relrecall.views.markup import CIRCUITSVIS_BUNDLE
from relrecall.views.pictures import files
from relrecall.views.style import UPLOAD_BUTTON


def test_a_trace_has_tokens_down_and_layers_across(model):
    result = rr.trace(model, "In May Lisbon is in", subject="Lisbon")
    figure = result.figure()
    first, end = result.subject_range
    assert first and not result.indirect_effect[:first].any()
    assert_allclose(figure.data[0].z, result.indirect_effect[first:], rtol=1e-4)
    labels = figure.layout.yaxis.ticktext
    assert [row for row, label in enumerate(labels) if label.endswith("*")] == list(range(end - first))
    assert len(set(labels)) == len(labels)
    assert [re.sub(r"\(token \d+\)|\*", "", label).strip() for label in labels] == [
        token.strip() for token in result.tokens[first:]
    ]
    assert figure.layout.coloraxis.cmax == pytest.approx(float(result.indirect_effect[:-1].abs().max()))
    assert "In May Lisbon is in" in figure.layout.annotations[0].text


def test_head_maps_have_heads_down_and_layers_across(results):
    why, probe = results["Explanation"], results["Probe"]
    assert_allclose(why.figure().data[0].z, why.head_scores.T, rtol=1e-4)
    counts = probe.to_frame().value_counts(["head", "layer"])
    drawn = np.array(probe.figure().data[0].z)
    assert drawn.sum() == len(probe.index) and all(drawn[place] == count for place, count in counts.items())


def test_a_marked_cell_is_outlined_in_its_own_panel():
    def maps(marked):
        panels = [Map(np.ones((2, 3))), Map(np.ones((2, 3)), marked=marked)]
        return HeatMaps(panels, title="", x_title="", y_title="", unit="")

    (shape,) = draw(maps((0, 2))).layout.shapes
    assert (shape.xref, shape.x0, shape.x1, shape.y0, shape.y1) == ("x2", 1.5, 2.5, -0.5, 0.5)
    first, second, _ = files.DRAWERS[HeatMaps](maps((0, 2)), 6).axes
    assert not first.patches and second.patches[0].get_bbox().bounds == (1.5, -0.5, 1, 1)
    with pytest.raises(rr.RelrecallError, match="no cell of a 2 by 3 map"):
        draw(maps((2, 0)))


def test_no_named_column_of_a_map_loses_its_label():
    names = ["capital", "language", "continent", "currency"]
    block = HeatMaps(
        [Map(np.eye(4), title, names, names) for title in "ab"], title="t", x_title="x", y_title="y", unit="u"
    )
    for width in range(500, 1200, 20):
        assert list(draw(block, width).layout.xaxis.ticktext) == names, width


def test_a_confusion_row_is_a_true_relations_percentages(results):
    scores = results["RelationScores"]
    queries, figure = scores.queries, scores.figure()
    names = [html.unescape(label) for label in figure.layout.yaxis.ticktext]
    expected = [
        [100 * np.mean(queries["prediction"][queries["relation"] == true] == name) for name in names]
        for true in names
    ]
    assert_allclose(figure.data[0].z, expected)


@pytest.mark.parametrize(
    ("kind", "by", "x", "y"),
    [("Ablation", "ablated", "heads", "drop"), ("Faithfulness", "method", "blocked", "margin")],
)
def test_curves_are_means_over_examples_with_their_intervals(results, kind, by, x, y):
    result = results[kind]
    assert {line.name for line in result.figure().data} == set(result.examples[by])
    for line in result.figure().data:
        means = result.examples[result.examples[by] == line.name].groupby(x)[y].mean()
        assert list(line.x if line.customdata is None else line.customdata) == list(means.index)
        assert_allclose(line.x, means.index, rtol=0.03)
        assert_allclose(line.y, means, rtol=1e-5)
        assert_allclose(
            line.y - line.error_y.array, result.curves[result.curves[by] == line.name]["low"], rtol=1e-4
        )


@pytest.mark.parametrize(
    ("places", "log_x"), [([1, 8, 64], True), ([0, 1, 2], False), (["a", "b", "c"], False)]
)
def test_a_picture_sets_error_bars_apart_and_leaves_plain_lines_alone(places, log_x):
    frame = pd.DataFrame({"x": 2 * places, "y": 1.0, "high": 2.0, "line": np.repeat(["u", "v"], 3)})

    def drawn(table):
        (axes,) = files.DRAWERS[Curves](Curves(table, x="x", y="y", by="line", title="", log_x=log_x), 3).axes
        return np.array([bars.lines[0].get_xdata() for bars in axes.containers], dtype=float)

    true, (left, right) = drawn(frame.drop(columns="high")), drawn(frame)
    assert true.tolist() == 2 * [places if log_x else [0, 1, 2]]
    assert (left < true[0]).all() and (true[0] < right).all() and (right[:-1] < left[1:]).all()


def test_a_grid_shows_no_count_of_features_for_a_probe_that_reads_them_all(recall):
    grid = rr.few_shot_grid(recall, probe=["ridge", "dense"], episodes=2, n_features=5)
    cells, differences = (block.frame for block in grid.page() if isinstance(block, Table))
    assert list(cells["n_features"]) == [5, "all"] and list(differences["n_features"]) == ["all"]


def test_a_grids_bars_are_its_cells(recall):
    grid = rr.few_shot_grid(recall, n_way=[2, 6], probe=["ridge", "adam"], episodes=3, n_features=5)
    figure, cells = grid.figure(), grid.cells.set_index(["probe", "n_way"])
    assert list(figure.layout.xaxis.ticktext) == ["2", "6"] and len(figure.data) == 2
    for bars in figure.data:
        expected = cells.loc[bars.name.removeprefix("probe ")].loc[[2, 6]]
        assert_allclose(
            [bars.y - bars.error_y.arrayminus, bars.y, bars.y + bars.error_y.array],
            expected[["low", "accuracy", "high"]].T,
        )


def test_a_histogram_counts_every_episode_near_its_accuracy(recall):
    result = rr.few_shot(recall, episodes=12, n_features=5, controls=True)
    for bars, column in zip(
        result.figure().data, ("accuracy", "shuffled_accuracy", "tfidf_accuracy"), strict=True
    ):
        half_a_bin = (bars.x[1] - bars.x[0]) / 2
        assert_allclose(np.repeat(bars.x, bars.y), np.sort(result.episodes[column]), atol=half_a_bin + 1e-9)


def test_shares_that_lie_on_the_edges_of_bins_leave_no_gaps():
    figure = draw(
        Histograms({"": {"": np.arange(20) / 20}}, title="", x_title="", y_title="", x_range=(0, 1))
    )
    assert list(figure.data[0].y) == [1] * 20


def test_a_scatter_has_one_point_per_relation(results):
    table = results["Correlates"].relations
    for points, column in zip(
        results["Correlates"].figure().data[-2:], ("tfidf_similarity", "k95"), strict=True
    ):
        assert_allclose([points.x, points.y], [table[column], table["precision"]])
        assert [html.unescape(name) for name in points.text] == list(table["name"])


def test_a_lens_map_shows_ranks_and_tells_like_tokens_apart(model):
    result = rr.lens_map(model, "a b a", targets=["b"])
    figure = result.figure()
    ranks = result.cells.pivot(index="position", columns="layer", values="rank").to_numpy()
    (cells,), bar = figure.data, figure.layout.coloraxis.colorbar
    assert [
        [int(text.split()[-1].replace(",", "")) for text in row] for row in cells.customdata
    ] == ranks.tolist()
    marked = [int(text.strip("+").replace(",", "")) for text in bar.ticktext]
    assert_allclose(cells.z, np.interp(-np.log(ranks), -np.log(marked), bar.tickvals), atol=1e-6)
    assert "%{z" not in cells.hovertemplate and len(set(figure.layout.yaxis.ticktext)) == len(ranks)


def test_a_hover_has_its_lines_whole_name_and_round_numbers():
    name = "two heads of layer 9 set to zero"
    frame = pd.DataFrame({"x": [0], "y": [0.1 + 0.2], "low": [0.0], "high": [1 + 2e-16], "line": [name]})
    (line,) = draw(Curves(frame, x="x", y="y", by="line", title="")).data
    assert line.hovertext == (f"{name}<br>x: 0<br>y:<br>0.3 (0 to 1)",)


def test_in_a_comparison_colour_is_the_group_and_the_dash_is_the_model(results):
    paired = results["Paired"]
    styles = [(*line.name.split(", ", 1), line.line.color, line.line.dash) for line in paired.figure().data]
    table = pd.DataFrame(styles, columns=["group", "model", "colour", "dash"])
    for pair in (["group", "colour"], ["model", "dash"]):
        assert list(table[pair].nunique()) == [len(table[pair].drop_duplicates())] * 2 != [1, 1]
    (axes,) = files.DRAWERS[Curves](next(block for block in paired.page() if type(block) is Curves), 3).axes
    drawn = [bars.lines[0] for bars in axes.containers]
    assert [(line.get_color(), line.get_linestyle() == "-") for line in drawn] == [
        (colour, dash == "solid") for *_, colour, dash in styles
    ]


def test_a_bar_of_zero_is_a_stroke_in_its_colour():
    bars = Bars(["x", "y"], {"before": [0, 1], "after": [1, 1]}, title="", y_title="")
    before, after = (each.marker for each in draw(bars).data)
    assert before.line.color == before.color and before.line.width[0] > 0 == before.line.width[1]
    assert not any(after.line.width) and "value of 0" in caption_of(bars)
    (stroke,) = files.DRAWERS[Bars](bars, 3).axes[0].lines
    assert stroke.get_color() == before.color and not any(stroke.get_ydata())


def test_the_token_pictures_of_two_classes_have_one_layout(results, tmp_path):
    why, shapes = results["Explanation"], set()
    for relation in why.probabilities:
        svg = why.contrasting(relation).export(tmp_path / "a.svg").read_text("utf-8")
        shapes.add(tuple(re.findall(r'viewBox="[^"]+"|<path d="[^"]+"', svg)))
    assert len(shapes) == 1 and len(shapes.pop()) > 20


@pytest.mark.parametrize("kind", ["Trace", "Ablation", "FewShot"])
def test_the_template_styles_every_kind_of_trace_that_is_drawn(kind):
    whole = plotly.io.templates["plotly_white"]
    figure = rr.load(ROOT / f"tests/formats/1/{kind}.zip").figure()
    assert figure.layout.template.layout.xaxis == whole.layout.xaxis
    assert figure.layout.template.data[figure.data[0].type] == whole.data[figure.data[0].type]


def test_circuitsvis_still_has_the_private_names_that_the_token_view_uses():
    path = distribution("circuitsvis").locate_file(CIRCUITSVIS_BUNDLE)
    assert path.exists(), "circuitsvis moved its bundle: change CIRCUITSVIS_BUNDLE in views/markup.py."
    bundle = path.read_text("utf-8")
    gone = [name for name in ("CircuitsVis", "ColoredTokens", "colored-tokens") if name not in bundle]
    assert not gone, "circuitsvis renamed these: change tokens.js and style.css in views/assets."


def test_plotly_still_has_the_private_names_that_figures_use():
    gone = [name for name in ("_repr_mimebundle_", "_ipython_display_") if not hasattr(go.Figure, name)]
    assert not gone, "plotly shows figures in another way: change NotebookFigure in views/notebooks.py."
    has_button = UPLOAD_BUTTON in get_plotlyjs()
    assert has_button, "plotly renamed its upload button: change UPLOAD_BUTTON in views/style.py."
