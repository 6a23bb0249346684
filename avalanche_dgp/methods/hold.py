"""Distillation of the features that an old task's head reads."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from avalanche_dgp.errors import IncompatibleError
from avalanche_dgp.integration import online
from avalanche_dgp.integration.adapter import ModelCall
from avalanche_dgp.integration.batches import current_batch
from avalanche_dgp.integration.lifetimes import lifetimes
from avalanche_dgp.integration.plugin import Plugin, Strategy, steps_by_itself
from avalanche_dgp.integration.structure import per_task_modules
from avalanche_dgp.methods.feature_hold import FirstWeights
from avalanche_dgp.projection.method import ExtraLoss
from avalanche_dgp.registry import METHODS
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.modes import evaluating
from avalanche_dgp.runtime.patching import patched


@METHODS.register("hold")
class HoldPlugin(Plugin):
    """Sends each batch through one old task's layers, and keeps their features as they were.

    The old tasks take turns, so a step costs the same however many there are. It needs task labels,
    and stores nothing.

    Args:
        weight: of the features' mean squared change, as a share of their variance.
    """

    leaves_gradients_alone = True

    def __init__(self, *, weight: float = 3.0) -> None:
        super().__init__()
        self.weight = options.number("weight", weight)
        self._extra_loss: ExtraLoss | None = None

    def before_training_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        experience = strategy.experience
        parts: list[Any] = per_task_modules(strategy.model)
        known = {task for part in parts for task in part.known_train_tasks_labels}
        has_labels = known and not online.Outlook.of(experience).repeats_labels
        if not has_labels or online.is_online(experience) or steps_by_itself(strategy):
            raise IncompatibleError(
                "HoldPlugin needs whole experiences with a task label each, a model that reads the "
                "label, and a strategy with one loss, such as Naive. Otherwise leave it out."
            )
        if old := sorted(known - online.task_labels(experience)):
            drift = partial(_drift, strategy, FirstWeights(strategy), dict.fromkeys(old))
            lifetimes(strategy).experience.enter_context(patched(self, "_extra_loss", drift))

    def before_backward(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        if self._extra_loss is not None:
            strategy.loss = strategy.loss + self.weight * self._extra_loss()


def _drift(strategy: Strategy, first: FirstWeights, heads: dict[int, nn.Module | None]) -> Tensor:
    task, batch = [*heads][strategy.clock.train_iterations % len(heads)], current_batch(strategy)
    call, x, new = ModelCall(strategy.model, task, batch.extras), batch.x.detach(), list[Tensor]()
    with evaluating(call.model):
        head = heads[task] = heads[task] or call.head(x).module
        old = first.input_of(head, call, x).float()
        with head.register_forward_pre_hook(lambda _, args: new.append(args[0])):
            call(x.clone())
    # A lone sample has no variance, and so no say.
    variance = old.var(0, correction=0).mean()
    return (new[0].float() - old).square().mean() * (1 / variance).nan_to_num(posinf=0)
