"""Finds which parts of a model a task really uses, and how."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_dgp.layers.linear_map import LinearMap
from avalanche_dgp.runtime.randomness import private_randomness


@contextmanager
def called_modules(model: nn.Module) -> Iterator[dict[str, nn.Module]]:
    """Yields a dict that fills with the modules that run, in the order of their first call."""
    called: dict[str, nn.Module] = {}

    def note(name: str, module: nn.Module, args: Any) -> None:
        called.setdefault(name, module)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):  # takes no hooks
                called[name] = module
            else:
                hooks.enter_context(module.register_forward_pre_hook(partial(note, name)))
        yield called


def used_outside_layers(
    layers: Sequence[LinearMap], forward: Callable[[Tensor], Any], x: Tensor
) -> set[Tensor]:
    """The parameters that reach the output other than through a call of their own layer.

    Hooks cannot see the input of a tied weight, or of `F.linear(x, layer.weight)`.
    """

    def run() -> Any:
        return forward(x.clone())

    found, usual = _left_in_graph(layers, run), _outputs(run)
    if _agree(_outputs(run), usual):  # a model that never repeats itself can tell us no more
        rest = [layer for layer in layers if not found & {*layer.parameters}]
        found |= {p for layer in _felt_outside(rest, run, usual) for p in layer.parameters}
    return found


@contextmanager
def hidden_layers(layers: Sequence[LinearMap]) -> Iterator[set[LinearMap]]:
    """Yields a set that fills with the layers that run inside a custom autograd Function."""
    hidden: set[LinearMap] = set()

    def note(layer: LinearMap, *hook_args: Any) -> None:
        if not torch._C._is_fwd_grad_enabled():
            hidden.add(layer)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.module.register_forward_pre_hook(partial(note, layer)))
        yield hidden


def _felt_outside(
    layers: Sequence[LinearMap], run: Callable[[], Any], usual: list[Tensor]
) -> list[LinearMap]:
    """Finds what the graph misses, such as a detached weight: it is wrong between its calls."""
    true: dict[Tensor, Tensor] = {p: p.data for layer in layers for p in layer.parameters}
    # One wrong value serves all of a kind, such as the first layers of many tasks. Its odd
    # offset keeps it apart from weights that start at 0 or 1.
    kinds = {p: (p.shape, p.stride(), p.dtype, p.device) for p in true}
    wrong = {kind: 0.73 - 2 * true[p] for kind, p in {k: p for p, k in kinds.items()}.items()}

    def switch(parameter: Tensor, is_inside: bool) -> None:
        parameter.data = true[parameter] if is_inside else wrong[kinds[parameter]]

    with _switched_per_call(layers, switch, finally_inside=True):
        if _agree(_outputs(run), usual):
            return []
    if len(layers) <= 1:
        return list(layers)
    halves = layers[: len(layers) // 2], layers[len(layers) // 2 :]
    return [layer for half in halves for layer in _felt_outside(half, run, usual)]


def _agree(outputs: list[Tensor], others: list[Tensor]) -> bool:
    pairs = zip(outputs, others, strict=False)
    return all(a.shape == b.shape and a.allclose(b, 1e-3, 1e-5, equal_nan=True) for a, b in pairs)


@torch.no_grad()
def _outputs(run: Callable[[], Any]) -> list[Tensor]:
    with private_randomness("trace"):
        return [output.clone() for output in tensors_in(run())]


@contextmanager
def _switched_per_call(
    layers: Sequence[LinearMap], switch: Callable[[Tensor, bool], object], *, finally_inside: bool
) -> Iterator[None]:
    """Tells `switch` for each parameter whether its layer is running."""

    def tell(layer: LinearMap, is_inside: bool, *hook_args: Any) -> None:
        for parameter in layer.parameters:
            switch(parameter, is_inside)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.callback(tell, layer, finally_inside)
            tell(layer, False)
            hooks.enter_context(layer.module.register_forward_pre_hook(partial(tell, layer, True)))
            hooks.enter_context(layer.module.register_forward_hook(partial(tell, layer, False)))
        yield


def _left_in_graph(layers: Sequence[LinearMap], run: Callable[[], Any]) -> set[Tensor]:
    """Each layer runs without a gradient, so whatever is in the graph got there another way."""
    switch = _switched_per_call(
        layers, lambda p, is_inside: p.requires_grad_(not is_inside), finally_inside=False
    )
    with switch, torch.enable_grad():
        pending = [output.grad_fn for output in tensors_in(run())]
    leaves, visited = set(), set()
    while pending:
        node = pending.pop()
        if node is not None and node not in visited:
            visited.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
            if hasattr(node, "variable"):
                leaves.add(node.variable)
    return leaves


def tensors_in(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, Mapping | list | tuple):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from tensors_in(item)
