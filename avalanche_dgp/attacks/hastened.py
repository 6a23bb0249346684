"""Quicker forms of attacks, for a caller who only asks which samples break."""

from dataclasses import dataclass

import torch
from torch import Tensor

from avalanche_dgp.attacks.autoattack import AutoAttack, run_ensemble
from avalanche_dgp.attacks.base import Attack, Forward, Normalized
from avalanche_dgp.attacks.gradient import PGD, log_odds, odds_and_gradient
from avalanche_dgp.attacks.side_by_side import TARGETS, both_apgds
from avalanche_dgp.runtime import shortcuts

# A CPU compiles kernels for each new batch size, so there should be few sizes.
_BATCH_UNIT = 16


def hastened(attack: Attack, n_samples: int, batch_size: int) -> Attack:
    """No pass holds more than `batch_size` inputs. A subclass may do anything, and stays."""
    if type(attack) is Normalized:
        inner = hastened(attack.attack, n_samples, batch_size)
        return Normalized(inner, mean=attack.mean, std=attack.std)
    if type(attack) is PGD and attack.keep_worst and attack.restarts == 1:
        return _UntilBroken(**vars(attack)) if shortcuts.take("until broken") else attack
    if type(attack) is AutoAttack and attack.version == "quick" and attack.norm != "l1":
        has_room = TARGETS * n_samples <= batch_size and shortcuts.take("all targets at once")
        return _AllTargetsAtOnce(**vars(attack)) if has_room else attack
    return attack


@dataclass(frozen=True, kw_only=True)
class _UntilBroken(PGD):
    def perturb(self, forward: Forward, x: Tensor, y: Tensor) -> Tensor:
        found, stands = self._first_breaks(forward, x, y)
        with torch.no_grad():  # the whole batch may round a narrow break away
            slipped = ~stands & (log_odds(forward(found), y).amax(1) < 0)
        if slipped.any():
            found[slipped] = super().perturb(forward, x, y)[slipped]
        return found

    def _first_breaks(self, forward: Forward, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """With the last point of each sample that stands until then, and which those are."""
        ball, found, left = self.around(x), x.clone(), torch.arange(len(x), device=x.device)
        point, stands = self.start(ball, 0), torch.ones_like(left, dtype=torch.bool)
        for _ in range(self.steps):
            odds, gradient = odds_and_gradient(forward, point, y[left])
            leads = odds.amax(1)
            falls = ~(leads < 0)  # also true for NaN, which must come to light
            found[left[falls]], stands[left[falls]] = point[falls], False
            point = ball.step(point, gradient, self.stride)
            if falls.all():
                break
            if (size := -(-int((~falls).sum()) // _BATCH_UNIT) * _BATCH_UNIT) < len(left):
                kept = leads.argsort()[:size]
                left, point, ball = left[kept], point[kept], ball.of(kept)
        found[left[stands[left]]] = point[stands[left]]
        return found, stands


@dataclass(frozen=True, kw_only=True)
class _AllTargetsAtOnce(AutoAttack):
    def perturb(self, forward: Forward, x: Tensor, y: Tensor) -> Tensor:
        return run_ensemble(self, forward, x, y, [], seed=self.seed, run=both_apgds)
