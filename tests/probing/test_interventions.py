"""Head ablation and faithfulness."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from planted import HEAD, LAYER, stored_z
from tiny import hf_blocks, make_hf, make_tokenizer

import relrecall as rr
from relrecall.models.model import runner_of
from relrecall.probing.activations.capture import capture
from relrecall.probing.evaluation import ablation


def one_working_head():
    """A model in which only one head writes to the residual stream."""
    hf = make_hf("llama")
    with torch.no_grad():
        for layer, block in enumerate(hf_blocks(hf)):
            block.self_attn.o_proj.weight.view(32, 4, 8)[
                :, [layer != LAYER or head != HEAD for head in range(4)]
            ] = 0
    return hf, rr.load_model(hf, tokenizer=make_tokenizer())


def test_ablation_finds_the_only_working_head_and_equals_plain_hooks():
    hf, model = one_working_head()
    recall = rr.extract(model, rr.load_examples("sample", per_relation=3))
    result = rr.ablate_heads(rr.fit_probe(recall, probe="ridge"), recall, counts=[1, 4], random_sets=1)
    assert set(map(tuple, result.heads.query("rank == 1")[["layer", "head"]].to_numpy())) == {(LAYER, HEAD)}
    drops = result.examples.query("heads == 1").pivot_table("drop", "example", "ablated")
    missed = drops["random"].abs() < 1e-4
    assert 0.5 < missed.mean() < 1 and np.allclose(drops["random"][~missed], drops["top"][~missed], atol=1e-4)

    prompt, mean = recall.prompts[0], stored_z(recall).mean(0)[LAYER, HEAD]
    ids, t = torch.tensor([prompt.token_ids + prompt.object_ids]), len(prompt.token_ids) - 1

    def log_probability():
        return float(hf(ids).logits[0, t:-1].detach().log_softmax(-1).gather(1, ids[0, t + 1 :, None]).sum())

    def ablate(module, args):
        args[0].view(-1, 4, 8)[t, HEAD] = mean

    before = log_probability()
    hf_blocks(hf)[LAYER].self_attn.o_proj.register_forward_pre_hook(ablate)
    assert drops["top"][0] == pytest.approx(before - log_probability(), abs=1e-4)


def test_the_matched_control_changes_the_residual_by_as_much_as_the_top_heads(model, monkeypatch):
    recall, seen, steps_of = (
        rr.extract(model, rr.load_examples("sample", per_relation=1)),
        [],
        ablation._steps,
    )
    monkeypatch.setattr(ablation, "_steps", lambda *given: seen.append(steps_of(*given)) or seen[-1])
    result = rr.ablate_heads(None, recall, heads=[(1, 0), (1, 3), (2, 1)], counts=[3], random_sets=3)
    z, steps = stored_z(recall), torch.cat(seen)[1]
    for layer, block in enumerate(hf_blocks(make_hf("llama"))):
        changes, where = steps[:, layer, :, None] * (z.mean(0) - z[1])[layer], steps[:, layer] > 0
        W_O = block.self_attn.o_proj.weight.detach().view(32, 4, 8)
        sizes = torch.einsum("vhd,mhd->vhm", changes, W_O).norm(dim=-1)
        (top,), random, matched = sizes.sort().values.split([1, 3, 3])
        torch.testing.assert_close(matched, top.expand(3, -1))
        assert torch.equal(where[1:4], where[4:]) and torch.allclose(random, matched) == (layer == 0)
    drops = result.examples.pivot_table("drop", "example", "ablated")
    assert np.allclose(drops["top - matched"], drops["top"] - drops["matched"])


def test_blocking_equals_hugging_faces_attention_mask(model, recall):
    hf, seen = make_hf("llama"), []
    prompts = [replace(recall.prompts[0], blocked=blocked) for blocked in ((40, 44), ())]
    found = next(capture(runner_of(model), prompts, ["z"]))["z"]
    hf_blocks(hf)[2].self_attn.o_proj.register_forward_pre_hook(
        lambda module, args: seen.append(args[0][:, -1])
    )
    mask = torch.ones(2, len(prompts[0].token_ids), dtype=torch.long)
    mask[0, [40, 44]] = 0
    hf(torch.tensor([prompts[0].token_ids] * 2), attention_mask=mask)
    torch.testing.assert_close(found[:, 2].flatten(1), seen[0], atol=2e-5, rtol=1e-4)


def test_faithfulness_favours_token_score_when_one_word_decides():
    hf = make_hf("llama", num_hidden_layers=1)
    with torch.no_grad():
        hf_blocks(hf)[0].self_attn.q_proj.weight.mul_(0.05)
    model = rr.load_model(hf, tokenizer=make_tokenizer())
    rows = [
        {
            "text": f"Ann {' '.join(['a'] * n + ['in'] * (8 - n))} Bo {word}",
            "subject": "Ann",
            "object": "Bo",
            "relation": word,
        }
        for word in ("the", "of")
        for n in range(8)
    ]
    probe = rr.fit_probe(rr.extract(model, rows), probe="ridge")
    result = rr.faithfulness(probe, rows, counts=[1])
    margins = result.curves.pivot_table("margin", "method", "blocked")
    assert margins[0].nunique() == 1 and margins[0].iloc[0] > 1
    assert abs(margins.loc["token_score", 1]) < 0.25 * margins.loc["token_score", 0]
    assert result.lead.set_index("method").loc["random", "low"] > 0
    assert re.search("is lower than with [^;]*a random choice", result._repr_html_())
    assert "is not clearly other than" in rr.faithfulness(probe, rows[:3], counts=[99])._repr_html_()


def test_faithfulness_never_blocks_the_first_token_of_a_plain_prompt(model):
    rows = [dict(text=f"a {word} Bo", subject="a", object="Bo", relation=word) for word in ("in", "of")]
    recall = rr.extract(model, rows, layout="plain", bos=False)
    assert {len(prompt.token_ids) for prompt in recall.prompts} == {2}  # the sink, and the recall position
    margins = rr.faithfulness(rr.fit_probe(recall, probe="ridge", scannable=False), recall).examples
    assert list(margins.groupby("example")["margin"].nunique()) == [1, 1]


def test_ablating_within_one_relation_is_warned_of(recall):
    with pytest.warns(UserWarning, match="one relation"):
        rr.ablate_heads(None, recall[recall.labels == recall.labels[0]][:3], heads=[(0, 0)])
