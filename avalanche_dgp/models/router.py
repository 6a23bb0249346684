"""Picks a model's per-task parts from the input alone, by the nearest class mean."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from avalanche.models import DynamicModule, MultiTaskModule
from avalanche.models.dynamic_modules import avalanche_model_adaptation
from torch import Tensor

from avalanche_dgp.errors import IncompatibleError, OptionError
from avalanche_dgp.models.task_routing import MASK_VALUE
from avalanche_dgp.runtime.patching import patched

# Any mean that stays ahead of another rules it out, and the nearest few do nearly all of that.
_RIVALS = 3


class TaskRouter(DynamicModule):
    """Call it as `router(x)`. `TaskRouterPlugin` gives each experience a route, which is the task
    label that `model` gets.

    Attributes:
        means, routes: the mean input of each class of each experience, and its route.
    """

    means: Tensor
    routes: Tensor
    mask_value = MASK_VALUE
    adds_buffers_per_task = True  # so a projection must not hold them as it does statistics
    pinned_route: int | None = None

    def __init__(self, model: MultiTaskModule) -> None:
        super().__init__()
        if not isinstance(model, MultiTaskModule):
            raise OptionError(
                f"{type(model).__name__} has no parts per task, so there is nothing to route. "
                "Use TaskRouter(per_task_first_layer(model))."
            )
        self.model, model._auto_adapt = model, False  # it must not see the stream's labels
        self.n_routes = self._width = 0
        self.register_buffer("means", torch.zeros(0, 0))
        self.register_buffer("routes", torch.zeros(0, dtype=torch.long))

    def pinned(self, route: int | None) -> AbstractContextManager[None]:
        """Within it every input takes this route."""
        return patched(self, "pinned_route", route)

    @property
    def chooses_routes(self) -> bool:
        return self.pinned_route is None and self.n_routes > 0

    @contextmanager
    def new_route(self, means: Tensor) -> Iterator[None]:
        """Add a route, and pin it while it is trained. An error takes it away again."""
        before = self.means, self.routes, self.n_routes
        try:
            self.add_route(means)
            with self.pinned(self.n_routes - 1):
                yield
        except BaseException:
            self.means, self.routes, self.n_routes = before
            raise

    def add_route(self, means: Tensor) -> None:
        means = means.flatten(1).to(self.means)
        self.means = torch.cat([self.means, means]) if self.n_routes else means
        self.routes = torch.cat([self.routes, self.routes.new_full([len(means)], self.n_routes)])
        self.n_routes += 1

    def adaptation(self, experience: Any) -> None:
        classes = list(getattr(experience, "classes_in_this_experience", [0]))
        self._width = max(self._width, int(max(classes)) + 1)
        if self.training and (route := self.pinned_route) is not None:
            own = {"task_labels": [route], "task_label": route, "dataset": experience.dataset}
            relabelled = SimpleNamespace(classes_in_this_experience=classes, **own)
            avalanche_model_adaptation(self.model, relabelled)

    def route(self, x: Tensor) -> Tensor:
        return self.routes[self._scores(x).argmax(1)]

    def forward(self, x: Tensor) -> Tensor:
        if self.training and not self.n_routes:
            raise IncompatibleError(
                "TaskRouter has no route yet. Train it with TaskRouterPlugin() in the strategy."
            )
        if not self.chooses_routes:
            return self._padded([self.model(x, self.pinned_route or 0)])[0]
        if torch.compiler.is_exporting():  # whose graph cannot depend on the data
            every = torch.stack(self._padded([self.model(x, r) for r in range(self.n_routes)]))
            return every[self.route(x), torch.arange(x.shape[0], device=x.device)]
        if x.requires_grad and torch.is_grad_enabled() and self.n_routes > 1:
            raise IncompatibleError(
                "A gradient does not show TaskRouter's choice, so an attack that follows it would "
                "overstate robustness. Give the router itself, with nothing around it, to "
                "measure_robustness or the metric, which cover each route within reach."
            )
        routes = self.route(x)
        members = {int(r): (routes == r).nonzero()[:, 0] for r in routes.unique()}
        outputs = self._padded([self.model(x[own], r) for r, own in members.items()])
        return torch.cat(outputs)[torch.cat([*members.values()]).argsort()]

    @torch.no_grad()
    def reachable(self, centre: Tensor, radius: Tensor, norm: str) -> Tensor:
        """`[n, routes]`: False where no input within `radius` of `centre` can take the route.

        `radius` is given for each input value. Scores are linear, so the least margin of mean s
        over mean r is the margin at the centre less the dual norm of (w_s − w_r) · radius.
        """
        means, radius = self.means.double(), radius.flatten(1).double()
        scores = self._scores(centre)
        rivals = scores.topk(min(_RIVALS, len(means))).indices
        is_open = torch.ones_like(scores, dtype=torch.bool)
        for rival in rivals.unique():
            own, gaps = (rivals == rival).any(1), means[rival] - means
            is_box = norm == "linf"
            slack = radius[own] @ gaps.abs().T if is_box else (radius[own] ** 2 @ gaps.T**2).sqrt()
            is_open[own] &= scores[own][:, rival, None] - scores[own] <= slack
        return torch.stack([is_open[:, self.routes == r].any(1) for r in range(self.n_routes)], 1)

    def _scores(self, x: Tensor) -> Tensor:
        """In float64 whatever the model's precision, or a certified route could flip."""
        means = self.means.double()
        return x.flatten(1).double() @ means.T - means.square().sum(1) / 2

    def _padded(self, outputs: list[Any]) -> list[Tensor]:
        logits = [getattr(output, "logits", output) for output in outputs]
        width = max(self._width, *(part.shape[1] for part in logits))
        return [F.pad(part, (0, width - part.shape[1]), value=MASK_VALUE) for part in logits]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}width"] = torch.tensor(self._width)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        self._width = int(state_dict.pop(f"{prefix}width", self._width))
        for name in ("means", "routes"):
            if (stored := state_dict.get(prefix + name)) is not None:
                setattr(self, name, stored.to(getattr(self, name), copy=True))
        self.n_routes = len(self.routes.unique())
        super()._load_from_state_dict(state_dict, prefix, *args)
