"""Keeps a shared head to the classes of an input's task label."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_dgp.models.per_task import PerTask
from avalanche_dgp.models.task_routing import MASK_VALUE, NO_LABEL

NAME = "own_classes"


class OwnClasses(nn.Module):
    """A child of the model's `PerTask` layer, which knows the label even where a route chose it.

    Attributes:
        pairs: a row (task label, class) for each class that was trained.
        labels: those of the inputs that are passing through the model.
    """

    pairs: Tensor
    labels: Tensor | None = None
    adds_buffers_per_task, mask_value = True, MASK_VALUE

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("pairs", torch.zeros(0, 2, dtype=torch.long))

    @classmethod
    def of(cls, model: nn.Module, name: str) -> "OwnClasses":
        """That of the layer `name`, which is added if it has none."""
        if not hasattr(layer := model.get_submodule(name), NAME):
            layer.add_module(NAME, cls().to(next(layer.parameters()).device))
            layer.register_forward_hook(_note_labels)
            model.register_forward_hook(partial(_answer, f"{name}.{NAME}"))
        return getattr(layer, NAME)

    def add(self, label: int, classes: Sequence[int]) -> None:
        new = self.pairs.new_tensor([[label, each] for each in classes]).view(-1, 2)
        self.pairs = torch.cat([self.pairs, new]).unique(dim=0)

    def forward(self, logits: Tensor) -> Tensor:
        """A label that was never trained keeps every class."""
        assert self.labels is not None
        is_own, self.labels = self.pairs[:, 0] == self.labels, None
        kept = torch.zeros_like(logits).index_add(1, self.pairs[:, 1], is_own.to(logits))
        return logits.masked_fill((kept == 0) & is_own.any(1, keepdim=True), MASK_VALUE)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        self.pairs = state_dict.get(f"{prefix}pairs", self.pairs).to(self.pairs, copy=True)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _note_labels(layer: PerTask, args: tuple[Tensor, ...], output: Tensor) -> None:
    def of_route(x: Tensor, route: int) -> Tensor:
        return torch.full((x.shape[0], 1), layer.tasks[route], device=x.device)

    x, given = args[0], layer.ambient_task
    if given is None:
        labels = layer.with_routes().dispatch(x, of_route, layer.routes_of(NO_LABEL))
    else:
        labels = torch.as_tensor(given, device=x.device).view(-1, 1).expand(x.shape[0], 1)
    getattr(layer, NAME).labels = labels


def _answer(path: str, model: nn.Module, args: Any, logits: Tensor) -> Tensor:
    return model.get_submodule(path)(logits)
