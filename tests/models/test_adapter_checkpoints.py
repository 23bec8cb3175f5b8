"""Adapters in folders and on the hub. The right value comes from the bare Hugging Face or PEFT model."""

import os
import shutil

import peft
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from test_adapters import TEXT, adapted, lora
from tiny import adopt, assert_far, assert_near, hf_logits, make_hf, save_tiny
from transformers import AutoModelForCausalLM

import relrecall as rr

COMMIT = "a" * 40


@pytest.fixture
def given(folder):
    return adapted(AutoModelForCausalLM.from_pretrained(folder), lora(["q_proj", "v_proj"]))


def test_a_folder_with_full_weights_and_an_adapter_uses_its_own_weights(given, tmp_path):
    save_tiny(tmp_path, seed=1)
    given.save_pretrained(tmp_path)
    expected = hf_logits(AutoModelForCausalLM.from_pretrained(tmp_path), TEXT)
    assert_far(hf_logits(given, TEXT), expected)
    assert_far(hf_logits(make_hf("llama", seed=1), TEXT), expected)
    model = rr.load_model(tmp_path)
    assert_near(model.logits(TEXT), expected)
    assert model.settings["adapters"] == ["default"] and "base" not in model.settings


def test_weights_that_are_missing_beside_an_adapter_are_noticed(given, tmp_path):
    save_tiny(tmp_path)
    given.save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(rr.RelrecallError, match="left random"):
        rr.load_model(tmp_path)


def test_an_adapter_folder_with_a_config_but_no_weights_uses_its_base(given, folder, tmp_path):
    given.save_pretrained(tmp_path)
    shutil.copy(f"{folder}/config.json", tmp_path)
    assert_near(rr.load_model(tmp_path).logits(TEXT), hf_logits(given, TEXT))


def test_a_hub_adapter_that_ships_a_config_uses_its_base(given, folder, tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--adapter"
    given.save_pretrained(repository / "snapshots" / COMMIT)
    shutil.copy(f"{folder}/config.json", repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model = rr.load_model("someone/adapter")
    assert_near(model.logits(TEXT), hf_logits(given, TEXT))
    assert (model.settings["revision"], model.settings["base"]) == (COMMIT, os.path.basename(folder))


@pytest.mark.parametrize("renamed", ["layers.", "layers.1."])
def test_an_adapter_whose_keys_do_not_match_is_refused(given, tmp_path, renamed):
    given.save_pretrained(tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    save_file({key.replace(renamed, "blocks."): weight for key, weight in load_file(path).items()}, path)
    with pytest.raises(rr.RelrecallError, match=r"does not fit.*missing adapter keys"):
        rr.load_model(tmp_path)


@pytest.mark.filterwarnings("ignore:Setting `save_")
def test_an_adapter_with_whole_modules_and_embeddings_loads(folder, tmp_path):
    config = lora(["embed_tokens", "q_proj"], modules_to_save=["lm_head"], use_dora=True)
    given = adapted(AutoModelForCausalLM.from_pretrained(folder), config)
    given.save_pretrained(tmp_path)
    assert_near(rr.load_model(tmp_path).logits(TEXT), hf_logits(given, TEXT))


@pytest.mark.parametrize(("architecture", "norms"), [("llama", None), ("gpt2", ["ln_1", "ln_2", "ln_f"])])
def test_ln_tuning_is_analysed_from_memory_and_from_a_folder(architecture, norms, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "base", architecture))
    bare = hf_logits(base, TEXT)
    given = adapted(base, peft.LNTuningConfig(target_modules=norms))
    given.save_pretrained(tmp_path / "adapter")
    expected, model = hf_logits(given, TEXT), adopt(given)
    assert_far(expected, bare)
    assert_near(rr.load_model(tmp_path / "adapter").logits(TEXT), expected)
    assert_near(model.logits(TEXT), expected)
    assert rr.check(model).passed and torch.equal(hf_logits(given, TEXT), expected)
    with given.disable_adapter():
        assert_near(model.logits(TEXT), bare)
    given.merge_adapter()
    assert_near(model.logits(TEXT), expected)
