"""The samples that a plugin may sum up, so that none of them can be read back from the sum."""

import hashlib
from collections import Counter

from avalanche_dgp.core.mixture import LEAST_SAMPLES
from avalanche_dgp.errors import DataError
from avalanche_dgp.integration.batches import random_subset, task_batches
from avalanche_dgp.integration.plugin import Strategy
from avalanche_dgp.runtime.randomness import private_randomness


def samples_to_summarise(
    plugin: object, strategy: Strategy, n_samples: int | None, *seed: object
) -> list[int]:
    """Random samples of the experience, without repeats. A class with too few is refused."""
    dataset, places = strategy.experience.dataset, dict[tuple[object, int, bytes], int]()
    indices = random_subset(len(dataset), n_samples, *seed)
    with private_randomness(*seed):
        for batch in task_batches(dataset, indices, 256, strategy):
            labels = batch.y.tolist() if batch.has_classes else [0] * len(batch.x)
            rows = batch.x.cpu().float().contiguous().numpy()
            for place, label, row in zip(batch.places.tolist(), labels, rows, strict=True):
                places.setdefault((batch.task, label, hashlib.sha256(row).digest()), place)
    for (_, label), size in Counter(key[:2] for key in places).items():
        if size < LEAST_SAMPLES:
            raise DataError(
                f"{type(plugin).__name__} found {size} distinct sample(s) of class {label}, and "
                f"the statistics of fewer than {LEAST_SAMPLES} would give them away. Add samples, "
                "raise n_samples, or store samples openly with Avalanche's Replay."
            )
    return list(places.values())
