"""Commands and flags. A flag that is left out is not passed on, so the library's default applies."""

import argparse
from importlib.metadata import version
from typing import Any

PROBING_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRACING_MODEL = "openai-community/gpt2"


def _noise(text: str) -> float | str:
    return text if text == "subjects" else float(text)


_SWITCH: dict[str, Any] = {"action": "store_true"}
_COUNT: dict[str, Any] = {"type": int, "metavar": "N"}
_LIST: dict[str, Any] = {"nargs": "+"}
FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "model": (f"hub name or folder (default: {PROBING_MODEL}; for tracing, {TRACING_MODEL})", {}),
    "device": ("auto (default), cpu, cuda, mps, or split for all GPUs", {}),
    "dtype": ("float32 (default), bfloat16 or float16", {}),
    "trust-remote-code": ("let the model's repository run its own code", _SWITCH),
    "out": ("write report.html, result.zip and the tables as CSV here", {"metavar": "DIR"}),
    "json": ("print one JSON object", _SWITCH),
    "data": ("a file, sample (default), or fewrel, fewrel-nyt or pararel", {}),
    "order": ("both (default), subject-first or object-first", {}),
    "per-relation": ("draw at most N rows of each relation", _COUNT),
    "data-seed": ("the seed of that draw (default: 0)", _COUNT),
    "relations": ("keep only these relations", _LIST),
    "skip-bad-rows": ("skip and count bad rows instead of stopping", _SWITCH),
    "templates": ("a table with relation and template columns", {"metavar": "FILE"}),
    "no-cache": ("neither read nor keep cached work", _SWITCH),
    "scheduler": ("run on the Dask cluster at this address", {"metavar": "ADDRESS"}),
    "n-way": ("relations per episode (default: 5; all, for relations and lexical)", _COUNT),
    "k-shot": ("support examples per relation (default: 5)", _COUNT),
    "n-query": ("queries per relation (default: 15)", _COUNT),
    "episodes": ("episodes per seed (default: 100)", _COUNT),
    "seed": ("random seed (default: 42 for probes, 1 for noise, 0 for interventions)", _COUNT),
    "feature": ("att_h (default), att_e1_h, att_e1, attention, mlp_h, mlp_e1_h, mlp_e1 or mlp", {}),
    "probe": ("the linear probe (default: adam)", {"choices": ["adam", "ridge", "focus"]}),
    "n-features": ("features selected per relation (default: 3000)", _COUNT),
    "ties": ("how ties in AP are broken (default: effect)", {"choices": ["effect", "index"]}),
    "controls": ("add shuffled-label and TF-IDF accuracy", _SWITCH),
    "per-layer": ("add the accuracy of each layer alone", _SWITCH),
    "held-out": ("add the AUROC for rejecting relations outside the episode", _SWITCH),
    "endpoint": ("SPARQL endpoint (default: Wikidata's)", {"metavar": "URL"}),
    "offline": ("query no endpoint", _SWITCH),
    "save": ("write the probe to this file", {"metavar": "FILE"}),
    "load": ("use this saved probe; --data is then what it is applied to", {"metavar": "FILE"}),
    "input": ("apply the probe to every sentence of this file", {"metavar": "FILE"}),
    "text": ("the sentence", {}),
    "subject": ("the subject, as it stands in the text", {}),
    "object": ("the object, as it stands in the text", {}),
    "abstain": ("answer 'none of these' below this probability", {"type": float, "metavar": "P"}),
    "counts": ("how many to remove at each step", _COUNT | _LIST),
    "random-sets": ("random head sets per example and count (default: 4)", _COUNT),
    "prompt": ("the prompt; several are compared", {}),
    "kind": ("resid (default for trace), mlp (default for consistency) or attn", {}),
    "window": ("layers restored at once for mlp and attn (default: 10 of 48, in proportion)", _COUNT),
    "noise-std": (
        "default: 3 standard deviations of the embeddings; a study also takes 'subjects'",
        {"type": _noise},
    ),
    "samples": ("noise samples (default: 10)", _COUNT),
    "threshold": ("the total effect that counts as recall (default: 0.1)", {"type": float}),
    "memory-budget": (
        "bytes of activations, such as 8e9 (default: 2e9)",
        {"type": float, "metavar": "BYTES"},
    ),
    "target": ("the text to trace (default: the top prediction)", {}),
    "occurrence": ("which mention of a repeated subject, from 1", _COUNT),
    "subject-only": ("restore the subject's tokens only", _SWITCH),
    "swap": ("corrupt with these subjects instead of noise", _LIST | {"metavar": "SUBJECT"}),
    "swap-from": ("or with subjects of the same relation, drawn from these facts", {"metavar": "DATA"}),
    "with-swap": ("also trace with other subjects swapped in, and compare", _SWITCH),
    "effects-only": ("measure total effects and trace nothing", _SWITCH),
    "plain": ("one plain forward pass per cell", _SWITCH),
    "metric": ("cosine (default), wasserstein, kl, ssim, nrmse or nmi", {}),
    "values": ("compare indirect_effect (default) or p_restored", {}),
    "non-factual": ("more targets to drop", _LIST | {"metavar": "WORD"}),
    "judgements": ("a table of which pair is more alike, to score the metrics on", {"metavar": "FILE"}),
    "limit": ("patch at most N pairs, drawn at random", _COUNT),
    "clear": (
        "delete all (default), activations, traces, wikidata or downloads",
        {"nargs": "?", "const": "all", "metavar": "KIND"},
    ),
}

_MODEL = "model device dtype trust-remote-code out json"
_DATA = "data per-relation data-seed relations skip-bad-rows no-cache scheduler"
_PROBE = f"{_MODEL} {_DATA} order probe n-features ties"
_EPISODES = f"{_PROBE} n-way k-shot n-query episodes seed+"
_FITTED = f"{_PROBE} feature seed load"
_NOISE = "window noise-std samples seed threshold memory-budget"
_STUDY = f"{_MODEL} {_DATA} templates {_NOISE}"
# A flag that ends in + takes several values, and one that ends in ! is required.
COMMANDS = {
    "demo": ("probe, explain and trace on the bundled sample", _MODEL),
    "probe": ("few-shot accuracy of a linear probe", f"{_EPISODES} feature controls per-layer held-out"),
    "grid": (
        "few-shot accuracy for every combination of settings",
        f"{_EPISODES} feature+ probe+ n-features+ ties+ n-way+ k-shot+",
    ),
    "relations": (
        "precision, recall and F1 per relation, and what predicts them",
        f"{_EPISODES} feature endpoint offline",
    ),
    "lexical": ("how far TokenScore follows lexical cues", _EPISODES),
    "fit": ("fit a probe on all the data, and save it", f"{_PROBE} feature seed save!"),
    "explain": (
        "HeadScore and TokenScore for a sentence, or for a file",
        f"{_FITTED} text subject object input",
    ),
    "predict": ("apply a probe to a file", f"{_FITTED} input abstain"),
    "ablate": ("mean-ablate the probe's top heads, and watch the object", f"{_FITTED} counts random-sets"),
    "faithfulness": ("block each attribution's top tokens, and watch the probe", f"{_FITTED} counts"),
    "trace": (
        "causal trace of a prompt",
        f"{_MODEL} prompt+! subject! kind+ target occurrence subject-only swap swap-from plain {_NOISE}",
    ),
    "consistency": ("the factual-consistency study", f"{_STUDY} kind metric values non-factual judgements"),
    "trace-facts": (
        "total effects of many facts, and their maps averaged by token role",
        f"{_STUDY} kind+ with-swap effects-only",
    ),
    "repair": ("patch states into the paraphrases that fail", f"{_STUDY} non-factual limit"),
    "check": ("verify the identities on a model", _MODEL),
    "cache": ("show or clear the cache", "clear json"),
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "relrecall", description="See how a language model recalls facts and relations.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"relrecall {version('relrecall')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (purpose, flags) in COMMANDS.items():
        command = commands.add_parser(
            name, help=purpose, description=purpose, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        for flag, spelled in {spelled.rstrip("+!"): spelled for spelled in flags.split()}.items():
            meaning, options = FLAGS[flag]
            several = _LIST if "+" in spelled else {}
            command.add_argument(f"--{flag}", help=meaning, required="!" in spelled, **options | several)
    commands.choices["demo"].set_defaults(out="out/demo")
    return parser
