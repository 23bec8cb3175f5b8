"""Put a donor's state at the last token in a recipient of another relation and subject. What does it answer?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from relrecall.datasets.fact_sources import FactsLike
from relrecall.datasets.facts import with_one_object
from relrecall.errors import RelrecallError, require_count
from relrecall.experiments.scores import TARGET
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_model
from relrecall.models.model import runner_of
from relrecall.network.editing.edits import Replace
from relrecall.network.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import MentionOptions, PathOptions, RunningOptions
from relrecall.options.recall import ContextOptions
from relrecall.options.relations import KnownOptions, TransplantOptions
from relrecall.probing.explaining.probe import Probe
from relrecall.questions.framing import Chat, Framing, Occurrence
from relrecall.questions.head_sets import GivenHeads
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run
from relrecall.relations.known import UNUSED, Prompts, halves
from relrecall.relations.transplant.controls import control_of, control_texts
from relrecall.relations.transplant.heads import USUAL_SEARCH, HeadTest
from relrecall.relations.transplant.pairs import END, in_best_templates, paired, with_shared_subjects
from relrecall.relations.transplant.result import CONTROL, DONOR, OTHER, OUTCOMES, Transplant
from relrecall.runs.jobs import Client


@analysis(TransplantOptions, KnownOptions, ContextOptions, MentionOptions, RunningOptions, PathOptions)
def transplant(
    model: ModelLike,
    facts: FactsLike,
    *,
    donors: int = TransplantOptions.donors,
    controls: Sequence[str] | None = TransplantOptions.controls,
    heads: GivenHeads | Probe | None = TransplantOptions.heads,
    search: int | None = TransplantOptions.search,
    counts: Sequence[int] | None = TransplantOptions.counts,
    random_sets: int = TransplantOptions.random_sets,
    only_known: bool = KnownOptions.only_known,
    seed: int = KnownOptions.seed,
    context: bool = ContextOptions.context,
    bos: Bos | NotGiven = MentionOptions.bos,
    chat: Chat | NotGiven = MentionOptions.chat,
    occurrence: Occurrence = MentionOptions.occurrence,
    fast: bool = PathOptions.fast,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
) -> Transplant:
    """Move the last token's state between prompts of two relations, layer by layer, and see what moves with it.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        facts: `Facts` of two or more relations that share subjects, or anything that `load_facts` takes. Each
            relation is asked in the template in which the model knows most of them.
    """
    search = (0 if heads is None else USUAL_SEARCH) if search is None else search
    require_count(0, seed=seed, search=search)
    require_count(donors=donors, random_sets=random_sets)
    texts = control_texts(controls)
    by_heads = heads is not None or search > 0
    if counts is not None and not by_heads:
        raise RelrecallError("counts are of heads. Give heads= or search= too.")
    model = load_model(model)
    runner = runner_of(model)
    runner.require("patches", "A transplant")
    runner.warn_of_rounding("shares")
    framing = Framing.of(runner, bos, chat, occurrence, context)
    shared = with_shared_subjects(with_one_object(framing.facts(facts)))
    prompts = Prompts.of(Run(runner, cache, client), framing, shared, only_known=only_known, fast=fast)
    table = in_best_templates(prompts.table)
    pairs = paired(prompts, table, donors, seed)
    table["half"] = halves(table[table["known"]], seed).reindex(table.index, fill_value=UNUSED)
    prompts = _with_ends(prompts, table.index[table["known"]])

    settings = prompts.settings | {"donors": donors, "controls": texts, "seed": seed}
    of_heads: dict[str, Any] = {}
    if by_heads:
        test = HeadTest(prompts, table, pairs, seed)
        of_heads, head_settings = test.run(model, heads, search, counts, random_sets)
        settings |= head_settings
    neutral = [control_of(runner, framing, texts, prompts.questions[row]) for row in pairs["donor_row"]]
    of_controls = ["".join(each.pieces(runner.tokenizer)[len(each.prefix) :]) for each in neutral]
    return Transplant(
        settings=settings,
        facts=table.reset_index(drop=True),
        pairs=pairs.drop(columns=["donor_row", "recipient_row"]).assign(control=of_controls),
        trials=_by_layer(prompts, pairs, neutral),
        **of_heads,
    )


def _by_layer(prompts: Prompts, pairs: pd.DataFrame, controls: list[Question]) -> pd.DataFrame:
    states = {
        DONOR: prompts.ask(pairs["donor_row"]).read("resid", token=END),
        CONTROL: prompts._replace(questions=controls).ask(range(len(pairs))).read("resid", token=END),
    }
    variants = {
        (source, layer): Replace("resid", layer, state[:, layer], token=END)
        for source, state in states.items()
        for layer in range(prompts.run.runner.n_layers)
    }
    scores = prompts.ask(pairs["recipient_row"]).score(
        variants,
        answers={outcome: list(pairs[outcome]) for outcome in OUTCOMES[1:]},
    )
    is_said = [scores.is_top(answer).ravel() == 1 for answer in (TARGET, *OUTCOMES[1:])]
    return pd.DataFrame(
        [(pair, *key) for pair in pairs.index for key in variants], columns=["pair", "state", "layer"]
    ).assign(
        outcome=np.select(is_said, OUTCOMES, OTHER),
        top_token=[scores.token_texts[token] for token in scores.top_tokens[TARGET].flatten().tolist()],
    )


def _with_ends(prompts: Prompts, used: Sequence[int]) -> Prompts:
    """With the span at which states are moved. `last` will not do, as it would differ among a pair's answers.

    It is the prompt's last token; or the blank one after it, if every answer begins with that, as numbers may.
    """
    blanks = min(prompts.questions[row].read.start for row in used)
    questions = [
        replace(
            each,
            named={**each.named, END.name: (len(each.ids) - 1 + blanks,)},
            read=range(blanks, blanks + 1),
        )
        for each in prompts.questions
    ]
    return prompts._replace(questions=questions)
