"""Ends a task once its held-out loss stops falling. Avalanche's own needs an evaluator."""

import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
from avalanche.training import JointTraining

from avalanche_dgp.integration.batches import task_batches
from avalanche_dgp.integration.plugin import Plugin, Strategy
from avalanche_dgp.runtime.modes import evaluating

_LOWEST_RATE = 1e-5


class EarlyStopping(Plugin):
    """Goes back to the best epoch's weights, before any method takes note of the task.

    With `halves`, running out of patience halves the rate, and only a rate below 1e-5 stops. It
    must then come after `LearningRate`.
    """

    leaves_gradients_alone = True

    def __init__(self, held_out: Any, patience: int, halves: bool = False) -> None:
        super().__init__()
        self._held_out, self._patience, self._halves = held_out, patience, halves

    def before_training_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        self._best_loss, self._waiting_since, self._share = math.inf, 0, 1.0
        self._best_weights: dict[str, Any] | None = None

    def before_training_epoch(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        for group in strategy.optimizer.param_groups:
            group["lr"] *= self._share

    def after_training_epoch(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        epoch = strategy.clock.train_exp_epochs
        if (loss := self._loss(strategy)) < self._best_loss:
            self._best_loss, self._waiting_since = loss, epoch
            self._best_weights = copy.deepcopy(strategy.model.state_dict())
        is_stuck = epoch - self._waiting_since >= self._patience
        if is_stuck and self._halves:
            self._share, self._waiting_since = self._share / 2, epoch
            is_stuck = max(g["lr"] for g in strategy.optimizer.param_groups) / 2 < _LOWEST_RATE
        if is_stuck or epoch + 1 == strategy.train_epochs:
            strategy.stop_training()
            if self._best_weights is not None:
                strategy.model.load_state_dict(self._best_weights)

    @torch.no_grad()
    def _loss(self, strategy: Strategy) -> float:
        current = [self._held_out[strategy.clock.train_exp_counter]]
        total = 0.0
        with evaluating(strategy.model):
            for experience in self._held_out if isinstance(strategy, JointTraining) else current:
                samples = experience.dataset
                for batch in task_batches(samples, range(len(samples)), 256, strategy):
                    logits = batch.call(strategy.model)(batch.x)
                    total += float(F.cross_entropy(logits, batch.y, reduction="sum"))
        return total
