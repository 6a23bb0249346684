"""Which attacks are known at an experience, and which of them a step trains on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from avalanche_dgp.attacks import PGD, Attack, Patch, Spatial
from avalanche_dgp.attacks.base import budget_of
from avalanche_dgp.errors import OptionError
from avalanche_dgp.runtime import options

Attacks = Attack | Sequence[Attack]
Threats = Attacks | Mapping[int, Attacks]
AGAINST = ("known", "newest", "all")
_ERROR_MEMORY = 0.9
# Older attacks have had whole experiences, and running errors do not show how far a new one lags.
_HEAD_START = 0.5
# Each costs a forward pass. With two, models stayed several points weaker under a patch.
_PLACES = 16


def by_experience(threats: Threats) -> dict[int, list[Attack]]:
    given = threats if isinstance(threats, Mapping) else {0: threats}
    arrivals = {
        options.whole("The experience at which an attack becomes known", key, low=0): (
            [*own] if isinstance(own, list | tuple) else [own]
        )
        for key, own in given.items()
    }
    if not arrivals or not all(arrivals.values()):
        raise OptionError("A list or a mapping of attacks is empty. Give at least one attack.")
    return dict(sorted(arrivals.items()))  # type: ignore[arg-type]


def in_force(threats: Threats, against: str, experience: float) -> list[Attack]:
    known = [
        own for at, own in by_experience(threats).items() if at <= experience or against == "all"
    ]
    return [attack for own in (known[-1:] if against == "newest" else known) for attack in own]


class Lottery:
    """Draws each attack in proportion to its running error: E-AT (Croce and Hein 2022)."""

    def __init__(self, count: int) -> None:
        self.errors, self.drawn = torch.ones(count), 0

    def draw(self, source: torch.Generator, newcomers: int) -> None:
        """The last attacks are the `newcomers`, which get a share of the steps beforehand."""
        odds = self.errors + 1e-3
        if 0 < newcomers < len(odds):
            odds[-newcomers:] += odds.sum() * _HEAD_START / (1 - _HEAD_START) / newcomers
        self.drawn = int(torch.multinomial(odds, 1, generator=source))

    def note(self, logits: Tensor, y: Tensor) -> None:
        if len(self.errors) > 1:  # or a GPU would wait for nothing
            error = logits.argmax(1).ne(y).float().mean().cpu()
            self.errors[self.drawn].lerp_(error, 1 - _ERROR_MEMORY)


def for_training(attack: Attack, steps: int, keep_worst: bool) -> Attack:
    """The same threat, with that many gradients."""
    if isinstance(attack, Patch):
        return replace(attack, steps=steps, places=_PLACES, finalists=1)
    if isinstance(attack, Spatial):
        return replace(attack, tries=2 * steps + 1)
    if (budget := budget_of(attack)) is None:
        raise OptionError("A threat to train on must be in linf, l2 or l1, a patch or spatial.")
    stride = budget.eps * min(1.25, 2.5 / steps) * (2 if budget.norm == "l1" else 1) or None
    return PGD(
        eps=budget.eps, norm=budget.norm, steps=steps, step_size=stride, keep_worst=keep_worst
    )
