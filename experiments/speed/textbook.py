"""GPM as it is usually written: a dense projector per layer, and a NumPy SVD of stacked rows."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from avalanche.core import SupervisedPlugin
from torch import Tensor, nn


class DenseProjection(SupervisedPlugin):
    """Projects the gradient only. Under Adam that leaks, so it does less work than ours must."""

    def __init__(self, bases: dict[str, Tensor]) -> None:
        super().__init__()
        self.projectors = {name: (basis @ basis.T).float() for name, basis in bases.items()}

    def before_update(self, strategy: Any, **kwargs: Any) -> None:
        for name, projector in self.projectors.items():
            gradient = strategy.model.get_submodule(name).weight.grad.flatten(1)
            gradient -= gradient @ projector


def update_memory(
    model: nn.Module, x: Tensor, task: int, bases: dict[str, np.ndarray], threshold: float
) -> dict[str, Tensor]:
    """Extend `bases` in place, and return the dense projectors."""
    inputs: dict[str, Tensor] = {}

    def keep(name: str, layer: nn.Module, args: tuple[Tensor]) -> None:
        inputs[name] = args[0]

    hooks = [model.get_submodule(n).register_forward_pre_hook(partial(keep, n)) for n in bases]
    with torch.no_grad():
        model.eval()(x, task)
    for hook in hooks:
        hook.remove()
    for name, seen in inputs.items():
        if isinstance(layer := model.get_submodule(name), nn.Conv2d):
            seen = F.unfold(seen, layer.kernel_size, padding=layer.padding, stride=layer.stride)
            seen = seen.transpose(1, 2).flatten(0, 1)
        rows, basis = seen.numpy(), bases[name]
        total = float(np.square(rows).sum())
        _, values, vectors = np.linalg.svd(rows - rows @ basis @ basis.T, full_matrices=False)
        energy = np.square(values)
        held = total - energy.sum() + energy.cumsum() - energy
        bases[name] = np.hstack([basis, vectors[held < threshold * total].T])
    return {name: torch.from_numpy(basis @ basis.T) for name, basis in bases.items()}
