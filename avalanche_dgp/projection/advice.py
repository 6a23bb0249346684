"""What the user is told: why a strategy is refused, and where there is less room than expected."""

import warnings
from collections import defaultdict
from collections.abc import Iterable

from torch import nn

from avalanche_dgp.errors import ProjectionWarning
from avalanche_dgp.layers.linear_map import end_candidates
from avalanche_dgp.layers.roles import Plan
from avalanche_dgp.projection.method import Method
from avalanche_dgp.projection.state import ProjectionState
from avalanche_dgp.projection.survey import Usage
from avalanche_dgp.runtime.options import LayerShares

REFUSED_STRATEGIES = {
    "GDumbPlugin": "GDumb trains a new model for each experience, so nothing old is left to keep",
    "FromScratchTrainingPlugin": "FromScratchTraining resets the weights before each experience",
    "CWRStarPlugin": "CWR* rewrites the head outside of training steps",
    "AR1": "AR1 rewrites the head outside of training steps, as CWR* does",
    "PackNetPlugin": "PackNet prunes weights outside of training steps",
    "StreamingLDA": "StreamingLDA has no gradients to project",
    "BiCPlugin": "BiC rescales the outputs with a layer that is not part of the model",
    "JointTraining": "JointTraining learns all tasks at once, so there is no later step to project",
    "ExpertGateStrategy": "ExpertGate trains a separate model for each task",
    "LearningToPrompt": "LearningToPrompt feeds its model features that the plugin cannot supply",
}
_NO_ROOM = (
    "No room is left in {}: every direction in use is protected, so later tasks cannot change "
    "these layers. Lower the thresholds, or widen the layers."
)


class Advice:
    """Gives each warning once."""

    def __init__(self) -> None:
        self._given: set[tuple[str, str]] = set()

    def unprojectable(self, plan: Plan) -> None:
        notes = {name: a.note for name, a in plan.roles.items() if a.surprising}
        if names := self._new("unprojectable", notes):
            listed = ", ".join(f"{name} ({notes[name]})" for name in names)
            _warn(
                f"These parameters cannot be projected, and are frozen after the first task that "
                f"uses them: {listed}. Describe their layer with register_layer, or name them in "
                "freeze= to agree, or in exclude= to let them move and forget."
            )

    def shared_first_layer(self, model: nn.Module, plan: Plan, usage: Usage, mode: str) -> None:
        modules = dict(model.named_modules())
        linear = {layer.module for layer in end_candidates(model)}
        first = next((name for name in usage.modules if modules[name] in linear), None)
        projected = {layer.module for layer in plan.layers}
        if first is not None and modules[first] in projected and self._new("first layer", [""]):
            effect = (
                "old tasks keep their clean accuracy but lose their robustness"
                if mode == "sum"
                else f'jacobian="{mode}" freezes nearly all of it: its Jacobian is the identity'
            )
            _warn(
                f"The first layer, {first!r}, is shared between tasks, so {effect}. Give each task "
                f"its own with model = per_task_first_layer(model, {first!r})."
            )

    def repeated_labels(self, labels: set[int]) -> None:
        if labels and self._new("repeated labels", [""]):
            _warn(
                f"Task label {min(labels)} was trained before. Its per-task layers are held still, "
                "apart from rows for new classes, so that it forgets nothing. Give each experience "
                "its own label (return_task_id=True), or wrap the model in TaskRouter(model) and "
                "add TaskRouterPlugin(), or free those layers with exclude=."
            )

    def new_classes(self) -> None:
        if self._new("new classes", [""]):
            _warn(
                "New classes arrive without a task label. Projection cannot weigh them against "
                "the old ones, so one side is lost, however good the BWT looks. Add "
                "ClosedFormHeadPlugin(), or rehearse with MomentReplayPlugin() or Replay."
            )

    def beside_rehearsal(self) -> None:
        if self._new("rehearsal", [""]):
            _warn(
                "This strategy rehearses old tasks, so projection adds little and takes room from "
                "new ones, which can cost many points. Compare a run without the plugin, or "
                "lower its thresholds or its stiffness."
            )

    def idle_options(self, shares: Iterable[LayerShares], plan: Plan) -> None:
        names = [layer.name for layer in plan.layers]
        if keys := self._new("idle", [key for own in shares for key in own.idle_keys(names)]):
            _warn(
                f"{', '.join(keys)} can have no effect. A threshold belongs to a projected layer "
                "as a whole, and the longest key that fits is used. Name a layer that summary() "
                "shows as projected, or remove the key."
            )

    def memories(self, method: Method, plan: Plan, state: ProjectionState) -> None:
        by_layer, remarks = state.by_layer(), defaultdict(list)
        for layer in plan.layers:
            groups = by_layer.get(layer.name, [])
            if len(groups) == layer.groups and not any(map(method.has_room, groups)):
                remarks[_NO_ROOM].append(layer.name)
            for remark in {method.remark(memory) or "" for memory in groups} - {""}:
                remarks[remark].append(layer.name)
        for remark, layers in remarks.items():
            if names := self._new(remark, layers):
                _warn(remark.format(", ".join(names)))

    def _new(self, topic: str, names: Iterable[str]) -> list[str]:
        new = [name for name in names if (topic, name) not in self._given]
        self._given.update((topic, name) for name in new)
        return new


def warn_of_moves(names: list[str]) -> None:
    if names:
        listed = ", ".join(names[:12]) + (f" and {len(names) - 12} more" if names[12:] else "")
        _warn(
            f"Old tasks depend on {listed}, which moved. The change was taken back, which may cost "
            "the new task some accuracy. Look for a plugin, a hook or a forward pass that writes "
            "to them, or let them move by exclude=."
        )


def _warn(message: str) -> None:
    warnings.warn(message, ProjectionWarning, stacklevel=4)
