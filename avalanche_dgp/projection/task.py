"""One task, from its first step to its place in the memory. It may span many online experiences."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from avalanche_dgp.errors import IncompatibleError
from avalanche_dgp.integration import online
from avalanche_dgp.integration.batches import Samples, random_subset
from avalanche_dgp.integration.ddp import synchronise_buffers
from avalanche_dgp.integration.plugin import Strategy
from avalanche_dgp.integration.replay import rehearses
from avalanche_dgp.integration.structure import (
    base_model,
    is_routed,
    per_task_modules,
    weighted_part,
)
from avalanche_dgp.layers.adapters import save_whole
from avalanche_dgp.layers.linear_map import end_candidates
from avalanche_dgp.layers.roles import Plan
from avalanche_dgp.models.closed_form import ClosedFormHead, closed_heads
from avalanche_dgp.models.per_task import PerTask
from avalanche_dgp.projection import adapters, consolidation
from avalanche_dgp.projection.advice import Advice, warn_of_moves
from avalanche_dgp.projection.method import ExtraLoss
from avalanche_dgp.projection.planning import Setup, plan_of, restrictions, with_usage
from avalanche_dgp.projection.reservoir import Reservoir
from avalanche_dgp.projection.rules import Rules
from avalanche_dgp.projection.state import ProjectionState
from avalanche_dgp.projection.step import Steps
from avalanche_dgp.projection.survey import Survey, Usage
from avalanche_dgp.runtime.options import LayerShares


class Task:
    """Reads a state and returns the next one, which the plugin then stores."""

    def __init__(self, setup: Setup, strategy: Strategy, advice: Advice) -> None:
        self._setup, self.strategy, self._advice = setup, strategy, advice
        self._usage, self._updating = Usage([], set(), {}), set[str]()
        self._restrictions: Any = None
        self.origins: dict[str, Tensor] = {}
        self.steps: Steps | None = None
        self.extra_loss: ExtraLoss | None = None

    @property
    def model(self) -> nn.Module:
        return base_model(self.strategy)

    def begin(self, state: ProjectionState) -> ProjectionState:
        """Refuse what cannot work, and prepare the model."""
        model, method, experience = self.model, self._setup.method, self.strategy.experience
        if not state.tasks_seen and per_task_modules(model) and not is_routed(model):
            state = replace(state, revisits=online.Outlook.of(experience).repeats_labels)
        plan = plan_of(self._setup, model, state)
        for adapter in plan.adapters:
            adapter.widen()
        state.require_model(model, plan.layers)
        state.require_weights(plan.layers)
        _require_full_precision(plan)
        names = [name.removesuffix(".weight") for name in plan.roles]
        shares = [each for each in method.settings().values() if isinstance(each, LayerShares)]
        for option in shares:
            option.check_names([*names, *(adapter.name for adapter in plan.adapters)])
        survey, is_single = (
            self._survey(experience.dataset, state),
            len(online.task_labels(experience)) <= 1,
        )
        self._usage = survey.usage(quick=is_single, needs_derivatives=method.jacobian is not None)
        state = self._with_shared_head(survey, state)
        plan = self._plan(state)
        _require_plain_adapters(plan)
        survey.require_memory(plan.layers)
        self._advice.unprojectable(plan)
        self._advice.idle_options(shares, plan)
        is_arranged = any(isinstance(m, PerTask | ClosedFormHead) for m in model.modules())
        if method.jacobian is not None and not is_arranged:
            self._advice.shared_first_layer(model, plan, self._usage, method.jacobian)
        if plan.adapters:
            adapters.aim(method, state, survey, plan.adapters)
            save_whole(model)
        self.extra_loss = method.prepare(survey, plan.layers, state)
        return state

    def begin_experience(self, state: ProjectionState) -> None:
        self.origins = state.reservoir.origins | self.origins
        self.steps = Steps(self.strategy, partial(self._rules, state), state.held_statistics)
        self._buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}

    def end_experience(self) -> None:
        if self.steps is not None:
            warn_of_moves(self.steps.take_back())
            for name, buffer in self.model.named_buffers():
                if name in self._buffers and not buffer.equal(self._buffers[name]):
                    self._updating.add(name.rpartition(".")[0])

    def remembered(self, state: ProjectionState, seen: Reservoir) -> ProjectionState:
        synchronise_buffers(self.strategy.model)
        survey = self._survey(seen.samples, state)
        state, plan = consolidation.with_task(state, self._setup, survey, seen, self._updating)
        self._advice.unprojectable(plan)
        self._advice.memories(self._setup.method, plan, state)
        return state

    def _rules(self, state: ProjectionState) -> Rules:
        model, method = self.model, self._setup.method
        key = {p: (p.requires_grad, p.device, p.dtype) for p in model.parameters()}
        if self._restrictions is None or self._restrictions[0] != key:
            found = restrictions(method, model, self._plan(state), state, self._usage)
            self._restrictions = key, *found
        _, constraints, held = self._restrictions
        names = {parameter: name for name, parameter in model.named_parameters()}

        def origin(parameter: nn.Parameter) -> Tensor:
            if getattr(self.origins.get(names[parameter]), "shape", None) != parameter.shape:
                self.origins[names[parameter]] = parameter.detach().to("cpu", copy=True)
            return self.origins[names[parameter]].to(parameter)

        return replace(method.rules(constraints, origin), held=held)

    def _with_shared_head(self, survey: Survey, state: ProjectionState) -> ProjectionState:
        """A task without a label of its own goes through the very parts that old ones do."""
        model, experience = self.model, self.strategy.experience
        labels = online.task_labels(experience)
        if state.tasks_seen and rehearses(self.strategy) and not self._setup.method.leaves_room:
            self._advice.beside_rehearsal()
        if not state.tasks_seen or labels - {*state.task_labels} or is_routed(model):
            return state
        if per_task_modules(model) and not state.revisits:
            self._advice.repeated_labels(labels)
        elif state.classes and {*online.classes(experience)} - {*state.classes}:
            if closed_heads(model):
                return state
            if not rehearses(self.strategy):
                self._advice.new_classes()
            elif end_candidates(model) and weighted_part(model) is model:
                # New classes have much the same features as old ones, so a projected head could
                # neither raise the new logits nor lower the old.
                batch = next(survey.batches(survey.indices[:2], 2))
                with survey.undisturbed():
                    head = batch.call(model).head(batch.x).parameters
                names = [name for name, p in model.named_parameters() if p in {*head}]
                return replace(state, rehearsed=names)
        return state

    def _plan(self, state: ProjectionState) -> Plan:
        return plan_of(self._setup, self.model, with_usage(state, self.model, self._usage))

    def _survey(self, samples: Samples, state: ProjectionState) -> Survey:
        seed = self._setup.seed, state.tasks_seen
        indices = random_subset(len(samples), self._setup.n_samples, "memory", *seed)
        return Survey(self.strategy, samples, indices, seed)


def _require_full_precision(plan: Plan) -> None:
    for layer in plan.layers:
        if layer.weight.element_size() < 4:
            raise IncompatibleError(
                f"{layer.name!r} has weights in {layer.weight.dtype}, whose rounding would carry "
                "each step into the protected directions. Call model.float(), and train under "
                "torch.autocast."
            )


def _require_plain_adapters(plan: Plan) -> None:
    for name, assignment in plan.roles.items():
        if assignment.surprising and ".lora_" in name:
            raise IncompatibleError(
                f"{name!r} could not learn after the first task, since {assignment.note}. Use "
                'plain LoRA and not a variant such as DoRA, or let it forget by exclude="*lora_*".'
            )
