"""Peak memory and step time at ten times the samples or tasks. Each case has its own process."""

import resource
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import torch

from avalanche_dgp.harness import assembly, catalog

from .setups import Ratio, Stopwatch, setup


def measure() -> Iterator[Ratio]:
    for network, count in (("MLP", 300), ("AlexNet", 100), ("ResNet18", 100)):
        few, many = (
            _isolated(network, 10 * count, {"options.dgp.n_samples": n, "n_tasks": 1}, 1)
            for n in (count, 10 * count)
        )
        work = f"Peak memory, {network}, n_samples={10 * count}"
        yield Ratio(work, f"n_samples={count}", many[0], few[0], "MiB", 1.2)
    few, many = (_isolated("MLP", 1600, {"n_tasks": n}, None) for n in (10, 100))
    yield Ratio("Peak memory, MLP, 100 tasks", "10 tasks", many[0], few[0], "MiB", 1.2)
    yield Ratio("Step in task 100, MLP", "in task 10", many[1], few[1], "ms", None)


def _isolated(*arguments: Any) -> tuple[float, float]:
    # Forked from a fresh server: a spawned child would inherit this process's peak.
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        return pool.submit(_train, *arguments).result()


def _train(
    network: str, size: int, settings: dict[str, Any], steps: int | None
) -> tuple[float, float]:
    """The process's peak resident memory, and the step time in the last task."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    config, benchmark, model = setup(network, size, **settings)
    watch = Stopwatch(stop_after=steps)
    plugins = [*catalog.build_plugins(config), watch]
    assembly.build_strategy(config, model, plugins, torch.device("cpu")).train(
        benchmark.train_stream
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2 ** (
        20 if sys.platform == "darwin" else 10
    ), 0 if steps else watch.milliseconds()
