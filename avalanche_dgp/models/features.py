"""A library's classifier without its last layer. Each step is checked by running the network."""

import inspect
from typing import Any, Self

import torch
from torch import Tensor, nn

from avalanche_dgp.errors import OptionError
from avalanche_dgp.layers.tracing import called_modules

_ANY_SIZE = "interpolate_pos_encoding"
# How networks turn down an input, or a change to their layers.
FAILURES = (RuntimeError, ValueError, AssertionError, TypeError, AttributeError)


class Features(nn.Module):
    """Until `remove_head` it gives the network's logits.

    Attributes:
        holds_statistics: keep running statistics still, as the weights are.
    """

    width: int
    holds_statistics = False

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        _allow_any_size(network)

    def forward(self, x: Tensor) -> Tensor:
        output = self.network(x)
        return getattr(output, "logits", output)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules() if self.holds_statistics else ():
            if getattr(module, "running_mean", None) is not None:
                module.eval()
        return self

    @torch.no_grad()
    def failure_on(self, x: Tensor) -> str | None:
        try:
            self(x)
        except FAILURES as error:
            return str(error).partition("\n")[0] or type(error).__name__
        return None

    @torch.no_grad()
    def remove_head(self, x: Tensor) -> None:
        """A distilled network has two heads, and takes their mean."""
        with called_modules(self.network) as called:
            self(x)
        linear = {name: m for name, m in called.items() if isinstance(m, nn.Linear)}
        for heads in ([*linear][-1:], [*linear][-2:]) if linear else ():
            probe = nn.Linear(linear[heads[-1]].in_features, linear[heads[-1]].out_features)
            try:
                logits, features = (self._with(heads, m, x) for m in (probe, nn.Identity()))
            except FAILURES:
                continue
            fits = features.shape == (len(x), probe.in_features)
            if fits and probe(features).allclose(logits, atol=1e-4 * float(logits.abs().max())):
                self.width = probe.in_features
                return
        raise OptionError("The model's logits do not come from an nn.Linear. Take another model.")

    def _with(self, heads: list[str], module: nn.Module, x: Tensor) -> Tensor:
        for name in heads:
            self.network.set_submodule(name, module)
        return self(x)


def _allow_any_size(module: nn.Module) -> None:
    """Hugging Face's transformers resize their position embeddings only on request."""
    if _ANY_SIZE in inspect.signature(module.forward).parameters:
        module.register_forward_pre_hook(_request_any_size, with_kwargs=True)
    else:
        for child in module.children():
            _allow_any_size(child)


def _request_any_size(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    return args, kwargs | {_ANY_SIZE: True}
