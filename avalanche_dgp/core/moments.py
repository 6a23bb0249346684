"""The second moment RᵀR of a stream of rows, in float64 and in bounded memory."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# Shares of energy below this are round-off: float32 activations carry errors of about 1e-7, and
# energy is their square.
ROUND_OFF = 1e-12
_CHUNK_ENTRIES = 2**19
_BLOCK_COLUMNS = 96


class Moment:
    """Holds the rows themselves while they are fewer than the columns, and RᵀR from then on."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.n_rows = 0
        self._rows: list[Tensor] = []
        self._upper: Tensor | None = None

    @classmethod
    def of(cls, rows: Tensor) -> "Moment":
        moment = cls(rows.shape[1])
        moment.add(rows)
        return moment

    def add(self, rows: Tensor) -> None:
        rows = rows.detach()
        if rows.device.type == "mps":  # which has no float64
            rows = rows.cpu()
        self.n_rows += len(rows)
        if self.n_rows < self.width:
            # A copy, since the model may go on to change its activation in place.
            self._rows.append(rows.to("cpu", torch.float64, copy=True))
        else:
            self._fold([*self._rows, rows], rows.device)

    def merge(self, other: "Moment") -> None:
        for rows in other._rows:
            self.add(rows)
        if other._upper is not None:
            self.n_rows += other.n_rows
            self._fold(self._rows, other._upper.device).add_(other._upper)

    def cpu(self) -> "Moment":
        if self._upper is not None:
            self._upper = self._upper.cpu()
        return self

    @property
    def total(self) -> float:
        if self._upper is not None:
            return float(self._upper.trace())
        return sum(float(rows.square().sum()) for rows in self._rows)

    def along(self, directions: Tensor) -> Tensor:
        """The energy along each column of `directions`."""
        if self._upper is not None:
            return ((self._gram() @ directions) * directions).sum(0).clamp(min=0)
        return (self._stacked() @ directions).square().sum(0)

    def leading(
        self, *, outside: Tensor | None = None, energy: float = math.inf
    ) -> tuple[Tensor, Tensor]:
        """The fewest principal directions that hold `energy`, and the energy along each.

        The part in the span of the orthonormal columns `outside` is taken out first. Directions
        at round-off level are never returned.
        """
        known = torch.zeros(self.width, 0, dtype=torch.float64) if outside is None else outside
        rows = None
        if self._upper is None:
            rows = self._stacked()
            rows = rows - (rows @ known) @ known.T
            residual = rows @ rows.T
        else:
            residual = self._gram()
            residual -= (residual @ known) @ known.T
            residual -= known @ (known.T @ residual)
        values, vectors = torch.linalg.eigh(residual)
        values = values.flip(0)
        wanted = (values > ROUND_OFF * self.total) & (values.cumsum(0) - values < energy)
        count = min(int(wanted.sum()), self.width - known.shape[1])
        values, vectors = values[:count], vectors[:, len(values) - count :].flip(1)
        if rows is not None:
            vectors = rows.T @ (vectors / values.sqrt())
        if count and values[-1] < 1e-6 * self.total:
            # Weak directions magnify round-off, which would cost the basis its orthogonality.
            vectors = torch.linalg.qr(vectors - known @ (known.T @ vectors)).Q
        return vectors.contiguous(), values.clone()

    def _fold(self, batches: list[Tensor], device: torch.device) -> Tensor:
        if self._upper is None:
            self._upper = torch.zeros(self.width, self.width, dtype=torch.float64, device=device)
        upper = self._upper
        block = _BLOCK_COLUMNS if upper.device.type == "cpu" else self.width
        for batch in batches:
            for chunk in batch.split(max(512, _CHUNK_ENTRIES // self.width)):
                rows = chunk.to(upper)
                # The product is symmetric, so blocks below the diagonal are left out.
                for start in range(0, self.width, block):
                    band = slice(start, start + block)
                    upper[band, start:].addmm_(rows[:, band].T, rows[:, start:])
        self._rows = []
        return upper

    def _gram(self) -> Tensor:
        assert self._upper is not None
        upper = self._upper.cpu()
        return upper.triu().add_(upper.triu(1).T)

    def _stacked(self) -> Tensor:
        if len(self._rows) != 1:
            self._rows = [torch.cat([torch.zeros(0, self.width, dtype=torch.float64), *self._rows])]
        return self._rows[0]


class LayerMoments(NamedTuple):
    """What one task showed a layer: its inputs, and their derivatives by the model's input."""

    inputs: Moment
    derivatives: Moment
