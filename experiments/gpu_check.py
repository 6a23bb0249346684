"""Tests the guarantee, mixed precision and resuming on a GPU, and times a step there."""

import argparse
import json
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from avalanche.core import SupervisedPlugin

from avalanche_dgp import load_checkpoint, save_checkpoint
from avalanche_dgp.harness.config import load_config
from avalanche_dgp.harness.run import provenance
from avalanche_dgp.harness.run.runner import Run
from avalanche_dgp.runtime.modes import full_precision, repeatable
from avalanche_dgp.runtime.storage import write_text

# Digits come with scikit-learn, so nothing is downloaded.
_BASE = {"dataset": "digits", "stream": "rotated", "classes_per_task": None, "n_tasks": 2}
_BASE |= {"epochs": 2, "train_samples": 8, "batch_size": 4, "model_options.filters": [4, 8, 64, 64]}
_EXACT = {"method": "dgp", "options.dgp.threshold": 1.0, "options.dgp.gradient_threshold": 1.0}
_TIMED = {"train_samples": None, "batch_size": 128, "epochs": 10}
_TIMED |= {"model_options.filters": [32, 64, 128, 128]}


def _built(device: torch.device, settings: dict[str, Any], *watchers: Any) -> tuple[Any, Any]:
    run = Run(load_config("robust-split-cifar100", _BASE | settings), Path(), device, quiet=True)
    return run.strategy(*watchers), run.benchmark.train_stream


def drift(device: torch.device, settings: dict[str, Any]) -> float:
    """The relative change of the first task's logits while the second is learnt."""
    strategy, stream = _built(device, settings)
    x, logits = torch.stack([x for x, *_ in stream[0].dataset]).to(device), []
    for experience in stream:
        strategy.train(experience)
        with torch.no_grad(), full_precision(device):
            logits.append(strategy.model.eval()(x, 0))
    return float((logits[1] - logits[0]).norm() / logits[0].norm())


def guarantee(device: torch.device, precision: str = "float32") -> dict[str, Any]:
    kept = drift(device, _EXACT | {"precision": precision})
    control = drift(device, {"method": "sgd", "precision": precision})
    return {"passed": kept < 1e-3 and control > 10 * kept, "drift": kept, "control": control}


def resume(device: torch.device) -> dict[str, Any]:
    (whole, stream), (resumed, _) = _built(device, {}), _built(device, {})
    with TemporaryDirectory() as folder, repeatable():
        whole.train(stream[0])
        save_checkpoint(whole, path := Path(folder) / "checkpoint.pt")
        whole.train(stream[1])
        load_checkpoint(resumed, path, stream)
        resumed.train(stream[1])
    ours, theirs = whole.model.state_dict(), resumed.model.state_dict()
    differing = [name for name in ours if not ours[name].equal(theirs[name])]
    return {"passed": not differing, "differing": differing}


class _Stopwatch(SupervisedPlugin):
    """Waits for the device only between epochs."""

    leaves_gradients_alone = True

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.ends: list[float] = []

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        strategy.loss.item()
        self.ends.append(1000 * time.perf_counter() / len(strategy.dataloader))


def step_times(device: torch.device, settings: dict[str, Any] = _TIMED) -> dict[str, Any]:
    """In milliseconds, in the second task under adversarial training."""
    times = {}
    for method in ("soft-dgp", "sgd"):
        strategy, stream = _built(device, settings | {"method": method}, watch := _Stopwatch())
        strategy.train(stream)
        times[method] = median(later - earlier for earlier, later in pairwise(watch.ends))
    return times | {"ratio": times["soft-dgp"] / times["sgd"]}


CHECKS: dict[str, Callable[[torch.device], dict[str, Any]]] = {
    "guarantee": guarantee,
    "guarantee in bfloat16": lambda device: guarantee(device, "bfloat16"),
    "resume": resume,
    "milliseconds a step": step_times,
}


def report(device: torch.device, out: Path) -> int:
    found = {}
    for name, check in CHECKS.items():
        try:
            found[name] = check(device)
        except Exception as error:  # the other checks still tell something
            found[name] = {"passed": False, "error": repr(error)}
        print(name, found[name], flush=True)
    header = {"format": "avalanche-dgp GPU check", "version": 1, "commit": provenance.commit()}
    header |= {"hardware": provenance.hardware(device), "versions": provenance.versions()}
    write_text(out, json.dumps(header | {"checks": found}, indent=1) + "\n")
    return int(not all(own.get("passed", True) for own in found.values()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="runs/gpu-check.json", help="(%(default)s)")
    out, device = parser.parse_args().out, torch.accelerator.current_accelerator(True)
    if device is None:
        sys.exit("torch finds no GPU, so nothing was checked. Run this on a machine with one.")
    return report(device, out)


if __name__ == "__main__":
    sys.exit(main())
