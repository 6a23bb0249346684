"""Projectors: G ↦ scale · (G − G B diag(strength) Bᵀ), computed in the cheapest form."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from avalanche_dgp.core.products import FixedMatrix
from avalanche_dgp.core.subspace import complement
from avalanche_dgp.runtime import shortcuts


@dataclass(frozen=True, eq=False)
class Projector:
    """Removes the share `strength` (by default all) of a step along each column of `basis`."""

    basis: Tensor
    strength: Tensor | None = None
    scale: float = 1.0

    @property
    def is_hard(self) -> bool:
        """A hard projector may be applied twice; any other would then act twice."""
        return self.scale == 1 and (self.strength is None or bool((self.strength == 1).all()))

    @property
    def blocks_everything(self) -> bool:
        return self.is_hard and self.basis.shape[0] == self.basis.shape[1]

    @property
    def blocks_nothing(self) -> bool:
        return self.scale == 1 and self.basis.shape[1] == 0

    def strict(self) -> "Projector":
        """The hard projector of the directions along which this one allows no step at all."""
        return Projector(self.basis if self.strength is None else self.basis[:, self.strength == 1])

    def twice(self) -> "Projector":
        strength = None if self.strength is None else 1 - (1 - self.strength).square()
        return Projector(self.basis, strength, self.scale**2)

    def damped(self) -> "Projector":
        """It removes what this one removes, after one more pass through it. For a scale of 1."""
        strength = torch.ones(self.basis.shape[1]) if self.strength is None else self.strength
        return Projector(self.basis, strength * (1 - strength))

    def matrix(self) -> Tensor:
        removed = self.basis if self.strength is None else self.basis * self.strength
        return self.scale * (torch.eye(len(removed), dtype=removed.dtype) - removed @ self.basis.T)


Change = Callable[[Projector], Projector]


class CompiledProjector:
    """A projector on a device, as thin products with the subspace or with its complement."""

    def __init__(self, projector: Projector, device: torch.device, dtype: torch.dtype) -> None:
        self.source, self.is_hard, self.scale = projector, projector.is_hard, projector.scale
        self.device, self.dtype = device, torch.promote_types(dtype, torch.float32)
        basis, strength = projector.basis.to(self.dtype), projector.strength
        width, size = basis.shape
        self._dense: FixedMatrix | None = None
        self._keeps = False
        if strength is not None and not bool((strength == 1).all()):
            basis = basis * strength.sqrt().to(self.dtype)
            if 2 * size > width and shortcuts.take("dense projector"):
                dense = torch.eye(width, dtype=basis.dtype) - basis @ basis.T
                self._dense, basis = FixedMatrix(dense.to(device)), basis[:, :0]
        elif 2 * size > width and shortcuts.take("complement"):
            self._keeps, basis = True, complement(basis)
        basis = basis.to(device).contiguous()
        self._into, self._back = FixedMatrix(basis), FixedMatrix(basis.T)
        self.multiplications_per_row = width**2 if self._dense is not None else 2 * basis.numel()

    def project_(self, rows: Tensor) -> Tensor:
        """Project `[n, width]` rows in place."""
        if rows.dtype != self.dtype:
            return rows.copy_(self.project_(rows.to(self.dtype)))
        if self._dense is not None:
            rows.copy_(self._dense.times(rows))
        elif self._keeps:
            rows.copy_(self._back.times(self._into.times(rows)))
        else:
            self._back.add_product_(rows, self._into.times(rows), -1)
        return rows if self.scale == 1 else rows.mul_(self.scale)

    def changed(self, change: Change) -> "CompiledProjector":
        return CompiledProjector(change(self.source), self.device, self.dtype)


class GroupProjectors:
    """A projector for each group of a layer, as one batch of matrices. Other groups stay free."""

    def __init__(
        self,
        projectors: Mapping[int, Projector],
        groups: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._sources, self.is_hard = projectors, all(p.is_hard for p in projectors.values())
        self.scale = next((p.scale for p in projectors.values() if p.scale != 1), 1)
        matrices = torch.stack([projector.matrix() for projector in projectors.values()])
        every = torch.eye(matrices.shape[1], dtype=matrices.dtype).repeat(groups, 1, 1)
        every[list(projectors)] = matrices
        self._matrices = every.to(device, torch.promote_types(dtype, torch.float32))

    def project_(self, rows: Tensor) -> Tensor:
        """Project `[groups, n, width]` rows in place."""
        if rows.shape[2] == 1:  # an embedding has a group for each token
            return rows.mul_(self._matrices)
        return rows.copy_(rows.to(self._matrices.dtype) @ self._matrices)

    def changed(self, change: Change) -> "GroupProjectors":
        changed, like = {g: change(p) for g, p in self._sources.items()}, self._matrices
        return GroupProjectors(changed, len(like), like.device, like.dtype)
