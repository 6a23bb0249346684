"""An adversarial patch: a square of any content, anywhere in the image."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_dgp.attacks.base import Forward, PixelAttack
from avalanche_dgp.attacks.gradient import Worst, odds_and_gradient
from avalanche_dgp.errors import DataError
from avalanche_dgp.registry import ATTACKS
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.randomness import generator


@ATTACKS.register("patch")
@dataclass(frozen=True, kw_only=True)
class Patch(PixelAttack):
    """Tries `places` positions with one forward pass each, and gives the best `finalists` `steps`.

    If there are more positions, it takes half of them where the gradient promises the most.
    """

    size: int
    steps: int = 20
    finalists: int = 10
    places: int = 1000
    seed: int = 0

    threat = "patch"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("size", "steps", "finalists", "places"):
            object.__setattr__(self, name, options.whole(name, getattr(self, name)))
        options.whole("seed", self.seed, low=0)

    def check_input(self, x: Tensor) -> None:
        super().check_input(x)
        if x.ndim != 4 or min(x.shape[2:]) < self.size:
            raise DataError(
                f"A patch of size={self.size} needs images [n, channels, height, width] of at "
                f"least that size, not {list(x.shape)}. Reshape the input, or lower size."
            )

    def perturb(self, forward: Forward, x: Tensor, y: Tensor) -> Tensor:
        (low, high), worst = self.bounds, Worst(x)
        odds, gradient = odds_and_gradient(forward, x, y)
        worst.offer(x, odds)
        filling = (x + (high - low) * gradient.sign() + 0 * gradient).clamp(low, high)
        places = self._places(((filling - x) * gradient).sum(1))
        if len(places) > self.finalists:
            tried = (filling.where(self._mask(place, x), x) for place in places)
            margins = torch.stack([worst.try_out(point, forward, y) for point in tried])
            places = places.gather(0, margins.topk(self.finalists, dim=0).indices)
        for place in places:
            point = filling.where(mask := self._mask(place, x), x)
            for step in range(1, self.steps):
                odds, gradient = odds_and_gradient(forward, point, y)
                worst.offer(point, odds)
                stride = (high - low) * (1 - step / self.steps) ** 2
                point = (point + stride * (mask * gradient).sign()).clamp(low, high)
            worst.try_out(point, forward, y)
        return worst.points + 0 * filling  # the sign of NaN is 0, which would hide it

    def _places(self, gains: Tensor) -> Tensor:
        """`[places, n]`, each the index of a top left corner."""
        gains = F.avg_pool2d(gains[:, None], self.size, stride=1).flatten(1)
        count = min(self.places, gains.shape[1])
        lots = torch.rand(gains.shape, generator=generator("patch", self.seed)).to(gains)
        return lots.scatter(1, gains.topk(-(-count // 2)).indices, 1).topk(count).indices.T

    def _mask(self, place: Tensor, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        top, left = place // (width - self.size + 1), place % (width - self.size + 1)
        rows, columns = (
            (torch.arange(length, device=x.device) - start[:, None]) // self.size == 0
            for length, start in ((height, top), (width, left))
        )
        return rows[:, None, :, None] & columns[:, None, None, :]
