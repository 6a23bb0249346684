"""Avalanche's DER, for models with parts per task or with a growing head."""

from typing import Any

from avalanche import training as stock
from torch import Tensor, nn

from avalanche_dgp.integration.adapter import ModelCall
from avalanche_dgp.models.task_routing import MASK_VALUE
from avalanche_dgp.runtime.patching import patched


class DER(stock.DER):
    """The repaired strategy, for use without any plugin of ours."""

    def _after_forward(self, **kwargs: Any) -> None:
        without_masked_logits(self, super()._after_forward, **kwargs)

    def _after_training_exp(self, **kwargs: Any) -> None:
        buffer = self.storage_policy
        update = buffer.update
        with patched(buffer, "update", lambda s, **k: with_task_label(buffer, update, s, **k)):
            super()._after_training_exp(**kwargs)


def without_masked_logits(strategy: Any, after_forward: Any, **kwargs: Any) -> None:
    """A class that a growing head had masked has no logit to return to."""
    if strategy.replay_loader is not None:
        now, stored = strategy.mb_output[: strategy.batch_size_mem].detach(), strategy.batch_logits
        strategy.batch_logits = stored.where(stored != MASK_VALUE, now)
    after_forward(**kwargs)


def with_task_label(buffer: object, update: Any, strategy: Any, **kwargs: Any) -> None:
    """Avalanche records the logits without one."""
    task = min(getattr(strategy.experience, "task_labels", [0]))
    with patched(strategy, "model", _OneTask(strategy.model, task)):
        update(strategy, **kwargs)


class _OneTask(nn.Module):
    def __init__(self, model: nn.Module, task: int) -> None:
        super().__init__()
        self.model, self.task = model, task

    def forward(self, x: Tensor) -> Tensor:
        return ModelCall(self.model, self.task)(x)
