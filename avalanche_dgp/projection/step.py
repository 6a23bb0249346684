"""One training step under the rules."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from avalanche_dgp.integration.lifetimes import lifetimes
from avalanche_dgp.integration.plugin import Strategy, overrides
from avalanche_dgp.integration.structure import base_model
from avalanche_dgp.projection.advice import warn_of_moves
from avalanche_dgp.projection.guard import Guard
from avalanche_dgp.projection.rules import Constraint, Rules, has_hooks
from avalanche_dgp.projection.shortcuts import with_shortcuts
from avalanche_dgp.runtime.modes import full_precision


class Steps:
    """Keeps every step of the strategy's present experience within `make_rules()`.

    No plugin runs between the projection, the optimizer's step and its correction. So whatever one
    reads is the true weight, and whatever it restores stays.
    """

    def __init__(
        self, strategy: Strategy, make_rules: Callable[[], Rules], statistics: Collection[str]
    ) -> None:
        self._strategy, self._make_rules, self._statistics = strategy, make_rules, statistics
        self._parameters, self._is_corrected = list(base_model(strategy).parameters()), True
        self._read_rules()
        life = lifetimes(strategy)
        life.between("before_forward", "after_backward", self._passes)
        life.between("before_update", "after_update", self._update)
        if overrides(strategy, "training_epoch", SupervisedTemplate):
            life.between("before_training_iteration", "after_training_iteration", self._own_loop)

    @contextmanager
    def _update(self) -> Iterator[None]:
        self._follow_the_model()
        with torch.no_grad(), full_precision(self._strategy.device):
            for parameter in self._rules.held:
                parameter.grad = None
            for constraint in self._rules.on_gradient:
                _project_gradient(constraint)
            for add_to_gradients in self._rules.additions:
                add_to_gradients()
            for pull in self._rules.pulls:
                pull.add()
        with self._corrected() if self._rules.on_step else nullcontext():
            yield  # the optimizer steps

    @contextmanager
    def _corrected(self) -> Iterator[None]:
        """A hard constraint measures the change from the guard's start, so that no round-off can
        build up. A soft one measures it from just before the step, which Ctrl-C takes back."""
        soft = [p for c in self._rules.on_step if not c.is_hard for p in c.parameters]
        before: dict[Tensor, Tensor] = {parameter: parameter.detach().clone() for parameter in soft}
        self._is_corrected = False
        try:
            yield
            if not self._is_corrected:
                with torch.no_grad(), full_precision(self._strategy.device):
                    for constraint in self._rules.on_step:
                        _project_change(constraint, self._guard.start | before)
        except BaseException:
            for parameter in soft if not self._is_corrected else ():
                parameter.data.copy_(before[parameter])
            raise
        finally:
            self._is_corrected = True

    @contextmanager
    def _own_loop(self) -> Iterator[None]:
        """Meta-learning steps without any callback, so there the whole iteration is one step."""
        self._follow_the_model()
        with self._corrected():
            yield
            for parameter in self._rules.held if not self._is_corrected else ():
                parameter.data.copy_(self._guard.start[parameter])

    def _passes(self) -> ExitStack:
        self._follow_the_model()
        with ExitStack() as contexts:
            for context in self._rules.around_passes:
                contexts.enter_context(context())
            return contexts.pop_all()

    def take_back(self) -> list[str]:
        with full_precision(self._strategy.device):
            return self._guard.take_back()

    def _follow_the_model(self) -> None:
        """People freeze, thaw and hook parameters in the middle of a task."""
        if self._flags != self._present_flags():
            warn_of_moves(self.take_back())
            self._read_rules()

    def _read_rules(self) -> None:
        self._flags, rules = self._present_flags(), self._make_rules()
        self._guard = Guard(base_model(self._strategy), rules, self._statistics)
        self._rules = with_shortcuts(rules, self._strategy)

    def _present_flags(self) -> list[tuple[bool, bool]]:
        return [(parameter.requires_grad, has_hooks(parameter)) for parameter in self._parameters]


def _project_gradient(constraint: Constraint) -> None:
    if any(parameter.grad is not None for parameter in constraint.parameters):
        gradients = [
            torch.zeros_like(p) if p.grad is None else p.grad for p in constraint.parameters
        ]
        constraint.project_(gradients)
        for parameter, gradient in zip(constraint.parameters, gradients, strict=True):
            parameter.grad = gradient


def _project_change(constraint: Constraint, anchors: dict[Tensor, Tensor]) -> None:
    changes = [parameter - anchors[parameter] for parameter in constraint.parameters]
    constraint.project_(changes)
    for parameter, change in zip(constraint.parameters, changes, strict=True):
        torch.add(change, anchors[parameter], out=parameter)
