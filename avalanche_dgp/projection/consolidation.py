"""Turns a finished task into the next state."""

from collections.abc import Collection
from dataclasses import replace

from avalanche_dgp.integration.structure import base_model, growing_classifiers
from avalanche_dgp.layers.linear_map import LinearMap
from avalanche_dgp.layers.roles import Plan, surely_keeps_statistics
from avalanche_dgp.layers.tracing import called_modules
from avalanche_dgp.projection.method import Method
from avalanche_dgp.projection.planning import Setup, plan_of, with_usage
from avalanche_dgp.projection.reservoir import Reservoir
from avalanche_dgp.projection.state import Memory, ProjectionState, fingerprint, group_key, layer_of
from avalanche_dgp.projection.survey import Survey, require_finite
from avalanche_dgp.runtime.distributed import from_main_rank


def with_task(
    state: ProjectionState, setup: Setup, survey: Survey, seen: Reservoir, updating: Collection[str]
) -> tuple[ProjectionState, Plan]:
    """`updating` names the modules whose buffers were seen to change in training."""
    model, needs_derivatives = base_model(survey.model), setup.method.jacobian is not None
    usage = survey.usage(quick=len(seen.task_labels) <= 1, needs_derivatives=needs_derivatives)
    state = with_usage(state, model, usage)
    plan = plan_of(setup, model, state)
    for adapter in plan.adapters:
        require_finite(adapter.name, adapter.up.detach().sum())
        adapter.merge()
    for layer in plan.layers:
        require_finite(layer.name, layer.weight.detach().sum())
    # All samples may reach modules that the traced ones did not, as in a mixture of experts.
    with called_modules(model) as called:
        memories = _memories(setup.method, survey, plan.layers, state)
    modules = {*usage.modules, *called}
    used = usage.parameters | {
        name for name, _ in model.named_parameters() if name.rpartition(".")[0] in modules
    }
    old_rows = dict(state.old_rows)
    for name, classifier in growing_classifiers(model).items():
        if name in modules:
            active = classifier.active_units.nonzero()[:, 0].tolist()
            old_rows[name] = sorted({*old_rows.get(name, []), *active, *seen.classes})
    statistics = {
        name
        for name, module in plan.stateful.items()
        if name in modules and (name in updating or surely_keeps_statistics(module))
    }
    names = {layer_of(key) for key in memories}
    remembered = [layer for layer in plan.layers if layer.name in names]
    state = replace(
        state,
        tasks_seen=state.tasks_seen + 1,
        task_labels=sorted({*state.task_labels, *seen.task_labels}),
        classes=sorted({*state.classes, *seen.classes}),
        memories=memories,
        widths=state.widths | {layer.name: layer.width for layer in remembered},
        used=sorted({*state.used, *used}),
        held_statistics=sorted({*state.held_statistics, *statistics}),
        old_rows=old_rows,
        fingerprints={layer.name: fingerprint(layer) for layer in remembered},
        roles=plan.described(),
        reservoir=Reservoir(),
    )
    return from_main_rank(state), plan


def _memories(
    method: Method, survey: Survey, layers: list[LinearMap], state: ProjectionState
) -> dict[str, Memory]:
    observed, memories = method.observe(survey, layers, state), dict(state.memories)
    for layer in layers:  # a stored state may have one memory for all groups
        if layer.groups > 1 and layer.name in memories and layer.name not in observed:
            shared = memories.pop(layer.name)
            memories |= {group_key(layer.name, group): shared for group in range(layer.groups)}
    for key in list(observed):  # each is let go before the next is decomposed
        memories[key] = method.remember(memories.get(key, {}), observed.pop(key))
    return memories
