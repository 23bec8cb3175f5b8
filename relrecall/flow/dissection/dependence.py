"""What a dissection says of whether an answer depends on its subject: by the gate, and by other subjects."""

import pandas as pd

from relrecall.flow.phrases import what_is_followed
from relrecall.plurals import counted
from relrecall.tracing.phrases import describe_change
from relrecall.tracing.result import Trace
from relrecall.tracing.studies.known_result import KnownFacts

KEPT = 0.5  # of its probability. An answer that keeps as much with other subjects is pointed out.


def describe_swaps(facts: pd.DataFrame, swaps: pd.DataFrame | None) -> str:
    """`facts` are the lens's."""
    if swaps is None:
        return "Whether other subjects get the same was not tried: name some with swap=."
    own, with_others = _probabilities(facts, swaps)
    change = describe_change(own.mean(), with_others.mean())
    noun = what_is_followed(facts)
    if len(facts) == 1 and len(swaps) == 1:
        return f"With {swaps['other'][0]!r} as the subject, the {noun}'s probability {change}."
    if len(facts) == 1:
        return f"With {len(swaps):,} other subjects, the {noun}'s probability {change} on average."
    if len(own) == 1:
        return f"Only {facts['subject'][own.index[0]]!r} had others to swap in. Its probability {change}."
    of_some = "" if len(own) == len(facts) else f" of the {len(own):,} that have some"
    return (
        f"With other subjects, the mean probability{of_some} {change}; "
        f"{counted(_n_kept(facts, swaps), 'keeps', 'keep')} half or more."
    )


def caveat(facts: pd.DataFrame, trace: Trace | KnownFacts | None, swaps: pd.DataFrame | None) -> str:
    """Why a section may not be about recall; empty if nothing speaks against that."""
    n_kept, noun = _n_kept(facts, swaps), what_is_followed(facts)
    reasons = []
    if isinstance(trace, Trace) and not trace.recalled:
        change = describe_change(trace.p_clean, trace.p_corrupted)
        reasons.append(f"under noise the probability {change}, a total effect that is under the gate")
    elif isinstance(trace, KnownFacts) and (n_under := int((~trace.facts["traced"]).sum())):
        which = f"{n_under:,} of the {len(facts):,} {'is' if n_under == 1 else 'are'}"
        reasons.append(
            f"{which} under the gate, and left out only of the traces"
            if len(facts) > 1
            else "the total effect is under the gate"
        )
    if n_kept:
        of_some = "" if len(facts) == 1 else f"for {n_kept:,} of the {len(facts):,}, "
        reasons.append(f"{of_some}the {noun} keeps half or more of its probability with other subjects")
    return f"Read this with care: {'; '.join(reasons)}." if reasons else ""


def _probabilities(facts: pd.DataFrame, swaps: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """For each fact that had other subjects: its own, and the mean with those."""
    with_others = swaps.groupby("fact")["probability"].mean()
    return facts["whole_probability"][with_others.index], with_others


def _n_kept(facts: pd.DataFrame, swaps: pd.DataFrame | None) -> int:
    if swaps is None:
        return 0
    own, with_others = _probabilities(facts, swaps)
    return int((with_others >= KEPT * own).sum())
