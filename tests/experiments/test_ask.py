"""`ask`, against hooks and autograd on the bare model."""

import functools

import numpy as np
import pytest
import torch
from bare import Bare, after, before
from conftest import HOOKED
from tiny import ARCHITECTURES, MORE_ARCHITECTURES, assert_far, assert_near, make_tokenizer, tiny_model

import relrecall as rr

SUBJECTS = ["Oslo", "the Eads Bridge", "Lima"]
PROMPTS = ["The city of Oslo is in", "We saw that the Eads Bridge stands in", "Lima is in"]
TARGETS = [[7, 30], [8], [9, 31, 32]]
SUBJECT, LAST = rr.Span("subject"), rr.Span("last")
IDS = [make_tokenizer()(f"<s>{prompt}").input_ids for prompt in PROMPTS]
ENDS = [
    len(make_tokenizer()(f"<s>{prompt[: prompt.index(name) + len(name)]}").input_ids) - 1
    for prompt, name in zip(PROMPTS, SUBJECTS, strict=True)
]
EVERY_ARCHITECTURE = [*ARCHITECTURES, *([] if HOOKED else MORE_ARCHITECTURES)]
WITH_EXPERTS = ("gemma4_moe", "qwen3_next", "llama4_text", "mixtral", "qwen3_moe", "olmoe", "gpt_oss")
bare_model = functools.cache(Bare)


def asked(model, **options):
    return rr.ask(model, PROMPTS, subject=SUBJECTS, target=TARGETS, **{"cache": False} | options)


@pytest.fixture(params=["paths", "branches"])
def route(request, monkeypatch):
    """Both ways of packing, whatever each would cost."""
    monkeypatch.setattr(
        "relrecall.questions.engine.variants._is_worth_branching", lambda *_: request.param == "branches"
    )
    monkeypatch.setattr(
        "relrecall.questions.engine.budget.CPU_BUDGET", rr.questions.engine.budget.Budget(1024, 0)
    )


def bare_score(bare, row, *hooks, target=None):
    target = target or TARGETS[row]
    try:
        logits = bare.hf(torch.tensor([IDS[row] + target[:-1]]), use_cache=False).logits[0, -len(target) :]
    finally:
        for hook in hooks:
            hook.remove()
    return logits.log_softmax(-1)[range(len(target)), target].sum()


def putting(position, value, units=slice(None)):
    def put(state):
        state = state.clone()
        state[0, position, units] = value
        return state

    return put


def adding(position, value):
    return lambda state: state + torch.eye(state.shape[1])[position, :, None] * value


@pytest.mark.parametrize("architecture", EVERY_ARCHITECTURE)
def test_an_interchange_and_its_gradient_equal_the_bare_models(architecture, monkeypatch):
    monkeypatch.setattr("relrecall.questions.engine.variants._is_worth_branching", lambda *_: True)
    bare, questions = bare_model(architecture), asked(tiny_model(architecture))
    states = questions.read("resid", token=SUBJECT)
    own = [bare.states(ids, "resid", bare.layers) for ids in IDS]
    assert_near(
        states, torch.stack([torch.stack([own[row][n][ENDS[row]] for n in bare.layers]) for row in range(3)])
    )

    donors = states.roll(1, 0)
    scores = questions.score({n: rr.Replace("resid", n, donors[:, n], token=SUBJECT) for n in bare.layers})
    expected = [
        [
            bare_score(bare, row, bare.hook("resid", n, putting(ENDS[row], donors[row, n])))
            - bare_score(bare, row)
            for n in bare.layers
        ]
        for row in range(3)
    ]
    assert_near(scores.changes["target"], expected, 1e-3)

    nudges = torch.zeros(3, 32, requires_grad=True)
    sum(
        bare_score(bare, row, bare.hook("resid", 0, adding(ENDS[row], nudges[row]))) for row in range(3)
    ).backward()
    assert_near(questions.gradient("resid", token=SUBJECT, layer=0), nudges.grad, 1e-3)


@pytest.mark.parametrize("architecture", EVERY_ARCHITECTURE)
def test_neurons_heads_and_blocking_equal_the_bare_models_or_are_refused(architecture):
    bare, model = bare_model(architecture), tiny_model(architecture)
    questions, layer = asked(model)[:1], bare.attention_layers[-1]
    last, z = len(IDS[0]) - 1, torch.linspace(-1, 1, model.d_head)
    width = bare.states(IDS[0], "head", [layer])[layer].shape[1] // 4
    cases = {
        "head": (
            rr.Replace("z", layer, z, head=2),
            lambda: bare.hook("head", layer, putting(last, z[:width], slice(2 * width, 3 * width))),
        ),
        "block": (rr.BlockAttention(ENDS[0], layer), lambda: bare.hiding(layer, [ENDS[0]])),
        "neurons": (
            rr.Ablate(neurons=[(0, 3), (0, 11)]),
            lambda: before(bare.down(0), lambda state: state.index_fill(-1, torch.tensor([3, 11]), 0)),
        ),
    }
    for name, (edit, hook) in cases.items():
        if name == "neurons" and architecture in WITH_EXPERTS:
            with pytest.raises(rr.RelrecallError, match="experts"):
                questions.score(edit)
            continue
        expected = bare_score(bare, 0, hook(), target=[7]) - bare_score(bare, 0, target=[7])
        found = questions.score(edit, answers={"one token": [7]}).changes["one token"]
        assert float(found) == pytest.approx(float(expected), rel=2e-2, abs=2e-6), name


SITES = {
    "resid_pre": lambda block, change: before(block, change),
    "attn": lambda block, change: after(block.self_attn, change),
    "mlp": lambda block, change: after(block.mlp, change),
    "q": lambda block, change: after(block.self_attn.q_proj, change),
    "k": lambda block, change: after(block.self_attn.k_proj, change),
    "v": lambda block, change: after(block.self_attn.v_proj, change),
    "z": lambda block, change: before(block.self_attn.o_proj, change),
    "gate": lambda block, change: after(block.mlp.gate_proj, change),
    "up": lambda block, change: after(block.mlp.up_proj, change),
    "activation": lambda block, change: before(block.mlp.down_proj, change),
}


@pytest.mark.parametrize("site", SITES)
def test_each_site_is_read_replaced_and_differentiated_as_on_the_bare_model(model, site, route):
    bare, questions = bare_model("llama"), asked(model)
    donors = questions.read(site, token=SUBJECT, layer=1).roll(1, 0)
    values = donors.flatten(1).clone().requires_grad_()
    expected = torch.stack(
        [
            bare_score(bare, row, SITES[site](bare.blocks[1], putting(ENDS[row], values[row])))
            for row in range(3)
        ]
    )
    expected.sum().backward()
    edit = rr.Replace(site, 1, donors.requires_grad_(), token=SUBJECT)
    assert_near(questions.score(edit).log_probabilities["target"][:, 0], expected.detach(), 1e-5)
    assert_far(questions.log_probability().detach(), expected.detach(), 1e-4)
    questions.log_probability(edit).sum().backward()
    assert_near(donors.grad.flatten(1), values.grad, 1e-3)

    own = questions.read(site, token=SUBJECT, layer=1).requires_grad_()
    questions.log_probability(rr.Replace(site, 1, own, token=SUBJECT)).sum().backward()
    assert_near(questions.gradient(site, token=SUBJECT)[:, 1], own.grad, 1e-3)


def test_a_change_between_the_sublayers_reaches_the_blocks_output(model, route):
    questions, step = asked(model), torch.linspace(-1, 1, 32)
    by_midpoint, by_attention = (
        questions.log_probability(rr.Replace(site, 1, questions.read(site, layer=1) + step))
        for site in ("resid_mid", "attn")
    )
    assert_near(by_midpoint, by_attention, 1e-5)
    assert_near(*(questions.gradient(site) for site in ("resid_mid", "attn")))


@pytest.mark.parametrize("site", ["scores", "pattern"])
def test_attention_is_read_and_replaced_by_position(model, site, route):
    questions = asked(model)
    states = questions.read(site)
    patterns = states.softmax(-1) if site == "scores" else states
    for row, ids in enumerate(IDS):
        expected = bare_model("llama").hf(torch.tensor([ids]), output_attentions=True).attentions
        assert_near(patterns[row, ..., : len(ids)], torch.stack(expected)[:, 0, :, -1])
        assert not patterns[row, ..., len(ids) :].any()
    others = states[:, 1].roll(1, 1)  # each head attends as its neighbour does
    name = "blocks.1.attn.hook_" + ("pattern" if site == "pattern" else "attn_scores")
    hook = rr.Hook(name, lambda state: state.roll(1, 1), token=-1)
    changes = questions.score({"data": rr.Replace(site, 1, others), "hook": hook}).changes["target"]
    assert_near(*changes.T, 1e-3)
    with pytest.raises(rr.RelrecallError, match="same length"):
        questions.score(rr.Replace(site, 1, others.roll(1, 0)))

    own = states[:, 1].clone().requires_grad_()
    questions.log_probability(rr.Replace(site, 1, own)).sum().backward()
    assert_near(questions.gradient(site, layer=1), own.grad, 1e-3)


def mixed_variants(questions):
    generator = torch.Generator().manual_seed(0)
    random = functools.partial(torch.randn, generator=generator)
    whole = rr.Span("subject", whole=True)
    return {
        "steer": rr.Steer(1, random(3, 32), scale=torch.tensor([1.0, 2, 3])),
        "last layer": rr.Steer(2, random(32), token=-1),
        "in order": [rr.Replace("resid", 0, random(32), token=1), rr.Steer(0, random(32), token=[1, -1])],
        "each token": rr.Replace(
            "mlp", 1, [2 * own for own in questions.read("mlp", token=whole, layer=1)], token=whole
        ),
        "all layers": rr.Replace("z", None, random(3, 3, 4, 8), share=random(3, 3, 4).sigmoid()),
        "ablate": rr.Ablate([(1, 2)], [2], neurons=[(0, 5)], mean_over=questions),
        "scale": [rr.ScaleHeads([(0, 1)], 3.0, token="in"), rr.ScaleAttention([(1, 0), (2, 3)], SUBJECT, 4)],
        "scores": rr.ScaleAttention([(1, 1)], 0, -2.0, token=None, before_softmax=True),
        "block": [
            rr.BlockAttention(SUBJECT, [1, 2]),
            rr.BlockAttention(0, 2),
            rr.Steer(0, random(32), token=2),
        ],
        "in the answer": rr.Steer(0, random(32), token=len(IDS[0])),
        "nothing": [],
    }


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2"])
def test_packed_variants_equal_one_pass_for_each(architecture, route):
    model = tiny_model(architecture).with_edits(rr.Steer(1, torch.ones(32).cumsum(0) / 20, token=SUBJECT))
    variants = mixed_variants(asked(model))
    if model.d_head != 8:
        del variants["all layers"]
    answers = {"other": [[40, 41], [42, 43], [44]], "number": "7354"}
    fast, plain = (
        asked(model, fast=fast).score(variants, answers=answers).to_frame() for fast in (True, False)
    )
    assert_near(*(table["change"].fillna(0).to_numpy(copy=True) for table in (fast, plain)), 1e-4)
    columns = ["question", "variant", "answer", "rank", "top_token"]
    assert fast[columns].equals(plain[columns])
    sizes = fast["change"].abs().groupby(fast["variant"]).max()
    assert sizes.pop("nothing") == 0 and sizes.min() > 1e-3


def test_a_variant_equals_the_model_that_keeps_its_edits(model, route):
    questions = asked(model)
    variants = mixed_variants(questions)
    variants |= {
        "steer": rr.Steer(1, torch.linspace(-1, 1, 32)),
        "each token": rr.Replace("k", 1, torch.ones(2, 8)),
    }
    variants["all layers"] = rr.Replace("z", [0, 2], torch.ones(2, 8), head=1, share=0.5, token=None)
    scores = questions.score(variants).log_probabilities["target"]
    for edits, expected in zip(variants.values(), scores.T, strict=True):
        edited = model.with_edits(edits)
        found = asked(edited).score()
        assert_near(
            found.log_probabilities["target"][:, 0][~expected.isnan()], expected[~expected.isnan()], 1e-5
        )
        assert found.edits == edited.edits
        assert questions.generate(3, edits) == asked(edited).generate(3)


def test_generation_takes_each_questions_own_value(model):
    questions = asked(model)
    donors = questions.read("resid", layer=2).roll(1, 0)
    assert questions.generate(1, rr.Replace("resid", 2, donors)) == list(np.roll(questions.generate(1), 1))
    vectors, bare = 9 * torch.eye(32)[:3], bare_model("llama")
    for row, text in enumerate(questions.generate(4, rr.Steer(0, vectors))):
        with bare.hook("resid", 0, lambda state, row=row: state + vectors[row]):
            ids = bare.hf.generate(torch.tensor([IDS[row]]), max_new_tokens=4, do_sample=False)
        assert text == model.tokenizer.decode(ids[0, len(IDS[row]) :].tolist())


def test_a_vector_is_learnt_through_one_edit(model):
    questions, vector = asked(model), torch.zeros(32, requires_grad=True)
    edit, optimiser = rr.Steer(1, vector, token=LAST), torch.optim.Adam([vector], lr=0.3)
    for _ in range(5):
        optimiser.zero_grad()
        (-questions.log_probability(edit, answer=[[50]] * 3).mean()).backward()
        optimiser.step()
    assert (questions.score(edit, answers={"new": [50]}).changes["new"] > 1).all()
    assert all(weight.grad is None for weight in model.lens.parameters())
    edited = model.with_edits(edit)
    before_change = edited.logits("Oslo")
    vector.data.zero_()
    assert torch.equal(edited.logits("Oslo"), before_change)


def test_ranks_and_top_tokens_are_the_bare_models(model):
    bare, vector = bare_model("llama"), torch.linspace(-3, 3, 32)
    table = asked(model).score(rr.Steer(1, vector)).to_frame()
    for row, target in enumerate(TARGETS):
        with bare.hook("resid", 1, lambda state: state + vector):
            logits = bare.hf(torch.tensor([IDS[row] + target[:-1]])).logits[0, -len(target) :]
        ranks = (logits >= logits[range(len(target)), target][:, None]).sum(1)
        assert table["rank"][row] == ranks.max()
        assert table["top_token"][row] == model.tokenizer.decode([int(logits[0].argmax())])


def test_a_variant_runs_no_earlier_token_and_no_lower_layer(model, monkeypatch):
    def token_layers(length):
        questions = rr.ask(model, "the north " * length + "is in", target=[7], cache=False)
        variants = {(n, head): rr.Ablate([(n, head % 4)], token=-1) for n in (1, 2) for head in range(40)}
        questions.score(variants)  # which measures the model
        with monkeypatch.context() as patch:
            run, seen = type(questions._first_run.runner).run, []
            patch.setattr(
                "relrecall.network.runner.Runner.run",
                lambda runner, step: seen.append(step) or run(runner, step),
            )
            questions.score(variants)
        sizes = [step.tokens.numel() * (3 - (step.shortcuts.resume or [0])[0]) for step in seen]
        return sizes[0], sum(sizes[1:])

    (short, of_short), (long, of_long) = token_layers(50), token_layers(80)
    assert long > 1.5 * short and of_short == of_long <= 80 * 2


def test_a_budget_bounds_each_pass_however_many_variants_there_are(model, passes):
    questions = asked(model, memory_budget=3e6)
    variants = {step: rr.Steer(0, step * torch.linspace(-1, 1, 32), token=SUBJECT) for step in range(200)}
    scores = questions.score(variants)
    assert max(tokens.numel() for tokens in passes) <= 100 < sum(tokens.numel() for tokens in passes) / 10
    assert_near(scores.changes["target"], asked(model).score(variants).changes["target"])


def test_a_question_that_lacks_a_span_is_left_out(model):
    questions = asked(model).with_spans(verb=["is", None, "is"])
    edit = rr.Steer(0, torch.linspace(-1, 1, 32), token=rr.Span("verb"))
    scores = questions.score(edit)
    assert scores.to_frame()["change"].isna().tolist() == [False, True, False]
    assert scores.means["count"][0] == 2
    having = questions[questions.has(rr.Span("verb"))]
    assert scores.means["change"][0] == pytest.approx(having.score(edit).means["change"][0], rel=1e-4)
    for use in (
        lambda: questions.read("resid", token=rr.Span("verb")),
        lambda: questions.log_probability(edit),
    ):
        with pytest.raises(rr.RelrecallError, match="1 of these 3"):
            use()


def test_questions_are_chosen_as_an_array_is(model):
    facts = rr.load_facts("sample", per_relation=1)
    questions = rr.ask(model, facts)
    table = questions.to_frame()
    assert table["text"][0] == f"<s>{facts.prompts()[0]}"
    is_even = table.index % 2 == 0
    for chosen in (slice(None, None, 2), is_even, torch.tensor(is_even), list(np.flatnonzero(is_even))):
        assert questions[chosen].to_frame()["text"].tolist() == table["text"][is_even].tolist()
        assert list(questions[chosen].facts) == list(facts[::2])
    assert_near(questions[-1].read("mlp"), questions.read("mlp")[-1:])
    # A table's targets have their spaces already.
    scores = questions.score(answers={"again": table["target"]})
    assert torch.equal(*scores.log_probabilities.values())


def test_scores_are_cached_by_their_values_and_follow_the_weights(cache, passes):
    hf = Bare("llama").hf
    questions, values = asked(rr.load_model(hf, tokenizer=make_tokenizer()), cache=True), torch.eye(32)[:3]

    def changes(chosen=slice(None)):
        passes.clear()
        return questions[chosen].score({1: rr.Replace("resid", 1, values[chosen])}).changes["target"]

    first = changes()
    assert torch.equal(changes(slice(1, 3)), first[1:]) and not passes
    values[0, 5] = 3
    second = changes()
    assert second[0] != first[0] and torch.equal(second[1:], first[1:])
    hf.lm_head.weight.mul_(2)
    assert_far(changes(), second)


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda q: q.score(rr.Replace("resid", 1, torch.ones(2, 32))), r"\[2, 32\].*\[32\].*\[3, 32\]"),
        (lambda q: q.score(rr.Replace("z", 1, torch.ones(4, 8), head=1)), r"\[4, 8\].*\[8\]"),
        (lambda q: q.score(rr.Replace("mlp", 1, torch.ones(32), head=1)), "no head 1"),
        (lambda q: q.score(rr.Replace("resid", 3, torch.ones(32))), "no layer 3"),
        (lambda q: q.score(rr.Replace("residual", 1, torch.ones(32))), "not known"),
        (lambda q: q.score(rr.Replace("ln1_post", 1, torch.ones(1))), "no site 'ln1_post'"),
        (lambda q: q.score(rr.Ablate(neurons=[(0, 48)])), "no neuron 48"),
        (lambda q: q.score(rr.Steer(0, torch.ones(32), token=rr.Span("context"))), "No question.*subject"),
        (lambda q: q.score(rr.Steer(0, torch.ones(32), token="Paris")), "No question.*whole words"),
        (lambda q: q.score(rr.BlockAttention(0, token=None)), "nothing to attend to"),
        (lambda q: q.score([rr.Ablate(mlps=[0])]), "dict"),
        (lambda q: q.score({0: "mlp"}), "no edit"),
        (lambda q: q.score({(0, 1): []}, names="layer"), "each part"),
        (lambda q: q.score(answers={"target": "Peru"}), "taken"),
        (lambda q: q.score(answers={"donor": ["Peru", "Chad"]}), "2 values for 3"),
        (lambda q: q.read("resid", token=99), "No question"),
        (lambda q: q[[True, False]], "2 values for 3"),
        (
            lambda q: q.score(
                rr.Replace(
                    "mlp", 0, q.read("mlp", token=None, layer=0)[::-1], token=rr.Span("subject", whole=True)
                )
            ),
            "one state for each token",
        ),
    ],
)
def test_a_mistake_names_its_cause(model, use, cause):
    with pytest.raises(rr.RelrecallError, match=cause):
        use(asked(model))
