"""Peak memory and step time at ten times the samples or tasks. Each case has its own process."""

import resource
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import numpy as np
import torch

from avalanche_dgp.harness.config.files import load_config
from avalanche_dgp.harness.run import assembly, catalog
from avalanche_dgp.harness.run.runner import run

from .setups import Ratio, Stopwatch, generated_data, setup


def measure() -> Iterator[Ratio]:
    for network, count in (("MLP", 300), ("AlexNet", 100), ("ResNet18", 100)):
        few, many = (
            _isolated(_train, network, 10 * count, {"options.dgp.n_samples": n, "n_tasks": 1}, 1)
            for n in (count, 10 * count)
        )
        work = f"Peak memory, {network}, n_samples={10 * count}"
        yield Ratio(work, f"n_samples={count}", many[0], few[0], "MiB", 1.2)


def measure_long_stream() -> Iterator[Ratio]:
    few, many = (_isolated(_train, "MLP", 1600, {"n_tasks": n}, None) for n in (10, 100))
    work, beyond = "Peak memory beyond the model's, MLP, 100 tasks", many[0] - many[2]
    yield Ratio(work, "10 tasks", beyond, few[0] - few[2], "MiB", 1.05)
    yield Ratio("Step in task 100, MLP", "in task 10", many[1], few[1], "ms", None)


def _isolated(work: Callable[..., Any], *arguments: Any) -> Any:
    # Forked from a fresh server: a spawned child would inherit this process's peak.
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        return pool.submit(work, *arguments).result()


def _train(
    network: str, size: int, settings: dict[str, Any], steps: int | None
) -> tuple[float, float, float]:
    """The process's peak resident memory, the step time in the last task, and the model's size."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    config, benchmark, model = setup(network, size, **settings)
    watch = Stopwatch(stop_after=steps)
    plugins = [*catalog.build_plugins(config), watch]
    assembly.build_strategy(config, model, plugins, torch.device("cpu")).train(
        benchmark.train_stream
    )
    weights = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
    return _peak(), 0 if steps else watch.milliseconds(), weights


def measure_ogd() -> Iterator[Ratio]:
    yield Ratio(
        "Peak memory, OGD, AlexNet, 10 × 300 gradients",
        "4 GB",
        _isolated(_ogd),
        4e9 / 2**20,
        "MiB",
        1,
    )


def _ogd() -> float:
    """A whole run with its checkpoints. Two steps per task suffice, since steps store nothing."""
    torch.set_num_threads(1)
    settings = {"method": "ogd", "epochs": 1, "train_samples": 300, "batch_size": 150, "lr": 0.001}
    config = load_config(
        "split-cifar100", settings | {"attacks": [], "epsilons": [], "similarity_samples": 0}
    )
    x = generated_data((3, 32, 32), 3000).train.x.numpy()
    with tempfile.TemporaryDirectory() as folder:
        y = np.arange(len(x)) % 100
        np.savez(f"{folder}/cifar100.npz", x_train=x, y_train=y, x_test=x[:100], y_test=y[:100])
        run(config, data=folder, out=folder, device="cpu", quiet=True)
    return _peak()


def _peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (
        20 if sys.platform == "darwin" else 10
    )
