"""The learning rate of each step. It depends on the clock alone, so there is nothing to save."""

import math
from typing import Any

from avalanche_dgp.harness.config.schema import Config
from avalanche_dgp.integration.lifetimes import lifetimes
from avalanche_dgp.integration.plugin import Plugin, Strategy
from avalanche_dgp.runtime.options import matches, require_match
from avalanche_dgp.runtime.patching import patched

# Adam-NSCL's epochs 30 and 60 of 80.
_HALVING_POINTS = (3 / 8, 6 / 8)


class LearningRate(Plugin):
    leaves_gradients_alone = True

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config = config

    def before_training_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        if self._config.fresh_optimizer:
            strategy.optimizer.state.clear()
        if self._config.layer_lr:  # for this task only, as Avalanche must sort new parameters in
            groups = patched(strategy.optimizer, "param_groups", self._groups(strategy))
            lifetimes(strategy).experience.enter_context(groups)
        self._set(strategy, epoch=0)  # teachers and heads are fitted here, at the strategy's rate

    def before_training_epoch(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        self._set(strategy, strategy.clock.train_exp_epochs)

    def before_training_iteration(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        if self._config.lr_schedule == "linear":
            clock = strategy.clock
            share = clock.train_epoch_iterations / len(strategy.dataloader)
            self._set(strategy, clock.train_exp_epochs + share)

    def _groups(self, strategy: Strategy) -> list[dict[str, Any]]:
        """A parameter takes the rate of the first pattern that it matches."""
        names = {parameter: name for name, parameter in strategy.model.named_parameters()}
        rates, groups = self._config.layer_lr, []
        for pattern in rates:
            require_match("layer_lr", pattern, [*names.values()])
        for group in strategy.optimizer.param_groups:
            by_rate: dict[float | None, list[Any]] = {}
            for parameter in group["params"]:
                own = (rates[each] for each in rates if matches(names[parameter], each))
                by_rate.setdefault(next(own, None), []).append(parameter)
            groups += [group | {"params": own, "own_lr": rate} for rate, own in by_rate.items()]
        return groups

    def _set(self, strategy: Strategy, epoch: float) -> None:
        config = self._config
        rate = (config.later_lr or config.lr) if strategy.clock.train_exp_counter else config.lr
        share = 1.0
        if config.lr_schedule == "cosine":
            share = (1 + math.cos(math.pi * epoch / config.epochs)) / 2
        elif config.lr_schedule == "linear":
            share = 1 - epoch / config.epochs
        elif config.lr_schedule == "steps":
            share = 0.5 ** sum(epoch >= point * config.epochs for point in _HALVING_POINTS)
        for group in strategy.optimizer.param_groups:
            group["lr"] = (group.get("own_lr") or rate) * share
