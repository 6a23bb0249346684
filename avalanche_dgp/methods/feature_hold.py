"""Holds the features that a head reads near their values at the start of the experience.

Under a defence, the features of attacked inputs are held to the old ones of clean inputs, as in
FARE (Schlarmann et al. 2024).
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_dgp.errors import IncompatibleError
from avalanche_dgp.integration.batches import current_batch
from avalanche_dgp.integration.lifetimes import lifetimes
from avalanche_dgp.integration.plugin import Strategy
from avalanche_dgp.integration.structure import local_model
from avalanche_dgp.layers.cut import Forward, input_of
from avalanche_dgp.runtime.modes import evaluating
from avalanche_dgp.runtime.patching import patched, switched


class FirstWeights:
    """As of their first use in a step, since a projection may merge the adapters until then."""

    def __init__(self, strategy: Strategy) -> None:
        self._model = local_model(strategy)

    @cached_property
    def _start(self) -> dict[Tensor, Tensor]:
        return {p: p.detach().clone() for p in self._model.parameters() if p.requires_grad}

    def input_of(self, head: nn.Module, forward: Forward, x: Tensor) -> Tensor:
        with evaluating(self._model), ExitStack() as old_weights:
            old_weights.callback(torch.clear_autocast_cache)  # which would mix old and new weights
            torch.clear_autocast_cache()
            for parameter, start in self._start.items():
                old_weights.enter_context(switched(parameter, "data", start))
            return input_of(head, forward, x)


class FeatureHold:
    """Adds `weight` times the mean squared distance to the criterion."""

    def __init__(self, strategy: Strategy, head: nn.Module, weight: float) -> None:
        self._strategy, self._head, self._weight = strategy, head, weight
        self._first = FirstWeights(strategy)

    @contextmanager
    def step(self) -> Iterator[None]:
        """To be entered before a defence has replaced the minibatch."""
        strategy, batch = self._strategy, current_batch(self._strategy)
        self._old = self._first.input_of(self._head, batch.call(local_model(strategy)), batch.x)
        self._new: Tensor | None = None
        for name, stage in (("forward", self._forward), ("criterion", self._criterion)):
            patch = patched(strategy, name, partial(stage, getattr(strategy, name)))
            lifetimes(strategy).step.enter_context(patch)  # a defence's patches go on top
        yield

    def _forward(self, usual: Callable[[], Any]) -> Any:
        with self._head.register_forward_pre_hook(lambda _, args: setattr(self, "_new", args[0])):
            return usual()

    def _criterion(self, usual: Callable[[], Tensor]) -> Tensor:
        if self._new is None:
            raise IncompatibleError(
                f"{type(self._strategy).__name__} does not call forward() before criterion(), so "
                "no features can be held. Use ClosedFormHeadPlugin(hold=0), or another strategy."
            )
        change = self._new[: len(self._old)].float() - self._old
        return usual() + self._weight * change.square().sum(1).mean()
