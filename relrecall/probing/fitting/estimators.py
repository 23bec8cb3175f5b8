"""The selector and the probes as scikit-learn estimators."""

from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from relrecall.errors import RelrecallError, require_count
from relrecall.network.running.precision import in_full_precision
from relrecall.options.probing import SELECTED_FEATURES
from relrecall.probing.activations.sweep import Chunk
from relrecall.probing.fitting.devices import CPU_CHUNK_VALUES
from relrecall.probing.fitting.method import Method, ProbeName, warn_of_overshoots
from relrecall.probing.fitting.ranking import SelectionSpec, Ties
from relrecall.probing.fitting.selection import top_k


class FeatureSelector(SelectorMixin, BaseEstimator):
    """Keeps each class's features of highest average precision, as the probes do.

    `X` is what `Recall.features` gives, or any [example, feature] matrix, and `y` is `Recall.labels`.

    Args:
        n_features: How many features each class selects.
        ties: How equal average precisions are ordered: by "effect" size, or by "index".
    """

    def __init__(self, n_features: int = SELECTED_FEATURES, ties: Ties = "effect") -> None:
        self.n_features, self.ties = n_features, ties

    @in_full_precision()
    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Choose the features, whose flat places are then in `index_`.

        Args:
            X: The features of the support set.
            y: Its labels.
        """
        x, labels, _ = _training_set(self, X, y)
        self.index_ = _select(x, labels, Method("ridge", self.n_features, self.ties)).numpy()
        return self

    def transform(self, X: ArrayLike) -> Any:
        """The chosen features: [example, selected].

        Args:
            X: Features of the shape that `fit` saw.
        """
        return super().transform(_as_matrix(X))

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self)
        return np.isin(np.arange(self.n_features_in_), self.index_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


class ProbeClassifier(ClassifierMixin, BaseEstimator):
    """Any of the probes. Its logits are `X.reshape(len(X), -1) @ coef_.T + intercept_`.

    Args:
        probe: "adam", "adam-scaled", "ridge", "focus", "dense" or "dense-focus", as in `few_shot`.
        n_features: If given, each class first selects this many features, as `FeatureSelector` does.
        ties: How equal average precisions are ordered: by "effect" size, or by "index".
        seed: The seed of Adam's initial weights.
    """

    def __init__(
        self,
        probe: ProbeName = "ridge",
        n_features: int | None = None,
        ties: Ties = "effect",
        seed: int = 42,
    ) -> None:
        self.probe, self.n_features, self.ties, self.seed = probe, n_features, ties, seed

    @in_full_precision()
    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Train the probe.

        Args:
            X: What `Recall.features` gives, whose last axis is a head's units. Probes without a focus also take
                an [example, feature] matrix.
            y: The labels.
        """
        require_count(0, seed=self.seed)
        x, labels, self.classes_ = _training_set(self, X, y)
        method = Method(self.probe, x.shape[1] if self.n_features is None else self.n_features, self.ties)
        shape = X.shape if hasattr(X, "shape") else x.shape
        if self.probe.endswith("focus") and len(shape) < 3:
            raise RelrecallError(
                f"{self.probe} weighs heads, which a flat matrix does not show. Give it recall.features() as it is, "
                "and select with ProbeClassifier(n_features=...) instead of a step before it."
            )
        selects = self.n_features is not None and method.n_ranked
        index = _select(x, labels, method) if selects else torch.arange(x.shape[1])
        by_class = labels.argsort(stable=True)  # the order in which `fit_probe` trains
        heads = index.numpy() // shape[-1]
        weights, overshot = method.train(x[by_class][None, :, index], labels[by_class], [heads], [self.seed])
        warn_of_overshoots([bool(flag) for flag in overshot], "these features")
        weight, bias, centre = (part[0] for part in weights)
        self.coef_ = x.new_zeros(len(weight), x.shape[1]).index_copy_(1, index, weight).numpy()
        self.intercept_ = bias.numpy() - weight.double().numpy() @ centre.double().numpy()
        return self

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """The logits, [example, class]; with two classes, the second's less the first's.

        Args:
            X: Features of the shape that `fit` saw.
        """
        logits = self._logits(X)
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Each class's probability: [example, class].

        Args:
            X: Features of the shape that `fit` saw.
        """
        return torch.from_numpy(self._logits(X)).softmax(1).numpy()

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The most probable label of each example.

        Args:
            X: Features of the shape that `fit` saw.
        """
        places = self._logits(X).argmax(1)
        return np.asarray(self.classes_[places])

    @in_full_precision()
    def _logits(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        x = validate_data(self, _as_matrix(X), reset=False)
        used = np.flatnonzero(self.coef_.any(0))
        return np.asarray(x[:, used] @ self.coef_[:, used].T.astype(float) + self.intercept_)


def _as_matrix(X: Any) -> Any:
    if isinstance(X, Tensor):
        X = (X.float() if X.dtype == torch.bfloat16 else X).detach().cpu().numpy()  # NumPy has no bfloat16
    return X.reshape(len(X), -1) if isinstance(X, np.ndarray) and X.ndim > 2 else X


def _training_set(
    estimator: BaseEstimator, X: ArrayLike, y: ArrayLike
) -> tuple[Float[Tensor, "example feature"], Int[Tensor, " example"], np.ndarray]:
    x, y = validate_data(estimator, _as_matrix(X), y, dtype=np.float32, order="C", force_writeable=True)
    check_classification_targets(y)
    classes, labels = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        raise RelrecallError(
            "A probe needs examples of at least two relations, and these have 1 class. Add another."
        )
    return torch.from_numpy(x), torch.from_numpy(labels), classes


def _select(
    x: Float[Tensor, "example feature"], labels: Int[Tensor, " example"], method: Method
) -> Int[Tensor, " selected"]:
    n_ranked = min(method.n_features, x.shape[1])
    spec = SelectionSpec(tuple(labels.bincount().tolist()), n_ranked, method.ties, None)
    best = top_k(spec, labels.argsort(stable=True)[None], CPU_CHUNK_VALUES)
    step = max(1, CPU_CHUNK_VALUES // len(x))
    for first in range(0, x.shape[1], step):
        best.offer(Chunk(x[None, :, first : first + step].contiguous(), first, 0))
    return best.rankings().unique()
