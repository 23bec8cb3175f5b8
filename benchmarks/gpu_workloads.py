"""Each analysis of facts, beside the batched loop that gives the same numbers."""

import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import batched_loops as loops
import torch
from random_models import make_tokenizer
from torch import Tensor

import relrecall as rr
from relrecall.datasets.templates import fill
from relrecall.linear_maps.prompts import Demonstrated
from relrecall.models.model import runner_of
from relrecall.questions.framing import Framing
from relrecall.tracing.restoring.restoration import default_window
from relrecall.tracing.studies.averages import ROLES

NOISE = {"noise_std": loops.NOISE_STD, "samples": loops.SAMPLES, "seed": loops.SEED, "shared_noise": True}
RELATION = "capital of"


class Workload(NamedTuple):
    """`loop` gets our result, from which it may read which prompts and targets to run. Both give equal numbers."""

    analysis: Callable[[], Any]
    numbers: Callable[[Any], Any] | None = None
    loop: Callable[[Any], Tensor] | None = None


def one_token_words(initial: str) -> list[str]:
    tokens = sorted(make_tokenizer().get_vocab())
    return [token[1:] for token in tokens if re.fullmatch(f"Ġ{initial}[a-z]{{2,}}", token)]


def made_up_facts(count: int) -> rr.Facts:
    """Facts of one relation with distinct subjects, the shortest first. No object's first token is blank."""
    sample, tokenizer = rr.load_facts("sample", relations=[RELATION]), make_tokenizer()
    objects = [fact.object for fact in sample if tokenizer.tokenize(f" {fact.object}")[0] != "Ġ"]
    subjects = map(" ".join, itertools.islice(itertools.permutations(one_token_words("[A-Z]"), 2), count))
    rows = [
        {"subject": subject, "object": name, "relation": RELATION}
        for subject, name in zip(subjects, itertools.cycle(objects))
    ]
    rows.sort(key=lambda row: len(tokenizer.encode(f"{row['subject']} {row['object']}")))
    return rr.load_facts(rows, templates={RELATION: sample.templates[RELATION]})


def prompt_of(text: str, subject: str, target: str | list[int]) -> loops.Prompt:
    """The tokens after a BOS. The subject's are those of its last mention."""
    tokenizer, start = make_tokenizer(), text.rindex(subject)
    encoding = tokenizer(text)
    first, last = (encoding.char_to_token(place) for place in (start, start + len(subject) - 1))
    ids = tokenizer.encode(f" {target}") if isinstance(target, str) else target
    return loops.Prompt([tokenizer.bos_token_id, *encoding.input_ids], range(first + 1, last + 2), ids)


def texts_of(facts: rr.Facts, fact: rr.Fact) -> list[str]:
    return [fill(template, fact.subject)[0] for template in facts.templates[fact.relation]]


def prompts_of(facts: rr.Facts, template: int = 0) -> list[loops.Prompt]:
    return [prompt_of(texts_of(facts, fact)[template], fact.subject, fact.object) for fact in facts]


def total_effects(model: rr.Model, hf: Any, facts: rr.Facts) -> Workload:
    return Workload(
        lambda: rr.trace_facts(model, facts, kinds=[], cache=False, **NOISE),
        lambda result: result.facts[["p_clean", "p_corrupted"]].to_numpy(),
        lambda _: loops.total_effects(hf, prompts_of(facts)),
    )


def mlp_traces(model: rr.Model, hf: Any, facts: rr.Facts) -> Workload:
    def loop(_: rr.KnownFacts) -> Tensor:
        prompts = prompts_of(facts)
        traces = loops.mlp_traces(hf, prompts, default_window(model.n_layers), subject_only=False)
        at_subject = [trace[len(prompt.subject) - 1] for prompt, trace in zip(prompts, traces, strict=True)]
        return torch.stack(at_subject) - loops.total_effects(hf, prompts)[:, 1:]

    return Workload(
        lambda: rr.trace_facts(model, facts, kinds=["mlp"], threshold=-1, cache=False, **NOISE),
        lambda result: result.effects["noise", "mlp"][:, ROLES.index("last subject token")],
        loop,
    )


def consistency(model: rr.Model, hf: Any, facts: rr.Facts) -> Workload:
    def loop(study: rr.Consistency) -> Tensor:
        prompts = [prompt_of(trace.prompt, trace.subject, list(trace.target_ids)) for trace in study.traces]
        loops.total_effects(hf, prompts)
        return torch.cat(loops.mlp_traces(hf, prompts, default_window(model.n_layers), subject_only=True))

    return Workload(
        lambda: rr.consistency(model, facts, threshold=-1, cache=False, **NOISE),
        lambda study: torch.cat([trace.p_restored for trace in study.traces]),
        loop,
    )


def knockout(model: rr.Model, hf: Any, facts: rr.Facts) -> Workload:
    return Workload(
        lambda: rr.knockout(model, facts, cache=False),
        lambda result: torch.stack(list(result.changes.values()), dim=1),
        lambda _: loops.knockout(hf, prompts_of(facts), default_window(model.n_layers)),
    )


def logit_lens(model: rr.Model, hf: Any, facts: rr.Facts) -> Workload:
    return Workload(
        lambda: rr.logit_lens(model, facts, cache=False),
        lambda result: result.cells["probability"].to_numpy(),
        lambda _: loops.logit_lens(hf, prompts_of(facts))["probability"].permute(1, 2, 0).flatten(),
    )


def direct_effects(model: rr.Model, hf: Any, facts: rr.Facts) -> Workload:
    return Workload(
        lambda: rr.direct_effects(model, facts, by_source=False, cache=False),
        lambda result: result.head_effects,
        lambda _: loops.direct_effects(hf, prompts_of(facts)),
    )


def knowledge(model: rr.Model, hf: Any, facts: rr.Facts) -> Workload:
    def loop(_: rr.Knowledge) -> Tensor:
        names = facts.objects[RELATION]
        targets = [make_tokenizer().encode(f" {name}") for name in names]
        asked = [
            (fact, prompt_of(text, fact.subject, [])) for fact in facts for text in texts_of(facts, fact)
        ]
        prompts = [prompt._replace(target=target) for _, prompt in asked for target in targets]
        chances = loops.probabilities(hf, prompts).view(len(asked), -1)
        return chances[range(len(asked)), [names.index(fact.object) for fact, _ in asked]]

    return Workload(
        lambda: rr.knowledge(model, facts, cache=False),
        lambda result: result.prompts["probability"].to_numpy(),
        loop,
    )


def repair(model: rr.Model, hf: Any, facts: rr.Facts) -> Workload:
    def gains(result: rr.Repair) -> Tensor:
        whole = torch.tensor(result.layers["gain"].tolist()).view(3, -1).T
        return torch.cat([whole, torch.tensor(result.heads["gain"].tolist()).view(len(whole), -1)], dim=1)

    return Workload(
        lambda: rr.repair(model, [(*texts_of(facts, fact)[:2], fact.object) for fact in facts]),
        gains,
        lambda _: loops.repair(hf, prompts_of(facts), prompts_of(facts, 1)),
    )


def linear_map(model: rr.Model, hf: Any, facts: rr.Facts) -> Workload:
    layer = model.n_layers // 2
    demonstrated = Demonstrated(runner_of(model), Framing(True, False), facts.templates[RELATION][0])

    def loop(_: rr.LRE) -> Tensor:
        questions = [demonstrated.question(fact.subject, facts) for fact in facts]
        prompts = [loops.Prompt(list(each.ids), range(*each.subject_range), []) for each in questions]
        return torch.stack([loops.jacobian(hf, prompt, layer) for prompt in prompts]).mean(0)

    return Workload(lambda: rr.fit_lre(model, facts, layer=layer), lambda lre: lre.weight, loop)


# The next two choose their own prompts or heads as they go, so a loop would have to repeat their code.
def diagnose(model: rr.Model, hf: Any, facts: rr.Facts) -> Workload:
    return Workload(lambda: rr.diagnose(model, facts, cache=False))


def ablate_heads(model: rr.Model, hf: Any, facts: rr.Facts) -> Workload:
    recall = rr.extract(model, rr.load_examples("sample", order="subject-first")[: len(facts)])
    return Workload(lambda: rr.ablate_heads(None, recall, heads=[(0, 0), (1, 1), (1, 2), (2, 0)]))


# How many facts each gets. On 32 layers, no loop then runs more than about 400,000 tokens.
WORKLOADS: dict[Callable[[rr.Model, Any, rr.Facts], Workload], int] = {
    total_effects: 1024,
    mlp_traces: 16,
    consistency: 8,
    knockout: 256,
    logit_lens: 1024,
    direct_effects: 1024,
    knowledge: 512,
    repair: 16,
    linear_map: 2,
    diagnose: 128,
    ablate_heads: 64,
}
