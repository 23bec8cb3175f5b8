"""A language model with its public verbs. An edited model is a model too."""

import copy
from typing import Any

import torch
from torch import Tensor

from relrecall.datasets.examples import Example
from relrecall.datasets.facts import Fact
from relrecall.models import verbs
from relrecall.models.editing.edits import Edit
from relrecall.models.loading.tracking import Provenance, Tracker
from relrecall.models.preparing import prepared
from relrecall.models.runner import Runner
from relrecall.models.running.tokenizer import Tokenizer


class Model:
    """A language model ready for analysis, as `load_model` returns it. Threads may share one.

    Its verbs take one text and give one answer, or take a list of texts, `Examples` or `Facts` and give a
    list. Tensors come back in float32, on the model's device.

    Attributes:
        name: Its hub name or folder.
    """

    def __init__(
        self, lens: Any, tokenizer: Tokenizer, name: str, *, trust_remote_code: bool = False
    ) -> None:
        self.name = name
        self._edits: tuple[Edit, ...] = ()
        provenance = Provenance(trust_remote_code=trust_remote_code)
        self._tracker = lens if isinstance(lens, Tracker) else Tracker(lens, tokenizer, provenance)

    def __repr__(self) -> str:
        edits = "".join(f", {edit!r}" for edit in self.edits)
        return f"Model({self.name}: {self.n_layers} layers, {self.n_heads} heads, {self.dtype}, {self.device}{edits})"

    @property
    def lens(self) -> Any:
        """The TransformerBridge or HookedTransformer. Calling it directly leaves the edits out."""
        return self._tracker.network.bridge

    @property
    def tokenizer(self) -> Tokenizer:
        """`encode(text).ids` are the tokens that the verbs run, and `decode(ids)` gives their text."""
        return self._tracker.current_tokenizer()

    @property
    def n_layers(self) -> int:
        """The number of blocks."""
        return self._tracker.network.n_layers

    @property
    def n_heads(self) -> int:
        """The number of query heads in each block."""
        return self._tracker.network.n_heads

    @property
    def d_head(self) -> int:
        """The width of a head."""
        return self._tracker.network.d_head

    @property
    def d_model(self) -> int:
        """The width of the residual stream."""
        return self._tracker.network.d_model

    @property
    def device(self) -> torch.device:
        """Where the embeddings are."""
        return self._tracker.network.device

    @property
    def dtype(self) -> str:
        """The weights' type: "float32", "bfloat16" or "float16"."""
        return self._tracker.network.dtype

    @property
    def edits(self) -> tuple[Edit, ...]:
        """The edits in force, in order."""
        return self._edits

    @property
    def settings(self) -> dict[str, Any]:
        """What a result records of this model: its name, type and revision, and any adapters and edits."""
        return runner_of(self).settings

    def with_edits(self, *edits: Edit) -> "Model":
        """This model with more edits. It shares the weights, and this one stays as it is.

        Args:
            edits: Any of `Ablate`, `Steer` and `Hook`. Those at one place act in the order given, after the
                edits already in force, and before an analysis's own patches.
        """
        self._tracker.refresh()
        edited = copy.copy(self)
        for edit in edits[0] if len(edits) == 1 and isinstance(edits[0], list | tuple) else edits:
            edited._edits += (prepared(Runner(self._tracker, self.name, edited.edits), edit),)
        return edited

    def logits(self, text: Any, *, last: bool = False) -> Any:
        """The next-token logits after each token: [token, vocab].

        Args:
            text: One text, or many.
            last: Give only the last token's: [vocab].
        """
        return _like(text, verbs.logits(runner_of(self), verbs.texts_of(text), last))

    def activations(self, text: Any, site: str, *, layer: int | None = None) -> Any:
        """A state in every layer, after any edit there: [layer, token, ...].

        Args:
            text: One text, or many.
            site: "resid_pre", "resid_mid", "resid" (a block's output), "attn" or "mlp", each [d_model];
                "q", "k", "v" or "z", each [head, d_head]; "gate", "up" or "activation", each [d_mlp];
                or "scores" or "pattern", which are [layer, head, query, key]. A hook point's full name,
                such as "blocks.3.hook_resid_post", gives that one state.
            layer: Give this layer alone, without the layer axis.
        """
        return _like(text, verbs.activations(runner_of(self), verbs.texts_of(text), site, layer))

    def unembed(self, residual: Any) -> Any:
        """The logits that the final norm and the unembedding make of residual states: [..., vocab].

        Args:
            residual: [..., d_model], or a list of such tensors.
        """
        runner = runner_of(self)
        if isinstance(residual, list | tuple):
            return [verbs.unembed(runner, states) for states in residual]
        return verbs.unembed(runner, residual)

    def generate(self, text: Any, max_new_tokens: int = 20) -> Any:
        """The greedy continuation, without the prompt. No chat template is applied.

        Args:
            text: One text, or many.
            max_new_tokens: Where to stop, unless an end-of-text token comes first.
        """
        return _like(text, verbs.generate(runner_of(self), verbs.texts_of(text), max_new_tokens))


def runner_of(model: Model) -> Runner:
    """The package's way into a model. It first takes up any change to the weights."""
    model._tracker.refresh()
    return Runner(model._tracker, model.name, model.edits)


def _like(given: Any, answers: list[Tensor] | list[str]) -> Any:
    return answers[0] if isinstance(given, str | Example | Fact) else answers
