"""Teaches a `TaskRouter`, so that parts per task work without task labels."""

from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch

from avalanche_dgp.errors import IncompatibleError
from avalanche_dgp.integration import online
from avalanche_dgp.integration.batches import task_batches
from avalanche_dgp.integration.lifetimes import lifetimes
from avalanche_dgp.integration.plugin import Plugin, Strategy, refuse
from avalanche_dgp.integration.structure import base_model
from avalanche_dgp.integration.summaries import samples_to_summarise
from avalanche_dgp.models.router import TaskRouter
from avalanche_dgp.registry import METHODS
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.randomness import private_randomness


@METHODS.register("router")
class TaskRouterPlugin(Plugin):
    """Gives each experience a route of its own, and trains it there.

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
        self._evaluation = ExitStack()

    def before_training(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        refuse(self, strategy, {"JointTraining": "it has no experiences to tell apart"})
        _router(strategy)
        super().before_training(strategy)

    def before_train_dataset_adaptation(
        self, strategy: Strategy, *args: Any, **kwargs: Any
    ) -> None:
        if online.is_online(strategy.experience):
            raise IncompatibleError(
                "Each small experience of an online stream would get a route. Train on whole "
                "experiences, or use MomentReplayPlugin."
            )
        # The route exists from the start, so that validation can reach it.
        route = _router(strategy).new_route(self._class_means(strategy))
        lifetimes(strategy).experience.enter_context(route)
        lifetimes(strategy).experience.callback(self._evaluation.close)  # it may be interrupted

    def before_eval(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """An evaluation in the middle of training is not told the route either."""
        if (router := _router(strategy)).pinned_route is not None:
            self._evaluation.enter_context(router.pinned(None))

    def after_eval(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        self._evaluation.close()

    def _class_means(self, strategy: Strategy) -> torch.Tensor:
        seed = "routes", self.seed, _router(strategy).n_routes
        indices = samples_to_summarise(self, strategy, self.n_samples, *seed)
        sums: dict[int, Any] = defaultdict(int)
        counts: dict[int, int] = defaultdict(int)
        with private_randomness(*seed):
            for batch in task_batches(strategy.experience.dataset, indices, 256, strategy):
                labels = batch.y if batch.has_classes else torch.zeros(len(batch.x))
                for label in labels.unique().tolist():
                    members = batch.x[labels == label]
                    sums[label] += members.float().sum(0)
                    counts[label] += len(members)
        return torch.stack([sums[label] / counts[label] for label in sorted(sums)])


def _router(strategy: Strategy) -> TaskRouter:
    if not isinstance(router := base_model(strategy), TaskRouter):
        raise IncompatibleError(
            "TaskRouterPlugin needs the strategy's model to be a TaskRouter, as in "
            "TaskRouter(per_task_first_layer(model))."
        )
    return router
