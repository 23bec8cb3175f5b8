"""The keys and values of an opening, so that it runs once for all that follow it."""

from collections.abc import Sequence
from itertools import takewhile

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from relrecall.network.runner import Runner
from relrecall.network.running.passes import Pass, Past, Patch, Path, Resume, Shortcuts
from relrecall.network.running.places import Place


class Prefix:
    """What some paths open with, up to `most_tokens`. It is empty if the model cannot reuse one.

    Attributes:
        length: Its number of tokens.
        states: What was to be recorded of it.
    """

    def __init__(
        self, runner: Runner, paths: Sequence[Path], most_tokens: int, record: Sequence[Place] = ()
    ) -> None:
        self._runner = runner
        self._past: Past | None = None
        self.states: dict[Place, Tensor] = {}
        columns = zip(*(zip(path.ids, runner.edited(path), strict=True) for path in paths), strict=False)
        shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)][
            :most_tokens
        ]
        self.length = len(shared) if runner.can_reuse_prefix(max(len(path.ids) for path in paths)) else 0
        if self.length:
            ids, edited = zip(*shared, strict=True)
            self._past = Past()
            with torch.inference_mode(False):  # derivatives may be taken through what follows
                self.states = runner.run(
                    Pass([ids], (), record, shortcuts=Shortcuts(self._past), edited=[edited])
                ).states
            self._past.freeze()

    def followed_by(
        self,
        paths: Sequence[Path],
        patches: Sequence[Patch] = (),
        record: Sequence[Place] = (),
        resume: Resume | None = None,
    ) -> Pass:
        """The pass over the rest of each path, padded on the right."""
        rests = [torch.tensor([path.ids, self._runner.edited(path)]).T[self.length :] for path in paths]
        ids, edited = pad_sequence(rests, batch_first=True).unbind(2)
        return Pass(ids, patches, record, shortcuts=Shortcuts(self._past, resume=resume), edited=edited)
