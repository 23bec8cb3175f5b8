"""Weights that may differ from those stored under a model's name leave a mark on every result."""

import pytest
import torch
from tiny import adopt, assert_near, hf_logits, make_hf
from transformers import AutoModelForCausalLM

import relrecall as rr
from relrecall.models.load import model_from_settings
from relrecall.results.phrases import describe_model, label_models

TEXT = "Lisbon is the capital of"
CHANGES = {
    "weight": lambda hf: hf.model.layers[0].mlp.down_proj.weight.data.neg_(),
    "option": lambda hf: setattr(hf.model.layers[0].self_attn, "scaling", 2.0),
    "buffer": lambda hf: hf.model.rotary_emb.inv_freq.mul_(0.3),
}


def stored(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_before_or_after_loading_leaves_the_same_mark(folder, change):
    early, late = stored(folder), stored(folder)
    model = rr.load_model(late)
    before = model.settings
    change(early)
    change(late)
    assert rr.load_model(early).settings == model.settings != before
    assert describe_model(model.settings) != describe_model(before)


def test_a_hub_model_is_marked_only_while_it_is_changed(folder, monkeypatch):
    monkeypatch.setattr("relrecall.network.loading.folders.is_local", lambda location: False)
    model = rr.load_model(folder)
    plain = {"model": folder, "dtype": "float32", "revision": None}
    assert rr.check(model).settings == plain | {"tolerance": 1e-3}
    assert model.settings == plain
    model.lens.blocks[0].mlp.W_out.data.neg_()
    assert model.settings.keys() - plain.keys() == {"weights"}
    model.lens.blocks[0].mlp.W_out.data.neg_()
    assert model.settings == plain


def test_an_edit_to_the_bridges_copy_of_a_fused_weight_leaves_a_mark():
    model = adopt(make_hf("gpt_neox"))
    before = model.settings
    model.lens.blocks[0].attn.q.original_component.weight.data.neg_()
    assert model.settings != before


def test_comparisons_tell_before_from_after():
    hf, facts = make_hf("llama"), rr.load_facts("sample", per_relation=2)
    model = adopt(hf)

    def results():
        return rr.knowledge(model, facts), rr.trace(
            model, TEXT, subject="Lisbon", target=" Portugal", samples=1
        )

    before = results()
    CHANGES["weight"](hf)
    scores, traces = zip(before, results(), strict=True)
    marks = [result.settings["weights"] for result in scores]
    assert marks[0] != marks[1]
    for labels in (rr.compare(scores).results, rr.compare(traces).similarities.index):
        assert all(mark in label for mark, label in zip(marks, labels, strict=True))


@pytest.mark.parametrize(
    ("differences", "labels"),
    [
        ([{}, {}], ["gpt2", "gpt2"]),
        ([{"model": "a/small"}, {"revision": "f" * 40}], ["small", "gpt2"]),
        ([{}, {"revision": "f" * 40}], ["gpt2", "gpt2@ffffffffff"]),
        ([{"revision": "f"}, {"revision": "f", "weights": "ab"}], ["gpt2", "gpt2, weights ab"]),
        ([{}, {"edits": [{}]}], ["gpt2", "gpt2, edited"]),
        ([{}, {"dtype": "bfloat16"}], ["gpt2, float32", "gpt2, bfloat16"]),
        ([{}, {"model": "mine/gpt2"}], ["openai/gpt2", "mine/gpt2"]),
    ],
)
def test_labels_hold_what_differs_between_models_of_one_name(differences, labels):
    shared = {"model": "openai/gpt2", "revision": None, "dtype": "float32"}
    assert label_models([shared | difference for difference in differences]) == labels


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_unchanged_model_from_memory_is_found_again_by_name(folder, dtype):
    model = rr.load_model(stored(folder).train(), dtype=dtype)
    assert torch.equal(model_from_settings(model.settings).logits(TEXT), model.logits(TEXT))


@pytest.mark.parametrize("change", ["weight", "option"])
def test_a_changed_model_is_not_replaced_by_the_stored_one(folder, change, tmp_path):
    hf = stored(folder)
    CHANGES[change](hf)
    examples = rr.load_examples("sample", per_relation=2)
    probe = rr.fit_probe(rr.extract(hf, examples))
    path = probe.save(tmp_path)
    with pytest.raises(rr.RelrecallError, match=r"in memory.*save_pretrained"):
        rr.load(path).explain(examples[0])
    assert_near(
        rr.load(path, model=hf).explain(examples[0]).head_scores, probe.explain(examples[0]).head_scores
    )


def test_other_buffers_get_a_warning_as_another_machine_may_round_them_otherwise(folder):
    hf = stored(folder)
    CHANGES["buffer"](hf)
    with pytest.warns(UserWarning, match="buffers"):
        again = model_from_settings(rr.load_model(hf).settings)
    assert_near(again.logits(TEXT), hf_logits(stored(folder), TEXT))
