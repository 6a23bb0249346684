"""One task's view of shared images. Nothing is copied, and pixels move a batch at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute, TaskLabels
from avalanche.benchmarks.utils.classification_dataset import (
    TaskAwareSupervisedClassificationDataset,
)
from avalanche.benchmarks.utils.flat_data import ConstantSequence
from avalanche.benchmarks.utils.transform_groups import TransformGroups
from torch import Tensor
from torch.utils.data import Dataset


@dataclass(eq=False)
class TaskDataset(Dataset):
    """`pixel_sources` tells where each output pixel comes from; −1 makes it black."""

    images: Tensor
    indices: Tensor
    labels: Tensor
    task: int
    pixel_sources: Tensor | None = None

    def __post_init__(self) -> None:
        self._visible = None
        if self.pixel_sources is not None:
            self._sources = self.pixel_sources.clamp(min=0)
            if (self.pixel_sources < 0).any():
                self._visible = (self.pixel_sources >= 0).to(self.images.dtype)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._pixels(self.images[int(self.indices[index])]), int(self.labels[index])

    def tensor_batch(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        x = self.images.index_select(0, self.indices.index_select(0, positions))
        return self._pixels(x), self.labels.index_select(0, positions)

    def for_avalanche(self, train_transform: Callable[[Tensor], Any] | None) -> AvalancheDataset:
        attributes = [
            DataAttribute(self.labels.tolist(), "targets"),
            TaskLabels(ConstantSequence(self.task, len(self))),
        ]
        groups = None
        if train_transform is not None:
            groups = TransformGroups({"train": train_transform, "eval": None})
        return TaskAwareSupervisedClassificationDataset(
            [self], data_attributes=attributes, transform_groups=groups
        )

    def _pixels(self, x: Tensor) -> Tensor:
        if self.pixel_sources is not None:
            flat = x.reshape(-1, len(self._sources))
            flat = flat.gather(1, self._sources.expand_as(flat))
            x = (flat if self._visible is None else flat * self._visible).view(x.shape)
        return x / 255 if x.dtype == torch.uint8 else x.clone()
