"""FGSM (Goodfellow et al. 2015) and PGD (Madry et al. 2018)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from avalanche_dgp.attacks.base import BoundedAttack, Forward
from avalanche_dgp.attacks.norms import Ball, per_sample
from avalanche_dgp.errors import DivergenceError, IncompatibleError, OptionError
from avalanche_dgp.registry import ATTACKS
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.randomness import generator


@ATTACKS.register("fgsm")
@dataclass(frozen=True, kw_only=True)
class FGSM(BoundedAttack):
    """One step of length `eps` up the cross-entropy."""

    def perturb(self, forward: Forward, x: Tensor, y: Tensor) -> Tensor:
        _, gradient = odds_and_gradient(forward, x, y)
        return (x + self.eps * self.around(x).steepest(gradient)).clamp(*self.bounds)


@ATTACKS.register("pgd")
@dataclass(frozen=True, kw_only=True)
class PGD(BoundedAttack):
    """Projected ascent of the cross-entropy. Returns each sample's worst point on the way.

    `step_size` defaults to 2.5 · eps / steps, which is enough to cross the ball, and in L1 to
    three times that. Without `keep_worst` a run gives its last point and saves a forward pass,
    which suits training.
    """

    step_size: float | None = None
    steps: int = 20
    restarts: int = 1
    random_start: bool = True
    keep_worst: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step_size is not None:
            options.positive("step_size", self.step_size)
        options.whole("steps", self.steps)
        options.whole("restarts", self.restarts)
        options.whole("seed", self.seed, low=0)
        options.flag("random_start", self.random_start)
        if not options.flag("keep_worst", self.keep_worst) and self.restarts > 1:
            raise OptionError("Restarts have no effect without keep_worst. Remove one of the two.")

    @property
    def stride(self) -> float:
        return self.step_size or (7.5 if self.norm == "l1" else 2.5) * self.eps / self.steps

    def start(self, ball: Ball, restart: int) -> Tensor:
        if self.random_start or restart:  # the clean image again would repeat the first run
            return ball.random_point(generator("pgd", self.seed, restart))
        return ball.centre

    def perturb(self, forward: Forward, x: Tensor, y: Tensor) -> Tensor:
        ball, worst = self.around(x), Worst(x)
        for restart in range(self.restarts):
            point = self.start(ball, restart)
            for _ in range(self.steps):
                odds, gradient = odds_and_gradient(forward, point, y)
                if self.keep_worst:
                    worst.offer(point, odds)
                point = ball.step(point, gradient, self.stride)
            if not self.keep_worst:
                return point
            worst.try_out(point, forward, y)
        return worst.points


class Worst:
    """Each sample's point so far at which a wrong class has the greatest lead."""

    def __init__(self, x: Tensor) -> None:
        self.points, self._margins = x, torch.full((len(x),), -math.inf, device=x.device)

    def offer(self, points: Tensor, odds: Tensor) -> None:
        margins = odds.amax(1)
        worse = ~(margins < self._margins)  # also true for NaN, which must come to light
        self.points = torch.where(per_sample(worse, points), points, self.points)
        self._margins = torch.where(worse, margins, self._margins)

    @torch.no_grad()
    def try_out(self, points: Tensor, forward: Forward, y: Tensor) -> Tensor:
        self.offer(points, odds := log_odds(forward(points), y))
        return odds.amax(1)


def log_odds(logits: Tensor, y: Tensor) -> Tensor:
    """Each wrong class's logit less the true one, with −inf in the true class's place."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return (logits - logits.gather(1, y[:, None])).scatter(1, y[:, None], -math.inf)


def odds_and_gradient(
    forward: Forward, x: Tensor, y: Tensor, targets: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The cross-entropy is softplus(logsumexp(log odds)), and we differentiate the inner term.

    Its gradient points the same way, but does not underflow to zero on a confident model, which
    would then look robust. With `targets`, only the odds of those classes count.
    """
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        odds = log_odds(forward(x), y)
        gradient = None
        if odds.requires_grad:
            aim = odds.logsumexp(1) if targets is None else odds.gather(1, targets[:, None])
            (gradient,) = torch.autograd.grad(aim.sum(), x, allow_unused=True)
    if gradient is None:
        raise no_gradient_error()
    return odds.detach(), gradient


def no_gradient_error() -> IncompatibleError:
    return IncompatibleError(
        "The model's output has no gradient by its input, so an attack would find nothing and the "
        "model would look robust. It predicts under no_grad or detaches its features, as "
        "StreamingLDA does. Attack a differentiable version of its forward pass."
    )


def nan_gradient_error() -> DivergenceError:
    return DivergenceError(
        "The model's input gradient is NaN, so an attack cannot follow it and the model would look "
        "robust. Look for a square root, logarithm or division at zero in the model."
    )
