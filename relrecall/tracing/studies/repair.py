"""Why does a paraphrase fail? Patch in last-token states from a prompt that recalls the fact.

That prompt's state holds both the relation and the answer. So a control takes the state from the same wording with
another subject. If the answer comes back even then, it was read from the paraphrase's own subject.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from relrecall.errors import RelrecallError, require_count
from relrecall.models.analysis import analysis
from relrecall.models.engine.batches import Batch, run_paths
from relrecall.models.engine.scoring import Scorer
from relrecall.models.framing import Chat, Framing, Prompt, given
from relrecall.models.load import ModelLike, load_runner
from relrecall.models.question import Question
from relrecall.models.resuming import Run, Task
from relrecall.models.runner import Runner
from relrecall.models.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import FramingOptions, RunningOptions
from relrecall.options.tracing import RepairOptions
from relrecall.questions.head_sets import all_heads
from relrecall.questions.targets import Target, with_target
from relrecall.questions.variants import score_variants
from relrecall.results.intervals import clustered_mean
from relrecall.results.phrases import describe_model
from relrecall.runs.jobs import Client
from relrecall.runs.transfers import upload
from relrecall.tracing.engine.restoration import KINDS
from relrecall.tracing.studies.consistency_result import Consistency
from relrecall.tracing.studies.repair_result import Repair

WHOLE = -1  # in place of a head's number


class _Pair(NamedTuple):
    donor: Question
    paraphrase: Question

    @property
    def cache_key(self) -> object:
        return self.donor.cache_key, self.paraphrase.cache_key


class _Patched(NamedTuple):
    """The target's probability on the donor; and on the paraphrase, first unpatched and then by variant."""

    p_donor: Float[Tensor, ""]
    chances: Float[Tensor, " run"]
    is_top: Bool[Tensor, " run"]


class _Variant(NamedTuple):
    kind: str
    layer: int
    head: int = WHOLE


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
        gain = clustered_mean(self.gain.loc[facts.index], [facts])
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
    patched = run.map(_PATCHING, list(jobs), variants=variants)
    p_donor, chances, is_top = (torch.stack(part).numpy() for part in zip(*patched, strict=True))
    unpatched = {"p_base": p_donor, "p_paraphrase": chances[:, 0], "is_top": is_top[:, 0]}
    tables = (chances[:, 1:] - chances[:, :1], is_top[:, 1:], unpatched)
    return _Gains(pd.DataFrame(variants), *(pd.DataFrame(table, index=jobs.index) for table in tables))


def _against_own(other: _Gains, own: _Gains, facts: pd.Series) -> pd.DataFrame:
    """`Repair.other_subject`. Only some pairs have a control, so the subject's own residual is taken on those too."""
    is_residual = own.variants["kind"] == "resid"
    of_own = own.means(facts)[is_residual].reset_index(drop=True)
    lead = clustered_mean(own.gain.loc[facts.index, is_residual].to_numpy() - other.gain.to_numpy(), [facts])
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
    if _edits_in(study.settings) != _edits_in(runner.settings):
        raise RelrecallError(
            "The study was run with other edits. Give repair the model with the study's edits."
        )
    pairs = study.pairs[(study.pairs["target_type"] == "top") & study.pairs["factual"]]
    passing = pairs[pairs["base_total_effect"] >= study.settings["threshold"]]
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


def _edits_in(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The edits that settings record, without the `token_ids` that older ones add to a Steer."""
    return [
        {name: value for name, value in edit.items() if name != "token_ids"}
        for edit in settings.get("edits", ())
    ]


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


def _patch(runner: Runner, pairs: Sequence[_Pair], variants: Sequence[_Variant]) -> list[_Patched]:
    sites, bases = [*KINDS, "z"], [pair.donor for pair in pairs]

    def read(batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        scorer, last = Scorer.of(batch), batch.tokens([base.last] for base in batch.own(bases))
        states, logits = batch.read(dict.fromkeys(sites, last.of), scorer.logits_at)
        return states, scorer.by_token(logits.log_softmax(-1)).sum(1).exp()

    by_batch, p_base = zip(*run_paths(runner, [base.path() for base in bases], read), strict=True)
    donors = {site: torch.cat([states[site] for states in by_batch]) for site in sites}
    is_patched = torch.zeros(
        len(sites), runner.n_layers, 1 + len(variants), runner.n_heads, 1, dtype=torch.bool
    )
    for run, (kind, layer, head) in enumerate(variants, 1):
        is_patched[sites.index(kind), layer, run, slice(None) if head == WHOLE else head] = True
    is_patched = upload(is_patched, runner.device)

    def change(site: str, layer: int, pair: Tensor, run: Tensor, state: Tensor) -> Tensor:
        by_head = is_patched[sites.index(site), layer][run]
        return torch.where(by_head if site == "z" else by_head[:, 0], donors[site][:, layer][pair], state)

    paraphrases = [pair.paraphrase for pair in pairs]
    scores = score_variants(runner, paraphrases, 1 + len(variants), sites, change, ranked=True)
    assert scores.is_top is not None
    return list(map(_Patched, torch.cat(p_base), scores.log_probability.exp(), scores.is_top))


_PATCHING = Task(
    "repair",
    1,
    "Patching pairs",
    _patch,
    _Patched,
    lambda pair, variants: len(variants) * len(pair.paraphrase.target),
)
