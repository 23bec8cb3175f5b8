"""Why a probe chose a relation for one sentence."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.datasets.examples import Example
from relrecall.datasets.relation_names import name_of
from relrecall.errors import RelrecallError
from relrecall.probing.activations.prompts import BLANK, FILL_IN, Wording
from relrecall.probing.explaining.attribution import contrast_mix
from relrecall.results.archive import register
from relrecall.results.phrases import describe_model
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Contrasts, Heading, HeatMaps, Lead, Map, Note, Table, TokenView
from relrecall.views.tokens import contrast_name

METHOD_TITLES = {"token_score": "TokenScore", "gxa": "GxA", "attention": "Attention"}
METHOD_NOTES = {
    "TokenScore": "Blue speaks for the relation, red against it.",
    "GxA": "Darker matters more to the model's next word.",
    "Attention": "Darker gets more attention, whether for or against.",
}
# Where `page` puts what follows a reader's choice of class, counted in blocks from the token view.
FOLLOWERS = {"contrast": -1, "tokens": 1, "head_map": 2, "heads": 4, "layers": 5}


@dataclass(frozen=True)
class ClassScores:
    logits: Float[Tensor, " class"]
    head_scores: Float[Tensor, "class layer head"]
    token_scores: Float[Tensor, "class layer token"]


register(ClassScores)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Explanation(Result):
    """Why a probe chose `prediction`. `head_scores` and `token_scores` each sum to `contrast`.

    Attributes:
        example: The sentence.
        prediction: The most probable relation.
        probabilities: The probe's probability of each relation.
        relation_names: A readable name for each relation that has one.
        contrast: The prediction's logit less the softmax-weighted mean of the others', without the biases.
        tokens: The text of each of the prompt's tokens. The last is the recall position.
        roles: Each token's role: "scaffold", "text", "subject" or "object".
        head_scores: [layer, head]: HeadScore, each head's part of the contrast, in logits.
        token_scores: [layer, token]: TokenScore, the part that comes from each token, in logits.
        pattern: [layer, head, token]: attention from the recall position.
        gxa: [layer, token]: the norm of gradient times residual, for the object's first token; or None.
        by_class: Each relation's own logit, split in the same ways, from which `contrasting` works. The
            explanations of `predict` have none.
        explained: The relation whose contrast this is, if that is not the prediction.
        rival: The one relation that it is contrasted with, if not all the others.
    """

    example: Example
    prediction: str
    probabilities: dict[str, float]
    relation_names: dict[str, str]
    contrast: float
    tokens: tuple[str, ...]
    roles: tuple[str, ...]
    head_scores: Float[Tensor, "layer head"]
    token_scores: Float[Tensor, "layer token"]
    pattern: Float[Tensor, "layer head token"]
    gxa: Float[Tensor, "layer token"] | None
    by_class: ClassScores | None = None
    explained: str | None = None
    rival: str | None = None

    def contrasting(self, relation: str | None = None, rival: str | None = None) -> "Explanation":
        """This explanation, for another relation or against one rival. The model is not run again.

        Args:
            relation: The relation to explain, by label or by name. By default the prediction.
            rival: The one to contrast it with. By default all others, weighted by their probabilities.
        """
        if self.by_class is None:
            raise RelrecallError(
                "This explanation holds its prediction's scores alone. Use probe.explain for others."
            )
        relations = list(self.probabilities)
        chosen = _place(self, self.prediction if relation is None else relation)
        against = None if rival is None else _place(self, rival)
        if chosen == against:
            raise RelrecallError("A relation cannot be its own rival. Choose another, or leave rival out.")
        mix = contrast_mix(self.by_class.logits[None], torch.tensor([chosen]))[0]
        if against is not None:
            mix = torch.eye(len(relations))[chosen] - torch.eye(len(relations))[against]
        head_scores = torch.tensordot(mix, self.by_class.head_scores, 1)
        return replace(
            self,
            explained=relations[chosen],
            rival=None if against is None else relations[against],
            contrast=float(head_scores.sum()),
            head_scores=head_scores,
            token_scores=torch.tensordot(mix, self.by_class.token_scores, 1),
        )

    @property
    def attention(self) -> Float[Tensor, "layer token"]:
        """[layer, token]: attention from the recall position, averaged over heads."""
        return self.pattern.mean(1)

    def top_heads(self, count: int = 10) -> pd.DataFrame:
        """The heads with the largest absolute HeadScore, and the tokens they attend to most.

        Args:
            count: How many heads to list.
        """
        rows = []
        layers = self.settings.get("attention_layers", range(len(self.head_scores)))
        places = self.head_scores.flatten().abs().argsort(descending=True).tolist()
        heads = [divmod(place, self.head_scores.shape[1]) for place in places]
        for layer, head in [pair for pair in heads if pair[0] in layers][:count]:
            weights = _by_letter(self, self.pattern[layer, head]).nan_to_num(0, 0, 0)
            most_attended = (weights[1:].argsort(descending=True)[:3] + 1).tolist()  # the first is the sink
            attends_to = ", ".join(f"{self.tokens[token]!r} {weights[token]:.0%}" for token in most_attended)
            rows.append((layer, head, float(self.head_scores[layer, head]), attends_to, float(weights[0])))
        return pd.DataFrame(rows, columns=["layer", "head", "head_score", "attends_to", "on_first_token"])

    def top_tokens(self) -> pd.DataFrame:
        """Each layer's highest-scoring token under each method."""
        table = pd.DataFrame({"layer": range(len(self.token_scores))})
        for method, by_token in scores_by_method(self).items():
            scores = _by_letter(self, by_token)
            table[f"{method}_token"] = [self.tokens[token] for token in scores.argmax(1).tolist()]
            table[method] = scores.amax(1).numpy()
        return table

    def top_tokens_overall(self, count: int = 10) -> pd.DataFrame:
        """The tokens with the largest absolute TokenScore over all layers, with the other methods' scores.

        Args:
            count: How many tokens to list.
        """
        table = pd.DataFrame({"position": range(len(self.tokens)), "token": self.tokens, "role": self.roles})
        table = table.assign(
            **{
                method: _by_letter(self, scores.sum(0)).numpy()
                for method, scores in scores_by_method(self).items()
            }
        )
        table = table[np.isfinite(table["token_score"])]
        return table.sort_values("token_score", key=abs, ascending=False).head(count).reset_index(drop=True)

    def summary(self) -> dict[str, Any]:
        names = ("prediction", "probabilities", "contrast", "tokens", "head_scores", "token_scores")
        return {name: getattr(self, name) for name in names}

    def tables(self) -> dict[str, pd.DataFrame]:
        layers, positions = np.indices(self.token_scores.shape).reshape(2, -1)
        cells = {
            "layer": layers,
            "position": positions,
            "token": [self.tokens[position] for position in positions],
            "role": [self.roles[position] for position in positions],
        }
        cells |= {method: scores.flatten().numpy() for method, scores in scores_by_method(self).items()}
        return {
            "token_scores": pd.DataFrame(cells),
            "head_scores": self.top_heads(self.head_scores.numel()),
            "top_tokens": self.top_tokens(),
            "top_tokens_overall": self.top_tokens_overall(len(self.tokens)),
        }

    def page(self) -> Page:
        ranked = sorted(self.probabilities, key=self.probabilities.__getitem__, reverse=True)
        best, second = (f"{self._name(name)!r} (p = {self.probabilities[name]:.2f})" for name in ranked[:2])
        example = self.example
        truth = f" The true relation is {self._name(example.relation)!r}." if example.relation else ""
        yield Lead(
            f"A probe on {describe_model(self.settings)} was asked which of {len(ranked)} relations holds between "
            f"{example.subject!r} and {example.object!r} in {example.text!r}. It answers {best}, ahead of {second}."
            f"{truth} That is the probe's reading of the model's states, not a word that the model wrote."
        )
        yield from on_blanks(self)
        yield Note(
            f"The scores below split the contrast of {_contrasted(self)}, which is {self.contrast:.2f}."
        )
        yield token_view(self)
        yield Table(
            self.top_tokens_overall(),
            caption=f"The tokens that matter most to {_contrasted(self)}, over all layers.",
        )
        yield _head_map(self)
        yield Heading("Top heads")
        yield Table(
            self.top_heads(8),
            caption=f"The heads that matter most to {_contrasted(self)}. "
            "Percentages are of a head's attention; on_first_token is what rests there.",
        )
        yield Table(
            self.top_tokens(),
            rows=len(self.token_scores),
            folded_under="Top token in each layer",
            caption=f"token_score is for {_contrasted(self)}.",
        )

    def __repr__(self) -> str:
        name, probability = self._name(self.prediction), self.probabilities[self.prediction]
        which = _contrasted(self) if self.explained else "it"
        return f"Explanation({self.example.text[:70]!r}: {name}, p = {probability:.2f}; for {which}: {evidence(self)})"

    def _name(self, relation: str) -> str:
        return name_of(relation, self.relation_names)


def scores_by_method(why: Explanation) -> dict[str, Float[Tensor, "layer token"]]:
    methods = {"token_score": why.token_scores, "gxa": why.gxa, "attention": why.attention}
    return {method: scores for method, scores in methods.items() if scores is not None}


def token_view(why: Explanation) -> TokenView:
    scores = {METHOD_TITLES[method]: scores for method, scores in scores_by_method(why).items()}
    is_before_object = Wording.of(why.settings).position == "before-object"
    contrasts = None
    if why.by_class is not None:
        names = [name_of(relation, why.relation_names) for relation in why.probabilities]
        chosen, rival = (
            _place(why, why.explained or why.prediction),
            _place(why, why.rival) if why.rival else None,
        )
        contrasts = Contrasts(
            names,
            why.by_class.logits.tolist(),
            why.by_class.token_scores,
            chosen,
            rival,
            why.by_class.head_scores,
            why.top_heads(why.head_scores.numel()).drop(columns="head_score"),
            _head_map(why),
            FOLLOWERS,
        )
    next_text = why.example.object if is_before_object else ""
    title = f"TokenScore: {_contrasted(why)}"
    return TokenView(
        why.tokens, why.roles, scores, next_text, title=title, notes=METHOD_NOTES, contrasts=contrasts
    )


def on_blanks(why: Explanation) -> Page:
    layout = Wording.of(why.settings).layout
    blank = f"{BLANK} is a blank in place of the object, or of a subject that comes before it."
    if layout == FILL_IN:
        yield Note(
            f"{blank} The model is shown the sentence with its blanks, and asked to fill them in. The sentence is "
            "then written out as its answer, up to the outlined token, where the probe reads."
        )
    elif "{masked}" in layout:
        yield Note(blank)


def evidence(why: Explanation) -> str:
    """The four tokens that speak most for the relation that is explained."""
    totals = _by_letter(why, why.token_scores.sum(0))
    return ", ".join(
        f"{why.tokens[token]!r} {totals[token]:+.2f}"
        for token in totals.argsort(descending=True)[:4].tolist()
    )


def _contrasted(why: Explanation) -> str:
    rival = why.rival and name_of(why.rival, why.relation_names)
    return contrast_name(name_of(why.explained or why.prediction, why.relation_names), rival)


def _head_map(why: Explanation) -> HeatMaps:
    return HeatMaps(
        [Map(why.head_scores.T)],
        title=f"HeadScore: {_contrasted(why)}",
        x_title="layer",
        y_title="head",
        unit="HeadScore (logits)",
        caption="Blue heads speak for the first relation, red ones against it.",
    )


def _place(why: Explanation, relation: str) -> int:
    labels = list(why.probabilities)
    for spellings in (labels, names := [name_of(label, why.relation_names) for label in labels]):
        if relation in spellings:
            return spellings.index(relation)
    raise RelrecallError(f"The probe has no relation {relation!r}. Choose from: {', '.join(names)}.")


def _by_letter(why: Explanation, scores: Float[Tensor, "*batch token"]) -> Float[Tensor, "*batch token"]:
    """As the token view shows them: a letter that spans several tokens has their sum, and the rest -inf."""
    is_rest = torch.tensor([place > 0 and not piece for place, piece in enumerate(why.tokens)])
    firsts = torch.arange(len(is_rest)).masked_fill(is_rest, 0).cummax(0).values
    return torch.zeros_like(scores).index_add(-1, firsts, scores).masked_fill(is_rest, -torch.inf)
