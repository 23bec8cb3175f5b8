"""What a few-shot accuracy is to be compared with."""

from collections.abc import Sequence

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import RidgeClassifier

from relrecall.datasets.examples import Example
from relrecall.probing.classifier import Method
from relrecall.probing.episodes import Bench, Episode
from relrecall.probing.store import Rows


def shuffled_predictions(bench: Bench, episode: Episode, method: Method, queries: Rows) -> np.ndarray:
    """The same selection and probe, after the support set's labels are permuted."""
    labels = np.random.default_rng(episode.probe_seed).permutation(episode.labels)
    classifier = bench.support(episode.support, labels).fit(method, episode.probe_seed)
    return classifier.logits(queries).argmax(1).cpu().numpy()


def tfidf_predictions(examples: Sequence[Example], episode: Episode) -> np.ndarray:
    """Ridge on the words the model is shown: the sentence without its object. No model is involved."""
    support, query = (
        [_shown(examples[row]) for row in rows.flat] for rows in (episode.support, episode.query)
    )
    words = TfidfVectorizer(token_pattern=r"\w+")
    classifier = RidgeClassifier(alpha=0.1).fit(words.fit_transform(support).toarray(), episode.labels)
    return np.asarray(classifier.predict(words.transform(query).toarray()))


def _shown(example: Example) -> str:
    text = example.text
    for start, end in reversed(example.object_spans):
        text = f"{text[:start]} {text[end:]}"
    return text
