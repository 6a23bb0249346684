"""Tiny streams and strategies, and the measurement of forgetting that most tests share."""

import copy
import struct
import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute, TaskLabels
from avalanche.benchmarks.utils.classification_dataset import (
    TaskAwareSupervisedClassificationDataset,
)
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import nn
from torch.utils.checkpoint import checkpoint

from avalanche_dgp import DGPPlugin
from avalanche_dgp.benchmarks import load_digits
from avalanche_dgp.integration.adapter import ActiveLogits
from avalanche_dgp.integration.structure import base_model

ROOT = Path(__file__).parents[1]


def random_tasks(shape=(24,), sizes=(6, 12), classes=((0, 1, 2),), dtype=torch.float32, seed=1):
    """The first task is small, so that it leaves the later ones room."""
    source, tasks = torch.Generator().manual_seed(seed), []
    for index, size in enumerate(sizes):
        labels = torch.tensor(classes[index % len(classes)])
        x = torch.rand(size, *shape, generator=source, dtype=dtype)
        tasks.append((x, labels[torch.arange(size) % len(labels)]))
    return tasks


def benchmark_of(tasks, labels="distinct"):
    """`labels` is "distinct", "zero" (all tasks have label 0) or None. Test data is train data."""

    def dataset(index, x, y):
        attributes = [DataAttribute(y.tolist(), "targets")]
        if labels:
            attributes.append(TaskLabels([index if labels == "distinct" else 0] * len(y)))
        kind = TaskAwareSupervisedClassificationDataset if labels else AvalancheDataset
        return kind([list(zip(x, y.tolist(), strict=True))], data_attributes=attributes)

    datasets = [dataset(index, x, y) for index, (x, y) in enumerate(tasks)]
    benchmark = benchmark_from_datasets(train=datasets, test=datasets)
    for stream in (benchmark.train_stream, benchmark.test_stream):
        for index, experience in enumerate(stream):
            experience.classes_in_this_experience = sorted(set(tasks[index][1].tolist()))
            if labels:
                experience.task_label = index if labels == "distinct" else 0
                experience.task_labels = [experience.task_label]
    return benchmark


def mlp(inputs=24, width=32, outputs=3, bias=True, activation=nn.Tanh):
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(inputs, width, bias),
        activation(),
        nn.Linear(width, width, bias),
        activation(),
        nn.Linear(width, outputs, bias),
    )


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.2)


def strategy_of(model, plugins=(), optimizer=sgd, kind=Naive, metrics=(), **options):
    options = {"train_mb_size": 6, "train_epochs": 3, "eval_mb_size": 64, **options}
    options.setdefault("criterion", nn.CrossEntropyLoss())
    return kind(
        model=model,
        optimizer=optimizer(model),
        plugins=list(plugins),
        evaluator=EvaluationPlugin(*metrics),
        **options,
    )


BARE = {"first_layer": "shared", "new_classes": "alone"}


def exact_dgp(**options):
    return DGPPlugin(
        **{"threshold": 1.0, "gradient_threshold": 1.0, "n_samples": None, **BARE, **options}
    )


def relative(new, old):
    return float((new - old).detach().norm() / old.detach().norm())


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def parameters_of(model):
    return {name: p.detach().clone() for name, p in base_model(model).named_parameters()}


def movement(model, before):
    """The largest relative change of a parameter that was there before, and kept its shape."""
    now = parameters_of(model)
    pairs = [(now[n], old) for n, old in before.items() if now[n].shape == old.shape and old.any()]
    return max(relative(new, old) for new, old in pairs)


class Forgetting(NamedTuple):
    drift: float
    moved: float


def forgetting(strategy, tasks, labels="distinct", observe=None, stream=None):
    """Train the first task, then the rest, and see how far `observe(forward, x)` has drifted."""
    stream = stream or list(benchmark_of(tasks, labels).train_stream)
    x, task = tasks[0][0], 0 if labels else None
    observe = observe or (lambda forward, x: forward(x))
    strategy.train(stream[0])
    units = ActiveLogits.find(strategy.model.eval(), task, x).units

    def look():
        forward = ActiveLogits.find(strategy.model.eval(), task, x).forward
        return observe(lambda z: forward(z)[:, units], x).detach().clone()

    old, before = look(), parameters_of(strategy.model)
    for experience in stream[1:]:
        strategy.train(experience)
    return Forgetting(relative(look(), old), movement(strategy.model, before))


def assert_keeps(build_model, tasks=None, plugin=exact_dgp, labels="distinct", **options):
    """With the plugin, old outputs stay while weights move. The control without it drifts."""
    tasks, model = tasks or random_tasks(), build_model()
    others = options.pop("others", list)
    control = strategy_of(copy.deepcopy(model), others(), **options)
    guarded = strategy_of(model, [plugin(), *others()], **options)
    kept = forgetting(guarded, tasks, labels)
    assert kept.drift < 1e-3
    assert kept.moved > 1e-3
    assert forgetting(control, tasks, labels).drift > max(3e-3, 10 * kept.drift)
    return guarded


def plugin_with(**callbacks):
    """A plugin whose callbacks are these functions of the strategy."""
    methods = {
        name: lambda self, strategy, _run=run, **kwargs: _run(strategy)
        for name, run in callbacks.items()
    }
    return type("Custom", (SupervisedPlugin,), methods)()


@contextmanager
def warnings_of(category):
    """Yields a list that holds the messages afterwards."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if warning.category is category]


class Checkpointed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


class Reentrant(Checkpointed):
    reentrant = True


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **{"cwd": ROOT, **options})
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def write_digits_as_mnist(root):
    (folder := root / "MNIST" / "raw").mkdir(parents=True)
    digits = load_digits()
    for prefix, part, repeats in [("train", digits.train, 8), ("t10k", digits.test, 1)]:
        x = torch.nn.functional.interpolate(part.x.float() / part.x.max(), size=28, mode="bilinear")
        for name, values in [("images-idx3", 255 * x[:, 0]), ("labels-idx1", part.y)]:
            values = values.repeat_interleave(repeats, 0).byte()
            header = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
            (folder / f"{prefix}-{name}-ubyte").write_bytes(header + values.numpy().tobytes())
