"""Projectors: G ↦ scale · (G − G B diag(strength) Bᵀ), computed in the cheapest form."""

from dataclasses import dataclass

import torch
from torch import Tensor

from avalanche_dgp.core.subspace import complement

_STAIR_COLUMNS = 128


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


class CompiledProjector:
    """A projector on a device, as thin products with the subspace or with its complement."""

    def __init__(self, projector: Projector, device: torch.device, dtype: torch.dtype) -> None:
        self.is_hard, self.scale = projector.is_hard, projector.scale
        self.device, self.dtype = device, torch.promote_types(dtype, torch.float32)
        basis, strength = projector.basis.to(self.dtype), projector.strength
        width, size = basis.shape
        self._dense: Tensor | None = None
        self._keeps = False
        if strength is not None and not bool((strength == 1).all()):
            basis = basis * strength.sqrt().to(self.dtype)
            if 2 * size > width:
                dense = torch.eye(width, dtype=basis.dtype) - basis @ basis.T
                self._dense, basis = dense.to(device, self.dtype), basis[:, :0]
        elif 2 * size > width:
            self._keeps, basis = True, complement(basis)
        self._stairs = [
            (first_row, block.to(device, self.dtype).contiguous())
            for first_row, block in _staircase(basis, device)
        ]
        entries = sum(block.numel() for _, block in self._stairs)
        self.multiplications_per_row = width**2 if self._dense is not None else 2 * entries

    def project_(self, rows: Tensor) -> Tensor:
        """Project `[n, width]` rows in place."""
        if rows.dtype != self.dtype:
            return rows.copy_(self.project_(rows.to(self.dtype)))
        if self._dense is not None:
            rows.copy_(rows @ self._dense)
        else:
            parts = [rows[:, first_row:] @ block for first_row, block in self._stairs]
            if self._keeps:
                rows.zero_()
            for part, (first_row, block) in zip(parts, self._stairs, strict=True):
                rows[:, first_row:].addmm_(part, block.T, alpha=1 if self._keeps else -1)
        return rows if self.scale == 1 else rows.mul_(self.scale)


def _staircase(factor: Tensor, device: torch.device) -> list[tuple[int, Tensor]]:
    """Column blocks of a lower-trapezoidal L with L Lᵀ = factor factorᵀ, less their zero rows.

    This saves up to a quarter of the work, where the subspace is about half the space.
    """
    size = factor.shape[1]
    if size < 3 * _STAIR_COLUMNS or device.type != "cpu":
        return [(0, factor)]
    lower = torch.linalg.qr(factor.T, mode="r").R.T
    return [(i, lower[i:, i : i + _STAIR_COLUMNS]) for i in range(0, size, _STAIR_COLUMNS)]
