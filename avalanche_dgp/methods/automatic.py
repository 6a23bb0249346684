"""A projection that brings along what its stream needs."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from avalanche.models import MultiTaskModule
from torch import nn

from avalanche_dgp.errors import StateError
from avalanche_dgp.integration import online
from avalanche_dgp.integration.ddp import replace_model
from avalanche_dgp.integration.plugin import Strategy
from avalanche_dgp.integration.replay import rehearses
from avalanche_dgp.integration.structure import base_model, local_model
from avalanche_dgp.methods import needs
from avalanche_dgp.methods.closed_head import ClosedFormHeadPlugin
from avalanche_dgp.methods.moment_replay import MomentReplayPlugin
from avalanche_dgp.methods.router import FirstLayerRoutes
from avalanche_dgp.models.own_classes import OwnClasses
from avalanche_dgp.models.per_task import LabelWrapper, PerTask, with_copies
from avalanche_dgp.projection.method import Method
from avalanche_dgp.projection.plugin import ProjectionPlugin, if_in_strategy
from avalanche_dgp.runtime import options


class AutomaticPlugin(ProjectionPlugin):
    """Decides before its first task, from the labels and classes that the stream announces."""

    may_replay = False

    def __init__(self, method: Method, first_layer: str, new_classes: str, **common: Any) -> None:
        super().__init__(method, **common)
        self._adds_copies = options.choice("first_layer", first_layer, ("auto", "shared")) == "auto"
        self._adds_plugin = options.choice("new_classes", new_classes, ("auto", "alone")) == "auto"
        self._adopt(None)

    @property
    def rehearses(self) -> bool:
        return isinstance(self._for_classes, MomentReplayPlugin)

    def summary(self, model: nn.Module | None = None) -> str:
        if (found := self._needs) is None:
            return super().summary(model)
        first = "as the model has it"
        if found.first_layer:
            first = f"{found.first_layer!r} gets a copy for each task label"
            first += ", and for inputs that lie far from the earlier ones" * found.splits
        classes = found.new_classes or "nothing added"
        if found.gaussians is not None:
            classes += f", as Gaussians classify {found.gaussians:.1%} of the first inputs"
        return f"{super().summary(model)}\n\nFirst layer: {first}.\nNew classes: {classes}."

    def state_dict(self) -> dict[str, Any]:
        companion = self._for_classes and self._for_classes.state_dict()
        found = self._needs and self._needs._asdict()
        return super().state_dict() | {"needs": found, "companion": companion}

    def load_state_dict(self, state: Mapping[str, Any], model: nn.Module | None = None) -> None:
        super().load_state_dict(state, model)
        self._adopt(needs.Needs(**state["needs"]) if state.get("needs") else None)
        if self._for_classes is not None:
            self._for_classes.load_state_dict(state["companion"])

    def wrap(self, model: nn.Module) -> nn.Module:
        return model if isinstance(model, MultiTaskModule) else LabelWrapper(model)

    @if_in_strategy
    def before_train_dataset_adaptation(self, strategy: Strategy) -> None:
        super().before_train_dataset_adaptation(strategy)
        is_first = not self.state.tasks_seen and not self.state.reservoir.n_seen
        if is_first and self._needs is None and not online.is_online(strategy.experience):
            self._adopt(self._found_in(strategy)._replace(yields=rehearses(strategy)))
        if self._needs is not None and (name := self._needs.first_layer):
            self._prepare_copies(strategy, name)
        self._pass_on("before_train_dataset_adaptation", strategy)

    @if_in_strategy
    def before_training_exp(self, strategy: Strategy) -> None:
        if self._needs is not None and self._needs.new_classes == needs.MASKS:
            own = OwnClasses.of(base_model(strategy), self._needs.first_layer)
            for label in online.task_labels(strategy.experience) or {0}:
                own.add(label, online.classes(strategy.experience))
        super().before_training_exp(strategy)
        self._pass_on("before_training_exp", strategy)

    @if_in_strategy
    def before_training_iteration(self, strategy: Strategy) -> None:
        self._pass_on("before_training_iteration", strategy)

    @if_in_strategy
    def after_training_exp(self, strategy: Strategy) -> None:
        super().after_training_exp(strategy)
        self._pass_on("after_training_exp", strategy)

    def _found_in(self, strategy: Strategy) -> needs.Needs:
        outlook = online.Outlook.of(strategy.experience)
        if self._adds_plugin and outlook.has_unlabelled_classes and not outlook.has_new_labels:
            return needs.Needs("", False, *needs.for_new_classes(strategy, self.may_replay))
        if self._adds_copies and (outlook.has_new_labels or outlook.repeats_labels):
            layer, splits = needs.for_first_layer(strategy, self.setup, outlook)
            if layer and self._adds_plugin and outlook.splits_classes and needs.can_mask(strategy):
                return needs.Needs(layer, splits, needs.MASKS)
            return needs.Needs(layer, splits)
        return needs.Needs()

    def _prepare_copies(self, strategy: Strategy, name: str) -> None:
        model = base_model(strategy)
        if not isinstance(model.get_submodule(name), PerTask):
            if self.state.tasks_seen:
                raise StateError(f"The model lacks its copies of {name!r}. Load it by load_model.")
            with_copies(model, name)
        has_labels = online.Outlook.of(strategy.experience).has_new_labels
        if has_labels and not isinstance(local_model(strategy), MultiTaskModule):
            replace_model(strategy, self.wrap(local_model(strategy)))

    def _adopt(self, found: needs.Needs | None) -> None:
        kinds = {
            needs.HEAD: ClosedFormHeadPlugin,
            needs.REPLAY: partial(MomentReplayPlugin, ratio=None),
        }
        kind: Any = kinds.get(found.new_classes) if found else None
        self._needs, self._for_classes = found, kind and kind(seed=self.setup.seed)

    def _pass_on(self, callback: str, strategy: Strategy) -> None:
        if self._for_classes is not None:
            getattr(self._for_classes, callback)(strategy)
        if self._needs is not None and self._needs.first_layer:
            routes = FirstLayerRoutes(self._needs.first_layer, self._needs.splits)
            getattr(routes, callback)(strategy)
