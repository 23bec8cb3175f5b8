"""Which facts a model knows, and how consistently: Elazar et al.'s three metrics."""

import pandas as pd

from relrecall.datasets.fact_sources import FactsLike
from relrecall.datasets.facts import Facts, commonest_objects, right_objects
from relrecall.errors import RelrecallError, require_text
from relrecall.knowledge_scores.asking import ask_all
from relrecall.knowledge_scores.result import METRICS, Knowledge, metrics_by_fact
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_runner
from relrecall.network.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import MentionOptions, PathOptions, RunningOptions
from relrecall.options.recall import KnowledgeOptions
from relrecall.questions.framing import Chat, Framing, Occurrence
from relrecall.questions.resuming import Run
from relrecall.runs.jobs import Client


@analysis(KnowledgeOptions, MentionOptions, RunningOptions, PathOptions)
def knowledge(
    model: ModelLike,
    facts: FactsLike,
    *,
    bos: Bos | NotGiven = MentionOptions.bos,
    chat: Chat | NotGiven = MentionOptions.chat,
    occurrence: Occurrence = MentionOptions.occurrence,
    pronoun: str = KnowledgeOptions.pronoun,
    context: bool = KnowledgeOptions.context,
    rival: bool = KnowledgeOptions.rival,
    fast: bool = PathOptions.fast,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
) -> Knowledge:
    """Ask a model every fact in every template, and see which it knows.

    A question to a chat model is judged by the model's reply.

    A candidate that begins another, as "Niger" does "Nigeria", is scored with the probability that it also ends
    there. A fact with no wrong candidate stays out of the metrics on candidates. Elazar et al. skip a template whose
    "a" or "an" does not suit the object; here it is kept.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        facts: `Facts`, or anything that `load_facts` takes. A fact with a prompt of its own is asked in that alone.
    """
    require_text(pronoun=pronoun)
    if not isinstance(rival, bool):
        raise RelrecallError(
            f"rival must be True or False, not {rival!r:.60}. Give the facts a rival of their own."
        )
    runner = load_runner(model)
    framing = Framing.of(runner, bos, chat, occurrence, context)
    facts = framing.facts(facts, rival)
    runner.warn_of_rounding("ranks and accuracies")
    return knowledge_of(Run(runner, cache, client), facts, framing, pronoun, rival=rival, fast=fast)


def knowledge_of(
    run: Run,
    facts: Facts,
    framing: Framing,
    pronoun: str = KnowledgeOptions.pronoun,
    *,
    rival: bool = False,
    fast: bool = True,
) -> Knowledge:
    prompts, framed = ask_all(run, facts, framing, pronoun, rival, fast)
    by_fact = metrics_by_fact(prompts)
    baselines = pd.DataFrame(
        {"chance": prompts.groupby("fact")["chance"].first(), "commonest": _is_commonest(facts)}
    )
    by_relation = by_fact.join(baselines.astype(float)[by_fact["accuracy"].notna()]).groupby(
        "relation", sort=False
    )
    relations = by_relation[[*METRICS, *baselines]].mean()
    relations = relations.assign(facts=by_relation.size(), templates=by_relation["templates"].max())
    spans = ["spans"] if run.runner.named_tokens else []
    return Knowledge(
        settings=run.runner.settings
        | facts.settings
        | framed
        | {"pronoun": pronoun}
        | ({"rival": True} if rival else {}),
        prompts=prompts,
        relations=relations.reset_index(),
        facts=facts.keeping("candidates", *["context"] * framing.context, *["rival"] * rival, *spans),
        _given=facts,
    )


def _is_commonest(facts: Facts) -> list[bool]:
    """For each fact, whether the object that is right most often in its relation is right for it."""
    # Chosen among a few drawn facts, it would be fitted to them: of ten, it is right for one at least.
    commonest = commonest_objects(facts) | facts.commonest
    return [commonest[fact.relation] in own for fact, own in zip(facts, right_objects(facts), strict=True)]
