"""A faster input gradient for a stem, which is a strided convolution of an image.

A CPU's kernel fills 16 channels at once, and an image has 3. So we treat the pixels within one
stride as further channels, which turns the gradient into an ordinary convolution.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad

from avalanche_dgp.runtime import shortcuts
from avalanche_dgp.runtime.patching import patched

_MOST_CHANNELS = 4


@contextmanager
def fast_stems(model: nn.Module) -> Iterator[None]:
    """It acts wherever a stem's weights need no gradient, as in an attack."""
    with ExitStack() as patches:
        for layer in cast(Iterator[nn.Conv2d], filter(_is_stem, model.modules())):
            convolve = partial(_convolve, layer, layer._conv_forward)
            patches.enter_context(patched(layer, "_conv_forward", convolve))
        yield


def _is_stem(layer: Any) -> bool:
    return (
        type(layer) is nn.Conv2d
        and layer.in_channels <= _MOST_CHANNELS
        and layer.stride[0] == layer.stride[1] > 1
        and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
    )


def _convolve(layer: Any, usual: Callable[..., Tensor], x: Tensor, *parameters: Any) -> Tensor:
    if (
        x.is_cpu
        and x.ndim == 4
        and x.requires_grad
        and not any(p is not None and p.requires_grad for p in parameters)
        and not torch._C._are_functorch_transforms_active()
        and forward_ad.unpack_dual(x).tangent is None
        and shortcuts.take("stem")
    ):
        return _Stem.apply(x, layer, usual, *parameters)
    return usual(x, *parameters)


class _Stem(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Any, usual: Any, weight: Tensor, bias: Any) -> Tensor:
        ctx.layer, ctx.weight, ctx.shape = layer, weight, x.shape
        return usual(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        stride, (top, left) = ctx.layer.stride[0], ctx.layer.padding
        count, channels, height, width = ctx.shape
        kernel = _by_phase(ctx.weight, stride).to(upstream.dtype)
        reach = kernel.shape[2] - 1, kernel.shape[3] - 1
        upstream = upstream.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
        blocks = F.conv2d(upstream, kernel, padding=reach).permute(0, 2, 3, 1)
        rows, columns = stride * blocks.shape[1], stride * blocks.shape[2]
        blocks = blocks.reshape(*blocks.shape[:3], stride, stride * channels).transpose(2, 3)
        padded = blocks.reshape(count, rows, columns, channels).permute(0, 3, 1, 2)
        if rows < top + height or columns < left + width:  # the kernel never met the last pixels
            padded = F.pad(padded, (0, width, 0, height))
        gradient = padded[:, :, top : top + height, left : left + width]
        return gradient.contiguous(), None, None, None, None


def _by_phase(weight: Tensor, stride: int) -> Tensor:
    """The flipped kernel, with an output channel for each row, column and channel of a stride."""
    whole = F.pad(weight, (0, -weight.shape[3] % stride, 0, -weight.shape[2] % stride))
    taps = whole.unflatten(3, (-1, stride)).unflatten(2, (-1, stride))
    return taps.permute(3, 5, 1, 0, 2, 4).flatten(0, 2).flip(2, 3)
