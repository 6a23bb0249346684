"""The attacks that take over where a model's gradient misleads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from avalanche_dgp.attacks.autoattack import AutoAttack
from avalanche_dgp.attacks.base import Attack, BoundedAttack, Forward, Normalized
from avalanche_dgp.attacks.black_box import Square, Transfer
from avalanche_dgp.attacks.gradient import PGD
from avalanche_dgp.errors import IncompatibleError

# Cheapest first, as each gets only what the earlier ones have left.
FURTHER_ATTACKS: dict[str, Callable[..., BoundedAttack]] = {
    "PGD on the unmasked logits": partial(PGD, steps=50),
    "APGD with a scale-free loss": partial(AutoAttack, version="quick"),
    "transfer from a substitute": Transfer,
    "Square": Square,
}
_ROUNDING, _SQUASHING = {"round", "floor", "ceil", "trunc"}, {"softmax", "sigmoid", "tanh"}


def further_attack(name: str, like: Attack) -> Attack:
    """One of `FURTHER_ATTACKS`, with the budget and the normalisation of `like`."""
    if isinstance(like, Normalized):
        return Normalized(further_attack(name, like.attack), mean=like.mean, std=like.std)
    assert isinstance(like, BoundedAttack)
    budget: dict[str, Any] = {"eps": like.eps, "norm": like.norm, "bounds": like.bounds}
    return _OnUnmaskedLogits(attack=FURTHER_ATTACKS[name](**budget), **budget)


def are_probabilities(output: Tensor) -> bool:
    tolerance = max(1e-3, 2 * torch.finfo(output.dtype).eps)
    return bool((output >= 0).all() and ((output.sum(1) - 1).abs() < tolerance).all())


@dataclass(frozen=True, kw_only=True)
class _OnUnmaskedLogits(BoundedAttack):
    attack: BoundedAttack

    def perturb(self, forward: Forward, x: Tensor, y: Tensor) -> Tensor:
        try:
            return self.attack(partial(_unmasked_logits, forward), x, y)
        except IncompatibleError:  # the model has no gradient at all, which leaves the black box
            return x


def _unmasked_logits(forward: Forward, x: Tensor) -> Tensor:
    with _Unmasking() as mode:
        output = forward(x)
    if output is mode.squashed:
        return mode.before_squashing
    return (output.float() + 1e-38).log() if are_probabilities(output) else output


class _Unmasking(TorchFunctionMode):
    """Lets the gradient pass any rounding, and notes what went into the last softmax or sigmoid."""

    squashed: Tensor | None = None
    before_squashing: Tensor

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if args and name in _ROUNDING:
            return output.detach() + (args[0] - args[0].detach())
        if args and name in _SQUASHING:
            self.before_squashing, self.squashed = args[0], output
        return output
