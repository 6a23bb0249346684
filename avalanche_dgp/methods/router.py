"""Gives experiences routes of their own, so that parts per task work without task labels."""

from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from avalanche_dgp.core.mixture import LEAST_SAMPLES
from avalanche_dgp.errors import IncompatibleError
from avalanche_dgp.integration import online
from avalanche_dgp.integration.batches import Batch
from avalanche_dgp.integration.lifetimes import lifetimes
from avalanche_dgp.integration.plugin import Plugin, Strategy, refuse
from avalanche_dgp.integration.structure import base_model
from avalanche_dgp.integration.summaries import distinct_by_class, large_classes, rows_of
from avalanche_dgp.layers.cut import input_of
from avalanche_dgp.models.per_task import PerTask
from avalanche_dgp.models.router import TaskRouter
from avalanche_dgp.models.routes import Routes
from avalanche_dgp.registry import METHODS
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.modes import evaluating

_SAMPLES = 2000
# An experience gets a route if this share of its samples would find it.
_TOLD_APART = 0.7


@METHODS.register("router")
class TaskRouterPlugin(Plugin):
    """Gives each experience a route of its own in a `TaskRouter`, and trains it there.

    It stores the mean input of each class, so a class of under 20 distinct samples is refused.
    It does not protect the shared layers: add `FrozenPlugin()` or `SoftDGPPlugin()` for that.

    Args:
        n_samples: training samples that the class means are taken from; None takes all.
    """

    leaves_gradients_alone = True

    def __init__(self, *, n_samples: int | None = 10_000, seed: int = 0) -> None:
        super().__init__()
        self.n_samples = options.sample_count(n_samples)
        self.seed = options.whole("seed", seed, low=0)

    def before_training(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        refuse(self, strategy, {"JointTraining": "it has no experiences to tell apart"})
        if not isinstance(base_model(strategy), TaskRouter):
            raise IncompatibleError(
                "TaskRouterPlugin needs the strategy's model to be a TaskRouter, as in "
                "TaskRouter(per_task_first_layer(model))."
            )
        super().before_training(strategy)

    def before_train_dataset_adaptation(
        self, strategy: Strategy, *args: Any, **kwargs: Any
    ) -> None:
        """The route exists from the start, so that validation can reach it."""
        if online.is_online(strategy.experience):
            raise IncompatibleError(
                "Each small experience of an online stream would get a route. Train on whole "
                "experiences, or use MomentReplayPlugin."
            )
        router: Any = base_model(strategy)
        seed = "routes", self.seed, router.n_routes
        classes = large_classes(self, strategy, self.n_samples, *seed).values()
        means = torch.stack([rows_of(strategy, members).mean(0) for members in classes])
        lifetimes(strategy).experience.enter_context(router.new_route(means))
        lifetimes(strategy).in_steps(partial(router.pinned, router.trained_route))


class FirstLayerRoutes(Plugin):
    """Lets the `PerTask` layer `name` find its copy by the input, where the label does not tell.

    With `splits`, an experience under a known label gets a copy if it lies far from the old ones.
    """

    leaves_gradients_alone = True

    def __init__(self, name: str, splits: bool) -> None:
        super().__init__()
        self.name, self.splits = name, splits

    def before_train_dataset_adaptation(
        self, strategy: Strategy, *args: Any, **kwargs: Any
    ) -> None:
        model, labels = base_model(strategy), online.task_labels(strategy.experience) or {0}
        layer = model.get_submodule(self.name)
        if len(labels) > 1 or not isinstance(layer, PerTask):
            return

        def at_the_layer(batch: Batch) -> Tensor:
            return input_of(layer, batch.call(model), batch.x).flatten(1)

        classes = distinct_by_class(strategy, _SAMPLES, "routes", len(layer.tasks)).values()
        groups = [own for own in classes if len(own) >= LEAST_SAMPLES] or [[*chain(*classes)]]
        with evaluating(model):
            rows = [rows_of(strategy, own, at_the_layer) for own in groups]
        (label,), routes = labels, layer.with_routes()
        has_means, known = len(rows[0]) >= LEAST_SAMPLES, layer.routes_of(label)
        may_split = self.splits and has_means and known and {*known} <= {*routes.routes.tolist()}
        if label not in layer.tasks or (may_split and _lies_apart(rows, routes, known)):
            routes.trained_route = layer.add_copy(label)
            if has_means:
                routes.add_route(torch.stack([own.mean(0) for own in rows]), routes.trained_route)
        elif known[1:]:
            chosen = routes.route(torch.cat(rows).to(routes.means.device), known)
            routes.trained_route = int(chosen.mode().values)
        lifetimes(strategy).in_steps(partial(routes.pinned, routes.trained_route))


def _lies_apart(rows: list[Tensor], routes: Routes, known: list[int]) -> bool:
    """The means of half of the samples must draw the other half away from the `known` routes."""
    old = routes.means[torch.isin(routes.routes, routes.routes.new_tensor(known))].float().cpu()
    new, held_out = torch.stack([r[::2].mean(0) for r in rows]), torch.cat([r[1::2] for r in rows])
    distances = [torch.cdist(held_out, means).amin(1) for means in (new, old)]
    return float(distances[0].lt(distances[1]).float().mean()) >= _TOLD_APART
