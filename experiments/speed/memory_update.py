"""The update after the second task: DGP's two subspaces against textbook GPM's one."""

import copy
from collections.abc import Iterator

import numpy as np
import torch

from avalanche_dgp import DGPPlugin
from avalanche_dgp.harness.run.assembly import build_strategy
from avalanche_dgp.projection.advice import Advice
from avalanche_dgp.projection.reservoir import Reservoir
from avalanche_dgp.projection.task import Task

from .setups import Ratio, in_turns, seconds, setup
from .textbook import update_memory


def measure(rounds: int) -> Iterator[Ratio]:
    for network, limit in (("AlexNet", 0.5), ("ResNet18", 0.4)):
        times = _compare(network, rounds)
        yield Ratio(
            f"Memory update, {network}",
            "textbook GPM",
            times["ours"],
            times["textbook"],
            "s",
            limit,
        )


def _compare(network: str, rounds: int) -> dict[str, float]:
    config, benchmark, model = setup(network, 100)
    options, (first, second) = config.options["dgp"], benchmark.train_stream
    plugin = DGPPlugin(**options)
    strategy = build_strategy(config, model, [plugin], torch.device("cpu"))
    strategy.train(first)
    state = plugin.state
    strategy.train(second)
    x = [torch.stack([sample[0] for sample in task.dataset]) for task in (first, second)]
    bases = {name: np.zeros((width, 0), np.float32) for name, width in state.widths.items()}
    update_memory(model, x[0], 0, bases, options["threshold"])

    def ours() -> float:
        strategy.experience = second
        task = Task(plugin.setup, strategy, Advice())

        def update() -> None:
            for memory in task.remembered(state, Reservoir.of_whole(second)).memories.values():
                plugin.projector(memory)  # the textbook builds its projectors too

        return seconds(update)

    def textbook() -> float:
        return seconds(
            lambda: update_memory(model, x[1], 1, copy.copy(bases), options["threshold"])
        )

    return in_turns({"ours": ours, "textbook": textbook}, rounds)
