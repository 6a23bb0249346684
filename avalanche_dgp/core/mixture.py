"""A mixture of low-rank Gaussians, each of which belongs to a class of a task."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# No mean is taken of fewer samples than this.
LEAST_SAMPLES = 20
_MEAN_CLUSTER = 50
# As the directions approach the samples in number, they come to span each of them.
_SAMPLES_PER_DIRECTION = 5
# The bounds leave this many extreme values out, as those would pin their samples down.
_HIDDEN_EXTREMES = 4


class Mixture(NamedTuple):
    """One entry for each Gaussian. Its covariance is factorsᵀ factors, and its draws are cut to
    the `bounds` of each channel."""

    means: Tensor
    factors: Tensor
    bounds: Tensor
    counts: Tensor
    labels: Tensor
    tasks: Tensor

    @classmethod
    def fit(cls, x: Tensor, label: int, task: int, *, rank: int, clusters: int) -> "Mixture":
        """For the samples of one class. It draws from the global generator."""
        parts = []
        for own in _clusters(x, min(clusters, len(x) // _MEAN_CLUSTER)):
            factors, bounds = leading_factors(own.flatten(1), rank), _bounds(own)
            numbers = map(torch.tensor, (len(own), label, task))
            parts.append(cls(*(t[None] for t in (own.mean(0), factors, bounds, *numbers))))
        return cls.joined(parts)

    @classmethod
    def joined(cls, parts: list["Mixture"]) -> "Mixture":
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def points(self, chosen: Tensor, noise: Tensor) -> Tensor:
        """A point of each chosen Gaussian, for standard normal `noise` along its factors."""
        rows = chosen[:, None] * noise.shape[1] + torch.arange(noise.shape[1])
        # A weighted sum of rows for each point, without a copy of its Gaussian's factors.
        offsets = F.embedding_bag(
            rows, self.factors.flatten(0, 1), mode="sum", per_sample_weights=noise
        )
        x = self.means[chosen]
        return x.add_(offsets.view(x.shape)).clamp_(self.bounds[chosen, 0], self.bounds[chosen, 1])


def draw(parts: list[Mixture], count: int, source: torch.Generator) -> tuple[Tensor, ...]:
    """Inputs, labels and task labels, as from the parts joined, which would copy them all."""
    counts, labels, tasks = map(torch.cat, zip(*(part[-3:] for part in parts), strict=True))
    chosen = torch.multinomial(counts.float(), count, replacement=True, generator=source)
    noise = torch.randn(count, parts[0].factors.shape[1], generator=source).to(parts[0].factors)
    x, start = noise.new_empty(count, *parts[0].means.shape[1:]), 0
    for part in parts:
        own = ((chosen >= start) & (chosen < start + len(part.means))).nonzero()[:, 0]
        x[own] = part.points(chosen[own] - start, noise[own])
        start += len(part.means)
    return x, labels[chosen], tasks[chosen]


def leading_factors(x: Tensor, rank: int) -> Tensor:
    """Leading directions, along none of which one sample has over half of the variance."""
    factors = x.new_zeros(rank, x.shape[1])
    while count := min(rank, len(x) // _SAMPLES_PER_DIRECTION, x.shape[1]):
        rows = (x - x.mean(0)) / len(x) ** 0.5
        shares, spread, directions = torch.svd_lowrank(rows, min(2 * count, *rows.shape), niter=3)
        count = int((spread[:count] > 1e-4 * spread[0]).sum())  # the rest are round-off
        if not (dominant := shares[:, :count].square().sum(1) > 0.5).any():
            factors[:count] = (directions * spread).T[:count]
            break
        x = x[~dominant]
    return factors


def _bounds(x: Tensor) -> Tensor:
    channels = x.transpose(0, 1).flatten(1)
    ranks = 1 + _HIDDEN_EXTREMES, channels.shape[1] - _HIDDEN_EXTREMES
    ends = torch.stack([channels.kthvalue(rank).values for rank in ranks])
    return ends.view(2, -1, *[1] * (x.ndim - 2)).expand(2, *x.shape[1:])


def _clusters(x: Tensor, count: int) -> list[Tensor]:
    if count <= 1:
        return [x]
    from sklearn.cluster import KMeans

    found = KMeans(count, n_init=1, max_iter=20, random_state=0).fit_predict(x.flatten(1).numpy())
    clusters = [x[torch.from_numpy(found == index)] for index in range(count)]
    return [cluster for cluster in clusters if len(cluster) >= LEAST_SAMPLES]
