"""Features against plain Hugging Face hooks and autograd."""

import itertools

import numpy as np
import pytest
import torch
from conftest import HOOKED
from tiny import ARCHITECTURES, assert_near, hf_blocks, hf_part, make_hf, make_tokenizer, tiny_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import relrecall as rr
from relrecall.probing.activations import selected, store, sweep
from relrecall.probing.activations.features import FEATURES
from relrecall.probing.activations.recall import open_feature

CLOSE = dict(atol=5e-5, rtol=1e-4)
PROJECTION = ("attn.c_proj", "self_attn.o_proj", "attention.dense")
UNPROPAGATED = {"gpt_neox", "olmo2"} if HOOKED else {"gpt_neox"}
DOWN = ("mlp.c_proj", "mlp.down_proj", "mlp.dense_4h_to_h")


def examples():
    return rr.load_examples("sample", order="subject-first", per_relation=1)


def inputs_of(hf, ids):
    """What enters every submodule at the last token, and the attention patterns."""
    seen = {}
    handles = [
        m.register_forward_pre_hook(lambda m, args: seen.update({m: args[0]} if args else {}))
        for m in hf.modules()
    ]
    with torch.no_grad():
        patterns = hf(torch.tensor([ids]), output_attentions=True).attentions
    for handle in handles:
        handle.remove()
    return seen, patterns


def by_head(projection, z, n_heads):
    """Each head's contribution: the projection of z with every other head zeroed, less the bias."""
    alone = torch.block_diag(*z.view(n_heads, -1))
    return (projection(alone) - projection(torch.zeros_like(z))).detach()


@pytest.mark.parametrize(("style", "bos"), [("bytes", False), ("pieces", True)])
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_features_equal_plain_hooks(architecture, style, bos):
    hf, recall = make_hf(architecture), rr.extract(tiny_model(architecture, style, bos), examples())
    att_h, attention, mlp = (recall.features(name) for name in ("att_h", "attention", "mlp"))
    for row, prompt in enumerate(recall.prompts):  # one at a time here, batched there
        seen, _ = inputs_of(hf, prompt.token_ids)
        for layer, block in enumerate(hf_blocks(hf)):
            projection = hf_part(block, *PROJECTION)
            z = seen[projection][0, -1]
            assert_close(att_h[row, layer], by_head(projection, z, 4), **CLOSE)
            assert_close(attention[row, layer] + projection(0 * z), projection(z), **CLOSE)
            assert_close(mlp[row, layer], seen[hf_part(block, *DOWN)][0, -1], **CLOSE)


@pytest.mark.real
@pytest.mark.parametrize("name", ["gpt2", "smol"])
def test_att_h_equals_plain_hooks_on_real_models(name, request):
    model = request.getfixturevalue(name)
    hf, recall = (
        AutoModelForCausalLM.from_pretrained(model.name, dtype=torch.float32, attn_implementation="eager"),
        rr.extract(model, examples()[:3]),
    )
    seen, _ = inputs_of(hf, recall.prompts[1].token_ids)
    projections = [hf_part(block, *PROJECTION) for block in hf_blocks(hf)]
    expected = torch.stack([by_head(each, seen[each][0, -1], model.n_heads) for each in projections])
    assert (recall.features()[1] - expected).norm() / expected.norm() < 1e-5


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_the_subject_term_is_its_attention_times_its_value(architecture):
    hf, recall = make_hf(architecture), rr.extract(tiny_model(architecture), examples())
    prompt = recall.prompts[2]
    seen, patterns = inputs_of(hf, prompt.token_ids)
    for layer, block in enumerate(hf_blocks(hf)):
        attention, j = block.self_attn, prompt.subject_position
        value = attention.v_proj(seen[attention.v_proj][0, j]).view(2, -1)[[0, 0, 1, 1]]
        expected = by_head(attention.o_proj, (patterns[layer][0, :, -1, j, None] * value).flatten(), 4)
        assert_close(recall.features("att_e1_h")[2, layer], expected, **CLOSE)
        assert_close(recall.features("att_e1")[2, layer], expected.sum(0), **CLOSE)


def frozen(norm, x):
    """The norm with its scale held at its value for x."""
    if isinstance(norm, torch.nn.LayerNorm):
        return lambda y: (y - y.mean()) / (x.var(correction=0) + norm.eps).sqrt() * norm.weight + norm.bias
    gain = norm.weight + ("Gemma" in type(norm).__name__)
    return lambda y: (
        y
        * gain
        / (x.square().mean() + getattr(norm, "eps", None or getattr(norm, "variance_epsilon", 0))).sqrt()
    )


@pytest.mark.parametrize("architecture", sorted(set(ARCHITECTURES) - UNPROPAGATED))
def test_propagation_is_autograds_jacobian_vector_product(architecture):
    hf, recall = make_hf(architecture), rr.extract(tiny_model(architecture), examples())
    seen, _ = inputs_of(hf, recall.prompts[0].token_ids)
    block = hf_blocks(hf)[1]
    norms = [hf_part(block, "ln_2", "post_attention_layernorm")]
    norms += [block.pre_feedforward_layernorm] if architecture == "gemma2" else []
    down, activations = hf_part(block, *DOWN), []
    down.register_forward_pre_hook(lambda module, args: activations.append(args[0]))

    def activation(x):
        block.mlp(x)
        return activations[-1]

    def propagate(d):
        for norm in norms:
            x = seen[norm][0, -1]
            d = torch.autograd.functional.jvp(frozen(norm, x), x, d)[1]
        return torch.autograd.functional.jvp(activation, seen[block.mlp][0, -1], d)[1]

    for source, target in (("att_h", "mlp_h"), ("att_e1_h", "mlp_e1_h")):
        expected = torch.stack([propagate(d) for d in recall.features(source)[0, 1]])
        assert_close(recall.features(target)[0, 1], expected, **CLOSE)
    assert_close(recall.features("mlp_e1")[0, 1], expected.sum(0), **CLOSE)


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2"])
@pytest.mark.parametrize("name", FEATURES)
def test_chunks_and_selected_features_equal_the_whole(name, architecture, monkeypatch):
    recall = rr.extract(tiny_model(architecture), examples())
    whole, source = recall.features(name).flatten(1), open_feature(recall, name)
    monkeypatch.setattr(selected, "CHUNK_VALUES", 2000)
    monkeypatch.setattr(selected, "TILE", 4)
    monkeypatch.setattr(store, "HELD_BYTES", 0)
    projection, rows = source.projection, source.rows(np.arange(len(recall)))
    for composed, size in itertools.product((False, True), (40, 300, 10**6)):
        swept = torch.full_like(whole, torch.nan)
        for layer in range(3):
            for chunk in sweep.layer_chunks(projection, rows.layer(layer), layer, size, composed=composed):
                swept[:, chunk.features()] = chunk.values.transpose(0, 1)
        assert_near(swept, whole, 1e-5)
    for some in (torch.arange(1, projection.size, 3), torch.tensor([2, projection.size - 1])):
        assert_near(selected.selected_features(projection, some).values(rows), whole[:, some], 1e-5)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [("llama", {}), ("mistral", {"sliding_window": 5}), ("gemma2", {"sliding_window": 5})],
)
def test_a_batch_equals_one_at_a_time_under_left_padding(architecture, changes):
    model = rr.load_model(
        make_hf(architecture, **changes), tokenizer=make_tokenizer(padding_side="left", pad_token="</s>")
    )
    together = rr.extract(model, examples())
    assert len({len(prompt.token_ids) for prompt in together.prompts}) > 1
    for name in ("att_h", "mlp_e1_h"):
        alone = torch.cat([rr.extract(model, [example]).features(name) for example in examples()])
        assert_close(together.features(name), alone, **CLOSE)


def test_the_prefix_runs_once_and_nothing_after_the_recall_position(model, passes):
    recall = rr.extract(model, examples(), cache=False)
    (prefix,), batch = passes
    assert len(prefix) > 15 and len(prefix) + batch.shape[1] == max(len(p.token_ids) for p in recall.prompts)


def test_what_is_not_exact_or_not_kept_is_refused(model, recall):
    for architecture in UNPROPAGATED:
        with pytest.raises(rr.RelrecallError, match="parallel blocks"):
            rr.extract(tiny_model(architecture), examples()).features("mlp_h")
    with pytest.raises(rr.RelrecallError, match="subject-first"):
        recall.features("att_e1")
    hooked = model.with_edits(rr.Hook("blocks.0.hook_resid_pre", torch.neg))
    with pytest.raises(rr.RelrecallError, match="not extracted"):
        rr.extract(hooked, examples(), features=["att_h"]).features("mlp")


def test_rows_subset(recall):
    whole = recall.features()
    for rows in (slice(3, 9), [7, 2], torch.arange(len(recall)) % 50 == 0):
        assert_close(recall[rows].features(), whole[rows])
    assert recall[7].examples[0] == recall.examples[7]
