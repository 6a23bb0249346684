"""Our estimate of what AutoAttack finds, at a fraction of its cost."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from avalanche_dgp.attacks.autoattack import AutoAttack, run_ensemble
from avalanche_dgp.attacks.base import BoundedAttack, Forward
from avalanche_dgp.attacks.gradient import log_odds, nan_gradient_error, odds_and_gradient
from avalanche_dgp.attacks.side_by_side import MOST_IMAGES, TARGETS, side_by_side
from avalanche_dgp.registry import ATTACKS
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.randomness import generator

_UNTARGETED_STEPS, _FIRST_STEPS = 10, 3
# The steps of each longer round, and the most targets that a sample has in it.
_ROUNDS = [(20, 9), (100, 2)]
# A longer round is expected to get at least this many times as far.
_LEAST_GAIN = 1.1
_FIRST_BATCH, _BATCH = 32, 256


@ATTACKS.register("sieve")
@dataclass(frozen=True, kw_only=True)
class Sieve(BoundedAttack):
    """Short attacks first, and long ones where those came close. It is not AutoAttack.

    The share `audit` of the survivors, and at least one, then meets the standard AutoAttack. If
    that breaks any of them, it gets all the others too. An audit has a fixed cost for each call,
    so give large batches.
    """

    audit: float = 0.02
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        options.positive("audit", self.audit, high=1)
        options.whole("seed", self.seed, low=0)

    def perturb(self, forward: Forward, x: Tensor, y: Tensor) -> Tensor:
        search = _Search(self, forward, x, y)
        for part in search.left().split(_BATCH):
            search.climb(part, None, _UNTARGETED_STEPS)
        search.aim_at_each_target()
        standard = AutoAttack(eps=self.eps, norm=self.norm, bounds=self.bounds, seed=self.seed)
        found, left = search.found, search.left()
        left = left[torch.randperm(len(left), generator=generator("audit", self.seed))]
        audited, others = left.tensor_split([math.ceil(self.audit * len(left))])
        found[audited] = _audit(standard, forward, x[audited], y[audited])
        if len(audited) and (search.odds(audited) >= 0).any():
            for part in others.split(_BATCH):
                found[part] = standard(forward, x[part], y[part])
        return found


def _audit(standard: AutoAttack, forward: Forward, x: Tensor, y: Tensor) -> Tensor:
    if standard.norm == "linf" and 0 < len(x) <= MOST_IMAGES:
        return run_ensemble(standard, forward, x, y, [], seed=standard.seed, run=side_by_side)
    return standard(forward, x, y)


class _Search:
    """A *pair* is a sample and a wrong class. Its *progress* is the share of the clean margin
    between them that an attack has taken away."""

    def __init__(self, sieve: Sieve, forward: Forward, x: Tensor, y: Tensor) -> None:
        self._ball, self._forward, self._y = sieve.around(x), forward, y
        self.found, self._source = x.clone(), generator("sieve", sieve.seed)
        self._clean = self.odds(torch.arange(len(x), device=x.device))
        self._stands, self._progress = self._clean.amax(1) < 0, torch.zeros_like(self._clean)

    @torch.no_grad()
    def odds(self, samples: Tensor) -> Tensor:
        parts = samples.split(_BATCH)
        return torch.cat([log_odds(self._forward(self.found[p]), self._y[p]) for p in parts])

    def left(self) -> Tensor:
        return self._stands.nonzero()[:, 0]

    def aim_at_each_target(self) -> None:
        for pairs in self._pairs(self._clean, TARGETS).split(_BATCH, 1):
            self.climb(pairs[0], pairs[1], _FIRST_STEPS)
        for steps, n_targets in _ROUNDS:
            pairs = self._pairs(self._progress.masked_fill(self._clean.isinf(), -1), n_targets)
            before, order = self._progress[*pairs].clamp(min=1e-6).sort(descending=True)
            gain, start = _LEAST_GAIN, 0
            # The greatest gain so far, twice over, is what the next pair may still hope for.
            while start < len(order) and (start == 0 or before[start] * gain**2 >= 1):
                part = slice(start, start + min(_BATCH, _FIRST_BATCH + start))
                samples, targets = pairs[:, order[part]]
                self.climb(samples, targets, steps, from_noise=True)
                gain = max(gain, float((self._progress[samples, targets] / before[part]).max()))
                start = part.stop

    def climb(
        self, samples: Tensor, targets: Tensor | None, steps: int, *, from_noise: bool = False
    ) -> None:
        """PGD with falling steps, which lets go of a sample as soon as it is broken."""
        ball = self._ball.of(samples)
        points = ball.random_point(self._source) if from_noise else ball.centre
        for step in range(steps + 1):
            if not (stands := self._stands[samples]).any():
                return
            samples, points, ball = samples[stands], points[stands], ball.of(stands)
            targets, y = None if targets is None else targets[stands], self._y[samples]
            if step == steps:
                with torch.no_grad():
                    return self._note(samples, points, log_odds(self._forward(points), y))
            odds, gradient = odds_and_gradient(self._forward, points, y, targets)
            if not gradient.sum().isfinite():
                raise nan_gradient_error()
            self._note(samples, points, odds)
            stride = 2 * ball.eps * (1 - step / steps) ** 2
            points = ball.step(points, gradient, stride)

    def _note(self, samples: Tensor, points: Tensor, odds: Tensor) -> None:
        progress = (1 - odds / self._clean[samples]).nan_to_num(0)
        self._progress.scatter_reduce_(0, samples[:, None].expand_as(odds), progress, "amax")
        for place in (odds.amax(1) >= 0).nonzero()[:, 0]:  # one by one, as samples repeat
            self.found[samples[place]], self._stands[samples[place]] = points[place], False

    def _pairs(self, scores: Tensor, n_targets: int) -> Tensor:
        left = self.left()
        targets = scores[left].topk(min(n_targets, scores.shape[1] - 1)).indices
        return torch.stack([left.repeat(targets.shape[1]), targets.T.flatten()])
