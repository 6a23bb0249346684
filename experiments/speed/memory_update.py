"""The update after the second task: DGP's two subspaces against textbook GPM's one."""

import copy
from collections.abc import Iterator

import numpy as np
import torch
from avalanche_dgp.projection.experience import Experience

from avalanche_dgp import DGPPlugin
from avalanche_dgp.harness.run.assembly import build_strategy
from avalanche_dgp.integration.lifetimes import lifetimes
from avalanche_dgp.layers.linear_map import linear_maps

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
    state = plugin.state_dict()
    strategy.train(second)
    x = [torch.stack([sample[0] for sample in task.dataset]) for task in (first, second)]
    bases = {name: np.zeros((width, 0), np.float32) for name, width in state["widths"].items()}
    update_memory(model, x[0], 0, bases, options["threshold"])

    def ours() -> float:
        plugin.load_state_dict(state)
        strategy.experience = second
        experience = Experience(plugin, strategy, None)

        def update() -> None:
            experience.end()
            layers = [layer for layer in linear_maps(model) if layer.name in bases]
            plugin.constraints(layers, plugin.state)  # the textbook builds its projectors too

        with lifetimes(strategy).experience:
            return seconds(update)

    def textbook() -> float:
        return seconds(
            lambda: update_memory(model, x[1], 1, copy.copy(bases), options["threshold"])
        )

    return in_turns({"ours": ours, "textbook": textbook}, rounds)
