"""The samples of a task, which in an online stream arrive a few at a time."""

import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_dgp.core.change import WINDOW, has_changed
from avalanche_dgp.integration import online
from avalanche_dgp.integration.batches import Batch, Samples, task_batches
from avalanche_dgp.integration.plugin import Strategy
from avalanche_dgp.integration.structure import needs_task_labels
from avalanche_dgp.runtime.randomness import derive_seed, private_randomness

_SKETCH_WIDTH = 1024


@dataclass(frozen=True, eq=False)
class Reservoir:
    """A uniform sample of the `n_seen` so far.

    Attributes:
        sketches: where boundaries are hidden, the first and the latest inputs with their labels.
        origins: the weights when the task began, for a method that needs them.
    """

    samples: Samples = field(default_factory=list)
    n_seen: int = 0
    task_labels: list[int] = field(default_factory=list)
    classes: list[int] = field(default_factory=list)
    sketches: Tensor | None = None
    origins: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of_whole(cls, experience: Any) -> "Reservoir":
        labels, dataset = sorted(online.task_labels(experience)), experience.dataset
        return cls(dataset, len(dataset), labels, online.classes(experience))

    def ends_before(self, strategy: Strategy) -> bool:
        """Whether the strategy's present experience belongs to the next task."""
        experience = strategy.experience
        if not self.n_seen or online.shows_boundaries(experience):
            return bool(self.n_seen) and online.starts_task(experience)
        if online.task_labels(experience) - {*self.task_labels}:
            return True
        if (sketches := self._sketches_with(strategy)) is None:
            return False
        labels = F.one_hot(sketches[:, -1].unique(return_inverse=True)[1]).float()
        return has_changed(sketches[:, :-1]) or has_changed(labels)

    def extended(self, strategy: Strategy, capacity: int | None, *seed: int) -> "Reservoir":
        """With the strategy's present experience in it."""
        source = random.Random(derive_seed("reservoir", self.n_seen, *seed))
        samples, n_seen, classes = list(self.samples), self.n_seen, set(self.classes)
        plain = strategy.experience.dataset.eval()
        with private_randomness("reservoir", seed[0]):
            for batch in _batches(strategy):
                classes |= set(batch.y.tolist() if batch.has_classes else [])
                for place in batch.places.tolist():
                    n_seen += 1
                    if capacity is None or len(samples) < capacity:
                        samples.append(_copy(plain[place]))
                    elif (slot := source.randrange(n_seen)) < capacity:
                        samples[slot] = _copy(plain[place])
        labels = sorted({*self.task_labels, *online.task_labels(strategy.experience)})
        return Reservoir(samples, n_seen, labels, sorted(classes), self._sketches_with(strategy))

    def _sketches_with(self, strategy: Strategy) -> Tensor | None:
        """None where the stream or its labels tell the tasks apart."""
        if online.shows_boundaries(strategy.experience) or needs_task_labels(strategy):
            return None
        with private_randomness("sketches"):
            new = [_sketch(batch) for batch in _batches(strategy)]
        rows = torch.cat(new if self.sketches is None else [self.sketches, *new])
        return torch.cat([rows[:WINDOW], rows[WINDOW:][-WINDOW:]])


def _batches(strategy: Strategy) -> Iterator[Batch]:
    dataset = strategy.experience.dataset
    return task_batches(dataset, range(len(dataset)), 64, strategy)


def _sketch(batch: Batch) -> Tensor:
    """Inputs at a fixed width, as counts if they are tokens, with the label last."""
    x = batch.x.cpu().flatten(1)
    if x.is_floating_point():
        rows = F.adaptive_avg_pool1d(x.float(), _SKETCH_WIDTH)
    else:
        rows = torch.zeros(len(x), _SKETCH_WIDTH)
        rows.scatter_add_(1, x.long() % _SKETCH_WIDTH, torch.ones(x.shape))
    labels = batch.y.cpu() if batch.has_classes else torch.zeros(len(x))
    return torch.cat([rows, labels[:, None].float()], dim=1)


def _copy(sample: Any) -> Any:
    """In plain types, and no view of the data set, all of which would be saved with it."""
    if isinstance(sample, Mapping):
        return {key: _copy(value) for key, value in sample.items()}
    if isinstance(sample, list | tuple):
        return [_copy(part) for part in sample]
    if isinstance(sample, np.ndarray | np.generic):
        return torch.tensor(sample) if sample.ndim else sample.item()
    return sample.clone() if isinstance(sample, Tensor) else sample
