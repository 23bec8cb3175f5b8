"""What `diagnose` returns, and its page."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from relrecall.plurals import counted
from relrecall.results.phrases import describe_framing, describe_model
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Bars, Heading, Lead, Table

LACKING, UNPOSED, OUTVOTED, UNCLEAR = CAUSES = (
    "subject lacks the attribute",
    "prompt fails to pose the relation",
    "extracted, then outvoted",
    "unclear",
)
MEANINGS = (
    "Prompts that work for other subjects do not bring the object near the top for this one.",
    "Another wording, or a few solved examples, brings the object out, and not for a made-up subject.",
    "The object leads in the logit lens at an earlier layer, and does not for a made-up subject. Later layers "
    "then prefer another token.",
    "The evidence fits none of those three, as when the object comes near the top and never leads. Or a made-up "
    "subject gives the same evidence.",
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Diagnosis(Result):
    """A cause for each fact that the model misses.

    Attributes:
        facts: One row per missed fact, with its `cause` and the `evidence` in words. The figures behind it: the
            object's final `rank`; its best `lens_rank` at an earlier layer, the `lens_layer`; if it leads there,
            whether it does at some layer for a made-up subject too (`lens_guessable`); its best `posed_rank` in
            prompts that other facts pose, and that `posed_prompt`; whether a made-up subject gets the object there
            too (`guessable`); and the share of other subjects that those prompts get right (`reliability`).
    """

    facts: pd.DataFrame

    @property
    def counts(self) -> pd.DataFrame:
        """How many `facts` have each `cause`."""
        return self.facts["cause"].value_counts().reindex(CAUSES, fill_value=0).rename("facts").reset_index()

    def summary(self) -> dict[str, Any]:
        return {"counts": self.counts, "facts": self.facts}

    def page(self) -> Page:
        yield Lead(
            f"{describe_model(self.settings)} was asked {counted(self.settings['asked'], 'fact')} "
            f"({describe_framing(self.settings)}), and misses {len(self.facts):,}. {self._causes}."
        )
        yield Bars(
            CAUSES,
            {"": self.counts["facts"]},
            title="Why the model misses these facts",
            y_title="facts",
            caption="Each missed fact gets one cause. It is a reading of the evidence below, and can be wrong.",
        )
        yield Heading("What each cause means")
        yield Table(self.counts.assign(meaning=MEANINGS))
        yield Heading("Each missed fact")
        yield Table(self.facts[["prompt", "object", "prediction", "cause", "evidence"]], rows=12)

    def __repr__(self) -> str:
        if len(self.facts) == 1:
            (fact,) = self.facts.itertuples()
            return f"Diagnosis({fact.prompt!r} misses {fact.object!r}: {fact.cause}. {fact.evidence})"
        return f"Diagnosis({len(self.facts)} missed facts. {self._causes})"

    @property
    def _causes(self) -> str:
        return "; ".join(f"{cause}: {count:,}" for cause, count in self.counts.to_numpy()).capitalize()
