"""Input Gradient Regularization (Ross and Doshi-Velez 2018)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn

from avalanche_dgp.defenses.compatibility import NO_EXTRA_LOSS
from avalanche_dgp.errors import IncompatibleError, OptionError
from avalanche_dgp.integration.adapter import as_criterion_takes
from avalanche_dgp.integration.batches import replace_input
from avalanche_dgp.integration.lifetimes import lifetimes
from avalanche_dgp.integration.plugin import Plugin, Strategy, refuse, require_single
from avalanche_dgp.integration.replay import replays_apart
from avalanche_dgp.registry import DEFENSES
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.modes import differentiable, differentiable_attention
from avalanche_dgp.runtime.patching import patched

Criterion = Callable[[Tensor, Tensor], Tensor]
DEFAULT_WEIGHT = 1.0


@DEFENSES.register("igr")
class IGRPlugin(Plugin):
    """Adds `weight` times the batch mean of ‖∂ loss_i / ∂ x_i‖² to any strategy's loss.

    loss_i is the strategy's criterion on sample i, so the penalty does not depend on the batch
    size: the DGP paper's λ is `weight` times the batch size. `squared=False` takes the plain norm.
    """

    leaves_gradients_alone = True

    def __init__(self, *, weight: float = DEFAULT_WEIGHT, squared: bool = True) -> None:
        super().__init__()
        self.weight = options.number("weight", weight)
        self.squared = options.flag("squared", squared)
        self._input: Tensor | None = None

    def penalty(self, criterion: Criterion, output: Tensor, target: Tensor, x: Tensor) -> Tensor:
        loss = criterion(as_criterion_takes(criterion, output), target)
        gradient = None
        if x.requires_grad and loss.requires_grad:
            (gradient,) = torch.autograd.grad(loss, x, create_graph=True, allow_unused=True)
        if gradient is None:
            raise IncompatibleError(
                "IGR needs the gradient of the loss by the input, and there is none. Call "
                "x.requires_grad_() before the forward pass, and see that neither the model nor "
                "another plugin detaches the input."
            )
        # A mean has scaled each sample's gradient down by the batch size.
        scale = 1 if getattr(criterion, "reduction", "mean") == "sum" else len(x)
        if self.squared:
            return gradient.square().sum() * (self.weight * scale**2 / len(x))
        return gradient.flatten(1).norm(dim=1).sum() * (self.weight * scale / len(x))

    def before_training(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        refuse(self, strategy, NO_EXTRA_LOSS)
        require_single(self, strategy, IGRPlugin, "The penalty would count twice, so keep one.")
        super().before_training(strategy)

    def before_forward(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        if not strategy.mb_x.is_floating_point():
            raise IncompatibleError(f"IGR needs floating-point input, not {strategy.mb_x.dtype}.")
        replace_input(strategy, strategy.mb_x.detach().requires_grad_())
        if replays_apart(strategy):
            strategy.mb_buffer_x = strategy.mb_buffer_x.detach().requires_grad_()
        self._input, step = None, lifetimes(strategy).step
        step.enter_context(differentiable(strategy.model))
        step.enter_context(differentiable_attention())
        forward = partial(self._forward_in_private, strategy, strategy.forward)
        step.enter_context(patched(strategy, "forward", forward))

    def before_backward(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        criterion = strategy._criterion
        if isinstance(criterion, IGRLoss):
            criterion = criterion.criterion
        x, self._input = strategy.mb_x if self._input is None else self._input, None
        penalty = self.penalty(criterion, strategy.mb_output, strategy.mb_y, x)
        if replays_apart(strategy):
            replayed = strategy.mb_buffer_out, strategy.mb_buffer_y, strategy.mb_buffer_x
            penalty = (penalty + self.penalty(criterion, *replayed)) / 2
        strategy.loss = strategy.loss + penalty

    def _forward_in_private(self, strategy: Strategy, forward: Callable[[], Any]) -> Any:
        """Plugins such as GSS store `mb_x` after the forward pass, and must not store a graph."""
        output = forward()
        if self._input is None and strategy.is_training:
            self._input = strategy.mb_x
            replace_input(strategy, strategy.mb_x.detach())
        return output


class IGRLoss(IGRPlugin):
    """`criterion` (by default cross-entropy) plus the IGR penalty.

    In a loop of your own, call `loss(model(x), y, x)` with `x.requires_grad_()`. As a strategy's
    `criterion=` it finds the input by itself. It then answers a call without `x`, such as GEM's
    or EWC's on their own batches, with the plain criterion.
    """

    def __init__(
        self,
        *,
        weight: float = DEFAULT_WEIGHT,
        squared: bool = True,
        criterion: Criterion | None = None,
    ) -> None:
        super().__init__(weight=weight, squared=squared)
        self.criterion: Criterion = nn.CrossEntropyLoss() if criterion is None else criterion
        self.leaves_gradients_alone = type(self.criterion).__module__.startswith("torch.nn")
        self._is_in_strategy = False

    def __call__(self, output: Tensor, target: Tensor, x: Tensor | None = None) -> Tensor:
        loss = self.criterion(as_criterion_takes(self.criterion, output), target)
        if x is not None:
            return loss + self.penalty(self.criterion, output, target, x)
        if loss.requires_grad and not self._is_in_strategy:
            raise OptionError("IGRLoss needs the input too: call it as loss(model(x), y, x).")
        return loss

    def before_training(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        super().before_training(strategy, *args, **kwargs)
        self._is_in_strategy = True


class IGRStrategy(SupervisedTemplate):
    """Trains on `IGRLoss`. Its other arguments are those of Avalanche's `Naive`."""

    def __init__(
        self,
        *,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        weight: float = DEFAULT_WEIGHT,
        squared: bool = True,
        criterion: Criterion | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(criterion, IGRLoss):
            criterion = IGRLoss(weight=weight, squared=squared, criterion=criterion)
        kwargs.setdefault("eval_mb_size", None)
        super().__init__(model=model, optimizer=optimizer, criterion=criterion, **kwargs)
