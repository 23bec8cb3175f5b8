"""Models whose layers differ from each other: hybrids, Gemma 4 and latent attention."""

from dataclasses import replace

import pytest
import torch
from bare import Bare
from scipy import stats
from tiny import (
    DELTA_NET,
    GROUPED,
    adopt,
    assert_far,
    assert_near,
    hf_logits,
    make_hf,
    make_tokenizer,
    tiny_model,
)
from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration

import relrecall as rr
from relrecall.models.model import runner_of
from relrecall.probing.activations.capture import capture
from relrecall.tracing.restoring import dispatch

PROMPT = dict(prompt="The city of Oslo is in", subject="Oslo", bos=True)
FACTS = rr.load_facts("sample", per_relation=1)
EXAMPLES = rr.load_examples("sample", order="subject-first", per_relation=1)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("lfm2", dict(kind="attn", window=2, target="the north")),
        ("lfm2", dict(kind="head", measure="logit_diff", target=[7], rival=[9])),
        ("lfm2", dict(sever="attn", memory_budget=1e6)),
        ("qwen3_5_text", dict(kind="mlp", swap="Aslo", subject_only=True)),
        ("gemma4", dict(sever="mlp", subject_only=True)),
        ("gemma4_text", dict(kind="head")),
        ("deepseek_v3", dict(kind="head", token="subject")),
    ],
)
def test_a_batched_trace_equals_one_pass_per_cell(architecture, options, passes, monkeypatch):
    model = tiny_model(architecture).with_edits(
        rr.Steer(0, torch.linspace(-1, 1, 32), token=rr.Span("subject"))
    )
    options = PROMPT | options | dict(samples=2, noise_std=0.5, cache=False)
    plain, n_plain = rr.trace(model, **options, fast=False), len(passes)
    monkeypatch.delattr(dispatch, "trace_plainly")
    found = rr.trace(model, **options)
    assert_near(found.restored_samples, plain.restored_samples)
    assert_near(found.indirect_effect, plain.indirect_effect, 1e-3)
    assert "memory_budget" in options or len(passes) - n_plain < n_plain / 2


@pytest.mark.parametrize("architecture", ["lfm2", "gemma4", "gemma4_text", "llama4_text"])
@pytest.mark.parametrize(
    "analysis",
    [
        lambda *asked, **options: rr.knockout(*asked, **options, groups=["subject"], window=3).changes[
            "subject"
        ],
        lambda *asked, **options: rr.direct_effects(*asked, **options).source_effects,
    ],
)
def test_a_batch_of_facts_equals_each_alone(architecture, analysis):
    together, alone = (
        analysis(tiny_model(architecture), FACTS, fast=fast, cache=False) for fast in (True, False)
    )
    assert_near(together, alone, 1e-3)


def test_per_layer_embeddings_follow_a_second_prompt_and_no_noise_leaves_them_alone():
    model, ids = tiny_model("gemma4"), make_tokenizer()("<s>The city of Aslo is in").input_ids
    found = rr.trace(model, **PROMPT, target=[7], corrupted_prompt="The city of Aslo is in", token=-1)
    assert found.p_corrupted == pytest.approx(float(Bare("gemma4").logits(ids).softmax(0)[7]), rel=1e-4)
    quiet = rr.trace(model, **PROMPT, noise_std=0, samples=1, token=-1)
    assert quiet.p_corrupted == pytest.approx(quiet.p_clean, rel=1e-5)


def test_intercepting_an_argument_leaves_the_model_as_it_was():
    model = adopt(make_hf("gemma4"))
    before = runner_of(model).fingerprint
    rr.knockout(model, **PROMPT)
    rr.trace(model, **PROMPT, samples=1, token=-1)
    assert runner_of(model).fingerprint == before


@pytest.mark.parametrize("architecture", ["gptj", "lfm2"])
def test_faithfulness_blocks_tokens_in_the_attention_layers(architecture):
    model, bare = tiny_model(architecture), Bare(architecture)
    prompts = [replace(prompt, blocked=(2, 4)) for prompt in rr.extract(model, EXAMPLES[:2]).prompts]
    found = next(capture(runner_of(model), prompts, ["z"]))["z"][0, bare.attention_layers[-1]]

    def hide(module, args, kwargs):
        hidden = torch.zeros_like(kwargs["attention_mask"])
        hidden[..., [2, 4]] = -torch.inf
        hidden[..., [2, 4], [2, 4]] = 0
        return args, kwargs | {"attention_mask": kwargs["attention_mask"] + hidden}

    def last_z():
        return bare.states(prompts[0].token_ids, "head", bare.attention_layers[-1:]).popitem()[1][-1]

    assert_far(found.flatten(), last_z(), 1e-3)
    for layer in bare.attention_layers:
        bare.attention(layer).register_forward_pre_hook(hide, with_kwargs=True)
    assert_near(found.flatten(), last_z())


def test_a_hybrids_results_list_its_attention_layers_alone_and_say_so(tmp_path):
    model = tiny_model("lfm2")
    story = rr.load(rr.dissect(model, FACTS[:2], samples=1, threshold=-1).save(tmp_path))
    probe = rr.fit_probe(rr.extract(model, EXAMPLES))
    repaired = rr.repair(model, [("Oslo is in", "Oslo lies in", "Norway")], bos=True)
    for table in (story.direct_effects.heads, story.traces["head"].heads, probe.to_frame(), repaired.heads):
        assert set(table["layer"]) == {1}
    assert story.traces["head"].figure().layout.xaxis.ticktext == ("1",)
    assert not story.left_out and "covers only its attention layers (1)" in story._repr_html_()
    assert rr.check(model.with_framing(bos=True)).passed


@pytest.mark.parametrize(
    ("architecture", "call", "words"),
    [
        (
            "lfm2",
            lambda model: model.with_edits(rr.Ablate(heads=[(0, 1)])),
            r"no attention heads. Choose from \[1\]",
        ),
        (
            "lfm2",
            lambda model: model.activations("Oslo is", "pattern", layer=-1),
            "Layer 2 .* no attention heads",
        ),
        (
            "gptj",
            lambda model: model.activations("Oslo is", "scores"),
            "ignores edits to its attention scores",
        ),
        (
            "gemma4_text",
            lambda model: model.with_edits(rr.Hook("blocks.1.hook_resid_mid", torch.neg)).logits(
                "Oslo is", bos=True
            ),
            "can only be read",
        ),
    ],
)
def test_what_a_layer_lacks_is_refused(architecture, call, words):
    with pytest.raises(rr.RelrecallError, match=words):
        call(tiny_model(architecture))


def test_a_multimodal_qwen_checkpoint_loads_as_its_text_model(tmp_path):
    text = dict(GROUPED | DELTA_NET, vocab_size=1200)
    vision = dict(depth=1, hidden_size=16, num_heads=2, intermediate_size=16, out_hidden_size=32)
    hf = Qwen3_5ForConditionalGeneration(Qwen3_5Config(text_config=text, vision_config=vision)).eval()
    hf.save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    assert_near(rr.load_model(tmp_path).logits("Oslo is in"), hf_logits(hf, "Oslo is in"))


def test_a_dissection_gives_what_is_exact_and_names_the_rest(tmp_path):
    model = tiny_model("opt_350m")
    found = rr.load(rr.dissect(model, **PROMPT, target="Norway", samples=1).save(tmp_path))
    assert found.direct_effects is None and not found.traces
    assert_near(
        found.knockout.change["subject"], rr.knockout(model, **PROMPT, target="Norway").change["subject"]
    )
    assert "does not add its sublayers' outputs" in found.left_out["direct effects"]
    assert "Left out: resid trace. Tracing would not be exact" in found._repr_html_()
    with pytest.raises(rr.RelrecallError, match="window must be"):
        rr.dissect(model, **PROMPT, window=0)


def test_a_hybrids_absent_heads_do_not_count_as_agreement():
    recall = rr.extract(
        tiny_model("lfm2"), rr.load_examples("sample", order="subject-first", per_relation=2), layout="plain"
    )
    result = rr.probe_against_model(rr.fit_probe(recall, probe="ridge"), recall[:2], samples=1)
    layers = result.settings["attention_layers"]
    own, other = (result.scores[name][:, layers].flatten(1) for name in ("head_score", "direct_effect"))
    expected = sum(stats.spearmanr(*pair).statistic for pair in zip(own, other, strict=True)) / 2
    assert result.correlations["spearman"][0] == pytest.approx(expected) and set(
        result.heads["layer"]
    ) == set(layers)


@pytest.mark.parametrize(("architecture", "head"), [("lfm2", (0, 0)), ("gemma4", (1, 0))])
def test_attention_that_cannot_be_scaled_is_refused(architecture, head):
    for before_softmax in (True, False):
        with pytest.raises(rr.RelrecallError):
            tiny_model(architecture).with_edits(
                rr.ScaleAttention([head], 0, 2, before_softmax=before_softmax)
            )
