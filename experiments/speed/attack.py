"""The sieve against the standard AutoAttack, on the first task of three trained models."""

from collections.abc import Iterator
from pathlib import Path

from avalanche_dgp import load_run
from avalanche_dgp.attacks import AutoAttack, Sieve
from avalanche_dgp.harness.config import load_config
from avalanche_dgp.harness.results import run_directory
from avalanche_dgp.harness.run.runner import run
from avalanche_dgp.metrics import measure_robustness

from .setups import Ratio, seconds

_UNMEASURED = {"attacks": [], "epsilons": [], "similarity_samples": 0}
_CIFAR = {"defense": "adversarial", "optimizer": "adam", "lr": 0.002, "batch_size": 128}
# The preset, its changes, the budget in grey levels, and the number of test images.
MODELS = {
    "MLP with IGR": ("permuted-mnist", {"n_tasks": 2, "epochs": 2}, 20, 1000),
    "MLP with the recipe": ("robust-permuted-mnist", {"n_tasks": 2, "epochs": 3}, 20, 1000),
    "AlexNet": (
        "split-cifar100",
        {"n_tasks": 1, "epochs": 8, "lr_schedule": "cosine", **_CIFAR},
        4,
        350,
    ),
}


def trained(name: str, data: Path, runs: Path) -> Path:
    preset, settings, _, _ = MODELS[name]
    config = load_config(preset, settings | _UNMEASURED)
    run(config, data=data, out=runs, device="cpu", quiet=True)
    return run_directory(config, runs)


def measure(data: Path | None, runs: Path, network: str) -> Iterator[Ratio]:
    """Generated images would say nothing here, so this needs real data."""
    for name, (_, _, levels, size) in MODELS.items() if data else []:
        if not name.startswith(network):
            continue
        finished, found = load_run(trained(name, data, runs), data=data), {}

        def attacked(kind: type, finished=finished, found=found, levels=levels, size=size) -> None:
            attacks, samples = {"a": kind(eps=levels / 255)}, finished.stream[0].dataset
            # Each at the size of batch that the bench gives it.
            batch = 1024 if kind is Sieve else 256
            counts = measure_robustness(
                finished.model, samples, attacks, n_samples=size, batch_size=batch
            )
            found[kind] = 100 * counts["a"].accuracy

        times = [seconds(lambda kind=kind: attacked(kind)) for kind in (Sieve, AutoAttack)]
        work = f"Sieve, {name}, {size:,} images"
        yield Ratio(work, "standard AutoAttack", *times, "s", 0.1)
        limit = 1 + 0.3 / found[AutoAttack]
        yield Ratio(work, "its robust accuracy", found[Sieve], found[AutoAttack], "%", limit)
