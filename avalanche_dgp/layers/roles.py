"""Gives every trainable parameter exactly one role."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from torch import nn

from avalanche_dgp.layers.adapters import Adapter
from avalanche_dgp.layers.linear_map import LinearMap, linear_maps
from avalanche_dgp.runtime.options import matches, require_match

_NORMALISATION = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


class Role(StrEnum):
    PROJECTED = "projected"
    FREE = "free"
    FROZEN = "frozen"


@dataclass(frozen=True)
class Assignment:
    role: Role
    note: str = ""
    layer: str | None = None
    held_once_used: bool = False
    surprising: bool = False


@dataclass(frozen=True)
class Plan:
    """The roles by parameter name, the layers to project, and modules whose buffers may be held."""

    roles: dict[str, Assignment]
    layers: list[LinearMap]
    stateful: dict[str, nn.Module]

    @property
    def adapters(self) -> list[Adapter]:
        return [layer for layer in self.layers if isinstance(layer, Adapter)]

    def described(self) -> dict[str, list[str]]:
        return {name: [a.role.value, a.note, a.layer or ""] for name, a in self.roles.items()}


def assign_roles(
    model: nn.Module,
    *,
    exclude: Sequence[str],
    freeze: Sequence[str],
    per_task: Collection[nn.Module],
    unprojectable: Mapping[str, str],
    rehearsed: Collection[str] = (),
    adapters: Sequence[Adapter] = (),
) -> Plan:
    """`unprojectable` gives the reason, by parameter name, why a registered layer is unsafe."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    buffers = [name for name, _ in model.named_buffers()]
    for option, given in (("exclude", exclude), ("freeze", freeze)):
        for pattern in given:
            require_match(option, pattern, [*names.values(), *buffers])
    task_owned = {parameter for module in per_task for parameter in module.parameters()}

    def chosen(parameter: nn.Parameter) -> Assignment | None:
        name = names[parameter]
        if any(matches(name, pattern) for pattern in exclude):
            return Assignment(Role.FREE, "in exclude")
        if parameter in task_owned:
            return Assignment(Role.FREE, "per task; held once its task ends", held_once_used=True)
        if any(matches(name, pattern) for pattern in freeze):
            return _frozen("in freeze")
        if name in rehearsed:
            return Assignment(Role.FREE, "rehearsal or a closed form weighs the classes")
        if name in unprojectable:
            return _frozen(unprojectable[name], surprising=True)
        return None

    layers: list[LinearMap] = []
    projected, adapted = {}, {}
    for adapter in (a for a in adapters if a.up.requires_grad and not chosen(a.up)):
        layers.append(adapter)
        adapted[adapter.up] = Assignment(Role.FREE, "merged after each task", layer=adapter.name)
        note = "set inside the free subspace before each task"
        adapted[adapter.down] = Assignment(Role.PROJECTED, note, layer=adapter.name)
    for layer in linear_maps(model):
        if layer.weight.requires_grad and layer.weight not in adapted and not chosen(layer.weight):
            if layer.bias is not None and chosen(layer.bias) is not None:
                layer = replace(layer, bias=None)
            layers.append(layer)
            for parameter in layer.parameters:
                projected[parameter] = Assignment(Role.PROJECTED, layer=layer.name)
    roles = {
        name: adapted.get(parameter)
        or chosen(parameter)
        or projected.get(parameter)
        or _left_over(model, name)
        for parameter, name in names.items()
        if parameter.requires_grad
    }
    stateful = {
        path: module
        for path, module in model.named_modules()
        if any(buffer.is_floating_point() for buffer in module.buffers(recurse=False))
        and not isinstance(module, nn.modules.dropout._DropoutNd)
        and not getattr(module, "adds_buffers_per_task", False)
        and not all(
            any(matches(name, pattern) for pattern in exclude)
            for name, _ in module.named_buffers(prefix=path, recurse=False)
        )
    }
    return Plan(roles, layers, stateful)


def _frozen(note: str, *, surprising: bool = False) -> Assignment:
    return Assignment(Role.FROZEN, note, held_once_used=True, surprising=surprising)


def _left_over(model: nn.Module, name: str) -> Assignment:
    owner = model.get_submodule(name.rpartition(".")[0])
    if isinstance(owner, _NORMALISATION):
        return _frozen("normalisation")
    return _frozen(f"no linear map covers it in {type(owner).__name__}", surprising=True)


def surely_keeps_statistics(module: nn.Module) -> bool:
    """A larger module's buffer is often a constant, and eval mode would change what it does."""
    return isinstance(module, _NORMALISATION) or next(module.children(), None) is None
