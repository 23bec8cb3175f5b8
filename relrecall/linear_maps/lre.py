"""One relation as one affine map, from a subject's state to the model's final one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.datasets.fact_sources import FactsLike, load_facts
from relrecall.datasets.facts import Fact, Facts, with_one_object
from relrecall.datasets.readers.rows import tidy
from relrecall.errors import RelrecallError, require_count, require_text
from relrecall.linear_maps.attribute_lens import AttributeLens
from relrecall.linear_maps.estimation import (
    Training,
    inverse_changes,
    read_tops,
    require_layers,
    require_numbers,
)
from relrecall.linear_maps.prompts import NOT_APART, Demonstrated, States, objects_of, states_of, template_of
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_model
from relrecall.models.model import runner_of
from relrecall.models.recognition import (
    REFERENCE_SENTENCE,
    ModelLink,
    ReferenceStates,
    fitted_on,
    require_same_states,
    with_edits_of,
)
from relrecall.network.editing.edits import Steer
from relrecall.network.runner import MODEL_SETTINGS, Runner
from relrecall.network.running.passes import Path
from relrecall.network.running.precision import in_full_precision
from relrecall.network.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import FramingOptions, MemoryOptions
from relrecall.options.recall import MapOptions
from relrecall.plurals import counted
from relrecall.questions.engine.batches import read_states
from relrecall.questions.framing import Chat, Framing
from relrecall.questions.targets import target_ids
from relrecall.results.phrases import describe_framing, describe_model
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Curves, Lead, Table

RANK_SHARE = 1 / 12  # of d_model, for an edit
SHOWN_VALUES = 100


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LRE(Result):
    """A linear relational embedding: the model's final state is taken to be `beta * weight @ s + bias`.

    `s` is the output of block `layer` at the subject's last token. It applies to the model that it was fitted on,
    and to any edited form of that.

    Attributes:
        weight: [d_model, d_model]: the training facts' mean Jacobian.
        bias: [d_model].
        training: The training facts, which also stand as demonstrations before any other subject.
        witness: [layer, d_model]: the model's states on a fixed sentence, by which the map knows it again.
        witness_ids: That sentence's tokens.
    """

    weight: Float[Tensor, "d_model d_model"]
    bias: Float[Tensor, " d_model"]
    training: tuple[Fact, ...]
    witness: Float[Tensor, "layer d_model"]
    witness_ids: tuple[int, ...]
    _link: ModelLink = field(default_factory=ModelLink)

    @property
    def layer(self) -> int:
        """The block whose output is `s`."""
        return int(self.settings["layer"])

    @property
    def beta(self) -> float:
        """The factor on `weight @ s`, which the Jacobian alone makes too small."""
        return float(self.settings["beta"])

    @in_full_precision()
    def predict(self, subjects: str | Fact | Iterable[str | Fact], *, top: int = 1) -> pd.DataFrame:
        """The object that the map gives each subject: rows of `subject`, `rank`, `prediction` and `probability`.

        Args:
            subjects: One subject, a list of them, or `Facts`, which bring their contexts.
            top: How many tokens to give for each.
        """
        require_count(top=top)
        listed = [subjects] if isinstance(subjects, str | Fact) else list(subjects)
        names = [subject.subject if isinstance(subject, Fact) else subject for subject in listed]
        runner = self._runner()
        chances, tokens, _ = self._read(runner, self._states(runner, listed).subject[:, self.layer], top)
        rows = [
            (
                name,
                rank + 1,
                runner.tokenizer.decode([*self._lead, int(tokens[row, rank])]),
                float(chances[row, rank]),
            )
            for row, name in enumerate(names)
            for rank in range(tokens.shape[1])
        ]
        return pd.DataFrame(rows, columns=["subject", "rank", "prediction", "probability"])

    @analysis()
    def lens(self, text: str, *, target: str | None = None) -> AttributeLens:
        """The attribute lens: apply the map at every layer and token of a text.

        Args:
            text: Any text. It need not mention the relation.
            target: An object whose probability is also wanted: that of the one token that the map gives for it.
        """
        runner = self._runner()
        question = replace(Framing.saved_in(self.settings), chat=False).question(runner, text)
        token = 0 if target is None else self._token_of(runner, target)
        states = read_states(runner, [question.path()], [range(len(question.ids))], ["resid"])["resid"]
        chances, tokens, of_target = self._read(runner, states.flatten(0, 1), 1, token)
        positions, layers = np.indices(states.shape[:2]).reshape(2, -1)
        pieces = question.pieces(runner.tokenizer)
        cells = {
            "position": positions,
            "token": [pieces[position] for position in positions],
            "layer": layers,
            "prediction": [runner.tokenizer.decode([*self._lead, *best]) for best in tokens.tolist()],
            "probability": chances[:, 0].numpy(),
        }
        if target is not None:
            cells["target_probability"] = of_target.numpy()
        own = {name: value for name, value in self.settings.items() if name not in MODEL_SETTINGS}
        return AttributeLens(
            settings=runner.settings | own | {"target": target}, text=question.text, cells=pd.DataFrame(cells)
        )

    @in_full_precision()
    def steer(self, subject: str, to: str | Fact, *, rank: int | None = None) -> Steer:
        """An edit that gives one subject another's object, wherever that subject stands in a prompt.

        It is computed for the prompt in which the subject follows the training facts, and may do little in another.

        Args:
            subject: The subject to change.
            to: A fact or a subject that has the object wanted; or the object of a training fact. Any other object
                would be taken for a subject.
            rank: How many of the map's singular directions are inverted. By default a twelfth of them.
        """
        rank = max(1, round(RANK_SHARE * len(self.bias))) if rank is None else rank
        require_count(rank=rank)
        require_text(subject=subject, to=to.subject if isinstance(to, Fact) else to)
        if rank > len(self.bias):
            raise RelrecallError(f"rank must be at most d_model, {len(self.bias)}, not {rank}.")
        other = next((fact.subject for fact in self.training if fact.object == to), to)
        if other != to and any(fact.subject == to for fact in self.training):
            raise RelrecallError(
                f"{to!r} is both a subject and an object here. Give to= the fact whose object {subject!r} is to "
                "get, such as one of this map's training facts."
            )
        own, wanted = self._states(self._runner(), [subject, other]).final
        return Steer(
            self.layer,
            inverse_changes(self.weight.to(own), [rank], (wanted - own)[None])[0, 0].cpu(),
            token=subject,
        )

    def with_model(self, model: ModelLike) -> Self:
        """This map, set to read another form of its model.

        Args:
            model: The same base weights, with any edits or none.
        """
        model = load_model(model)
        linked = replace(
            self, settings=with_edits_of(runner_of(model), self.settings), _link=ModelLink(model)
        )
        LRE._runner(linked)
        return linked

    def summary(self) -> dict[str, Any]:
        return {
            "layer": self.layer,
            "beta": self.beta,
            "singular_values": torch.linalg.svdvals(self.weight)[:8],
        }

    def tables(self) -> dict[str, pd.DataFrame]:
        values = torch.linalg.svdvals(self.weight).numpy()
        return {
            "singular_values": pd.DataFrame({"rank": np.arange(len(values)) + 1, "singular_value": values}),
            "training": pd.DataFrame(
                [(fact.subject, fact.object) for fact in self.training], columns=["subject", "object"]
            ),
        }

    def page(self) -> Page:
        tables = self.tables()
        squares = tables["singular_values"]["singular_value"] ** 2
        yield Lead(
            f"A linear map for {self.settings['template']!r} was fitted on {counted(len(self.training), 'fact')}, "
            f"at layer {self.layer} of {describe_model(fitted_on(self.settings))} "
            f"({describe_framing(self.settings)}). Half of "
            f"its squared norm lies in {(squares.cumsum() < squares.sum() / 2).sum() + 1} of {len(squares):,} "
            "directions. This page does not say how good it is: evaluate_lre measures that."
        )
        yield Curves(
            tables["singular_values"].head(SHOWN_VALUES),
            x="rank",
            y="singular_value",
            title="The map's largest singular values",
            y_title="singular value",
            caption="A steep fall means that few directions of the subject's state carry the relation.",
        )
        yield Table(tables["training"], caption="The training facts.")

    def __repr__(self) -> str:
        what = "{template!r} at layer {layer} of {model}, beta {beta:g}".format_map(self.settings)
        return f"LRE({what}: {len(self.training)} training facts)"

    def _runner(self) -> Runner:
        runner = runner_of(self._link.model(self.settings))
        require_same_states(
            runner,
            _reference_states(runner),
            ReferenceStates(self.witness, self.witness_ids),
            self.settings,
            "map",
        )
        return runner

    def _states(self, runner: Runner, subjects: Sequence[str | Fact]) -> States:
        names = [each.subject if isinstance(each, Fact) else each for each in subjects]
        if not names or not all(isinstance(name, str) and name.strip() for name in names):
            raise RelrecallError("Give one or more subjects, each as some text.")
        asked = [each if isinstance(each, Fact) else tidy(each).strip() for each in subjects]
        prompts = self._prompts(runner)
        return states_of(runner, [prompts.question(each, self.training) for each in asked])

    @property
    def _lead(self) -> tuple[int, ...]:
        return tuple(self.settings.get("lead_ids", ()))

    def _prompts(self, runner: Runner) -> Demonstrated:
        return Demonstrated(runner, Framing.saved_in(self.settings), self.settings["template"], self._lead)

    def _token_of(self, runner: Runner, name: str) -> int:
        ids, lead = target_ids(runner, self._prompts(runner).question("subject", ()), name), self._lead
        if ids[:-1][: len(lead)] != lead or not runner.tokenizer.decode(ids[: len(lead) + 1]).strip():
            raise RelrecallError(
                f"The map gives one token, after {runner.tokenizer.decode(lead)!r}, and none stands for {name!r}. "
                "Choose an object like those that it was fitted on."
            )
        return ids[len(lead)]

    def _read(
        self, runner: Runner, states: Tensor, top: int, token: int = 0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The top probabilities and tokens that the map gives each state, and the probability of `token`."""
        finals = self.beta * states @ self.weight.to(states).T + self.bias.to(states)
        tokens, of_tops, of_token = read_tops(runner, finals, torch.tensor(token), top)
        return of_tops.exp(), tokens, of_token.exp()


@analysis(MapOptions, FramingOptions, MemoryOptions)
def fit_lre(
    model: ModelLike,
    facts: FactsLike,
    *,
    layer: int,
    beta: float = MapOptions.beta,
    template: str | None = None,
    context: bool = MapOptions.context,
    bos: Bos | NotGiven = FramingOptions.bos,
    chat: Chat | NotGiven = FramingOptions.chat,
    memory_budget: float | None = MemoryOptions.memory_budget,
) -> LRE:
    """Estimate a relation's map from all the facts given. Five to eight that the model knows are usual.

    A map takes 8 d_model² bytes besides `memory_budget`.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        facts: Two or more facts of one relation, as `Facts` or anything that `load_facts` takes.
        layer: The block whose output at the subject's last token is mapped. `evaluate_lre` chooses one.
        template: The prompt, as "The capital of [X] is". By default the relation's first template.
    """
    require_numbers(beta=beta)
    model = load_model(model)
    runner = runner_of(model)
    require_layers(runner, [layer])
    runner.require("unembedding", "A linear relational embedding")
    framing = Framing.of(runner, bos, chat, context=context)
    facts = _training_facts(framing, facts, template)
    relation = facts[0].relation
    prompts = Demonstrated(runner, framing, template_of(facts, relation, template))
    prompts, token_of = prompts.for_objects(objects_of(facts, relation))
    if indistinct := [fact.object for fact in facts if fact.object not in token_of]:
        raise RelrecallError(
            f"A map gives one token, and in this relation {NOT_APART}, such as {indistinct[0]!r}. Choose facts whose "
            "objects differ at their first token, or at the first after those that all share."
        )
    runner.warn_of_idle_edits([prompts.question(fact, facts).path() for fact in facts])
    maps, reference = Training(prompts, facts, memory_budget).maps([layer]), _reference_states(runner)
    choices = {
        "relation": facts[0].relation,
        "template": prompts.template,
        "layer": int(layer),
        "beta": float(beta),
    } | ({"lead_ids": list(prompts.lead)} if prompts.lead else {})
    return LRE(
        settings=runner.settings
        | facts.settings
        | choices
        | framing.settings(runner, prompts.question(facts[0], ())),
        weight=maps.weight[0].cpu(),
        bias=maps.bias[0].cpu(),
        training=facts.keeping(*["context"] * context).items,
        witness=reference.states,
        witness_ids=reference.ids,
        _link=ModelLink(model),
    )


def _training_facts(framing: Framing, source: Any, template: str | None) -> Facts:
    given = (
        source if template is None or isinstance(source, Facts) else load_facts(source, templates=template)
    )
    facts = with_one_object(framing.facts(given))
    if len(relations := sorted({fact.relation for fact in facts})) > 1:
        raise RelrecallError(
            f"A map is of one relation, and these facts have {len(relations)}. Load them with relations=."
        )
    if len({fact.subject for fact in facts}) < 2:
        raise RelrecallError(
            "A map needs two training facts or more, as each is prompted after the others. Add some."
        )
    return facts


def _reference_states(runner: Runner) -> ReferenceStates:
    ids = runner.tokenizer.prompt_ids(REFERENCE_SENTENCE[0])
    states = read_states(runner.unedited, [Path(ids)], [[-1]], ["resid"])
    return ReferenceStates(torch.nn.functional.normalize(states["resid"][-1], dim=-1).cpu(), ids)
