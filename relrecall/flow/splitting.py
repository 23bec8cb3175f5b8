"""A logit as an exact sum over the embedding, biases, MLPs, heads and their source tokens.

With the final norm's scale frozen, the logit is the last residual times one direction. Each head's share is then
HeadScore, and each source's TokenScore, with that direction in a probe's place.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from relrecall.errors import RelrecallError
from relrecall.models.runner import Runner
from relrecall.models.running.invariants import per_query_head, worst_token_error
from relrecall.models.running.passes import Ids
from relrecall.models.running.weights import Unembedding
from relrecall.models.states import states_of
from relrecall.models.verbs import unembed


class Logit(NamedTuple):
    prompt: Ids
    token: int
    rival: int | None  # by default, the mean logit is subtracted


class Split(NamedTuple):
    logit: float
    embedding: float
    biases: float
    edits: float  # what they add to the residual stream directly
    mlps: list[float]
    heads: list[list[float]]
    sources: list[list[list[float]]] | None  # [layer, head, token]


def split_logits(by_source: bool, fast: bool, runner: Runner, logits: Sequence[Logit]) -> list[Split]:
    sites = ["resid_pre", "resid", "attn", "mlp", "z", *(["pattern", "v"] if by_source else [])]
    sites += [name for name in runner.norm_names if name == "ln1_post"]
    at_last_token, sources = [], []
    for states in states_of(runner, [logit.prompt for logit in logits], sites, "fast" if fast else "plain"):
        sources.append([states.pop(site) for site in ("pattern", "v") if by_source])
        at_last_token.append({site: state[-1].clone() for site, state in states.items()})
    last = {site: torch.stack([states[site] for states in at_last_token]) for site in at_last_token[0]}

    direction, total, final_bias = _direction(runner, logits, last["resid"][:, -1])
    pulled, attention_biases = _through_attention(runner, direction, last.get("ln1_post"))
    heads = (last["z"] * pulled).sum(-1)
    attention, mlps = (
        einsum(last[site], direction, "fact layer d, fact d -> fact layer") for site in ("attn", "mlp")
    )
    embedding = (last["resid_pre"][:, 0] * direction).sum(-1)
    size = heads.abs().sum((1, 2)) + mlps.abs().sum(1) + embedding.abs()

    def require_equal(found: Tensor, expected: Tensor, why: str) -> None:
        if ((found - expected).abs().reshape(len(size), -1).sum(1) > runner.rounding * size).any():
            raise RelrecallError(f"Direct effects would not be exact on this model, with its edits: {why}")

    require_equal(
        heads.sum(2) + attention_biases, attention, "its heads do not sum to the attention's output."
    )
    unexplained = total - final_bias - embedding - attention.sum(1) - mlps.sum(1)
    if not runner.edits:
        require_equal(unexplained, torch.zeros_like(total), "its sublayers do not sum to the last residual.")
        unexplained = torch.zeros_like(total)

    by_token: list[Any] = [None] * len(logits)
    if by_source:
        live = pulled * runner.live_heads[..., None].to(pulled)
        by_token = [
            einsum(
                pattern,
                per_query_head(values, runner.n_heads),
                own,
                "key layer head, key layer head d, layer head d -> layer head key",
            )
            for (pattern, values), own in zip(sources, live, strict=True)
        ]
        why = "a head's source tokens do not sum to its output. Pass by_source=False."
        require_equal(torch.stack([terms.sum(-1) for terms in by_token]), heads, why)
        by_token = [terms.tolist() for terms in by_token]
    parts = (total, embedding, final_bias + attention_biases.sum(1), unexplained, mlps, heads)
    return [Split(*values) for values in zip(*(part.tolist() for part in parts), by_token, strict=True)]


def _direction(
    runner: Runner, logits: Sequence[Logit], residual: Float[Tensor, "fact d_model"]
) -> tuple[Float[Tensor, "fact d_model"], Float[Tensor, " fact"], Float[Tensor, " fact"]]:
    """What each logit reads from the residual; the logit, before any cap; and the part of it that is a bias."""
    final = Unembedding(runner.network)
    (norm, norm_bias), x = final.norm, residual.to(final.device)
    scale = final.scale(x)
    normed = norm(x) / scale + norm_bias
    _require_linear(runner, residual, final.project(normed) + final.bias, final.soft_cap)
    columns = torch.stack(
        [
            final.column(token) - (final.mean_column if rival is None else final.column(rival))
            for _, token, rival in logits
        ]
    )
    offsets = torch.stack(
        [
            final.bias[token] - (final.bias.mean() if rival is None else final.bias[rival])
            for _, token, rival in logits
        ]
    )
    parts = (
        norm.transposed(columns) / scale,
        (normed * columns).sum(-1) + offsets,
        columns @ norm_bias + offsets,
    )
    direction, total, bias = (part.to(runner.device) for part in parts)
    return direction, total, bias


def _require_linear(runner: Runner, residual: Tensor, linear_logits: Tensor, cap: float | None) -> None:
    capped = linear_logits if cap is None else cap * torch.tanh(linear_logits / cap)
    found, expected = (
        logits - logits.mean(-1, keepdim=True) for logits in (capped, unembed(runner, residual))
    )
    if not worst_token_error(found, expected) <= runner.rounding:
        raise RelrecallError(
            "Direct effects would not be exact on this model, with its edits: its logits are not its final norm and "
            "unembedding, with at most a soft cap."
        )


def _through_attention(
    runner: Runner, direction: Float[Tensor, "fact d_model"], scales: Float[Tensor, "fact layer 1"] | None
) -> tuple[Float[Tensor, "fact layer head d_head"], Float[Tensor, "fact layer"]]:
    """The direction pulled back to each head's `z`, through any norm after attention; and the biases' share."""
    pulled, biases = [], []
    for layer, weights in enumerate(runner.weights):
        W_O = weights.W_O
        before_norm = direction.to(W_O.device)
        if scales is not None:
            before_norm = weights.norms["ln1_post"].transposed(before_norm) / scales[:, layer].to(W_O.device)
        pulled.append(
            einsum(before_norm, W_O, "fact d_model, head d_head d_model -> fact head d_head").to(
                runner.device
            )
        )
        biases.append((before_norm * weights.b_O).sum(-1).to(runner.device))
    return torch.stack(pulled, dim=1), torch.stack(biases, dim=1)
