"""Linear relational embeddings, against one vectorised Jacobian per layer and training fact, on a cached prefix."""

import torch
from loops import hf
from measuring import agree, compare, peak_growth, timed
from torch import Tensor
from workloads import sized, tracing_model

import relrecall as rr
from relrecall.linear_maps.estimation import Training
from relrecall.linear_maps.prompts import Demonstrated, states_of
from relrecall.models.model import runner_of
from relrecall.questions.framing import Framing
from relrecall.questions.question import Question

TEMPLATE, BUDGET = "[X] is the capital of", 2**30
model = tracing_model()
relation = sized("P1376", next(iter(rr.load_facts("sample").templates)))
facts = rr.load_facts(sized("pararel", "sample"), relations=[relation], per_relation=22)
training, tested, layers = facts[:2], facts[2:], list(range(model.n_layers - 1))
prompts = Demonstrated(runner_of(model), Framing(True, False), TEMPLATE)


def jacobian(question: Question, layer: int) -> Tensor:
    ids, position = torch.tensor([question.ids]), question.subject_tokens[-1]
    past = hf.transformer(ids[:, :position], use_cache=True).past_key_values

    def final_state(change: Tensor) -> Tensor:
        finals = []
        at_subject = torch.nn.functional.pad(change[None], (0, 0, 0, ids.shape[1] - position - 1))
        with (
            hf.transformer.h[layer].register_forward_hook(lambda _, __, state: state + at_subject),
            hf.transformer.h[-1].register_forward_hook(lambda _, __, state: finals.append(state[0, -1])),
        ):
            hf.transformer(ids[:, position:], past_key_values=past)
        return finals[0]

    return torch.autograd.functional.jacobian(final_state, torch.zeros(model.d_model), vectorize=True)


def plain_map(layer: int) -> Tensor:
    return torch.stack([jacobian(prompts.question(fact.subject, training), layer) for fact in training]).mean(
        0
    )


subjects = states_of(prompts.runner, [prompts.question(fact.subject, training) for fact in tested]).subject
Training(prompts, training, BUDGET).applied(layers[-1:], subjects)
times, weights = zip(*(timed(lambda layer=layer: plain_map(layer)) for layer in layers), strict=True)
weights, middle = torch.stack(weights), len(layers) // 2

seconds, megabytes, lre = peak_growth(lambda: rr.fit_lre(model, training, layer=middle, template=TEMPLATE))
agreement = f"{agree(lre.weight, weights[middle], 1e-3)}; {megabytes:.0f} MB"
compare("one layer's map", times[middle], seconds, None, agreement)
seconds, maps = timed(lambda: Training(prompts, training, BUDGET).maps(layers))
compare("every layer's map", sum(times), seconds, None, agree(maps.weight, weights, 1e-3))
seconds, (products, _) = timed(lambda: Training(prompts, training, BUDGET).applied(layers, subjects))
expected = torch.einsum("lzs,nls->lnz", weights, subjects[:, layers])
scale = expected.abs().max()
compare(
    f"faithfulness sweep, {len(tested)} subjects",
    sum(times),
    seconds,
    None,
    agree(products / scale, expected / scale, 1e-4),
)
