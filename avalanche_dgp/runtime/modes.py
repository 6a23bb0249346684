"""The modes of torch in which our own passes through a model are exact and differentiable."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import checkpoint as checkpointing

from avalanche_dgp.runtime.patching import patched, switched

_backends: Any = torch.backends
_PRECISION_FLAGS = {
    "cuda": (_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn),
    "cpu": (_backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn),
}


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in modes:
            if module.training:  # such as a head that Avalanche has added for an evaluation
                module.eval()
        with differentiable(model):
            yield
    finally:
        for module, training in modes:
            module.training = training


def constant_weights(model: nn.Module) -> AbstractContextManager[None]:
    """Even an attack that calls `backward()` then leaves the gradients as they are."""
    return constant(model.parameters())


@contextmanager
def constant(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    try:
        for parameter in trainable:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


@contextmanager
def differentiable(model: object = None) -> Iterator[None]:
    """Lift whatever would hide the model from `autograd.grad` or from a hook."""
    with ExitStack() as modes:
        if torch.is_inference_mode_enabled():
            modes.enter_context(torch.inference_mode(False))
            modes.enter_context(torch.no_grad())
        modes.enter_context(torch.compiler.set_stance("force_eager"))
        modes.enter_context(plain_checkpoints())
        # cuDNN's recurrent layers have no backward pass in eval mode, and no second one at all.
        if isinstance(model, nn.Module) and any(isinstance(m, nn.RNNBase) for m in model.modules()):
            modes.enter_context(switched(torch.backends.cudnn, "enabled", False))
        yield


@contextmanager
def differentiable_attention() -> Iterator[None]:
    """Fused attention kernels have neither a forward-mode nor a second derivative."""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Without autocast, and without TF32 or bfloat16 inside float32 products."""
    with ExitStack() as modes:
        if torch.is_autocast_enabled(device.type):
            modes.enter_context(torch.autocast(device.type, enabled=False))
        for flags in _PRECISION_FLAGS.get(device.type, ()):
            if flags.fp32_precision in ("tf32", "bf16"):
                modes.enter_context(switched(flags, "fp32_precision", "ieee"))
        yield


@contextmanager
def repeatable() -> Iterator[None]:
    """cuDNN's fastest kernels sum in a varying order, so a resumed run would differ."""
    cudnn = torch.backends.cudnn
    with switched(cudnn, "deterministic", True), switched(cudnn, "benchmark", False):
        yield


def plain_checkpoints() -> AbstractContextManager[None]:
    """Run reentrant activation checkpoints as the other kind, which leaves an ordinary graph."""

    def apply(function: Callable[..., Any], keeps_rng: bool, *args: Any) -> Any:
        return checkpointing.checkpoint(
            function, *args, use_reentrant=False, preserve_rng_state=keeps_rng
        )

    return patched(checkpointing, "CheckpointFunction", SimpleNamespace(apply=apply))


@contextmanager
def also_when_recomputed(
    context: Callable[[], AbstractContextManager[Any]],
) -> Iterator[None]:
    """Enter `context` now, and again when a checkpoint repeats part of this forward pass."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        with context():
            yield
        return
    frame = checkpointing._CheckpointFrame

    def frame_in_context(recompute: Callable[..., Any], *rest: Any, **options: Any) -> Any:
        def again(*args: Any, **kwargs: Any) -> Any:
            with context():
                return recompute(*args, **kwargs)

        return frame(again, *rest, **options)

    frames = patched(checkpointing, "_CheckpointFrame", frame_in_context)
    with plain_checkpoints(), frames, context():
        yield
