"""Why does a paraphrase fail? Patch in last-token states from a prompt that recalls the fact.

That prompt's state holds both the relation and the answer. So a control takes the state from the same wording with
another subject. If the answer comes back even then, it was read from the paraphrase's own subject.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from relrecall.errors import RelrecallError, require_count
from relrecall.experiments.questions import Questions
from relrecall.experiments.scores import TARGET
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_runner
from relrecall.network.editing.edits import Replace
from relrecall.network.runner import Runner
from relrecall.network.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import FramingOptions, RunningOptions
from relrecall.options.tracing import RepairOptions
from relrecall.questions.asking import Asked
from relrecall.questions.framing import Chat, Framing, Prompt, given
from relrecall.questions.head_sets import all_heads
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run
from relrecall.questions.targets import Target, with_target
from relrecall.results.intervals import OF_A_GAIN, clustered_mean
from relrecall.results.phrases import describe_model
from relrecall.runs.jobs import Client
from relrecall.tracing.restoring.restoration import KINDS
from relrecall.tracing.studies.consistency_result import Consistency
from relrecall.tracing.studies.repair_result import Repair


class _Pair(NamedTuple):
    donor: Question
    paraphrase: Question


class _Variant(NamedTuple):
    kind: str
    layer: int
    head: int | None = None


@analysis(RepairOptions, FramingOptions, RunningOptions)
def repair(
    model: ModelLike,
    pairs: Consistency | pd.DataFrame | Sequence[Sequence[Prompt | Target]],
    *,
    limit: int | None = RepairOptions.limit,
    seed: int = RepairOptions.seed,
    client: Client | None = RunningOptions.client,
    bos: Bos | NotGiven = FramingOptions.bos,
    chat: Chat | NotGiven = FramingOptions.chat,
) -> Repair:
    """Patch each layer's states and each head, one at a time, from base prompts into their paraphrases.

    A study's pairs are run as the study ran them, so `bos` and `chat` are for listed pairs.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        pairs: A `Consistency` study, of which those pairs are taken whose base prompt recalls a fact and whose
            paraphrase predicts something else. Or a list of (base prompt, paraphrase, target), to each of which you
            may add the control: the base prompt with another subject.
    """
    require_count(0, seed=seed)
    runner = load_runner(model)
    if isinstance(pairs, Consistency):
        if given(bos=bos, chat=chat):
            raise RelrecallError(
                "A study's pairs are run as the study ran them. Give bos and chat to consistency."
            )
        framing = Framing.saved_in(pairs.settings)
        table = _failing(runner, pairs, framing, seed)
    else:
        framing = Framing.of(runner, bos, chat)
        table = _listed(runner, pairs, framing)
    if limit is not None:
        require_count(limit=limit)
        table = table.sample(min(limit, len(table)), random_state=seed).sort_index()
    jobs = list(table["job"])
    runner.warn_of_idle_edits([question.path() for pair in jobs for question in pair])
    runner.warn_of_rounding("gains")
    runner.require("patches")
    run = Run(runner, client=client)
    variants = _variants(runner)
    own = _patched(run, table["job"], variants)
    means, outcomes = own.means(table["base_prompt"]), own.outcomes()

    origin = {}
    if isinstance(pairs, Consistency):
        origin = {"study": pairs.settings}
        if not np.allclose(
            outcomes["p_base"], pairs.pairs["base_p_clean"][table.index], atol=runner.rounding
        ):
            raise RelrecallError(
                f"{runner.name} no longer gives the study's probabilities. Run the study again."
            )

    other_subject = None
    if len(controls := table["control"].dropna()):
        other = _patched(run, controls, [variant for variant in variants if variant.kind == "resid"])
        other_subject = _against_own(other, own, table["base_prompt"][controls.index])
        outcomes["other_prompt"] = controls.map(lambda pair: pair.donor.text)
        outcomes[["p_other", "other_first_layer"]] = other.outcomes()[["p_base", "first_layer"]]
    return Repair(
        settings=runner.settings
        | framing.settings(runner, jobs[0].donor)
        | origin
        | {"pairs": len(table), "limit": limit, "seed": seed},
        layers=means[means["kind"] != "z"].drop(columns="head"),
        heads=means[means["kind"] == "z"].drop(columns="kind").reset_index(drop=True),
        pairs=table.drop(columns=["job", "control"]).join(outcomes),
        other_subject=other_subject,
    )


class _Gains(NamedTuple):
    """What patching did for some pairs. The tables have a row for each pair, and a column for each variant."""

    variants: pd.DataFrame
    gain: pd.DataFrame
    is_top: pd.DataFrame
    unpatched: pd.DataFrame  # each pair's `p_base`, `p_paraphrase`, and whether the latter `is_top`

    def means(self, facts: pd.Series) -> pd.DataFrame:
        """Each variant's mean gain over the pairs in the index of `facts`. The pairs of one fact are a cluster."""
        gain = clustered_mean(self.gain.loc[facts.index], [facts], bounds=OF_A_GAIN)
        restored = self.is_top.loc[facts.index].mean()
        return self.variants.assign(
            gain=gain.value, count=gain.observations, low=gain.low, high=gain.high, restored=restored
        )

    def outcomes(self) -> pd.DataFrame:
        """Each pair's probabilities, and the first layer whose residual brings back an answer that had left."""
        comes_back = self.is_top.loc[:, self.variants["kind"] == "resid"].to_numpy()
        is_mended = comes_back.any(1) & ~self.unpatched["is_top"]
        return self.unpatched.drop(columns="is_top").assign(
            first_layer=np.where(is_mended, comes_back.argmax(1), np.nan)
        )


def _patched(run: Run, jobs: pd.Series, variants: Sequence[_Variant]) -> _Gains:
    donors, paraphrases = (Questions(run, Asked(list(side), {})) for side in zip(*jobs, strict=True))
    states = {kind: donors.read(kind) for kind in dict.fromkeys(variant.kind for variant in variants)}
    scores = paraphrases.score(
        {
            number: Replace(
                kind, layer, states[kind][:, layer, slice(None) if head is None else head], head=head
            )
            for number, (kind, layer, head) in enumerate(variants)
        }
    )
    unpatched = {
        "p_base": donors.score().probabilities(),
        "p_paraphrase": scores.probabilities(),
        "is_top": scores.with_no_edit("rank") == 1,
    }
    gains = scores.log_probabilities[TARGET].double().exp().numpy() - scores.probabilities()[:, None]
    tables = (gains, scores.is_top() == 1, unpatched)
    names = pd.DataFrame(variants).fillna({"head": -1}).astype({"head": int})
    return _Gains(names, *(pd.DataFrame(table, index=jobs.index) for table in tables))


def _against_own(other: _Gains, own: _Gains, facts: pd.Series) -> pd.DataFrame:
    """`Repair.other_subject`. Only some pairs have a control, so the subject's own residual is taken on those too."""
    is_residual = own.variants["kind"] == "resid"
    of_own = own.means(facts)[is_residual].reset_index(drop=True)
    leads = own.gain.loc[facts.index, is_residual].to_numpy() - other.gain.to_numpy()
    lead = clustered_mean(leads, [facts], bounds=OF_A_GAIN)
    return (
        other.means(facts)
        .drop(columns=["kind", "head"])
        .join(of_own[["gain", "low", "high", "restored"]].add_prefix("own_"))
        .assign(own_lead=lead.value, own_lead_low=lead.low, own_lead_high=lead.high)
    )


def _failing(runner: Runner, study: Consistency, framing: Framing, seed: int) -> pd.DataFrame:
    weights = runner.settings.get("weights")
    if study.settings["model"] != runner.name or study.settings.get("weights", weights) != weights:
        raise RelrecallError(
            f"The study was run on {describe_model(study.settings)}, not {describe_model(runner.settings)}. "
            "Use that model."
        )
    if study.settings.get("edits") != runner.settings.get("edits"):
        raise RelrecallError(
            "The study was run with other edits. Give repair the model with the study's edits."
        )
    pairs = study.pairs[(study.pairs["target_type"] == "top") & study.pairs["factual"]]
    passing = pairs[pairs["base_total_effect"] >= study.threshold]
    pairs = passing[~passing["consistent"]]
    if pairs.empty:
        raise RelrecallError(
            "The study has no inconsistent pair whose base prompt passes. Add facts or templates."
        )
    framing = replace(framing, occurrence=study.settings.get("occurrence"))

    donors, generator = passing.drop_duplicates("fact"), np.random.default_rng(seed)

    def question(text: str, subject: str, target: int) -> Question:
        """The study's prompts are framed already, and an edit may need their spans."""
        return replace(framing.recovered(runner, text, subject), target=(int(target),))

    jobs, controls = {}, {}
    for row in pairs.itertuples():
        paraphrase = question(row.prompt, row.subject, row.target_id)
        jobs[row.Index] = _Pair(question(row.base_prompt, row.subject, row.target_id), paraphrase)
        others = donors[(donors["relation"] == row.relation) & (donors["target_id"] != row.target_id)]
        if len(others):
            other = others.iloc[generator.integers(len(others))]
            controls[row.Index] = _Pair(
                question(other["base_prompt"], other["subject"], row.target_id), paraphrase
            )
    columns = ["relation", "base_prompt", "prompt", "target", "prediction"]
    return pairs[columns].assign(job=pd.Series(jobs, dtype=object), control=pd.Series(controls, dtype=object))


def _listed(runner: Runner, pairs: Any, framing: Framing) -> pd.DataFrame:
    is_list = isinstance(pairs, list | tuple) and len(pairs) > 0
    if not is_list or any(not isinstance(pair, list | tuple) or len(pair) not in (3, 4) for pair in pairs):
        raise RelrecallError(
            "pairs must be a study, or a list of (base prompt, paraphrase, target). A fourth item may give the base "
            "prompt with another subject."
        )
    rows = []
    for first, second, target, *other in pairs:
        base, paraphrase, *donors = (
            with_target(runner, framing.question(runner, prompt), target)
            for prompt in (first, second, *other)
        )
        control = _Pair(donors[0], paraphrase) if donors else None
        answer = runner.tokenizer.decode(paraphrase.target)
        rows.append((base.text, paraphrase.text, answer, _Pair(base, paraphrase), control))
    return pd.DataFrame(rows, columns=["base_prompt", "prompt", "target", "job", "control"])


def _variants(runner: Runner) -> list[_Variant]:
    layers = range(runner.n_layers)
    whole_states = [_Variant(kind, layer) for kind in KINDS for layer in layers]
    return whole_states + [_Variant("z", *head) for head in all_heads(runner)]
