"""The commands that fit one probe, or load one, and apply it."""

from dataclasses import dataclass
from typing import Any, ClassVar

import relrecall as rr
from relrecall.cli.command import Results, load_probe
from relrecall.cli.probing import ExamplesAnalysis
from relrecall.errors import RelrecallError
from relrecall.options import REQUIRED, option
from relrecall.options.general import ExampleOptions
from relrecall.options.probing import (
    AblationOptions,
    BlockingOptions,
    FittingOptions,
    HeadComparisonOptions,
    PredictionOptions,
    ProbeOptions,
    ScanOptions,
)
from relrecall.runs.files import require_no_overwrite, require_writable


@dataclass(kw_only=True)
class Fitting(ExamplesAnalysis):
    takes: ClassVar[tuple[type, ...]] = (ProbeOptions, FittingOptions)

    def fit(self, recall: "rr.Recall | None" = None) -> "rr.Probe":
        return rr.fit_probe(
            recall or self.extract([self.feature]), **self.given(ProbeOptions, FittingOptions)
        )


@dataclass(kw_only=True)
class Fit(Fitting, name="fit"):
    """Fit a probe on all the data, and save it."""

    save: str = option(REQUIRED, "Write the probe to this file.", metavar="FILE", heading="Output")

    def run(self) -> Results:
        from relrecall.results.archive import archive_path
        from relrecall.results.overwriting import require_same_kind

        require_no_overwrite([archive_path(self.save)], self.inputs())
        require_writable(archive_path(self.save).parent)
        if not self.overwrite:
            require_same_kind(archive_path(self.save), rr.Probe)
        probe = self.fit()
        probe.save(self.save, overwrite=self.overwrite)
        return {"Probe": probe}


@dataclass(kw_only=True)
class Applying(Fitting):
    load: str | None = option(
        None,
        "Use this saved probe. --data is then what it is applied to.",
        metavar="FILE",
        heading="The probe",
    )

    def saved_probe(self, path: str) -> "tuple[rr.Probe, rr.Model]":
        probe = load_probe(path)
        for name, value in (self.given(ProbeOptions) | self.wording()).items():
            if value != probe.settings.get(name):
                raise RelrecallError(
                    f"The saved probe has {name}={probe.settings.get(name)!r}. Leave that flag out, or fit another."
                )
        model = self.model_of(probe)
        return probe.with_model(model), model


@dataclass(kw_only=True)
class OnSentences(Applying):
    input: str | None = option(None, "Apply the probe to every sentence of this file.", metavar="FILE")

    def the_probe(self) -> "rr.Probe":
        return self.saved_probe(self.load)[0] if self.load else self.fit()

    def predict(self, flags_to_give: str, **options: Any) -> "rr.Predictions":
        sentences = self._sentences(flags_to_give)
        return self.the_probe().predict(sentences, **self.running_options(), **options)

    def _sentences(self, flags_to_give: str) -> "rr.Examples":
        if self.load and self.input and self.data:
            raise RelrecallError("With --load, give --data or --input, not both.")
        if self.load and (self.input or self.data):
            return self.load_examples(self.input or self.data)
        if self.input:  # the flags that choose rows are for what the probe is fitted on
            return rr.load_examples(self.input, **self.reading_options(), **self.given(ExampleOptions))
        raise RelrecallError(f"There is nothing to apply the probe to. Give {flags_to_give}.")

    def printed_table(self, result: "rr.Explanation | rr.Predictions") -> object:
        return result.top_heads(5) if isinstance(result, rr.Explanation) else result.predictions


@dataclass(kw_only=True)
class Explain(OnSentences, name="explain"):
    """HeadScore and TokenScore for a sentence, or for a file."""

    text: str | None = option(None, "The sentence.")
    subject: str | None = option(None, "Its subject, as it stands in the text.")
    object: str | None = option(None, "Its object, likewise.")

    def run(self) -> Results:
        sentence = {name: self.flags[name] for name in ("text", "subject", "object") if name in self.flags}
        if not sentence:
            return {
                "Explanations": self.predict(
                    "--text with --subject and --object, or --input FILE", explain=True
                )
            }
        if len(sentence) < 3 or self.input:
            raise RelrecallError("Give --text, --subject and --object together, or else --input FILE.")
        return {"Explanation": self.the_probe().explain(**sentence)}


@dataclass(kw_only=True)
class Predict(OnSentences, name="predict"):
    """Apply a probe to a file."""

    takes = (PredictionOptions,)

    def run(self) -> Results:
        return {"Predictions": self.predict("--input FILE", **self.given(PredictionOptions))}


@dataclass(kw_only=True)
class Scan(Applying, name="scan"):
    """Read a probe at every token of a text. By default it is fitted on the plain layout."""

    takes = (ScanOptions,)

    text: str = option(REQUIRED, "The text to scan. With --load, any --data calibrates the threshold anew.")

    def wording(self) -> dict[str, Any]:
        return super().wording() if self.load else {"layout": "plain"} | super().wording()

    def run(self) -> Results:
        probe = self.saved_probe(self.load)[0] if self.load else self.fit()
        if self.load and self.data:
            probe = probe.calibrated(self.load_examples(self.data, **vars(probe.wording)))
        return {"Scan": probe.scan(self.text, **self.given(ScanOptions))}

    def printed_table(self, result: "rr.Scan") -> object:
        return result.top()


@dataclass(kw_only=True)
class Testing(Applying):
    """Its --seed also seeds any probe that is fitted."""

    def probe_and_unseen(self) -> "tuple[rr.Probe, rr.Recall]":
        """A saved probe and the data; or a probe fitted on half of each relation, and the other half."""
        if self.load:
            if not self.data:
                raise RelrecallError(
                    "There is nothing to test the probe on. Give --data, with sentences it has not seen."
                )
            probe, model = self.saved_probe(self.load)
            return probe, self.extract([probe.feature, "att_h"], model, **vars(probe.wording))
        fitting, unseen = self.extract([self.feature, "att_h"]).halves()
        return self.fit(fitting), unseen


@dataclass(kw_only=True)
class Ablate(Testing, name="ablate"):
    """Mean-ablate the probe's top heads, or your own, and watch the object."""

    takes = (AblationOptions,)
    prints = "curves"

    def run(self) -> Results:
        return {
            "Head ablation": rr.ablate_heads(
                *self.probe_and_unseen(), client=self.client, **self.given(*self.takes)
            )
        }


@dataclass(kw_only=True)
class Faithfulness(Testing, name="faithfulness"):
    """Block each attribution's top tokens, and watch the probe."""

    takes = (BlockingOptions,)
    prints = "lead"

    def run(self) -> Results:
        return {"Faithfulness": rr.faithfulness(*self.probe_and_unseen(), **self.given(*self.takes))}


@dataclass(kw_only=True)
class ProbeAgainstModel(Testing, name="probe-against-model"):
    """HeadScore beside each head's direct effect and restoration effect."""

    takes = (HeadComparisonOptions,)
    prints = "correlations"

    def run(self) -> Results:
        options = self.given(*self.takes) | self.running_options()
        return {"Probe against model": rr.probe_against_model(*self.probe_and_unseen(), **options)}
