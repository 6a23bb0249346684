"""A small MLP under SGD, where any overhead shows: soft DGP's step, and moment replay's task."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from avalanche_dgp import MomentReplayPlugin, SoftDGPPlugin
from avalanche_dgp.harness.run.assembly import build_strategy

from .setups import Ratio, Stopwatch, in_turns, product_milliseconds, seconds, setup, task_of_a_copy

_SHARED = {"first_layer": "shared", "scenario": "domain"}


def measure_soft(rounds: int) -> Iterator[Ratio]:
    """With a shared first layer, since a copy of it would need no projection."""
    settings = _SHARED | {"batch_size": 10, "model_options.hidden": [100, 100]}

    def prepared(*method: Any) -> Any:
        config, benchmark, model = setup("MLP", 1610, **settings)
        strategy = build_strategy(config, model, [*method, Stopwatch()], torch.device("cpu"))
        strategy.train(benchmark.train_stream[0])
        return lambda: task_of_a_copy(strategy, benchmark.train_stream[1]).mean_milliseconds()

    contenders = {"soft": prepared(SoftDGPPlugin(first_layer="shared")), "plain": prepared()}
    times = in_turns(contenders, 3 * rounds)
    work = "Step of soft DGP, 784-100-100-10 MLP, batch 10, sgd"
    yield Ratio(work, "unprojected", times["soft"], times["plain"], "ms", 1.4)
    batch, whole = (product_milliseconds(rows, torch.eye(785), 0.5) for rows in (10, 100))
    work = "Its first layer's products alone: the batch's, and a sixteenth of the pull's"
    yield Ratio(work, "an unprojected step", batch + whole / 16, times["plain"], "ms", None)


def measure_moment_replay(rounds: int) -> Iterator[Ratio]:
    """A whole task of 1,600 images, from its draws to its new Gaussians."""
    config, benchmark, model = setup("MLP", 1600, **_SHARED, n_tasks=100)
    strategy, before = (
        build_strategy(config, model, [MomentReplayPlugin()], torch.device("cpu")),
        {},
    )
    for number, experience in enumerate(benchmark.train_stream, start=1):
        if number in (10, 100):
            before[number] = copy.deepcopy(strategy)
        strategy.train(experience)

    def task(number: int) -> float:
        own = copy.deepcopy(before[number])
        return seconds(lambda: own.train(benchmark.train_stream[number - 1]))

    times = in_turns({str(number): partial(task, number) for number in before}, 3 * rounds)
    yield Ratio("Task 100 of moment replay, MLP", "task 10", times["100"], times["10"], "s", 1.3)
