"""Episodes against the plain one: every feature built, all of them scored and sorted, and Adam by autograd."""

import functools

import torch
from measuring import compare, timed
from torch.nn import functional
from workloads import MANY_WAY, examples, probing_model, sized

import relrecall as rr
from relrecall.probing.activations.recall import open_feature
from relrecall.probing.evaluation.episodes import Episode, EpisodeSampler
from relrecall.probing.fitting.ranking import average_precision, effect_size

recall = rr.extract(probing_model(), examples(40, "subject-first"), features=["att_h"])
source = open_feature(recall, "att_h")


def by_autograd(x: torch.Tensor, labels: torch.Tensor, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    uniform = torch.rand(int(labels.max()) + 1, x.shape[1] + 1, generator=torch.Generator().manual_seed(seed))
    start = (2 * uniform - 1) / x.shape[1] ** 0.5
    weight, bias = start[:, :-1].clone().requires_grad_(), start[:, -1].clone().requires_grad_()
    optimiser = torch.optim.Adam([weight, bias], lr=0.01)
    for _ in range(200):
        optimiser.zero_grad()
        functional.cross_entropy(functional.linear(x, weight, bias), labels).backward()
        optimiser.step()
    return weight.detach(), bias.detach()


def plain(episode: Episode) -> torch.Tensor:
    """The predicted relations."""
    support, queries = (
        source.projection.everything(source.rows(rows)).flatten(1)
        for rows in (episode.support, episode.query)
    )
    sizes, chosen = [5] * len(episode.relations), []
    for ap, effect in zip(average_precision(support, sizes), effect_size(support, sizes), strict=True):
        order = effect.argsort(descending=True, stable=True)
        chosen.append(order[ap[order].argsort(descending=True, stable=True)[:3000]])
    index = torch.cat(chosen).unique()
    weight, bias = by_autograd(support[:, index], torch.from_numpy(episode.labels), episode.probe_seed)
    return torch.from_numpy(episode.relations)[(queries[:, index] @ weight.T + bias).argmax(1)]


for n_way, n_plain, n_fast in ((5, sized(8, 2), sized(60, 2)), (MANY_WAY, 2, sized(20, 2))):
    episodes = list(EpisodeSampler(recall, n_way, 5, 15, n_plain, 42))
    slow, expected = timed(lambda episodes=episodes: torch.cat(list(map(plain, episodes))))
    for probe in ("adam", "ridge", "focus"):
        run = functools.partial(rr.few_shot, recall, n_way=n_way, probe=probe, controls=False)
        run(episodes=1)  # compiles on first use
        quick, result = timed(functools.partial(run, episodes=n_fast))
        agreement = "against the plain adam episode"
        if probe == "adam":
            same = float((result.queries["prediction"].cat.codes[: len(expected)] == expected.numpy()).mean())
            if same < 0.99:
                raise SystemExit(f"Only {same:.1%} of the predictions are the plain path's.")
            agreement = f"{same:.1%} of predictions equal"
        compare(f"{probe} episode, {n_way}-way", slow / n_plain, quick / n_fast, None, agreement)
    run = functools.partial(
        rr.few_shot, recall, n_way=n_way, feature="z", probe="dense", episodes=10 * n_fast, controls=False
    )
    print(f"dense episode on z, {n_way}-way: {100 * timed(run)[0] / n_fast:.3g} ms")
