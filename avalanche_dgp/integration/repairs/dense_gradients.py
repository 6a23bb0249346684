"""GEM and A-GEM drop their correction wherever `.grad` is None, as it is for the layers of old
tasks, and so break their own constraint. Synaptic Intelligence crashes there."""

from typing import Any

import torch
from avalanche.core import SupervisedPlugin


class DenseGradientsPlugin(SupervisedPlugin, supports_distributed=True):  # type: ignore[call-arg]
    """Repairs GEM and A-GEM in a strategy that has no other plugin of ours."""

    def before_backward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        fill_gradients(strategy)

    def state_dict(self) -> None:
        """It has nothing for a checkpoint."""


def fill_gradients(strategy: Any) -> None:
    for parameter in strategy.model.parameters():
        if parameter.requires_grad and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
