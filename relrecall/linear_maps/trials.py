"""One relation's trials: draw training facts, choose the settings on some others, and test on the rest."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from jaxtyping import Bool, Float, Int
from torch import Tensor

from relrecall.datasets.facts import Fact
from relrecall.linear_maps.estimation import Training, apply_maps, inverse_changes
from relrecall.linear_maps.jacobians import Tail
from relrecall.linear_maps.prompts import Demonstrated, read_states
from relrecall.models.runner import Runner
from relrecall.models.verbs import unembed
from relrecall.questions.framing import Framing
from relrecall.questions.query import Query, target_ids

FEWEST_TESTED = 4  # and as many to choose the settings on
UNEMBEDDED_AT_ONCE = 256
SCORED, TOO_FEW, ONE_OBJECT = "scored", "too few known facts", "known facts share one object"


class Protocol(NamedTuple):
    layers: tuple[int, ...]
    betas: tuple[float, ...]
    ranks: tuple[int, ...]  # none, to leave causality out
    n_train: int
    draws: int
    most_facts: int
    seed: int
    bos: bool | None
    chat: bool | str


class Relation(NamedTuple):
    name: str
    template: str
    facts: tuple[Fact, ...]


class _Held(NamedTuple):
    """Known facts outside the training set. The first `n_tuning` choose the settings, and the rest are tested."""

    facts: list[Fact]
    queries: list[Query]
    tokens: Int[Tensor, " fact"]  # each object's first
    subject: Float[Tensor, "fact layer d_model"]
    final: Float[Tensor, "fact d_model"]

    @property
    def n_tuning(self) -> int:
        return len(self.facts) // 2

    @property
    def halves(self) -> tuple[range, range]:
        return range(self.n_tuning), range(self.n_tuning, len(self.facts))


def run_relations(
    protocol: Protocol, budget: float, runner: Runner, relations: Sequence[Relation]
) -> list[Any]:
    """For each: how many facts were `asked` and are `known`, the `trials` that could be run, and its `status`."""
    return [_run_relation(protocol, budget, runner, relation) for relation in relations]


def _run_relation(protocol: Protocol, budget: float, runner: Runner, relation: Relation) -> dict[str, Any]:
    prompts = Demonstrated(runner, Framing(protocol.bos, protocol.chat), relation.template)
    generator = np.random.default_rng([protocol.seed, xxhash.xxh32_intdigest(relation.name.encode())])
    asked = [relation.facts[row] for row in generator.permutation(len(relation.facts))[: protocol.most_facts]]
    known = _known(prompts, asked, asked[: protocol.n_train]).facts
    trials, obstacle = [], TOO_FEW
    for _ in range(protocol.draws if len(known) >= protocol.n_train + 2 * FEWEST_TESTED else 0):
        shuffled = [known[row] for row in generator.permutation(len(known))]
        training, others = shuffled[: protocol.n_train], shuffled[protocol.n_train :]
        held = _known(prompts, others, training)
        if held.n_tuning < FEWEST_TESTED:
            continue
        if len(held.tokens.unique()) == 1:  # a map that ignores the subject would be faithful
            obstacle = ONE_OBJECT
        else:
            # Drawn even without causality, so that leaving it out changes no later draw.
            partners = _partners(held, generator)
            trials.append(_trial(protocol, budget, prompts, training, held, partners))
    status = SCORED if trials else obstacle
    return {"asked": len(asked), "known": len(known), "trials": trials, "status": status}


def _known(prompts: Demonstrated, facts: Sequence[Fact], demonstrations: Sequence[Fact]) -> _Held:
    """Those whose object's first token the model predicts, after the demonstrations."""
    runner, queries = prompts.runner, [prompts.query(fact.subject, demonstrations) for fact in facts]
    tokens = torch.tensor(
        [target_ids(runner, query.text, fact.object)[0] for query, fact in zip(queries, facts, strict=True)]
    )
    states = read_states(runner, queries)
    rows = torch.nonzero(_read(runner, states.final, tokens)[0] == tokens)[:, 0].tolist()
    return _Held(
        [facts[row] for row in rows],
        [queries[row] for row in rows],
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
    budget: float,
    prompts: Demonstrated,
    facts: Sequence[Fact],
    held: _Held,
    partners: dict[int, int],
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
    seen = [target_ids(runner, held.queries[0].text, fact.object)[0] for fact in facts] + held.tokens[
        :n_tuning
    ].tolist()
    predicted["most_common"] = torch.tensor(Counter(seen).most_common(1)[0][0])

    tested, words = (
        held.facts[n_tuning:],
        [runner.tokenizer.decode([token]) for token in predicted["faithfulness"].tolist()],
    )
    outcomes: dict[str, Any] = {
        name: (tokens == held.tokens[n_tuning:]).tolist() for name, tokens in predicted.items()
    }
    outcomes["prefix_faithfulness"] = [
        _is_prefix(word, fact.object) for word, fact in zip(words, tested, strict=True)
    ]
    beta, layer = divmod(chosen["faithfulness"], len(layers))
    settings = {"layer": layers[layer], "beta": protocol.betas[beta]}
    if protocol.ranks:
        outcomes["causality"], of_edits = _causality(protocol, budget, runner, maps.weight, held, partners)
        settings |= of_edits
    answers = {
        "subject": [fact.subject for fact in tested],
        "object": [fact.object for fact in tested],
        "prediction": words,
    }
    return {"settings": settings, "facts": answers | outcomes, "by_layer": by_layer}


def _causality(
    protocol: Protocol,
    budget: float,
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
        finals = [
            Tail(runner, held.queries[row], budget).after_edits(layers, changes[tried, row]) for row in rows
        ]
        tokens = held.tokens[[partners[row] for row in rows]]
        tops, log_probabilities = _read(runner, torch.stack(finals, dim=1), tokens)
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
    shape, tops, log_probabilities = finals.shape[:-1], [], []
    pieces = (
        part.split(UNEMBEDDED_AT_ONCE) for part in (finals.flatten(0, -2), tokens.expand(shape).flatten())
    )
    for states, wanted in zip(*pieces, strict=True):
        logits = unembed(runner, states).log_softmax(-1)
        tops.append(logits.argmax(-1).cpu())
        log_probabilities.append(logits.gather(1, wanted[:, None].to(logits.device))[:, 0].cpu())
    return torch.cat(tops).view(shape), torch.cat(log_probabilities).view(shape)


def _best(is_right: Bool[Tensor, "setting fact"], log_probabilities: Float[Tensor, "setting fact"]) -> int:
    """The setting with the most right; of several, the one that gives the objects most probability."""
    scores = list(zip(is_right.sum(1).tolist(), log_probabilities.sum(1).tolist(), strict=True))
    return scores.index(max(scores))


def _is_prefix(word: str, name: str) -> bool:
    """The authors' test, which one letter can pass."""
    return bool(word.strip()) and name.strip().lower().startswith(word.strip().lower())
