"""OPT-350m's shape: a projection stands between the last residual and the unembedding."""

import pytest
import torch
from conftest import HOOKED
from tiny import SIZES, adopt, assert_near, hf_logits, make_hf, make_tokenizer

import relrecall as rr
from relrecall.models.model import runner_of
from relrecall.network.running.weights import Unembedding

TEXT = "Lisbon is the capital of"
pytestmark = pytest.mark.skipif(HOOKED, reason="it depends on what TransformerLens 4 supports")


def opt(**options):
    return make_hf("opt", **SIZES, ffn_dim=48, word_embed_proj_dim=16, **options)


@torch.no_grad()
def test_the_logit_lens_goes_through_the_projection():
    hf, outputs = opt(do_layer_norm_before=False), []
    decoder, model = hf.model.decoder, adopt(hf)
    found = rr.logit_lens(model, TEXT, target=" Portugal")
    unembedding = Unembedding(runner_of(model).network)
    for layer in decoder.layers:
        layer.register_forward_hook(lambda module, args, output: outputs.append(output[0, -1]))
    hf_logits(hf, TEXT)
    expected = hf.lm_head(decoder.project_out(torch.stack(outputs)))
    assert_near(unembedding.project(torch.stack(outputs)), expected)
    token = make_tokenizer()(" Portugal").input_ids[0]
    assert_near(found.cells["probability"].tolist(), expected.softmax(-1)[:, token])


@pytest.mark.parametrize("has_final_norm", [True, False])
def test_direct_effects_are_exact_where_the_blocks_add(has_final_norm):
    hf = opt(_remove_final_layer_norm=not has_final_norm)
    logits = hf_logits(hf, TEXT)[-1]
    expected = logits[make_tokenizer()(" Portugal").input_ids[0]] - logits.mean()
    found = rr.direct_effects(adopt(hf), TEXT, target=" Portugal")
    assert found.facts["logit"].item() == pytest.approx(float(expected), rel=1e-4)
