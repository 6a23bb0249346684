"""From pixels in [0, 1] to what a library's network takes. It runs inside the model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms.functional import to_pil_image

from avalanche_dgp.errors import OptionError
from avalanche_dgp.models.network import Standardize
from avalanche_dgp.runtime.randomness import generator

_FILTERS = [("bilinear", False), ("bilinear", True), ("bicubic", True)]
# What stored weights were trained with, if they record no arrangement.
UNRECORDED = torch.tensor([0, 0, 1, 2])


class _Colour(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.expand(-1, 3, -1, -1) if x.shape[1] == 1 else x


class Arrange(nn.Module):
    """Resizes, and orders the colours. Its state records how, since the weights depend on it."""

    def __init__(self, size: int | Sequence[int] | None, cubic: bool, order: list[int]) -> None:
        super().__init__()
        self.size, self._filter, self._order = size, 1 + cubic, order

    def forward(self, x: Tensor) -> Tensor:
        if self.size is not None and x.is_cpu:
            x = _resized(x, self.size, self._filter)
        elif self.size is not None:  # a GPU sums the gradient of a resize in a varying order
            height, width = (self.size,) * 2 if isinstance(self.size, int) else self.size
            rows, columns = (
                _resizing(old, new, self._filter).to(x, non_blocking=True)
                for old, new in ((x.shape[2], height), (x.shape[3], width))
            )
            x = rows @ x @ columns.T
        return x if self._order == [0, 1, 2] else torch.stack([x[:, c] for c in self._order], 1)

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self._filter, *self._order])

    def set_extra_state(self, state: Tensor) -> None:
        self._filter, *self._order = state.tolist()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        state_dict.setdefault(f"{prefix}_extra_state", UNRECORDED)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _resized(x: Tensor, size: Any, kind: int) -> Tensor:
    mode, antialias = _FILTERS[kind]
    return F.interpolate(x, size, mode=mode, antialias=antialias)


def _resizing(old: int, new: int, kind: int) -> Tensor:
    """The matrix that resizes one axis."""
    return _resized(torch.eye(old)[None, None], (new, old), kind)[0, 0]


def plain(mean: Sequence[float], std: Sequence[float], size: int | None) -> nn.Sequential:
    return nn.Sequential(_Colour(), Arrange(size, False, [0, 1, 2]), Standardize(mean, std))


def like(processor: Callable[[Any], Tensor], size: int | None, cubic: bool) -> nn.Sequential:
    """What `processor` does to a picture, found by trying it. Its crop is left out.

    The attribute `native_size` has the size that the processor gives.
    """
    colours = torch.randint(256, (6, 3, 2, 2), generator=generator("preparation")).byte()
    pictures = colours.repeat_interleave(128, 2).repeat_interleave(128, 3)
    outputs = torch.stack([processor(to_pil_image(picture)) for picture in pictures])
    if outputs.ndim != 4:
        raise OptionError("The model's processor gives no image. Take another model.")
    height, width = outputs.shape[2:]
    quarters = outputs[:, :, height // 4 :: height // 2, width // 4 :: width // 2][..., :2, :2]
    given, found = (t.movedim(1, -1).flatten(0, 2).double() for t in (colours / 255, quarters))
    fit = torch.linalg.lstsq(F.pad(given, (0, 1), value=1), found).solution
    order = fit[:3].abs().argmax(0)
    std = 1 / fit[order, range(len(order))]
    mean = -fit[3] * std
    if not (found * std + mean).allclose(given[:, order], atol=1 / 255):
        raise OptionError(
            "The model's processor does more than resize, order and scale the colours. Write its "
            "steps as a differentiable module, and build the model yourself."
        )
    arrange = Arrange(size, cubic, order.tolist())
    prepare = nn.Sequential(_Colour(), arrange, Standardize(mean.tolist(), std.tolist()))
    vars(prepare)["native_size"] = height, width
    return prepare
