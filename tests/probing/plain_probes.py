"""The probes one at a time, by autograd, scikit-learn, SciPy and a sort. Nothing here comes from the package."""

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from scipy.stats import rankdata
from sklearn.linear_model import Ridge
from torch.nn.functional import cross_entropy, one_hot


def best_features(x, labels, count, ties="effect"):
    """Return each class's best features, best first."""
    x, best = x.double().numpy(), []
    for label in labels.unique():
        own = (labels == label).numpy()
        ap = (rankdata(-x[own], "max", axis=0) / rankdata(-x, "max", axis=0)[own]).mean(0)
        effect = (x[own].mean(0) - x.mean(0)) / np.maximum(x.std(0), 1e-30) * (ties == "effect")
        best.append(np.lexsort((-effect.astype(np.float32), -ap.astype(np.float32)))[:count])
    return torch.from_numpy(np.stack(best))


def adam(x, labels, seed):
    """Return the weight and the bias."""
    uniform = torch.rand(int(labels.max()) + 1, x.shape[1] + 1, generator=torch.Generator().manual_seed(seed))
    start = ((2 * uniform - 1) / x.shape[1] ** 0.5).to(x)
    weight, bias = start[:, :-1].clone().requires_grad_(), start[:, -1].clone().requires_grad_()
    optimiser = torch.optim.Adam([weight, bias], lr=0.01)
    for _ in range(200):
        optimiser.zero_grad()
        cross_entropy(x @ weight.T + bias, labels).backward()
        optimiser.step()
    return weight.detach(), bias.detach()


def sharpness(scores, labels):
    """Return the factor on the scores with the least cross-entropy against Laplace's soft targets."""
    n_examples, n_classes = scores.shape
    soft = torch.full_like(scores, 1 / (n_classes - 1) / (n_examples + 2))
    soft[range(n_examples), labels] = (n_examples + 1) / (n_examples + 2)
    found = minimize_scalar(
        lambda log: float(cross_entropy(np.exp(log) * scores, soft)), bounds=(-3, 6), method="bounded"
    )
    return np.exp(found.x)


def logits(probe, x, labels, queries, heads, seed):
    """Return a probe's logits for the queries. `heads` numbers each feature's head."""
    if probe.startswith("adam"):
        scale = 1 if probe == "adam" else 0.01 / x.square().mean().sqrt()
        weight, bias = adam(scale * x, labels, seed)
        return scale * queries @ weight.T + bias
    x, queries = (each.double() - x.double().mean(0) for each in (x, queries))
    targets, has_pairs = one_hot(labels).double(), len(labels) > len(labels.unique())
    scale = torch.ones(x.shape[1]).double() if probe.startswith("dense") else 1 / x.std(0, correction=0)
    penalty = 0.3 if probe == "dense-focus" and has_pairs else 0.1
    if probe.endswith("focus") and has_pairs:
        off, centred = ~torch.eye(len(x), dtype=torch.bool), targets - targets.mean(0)
        for head in heads.unique():
            own = (x * scale)[:, heads == head]
            cosine = torch.cosine_similarity((own @ own.T)[off], (centred @ centred.T)[off], 0, eps=0)
            evening = own.square().sum() ** 0.25 if probe == "dense-focus" else 1
            scale[heads == head] *= cosine.clamp_min(1e-7) ** 2 / evening
    x, queries = x * scale, queries * scale
    ridge = Ridge(alpha=penalty * float(x.square().sum(1).mean()))
    left_out = targets.clone()
    for row in range(len(x) if labels.bincount().min() > 1 else 0):
        others = torch.arange(len(x)) != row
        left_out[row] = torch.from_numpy(ridge.fit(x[others], targets[others]).predict(x[[row]]))
    return (sharpness(left_out, labels) * torch.from_numpy(ridge.fit(x, targets).predict(queries))).float()


def episode_logits(features, episode, probe, n_features, keep_duplicates=False):
    """Return an episode's logits, from what `Recall.features` gives."""
    x, queries = (features[rows.ravel()].flatten(1) for rows in (episode.support, episode.query))
    labels, index = torch.from_numpy(episode.labels), torch.arange(x.shape[1])
    if not probe.startswith("dense"):
        index = best_features(x, labels, n_features).flatten().sort().values
        index = index if keep_duplicates else index.unique()
    heads = index // features.shape[-1]
    return logits(probe, x[:, index], labels, queries[:, index], heads, episode.probe_seed)
