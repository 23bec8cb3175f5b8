"""A consistency study against a ROME-style loop that also gates on total effect and traces subjects only."""

from collections import defaultdict

import loops
import torch
from measuring import agree, compare, products, timed
from workloads import THRESHOLD, study_facts, tracing_model

import relrecall as rr
from relrecall.models.model import runner_of
from relrecall.questions.framing import Framing
from relrecall.tracing.gate import NON_FACTUAL

AS_IN_THE_LOOP = {"noise_std": loops.NOISE_STD, "window": loops.WINDOW, "shared_noise": True, "bos": False}
model, facts = tracing_model(), study_facts()
runner = runner_of(model)
objects = {
    relation: [model.tokenizer.continuation("in", f" {name}") for name in names]
    for relation, names in facts.objects.items()
}
candidates = {
    relation: {ids[0] for ids in tokenised if len(ids) == 1} for relation, tokenised in objects.items()
}


def plain() -> dict[tuple[str, int], torch.Tensor]:
    maps = {}
    for fact in facts:
        questions = Framing(bos=False).of_fact(runner, facts, fact)
        runs = [loops.run(list(question.ids), len(question.subject_tokens)) for question in questions]
        ranked = runs[0][0].topk(10).indices.tolist()
        needed = defaultdict(list)
        for target in {ranked[0], *[token for token in ranked if token in candidates[fact.relation]][:1]}:
            passing = [
                n
                for n, (clean, corrupted) in enumerate(runs)
                if clean[target] - corrupted[target] >= THRESHOLD
            ]
            if (
                len(passing) > 1
                and passing[0] == 0
                and model.tokenizer.decode([target]).strip() not in NON_FACTUAL
            ):
                for number in passing:
                    needed[questions[number]].append(target)
        for question, targets in needed.items():
            found = loops.trace(
                list(question.ids), len(question.subject_tokens), "mlp", len(question.subject_tokens), targets
            )
            maps |= {(question.text, target): found[..., place] for place, target in enumerate(targets)}
    return maps


with products() as totals:
    quick, study = timed(
        lambda: rr.consistency(model, facts, **AS_IN_THE_LOOP, threshold=THRESHOLD, cache=False)
    )
slow, expected = timed(plain)
found = {(each.prompt, *each.target_ids): each.p_restored for each in study.traces}
if found.keys() != expected.keys():
    raise SystemExit("The two studies traced different prompts.")
agreement = agree(torch.cat([found[key] for key in expected]), torch.cat(list(expected.values())), 1e-4)
compare(f"Consistency study, {len(facts)} subjects, {len(found)} traces", slow, quick, totals, agreement)
