"""This checkout against the release: `timed_cases.py` runs under each, and their results must agree."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from workloads import SMOL_LARGE, examples, probing_model

import relrecall as rr
from relrecall.probing.activations.recall import open_feature

RELEASE = "10bb12a"
HERE = Path(__file__).resolve().parent


def hand_over_factors(path: Path) -> None:
    """Extracting on the large model takes minutes, so the release is given what this checkout has cached."""
    recall = rr.extract(probing_model(SMOL_LARGE), examples(20), features=["mlp_h"])
    store = open_feature(recall, "mlp_h").store
    torch.save(store.read(store.shapes, torch.device("cpu")), path)


def run_cases(package: Path, *arguments: str) -> dict[str, tuple[float, list[float]]]:
    command = [sys.executable, HERE / "timed_cases.py", *sys.argv[1:], *arguments]
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(package)}))


archive = subprocess.run(["git", "archive", RELEASE, "relrecall"], cwd=HERE.parent, capture_output=True)
if archive.returncode:
    raise SystemExit(f"This needs a clone that has the commit {RELEASE}. Run: git fetch --unshallow")
with tempfile.TemporaryDirectory() as scratch:
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(scratch, filter="data")
    hand_over_factors(Path(scratch, "factors.pt"))
    before, now = run_cases(Path(scratch), "--release", scratch), run_cases(HERE.parent)

for work, (slow, expected) in before.items():
    quick, found = now[work]
    expected, found = torch.tensor(expected), torch.tensor(found[: len(expected)])
    gap = float((found - expected).norm() / expected.norm())
    if not gap <= 0.02:  # Adam magnifies rounding, by a query or two in an episode
        raise SystemExit(f"{work} differs from the release's by {gap:.1e}.")
    print(
        f"{work}: release {slow:.3g} s, now {quick:.3g} s, {slow / quick:.2f}x; relative difference {gap:.0e}"
    )
