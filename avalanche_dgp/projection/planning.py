"""Which parameters are projected, free or held, given what earlier tasks have used."""

from dataclasses import dataclass, replace

from torch import nn

from avalanche_dgp.integration.structure import base_model, per_task_modules
from avalanche_dgp.layers.adapters import Adapter, adapters_of
from avalanche_dgp.layers.linear_map import linear_maps
from avalanche_dgp.layers.roles import Plan, Role, assign_roles
from avalanche_dgp.models.closed_form import closed_heads
from avalanche_dgp.projection.method import Method
from avalanche_dgp.projection.rules import Constraint, HeldRows
from avalanche_dgp.projection.state import ProjectionState
from avalanche_dgp.projection.survey import Usage


@dataclass(frozen=True)
class Setup:
    """All that a plugin was constructed with."""

    method: Method
    n_samples: int | None
    exclude: tuple[str, ...]
    freeze: tuple[str, ...]
    seed: int


def plan_of(setup: Setup, model: nn.Module, state: ProjectionState) -> Plan:
    model = base_model(model)
    # A layer that was frozen has no memory, even if a rule or an option would project it now.
    frozen = {name for name in state.used if state.roles.get(name, [""])[0] == Role.FROZEN}
    unrecorded = {
        name: "earlier tasks left no record of its inputs"
        for layer in linear_maps(model)
        for name in (layer.name, f"{layer.name}.weight")
        if name in frozen
    }
    # A state may hold a memory for each of an adapter's two parts, and then goes on that way.
    in_parts = {name.partition(".lora_A.")[0] for name in state.widths if ".lora_A." in name}
    adapters = adapters_of(model) if setup.method.aims_adapters else []
    heads = closed_heads(model).items()
    replaced = [name for path, head in heads for name, _ in head.named_parameters(path)]
    return assign_roles(
        model,
        exclude=setup.exclude,
        rehearsed=[*state.rehearsed, *replaced],
        adapters=[adapter for adapter in adapters if adapter.name not in in_parts],
        freeze=setup.freeze,
        per_task=[] if state.revisits else per_task_modules(model),
        unprojectable=unrecorded | state.unprojectable,
    )


def with_usage(state: ProjectionState, model: nn.Module, usage: Usage) -> ProjectionState:
    """Note the layers whose inputs this task leaves unrecorded."""
    reasons = dict(usage.unprojectable)
    names = {parameter: name for name, parameter in model.named_parameters()}
    for layer in linear_maps(model):
        name, had_bias = names[layer.weight], state.widths.get(layer.name) == layer.width + 1
        if name in usage.parameters and not layer.weight.requires_grad:
            reasons[name] = "it was not trainable during an earlier task"
        elif had_bias and layer.bias is None:
            reasons[name] = "its bias was not trainable during an earlier task"
    return replace(state, unprojectable=state.unprojectable | reasons)


def restrictions(
    method: Method, model: nn.Module, plan: Plan, state: ProjectionState, usage: Usage
) -> tuple[list[Constraint], list[nn.Parameter]]:
    """The constraints for the next task, and the parameters that it must leave still."""
    remembered = [m for m in plan.layers if m.name in state.widths and not isinstance(m, Adapter)]
    idle = {part for module in per_task_modules(model) for part in module.modules()}
    idle -= {module for name, module in model.named_modules() if name in usage.modules}
    constraints, held = method.constraints([m for m in remembered if m.module not in idle], state)
    held += [parameter for m in remembered if m.module in idle for parameter in m.parameters]
    held += [adapter.down for adapter in plan.adapters]
    used = set(state.used)
    for name, parameter in model.named_parameters():
        if name in used and name in plan.roles and plan.roles[name].held_once_used:
            if (rows := state.rows_to_keep(name.rpartition(".")[0], parameter)) is None:
                held.append(parameter)
            else:
                constraints.append(HeldRows(parameter, rows))
    return constraints, held
