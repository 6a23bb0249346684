"""A method says what it observes, how that enters the memory, and which step the memory allows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from avalanche_dgp.core.moments import LayerMoments, Moment
from avalanche_dgp.core.projector import CompiledProjector, GroupProjectors, Projector
from avalanche_dgp.core.subspace import Subspace
from avalanche_dgp.layers.linear_map import LinearMap
from avalanche_dgp.projection.rules import Constraint, LayerConstraint, Rules
from avalanche_dgp.projection.state import Memory, ProjectionState, layer_of
from avalanche_dgp.projection.survey import Survey

# The key under which a memory stores its protected subspace.
PROTECTED = "pool"
ExtraLoss = Callable[[], Tensor]
# A parameter's value when the task began.
Origin = Callable[[nn.Parameter], Tensor]


@dataclass(frozen=True)
class Observation:
    """What one layer, or one of its groups, saw of one task."""

    layer: str
    task_index: int
    moments: LayerMoments

    @property
    def width(self) -> int:
        return self.moments.inputs.width


class Method:
    """Defining `remember` is enough: later steps then avoid the subspace that it stores."""

    # Which derivatives by the input to observe, if any.
    jacobian: str | None = None
    # True if `projector` says all about a layer, so that a LoRA adapter can be put inside it.
    aims_adapters = False
    # True if it costs a strategy that rehearses next to nothing.
    leaves_room = False

    def prepare(
        self, survey: Survey, layers: list[LinearMap], state: ProjectionState
    ) -> ExtraLoss | None:
        """Runs before a task's first step. What it returns is added to the loss of each."""
        return None

    def shares(self, layer: str, task_index: int) -> list[float]:
        """The share of the energy that matters: of the inputs, and perhaps of their derivatives."""
        return [1.0]

    def demands(self, seen: Observation) -> list[tuple[Moment, float]]:
        return list(zip(seen.moments, self.shares(seen.layer, seen.task_index), strict=False))

    def observe(
        self, survey: Survey, layers: list[LinearMap], state: ProjectionState
    ) -> dict[str, Any]:
        """What `remember` gets after a task, for each layer or group."""
        index = state.tasks_seen
        coarse = [layer.name for layer in layers if max(self.shares(layer.name, index)) <= 0.999]
        moments = survey.moments(layers, self.jacobian, coarse)
        return {key: Observation(layer_of(key), index, own) for key, own in moments.items()}

    def remember(self, memory: Memory, seen: Any) -> Memory:
        """A layer's new memory. The old one, empty at first, must be left unchanged."""
        raise NotImplementedError

    def protected(self, memory: Memory) -> Subspace:
        return Subspace.read(memory, PROTECTED)

    def projector(self, memory: Memory) -> Projector:
        return Projector(self.protected(memory).basis)

    def constraints(
        self, layers: list[LinearMap], state: ProjectionState
    ) -> tuple[list[Constraint], list[nn.Parameter]]:
        """The constraints on these layers, and the parameters that cannot move at all."""
        constraints: list[Constraint] = []
        held = []
        for layer in layers:
            projectors = {g: self.projector(m) for g, m in state.memories_of(layer).items()}
            rows, like = state.rows_to_keep(layer.name, layer.weight), layer.weight
            blocked = sum(projector.blocks_everything for projector in projectors.values())
            if rows is None and blocked == layer.groups:
                held += layer.parameters
            elif all(projector.blocks_nothing for projector in projectors.values()):
                continue
            elif layer.groups == 1:
                compiled = CompiledProjector(projectors[0], like.device, like.dtype)
                constraints.append(LayerConstraint(layer, compiled, rows))
            else:
                grouped = GroupProjectors(projectors, layer.groups, like.device, like.dtype)
                constraints.append(LayerConstraint(layer, grouped))
        return constraints, held

    def rules(self, constraints: list[Constraint], origin: Origin) -> Rules:
        """A hard projector P acts on the gradient g as well as on the step: for Adam's scaling D,
        P D P g is always a descent direction, and P D g is not."""
        return Rules(on_gradient=[c for c in constraints if c.is_hard], on_step=constraints)

    def wrap(self, model: nn.Module) -> nn.Module:
        """The model inside the `MethodWrapper` that the method trains it in, if there is one."""
        return model

    def protected_size(self, memory: Memory) -> int:
        return self.projector(memory).basis.shape[1]

    def remark(self, memory: Memory) -> str | None:
        """A warning about layers with such a memory, with {} in place of their names."""
        return None

    def has_room(self, memory: Memory) -> bool:
        projector, subspace = self.projector(memory), self.protected(memory)
        is_closed = projector.is_hard and projector.basis.shape[1] == subspace.size
        return not (is_closed and subspace.is_saturated)

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "leaves_room"}


@dataclass
class Wrapper(Method):
    """A method that builds on another. It observes, remembers and steps as `base` does."""

    base: Method

    def __post_init__(self) -> None:
        self.jacobian = self.base.jacobian

    def prepare(
        self, survey: Survey, layers: list[LinearMap], state: ProjectionState
    ) -> ExtraLoss | None:
        return self.base.prepare(survey, layers, state)

    def shares(self, layer: str, task_index: int) -> list[float]:
        return self.base.shares(layer, task_index)

    def observe(
        self, survey: Survey, layers: list[LinearMap], state: ProjectionState
    ) -> dict[str, Any]:
        return self.base.observe(survey, layers, state)

    def projector(self, memory: Memory) -> Projector:
        return self.base.projector(memory)

    def rules(self, constraints: list[Constraint], origin: Origin) -> Rules:
        return self.base.rules(constraints, origin)

    def wrap(self, model: nn.Module) -> nn.Module:
        return self.base.wrap(model)

    def remark(self, memory: Memory) -> str | None:
        return self.base.remark(memory)

    def settings(self) -> dict[str, Any]:
        return self.base.settings() | vars(self)
