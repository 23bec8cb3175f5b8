"""A scan's threshold, chosen on held-out sentences for a recall or for a rate of false readings."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.datasets.examples import Example
from relrecall.errors import RelrecallError, require_probability, warn
from relrecall.models.runner import Runner
from relrecall.plurals import counted
from relrecall.probing.activations.capture import capture_every_token
from relrecall.probing.activations.prompts import Prompter, Wording
from relrecall.probing.fitting.detector import Detector, sentence_keys
from relrecall.results.archive import register
from relrecall.results.phrases import describe_model
from relrecall.runs.progress import progress


@dataclass(frozen=True)
class Calibration:
    """`p_here` on held-out sentences: in the first row without look-ahead, in the second with it."""

    model: str
    sentences: int
    before_objects: Float[Tensor, "2 object"]
    elsewhere: Float[Tensor, "2 token"]

    def threshold(
        self, recall: float | None, false_readings: float | None, look_ahead: bool
    ) -> tuple[float, dict[str, Any]]:
        """The threshold for the one share that is asked for; and as settings, what it does on these sentences."""
        objects, others = (part[int(look_ahead)].numpy() for part in (self.before_objects, self.elsewhere))
        if recall is not None and false_readings is None:
            require_probability(recall=recall)
            asked = {"recall": recall}
            threshold = np.sort(objects)[_rank(1 - recall, len(objects), asked, "object") - 1]
        elif false_readings is not None and recall is None:
            require_probability(false_readings=false_readings)
            asked = {"false_readings": false_readings}
            unread = np.sort(others)[-_rank(false_readings, len(others), asked, "other token")]
            if unread >= 1:
                raise RelrecallError(
                    "No threshold gives so few false readings on these sentences. Allow more."
                )
            threshold = np.nextafter(unread, np.float32(1))
        else:
            raise RelrecallError("One threshold cannot set both. Give either recall or false_readings.")
        held_out = {
            "model": self.model,
            "sentences": self.sentences,
            "objects": len(objects),
            "objects_read": int((objects >= threshold).sum()),
            "objects_read_without_look_ahead": int((self.before_objects[0].numpy() >= threshold).sum()),
            "other_tokens": len(others),
            "other_tokens_read": int((others >= threshold).sum()),
        }
        return float(threshold), asked | {"held_out": held_out}


register(Calibration)


def calibrate(
    runner: Runner, detector: Detector, examples: Sequence[Example], wording: Wording
) -> Calibration:
    positions = _held_out_positions(Prompter(runner.tokenizer, wording), detector, examples)
    texts, scores, is_before_object = sorted(positions, key=len), [], []
    captured = progress(capture_every_token(runner, texts, ["z"]), "Calibrating", len(texts))
    for text, factors in zip(texts, captured, strict=True):
        z = factors["z"].flatten(1).cpu()
        scores.append(torch.stack([detector.probabilities(z, look_ahead) for look_ahead in (False, True)]))
        is_before_object += [place in positions[text] for place in range(len(text))]
    joined, chosen = torch.cat(scores, dim=1), torch.tensor(is_before_object)
    return Calibration(describe_model(runner.settings), len(texts), joined[:, chosen], joined[:, ~chosen])


def _held_out_positions(
    prompter: Prompter, detector: Detector, examples: Sequence[Example]
) -> dict[tuple[int, ...], set[int]]:
    """By each distinct sentence's tokens, the places after which an object begins."""
    if not detector.fitted_on:
        raise RelrecallError(
            "This probe was saved without a record of its sentences, so none is known to be held out. Fit it again."
        )
    positions, seen, fitted_on = defaultdict(set), set(), set(detector.fitted_on)
    for example in examples:
        text, prompt = prompter.whole(example), prompter.prompt(example)
        positions[text].add(len(prompt.token_ids) - 1)
        if fitted_on.intersection(sentence_keys(text, prompt)):
            seen.add(text)
    if len(seen) == len(positions):
        raise RelrecallError("The probe was fitted on all of these sentences. Calibrate it on others.")
    if seen:
        warn(
            f"Left out {counted(len(seen), 'sentence')} that the probe was fitted on, at least up to the object."
        )
    return {text: places for text, places in positions.items() if text not in seen}


def _rank(share: float, count: int, asked: dict[str, float], noun: str) -> int:
    """A new score falls beyond the k-th of `count` others with probability k / (count + 1): at most `share`."""
    if rank := min(count, math.floor(share * (count + 1) + 1e-9)):
        return rank
    ((name, value),) = asked.items()
    if not share:
        raise RelrecallError(f"No sample can promise {name}={value}. Ask for a share between 0 and 1.")
    raise RelrecallError(
        f"{name}={value} needs {counted(math.ceil(1 / share - 1 - 1e-9), noun)} in the held-out sentences, "
        f"which have {count:,}. Calibrate on more sentences, or ask for less."
    )
