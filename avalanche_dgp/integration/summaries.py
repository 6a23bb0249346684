"""The samples that a plugin may sum up, so that none of them can be read back from the sum."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from avalanche_dgp.core.mixture import LEAST_SAMPLES
from avalanche_dgp.errors import DataError
from avalanche_dgp.integration.batches import Batch, random_subset, task_batches
from avalanche_dgp.integration.plugin import Strategy
from avalanche_dgp.runtime.randomness import private_randomness


def distinct_by_class(
    strategy: Strategy, n_samples: int | None, *seed: object
) -> dict[tuple[int, int], list[int]]:
    """Random samples of the experience without repeats, by class and task label."""
    dataset = strategy.experience.dataset
    found: dict[tuple[int, int], dict[bytes, int]] = defaultdict(dict)
    indices = random_subset(len(dataset), n_samples, *seed)
    with private_randomness(*seed):
        for batch in task_batches(dataset, indices, 256, strategy):
            labels = batch.y.tolist() if batch.has_classes else [0] * len(batch.x)
            rows = batch.x.cpu().float().contiguous().numpy()
            for place, label, row in zip(batch.places.tolist(), labels, rows, strict=True):
                found[label, int(batch.task or 0)].setdefault(hashlib.sha256(row).digest(), place)
    return {key: list(found[key].values()) for key in sorted(found)}


def large_classes(
    plugin: object, strategy: Strategy, n_samples: int | None, *seed: object
) -> dict[tuple[int, int], list[int]]:
    """As `distinct_by_class`, but a class with too few samples is refused."""
    classes = distinct_by_class(strategy, n_samples, *seed)
    for (label, _), members in classes.items():
        if len(members) < LEAST_SAMPLES:
            raise DataError(
                f"{type(plugin).__name__} found {len(members)} distinct sample(s) of class "
                f"{label}, and the statistics of fewer than {LEAST_SAMPLES} would give them "
                "away. Add samples, raise n_samples, or store them openly with Avalanche's Replay."
            )
    return classes


def rows_of(
    strategy: Strategy, members: Sequence[int], read: Callable[[Batch], Tensor] = lambda b: b.x
) -> Tensor:
    """What `read` gives for these samples of the experience, in float32 on the CPU."""
    with private_randomness("rows"):
        batches = task_batches(strategy.experience.dataset, members, 128, strategy)
        return torch.cat([read(batch).float().cpu() for batch in batches])
