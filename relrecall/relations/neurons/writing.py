"""The tokens that a neuron writes."""

from dataclasses import replace

import pandas as pd
import torch

from relrecall.experiments.questions import Questions
from relrecall.network.editing.edits import Replace
from relrecall.network.runner import Runner
from relrecall.network.running.weights import Unembedding
from relrecall.questions.asking import Asked
from relrecall.questions.framing import Framing
from relrecall.questions.resuming import Run

NEURONS, TOKENS = 5, 5  # of each ranking of a relation; and of each neuron


def tokens_written(runner: Runner, neurons: pd.DataFrame) -> pd.Series:
    """For the first neurons, the tokens whose logits their output raises most, at their mean `activation`.

    The output is measured, so that it has any norm or factor that follows the MLP. In one pass, each neuron fires
    alone at one token, and its layer is silent at the next.
    """
    filler = Asked([replace(Framing(None).question(runner, " ".join("a" * 2 * NEURONS)), target=(0,))], {})
    final, written = Unembedding(runner.network), pd.Series("", neurons.index)
    silent = torch.zeros(runner.invariants.shape(("activation", 0)))
    for _, own in neurons[neurons["rank"] <= NEURONS].groupby(["relation", "ranking"]):
        edits = []
        for place, row in enumerate(own.itertuples()):
            firing = silent.index_fill(0, torch.tensor(row.neuron), row.activation)
            edits.append(Replace("activation", row.layer, firing, token=2 * place))
            edits.append(Replace("activation", row.layer, silent, token=2 * place + 1))
        run = Run(runner.with_only([*runner.edits, *edits]), cache=False)
        added = Questions(run, filler).read("mlp", token=None)[0][list(own["layer"])]
        outputs = torch.stack([mlp[2 * place] - mlp[2 * place + 1] for place, mlp in enumerate(added)])
        logits = final.project(
            final.norm[0](outputs.to(final.device))
        ).cpu()  # the norm's scale changes no rank
        written[own.index] = [
            ", ".join(repr(runner.tokenizer.decode([token])) for token in row.topk(TOKENS).indices.tolist())
            if row.any()
            else ""
            for row in logits
        ]
    return written
