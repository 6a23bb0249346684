"""Notices what would make a model look more robust than it is."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from avalanche_dgp.attacks.base import Forward
from avalanche_dgp.attacks.gradient import log_odds, odds_and_gradient
from avalanche_dgp.attacks.unmasking import are_probabilities
from avalanche_dgp.errors import IncompatibleError

_CHECKED_SAMPLES = 32
# Of the input's range: five grey levels, so that a rounding of the pixels cannot hide the step.
_STEP = 0.02
_TOLERATED_SHARE = 0.1


def require_running_statistics(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None:
            raise IncompatibleError(
                f"{name!r} normalises by its batch in testing too, so a sample's robustness would "
                "depend on the others there. Give it track_running_stats=True, or run no attack."
            )


@torch.no_grad()
def require_own_predictions(forward: Forward, x: Tensor) -> None:
    """A sample must get the same output beside itself as beside another."""
    first, other = x[:1], x[-1:].flip(-1)
    alone, beside = (forward(torch.cat([first, second]))[0] for second in (first, other))
    if (alone - beside).abs().max() > 0.01 * alone.abs().max():
        raise IncompatibleError(
            "In eval mode the model's output for a sample is random, or depends on the rest of its "
            "batch, so its robustness is not defined. Remove the noise or the batch statistics."
        )


@dataclass
class GradientCheck:
    """Tests the input gradient on the first samples of a task that withstand an attack."""

    checked: int = 0
    misled: int = 0
    is_flat: bool = False
    has_probabilities: bool = False

    @torch.no_grad()
    def add(self, forward: Forward, batch: Tensor, labels: Tensor, survivors: Tensor) -> None:
        chosen = survivors.nonzero()[: _CHECKED_SAMPLES - self.checked, 0]
        if len(chosen) == 0:
            return
        x, y, (low, high) = batch[chosen], labels[chosen], batch.aminmax()
        self.checked, output = self.checked + len(x), forward(x.clone())
        self.has_probabilities |= are_probabilities(output)
        try:
            gradient = odds_and_gradient(forward, x, y)[1]
        except IncompatibleError:  # it has none, so the attack did without
            return
        # A dead network has no gradient either, and really is constant.
        if not gradient.any() and forward(low + high - x).eq(output[0]).all():
            return
        # A true gradient leads to a higher loss than its opposite does.
        step = _STEP * (high - low) * gradient.sign()
        ahead, behind = (
            log_odds(forward((x + s).clamp(low, high)), y).logsumexp(1) for s in (step, -step)
        )
        self.misled += int((ahead <= behind).sum())
        self.is_flat |= not gradient.flatten(1).any(1).all()

    @property
    def fault(self) -> str | None:
        if self.has_probabilities:
            return "the model returns probabilities in place of logits"
        if self.is_flat:
            return "the input gradient is zero, as behind rounding or a saturated activation"
        if self.misled > max(1, _TOLERATED_SHARE * self.checked):
            return "the input gradient does not point uphill, as behind a rough transform"
        return None
