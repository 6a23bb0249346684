"""One copy of a layer for each task."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from avalanche.models import IncrementalClassifier, MultiTaskModule, avalanche_forward
from torch import Tensor, nn

from avalanche_dgp.errors import IncompatibleError, OptionError
from avalanche_dgp.layers.linear_map import end_candidates
from avalanche_dgp.models.routes import Routes
from avalanche_dgp.models.task_routing import (
    NO_LABEL,
    MethodWrapper,
    TaskLabels,
    TaskRouted,
    by_task,
    missing_labels_error,
)
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.modes import also_when_recomputed


class PerTask(TaskRouted):
    """Call it as `layer(x, task_labels)`. The first task to be trained gets `layer` itself.

    Later tasks get a newly initialised copy (`init="fresh"`) or a copy of the last task's
    (`init="copy"`). A task that is not trained yet is refused, except in a strategy's own
    evaluation of a whole stream, where it borrows the last copy and adds none.

    Attributes:
        tasks: the task label of each of the `copies`.
        routes: if DGP or soft DGP has added them, they pick the copy where the label does not.
    """

    routes: Routes | None

    def __init__(self, layer: nn.Module, *, init: str = "fresh") -> None:
        super().__init__()
        self.init = options.choice("init", init, ("fresh", "copy"))
        if not isinstance(layer, nn.Module):
            raise OptionError(f"PerTask takes a layer, such as nn.Linear(784, 256), not {layer!r}.")
        if init == "fresh":
            _require_resettable(layer)
        self.copies = nn.ModuleList([layer])
        self.register_module("routes", None)
        self.tasks: list[int] = []
        self.ambient_task: TaskLabels = None
        self._under_test: set[int] = set()

    def __getattr__(self, name: str) -> Any:
        """Models read their first layer's attributes, such as its weight's dtype."""
        if name.startswith("_") or name in self._modules or "_under_test" not in vars(self):
            return super().__getattr__(name)
        return getattr(self.copies[(self.routes_of(self.ambient_task) or [-1])[-1]], name)

    def add_task(self, task: int) -> None:
        if task not in self.tasks:
            self.add_copy(task)

    def add_copy(self, task: int) -> int:
        """Returns its route."""
        if self.tasks:
            self.copies.append(self._new_copy())
        self.tasks.append(task)
        self.known_train_tasks_labels.add(task)
        return len(self.tasks) - 1

    def with_routes(self) -> Routes:
        if self.routes is None:
            self.routes = Routes().to(next(self.parameters()))
        return self.routes

    def routes_of(self, task: TaskLabels) -> list[int]:
        """The copies that an input with this label may take."""
        if not isinstance(task, int):
            return []
        if task == NO_LABEL and self.routes is not None:
            return list(range(len(self.tasks)))
        return [route for route, own in enumerate(self.tasks) if own == task]

    def adaptation(self, experience: Any) -> None:
        if not hasattr(experience, "task_labels") and self.routes is None:
            raise missing_labels_error(self)
        tasks = {int(label) for label in getattr(experience, "task_labels", ())}
        if not self.training:
            self._under_test = tasks
        for task in sorted(tasks) if self.training else ():
            self.add_task(task)

    def train(self, mode: bool = True) -> Self:
        """A strategy ends its evaluation by putting each module's mode back."""
        self._under_test = set()
        return super().train(mode)

    def forward(self, x: Tensor, task_labels: TaskLabels = NO_LABEL) -> Tensor:
        labels = task_labels if self.ambient_task is None else self.ambient_task
        if isinstance(labels, int) and self.routes is not None:
            return self.forward_single_task(x, labels)
        return super().forward(x, labels)

    def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
        among = self.routes_of(task_label)
        if self.routes is None or not among[1:]:
            return self.layer_of(task_label)(x)
        if not self.routes.n_routes:
            raise missing_labels_error(self)
        return self.routes.dispatch(x, lambda own, route: self.copies[route](own), among)

    def layer_of(self, task: int) -> nn.Module:
        if among := self.routes_of(task):
            return self.copies[among[-1]]
        if self.tasks and task not in self._under_test:
            raise IncompatibleError(
                f"PerTask has no layer for task {task}: it was trained on the tasks {self.tasks}. "
                "Give one of those. Strategies add a new one by themselves; in a loop of your own, "
                f"call add_task({task}) and give its parameters to the optimizer."
            )
        return self.copies[-1]

    def _new_copy(self) -> nn.Module:
        layer = copy.deepcopy(self.copies[-1])
        for module in layer.modules() if self.init == "fresh" else ():
            if reset := _reset_method(module):
                reset()
        return layer.train(self.training)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}tasks"] = torch.tensor(self.tasks, dtype=torch.long)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Grow to the stored tasks, so that a new model can load a trained one."""
        if (tasks := state_dict.pop(f"{prefix}tasks", None)) is not None:
            self.tasks = tasks.tolist()
            self.known_train_tasks_labels = set(self.tasks)
            del self.copies[max(1, len(self.tasks)) :]
            while len(self.copies) < len(self.tasks):
                self.copies.append(copy.deepcopy(self.copies[-1]))
            self.routes = self.with_routes() if f"{prefix}routes.means" in state_dict else None
        super()._load_from_state_dict(state_dict, prefix, *args)


class SeparateNetworks(PerTask):
    """A whole network for each task. Each starts as `network` is now, pretrained or not."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network, init="copy")
        self._untrained = [copy.deepcopy(network)]  # in a list, so that it is no part of the model

    def _new_copy(self) -> nn.Module:
        device = next(self.parameters()).device
        return copy.deepcopy(self._untrained[0]).to(device).train(self.training)


class TaskAwareModel(TaskRouted):
    """Tells the `PerTask` layers inside `model` the task, which `model` need not pass on."""

    routes_inside = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def adaptation(self, experience: Any) -> None:
        if not hasattr(experience, "task_labels"):
            raise missing_labels_error(self)
        if self.training:
            self.known_train_tasks_labels |= {int(label) for label in experience.task_labels}

    def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
        with also_when_recomputed(partial(_told, self.model, task_label)):
            return avalanche_forward(self.model, x, task_label)


class LabelWrapper(TaskAwareModel, MethodWrapper):
    """What DGP puts around a model that takes no task label, if the stream has them."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self._modules or "model" not in self._modules:
            return super().__getattr__(name)
        return getattr(self.model, name)

    def forward(self, x: Tensor, task_labels: TaskLabels = NO_LABEL, **extras: Any) -> Any:
        if task_labels is None or isinstance(task_labels, Tensor) or task_labels != NO_LABEL:
            return super().forward(x, task_labels)
        return self.model(x, **extras)


class SingleTask(nn.Module):
    """`model` for one task, called as `single(x)`. It passes `torch.export`."""

    def __init__(self, model: nn.Module, task: int) -> None:
        super().__init__()
        self.model, self.task, self.training = model, options.whole("task", task, low=0), False

    def forward(self, x: Tensor) -> Tensor:
        return avalanche_forward(self.model, x, self.task)


def per_task_first_layer(
    model: nn.Module, layer: str | None = None, *, init: str = "copy"
) -> TaskAwareModel:
    """Give each task its own first layer, as DGP and soft DGP do by themselves.

    `layer` names it; by default it is the first linear or convolutional layer that the model
    defines. The model is changed in place. Train and call the returned wrapper.
    """
    if any(isinstance(module, TaskAwareModel) for module in model.modules()):
        raise OptionError("This model has a first layer per task already. Use it as it is.")
    names = {module: name for name, module in model.named_modules()}
    if layer is None:
        if not (maps := end_candidates(model)):
            raise OptionError("The model has no linear or convolutional layer. Pass layer=NAME.")
        layer = names[maps[0].module]
    if layer not in names.values():
        raise OptionError(
            f"The model has no module {layer!r}.{options.suggestion(layer, names.values())} "
            "Use a name from model.named_modules()."
        )
    if not layer:
        return TaskAwareModel(PerTask(model, init=init))
    model.set_submodule(layer, PerTask(model.get_submodule(layer), init=init))
    return TaskAwareModel(model)


def with_copies(model: nn.Module, layer: str) -> None:
    """Make `layer` a `PerTask` in such a way that `model` is called as before."""
    model.set_submodule(layer, PerTask(model.get_submodule(layer), init="copy"))
    if isinstance(model, MultiTaskModule):
        vars(model)["forward"] = partial(_forward_told, model)


def _forward_told(model: Any, x: Tensor, *task_labels: Any, **named: Any) -> Any:
    def one_task(own: Tensor, task: int) -> Any:
        # In the form in which the model was given its labels.
        label = torch.full((len(own),), task, device=own.device) if are_many else task
        with also_when_recomputed(partial(_told, model, task)):
            return type(model).forward(model, own, label)

    labels = task_labels[0] if task_labels else named.get("task_labels")
    if labels is None:
        with also_when_recomputed(partial(_told, model, NO_LABEL)):
            return type(model).forward(model, x, *task_labels, **named)
    are_many = isinstance(labels, Tensor)
    return by_task(one_task, x, labels) if are_many else one_task(x, int(labels))


@contextmanager
def _told(model: nn.Module, task: TaskLabels) -> Iterator[None]:
    before = {m: m.ambient_task for m in model.modules() if isinstance(m, PerTask)}
    try:
        for layer in before:
            layer.ambient_task = task
        yield
    finally:
        for layer, earlier in before.items():
            layer.ambient_task = earlier


def with_growing_head(model: nn.Module) -> nn.Module:
    """Mask each output of the model's last layer until an experience brings its class."""
    if any(isinstance(module, IncrementalClassifier) for module in model.modules()):
        return model
    last = end_candidates(model)[-1]
    if not isinstance(last.module, nn.Linear) or last.module is model:
        raise OptionError(
            "The model must end in an nn.Linear inside it, or in an IncrementalClassifier, so "
            "that classes that have not come yet can be masked."
        )
    head = IncrementalClassifier(last.module.in_features, last.module.out_features)
    model.set_submodule(last.name, head)
    return model


def _reset_method(module: nn.Module) -> Any:
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def _require_resettable(layer: nn.Module) -> None:
    for module in layer.modules():
        if list(module.parameters(recurse=False)) and not _reset_method(module):
            raise OptionError(
                f"{type(module).__name__} has no reset_parameters(), so PerTask cannot make a "
                'fresh one. Add that method, or pass init="copy".'
            )
