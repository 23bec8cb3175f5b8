"""The commands that fit one probe, or load one, and apply it."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import relrecall as rr
from relrecall.cli.command import Results, flag, given, input_file, required, switch
from relrecall.cli.probing import FEATURE_HELP, ExamplesAnalysis, WithMethod
from relrecall.errors import RelrecallError
from relrecall.runs.files import require_no_overwrite, require_writable


@dataclass(kw_only=True)
class Fitting(WithMethod, ExamplesAnalysis):
    feature: str | None = flag(FEATURE_HELP)
    seed: int | None = flag("random seed (default: 42 for the probe, 0 for interventions)", metavar="N")

    def method(self) -> dict[str, Any]:
        return super().method() | given(feature=self.feature)

    def fit(self, recall: "rr.Recall | None" = None) -> "rr.Probe":
        recall = recall or self.extract([self.feature or "att_h"])
        return rr.fit_probe(recall, **self.method(), **given(seed=self.seed))


@dataclass(kw_only=True)
class Fit(Fitting, name="fit"):
    """Fit a probe on all the data, and save it."""

    save: str = required("write the probe to this file", metavar="FILE")

    def run(self) -> Results:
        from relrecall.results.archive import archive_path

        require_no_overwrite([archive_path(self.save)], self.inputs())
        require_writable(archive_path(self.save).parent)
        probe = self.fit()
        probe.save(self.save)
        return {"Probe": probe}


@dataclass(kw_only=True)
class Applying(Fitting):
    load: str | None = input_file("use this saved probe; --data is then what it is applied to")

    def saved_probe(self, path: str) -> "tuple[rr.Probe, rr.Model]":
        probe = rr.load(path)
        if not isinstance(probe, rr.Probe):
            raise RelrecallError(f"{path} holds a {type(probe).__name__}. Save a probe with `relrecall fit`.")
        for name, value in (self.method() | self.wording()).items():
            if value != probe.settings.get(name):
                raise RelrecallError(
                    f"The saved probe has {name}={probe.settings.get(name)!r}. Leave that flag out, or fit another."
                )
        model = self.model_of(probe)
        return probe.with_model(model), model


@dataclass(kw_only=True)
class OnSentences(Applying):
    input: str | None = input_file("apply the probe to every sentence of this file")

    def the_probe(self) -> "rr.Probe":
        return self.saved_probe(self.load)[0] if self.load else self.fit()

    def predict(self, flags_to_give: str, **options: Any) -> "rr.Predictions":
        sentences = self._sentences(flags_to_give)
        return self.the_probe().predict(sentences, cache=not self.no_cache, client=self.client, **options)

    def _sentences(self, flags_to_give: str) -> "rr.Examples":
        if self.load and self.input and self.data:
            raise RelrecallError("With --load, give --data or --input, not both.")
        if self.load and (self.input or self.data):
            return self.load_examples(self.input or self.data)
        if self.input:  # the flags that choose rows are for what the probe is fitted on
            return rr.load_examples(self.input, **self.reading_options())
        raise RelrecallError(f"There is nothing to apply the probe to. Give {flags_to_give}.")

    def printed_table(self, result: "rr.Explanation | rr.Predictions") -> object:
        return result.top_heads(5) if isinstance(result, rr.Explanation) else result.predictions


@dataclass(kw_only=True)
class Explain(OnSentences, name="explain"):
    """HeadScore and TokenScore for a sentence, or for a file."""

    text: str | None = flag("the sentence")
    subject: str | None = flag("the subject, as it stands in the text")
    object: str | None = flag("the object, as it stands in the text")

    def run(self) -> Results:
        sentence = given(text=self.text, subject=self.subject, object=self.object)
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

    abstain: float | None = flag("answer 'none of these' below this probability", metavar="P")

    def run(self) -> Results:
        return {"Predictions": self.predict("--input FILE", abstain=self.abstain)}


@dataclass(kw_only=True)
class Scan(Applying, name="scan"):
    """Read a probe at every token of a text."""

    text: str = required("the text to scan")
    generate: int = flag("let the model first add up to N tokens", 0, metavar="N")
    threshold: float = flag("below this probability, the reading is 'none here'", 0.5, metavar="P")
    no_look_ahead: bool = switch("judge each token by what the model has seen so far")

    def wording(self) -> dict[str, Any]:
        return {"layout": "plain"} | super().wording()

    def method(self) -> dict[str, Any]:
        return super().method() if self.load else {"probe": "adam-scaled"} | super().method()

    def run(self) -> Results:
        probe = self.saved_probe(self.load)[0] if self.load else self.fit()
        options: dict[str, Any] = {"generate": self.generate, "threshold": self.threshold}
        return {"Scan": probe.scan(self.text, look_ahead=not self.no_look_ahead, **options)}

    def printed_table(self, result: "rr.Scan") -> object:
        return result.top()


@dataclass(kw_only=True)
class Testing(Applying):
    def probe_and_unseen(self) -> "tuple[rr.Probe, rr.Recall]":
        """A saved probe and the data; or a probe fitted on half of each relation, and the other half."""
        from relrecall.probing.activations.prompts import Wording
        from relrecall.probing.activations.recall import distinct_rows

        if self.load:
            if not self.data:
                raise RelrecallError(
                    "There is nothing to test the probe on. Give --data, with sentences it has not seen."
                )
            probe, model = self.saved_probe(self.load)
            wording = vars(Wording.of(probe.settings))
            return probe, self.extract([probe.settings["feature"], "att_h"], model, **wording)
        recall = self.extract([self.feature or "att_h", "att_h"])
        by_relation = defaultdict(list)
        for row in distinct_rows(recall):  # a repeated prompt must not land in both halves
            by_relation[recall.examples[row].relation].append(row)
        even_rows = [row for rows in by_relation.values() for row in rows[0::2]]
        odd_rows = [row for rows in by_relation.values() for row in rows[1::2]]
        return self.fit(recall[even_rows]), recall[odd_rows]


@dataclass(kw_only=True)
class Intervening(Testing):
    counts: list[int] | None = flag("how many to remove at each step", nargs="+", metavar="N")


def layer_and_head(text: str) -> tuple[int, int]:
    layer, head = text.split(".")
    return int(layer), int(head)


@dataclass(kw_only=True)
class Ablate(Intervening, name="ablate"):
    """Mean-ablate the probe's top heads, or your own, and watch the object."""

    random_sets: int = flag("random head sets per example and count", 4, metavar="N")
    heads: list[Any] | None = flag(
        "ablate these instead, such as 9.8", nargs="+", type=layer_and_head, metavar="LAYER.HEAD"
    )

    def run(self) -> Results:
        options = given(heads=self.heads, counts=self.counts, seed=self.seed, client=self.client)
        return {
            "Head ablation": rr.ablate_heads(
                *self.probe_and_unseen(), random_sets=self.random_sets, **options
            )
        }

    def printed_table(self, result: "rr.Ablation") -> object:
        return result.curves


@dataclass(kw_only=True)
class Faithfulness(Intervening, name="faithfulness"):
    """Block each attribution's top tokens, and watch the probe."""

    def run(self) -> Results:
        return {
            "Faithfulness": rr.faithfulness(
                *self.probe_and_unseen(), **given(counts=self.counts, seed=self.seed)
            )
        }

    def printed_table(self, result: "rr.Faithfulness") -> object:
        return result.lead
