"""A language model with its public verbs. An edited model is a model too."""

import copy
import os
import pathlib
from collections.abc import Iterable, Sequence
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from relrecall.models import verbs
from relrecall.models.verbs import Value
from relrecall.network.editing.edits import Edit
from relrecall.network.loading.tracking import Tracker
from relrecall.network.opening import current_runner
from relrecall.network.runner import Runner
from relrecall.network.running.passes import Path
from relrecall.network.running.precision import in_full_precision
from relrecall.network.running.tokenizer import Bos, Tokenizer
from relrecall.network.saving import save_pretrained
from relrecall.options import NOT_GIVEN, NotGiven, documented
from relrecall.options.general import FramingOptions
from relrecall.questions.engine.generation import generate
from relrecall.questions.framing import Chat, Framing, given
from relrecall.questions.preparing import prepared
from relrecall.questions.texts import Text, Texts, is_one, paths_of


class Model:
    """A language model ready for analysis, as `load_model` returns it. Threads may share one.

    Its verbs take one text or chat and give one answer, or take a list of texts, `Examples` or `Facts` and give a
    list. Tensors come back in float32, on the model's device.

    Attributes:
        name: Its hub name, or its folder's name.
        warnings: What was warned of while it was loaded. Its results keep them.
    """

    def __init__(self, tracker: Tracker) -> None:
        self.name = tracker.provenance.name
        self.warnings: tuple[str, ...] = ()
        self._tracker = tracker
        self._edits: tuple[Edit, ...] = ()
        self._framing: dict[str, Any] = {}

    def __repr__(self) -> str:
        edits = "".join(f", {name}={value!r}" for name, value in self._framing.items())
        edits += "".join(f", {edit!r}" for edit in self.edits)
        return f"Model({self.name}: {self.n_layers} layers, {self.n_heads} heads, {self.dtype}, {self.device}{edits})"

    @property
    def lens(self) -> Any:
        """The TransformerBridge or HookedTransformer. Calling it directly leaves the edits out."""
        return self._tracker.network.bridge

    @property
    def tokenizer(self) -> Tokenizer:
        """`encode(text).ids` are the tokens that the verbs run outside a chat. Call it as a Hugging Face one."""
        return self._tracker.current_tokenizer().with_bos(self._framing.get("bos", True))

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
        """What a result records of this model: its name, type and revision, and any adapters, edits and framing."""
        return runner_of(self).settings | self._framing

    def with_framing(self, *, bos: Bos | NotGiven = NOT_GIVEN, chat: Chat | NotGiven = NOT_GIVEN) -> "Model":
        """This model with one framing for every verb and analysis. A call's own `bos=` or `chat=` still wins.

        Args:
            bos: True puts the token that starts a text first, if there is one; False leaves it out; None follows
                the tokenizer; and a token's text puts that token first.
            chat: True makes each prompt a user's turn, in the model's chat template. A text is the user's turn, and
                the prompt then opens the assistant's. Probing's `layout` is left alone.
        """
        framed = copy.copy(self)
        framed._framing = self._framing | given(bos=bos, chat=chat)
        runner = runner_of(framed)
        Framing.of(runner).check(runner)  # so that a mistake shows now
        return framed

    def with_edits(self, *edits: Edit) -> "Model":
        """This model with more edits. It shares the weights, and this one stays as it is.

        Args:
            edits: Any of `Replace`, `Ablate`, `Steer`, `ScaleHeads`, `ScaleAttention`, `BlockAttention`, `AddLowRank`
                and `Hook`. Those at one place act in the order given, after the edits already in force, and before an
                analysis's own. Their tensors are copied.
        """
        self._tracker.refresh()
        edited = copy.copy(self)
        for edit in edits[0] if len(edits) == 1 and isinstance(edits[0], list | tuple) else edits:
            runner = Runner(self._tracker, self.name, edited.edits, self._framing)
            edited._edits += (prepared(runner, Framing.of(runner), edit),)
        return edited

    @in_full_precision()
    def save_pretrained(self, folder: str | os.PathLike[str]) -> pathlib.Path:
        """Write the model and its tokenizer for plain transformers, with every `AddLowRank` made in the weights.

        They are written in float32, as half precision would round a change. Edits of other kinds are refused.

        Args:
            folder: A new or empty one.
        """
        return save_pretrained(runner_of(self), pathlib.Path(folder).expanduser())

    @overload
    def logits(  # type: ignore[overload-overlap]
        self, text: Text, *, last: bool = ..., bos: Bos | NotGiven = ..., chat: Chat | NotGiven = ...
    ) -> Tensor: ...
    @overload
    def logits(
        self,
        text: Iterable[Text],
        *,
        last: bool = ...,
        bos: Bos | NotGiven = ...,
        chat: Chat | NotGiven = ...,
    ) -> list[Tensor]: ...
    @documented(FramingOptions)
    def logits(
        self,
        text: Texts,
        *,
        last: bool = False,
        bos: Bos | NotGiven = FramingOptions.bos,
        chat: Chat | NotGiven = FramingOptions.chat,
    ) -> Tensor | list[Tensor]:
        """The next-token logits after each token: [token, vocab].

        Args:
            text: One text, or many.
            last: Give only the last token's: [vocab].
        """
        return _like(text, verbs.logits(*self._paths(text, bos, chat), last))

    @overload
    def activations(  # type: ignore[overload-overlap]
        self,
        text: Text,
        site: str,
        *,
        layer: int | None = ...,
        bos: Bos | NotGiven = ...,
        chat: Chat | NotGiven = ...,
    ) -> Tensor: ...
    @overload
    def activations(
        self,
        text: Iterable[Text],
        site: str,
        *,
        layer: int | None = ...,
        bos: Bos | NotGiven = ...,
        chat: Chat | NotGiven = ...,
    ) -> list[Tensor]: ...
    @documented(FramingOptions)
    def activations(
        self,
        text: Texts,
        site: str,
        *,
        layer: int | None = None,
        bos: Bos | NotGiven = FramingOptions.bos,
        chat: Chat | NotGiven = FramingOptions.chat,
    ) -> Tensor | list[Tensor]:
        """A state in every layer, after any edit there: [layer, token, ...].

        Args:
            text: One text, or many.
            site: "resid_pre", "resid_mid", "resid" (a block's output), "attn" or "mlp", each [d_model];
                "q", "k", "v" or "z", each [head, d_head]; "gate", "up" or "activation", each [d_mlp];
                "down", which is "mlp" before any norm that follows it;
                or "scores" or "pattern", which are [layer, head, query, key]. A hook point's full name,
                such as "blocks.3.hook_resid_post", gives that one state.
            layer: Give this layer alone, without the layer axis.
        """
        return _like(text, verbs.activations(*self._paths(text, bos, chat), site, layer))

    @overload
    def unembed(self, residual: Tensor | np.ndarray) -> Tensor: ...
    @overload
    def unembed(self, residual: list[Tensor] | tuple[Tensor, ...]) -> list[Tensor]: ...
    def unembed(self, residual: Tensor | np.ndarray | Sequence[Tensor]) -> Tensor | list[Tensor]:
        """The logits that the final norm and the unembedding make of residual states: [..., vocab].

        Args:
            residual: [..., d_model], or a list of such tensors.
        """
        runner = runner_of(self)
        if isinstance(residual, list | tuple):
            return [verbs.unembed(runner, states) for states in residual]
        return verbs.unembed(runner, residual)

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, text: Text, max_new_tokens: int = ..., *, bos: Bos | NotGiven = ..., chat: Chat | NotGiven = ...
    ) -> str: ...
    @overload
    def generate(
        self,
        text: Iterable[Text],
        max_new_tokens: int = ...,
        *,
        bos: Bos | NotGiven = ...,
        chat: Chat | NotGiven = ...,
    ) -> list[str]: ...
    @documented(FramingOptions)
    def generate(
        self,
        text: Texts,
        max_new_tokens: int = 20,
        *,
        bos: Bos | NotGiven = FramingOptions.bos,
        chat: Chat | NotGiven = FramingOptions.chat,
    ) -> str | list[str]:
        """The greedy continuation, without the prompt.

        Args:
            text: One text, or many.
            max_new_tokens: Where to stop, unless an end-of-text token comes first.
        """
        return _like(text, generate(*self._paths(text, bos, chat), max_new_tokens))

    def _paths(
        self, text: Texts, bos: Bos | NotGiven, chat: Chat | NotGiven = NOT_GIVEN
    ) -> tuple[Runner, list[Path]]:
        runner = runner_of(self)
        return runner, paths_of(runner, Framing.of(runner, bos, chat), text)


def runner_of(model: Model) -> Runner:
    """The package's way into a model. It first takes up any change to the weights."""
    return current_runner(model._tracker, model.edits, model._framing)


def _like(text: Texts, answers: list[Value]) -> Value | list[Value]:
    return answers[0] if is_one(text) else answers
