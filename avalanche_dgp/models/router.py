"""Gives a model with parts per task its task label, from the input alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from avalanche.models import DynamicModule, MultiTaskModule
from avalanche.models.dynamic_modules import avalanche_model_adaptation
from torch import Tensor

from avalanche_dgp.errors import IncompatibleError, OptionError
from avalanche_dgp.models.routes import Routes
from avalanche_dgp.models.task_routing import MASK_VALUE


class TaskRouter(DynamicModule, Routes):
    """Call it as `router(x)`. `TaskRouterPlugin` gives each experience a route, which is the task
    label that `model` gets. So heads and normalisation can be per task too."""

    mask_value = MASK_VALUE

    def __init__(self, model: MultiTaskModule) -> None:
        super().__init__()
        if not isinstance(model, MultiTaskModule):
            raise OptionError(
                f"{type(model).__name__} has no parts per task, so there is nothing to route. "
                "Use TaskRouter(per_task_first_layer(model))."
            )
        self.model, model._auto_adapt = model, False  # it must not see the stream's labels
        self._width = 0

    @contextmanager
    def new_route(self, means: Tensor) -> Iterator[None]:
        """Add a route to be trained. An error takes it away again."""
        before = self.means, self.routes, self.n_routes, self.trained_route
        try:
            self.trained_route = self.n_routes
            self.add_route(means)
            yield
        except BaseException:
            self.means, self.routes, self.n_routes, self.trained_route = before
            raise

    def adaptation(self, experience: Any) -> None:
        classes = list(getattr(experience, "classes_in_this_experience", [0]))
        self._width = max(self._width, int(max(classes)) + 1)
        if self.training and (route := self.trained_route) is not None:
            own = {"task_labels": [route], "task_label": route, "dataset": experience.dataset}
            relabelled = SimpleNamespace(classes_in_this_experience=classes, **own)
            avalanche_model_adaptation(self.model, relabelled)

    def forward(self, x: Tensor) -> Tensor:
        if self.training and not self.n_routes:
            raise IncompatibleError(
                "TaskRouter has no route yet. Train it with TaskRouterPlugin() in the strategy."
            )
        chooses = self.pinned_route is None and self.n_routes > 1
        if chooses and x.requires_grad and torch.is_grad_enabled():
            raise IncompatibleError(
                "A gradient does not show TaskRouter's choice, so an attack that follows it would "
                "overstate robustness. Give the router itself, with nothing around it, to "
                "measure_robustness or the metric, which cover each route within reach."
            )
        return self.dispatch(x, self._on_route, range(max(1, self.n_routes)))

    def _on_route(self, x: Tensor, route: int) -> Tensor:
        logits = getattr(output := self.model(x, route), "logits", output)
        return F.pad(logits, (0, max(0, self._width - logits.shape[1])), value=MASK_VALUE)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}width"] = torch.tensor(self._width)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        self._width = int(state_dict.pop(f"{prefix}width", self._width))
        super()._load_from_state_dict(state_dict, prefix, *args)
