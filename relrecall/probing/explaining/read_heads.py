"""The heads that a probe reads most, in an order that an intervention can then test."""

from collections.abc import Sequence
from typing import cast

from relrecall.datasets.facts import Fact, Facts, objects_by_relation
from relrecall.errors import warn
from relrecall.models.model import Model
from relrecall.probing.activations.extraction import extract
from relrecall.probing.explaining.probe import Probe, true_head_scores
from relrecall.questions.head_sets import Heads, ranked
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run


def heads_read_by(probe: Probe, model: Model, run: Run, questions: Sequence[Question]) -> dict[str, Heads]:
    """Each relation's heads, by their mean HeadScore on some facts' questions, in the probe's own wording."""
    asked = tuple(cast(Fact, question.fact) for question in questions)
    templates: dict[str, tuple[str, ...]] = {
        fact.relation: (question.template,)
        for fact, question in zip(asked, questions, strict=True)
        if fact.prompt is None
    }
    objects = objects_by_relation(asked)
    facts = Facts(asked, {name: templates.get(name, ()) for name in objects}, objects)
    wording, features = probe.wording, [probe.feature]
    recall = extract(model, facts, features=features, cache=run.cache, client=run.client, **vars(wording))
    scores = true_head_scores(probe, recall)
    if [prompt.token_ids for prompt in recall.prompts] != [question.ids for question in questions]:
        warn(
            f"The probe's heads are ranked in {wording}, but tested on other prompts. To have the same, fit it on "
            "extract(..., layout='plain'), with the same bos and no chat."
        )
    return {
        relation: ranked(run.runner, scores[recall.labels == relation].mean(0))
        for relation in dict.fromkeys(fact.relation for fact in asked)
    }
