"""Networks, data and strategies for the benchmark."""

import copy
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from avalanche.core import SupervisedPlugin

from avalanche_dgp.benchmarks import ImageData, Images
from avalanche_dgp.core.projector import CompiledProjector, Projector
from avalanche_dgp.harness.config.files import load_config
from avalanche_dgp.harness.config.schema import Config
from avalanche_dgp.harness.run import assembly

PRESETS = {"MLP": "permuted-mnist", "AlexNet": "split-cifar100", "ResNet18": "split-mini-imagenet"}
SHAPES = {"MLP": (1, 28, 28), "AlexNet": (3, 32, 32), "ResNet18": (3, 84, 84)}


class Ratio(NamedTuple):
    """`ours` over `other`, in `unit`. The target is met if the ratio is at most `limit`."""

    work: str
    against: str
    ours: float
    other: float
    unit: str
    limit: float | None


def generated_data(shape: tuple[int, ...], size: int) -> ImageData:
    """Smooth shapes with some noise, so that spectra fall off as they do for photographs."""
    coarse = F.interpolate(torch.rand(size, shape[0], 5, 5), shape[1:], mode="bilinear")
    images = Images(
        (coarse.mul_(0.9).add_(torch.rand_like(coarse), alpha=0.1) * 255).byte(),
        torch.arange(size) % 10,
    )
    return ImageData(images, images, list("0123456789"))


def setup(network: str, size: int, **settings: Any) -> tuple[Config, Any, torch.nn.Module]:
    """The paper's config for the network, on generated data. The rate is too small to diverge."""
    torch.manual_seed(0)
    base = {"stream": "rotated", "n_tasks": 2, "epochs": 1, "lr": 1e-6}
    config = load_config(PRESETS[network], base | settings)
    data = generated_data(SHAPES[network], size)
    return config, assembly.build_benchmark(config, data), assembly.build_model(config, data, 10)


class Stopwatch(SupervisedPlugin):
    """Times the gaps between the ends of steps, so that every part of a step counts."""

    def __init__(self, stop_after: int | None = None) -> None:
        super().__init__()
        self.stop_after = stop_after

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self.ends: list[float] = []

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        self.ends.append(time.perf_counter())
        if len(self.ends) == self.stop_after:
            strategy.stop_training()

    def milliseconds(self) -> float:
        gaps = [later - earlier for earlier, later in pairwise(self.ends)]
        return 1000 * statistics.median(gaps)

    def mean_milliseconds(self) -> float:
        """For work that only some steps do, which the median would hide."""
        return 1000 * (self.ends[-1] - self.ends[0]) / (len(self.ends) - 1)


def task_of_a_copy(strategy: Any, experience: Any) -> Stopwatch:
    """Each round starts from the same state."""
    (own := copy.deepcopy(strategy)).train(experience)
    return next(p for p in own.plugins if isinstance(p, Stopwatch))


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def product_milliseconds(rows: int, basis: torch.Tensor, strength: float = 1) -> float:
    """One bare projection of so many rows, with nothing of a step around it."""
    projector = Projector(basis, torch.full(basis.shape[1:], strength))
    compiled = CompiledProjector(projector, torch.device("cpu"), torch.float32)
    x = torch.randn(rows, len(basis))
    return 1000 * statistics.median(
        seconds(partial(compiled.project_, x.clone())) for _ in range(15)
    )


def in_turns(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Medians over rounds in which all take turns, so that a slow spell hits them alike."""
    times = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(row[name] for row in times) for name in contenders}
