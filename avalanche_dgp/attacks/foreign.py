"""Attacks of torchattacks, of Foolbox and of the user, all of which may need an `nn.Module`."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_dgp.attacks.base import Attack, BoundedAttack, Forward, Normalized
from avalanche_dgp.errors import OptionError

_STEP_SIZE = {"torchattacks": "alpha", "foolbox": "abs_stepsize"}


class AsModule(nn.Module):
    """Has no children, so an attack's `train()` or `backward()` cannot reach the model's modes."""

    def __init__(self, forward: Forward, device: torch.device | str = "cpu") -> None:
        super().__init__()
        self._call = [forward]
        # Libraries ask a model's first parameter for the device.
        self.anchor = nn.Parameter(torch.empty(0, device=device), requires_grad=False)
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self._call[0](x)


@dataclass(frozen=True, kw_only=True)
class LibraryAttack(BoundedAttack):
    """States the budget of `attack`: an object of Foolbox or torchattacks, or your function."""

    attack: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        name, library = type(self.attack).__name__, library_of(self.attack)
        if not callable(self.attack) or isinstance(self.attack, type):
            raise OptionError(f"Give an attack's object or function, not {self.attack!r}.")
        if library and (norm := _norm_of(self.attack)) != self.norm:
            raise OptionError(f"{name} works in {norm}, not {self.norm}. Set norm to linf or l2.")
        own = getattr(self.attack, "eps", None), tuple(self.bounds)
        if library == "torchattacks" and own != (self.eps, (0, 1)):
            raise OptionError(f"{name} must have eps={self.eps:g}, and pixels from 0 to 1.")

    def perturb(self, forward: Forward, x: Tensor, y: Tensor) -> Tensor:
        if library_of(self.attack) != "foolbox":
            return _OwnAttack(self.attack)(forward, x, y)
        import foolbox

        wrapped = foolbox.PyTorchModel(
            AsModule(forward, x.device), bounds=self.bounds, device=x.device
        )
        return self.attack(wrapped, x, y, epsilons=self.eps)[1].detach()


@dataclass(frozen=True)
class _OwnAttack:
    attack: Any

    def __call__(self, forward: Forward, x: Tensor, y: Tensor) -> Tensor:
        model = AsModule(forward, x.device)
        if library_of(self.attack):
            return _by_torchattacks(self.attack, model, x, y)
        return self.attack(model, x, y)


def library_of(attack: object) -> str | None:
    kind = attack if isinstance(attack, type) else type(attack)
    return next((n for c in kind.__mro__ if (n := c.__module__.split(".")[0]) in _STEP_SIZE), None)


def as_attack(attack: Any) -> Attack:
    if isinstance(attack, Normalized):
        return Normalized(as_attack(attack.attack), mean=attack.mean, std=attack.std)
    if isinstance(attack, BoundedAttack | _OwnAttack) or not callable(attack):
        return attack
    if (library := library_of(attack)) and (library == "foolbox" or isinstance(attack, type)):
        raise OptionError(
            "This attack states no budget. Give an object of torchattacks, or one of Foolbox as "
            "LibraryAttack(attack=foolbox.attacks.LinfPGD(), eps=8/255)."
        )
    if library and hasattr(attack, "eps"):
        return LibraryAttack(attack=attack, eps=attack.eps, norm=_norm_of(attack))
    return _OwnAttack(attack)


def from_class(
    kind: Callable[..., Any],
    *,
    eps: float,
    norm: str,
    steps: int,
    step_size: float | None,
    options: Mapping[str, Any],
) -> LibraryAttack:
    """A class that has a step size gets PGD's: its own default may not reach the budget."""
    library, accepted = str(library_of(kind)), inspect.signature(kind).parameters
    offered: dict[str, Any] = {"model": AsModule(nn.Identity()), "eps": eps}
    offered["norm"] = norm.capitalize()
    if {"steps", _STEP_SIZE[library]} <= accepted.keys():
        offered |= {"steps": steps, _STEP_SIZE[library]: step_size or 2.5 * eps / steps}
    given = {name: value for name, value in offered.items() if name in accepted}
    return LibraryAttack(attack=kind(**given | dict(options)), eps=eps, norm=norm)


def _norm_of(attack: Any) -> str:
    if library_of(attack) == "foolbox":
        return "linf" if attack.distance.p == math.inf else f"l{attack.distance.p:g}"
    return getattr(attack, "norm", "l2" if "L2" in type(attack).__name__ else "linf").lower()


def _by_torchattacks(attack: Any, model: AsModule, x: Tensor, y: Tensor) -> Tensor:
    if attack.normalization_used is not None:
        raise OptionError("Give mean= and std= to the metric or plugin, and not to torchattacks.")
    # The copy, and each attack inside it, gets the task's logits in place of its own model.
    attack = copy.deepcopy(attack, {id(attack.model): model})
    attack.device = x.device
    return attack(x, y).detach()
