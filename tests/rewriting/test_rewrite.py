"""Rewriting against the method's formulas on the bare model, and against the output of ROME's code."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import DATA, needs_data
from tiny import adopt, assert_far, assert_near, hf_blocks, hf_part, make_hf, make_tokenizer, tiny_model

import relrecall as rr
from relrecall.cli import main
from relrecall.rewriting import rewrite as rewriting_module
from relrecall.rewriting import values

TEXTS = list(dict.fromkeys(example.text for example in rr.load_examples("sample")))[:40]
OPTIONS = dict(texts=TEXTS[3:], held_out=TEXTS[:3], prefixes=["It rained"])
FACTS = [
    rr.Fact(
        "Tokyo",
        "Japan",
        "",
        "Tokyo is in",
        rival="Peru",
        paraphrases=["So Tokyo lies in"],
        neighbours=["Osaka is in"],
    ),
    rr.Fact(
        "Tay Bridge", "Scotland", "", "The Tay Bridge is in", rival="the south", neighbours=["Perth is in"]
    ),
]


@pytest.fixture(scope="module")
def rewriting(model):
    return rr.rewrite(model, FACTS, layer=0, **OPTIONS)


@pytest.fixture
def few_steps(monkeypatch, cache):
    """With a cache of its own, as these values are not the method's."""
    monkeypatch.setattr(values, "EVALUATIONS", 2)


class Bare:
    """The method in layer 0, one prompt at a time."""

    def __init__(self, architecture):
        self.hf, self.tokenizer = make_hf(architecture).requires_grad_(False), make_tokenizer()
        self.matrix = hf_part(hf_blocks(self.hf)[0], "mlp.down_proj", "mlp.c_proj")
        self.is_gpt2 = architecture == "gpt2"

    def ids(self, text):
        return self.tokenizer(f"<s>{text}").input_ids

    def run(self, ids, position=0, change=0):
        """Log-probabilities, and the matrix's inputs and outputs."""
        seen = []

        def hook(module, args, output):
            seen.extend([args[0][0], output[0].clone()])
            output[0, position] += change

        with self.matrix.register_forward_hook(hook):
            return self.hf(torch.tensor([ids])).logits[0].log_softmax(-1), *seen

    def value(self, fact):
        prompts = [fact.prompt, f"It rained. {fact.prompt}"]
        ends = [len(self.ids(text[: text.index(fact.subject)] + fact.subject)) - 1 for text in prompts]
        new, alone = self.tokenizer(f" {fact.rival}").input_ids, self.ids(fact.subject)
        keys, outputs = zip(
            *(
                [part[end] for part in self.run(self.ids(text))[1:]]
                for text, end in zip(prompts, ends, strict=True)
            ),
            strict=True,
        )
        unit = 1 if self.is_gpt2 else outputs[0].square().mean().sqrt() / 0.7
        size, original = outputs[0].norm() / unit, self.run(alone)[0][-1]
        change, losses = torch.zeros(32, requires_grad=True), []
        optimiser = torch.optim.Adam([change], lr=0.5)
        for _ in range(20):
            optimiser.zero_grad()
            said = [
                self.run(self.ids(text) + new[:-1], end, change * unit)[0][-len(new) :][
                    range(len(new)), new
                ].mean()
                for text, end in zip(prompts, ends, strict=True)
            ]
            edited = self.run(alone, -1, change * unit)[0][-1]
            loss = (
                -sum(said) / 2 + 0.0625 * edited.exp() @ (edited - original) + 0.5 * change.norm() / size**2
            )
            losses.append(loss.item())
            if loss < values.GOOD_ENOUGH or len(losses) == 20:
                return keys[0], sum(keys) / 2, change.detach() * unit, losses
            loss.backward()
            optimiser.step()
            change.data *= min(1, 3 * size / change.data.norm())


@pytest.mark.parametrize("architecture", [pytest.param("gpt2", marks=pytest.mark.slow), "gemma2"])
def test_the_update_follows_the_formulas(architecture, monkeypatch, cache):
    bare, model = Bare(architecture), tiny_model(architecture)
    # Between the two facts' lowest losses, so that one stops early and the other goes on.
    monkeypatch.setattr(values, "GOOD_ENOUGH", np.mean([min(bare.value(fact)[3]) for fact in FACTS]))
    keys, mean_keys, changes, losses = zip(*map(bare.value, FACTS), strict=True)
    assert min(map(len, losses)) < max(map(len, losses))
    ordinary = torch.cat([bare.run(bare.ids(text))[1][1:] for text in TEXTS[3:]]).double()
    moment = ordinary.T @ ordinary / len(ordinary)
    moment += 1e-4 * moment.diag().mean() * torch.eye(len(moment))
    K0, K, D = (torch.stack(part).T.double() for part in (keys, mean_keys, changes))
    U = moment.inverse() @ K

    found = rr.rewrite(model, FACTS, layer=0, **OPTIONS | {"texts": TEXTS})  # the held-out ones are left out
    for own, expected in zip(found.losses, losses, strict=True):
        assert_near(own[~own.isnan()], expected, 1e-3)
    assert_near(found.edit.writes.T @ found.edit.reads, D @ (U.T @ K0).inverse() @ U.T, 5e-3)
    before, after = (
        rr.ask(each, FACTS).read("down", token="subject", layer=0) for each in (model, found.apply(model))
    )
    assert_near(after - before, found.changes)


@needs_data
@pytest.mark.slow
@pytest.mark.parametrize("case", [0, 1])
def test_it_equals_the_authors_code(case, gpt2):
    expected = json.loads((DATA.parent / "expected/rome_edit_gpt2.json").read_text())
    case, news = expected["cases"][case], json.loads((DATA / "fewrel/val_nyt.json").read_text())
    model, prompt = gpt2.with_framing(bos=False), case["template"].replace("[X]", case["subject"])
    found = rr.rewrite(
        model,
        [rr.Fact(case["subject"], case["object"], "", prompt, rival=case["new_object"])],
        layer=case["layer"],
        texts=[" ".join(row["tokens"]) for rows in news.values() for row in rows[:16]],
        ridge=0,
        held_out=TEXTS[:2],
    )
    assert found.settings["text_tokens"] == 17_071 and found.settings["prefixes"] == expected["prefixes"]
    assert found.losses[0].tolist() == pytest.approx(case["losses"], abs=2e-3)
    assert float((found.edit.reads.T @ found.edit.writes).norm()) == pytest.approx(
        case["update_norm"], rel=1e-3
    )
    after = case["log_probability_after"]
    for name, answer in (("true", case["object"]), ("new", case["new_object"])):
        scores = rr.ask(found.apply(model), list(after), target=answer).log_probability()
        assert scores.tolist() == pytest.approx([each[name] for each in after.values()], abs=0.005)
    assert found.continuations["after"][0].startswith(f" {case['new_object']}")


def test_its_scores_are_those_of_the_model_that_it_gives_also_once_saved(model, rewriting, tmp_path):
    loaded = rr.load(rewriting.save(tmp_path))
    edited = loaded.apply(model)
    again = rr.score_edit(model, edited, FACTS, held_out=TEXTS[:3], cache=False)
    assert_near(again.prompts["margin_after"].to_numpy(), rewriting.prompts["margin_after"].to_numpy())
    assert again.perplexity == pytest.approx(rewriting.perplexity, rel=1e-4)
    assert list(loaded.continuations["after"]) == edited.generate(FACTS, 12)
    assert not model.edits and loaded.edits == edited.edits
    assert (rr.compare([rewriting, again]).differences["difference"] == 0).all()


def test_a_fact_is_rewritten_alike_alone_and_on_the_plain_path(model, rewriting):
    alone = rr.rewrite(model, FACTS[1:], layer=0, fast=False, **OPTIONS)
    assert_near(rewriting.apply_each(model)[1].logits(FACTS[1]), alone.apply(model).logits(FACTS[1]), 2e-3)


def test_a_second_edit_goes_on_top_and_reuses_the_second_moment(model, rewriting, passes, few_steps):
    first = rr.rewrite(model, FACTS[:1], layer=0, **OPTIONS)
    n_tokens, edited = sum(torch.as_tensor(each).numel() for each in passes), first.apply(model)
    passes.clear()
    second = rr.rewrite(edited, FACTS[1:], layer=0, **OPTIONS)
    assert (
        sum(torch.as_tensor(each).numel() for each in passes) < n_tokens - first.settings["text_tokens"] / 2
    )
    assert len(second.apply(edited).edits) == 2
    for wrong, cause in ((model, "on top of 1 edit"), (second.apply(edited), "already")):
        with pytest.raises(rr.RelrecallError, match=cause):
            second.apply(wrong)
    with pytest.raises(rr.RelrecallError, match="not the ones it saw"):
        rewriting.apply(adopt(make_hf("llama", seed=1)))


def test_the_layer_is_chosen_on_other_subjects_and_texts(model, few_steps, monkeypatch):
    monkeypatch.setattr(rewriting_module, "TRIAL_SIZE", 2)
    fact = rr.Fact("Osaka", "Japan", "", "Osaka is in", rival="Peru")
    found = rr.rewrite(model, [fact], **OPTIONS)
    assert list(found.trial.by_layer) == [0, 1] and found.layer == found.trial.best_layer
    assert "Osaka" not in set(found.trial.facts["subject"]) and set(found.prompts["subject"]) == {"Osaka"}
    assert found.trial.settings["held_out_hash"] != found.settings["held_out_hash"]
    assert "a trial on other facts chose" in repr(found)


def test_a_context_and_a_chat_are_kept_and_the_subject_is_found(model, few_steps, monkeypatch):
    monkeypatch.setattr(rewriting_module, "TRIAL_SIZE", 1)
    fact, framing = replace(FACTS[0], context="It is so.", neighbours=()), dict(chat="Where is {subject}?")
    found = rr.rewrite(model, [fact], **OPTIONS, **framing)
    keys = rr.ask(model, [fact], **framing).read("activation", token="subject", layer=found.layer)
    assert_near(found.keys, keys)
    with pytest.raises(rr.RelrecallError, match="neighbour's prompt"):
        rr.rewrite(model, FACTS, **OPTIONS, **framing)


def test_tracing_after_the_edit_follows_the_new_objects(model, rewriting):
    options = dict(kind="mlp", samples=2, threshold=-1)
    traced = rewriting.trace(model, **options).facts.query("measure == 'clean probability'")
    assert_near(traced["baseline"].to_numpy(), rr.ask(model, FACTS).log_probability().exp())
    assert_near(
        traced["value"].to_numpy(), rewriting.prompts.query("measure == 'efficacy'")["p_after"].to_numpy()
    )
    assert [(fact.object, fact.rival) for fact in rewriting.new_facts] == [(f.rival, f.object) for f in FACTS]


def test_layers_are_tried_fact_by_fact_beside_each_facts_own_trace(model, rewriting, monkeypatch, tmp_path):
    def ungated(*arguments, **options):
        return rr.trace_facts(*arguments, **options, threshold=-1)

    monkeypatch.setattr("relrecall.rewriting.layers.trace_facts", ungated)
    facts = [FACTS[0], replace(FACTS[0], rival="Chad"), FACTS[1]]
    tried = rr.load(rr.rewrite_layers(model, facts, **OPTIONS).save(tmp_path))
    assert list(tried.by_layer) == [0, 1] and len(tried.figures()) == 2
    own = tried.facts.query("layer == 0")
    before, after = (
        rr.ask(each, FACTS[1:]).log_probability(answer=FACTS[1].rival).exp()
        for each in (model, rewriting.apply_each(model)[1])
    )
    assert_near(own["success"].to_numpy()[2:], (after - before) / (1 - before), 0.02)
    effects = ungated(model, FACTS, kind="mlp").effects["noise", "mlp"][:, 2, 0]
    assert_near(own["indirect_effect"].to_numpy(), effects[[0, 0, 1]], 0.02)
    assert_far(effects[0], effects[1])


def test_the_best_layer_wrecks_no_model_and_a_trace_that_predicts_is_seen_to(rewriting):
    def layer(successes, *, rise=0.0, margin=1.0):
        prompts = rewriting.prompts[:1].loc[[0] * 12].reset_index(drop=True)
        prompts = prompts.assign(fact=range(12), p_before=0.0, p_after=successes, margin_after=margin)
        return rr.EditScores(
            prompts=prompts, texts=rewriting.texts.eval(f"loss_after = loss_before + {rise} * tokens")
        )

    noise, trace = np.random.default_rng(0).uniform(size=(2, 3, 12))
    by_layer = {0: layer(trace[0], rise=0.41), 1: layer(trace[1], margin=-1.0), 2: layer(trace[2], rise=0.4)}
    tried = rr.RewritingByLayer(by_layer=by_layer)
    assert tried.best_layer == 2 and list(tried.scores["wrecked"]) == [1, 0, 0]
    tied = rr.RewritingByLayer(by_layer={3: by_layer[2], 5: layer(trace[2], rise=0.1), 7: by_layer[1]})
    assert tied.best_layer == 5 and "3 and 5" in repr(tied) and "7" not in repr(tied)
    places = tried.facts[["fact", "layer"]].assign(total_effect=noise.ravel())
    telling, idle = (
        replace(tried, effects=places.assign(indirect_effect=(each * noise).ravel())).explained
        for each in (trace, noise)
    )
    assert telling["both"] == pytest.approx(1) and idle["layer"] <= idle["both"] < 0.4
    assert idle["layer"] == pytest.approx(trace.mean(1).var() / trace.var())


@pytest.mark.parametrize(
    ("facts", "options", "cause"),
    [
        ([FACTS[0], replace(FACTS[1], rival=None)], {}, "no rival, such as that of 'Tay Bridge'"),
        (
            [dict(subject="Oslo", object="Norway", prompt="Oslo is in", rival="Norway")],
            {},
            "is a right answer",
        ),
        ([FACTS[0], replace(FACTS[0], rival="Chad")], {}, "several new objects.*'Peru'.*'Chad'"),
        ([FACTS[0], replace(FACTS[0], prompt="Tokyo speaks", rival="Urdu")], {}, "one key.*is in.*speaks"),
        ([rr.Fact("A", "b", "", "A is in", rival="c")], {"bos": False}, "attention sink"),
        (FACTS, {"texts": TEXTS[3:4] * 50}, "at least 96"),
        (FACTS, {"texts": "Some text"}, "no file"),
        (FACTS, {"held_out": []}, "no text"),
        (FACTS, {"layer": 2}, "the last"),
        (FACTS, {"layer": 3}, "no layer 3"),
        (FACTS, {"ridge": -1}, "ridge"),
        (FACTS, {"prefixes": [""]}, "prefixes"),
    ],
)
def test_bad_input_is_refused(model, facts, options, cause):
    with pytest.raises(rr.RelrecallError, match=cause):
        rr.rewrite(model, facts, **OPTIONS | {"layer": 0} | options)


@pytest.mark.parametrize("layer", [None, 0])
def test_a_mixture_of_experts_is_refused(layer):
    with pytest.raises(rr.RelrecallError, match="mixture of experts"):
        rr.rewrite(tiny_model("mixtral"), FACTS, layer=layer, **OPTIONS)


def test_keys_that_a_layer_cannot_tell_apart_are_named(few_steps):
    hf = make_hf("llama")
    hf.model.layers[0].self_attn.o_proj.weight.data.zero_()  # so a key is that of the last token alone
    facts = [FACTS[0], FACTS[1], replace(FACTS[1], subject="Forth Bridge", prompt="The Forth Bridge is in")]
    with pytest.raises(rr.RelrecallError, match=r"apart.*Tay Bridge.*Forth Bridge"):
        rr.rewrite(adopt(hf), facts, layer=0, **OPTIONS)


@needs_data
def test_the_default_texts_are_real_and_apart(model, few_steps):
    found = rr.rewrite(model, FACTS[:1], layer=0)
    assert 6 * 48 <= found.settings["text_tokens"] < 12 * 48 and len(found.texts) == 50
    assert not any("FewRel" in warning for warning in found.warnings)


@pytest.mark.slow
def test_the_commands_report_and_save_the_model(folder, tmp_path, capsys, few_steps):
    (tmp_path / "texts.txt").write_text("\r\n".join(TEXTS[3:]), "utf-8-sig")
    (tmp_path / "held.txt").write_text("\n".join(TEXTS[:3]), "utf-8")
    rr.load_facts(FACTS).to_frame().to_csv(tmp_path / "facts.csv", index=False)
    files = {"data": "facts.csv", "texts": "texts.txt", "held-out": "held.txt"}
    flags = ["--model", folder, "--json", *(f"--{flag}={tmp_path / name}" for flag, name in files.items())]
    outputs = ["--out", str(tmp_path / "report"), "--save-model", str(tmp_path / "edited")]
    assert main(["rewrite", *flags, "--layer", "0", *outputs]) == 0
    expected = rr.rewrite(folder, FACTS, layer=0, texts=TEXTS[3:], held_out=TEXTS[:3])
    assert json.loads(capsys.readouterr().out)["perplexity"] == pytest.approx(expected.perplexity)
    assert_near(rr.load_model(tmp_path / "edited").logits(FACTS[0]), expected.apply(folder).logits(FACTS[0]))
    assert main(["rewrite-layers", *flags, "--layers", "1", "--out", str(tmp_path / "layers")]) == 0
    assert json.loads(capsys.readouterr().out)["best_layer"] == 1


@pytest.mark.slow
def test_workers_rewrite_and_run_an_edited_model(folder, rewriting, cache, passes):
    distributed = pytest.importorskip("distributed")
    options = dict(n_workers=1, host="127.0.0.1", dashboard_address=None, worker_dashboard_address=None)
    with (
        distributed.LocalCluster(**options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        remote = rr.rewrite(folder, FACTS, layer=0, client=client, **OPTIONS)
    assert_near(remote.prompts["margin_after"].to_numpy(), rewriting.prompts["margin_after"].to_numpy(), 1e-3)
    assert sum(torch.as_tensor(each).numel() for each in passes) < remote.settings["text_tokens"]
