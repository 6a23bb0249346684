"""Large float32 products through oneDNN. On AMD's processors, torch's own take twice as long."""

import torch
from torch import Tensor

from avalanche_dgp.runtime import shortcuts

# Up to this many entries in a matrix, or multiplications, oneDNN's overhead outweighs its gain.
_LARGE, _MANY_MULTIPLICATIONS = 2**16, 2**20


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, without a gradient."""
    if not _is_large(left, right):
        return left @ right
    # For a slice with gaps, oneDNN has only a kernel that is a thousand times slower.
    return _onednn_linear(left, right.T if right.is_contiguous() else right.T.contiguous())


def add_product_(target: Tensor, left: Tensor, right: Tensor, factor: float = 1) -> Tensor:
    if _is_large(left, right):
        return target.add_(product(left, right), alpha=factor)
    return target.addmm_(left, right, alpha=factor)


class FixedMatrix:
    """A right factor that serves many steps, so it is put into oneDNN's own layout once."""

    def __init__(self, matrix: Tensor) -> None:
        if _suits_onednn(matrix):
            matrix = torch.ops.mkldnn._reorder_linear_weight(matrix.T.contiguous())
        self._matrix = matrix

    def times(self, rows: Tensor) -> Tensor:
        return _onednn_linear(rows, self._matrix) if self._matrix.is_mkldnn else rows @ self._matrix

    def add_product_(self, target: Tensor, rows: Tensor, sign: int = 1) -> Tensor:
        if self._matrix.is_mkldnn:
            return target.add_(self.times(rows), alpha=sign)
        return target.addmm_(rows, self._matrix, alpha=sign)


def _is_large(left: Tensor, right: Tensor) -> bool:
    return len(left) * right.numel() > _MANY_MULTIPLICATIONS and _suits_onednn(
        left, len(left) * right.shape[1], right.numel()
    )


def _suits_onednn(matrix: Tensor, *other_sizes: int) -> bool:
    onednn = torch.backends.mkldnn
    is_large = (
        matrix.is_cpu
        and matrix.dtype == torch.float32
        and max([matrix.numel(), *other_sizes]) > _LARGE
    )
    return is_large and onednn.is_available() and bool(onednn.enabled) and shortcuts.take("oneDNN")


def _onednn_linear(rows: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
