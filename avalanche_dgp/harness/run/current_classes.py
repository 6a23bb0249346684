"""A loss over the new classes alone, as is usual on a pretrained backbone."""

from typing import Any

import torch

from avalanche_dgp.errors import OptionError
from avalanche_dgp.integration.lifetimes import lifetimes
from avalanche_dgp.integration.plugin import Plugin, Strategy
from avalanche_dgp.integration.replay import trains_old_classes
from avalanche_dgp.integration.structure import growing_classifiers
from avalanche_dgp.runtime.patching import patched


class CurrentClassesOnly(Plugin):
    """Goes first, so that it covers a step's attack too. Evaluation sees every class so far."""

    leaves_gradients_alone = masks_old_classes = True

    def before_training(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        if trains_old_classes(strategy):
            raise OptionError("This method trains old classes too. Set loss_classes=seen.")
        super().before_training(strategy)

    def before_training_iteration(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        for head in growing_classifiers(strategy.model).values():
            current = torch.zeros_like(head.active_units)
            current[strategy.experience.classes_in_this_experience] = 1
            lifetimes(strategy).step.enter_context(patched(head._buffers, "active_units", current))
