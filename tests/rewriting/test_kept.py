"""What a loop over `Questions` needs: whole distributions, and an unedited run that is kept."""

import pytest
import torch
from tiny import adopt, assert_near, hf_logits, make_hf

import relrecall as rr

SUBJECTS = ["Tay Bridge", "Oslo", "Ada Lovelace"]
PROMPTS = ["The Tay Bridge is in", "They say that Oslo", "Ada Lovelace was born in the city of"]


def ask(model, **options):
    return rr.ask(model, PROMPTS, subject=SUBJECTS, target=["Scotland", "is", "London town"], **options)


def test_a_distribution_is_the_bare_models(model):
    hf = make_hf("llama")
    assert_near(
        ask(model).distribution(), torch.stack([hf_logits(hf, each)[-1].log_softmax(-1) for each in PROMPTS])
    )


def test_kept_questions_and_their_slices_equal_plain_ones_and_run_no_prompt_again(model, passes):
    def loss_and_gradient(questions, layer):
        vector = torch.linspace(-1, 1, 32, requires_grad=True)
        edit = rr.Steer(layer, vector, token="subject")
        values = torch.cat([questions.log_probability(edit), questions.distribution(edit)[:, :9].flatten()])
        return values.detach(), torch.autograd.grad(values.sum(), vector)[0]

    plain = ask(model, fast=False)
    with ask(model).kept() as kept:
        loss_and_gradient(kept, 0)
        for rows, layer in (([0, 1, 2], 1), ([2, 0], 0)):
            expected = loss_and_gradient(plain[rows], layer)
            passes.clear()
            for found, wanted in zip(loss_and_gradient(kept[rows], layer), expected, strict=True):
                assert_near(found, wanted)
            assert not any((torch.as_tensor(tokens)[:, 0] == 0).any() for tokens in passes)  # no BOS is run
        assert_near(kept[1:].log_probability(answer="Peru"), plain[1:].log_probability(answer="Peru"))


def test_weights_may_change_after_the_block_and_not_within_it():
    hf = make_hf("llama")
    model = adopt(hf)
    with pytest.raises(rr.RelrecallError, match="weights changed"), ask(model).kept() as kept:
        kept.log_probability()
        hf.model.layers[0].mlp.down_proj.weight.data.mul_(3)
    assert_near(kept.log_probability(), ask(model).log_probability())
