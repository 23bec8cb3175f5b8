import gc
import json
import math
import weakref

import pytest
import torch
from conftest import HOOKED
from huggingface_hub.errors import GatedRepoError
from tiny import ARCHITECTURES, adopt, make_hf, make_tokenizer, save_tiny, tiny_model
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import relrecall as rr
from relrecall.models.load import model_from_settings
from relrecall.models.model import runner_of
from relrecall.network.loading import folders, hub, tracking
from relrecall.network.running.kernels import linear
from relrecall.network.running.passes import Pass, Resume, Shortcuts
from relrecall.network.running.weights import LayerWeights
from relrecall.questions import workers
from relrecall.runs.resources import available_memory

IDS = [[5, 60, 700, 8, 90, 11]]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_passes_check_and_equals_hugging_face(architecture):
    model = tiny_model(architecture)
    result = rr.check(model)
    assert result.passed, result
    failing = list(result.checks.loc[~result.checks["holds"], "check"])
    assert HOOKED or failing == ["the MLP reads this layer's attention"] * (architecture == "gpt_neox")
    expected = make_hf(architecture)(torch.tensor(IDS)).logits
    assert_close(
        runner_of(model).run(Pass(IDS, logits_at=[2, -1])).logits, expected[:, [2, -1]], atol=2e-5, rtol=1e-4
    )


@pytest.mark.slow
def test_smollm_passes_check(smol):
    assert rr.check(smol).passed


def test_gpt2_passes_check(gpt2):
    assert rr.check(gpt2).passed
    assert type(gpt2.lens).__name__ == ("HookedTransformer" if HOOKED else "TransformerBridge")


def test_a_broken_identity_fails_the_check_and_refuses_the_run(monkeypatch):
    monkeypatch.setattr(LayerWeights, "W_O", property(lambda self: self.stored_W_O.flip(0)))
    model = rr.load_model(make_hf("llama"), tokenizer=make_tokenizer())
    assert not rr.check(model).passed
    with pytest.raises(rr.RelrecallError, match="do not sum to the attention's output"):
        rr.extract(model, "sample").features()


def test_a_loaded_model_is_left_as_it_was_and_shares_its_weights():
    hf = make_hf("llama").train()
    modules = [type(module) for module in hf.modules()]
    model = rr.load_model(hf, tokenizer=make_tokenizer())
    assert [type(module) for module in hf.modules()] == modules and hf.training
    assert all(parameter.requires_grad for parameter in hf.parameters())
    assert model.lens.W_E.data_ptr() == hf.get_input_embeddings().weight.data_ptr()
    assert rr.load_model(hf, tokenizer=make_tokenizer(), dtype="bfloat16").dtype == "bfloat16"
    assert hf.dtype == torch.float32


@pytest.mark.filterwarnings("ignore:Hooks that were added")
def test_torch_hooks_are_refused_before_and_after_loading():
    hf = make_hf("llama")
    model = rr.load_model(hf, tokenizer=make_tokenizer())
    for own in (hf, model.lens.original_model):
        own.model.norm.register_forward_hook(lambda module, args, output: 0 * output)
    for use in (lambda: rr.load_model(hf, tokenizer=make_tokenizer()), lambda: rr.extract(model, "sample")):
        with pytest.raises(rr.RelrecallError, match="hooks of its own"):
            use()


def test_a_folder_and_a_lens_model_load_alike(folder):
    model = rr.load_model(folder)
    again = rr.load_model(model.lens)
    assert runner_of(again).tokenizer.bos == ()  # though TransformerLens makes its own tokenizer add one
    assert_close(again.logits("Oslo is in"), tiny_model().logits("Oslo is in"))


@pytest.mark.parametrize("adopted", [False, True])
def test_a_local_model_is_recorded_without_its_path(tmp_path, monkeypatch, adopted):
    home = tmp_path / "gpt2"  # the hub has this name too
    save_tiny(home)
    model = rr.load_model(AutoModelForCausalLM.from_pretrained(home) if adopted else home)
    settings = model.settings
    assert settings["model"] == model.name == "gpt2" and str(tmp_path) not in repr(settings)
    assert model_from_settings(settings).settings == settings
    assert (
        model_from_settings({"model": str(home), "dtype": "float32"}).settings == settings
    )  # as in format 1
    monkeypatch.setattr(folders, "_seen", {})  # as in another process
    with pytest.raises(rr.RelrecallError, match="model="):
        model_from_settings(settings)
    monkeypatch.chdir(tmp_path)
    assert model_from_settings(settings).settings == settings


@pytest.mark.skipif(not HOOKED, reason="HookedTransformer needs TransformerLens 3.9")
def test_a_users_hooked_transformer_is_accepted_and_processing_is_flagged():
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    sizes = dict(n_layers=2, d_model=32, d_head=8, n_ctx=256, d_vocab=1200, act_fn="gelu")
    own = rr.load_model(HookedTransformer(HookedTransformerConfig(**sizes)), tokenizer=make_tokenizer())
    assert rr.check(own).passed
    with pytest.warns(UserWarning, match="processed"):
        folded = HookedTransformer(HookedTransformerConfig(**sizes, normalization_type="LNPre"))
        rr.load_model(folded, tokenizer=make_tokenizer())


def test_processed_weights_are_flagged(folder):
    lens = rr.load_model(folder).lens
    lens.enable_compatibility_mode(disable_warnings=True)
    with pytest.warns(UserWarning, match="processed"):
        rr.load_model(lens)


def test_resuming_really_skips_the_lower_blocks(model):
    runner, calls = runner_of(model), []
    expected, states = runner.run(Pass(IDS, record=[("resid", 1)], logits_at=[-1]))
    resumed = Pass([[0] * 6], logits_at=[-1], shortcuts=Shortcuts(resume=Resume(2, states["resid", 1])))
    runner.run(resumed)  # the first such pass also learns what a block returns
    with pytest.MonkeyPatch.context() as patch:
        mlps, forward = [block.mlp for block in model.lens.blocks], type(model.lens.blocks[0].mlp).forward
        patch.setattr(
            type(mlps[0]), "forward", lambda mlp, x: calls.append(mlps.index(mlp)) or forward(mlp, x)
        )
        found = runner.run(resumed).logits
    assert calls == [2]
    assert_close(found, expected)


def test_a_resumed_pass_runs_the_last_mlp_on_the_unembedded_tokens_alone(model):
    runner, last = runner_of(model), ("mlp", model.n_layers - 1)
    expected, states = runner.run(Pass(IDS, record=[("resid", 0)], logits_at=[4, 1], mode="plain"))
    shortcuts = Shortcuts(resume=Resume(1, states["resid", 0]))
    found, states = runner.run(Pass(IDS, record=[last], logits_at=[4, 1], shortcuts=shortcuts))
    assert states[last][0].any(-1).nonzero().flatten().tolist() == [1, 4]
    assert_close(found, expected)


@pytest.mark.parametrize(
    "weight",
    [torch.randn(40, 24), torch.randn(24, 40).T, torch.randn(40, 48)[:, ::2], torch.randn(24, 120)[:, :40].T],
)
def test_the_fast_product_equals_float64(weight, monkeypatch):
    monkeypatch.setattr(
        "relrecall.network.running.kernels._is_onednn_faster", torch.backends.mkldnn.is_available
    )
    monkeypatch.setattr("relrecall.network.running.kernels.FEWEST_WEIGHTS", 0)
    x, bias = torch.randn(3, 7, 24), torch.randn(40)
    assert_close(
        linear(x, weight, bias).double(), x.double() @ weight.double().T + bias, atol=1e-5, rtol=1e-5
    )


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_encoders_are_refused(kind, tmp_path):
    AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(rr.RelrecallError, match="decoder-only"):
        rr.load_model(tmp_path)


def test_incomplete_models_are_refused(tmp_path):
    with pytest.raises(rr.RelrecallError, match="Check the name"):
        rr.load_model(tmp_path / "nothing")
    headless = AutoModel.from_config(make_hf("llama").config)
    with pytest.raises(rr.RelrecallError, match="AutoModelForCausalLM"):
        rr.load_model(headless)
    headless.save_pretrained(tmp_path / "headless")
    with pytest.raises(rr.RelrecallError, match="left random"):
        rr.load_model(tmp_path / "headless")
    make_hf("gpt2").save_pretrained(tmp_path / "bare")
    with pytest.raises(rr.RelrecallError, match="no tokenizer"):
        rr.load_model(tmp_path / "bare")


def test_a_gated_model_names_the_fix(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError("You are trying to access a gated repo.") from GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(hub, "cached_file", refuse)
    with pytest.raises(rr.RelrecallError, match="accept its licence"):
        rr.load_model("meta-llama/Llama-3.2-1B-Instruct")


def test_remote_code_is_not_run_unasked(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    )
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(rr.RelrecallError, match="trust_remote_code=True"):
        rr.load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("options", [{"device": "cuda:99"}, {"dtype": "int8"}, {"compute_dtype": "int8"}])
def test_bad_options_name_the_choices(folder, options):
    with pytest.raises(rr.RelrecallError, match=r"'cpu'|float32"):
        rr.load_model(folder, **options)


@pytest.fixture
def loaded_weights(monkeypatch):
    """Weak references to the embeddings of every model that is loaded from here on, with the collector off."""
    references, adopt_network = [], tracking.Tracker._adopt

    def noting(tracker, network):
        references.append(weakref.ref(network.bridge.W_E.untyped_storage()))
        adopt_network(tracker, network)

    monkeypatch.setattr(tracking.Tracker, "_adopt", noting)
    monkeypatch.setattr(tracking, "SMALL_MODEL_BYTES", 0)
    gc.disable()
    yield references
    gc.enable()


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_a_dropped_model_frees_its_weights_at_once(folder, is_in_memory, loaded_weights):
    model = adopt(make_hf("llama"), dtype="bfloat16") if is_in_memory else rr.load_model(folder)
    edited = model.with_edits(rr.Ablate(mlps=[0]))
    results = [rr.dissect(edited, "Oslo is in", subject="Oslo", samples=1, threshold=-1)]
    del model
    assert loaded_weights[0]() is not None
    del edited
    assert results and loaded_weights[0]() is None


def test_a_call_by_name_keeps_no_weights(folder, loaded_weights):
    results = [rr.knockout(folder, "Oslo is in", subject="Oslo"), rr.knowledge(folder, "sample")]
    assert len(results) == len(loaded_weights) and not any(weights() for weights in loaded_weights)


def test_a_worker_frees_its_model_before_it_loads_another(folder, tmp_path, loaded_weights, monkeypatch):
    runners = [runner_of(rr.load_model(each)) for each in (folder, save_tiny(tmp_path, seed=1))]
    jobs = [(workers.Recipe.of(runner), runner.settings) for runner in runners]
    del runners
    alive, load = [], workers.Recipe.load
    monkeypatch.setattr(workers, "_loaded", {})
    monkeypatch.setattr(
        workers.Recipe,
        "load",
        lambda recipe: alive.append(any(each() for each in loaded_weights)) or load(recipe),
    )
    for recipe, settings in jobs:
        workers._on_worker(lambda runner, job: runner.embed([1]).sum(), recipe, settings, None)
    assert alive == [False, False]


def test_the_memory_of_mps_leaves_out_what_the_weights_take(monkeypatch):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 24_000)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 16_000)
    assert available_memory(torch.device("mps")) == 8_000


def test_a_half_precision_checkpoint_is_widened_only_if_that_fits(tmp_path, monkeypatch):
    hf = make_hf("llama").bfloat16()
    hf.save_pretrained(tmp_path)
    wide = rr.load_model(tmp_path, tokenizer=make_tokenizer())
    monkeypatch.setattr(hub, "available_memory", lambda device: 3 * hf.num_parameters())  # 24 GB for 8B
    narrow = rr.load_model(tmp_path, tokenizer=make_tokenizer())
    assert (wide.dtype, narrow.dtype) == ("float32", "bfloat16")
    assert_close(narrow.logits("Oslo is in"), wide.logits("Oslo is in"))


def test_mps_is_never_taken_unasked(folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert rr.load_model(folder).device.type == "cpu"


def test_memory_that_runs_out_among_experts_is_not_taken_for_a_wrong_name(tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory")

    make_hf("mixtral").save_pretrained(tmp_path)
    monkeypatch.setattr(torch, "stack", fail)
    with pytest.raises(rr.RelrecallError, match="device='split'"):
        rr.load_model(tmp_path, tokenizer=make_tokenizer())


def test_float16_overflow_suggests_a_dtype():
    hf, tokenizer = make_hf("gpt2"), make_tokenizer()
    with torch.no_grad():
        hf.transformer.wpe.weight[20:] = 7e4  # beyond float16, and only in long prompts
    model = rr.load_model(hf, tokenizer=tokenizer, compute_dtype="float16")
    with pytest.raises(rr.RelrecallError, match="bfloat16"):
        rr.extract(model, "sample")
    with pytest.raises(rr.RelrecallError, match="bfloat16"):
        rr.trace(model, "Oslo is" + " very" * 30, subject="Oslo")


def test_bfloat16_accumulates_in_float32(tmp_path):
    examples = rr.load_examples("sample", per_relation=2)
    half, full = (
        rr.load_model(save_tiny(tmp_path), compute_dtype=dtype) for dtype in ("bfloat16", "float32")
    )
    recall = rr.extract(half, examples)
    found, expected = recall.features("mlp_h"), rr.extract(full, examples).features("mlp_h")
    assert found.dtype == torch.float32 and 0 < (found - expected).norm() / expected.norm() < 0.1
    why = rr.fit_probe(recall, probe="ridge").explain(examples[0])
    assert math.isclose(why.head_scores.sum(), why.contrast, rel_tol=1e-4)
    assert rr.check(half).passed
