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

MOST_IMAGES = 28
_QUERIES_AT_ONCE = 16
# The square covers this share of the image, and half as much after each of these queries.
_FIRST_SHARE, _HALVINGS = 0.8, (10, 50, 200, 500, 1000, 2000, 4000)


def side_by_side(ensemble: Any, x: Tensor, y: Tensor) -> Tensor:
    logits, eps, apgd, fab = ensemble.model, ensemble.epsilon, ensemble.apgd_targeted, ensemble.fab
    targets = log_odds(logits(x), y).topk(fab.n_target_classes).indices.T.flatten()
    copies, labels = x.repeat(fab.n_target_classes, 1, 1, 1), y.repeat(fab.n_target_classes)
    ensemble.apgd.loss, ensemble.apgd.seed = "ce", ensemble.seed
    apgd.y_target, fab.target_class, usual = targets, 2, fab.get_diff_logits_grads_batch_targeted
    apgd.init_hyperparam(copies)
    found = [ensemble.apgd.perturb(x, y), apgd.attack_single_run(copies, labels)[-1]]
    with patched(fab, usual.__name__, lambda images, own, _: usual(images, own, targets)):
        found.append(fab.attack_single_run(copies, is_targeted=True))
    found.append(square(logits, x, y, eps, ensemble.square.n_queries))
    worst = Worst(x)
    for points in torch.cat(found).split(len(x)):  # FAB's may lie beyond the ball
        worst.try_out(points.clamp(x - eps, x + eps), logits, y)
    return worst.points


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
