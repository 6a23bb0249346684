"""Notices what misleads attacks in a model, and would make it look robust."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from avalanche_dgp.attacks.base import Forward
from avalanche_dgp.attacks.gradient import log_odds, margin_and_gradient
from avalanche_dgp.errors import IncompatibleError, RobustnessWarning

PROBED_SAMPLES = 32
# Of the input's range: five grey levels, so that a rounding of the pixels cannot hide the step.
_STEP = 0.02
_TOLERATED_SHARE = 0.1


@contextmanager
def batch_statistics_named(model: nn.Module) -> Iterator[None]:
    """Around an attack, which takes only the samples that are still right, and so perhaps one."""
    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None
    ]
    if not names:
        yield
        return
    cause = (
        f"{names[0]!r} normalises by its batch in testing too, so each prediction depends on the "
        "other images there, attacked ones included. Train with track_running_stats=True."
    )
    warnings.warn(
        f"The accuracy under attack is not that of single images: {cause}", RobustnessWarning, 5
    )
    try:
        yield
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise IncompatibleError(f"One image cannot be attacked alone: {cause}") from error


def warn_of_masking(forward: Forward, x: Tensor, y: Tensor, survivors: Tensor) -> None:
    """`survivors` are the places of some samples in `x` that withstood an attack."""
    if cause := _cause(forward, x, y, survivors):
        warnings.warn(
            f"The accuracy under attack is probably too high: {cause}", RobustnessWarning, 4
        )


@torch.no_grad()
def _cause(forward: Forward, batch: Tensor, labels: Tensor, survivors: Tensor) -> str | None:
    x, y, (low, high) = batch[survivors], labels[survivors], batch.aminmax()
    output = forward(x.clone())
    if output.min() >= 0 and (output.sum(1) - 1).abs().max() < 1e-3:
        return (
            "the model returns probabilities, and a saturated softmax leaves an attack no "
            "gradient to follow. Let it return the logits."
        )
    try:
        gradient = margin_and_gradient(forward, x, y)[1]
    except IncompatibleError:  # it has none, so the attack did without
        return None
    # A true gradient leads to a higher loss than its opposite does.
    step = _STEP * (high - low) * gradient.sign()
    ahead, behind = (
        log_odds(forward((x + s).clamp(low, high)), y).logsumexp(1) for s in (step, -step)
    )
    is_flat, is_misled = ~gradient.flatten(1).any(1), ahead <= behind
    if is_misled.sum() <= max(1, _TOLERATED_SHARE * len(x)) or low == high:
        return None
    if is_flat.sum() * 2 < is_misled.sum():
        return (
            "on samples that withstood it, the input gradient does not point uphill. Look for "
            "noise, a saturated output or a rough transform in the model, and remove or smooth it."
        )
    # A dead network has no gradient either, and really is constant.
    if forward(low + high - x).equal(output) and output.eq(output[0]).all():
        return None
    return (
        "on samples that withstood it, the input gradient is zero. Look for rounding, a threshold "
        "or a saturated activation in the model. Let the gradient pass it, as in "
        "x + (x.round() - x).detach()."
    )
