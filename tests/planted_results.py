"""Results made of planted numbers, so that the right sentence is known. No model is run."""

from dataclasses import replace

import pandas as pd
import torch
from conftest import ROOT

import relrecall as rr

SETTINGS = {"model": "planted", "bos": True}
TOKENS = ("Oslo", " is", " in")


def saved(kind):
    return rr.load(ROOT / f"tests/formats/1/{kind}.zip")


def facts(count=1, **columns):
    subjects = [f"Oslo{number or ''}" for number in range(count)]
    prompts = [f"{subject} is in" for subject in subjects]
    return pd.DataFrame(
        {"relation": "in", "subject": subjects, "prompt": prompts, "target": " Norway", "token": " Norway"}
    ).assign(**columns)


def curve(values, rest=0.0, layers=30):
    return [values.get(layer, rest) for layer in range(layers)]


def knockout(**costs):
    """By group, one fact's cost in each layer, or a list of several facts'."""
    changes = {group: -torch.atleast_2d(torch.tensor(own)) for group, own in costs.items()}
    count = len(next(iter(changes.values())))
    return rr.Knockout(
        settings=SETTINGS | {"window": 3}, facts=facts(count, p_clean=0.5, on_top=True), changes=changes
    )


def trace(p_clean, p_corrupted, effects=((0.0, 0.01), (0.0, 0.0), (0.0, 0.02)), **settings):
    own = saved("Trace").settings | SETTINGS | {"threshold": 0.1} | settings
    return (rr.HeadTrace if own["kind"] == "head" else rr.Trace)(
        settings=own,
        prompt="".join(TOKENS),
        subject="Oslo",
        target=" Norway",
        target_ids=(1,),
        tokens=TOKENS,
        subject_range=(0, 1),
        kind=own["kind"],
        window=own["window"],
        sever=None,
        rows=[2] if own["kind"] == "head" else [0, 1, 2],
        measure="probability",
        threshold=own["threshold"],
        p_clean=p_clean,
        corrupted_samples=torch.tensor([p_corrupted], dtype=torch.float64),
        restored_samples=p_corrupted + torch.tensor([effects], dtype=torch.float64),
    )


def dissection(p_clean=0.5, p_corrupted=0.1, with_others=(), **parts):
    """The saved one, with planted traces and swaps, and any other parts."""
    old = saved("Dissection")
    lens = replace(old.lens, facts=old.lens.facts.assign(whole_probability=p_clean))
    traces = dict.fromkeys(("resid", "mlp severed", "attn severed"), trace(p_clean, p_corrupted))
    swaps = pd.DataFrame({"fact": 0, "subject": "Oslo", "other": "Bern", "probability": with_others})
    planted = {"lens": lens, "traces": traces, "swaps": swaps if with_others else None}
    return replace(old, left_out={"head trace": ""}, **planted | parts)


def direct_effects(heads, **parts):
    """`heads` is [layer, head]. Each takes all of its effect from the subject."""
    heads = torch.tensor([heads])
    parts |= {"heads": float(heads.sum())}
    return rr.DirectEffects(
        settings=SETTINGS,
        facts=facts(logit=sum(parts.values()), **parts),
        head_effects=heads,
        mlp_effects=torch.zeros(heads.shape[:2]),
        source_effects=heads[..., None] * torch.tensor([0, 1, 0, 0]),
    )


def knowledge(says, chooses, templates=1):
    """One relation's facts. The likeliest are those that it says."""
    rows = [dict(subject=f"City{number}", object="Norway", relation="in") for number in range(len(says))]
    first = pd.DataFrame(rows).assign(
        fact=range(len(rows)),
        prompt=[f"{row['subject']} is in" for row in rows],
        is_top=says,
        correct=chooses,
        probability=[0.9 if own else 0.01 for own in says],
        rank=[1 if own else 9 for own in says],
        top_prediction=[" Norway" if own else " the" for own in says],
        candidate=["Norway" if own else "Peru" for own in chooses],
        in_subject=False,
        in_context=False,
        guessable=False,
    )
    prompts = pd.concat([first.assign(paraphrase=number) for number in range(templates)], ignore_index=True)
    accuracy = first["correct"].mean()
    relation = dict(relation="in", accuracy=accuracy, consistent_accuracy=accuracy, chance=0.5, commonest=1.0)
    relation |= dict(consistency=1.0 if templates > 1 else float("nan"), top_accuracy=first["is_top"].mean())
    return rr.Knowledge(
        settings=SETTINGS,
        prompts=prompts,
        relations=pd.DataFrame([relation]),
        facts=rr.load_facts(rows, templates="[X] is in"),
    )
