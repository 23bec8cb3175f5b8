"""`trace` and `trace_facts` take the same options, and mean the same by them."""

import inspect
from dataclasses import replace

import pytest
import torch
from tiny import assert_near

import relrecall as rr
from relrecall.tracing import trace as entry_points
from relrecall.tracing.restoring.restoration import Restoration
from relrecall.tracing.severing import severed_curves
from relrecall.tracing.studies.averages import Averages
from relrecall.views.blocks import HeatMaps

ROWS = [
    dict(subject=name, object=own, relation="r", template="So [X] is in")
    for name, own in (("Qx", "the"), ("Qz", "a"))
]
FACTS = rr.load_facts(ROWS)
PROMPT = dict(prompt="So Qx is in", subject="Qx", target="the", samples=2)
OF_FACTS = dict(facts=FACTS[:1], threshold=-1, samples=2, shared_noise=True)


def test_only_the_ways_to_ask_differ():
    of_prompts, of_facts = (set(inspect.signature(each).parameters) for each in (rr.trace, rr.trace_facts))
    assert of_prompts ^ of_facts == {"prompt", "subject", "target", "corrupted_prompt", "facts", "context"}
    assert of_prompts == {"model", "prompt", "kinds", *entry_points._Keywords.__annotations__}


def test_several_kinds_equal_each_alone_and_share_the_window(model):
    kinds = ["resid", "mlp", "head"]
    for found, kind in zip(rr.trace(model, **PROMPT, kinds=kinds, window=2), kinds, strict=True):
        alone = rr.trace(model, **PROMPT, kind=kind, window=2 if kind == "mlp" else None, fast=False)
        assert (found.kind, found.window, found.rows) == (kind, alone.window, alone.rows)
        assert_near(found.restored_samples, alone.restored_samples, 1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(kind="resid", window=2), "Leave window out"),
        (dict(kind="mlp", kinds=["attn"]), "not both"),
        (dict(token="Qx"), "a span, such as"),
        (dict(token=rr.Span("rival")), "has no span 'rival'"),
        (dict(token=rr.Span("subject", whole=True)), "one token at a time"),
        (dict(swap=[3]), "other subjects' names"),
        (dict(shared_noise="no"), "True or False"),
    ],
)
def test_both_refuse_alike(model, options, message):
    for call, asked in ((rr.trace, PROMPT), (rr.trace_facts, OF_FACTS)):
        with pytest.raises(rr.RelrecallError, match=message):
            call(model, **asked | options)


def test_both_are_kept_but_the_plain_path_never_reads_the_fast_ones(model, cache, passes):
    for call, asked in ((rr.trace, PROMPT), (rr.trace_facts, OF_FACTS)):
        call(model, **asked, kind="attn", noise_std=0.3)
        passes.clear()
        call(model, **asked, kind="attn", noise_std=0.3)
        assert not passes
    rr.trace(model, **PROMPT, kind="attn", noise_std=0.3, fast=False)
    assert passes


@pytest.mark.parametrize("swap", [["Qz"], FACTS])
def test_a_facts_swap_is_that_of_its_prompt(model, swap):
    typed = rr.trace(model, **PROMPT, swap=swap)
    result = rr.trace_facts(model, **OF_FACTS, kind="resid", swap=swap)
    assert result.facts["resid_agreement"][0] == pytest.approx(typed.noise_agreement)
    assert_near(result.effects["swap", "resid"][0, -1], typed.indirect_effect[-1])


def test_a_token_is_a_span_or_counts_from_the_end(model):
    whole = rr.trace(model, **PROMPT)
    subject, last = whole.subject_tokens[-1], len(whole.tokens) - 1
    places = {rr.Span("subject"): subject, rr.Span("last"): last, rr.Span("relation"): last - 1, -2: last - 1}
    for token, position in places.items():
        found = rr.trace(model, **PROMPT, token=token)
        assert found.rows == [position]
        assert_near(found.p_restored[0], whole.p_restored[position], 1e-3)
    with pytest.raises(rr.RelrecallError, match="before the subject"):
        rr.trace_facts(model, **OF_FACTS, token=rr.Span("prefix"))


def test_settings_are_only_a_record(model):
    found = rr.trace(model, **PROMPT, kind="mlp", token=-1, measure="log_prob", threshold=-1)
    bare = replace(found, settings={})
    assert bare.summary()["verdict"] == found.verdict and bare.to_frame().equals(found.to_frame())


def test_a_number_of_several_tokens_needs_a_named_rival(model):
    with pytest.raises(rr.RelrecallError, match="Name one with rival="):
        rr.trace(model, **PROMPT | {"target": "19845"}, measure="logit_diff")


def test_the_table_of_facts_keeps_only_what_was_used(model):
    facts = rr.load_facts([ROWS[0] | dict(context="Qx is far.", rival="his", aliases=["thee"])])
    unused, used = (
        set(rr.trace_facts(model, facts, kinds=[], context=each, rival=each).facts) for each in (False, True)
    )
    assert used - unused == {"context", "rival"} and "aliases" not in used


def test_the_outlined_cell_is_the_one_that_the_page_names(model):
    trace = rr.trace(model, **PROMPT | {"target": None})
    effects = torch.zeros_like(trace.restored_samples)
    effects[:, trace.subject_tokens[-1], 1], effects[:, -1, -1] = 0.2, 0.5
    planted = replace(trace, p_clean=0.5, corrupted_samples=torch.zeros(2), restored_samples=effects)
    (panel,) = next(block for block in planted.page() if isinstance(block, HeatMaps)).maps
    assert (panel.rows[panel.marked[0]], panel.marked[1]) == ("x *", 1)
    assert "at 'x' in layer 1" in repr(planted)
    assert rr.compare([planted, planted])._repr_html_().count("in layer 1: +0.2") == 2


def test_a_prompts_severed_curves_have_intervals_over_its_draws(model):
    traces = {str(sever): rr.trace(model, **PROMPT, sever=sever, token="subject") for sever in (None, "mlp")}
    (curves,) = severed_curves(traces)
    severed = curves.frame.query("trace == 'mlp'")
    reach = 12.7062 * traces["mlp"].indirect_effect_error[0]  # Student's t, for two draws
    assert_near(torch.tensor((severed["high"] - severed["effect"]).tolist()), reach, 1e-3)


def test_an_interval_of_an_effect_on_a_probability_stays_within_what_it_can_be(model):
    trace = rr.trace(model, **PROMPT, token="subject")
    traces = [replace(trace, restored_samples=trace.restored_samples + effect) for effect in (0, 0.5)]
    averages = Averages()
    averages.add("noise", Restoration("resid", 1, "subject"), traces, clusters=())  # Student's t reaches 3.2
    assert averages.maps[["low", "high"]].to_numpy().tolist() == [[-1, 1]] * model.n_layers


def test_the_first_figure_of_facts_is_their_map(model):
    assert (
        rr.trace_facts(model, FACTS, kind="resid", threshold=-1, samples=2).figure().data[0].type == "heatmap"
    )
