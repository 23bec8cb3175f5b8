"""Token ids with character offsets: one BOS at most, no truncation, and users' text kept as text."""

import copy
import functools
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby, pairwise
from typing import Any

import jinja2
import xxhash
from tokenizers import Tokenizer as Backend
from tokenizers.processors import TemplateProcessing

from relrecall.errors import RelrecallError
from relrecall.excerpts import excerpt
from relrecall.extents import Extent, overlap

# A text is refused unread if it has more characters than the model's tokens could hold.
CHARACTERS_PER_TOKEN, FEWEST_REFUSED = 25, 100_000
PINNED_DATE = datetime(2024, 7, 26)  # LLaMA 3.1's own default
END_OF_TEXT = "<|endoftext|>"
AS_WRITTEN = ""  # as `bos`: nothing is added or removed
OWN_BOS = "bos_token"  # as `bos`: the tokenizer's `bos_token`, even if that opens a chat's turns
PRIVATE = "\U0010fffd"
Bos = bool | str | None


@dataclass(frozen=True)
class Encoding:
    text: str
    ids: tuple[int, ...]
    offsets: tuple[Extent, ...]

    def covering(self, span: Extent) -> Extent:
        """The tokens that hold any of the span's characters, as (first, one past the last)."""
        start, end = span
        held = [token for token, offsets in enumerate(self.offsets) if overlap(offsets, span)]
        covered = {place for token in held for place in range(*self.offsets[token])}
        lost = [place for place in range(start, end) if place not in covered and self.text[place].strip()]
        if lost or not held or held[-1] - held[0] >= len(held):
            raise RelrecallError(
                f"The tokenizer's offsets do not locate {self.text[start:end]!r}. Remove characters that it "
                "drops, or give load_model a tokenizer= that reports character offsets."
            )
        return held[0], held[-1] + 1


class Tokenizer:
    """A private copy of a Hugging Face tokenizer, which TransformerLens's changes to it cannot reach.

    It can be called as that one can, and has its other methods, such as `batch_decode`. Only `encode` is its own.
    """

    def __init__(self, source: Any, context: int, vocabulary: int | None = None) -> None:
        """`context` and `vocabulary` are the model's limits, in tokens."""
        if not hasattr(source, "backend_tokenizer"):
            raise RelrecallError(
                "This tokenizer reports no character offsets. Give load_model a fast one, as tokenizer=."
            )
        self.source = source
        self._vocabulary = vocabulary
        self._copied_from = _state(source)
        self.max_tokens = context
        self.room: float = math.inf  # the tokens whose keys and values fit the device's memory
        self._backend = Backend.from_str(source.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        marked = self._backend.encode("a")
        self.bos = tuple(marked.ids[: marked.special_tokens_mask.index(0)])
        self._own_bos = self.bos or (() if source.bos_token_id is None else (source.bos_token_id,))
        # Post-processing would add the BOS a second time, and trim offsets to zero width.
        self._backend.post_processor = None
        self._by_opening: dict[tuple[int, ...], Any] = {}
        self._anchor = self._backend.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(self._backend.decode(self._anchor))
        self._controls = {
            token: added.content
            for token, added in self._backend.get_added_tokens_decoder().items()
            if added.special or re.fullmatch(r"<.+>|\[.+\]", added.content)
        }

    def __len__(self) -> int:
        return int(self._backend.get_vocab_size())

    def __call__(self, *texts: Any, **options: Any) -> Any:
        """What Hugging Face's tokenizer gives, with the opening that `encode` gives a text."""
        own, source = self._with_opening(), self.source
        own.padding_side, own.truncation_side = source.padding_side, source.truncation_side
        own.pad_token = source.pad_token or source.eos_token
        return own(*texts, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # as when it is copied or unpickled
            raise AttributeError(name)
        return getattr(self.source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Such as `padding_side`. It is set on the source, as a model hands out copies of this tokenizer."""
        if not name.startswith("_") and name not in ("source", "bos", "max_tokens", "room"):
            setattr(self.source, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def base_vocabulary(self) -> int:
        """The number of tokens that were not added later."""
        return int(self._backend.get_vocab_size(with_added_tokens=False))

    def refreshed(self, context: int, vocabulary: int) -> "Tokenizer":
        """This copy; or a new one, if the source or the model's limits have changed since it was made."""
        limits = (context, vocabulary)
        if _state(self.source) == self._copied_from and limits == (self.max_tokens, self._vocabulary):
            return self
        return Tokenizer(self.source, context, vocabulary)

    def encode(self, text: str, literal: Sequence[Extent] = (), bos: Bos = None) -> Encoding:
        """Tokenise `text`. Inside the `literal` spans, the text of a control token is only text.

        `bos` is as for `opening`. With false, a BOS that a chat template has written is removed too.
        """
        if len(text) > (most := max(FEWEST_REFUSED, CHARACTERS_PER_TOKEN * self.max_tokens)):
            raise RelrecallError(f"{text[:40]!r}... is over {most:,} characters. Shorten it.")
        if re.search("[\ud800-\udfff]", text):
            raise RelrecallError(f"{text[:60]!a} is not valid Unicode. Save or type it as UTF-8.")
        encoded = self._backend.encode(text, add_special_tokens=False)
        tokens = self._respelled(text, list(zip(encoded.ids, encoded.offsets, strict=True)), literal)
        written = tuple(token for token, _ in tokens)
        opening = self.opening(bos)
        if bos is False and _begins(written, self.bos):
            tokens = tokens[len(self.bos) :]
        elif opening and not _begins(written, opening) and not _begins(written, self._own_bos):
            tokens = [(token, (0, 0)) for token in opening] + tokens
        ids = tuple(token for token, _ in tokens)
        if self._vocabulary is not None and max(ids, default=0) >= self._vocabulary:
            raise RelrecallError(
                f"The token {self._backend.id_to_token(max(ids))!r} has no embedding in the model. After adding "
                "tokens to a tokenizer, call the model's resize_token_embeddings(len(tokenizer))."
            )
        return Encoding(text, ids, tuple(span for _, span in tokens))

    def opening(self, bos: Bos) -> tuple[int, ...]:
        """The ids that stand before a plain text.

        True gives the token that starts a text, if there is one; None, what the tokenizer adds by itself; and a
        token's text, that token.
        """
        if not isinstance(bos, str):
            return self.bos if bos is None else self._start_of_text if bos else ()
        if bos in (OWN_BOS, AS_WRITTEN):
            return self._own_bos if bos else ()
        if (token := self._backend.token_to_id(bos)) is None:
            raise RelrecallError(
                f"bos={bos!r} is no token of this model. Give True, False, None or a token's text."
            )
        return (token,)

    def with_bos(self, bos: Bos) -> "Tokenizer":
        """This tokenizer, with another opening as its default."""
        framed = copy.copy(self)
        framed.bos = self.opening(bos)
        return framed

    def bos_length(self, ids: Sequence[int], bos: Bos = True) -> int:
        """How many of the first ids are a BOS, whether that was added or written out."""
        openings = (self.opening(bos), self._start_of_text)
        return next((len(opening) for opening in openings if _begins(ids, opening)), 0)

    def prompt_ids(self, text: str, bos: Bos = None) -> tuple[int, ...]:
        """The ids of a whole prompt, which must fit the model."""
        if not text:
            raise RelrecallError("A prompt is empty. Give some text.")
        ids = self.encode(text, bos=bos).ids
        self.require_fit(len(ids), text)
        return ids

    def require_fit(self, n_tokens: int, text: str) -> None:
        if n_tokens > self.max_tokens:
            raise RelrecallError(
                f"The prompt for {text[:40]!r}... takes {n_tokens} tokens, and the limit on this model is "
                f"{self.max_tokens}. Shorten the text: it is never cut for you."
            )
        if n_tokens > self.room:
            raise RelrecallError(
                f"The prompt for {text[:40]!r}... takes {n_tokens} tokens, and the free memory holds the keys and "
                f"values of {self.room:.0f}. Shorten the text, or use a device with more memory."
            )

    def continuation(self, text: str, more: str) -> tuple[int, ...]:
        """The ids of `more` as they appear after `text`."""
        before = self.encode(text).ids
        after = self.encode(text + more, [(len(text), len(text + more))]).ids
        if after[: len(before)] != before or after == before:
            raise RelrecallError(
                f"{more!r} does not begin a new token after {excerpt(text)!r}. Move the text they share into "
                "the prompt or into the target."
            )
        return after[len(before) :]

    def decode(self, ids: Any, skip_special_tokens: bool = False) -> str:
        """The text of `ids` in mid-sentence, where SentencePiece keeps their leading space."""
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        text = self._backend.decode(
            [*self._anchor, *([ids] if isinstance(ids, int) else ids)], skip_special_tokens
        )
        return str(text[self._anchor_length :])

    @functools.cached_property
    def token_texts(self) -> list[str]:
        """What `decode` gives for each token alone."""
        alone = [[*self._anchor, token] for token in range(self._vocabulary or len(self))]
        return [
            text[self._anchor_length :]
            for text in self._backend.decode_batch(alone, skip_special_tokens=False)
        ]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary and its rules."""
        return xxhash.xxh3_128_hexdigest(self._backend.to_str().encode())

    def pieces(self, encoding: Encoding) -> tuple[str, ...]:
        """Each token's text. A letter that spans several tokens stands in the first; the rest are empty."""
        pieces, done = [], next((start for start, end in encoding.offsets if end), 0)
        if encoding.text[:done].isspace():  # else it is a BOS that was left out
            done = 0
        for token, (_, end) in zip(encoding.ids, encoding.offsets, strict=True):
            pieces.append(encoding.text[done:end] if end else self._controls.get(token, ""))
            done = max(done, end)
        return tuple(pieces)

    def chat(self, system: str, user: str, assistant: str) -> str | None:
        """The three turns in the model's chat template, or None if it has none."""
        if not self.source.chat_template:
            return None
        # Some templates, such as Gemma's, refuse or drop a system turn.
        for turns in ({"system": system, "user": user}, {"user": f"{system}\n\n{user}"}):
            text = self.render_chat([*turns.items(), ("assistant", assistant)])
            if text is not None and all(part in text for part in (system, user, assistant)):
                return text
        raise RelrecallError(
            "This model's chat template cannot hold a user turn and an assistant turn. Give load_model a "
            "tokenizer= with another template, or with none."
        )

    def render_chat(self, turns: Sequence[tuple[str, str]]) -> str | None:
        """(role, content) pairs in the chat template, with its date pinned. None if it refuses them."""
        today = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
        template = re.sub(
            today, lambda call: repr(PINNED_DATE.strftime(call[2])), self.source.get_chat_template()
        )
        try:
            text = self.source.apply_chat_template(
                [{"role": role, "content": content} for role, content in turns],
                tokenize=False,
                chat_template=template,
                enable_thinking=False,
                date_string=f"{PINNED_DATE:%d %b %Y}",
            )
        except jinja2.TemplateError:
            return None
        return str(text)

    def _respelled(
        self, text: str, tokens: list[tuple[int, Extent]], literal: Sequence[Extent]
    ) -> list[tuple[int, Extent]]:
        """Re-encode each stretch between real control tokens in which a user's text matched one."""

        def is_typed(item: tuple[int, Extent]) -> bool:
            token, (start, end) = item
            spelled = token in self._controls and self._controls[token] in text[start:end]
            return spelled and any(overlap((start, end), span) for span in literal)

        result: list[tuple[int, Extent]] = []
        for _, group in groupby(tokens, lambda item: item[0] in self._controls and not is_typed(item)):
            stretch = list(group)
            if any(map(is_typed, stretch)):
                start, end = result[-1][1][1] if result else 0, stretch[-1][1][1]
                # A control in front keeps SentencePiece from treating the stretch as a text's start.
                lead = PRIVATE + next(iter(self._controls.values())) if start else ""
                plain = self._without_controls.encode(lead + text[start:end], add_special_tokens=False)
                shift = start - len(lead)
                pieces = list(zip(plain.tokens, plain.offsets, strict=True))
                stretch = [
                    (self._ids[piece], (a + shift, b + shift))
                    for piece, (a, b) in (pieces[1:] if lead else pieces)
                ]
            result += stretch
        if any(a[1][1] > b[1][1] for a, b in pairwise(result)):
            raise RelrecallError("The tokenizer's offsets run backwards. Give load_model another tokenizer=.")
        return result

    def _with_opening(self) -> Any:
        if self.bos not in self._by_opening:
            own = self._by_opening[self.bos] = copy.deepcopy(self.source)
            opening = {"id": "bos", "ids": list(self.bos), "tokens": own.convert_ids_to_tokens(self.bos)}
            own.backend_tokenizer.post_processor = TemplateProcessing(
                single="bos $A", pair="bos $A $B:1", special_tokens=[opening]
            )
        return self._by_opening[self.bos]

    @functools.cached_property
    def _start_of_text(self) -> tuple[int, ...]:
        """The tokenizer's own BOS, unless the chat template writes that before every turn."""
        if not self._own_bos or not self.source.chat_template:
            return self._own_bos
        chat = self.render_chat([("user", PRIVATE), ("assistant", PRIVATE), ("user", PRIVATE)]) or ""
        before_turns = chat.split(PRIVATE)[:-1]
        marker = str(self._backend.id_to_token(self._own_bos[-1]))
        if not (before_turns and all(marker in text for text in before_turns)):
            return self._own_bos
        token = self._backend.token_to_id(END_OF_TEXT)
        return () if token is None else (token,)

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return self._backend.get_vocab()

    @functools.cached_property
    def _without_controls(self) -> Any:
        spec = json.loads(self._backend.to_str())
        for added in spec["added_tokens"]:
            if added["id"] in self._controls:
                added.update(content=PRIVATE + added["content"], lstrip=False, rstrip=False, normalized=False)
        return Backend.from_str(json.dumps(spec))


def _begins(ids: Sequence[int], opening: tuple[int, ...]) -> bool:
    return bool(opening) and tuple(ids[: len(opening)]) == opening


def _state(source: Any) -> tuple[int, str]:
    """What people change on a live tokenizer: its added tokens, and whether it adds a BOS."""
    backend = source.backend_tokenizer
    return len(backend.get_added_tokens_decoder()), repr(backend.post_processor)
