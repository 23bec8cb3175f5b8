"""How often each analysis launches work on the fake device, and waits for it. `test_devices.py` runs this apart."""

import functools
import itertools

import fake_device
import pytest
import torch
from fake_device import NAME, backend, transfers
from planted import copying_model, copying_weights
from tiny import adopt, assert_near, make_hf

import relrecall as rr
from relrecall.network.runner import Runner

NOISE = dict(noise_std=0.5, cache=False)
PAIR = ("{} is the capital of", "{} is in", "Peru")
ANALYSES = {
    "total effects": lambda model, facts: rr.trace_facts(model, facts, kinds=[], **NOISE),
    "traces": lambda model, facts: rr.trace_facts(model, facts, threshold=-1, samples=1, **NOISE),
    "consistency": lambda model, facts: rr.consistency(model, facts, threshold=-1, samples=1, **NOISE),
    "knockout": lambda model, facts: rr.knockout(model, facts, cache=False),
    "lens": lambda model, facts: rr.logit_lens(model, facts, cache=False),
    "direct effects": lambda model, facts: rr.direct_effects(model, facts, cache=False),
    "knowledge": lambda model, facts: rr.knowledge(model, facts, cache=False),
    "diagnose": lambda model, facts: rr.diagnose(model, facts, cache=False),
    "repair": lambda model, facts: rr.repair(model, [[t.format(f.subject) for t in PAIR] for f in facts]),
    "ablate_heads": lambda model, facts: rr.ablate_heads(None, recall()[: len(facts)], heads=[(0, 1)]),
}


@functools.cache
def on_device(layers=3):
    model = adopt(make_hf("llama", num_hidden_layers=layers), device=NAME).with_framing(bos=True)
    rr.dissect(model, "Oslo is in", subject="Oslo", samples=1, threshold=-1)  # measures the invariants
    return model


@functools.cache
def recall():
    return rr.extract(on_device(), rr.load_examples("sample", order="subject-first"))


def facts_of(count):
    subjects = ["".join(letters) for letters in itertools.permutations("QXZJ7", 3)] + list("ABCDEFGHIK")
    rows = [dict(subject=name, object="Peru", relation="in") for name in subjects[:count]]
    return rr.load_facts(rows, templates={"in": [text.format("[X]") for text in PAIR[:2]]})


@pytest.fixture
def counted(monkeypatch):
    run, run_pass = fake_device._run, Runner.run

    def counting(operation, *args, **options):
        transfers["operations"] += not operation.is_view
        transfers[operation.overloadpacket.__name__] += 1
        return run(operation, *args, **options)

    def counted(work, *args, **options):
        transfers.clear()
        work(*args, **options)
        return transfers.copy()

    monkeypatch.setattr(fake_device, "_run", counting)
    monkeypatch.setattr(Runner, "run", lambda *args: transfers.update(["passes"]) or run_pass(*args))
    return counted


@pytest.mark.parametrize("name", ANALYSES)
def test_more_facts_take_no_more_passes_or_waits(name, counted):
    model, analysis = on_device(), ANALYSES[name]
    analysis(model, facts_of(2))
    facts = facts_of(12)
    few, many = counted(analysis, model, facts[:4]), counted(analysis, model, facts)
    if name in ("knowledge", "diagnose"):  # a search takes as many rounds as its longest prediction needs
        few |= counted(analysis, model, facts[4:8]) | counted(analysis, model, facts[8:])
    # Layers share a pass only while there are few cells. At most, each of three kinds takes one for each, and a first.
    most_passes = 1 + 3 * (1 + model.n_layers) if name == "traces" else few["passes"]
    assert 0 < many["passes"] <= most_passes and many["waits"] <= few["waits"]


@pytest.mark.parametrize(
    ("analysis", "count", "aim"),
    [
        *((ANALYSES[name], 70, 100) for name in ("total effects", "knockout", "lens", "direct effects")),
        (functools.partial(rr.trace_facts, kinds=["mlp"], threshold=-1, **NOISE), 12, 5000),
        (lambda model, _: rr.trace(model, "The Oslo is in the", subject="The Oslo", **NOISE), 1, 12000),
    ],
    ids=["total effects", "knockout", "lens", "direct effects", "mlp traces", "resid trace"],
)
def test_operations_for_each_fact_on_32_layers(analysis, count, aim, counted):
    counts = counted(analysis, on_device(32), facts_of(count))
    assert counts["operations"] <= aim * count and counts["waits"] <= 6


@pytest.mark.parametrize("name", ["total effects", "traces", "knockout", "lens", "direct effects", "repair"])
def test_less_memory_takes_more_passes_but_no_more_waits(name, counted, monkeypatch):
    model, analysis, facts = on_device(), ANALYSES[name], facts_of(3 if name in ("traces", "repair") else 24)
    roomy = counted(analysis, model, facts)
    monkeypatch.setattr(backend, "free_bytes", 2_000_000 if name == "repair" else 3_000_000)
    tight = counted(analysis, model, facts)
    assert tight["passes"] > roomy["passes"] and tight["waits"] == roomy["waits"]


@pytest.mark.parametrize("name", ["total effects", "knockout", "lens", "knowledge", "repair"])
def test_a_nan_is_still_refused(name):
    overflowing = torch.full((32,), torch.finfo().max)
    edited = on_device().with_edits(rr.Steer(1, overflowing), rr.Steer(2, overflowing))
    with pytest.raises(rr.RelrecallError, match="NaN or infinite"):
        ANALYSES[name](edited, facts_of(2))


def test_a_batch_that_does_not_fit_is_halved(counted, monkeypatch):
    def changes():
        found.append(rr.knockout(on_device(), facts_of(24), cache=False).changes["subject"])

    found = []
    whole = counted(changes)
    monkeypatch.setattr(backend, "largest_tensor", 1_000_000)
    assert counted(changes)["passes"] > whole["passes"]
    assert_near(*found)


def test_a_map_waits_no_more_for_more_jacobians(counted):
    model = on_device()
    rr.fit_lre(model, facts_of(2), layer=1)
    few, many = (counted(rr.fit_lre, model, facts_of(count), layer=1) for count in (2, 4))
    assert many["waits"] == few["waits"]


def test_a_nan_in_a_jacobian_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "vmap", lambda _: lambda directions: directions[:, None] * torch.nan)
    with pytest.raises(rr.RelrecallError, match="NaN or infinite"):
        rr.fit_lre(on_device(), facts_of(2), layer=1)


def test_trials_take_their_svds_on_the_device_and_no_wait_for_a_fact(counted):
    hf, facts = copying_weights(), copying_model()[1][:16]
    hf.config.pad_token_id = None  # as in the real GPT-2, or transformers looks for it in each pass
    model = adopt(hf, device=NAME)
    trials = functools.partial(rr.evaluate_lre, model, facts, draws=1, betas=[1], ranks=[48], cache=False)
    assert trials(n_train=2).relations["causality"].tolist() == [1]
    few, many = counted(trials, n_train=2, most_facts=10), counted(trials, n_train=4)
    assert few["_linalg_svd"] == 1 and many["waits"] == few["waits"]


def test_a_long_passage_adds_passes_but_no_waits(counted):
    hf = make_hf("llama", max_position_embeddings=2048)
    models = {device: adopt(hf, device=device) for device in ("cpu", NAME)}
    found = []

    def knock_out(device, words):
        prompt = "The river runs. " * words + "Oslo is in"
        found.append(rr.knockout(models[device], prompt, subject="Oslo", target=" Peru", cache=False))

    knock_out(NAME, 200)  # measures the invariants
    short, long = (counted(knock_out, NAME, words) for words in (1, 200))
    knock_out("cpu", 200)
    assert long["passes"] > short["passes"] and long["waits"] == short["waits"]
    assert_near(*(each.changes["subject"] for each in found[-2:]), 1e-3)


def test_a_doubted_device_is_compared_with_the_cpu(monkeypatch):
    run = fake_device._run

    def wrong_softmax(operation, *args, **options):
        found = run(operation, *args, **options)
        return found * 1.1 if operation.overloadpacket is torch.ops.aten._softmax else found

    monkeypatch.setattr("relrecall.network.loading.fidelity.DOUBTED_DEVICES", (NAME,))
    assert adopt(make_hf("llama"), device=NAME).device.type == NAME
    monkeypatch.setattr(fake_device, "_run", wrong_softmax)
    with pytest.raises(rr.RelrecallError, match="device='cpu'"):
        adopt(make_hf("llama"), device=NAME)
