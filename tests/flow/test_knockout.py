"""Knockout, against masks on the bare model."""

import pytest
import torch
from scipy import stats
from tiny import ARCHITECTURES, assert_near, hf_blocks, make_hf, make_tokenizer, tiny_model

import relrecall as rr

PROMPT = dict(prompt="The city of Oslo is in", subject="Oslo")
IDS = torch.tensor([make_tokenizer()(f"<s>{PROMPT['prompt']}").input_ids])
FACTS = rr.load_facts("sample", per_relation=1)
EDITS = [
    rr.Ablate(heads=[(1, 2)], mlps=[0]),
    rr.Steer(1, torch.linspace(-1, 1, 32)),
    rr.Steer(0, torch.ones(32).cumsum(0) / 9, token="Oslo"),
]


def chance(hf, token, ids=IDS):
    return float(hf(ids).logits[0, -1].detach().softmax(0)[token])


def test_knockout_equals_masking_the_bare_models_attention(model):
    result = rr.knockout(model, **PROMPT, target=[7], window=2)
    groups, length = result.settings["groups"], IDS.shape[1]
    assert sorted([0, *groups["subject"], *groups["relation"], *groups["last"]]) == list(range(length))
    assert make_tokenizer().decode(IDS[0, groups["subject"]]) == " Oslo"
    for group, tokens in groups.items():
        expected = []
        for layers in ([0], [0, 1], [1, 2]):
            hf, mask = make_hf("llama"), torch.full((length, length), -torch.inf).triu(1)
            mask[-1, tokens] = -torch.inf
            for layer in layers:
                hf_blocks(hf)[layer].self_attn.register_forward_pre_hook(
                    lambda module, args, kwargs, mask=mask: (
                        args,
                        kwargs | {"attention_mask": mask[None, None]},
                    ),
                    with_kwargs=True,
                )
            expected.append(chance(hf, 7) / chance(make_hf("llama"), 7) - 1)
        assert_near(result.change[group], expected, 1e-3)


@pytest.mark.parametrize(
    ("architecture", "edits"), [*((name, []) for name in ARCHITECTURES), ("llama", EDITS[:2])]
)
def test_packed_knockout_equals_one_pass_per_cell(architecture, edits, passes):
    model = tiny_model(architecture).with_edits(*edits)
    plain = rr.knockout(model, FACTS, fast=False, cache=False)
    assert len(passes) == len(FACTS) * (1 + 3 * model.n_layers)
    passes.clear()
    packed = rr.knockout(model, FACTS, cache=False)
    assert len(passes) < len(FACTS)
    for group, values in packed.changes.items():
        assert_near(values, plain.changes[group], 1e-3)


def test_knockout_takes_words_or_positions_and_gives_intervals_over_facts(model):
    own = rr.knockout(model, PROMPT["prompt"], groups={"name": "Oslo", "end": [-1]}).change
    standard = rr.knockout(model, **PROMPT).change
    assert_near(torch.stack([own["name"], own["end"]]), torch.stack([standard["subject"], standard["last"]]))
    result = rr.knockout(model, FACTS, average="ratios")
    values, row = result.changes["subject"][:, 0].numpy(), result.layers.iloc[0]
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert (row["low"], row["high"]) == pytest.approx((max(low, -1), high), rel=1e-4)
    assert rr.knockout(model, "Oslo is", subject="Oslo").change["relation"].isnan().all()


@pytest.mark.parametrize("fast", [True, False])
def test_every_digit_of_a_number_is_blocked(model, fast):
    result = rr.knockout(model, **PROMPT, target="7354", window=99, fast=fast, cache=False)
    target = make_tokenizer()(" 7354").input_ids
    ids, last = torch.tensor([[*IDS[0], *target[:-1]]]), result.settings["groups"]["last"][0]
    readers = list(range(last, ids.shape[1]))
    assert len(readers) > 1

    def probability(hidden):
        mask = torch.full((ids.shape[1],) * 2, -torch.inf).triu(1)
        for reader in readers:
            mask[reader, hidden(reader)] = -torch.inf
        logits = make_hf("llama")(ids, attention_mask=mask[None, None]).logits[0, -len(target) :].detach()
        return float(logits.softmax(1)[range(len(target)), target].prod())

    for group, hidden in (
        ("subject", lambda _: result.settings["groups"]["subject"]),
        ("last", lambda own: own),
    ):
        assert_near(result.change[group], [probability(hidden) / probability(lambda _: []) - 1] * 3, 1e-3)


def test_the_curve_is_the_change_in_the_mean_probability(model):
    result, of_ratios = (
        rr.knockout(model, FACTS, average=average) for average in ("probabilities", "ratios")
    )
    clean = torch.tensor(result.facts["p_clean"].tolist(), dtype=torch.float64)[:, None]
    ratios = result.changes["subject"].double()
    assert_near(result.change["subject"], (clean * (1 + ratios)).mean(0) / clean.mean() - 1)
    assert_near(of_ratios.change["subject"], ratios.mean(0))
    assert torch.equal(rr.knockout(model, FACTS).change["subject"], result.change["subject"])


def test_one_unlikely_answer_does_not_hide_the_others_loss(gpt2):
    cities = {"Germany": "Berlin", "Japan": "Tokyo", "Italy": "Rome", "Spain": "Madrid", "Peru": "New York"}
    facts = [rr.Fact(land, city, "capital", f"{land} has its capital in") for land, city in cities.items()]
    result = rr.knockout(gpt2, facts, groups=["subject"])
    assert result.facts["on_top"].tolist() == [True] * 4 + [False]
    assert result.changes["subject"][-1, 10] > 3 and result.change["subject"][10] < -0.8


def test_a_chats_own_tokens_are_not_the_relation(model):
    result = rr.knockout(model, **PROMPT, target=[7], chat=True, groups=["relation", "prefix"])
    ids, groups = make_tokenizer()(result.facts["prompt"][0]).input_ids, result.settings["groups"]
    assert make_tokenizer().decode([ids[position] for position in groups["relation"]]) == "The city of is in"
    assert groups["prefix"][:2] == [0, 1]
