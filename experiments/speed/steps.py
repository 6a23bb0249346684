"""One training step with IGR: unprojected, textbook and ours."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from avalanche_dgp import DGPPlugin, IGRPlugin
from avalanche_dgp.harness.assembly import build_strategy

from .setups import Ratio, Stopwatch, in_turns, setup
from .textbook import DenseProjection

# Network, batch size, optimizer, steps per round, directions stored in the widest layer.
CASES = [
    ("AlexNet", 10, "sgd", 12, 1000),
    ("AlexNet", 64, "sgd", 6, 1000),
    ("AlexNet", 10, "adam", 8, 1000),
    ("AlexNet", 64, "adam", 6, 1000),
    ("MLP", 32, "sgd", 60, 128),  # half of the layer: our dearest case
    ("MLP", 32, "sgd", 60, 224),  # about what the first task of MNIST leaves
    ("ResNet18", 10, "sgd", 6, 1000),
]


def measure(rounds: int) -> Iterator[Ratio]:
    for case in CASES:
        # The MLP's contenders are close and its rounds are short, so it gets more of them.
        times = _compare(*case, 10 * rounds if case[0] == "MLP" else rounds)
        work = "Step, {0}, batch {1}, {2}, {4:,} directions".format(*case)
        is_headline = case == CASES[0]
        ours = times["ours"]
        yield Ratio(
            work, "unprojected", ours, times["unprojected"], "ms", 1.4 if is_headline else None
        )
        yield Ratio(work, "textbook", ours, times["textbook"], "ms", 1 / 3.5 if is_headline else 1)


def _compare(
    network: str, batch: int, optimizer: str, steps: int, directions: int, rounds: int
) -> dict[str, float]:
    config, benchmark, model = setup(network, batch * steps, batch_size=batch, optimizer=optimizer)
    first = DGPPlugin(n_samples=2)
    build_strategy(config, model, [first], torch.device("cpu")).train(benchmark.train_stream[0])
    # Every layer stores the same share of its directions as the widest.
    state = first.state_dict()
    share = directions / max(state["widths"].values())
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
    return in_turns({name: partial(time_steps, make) for name, make in contenders.items()}, rounds)
