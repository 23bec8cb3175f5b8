"""Episodes against the plain one: every feature built, AP by sorting, and Adam by autograd."""

import torch
from measuring import SMOL, compare, timed

import relrecall as rr
from relrecall.probing.evaluation.episodes import Episode, Sampler
from relrecall.probing.fitting.adam import EPOCHS, fit_adam
from relrecall.probing.fitting.selection import effect_size, sorted_ap

model = rr.load_model(SMOL, device="cpu")
recall = rr.extract(
    model, rr.load_examples("fewrel", order="subject-first", per_relation=40), features=["att_h"]
)
projection = recall._projection("att_h")


def plain(episode: Episode) -> tuple[torch.Tensor, int]:
    support, queries = (
        projection.everything(recall[rows.ravel()]._rows(projection)).flatten(1)
        for rows in (episode.support, episode.query)
    )
    labels, chosen = torch.from_numpy(episode.labels), []
    for label, ap in enumerate(sorted_ap(support, labels)):
        order = effect_size(support, labels == label).argsort(descending=True, stable=True)
        chosen.append(order[ap[order].argsort(descending=True, stable=True)[:3000]])
    index = torch.cat(chosen).unique()
    weight, bias = fit_adam(support[:, index], labels, episode.probe_seed, plain=True)
    return torch.from_numpy(episode.relations)[(queries[:, index] @ weight.T + bias).argmax(1)], len(index)


for n_way, compared, count in ((5, 8, 60), (16, 2, 10)):
    episodes = list(Sampler(recall, n_way, 5, 15, compared, 42))
    slow, found = timed(lambda episodes=episodes: [plain(episode) for episode in episodes])
    expected, selected = torch.cat([own for own, _ in found]), sum(size for _, size in found) / compared
    projecting = 2 * 6 * n_way * projection.size * model.d_head
    for probe in ("adam", "ridge", "focus"):
        rr.few_shot(recall, n_way=n_way, probe=probe, episodes=1)  # compiles on first use
        quick, result = timed(
            lambda n_way=n_way, probe=probe, count=count: rr.few_shot(
                recall, n_way=n_way, probe=probe, episodes=count
            )
        )
        training = (
            4 * EPOCHS * 5 * n_way**2 * selected if probe == "adam" else 2 * (5 * n_way) ** 2 * selected
        )
        same = float((result.queries["prediction"].cat.codes[: len(expected)] == expected.numpy()).mean())
        if probe == "adam" and same < 0.99:
            raise SystemExit(f"Only {same:.1%} of the predictions are the plain path's.")
        agreement = (
            f"{same:.1%} of predictions equal" if probe == "adam" else "against the plain adam episode"
        )
        compare(
            f"{probe} episode, {n_way}-way",
            slow / compared,
            quick / count,
            {"operations": projecting + training},
            agreement,
        )
