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
from relrecall.errors import RelrecallError, require_bos, require_count, require_text, warn
from relrecall.extents import Extent, overlap
from relrecall.models import chats
from relrecall.models.chats import Chat, Framed, Piece, Turn, is_chat
from relrecall.models.question import Question
from relrecall.models.runner import Runner
from relrecall.models.running.passes import Ids
from relrecall.models.running.tokenizer import AS_WRITTEN, Bos, Tokenizer
from relrecall.options import NOT_GIVEN, NotGiven
from relrecall.plurals import counted

Prompt = str | Messages
Occurrence = int | Literal["all"] | None
FACT_SLOTS = ("context", "subject", "relation", "object", "rival")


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
            chats.turns_of(self.chat)  # for its error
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
        context: bool | None = True,
    ) -> "Framing":
        """A call's own keywords; for those that it left out, the model's; and for the rest, the defaults."""
        chosen = {**runner.framing, **given(bos=bos, chat=chat)}
        context = True if context is None else context
        return cls(
            chosen.get("bos", True), chosen.get("chat", False), occurrence, context, "bos" not in chosen
        )

    @classmethod
    def saved_in(cls, settings: Mapping[str, Any]) -> "Framing":
        """The framing that a result was made with."""
        bos = settings.get("bos_token") or True if settings.get("bos") else settings.get("bos")
        return cls(bos, settings.get("chat", False), context="context" not in settings.get("unused", ()))

    def opening(self, *, in_chat: bool) -> Bos:
        """The `bos` for a plain text, or for one in a chat template."""
        return AS_WRITTEN if in_chat and self.chat_decides else self.bos

    def check(self, runner: Runner) -> None:
        """Raise now if the model cannot be asked in this way."""
        slots = chats.slots_in(chats.turns_of(self.chat))
        self._question(runner, self._framed(runner, "A", dict.fromkeys(slots, "A")), [])

    def question(self, runner: Runner, prompt: Prompt, subject: str | None = None) -> Question:
        """The question in a typed prompt."""
        if subject is None:
            return self._question(runner, self._framed(runner, _typed(prompt, {}), {}), [])
        require_text(subject=subject)
        values = {"subject": unicodedata.normalize("NFC", subject)}
        prompt = _typed(prompt, values)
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
            others = [each for each in _mentions(framed, name) if not _touches(each, mentions)]
            mentions = sorted([*mentions, *others])
            mentions = self._chosen(mentions, name, framed) if mentions[1:] else mentions
        return self._question(runner, framed, mentions, fact)

    def recovered(self, runner: Runner, text: str, subject: str) -> Question:
        """The question in a text that this framing made, as a result's table keeps it."""
        for context in (None, "\ue003"):
            values = {"subject": subject, "context": context or ""}
            pattern = re.escape(self._framed(runner, "\ue002", values).text)
            pattern = pattern.replace("\ue002", "(?P<prompt>.*)").replace("\ue003", "(?P<context>.*)")
            if parts := regex.fullmatch(pattern, text, regex.DOTALL):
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
        slots = chats.slots_in(chats.turns_of(self.chat))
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
        mentions = _mentions(framed, subject) if subject.strip() else []
        slots = framed.slots.get("subject", []) if subject.strip() else []
        others = [mention for mention in mentions if not _touches(mention, slots)]
        if not slots and not others:
            try:
                find_mentions(framed.text[slice(*_prompt_in(framed))], subject, "subject")
            except RelrecallError as error:
                raise RelrecallError(f"Cannot locate the subject: {error}") from None
        mentions = sorted([*slots, *others])
        return (
            mentions
            if self.occurrence is None and not (must_choose and others[1:])
            else self._chosen(mentions, subject, framed)
        )

    def _chosen(self, mentions: list[Extent], subject: str, framed: Framed) -> list[Extent]:
        if self.occurrence == "all":
            return mentions
        if self.occurrence is None or self.occurrence > len(mentions):
            prompt = " / ".join(framed.text[slice(*turn)] for turn in framed.turns) or framed.text
            raise RelrecallError(
                f"{subject!r} occurs {counted(len(mentions), 'time')} in {prompt[-100:]!r}. Pass occurrence= "
                f"from 1 (the first) to {len(mentions)}, or 'all'."
            )
        return [mentions[self.occurrence - 1]]

    def _question(
        self, runner: Runner, framed: Framed, mentions: Sequence[Extent], fact: Fact | None = None
    ) -> Question:
        prompt = _prompt_in(framed)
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
            turns = self._turns({**values, "prompt": prompt})
        elif not isinstance(self.chat, bool) and self.chat != runner.framing.get("chat"):
            raise RelrecallError("These messages are a chat already. Leave chat out.")
        else:
            turns = _own_turns(prompt, values.get("context"))
        turns = chats.with_context(turns, values.get("context", ""))
        if isinstance(prompt, str) and not self.chat:
            return chats.as_plain_text(turns)
        return chats.in_chat_template(runner, turns)

    def _turns(self, values: Mapping[str, str]) -> list[Turn]:
        turns = chats.turns_of(self.chat)
        for name in chats.slots_in(turns):
            if name not in values and (name != "context" or self.context):
                raise RelrecallError(_unfilled(name, "the chat"))
        return [Turn(role, chats.filled(content, {"context": "", **values})) for role, content in turns]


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


def _typed(prompt: Prompt, values: Mapping[str, str]) -> Prompt:
    """A typed prompt, cleaned and with its subject's slots filled."""

    def filled(text: str) -> str:
        for name in chats.slots_in([("", text)]):
            if name in FACT_SLOTS and name not in values:
                raise RelrecallError(_unfilled(name, f"the prompt {text!r:.80}"))
        pattern = rf"\{{(\{{(?:{'|'.join(FACT_SLOTS)})\}})\}}|\{{subject\}}"
        return re.sub(pattern, lambda slot: slot[1] or values["subject"], text)

    if not is_chat(prompt):
        return filled(clean_prompt(prompt))
    return [{"role": role, "content": filled(content)} for role, content in chats.roles_and_contents(prompt)]


def _own_turns(messages: Messages, context: str | None) -> list[Turn]:
    """The turns of a prompt that is a chat. All their words are the prompt's, but for a fact's context."""

    def pieces(content: str) -> list[Piece]:
        has_slot = context is not None and "{context}" in content
        own = chats.filled(content, {"context": context or ""}) if has_slot else [Piece(content)]
        return [Piece(piece.text, piece.slot or "prompt") for piece in own if piece.text]

    *earlier, (role, last) = chats.roles_and_contents(messages)
    turns = [Turn(role, pieces(content)) for role, content in [*earlier, (role, clean_prompt(last))]]
    if not any(turn.pieces for turn in turns):
        raise RelrecallError("A prompt is empty. Give some text.")
    return turns


def _unfilled(name: str, where: str) -> str:
    fix = (
        f"The slots are {{prompt}}, a fact's {', '.join(f'{{{slot}}}' for slot in FACT_SLOTS)}, and its spans"
    )
    if name in FACT_SLOTS:
        fix = f"Ask facts that have their {name}" + ", or give an analysis subject=" * (name == "subject")
    return f"Nothing fills {{{name}}} in {where}. {fix}. For the braces themselves, write {{{{{name}}}}}."


def _prompt_in(framed: Framed) -> Extent:
    """The prompt's characters, with those of a context that stands right before it."""
    start, end = framed.slots["prompt"][-1]
    for first, last in framed.slots.get("context", ()):
        is_in_one_turn = not framed.turns or any(own <= first and end <= stop for own, stop in framed.turns)
        if is_in_one_turn and last <= start and not framed.text[last:start].strip():
            return first, end
    return start, end


def _mentions(framed: Framed, subject: str) -> list[Extent]:
    """Not in the template's own words, nor in a context."""
    mentions = [
        (start + first, start + last)
        for start, end in framed.turns or [(0, len(framed.text))]
        for first, last in whole_word_spans(framed.text[start:end], subject)
    ]
    return [mention for mention in mentions if not _touches(mention, framed.slots.get("context", ()))]


def _touches(extent: Extent, others: Iterable[Extent]) -> bool:
    return any(overlap(extent, other) for other in others)
