"""A probe fitted on all of a `Recall`, to predict and explain new sentences."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, Unpack, overload

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from relrecall.datasets.examples import Example, ExamplesLike, as_examples, make_example, require_labels
from relrecall.datasets.facts import Fact
from relrecall.datasets.relation_names import name_of
from relrecall.errors import RelrecallError, require_count, require_probability, warn
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_model
from relrecall.models.model import runner_of
from relrecall.models.recognition import (
    ModelLink,
    ReferenceStates,
    fitted_on,
    require_same_states,
    with_edits_of,
)
from relrecall.network.runner import MODEL_SETTINGS, Runner
from relrecall.options.general import RunningOptions
from relrecall.options.probing import FittingOptions, PredictionOptions, ProbeOptions, ScanOptions
from relrecall.plurals import counted
from relrecall.probing.activations.capture import capture_each
from relrecall.probing.activations.extraction import extract_in, require_subject_first
from relrecall.probing.activations.features import FeatureName, Projection
from relrecall.probing.activations.prompts import Prompter, Wording
from relrecall.probing.activations.recall import (
    Recall,
    open_feature,
    require_recall,
    require_subjects,
    settings_of,
    wording_of,
)
from relrecall.probing.activations.selected import selected_features
from relrecall.probing.activations.store import ExampleFactors
from relrecall.probing.activations.sweep import is_worth_composing
from relrecall.probing.explaining import attribution
from relrecall.probing.explaining.calibration import (
    Calibration,
    calibrate,
    choose_thresholds,
    fit_calibrated_detector,
)
from relrecall.probing.explaining.explanation import ClassScores, Explanation, evidence
from relrecall.probing.explaining.predictions import Predictions
from relrecall.probing.explaining.probed import Probed, probed_fields
from relrecall.probing.explaining.reference_prompt import reference_states
from relrecall.probing.explaining.scan import Scan, ScanKeywords, scan_texts
from relrecall.probing.fitting.classifier import Classifier
from relrecall.probing.fitting.detector import Detector
from relrecall.probing.fitting.method import Method, ProbeName, warn_of_overshoots
from relrecall.probing.fitting.protocol import Choices, ProtocolName
from relrecall.probing.fitting.ranking import Ties
from relrecall.probing.fitting.selection import select_features
from relrecall.probing.fitting.training import fit_alone
from relrecall.questions.texts import texts_of
from relrecall.results.hybrids import existing_heads
from relrecall.results.phrases import describe_model
from relrecall.results.result import Page
from relrecall.runs.jobs import Client
from relrecall.runs.progress import progress
from relrecall.runs.resources import announce, batches
from relrecall.views.blocks import HeatMaps, Lead, Map

EXAMPLES_AT_ONCE = 256


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Probe(Probed):
    """A linear probe: `logits = weight @ (features.flatten()[index] - centre) + bias`.

    It applies to the model that it was fitted on, and to any edited form of that (see `with_model`).

    At every use, it refuses a tokenizer or chat template that gives its `witness` sentence other tokens, and a model
    whose response to that differs by over 0.001 in float32, 0.02 in float16 or 0.1 in bfloat16, relatively. Any other
    change goes unnoticed.

    Attributes:
        relations: The classes, in order.
        index: [selected]: the selected features, as flat places in `feature_shape`.
        weight: [class, selected].
        bias: [class].
        centre: [selected]: the support set's mean; zero for "adam" and "adam-scaled".
        head_offsets: [class, layer, head]: each head's part of `weight @ centre`, in logits.
        feature_shape: (layer, head, unit). A summed feature has one head.
        witness: [layer, unit]: the model's states on a fixed sentence, by which the probe knows it again.
        witness_ids: That sentence's prompt, by which it knows the tokenizer and the chat template.
        detector: For a probe on plain prompts: what tells `scan` whether an object comes next at all.
        calibration: The detector's scores on held-out sentences, from which `scan` chooses its threshold.
    """

    relations: tuple[str, ...]
    index: Int[Tensor, " selected"]
    weight: Float[Tensor, "class selected"]
    bias: Float[Tensor, " class"]
    centre: Float[Tensor, " selected"]
    head_offsets: Float[Tensor, "class layer head"]
    feature_shape: tuple[int, ...]
    witness: Float[Tensor, "layer unit"]
    witness_ids: tuple[int, ...]
    detector: Detector | None = None
    calibration: Calibration | None = None

    @analysis()
    def explain(
        self,
        text: str | Example,
        *,
        subject: str = "",
        object: str = "",
        gxa: bool = True,
        relation: str | None = None,
        rival: str | None = None,
    ) -> Explanation:
        """Predict one sentence's relation, with HeadScore, TokenScore and the baselines.

        Args:
            text: The sentence, or an `Example`.
            subject: Its subject, as it stands in the text.
            object: Its object, likewise.
            gxa: Whether to compute GxA, which takes a backward pass. It exists only just before the object.
            relation: Explain this relation instead of the prediction.
            rival: Contrast it with this one alone, instead of all the others.
        """
        example = text if isinstance(text, Example) else make_example(text, subject, object)
        require_subject_first(self.wording, [example])
        why = next(explanations(self, runner_for(self), [example], gxa=gxa, by_class=True))
        return why if relation is None and rival is None else why.contrasting(relation, rival)

    @analysis(PredictionOptions, RunningOptions)
    def predict(
        self,
        examples: Recall | ExamplesLike,
        *,
        abstain: float | None = PredictionOptions.abstain,
        explain: bool = False,
        cache: bool = RunningOptions.cache,
        client: Client | None = RunningOptions.client,
    ) -> Predictions:
        """Classify many sentences.

        Args:
            examples: A `Recall`, whose model and edits are then used; or anything that `load_examples` takes.
            explain: Add each sentence's explanation, without GxA.
        """
        if abstain is not None:
            require_probability(abstain=abstain)
        recall = examples if isinstance(examples, Recall) else self._extract(examples, cache, client)
        if unknown := sorted({example.relation for example in recall.examples} - {"", *self.relations}):
            warn(f"The probe was not fitted on {unknown[:10]}: only abstaining is right for those.")

        warn_of_other_wording(self, recall)
        source = open_feature(recall, self.feature, client)
        classifier = classifier_of(self, source.projection)
        logits = [
            classifier.logits(source.rows(np.array(rows)))
            for rows in batches(range(len(recall)), EXAMPLES_AT_ONCE)
        ]
        probabilities = torch.cat(logits).softmax(1).cpu().numpy()
        table = recall.examples.to_frame().assign(
            prediction=[self.relations[label] for label in probabilities.argmax(1)],
            probability=probabilities.max(1),
        )
        table.loc[table["probability"] < (abstain or 0), "prediction"] = None
        explained: tuple[Explanation, ...] = ()
        if explain:
            one_by_one = explanations(
                self, source.projection.runner, recall.examples, gxa=False, wording=wording_of(recall)
            )
            explained = tuple(progress(one_by_one, "Explaining", len(recall)))
            table["evidence"] = list(map(evidence, explained))
        return Predictions(
            settings={"fitted_on": fitted_on(self.settings)} | settings_of(recall) | {"abstain": abstain},
            predictions=table,
            probabilities=pd.DataFrame(probabilities, columns=list(self.relations)),
            explanations=explained,
            relation_names=self.relation_names,
        )

    @analysis()
    def calibrated(self, examples: Recall | ExamplesLike) -> Self:
        """This probe, with the threshold of its scans calibrated anew. It saves with that.

        Args:
            examples: Held-out sentences, like the texts to be scanned: a `Recall`, or anything that `load_examples`
                takes. The probe's model reads them. Any that the detector was fitted on are left out.
        """
        detector, runner = self._required_detector(), runner_for(self)
        _require_its_model(self, runner)
        return replace(self, calibration=calibrate(runner, detector, _sentences(examples), self.wording))

    @overload
    def scan(self, text: str | Example | Fact, **options: Unpack[ScanKeywords]) -> Scan: ...  # type: ignore[overload-overlap]

    @overload
    def scan(self, text: Iterable[str | Example | Fact], **options: Unpack[ScanKeywords]) -> list[Scan]: ...

    @analysis(ScanOptions)
    def scan(
        self,
        text: str | Example | Fact | Iterable[str | Example | Fact],
        *,
        generate: int = ScanOptions.generate,
        recall: float | None = ScanOptions.recall,
        false_readings: float | None = ScanOptions.false_readings,
        threshold: float | None = ScanOptions.threshold,
        look_ahead: bool = ScanOptions.look_ahead,
    ) -> Scan | list[Scan]:
        """Read the probe at every token, in one pass: where is a relation being recalled, and which?

        The heat map shows `p_here` times the probe's probability of the relation. The detector behind `p_here` is
        fitted on up to 320 sentences, in each of which only one object is marked. A text's last token has no next
        one, so its threshold is chosen without look-ahead. A recall of 0.9 needs at least 9 held-out objects, and
        held-out sentences that restate training facts flatter it.

        Args:
            text: Any text, for one `Scan`; or a list of texts or `Examples`, for a list of them.
        """
        require_count(0, generate=generate)
        detector = self._required_detector()
        thresholds = choose_thresholds(self.calibration, recall, false_readings, threshold, look_ahead)
        runner = runner_for(self)
        scans = scan_texts(
            classifier_of(self, Projection(runner, self.feature)),
            detector,
            texts_of(text),
            self.relations,
            self.relation_names,
            settings_on(self, runner),
            bos=self.bos,
            generate=generate,
            thresholds=thresholds,
        )
        return scans[0] if isinstance(text, str | Example | Fact) else scans

    @analysis()
    def with_model(self, model: ModelLike) -> Self:
        """This probe, set to read another form of its model.

        Args:
            model: The same base weights, with any edits or none.
        """
        model = load_model(model)
        _require_its_model(self, runner_of(model))
        return replace(self, settings=with_edits_of(runner_of(model), self.settings), _link=ModelLink(model))

    def summary(self) -> dict[str, Any]:
        return {"relations": self.relations}

    def tables(self) -> dict[str, pd.DataFrame]:
        layers, heads, units = np.unravel_index(self.index.numpy(), self.feature_shape)
        features = pd.DataFrame(
            {"layer": layers, "head": heads, "unit": units, "centre": self.centre.numpy()}
        )
        weights = pd.DataFrame(self.weight.T.numpy(), columns=list(self.relations)).add_prefix("weight ")
        table, is_by_head = features.join(weights), self.feature_shape[1] > 1
        return {"weights": existing_heads(table, self.settings) if is_by_head else table}

    def page(self) -> Page:
        settings, names = (
            self.settings,
            ", ".join(name_of(name, self.relation_names) for name in self.relations),
        )
        yield Lead(
            f"A probe ({settings['probe']} on {settings['feature']}) was fitted on "
            f"{counted(settings['examples'], 'sentence')} "
            f"that {describe_model(fitted_on(settings))} read in {Wording.of(settings)}. "
            f"It uses {counted(len(self.index), 'feature')} to tell "
            f"these relations apart: {names}. This page does not say how good it is: few_shot measures that."
        )
        n_layers, n_heads, width = self.feature_shape
        title, unit, sizes = "Where the selected features lie", "features", None
        if len(self.index) == np.prod(self.feature_shape):
            title, unit, sizes = (
                "Where the weights lie",
                "sum of squared weights",
                self.weight.square().sum(0),
            )
        by_head = np.bincount(self.index.numpy() // width, sizes, n_layers * n_heads).reshape(
            n_layers, n_heads
        )
        yield HeatMaps(
            [Map(by_head.T)],
            title=title,
            x_title="layer",
            y_title="head",
            unit=unit,
            signed=False,
            caption="The darker a head, the more of the probe rests on it.",
        )

    def __repr__(self) -> str:
        what = "{probe} on {feature} of {model}".format_map(self.settings)
        return f"Probe({what}: {len(self.relations)} relations, {len(self.index)} features)"

    def _required_detector(self) -> Detector:
        if self.detector is None:
            raise RelrecallError(
                "A scan needs a probe that knows ordinary text: fit_probe(extract(model, examples, layout='plain')), "
                "read before the object, on a feature other than the e1 ones, and with scannable left on."
            )
        return self.detector

    def _extract(self, examples: ExamplesLike, cache: bool, client: Client | None) -> Recall:
        _require_its_model(self, runner_for(self))  # before a long run
        sentences = as_examples(examples)
        require_subject_first(self.wording, sentences)
        return extract_in(
            self.wording, self._link.model(self.settings), sentences, [self.feature], cache, client
        )


@analysis(ProbeOptions, FittingOptions)
def fit_probe(
    recall: Recall,
    *,
    protocol: ProtocolName = ProbeOptions.protocol,
    feature: FeatureName | None = ProbeOptions.feature,
    probe: ProbeName | None = ProbeOptions.probe,
    n_features: int | None = ProbeOptions.n_features,
    ties: Ties | None = ProbeOptions.ties,
    keep_duplicates: bool | None = ProbeOptions.keep_duplicates,
    seed: int = FittingOptions.seed,
    scannable: bool = True,
    calibrate_on: Recall | ExamplesLike | None = None,
) -> Probe:
    """Select features and fit a linear probe, with all of `recall` as the support set.

    Args:
        recall: Labelled examples, as `extract` returns them.
        scannable: On plain prompts, also fit what `Probe.scan` needs. That reads up to 640 sentences once more.
        calibrate_on: Other sentences, on which the threshold of its scans is calibrated. By default, a third of
            `recall` is set aside for that. The relations are learnt from all of it in either case.
    """
    require_count(0, seed=seed)
    relations = sorted(require_labels(require_recall(recall).examples))
    feature, method = Choices(protocol, feature, probe, n_features, ties, keep_duplicates).settled()
    fitted = fit_classes(recall, relations, feature, method, seed)
    fitted = replace(fitted, settings=fitted.settings | {"protocol": protocol})
    wording, runner = wording_of(recall), runner_of(recall.model)
    suits_a_scan = (wording.layout, wording.position) == ("plain", "before-object") and "e1" not in feature
    if not (scannable and suits_a_scan and runner.holds("heads")):
        return fitted if calibrate_on is None else fitted.calibrated(calibrate_on)  # which says what it lacks
    labels = np.array([relations.index(example.relation) for example in recall.examples])
    held_out = None if calibrate_on is None else _sentences(calibrate_on)
    detector, calibration = fit_calibrated_detector(runner, recall, labels, seed, held_out)
    return replace(fitted, detector=detector, calibration=calibration)


def _sentences(examples: Recall | ExamplesLike) -> Sequence[Example]:
    return examples.examples if isinstance(examples, Recall) else as_examples(examples)


def fit_classes(
    recall: Recall, relations: Sequence[str], feature: str, method: Method, seed: int, *, among: int = 1
) -> Probe:
    """A refitted episode was one `among` many, and takes their arithmetic so as to select the same features."""
    source = open_feature(recall, feature)
    projection = source.projection
    memory = method.working_memory(len(recall), len(relations), projection.size)
    announce(f"Fitting a probe on {len(recall)} examples", memory=memory, device=projection.device)
    labels = np.array([relations.index(example.relation) for example in recall.examples])
    task = method.trial(np.arange(len(recall)), labels, seed)
    composed = is_worth_composing(projection, among * len(recall))
    rankings = select_features(source, [task.support], composed=composed)
    support = source.rows(np.array(task.support.rows))
    classifier, overshot = fit_alone(projection, support, task, rankings)
    warn_of_overshoots([bool(overshot)], feature)
    reference = reference_states(projection.runner, feature, wording_of(recall))
    return Probe(
        settings=settings_of(recall) | {"feature": feature, **vars(method), "seed": seed},
        relations=tuple(relations),
        **probed_fields(recall, feature),
        index=classifier.selected.index,
        weight=classifier.weight.cpu(),
        bias=classifier.bias.cpu(),
        centre=classifier.centre.cpu(),
        head_offsets=classifier.head_offsets(support).cpu(),
        feature_shape=projection.shape,
        witness=reference.states,
        witness_ids=reference.ids,
        _link=ModelLink(recall.model),
    )


def require_probe(probe: object) -> Probe:
    if not isinstance(probe, Probe):
        raise RelrecallError("This takes what fit_probe(recall) returns. Call that first.")
    return probe


def warn_of_other_wording(probe: Probe, recall: Recall) -> None:
    own, other = probe.wording, wording_of(recall)
    tokenizer = runner_of(recall.model).tokenizer
    opens_alike = Prompter(tokenizer, own).scaffold_ids == Prompter(tokenizer, other).scaffold_ids
    if (own.layout, own.position) != (other.layout, other.position) or not opens_alike:
        warn(f"The probe was fitted on {own}, and is applied to {other}.")


def runner_for(probe: Probe) -> Runner:
    return runner_of(probe._link.model(probe.settings))


def classifier_of(probe: Probe, projection: Projection) -> Classifier:
    """The probe on a model as it stands now, which is checked each time."""
    _require_its_model(probe, projection.runner)
    tensors = (probe.weight, probe.bias, probe.centre)
    return Classifier(
        selected_features(projection, probe.index), *(tensor.to(projection.device) for tensor in tensors)
    )


def explanations(
    probe: Probe,
    runner: Runner,
    examples: Sequence[Example],
    *,
    gxa: bool,
    wording: Wording | None = None,
    by_class: bool = False,
) -> Iterator[Explanation]:
    """By default, in the probe's own wording."""
    wording = wording or probe.wording
    prompter = Prompter(runner.tokenizer, wording)
    prompts = list(map(prompter.prompt, examples))
    runner.warn_of_idle_edits([prompt.path for prompt in prompts])
    runner = runner.measured_on([prompt.token_ids for prompt in prompts])
    projection = Projection(runner, probe.feature)
    classifier = classifier_of(probe, projection)
    attribution.require_attributable(projection, tokens=True)
    require_subjects(projection, prompts)
    offsets, settings = probe.head_offsets.to(runner.device), settings_on(probe, runner) | wording.settings

    captured = capture_each(runner, prompts, projection.factors)
    for example, prompt, factors in zip(examples, prompts, captured, strict=True):
        rows = ExampleFactors(factors, projection.factors, runner.device)
        logits = classifier.logits(rows)
        mix = attribution.contrast_mix(logits)
        mixes = (
            torch.cat([mix, torch.eye(mix.shape[1]).to(mix)]) if by_class else mix
        )  # the contrast, then each class
        read = attribution.readout(classifier, offsets, rows, mixes)
        by_head = attribution.head_scores(read, factors[projection.source]).cpu()
        by_token = attribution.token_scores(
            read, factors["pattern"][0], factors["v"][0], runner.head_factors
        ).cpu()
        if projection.source == "z_e1":  # these features hold the subject token's term alone
            by_token = torch.zeros_like(by_token)
            by_token[..., prompt.subject_position] = by_head.sum(2)
        tokens, roles = prompter.describe(example)
        yield Explanation(
            settings=settings,
            example=example,
            prediction=probe.relations[int(logits.argmax())],
            probabilities=dict(zip(probe.relations, logits[0].softmax(0).tolist(), strict=True)),
            relation_names=probe.relation_names,
            contrast=float(mix[0] @ (logits[0] - classifier.bias)),
            tokens=tokens,
            roles=roles,
            head_scores=by_head[0],
            token_scores=by_token[0],
            by_class=ClassScores(logits[0].cpu(), by_head[1:], by_token[1:]) if by_class else None,
            pattern=factors["pattern"][0].cpu().clone(),
            gxa=attribution.gradient_times_activation(runner, prompt) if gxa and prompt.object_ids else None,
        )


def true_head_scores(probe: Probe, recall: Recall) -> Float[Tensor, "example layer head"]:
    """For each example's true relation, against the others."""
    if unknown := sorted(
        {example.relation or "(no label)" for example in recall.examples} - set(probe.relations)
    ):
        raise RelrecallError(f"The probe was not fitted on: {', '.join(unknown)}. Leave those examples out.")
    warn_of_other_wording(probe, recall)
    source = open_feature(recall, probe.feature)
    projection = source.projection
    classifier = classifier_of(probe, projection)
    attribution.require_attributable(projection, tokens=False)
    gold = torch.tensor([probe.relations.index(example.relation) for example in recall.examples])
    parts = []
    for numbers in map(np.array, batches(range(len(recall)), EXAMPLES_AT_ONCE)):
        rows = source.rows(numbers)
        mix = attribution.contrast_mix(classifier.logits(rows), gold[numbers].to(projection.device))
        read = attribution.readout(classifier, probe.head_offsets.to(mix), rows, mix)
        parts.append(attribution.head_scores(read, rows.whole(projection.source)).cpu())
    return torch.cat(parts)


def _require_its_model(probe: Probe, runner: Runner) -> None:
    found, saved = (
        reference_states(runner, probe.feature, probe.wording),
        ReferenceStates(probe.witness, probe.witness_ids),
    )
    require_same_states(runner, found, saved, probe.settings, "probe")


def settings_on(probe: Probe, runner: Runner) -> dict[str, Any]:
    """The probe's settings, with the model that it now reads."""
    settings = runner.settings | {
        name: value for name, value in probe.settings.items() if name not in MODEL_SETTINGS
    }
    return settings if settings == probe.settings else settings | {"fitted_on": fitted_on(probe.settings)}
