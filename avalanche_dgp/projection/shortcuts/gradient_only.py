"""Where the step is a multiple of the gradient, projecting the gradient is enough."""

from dataclasses import replace
from typing import Any

import torch
from avalanche.training.templates import SupervisedTemplate

from avalanche_dgp.core.projector import Projector
from avalanche_dgp.integration.plugin import Strategy, overrides, steps_by_itself
from avalanche_dgp.projection.rules import Constraint, LayerConstraint, Pull, Rules
from avalanche_dgp.runtime import shortcuts
from avalanche_dgp.runtime.modes import full_precision


def gradient_only(rules: Rules, strategy: Strategy) -> Rules:
    scaled = [pull.constraint for pull in rules.pulls if not _has_unit_scale(pull.constraint)]
    suited = [c for c in rules.on_step if c not in scaled and _step_follows_gradient(strategy, c)]
    if not (suited and shortcuts.take("gradient only")):
        return rules
    moved: dict[Constraint, Constraint] = {}
    for constraint in suited:
        if constraint.is_hard or constraint not in rules.on_gradient:
            moved[constraint] = constraint
        elif isinstance(constraint, LayerConstraint):  # a soft one on both is meant to act twice
            moved[constraint] = constraint.changed(Projector.twice)
    with torch.no_grad(), full_precision(strategy.device):
        for constraint in moved:
            _project_momentum(strategy.optimizer, constraint)
    return replace(
        rules,
        on_gradient=[*({c: c for c in rules.on_gradient} | moved).values()],
        pulls=[_projected(pull) if pull.constraint in moved else pull for pull in rules.pulls],
        on_step=[constraint for constraint in rules.on_step if constraint not in moved],
    )


def _has_unit_scale(constraint: Constraint) -> bool:
    return isinstance(constraint, LayerConstraint) and constraint.projector.scale == 1


def _projected(pull: Any) -> Pull:
    """The pull is part of the step, so it too must pass the projector."""
    return replace(pull, constraint=pull.constraint.changed(Projector.damped))


def _step_follows_gradient(strategy: Strategy, constraint: Constraint) -> bool:
    optimizer = strategy.optimizer
    if (
        type(optimizer) is not torch.optim.SGD
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or steps_by_itself(strategy)
        or overrides(strategy, "optimizer_step", SupervisedTemplate)
        # Such a hook may step by itself.
        or any(p._post_accumulate_grad_hooks for p in constraint.parameters)
        # A loop that accumulates gradients would have a soft projector act on them again.
        or (not constraint.is_hard and overrides(strategy, "training_epoch", SupervisedTemplate))
    ):
        return False
    # A projection mixes weight and bias, so both must step at the same rate.
    for group in optimizer.param_groups:
        if set(constraint.parameters) <= set(group["params"]):
            return not group["weight_decay"] and (constraint.is_hard or not group["momentum"])
    return False


def _project_momentum(optimizer: torch.optim.Optimizer, constraint: Constraint) -> None:
    """Momentum from the last task points into the subspace that has just been added."""
    buffers = [optimizer.state.get(p, {}).get("momentum_buffer") for p in constraint.parameters]
    if any(buffer is not None for buffer in buffers):
        for parameter, buffer in zip(constraint.parameters, buffers, strict=True):
            if buffer is None:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        constraint.project_([optimizer.state[p]["momentum_buffer"] for p in constraint.parameters])
