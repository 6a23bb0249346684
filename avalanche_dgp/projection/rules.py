"""What a memory allows a training step to do."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from avalanche_dgp.core.projector import Change, CompiledProjector, GroupProjectors, Projector
from avalanche_dgp.layers.linear_map import LinearMap

_STEPS_PER_PULL = 16


class Constraint(Protocol):
    """A linear map of tensors that are shaped like `parameters`. A hard one is a projection."""

    parameters: list[nn.Parameter]
    is_hard: bool

    def project_(self, tensors: Sequence[Tensor]) -> None: ...


class LayerConstraint:
    """Confines a layer's steps by a projector. With `rows`, the other output rows stay free."""

    def __init__(
        self,
        layer: LinearMap,
        projector: CompiledProjector | GroupProjectors,
        rows: Sequence[int] | None = None,
    ) -> None:
        self.layer, self.projector = layer, projector
        self.parameters, self.is_hard = layer.parameters, projector.is_hard
        self.rows = None if rows is None else torch.as_tensor(rows).long().to(layer.weight.device)

    def project_(self, tensors: Sequence[Tensor]) -> None:
        matrix = self.layer.matrix(tensors)
        if self.rows is None:
            self.projector.project_(matrix)
        else:
            matrix[self.rows] = self.projector.project_(matrix[self.rows])
        self.layer.write_(tensors, matrix)

    @cached_property
    def strict(self) -> "LayerConstraint":
        """The part of a soft constraint that no sum of steps can get round."""
        return self.changed(Projector.strict)

    def changed(self, change: Change) -> "LayerConstraint":
        rows = None if self.rows is None else self.rows.tolist()
        return LayerConstraint(self.layer, self.projector.changed(change), rows)


class HeldRows:
    """Holds some output rows of a parameter still."""

    is_hard = True

    def __init__(self, parameter: nn.Parameter, rows: Sequence[int]) -> None:
        self.parameters = [parameter]
        self._rows = torch.tensor(rows, device=parameter.device).long()

    def project_(self, tensors: Sequence[Tensor]) -> None:
        tensors[0].index_fill_(0, self._rows, 0)


@dataclass
class Pull:
    """Adds to the gradient `rate` times the part of the change since `origins` that the constraint
    resists, so that many slowed steps do not add up. It is renewed only now and then."""

    constraint: Constraint
    rate: float
    origins: list[Tensor]
    steps: int = 0

    def add(self) -> None:
        self.steps, parameters = self.steps + 1, self.constraint.parameters
        if self.steps == 1 or self.steps % _STEPS_PER_PULL == 0:
            changes = [now - then for now, then in zip(parameters, self.origins, strict=True)]
            self.constraint.project_(allowed := [change.clone() for change in changes])
            self._resisted = [
                whole.sub_(part) for whole, part in zip(changes, allowed, strict=True)
            ]
        for parameter, resisted in zip(parameters, self._resisted, strict=True):
            if parameter.grad is not None:
                parameter.grad.add_(resisted, alpha=self.rate)


@dataclass(frozen=True)
class Rules:
    """In the order in which a step meets them.

    Attributes:
        around_passes: contexts for the forward and the backward pass.
        held: parameters that must not move at all.
        on_gradient: constraints on the gradient.
        additions, pulls: what adds to the gradients after that.
        on_step: constraints on the change that the optimizer makes to the weights.
    """

    around_passes: list[Callable[[], AbstractContextManager[Any]]] = field(default_factory=list)
    held: list[nn.Parameter] = field(default_factory=list)
    on_gradient: list[Constraint] = field(default_factory=list)
    additions: list[Callable[[], None]] = field(default_factory=list)
    pulls: list[Pull] = field(default_factory=list)
    on_step: list[Constraint] = field(default_factory=list)


def has_hooks(parameter: Tensor) -> bool:
    """A hook expects the whole gradient, from autograd."""
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)
