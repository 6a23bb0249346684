"""A model cut in two at the input of one of its modules."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from avalanche_dgp.errors import IncompatibleError
from avalanche_dgp.layers.tracing import called_modules
from avalanche_dgp.runtime.options import choice

Forward = Callable[[Tensor], Tensor]


class _ArrivedError(Exception):
    pass


@torch.no_grad()
def input_of(module: nn.Module, forward: Forward, x: Tensor) -> Tensor:
    """What the module gets when it is first called. The rest of the model does not run."""

    def stop(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        raise _ArrivedError(args[0])

    try:
        with module.register_forward_pre_hook(stop):
            forward(x.clone())
    except _ArrivedError as arrival:
        return arrival.args[0]
    raise IncompatibleError(f"The model does not call its {type(module).__name__} on this input.")


def is_scaled_input(module: nn.Module, forward: Forward, x: Tensor) -> bool:
    """Whether the module gets the model's input, at most shifted and scaled value by value."""
    probes = x, torch.zeros_like(x), torch.ones_like(x)
    seen, zero, one = (input_of(module, forward, probe).flatten() for probe in probes)
    return len(seen) == x.numel() and seen.allclose(zero.lerp(one, x.flatten()), atol=1e-4)


class Cut:
    def __init__(self, model: nn.Module, name: str) -> None:
        modules = dict(model.named_modules())
        self._model, self._name = model, choice("layer", name, [*modules][1:])
        self._module = modules[name]

    @torch.no_grad()
    def features(self, forward: Forward, x: Tensor) -> Tensor:
        seen: list[Tensor] = []
        with self._module.register_forward_pre_hook(lambda _, args: seen.append(args[0].clone())):
            forward(x)
        if len(seen) != 1:
            raise self._refusal(f"runs {len(seen)} times in a forward pass")
        return seen[0]

    def output_for(self, features: Tensor, forward: Forward, one_input: Tensor) -> Tensor:
        """The part below the cut runs on `one_input`, and its result is thrown away."""

        def swap(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return features.to(args[0], copy=True), *args[1:]

        with self._module.register_forward_pre_hook(swap):
            return forward(one_input)

    @torch.no_grad()
    def below(self, forward: Forward, x: Tensor) -> dict[str, nn.Module]:
        """The modules that the features depend on. Nothing may go round the cut."""
        with called_modules(self._model) as called:
            features = self.features(forward, x)
        usual, alone = forward(x), self.output_for(features, forward, torch.zeros_like(x[:1]))
        if usual.shape != alone.shape or not usual.allclose(alone, rtol=1e-3, atol=1e-4):
            raise self._refusal("has a path round it, such as a skip connection")
        earlier = [*called][: [*called].index(self._name)]
        return {n: called[n] for n in earlier if self._module not in called[n].modules()}

    def _refusal(self, fault: str) -> IncompatibleError:
        return IncompatibleError(
            f"The model cannot be cut at {self._name!r}, which {fault}. Name a whole block, or "
            "the head."
        )
