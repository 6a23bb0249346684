import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad

from avalanche_dgp.layers.stem import fast_stems
from avalanche_dgp.runtime import shortcuts


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def derivatives(layer, x):
    """The input gradient, and the gradient of its norm."""
    x = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(layer(x).sin().sum(), x, create_graph=True)
    return first, *torch.autograd.grad(first.square().sum(), x)


@given(st.integers(1, 4), pairs(1, 7), st.integers(2, 4), pairs(0, 4), pairs(7, 13), st.booleans())
def test_both_derivatives_are_torchs(channels, kernel, stride, padding, size, bias):
    layer = (
        nn.Conv2d(channels, 5, kernel, stride, padding, bias=bias).double().requires_grad_(False)
    )
    x = torch.randn(2, channels, *size).double()
    shortcuts.taken.clear()
    expected = derivatives(layer, x)
    assert not shortcuts.taken
    with fast_stems(layer):
        torch.testing.assert_close(derivatives(layer, x), expected)
    assert shortcuts.taken == {"stem"}


@pytest.mark.parametrize("options", [{"dilation": 2}, {"groups": 3}, {"padding_mode": "reflect"}])
def test_other_convolutions_keep_their_gradient(options):
    layer, x = nn.Conv2d(3, 6, 3, 2, 1, **options).requires_grad_(False), torch.randn(2, 3, 8, 8)
    expected = derivatives(layer, x)
    with fast_stems(layer):
        torch.testing.assert_close(derivatives(layer, x), expected)


def test_weights_and_other_modes_of_differentiation_are_served():
    layer, x = nn.Conv2d(3, 4, 4, 2, bias=False), torch.randn(1, 3, 6, 6, requires_grad=True)
    with fast_stems(layer):
        layer(x).sum().backward()
        torch.testing.assert_close((layer.weight.grad * layer.weight).sum(), layer(x).sum())
        layer.requires_grad_(False)
        torch.testing.assert_close(torch.func.grad(lambda z: layer(z).sum())(x), x.grad)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.detach()))).tangent
        torch.testing.assert_close(tangent, layer(x))
        with torch.autocast("cpu", torch.bfloat16):
            (coarse,) = torch.autograd.grad(layer(x).sum(), x)
    torch.testing.assert_close(coarse, x.grad, rtol=0.02, atol=0.01)
