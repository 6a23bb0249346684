"""The worst rotation and shift on a grid (Engstrom et al. 2019)."""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import InterpolationMode, affine

from avalanche_dgp.attacks.base import Forward, PixelAttack
from avalanche_dgp.attacks.gradient import Worst
from avalanche_dgp.errors import DataError
from avalanche_dgp.registry import ATTACKS
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.randomness import generator


@ATTACKS.register("spatial")
@dataclass(frozen=True, kw_only=True)
class Spatial(PixelAttack):
    """Turns by up to `degrees`, then shifts by up to `pixels` along each axis. The gaps are black.

    The grid has `angles` by `shifts` by `shifts` points. `tries` takes only that many of them, at
    random, which suits training.
    """

    degrees: float
    pixels: float
    angles: int = 31
    shifts: int = 5
    tries: int | None = None
    seed: int = 0

    threat = "spatial"

    def __post_init__(self) -> None:
        super().__post_init__()
        options.number("degrees", self.degrees, high=180)
        options.number("pixels", self.pixels)
        for name in ("angles", "shifts"):
            object.__setattr__(self, name, options.whole(name, getattr(self, name), low=2))
        if self.tries is not None:
            object.__setattr__(self, "tries", options.whole("tries", self.tries))
        options.whole("seed", self.seed, low=0)

    def check_input(self, x: Tensor) -> None:
        super().check_input(x)
        if x.ndim != 4:
            raise DataError(
                f"Spatial needs images [n, channels, height, width], not {list(x.shape)}. "
                "Flatten them inside the model."
            )

    def perturb(self, forward: Forward, x: Tensor, y: Tensor) -> Tensor:
        shifts = _evenly(self.pixels, self.shifts)
        grid = [*product(_evenly(self.degrees, self.angles), shifts, shifts)]
        order = torch.randperm(len(grid), generator=generator("spatial", self.seed))
        worst, black = Worst(x), self.bounds[0]
        for angle, *shift in (grid[index] for index in order[: self.tries].tolist()):
            moved = affine(x - black, angle, shift, 1, [0, 0], InterpolationMode.BILINEAR)
            worst.try_out((moved + black).clamp(*self.bounds), forward, y)
        return worst.points


def _evenly(limit: float, count: int) -> list[float]:
    return sorted({limit * (2 * index / (count - 1) - 1) for index in range(count)})
