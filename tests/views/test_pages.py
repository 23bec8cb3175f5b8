"""A page stands alone, and its figures and tables go into a paper."""

import html
import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT
from every_result import LABEL, SUBJECT
from tiny import assert_near, tiny_model

import relrecall as rr
from relrecall.cli import main
from relrecall.results.edit_words import describe_edits
from relrecall.views.blocks import Bars, HeatMaps, Histograms, Lead, Map
from relrecall.views.charts import draw, is_figure
from relrecall.views.layout import caption_of
from relrecall.views.markup import fragment
from relrecall.views.terms import glossary
from relrecall.views.tokens import token_view_data


def words(result):
    return " ".join(
        html.unescape(
            re.sub(r"<(script|style).*?</\1>|<[^>]+>", " ", result._repr_html_(), flags=re.S)
        ).split()
    )


def test_every_page_opens_on_its_model_and_says_how_to_read_each_figure(results):
    for kind, result in results.items():
        first, *others = result.page()
        name = LABEL if kind == "KnowledgeComparison" else result.settings["model"]
        assert isinstance(first, Lead) and name in first.text, kind
        assert all(block.caption for block in others if is_figure(block)), kind
        assert all("sendChartToCloud" in figure.layout.modebar.remove for figure in result.figures()), kind


@pytest.mark.parametrize(
    ("kind", "terms"),
    [
        ("Explanation", ["TokenScore", "GxA", "Contrast", "HeadScore"]),
        ("LexicalCues", ["rho", "Episode", "att_h"]),
        ("RelationScores", ["k95"]),
        ("Correlates", ["HeadScore", "Contrast"]),  # the second is used only by the first's meaning
        ("Consistency", ["base_passes"]),
    ],
)
def test_terms_are_explained_once_in_place(results, kind, terms):
    for term in terms:
        assert words(results[kind]).count(glossary()[term][1]) == 1


def test_intervals_end_where_their_quantity_does(results):
    cues = results["LexicalCues"]
    halves = (cues.queries["episode"] == cues.queries["episode"].iloc[0]).astype(float)
    intervals = replace(cues, queries=cues.queries.assign(rho=2 * halves - 1, mass=halves)).intervals
    assert intervals["rho"] == (-1, 1) and intervals["mass"] == (0, 1)
    study = results["Consistency"]
    compared = study.fact_similarity.assign(same_fact=True, subject_tokens=1, similarity=1.0)
    compared.loc[compared.index[0], "similarity"] = 0
    study = replace(study, fact_similarity=compared)
    (means,) = (block.frame for block in study.page() if getattr(block, "y", "") == "similarity")
    assert means["high"].max() == 1


def test_a_paper_is_named_wherever_a_term_leans_on_it():
    assert "Fact-Intensive Applications" in fragment([Lead("It is under the gate.")])


def test_no_page_shows_its_edits_as_a_dict_or_is_titled_by_its_class(results, tmp_path):
    for kind in ("Paired", "KnowledgeComparison", "EditScores"):
        text = words(results[kind])
        assert "the MLP of layer 0 is set to zero" in text and "'edit':" not in text, kind
    assert "<title>Attention knockout, compared" in results["Paired"].report(tmp_path).read_text()


@pytest.mark.parametrize(
    ("edit", "parts"),
    [
        (
            rr.Ablate(heads=[(0, 1), (1, 0)], neurons=[(1, 7)], token=-2),
            ["0.1 and 1.0", "neuron 1.7", "position -2"],
        ),
        (
            rr.Steer(1, [1.0, 2.0], -3, token=rr.Span("subject")),
            ["-3", "layer 1", "the subject's last token"],
        ),
        (rr.ScaleHeads([(1, 2)], 0.5), ["head 1.2", "by 0.5"]),
        (
            rr.ScaleAttention([(1, 2)], rr.Span("context"), 5),
            ["to the context is", "by 5", "at the last token"],
        ),
        (rr.BlockAttention("Oslo", layers=range(3)), ["to 'Oslo'", "layers 0 to 2"]),
        (rr.Replace("z", 1, [1.0, 2.0], head=3, share=0.5), ["head 3", "layer 1", "mixed"]),
        (rr.Hook("blocks.0.hook_resid_post", abs), ["abs", "blocks.0.hook_resid_post"]),
    ],
    ids=lambda each: type(each).__name__,
)
def test_each_edit_is_told_in_words(edit, parts):
    text = describe_edits([edit.to_settings()])
    assert all(part in text for part in parts), text
    assert describe_edits([edit.record()]) == text


def test_scores_tell_each_variant_in_words_and_a_mean_from_zero(model):
    zero, mean = rr.Ablate(mlps=[0]), rr.Ablate(mlps=[0], mean_over=["It rained all day."])
    assert zero != mean
    scores = rr.ask(model, "Oslo is in", target="Norway").score({"zero": zero, "mean": mean})
    for name, edit in (("zero", zero), ("mean", mean)):
        assert scores.variants[name] == describe_edits(model.with_edits(edit).settings["edits"])
    assert scores.variants["zero"] != scores.variants["mean"]


def test_a_comparison_leads_with_what_changed_and_counts_the_facts_that_did(model):
    first = rr.knowledge(model, rr.load_facts("sample", per_relation=4))
    falls = np.where(first.prompts["fact"] == 0, 0, 0.2 + first.prompts["fact"] / 1000)
    before, after = (
        replace(first, prompts=first.prompts.assign(probability=0.5 - fall)) for fall in (0, falls)
    )
    paired = rr.compare({"before": before, "after": after})
    lead, *others = paired.page()
    assert (
        f"'probability' goes from 0.500 to {after.prompts.query('paraphrase == 0')['probability'].mean():.3f}"
        in lead.text
    )
    assert "accuracy" not in lead.text
    (changed,) = (block for block in others if "It changed" in getattr(block, "caption", ""))
    assert (
        f"{paired.count - 1} of {paired.count}" in changed.caption and len(changed.frame) == paired.count - 1
    )
    assert "No difference" in next(iter(rr.compare({"a": before, "b": before}).page())).text


def test_one_share_has_one_interval_and_a_probabilitys_stays_within_0_and_1(model, results):
    facts = rr.load_facts("sample", relations=[rr.load_facts("sample")[0].relation])
    intervals = rr.knowledge(model, facts).intervals
    assert len(intervals.drop(columns="relation").drop_duplicates()) == len(intervals) / 2
    lens = rr.logit_lens(model, facts)
    skewed = replace(lens, cells=lens.cells.assign(probability=np.where(lens.cells["fact"] == 0, 0.9, 0.001)))
    assert (skewed.layers["low"] == 0).all()


def test_the_lead_of_scores_names_a_clear_rise_beside_a_larger_fall(model):
    questions = rr.ask(model, rr.load_facts("sample", per_relation=1))
    scores = questions.score({n: rr.Ablate(mlps=[n]) for n in (0, 1)}, names="layer")
    unedited = torch.tensor(scores.with_no_edit("log_probability"))[:, None]
    planted = replace(scores, log_probabilities={"target": unedited + torch.tensor([-2.0, 1.0])})
    assert "falls most in layer 0: by 2.00" in repr(planted)
    assert "rises most in layer 1: by 1.00" in repr(planted)


def test_a_circuits_page_has_its_lead_over_random_heads(results):
    row = results["Circuit"].overall.iloc[-1]
    assert f"{row['alone_less_random']:.2f} ({row['alone_less_random_low']:.2f} to" in words(
        results["Circuit"]
    )


def test_relations_show_their_names_and_the_tab_names_the_analysis(model, tmp_path):
    facts = rr.load_facts([dict(subject="Oslo", object="Norway", relation="P1376")], templates="[X] is in")
    result = rr.knowledge(model, facts)
    assert (
        "capital of" in words(result) and "P1376" not in words(result).partition("Settings and versions")[0]
    )
    assert list(result.figure().layout.xaxis.ticktext) == ["capital of"]
    assert "<title>Knowledge: LlamaForCausalLM</title>" in result.report(tmp_path).read_text()


def test_a_studys_steps_account_for_every_pair(study):
    steps, facts = study.tables()["steps"], rr.load_facts("sample")
    for kind in ("top", "candidate"):
        assert steps[f"{kind}_left"][0] == sum(len(facts.templates[fact.relation]) - 1 for fact in facts)
        assert (
            steps[f"{kind}_left"][0] - steps[f"{kind}_dropped"].sum()
            == study.pairs.query("target_type == @kind")["similarity"].count()
        )
    assert steps["candidate_dropped"][1] > 0 and (steps.filter(like="dropped").iloc[:, 1:] >= 0).all(
        axis=None
    )
    factual = study.pairs.query("target_type == 'top' and factual")
    assert f"({factual['consistent'].sum()} of {len(factual)})" in words(study)
    assert study.tables()["factual_targets"]["pairs"][0] == factual["target"].value_counts().max()


def test_errors_are_ranked_by_margin_and_counted_whole(recall):
    result = rr.few_shot(recall, probe="ridge", episodes=5, n_features=20)
    errors = result.errors()
    chances, worst = result.explain(errors.index[0]).probabilities, errors.iloc[0]
    assert errors["margin"].is_monotonic_decreasing
    assert worst["margin"] == pytest.approx(
        np.log(chances[worst["prediction"]] / chances[worst["relation"]]), rel=1e-2
    )
    assert f"{len(errors)} errors fell on {errors['text'].nunique()} different sentences" in words(result)


@pytest.mark.parametrize("feature", ["att_h", "mlp_h", "mlp_e1"])
def test_any_class_is_explained_against_any_rival(model, feature):
    probe = rr.fit_probe(
        rr.extract(model, rr.load_examples("sample", order="subject-first", per_relation=2)),
        feature=feature,
        probe="ridge",
        n_features=9,
    )
    sentence = dict(text="Łódź lies on the Ner.", subject="Łódź", object="Ner", gxa=False)
    why, chosen = probe.explain(**sentence), probe.explain(**sentence, relation="sport", rival="author")
    first, second = (probe.relations.index(name) for name in ("sport", "author"))
    expected = np.log(why.probabilities["sport"] / why.probabilities["author"]) - float(
        probe.bias[first] - probe.bias[second]
    )
    assert (chosen.contrast, float(chosen.token_scores.sum())) == pytest.approx(
        (expected, expected), abs=1e-3
    )
    assert_near(chosen.contrasting().token_scores, why.token_scores, 1e-3)
    with pytest.raises(rr.RelrecallError, match="Choose from: author"):
        why.contrasting("father")


def test_tables_and_the_token_view_agree_on_a_letter_of_several_tokens(results):
    why = results["Explanation"]
    view = token_view_data(next(block for block in why.page() if hasattr(block, "roles")))
    shown = {
        mark["parts"][0]: sum(view["values"][0][0][part] for part in mark["parts"]) for mark in view["full"]
    }
    table = why.top_tokens_overall(999)
    assert len(shown) < len(why.tokens) and dict(
        zip(table["position"], table["token_score"], strict=True)
    ) == pytest.approx(shown, abs=1e-4)


def test_a_comparison_names_its_models(model):
    traces = [
        rr.trace(each, "Oslo is in", subject="Oslo", target=[7], samples=1)
        for each in (model, tiny_model("gpt2"))
    ]
    compared = rr.compare(traces)
    for trace, title in zip(traces, compared.figure().layout.annotations, strict=True):
        assert trace.settings["model"] in title.text
    assert "the subject's rows alone" in words(compared)


def test_scales_are_honest_and_what_is_missing_is_named(signal, results):
    assert rr.few_shot(signal, probe="dense", episodes=2).figure().layout.xaxis.range == (0, 1)
    names = dict(title="", x_title="", y_title="")
    assert draw(HeatMaps([Map([[6, 7]])], **names, unit="", signed=False)).layout.coloraxis.cmin == 0
    histograms = Histograms({"left": {"right": [1.0], "wrong": []}}, **names)
    assert draw(histograms).layout.barmode == "group" and "no values for: left, wrong" in caption_of(
        histograms
    )
    assert "no values for: b" in fragment([Bars(["x"], {"a": [1], "b": [np.nan]}, **names)])
    correlates = results["Correlates"]
    assert "no values for: distinct objects" in words(
        replace(correlates, relations=correlates.relations.assign(output_range=np.nan))
    )
    study = results["Consistency"]
    panels = [list(block.panels) for block in study.page() if isinstance(block, Histograms)]
    assert panels == [["top prediction", "top candidate"]] * 3


@pytest.mark.filterwarnings("ignore:No installed font")
def test_pictures_have_a_columns_width_and_keep_text_as_typed(results, tmp_path):
    for kind in ("Explanation", "Trace"):
        picture = ElementTree.parse(results[kind].export(tmp_path / "a.svg")).getroot()
        texts = "".join(text.text or "" for text in picture.iter("{http://www.w3.org/2000/svg}text"))
        assert picture.get("width") == "237.6pt" and SUBJECT in texts.replace("*", "").replace(
            " ", ""
        ).replace("…", "")
    pdf = results["Trace"].save(tmp_path / "map.PDF").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/MediaBox [ 0 0 237.6 " in pdf and b"Type3" not in pdf
    results["Trace"].save(tmp_path / "result.zip")
    assert (
        main(["export", "--load", str(tmp_path), "--to", str(tmp_path / "wide.svg"), "--width", "page"]) == 0
    )
    assert ElementTree.parse(tmp_path / "wide.svg").getroot().get("width") == "496.8pt"
    for use, message in (
        (lambda: results["Trace"].save(tmp_path / "map.jpg"), "Use .svg"),
        (lambda: results["Trace"].export(tmp_path / "a.pdf", figure=3), "has 0: Indirect effect"),
        (lambda: results["Check"].export(tmp_path / "a.pdf"), "export a table"),
        (lambda: results["Trace"].export(tmp_path / "a.pdf", width="wide"), "'column'"),
    ):
        with pytest.raises(rr.RelrecallError, match=message):
            use()


def test_latex_escapes_users_text(results):
    table = pd.DataFrame({"p_clean": [-0.25], "text": ["[1] \\input{x} & 5% ~$a_b^c$ <#>"]})
    assert replace(results["Check"], checks=table).to_latex().splitlines()[2:5:2] == [
        r"p clean & text \\",
        r"$-$0.250 & {[}1] \textbackslash{}input\{x\} \& 5\% \textasciitilde{}\$a\_b\textasciicircum{}c\$ "
        r"\textless{}\#\textgreater{} \\",
    ]
    assert LABEL not in results["RelationScores"].to_latex("confusion")


def test_a_report_removes_the_earlier_ones_files_and_nothing_else(results, tmp_path):
    results["Predictions"].report(tmp_path)
    (tmp_path / "mine.csv").write_text("a")
    (tmp_path / "head_scores.csv").write_text("edited")
    rr.load_examples(tmp_path / "predictions.csv")
    results["Check"].report(tmp_path, overwrite=True)
    kept = {"mine.csv", "head_scores.csv", "predictions.csv"}
    assert {path.name for path in tmp_path.iterdir()} == {"report.html", "result.zip", "checks.csv"} | kept


@pytest.mark.slow
def test_a_notebooks_figures_survive_nbconvert_without_an_upload_button():
    nbformat, nbclient, nbconvert = map(pytest.importorskip, ("nbformat", "nbclient", "nbconvert"))
    cells = [
        f"import relrecall as rr\nresult = rr.load({str(ROOT / 'tests/formats/1/Trace.zip')!r})\nresult",
        "result.figure()",
        "result.figure().update_layout(title='Changed')",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook).execute()
    outputs = [output["data"] for cell in notebook.cells for output in cell.outputs if "data" in output]
    live = [
        data["application/vnd.plotly.v1+json"] for data in outputs if "application/vnd.plotly.v1+json" in data
    ]
    assert [figure["config"]["showSendToCloud"] for figure in live] == [
        False
    ] * 3 and "Changed" in json.dumps(live[2])
    page, _ = nbconvert.HTMLExporter().from_notebook_node(notebook)
    assert (
        page.count("data:image/svg+xml;base64,PHN2ZyB4bWxuczp4bGluaz") == 2
        and page.count('data-bundle="Plotly"') == 1
    )
