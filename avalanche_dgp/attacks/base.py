"""What all attacks share: a threat in pixels, and the check that the input is in pixels too."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from avalanche_dgp.attacks.norms import Ball
from avalanche_dgp.errors import DataError, OptionError
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.modes import differentiable

Forward = Callable[[Tensor], Tensor]
Attack = Callable[[Forward, Tensor, Tensor], Tensor]
PerChannel = float | Sequence[float] | Tensor

Ranges = dict[tuple[float, float], Tensor]

NORMS = ("linf", "l2", "l1")
_pending: ContextVar[Ranges | None] = ContextVar("pending", default=None)


@dataclass(frozen=True, kw_only=True)
class PixelAttack:
    """Never leaves `bounds`."""

    bounds: tuple[float, float] = (0.0, 1.0)

    def __post_init__(self) -> None:
        if len(self.bounds) != 2 or not -math.inf < self.bounds[0] < self.bounds[1] < math.inf:
            raise OptionError(f"bounds must be finite (lowest, highest), not {self.bounds!r}.")
        object.__setattr__(self, "bounds", tuple(self.bounds))

    @property
    def threat(self) -> str:
        raise NotImplementedError

    def __call__(self, forward: Forward, x: Tensor, y: Tensor) -> Tensor:
        if len(x) == 0:
            return x.detach().clone()
        self.check_input(x)
        with differentiable(forward):
            # Copies, since autograd refuses tensors that were made under inference_mode.
            x, y = x.detach().clamp(*self.bounds), y.clone()
            if getattr(self, "eps", None) == 0:
                return x
            if x.element_size() >= 4:
                return self.perturb(forward, x, y)
            # Half precision would round small steps away, and the model would look robust.
            return self.perturb(_After(lambda z: z.to(x.dtype), forward), x.float(), y).to(x.dtype)

    def perturb(self, forward: Forward, x: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError

    def check_input(self, x: Tensor) -> None:
        if not x.is_floating_point():
            raise DataError(f"Attacks need floating-point input, not {x.dtype}. Divide by 255.")
        extremes, pending = torch.stack(x.detach().aminmax()), _pending.get()
        if pending is None or x.is_cpu:
            return check_range(self.bounds, extremes)
        both = torch.cat([extremes, pending.get(self.bounds, extremes)])
        pending[self.bounds] = torch.stack(both.aminmax())


@contextmanager
def ranges_noted(pending: Ranges) -> Iterator[None]:
    """Within it, a GPU is not made to wait for `check_range`, which is then the caller's duty."""
    token = _pending.set(pending)
    try:
        yield
    finally:
        _pending.reset(token)


def check_range(bounds: tuple[float, float], extremes: Tensor) -> None:
    (low, high), (smallest, largest) = bounds, extremes.tolist()
    if not math.isfinite(smallest + largest):
        raise DataError("The input holds NaN or infinite values. Check the data's transforms.")
    slack = 1e-5 * (high - low)  # undoing a normalisation leaves round-off
    if smallest < low - slack or largest > high + slack:
        raise DataError(
            f"The input spans [{smallest:.3g}, {largest:.3g}], outside the attack's bounds "
            f"[{low:g}, {high:g}], so eps would not be in pixels. If the data is normalised, "
            "as in Avalanche's classic benchmarks, give its mean= and std= to the metric or "
            "plugin (MNIST: mean=0.1307, std=0.3081). If it has another range, give the "
            "attack bounds=(lowest, highest)."
        )


@dataclass(frozen=True, kw_only=True)
class BoundedAttack(PixelAttack):
    """Searches within `eps` of each input."""

    eps: float
    norm: str = "linf"

    norms: ClassVar[tuple[str, ...]] = NORMS

    def __post_init__(self) -> None:
        super().__post_init__()
        norm = str(self.norm).lower()
        norm = options.choice("norm", f"l{norm}" if f"l{norm}" in self.norms else norm, self.norms)
        object.__setattr__(self, "norm", norm)
        if options.number("eps", self.eps) > self.bounds[1] - self.bounds[0] and norm == "linf":
            raise OptionError(
                f"eps={self.eps:g} is more than the whole range {self.bounds} of L∞. For "
                f"{self.eps:g} grey levels, write eps={self.eps:g}/255. Or else give the norm."
            )

    @property
    def threat(self) -> str:
        return self.norm

    def around(self, x: Tensor) -> Ball:
        return Ball(x, self.eps, self.norm, self.bounds)


class Normalized:
    """Runs an attack in pixels on data that was normalised as (pixels − mean) / std."""

    def __init__(self, attack: Attack, *, mean: PerChannel, std: PerChannel) -> None:
        self.attack = attack
        self.mean = torch.as_tensor(mean, dtype=torch.float64).flatten()
        self.std = torch.as_tensor(std, dtype=torch.float64).flatten()
        if not (self.mean.isfinite().all() and self.std.isfinite().all() and (self.std > 0).all()):
            raise OptionError(f"mean must be finite and std above 0, not {mean!r} and {std!r}.")

    def __call__(self, forward: Forward, x: Tensor, y: Tensor) -> Tensor:
        with differentiable(forward):
            return self.from_pixels(
                self.attack(_After(self.from_pixels, forward), self.to_pixels(x), y)
            )

    def from_pixels(self, pixels: Tensor) -> Tensor:
        return (pixels - self._shaped(self.mean, pixels)) / self._shaped(self.std, pixels)

    def to_pixels(self, x: Tensor) -> Tensor:
        return x * self._shaped(self.std, x) + self._shaped(self.mean, x)

    @staticmethod
    def _shaped(values: Tensor, x: Tensor) -> Tensor:
        if len(values) not in (1, x.shape[1]):
            raise OptionError(
                f"mean and std have {len(values)} values, but the input has the shape "
                f"{list(x.shape)}. Give one value, or one per channel."
            )
        return values.to(x, copy=True).view(-1, *[1] * (x.ndim - 2))


@dataclass(frozen=True)
class _After:
    prepare: Forward
    forward: Forward

    def __call__(self, x: Tensor) -> Tensor:
        return self.forward(self.prepare(x))

    @contextmanager
    def on(self, model: Forward) -> Iterator[Forward]:
        with on_model(self.forward, model) as theirs:
            yield replace(self, forward=theirs)


def on_model(forward: Forward, model: Forward) -> AbstractContextManager[Forward]:
    """Calls another model as `forward` calls its own: with the same task, units and scaling."""
    return forward.on(model) if hasattr(forward, "on") else nullcontext(model)


def in_pixels(attack: Attack, mean: PerChannel | None, std: PerChannel | None) -> Attack:
    if not callable(attack):
        raise OptionError(f"An attack is a callable such as FGSM(eps=8/255), not {attack!r}.")
    if mean is None and std is None:
        return attack
    if mean is None or std is None:
        raise OptionError("Give both mean and std, or neither.")
    return Normalized(attack, mean=mean, std=std)


def check_input(attack: Attack, x: Tensor) -> None:
    """Raise what the attack would raise for this input, if it is one of ours."""
    if isinstance(attack, Normalized):
        check_input(attack.attack, attack.to_pixels(x))
    elif isinstance(attack, PixelAttack):
        attack.check_input(x)


def threat_of(attack: Attack) -> str | None:
    """A norm, "patch" or "spatial". An attack that is a plain function states none."""
    if isinstance(attack, Normalized):
        return threat_of(attack.attack)
    return attack.threat if isinstance(attack, PixelAttack) else None


def budget_of(attack: Attack) -> BoundedAttack | None:
    """In pixels, if the attack has one of the `NORMS`."""
    if isinstance(attack, Normalized):
        return budget_of(attack.attack)
    return attack if isinstance(attack, BoundedAttack) and attack.norm in NORMS else None


def ball(attack: Attack, x: Tensor) -> list[Tensor]:
    """The lowest and the highest that an attack with a budget can make of each value.

    They are in the precision of `x`, since rounding carries an attack a little beyond its budget.
    """
    if isinstance(attack, Normalized):
        return [attack.from_pixels(end) for end in ball(attack.attack, attack.to_pixels(x))]
    assert isinstance(attack, BoundedAttack)
    if attack.norm == "linf":
        return [(x + step).clamp(*attack.bounds) for step in (-attack.eps, attack.eps)]
    rounding = torch.finfo(x.dtype).eps * max(map(abs, attack.bounds))
    rounding *= x[0].numel() ** (1 / int(attack.norm[1]))
    return [x - (attack.eps + rounding), x + (attack.eps + rounding)]
