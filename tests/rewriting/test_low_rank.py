"""A low-rank edit against the same change made in the bare model's weights."""

import copy
import json
import zipfile

import pytest
import torch
from conftest import HOOKED
from tiny import adopt, assert_far, assert_near, hf_blocks, hf_logits, hf_part, make_hf, save_tiny, tiny_model
from transformers import AutoModelForCausalLM

import relrecall as rr

TEXT = "The Tay Bridge is in"
ASKED = dict(prompt=TEXT, subject="Tay Bridge", target="Scotland")


def matrix_of(hf, layer):
    names = ("mlp.down_proj", "mlp.c_proj", "mlp.dense_4h_to_h", "fc2")
    return hf_part(hf_blocks(hf)[layer], *names)


def changed(hf, layer=1, rank=2):
    """An edit, and a copy of the model with that change in its weights."""
    hf, generator = copy.deepcopy(hf), torch.Generator().manual_seed(1)
    module = matrix_of(hf, layer)
    weight = module.weight.data.T if isinstance(module, torch.nn.Linear) else module.weight.data
    reads, writes = (0.4 * torch.randn(rank, width, generator=generator) for width in weight.shape)
    weight += reads.T @ writes
    return rr.AddLowRank(layer, reads, writes), hf


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "olmo2", "phi3", "granite", "bloom", "opt"])
def test_it_is_a_change_of_the_weights_and_is_saved_as_one(architecture, tmp_path):
    if HOOKED and architecture in ("granite", "bloom", "opt"):
        pytest.skip("only the support table's tests run these under TransformerLens 3.9")
    hf = make_hf(architecture)
    before, (edit, expected) = hf_logits(hf, TEXT), changed(hf)
    edited = adopt(hf).with_edits(edit)
    assert_near(edited.logits(TEXT), hf_logits(expected, TEXT))
    assert_far(edited.logits(TEXT), before)
    saved = edited.save_pretrained(tmp_path / "edited")
    loaded = AutoModelForCausalLM.from_pretrained(saved, attn_implementation="eager")
    assert_near(hf_logits(loaded, TEXT), hf_logits(expected, TEXT))
    assert torch.equal(hf_logits(hf, TEXT), before)


def test_analyses_see_it_as_they_see_the_weights(model):
    edit, hf = changed(make_hf("llama"))
    edited, oracle = model.with_edits(edit), adopt(hf)
    # Those at the matrix's own input and output must act on their sides of it.
    variants = {
        site: rr.Replace(site, 1, torch.ones(width), token="subject") for site, width in SIDES.items()
    }
    for found in (
        lambda each: rr.trace(each, **ASKED, kind="mlp", samples=2, threshold=-1).indirect_effect,
        lambda each: rr.direct_effects(each, TEXT, target="Scotland").mlp_effects,
        lambda each: rr.ask(each, **ASKED).score(variants).changes["target"],
        lambda each: rr.ask(each, **ASKED).gradient("activation", token="subject"),
        lambda each: each.with_edits(rr.Ablate(neurons=[(1, n) for n in range(24)])).logits(TEXT),
    ):
        assert_near(found(edited), found(oracle), 2e-3)
    assert edited.generate(TEXT, 4) == oracle.generate(TEXT, 4)


SIDES = {"activation": 48, "down": 32, "resid_pre": 32}


def test_it_is_a_variant_and_can_be_learnt(model):
    (edit, hf), questions = changed(make_hf("llama")), rr.ask(model, **ASKED)
    expected = rr.ask(adopt(hf), **ASKED).log_probability() - questions.log_probability()
    assert_near(questions.score(edit).changes["target"][:, 0].float(), expected)
    writes = edit.writes.clone().requires_grad_()
    questions.log_probability(rr.AddLowRank(1, edit.reads, writes)).backward()
    step = 1e-2 * writes.grad / writes.grad.norm()
    up, down = (
        questions.log_probability(rr.AddLowRank(1, edit.reads, edit.writes + s)) for s in (step, -step)
    )
    assert float(up - down) / 2e-2 == pytest.approx(float(writes.grad.norm()), rel=0.02)


def test_a_result_names_it_briefly_and_saves_it_whole_and_once(model, tmp_path, cache):
    edit, _ = changed(make_hf("llama"), rank=30)
    other = rr.AddLowRank(1, edit.reads, -edit.writes)
    results = [rr.ask(model.with_edits(each), **ASKED).score() for each in (edit, edit, other)]
    assert len(json.dumps(results[0].settings["edits"])) < 200
    assert len({each.to_frame()["log_probability"][0] for each in results}) == 2  # the cache tells them apart
    (loaded,) = rr.load(results[0].save(tmp_path / "one.zip")).edits
    assert loaded == edit != other and torch.equal(loaded.reads, edit.reads)
    with zipfile.ZipFile(rr.compare(results[:2] * 3).save(tmp_path / "many.zip")) as archive:
        assert archive.getinfo("arrays.safetensors").file_size < 1.5 * 4 * 30 * (48 + 32)


def test_half_precision_files_are_saved_without_rounding_the_change(tmp_path):
    edit, _ = changed(make_hf("llama"))
    edited = rr.load_model(save_tiny(tmp_path / "base"), dtype="bfloat16").with_edits(edit)
    saved = edited.save_pretrained(tmp_path / "edited")
    assert_near(hf_logits(AutoModelForCausalLM.from_pretrained(saved), TEXT), edited.logits(TEXT))
    assert_near(rr.load_model(saved).logits(TEXT), edited.logits(TEXT))


def test_what_cannot_be_made_or_saved_is_refused(model, folder, tmp_path):
    with pytest.raises(rr.RelrecallError, match="48 by 32"):
        model.with_edits(rr.AddLowRank(0, torch.ones(32), torch.ones(48)))
    with pytest.raises(rr.RelrecallError, match="rank, d_mlp"):
        rr.AddLowRank(0, torch.ones(2, 48), torch.ones(3, 32))
    with pytest.raises(rr.RelrecallError, match="mixture of experts"):
        tiny_model("mixtral").with_edits(rr.AddLowRank(0, torch.ones(48), torch.ones(32)))
    with pytest.raises(rr.RelrecallError, match="changes states"):
        model.with_edits(rr.Ablate(mlps=[0])).save_pretrained(tmp_path / "new")
    with pytest.raises(rr.RelrecallError, match="not an empty folder"):
        model.save_pretrained(folder)
    through_lens = rr.load_model(folder)
    through_lens.lens.W_E.data[-1] += 1  # which no sample of text would show
    with pytest.raises(rr.RelrecallError, match="through TransformerLens"):
        through_lens.save_pretrained(tmp_path / "new")
    assert not list(tmp_path.iterdir())
