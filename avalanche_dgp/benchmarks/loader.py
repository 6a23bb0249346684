"""Cuts batches straight from tensors, where Avalanche would fetch sample by sample."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from avalanche.benchmarks.utils.data_loader import SingleDatasetDataLoader, TaskBalancedDataLoader
from torch import Tensor

from avalanche_dgp.integration.batches import TensorView
from avalanche_dgp.integration.plugin import Plugin, Strategy

# More would no longer fit into a cache.
_SAMPLES_PER_CUT = 256


class TensorLoader:
    def __init__(
        self, view: TensorView, size: int, batch_size: int, *, shuffle: bool, drop_last: bool
    ) -> None:
        self.view, self.size, self.batch_size, self.shuffle = view, size, batch_size, shuffle
        self.n_used = size - size % batch_size if drop_last else size

    def __len__(self) -> int:
        return math.ceil(self.n_used / self.batch_size)

    def __iter__(self) -> Iterator[list[Tensor]]:
        order = torch.randperm(self.size) if self.shuffle else torch.arange(self.size)
        step = self.batch_size * max(1, _SAMPLES_PER_CUT // self.batch_size)
        for start in range(0, self.n_used, step):
            parts = self.view.batch(order[start : min(start + step, self.n_used)])
            yield from map(list, zip(*(p.split(self.batch_size) for p in parts), strict=True))


class FastLoaderPlugin(Plugin):
    """Speeds up any strategy on this package's streams.

    It replaces only Avalanche's default loader, and only where no transform is in the way. Replay,
    augmentation and DDP keep their own loaders, whatever the order of plugins.
    """

    def before_training_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        stock = strategy.dataloader
        if type(stock) not in (TaskBalancedDataLoader, SingleDatasetDataLoader):
            return
        if len(stock.datasets) == 1 and not stock.distributed_sampling:
            dataset = strategy.adapted_dataset
            if len(dataset) == len(stock.datasets[0]) and (view := TensorView.of(dataset)):
                strategy.dataloader = TensorLoader(
                    view,
                    len(dataset),
                    stock.batch_sizes[0],
                    shuffle=stock.loader_kwargs.get("shuffle", False),
                    drop_last=stock.loader_kwargs.get("drop_last", False),
                )

    before_eval_exp = before_training_exp
