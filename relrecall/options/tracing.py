"""The options of causal tracing."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from relrecall.options import number_or, option


@dataclass(frozen=True)
class SamplingOptions:
    """Corrupting the subject"""

    samples: int = option(10, "How many draws of noise, or at most how many other subjects, to average over.")
    seed: int = option(1, "The seed of the noise, and of whatever else is drawn.")
    threshold: float = option(
        0.1,
        "The gate on the total effect, a difference of probabilities; by default the consistency paper's. Of many "
        "prompts, only those that reach it are traced.",
    )


@dataclass(frozen=True)
class NoiseOptions(SamplingOptions):
    """Corrupting the subject"""

    noise_std: Any = option(
        None,
        "The standard deviation of the noise. By default three times that of the embeddings of the vocabulary. "
        '"subjects" takes those of the subjects instead.',
        type=number_or("subjects", float),
    )
    shared_noise: bool | None = option(
        None,
        "Whether all subjects get the same draws, as in the code of ROME. By default typed prompts do. Facts do not, "
        "since an interval over facts covers the draws only if each subject has its own.",
        action=argparse.BooleanOptionalAction,
    )


@dataclass(frozen=True)
class RestoringOptions:
    """Restoring states"""

    window: int | None = option(
        None, 'How many layers of "mlp" or "attn" to restore at once. By default 10 of 48, in proportion.'
    )


@dataclass(frozen=True)
class TraceOptions(RestoringOptions):
    """Restoring states"""

    kind: Any = option(
        None,
        'What to restore: the output of a block ("resid"), of its MLP ("mlp"), of its attention ("attn"), or of one '
        'head at a time ("head"), which gives a map of layers and heads.',
        flag=None,
    )
    kinds: Any = option(
        None,
        'Several of "resid", "mlp", "attn" and "head", with a map for each. By default a prompt gets "resid", and '
        "facts get the first three, unless a sublayer is severed.",
        flag="kind",
        nargs="+",
    )
    subject_only: bool = option(False, "Restore the subject's tokens only.")
    sever: Any = option(
        None,
        'While the residual of a token is restored, hold its "mlp" or "attn" outputs at their corrupted values. As '
        "in the code of ROME, the run around them then has the next draw of noise.",
    )
    token: Any = option(
        None,
        'Restore at this one token: a position, which counts from the end if negative; "subject", for its last token; '
        'or in Python a Span, for its last. For "head", by default the last token.',
        type=number_or("subject"),
    )
    measure: Any = option(
        "probability",
        'What effects are differences of: "probability"; "log_prob", which shows them where probabilities are tiny; '
        'or "logit_diff", the logit of the target less that of a rival. The gate always takes probabilities.',
    )
    rival: Any = option(
        None,
        'The other answer, for "logit_diff". By default the likeliest other token, on the corrupted prompt if there '
        "is one. True, or the flag alone, takes each fact's own, and implies that measure.",
        nargs="?",
        const=True,
    )
    swap: Any = option(
        None,
        "Corrupt with these other subjects, and compare the map with that of noise. In Python, also facts to draw them "
        "from; True draws from the facts that are traced. Each fact takes those of its subject's length in tokens.",
        nargs="+",
        metavar="SUBJECT",
        heading="Corrupting the subject",
    )


@dataclass(frozen=True)
class SecondPromptOptions:
    """Corrupting the subject"""

    corrupted_prompt: Any = option(
        None,
        "A second prompt of as many tokens, as the corrupted run. The tokens that differ then count as the "
        "subject's.",
        metavar="PROMPT",
    )


@dataclass(frozen=True)
class PairOptions:
    """The pairs"""

    non_factual: Sequence[str] = option((), "Targets to drop, besides the paper's.", metavar="WORD")


@dataclass(frozen=True)
class SimilarityOptions:
    """Comparing maps"""

    metric: Any = option(
        "cosine",
        'How two maps are compared: by "cosine", "ssim" or "nmi", for which higher is more alike; or by '
        '"wasserstein", "kl" or "nrmse", for which lower is.',
    )
    values: Any = option("indirect_effect", 'The maps to compare: "indirect_effect" or "p_restored".')


@dataclass(frozen=True)
class ConsistencyOptions(SimilarityOptions):
    """Comparing maps"""

    kind: Any = option("mlp", 'The states to restore: "mlp", "attn" or "resid".')


@dataclass(frozen=True)
class RepairOptions:
    """The pairs"""

    limit: int | None = option(None, "Patch at most this many pairs, drawn at random.")
    seed: int = option(0, "The seed of that draw, and of the other subjects that serve as controls.")
