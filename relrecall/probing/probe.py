"""A probe fitted on all of a `Recall`, to predict and explain new sentences."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from relrecall.datasets.examples import Example, as_examples, make_example, require_labels
from relrecall.errors import RelrecallError, require_count
from relrecall.models.identities import TOLERANCES, relative_error
from relrecall.models.loading import load_model
from relrecall.models.model import Model
from relrecall.probing import attribution
from relrecall.probing.capture import capture, each_example
from relrecall.probing.classifier import Classifier, Method, ProbeName
from relrecall.probing.episodes import Bench
from relrecall.probing.explanation import Explanation, Predictions
from relrecall.probing.extraction import extract
from relrecall.probing.features import FeatureName, Projection
from relrecall.probing.prompts import Prompter
from relrecall.probing.recall import Recall, require_recall, require_subjects
from relrecall.probing.selection import Ties
from relrecall.probing.store import Rows
from relrecall.runs.jobs import progress
from relrecall.runs.resources import announce
from relrecall.runs.results import Result

# Part of the saved format: a probe knows its model by what this sentence does to it.
WITNESS = ("The Tay Bridge spans the River Tay.", "Tay Bridge", "River Tay")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Probe(Result):
    """`logits = weight @ (features.flatten()[index] - centre) + bias`, one for each of `relations`."""

    relations: tuple[str, ...]
    relation_names: dict[str, str]
    index: Int[Tensor, " selected"]
    weight: Float[Tensor, "class selected"]
    bias: Float[Tensor, " class"]
    centre: Float[Tensor, " selected"]
    head_offsets: Float[Tensor, "class layer head"]
    feature_shape: tuple[int, ...]
    witness: Tensor
    _bound: dict[str, Classifier] = field(default_factory=dict)  # by the model's fingerprint

    def explain(
        self, text: str | Example, *, subject: str = "", object: str = "", gxa: bool = True
    ) -> Explanation:
        """Predict one sentence's relation, with HeadScore, TokenScore and the baselines."""
        example = text if isinstance(text, Example) else make_example(text, subject, object)
        return next(self._explanations([example], gxa))

    def predict(
        self,
        examples: Any,
        *,
        abstain: float | None = None,
        explain: bool = False,
        cache: bool = True,
        client: Any = None,
    ) -> Predictions:
        """Classify many sentences. Below the probability `abstain`, the answer is "none of these"."""
        if abstain is not None and not 0 <= abstain <= 1:
            raise RelrecallError(f"abstain is a probability, from 0 to 1, not {abstain}.")
        classifier = self._classifier()
        projection = classifier.projection
        if isinstance(examples, Recall):
            recall, classifier = examples, self._attached(examples.model)._classifier()
        else:
            features: Any = [projection.name]
            recall = extract(
                projection.model, as_examples(examples), features=features, cache=cache, client=client
            )
        if unknown := sorted({example.relation for example in recall.examples} - {"", *self.relations}):
            warnings.warn(
                f"The probe was not fitted on {unknown[:10]}: only abstaining is right for those.",
                stacklevel=2,
            )
        bench = Bench(recall._projection(projection.name), recall._store)
        parts = np.array_split(np.arange(len(recall)), -(-len(recall) // 256))
        chances = torch.cat([classifier.logits(bench.rows(part)) for part in parts]).softmax(1).cpu().numpy()
        table = recall.examples.to_frame().assign(
            prediction=[self.relations[label] for label in chances.argmax(1)], probability=chances.max(1)
        )
        table.loc[table["probability"] < (abstain or 0), "prediction"] = None
        explained = self._explanations(recall.examples, gxa=False) if explain else iter(())
        explanations = tuple(progress(explained, "Explaining", len(recall)))
        if explain:
            table["evidence"] = [why._evidence() for why in explanations]
        return Predictions(
            settings={"fitted_on": self.settings} | recall._settings | {"abstain": abstain},
            predictions=table,
            probabilities=pd.DataFrame(chances, columns=list(self.relations)),
            explanations=explanations,
        )

    def summary(self) -> dict[str, Any]:
        return {"relations": self.relations}

    def tables(self) -> dict[str, pd.DataFrame]:
        places = np.unravel_index(self.index.numpy(), self.feature_shape)
        features = pd.DataFrame(dict(zip(("layer", "head", "unit"), places, strict=True)))
        weights = pd.DataFrame(self.weight.T.numpy(), columns=list(self.relations)).add_prefix("weight ")
        return {"weights": features.assign(centre=self.centre.numpy()).join(weights)}

    def __repr__(self) -> str:
        what = "{probe} on {feature} of {model}".format_map(self.settings)
        return f"Probe({what}: {len(self.relations)} relations, {len(self.index)} features)"

    def _attached(self, model: Any) -> Self:
        probe = replace(self, _bound={})
        probe._classifier(load_model(model))
        return probe

    def _classifier(self, model: Model | None = None) -> Classifier:
        if model is None and self._bound:
            model = next(iter(self._bound.values())).projection.model
        model = model or load_model(self.settings["model"], dtype=self.settings["dtype"])
        if (fingerprint := model._fingerprint()) not in self._bound:
            projection = Projection(model, self.settings["feature"])
            found = _witness(projection)
            tolerance = max(TOLERANCES[model.dtype], TOLERANCES[self.settings["dtype"]])
            if found.shape != self.witness.shape or relative_error(found, self.witness) > tolerance:
                raise RelrecallError(
                    f"This probe was fitted on {self.settings['model']}; the weights, tokenizer or chat template "
                    f"of {model.name} are not the ones it saw. Load that model, or fit a probe on this one."
                )
            tensors = (self.index, self.weight, self.bias, self.centre)
            self._bound[fingerprint] = Classifier(
                projection, *(tensor.to(model.device) for tensor in tensors)
            )
        return self._bound[fingerprint]

    def _explanations(self, examples: Sequence[Example], gxa: bool) -> Iterator[Explanation]:
        classifier = self._classifier()
        projection, model = classifier.projection, classifier.projection.model
        attribution.require_attributable(projection, tokens=True)
        prompter = Prompter(model.tokenizer)
        prompts = [prompter.prompt(example) for example in examples]
        require_subjects(projection, prompts)
        captured = each_example(model, prompts, {*projection.factors, "pattern", "v"})
        for example, prompt, factors in zip(examples, prompts, captured, strict=True):
            rows = Rows(factors, projection.factors, model.device)
            logits = classifier.logits(rows)
            mix = attribution.contrast_mix(logits)
            read = attribution.reading(classifier, self.head_offsets.to(model.device), rows, mix)
            heads = attribution.head_scores(read, factors[str(projection.source)])[0]
            by_token = attribution.token_scores(read, factors["pattern"][0], factors["v"][0])[0]
            if projection.source == "z_e1":  # these features hold the subject token's term alone
                by_token = torch.zeros_like(by_token)
                by_token[:, prompt.subject_position] = heads.sum(1)
            tokens, roles = prompter.describe(example)
            yield Explanation(
                settings=self.settings,
                example=example,
                prediction=self.relations[int(logits.argmax())],
                probabilities=dict(zip(self.relations, logits[0].softmax(0).tolist(), strict=True)),
                relation_names=self.relation_names,
                contrast=float(mix[0] @ (logits[0] - classifier.bias)),
                tokens=tokens,
                roles=roles,
                head_scores=heads.cpu(),
                token_scores=by_token.cpu(),
                pattern=factors["pattern"][0].cpu().clone(),
                gxa=attribution.gradient_times_activation(model, prompt) if gxa else None,
            )


def fit_probe(
    recall: Recall,
    *,
    feature: FeatureName = "att_h",
    probe: ProbeName = "adam",
    n_features: int = 3000,
    ties: Ties = "effect",
    seed: int = 42,
) -> Probe:
    """Select `n_features` per relation and fit a linear probe, with all of `recall` as the support set."""
    require_count(0, seed=seed)
    relations = sorted(require_labels(require_recall(recall).examples))
    return fit_classes(recall, relations, feature, Method(probe, n_features, ties), seed)


def fit_classes(recall: Recall, relations: Sequence[str], feature: str, method: Method, seed: int) -> Probe:
    projection = recall._projection(feature)
    selected = min(projection.size, len(relations) * method.n_features)
    memory = len(recall) * (12 * selected + 28 * len(recall))
    announce(f"Fitting a probe on {len(recall)} examples", memory=memory, device=recall.model.device)
    labels = np.array([relations.index(example.relation) for example in recall.examples])
    support = Bench(projection, recall._store).support(np.arange(len(recall)), labels)
    classifier = support.fit(method, seed)
    return Probe(
        settings=recall._settings | {"feature": feature, **vars(method), "seed": seed},
        relations=tuple(relations),
        relation_names=recall.examples.relation_names,
        index=classifier.index.cpu(),
        weight=classifier.weight.cpu(),
        bias=classifier.bias.cpu(),
        centre=classifier.centre.cpu(),
        head_offsets=classifier.head_offsets(support.rows).cpu(),
        feature_shape=projection.shape,
        witness=_witness(projection),
        _bound={recall._fingerprint: classifier},
    )


def _witness(projection: Projection) -> Tensor:
    """Unlike a hash of the weights, this survives other devices and TransformerLens versions."""
    model = projection.model
    prompt = Prompter(model.tokenizer).prompt(make_example(*WITNESS))
    summed = Projection(model, "mlp" if projection.in_mlp else "attention")
    rows = Rows(next(capture(model, [prompt], summed.factors)), summed.factors, model.device)
    # Each layer counts equally, whatever its scale.
    return torch.nn.functional.normalize(summed.everything(rows)[0, :, 0], dim=-1).cpu()
