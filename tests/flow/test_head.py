"""One head, against the bare model's own attention and modules."""

import pytest
import torch
from planted import circuit_model
from tiny import assert_near, hf_blocks, hf_part, make_hf, make_tokenizer, tiny_model

import relrecall as rr

FACTS = rr.load_facts("sample", per_relation=2)
PROMPT = dict(prompt="The city of Oslo is in", subject="Oslo")
SPANS = ("prefix", "subject", "relation", "last")
tokenizer = make_tokenizer()


def bare(architecture, ids, layer, head):
    """The head's pattern; and the logits that its output alone gives at each token, up to a scale."""
    hf, seen = make_hf(architecture), []
    block = hf_blocks(hf)[layer]
    projection, norm = (
        hf_part(block, "self_attn.o_proj", "attn.c_proj"),
        hf_part(hf.base_model, "norm", "ln_f"),
    )
    projection.register_forward_pre_hook(lambda _, args: seen.append(args[0][0]))
    with torch.no_grad():
        pattern = hf(torch.tensor([ids]), output_attentions=True).attentions[layer][0, head]
        z = (seen[0].unflatten(1, (4, -1)) * torch.eye(4)[head, :, None]).flatten(1)
        output = projection(z) - projection(0 * z)
        output = block.post_attention_layernorm(output) if architecture == "gemma2" else output
        return pattern, hf.lm_head(norm(output) - norm(0 * output))


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2"])
def test_attention_and_written_tokens_equal_the_bare_models(architecture):
    result = rr.head(tiny_model(architecture), FACTS, (1, 2), top=3)
    for row, found in zip(result.facts.itertuples(), result.patterns, strict=True):
        target = tokenizer(row.target).input_ids
        n_blank = not tokenizer.decode(target[0]).strip()
        ids = tokenizer(f"<s>{row.prompt}").input_ids + target[:n_blank]
        pattern, logits = bare(architecture, ids, 1, 2)
        assert_near(found, pattern)
        parts = pattern[-1].tensor_split([1, 1 + len(tokenizer(row.subject).input_ids), len(ids) - 1])
        assert_near([getattr(row, f"attention_{span}") for span in SPANS], [part.sum() for part in parts])
        assert row.top_tokens == ", ".join(
            repr(tokenizer.decode(token)) for token in logits[-1].topk(3).indices
        )
        assert row.rank == (logits[-1] >= logits[-1, target[n_blank]]).sum()


def test_a_number_gets_its_worst_rank_and_a_long_prompt_its_end(model):
    prompt, target = "Oslo is in " * 30 + "Oslo", tokenizer("727").input_ids
    ids, result = tokenizer(f"<s>{prompt}").input_ids, rr.head(model, prompt, (2, 0), target=target)
    pattern, logits = bare("llama", ids + target[:-1], 2, 0)
    ranks = (logits[-3:] >= logits[-3:][range(3), target][:, None]).sum(1)
    assert result.facts["rank"][0] == ranks.max() > ranks[0]
    assert_near(result.patterns[0], pattern[: len(ids), : len(ids)][-96:, -96:])
    assert len(result.tokens[0]) == 96 and result.spans["attention"].sum() == pytest.approx(1)
    assert result.kind is None


def test_planted_heads_get_their_kinds():
    model, facts = circuit_model()
    first, second = facts[0].subject, facts[1].subject
    prompt = f"a {first} {second} is"
    copier = rr.head(model, facts[:16], (1, 0))
    assert copier.kind == "subject" and (copier.facts["attention_subject"] > 0.99).all()
    assert copier.facts["rank"].median() == 1
    assert rr.head(model, prompt, (2, 1), subject=second, target=first).kind == "relation"
    assert rr.head(model, [prompt] * 2, (2, 1), subject=[first, second], target=first).kind == "mixed"
    assert rr.head(model, facts[:16], (0, 0)).kind == "other"


def test_a_context_is_a_span_of_its_own(model):
    fact = rr.Fact("Oslo", "Peru", "r", "Oslo is in", context="Oslo lies in Peru.")
    result = rr.head(model, [fact], (1, 2), context=True)
    spans, n_context = result.spans.set_index("span"), len(tokenizer(fact.context).input_ids)
    assert_near(spans.loc["context", "attention"], result.patterns[0][-1, 1 : 1 + n_context].sum())
    assert_near(spans[["attention", "effect"]].sum().tolist(), [1, result.facts["effect"][0]])


def test_packed_prompts_equal_one_pass_each(model):
    packed, plain = (rr.head(model, FACTS, (2, 3), fast=fast).facts for fast in (True, False))
    assert_near(*(table.select_dtypes("number").drop(columns="rank").to_numpy() for table in (packed, plain)))
    assert packed[["rank", "top_tokens"]].equals(plain[["rank", "top_tokens"]])


def test_ablated_heads_write_nothing_or_get_no_kind(model):
    model = model.with_framing(bos=True)
    zeroed = rr.head(model.with_edits(rr.Ablate(heads=[(1, 2)])), head=(1, 2), **PROMPT)
    assert zeroed.facts["top_tokens"][0] == "" and zeroed.facts["effect"][0] == 0 and zeroed.kind == "other"
    averaged = rr.head(
        model.with_edits(rr.Ablate(heads=[(0, 0)], mean_over=["Lima is"])), head=(1, 2), **PROMPT
    )
    assert averaged.kind is None and "do not split exactly" in averaged._repr_html_()


def test_the_exported_pattern_names_its_head_and_prompt(model, tmp_path):
    picture = (
        rr.head(model, head=(1, 2), **PROMPT)
        .export(tmp_path / "pattern.svg", figure=2, width="page")
        .read_text()
    )
    assert "Attention of head 1.2" in picture and PROMPT["prompt"] in picture


@pytest.mark.parametrize(
    ("head", "message"),
    [((1, 4), "no head 4"), ((3, 0), "layer"), ([(1, 1), (1, 2)], "one .* pair"), ("1.2", "pairs")],
)
def test_a_bad_head_is_named(model, head, message):
    with pytest.raises(rr.RelrecallError, match=message):
        rr.head(model, head=head, **PROMPT)
