"""Put a donor's state at the last token in a recipient of another relation and subject. What does it answer?"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from relrecall.datasets.fact_sources import FactsLike
from relrecall.datasets.facts import with_one_object
from relrecall.datasets.templates import fill
from relrecall.errors import RelrecallError, require_count, require_text
from relrecall.experiments.scores import TARGET
from relrecall.models.analysis import analysis
from relrecall.models.editing.edits import Replace
from relrecall.models.framing import Chat, Framing, Occurrence
from relrecall.models.load import ModelLike, load_model
from relrecall.models.model import runner_of
from relrecall.models.question import Question
from relrecall.models.resuming import Run
from relrecall.models.runner import Runner
from relrecall.models.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import MentionOptions, PathOptions, RunningOptions
from relrecall.options.recall import ContextOptions
from relrecall.options.relations import KnownOptions, TransplantOptions
from relrecall.probing.explaining.probe import Probe
from relrecall.questions.head_sets import GivenHeads
from relrecall.relations.known import UNUSED, Prompts, halves
from relrecall.relations.transplant.heads import END, USUAL_SEARCH, HeadTest
from relrecall.relations.transplant.pairs import in_best_templates, paired, with_shared_subjects
from relrecall.relations.transplant.result import CONTROL, DONOR, OTHER, OUTCOMES, Transplant
from relrecall.runs.jobs import Client


@analysis(TransplantOptions, KnownOptions, ContextOptions, MentionOptions, RunningOptions, PathOptions)
def transplant(
    model: ModelLike,
    facts: FactsLike,
    *,
    donors: int = TransplantOptions.donors,
    control: str = TransplantOptions.control,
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
    require_text(control=control)
    if control.count("[X]") > 1 or "[Y]" in control or not control.strip():
        raise RelrecallError(f"control is a text with at most one [X] and no [Y], not {control!r:.60}.")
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

    settings, of_heads = prompts.settings | {"donors": donors, "control": control, "seed": seed}, {}
    if by_heads:
        test = HeadTest(prompts, table, pairs, seed)
        of_heads, head_settings = test.run(model, heads, search, counts, random_sets)
        settings |= head_settings
    controls = [_control(runner, framing, control, prompts.questions[row]) for row in pairs["donor_row"]]
    return Transplant(
        settings=settings,
        facts=table.reset_index(drop=True),
        pairs=pairs.drop(columns=["donor_row", "recipient_row"]),
        trials=_by_layer(prompts, pairs, controls),
        **of_heads,
    )


def _by_layer(prompts: Prompts, pairs: pd.DataFrame, controls: list[Question]) -> pd.DataFrame:
    states = {
        DONOR: prompts.ask(pairs["donor_row"]).read("resid", token=END),
        CONTROL: prompts._replace(questions=controls).ask(range(len(pairs))).read("resid", token=END),
    }
    scores = prompts.ask(pairs["recipient_row"]).score(
        {
            (source, layer): Replace("resid", layer, state[:, layer], token=END)
            for source, state in states.items()
            for layer in range(prompts.run.runner.n_layers)
        },
        answers={outcome: list(pairs[outcome]) for outcome in OUTCOMES[1:]},
    )
    is_said = [scores.is_top(answer).ravel() == 1 for answer in (TARGET, *OUTCOMES[1:])]
    return pd.DataFrame(
        [(pair, *key) for pair in pairs.index for key in scores.variants], columns=["pair", "state", "layer"]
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
        replace(each, named={**each.named, END.name: (len(each.ids) - 1 + blanks,)}) for each in prompts.questions
    ]
    return prompts._replace(questions=questions)


def _control(runner: Runner, framing: Framing, text: str, donor: Question) -> Question:
    """The control's plain text, and then the donor's last token, which joins it as the start of an answer does."""
    plain = Framing(framing.bos)
    question = plain.located(runner, *fill(text, donor.subject)) if "[X]" in text else plain.question(runner, text)
    token = donor.path().ids[donor.named[END.name][0]]
    return replace(question, target=(token, token), read=range(1, 2), named={END.name: (len(question.ids),)})
