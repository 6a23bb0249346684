"""Projects a large layer's gradient through its few rows of input.

The gradient is ΔᵀR, where R has a row for each sample and position, or two under a gradient
penalty. So the projector is applied to R, before the product.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_dgp.core.products import product
from avalanche_dgp.core.projector import CompiledProjector
from avalanche_dgp.integration.plugin import Strategy
from avalanche_dgp.projection.rules import Constraint, LayerConstraint, Rules, has_hooks
from avalanche_dgp.runtime import shortcuts
from avalanche_dgp.runtime.patching import patched

# Below this many multiplications the dense projection is cheaper than Python's overhead.
_WORTHWHILE = 32_000_000


def thin_gradients(rules: Rules, strategy: Strategy) -> Rules:
    layers = [_ThinLayer(constraint) for constraint in rules.on_gradient if _suits(constraint)]
    return replace(
        rules,
        additions=[*(layer.add_gradient for layer in layers), *rules.additions],
        around_passes=[*rules.around_passes, *(partial(m.passes, strategy) for m in layers)],
    )


def _suits(constraint: Constraint) -> bool:
    if not isinstance(constraint, LayerConstraint) or constraint.rows is not None:
        return False
    layer, projector = constraint.layer, constraint.projector
    return (
        type(layer.module) in (nn.Linear, nn.Conv2d)
        and "forward" not in vars(layer.module)
        and isinstance(projector, CompiledProjector)
        and all(type(p) is nn.Parameter and not has_hooks(p) for p in layer.parameters)
        and len(layer.weight) * projector.multiplications_per_row >= _WORTHWHILE
    )


class _ThinLayer:
    def __init__(self, constraint: Any) -> None:
        self.layer, self._projector = constraint.layer, constraint.projector
        # Pairs of Δ and R.
        self.factors: list[tuple[Tensor, Tensor]] = []

    @contextmanager
    def passes(self, strategy: Strategy) -> Iterator[None]:
        def backward(usual: Callable[[], None] = strategy.backward) -> None:
            self.factors.clear()  # a model that differentiates itself must add nothing
            usual()

        forward = partial(self._forward, self.layer.module.forward)
        with (
            patched(self.layer.module, "forward", forward),
            patched(strategy, "backward", backward),
        ):
            yield

    def add_gradient(self) -> None:
        """To the projected `.grad`, which holds whatever reached the layer in another way."""
        if not self.factors:
            return
        deltas, rows = map(torch.cat, zip(*self.factors, strict=True))
        self.factors, parameters = [], self.layer.parameters
        columns = self._projector.project_(rows).split([p[0].numel() for p in parameters], dim=1)
        for parameter, part in zip(parameters, columns, strict=True):
            gradient = product(deltas.T, part).view(parameter.shape)
            if parameter.grad is None and gradient.stride() != parameter.stride():
                gradient = torch.empty_like(parameter).copy_(gradient)
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)

    def times(self, rows: Tensor) -> Tensor:
        weight, bias = self.layer.weight.flatten(1), self.layer.bias
        output = product(rows[:, : weight.shape[1]], weight.T)
        return output if bias is None else output.addr_(rows[:, -1], bias)

    @torch.compiler.disable
    def _forward(self, usual: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        layer, module = self.layer, self.layer.module
        if not (
            torch.is_grad_enabled()
            and module.weight is layer.weight
            and layer.weight.requires_grad
            and not torch.is_autocast_enabled(input.device.type)
            and (shape := _output_positions(module, input))
            # Under a gradient penalty each row counts twice.
            and 2 * torch.Size(shape).numel() < len(layer.weight)
            and shortcuts.take("thin gradient")
        ):
            return usual(input)
        output = _Product.apply(layer.rows((input,), {}), layer.weight, self).view(*shape, -1)
        if module.bias is not layer.bias:  # it is frozen, or excluded
            output = output + module.bias
        return output if layer.weight.ndim == 2 else output.permute(0, 3, 1, 2).contiguous()


class _Product(torch.autograd.Function):
    """R Wᵀ, which notes the factors of its weight's gradient and does not form it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, thin: _ThinLayer) -> Tensor:
        ctx.rows, ctx.weight, ctx.thin = rows.clone(), weight, thin
        ctx.set_materialize_grads(False)
        return thin.times(rows)

    @staticmethod
    def backward(ctx: Any, delta: Tensor | None) -> tuple[Tensor | None, None, None]:
        if delta is not None and not torch.is_grad_enabled():
            ctx.thin.factors.append((delta.clone(), ctx.rows))
        if delta is None or not ctx.needs_input_grad[0]:
            return None, None, None
        return _Transposed.apply(delta, ctx.weight, ctx.thin), None, None


class _Transposed(torch.autograd.Function):
    """Δ W, the input gradient of `_Product`, which a penalty differentiates again."""

    @staticmethod
    def forward(ctx: Any, delta: Tensor, weight: Tensor, thin: _ThinLayer) -> Tensor:
        ctx.delta, ctx.thin = delta.detach(), thin
        rows, bias = product(delta, weight.flatten(1)), thin.layer.bias
        return rows if bias is None else torch.cat([rows, delta @ bias[:, None]], dim=1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        ctx.thin.factors.append((ctx.delta, upstream.clone()))
        return ctx.thin.times(upstream), None, None


def _output_positions(module: Any, x: Tensor) -> list[int]:
    """Empty for a single sample without a batch dimension."""
    if isinstance(module, nn.Linear):
        return list(x.shape[:-1])
    padding = module._reversed_padding_repeated_twice
    padded = x.shape[-2] + sum(padding[2:]), x.shape[-1] + sum(padding[:2])
    sides = zip(padded, module.kernel_size, module.stride, module.dilation, strict=True)
    positions = [(n - gap * (k - 1) - 1) // step + 1 for n, k, step, gap in sides]
    return [len(x), *positions] if x.ndim == 4 else []
