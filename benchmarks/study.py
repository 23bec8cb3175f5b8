"""A consistency study against a ROME-style loop that also gates on total effect and traces subjects only."""

from collections import defaultdict

import loops
import torch
from measuring import agree, compare, products, timed
from relrecall.questions.query import make_query
from workloads import THRESHOLD, study_facts, tracing_model

import relrecall as rr
from relrecall.datasets.templates import fill
from relrecall.models.model import runner_of
from relrecall.tracing.gate import NON_FACTUAL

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
        queries = [
            make_query(runner, *fill(template, fact.subject)) for template in facts.templates[fact.relation]
        ]
        runs = [loops.run(list(query.ids), query.n_subject) for query in queries]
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
                    needed[queries[number]].append(target)
        for query, targets in needed.items():
            found = loops.trace(list(query.ids), query.n_subject, "mlp", query.n_subject, targets)
            maps |= {(query.text, target): found[..., place] for place, target in enumerate(targets)}
    return maps


with products() as totals:
    quick, study = timed(
        lambda: rr.consistency(
            model, facts, noise_std=loops.NOISE_STD, window=loops.WINDOW, threshold=THRESHOLD, cache=False
        )
    )
slow, expected = timed(plain)
found = {(each.prompt, *each.target_ids): each.p_restored for each in study.traces}
if found.keys() != expected.keys():
    raise SystemExit("The two studies traced different prompts.")
agreement = agree(torch.cat([found[key] for key in expected]), torch.cat(list(expected.values())), 1e-4)
compare(f"Consistency study, {len(facts)} subjects, {len(found)} traces", slow, quick, totals, agreement)
