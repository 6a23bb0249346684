"""Adapters on the real DINOv2, which is downloaded: the cost of a step, and the guarantee."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from avalanche_dgp import DGPPlugin, GPMPlugin, SoftDGPPlugin
from avalanche_dgp.harness.config import load_config
from avalanche_dgp.harness.run.assembly import build_benchmark, build_model, build_strategy
from avalanche_dgp.harness.run.catalog import build_plugins

from .setups import Ratio, Stopwatch, generated_data, in_turns, task_of_a_copy

# So few that thresholds of 1 leave room: each has ten tokens, and a layer has 384 inputs.
_SAMPLES = 16
_STEPS = 8


def _after_the_first_task(*method: Any, **settings: Any) -> tuple[Any, Any, Any]:
    torch.manual_seed(0)
    own = {"stream": "rotated", "n_tasks": 2, "method": "sgd", "epochs": _STEPS}
    config = load_config("lora-split-cifar100", own | settings)
    data = generated_data((3, 32, 32), config.train_samples or _SAMPLES)
    first, second = build_benchmark(config, data).train_stream
    plugins = [*build_plugins(config), *method, Stopwatch()]
    strategy = build_strategy(config, build_model(config, data, 10), plugins, torch.device("cpu"))
    strategy.train(first)
    return strategy, first, second


def _step(*method: Any) -> Callable[[], float]:
    strategy, _, second = _after_the_first_task(*method, epochs=1, train_samples=16 * _STEPS)
    return lambda: task_of_a_copy(strategy, second).milliseconds()


def _drift(*method: Any) -> float:
    strategy, first, second = _after_the_first_task(*method, train_samples=_SAMPLES)
    x = torch.stack([sample[0] for sample in first.dataset])
    before = strategy.model.eval()(x, 0).detach()
    strategy.train(second)
    return float(strategy.model.eval()(x, 0).detach().dist(before) / before.norm())


def measure(rounds: int) -> Iterator[Ratio]:
    methods = {"GPM": GPMPlugin, "DGP": DGPPlugin, "soft DGP": SoftDGPPlugin}
    steps = {name: _step(kind(n_samples=_SAMPLES)) for name, kind in methods.items()}
    times = in_turns({"plain": _step(), **steps}, rounds)
    for name in methods:
        yield Ratio(f"Step of {name}", "plain LoRA", times[name], times["plain"], "ms", 1.05)
    exact = {"GPM": GPMPlugin(threshold=1), "DGP": DGPPlugin(threshold=1, gradient_threshold=1)}
    plain = _drift()
    for name, plugin in exact.items():
        work = f"Drift of old logits, {name} with thresholds of 1"
        yield Ratio(work, "plain LoRA", _drift(plugin), plain, "of their norm", None)
