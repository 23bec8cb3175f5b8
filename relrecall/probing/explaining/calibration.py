"""A scan's threshold, chosen on held-out sentences for a recall or for a rate of false readings."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.datasets.examples import Example
from relrecall.errors import RelrecallError, require_probability
from relrecall.network.runner import Runner
from relrecall.options.probing import SCAN_RECALL
from relrecall.plurals import counted
from relrecall.probing.activations.capture import capture_every_token
from relrecall.probing.activations.holding_out import hold_out
from relrecall.probing.activations.prompts import Prompter, Wording
from relrecall.probing.activations.recall import Recall, distinct_rows, wording_of
from relrecall.probing.fitting.detector import Detector, fit_detector, sentence_keys, some_of_each_class
from relrecall.results.archive import register
from relrecall.results.phrases import describe_model
from relrecall.runs.progress import progress

HELD_OUT_ONE_IN = 3
Places = dict[
    tuple[int, ...], set[int]
]  # by each distinct sentence's tokens, those after which an object begins


@dataclass(frozen=True)
class Calibration:
    """`p_here` on held-out sentences: in the first row without look-ahead, in the second with it."""

    model: str
    sentences: int
    before_objects: Float[Tensor, "2 object"]
    elsewhere: Float[Tensor, "2 token"]

    def threshold(self, aim: str, value: float, look_ahead: bool) -> float:
        """The threshold that gives this value of "recall" or of "false_readings"."""
        objects, others = (part[int(look_ahead)].numpy() for part in (self.before_objects, self.elsewhere))
        if aim == "recall":
            return float(np.sort(objects)[_rank(1 - value, len(objects), {aim: value}, "object") - 1])
        unread = np.sort(others)[-_rank(value, len(others), {aim: value}, "other token")]
        if unread >= 1:
            raise RelrecallError("No threshold gives so few false readings on these sentences. Allow more.")
        return float(np.nextafter(unread, np.float32(1)))

    def reached(self, threshold: float, last_threshold: float, look_ahead: bool) -> dict[str, Any]:
        """What the thresholds do on these sentences."""
        objects, others = self.before_objects[int(look_ahead)], self.elsewhere[int(look_ahead)]
        return {
            "model": self.model,
            "sentences": self.sentences,
            "objects": len(objects),
            "objects_read": int((objects >= threshold).sum()),
            "objects_read_without_look_ahead": int((self.before_objects[0] >= last_threshold).sum()),
            "other_tokens": len(others),
            "other_tokens_read": int((others >= threshold).sum()),
        }


register(Calibration)


class Thresholds(NamedTuple):
    """A text's last token has none to look ahead to, so it has a threshold of its own."""

    threshold: float
    last_threshold: float
    look_ahead: bool
    record: dict[str, Any]  # what was asked for, and what that reaches on the held-out sentences


def choose_thresholds(
    calibration: Calibration | None,
    recall: float | None,
    false_readings: float | None,
    threshold: float | None,
    look_ahead: bool,
) -> Thresholds:
    aims = {"recall": recall, "false_readings": false_readings, "threshold": threshold}
    asked = {aim: value for aim, value in aims.items() if value is not None} or {"recall": SCAN_RECALL}
    if len(asked) > 1:
        raise RelrecallError(
            "Each of recall, false_readings and threshold sets the threshold. Give only one."
        )
    require_probability(**asked)
    ((aim, value),) = asked.items()
    if calibration is None:
        if aim == "threshold":
            return Thresholds(value, value, look_ahead, {})
        raise RelrecallError(
            "This probe has no held-out sentences to choose its threshold on. Give some, with "
            "probe.calibrated(held_out), or in the command, --data beside --load; or choose a threshold= yourself."
        )
    usual, last = (
        value if aim == "threshold" else calibration.threshold(aim, value, ahead)
        for ahead in (look_ahead, False)
    )
    return Thresholds(
        usual, last, look_ahead, asked | {"held_out": calibration.reached(usual, last, look_ahead)}
    )


def fit_calibrated_detector(
    runner: Runner, recall: Recall, labels: np.ndarray, seed: int, held_out: Sequence[Example] | None
) -> tuple[Detector, Calibration | None]:
    """Without `held_out`, a part of `recall` is held out. There is no calibration if it has none to spare."""
    rows, wording = distinct_rows(recall), wording_of(recall)
    if held_out is not None:
        detector = fit_detector(runner, recall, rows, labels, seed)
        return detector, calibrate(runner, detector, held_out, wording)
    fitting, unseen = hold_out(recall.examples, rows, HELD_OUT_ONE_IN)
    if not unseen:  # each relation has one fact, so its sentences stand for themselves
        unseen = rows[1::HELD_OUT_ONE_IN]
        fitting = sorted(set(rows) - set(unseen))
    detector = fit_detector(runner, recall, fitting, labels, seed)
    drawn = some_of_each_class(np.random.default_rng(seed).permutation(np.array(unseen, int)), labels)
    places = _unseen_places(
        Prompter(runner.tokenizer, wording), detector, [recall.examples[row] for row in drawn]
    )
    return detector, _scores_at(runner, detector, places) if places else None


def calibrate(
    runner: Runner, detector: Detector, examples: Sequence[Example], wording: Wording
) -> Calibration:
    if not detector.fitted_on:
        raise RelrecallError(
            "This probe has no record of its sentences, so none is known to be held out. Fit it again."
        )
    if not (places := _unseen_places(Prompter(runner.tokenizer, wording), detector, examples)):
        raise RelrecallError("The probe was fitted on all of these sentences. Calibrate it on others.")
    return _scores_at(runner, detector, places)


def _scores_at(runner: Runner, detector: Detector, places: Places) -> Calibration:
    texts, scores, is_before_object = sorted(places, key=len), [], []
    captured = progress(capture_every_token(runner, texts, ["z"]), "Calibrating", len(texts))
    for text, factors in zip(texts, captured, strict=True):
        # A BOS is no token of the text, and would lower the rate of false readings.
        first = min(runner.tokenizer.bos_length(text), *places[text])
        z = factors["z"][first:].flatten(1).cpu()
        scores.append(torch.stack([detector.probabilities(z, look_ahead) for look_ahead in (False, True)]))
        is_before_object += [place in places[text] for place in range(first, len(text))]
    joined, chosen = torch.cat(scores, dim=1), torch.tensor(is_before_object)
    return Calibration(describe_model(runner.settings), len(texts), joined[:, chosen], joined[:, ~chosen])


def _unseen_places(prompter: Prompter, detector: Detector, examples: Sequence[Example]) -> Places:
    """Without the sentences that the detector was fitted on, at least up to the object."""
    places, seen, fitted_on = defaultdict(set), set(), set(detector.fitted_on)
    for example in examples:
        text, prompt = prompter.whole(example), prompter.prompt(example)
        places[text].add(len(prompt.token_ids) - 1)
        if fitted_on.intersection(sentence_keys(text, prompt)):
            seen.add(text)
    return {text: own for text, own in places.items() if text not in seen}


def _rank(share: float, count: int, asked: dict[str, float], noun: str) -> int:
    """A new score falls beyond the k-th of `count` others with probability k / (count + 1): at most `share`."""
    if rank := min(count, math.floor(share * (count + 1) + 1e-9)):
        return rank
    ((name, value),) = asked.items()
    if not share:
        raise RelrecallError(f"No sample can promise {name}={value}. Ask for a share between 0 and 1.")
    raise RelrecallError(
        f"{name}={value} needs {counted(math.ceil(1 / share - 1 - 1e-9), noun)} in the held-out sentences, "
        f"which have {count:,}. Fit or calibrate on more sentences, or ask for less."
    )
