"""Where precision or an attention window would make a number wrong."""

import pytest
import torch
from tiny import adopt, make_hf

import relrecall as rr

PROMPT = dict(prompt="The city of Oslo is in", subject="Oslo")
FACTS = [rr.Fact("Oslo", "Norway", "r", PROMPT["prompt"])]


@pytest.mark.parametrize(
    "analysis", [rr.knockout, rr.logit_lens, rr.direct_effects, rr.knowledge, rr.diagnose, rr.evaluate_lre]
)
def test_half_precision_is_flagged_unless_it_computes_in_float32(analysis, recwarn):
    analysis(adopt(make_hf("llama").bfloat16()), FACTS)
    assert not recwarn.list
    with pytest.warns(UserWarning, match="In bfloat16, .* compute_dtype"):
        analysis(adopt(make_hf("llama"), compute_dtype="bfloat16"), FACTS)


def test_a_tie_counts_against_a_rank():
    hf = make_hf("llama")
    top = int(adopt(hf).logits(PROMPT["prompt"], last=True, bos=True).argmax())
    with torch.no_grad():
        hf.lm_head.weight[top - 1] = hf.lm_head.weight[top] = 2 * hf.lm_head.weight[top]
    (fact,) = rr.logit_lens(adopt(hf), **PROMPT, target=[top]).facts.itertuples()
    assert fact.rank == 2 and fact.first_layer != fact.first_layer


def test_a_whole_sliding_window_cannot_be_blocked():
    model = adopt(make_hf("mistral", sliding_window=3))
    with pytest.raises(rr.RelrecallError, match="nothing to attend to"):
        rr.knockout(model, PROMPT["prompt"], groups={"window": [-3, -2, -1]})
    changes = rr.knockout(model, PROMPT["prompt"], groups={"near": [-2, -1], "beyond": [0]}).change
    assert changes["near"].abs().min() > 1e-3 > changes["beyond"].abs().max()
