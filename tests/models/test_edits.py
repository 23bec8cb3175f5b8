"""An edited model is a model. The right values come from changed weights, or from torch's own hooks."""

import numpy as np
import pytest
import torch
from conftest import HOOKED
from every_result import every_result
from pandas.testing import assert_frame_equal
from tiny import adopt, assert_far, assert_near, hf_blocks, hf_logits, make_hf, make_tokenizer, tiny_model
from transformers import AutoModelForCausalLM

import relrecall as rr
from relrecall.tracing.restoring import dispatch
from relrecall.tracing.restoring.restoration import KINDS

TEXT = "In May Lisbon is the"
PROMPT = dict(prompt=TEXT, subject="Lisbon", samples=2)
SENTENCE = dict(text="Oslo is in Norway", subject="Oslo", object="Norway")
HEADS, VECTOR = [(0, 1), (1, 2)], torch.linspace(-2, 2, 32)


def few():
    return rr.load_examples("sample", order="subject-first", per_relation=2)


def with_zeroed_weights():
    hf = make_hf("llama")
    for layer, head in HEADS:
        hf_blocks(hf)[layer].self_attn.o_proj.weight.data.view(32, 4, 8)[:, head] = 0
    hf_blocks(hf)[1].mlp.down_proj.weight.data.zero_()
    return adopt(hf)


@pytest.fixture
def ablated(model):
    return model.with_edits(rr.Ablate(heads=HEADS, mlps=[1]))


@pytest.mark.parametrize("kind", KINDS)
def test_an_ablated_trace_is_fast_and_equals_zeroed_weights(ablated, kind, monkeypatch):
    expected = rr.trace(with_zeroed_weights(), **PROMPT, kind=kind, fast=False)
    monkeypatch.delattr(dispatch, "trace_plainly")
    assert_near(
        rr.trace(ablated, **PROMPT, kind=kind, cache=False).restored_samples, expected.restored_samples
    )


def test_gpt2_with_two_heads_ablated_equals_a_plain_loop_on_zeroed_weights(gpt2):
    heads, prompt = [(9, 8), (10, 0)], dict(prompt="Tokyo is the capital of", subject="Tokyo", target="Japan")
    options = dict(samples=2, noise_std=0.4, subject_only=True, bos=False)
    found = rr.trace(gpt2.with_edits(rr.Ablate(heads=heads)), **prompt, **options)
    hf = AutoModelForCausalLM.from_pretrained(gpt2.name).requires_grad_(False)
    for layer, head in heads:
        hf.transformer.h[layer].attn.c_proj.weight[64 * head : 64 * (head + 1)] = 0
    ids = torch.tensor([gpt2.tokenizer.encode(prompt["prompt"], bos=False).ids] * 3)
    inputs, n_subject = hf.transformer.wte(ids), found.subject_range[1]
    inputs[1:, :n_subject] += 0.4 * torch.from_numpy(np.random.RandomState(1).randn(2, n_subject, 768))

    def restored(token, block):
        def put_back(module, args, state):
            state[1:, token] = state[0, token]

        with block.register_forward_hook(put_back):
            return (
                hf(inputs_embeds=inputs, logits_to_keep=1)
                .logits[1:, 0]
                .softmax(-1)[:, found.target_ids[0]]
                .mean()
            )

    expected = torch.tensor(
        [[restored(token, block) for block in hf.transformer.h] for token in range(n_subject)]
    )
    assert_near(found.p_restored, expected, 1e-3)
    assert_far(rr.trace(gpt2, **prompt, **options).p_restored, expected, 0.1)


@pytest.mark.parametrize("feature", ["att_h", "att_e1_h", "mlp_h"])
def test_ablated_features_and_attributions_equal_zeroed_weights(ablated, feature):
    recalls = [rr.extract(model, few()) for model in (ablated, with_zeroed_weights())]
    assert_near(*(recall.features(feature) for recall in recalls))
    found, expected = (
        rr.fit_probe(recall, feature=feature, probe="ridge", n_features=10**6).explain(**SENTENCE)
        for recall in recalls
    )
    for name in ("head_scores", "token_scores", "gxa"):
        assert_near(getattr(found, name), getattr(expected, name), 1e-3)


def test_a_mean_leaves_out_and_spares_the_first_token(model):
    hf, texts, z, outputs = make_hf("llama"), ["Oslo is in Norway", "Lima"], [], []
    projection, mlp = hf_blocks(hf)[1].self_attn.o_proj, hf_blocks(hf)[0].mlp
    with (
        projection.register_forward_pre_hook(lambda module, args: z.append(args[0][0, 1:])),
        mlp.register_forward_hook(lambda module, args, output: outputs.append(output[0, 1:])),
    ):
        for text in texts:
            hf_logits(hf, text)

    def fill_head(module, args):
        args[0][:, 1:, 16:24] = torch.cat(z).mean(0)[16:24]

    def fill_mlp(module, args, output):
        output[:, 1:] = torch.cat(outputs).mean(0)

    projection.register_forward_pre_hook(fill_head)
    mlp.register_forward_hook(fill_mlp)
    edited = model.with_edits(rr.Ablate(heads=[(1, 2)], mlps=[0], mean_over=texts))
    assert_near(edited.logits(TEXT), hf_logits(hf, TEXT))


def test_a_mean_of_gpt2s_third_mlp_leaves_its_answers(gpt2):
    """With the attention sink in the mean, they fell to a hundredth of their probability."""
    cities = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Spain": "Madrid"}
    facts = [rr.Fact(land, city, "capital", f"{land} has its capital in") for land, city in cities.items()]
    questions = rr.ask(gpt2, facts)
    ablated = questions.log_probability(rr.Ablate(mlps=[2], mean_over=facts, token=-1))
    assert ablated.exp().mean() > 0.8 * questions.log_probability().exp().mean()
    named = gpt2.with_edits(rr.Ablate(mlps=[2], mean_over=facts, token=0))
    sink, replaced = (each.activations("France", "mlp", layer=2)[0].norm() for each in (gpt2, named))
    assert sink > 2000 and replaced < 20


def test_edits_at_one_place_act_in_order_and_leave_the_original(model):
    hf, before = make_hf("llama"), model.logits(TEXT)
    steer, double = (
        rr.Steer(1, VECTOR, scale=0.5),
        rr.Hook("blocks.1.hook_resid_post", lambda state: 2 * state),
    )
    for edited, change in (
        (model.with_edits(steer, steer), lambda x: x + VECTOR),
        (model.with_edits(steer, double), lambda x: 2 * x + VECTOR),
        (model.with_edits(double).with_edits(steer), lambda x: 2 * x + VECTOR / 2),
    ):
        with hf_blocks(hf)[1].register_forward_hook(lambda module, args, state, change=change: change(state)):
            assert_near(edited.logits(TEXT), hf_logits(hf, TEXT))
        assert edited.lens is model.lens
    assert torch.equal(model.logits(TEXT), before) and model.edits == ()


@pytest.mark.parametrize("kind", KINDS)
def test_an_edit_composes_with_the_patches_of_a_trace(kind):
    """A constant added to a block's output is a larger bias in its MLP."""
    hf = make_hf("gpt2")
    for block in hf_blocks(hf):
        block.mlp.c_proj.bias.data += VECTOR
    expected = rr.trace(adopt(hf), **PROMPT, kind=kind, window=None if kind == "resid" else 2)
    steers = [rr.Steer(layer, VECTOR) for layer in range(3)]
    hooks = [
        rr.Hook(f"blocks.{layer}.hook_mlp_out", lambda output, hook: output + VECTOR) for layer in range(3)
    ]
    for edits in (steers, hooks):
        found = rr.trace(tiny_model("gpt2").with_edits(*edits), **PROMPT, kind=kind, window=expected.window)
        assert_near(found.restored_samples, expected.restored_samples)


def test_a_hook_sees_whole_prompts_and_nothing_is_cached(model, cache):
    lengths = set()
    watched = model.with_edits(
        rr.Hook("blocks.1.attn.hook_pattern", lambda pattern: lengths.add(pattern.shape[2:]))
    )
    recall = rr.extract(watched, few())
    assert lengths == {(len(prompt.token_ids),) * 2 for prompt in recall.prompts}
    lengths.clear()
    rr.trace_facts(watched, [dict(prompt=TEXT, subject="Lisbon", object="the")], threshold=-1)
    assert lengths == {(len(model.tokenizer.encode(TEXT, bos=True).ids),) * 2} and not cache.exists()
    assert_near(recall.features(), rr.extract(model, few()).features())


@pytest.mark.parametrize("probe", ["adam", "ridge"])
def test_attributions_stay_exact_under_a_hook_that_removes_attention(model, probe):
    def knock_out(pattern):
        pattern[:, :2, :, 3:] = 0
        pattern[:, 3] = 0

    edited = model.with_edits(rr.Hook("blocks.1.attn.hook_pattern", knock_out))
    why = rr.fit_probe(rr.extract(model, few()), probe=probe).with_model(edited).explain(**SENTENCE)
    assert_near(why.token_scores.sum(1), why.head_scores.sum(1), 1e-3)
    assert (
        why.contrast == pytest.approx(float(why.head_scores.sum()), rel=1e-3) and not why.pattern[1, 3].any()
    )


def test_what_an_edit_makes_inexact_is_refused(model):
    probe = rr.fit_probe(rr.extract(model, few()))

    def on_long_prompts_only(z):
        return 2 * z if z.shape[1] > 20 else z

    for edit in (
        rr.Ablate(heads=HEADS, mean_over=[TEXT]),
        rr.Hook("blocks.1.attn.hook_z", on_long_prompts_only),
    ):
        edited = model.with_edits(edit)
        assert len(probe.with_model(edited).predict([SENTENCE]).predictions) == 1
        with pytest.raises(rr.RelrecallError, match="TokenScore would not be exact with the edits"):
            probe.with_model(edited).explain(**SENTENCE)
        with pytest.raises(rr.RelrecallError, match="att_e1 would not be exact with the edits"):
            rr.extract(edited, few()).features("att_e1")
    with pytest.raises(rr.RelrecallError, match="mlp_h would not be exact with the edits"):
        rr.extract(model.with_edits(rr.Hook("blocks.1.hook_resid_mid", torch.tanh)), few()).features("mlp_h")


def test_declared_edits_enter_the_cache_keys(model, cache, passes):
    edits = [
        [],
        [rr.Steer(0, VECTOR)],
        [rr.Steer(0, VECTOR.flip(0))],
        [rr.Ablate(heads=HEADS)],
        [rr.Ablate(mlps=[0])],
    ]

    def numbers(edited, **options):
        facts = rr.trace_facts(
            edited, rr.load_facts("sample", per_relation=1), kinds=[], noise_std=1, **options
        )
        return rr.extract(edited, few(), features=["att_h"], **options).features(), facts.facts

    for edited in (model.with_edits(*some) for some in edits):
        found, expected = numbers(edited), numbers(edited, cache=False)
        assert_near(found[0], expected[0])
        assert_frame_equal(found[1], expected[1])
        passes.clear()
        numbers(model.with_edits(*edited.edits))
        assert not passes


def test_a_probe_reads_any_edited_form_of_its_model(model, ablated):
    probe, recall = rr.fit_probe(rr.extract(model, few()), probe="ridge"), rr.extract(ablated, [SENTENCE])
    logits = probe.weight @ (recall.features().flatten()[probe.index] - probe.centre) + probe.bias
    why = probe.with_model(ablated).explain(**SENTENCE)
    assert_near(probe.predict(recall).probabilities.iloc[0].to_numpy().copy(), logits.softmax(0))
    assert_near(list(why.probabilities.values()), logits.softmax(0))
    assert why.edits == ablated.edits and probe.edits == ()
    assert_near(why.token_scores.sum(1), why.head_scores.sum(1), 1e-3)


def test_a_saved_result_restores_its_declared_edits(folder, tmp_path):
    model = rr.load_model(folder)
    edited = model.with_edits(rr.Steer(0, VECTOR, 0.3), rr.Ablate(mlps=[1], mean_over=few()))
    probe = rr.fit_probe(rr.extract(edited, few()))
    expected, path = probe.explain(**SENTENCE).token_scores, probe.save(tmp_path)
    for loaded in (rr.load(path), rr.load(path, model=model), rr.load(path, model=edited)):
        assert loaded.edits == edited.edits
        assert_near(loaded.explain(**SENTENCE).token_scores, expected)
    assert_far(rr.load(path).with_model(model).explain(**SENTENCE).token_scores, expected)

    hooked = model.with_edits(rr.Hook("blocks.0.hook_resid_post", torch.tanh))
    path = rr.fit_probe(rr.extract(hooked, few())).save(tmp_path)
    with pytest.raises(rr.RelrecallError, match="functions are not saved"):
        rr.load(path).explain(**SENTENCE)
    assert rr.load(path, model=hooked).explain(**SENTENCE).contrast > 0


@pytest.mark.parametrize(
    "edit",
    [
        rr.Ablate(heads=HEADS),
        pytest.param(rr.Steer(0, VECTOR), marks=pytest.mark.slow),
        pytest.param(rr.Hook("blocks.0.hook_resid_post", torch.tanh), marks=pytest.mark.slow),
    ],
)
def test_every_analysis_takes_an_edited_model_and_records_the_edit(model, results, edit):
    for name, result in every_result(model.with_edits(edit)).items():
        if name in ("LREScores", "Conflict"):  # it is of a model that knows its facts
            continue
        if name == "KnowledgeComparison":  # its models differ, and each keeps its own edits
            assert all(own.settings["edits"][0] == edit.to_settings() for own in result.results.values())
            continue
        if name == "Paired":  # the second of its models has one more
            continue
        assert result.settings.get("before", result.settings)["edits"] == [edit.to_settings()], name


def test_ablate_heads_takes_heads_of_the_users_choice(model):
    recall = rr.extract(model, few())
    ranked = rr.ablate_heads(rr.fit_probe(recall), recall, counts=[1, 3])
    by_relation = {name: rows[["layer", "head"]] for name, rows in ranked.heads.groupby("relation")}
    listed = rr.ablate_heads(None, recall, heads=by_relation, counts=[1, 3]).heads
    assert_frame_equal(listed.drop(columns="head_score"), ranked.heads.drop(columns="head_score"))
    given = rr.ablate_heads(None, recall, heads=[(2, 3), (0, 0), (1, 1)])
    assert given.settings["counts"] == [1, 2, 3]
    assert set(map(tuple, given.heads.query("rank == 1")[["layer", "head"]].to_numpy())) == {(2, 3)}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda: rr.Ablate(), "names nothing"),
        (lambda: rr.Ablate(heads=[(3, 0)]), "no layer 3"),
        (lambda: rr.Ablate(heads=[(0, 4)]), "no head 4"),
        (lambda: rr.Ablate(heads=[1, 2, 3]), "pairs"),
        (lambda: rr.Ablate(mlps=[0], mean_over=[]), "one or more texts"),
        (lambda: rr.Steer(0, [1.0, 2.0]), r"must be \[32\]"),
        (lambda: rr.Steer(0, VECTOR / 0), "finite"),
        (lambda: rr.Hook("blocks.0.hook_resid_pots", torch.tanh), "blocks.0.hook_resid_post"),
        (lambda: rr.Hook("blocks.0.hook_resid_post", torch.sum), "must return None or"),
        (lambda: ("blocks.0.hook_resid_post", torch.tanh), "is no edit"),
    ],
)
def test_a_bad_edit_names_its_fault(model, edit, message):
    with pytest.raises(rr.RelrecallError, match=message):
        model.with_edits(edit()).logits(TEXT)


def test_a_module_serves_as_a_hook(model):
    as_module, as_function = (
        model.with_edits(rr.Hook("blocks.1.hook_resid_post", fn)) for fn in (torch.nn.Tanh(), torch.tanh)
    )
    assert torch.equal(as_module.logits(TEXT), as_function.logits(TEXT))


def test_a_foreign_hook_points_to_with_edits():
    model = rr.load_model(make_hf("llama"), tokenizer=make_tokenizer())
    model.lens.add_hook("blocks.0.hook_resid_pre", lambda state, hook: 2 * state)
    with pytest.raises(rr.RelrecallError, match="with_edits"):
        model.logits(TEXT)


@pytest.mark.filterwarnings("ignore:A forward hook edited")
@pytest.mark.skipif(HOOKED, reason="the bridge of 3.9 has other hook points")
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_a_hook_at_any_point_acts_or_says_why_not(architecture):
    model, acting = tiny_model(architecture), set()
    before = model.logits(TEXT)
    for name in [name for name in model.lens.hook_dict if not name.startswith(("blocks.0", "blocks.2"))]:
        try:
            found = model.with_edits(rr.Hook(name, lambda state: state.roll(1, -1) * 2)).logits(TEXT)
        except rr.RelrecallError:
            continue
        assert not torch.equal(found, before), name
        acting.add(name.removeprefix("blocks.1."))
    usual = {
        "hook_embed",
        "attn.hook_q",
        "attn.hook_attn_scores",
        "attn.hook_pattern",
        "mlp.hook_post",
        "hook_attn_out",
    }
    assert acting >= usual and torch.equal(model.logits(TEXT), before)
