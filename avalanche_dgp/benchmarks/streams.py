"""Streams of tasks. With one seed, a shorter stream starts the longer one."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

import torch
from avalanche.benchmarks import CLScenario, benchmark_from_datasets
from torch import Tensor
from torchvision.transforms.functional import rotate

from avalanche_dgp.benchmarks.images import ImageData, Images, hold_out
from avalanche_dgp.benchmarks.task_dataset import TaskDataset
from avalanche_dgp.errors import DataError, OptionError
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.randomness import generator


class StreamOptions(TypedDict, total=False):
    """`validation` moves this share of the training data to a `valid_stream`, and `stopping`
    this share of the rest to a `stop_stream`. `train_samples` caps each task's training data, and
    `test_samples` its test and validation data. `train_transform` augments each training image. In
    the `scenario` "domain" or "class" every task label is 0, as in Avalanche, and in "class" each
    task's classes get new numbers."""

    scenario: str
    validation: float
    stopping: float
    train_samples: int | None
    test_samples: int | None
    train_transform: Callable[[Tensor], Any] | None


def permuted_benchmark(
    data: ImageData, n_tasks: int, *, seed: int = 0, **stream: Unpack[StreamOptions]
) -> CLScenario:
    """Each task, the first included, shuffles the pixel positions in its own way."""
    n_pixels = math.prod(data.input_shape[1:])
    orders = [
        torch.randperm(n_pixels, generator=generator("permutation", seed, task))
        for task in range(options.whole("n_tasks", n_tasks))
    ]
    return _benchmark(data, [(range(len(data.classes)), order) for order in orders], seed, **stream)


def repeated_benchmark(
    data: ImageData, n_tasks: int, *, seed: int = 0, **stream: Unpack[StreamOptions]
) -> CLScenario:
    """Every experience has the same samples, for when only the threat changes."""
    tasks = [(range(len(data.classes)), None)] * options.whole("n_tasks", n_tasks)
    return _benchmark(data, tasks, seed, **stream)


def rotation_angle(seed: int, task: int) -> int:
    return int(torch.randint(-180, 181, (), generator=generator("rotation", seed, task)))


def rotated_benchmark(
    data: ImageData, n_tasks: int, *, seed: int = 0, **stream: Unpack[StreamOptions]
) -> CLScenario:
    """Each task turns the images by whole degrees in [−180, 180], to the nearest pixel."""
    _, height, width = data.input_shape
    if min(height, width) < 2:
        raise DataError("Flat inputs cannot be rotated. Save them as [n, height, width].")
    positions = torch.arange(1.0, height * width + 1, dtype=torch.float64).view(1, height, width)
    turns = [
        rotate(positions, rotation_angle(seed, task)).flatten().long() - 1
        for task in range(options.whole("n_tasks", n_tasks))
    ]
    return _benchmark(data, [(range(len(data.classes)), turn) for turn in turns], seed, **stream)


def split_benchmark(
    data: ImageData,
    n_tasks: int,
    *,
    classes_per_task: int | None = None,
    class_order: Sequence[int] | str | None = None,
    seed: int = 0,
    **stream: Unpack[StreamOptions],
) -> CLScenario:
    """Each task has its own classes, labelled from 0.

    `class_order` is "random" by the seed, "natural" as in the data, or a list of classes.
    """
    n_classes, n_tasks = len(data.classes), options.whole("n_tasks", n_tasks)
    if classes_per_task is None:
        if n_classes % n_tasks or n_classes < 2 * n_tasks:
            raise OptionError(
                f"{n_classes} classes do not divide into {n_tasks} tasks of two or more. "
                "Change n_tasks, or set classes_per_task to leave some classes out."
            )
        classes_per_task = n_classes // n_tasks
    if n_tasks * options.whole("classes_per_task", classes_per_task, low=2) > n_classes:
        raise OptionError(
            f"{n_tasks} tasks of {classes_per_task} classes need more than the data's {n_classes} "
            "classes. Lower n_tasks or classes_per_task."
        )
    order = torch.randperm(n_classes, generator=generator("classes", seed))
    if isinstance(class_order, str):
        if options.choice("class_order", class_order, ("random", "natural")) == "natural":
            order = torch.arange(n_classes)
    elif class_order is not None:
        distinct = {*class_order} & {*range(n_classes)}
        if not n_tasks * classes_per_task <= len(distinct) == len(class_order):
            raise OptionError(
                f"class_order must list at least {n_tasks * classes_per_task} of the classes 0 to "
                f"{n_classes - 1}, and each only once."
            )
        order = torch.tensor(class_order)
    groups = order.split(classes_per_task)
    return _benchmark(data, [(group.tolist(), None) for group in groups[:n_tasks]], seed, **stream)


def _benchmark(
    data: ImageData,
    tasks: Sequence[tuple[Sequence[int], Tensor | None]],
    seed: int,
    *,
    scenario: str = "task",
    validation: float = 0.0,
    stopping: float = 0.0,
    train_samples: int | None = None,
    test_samples: int | None = None,
    train_transform: Callable[[Tensor], Any] | None = None,
) -> CLScenario:
    has_labels = options.choice("scenario", scenario, ("task", "domain", "class")) == "task"
    is_repeated = len(tasks) > 1 and tasks[0] is tasks[1]
    if scenario == "class" and (tasks[0][1] is not None or is_repeated):
        raise OptionError('These tasks all have the same classes. Use the scenario "domain".')
    size = len(tasks[0][0])
    labels = [
        torch.arange(size) + task * size * (scenario == "class") for task in range(len(tasks))
    ]
    parts: dict[str, tuple[Images, Tensor]] = {
        "train": (data.train, torch.arange(len(data.train.y))),
        "test": (data.test, torch.arange(len(data.test.y))),
    }
    if options.number("validation", validation, high=0.9):
        kept, held = hold_out(data.train.y, validation, "validation")
        parts |= {"train": (data.train, kept), "valid": (data.train, held)}
    if options.number("stopping", stopping, high=0.5):
        rest = parts["train"][1]
        kept, held = hold_out(data.train.y[rest], stopping, "stopping")
        parts |= {"train": (data.train, rest[kept]), "stop": (data.train, rest[held])}
    tested = "test_samples", test_samples
    caps = {"train": ("train_samples", train_samples), "test": tested, "valid": tested}
    streams: dict[str, list[Any]] = {name: [] for name in parts}
    for task, (classes, pixel_sources) in enumerate(tasks):
        relabel = torch.full((len(data.classes),), -1)
        relabel[list(classes)] = labels[task]
        for name, (images, candidates) in parts.items():
            indices = candidates[relabel[images.y[candidates]] >= 0]
            if name in caps and caps[name][1] is not None:
                source = generator("cap", seed, 0 if is_repeated else task)
                order = torch.randperm(len(indices), generator=source)
                indices = indices[order[: options.whole(*caps[name])]]
            if len(indices) == 0:
                raise DataError(f"Task {task} has no {name} samples. Give each class more images.")
            dataset = TaskDataset(
                images.x, indices, relabel[images.y[indices]], task * has_labels, pixel_sources
            )
            streams[name].append(
                dataset.for_avalanche(train_transform if name == "train" else None)
            )
    benchmark = benchmark_from_datasets(**streams)
    for stream in benchmark.streams.values():
        for task, (experience, (classes, sources)) in enumerate(zip(stream, tasks, strict=True)):
            experience.task_label, experience.task_labels = task * has_labels, [task * has_labels]
            experience.classes_in_this_experience = labels[task].tolist()
            experience.original_classes, experience.pixel_sources = list(classes), sources
    return benchmark
