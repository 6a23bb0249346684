"""The standard AutoAttack in L∞ for a handful of images, in a few large passes.

In turn, its attacks make some 8,000 passes however few the images are. Here all targets run at
once, and Square tries several of its next queries together. Every attack keeps its whole budget.
"""

from typing import Any

import torch
from torch import Tensor

from avalanche_dgp.attacks.base import Forward
from avalanche_dgp.attacks.gradient import Worst, log_odds
from avalanche_dgp.runtime.patching import patched

TARGETS, MOST_IMAGES = 9, 28
_QUERIES_AT_ONCE = 16
# The square covers this share of the image, and half as much after each of these queries.
_FIRST_SHARE, _HALVINGS = 0.8, (10, 50, 200, 500, 1000, 2000, 4000)


def side_by_side(ensemble: Any, x: Tensor, y: Tensor) -> Tensor:
    logits, eps, fab = ensemble.model, ensemble.epsilon, ensemble.fab
    found, (copies, _, targets) = [both_apgds(ensemble, x, y)], _for_each_target(ensemble, x, y)
    fab.target_class, usual = 2, fab.get_diff_logits_grads_batch_targeted
    with patched(fab, usual.__name__, lambda images, own, _: usual(images, own, targets)):
        found.append(fab.attack_single_run(copies, is_targeted=True))
    found.append(square(logits, x, y, eps, ensemble.square.n_queries))
    worst = Worst(x)
    for points in torch.cat(found).split(len(x)):  # FAB's may lie beyond the ball
        worst.try_out(points.clamp(x - eps, x + eps), logits, y)
    return worst.points


def both_apgds(ensemble: Any, x: Tensor, y: Tensor) -> Tensor:
    """APGD-CE, and then APGD-T on what is left. It serves L2 as well."""
    logits, apgd = ensemble.model, ensemble.apgd_targeted
    ensemble.apgd.loss, ensemble.apgd.seed = "ce", ensemble.seed
    found = ensemble.apgd.perturb(x, y)
    if (left := log_odds(logits(found), y).amax(1) < 0).any():
        copies, labels, apgd.y_target = _for_each_target(ensemble, x[left], y[left])
        apgd.init_hyperparam(copies)
        worst = Worst(x[left])
        for points in apgd.attack_single_run(copies, labels)[-1].split(len(worst.points)):
            worst.try_out(points, logits, y[left])
        found[left] = worst.points
    return found


def _for_each_target(ensemble: Any, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    count = ensemble.fab.n_target_classes
    targets = log_odds(ensemble.model(x), y).topk(count).indices.T.flatten()
    return x.repeat(count, 1, 1, 1), y.repeat(count), targets


def square(logits: Forward, x: Tensor, y: Tensor, eps: float, queries: int) -> Tensor:
    """Most queries fail, so the next ones can be tried ahead. The first gain voids the rest."""
    (count, channels, height, width), ahead = x.shape, -(-_QUERIES_AT_ONCE // len(x))
    low, high = (x - eps).clamp(min=0), (x + eps).clamp(max=1)

    def ends(images: Tensor, *shape: int) -> Tensor:
        return high[images].where((torch.rand(shape) < 0.5).to(x.device), low[images])

    best = ends(torch.arange(count), count, channels, 1, width)
    leads, spent = log_odds(logits(best), y).amax(1).cpu(), torch.zeros(count, dtype=torch.long)
    while len(live := ((leads < 0) & (spent < queries)).nonzero()[:, 0]):
        turns, owners = spent[live, None] + torch.arange(ahead), live.repeat_interleave(ahead)
        shares = _FIRST_SHARE / 2 ** torch.bucketize(turns.flatten(), torch.tensor(_HALVINGS))
        sides = (shares * height * width).sqrt().round().clamp(1, min(height, width))[:, None]
        window = _bands(sides, height)[:, None, :, None] & _bands(sides, width)[:, None, None]
        tries = ends(owners, len(owners), channels, 1, 1).where(window.to(x.device), best[owners])
        reached = log_odds(logits(tries), y[owners]).amax(1).cpu()
        gains, first = (reached > leads[owners]).view(-1, ahead).max(1)
        spent[live] += torch.where(gains, first + 1, ahead)
        taken = (ahead * torch.arange(len(live)) + first)[gains]
        best[live[gains]], leads[live[gains]] = tries[taken], reached[taken]
    return best


def _bands(sides: Tensor, size: int) -> Tensor:
    offsets = torch.arange(size) - (torch.rand(sides.shape) * (size - sides + 1)).floor()
    return (offsets >= 0) & (offsets < sides)
