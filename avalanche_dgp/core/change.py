"""Whether the latest rows of a stream come from another distribution than its first ones."""

import torch
from torch import Tensor

# The first and the latest so many rows are all that the test reads.
WINDOW = 256
_FEWEST = 8
# Gaussian rows raise a false alarm with a probability below exp(−this), for each length.
_CONFIDENCE = 12


def has_changed(rows: Tensor) -> bool:
    """Compares the mean of the latest n rows, for every n, with that of the first ones."""
    count = min(WINDOW, len(rows) // 2)
    if count < 2 * _FEWEST:
        return False
    centred = rows - rows[:count].mean(0)
    first, latest = centred[:count], centred[-count:].flip(0)
    sizes = torch.arange(1, count + 1)
    shifts = (latest.cumsum(0) / sizes[:, None]).square().sum(1) / (1 / sizes + 1 / count)
    # The tail of such a quadratic form (Laurent and Massart 2000), with room for one outlier.
    gram = first @ first.T
    variance, spread = gram.diagonal().mean(), gram.fill_diagonal_(0).norm() / (count - 1)
    limit = variance + 2 * (_CONFIDENCE**0.5 + _CONFIDENCE) * spread
    return bool((shifts > limit + latest.square().sum(1).cummax(0).values)[_FEWEST - 1 :].any())
