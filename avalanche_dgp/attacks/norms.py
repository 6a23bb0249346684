"""The geometry of a ball in L∞, L2 or L1, within the range of the pixels."""

from typing import NamedTuple

import torch
from torch import Tensor

_BISECTIONS = 24


class Ball(NamedTuple):
    centre: Tensor
    eps: float
    norm: str
    bounds: tuple[float, float]

    def of(self, members: Tensor) -> "Ball":
        return self._replace(centre=self.centre[members])

    def steepest(self, gradient: Tensor) -> Tensor:
        """The offset of length 1 that gains the most."""
        if self.norm == "l2":
            return gradient / _lengths(gradient)
        signs = gradient.sign() + 0 * gradient  # the sign of NaN is 0, which would hide it
        if self.norm == "linf":
            return signs
        # The budget goes to the largest gradients in turn, each as far as its pixel can move.
        order = gradient.abs().flatten(1).argsort(descending=True)
        room = self._room(gradient).flatten(1).gather(1, order)
        spent = (self.eps - room.cumsum(1) + room).clamp(min=0).minimum(room)
        return signs * torch.empty_like(spent).scatter(1, order, spent / self.eps).view(signs.shape)

    def nearest(self, point: Tensor) -> Tensor:
        offset = point - self.centre
        if self.norm == "linf":
            offset = offset.clamp(-self.eps, self.eps)
        elif self.norm == "l2":
            offset = offset * (self.eps / _lengths(offset)).clamp(max=1)
        else:
            offset = offset.sign() * self._shrunk(offset)
        return (self.centre + offset).clamp(*self.bounds)

    def random_point(self, source: torch.Generator) -> Tensor:
        shape = self.centre.shape
        if self.norm == "linf":
            offset = 2 * torch.rand(shape, generator=source) - 1
        else:
            offset = torch.randn(shape, generator=source)
            radius = torch.rand(shape[0], generator=source) ** (1 / offset[0].numel())
            offset = offset / _lengths(offset, int(self.norm[1])) * per_sample(radius, offset)
        return self.nearest(self.centre + self.eps * offset.to(self.centre, non_blocking=True))

    def _room(self, direction: Tensor) -> Tensor:
        low, high = self.bounds
        return torch.where(direction > 0, high - self.centre, self.centre - low)

    def _shrunk(self, offset: Tensor) -> Tensor:
        """All sizes fall by the least amount that meets the budget (Croce and Hein 2021)."""
        sizes, room = offset.abs().flatten(1), self._room(offset).flatten(1)
        cut = step = sizes.amax(1, keepdim=True)
        for _ in range(_BISECTIONS):
            step = step / 2
            total = (sizes - (cut - step)).clamp_(min=0).clamp_(max=room).sum(1, keepdim=True)
            cut = cut - step * (total <= self.eps)
        return (sizes - cut).clamp(min=0).minimum(room).view(offset.shape)


def per_sample(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 1))


def _lengths(x: Tensor, p: int = 2) -> Tensor:
    return per_sample(x.flatten(1).norm(p, dim=1), x).clamp(min=torch.finfo(x.dtype).tiny)
