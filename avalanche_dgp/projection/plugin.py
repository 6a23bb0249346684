"""The plugin that holds a method. It owns Avalanche's callbacks, and alone writes the state."""

import copy
import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import torch
from tabulate import tabulate
from torch import nn

from avalanche_dgp.core.projector import Projector
from avalanche_dgp.core.subspace import Subspace
from avalanche_dgp.errors import DataError, OptionError, ProjectionWarning
from avalanche_dgp.integration import online
from avalanche_dgp.integration.ddp import synchronise_new_parameters
from avalanche_dgp.integration.lifetimes import lifetimes
from avalanche_dgp.integration.plugin import Plugin, Strategy, overrides, refuse, require_single
from avalanche_dgp.integration.structure import base_model
from avalanche_dgp.layers.adapters import save_whole
from avalanche_dgp.projection.advice import REFUSED_STRATEGIES, Advice
from avalanche_dgp.projection.guard import statistics_held
from avalanche_dgp.projection.method import Method, Observation
from avalanche_dgp.projection.planning import Setup, plan_of
from avalanche_dgp.projection.reservoir import Reservoir
from avalanche_dgp.projection.shortcuts.unobserved import CALLBACKS
from avalanche_dgp.projection.state import Checksums, Memory, ProjectionState
from avalanche_dgp.projection.task import Task
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.options import LayerShares, Patterns
from avalanche_dgp.runtime.storage import PathLike, load_tensors, save_tensors


def if_in_strategy(callback: Callable[..., None]) -> Callable[..., None]:
    """A plugin that is another one's base is called too, but only for its subclass's sake."""

    @wraps(callback)
    def checked(self: Any, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        if self in strategy.plugins:
            callback(self, strategy)

    return checked


class ProjectionPlugin(Plugin):
    """Keeps the steps of later tasks away from what earlier tasks depend on.

    For a method of your own, subclass it, and define `name`, `remember` and perhaps `projector`.

    Args:
        n_samples: training samples that enter the memory after each task; None takes all.
        exclude: patterns of layers or parameters that stay free, and may forget.
        freeze: patterns of layers or parameters that are held still after the first task.
        seed: seeds the choice of samples. The global generators are left alone.
    """

    name: str
    _task: Task | None = None
    # The state before the last task and that task's samples, should its memory need redoing.
    _ending: tuple[ProjectionState, Reservoir] | None
    _checksums: Checksums | None

    def __init__(
        self,
        method: Method | None = None,
        /,
        *,
        n_samples: int | None = 300,
        exclude: Patterns = (),
        freeze: Patterns = (),
        seed: int = 0,
    ) -> None:
        super().__init__()
        self._given = method or Method()
        method = copy.copy(self._given)
        for name in ("remember", "projector"):
            if overrides(self, name, ProjectionPlugin):
                setattr(method, name, getattr(self, name))
        self.setup = Setup(
            method,
            options.sample_count(n_samples),
            options.patterns("exclude", exclude),
            options.patterns("freeze", freeze),
            options.whole("seed", seed, low=0),
        )
        self.state, self._advice = ProjectionState(), Advice()
        self._drop_task()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_task": None, "_ending": None, "_checksums": None}

    def remember(self, memory: Memory, seen: Observation) -> Memory:
        """A layer's new memory, from its old one and from what it has seen of a task."""
        return self._given.remember(memory, seen)

    def projector(self, memory: Memory) -> Projector:
        """What a layer with this memory removes from each step."""
        return self._given.projector(memory)

    def subspaces(self) -> dict[str, Subspace]:
        """By layer. The groups of a grouped one are named `LAYER[0]`, `LAYER[1]` and so on."""
        protected = self.setup.method.protected
        return {name: protected(memory) for name, memory in self.state.memories.items()}

    def subspace_sizes(self) -> dict[str, int]:
        """The protected directions of each layer, summed over its groups."""
        size = self.setup.method.protected_size
        return {name: sum(map(size, groups)) for name, groups in self.state.by_layer().items()}

    def roles(self, model: nn.Module | None = None) -> dict[str, str]:
        """The role of each trainable parameter, as of the last task or in `model`."""
        return {name: role for name, (role, _, _) in self._described_roles(model).items()}

    def summary(self, model: nn.Module | None = None) -> str:
        """A table of roles and subspace sizes. Before the first task ends it needs the model."""
        sizes, widths = self.subspace_sizes(), self.state.total_widths()
        rows = [
            (name, role, f"{sizes[layer]} of {widths[layer]}" if layer in sizes else "", note)
            for name, (role, note, layer) in self._described_roles(model).items()
        ]
        if not rows:
            return "No task has ended yet. Call summary(model) to see the roles beforehand."
        return tabulate(rows, ["parameter", "role", "subspace", "note"], disable_numparse=True)

    def state_dict(self) -> dict[str, Any]:
        return self.state.to_dict(self.name) | {"options": self._options()}

    def load_state_dict(self, state: Mapping[str, Any], model: nn.Module | None = None) -> None:
        """With `model`, a mismatch is found now; otherwise before the next experience."""
        loaded, own = ProjectionState.from_dict(state, self.name), self._options()
        if model is not None:
            plan = plan_of(self.setup, model, loaded)
            loaded.require_model(base_model(model), plan.layers)
            if plan.adapters:
                save_whole(model)
        if changed := {k: v for k, v in state.get("options", {}).items() if own.get(k, v) != v}:
            warnings.warn(
                "The state was saved with "
                + ", ".join(f"{k}={v} (now {own[k]})" for k, v in changed.items())
                + ". Its memory stays as it is, and the new values apply from here on. To go on as "
                "before, give the plugin the old ones.",
                ProjectionWarning,
                stacklevel=2,
            )
        self.state = loaded
        self._drop_task()

    def save(self, path: PathLike) -> None:
        save_tensors(path, self.state_dict())

    def load(self, path: PathLike, model: nn.Module | None = None) -> None:
        self.load_state_dict(load_tensors(path), model)

    def accept_weights(self) -> None:
        """Go on from weights that you have changed on purpose, though old tasks may suffer."""
        self.state = replace(self.state, fingerprints={})
        self._drop_task()

    def wrap(self, model: nn.Module) -> nn.Module:
        return self.setup.method.wrap(model)

    @property
    def leaves_gradients_alone(self) -> bool:  # type: ignore[override]
        return not any(overrides(self, name, ProjectionPlugin) for name in CALLBACKS)

    @if_in_strategy
    def before_training(self, strategy: Strategy) -> None:
        refuse(self, strategy, REFUSED_STRATEGIES)
        require_single(self, strategy, ProjectionPlugin, "Keep one, or make one the other's base.")
        self._catch_up(strategy)
        super().before_training(strategy)
        self._first_experience = strategy.clock.train_exp_counter

    @if_in_strategy
    def before_train_dataset_adaptation(self, strategy: Strategy) -> None:
        """The model has not grown for this experience yet."""
        if len(strategy.experience.dataset) == 0:
            raise DataError("This experience has no samples. Leave it out of the stream.")
        self._hold_statistics(strategy)
        if self.state.reservoir.ends_before(strategy):
            self._remember(strategy, self.state, self.state.reservoir)

    @if_in_strategy
    def before_training_exp(self, strategy: Strategy) -> None:
        synchronise_new_parameters(strategy)
        if self.state.reservoir.n_seen == 0:
            self._drop_task()
            self.state = self._task_in(strategy).begin(self.state)
        lifetimes(strategy).experience.push(partial(self._close_experience, strategy))
        self._task_in(strategy).begin_experience(self.state)

    @if_in_strategy
    def before_backward(self, strategy: Strategy) -> None:
        if self._task is None:
            raise OptionError(f"Add {type(self).__name__} to the strategy before calling train().")
        if self._task.extra_loss is not None:
            strategy.loss = strategy.loss + self._task.extra_loss()
        if not strategy.loss.requires_grad:  # nothing can move, which is no reason to crash
            strategy.loss = strategy.loss + torch.zeros_like(strategy.loss, requires_grad=True)

    @if_in_strategy
    def after_training_exp(self, strategy: Strategy) -> None:
        task, experience, setup = self._task_in(strategy), strategy.experience, self.setup
        task.end_experience()
        if not online.is_online(experience):
            return self._remember(strategy, self.state, Reservoir.of_whole(experience))
        seed = setup.seed, self.state.tasks_seen
        seen = self.state.reservoir.extended(strategy, setup.n_samples, *seed)
        self.state = replace(self.state, reservoir=replace(seen, origins=task.origins))
        self._checksums = Checksums(task.model, self.state)
        if online.shows_boundaries(experience) and online.ends_task(experience, seen.n_seen):
            self._remember(strategy, self.state, seen)

    @if_in_strategy
    def after_training(self, strategy: Strategy) -> None:
        """Where boundaries are hidden, a `train()` on a whole stream ends the task."""
        is_stream = strategy.clock.train_exp_counter > self._first_experience + 1
        if is_stream and not online.shows_boundaries(strategy.experience):
            self._remember(strategy, self.state, self.state.reservoir)

    def _remember(self, strategy: Strategy, before: ProjectionState, seen: Reservoir) -> None:
        task = self._task_in(strategy)
        self.state = task.remembered(before, seen)
        self._ending, self._checksums = (before, seen), Checksums(task.model, self.state)
        self._hold_statistics(strategy)

    def _catch_up(self, strategy: Strategy) -> None:
        """Someone may have written to the weights since our turn, as SWA does. Take back what
        would harm earlier tasks, and renew the last task's memory."""
        if self._task is None or self._checksums is None:
            return
        if not self._checksums.belong_to(base_model(strategy)):
            return self._drop_task()
        if self._checksums.have_changed():
            self._task.end_experience()
            if self._ending is not None:
                self._remember(strategy, *self._ending)

    def _close_experience(self, strategy: Strategy, error: object, *details: object) -> None:
        if error is None:
            return self._catch_up(strategy)
        if self._task is not None and self._task.steps is not None:
            self._task.steps.take_back()
        self.accept_weights()  # the task was cut short, and may be trained again

    def _hold_statistics(self, strategy: Strategy) -> None:
        """It outlasts our callbacks: other plugins run the model in training mode after us."""
        hold = statistics_held(base_model(strategy), self.state.held_statistics)
        lifetimes(strategy).experience.enter_context(hold)

    def _task_in(self, strategy: Strategy) -> Task:
        if self._task is None or self._task.strategy is not strategy:
            self._task = Task(self.setup, strategy, self._advice)
        return self._task

    def _drop_task(self) -> None:
        if self._task is not None:  # a cycle, which would keep its copy of the weights alive
            self._task.steps = None
        self._task = self._ending = self._checksums = None

    def _options(self) -> dict[str, str]:
        """The method's, and any that a subclass's constructor adds."""
        added = {name: vars(self).get(name) for name in inspect.signature(type(self)).parameters}
        found = added | self.setup.method.settings() | {"n_samples": self.setup.n_samples}
        return {
            name: f"{value:.12g}" if isinstance(value, int | float) else str(value)
            for name, value in found.items()
            if isinstance(value, int | float | str | LayerShares)
        }

    def _described_roles(self, model: nn.Module | None) -> dict[str, list[str]]:
        if model is None:
            return self.state.roles
        return plan_of(self.setup, model, self.state).described()
