"""Attacks of torchattacks, of Foolbox and of the user, all of which may need an `nn.Module`."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_dgp.attacks.autoattack import with_spare_classes
from avalanche_dgp.attacks.base import (
    NORMS,
    Attack,
    BoundedAttack,
    Forward,
    Normalized,
    PixelAttack,
)
from avalanche_dgp.attacks.norms import per_sample
from avalanche_dgp.errors import OptionError
from avalanche_dgp.runtime.randomness import private_randomness

_STEP_SIZE = {"torchattacks": "alpha", "foolbox": "abs_stepsize"}


class AsModule(nn.Module):
    """Has no children, so an attack's `train()` or `backward()` cannot reach the model's modes."""

    def __init__(self, forward: Forward, device: torch.device | str = "cpu") -> None:
        super().__init__()
        self.call = [forward]
        # Libraries ask a model's first parameter for the device.
        self.anchor = nn.Parameter(torch.empty(0, device=device), requires_grad=False)
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.call[0](x)


@dataclass(frozen=True, kw_only=True)
class LibraryAttack(BoundedAttack):
    """States the budget of `attack`: an object of Foolbox or torchattacks, or your function.

    `norm` is by default the attack's own. Where an attack has no budget itself, as one that seeks
    the least change, only what it finds within `eps` counts. "l0" counts the values that change.
    """

    attack: Any
    norm: str = ""

    norms = (*NORMS, "l0")

    def __post_init__(self) -> None:
        name, library = type(self.attack).__name__, library_of(self.attack)
        if not callable(self.attack) or isinstance(self.attack, type):
            raise OptionError(f"Give an attack's object or function, not {self.attack!r}.")
        own_norm = _norm_of(self.attack)
        object.__setattr__(self, "norm", self.norm or own_norm or "linf")
        super().__post_init__()
        if own_norm not in (None, self.norm):
            raise OptionError(f"{name} works in {own_norm}, not {self.norm}. Set norm={own_norm}.")
        own = getattr(self.attack, "eps", self.eps), self.bounds
        if library == "torchattacks" and own != (self.eps, (0, 1)):
            raise OptionError(f"{name} must have eps={self.eps:g}, and pixels from 0 to 1.")

    def perturb(self, forward: Forward, x: Tensor, y: Tensor) -> Tensor:
        if (library := library_of(self.attack)) != "foolbox":
            found = _OwnAttack(self.attack)(forward, x, y)
            return self._if_within(x, found) if library and not _norm_of(self.attack) else found
        import foolbox

        model = foolbox.PyTorchModel(AsModule(forward, x.device), self.bounds, x.device)
        if self.norm == "l0":  # which Foolbox cannot clip to
            return self._if_within(x, self.attack(model, x, y, epsilons=None)[0].detach())
        return self.attack(model, x, y, epsilons=self.eps)[1].detach()

    def _if_within(self, x: Tensor, found: Tensor) -> Tensor:
        lengths = (found - x).flatten(1).norm(float(self.norm[1:]), dim=1)
        return x.where(per_sample(lengths > self.eps, x), found)


@dataclass(frozen=True)
class _OwnAttack:
    attack: Any

    def __call__(self, forward: Forward, x: Tensor, y: Tensor) -> Tensor:
        if library_of(self.attack):
            return _by_torchattacks(self.attack, forward, x, y)
        return self.attack(AsModule(forward, x.device), x, y)


def library_of(attack: object) -> str | None:
    kind = attack if isinstance(attack, type) else type(attack)
    return next((n for c in kind.__mro__ if (n := c.__module__.split(".")[0]) in _STEP_SIZE), None)


def as_attack(attack: Any) -> Attack:
    if isinstance(attack, Normalized):
        return Normalized(as_attack(attack.attack), mean=attack.mean, std=attack.std)
    if isinstance(attack, PixelAttack | _OwnAttack) or not callable(attack):
        return attack
    if (library := library_of(attack)) and (library == "foolbox" or isinstance(attack, type)):
        raise OptionError(
            "This attack states no budget. Give an object of torchattacks, or one of Foolbox as "
            "LibraryAttack(attack=foolbox.attacks.LinfPGD(), eps=8/255)."
        )
    if library and hasattr(attack, "eps"):
        return LibraryAttack(attack=attack, eps=attack.eps)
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


def _norm_of(attack: Any) -> str | None:
    if library_of(attack) == "foolbox":
        return f"l{attack.distance.p:g}"
    if library_of(attack) and hasattr(attack, "eps"):
        return getattr(attack, "norm", "l2" if "L2" in type(attack).__name__ else "linf").lower()
    return None


def _by_torchattacks(attack: Any, forward: Forward, x: Tensor, y: Tensor) -> Tensor:
    if attack.normalization_used is not None:
        raise OptionError("Give mean= and std= to the metric or plugin, and not to torchattacks.")
    # The copy, and each attack inside it, gets the task's logits in place of its own model.
    copies = {id(attack.model): (model := AsModule(forward, x.device))}
    attack = copy.deepcopy(attack, copies)
    parts: list[Any] = [part for part in copies.values() if library_of(part)]
    for part in parts:
        part.device = x.device
    if targeted := [part for part in parts if hasattr(part, "n_target_classes")]:
        with torch.no_grad():
            n_classes = forward(x[:2]).shape[1]
        for part in targeted:
            part.n_target_classes = min(part.n_target_classes, n_classes - 1)
        model.call[0] = lambda inputs: with_spare_classes(forward(inputs))
    # APGD, FAB and Square reseed the global generator.
    with private_randomness("torchattacks", int(torch.randint(2**62, ()))):
        return attack(x, y).detach()
