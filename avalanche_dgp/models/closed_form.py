"""A classifier in closed form, which answers in place of the head that gradients train."""

from typing import Any

import torch
from torch import Tensor, nn

from avalanche_dgp.core.discriminant import Discriminant
from avalanche_dgp.models.task_routing import MASK_VALUE

NAME = "closed_form"


class ClosedFormHead(nn.Module):
    """A child of the model's own head, whose output passes through while this one is empty.

    Its buffers are those of a `Discriminant`.

    Attributes:
        only: if set, the classes of the trained head that are not masked.
    """

    adds_buffers_per_task, mask_value = True, MASK_VALUE
    only: list[int] | None = None

    def __init__(self) -> None:
        super().__init__()
        self.set(None)

    @classmethod
    def of(cls, head: nn.Module) -> "ClosedFormHead":
        """The head's own, which is added if it has none."""
        if not hasattr(head, NAME):
            head.add_module(NAME, cls().to(next(head.parameters())))
            head.register_forward_hook(_answer)
        return getattr(head, NAME)

    def get(self) -> Discriminant:
        return Discriminant(*map(self.get_buffer, Discriminant._fields))

    def set(self, discriminant: Discriminant | None) -> None:
        like = self._buffers.get("weight", torch.zeros(0))
        empty = *torch.zeros(4, 0), torch.zeros(0, dtype=torch.long)
        for name, tensor in zip(Discriminant._fields, discriminant or empty, strict=True):
            place: Any = like if tensor.is_floating_point() else like.device  # type: ignore[union-attr]
            self.register_buffer(name, tensor.to(place, copy=True))

    def forward(self, features: Tensor, trained: Tensor) -> Tensor:
        if len((discriminant := self.get()).labels):
            with torch.autocast(features.device.type, enabled=False):
                features = features.to(discriminant.weight)
                scores = discriminant.scores(features, trained.shape[1], MASK_VALUE).to(trained)
            # This adds 0, and gives a step its graph even if nothing below the head can train.
            return scores + trained[:, :0].sum()
        return trained if self.only is None else masked(trained, self.only)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if all(prefix + name in state_dict for name in Discriminant._fields):
            self.set(Discriminant(*(state_dict[prefix + name] for name in Discriminant._fields)))
        super()._load_from_state_dict(state_dict, prefix, *args)


def masked(logits: Tensor, kept: list[int]) -> Tensor:
    is_masked = torch.ones_like(logits[0], dtype=torch.bool)
    is_masked[kept] = False
    return logits.masked_fill(is_masked, MASK_VALUE)


def closed_heads(model: nn.Module) -> dict[str, nn.Module]:
    """The model's heads that have a closed form, by name."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module._modules.get(NAME), ClosedFormHead)
    }


def _answer(head: nn.Module, args: tuple[Tensor, ...], trained: Tensor) -> Tensor:
    return getattr(head, NAME)(args[0], trained)
