"""A subject's prompt after some demonstrations, and the two states that a linear map links."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from relrecall.datasets.facts import Fact, Facts, all_prompts
from relrecall.datasets.templates import parse_template
from relrecall.errors import RelrecallError
from relrecall.network.runner import Runner
from relrecall.network.running.passes import Ids
from relrecall.questions.demonstrations import demonstrated, require_texts
from relrecall.questions.engine.batches import read_states
from relrecall.questions.framing import Framing
from relrecall.questions.question import Question
from relrecall.questions.targets import NUMBER, PART_OF_A_LETTER, common_start, read_tokens, target_ids

NOT_APART = "one token does not tell its objects apart"


class States(NamedTuple):
    subject: Float[Tensor, "prompt layer d_model"]  # `s`: each block's output at the subject's last token
    final: Float[Tensor, "prompt d_model"]  # `z`: the last block's, at the last token


class Demonstrated(NamedTuple):
    """Prompts of one template. A map gives one token, so each ends in the `lead` that all objects begin with."""

    runner: Runner
    framing: Framing
    template: str
    lead: Ids = ()

    def question(self, asked: str | Fact, demonstrations: Sequence[Fact]) -> Question:
        question = demonstrated(self.runner, self.framing, self.template, asked, demonstrations)
        any_token = 0  # a target's last token is never run
        return replace(
            question, target=(*self.lead, any_token), read=range(len(self.lead), len(self.lead) + 1)
        )

    def for_objects(self, names: Iterable[str]) -> tuple["Demonstrated", dict[str, int]]:
        """These prompts with the objects' lead, and the token after it that stands for each object.

        A number has none if another object shares it, as 1989 and 1945 would be one answer. If that is so in a relation
        of numbers alone, none has. Nor has an object whose token is a part of a letter that another shares.
        """
        question, tokenizer = self.question("subject", ()), self.runner.tokenizer
        answers = {name: target_ids(self.runner, question, name) for name in names}
        first = next(iter(answers.values()))
        lead = (
            common_start(list(answers.values()))
            if len(answers) > 1
            else first[: read_tokens(tokenizer, first).start]
        )

        def is_part_of_a_letter(token: int) -> bool:
            return set(tokenizer.decode([*lead, token]).strip()) == {PART_OF_A_LETTER}

        sharing = defaultdict(list)
        for name, ids in answers.items():
            sharing[ids[len(lead)]].append(name)
        tokens = {
            name: token
            for token, own in sharing.items()
            for name in own
            if tokenizer.decode([token]).strip()
            and (len(own) == 1 or not (NUMBER.match(name) or is_part_of_a_letter(token)))
        }
        if len(tokens) < len(answers) and all(map(NUMBER.match, answers)):
            tokens = {}
        return self._replace(lead=lead), tokens


def template_of(facts: Facts, relation: str, template: str | None) -> str:
    """The one given; or else the relation's first, or that of its first fact's own prompt."""
    if template is not None:
        return parse_template(template)
    if facts.templates.get(relation):
        return facts.templates[relation][0]
    require_texts(facts, "A linear map")
    own = {all_prompts(facts, fact)[0][0] for fact in facts if fact.relation == relation}
    if len(own) > 1:
        raise RelrecallError(
            f"The facts of {relation or 'no relation'!r} have prompts of their own, which differ. A map needs one "
            "template: pass template=, or load the facts with templates=."
        )
    return own.pop()


def objects_of(facts: Facts, relation: str) -> tuple[str, ...]:
    """All of a relation's objects, also those of facts that were not drawn."""
    own = (fact.object for fact in facts if fact.relation == relation)
    return tuple(sorted({*facts.objects.get(relation, ()), *own}))


def states_of(runner: Runner, questions: Sequence[Question]) -> States:
    """The questions' states, on the model's device."""
    positions = [(question.subject_tokens[-1], question.last) for question in questions]
    residuals = read_states(runner, [question.path() for question in questions], positions, ["resid"])[
        "resid"
    ]
    return States(residuals[0::2], residuals[1::2, -1])
