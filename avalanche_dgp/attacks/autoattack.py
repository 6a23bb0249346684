"""AutoAttack (Croce and Hein 2020), through the `pyautoattack` package."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_dgp.attacks.base import BoundedAttack, Forward
from avalanche_dgp.attacks.gradient import nan_gradient_error, no_gradient_error
from avalanche_dgp.registry import ATTACKS
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.randomness import private_randomness

_ENSEMBLES = {"standard": ["apgd-ce", "apgd-t", "fab-t", "square"], "quick": ["apgd-ce", "apgd-t"]}
_DLR_CLASSES = 4
_SQUARE_MIN_SIDE = 5


@ATTACKS.register("autoattack")
@dataclass(frozen=True, kw_only=True)
class AutoAttack(BoundedAttack):
    """`version="standard"` is the authors' ensemble; `"quick"` is its two APGD attacks."""

    version: str = "standard"
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        options.choice("version", self.version, list(_ENSEMBLES))
        options.whole("seed", self.seed, low=0)

    def perturb(self, forward: Forward, x: Tensor, y: Tensor) -> Tensor:
        return run_ensemble(self, forward, x, y, _ENSEMBLES[self.version], seed=self.seed)


def _in_turn(ensemble: Any, images: Tensor, y: Tensor) -> Tensor:
    return ensemble.run_standard_evaluation(images, y, batch_size=len(images))[0]


def run_ensemble(
    budget: BoundedAttack,
    forward: Forward,
    x: Tensor,
    y: Tensor,
    attacks: list[str],
    *,
    seed: int,
    queries: int = 5000,
    run: Callable[[Any, Tensor, Tensor], Tensor] = _in_turn,
) -> Tensor:
    """`run` gets the authors' ensemble, images from 0 to 1, and their labels."""
    from pyautoattack import AutoAttack as Ensemble

    low, span = budget.bounds[0], budget.bounds[1] - budget.bounds[0]

    def from_images(images: Tensor) -> Tensor:
        flat = images.flatten(1)[:, : x[0].numel()]
        unit = flat.reshape(-1, *x.shape[1:]).to(x.dtype)
        return unit if (low, span) == (0, 1) else unit * span + low

    def logits(images: Tensor) -> Tensor:
        inputs = from_images(images)
        wants_gradient = torch.is_grad_enabled() and inputs.requires_grad
        output = _InputGradientOnly.apply(inputs, forward) if wants_gradient else forward(inputs)
        return with_spare_classes(output.float())

    tracer = sys.gettrace()  # AutoAttack clears it, which stops debuggers and coverage
    try:
        with private_randomness("autoattack", seed), torch.no_grad():
            n_classes = forward(x[:2]).shape[1]
            ensemble = Ensemble(
                logits,
                eps=budget.eps / span,
                norm=budget.norm.capitalize(),
                seed=seed,
                device=x.device,
                version="standard",
            )
            ensemble.attacks_to_run, ensemble.square.n_queries = attacks, queries
            for targeted in (ensemble.apgd_targeted, ensemble.fab):
                targeted.n_target_classes = min(targeted.n_target_classes, n_classes - 1)
            found = run(ensemble, _as_images((x - low) / span), y)
    finally:
        sys.settrace(tracer)
    return from_images(found).clamp(*budget.bounds)


class _InputGradientOnly(torch.autograd.Function):
    """FAB calls `backward()`, which would otherwise write into the model's `.grad`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Forward) -> Tensor:
        with torch.enable_grad():
            ctx.x = x.detach().requires_grad_()
            ctx.output = forward(ctx.x)
        if not ctx.output.requires_grad:
            raise no_gradient_error()
        return ctx.output.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (gradient,) = torch.autograd.grad(
            ctx.output, ctx.x, upstream, retain_graph=True, allow_unused=True
        )
        if gradient is None:
            raise no_gradient_error()
        if not gradient.sum().isfinite() and upstream.isfinite().all():
            raise nan_gradient_error()
        return gradient.contiguous(), None


def _as_images(x: Tensor) -> Tensor:
    """Other shapes are laid out in a square, filled up with pixels that the model never sees."""
    if x.ndim == 4 and min(x.shape[2:]) >= _SQUARE_MIN_SIDE:
        return x.float().contiguous()
    side = max(_SQUARE_MIN_SIDE, math.ceil(math.sqrt(x[0].numel())))
    flat = F.pad(x.flatten(1).float(), (0, side**2 - x[0].numel()), value=0.5)
    return flat.view(-1, 1, side, side)


def with_spare_classes(logits: Tensor) -> Tensor:
    """The targeted DLR loss reads four logits. The spare ones never win and are never targets."""
    missing = _DLR_CLASSES - logits.shape[1]
    if missing <= 0:
        return logits
    lowest = logits.detach().amin(1, keepdim=True)
    return torch.cat([logits, (lowest - lowest.abs() - 100).expand(-1, missing)], dim=1)
