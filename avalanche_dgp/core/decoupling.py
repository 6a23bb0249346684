"""Splits a subspace into what tasks share (stability) and the rest (plasticity)."""

import torch
from torch import Tensor

from avalanche_dgp.core.subspace import Subspace, complement


def intersection(first: Tensor, second: Tensor, min_cosine: float) -> Tensor:
    """The principal vectors of `first` that lie within the given angle of `second`."""
    vectors, cosines, _ = torch.linalg.svd(first.T @ second, full_matrices=False)
    return first @ vectors[:, cosines >= min_cosine - 1e-9]


def subspace_sum(first: Tensor, second: Tensor, min_cosine: float) -> Tensor:
    """`first`, and the directions of `second` that are not within the angle of it.

    An exact sum would count each noisy copy of a shared direction as a new one.
    """
    rest = second - first @ (first.T @ second)
    vectors, sines, _ = torch.linalg.svd(rest, full_matrices=False)
    return torch.cat([first, vectors[:, sines.square() > 1 - min_cosine**2 + 1e-9]], dim=1)


def split(whole: Subspace, shared: Tensor, min_cosine: float) -> tuple[Subspace, Subspace]:
    """The stability and the plasticity space, each on its axes of accumulated energy."""
    stable = whole.basis.T @ intersection(whole.basis, shared, min_cosine)
    return _on_energy_axes(whole, stable), _on_energy_axes(whole, complement(stable))


def influence(space: Subspace, overlap: Subspace) -> float:
    """Ω: the mean over the space's directions g of Σ_j ‖Proj_j g‖², where j runs over tasks.

    `overlap` is the eigendecomposition of the sum of the tasks' own projectors.
    """
    if space.size == 0:
        return 0.0
    return float(((space.basis.T @ overlap.basis).square() @ overlap.energy).mean())


def _on_energy_axes(whole: Subspace, coordinates: Tensor) -> Subspace:
    energy, axes = torch.linalg.eigh((coordinates.T * whole.energy) @ coordinates)
    return Subspace(whole.basis @ coordinates @ axes.flip(1), energy.flip(0).clamp(min=0))
