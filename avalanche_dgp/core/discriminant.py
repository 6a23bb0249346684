"""A Gaussian for each class of features, and the classifier that follows from them."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from avalanche_dgp.core.mixture import leading_factors

# A share of the mean eigenvalue.
_RIDGE = 0.1
# How far a class's own covariance is trusted where it exceeds the shared one.
_OWN_SHARE = 0.2


class Discriminant(NamedTuple):
    """The score of Gaussian k at h is weight_k·h + bias_k + |bends_k h + shifts_k|²."""

    weight: Tensor
    bias: Tensor
    bends: Tensor
    shifts: Tensor
    labels: Tensor

    def scores(self, features: Tensor, n_classes: int, fill: float) -> Tensor:
        """A class has the score of its best Gaussian, or `fill` if it has none."""
        bent = (features @ self.bends.flatten(0, 1).T).unflatten(1, self.shifts.shape) + self.shifts
        own = features @ self.weight.T + self.bias + bent.square().sum(2)
        own = own - own.mean(1, keepdim=True)  # so the best one always beats `fill`
        empty = own.new_full((own.shape[0], n_classes), fill)
        return empty.scatter_reduce(1, self.labels.expand_as(own), own, "amax", include_self=False)

    def scaled(self, scale: float) -> "Discriminant":
        linear, root = (self.weight * scale, self.bias * scale), scale**0.5
        return Discriminant(*linear, self.bends * root, self.shifts * root, self.labels)


class ClassMoments(NamedTuple):
    """Each class of each experience has a mean, and factorsᵀ factors as its leading covariance.

    `shared` is the sum, over those classes, of the covariance that they have in common.
    """

    means: Tensor
    factors: Tensor
    labels: Tensor
    shared: Tensor

    @classmethod
    def fit(cls, features: Mapping[int, Tensor], rank: int, moves: Tensor | None) -> "ClassMoments":
        """`moves` count as spread too, so the classifier avoids their directions."""
        shared = _covariance(torch.cat([own - own.mean(0) for own in features.values()]))
        if moves is not None:
            shared += _covariance(moves)
        means = torch.stack([own.mean(0) for own in features.values()])
        factors = torch.stack([leading_factors(own, rank) for own in features.values()])
        return cls(means, factors, torch.tensor([*features]), shared * len(features))

    def joined(self, new: "ClassMoments") -> "ClassMoments":
        means, factors, labels = map(torch.cat, zip(self[:3], new[:3], strict=True))
        return ClassMoments(means, factors, labels, self.shared + new.shared)

    def carried(self, before: Tensor, after: Tensor, labels: Tensor) -> "ClassMoments":
        """Along the affine map that best explains how the features of some samples have drifted.

        A class that is among their `labels` moves on by what the map misses on its samples.
        """
        centre, drift = before.mean(0), after - before
        centred = (before - centre).double()
        slope = torch.linalg.solve(_ridged(centred.T @ centred), centred.T @ drift.double()).float()
        missed = drift - drift.mean(0) - (before - centre) @ slope
        members = (self.labels[:, None] == labels).float()
        means = self.means + drift.mean(0) + (self.means - centre) @ slope
        means += members @ missed / members.sum(1, keepdim=True).clamp(min=1)
        linear = torch.eye(len(centre)) + slope
        shared = linear.T @ self.shared @ linear
        return ClassMoments(means, self.factors @ linear, self.labels, shared)

    def discriminant(self) -> Discriminant:
        """The log-densities of the Gaussians, without the term that they all share."""
        values, vectors = torch.linalg.eigh(_ridged(self.shared.double() / len(self.means)))
        white, centre = (vectors / values.sqrt()).float(), self.means.mean(0)
        _, spread, directions = torch.linalg.svd(self.factors @ white, full_matrices=False)
        excess = _OWN_SHARE * (spread.square() - 1).clamp(min=0)
        bends = (directions * (excess / (2 + 2 * excess)).sqrt()[..., None]) @ white.T
        offsets = (self.means - centre) @ white
        weight = offsets @ white.T
        bias = -(offsets.square().sum(1) + excess.log1p().sum(1)) / 2 - weight @ centre
        return Discriminant(
            weight, bias, bends, -(bends @ self.means[..., None])[..., 0], self.labels
        )


def _covariance(rows: Tensor) -> Tensor:
    """What the leading factors leave out is spread evenly, so that it gives no sample away."""
    factors = leading_factors(rows, width := rows.shape[1])
    rest = (rows.var(0, correction=0).sum() - factors.square().sum()).clamp(min=0)
    return factors.T @ factors + rest / width * torch.eye(width)


def _ridged(moment: Tensor) -> Tensor:
    ridge = _RIDGE * moment.diagonal().mean().clamp(min=1e-12)
    return moment + ridge * torch.eye(len(moment), dtype=moment.dtype)
