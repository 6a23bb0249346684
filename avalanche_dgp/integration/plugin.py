"""The base of this package's plugins, and questions about a strategy's training loop."""

import inspect
from collections.abc import Iterable
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedMetaLearningTemplate
from torch import nn

from avalanche_dgp.errors import IncompatibleError
from avalanche_dgp.integration.lifetimes import lifetimes
from avalanche_dgp.integration.repairs.automatic import repair

# Strategies share their attributes through protocols that a type checker cannot follow.
Strategy = Any


class Plugin(SupervisedPlugin):
    # True if the plugin neither reads nor writes parameter gradients during a step.
    leaves_gradients_alone = False

    def __init_subclass__(cls, supports_distributed: bool = True, **kwargs: Any) -> None:
        # Avalanche resets this flag for every subclass.
        super().__init_subclass__(supports_distributed=supports_distributed, **kwargs)

    def wrap(self, model: nn.Module) -> nn.Module:
        """The model inside the `MethodWrapper` that this plugin trains it in, if there is one."""
        return model

    def before_training(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        repair(strategy, lifetimes(strategy).training)


def overrides(instance: object, method: str, base: type) -> bool:
    """What `Lifetimes` puts around a method does not count."""
    own = getattr(type(instance), method, None)
    if method in vars(instance):
        own = inspect.unwrap(vars(instance)[method], stop=inspect.ismethod)
    return getattr(own, "__func__", own) not in (None, getattr(base, method, None))


def class_names(instances: Iterable[object]) -> set[str]:
    """The names of Avalanche's classes that these objects are instances of."""
    classes = {cls for instance in instances for cls in type(instance).__mro__}
    return {cls.__name__ for cls in classes if cls.__module__.startswith("avalanche.")}


def steps_by_itself(strategy: Strategy) -> bool:
    return isinstance(strategy, SupervisedMetaLearningTemplate)


def refuse(plugin: object, strategy: Strategy, reasons: dict[str, str]) -> None:
    """Raise if the strategy, or one of its plugins, is a class that `reasons` names."""
    present = class_names([strategy, *strategy.plugins])
    problems = [reason for name, reason in reasons.items() if name in present]
    if problems:
        raise IncompatibleError(
            f"{type(plugin).__name__} cannot work with {type(strategy).__name__}: "
            f"{'; '.join(problems)}. Use another strategy, such as Naive or Replay."
        )


def require_single(plugin: object, strategy: Strategy, kind: type, advice: str) -> None:
    if sum(isinstance(other, kind) for other in strategy.plugins) > 1:
        raise IncompatibleError(
            f"{type(plugin).__name__} shares the strategy with another {kind.__name__}. {advice}"
        )
