"""The states by which a probe knows its model again."""

import weakref

import torch

from relrecall.datasets.examples import make_example
from relrecall.models.recognition import REFERENCE_SENTENCE, ReferenceStates
from relrecall.network.loading.tracking import Tracker
from relrecall.network.runner import Runner
from relrecall.probing.activations.capture import capture
from relrecall.probing.activations.features import FEATURES, Projection
from relrecall.probing.activations.prompts import Prompter, Wording
from relrecall.probing.activations.store import ExampleFactors

# A probe checks its model at every use. While no byte of the weights has changed, that needs no second pass.
_latest: "weakref.WeakKeyDictionary[Tracker, tuple[object, ReferenceStates]]" = weakref.WeakKeyDictionary()


def reference_states(runner: Runner, feature: str, wording: Wording) -> ReferenceStates:
    prompt = Prompter(runner.tokenizer, wording).prompt(make_example(*REFERENCE_SENTENCE))
    summed = Projection(runner.unedited, "mlp" if FEATURES[feature].in_mlp else "attention")
    key = (
        runner.hash_weights(with_buffers=True),
        runner.compute_dtype,
        FEATURES[feature].in_mlp,
        prompt.token_ids,
    )
    known = _latest.get(runner.tracker)
    if known is None or known[0] != key or not runner.unedited.is_cacheable:
        factors = next(capture(runner.unedited, [prompt], summed.factors))
        states = summed.everything(ExampleFactors(factors, summed.factors, runner.device))[0, :, 0]
        # Each layer counts equally, whatever its scale.
        known = key, ReferenceStates(torch.nn.functional.normalize(states, dim=-1).cpu(), prompt.token_ids)
        _latest[runner.tracker] = known
    return known[1]
