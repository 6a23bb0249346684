"""The second moment RᵀR of a stream of rows, in bounded memory."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from avalanche_dgp.core.products import add_product_, product
from avalanche_dgp.runtime.heap import trim_heap

# Shares of energy below this are round-off: float32 activations carry errors of about 1e-7, and
# energy is their square.
ROUND_OFF = 1e-12
# The same where float32 products have made the moment.
_COARSE_ROUND_OFF = 1e-8
# Narrower moments are cheap in float64.
WIDE = 320
# From here on, decomposing a matrix sets the peak of the process's memory.
_HUGE = 2048
_CHUNK_ENTRIES = 2**19
_BLOCK_COLUMNS = 48


class Moment:
    """Holds the rows themselves while they are fewer than the columns, and RᵀR from then on.

    It works in `dtype`, and answers in float64.
    """

    def __init__(
        self, width: int, dtype: torch.dtype = torch.float64, *, expected_rows: int = 0
    ) -> None:
        self.width, self.dtype, self._is_tall = width, dtype, expected_rows >= width
        self.n_rows = 0
        self._rows: list[Tensor] = []
        self._upper: Tensor | None = None

    @classmethod
    def of(cls, rows: Tensor) -> "Moment":
        moment = cls(rows.shape[1])
        moment.add(rows)
        return moment

    @classmethod
    def of_product(cls, product: Tensor) -> "Moment":
        moment = cls(len(product))
        moment.n_rows, moment._upper = moment.width, product.triu()
        return moment

    def add(self, rows: Tensor) -> None:
        rows = rows.detach().to(float64_device(rows.device))
        self.n_rows += len(rows)
        if self.n_rows < self.width and not self._is_tall:
            # A copy, since the model may go on to change its activation in place.
            self._rows.append(rows.to("cpu", self.dtype, copy=True))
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
            return float(self._upper.diagonal().double().sum())
        return sum(
            float(torch.linalg.vector_norm(rows, dtype=torch.float64)) ** 2 for rows in self._rows
        )

    def along(self, directions: Tensor) -> Tensor:
        """The energy along each column of `directions`."""
        return self.split(directions).held

    def split(self, basis: Tensor) -> "Split":
        """The moment's part in the span of the orthonormal columns `basis`, and the rest."""
        if self._upper is None:
            return _RowSplit(self._stacked(), basis, self.total)
        self._upper = whole = self._upper.cpu().triu_()
        for start in range(0, self.width, WIDE):  # in place, as the largest take much memory
            band = slice(start, start + WIDE)
            whole[start:, band] += whole[band, start:].triu(1).T
        return _GramSplit(whole, basis, self.total)

    def leading(self) -> tuple[Tensor, Tensor]:
        """All principal directions above round-off, and the energy along each."""
        return self.split(torch.zeros(self.width, 0, dtype=torch.float64)).leading_rest(math.inf)

    def _fold(self, batches: list[Tensor], device: torch.device) -> Tensor:
        if self._upper is None:
            self._upper = torch.zeros(self.width, self.width, dtype=self.dtype, device=device)
        for batch in batches:
            for chunk in batch.split(max(512, _CHUNK_ENTRIES // self.width)):
                _add_upper_(self._upper, _dense(chunk.to(self._upper).T))
        self._rows = []
        return self._upper

    def _stacked(self) -> Tensor:
        if len(self._rows) != 1:
            self._rows = [torch.cat([torch.zeros(0, self.width, dtype=self.dtype), *self._rows])]
        return self._rows[0]


class GroupMoments:
    """The moments of a layer's groups, which are many and narrow, so they are summed together."""

    def __init__(self, groups: int, width: int) -> None:
        self.n_rows = 0
        self._products = torch.zeros(groups, width, width, dtype=torch.float64)

    def add(self, rows: Tensor) -> None:
        """`rows` is `[groups, n, width]`."""
        rows = rows.detach().to(float64_device(rows.device))
        self.n_rows += rows.shape[1]
        self._products = self._products.to(rows.device)
        for chunk in rows.split(max(1, 8 * _CHUNK_ENTRIES // rows[:, 0].numel()), dim=1):
            self._products.baddbmm_(chunk.double().mT, chunk.double())

    def nonzero(self) -> list[int]:
        return self._products.flatten(1).any(1).nonzero()[:, 0].tolist()

    def __getitem__(self, group: int) -> Moment:
        return Moment.of_product(self._products[group].cpu())


@cache
def float64_device(device: torch.device) -> torch.device:
    try:
        return torch.zeros(1, dtype=torch.float64, device=device).device
    except TypeError:  # as on MPS
        return torch.device("cpu")


class Split:
    """`held` is the energy along each known direction."""

    held: Tensor

    def __init__(self, data: Tensor, known: Tensor, total: float) -> None:
        self._data, self._known, self._total = data, known.to(data.dtype), total
        self._product = product(data, self._known)

    def leading_rest(self, energy: float) -> tuple[Tensor, Tensor]:
        """The rest's fewest principal directions that hold `energy`, and the energy along each.

        Directions at round-off level are never returned.
        """
        try:
            return self._leading_rest(energy)
        except torch.linalg.LinAlgError:
            if self._data.dtype == torch.float64:
                raise
            known = polished(self._known.double())
            return type(self)(self._data.double(), known, self._total).leading_rest(energy)

    def _leading_rest(self, energy: float) -> tuple[Tensor, Tensor]:
        known, is_coarse = self._known, self._data.dtype == torch.float32
        values, vectors = _eigh(self._upper_of_rest())
        values = values.flip(0).double()
        noise = (_COARSE_ROUND_OFF if is_coarse else ROUND_OFF) * self._total
        wanted = (values > noise) & (values.cumsum(0) - values < energy)
        count = min(int(wanted.sum()), known.shape[0] - known.shape[1])
        vectors, values = vectors[:, len(values) - count :].flip(1), values[:count].clone()
        directions = self._directions(vectors, values.to(vectors.dtype))
        # Weak directions magnify round-off, which would cost the basis its orthogonality.
        if count and is_coarse:
            directions = _orthonormal_to(known, directions)
        elif count and values[-1] < 1e-7 * self._total:
            directions = torch.linalg.qr(directions - known @ (known.T @ directions)).Q
        return directions.double().contiguous(), values

    def _upper_of_rest(self) -> Tensor:
        raise NotImplementedError

    def _directions(self, vectors: Tensor, values: Tensor) -> Tensor:
        return vectors


class _RowSplit(Split):
    """Fewer rows R than columns: with C = R K, decompose the small matrix R Rᵀ − C Cᵀ."""

    def __init__(self, data: Tensor, known: Tensor, total: float) -> None:
        super().__init__(data, known, total)
        self.held = self._product.square().sum(0).double()

    def _upper_of_rest(self) -> Tensor:
        rest = self._data.new_zeros(len(self._data), len(self._data))
        _add_upper_(rest, self._data)
        return _add_upper_(rest, self._product, sign=-1)

    def _directions(self, vectors: Tensor, values: Tensor) -> Tensor:
        weights = vectors / values.sqrt()
        return add_product_(
            product(self._data.T, weights), self._known, product(self._product.T, weights), -1
        )


class _GramSplit(Split):
    """With X = G K − K (Kᵀ G K) / 2, the rest of G is G − X Kᵀ − K Xᵀ."""

    def __init__(self, data: Tensor, known: Tensor, total: float) -> None:
        super().__init__(data, known, total)
        self.held = (self._product * self._known).sum(0).clamp(min=0).double()

    def _upper_of_rest(self) -> Tensor:
        known = self._known
        half = add_product_(self._product.clone(), known, product(known.T, self._product), -0.5)
        half = product(half, known.T)
        return (self._data - half).sub_(half.T)


def _dense(columns: Tensor) -> Tensor:
    """oneDNN would copy each band of a float32 slice that has gaps."""
    return columns.contiguous() if columns.dtype == torch.float32 else columns


def _eigh(upper: Tensor) -> tuple[Tensor, Tensor]:
    if len(upper) < _HUGE:
        return torch.linalg.eigh(upper, UPLO="U")
    trim_heap()
    found = torch.linalg.eigh(upper, UPLO="U")
    trim_heap()
    return found


def polished(basis: Tensor) -> Tensor:
    """Nearly orthonormal columns, made so to float64's precision by a step of Newton's method."""
    return torch.addmm(basis, basis, basis.T @ basis, beta=1.5, alpha=-0.5)


def _orthonormal_to(known: Tensor, directions: Tensor) -> Tensor:
    """For directions that are nearly so already."""
    add_product_(directions, known, product(known.T, directions), -1)
    factor = torch.linalg.cholesky(product(directions.T, directions), upper=True)
    if factor.diagonal().min() < 0.5:
        raise torch.linalg.LinAlgError("The directions are mostly round-off.")
    identity = torch.eye(len(factor), dtype=factor.dtype)
    return product(directions, torch.linalg.solve_triangular(factor, identity, upper=True))


def _add_upper_(target: Tensor, factor: Tensor, sign: int = 1) -> Tensor:
    """Add factor · factorᵀ, leaving out the blocks below the diagonal."""
    # oneDNN needs wider bands to reach its speed.
    narrowest = _BLOCK_COLUMNS if target.dtype == torch.float64 else 4 * _BLOCK_COLUMNS
    block = max(narrowest, len(target) // 8) if target.is_cpu else len(target)
    for start in range(0, len(target), block):
        band = slice(start, start + block)
        add_product_(target[band, start:], factor[band], factor[start:].T, sign)
    return target


class LayerMoments(NamedTuple):
    """What one task showed a layer: its inputs, and their derivatives by the model's input."""

    inputs: Moment
    derivatives: Moment
