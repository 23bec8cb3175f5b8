"""Selection and the probes, against scikit-learn and autograd."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from probing import plain_probes
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics import average_precision_score
from torch.nn.functional import one_hot, pad
from torch.testing import assert_close

from relrecall.probing.activations.sweep import Chunk
from relrecall.probing.fitting import adam, ranking
from relrecall.probing.fitting.adam import fit_adam, fit_scaled_adam
from relrecall.probing.fitting.counting import HeapTopK
from relrecall.probing.fitting.ranking import SelectionSpec, TopK, average_precision
from relrecall.probing.fitting.ridge import (
    best_sharpness,
    fit_dense,
    fit_dense_focus,
    fit_ridge,
    head_emphasis,
)


def planted(counts, n_features, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    means = torch.randn(len(counts), n_features, generator=torch.Generator().manual_seed(0))
    return (0.4 * means[labels] + torch.randn(len(labels), n_features, generator=generator)).to(dtype), labels


def alone(fit, x, labels, *args, **options):
    """Fit a batch of one probe."""
    return [part[0] for part in fit(x[None], labels, *args, **options)]


def ranked(top_k, x, counts, count, ties, step):
    """The columns of x as two heads, offered `step` units at a time, last first."""
    spec, rows = SelectionSpec(tuple(counts), count, ties, None), torch.arange(len(x))[None]
    best = HeapTopK(spec, rows) if top_k is HeapTopK else TopK(spec, rows, working_bytes=2**20)
    by_head = torch.stack(x.chunk(2, dim=1))
    for start in reversed(range(0, by_head.shape[2], step)):
        best.offer(Chunk(by_head[:, :, start : start + step].contiguous(), start, by_head.shape[2]))
    return best.rankings()[0]


@given(
    st.lists(st.integers(1, 7), min_size=2, max_size=4),
    st.integers(0, 99),
    st.sampled_from([0.1, 1, 1000]),
    st.sampled_from([3, 8]),
)
def test_ap_equals_scikit_learns_ties_included(counts, seed, grain, n_features):
    x, labels = planted(counts, n_features, seed)
    x = (x * grain).round()
    expected = [[average_precision_score(labels == c, column) for column in x.T] for c in range(len(counts))]
    for most_compared in (0, 127):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ranking, "MAX_COMPARED_EXAMPLES", most_compared)
            assert_close(average_precision(x, counts), torch.tensor(expected).float(), atol=1e-7, rtol=0)


@pytest.mark.parametrize("counts", [[126, 1], [255, 1]])
def test_ap_is_right_where_a_count_outgrows_a_byte(counts):
    x, labels = planted(counts, 8)
    expected = [[average_precision_score(labels == c, column) for column in x.T] for c in range(2)]
    assert_close(average_precision(x, counts), torch.tensor(expected).float(), atol=1e-7, rtol=0)


@pytest.mark.parametrize("ties", ["effect", "index"])
@pytest.mark.parametrize("working_bytes", [0, 2**19, 2**30])
def test_support_sets_ranked_together_equal_a_sort_of_each(ties, working_bytes):
    x, _ = planted([20, 20], 50)
    x, labels = x.repeat(1, 8), torch.tensor([0, 0, 0, 1, 1, 2])  # each feature ties with seven others
    rows = torch.stack([torch.arange(first, 40, 5)[:6] for first in range(7)])
    best = TopK(SelectionSpec((3, 2, 1), 21, ties, None), rows, working_bytes)
    for start in (200, 0):
        best.offer(Chunk(x[None, :, start : start + 200], start, 0))
    assert_close(
        best.rankings(), torch.stack([plain_probes.best_features(x[own], labels, 21, ties) for own in rows])
    )


@given(
    counts=st.lists(st.integers(1, 9), min_size=2, max_size=7),
    seed=st.integers(0, 99),
    grain=st.sampled_from([0.7, 3, 10_000]),
    count=st.sampled_from([1, 7, 60, 3000]),
    ties=st.sampled_from(["effect", "index"]),
)
def test_counting_with_its_bound_equals_scoring_everything(counts, seed, grain, count, ties):
    x = (planted(counts, 3000, seed)[0] * grain).round()
    x += (
        0.01 * torch.rand(3000, generator=torch.Generator().manual_seed(0)) * (x == x.amin(0))
    )  # so that no effect sizes are equal but for rounding
    assert torch.equal(
        ranked(HeapTopK, x, counts, count, ties, 300), ranked(TopK, x, counts, count, ties, 1500)
    )


@pytest.mark.parametrize("shots", [1, 3])
def test_ranking_follows_ap_then_the_tie_rule_in_any_chunks(shots):
    x, labels = planted([shots] * 4, 700)
    x[:, 5], x[:, 9] = 1.0, x[:, 600]
    values, expected = x.double().numpy(), {"effect": [], "index": []}
    for label in range(4):
        own = labels.numpy() == label
        effect = (values[own].mean(0) - values.mean(0)) / np.maximum(values.std(0), 1e-30)
        ap = [round(average_precision_score(own, column), 9) for column in values.T]
        expected["effect"].append(sorted(range(700), key=lambda f: (-ap[f], -effect[f], f))[:250])
        expected["index"].append(sorted(range(700), key=lambda f: (-ap[f], f))[:250])
    for best, step, ties in itertools.product((HeapTopK, TopK), (37, 350), expected):
        assert ranked(best, x, [shots] * 4, 250, ties, step).tolist() == expected[ties]


@pytest.mark.parametrize("counts", [[5] * 5, [2, 3], [1] * 16])
@pytest.mark.parametrize("most_fused", [0, 512])
def test_adam_on_a_padded_batch_equals_autograd_on_each(counts, most_fused, monkeypatch):
    monkeypatch.setattr(adam, "MAX_FUSED_EXAMPLES", most_fused)
    (full, labels), (short, _) = (planted(counts, width, width, torch.float64) for width in (1100, 700))
    with torch.inference_mode():
        weights, biases = fit_adam(torch.stack([full, pad(short, (0, 400))]), labels, [1100, 700], [3, 4])
    for x, seed, weight, bias in zip((full, short), (3, 4), weights, biases, strict=True):
        assert_close((weight[:, : x.shape[1]], bias), plain_probes.adam(x, labels, seed), atol=1e-6, rtol=0)
    assert not weights[1, :, 700:].any()


def test_fused_adam_in_float32_predicts_as_autograd_does():
    (x, labels), (queries, _) = planted([5] * 5, 1100), planted([40] * 5, 1100, seed=1)
    state = torch.get_rng_state()
    fused, plain = (
        queries @ w.T + b
        for w, b in (alone(fit_adam, x, labels, [1100], [3]), plain_probes.adam(x, labels, 3))
    )
    assert torch.equal(fused.argmax(1), plain.argmax(1))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("counts", [[5] * 5, [2, 9, 4], [1] * 5])
def test_ridge_equals_scikit_learns_up_to_its_scale(counts):
    (x, labels), (queries, _) = planted(counts, 200), planted(counts, 200, seed=1)
    weight, bias, centre = alone(fit_ridge, x, labels)
    standard = [((each - x.mean(0)) / x.std(0, correction=0)).double() for each in (x, queries)]
    expected = Ridge(alpha=0.1 * 200).fit(standard[0], np.eye(len(counts))[labels]).predict(standard[1])
    assert_close(
        ((queries - centre) @ weight.T + bias) / bias.sum(),
        torch.tensor(expected).float(),
        atol=1e-5,
        rtol=1e-4,
    )


def test_dense_equals_scikit_learns_ridge_on_raw_features():
    (x, labels), (queries, _) = planted([2, 9, 4], 200), planted([5] * 3, 200, seed=1)
    x, queries = (each * torch.linspace(0.1, 5, 200) + 3 for each in (x, queries))
    weight, bias, centre = alone(fit_dense, x, labels)
    ridge = Ridge(alpha=0.1 * float(x.var(0, correction=0).sum())).fit(x.double(), np.eye(3)[labels])
    expected = torch.tensor(ridge.predict(queries.double())).float()
    assert_close(((queries - centre) @ weight.T + bias) / bias.sum(), expected, atol=1e-5, rtol=1e-4)


def test_dense_focus_equals_kernel_ridge_on_weighted_heads_and_ignores_a_constant_one():
    (x, labels), (queries, _) = planted([4, 4, 4], 60), planted([5] * 3, 60, seed=1)
    x[:, :20] *= 7
    x[:, 40:] = 0.3
    weight, bias, centre = alone(fit_dense_focus, x, labels, n_heads=3)
    off, ideal, kernel = ~torch.eye(12, dtype=torch.bool), (labels[:, None] == labels).double() - 1 / 3, 0
    for head in (torch.cat([x, queries]) - x.mean(0)).double().split(20, 1)[:2]:
        gram = head @ head[:12].T
        kernel = (
            kernel
            + gram * torch.cosine_similarity(gram[:12][off], ideal[off], 0) ** 4 / gram[:12].trace() ** 0.5
        )
    ridge = KernelRidge(0.3 * float(kernel[:12].diagonal().mean()), kernel="precomputed")
    expected = ridge.fit(kernel[:12], np.eye(3)[labels] - 1 / 3).predict(kernel[12:]) + 1 / 3
    assert_close(
        ((queries - centre) @ weight.T + bias) / bias.sum(),
        torch.tensor(expected).float(),
        atol=1e-5,
        rtol=1e-3,
    )


def test_scaled_adam_is_adam_on_features_of_a_fixed_size():
    (x, labels), (queries, _) = (
        planted([5] * 5, 300, dtype=torch.float64),
        planted([5] * 5, 300, 1, torch.float64),
    )
    scale = 0.01 / (x**2).mean() ** 0.5
    (weight, bias), (small_weight, small_bias) = (
        alone(fit_scaled_adam, x, labels, [300], [3]),
        plain_probes.adam(scale * x, labels, 3),
    )
    assert_close(queries @ weight.T + bias, scale * queries @ small_weight.T + small_bias, atol=1e-6, rtol=0)


def test_the_sharpness_is_scipys_at_the_bounds_too():
    noise, labels = planted([6] * 4, 4, dtype=torch.float64)
    targets = one_hot(labels).double()
    scores = torch.stack([targets, targets + noise, 0.1 * targets + 0.03 * noise, -targets, 1e-4 * targets])
    expected = [plain_probes.sharpness(own, labels) for own in scores]
    assert best_sharpness(scores, targets).flatten().tolist() == pytest.approx(expected, rel=2e-5)


def test_ridge_probabilities_are_calibrated_and_ignore_constant_features():
    (queries, gold), gaps = planted([500] * 4, 20, seed=1), []
    for seed in range(2, 12):
        x, labels = planted([30] * 4, 20, seed)
        x[:, 0] = 0.1
        weight, bias, centre = alone(fit_ridge, x, labels)
        confidence, predicted = ((queries - centre) @ weight.T + bias).softmax(1).max(1)
        gaps.append(confidence.mean() - (predicted == gold).float().mean())
        assert not weight[:, 0].any()
    assert abs(np.mean(gaps)) < 0.07


def test_head_emphasis_equals_the_alignment_of_explicit_gram_matrices():
    x, labels = planted([4, 4, 4], 45)
    x, heads, off = x - x.mean(0), np.array([0] * 5 + [3] * 40), ~torch.eye(12, dtype=torch.bool)
    ideal = (labels[:, None] == labels).float() - 1 / 3
    cosines = torch.stack(
        [torch.cosine_similarity((own @ own.T)[off], ideal[off], 0) for own in x.split([5, 40], 1)]
    )
    assert_close(
        head_emphasis(x[None], labels, heads[None])[0, [0, 5]], (cosines.clamp(min=0) / cosines.max()) ** 2
    )
