"""Ways round the slowest of PyTorch's CPU kernels."""

import torch
from torch import Tensor, nn

_DRAWS_PER_WORD = 4
_LEVELS = 2**16


class Dropout(nn.Dropout):
    """Cuts four draws from each random word, which rounds `p` to a multiple of 2⁻¹⁶."""

    def forward(self, x: Tensor) -> Tensor:
        dropped = round(self.p * _LEVELS)
        if not (self.training and x.is_cpu and 0 < dropped < _LEVELS):
            return super().forward(x)
        words = torch.empty(-(-x.numel() // _DRAWS_PER_WORD), dtype=torch.int64)
        draws = words.random_(-(2**63), None).view(torch.int16)[: x.numel()]
        mask = draws.float().ge_(dropped - _LEVELS // 2).mul_(_LEVELS / (_LEVELS - dropped))
        # In the memory order of x, or the product would be slow.
        layout = torch.empty_like(x, device="meta").stride()
        return x * mask.to(x.dtype).as_strided(x.shape, layout)


class Flatten(nn.Flatten):
    """Hands the gradient back with its channels last, as mixed orders slow pooling down."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.ndim == 4 and x.stride(1) == 1:
            pixels = x.movedim(1, -1)
            x = pixels.flatten(1).view(pixels.shape).movedim(-1, 1)
        return super().forward(x)


def channels_last(x: Tensor) -> Tensor:
    """The same images, in the memory order in which a CPU pools them fastest."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.is_cpu else x
