"""A whole `robust-split-cifar100` run, against the last release with the same attacks."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from avalanche_dgp.harness.results import load_results
from avalanche_dgp.harness.run.precision import has_bfloat16

from .setups import Ratio, seconds

RELEASE, ROOT = "54d936f", Path(__file__).parents[2]
_SETTINGS = ["attacks=[pgd,pgd-curve,apgd]", "lr_schedule=cosine", "later_lr=0.003"]
_SETTINGS += ["options.soft-dgp.stiffness=2000"]


def measure(data: Path | None) -> Iterator[Ratio]:
    """It needs real data, and a clone with the release in its history."""
    if data is None:
        return
    precision = "bfloat16" if has_bfloat16(torch.device("cpu")) else "float32"
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["git", "clone", "-q", "--no-checkout", ROOT, folder], check=True)
        subprocess.run(["git", "checkout", "-q", RELEASE], cwd=folder, check=True)
        figures = zip(_run(ROOT, data, precision), _run(Path(folder), data, "float32"), strict=True)
    work = f"A run of `robust-split-cifar100`, {precision}"
    yield Ratio(work, "the last release in float32", *next(figures), "s", 0.5)
    yield Ratio(work, "its robust accuracy", *next(figures), "%", None)


def _run(source: Path, data: Path, precision: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "avalanche_dgp", "run", "robust-split-cifar100"]
        command += ["--data", data.resolve(), "--out", out, "--device", "cpu"]
        command += ["--method", "soft-dgp", "--set", *_SETTINGS, f"precision={precision}"]
        options = {"cwd": source, "env": os.environ | {"OMP_NUM_THREADS": "1"}}
        time = seconds(lambda: subprocess.run(command, check=True, capture_output=True, **options))
        return time, load_results(out)[0].summary["pgd"].acc
