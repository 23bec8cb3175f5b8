import pytest
import torch
from conftest import needs_data
from tiny import hf_blocks, make_hf, make_tokenizer, save_tiny, tiny_model
from torch.testing import assert_close

import relrecall as rr
from relrecall.probing.activations.features import FEATURES
from relrecall.probing.fitting.method import PROBES

SENTENCE = dict(text="Łódź lies on the Ner.", subject="Łódź", object="Ner")
CLOSE = dict(atol=2e-4, rtol=1e-3)


def fitted(model, **options):
    support = rr.extract(model, rr.load_examples("sample", order="subject-first", per_relation=3))
    return support, rr.fit_probe(support, n_features=25, **options)


def contrast_terms(probe, x):
    """dW * (x - centre), from the saved weights and the formula alone."""
    x = x.flatten()[probe.index] - probe.centre
    logits = probe.weight @ x + probe.bias
    others = torch.arange(len(logits)) != logits.argmax()
    return (probe.weight[logits.argmax()] - logits[others].softmax(0) @ probe.weight[others]) * x


@pytest.mark.parametrize(
    ("architecture", "feature", "kind"),
    [
        (name, *choice)
        for name in ("llama", "gemma2")
        for choice in (("att_h", "adam"), ("att_h", "focus"), ("z", "dense"))
    ]
    + [("gpt2", feature, kind) for feature in list(FEATURES)[:-1] for kind in PROBES]
    + [("qwen3", feature, kind) for feature in list(FEATURES)[1:-1] for kind in ("adam", "ridge", "dense")],
)
def test_head_and_token_scores_sum_to_the_contrast(architecture, feature, kind):
    model = tiny_model(architecture)
    _, probe = fitted(model, feature=feature, probe=kind)
    why, x = probe.explain(**SENTENCE, gxa=False), rr.extract(model, [SENTENCE]).features(feature)[0]
    terms = torch.zeros(x.numel()).index_copy(0, probe.index, contrast_terms(probe, x)).view(x.shape)
    assert why.contrast == pytest.approx(float(terms.sum()), rel=1e-3)
    assert_close(why.token_scores.sum(1), terms.flatten(1).sum(1), **CLOSE)
    assert_close(why.head_scores if x.ndim == 3 else why.head_scores.sum(1), terms.sum(-1), **CLOSE)


@pytest.mark.parametrize("kind", ["adam", "ridge"])
def test_token_scores_equal_the_full_token_by_head_tensor(kind):
    model, hf = tiny_model("qwen3"), make_hf("qwen3")
    support, probe = fitted(model, probe=kind)
    recall, why, values = rr.extract(model, [SENTENCE]), probe.explain(**SENTENCE), []
    for block in hf_blocks(hf):
        block.self_attn.v_proj.register_forward_hook(
            lambda module, args, v: values.append(v[0].view(-1, 2, 16))
        )
    patterns = torch.cat(hf(torch.tensor([recall.prompts[0].token_ids]), output_attentions=True).attentions)[
        :, :, -1
    ]
    W_O = torch.stack([block.self_attn.o_proj.weight.view(32, 4, 16) for block in hf_blocks(hf)])
    written = torch.einsum("ljhd,lmhd->jlhm", torch.stack(values)[:, :, [0, 0, 1, 1]], W_O)
    written = written - (kind == "ridge") * support.features().mean(0)
    x = recall.features()[0]
    direction = torch.zeros(x.numel()).index_copy(
        0, probe.index, contrast_terms(probe, x) / (x.flatten()[probe.index] - probe.centre)
    )
    assert_close(
        why.token_scores,
        torch.einsum("lhj,jlhm,lhm->lj", patterns, written, direction.view(x.shape)),
        **CLOSE,
    )
    assert_close(why.attention, patterns.mean(1), **CLOSE)


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2"])
def test_gxa_equals_plain_autograd(architecture):
    model, hf, states = tiny_model(architecture), make_hf(architecture), []
    why, (prompt,) = fitted(model)[1].explain(**SENTENCE), rr.extract(model, [SENTENCE]).prompts
    for block in hf_blocks(hf):
        block.register_forward_hook(lambda module, args, state: states.append(state))
    gradients = torch.autograd.grad(
        hf(torch.tensor([prompt.token_ids])).logits[0, -1, prompt.object_ids[0]], states
    )
    expected = (torch.cat(gradients) * torch.cat(states)).norm(dim=-1)
    assert_close(why.gxa, expected, **CLOSE)
    assert list(why.top_tokens()["gxa"]) == pytest.approx(expected.amax(1).tolist(), rel=1e-3)


def test_the_mlp_feature_predicts_but_is_not_explained(model):
    _, probe = fitted(model, feature="mlp")
    assert len(probe.predict([SENTENCE]).predictions) == 1
    with pytest.raises(rr.RelrecallError, match="not a sum over heads"):
        probe.explain(**SENTENCE)


def test_a_saved_probe_finds_its_model_and_refuses_another(folder, tmp_path):
    _, probe = fitted(rr.load_model(folder), probe="ridge")
    path = probe.save(tmp_path / "probe.zip")
    assert_close(rr.load(path).explain(**SENTENCE).token_scores, probe.explain(**SENTENCE).token_scores)
    retemplated = rr.load_model(make_hf("llama"), tokenizer=make_tokenizer(chat=None))
    for other in (save_tiny(tmp_path / "other", seed=1), tiny_model("gpt2"), retemplated):
        with pytest.raises(rr.RelrecallError, match="not the ones it saw"):
            rr.load(path, model=other)


def test_predictions_equal_explanations_and_can_abstain(model):
    support, probe = fitted(model, probe="ridge")
    examples = rr.load_examples("sample", per_relation=2)
    result = probe.predict(examples, explain=True)
    table = result.predictions
    assert [why.prediction for why in result.explanations] == list(table["prediction"])
    assert_close(result.explanations[5].token_scores, probe.explain(examples[5]).token_scores, **CLOSE)
    limit = float(table["probability"].median())
    assert list(probe.predict(examples, abstain=limit).predictions["prediction"].isna()) == list(
        table["probability"] < limit
    )
    assert probe.predict(support).accuracy == 1


def test_abstaining_is_right_only_on_unknown_relations(model):
    _, probe = fitted(model, probe="ridge")
    rows = [SENTENCE | {"relation": name} for name in ("sport", "new", "new", "other")]
    with pytest.warns(UserWarning, match="not fitted on .'new', 'other'"):
        assert probe.predict(rows, abstain=1).accuracy == 0.75


def test_inference_mode_changes_nothing(folder):
    expected = fitted(rr.load_model(folder), feature="mlp_h")[1].explain(**SENTENCE)
    with torch.inference_mode():
        found = fitted(rr.load_model(folder), feature="mlp_h")[1].explain(**SENTENCE)
    assert_close((found.token_scores, found.gxa), (expected.token_scores, expected.gxa))


@needs_data
def test_a_real_model_tells_fewrel_relations_apart(smol):
    examples = rr.load_examples("fewrel-nyt", relations=["P413", "P40", "P509"], per_relation=10)
    recall = rr.extract(smol, examples, features=["att_h"])
    assert rr.few_shot(recall, n_way=3, n_query=5, probe="ridge", episodes=5).accuracy > 0.8
