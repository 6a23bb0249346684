"""Training in bfloat16. Weights, losses, projections and evaluation stay in float32."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from avalanche_dgp.errors import OptionError
from avalanche_dgp.integration.adapter import logits_of
from avalanche_dgp.integration.lifetimes import lifetimes
from avalanche_dgp.integration.plugin import Plugin, Strategy
from avalanche_dgp.runtime.modes import differentiable_attention
from avalanche_dgp.runtime.patching import patched


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.ops.mkldnn._is_mkldnn_bf16_supported()


class HalfPrecision(Plugin):
    """Goes first, so that it covers every forward pass of a step, those of an attack included."""

    leaves_gradients_alone = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        if not has_bfloat16(device):
            raise OptionError(f"This {device.type} has no bfloat16. Set precision=float32.")

    def before_training_iteration(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        model = strategy.model
        forward = partial(_under_autocast, strategy.device.type, model.forward)
        lifetimes(strategy).step.enter_context(patched(model, "forward", forward))


def _under_autocast(device: str, forward: Callable[..., Any], *args: Any) -> Any:
    # On a CPU, fused attention's backward pass is ten times slower in bfloat16.
    attention = differentiable_attention() if device == "cpu" else nullcontext()
    with torch.autocast(device, torch.bfloat16), attention:
        output = forward(*args)
    if args[1:] and args[1] is None:  # LwF asks for every task's logits
        return {task: logits.float() for task, logits in output.items()}
    return logits_of(output).float()
