"""A long passage runs once, in pieces, and gives the plain path's numbers."""

import functools

import pandas as pd
import pytest
import torch
from tiny import adopt, assert_far, assert_near, corpus, hf_logits, make_hf, make_tokenizer

import relrecall as rr
from relrecall.errors import RelrecallError
from relrecall.models.model import runner_of

LENGTH = 560
SUBJECT = rr.Span("subject")
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 1e4}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "llama": ("llama", {}),
    "gpt2": ("gpt2", {}),
    "windowed": ("gemma2", {"sliding_window": 100}),
    "llama3": (
        "llama",
        {"rope_parameters": LLAMA3 | {"rope_theta": 1e4, "original_max_position_embeddings": 64}},
    ),
    "longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 300}),
    "wide window": ("mistral", {"sliding_window": 1100, "num_hidden_layers": 2}),
}


@functools.cache
def bare(name):
    architecture, changes = MODELS[name]
    return make_hf(architecture, max_position_embeddings=20_000, **changes)


@functools.cache
def loaded(name):
    return adopt(bare(name))


def passage(length=LENGTH):
    tokenizer = make_tokenizer()
    ids = tokenizer(" ".join(corpus()[1:60])).input_ids
    return tokenizer.decode((ids * (1 + length // len(ids)))[:length]).replace("\t", " ")


def prompt(length=LENGTH):
    return f"{passage(length)}. The capital of Peru is"


def facts(length=LENGTH):
    capitals = {"Peru": "Lima", "Kenya": "Nairobi"}
    row = {"relation": "capital", "template": "The capital of {} is", "context": passage(length)}
    return rr.load_facts([row | {"subject": name, "object": city} for name, city in capitals.items()])


def scored(model, **options):
    variants = {layer: rr.Ablate(mlps=[layer], token=SUBJECT) for layer in range(2)}
    return rr.ask(model, facts(), **options).score(variants).to_frame()


def traced(model, **options):
    asked = {"subject": "Peru", "target": " Lima", "noise_std": 0.5, "samples": 2, "token": "subject"}
    return rr.trace(model, prompt(), **asked, **options).to_frame()


ANALYSES = {
    "knowledge": lambda model, **options: rr.knowledge(model, facts(), **options).to_frame(),
    "knockout": lambda model, **options: rr.knockout(
        model, facts()[:1], groups=["subject"], **options
    ).to_frame(),
    "lens": lambda model, **options: rr.logit_lens(model, facts(), **options).to_frame(),
    "direct effects": lambda model, **options: rr.direct_effects(model, facts(), **options).to_frame(),
    "head": lambda model, **options: rr.head(model, facts(LENGTH + 100), (1, 2), **options).to_frame(),
    "score": scored,
    "trace": traced,
    "severed trace": functools.partial(traced, sever="mlp"),
    "pattern": lambda model, **options: rr.ask(model, facts(), **options).read("pattern", token=SUBJECT),
    "gradient": lambda model, **options: rr.ask(model, facts(), **options).gradient("mlp", token=SUBJECT),
}


def assert_same(found, expected):
    if not isinstance(found, pd.DataFrame):
        return assert_near(found, expected)
    found, expected = (table.select_dtypes(float).fillna(0) for table in (found, expected))
    assert expected.any().any()
    for column in expected:  # a change in a log-probability near -35 is rounded as that is
        tolerance = 2e-5 if column == "change" else 1e-3 * expected[column].abs().max()
        assert (found[column] - expected[column]).abs().max() <= tolerance, column


def shapes(passes):
    return [torch.as_tensor(tokens).shape for tokens in passes]


def n_tokens(passes):
    return sum(shape.numel() for shape in shapes(passes))


@pytest.mark.parametrize(
    ("name", "analysis"),
    [
        *(("llama", analysis) for analysis in ANALYSES),
        *(("windowed", analysis) for analysis in ("knockout", "trace", "severed trace")),
        *((name, "score") for name in ("gpt2", "llama3")),
    ],
)
def test_a_long_passage_runs_once_and_gives_the_plain_numbers(name, analysis, passes):
    run = functools.partial(ANALYSES[analysis], loaded(name), cache=False)
    found = run()
    n_passages = 2 if analysis == "head" else 1  # its direct effects run the passage again, for its values
    assert 0.9 * LENGTH < n_tokens(passes) < (n_passages + 0.6) * LENGTH
    assert max(width for _, width in shapes(passes)) <= 256
    assert_same(found, run(fast=False))


@pytest.mark.parametrize("name", ["llama", "windowed"])
def test_edits_act_inside_the_passage(name):
    edits = [rr.Ablate(mlps=[0], token=5), rr.BlockAttention(to=7, layers=[1]), rr.Ablate(heads=[(0, 1)])]
    model = loaded(name).with_edits(*edits)
    found = scored(model, cache=False)
    assert_same(found, scored(model, cache=False, fast=False))
    assert_far(*(torch.tensor(table["log_probability"]) for table in (found, scored(loaded(name)))), 1e-3)


def test_the_tokens_run_grow_as_the_prompt_does(passes):
    counts = []
    for length in (900, 1100):
        passes.clear()
        rr.trace_facts(
            loaded("llama"), facts(length), threshold=-1, noise_std=0.5, samples=2, kind="resid", cache=False
        )
        counts.append(n_tokens(passes))
    assert 150 < counts[1] - counts[0] < 250


@pytest.mark.parametrize(
    ("name", "length"), [("windowed", LENGTH), ("wide window", 1200), ("longrope", LENGTH)]
)
def test_beyond_a_window_the_bare_model_is_reproduced(name, length, passes):
    model, text = loaded(name), prompt(length)
    found = rr.ask(model, text, target=" the", cache=False).score().to_frame()["log_probability"].item()
    target = make_tokenizer()(" the").input_ids[0]
    assert found == pytest.approx(hf_logits(bare(name), text)[-1].log_softmax(-1)[target].item(), abs=1e-4)
    assert (max(width for _, width in shapes(passes)) > 256) == (name == "longrope")


@pytest.mark.parametrize("name", ["llama", "windowed"])
def test_a_continuation_follows_the_passage(name):
    ids = torch.tensor([loaded(name).tokenizer.encode(prompt()).ids])
    expected = bare(name).generate(ids, max_new_tokens=4, do_sample=False)[0, ids.shape[1] :]
    assert loaded(name).generate(prompt(), 4) == make_tokenizer().decode(expected)


def test_a_prompt_beyond_a_window_unpacks_no_other(passes):
    short = [
        f"Here is a question for you, and it is short. The capital of country {number} is"
        for number in range(9)
    ]
    rr.logit_lens(loaded("windowed"), [*short[:4], prompt(110), *short[4:]], target=" the", cache=False)
    assert n_tokens(passes[:1]) < 2 * len(make_tokenizer()(short[0]).input_ids)


def test_tokens_inside_a_long_passage_are_read_in_pieces(passes):
    ask = functools.partial(rr.ask, loaded("llama"), prompt(1100), target=" the", cache=False)
    found = (
        ask().read("resid", token=3),
        rr.lens_map(loaded("llama"), prompt(1100), targets=[" the"]).to_frame(),
    )
    assert max(width for _, width in shapes(passes)) <= 256
    assert_near(found[0], ask(fast=False).read("resid", token=3))
    at_the_top = found[1].query("layer == layer.max()")["probability"].to_numpy(copy=True)
    target = make_tokenizer()(" the").input_ids[0]
    assert_near(at_the_top, hf_logits(bare("llama"), prompt(1100)).softmax(-1)[:, target], 1e-3)


def test_what_memory_cannot_hold_is_refused_before_any_pass(monkeypatch, passes):
    model = adopt(bare("llama"))
    prompts = ["A short one", prompt(3000)]
    monkeypatch.setattr("relrecall.network.runner.available_memory", lambda device: 10**8)
    with pytest.raises(RelrecallError, match="must run at once"):
        rr.logit_lens(model, prompts, target=" the", fast=False, cache=False)
    monkeypatch.setattr("relrecall.network.loading.tracking.available_memory", lambda device: 10**6)
    with pytest.raises(RelrecallError, match="keys and values"):
        rr.logit_lens(model, prompts, target=" the", cache=False)
    assert not passes


def test_the_limit_is_the_models_context():
    tokenizer = runner_of(loaded("llama")).tokenizer
    tokenizer.require_fit(len(tokenizer.encode(" relation" * 12_000).ids[:20_000]), "")
    with pytest.raises(RelrecallError, match="20000"):
        tokenizer.require_fit(20_001, "")
