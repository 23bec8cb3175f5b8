"""What predicts a relation's precision: two Wikidata figures, lexical similarity and k95."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.feature_extraction.text import TfidfVectorizer

from relrecall.datasets.examples import Example, ExamplesLike, as_examples
from relrecall.datasets.records import choose_relations
from relrecall.datasets.wikidata import Endpoint, is_property, property_figures
from relrecall.errors import RelrecallError
from relrecall.models.analysis import analysis
from relrecall.options.probing import WikidataOptions
from relrecall.plurals import counted
from relrecall.probing.evaluation.relations import RelationScores
from relrecall.results.intervals import spearman_interval, with_interval
from relrecall.results.phrases import describe_model, listed
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Cloud, Lead, Note, Scatters, Table

TITLES = {
    "output_range": "distinct objects in Wikidata",
    "mean_connections": "mean connection count",
    "tfidf_similarity": "median TF-IDF similarity",
    "k95": "heads holding 95% of HeadScore",
}
MAX_SENTENCES = 2000  # per relation; the pairs are quadratic


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Correlates(Result):
    """How a relation's precision goes with four other things about it.

    Attributes:
        correlations: One row per correlate: `spearman` and `pearson`, with their p-values, over the
            `relations` that have it, and a 95% interval from `spearman_low` to `spearman_high`. Too few give NaN.
        relations: One row per relation: its `precision`; Wikidata's number of distinct objects
            (`output_range`) and of statements between a subject and its object (`mean_connections`); the median
            cosine of its subject-first sentences (`tfidf_similarity`); and `k95`.
    """

    correlations: pd.DataFrame
    relations: pd.DataFrame

    def summary(self) -> dict[str, Any]:
        return {"correlations": self.correlations, "relations": self.relations}

    def page(self) -> Page:
        clouds = [
            Cloud(
                self.relations[row.correlate],
                x_title=TITLES[row.correlate],
                title=f"Spearman {with_interval(row.spearman, spearman_interval(row.spearman, row.relations), '.2f')}",
                log_x=row.correlate == "output_range",
            )
            for row in self.correlations.itertuples()
            if row.correlate in TITLES and row.relations
        ]
        precision, names = self.relations["precision"], list(self.relations["name"])
        measured = self.correlations[self.correlations["correlate"].isin(TITLES)].dropna(subset="spearman")
        finding = "No correlation is defined: that takes three relations that differ."
        if len(measured):
            best = measured.loc[measured["spearman"].abs().idxmax()]
            interval = spearman_interval(best["spearman"], best["relations"])
            finding = (
                f"The largest Spearman correlation, {with_interval(best['spearman'], interval, '.2f')}, is with the "
                f"{TITLES[best['correlate']]}."
            )
            if not interval.low * interval.high > 0:
                finding += " No interval rules out chance there."
        yield Lead(
            f"A probe's precision on {counted(len(names), 'relation')}, in {describe_model(self.settings)}, "
            f"was set against four other things about them. {finding}"
        )
        if missing := [title for name, title in TITLES.items() if self.relations[name].isna().all()]:
            yield Note(
                f"There are no values for: {'; '.join(missing)}. "
                "The first two correlates need Wikidata properties, the "
                "third subject-first sentences that share words, and k95 a feature with heads.",
                warning=True,
            )
        yield Scatters(
            clouds,
            y=precision,
            names=names,
            title="What predicts a relation's precision",
            y_title="precision",
            caption="Each point is a relation. Its precision is how often the probe is right when it names that one. "
            "Connections are Wikidata's statements between a subject and its object, and the similarity is between "
            "the relation's own sentences. A title's brackets hold the 95% interval of its rank correlation.",
        )
        meanings = listed([f"{name} is the {title}" for name, title in TITLES.items()])
        yield Table(self.correlations, caption=f"Here {meanings}. A column that ends in _p holds p-values.")
        yield Table(self.relations, rows=len(self.relations), folded_under="Each relation")

    def __repr__(self) -> str:
        return f"Correlates of precision\n{self.correlations.to_string(index=False, float_format='%.3g')}"


@analysis(WikidataOptions)
def correlates(
    scores: RelationScores,
    *,
    properties: Mapping[str, str] | None = None,
    examples: ExamplesLike | None = None,
    endpoint: str | None = WikidataOptions.endpoint,
    contact: str | None = WikidataOptions.contact,
) -> Correlates:
    """Correlate each relation's precision with the four correlates.

    A relation that is a Wikidata property gets the paper's figures, if it is one of its 16, or else the endpoint's.

    Its 1,000 pairs are drawn from the first 20,000 that the endpoint returns, so a larger property's are biased to
    its storage order; the paper takes 1,000 in a row from a random offset. A figure that runs into the 60-second
    query limit is left out, with a warning. The main endpoint leaves out scholarly articles, so counts are too low
    for properties that they use, such as author.

    The TF-IDF covers the words and bigrams that occur in two sentences, without English stop words, and compares at
    most 2,000 sentences of a relation. On all of FewRel's val_wiki, it gives the paper's column to 1e-4.

    Args:
        scores: What `score_relations` returns.
        properties: The property id of each relation that is not itself named like "P26".
        examples: The sentences whose TF-IDF similarity is taken. By default those that the episodes drew.
    """
    if not isinstance(scores, RelationScores):
        raise RelrecallError("correlates takes what score_relations(recall) returns. Call that first.")
    table = scores.relations[["relation", "name", "precision", "k95"]].copy()
    if properties:
        choose_relations(table["relation"], list(properties))
    ids = {name: name for name in table["relation"] if is_property(name)} | dict(properties or {})
    service = Endpoint(endpoint, contact) if endpoint else None
    table[["output_range", "mean_connections"]] = [
        property_figures(ids[name], service) if name in ids else (np.nan, np.nan)
        for name in table["relation"]
    ]
    sentences = list(scores.examples.values()) if examples is None else as_examples(examples)
    table["tfidf_similarity"] = table["relation"].map(tfidf_similarity(sentences)).astype(float)

    candidates = table[list(TITLES)].copy()
    # The range spans five orders of magnitude, which Pearson's coefficient is not made for.
    candidates.insert(1, "log10_output_range", np.log10(table["output_range"]))
    rows = [
        {"correlate": name} | correlation(values, table["precision"]) for name, values in candidates.items()
    ]
    settings = scores.settings | {"properties": ids, "endpoint": endpoint}
    return Correlates(settings=settings, correlations=pd.DataFrame(rows), relations=table)


def correlation(x: Any, y: Any) -> dict[str, float]:
    pairs = pd.DataFrame({"x": x, "y": y}).dropna()
    is_defined = len(pairs) >= 3 and pairs.nunique().min() > 1
    row: dict[str, float] = {"relations": len(pairs)}
    for name, test in (("spearman", stats.spearmanr), ("pearson", stats.pearsonr)):
        row[name], row[f"{name}_p"] = test(pairs["x"], pairs["y"]) if is_defined else (np.nan, np.nan)
    row["spearman_low"], row["spearman_high"] = spearman_interval(row["spearman"], len(pairs))
    return row


def tfidf_similarity(examples: Sequence[Example]) -> dict[str, float]:
    """Each relation's median pairwise cosine, as the paper takes it: over subject-first sentences, with one IDF.

    A relation with fewer than two such sentences has none, and nor has any if no word stands in two of them.
    """
    sentences = [example for example in examples if example.order == "subject-first"]
    words = TfidfVectorizer(stop_words="english", ngram_range=(1, 2), min_df=2)
    try:
        vectors = words.fit_transform([example.text for example in sentences])
    except ValueError:  # scikit-learn's word for an empty vocabulary
        return {}
    relations, medians = np.array([example.relation for example in sentences]), {}
    for relation in np.unique(relations).tolist():
        rows = np.random.default_rng(0).permutation(np.flatnonzero(relations == relation))[:MAX_SENTENCES]
        if len(rows) > 1:
            cosines = (vectors[rows] @ vectors[rows].T).toarray()
            medians[relation] = float(np.median(cosines[np.triu_indices(len(rows), 1)]))
    return medians
