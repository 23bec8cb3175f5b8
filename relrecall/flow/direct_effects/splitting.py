"""A logit as an exact sum over the embedding, biases, MLPs, heads and their source tokens.

With the final norm's scale frozen, the logit is the last residual times one direction. Each head's share is then
HeadScore, and each source's TokenScore, with that direction in a probe's place.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from relrecall.network.runner import Runner
from relrecall.network.running.passes import Tokens
from relrecall.network.running.places import every_layer
from relrecall.network.running.weights import Unembedding, scales_to_the_end
from relrecall.questions.engine.batches import LAST, Batch, run_paths
from relrecall.questions.engine.budget import token_bytes
from relrecall.questions.engine.scoring import Scorer, padded
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run, Task
from relrecall.runs.transfers import upload

TOTALS = ("logit", "embedding", "biases", "edits", "layer_embeddings")


class Split(NamedTuple):
    """The parts of one question's logit, summed over the tokens that are read.

    Attributes:
        totals: Those that `TOTALS` names. The edits' part is what they add to the residual stream directly.
        mlps: Each MLP's part.
        mixers: Each recurrent layer's, which has no heads; zero for the others.
        heads: Each head's.
        by_token: Each head's, by the token that it reads. Unless that was asked for, there are no tokens.
        whole_log_probability: The model's own, of the whole target.
    """

    totals: Float[Tensor, " total"]
    mlps: Float[Tensor, " layer"]
    mixers: Float[Tensor, " layer"]
    heads: Float[Tensor, "layer head"]
    by_token: Float[Tensor, "layer head token"]
    whole_log_probability: Float[Tensor, ""]


def split_logits(
    run: Run, questions: Sequence[Question], *, by_source: bool, fast: bool = True
) -> list[Split]:
    """Each question's split. Edits may break what the model itself keeps, so its sums are also checked as it runs."""
    for invariant in ("heads", "additive", "unembedding", *(["tokens"] if by_source else [])):
        run.runner.unedited.require(invariant, "Direct effects")
    return run.map(_SPLITTING, questions, by_source=by_source, fast=fast)


def _split(runner: Runner, questions: Sequence[Question], by_source: bool, fast: bool) -> list[Split]:
    split = functools.partial(_split_batch, questions, Unembedding(runner.network), by_source)
    bytes_per_token = token_bytes(runner, states=3 if by_source else 1)
    paths = [question.path() for question in questions]
    values = every_layer("v", runner.n_layers) if by_source else []
    parts = run_paths(
        runner, paths, split, read_from=LAST, record_prefix=values, fast=fast, bytes_per_token=bytes_per_token
    )
    return [each for part in parts for each in part]


_SPLITTING = Task(
    "direct effects", 2, "Splitting logits", _split, Split, lambda question, **_: len(question.ids)
)


def _split_batch(
    all_questions: Sequence[Question], final: Unembedding, by_source: bool, batch: Batch
) -> list[Split]:
    """A reading is one token that is read of one question's target."""
    runner, questions, scorer = batch.runner, batch.own(all_questions), Scorer.of(batch)
    readings = [(number, place) for number, question in enumerate(questions) for place in question.read]
    owners, places = upload(readings, runner.device).T
    numbers = batch.numbers(question.read_positions for question in questions)
    read = batch.numbered(numbers)
    sites = ["resid_pre", "resid", "attn", "mlp", "z"]
    sites += runner.network.having("ln1_post", "z_gate", "layer_embedding")
    wanted: dict[str, Callable[[Tensor], Tensor]] = dict.fromkeys(sites, read.of)
    if by_source:
        wanted |= {"pattern": lambda pattern: read.of(pattern.transpose(1, 2)), "v": lambda values: values}
    states, logits = batch.read(wanted, scorer.logits_at)

    answers = [
        (question.target[place], question.rival[place] if question.rival else -1)
        for question in questions
        for place in question.read
    ]
    residual = states["resid"][:, -1]
    direction, total, final_bias = _direction(
        runner, final, residual, answers, logits[scorer.rows[owners, places]]
    )
    directions = direction[:, None] * scales_to_the_end(runner.network)[:, None]

    def effect_of(site: str) -> Float[Tensor, "reading layer"]:
        return einsum(states[site], directions, "reading layer d, reading layer d -> reading layer")

    pulled, attention_biases = _through_attention(runner, directions, states.get("ln1_post"))
    heads = (states["z"] * pulled).sum(-1)
    attention, mlps, embedding = effect_of("attn"), effect_of("mlp"), effect_of("resid_pre")[:, 0]
    mixers = attention * upload([not weights.has_heads for weights in runner.weights], runner.device)
    by_layer = effect_of("layer_embedding") if "layer_embedding" in states else torch.zeros_like(mlps)
    sizes = heads.abs().sum(2) + mlps.abs() + mixers.abs() + by_layer.abs()
    tolerance = runner.rounding * (sizes.sum(1) + embedding.abs())

    def require_zero(errors: Tensor, why: str) -> None:
        runner.require_true(
            (errors.abs().reshape(len(readings), -1).sum(1) <= tolerance).all(), _inexact(runner, why)
        )

    require_zero(
        heads.sum(2) + attention_biases + mixers - attention,
        "its heads do not sum to the attention's output.",
    )
    of_edits = total - final_bias - embedding - (attention + mlps + by_layer).sum(1)
    if not runner.edits:
        require_zero(of_edits, "its sublayers do not sum to the last residual.")
        of_edits = torch.zeros_like(total)

    by_token = heads[..., None][..., :0]
    if by_source:
        live = pulled * upload(runner.head_factors, runner.device)[..., None] * states.get("z_gate", 1)
        along = _along(live, states["v"], [number // batch.width for number in numbers], read)
        if batch.start:
            along = torch.cat([_along_prefix(live, batch), along], dim=-1)
        by_column = states["pattern"] * along
        require_zero(
            by_column.sum(-1) - heads,
            "a head's source tokens do not sum to its output. Pass by_source=False.",
        )
        columns = padded([batch.keys(owner) for owner, _ in readings], 0)
        by_token = by_column.take_along_dim(upload(columns, runner.device)[:, None, None], dim=-1)

    def by_question(part: Tensor) -> Tensor:
        return part.new_zeros(len(questions), *part.shape[1:]).index_add_(0, owners, part)

    totals = torch.stack(
        [total, embedding, final_bias + attention_biases.sum(1), of_edits, by_layer.sum(1)], dim=1
    )
    trimmed = [
        part[..., : each.read_positions.stop]
        for part, each in zip(by_question(by_token), questions, strict=True)
    ]
    wholes = scorer.by_token(logits.log_softmax(-1)).sum(1)
    return list(map(Split, *map(by_question, (totals, mlps, mixers, heads)), trimmed, wholes))


def _along(
    directions: Float[Tensor, "reading layer head d_head"],
    values: Float[Tensor, "row layer key kv_head d_head"],
    rows: Sequence[int],
    read: Tokens,
) -> Float[Tensor, "reading layer head key"]:
    """The values of each reading's row, along its directions. A row's readings are stacked, so no value is copied."""
    counts: Counter[int] = Counter()
    slots = []
    for row in rows:
        slots.append(counts[row])
        counts[row] += 1
    where = (read.rows, upload(slots, directions.device))
    stacked = directions.new_zeros(len(values), max(slots) + 1, *directions.shape[1:]).index_put_(
        where, directions
    )
    grouped = stacked.unflatten(3, (values.shape[3], -1))
    along = einsum(
        grouped, values, "row slot layer kv group d, row layer key kv d -> row slot layer kv group key"
    )
    return along[where].flatten(2, 3)


def _along_prefix(
    directions: Float[Tensor, "reading layer head d_head"], batch: Batch
) -> Float[Tensor, "reading layer head key"]:
    by_layer = []
    for layer, own in enumerate(directions.unbind(1)):
        values = batch.prefix.states["v", layer][0].to(own)
        grouped = own.unflatten(1, (values.shape[1], -1))
        by_layer.append(einsum(grouped, values, "reading kv group d, key kv d -> reading kv group key"))
    return torch.stack(by_layer, dim=1).flatten(2, 3)


def _direction(
    runner: Runner,
    final: Unembedding,
    residual: Float[Tensor, "reading d_model"],
    answers: Sequence[tuple[int, int]],
    logits: Float[Tensor, "reading vocab"],
) -> tuple[Float[Tensor, "reading d_model"], Float[Tensor, " reading"], Float[Tensor, " reading"]]:
    """What each logit reads from the residual; the logit, before any cap; and the part of it that is a bias.

    `answers` are each reading's token and its rival's, or -1 to subtract the mean logit. `logits` are the model's own.
    """
    (norm, norm_bias), x = final.norm, residual.to(final.device)
    scale = final.scale(x)
    normed = norm(x) / scale + norm_bias
    factor = runner.invariants.logit_scale
    _require_linear(runner, factor * (final.project(normed) + final.bias), final.soft_cap, logits)
    tokens, rivals = upload(answers, final.device).T
    columns = final.columns(tokens) - torch.where(
        rivals[:, None] < 0, final.mean_column, final.columns(rivals)
    )
    offsets = final.bias[tokens] - torch.where(rivals < 0, final.bias.mean(), final.bias[rivals])
    columns, offsets = factor * columns, factor * offsets
    direction = norm.transposed(columns) / scale
    total = (normed * columns).sum(-1) + offsets
    bias = columns @ norm_bias + offsets
    return direction.to(runner.device), total.to(runner.device), bias.to(runner.device)


def _require_linear(runner: Runner, linear_logits: Tensor, cap: float | None, logits: Tensor) -> None:
    capped = linear_logits if cap is None else cap * torch.tanh(linear_logits / cap)
    found, expected = (each - each.mean(-1, keepdim=True) for each in (capped.to(logits), logits))
    runner.require_true(
        ((found - expected).norm(dim=1) <= runner.rounding * expected.norm(dim=1)).all(),
        _inexact(
            runner, "its logits are not its final norm and unembedding, with at most a factor and a soft cap."
        ),
    )


def _inexact(runner: Runner, why: str) -> str:
    return (
        f"Direct effects would not be exact on this model{', with its edits' if runner.edits else ''}: {why}"
    )


def _through_attention(
    runner: Runner,
    directions: Float[Tensor, "reading layer d_model"],
    scales: Float[Tensor, "reading layer 1"] | None,
) -> tuple[Float[Tensor, "reading layer head d_head"], Float[Tensor, "reading layer"]]:
    """The directions pulled back to each head's `z`, through any norm after attention; and the biases' share."""
    pulled, biases = [], []
    for layer, weights in enumerate(runner.weights):
        W_O = weights.W_O
        before_norm = directions[:, layer].to(W_O.device)
        if scales is not None and "ln1_post" in weights.norms:
            before_norm = weights.norms["ln1_post"].transposed(before_norm) / scales[:, layer].to(W_O.device)
        pulled.append(
            einsum(before_norm, W_O, "reading d_model, head d_head d_model -> reading head d_head").to(
                runner.device
            )
        )
        biases.append((before_norm * weights.b_O).sum(-1).to(runner.device))
    factors = upload([weights.attention_scale for weights in runner.weights], runner.device)
    return torch.stack(pulled, dim=1) * factors[:, None, None], torch.stack(biases, dim=1) * factors
