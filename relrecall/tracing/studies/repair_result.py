"""What `repair` returns, and its page."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from relrecall.plurals import counted
from relrecall.results.hybrids import head_map
from relrecall.results.intervals import titled_with_interval
from relrecall.results.phrases import describe_model, share_of
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Curves, Heading, HeatMaps, Lead, Table


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Repair(Result):
    """What each patched state does for a paraphrase.

    Attributes:
        layers: By kind of state and layer: the mean `gain` in the target's probability, its 95% interval
            from `low` to `high`, and the share of pairs in which the target is `restored` as the top answer.
        heads: The same for each head's `z`.
        pairs: Each pair, with the target's probability on both prompts, and the `first_layer` whose residual
            brings the answer back. `other_prompt`, the target's probability `p_other` there, and
            `other_first_layer` are its control's, if it has one.
        other_subject: The control: as `layers`, for the residual of a base prompt with another subject and another
            answer. The columns that begin with `own_` are for the subject's own residual on the same pairs, and
            `own_lead` is the paired difference in gain. None if no pair has a control.
    """

    layers: pd.DataFrame
    heads: pd.DataFrame
    pairs: pd.DataFrame
    other_subject: pd.DataFrame | None = None

    def summary(self) -> dict[str, Any]:
        return {"layers": self.layers, "heads": self.heads}

    def page(self) -> Page:
        layers = self.pairs["first_layer"].dropna()
        back = f", from layer {layers.median():g} in the median" if len(layers) else ""
        yield Lead(
            f"In {counted(len(self.pairs), 'pair')} of prompts, "
            f"{describe_model(self.settings)} gives the answer a mean "
            f"probability of {self.pairs['p_base'].mean():.3f} after the base prompt, "
            f"and {self.pairs['p_paraphrase'].mean():.3f} "
            "after its paraphrase. Copying the first's last residual into the second brings the answer back for "
            f"{share_of(len(layers), len(self.pairs))}{back}. {self._control}"
        )
        curves = [self.layers]
        if self.other_subject is not None:
            curves.append(self.other_subject.assign(kind="resid, from another subject"))
            if self.pairs["other_prompt"].hasnans:
                own = self.other_subject.set_index("layer").filter(like="own_")
                own = own.rename(columns=lambda name: name.removeprefix("own_")).reset_index()
                curves.append(own.assign(kind="resid, on the control's pairs"))
        title = "Patching the base prompt's last-token state into the paraphrase"
        yield Curves(
            pd.concat(curves, ignore_index=True),
            x="layer",
            y="gain",
            by="kind",
            title=title,
            y_title=titled_with_interval("gain in p(target)", self.layers),
            caption="Where a curve rises, that state holds what the paraphrase lacks.",
        )
        heads = head_map(self.heads, "gain")
        yield HeatMaps(
            [heads],
            title="Patching one head at a time",
            x_title="layer",
            y_title="head",
            unit="gain in p(target)",
            caption="The bluer a head, the more its output alone repairs the paraphrase.",
        )
        yield Heading("The first layer whose residual brings the answer back")
        yield Table(
            self.pairs.astype(dict.fromkeys(self.pairs.filter(like="first_layer"), "Int64")),
            rows=10,
            caption="The columns that begin with p are the target's probability after each prompt. The other prompt "
            "is the control, about another subject.",
        )

    def __repr__(self) -> str:
        best, layers = self.heads.loc[self.heads["gain"].idxmax()], self.pairs["first_layer"].dropna()
        back = (
            f"the answer is back from layer {layers.median():g} (median)"
            if len(layers)
            else "no answer comes back"
        )
        head = f"{int(best['layer'])}.{int(best['head'])}"
        return f"Repair({len(self.pairs)} pairs: {back}; best head {head} adds {best['gain']:.3f})"

    @property
    def _control(self) -> str:
        if self.other_subject is None:
            return (
                "That residual may hold the answer itself: no prompt with another subject was at hand to test whether "
                "the paraphrase only lacks the relation."
            )
        controlled = self.pairs.dropna(subset="other_prompt")
        return (
            "That residual may hold the answer itself, as the last layer's does. After another subject's prompt, the "
            f"answer's mean probability is {controlled['p_other'].mean():.3f}. That prompt's residual, at some layer, "
            f"brings the answer back for {share_of(controlled['other_first_layer'].count(), len(controlled))}."
        )
