"""This checkout against the release. They take turns at each case of `timed_cases.py`, and must agree."""

import functools
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from measuring import timed
from workloads import sized

RELEASE = "0a3b0f1"
HERE = Path(__file__).resolve().parent


class Version:
    """A process that runs the cases with the package in one folder."""

    def __init__(self, folder: str | Path, cache: Path) -> None:
        self.process = subprocess.Popen(
            [sys.executable, HERE / "timed_cases.py", *sys.argv[1:]],
            env=os.environ | {"PYTHONPATH": str(folder), "RELRECALL_CACHE_DIR": str(cache)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.cases = json.loads(self.process.stdout.readline())

    def run(self, case: str) -> np.ndarray:
        print(case, file=self.process.stdin, flush=True)
        return np.array(json.loads(self.process.stdout.readline()))


archive = subprocess.run(["git", "archive", RELEASE, "relrecall"], cwd=HERE.parent, capture_output=True)
if archive.returncode:
    raise SystemExit(f"This needs a clone that has the commit {RELEASE}. Run: git fetch --unshallow")
with tempfile.TemporaryDirectory() as scratch:
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(scratch, filter="data")
    release, checkout = Version(scratch, Path(scratch, "before")), Version(HERE.parent, Path(scratch, "now"))
    with release.process, checkout.process:
        for case in checkout.cases:
            rounds = [
                [timed(functools.partial(each.run, case)) for each in (release, checkout)]
                for _ in range(sized(3, 1))
            ]
            (_, expected), (_, found) = rounds[-1]
            before, now = (
                statistics.median(seconds for seconds, _ in runs) for runs in zip(*rounds, strict=True)
            )
            gap = np.linalg.norm(found - expected) / np.linalg.norm(expected)
            if not gap <= 0.02:  # Adam magnifies rounding, by a query or two in an episode
                raise SystemExit(f"{case} differs from the release's by {gap:.1e}.")
            print(
                f"{case}: release {before:.3g} s, now {now:.3g} s, {before / now:.2f}x; relative difference {gap:.0e}",
                flush=True,
            )
