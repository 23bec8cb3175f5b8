"""What a few-shot accuracy is to be compared with."""

from collections.abc import Sequence

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import RidgeClassifier

from relrecall.datasets.examples import Example
from relrecall.probing.evaluation.episodes import Episode


def shuffled_labels(episode: Episode) -> np.ndarray:
    """Return the support set's labels, permuted before any feature is selected."""
    return np.random.default_rng(episode.probe_seed).permutation(episode.labels)


def tfidf_predictions(examples: Sequence[Example], episode: Episode) -> np.ndarray:
    """Return the answers of ridge on the words of the whole sentence, without its object."""
    support = [_without_object(examples[row]) for row in episode.support.flat]
    query = [_without_object(examples[row]) for row in episode.query.flat]
    words = TfidfVectorizer(token_pattern=r"\w+")
    classifier = RidgeClassifier(alpha=0.1).fit(words.fit_transform(support).toarray(), episode.labels)
    return np.asarray(classifier.predict(words.transform(query).toarray()))


def _without_object(example: Example) -> str:
    text = example.text
    for start, end in reversed(example.object_spans):
        text = f"{text[:start]} {text[end:]}"
    return text
