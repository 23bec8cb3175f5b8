"""A probe read at every token of a text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import pandas as pd
import torch

from relrecall.datasets.relation_names import name_of
from relrecall.errors import RelrecallError
from relrecall.network.runner import Runner
from relrecall.network.running.passes import Path
from relrecall.network.running.tokenizer import Bos
from relrecall.plurals import counted
from relrecall.probing.activations.capture import capture_every_token
from relrecall.probing.activations.store import ExampleFactors
from relrecall.probing.explaining.calibration import Thresholds
from relrecall.probing.fitting.classifier import Classifier
from relrecall.probing.fitting.detector import Detector
from relrecall.questions.engine import generation
from relrecall.questions.framing import Framing, clean_prompt
from relrecall.results.phrases import describe_model, share_of
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Heading, HeatMaps, Lead, Map, Note, Table, TokenView

SHOWN_RELATIONS = 12
SHOWN_TOKENS = 48
P_OBJECT, P_RELATION, P_BOTH = (
    "P(object next)",
    "P(relation | object next)",
    "P(object next, of this relation)",
)


class ScanKeywords(TypedDict, total=False):
    generate: int
    recall: float | None
    false_readings: float | None
    threshold: float | None
    look_ahead: bool


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scan(Result):
    """Where in a text an object is about to be recalled, and of which relation.

    Attributes:
        text: The text, with any that the model generated.
        readings: One row per token: `p_here`, the probability that an object comes next; the likeliest
            `relation`, with its `probability` given that one does; the `reading`, which is that relation where `p_here`
            reaches the threshold, and missing elsewhere; and whether the token was `generated`.
        probabilities: [token, relation]: the probe's probabilities, given that an object comes next.
        relation_names: A readable name for each relation that has one.
    """

    text: str
    readings: pd.DataFrame
    probabilities: pd.DataFrame
    relation_names: dict[str, str]

    def top(self, count: int = 5) -> pd.DataFrame:
        """The readings with the highest `p_here`, each with the text that follows.

        Args:
            count: How many to list.
        """
        best, tokens = self.readings.nlargest(count, "p_here"), list(self.readings["token"])
        return best.assign(
            followed_by=["".join(tokens[position + 1 : position + 5]) for position in best["position"]]
        )

    @property
    def recall(self) -> float:
        """The share of the held-out sentences' objects that its threshold finds; NaN if the probe has none."""
        held_out = self.settings.get("held_out")
        return held_out["objects_read"] / held_out["objects"] if held_out else np.nan

    def summary(self) -> dict[str, Any]:
        return {"text": self.text, "recall": self.recall, "readings": self.readings}

    def tables(self) -> dict[str, pd.DataFrame]:
        tokens = pd.MultiIndex.from_frame(self.readings[["position", "token"]])
        return {"readings": self.readings, "probabilities": self.probabilities.set_axis(tokens)}

    def page(self) -> Page:
        readings, found = self.readings, self.readings["reading"].notna()
        yield Lead(
            f"A probe on {describe_model(self.settings)} was read at {counted(len(readings), 'token')}. "
            f"At {found.sum()} of them, {P_OBJECT}, its probability that an object comes next, reaches "
            f"its threshold, which is {self.settings['threshold']:.3g} before the last token. Each such token "
            "gets a reading: the likeliest relation."
        )
        yield Note(self._on_the_threshold())
        # The view adds up the tokens that share a letter, but an object can follow only the last of them.
        ends_letter = readings["token"].shift(-1) != ""
        yield TokenView(
            list(readings["token"]),
            np.where(readings["generated"], "generated", "text").tolist(),
            {P_OBJECT: torch.tensor(readings["p_here"].where(ends_letter, 0).to_numpy())[None]},
            title=f"A probe's [relation], after each token where {P_OBJECT} reaches {self.settings['threshold']:.3g}",
            labels=[
                self._name(name) if is_found else ""
                for name, is_found in zip(readings["relation"], found & ends_letter, strict=True)
            ],
            limit=1,
            caption="The darker a token, the likelier that an object follows it. A label names the relation.",
        )
        joint = self.probabilities.mul(readings["p_here"], axis=0)
        tokens = readings.nlargest(SHOWN_TOKENS, "p_here").index.sort_values()
        relations = joint.max().nlargest(SHOWN_RELATIONS).index
        yield HeatMaps(
            [
                Map(
                    joint.loc[tokens, relations],
                    rows=list(readings["token"][tokens]),
                    columns=list(map(self._name, relations)),
                )
            ],
            title="Which relation is recalled at which token",
            x_title="relation",
            y_title="token" if len(tokens) == len(readings) else f"token (the {len(tokens)} likeliest)",
            unit=P_BOTH,
            signed=False,
            limit=1,
            caption=f"A cell is a product: {P_OBJECT} after that token, times {P_RELATION}.",
        )
        yield Heading("The likeliest places")
        top = self.top().drop(columns=["reading", "generated"])
        yield Table(
            top.assign(relation=top["relation"].map(self._name)).rename(
                columns={"p_here": P_OBJECT, "probability": P_RELATION}
            ),
            caption=f"{P_RELATION} assumes that an object follows, so it can be high where none does. "
            "In the saved table, the two are p_here and probability.",
        )

    def __repr__(self) -> str:
        (best,) = self.top(1).itertuples()
        reached = (
            ""
            if np.isnan(self.recall)
            else f", at a threshold that finds {self.recall:.0%} of held-out objects"
        )
        return (
            f"Scan({self.text[:60]!r}: {counted(self.readings['reading'].count(), 'reading')}{reached}; "
            f"the likeliest place is {best.token!r}, p_here = {best.p_here:.2f}, for {self._name(best.relation)})"
        )

    def _on_the_threshold(self) -> str:
        settings = self.settings
        if not (held_out := settings.get("held_out")):
            return "This threshold was not calibrated, so how many objects it misses is not known."
        aim = "was given, and tried"
        if "recall" in settings:
            aim = f"was chosen to find {100 * settings['recall']:g}% of objects,"
        if "false_readings" in settings:
            aim = f"was chosen to read {100 * settings['false_readings']:g}% of the tokens that no object follows,"
        at_the_end = (
            f" The last token has none to look ahead to. Its threshold is {settings['last_threshold']:.3g}, which "
            f"finds {share_of(held_out['objects_read_without_look_ahead'], held_out['objects'])} without look-ahead."
        )
        return (
            f"The threshold {aim} on {counted(held_out['sentences'], 'held-out sentence')} that "
            f"{held_out['model']} read. There it finds {share_of(held_out['objects_read'], held_out['objects'])} "
            "of the objects, whatever relation it names, and gives a reading to "
            f"{share_of(held_out['other_tokens_read'], held_out['other_tokens'])} of the other tokens. "
            f"On text unlike those sentences, both shares may differ.{at_the_end * settings['look_ahead']}"
        )

    def _name(self, relation: str) -> str:
        return name_of(relation, self.relation_names)


def scan_texts(
    classifier: Classifier,
    detector: Detector,
    texts: Sequence[str],
    relations: Sequence[str],
    relation_names: dict[str, str],
    settings: dict[str, Any],
    *,
    bos: Bos,
    generate: int,
    thresholds: Thresholds,
) -> list[Scan]:
    """Return each text's scan. `settings` are the probe's."""
    threshold, last_threshold, look_ahead, record = thresholds
    chosen = {"threshold": threshold, "last_threshold": last_threshold, "look_ahead": look_ahead}
    settings = settings | record | {"generate": generate} | chosen
    projection, runner = classifier.projection, classifier.projection.runner
    given = list(map(clean_prompt, texts))
    wholes = _continued(runner, given, generate, bos)
    encodings = [runner.tokenizer.encode(text, [(0, len(text))], bos) for text in wholes]
    for encoding in encodings:
        runner.tokenizer.require_fit(len(encoding.ids), encoding.text)
    runner.warn_of_idle_edits([Path(encoding.ids) for encoding in encodings])
    captured = capture_every_token(
        runner, [encoding.ids for encoding in encodings], {"z", *projection.factors}
    )

    scans = []
    for prompt, encoding, factors in zip(given, encodings, captured, strict=True):
        probabilities = (
            classifier.logits(ExampleFactors(factors, projection.factors, runner.device))
            .softmax(1)
            .cpu()
            .numpy()
        )
        readings = pd.DataFrame(
            {
                "position": range(len(encoding.ids)),
                "token": runner.tokenizer.pieces(encoding),
                "p_here": detector.probabilities(factors["z"].flatten(1).cpu(), look_ahead).numpy(),
                "relation": [relations[label] for label in probabilities.argmax(1)],
                "probability": probabilities.max(1),
            }
        )
        least = np.full(len(readings), threshold, np.float32)
        least[-1] = last_threshold
        least[: runner.tokenizer.bos_length(encoding.ids)] = np.inf  # nothing has been read yet
        readings["reading"] = readings["relation"].where(readings["p_here"] >= least)
        readings["generated"] = [end > len(prompt) for _, end in encoding.offsets]
        scans.append(
            Scan(
                settings=settings,
                text=encoding.text,
                readings=readings,
                probabilities=pd.DataFrame(probabilities, columns=list(relations)),
                relation_names=relation_names,
            )
        )
    return scans


def _continued(runner: Runner, texts: list[str], n_tokens: int, bos: Bos) -> list[str]:
    if not all(texts):
        raise RelrecallError("A text is empty. Give some words to scan.")
    if not n_tokens:
        return texts
    paths = [Framing(bos).verbatim(runner, text).path() for text in texts]
    return [
        text + more for text, more in zip(texts, generation.generate(runner, paths, n_tokens), strict=True)
    ]
