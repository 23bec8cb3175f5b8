"""What predicts a relation's precision: two Wikidata figures, lexical similarity and k95."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.feature_extraction.text import TfidfVectorizer

from relrecall.datasets.examples import Example
from relrecall.datasets.records import choose_relations
from relrecall.datasets.wikidata import ENDPOINT, Endpoint, is_property, property_figures
from relrecall.errors import RelrecallError
from relrecall.probing.relations import RelationScores
from relrecall.runs.results import Result

CORRELATES = ("output_range", "mean_connections", "tfidf_similarity", "k95")
MAX_SENTENCES = 2000  # per relation; the pairs are quadratic


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Correlates(Result):
    """`correlations` has a row per correlate, over the relations that have it; fewer than three give NaN."""

    correlations: pd.DataFrame
    relations: pd.DataFrame

    def summary(self) -> dict[str, Any]:
        return {"correlations": self.correlations, "relations": self.relations}

    def __repr__(self) -> str:
        return f"Correlates of precision\n{self.correlations.to_string(index=False, float_format='%.3g')}"


def correlates(
    scores: RelationScores, *, properties: Mapping[str, str] | None = None, endpoint: str | None = ENDPOINT
) -> Correlates:
    """Correlate each relation's precision with the four correlates.

    A relation named like "P26", or mapped to such an id in `properties`, gets the Wikidata figures: the
    paper's for its 16, and otherwise from the SPARQL `endpoint`. `endpoint=None` never uses the network.
    """
    if not isinstance(scores, RelationScores):
        raise RelrecallError("correlates takes what score_relations(recall) returns. Call that first.")
    table = scores.relations[["relation", "name", "precision", "k95"]].copy()
    if properties:
        choose_relations(table["relation"], list(properties))
    ids = {name: name for name in table["relation"] if is_property(name)} | dict(properties or {})
    figures = [
        property_figures(ids[n], Endpoint(endpoint) if endpoint else None) if n in ids else (np.nan, np.nan)
        for n in table["relation"]
    ]
    table[["output_range", "mean_connections"]] = figures
    table["tfidf_similarity"] = table["relation"].map(tfidf_similarity(scores.examples))
    rows = [{"correlate": name} | correlation(table[name], table["precision"]) for name in CORRELATES]
    # The range spans five orders of magnitude, which Pearson's coefficient is not made for.
    rows.insert(
        1,
        {"correlate": "log10_output_range"}
        | correlation(np.log10(table["output_range"]), table["precision"]),
    )
    settings = scores.settings | {"properties": ids, "endpoint": endpoint}
    return Correlates(settings=settings, correlations=pd.DataFrame(rows), relations=table)


def correlation(x: Any, y: Any) -> dict[str, float]:
    both = pd.DataFrame({"x": x, "y": y}).dropna()
    defined = len(both) >= 3 and both.nunique().min() > 1
    row: dict[str, float] = {"relations": len(both)}
    for name, test in (("spearman", stats.spearmanr), ("pearson", stats.pearsonr)):
        row[name], row[f"{name}_p"] = test(both["x"], both["y"]) if defined else (np.nan, np.nan)
    return row


def tfidf_similarity(examples: Sequence[Example]) -> dict[str, float]:
    """Each relation's median pairwise cosine, with English stop words removed and one IDF for all."""
    vectors = TfidfVectorizer(stop_words="english").fit_transform([example.text for example in examples])
    relations, medians = np.array([example.relation for example in examples]), {}
    for relation in np.unique(relations).tolist():
        own = vectors[
            np.random.default_rng(0).permutation(np.flatnonzero(relations == relation))[:MAX_SENTENCES]
        ]
        medians[relation] = float(np.median((own @ own.T).toarray()[np.triu_indices(own.shape[0], 1)]))
    return medians
