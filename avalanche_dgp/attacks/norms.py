"""The geometry of a ball in L∞, L2 or L1, within the range of the pixels."""

from typing import NamedTuple

import torch
from torch import Tensor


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
        room = torch.where(gradient > 0, self.bounds[1] - self.centre, self.centre - self.bounds[0])
        room = room.flatten(1).gather(1, order)
        spent = (self.eps - room.cumsum(1) + room).clamp(min=0).minimum(room)
        return signs * torch.empty_like(spent).scatter(1, order, spent / max(self.eps, 1e-30)).view(
            signs.shape
        )

    def step(self, point: Tensor, gradient: Tensor, size: float) -> Tensor:
        direction = self.steepest(gradient)
        if self.norm != "l1":
            return self._inside(point + size * direction)
        # A projection would wear sparse steps down, so go towards the best corner (Frank-Wolfe).
        way = self.centre + self.eps * direction - point
        return (point + way * (size / _lengths(way, 1)).clamp(max=1)).clamp(*self.bounds)

    def random_point(self, source: torch.Generator) -> Tensor:
        shape = self.centre.shape
        if self.norm == "linf":
            offset = 2 * torch.rand(shape, generator=source) - 1
        else:
            offset = torch.randn(shape, generator=source)
            radius = torch.rand(shape[0], generator=source) ** (1 / offset[0].numel())
            offset = offset / _lengths(offset, int(self.norm[1])) * per_sample(radius, offset)
        return self._inside(self.centre + self.eps * offset.to(self.centre, non_blocking=True))

    def _inside(self, point: Tensor) -> Tensor:
        offset = point - self.centre
        if self.norm == "linf":
            offset = offset.clamp(-self.eps, self.eps)
        else:
            offset = offset * (self.eps / _lengths(offset, int(self.norm[1]))).clamp(max=1)
        return (self.centre + offset).clamp(*self.bounds)


def per_sample(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 1))


def _lengths(x: Tensor, p: int = 2) -> Tensor:
    return per_sample(x.flatten(1).norm(p, dim=1), x).clamp(min=torch.finfo(x.dtype).tiny)
