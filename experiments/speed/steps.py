"""One training step with IGR: unprojected, textbook and ours."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from avalanche_dgp import DGPPlugin, GPMPlugin, IGRPlugin, SoftDGPPlugin, TRGPPlugin
from avalanche_dgp.harness.config import load_config
from avalanche_dgp.harness.run.assembly import build_benchmark, build_model, build_strategy
from avalanche_dgp.harness.run.catalog import build_plugins

from .setups import (
    Ratio,
    Stopwatch,
    generated_data,
    in_turns,
    product_milliseconds,
    setup,
    task_of_a_copy,
)
from .textbook import DenseProjection


class Case(NamedTuple):
    network: str
    batch: int
    optimizer: str
    steps: int  # per round
    limit: float | None  # against an unprojected step
    directions: int = 1000  # stored in the widest layer
    rounds_factor: int = 1


CASES = [
    Case("AlexNet", 10, "sgd", 12, 1.4),
    Case("AlexNet", 64, "sgd", 6, None),
    *(Case("AlexNet", 10, name, 14, 1.3) for name in ("adam", "adamw")),
    *(Case("AlexNet", 64, name, 10, 1.15) for name in ("adam", "adamw")),
    *(Case("ResNet18", 10, name, 14, limit) for name, limit in (("sgd", 1.4), ("adam", 1.3))),
    *(Case("ResNet18", 64, name, 6, 1.15) for name in ("sgd", "adam")),
    # Half of the layer is our dearest case, and 224 about what the first task of MNIST leaves.
    # The MLP's contenders are close and its rounds are short, so it gets more of them.
    *(Case("MLP", 32, "sgd", 60, None, size, rounds_factor=7) for size in (128, 224)),
]


def measure(rounds: int) -> Iterator[Ratio]:
    for case in CASES:
        times = _compare(case, case.rounds_factor * rounds)
        work = (
            f"Step, {case.network}, batch {case.batch}, {case.optimizer}, "
            f"{case.directions:,} directions"
        )
        yield Ratio(work, "unprojected", times["ours"], times["unprojected"], "ms", case.limit)
        limit = 1 / 3.5 if case == CASES[0] else 1
        yield Ratio(work, "textbook", times["ours"], times["textbook"], "ms", limit)
        if case[:3] == ("ResNet18", 10, "adam"):
            work = "Its correction's products alone"
            yield Ratio(
                work, "an unprojected step", times["bare"], times["unprojected"], "ms", None
            )


def _compare(case: Case, rounds: int) -> dict[str, float]:
    settings = {"batch_size": case.batch, "optimizer": case.optimizer}
    settings["weight_decay"] = 0.01 if case.optimizer == "adamw" else 0.0
    config, benchmark, model = setup(case.network, case.batch * case.steps, **settings)
    first = DGPPlugin(n_samples=2)
    build_strategy(config, model, [first], torch.device("cpu")).train(benchmark.train_stream[0])
    # Every layer stores the same share of its directions as the widest.
    state = first.state_dict()
    share = case.directions / max(state["widths"].values())
    for name, width in state["widths"].items():
        basis = torch.linalg.qr(torch.randn(width, round(share * width)).double()).Q
        energy = torch.ones(basis.shape[1]).double()
        state["memories"][name] = {"pool.basis": basis, "pool.energy": energy}
    textbook = DenseProjection({name: m["pool.basis"] for name, m in state["memories"].items()})

    def ours() -> list[Any]:
        plugin = DGPPlugin(n_samples=2)
        plugin.load_state_dict(state)
        return [plugin]

    def time_steps(plugins: Any) -> float:
        watch = Stopwatch()
        everything = [IGRPlugin(weight=0.1), *plugins(), watch]
        strategy = build_strategy(config, copy.deepcopy(model), everything, torch.device("cpu"))
        strategy.train(benchmark.train_stream[1])
        return watch.milliseconds()

    contenders = {"unprojected": list, "textbook": lambda: [textbook], "ours": ours}
    times = in_turns({name: partial(time_steps, make) for name, make in contenders.items()}, rounds)
    bare = [
        product_milliseconds(len(model.get_submodule(name).weight), memory["pool.basis"])
        for name, memory in state["memories"].items()
    ]
    return times | {"bare": sum(bare)}


def measure_trgp(rounds: int) -> Iterator[Ratio]:
    """The third task, in which each layer has two regions."""
    settings = {"stream": "rotated", "n_tasks": 3, "epochs": 1, "lr": 1e-6}
    config = load_config("decoupling-cifar100", settings)
    data = generated_data((3, 32, 32), 8 * config.batch_size)
    *earlier, last = build_benchmark(config, data).train_stream

    def prepared(plugin: Any) -> Callable[[], float]:
        watch = Stopwatch()
        strategy = build_strategy(
            config, build_model(config, data, 10), [plugin, watch], torch.device("cpu")
        )
        strategy.train(earlier)
        state = plugin.state_dict()

        def time_steps() -> float:
            plugin.load_state_dict(state)
            plugin.accept_weights()
            strategy.train(last)
            return watch.milliseconds()

        return time_steps

    options = {"threshold": 0.97, "n_samples": 125}
    plugins = {"gpm": GPMPlugin(**options), "trgp": TRGPPlugin(trust_threshold=0, **options)}
    times = in_turns({name: prepared(plugin) for name, plugin in plugins.items()}, rounds)
    yield Ratio(
        "Step of TRGP, GPM's AlexNet, batch 64", "GPM", times["trgp"], times["gpm"], "ms", 1.3
    )


def measure_soft(rounds: int) -> Iterator[Ratio]:
    """The second task of `robust-split-cifar100`, with its adversarial training."""
    settings = {"stream": "rotated", "n_tasks": 2, "epochs": 1, "method": "sgd"}
    config = load_config("robust-split-cifar100", settings)
    data = generated_data((3, 32, 32), 17 * config.batch_size)
    first, second = build_benchmark(config, data).train_stream

    def prepared(*method: Any) -> Callable[[], float]:
        plugins = [*build_plugins(config), *method, Stopwatch()]
        strategy = build_strategy(
            config, build_model(config, data, 10), plugins, torch.device("cpu")
        )
        strategy.train(first)
        return lambda: task_of_a_copy(strategy, second).mean_milliseconds()

    times = in_turns({"soft": prepared(SoftDGPPlugin()), "plain": prepared()}, rounds)
    work = f"Step of soft DGP, ConvNet, batch {config.batch_size}, adversarial training"
    yield Ratio(work, "unprojected", times["soft"], times["plain"], "ms", 1.1)


def measure_dropout(rounds: int) -> Iterator[Ratio]:
    config, benchmark, model = setup("AlexNet", 8 * 64, batch_size=64)
    stock = copy.deepcopy(model)
    for name, layer in stock.body.named_children():
        if isinstance(layer, torch.nn.Dropout):
            setattr(stock.body, name, torch.nn.Dropout(layer.p))

    def time_steps(network: torch.nn.Module) -> float:
        watch = Stopwatch()
        build_strategy(config, network, [watch], torch.device("cpu")).train(
            benchmark.train_stream[0]
        )
        return watch.milliseconds()

    times = in_turns(
        {"ours": partial(time_steps, model), "torch": partial(time_steps, stock)}, rounds
    )
    yield Ratio(
        "Step without IGR, AlexNet, batch 64",
        "with torch's dropout",
        times["ours"],
        times["torch"],
        "ms",
        1,
    )
