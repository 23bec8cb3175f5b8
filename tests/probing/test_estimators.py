"""The scikit-learn estimators."""

import numpy as np
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import relrecall as rr


@pytest.mark.parametrize("probe", ["adam-scaled", "ridge", "focus", "dense", "dense-focus"])
def test_the_estimators_equal_fit_probe(recall, probe):
    support, x = recall[::4], recall.features()
    expected = (
        rr.fit_probe(support, feature="att_h", probe=probe, n_features=20).predict(recall).probabilities
    )
    estimators = [rr.ProbeClassifier(probe, n_features=20)]
    if probe in ("adam-scaled", "ridge"):
        estimators.append(make_pipeline(rr.FeatureSelector(20), rr.ProbeClassifier(probe)))
    for estimator in estimators:
        np.testing.assert_allclose(
            estimator.fit(x[::4], support.labels).predict_proba(x), expected, atol=1e-3
        )


def test_cross_validation_finds_a_planted_signal(signal):
    pipeline = make_pipeline(rr.FeatureSelector(10), rr.ProbeClassifier())
    assert cross_val_score(pipeline, signal.features(), signal.labels, cv=3).min() > 0.95


@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_own_checks_pass():
    for estimator in (rr.FeatureSelector(1), rr.ProbeClassifier()):
        assert check_estimator(estimator)
