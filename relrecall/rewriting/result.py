"""What `rewrite` returns, and its page."""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.comparing.compare import compare
from relrecall.comparing.edit_scores import EditScores
from relrecall.comparing.paired import Paired
from relrecall.datasets.facts import Facts, with_one_object
from relrecall.errors import RelrecallError, keeps_warnings
from relrecall.models.load import ModelLike, load_model, load_runner
from relrecall.models.model import Model
from relrecall.models.recognition import REFERENCE_SENTENCE, ReferenceStates, require_same_states
from relrecall.network.editing.edits import AddLowRank
from relrecall.network.runner import Runner
from relrecall.network.running.passes import Path
from relrecall.plurals import counted
from relrecall.questions.engine.batches import read_states
from relrecall.questions.framing import Framing
from relrecall.results.phrases import describe_framing, describe_layers, describe_model
from relrecall.results.result import Page
from relrecall.rewriting.layers_result import RewritingByLayer
from relrecall.rewriting.rewriter import Solution
from relrecall.tracing.trace import trace_facts
from relrecall.views.blocks import Heading, Lead, Table


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Rewriting(EditScores):
    """A change to one MLP's weights that holds some new facts, with its `EditScores`.

    Attributes:
        rewritten: The facts, each with its new object as its `rival`.
        layer: The MLP's layer.
        keys: [fact, d_mlp]: the MLP's key at the subject's last token, in each fact's prompt.
        directions: [fact, d_mlp]: the inverse of the second moment, times the fact's mean key over the prefixes.
        changes: [fact, d_model]: what the output matrix adds for each key.
        losses: [fact, evaluation]: the loss on the way to each change; NaN after it has stopped.
        continuations: For the first facts, what the model goes on to say `before` and `after`.
        trial: The trial on other facts that chose the layer; None if it was given.
        reference: The states by which `apply` knows the model again.
    """

    rewritten: Facts
    layer: int
    keys: Float[Tensor, "fact d_mlp"]
    directions: Float[Tensor, "fact d_mlp"]
    changes: Float[Tensor, "fact d_model"]
    losses: Float[Tensor, "fact evaluation"]
    continuations: pd.DataFrame
    trial: RewritingByLayer | None
    reference: Float[Tensor, "layer d_model"]

    @property
    def edit(self) -> AddLowRank:
        """The change to the weights, as an edit."""
        return self._solution.edit()

    @property
    def new_facts(self) -> Facts:
        """The facts as the edited model should have them, for any analysis: the old object is now the rival."""
        return self.rewritten.exchanged()

    def apply(self, model: ModelLike) -> Model:
        """The edited model, which every analysis takes. It shares the weights of `model`, which stays as it is.

        Args:
            model: The model that was rewritten, with any edits that it had then.
        """
        return self._recognised(model).with_edits(self.edit)

    def apply_each(self, model: ModelLike) -> list[Model]:
        """For each fact, a model with its edit alone, as `score_edit` takes them.

        Args:
            model: As for `apply`.
        """
        return list(map(self._recognised(model).with_edits, self._solution.each_alone()))

    @keeps_warnings
    def trace(self, model: ModelLike, **options: Any) -> Paired:
        """Trace the old objects "before" the edit and the new ones "after" it, and compare them fact by fact.

        For the edited model's whole maps, call `trace_facts` on it with `new_facts`.

        Args:
            model: As for `apply`.
            options: Those of `trace_facts`. By default the `threshold` is 0, so that a fact that was hardly known
                has a trace to pair, and the framing is that of the rewriting.
        """
        model, framing = self._recognised(model), Framing.saved_in(self.settings)
        framed = {"bos": framing.bos, "chat": framing.chat, "context": framing.context}
        options = framed | {"occurrence": self.settings.get("occurrence"), "threshold": 0.0} | options
        old = with_one_object(self.rewritten)
        # Both traces lack whatever was left out, so their rows still correspond.
        old = replace(
            old, left_out=(), settings={name: own for name, own in old.settings.items() if name != "left_out"}
        )
        before = trace_facts(model, old, **options)
        after = trace_facts(model.with_edits(self.edit), old.exchanged(), **options)
        return compare({"before": before, "after": after}, by="order")

    def summary(self) -> dict[str, Any]:
        return {"layer": self.layer} | super().summary()

    def tables(self) -> dict[str, pd.DataFrame]:
        trial = {} if self.trial is None else {"trial": self.trial.scores}
        return super().tables() | {"continuations": self.continuations} | trial

    def page(self) -> Page:
        settings = self.settings
        yield Lead(
            f"{counted(len(self.rewritten), 'fact was', 'facts were')} rewritten in "
            f"{describe_model(settings['before'])} ({describe_framing(settings)}), in the MLP of layer {self.layer}"
            f"{self._choice}. {self._finding}"
        )
        yield from self._scored()
        yield Heading("What the model goes on to say")
        yield Table(
            self.continuations, caption="Its likeliest tokens, one by one. The rival is the new object."
        )
        if self.trial is not None:
            yield Table(
                self.trial.scores,
                folded_under="The trial that chose the layer",
                caption="Each of some bundled, model-written facts was rewritten alone. Among the layers with "
                "the fewest wrecked models, the highest score wins, and then the least drift in the neighbours' "
                "log-probabilities.",
            )

    def __repr__(self) -> str:
        return f"Rewriting({counted(len(self.rewritten), 'fact')} in layer {self.layer}{self._choice}. {self._finding})"

    @property
    def _choice(self) -> str:
        if self.trial is None:
            return ""
        return f", which a trial on other facts chose among {describe_layers(self.trial.by_layer)}"

    @property
    def _solution(self) -> Solution:
        return Solution(self.layer, self.keys, self.directions, self.changes)

    def _recognised(self, model: ModelLike) -> Model:
        model = load_model(model)
        runner = load_runner(model)
        require_same_states(
            runner, reference_states(runner), ReferenceStates(self.reference, ()), self.settings, "rewriting"
        )
        *earlier, own = self.settings["edits"]
        in_force = [edit.to_settings() for edit in model.edits]
        if own in in_force:
            raise RelrecallError("This model has this rewriting already. Give the model as it was before.")
        if any(edit not in in_force for edit in earlier):
            raise RelrecallError(
                f"This rewriting was made on top of {counted(len(earlier), 'edit')}, which this model lacks. Give it "
                "with those, or use model.with_edits(*rewriting.edits), which has them all."
            )
        return model


def reference_states(runner: Runner) -> ReferenceStates:
    """Each MLP's output at the end of one sentence, without any edits. Each layer counts alike."""
    ids = runner.tokenizer.encode(REFERENCE_SENTENCE[0], bos=False).ids
    states = read_states(runner.unedited, [Path(ids)], [[len(ids) - 1]], ["mlp"])["mlp"][0].cpu()
    return ReferenceStates(torch.nn.functional.normalize(states, dim=1), ids)
