"""Every cell of the support table in docs/models.md: equal to hooks on the bare model, or refused with its reason."""

import functools

import numpy as np
import pytest
import torch
from bare import Bare, after, before
from conftest import ROOT
from tiny import ARCHITECTURES, MORE_ARCHITECTURES, assert_near, make_tokenizer, tiny_model

import relrecall as rr
from relrecall.linear_maps.estimation import Training
from relrecall.linear_maps.prompts import Demonstrated
from relrecall.models.model import runner_of
from relrecall.questions.framing import Framing

PROMPT = dict(prompt="The city of Oslo is in", subject="Oslo", target=[7], bos=True)
IDS = make_tokenizer()(f"<s>{PROMPT['prompt']}").input_ids
SUBJECT = list(range(len(IDS)))[-5:-2]
EXAMPLES = rr.load_examples("sample", order="subject-first", per_relation=2)[:4]
FACTS = [rr.Fact(*pair, "r", f"{pair[0]} is in") for pair in (("Oslo", "Norway"), ("Lima", "Peru"))]
N_HEADS, D_MODEL, NOISE = 4, 32, 0.5


def chance(bare, *hooks):
    return float(bare.logits(IDS, *hooks).softmax(0)[7])


def noise_hooks(bare):
    """ROME's noise; and on any per-layer embedding, noise that is as large in proportion."""
    sizes = []

    def add(seed, state):
        noise = NOISE * torch.tensor(np.random.RandomState(seed).randn(len(SUBJECT), state.shape[-1])).float()
        sizes.append(state[0, SUBJECT].square().mean(-1, keepdim=True).sqrt())
        return state.index_add(1, torch.tensor(SUBJECT), (noise * sizes[-1] / sizes[0])[None])

    return [
        before(bare.blocks[0], functools.partial(add, 1)),
        *(
            before(block, functools.partial(add, [1, layer]), "per_layer_input", 1)
            for layer, block in enumerate(bare.blocks)
            if hasattr(block, "per_layer_projection")
        ),
    ]


def restored(bare, site, layer, clean, token, units=slice(None)):
    def put(state):
        state = state.clone()
        state[0, token, units] = clean[token, units]
        return state

    return chance(bare, *noise_hooks(bare), bare.hook(site, layer, put))


def traces(model, bare):
    for kind, token in (("resid", SUBJECT[-1]), ("mlp", SUBJECT[-1]), ("attn", -1)):
        found = rr.trace(model, **PROMPT, kind=kind, window=1, token=token, samples=1, noise_std=NOISE)
        corrupted, clean = chance(bare, *noise_hooks(bare)), bare.states(IDS, kind, bare.layers)
        assert (found.p_clean, found.p_corrupted) == pytest.approx((chance(bare), corrupted), rel=1e-4)
        effects = [restored(bare, kind, layer, state, token) - corrupted for layer, state in clean.items()]
        assert_near(found.indirect_effect[0], effects, 1e-3)


def head_traces(model, bare):
    found = rr.trace(model, **PROMPT, kind="head", samples=1, noise_std=NOISE).to_frame()
    corrupted, clean = chance(bare, *noise_hooks(bare)), bare.states(IDS, "head", bare.attention_layers)
    effects = [
        restored(bare, "head", layer, z, -1, units) - corrupted
        for layer, z in clean.items()
        for units in torch.arange(z.shape[1]).chunk(N_HEADS)
    ]
    assert list(found["layer"].unique()) == bare.attention_layers
    assert_near(found["indirect_effect"].tolist(), effects, 1e-3)


def lens(model, bare):
    def unembedded(ids):
        states = bare.states(ids, "resid", bare.layers).values()
        ending = functools.partial(after, bare.blocks[-1])
        return torch.stack([bare.logits(ids, ending(lambda _, state=state: state[None])) for state in states])

    cells = rr.logit_lens(model, **PROMPT).cells.query("position == 'last token'")
    assert_near(cells["probability"].tolist(), unembedded(IDS).softmax(1)[:, 7], 1e-3)
    (missed,) = rr.diagnose(model, FACTS[:1], bos=True).facts.itertuples()
    ids, answer = (make_tokenizer()(text).input_ids for text in ("<s>Oslo is in", " Norway"))
    logits = unembedded(ids)
    ranks = (logits >= logits[:, answer[:1]]).sum(1)
    assert (missed.rank, missed.lens_rank) == (ranks[-1], ranks[:-1].min())


def linear_maps(model, bare):
    def jacobian(text):
        ids, finals = make_tokenizer()(text).input_ids, []
        nudge, at_subject = torch.zeros(D_MODEL, requires_grad=True), torch.eye(len(ids))[-3, :, None]
        bare.logits(
            ids,
            after(bare.blocks[0], lambda state: state + at_subject * nudge),
            after(bare.blocks[-1], finals.append),
        )
        return torch.autograd.grad(finals[0][0, -1], nudge, torch.eye(D_MODEL), is_grads_batched=True)[0]

    texts = ["<s>Lima is in Peru\nOslo is in", "<s>Oslo is in Norway\nLima is in"]
    weight = sum(map(jacobian, texts)) / 2
    assert_near(rr.fit_lre(model, FACTS, layer=0).weight, weight, 1e-3)
    # Where the model has forward derivatives, these products are taken without the Jacobian.
    training = Training(Demonstrated(runner_of(model), Framing(True), "[X] is in"), rr.load_facts(FACTS), 2e9)
    subjects = torch.eye(D_MODEL)[:2, None]
    assert_near(training.applied([0], subjects)[0][0], weight.T[:2], 1e-3)


def edits(model, bare):
    vector, layer = torch.linspace(-1, 1, D_MODEL), bare.attention_layers[0]
    edited = model.with_edits(rr.Steer(0, vector), rr.Ablate(heads=[(layer, 1)]))
    expected = bare.logits(
        IDS,
        bare.hook("resid", 0, lambda state: state + vector),
        bare.hook("head", layer, lambda z: z * (torch.arange(z.shape[-1]) * N_HEADS // z.shape[-1] != 1)),
    )
    assert_near(edited.logits(PROMPT["prompt"], last=True, bos=True), expected)


def mlp_ablation(model, bare):
    found = model.with_edits(rr.Ablate(mlps=[1])).logits(PROMPT["prompt"], last=True, bos=True)
    assert_near(found, bare.logits(IDS, bare.hook("mlp", 1, torch.zeros_like)))


def knockout(model, bare):
    """On the token that changes most, as a change of 1e-4 would be lost in float32's rounding."""
    clean = bare.logits(IDS).detach().softmax(0)
    blocked = [
        bare.logits(IDS, bare.hiding(layer, SUBJECT)).detach().softmax(0) for layer in bare.attention_layers
    ]
    changes = torch.stack(blocked) / clean - 1
    target = int(changes.norm(dim=0).argmax())
    found = rr.knockout(model, **PROMPT | {"target": [target]}, groups=["subject"], window=1).change[
        "subject"
    ]
    expected = changes[:, target]
    assert_near(found[bare.attention_layers], expected, 1e-3)
    assert found.isnan().sum() == len(bare.layers) - len(expected)


def shares(total, states, site):
    """By layer, the state times the total's gradient, for the last token."""
    own = {layer: state for (name, layer), state in states.items() if name == site}
    gradients = torch.autograd.grad(total, list(own.values()), retain_graph=True) if own else ()
    return [
        (state * gradient).detach()[0].select(-2, -1)
        for state, gradient in zip(own.values(), gradients, strict=True)
    ]


def direct_effects(model, bare):
    found, (logits, states) = rr.direct_effects(model, **PROMPT), bare.graph(IDS)
    if cap := getattr(bare.hf.config.get_text_config(), "final_logit_softcapping", None):
        logits = cap * torch.atanh(logits.double() / cap)
    logit, layers = logits[7] - logits.mean(), bare.attention_layers
    assert found.parts["effect"].sum() == pytest.approx(logit.item(), abs=1e-3)
    heads = [share.view(N_HEADS, -1).sum(1) for share in shares(logit, states, "z")]
    assert_near(found.head_effects[0, layers], torch.stack(heads), 1e-3)
    assert_near(found.token_effects[layers], torch.stack(shares(logit, states, "pattern")), 1e-3)
    assert_near(found.mlp_effects[0], torch.stack(shares(logit, states, "mlp")).sum(1), 1e-3)
    for site, column in (("embedding", "embedding"), ("per layer", "layer_embeddings"), ("mixer", "mixers")):
        expected = [float(share.sum()) for share in shares(logit, states, site)]
        assert list(found.facts.get(column, ())) == pytest.approx(
            [sum(expected)] if expected else [], abs=1e-4
        )
    if expected:
        assert_near(found.tables()["mixers"]["effect"].tolist(), expected, 1e-3)
    assert list(found.heads["layer"].unique()) == layers


@functools.lru_cache(maxsize=1)
def recall_of(model):
    return rr.extract(model, EXAMPLES, layout="plain", bos=True)


def by_head(bare, layer, z):
    """[head, d_model]: the projection of each head's z alone, less the bias."""
    projection = bare.projection(layer)
    return projection(torch.block_diag(*z.view(N_HEADS, -1))) - projection(torch.zeros_like(z))


def head_features(model, bare):
    recall, layers = recall_of(model), bare.attention_layers
    prompt, probe = recall.prompts[1], rr.fit_probe(recall, n_features=20, probe="adam", scannable=False)
    _, states = bare.graph(prompt.token_ids)
    features = torch.zeros(len(bare.layers), N_HEADS, D_MODEL)
    features[layers] = torch.stack([by_head(bare, layer, states["z", layer][0, -1]) for layer in layers])
    assert_near(recall.features("att_h")[1], features.detach())

    why = probe.explain(EXAMPLES[1], gxa=False, relation=probe.relations[0], rival=probe.relations[1])
    weights = torch.zeros(features.numel()).index_put((probe.index,), probe.weight[0] - probe.weight[1])
    by_unit = weights.view_as(features) * features
    assert_near(why.head_scores, by_unit.detach().sum(2))
    by_token = torch.stack(shares(by_unit.sum(), states, "pattern"))
    assert_near(why.token_scores[layers], by_token.sum(1))
    of_subject = (recall.features("att_e1_h")[1] * weights.view_as(features)).sum(2)
    assert_near(of_subject[layers], by_token[..., prompt.subject_position])
    assert sorted(set(why.top_heads(100)["layer"])) == layers


def mlp_features(model, bare):
    found, seen = recall_of(model).features("mlp")[1], []
    bare.logits(
        recall_of(model).prompts[1].token_ids,
        *(before(bare.down(layer), seen.append) for layer in bare.layers),
    )
    assert_near(found, torch.stack([state.flatten(0, -2)[-1] for state in seen]))


def propagated_features(model, bare):
    found, layer, seen = recall_of(model).features("mlp_h")[1], bare.attention_layers[-1], []
    with before(bare.down(layer), seen.append):
        _, states = bare.graph(recall_of(model).prompts[1].token_ids)
    direction = torch.linspace(-1, 2, found.shape[-1])
    (share,) = shares(seen[0].flatten(0, -2)[-1] @ direction, {("z", layer): states["z", layer]}, "z")
    assert_near(found[layer] @ direction, share.view(N_HEADS, -1).sum(1), 1e-3)


COLUMNS = {
    "Traces": traces,
    "Head traces": head_traces,
    "Lens, `diagnose`": lens,
    "Linear maps": linear_maps,
    "Steering, head ablation": edits,
    "MLP ablation": mlp_ablation,
    "Knockout": knockout,
    "Direct effects": direct_effects,
    "Head features": head_features,
    "`mlp`": mlp_features,
    "`mlp_h`": propagated_features,
}
NOT_DENSE = {mlp_features: "dense MLPs of one width", propagated_features: "dense MLPs of one width"}
PARALLEL = {propagated_features: "do not read their own layer's attention"}
POST_NORM = {
    **dict.fromkeys([traces, head_traces, linear_maps], "does not follow from patches"),
    **dict.fromkeys([mlp_ablation, direct_effects], "does not add its sublayers' outputs"),
}
# Each architecture's name in the table, and what is refused on it with which words.
ROWS = {
    "gpt2": ("GPT-2", {}),
    "llama": ("LLaMA", {}),
    "mistral": ("Mistral", {}),
    "qwen2": ("Qwen2", {}),
    "qwen3": ("Qwen3", {}),
    "gemma2": ("Gemma 2", {}),
    "gemma3_text": ("Gemma 3", {}),
    "gemma4_text": ("Gemma 4 (dense)", {}),
    "phi3": ("Phi-3", {}),
    "olmo2": ("OLMo 2", {}),
    "granite": ("Granite", {}),
    "opt": ("OPT", {}),
    "bloom": ("BLOOM", {}),
    "mpt": ("MPT", {}),
    "olmo_hybrid": ("OLMo Hybrid", {}),
    "qwen3_5_text": ("Qwen3.5 (hybrid)", {}),
    "lfm2": ("LFM2 (hybrid)", {}),
    "gpt_neox": ("GPT-NeoX", PARALLEL),
    "gptj": ("GPT-J", PARALLEL),
    "phi": ("Phi", PARALLEL),
    "cohere": ("Cohere", PARALLEL),
    "falcon": ("Falcon", PARALLEL),
    "mixtral": ("Mixtral", NOT_DENSE),
    "qwen3_moe": ("Qwen3-MoE", NOT_DENSE),
    "olmoe": ("OLMoE", NOT_DENSE),
    "gpt_oss": ("gpt-oss", NOT_DENSE),
    "deepseek_v3": ("DeepSeek-V3", NOT_DENSE),
    "llama4_text": ("Llama 4", NOT_DENSE),
    "qwen3_next": ("Qwen3-Next (hybrid)", NOT_DENSE),
    "gemma4_moe": ("Gemma 4 (experts)", NOT_DENSE),
    "gemma4": ("Gemma 4 (as E2B)", NOT_DENSE),
    "opt_350m": ("OPT-350m", POST_NORM | PARALLEL),
}
bare_model = functools.lru_cache(maxsize=1)(Bare)


@pytest.mark.parametrize("cell", COLUMNS.values())
@pytest.mark.parametrize(
    "architecture",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in MORE_ARCHITECTURES)) for name in ROWS],
)
def test_a_cell(architecture, cell, monkeypatch):
    monkeypatch.setattr("relrecall.network.running.kernels.FEWEST_WEIGHTS", 0)  # as at a real model's size
    model, bare, (_, refused) = tiny_model(architecture), bare_model(architecture), ROWS[architecture]
    if cell in refused:
        with pytest.raises(rr.RelrecallError, match=refused[cell]):
            cell(model, bare)
    else:
        cell(model, bare)


def support_table():
    """Architectures with the same cells share a row."""
    names = {}
    for name, refused in ROWS.values():
        names.setdefault(tuple("no" if cell in refused else "yes" for cell in COLUMNS.values()), []).append(
            name
        )
    rows = [["Architectures", *COLUMNS], *([", ".join(alike), *cells] for cells, alike in names.items())]
    header, *lines = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *lines])


def test_the_documented_table_is_the_one_that_is_tested():
    assert set(ROWS) == {*ARCHITECTURES, *MORE_ARCHITECTURES}
    assert f"\n\n{support_table()}\n\n" in (ROOT / "docs/models.md").read_text("utf-8"), support_table()
