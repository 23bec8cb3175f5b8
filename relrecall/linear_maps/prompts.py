"""A subject's prompt after some demonstrations, and the two states that a linear map links."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.datasets.facts import Fact, Facts, all_prompts
from relrecall.datasets.templates import fill, parse_template, spaced
from relrecall.errors import RelrecallError
from relrecall.knowledge_scores.continuations import Continuation, tree_groups
from relrecall.models.runner import Runner
from relrecall.models.running.passes import Pass, Shortcuts
from relrecall.models.running.places import every_layer
from relrecall.models.states import states_of
from relrecall.questions.framing import Framing
from relrecall.questions.query import Query
from relrecall.runs.resources import shrinking
from relrecall.tracing.engine.tree import Tree


class States(NamedTuple):
    subject: Float[Tensor, "prompt layer d_model"]  # `s`: each block's output at the subject's last token
    final: Float[Tensor, "prompt d_model"]  # `z`: the last block's, at the last token


class Demonstrated(NamedTuple):
    """Prompts of one template."""

    runner: Runner
    framing: Framing
    template: str

    def query(self, subject: str, demonstrations: Sequence[Fact]) -> Query:
        """One filled template and object per line, and then the subject's. It is not among them."""
        lines = [
            (fill(self.template, fact.subject)[0], fact.object)
            for fact in demonstrations
            if fact.subject != subject
        ]
        opening = "".join(f"{text}{spaced(text, name)}\n" for text, name in lines)
        text, (start, end) = fill(self.template, subject)
        return self.framing.located(self.runner, opening + text, (len(opening) + start, len(opening) + end))


def template_of(facts: Facts, relation: str, template: str | None) -> str:
    """The one given; or else the relation's first, or that of its first fact's own prompt."""
    if template is not None:
        return parse_template(template)
    if facts.templates.get(relation):
        return facts.templates[relation][0]
    own = {all_prompts(facts, fact)[0][0] for fact in facts if fact.relation == relation}
    if len(own) > 1:
        raise RelrecallError(
            f"The facts of {relation or 'no relation'!r} have prompts of their own, which differ. A map needs one "
            "template: pass template=, or load the facts with templates=."
        )
    return own.pop()


def read_states(runner: Runner, queries: Sequence[Query]) -> States:
    """On the CPU. Prompts that share their demonstrations run them once."""
    found: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}

    def as_tree(group: Sequence[Query]) -> None:
        tree, places = Tree(group), every_layer("resid", runner.n_layers)
        recorded = runner.run(
            Pass(tree.ids[None], record=places, shortcuts=Shortcuts(packing=tree.packing))
        ).states
        residuals = runner.require_finite(
            torch.stack([recorded[place][0].float().cpu() for place in places], dim=1)
        )
        for query, path in zip(group, tree.paths, strict=True):
            found[query.identity] = residuals[path[query.subject[1] - 1]], residuals[path[-1], -1]

    done = 0
    for group, packs in tree_groups(runner, [Continuation(query.ids, ()) for query in queries]):
        some, done = queries[done : done + len(group)], done + len(group)
        if packs:
            list(shrinking(as_tree, some))
            continue
        for query, states in zip(
            some, states_of(runner, [query.ids for query in some], ["resid"]), strict=True
        ):
            found[query.identity] = states["resid"][query.subject[1] - 1].cpu(), states["resid"][-1, -1].cpu()
    subjects, finals = zip(*(found[query.identity] for query in queries), strict=True)
    return States(torch.stack(subjects), torch.stack(finals))
