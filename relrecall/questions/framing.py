"""How a prompt is put to the model: with or without a BOS, as it is or as a chat, and which mentions count."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import regex

from relrecall.datasets.fact_sources import as_facts
from relrecall.datasets.facts import Fact, Facts, all_prompts, has_ambiguous_subject, having
from relrecall.datasets.mentions import find_mentions, whole_word_spans
from relrecall.datasets.messages import Messages, plain_text
from relrecall.errors import RelrecallError, require_bos, require_count, require_text
from relrecall.excerpts import excerpt
from relrecall.extents import Extent
from relrecall.network.runner import Runner
from relrecall.network.running.passes import Ids
from relrecall.network.running.tokenizer import AS_WRITTEN, Bos, Tokenizer
from relrecall.options import NOT_GIVEN, NotGiven
from relrecall.plurals import counted
from relrecall.questions.chats import Chat, Framed, as_plain_text, in_chat_template, is_chat
from relrecall.questions.question import Question
from relrecall.questions.slots import (
    FACT_SLOTS,
    chat_turns,
    clean_prompt,
    own_turns,
    slots_in,
    turns_of,
    typed,
    with_context,
)

Prompt = str | Messages
Occurrence = int | Literal["all"] | None
_PROMPT, _CONTEXT = "\ue002", "\ue003"  # stand-ins, of characters that no text has


@dataclass(frozen=True)
class Framing:
    """How texts and facts become questions. docs/prompts.md gives the rules."""

    bos: Bos
    chat: Chat = False
    occurrence: Occurrence = None
    context: bool = True  # whether a fact's context is used
    chat_decides: bool = field(default=False, compare=False)  # whether `bos` is for plain text alone

    def __post_init__(self) -> None:
        require_bos(self.bos)
        if is_chat(self.chat):
            turns_of(self.chat)  # for its error
        elif not isinstance(self.chat, bool | str):
            raise RelrecallError(
                "chat must be True, for the prompt as the user's turn; the text of a user's turn, to which the "
                f"prompt opens the answer; or a list of messages. {self.chat!r:.60} is none of those."
            )
        if not isinstance(self.context, bool):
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
        context: bool = True,
    ) -> "Framing":
        """A call's own keywords; for those that it left out, the model's; and for the rest, the defaults."""
        chosen = {**runner.framing, **given(bos=bos, chat=chat)}
        return cls(
            chosen.get("bos", True), chosen.get("chat", False), occurrence, context, "bos" not in chosen
        )

    @classmethod
    def saved_in(cls, settings: Mapping[str, Any]) -> "Framing":
        """The framing that a result was made with."""
        bos = (settings.get("bos_token") or True) if settings.get("bos") else settings.get("bos")
        return cls(bos, settings.get("chat", False), context="context" not in settings.get("unused", ()))

    def opening(self, *, in_chat: bool) -> Bos:
        """The `bos` for a plain text, or for one in a chat template."""
        return AS_WRITTEN if in_chat and self.chat_decides else self.bos

    def check(self, runner: Runner) -> None:
        """Raise now if the model cannot be asked in this way."""
        slots = slots_in(turns_of(self.chat))
        self._question(runner, self._framed(runner, "A", dict.fromkeys(slots, "A")), [])

    def question(self, runner: Runner, prompt: Prompt, subject: str | None = None) -> Question:
        """The question in a typed prompt."""
        prompt = prompt if is_chat(prompt) else clean_prompt(prompt)
        if subject is None:
            return self._question(runner, self._framed(runner, typed(prompt, {}), {}), [])
        require_text(subject=subject)
        values = {"subject": unicodedata.normalize("NFC", subject)}
        prompt = typed(prompt, values)
        framed = self._framed(runner, prompt, values)
        return self._question(runner, framed, self._found(framed, values["subject"]))

    def verbatim(self, runner: Runner, prompt: Prompt) -> Question:
        """The question in a text that is run just as it was given, as the verbs do."""
        return self._question(runner, self._framed(runner, prompt, {}), [])

    def located(self, runner: Runner, prompt: str, subject: Extent, fact: Fact | None = None) -> Question:
        """The question in a prompt whose subject's place is known. `occurrence` overrules that, if it recurs.

        A `fact` brings its context and its spans, and fills the chat's slots.
        """
        name = prompt[slice(*subject)]
        framed = self._framed(runner, prompt, self._values(fact) | {"subject": name})
        meant = [(start + subject[0], start + subject[1]) for start, _ in framed.slots["prompt"]]
        mentions = sorted([*meant, *framed.slots.get("subject", ())])
        if self.occurrence is not None:
            mentions = sorted([*mentions, *framed.mentions(name, beside=mentions)])
            mentions = self._chosen(mentions, name, framed) if mentions[1:] else mentions
        return self._question(runner, framed, mentions, fact)

    def recovered(self, runner: Runner, text: str, subject: str) -> Question:
        """The question in a text that this framing made, as a result's table keeps it."""
        for context in (None, _CONTEXT):
            values = {"subject": subject, "context": context or ""}
            pattern = re.escape(self._framed(runner, _PROMPT, values).text)
            pattern = pattern.replace(_PROMPT, "(?P<prompt>.*)").replace(_CONTEXT, "(?P<context>.*)")
            if parts := regex.fullmatch(pattern, text, regex.DOTALL):  # re lets no name recur
                break
        else:
            raise RelrecallError(
                f"{runner.name} has another chat template than the one that this was run in."
            )
        prompt = parts["prompt"]
        start = prompt.index(subject)
        place = next(iter(whole_word_spans(prompt, subject)), (start, start + len(subject)))
        return self.located(
            runner, prompt, place, Fact(subject, "", "", context=context and parts["context"])
        )

    def of_fact(self, runner: Runner, facts: Facts, fact: Fact, count: int | None = None) -> list[Question]:
        """A fact's question in each of its templates, or in the first `count`. They have no target yet."""
        if runner.named_tokens:  # to a verb, only an edit makes it matter which mention is meant
            self.require_plain_subjects([fact])
        if fact.messages:
            framed = self._framed(runner, fact.messages, self._values(fact))
            mentions = self._found(framed, fact.subject, must_choose=False)
            ((template, _),) = all_prompts(facts, fact)
            return [replace(self._question(runner, framed, mentions, fact), fact=fact, template=template)]
        return [
            replace(self.located(runner, *prompt, fact), fact=fact, template=template)
            for template, prompt in all_prompts(facts, fact)[:count]
        ]

    def facts(self, source: Any, rival: object = False) -> Facts:
        """The facts to ask. `rival` is true if their own rivals are used."""
        slots = slots_in(turns_of(self.chat))
        uses = {"context": self.context, "rival": rival is True or "rival" in slots}
        facts = as_facts(source, [name for name, is_used in uses.items() if is_used])
        facts = having(facts, "rival") if uses["rival"] else facts
        has_context = any(fact.context for fact in facts)
        if self.context and "context" in slots and not has_context:
            raise RelrecallError(
                "The chat has a slot for {context}, and no fact has one. Add a context column, or pass "
                "context=False to leave the slot empty."
            )
        self.require_plain_subjects(facts)
        settings = {
            name: value for name, value in facts.settings.items() if name not in ("context", "unused")
        }
        if has_context:
            settings |= {"context": True} if self.context else {"unused": ["context"]}
        return replace(facts, settings=settings)

    def require_plain_subjects(self, facts: Iterable[Fact]) -> None:
        """Refuse prompts that name their subject twice, unless something says which mention is meant."""
        if self.occurrence is None and (repeating := list(filter(has_ambiguous_subject, facts))):
            raise RelrecallError(
                f"{counted(len(repeating), 'prompt names its', 'prompts name their')} subject more than once, as in "
                f"{plain_text(repeating[0].prompt or '')!r:.80}. Say which mention is meant: pass "
                "occurrence= (--occurrence; 1 is the first, 'all' is every one), or give the facts a subject_offset."
            )

    def settings(self, runner: Runner, question: Question) -> dict[str, Any]:
        """What a result records. `bos` says whether there was one, whatever was asked for."""
        bos = question.ids[: runner.tokenizer.bos_length(question.ids, self.bos)]
        chat = self.chat if isinstance(self.chat, bool | str) else list(map(dict, self.chat))
        optional = {
            "bos_token": bos_token(runner.tokenizer, bos),
            "chat": chat or bool(question.turns),
            "occurrence": self.occurrence,
            "context": bool(question.context),
        }
        return {"bos": bool(bos)} | {name: value for name, value in optional.items() if value}

    def _values(self, fact: Fact | None) -> dict[str, str]:
        """What a fact puts in each slot."""
        if fact is None:
            return {"context": ""}
        own = {name: value for name in FACT_SLOTS if (value := getattr(fact, name))}
        context = fact.context if self.context and fact.context and fact.context.strip() else ""
        return {**fact.spans, **own, "context": context}

    def _found(self, framed: Framed, subject: str, *, must_choose: bool = True) -> list[Extent]:
        """The subject's mentions, where nothing marks it. Its slots count, and so does one mention beside them."""
        slots = framed.slots.get("subject", []) if subject.strip() else []
        others = framed.mentions(subject, beside=slots)
        if not slots and not others:
            try:
                find_mentions(framed.text[slice(*framed.prompt)], subject, "subject")
            except RelrecallError as error:
                raise RelrecallError(f"Cannot locate the subject: {error}") from None
        mentions = sorted([*slots, *others])
        if self.occurrence is None and not (must_choose and others[1:]):
            return mentions
        return self._chosen(mentions, subject, framed)

    def _chosen(self, mentions: list[Extent], subject: str, framed: Framed) -> list[Extent]:
        if self.occurrence == "all":
            return mentions
        if self.occurrence is None or self.occurrence > len(mentions):
            prompt = " / ".join(framed.text[slice(*turn)] for turn in framed.turns) or framed.text
            raise RelrecallError(
                f"{subject!r} occurs {counted(len(mentions), 'time')} in {excerpt(prompt)!r}. Pass occurrence= "
                f"from 1 (the first) to {len(mentions)}, or 'all'."
            )
        return [mentions[self.occurrence - 1]]

    def _question(
        self, runner: Runner, framed: Framed, mentions: Sequence[Extent], fact: Fact | None = None
    ) -> Question:
        prompt = framed.prompt
        turns = [*(turn for turn in framed.turns if turn != prompt), prompt] if framed.turns else []
        question = Question.of(
            runner.tokenizer, framed.text, self.opening(in_chat=bool(turns)), mentions, turns
        )
        question = replace(question, gap=framed.gap, awaits_reply=framed.awaits_reply)
        return question if fact is None else with_spans(question, fact, framed.slots)

    def _framed(self, runner: Runner, prompt: Prompt, values: Mapping[str, str]) -> Framed:
        if not prompt:
            raise RelrecallError("A prompt is empty. Give some text.")
        if isinstance(prompt, str):
            turns = chat_turns(
                self.chat, {**({} if self.context else {"context": ""}), **values, "prompt": prompt}
            )
        elif not isinstance(self.chat, bool) and self.chat != runner.framing.get("chat"):
            raise RelrecallError("These messages are a chat already. Leave chat out.")
        else:
            turns = own_turns(prompt, values.get("context"))
        turns = with_context(turns, values.get("context", ""))
        if isinstance(prompt, str) and not self.chat:
            return as_plain_text(turns)
        return in_chat_template(runner, turns)


def with_spans(
    question: Question, fact: Fact, slots: Mapping[str, Sequence[Extent]] | None = None
) -> Question:
    """The question, with the tokens of its context, of the rival's mentions in that, and of the fact's own spans.

    `slots` say where the fact's texts stand. By default there is only its prompt.
    """
    slots = slots or {"prompt": question.written[-1:]}

    def tokens_of(words: str, *names: str) -> tuple[int, ...]:
        return question.tokens_in(
            (start + first, start + last)
            for name in names
            for start, end in slots.get(name, ())
            for first, last in whole_word_spans(question.text[start:end], words)
        )

    named = {name: tokens_of(words, "context", "prompt", name) for name, words in fact.spans.items()}
    if "context" not in slots:
        return replace(question, named=named)
    if fact.rival:
        of_object = tokens_of(fact.object, "context") if fact.rival in fact.object else ()
        named["rival"] = tuple(token for token in tokens_of(fact.rival, "context") if token not in of_object)
    passages = [(start, start + len(question.text[start:end].rstrip())) for start, end in slots["context"]]
    return replace(question, context=question.tokens_in(passages), named=named)


def given(**keywords: Any) -> dict[str, Any]:
    """Those of the keywords that the caller did give."""
    return {name: value for name, value in keywords.items() if value is not NOT_GIVEN}


def bos_token(tokenizer: Tokenizer, opening: Ids) -> str | None:
    """The text by which `bos=` names this opening; None if it is not one token."""
    return str(tokenizer.source.convert_ids_to_tokens(opening[0])) if len(opening) == 1 else None
