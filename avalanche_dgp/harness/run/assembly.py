"""Builds the data, benchmark, model and strategy that a config describes."""

import inspect
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from avalanche.benchmarks import CLScenario
from avalanche.models import MultiTaskModule
from avalanche.training import Naive
from torch import Tensor, nn
from torchvision import transforms

from avalanche_dgp import benchmarks, models
from avalanche_dgp.benchmarks import FastLoaderPlugin, ImageData
from avalanche_dgp.benchmarks.loader import TensorLoader
from avalanche_dgp.benchmarks.streams import StreamOptions
from avalanche_dgp.errors import DataError, OptionError
from avalanche_dgp.harness.config.schema import Config
from avalanche_dgp.harness.run.catalog import builds_strategy
from avalanche_dgp.harness.run.learning_rate import LearningRate
from avalanche_dgp.integration.adapter import ModelCall, logits_of
from avalanche_dgp.integration.plugin import Strategy
from avalanche_dgp.integration.structure import per_task_modules
from avalanche_dgp.layers.linear_map import end_candidates
from avalanche_dgp.models.per_task import SeparateNetworks, TaskAwareModel, with_growing_head
from avalanche_dgp.registry import DATASETS, MODELS
from avalanche_dgp.runtime.options import suggestion
from avalanche_dgp.runtime.user_code import is_reference

_OPTIMIZERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def pick_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise OptionError(
            f"The device {name!r} cannot be used ({str(error).splitlines()[0]}). "
            "Give --device auto, cpu, cuda or cuda:N."
        ) from None


def load_data(config: Config, root: Path) -> ImageData:
    if config.dataset in DATASETS or is_reference(config.dataset):
        factory = DATASETS[config.dataset]
        accepted = inspect.signature(factory).parameters
        given = config.model_dump(
            include={"image_size", "pixel_max", "channels"}, exclude_none=True
        )
        if unused := [name for name in given if name not in accepted]:
            raise OptionError(f"{', '.join(unused)} cannot apply to {config.dataset}. Remove it.")
        data = factory(**given, **({"root": root} if "root" in accepted else {}))
        if not isinstance(data, ImageData):
            raise OptionError(f"{config.dataset} must return an ImageData, not {type(data)}.")
        return data
    size, white = config.image_size, config.pixel_max
    path = Path(config.dataset)
    if path.is_dir():
        return benchmarks.load_folder(path, image_size=size, pixel_max=white)
    if path.is_file():
        return benchmarks.load_npz(path, image_size=size, pixel_max=white, channels=config.channels)
    raise DataError(
        f"There is nothing at {path}.{suggestion(path.name, DATASETS)} "
        f"Set dataset to an .npz file, a folder of class folders, or {', '.join(DATASETS)}."
    )


def build_benchmark(config: Config, data: ImageData) -> CLScenario:
    stream = StreamOptions(
        scenario=config.scenario,
        validation=config.validation,
        stopping=config.stopping_share if config.patience else 0,
        train_samples=config.train_samples,
        test_samples=config.test_samples,
        train_transform=_augmentation(config, data),
    )
    if config.stream == "split":
        return benchmarks.split_benchmark(
            data,
            config.n_tasks,
            classes_per_task=config.classes_per_task,
            class_order=config.class_order,
            seed=config.seed,
            **stream,
        )
    if config.stream == "repeated":
        return benchmarks.repeated_benchmark(data, config.n_tasks, seed=config.seed, **stream)
    is_permuted = config.stream == "permuted"
    build = benchmarks.permuted_benchmark if is_permuted else benchmarks.rotated_benchmark
    return build(data, config.n_tasks, seed=config.seed, **stream)


def build_model(config: Config, data: ImageData, n_classes: int) -> nn.Module:
    """Without task labels, only a router can use parts per task."""
    if config.is_routed:
        return models.TaskRouter(_network(config, data, n_classes))
    if config.scenario == "task" and config.method != "separate":
        return _network(config, data, n_classes)
    shared = config.model_copy(update={"first_layer": "shared", "multi_head": False})
    network = _network(shared, data, n_classes)
    if config.method == "separate":
        return SeparateNetworks(network)
    if per_task_modules(network):
        raise OptionError(
            f"The model {config.model} has parts per task, and this scenario has no task labels. "
            "Add a router, as in --method frozen+router, or set scenario=task."
        )
    return with_growing_head(network) if config.scenario == "class" else network


def _network(config: Config, data: ImageData, n_classes: int) -> nn.Module:
    factory = MODELS[config.model]
    accepted = inspect.signature(factory).parameters
    offered: dict[str, Any] = {"input_shape": data.input_shape, "n_classes": n_classes}
    offered["num_classes"] = n_classes
    if not is_reference(config.model):
        offered |= {"first_layer": config.first_layer, "multi_head": config.multi_head}
        if "mean" in accepted:
            offered["mean"], offered["std"] = _channel_statistics(data.train.x)
    arguments = {k: v for k, v in offered.items() if k in accepted} | config.model_options
    try:
        model = factory(**arguments)
    except TypeError as error:
        raise OptionError(
            f"The model {config.model} cannot be built ({error}). It is offered input_shape and "
            "n_classes; give its other arguments in model_options."
        ) from error
    if not isinstance(model, nn.Module):
        raise OptionError(
            f"{config.model} must return a torch.nn.Module, not {type(model).__name__}."
        )
    if "first_layer" not in offered.keys() & accepted:
        model = _with_per_task_parts(model, config)
        _require_fit(model, config, data.input_shape, n_classes)
    return model


class _OneTaskAtATime(Naive):
    """Knows the task without reading it from the batch, which would stall a GPU at every step."""

    def _unpack_minibatch(self) -> None:
        super()._unpack_minibatch()
        # A plugin may bring in samples of other tasks, by a loader or by changing the batch.
        self.known_task = None, None
        if isinstance(self.dataloader, TensorLoader):
            self.known_task = self.mb_task_id, self.dataloader.view.source.task

    def forward(self) -> Tensor:
        labels, task = self.known_task
        if self.mb_task_id is labels and isinstance(self.model, MultiTaskModule):
            return logits_of(self.model(self.mb_x, task))
        return logits_of(super().forward())


def build_strategy(
    config: Config, model: nn.Module, plugins: list[Any], device: torch.device
) -> Strategy:
    rates: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay}
    parameters = model.to(device).parameters()
    optimizer: torch.optim.Optimizer
    if config.optimizer == "sgd":
        optimizer = torch.optim.SGD(parameters, momentum=config.momentum, **rates)
    else:
        # One pass over the weights in place of ten, which only a large model notices.
        rates["fused"] = sum(p.numel() for p in model.parameters()) > 10**5 or None
        optimizer = _OPTIMIZERS[config.optimizer](parameters, **rates)
    is_joint = config.method == "joint"
    kind = next(filter(builds_strategy, plugins), _OneTaskAtATime)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No loggers specified")
        strategy = kind(
            model=model,
            optimizer=optimizer,
            criterion=nn.CrossEntropyLoss(),
            # A joint batch holds at least one sample of each task.
            train_mb_size=max(config.batch_size, config.n_tasks if is_joint else 1),
            train_epochs=config.epochs,
            device=device,
            plugins=[
                FastLoaderPlugin(),
                LearningRate(config),
                *(p for p in plugins if p is not kind),
            ],
            evaluator=None,
        )
    # Even without metrics, the evaluator copies the experience eight times a step.
    strategy.plugins.remove(strategy.evaluator)
    return strategy


def _channel_statistics(images: Tensor) -> tuple[list[float], list[float]]:
    sample = images[:: max(1, len(images) // 2000)].double()
    std, mean = torch.std_mean(sample / (255 if images.dtype == torch.uint8 else 1), dim=(0, 2, 3))
    return mean.tolist(), std.clamp(min=1e-3).tolist()


def _augmentation(config: Config, data: ImageData) -> Callable[[Tensor], Tensor] | None:
    size = data.input_shape[1:]
    kinds = {
        "crop": transforms.RandomCrop(size, padding=max(1, min(size) // 8)),
        "flip": transforms.RandomHorizontalFlip(),
    }
    steps = [step for name, step in kinds.items() if name in config.augment]
    return transforms.Compose(steps) if steps else None


def _with_per_task_parts(model: nn.Module, config: Config) -> nn.Module:
    """Add what the config asks for, unless the model has arranged it by itself."""
    if any(isinstance(module, models.PerTask) for module in model.modules()):
        return model
    layers = end_candidates(model)
    needs_heads = config.multi_head and not per_task_modules(model) and len(layers) > 1
    if needs_heads:
        parent, _, child = layers[-1].name.rpartition(".")
        setattr(model.get_submodule(parent), child, models.PerTask(layers[-1].module))
    if config.first_layer != "shared":
        return models.per_task_first_layer(model, init=config.first_layer)
    return TaskAwareModel(model) if needs_heads else model


def _require_fit(model: nn.Module, config: Config, shape: tuple[int, ...], n_classes: int) -> None:
    try:
        with torch.no_grad():
            width = ModelCall(model.eval(), 0)(torch.zeros(2, *shape)).shape[1]
    except (RuntimeError, AssertionError) as error:
        raise OptionError(
            f"The model {config.model} cannot take input of shape {list(shape)} ({error}). "
            "Let its factory use the input_shape argument."
        ) from error
    finally:
        model.train()
    if width < n_classes and not any(hasattr(module, "masking") for module in model.modules()):
        raise OptionError(
            f"The model {config.model} has {width} outputs for {n_classes} classes. "
            "Let its factory use the n_classes argument."
        )
