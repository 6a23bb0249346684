"""Defensive distillation (Papernot, McDaniel, Wu, Jha and Swami 2016)."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_dgp.defenses.compatibility import NO_EXTRA_LOSS
from avalanche_dgp.errors import IncompatibleError
from avalanche_dgp.integration import online
from avalanche_dgp.integration.adapter import logits_of
from avalanche_dgp.integration.ddp import synchronise_new_parameters
from avalanche_dgp.integration.fitting import (
    fit_teacher,
    require_classification,
    teacher_probabilities,
)
from avalanche_dgp.integration.lifetimes import lifetimes
from avalanche_dgp.integration.plugin import Plugin, Strategy, refuse
from avalanche_dgp.registry import DEFENSES
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.patching import patched

_REFUSALS = NO_EXTRA_LOSS | {
    name: f"{name} computes a loss of its own, which soft labels cannot replace"
    for name in ("DER", "ER_ACE", "ER_AML", "SCR", "ICaRL", "CoPE", "FeatureReplay")
}


@DEFENSES.register("distillation")
class DistillationPlugin(Plugin):
    """Per experience, fits a teacher at `temperature`, then trains on its probabilities.

    The teacher starts as a copy of the model and uses a copy of the optimizer.

    Args:
        teacher_epochs: by default as many as the strategy's.
    """

    leaves_gradients_alone = True

    def __init__(self, *, temperature: float = 20.0, teacher_epochs: int | None = None) -> None:
        super().__init__()
        self.temperature = options.positive("temperature", temperature)
        self.teacher_epochs = (
            None if teacher_epochs is None else options.whole("teacher_epochs", teacher_epochs)
        )
        self.teacher: nn.Module | None = None

    def before_training(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        refuse(self, strategy, _REFUSALS)
        super().before_training(strategy)

    def before_training_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        if online.is_online(strategy.experience):
            raise IncompatibleError(
                "Distillation needs a whole task to fit its teacher on, and an online stream "
                "gives a few samples at a time. Use IGRPlugin or AdversarialTrainingPlugin."
            )
        require_classification(strategy, "Distillation")
        synchronise_new_parameters(strategy)
        self.teacher = None

    def before_training_epoch(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        # By now every plugin has had its say on the model and the data loader.
        if self.teacher is None:
            epochs = self.teacher_epochs or strategy.train_epochs
            self.teacher = fit_teacher(strategy, epochs=epochs, temperature=self.temperature)

    def after_forward(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        assert self.teacher is not None
        target = teacher_probabilities(self.teacher, strategy, self.temperature)
        original = strategy._criterion

        def soft_criterion(output: Any, labels: Tensor) -> Tensor:
            strategy._criterion = original  # GEM and EWC call it on batches of their own
            return F.cross_entropy(logits_of(output) / self.temperature, target)

        lifetimes(strategy).step.enter_context(patched(strategy, "_criterion", soft_criterion))

    def before_backward(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        if getattr(strategy._criterion, "__name__", "") == "soft_criterion":
            raise IncompatibleError(
                f"{type(strategy).__name__} did not call its criterion, so soft labels cannot "
                "replace the hard ones. Use IGRPlugin or AdversarialTrainingPlugin."
            )

    def after_training_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        self.teacher = None
