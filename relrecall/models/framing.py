"""How a prompt is put to the model: with or without a BOS, as it is or as a chat, and which mentions count."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import regex

from relrecall.datasets.fact_sources import as_facts
from relrecall.datasets.facts import Fact, Facts, all_prompts, has_ambiguous_subject, having
from relrecall.datasets.mentions import find_mentions, whole_word_spans
from relrecall.errors import RelrecallError, require_bos, require_count, require_text, warn
from relrecall.extents import Extent, overlap
from relrecall.models.question import Question
from relrecall.models.runner import Runner
from relrecall.models.running.passes import Ids
from relrecall.models.running.tokenizer import OWN_BOS, Bos, Tokenizer
from relrecall.options import NOT_GIVEN, NotGiven
from relrecall.plurals import counted

Prompt = str | Sequence[Mapping[str, str]]  # a text, or a chat's messages
Chat = bool | str
Occurrence = int | Literal["all"] | None
_STAND_IN = "\ue000{}\ue001"  # so that no template ever sees a user's text


class _Framed(NamedTuple):
    text: str
    parts: list[Extent]  # what the user wrote. The prompt itself is the last.
    is_chat: bool


@dataclass(frozen=True)
class Framing:
    bos: Bos
    chat: Chat = False
    occurrence: Occurrence = None
    context: bool | None = False  # whether a fact's context stands before its prompt; None if nobody said

    def __post_init__(self) -> None:
        require_bos(self.bos)
        if not isinstance(self.chat, bool | str):
            raise RelrecallError(
                "chat must be True, for the prompt as the user's turn, or the text of a user's turn to which the "
                f"prompt opens the answer; not {self.chat!r:.60}."
            )
        if not isinstance(self.context, bool | None):
            raise RelrecallError(
                f"context must be True or False, not {self.context!r:.60}. Give a passage as Fact(..., context=...)."
            )
        if self.occurrence not in (None, "all"):
            require_count(occurrence=self.occurrence)

    @classmethod
    def of(
        cls,
        runner: Runner,
        bos: Bos | NotGiven = NOT_GIVEN,
        chat: Chat | NotGiven = NOT_GIVEN,
        occurrence: Occurrence = None,
        context: bool | None = False,
    ) -> "Framing":
        """A call's own keywords; for those that it left out, the model's; and for the rest, the defaults."""
        chosen = {**runner.framing, **given(bos=bos, chat=chat)}
        return cls(chosen.get("bos", True), chosen.get("chat", False), occurrence, context)

    @classmethod
    def saved_in(cls, settings: Mapping[str, Any]) -> "Framing":
        """The framing that a result was made with. Results that name no token were made with the tokenizer's own."""
        bos = settings.get("bos")
        return cls(settings.get("bos_token", OWN_BOS) or True if bos else bos, settings.get("chat", False))

    def question(self, runner: Runner, prompt: Prompt, subject: str | None = None) -> Question:
        """The question in a typed prompt."""
        framed = self._framed(runner, prompt if is_chat(prompt) else clean_prompt(prompt))
        if subject is None:
            return self._question(runner, framed, [])
        require_text(subject=subject)
        subject = unicodedata.normalize("NFC", subject)
        mentions = _mentions(framed, subject) if subject.strip() else []
        if not mentions:
            try:
                find_mentions(framed.text[slice(*framed.parts[-1])], subject, "subject")
            except RelrecallError as error:
                raise RelrecallError(f"Cannot locate the subject: {error}") from None
        return self._question(runner, framed, self._chosen(mentions, subject, framed))

    def verbatim(self, runner: Runner, prompt: Prompt) -> Question:
        """The question in a text that is run just as it was given, as the verbs do."""
        return self._question(runner, self._framed(runner, prompt), [])

    def located(self, runner: Runner, prompt: str, subject: Extent, before: str = "") -> Question:
        """The question in a prompt whose subject's place is known. `occurrence` overrules that, if it recurs.

        `before` is put before the prompt, and its mentions of the subject do not count.
        """
        framed = self._framed(runner, before + prompt)
        opening, name = framed.parts[-1][0], prompt[slice(*subject)]
        start = opening + len(before)
        meant = (start + subject[0], start + subject[1])
        others = [] if self.occurrence is None else _mentions(framed, name)
        mentions = sorted(
            [
                meant,
                *(other for other in others if not overlap(other, meant) and not opening <= other[0] < start),
            ]
        )
        return self._question(
            runner, framed, self._chosen(mentions, name, framed) if mentions[1:] else mentions
        )

    def recovered(self, runner: Runner, text: str, subject: str) -> Question:
        """The question in a text that this framing made, as a result's table keeps it."""
        before, _, after = self._framed(runner, _STAND_IN).text.partition(_STAND_IN)
        prompt = text.removeprefix(before).removesuffix(after)
        start = prompt.index(subject)
        return self.located(
            runner, prompt, next(iter(whole_word_spans(prompt, subject)), (start, start + len(subject)))
        )

    def of_fact(self, runner: Runner, facts: Facts, fact: Fact, count: int | None = None) -> list[Question]:
        """A fact's question in each of its templates, or in the first `count`. They have no target yet."""
        context = (fact.context or "") if self.context else ""
        before = f"{context} " if context[-1:].strip() else context
        return [
            with_spans(
                replace(self.located(runner, *prompt, before), fact=fact, template=template), fact, context
            )
            for template, prompt in all_prompts(facts, fact)[:count]
        ]

    def facts(self, source: Any, rival: object = False) -> Facts:
        """The facts to ask. `rival` is true if their own rivals are used, and None if nobody said whether to."""
        choices = {"context": self.context, "rival": rival}
        used = [name for name, choice in choices.items() if choice is True]
        facts = as_facts(source, used)
        for name in used:
            facts = having(facts, name)
        unused = [
            name
            for name, choice in choices.items()
            if (choice is None or choice is False) and any(getattr(fact, name) for fact in facts)
        ]
        for name in (name for name in unused if choices[name] is None):
            warn(
                f"The facts' {name} is not used. Pass {name}=True to use it, or {name}=False if that is meant."
            )
        settings = {name: value for name, value in facts.settings.items() if name != "unused"}
        facts = replace(facts, settings=settings | ({"unused": unused} if unused else {}))
        self.warn_of_repeated_subjects(facts)
        return facts

    def warn_of_repeated_subjects(self, facts: Facts) -> None:
        repeating = [fact for fact in facts if has_ambiguous_subject(fact)]
        if repeating and self.occurrence is None:
            warn(
                f"{len(repeating)} of {len(facts)} prompts name their subject more than once, such as "
                f"{repeating[0].prompt!r:.80}. The first mention is taken. To choose, pass occurrence= (a number from "
                "1, or 'all'), or give the facts a subject_offset."
            )

    def settings(self, runner: Runner, question: Question) -> dict[str, Any]:
        """What a result records. `bos` says whether there was one, whatever was asked for."""
        bos = question.ids[: runner.tokenizer.bos_length(question.ids, self.bos)]
        optional = {
            "bos_token": bos_token(runner.tokenizer, bos),
            "chat": self.chat or bool(question.turns),
            "occurrence": self.occurrence,
            "context": self.context,
        }
        return {"bos": bool(bos)} | {name: value for name, value in optional.items() if value}

    def _chosen(self, mentions: list[Extent], subject: str, framed: _Framed) -> list[Extent]:
        if self.occurrence == "all" or (self.occurrence is None and len(mentions) == 1):
            return mentions
        if self.occurrence is None or self.occurrence > len(mentions):
            prompt = " / ".join(framed.text[slice(*part)] for part in framed.parts)
            raise RelrecallError(
                f"{subject!r} occurs {counted(len(mentions), 'time')} in {prompt[-100:]!r}. Pass occurrence= "
                f"from 1 (the first) to {len(mentions)}, or 'all'."
            )
        return [mentions[self.occurrence - 1]]

    def _question(self, runner: Runner, framed: _Framed, mentions: Sequence[Extent]) -> Question:
        return Question.of(
            runner.tokenizer, framed.text, self.bos, mentions, framed.parts if framed.is_chat else ()
        )

    def _framed(self, runner: Runner, prompt: Prompt) -> _Framed:
        if not isinstance(prompt, str):
            if isinstance(self.chat, str) and self.chat != runner.framing.get("chat"):
                raise RelrecallError("These messages are a chat already. Leave chat out.")
            return _in_chat_template(runner, _turns(prompt))
        if not prompt:
            raise RelrecallError("A prompt is empty. Give some text.")
        if self.chat is True:
            return _in_chat_template(runner, [("user", prompt)])
        if self.chat:
            return _in_chat_template(runner, [("user", self.chat), ("assistant", prompt)])
        return _Framed(prompt, [(0, len(prompt))], is_chat=False)


def with_spans(question: Question, fact: Fact, context: str = "") -> Question:
    """The question, with the tokens of its context, of the rival's mentions in that, and of the fact's own spans."""
    start = question.turns[-1][0] if question.turns else 0

    def tokens_of(words: str, text: str) -> tuple[int, ...]:
        return question.tokens_in(
            (start + first, start + last) for first, last in whole_word_spans(text, words)
        )

    named = {name: tokens_of(words, question.prompt) for name, words in fact.spans.items()}
    if not context:
        return replace(question, named=named)
    if fact.rival:
        of_object = tokens_of(fact.object, context) if fact.rival in fact.object else ()
        named["rival"] = tuple(token for token in tokens_of(fact.rival, context) if token not in of_object)
    return replace(
        question, context=question.tokens_in([(start, start + len(context.rstrip()))]), named=named
    )


def given(**keywords: Any) -> dict[str, Any]:
    """Those of the keywords that the caller did give."""
    return {name: value for name, value in keywords.items() if value is not NOT_GIVEN}


def bos_token(tokenizer: Tokenizer, opening: Ids) -> str | None:
    """The text by which `bos=` names this opening; None if it is not one token."""
    return str(tokenizer.source.convert_ids_to_tokens(opening[0])) if len(opening) == 1 else None


def is_chat(prompt: object) -> bool:
    is_list = isinstance(prompt, list | tuple) and len(prompt) > 0
    return is_list and isinstance(prompt[0], Mapping) and "role" in prompt[0]  # type: ignore[index]


def clean_prompt(prompt: object) -> str:
    """The text with its accents composed, and without a trailing space."""
    if not isinstance(prompt, str):
        raise RelrecallError(
            f"A prompt is a text, or a list of messages with a role and a content; not a {type(prompt).__name__}."
        )
    text = unicodedata.normalize("NFC", prompt)
    trimmed = regex.sub(r"(?r)[\p{Zs}\t]+\Z", "", text)
    if trimmed != text:
        warn("The prompt's trailing space was removed: it belongs to the next word's token.")
    return trimmed


def _turns(messages: Sequence[Mapping[str, str]]) -> list[tuple[str, str]]:
    for message in messages:
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise RelrecallError(
                f"Each message needs a role and a content, as text. {message!r:.60} has not."
            )
    *earlier, last = messages
    turns = [(message["role"], unicodedata.normalize("NFC", message["content"])) for message in earlier]
    return [*turns, (last["role"], clean_prompt(last["content"]))]


def _in_chat_template(runner: Runner, turns: Sequence[tuple[str, str]]) -> _Framed:
    """A last turn of the assistant's is left open. After any other, the template asks for the answer."""
    if not runner.tokenizer.source.chat_template:
        raise RelrecallError(f"{runner.name} has no chat template. Give a plain prompt, and leave chat out.")
    is_continued = turns[-1][0] == "assistant"
    stand_ins = [(role, _STAND_IN.format(number)) for number, (role, _) in enumerate(turns)]
    rendered = runner.tokenizer.render_chat(stand_ins, ask_for_answer=not is_continued) or ""
    pieces = re.split(_STAND_IN.format(r"(\d+)"), rendered)
    if pieces[1::2] != [str(number) for number in range(len(turns))]:
        roles = ", ".join(role for role, _ in turns)
        raise RelrecallError(
            f"The chat template of {runner.name} does not take the turns {roles}. Use others."
        )
    text, parts = "", []
    for scaffold, (_, content) in zip(pieces[::2], turns, strict=False):
        parts.append((len(text + scaffold), len(text + scaffold + content)))
        text += scaffold + content
    return _Framed(text if is_continued else text + pieces[-1], parts, is_chat=True)


def _mentions(framed: _Framed, subject: str) -> list[Extent]:
    """Not in the template's own words."""
    return [
        (start + first, start + last)
        for start, end in framed.parts
        for first, last in whole_word_spans(framed.text[start:end], subject)
    ]
