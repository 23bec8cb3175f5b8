"""One relation's trials: draw training facts, choose the settings on some others, and test on the rest."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from jaxtyping import Bool, Float, Int
from torch import Tensor

from relrecall.datasets.facts import Fact
from relrecall.errors import RelrecallError
from relrecall.linear_maps.estimation import Training, apply_maps, inverse_changes, read_tops
from relrecall.linear_maps.jacobians import after_edits
from relrecall.linear_maps.prompts import NOT_APART, Demonstrated, states_of
from relrecall.network.runner import Runner
from relrecall.network.running.passes import Ids
from relrecall.questions.framing import Framing
from relrecall.questions.question import Question
from relrecall.questions.resuming import Task

FEWEST_TESTED = 4  # and as many to choose the settings on
SCORED, TOO_FEW, ONE_OBJECT = "scored", "too few known facts", "known facts share one object"


class Protocol(NamedTuple):
    layers: tuple[int, ...]
    betas: tuple[float, ...]
    ranks: tuple[int, ...]  # none, to leave causality out
    n_train: int
    draws: int
    most_facts: int
    seed: int


class Relation(NamedTuple):
    name: str
    template: str
    facts: tuple[Fact, ...]
    objects: tuple[str, ...]
    sample: Ids  # one prompt's tokens, which stand for the framing and the chat template

    @property
    def cache_key(self) -> object:
        return (
            self.name,
            self.template,
            [(fact.subject, fact.object, fact.context, sorted(fact.spans.items())) for fact in self.facts],
            self.objects,
            self.sample,
        )


class Outcome(NamedTuple):
    """How many of a relation's facts were asked and are known, the trials that could be run, and if none, why."""

    asked: int
    known: int
    trials: list[dict[str, Any]]
    status: str


class _Held(NamedTuple):
    """Known facts outside the training set. The first `n_tuning` choose the settings, and the rest are tested."""

    facts: list[Fact]
    questions: list[Question]
    tokens: Int[Tensor, " fact"]  # on the CPU: the one that stands for each object
    subject: Float[Tensor, "fact layer d_model"]
    final: Float[Tensor, "fact d_model"]

    @property
    def n_tuning(self) -> int:
        return len(self.facts) // 2

    @property
    def halves(self) -> tuple[range, range]:
        return range(self.n_tuning), range(self.n_tuning, len(self.facts))


def _run_relations(
    runner: Runner, relations: Sequence[Relation], protocol: Protocol, framing: Framing, budget: float | None
) -> list[Outcome]:
    return [
        _run_relation(protocol, budget, Demonstrated(runner, framing, each.template), each)
        for each in relations
    ]


TRIALS = Task(
    "linear maps", 2, "Fitting linear maps", _run_relations, Outcome, lambda relation, **_: math.inf
)


def _run_relation(
    protocol: Protocol, budget: float | None, prompts: Demonstrated, relation: Relation
) -> Outcome:
    if prompts.question(relation.facts[0], relation.facts[: protocol.n_train]).ids != relation.sample:
        raise RelrecallError(
            "A worker's tokenizer or chat template gives other prompts than yours. Save your tokenizer into the "
            "model's folder, or leave client out."
        )
    prompts, token_of = prompts.for_objects(relation.objects)
    facts = [fact for fact in relation.facts if fact.object in token_of]
    if not facts:
        return Outcome(0, 0, [], NOT_APART)
    generator = np.random.default_rng([protocol.seed, xxhash.xxh32_intdigest(relation.name.encode())])
    asked = [facts[row] for row in generator.permutation(len(facts))[: protocol.most_facts]]
    known = _known(prompts, token_of, asked, asked[: protocol.n_train]).facts
    trials, obstacle = [], TOO_FEW
    for _ in range(protocol.draws if len(known) >= protocol.n_train + 2 * FEWEST_TESTED else 0):
        shuffled = [known[row] for row in generator.permutation(len(known))]
        training, others = shuffled[: protocol.n_train], shuffled[protocol.n_train :]
        held = _known(prompts, token_of, others, training)
        if held.n_tuning < FEWEST_TESTED:
            continue
        if len(held.tokens.unique()) == 1:  # a map that ignores the subject would be faithful
            obstacle = ONE_OBJECT
        else:
            # Drawn even without causality, so that leaving it out changes no later draw.
            partners = _partners(held, generator)
            trials.append(_trial(protocol, budget, prompts, training, held, partners, token_of))
    return Outcome(len(asked), len(known), trials, SCORED if trials else obstacle)


def _known(
    prompts: Demonstrated, token_of: dict[str, int], facts: Sequence[Fact], demonstrations: Sequence[Fact]
) -> _Held:
    """Those whose object's token the model predicts, after the demonstrations."""
    questions = [prompts.question(fact, demonstrations) for fact in facts]
    tokens = torch.tensor([token_of[fact.object] for fact in facts])
    states = states_of(prompts.runner, questions)
    rows = torch.nonzero(_read(prompts.runner, states.final, tokens)[0] == tokens)[:, 0].tolist()
    return _Held(
        [facts[row] for row in rows],
        [questions[row] for row in rows],
        tokens[rows],
        states.subject[rows],
        states.final[rows],
    )


def _partners(held: _Held, generator: np.random.Generator) -> dict[int, int]:
    """For each fact, one with another object to edit it towards, if its own half has any."""
    partners = {}
    for half in held.halves:  # so that no tested fact helps to choose
        for row in half:
            if others := [other for other in half if held.tokens[other] != held.tokens[row]]:
                partners[row] = int(generator.choice(others))
    return partners


def _trial(
    protocol: Protocol,
    budget: float | None,
    prompts: Demonstrated,
    facts: Sequence[Fact],
    held: _Held,
    partners: dict[int, int],
    token_of: dict[str, int],
) -> dict[str, Any]:
    runner, layers, n_tuning = prompts.runner, list(protocol.layers), held.n_tuning
    training = Training(prompts, facts, budget)
    if protocol.ranks:
        maps = training.maps(layers)
        products, bias = apply_maps(maps, layers, held.subject), maps.bias
    else:
        products, bias = training.applied(layers, held.subject)
    subjects = held.subject[:, layers].transpose(0, 1)
    shift = (training.states.final[:, None] - training.states.subject[:, layers]).mean(0)
    guesses = {  # each is [setting, fact, d_model]
        "faithfulness": torch.cat([beta * products + bias[:, None] for beta in protocol.betas]),
        "identity": subjects,
        "translation": subjects + shift[:, None],
    }
    chosen, predicted, by_layer = {}, {}, []
    for name, finals in guesses.items():
        tops, log_probabilities = _read(runner, finals[:, :n_tuning], held.tokens[:n_tuning])
        is_right = tops == held.tokens[:n_tuning]
        chosen[name] = _best(is_right, log_probabilities)
        predicted[name] = _read(runner, finals[chosen[name], n_tuning:], held.tokens[n_tuning:])[0]
        if name == "faithfulness":
            by_layer = is_right.float().mean(1).view(-1, len(layers)).amax(0).tolist()
    seen = [token_of[fact.object] for fact in (*facts, *held.facts[:n_tuning])]
    predicted["most_common"] = torch.tensor(Counter(seen).most_common(1)[0][0])

    tested = held.facts[n_tuning:]
    words = [runner.tokenizer.decode([*prompts.lead, token]) for token in predicted["faithfulness"].tolist()]
    outcomes: dict[str, Any] = {
        name: (tokens == held.tokens[n_tuning:]).tolist() for name, tokens in predicted.items()
    }
    outcomes["prefix_faithfulness"] = [
        _is_prefix(word, fact.object) for word, fact in zip(words, tested, strict=True)
    ]
    beta, layer = divmod(chosen["faithfulness"], len(layers))
    settings = {"layer": layers[layer], "beta": protocol.betas[beta]}
    if protocol.ranks:
        outcomes["causality"], of_edits = _causality(protocol, runner, maps.weight, held, partners)
        settings |= of_edits
    answers = {
        "subject": [fact.subject for fact in tested],
        "object": [fact.object for fact in tested],
        "prediction": words,
    }
    return {"settings": settings, "facts": answers | outcomes, "by_layer": by_layer}


def _causality(
    protocol: Protocol,
    runner: Runner,
    weights: Tensor,
    held: _Held,
    partners: dict[int, int],
) -> tuple[list[bool | None], dict[str, Any]]:
    """Whether each tested subject's edit gives another's object; None where no other has another."""
    halves = held.halves
    tuning, tested = ([row for row in half if row in partners] for half in halves)
    if not tuning or not tested:
        return [None] * len(halves[1]), {}
    wanted = held.final[[partners.get(row, row) for row in range(len(held.facts))]] - held.final
    changes = torch.cat(
        [inverse_changes(weight, protocol.ranks, wanted) for weight in weights]
    )  # [setting, fact, d_model]
    settings = [(layer, rank) for layer in protocol.layers for rank in protocol.ranks]

    def outcomes(
        rows: list[int], tried: list[int]
    ) -> tuple[Bool[Tensor, "setting fact"], Float[Tensor, "setting fact"]]:
        layers = [settings[place][0] for place in tried]
        finals = after_edits(runner, [held.questions[row] for row in rows], layers, changes[tried][:, rows])
        tokens = held.tokens[[partners[row] for row in rows]]
        tops, log_probabilities = _read(runner, finals, tokens)
        return tops == tokens, log_probabilities

    best = _best(*outcomes(tuning, list(range(len(settings)))))
    succeeded = dict(zip(tested, outcomes(tested, [best])[0][0].tolist(), strict=True))
    return [succeeded.get(row) for row in halves[1]], dict(
        zip(("edit_layer", "rank"), settings[best], strict=True)
    )


def _read(
    runner: Runner, finals: Float[Tensor, "*setting fact d_model"], tokens: Int[Tensor, " fact"]
) -> tuple[Int[Tensor, "*setting fact"], Float[Tensor, "*setting fact"]]:
    """Each final state's top token, and its log-probability of its fact's token."""
    tops, _, log_probabilities = read_tops(runner, finals, tokens)
    return tops[..., 0], log_probabilities


def _best(is_right: Bool[Tensor, "setting fact"], log_probabilities: Float[Tensor, "setting fact"]) -> int:
    """The setting with the most right; of several, the one that gives the objects most probability."""
    scores = list(zip(is_right.sum(1).tolist(), log_probabilities.sum(1).tolist(), strict=True))
    return scores.index(max(scores))


def _is_prefix(word: str, name: str) -> bool:
    """The authors' test, which one letter can pass."""
    return bool(word.strip()) and name.strip().lower().startswith(word.strip().lower())
