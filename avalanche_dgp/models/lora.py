"""Puts peft's LoRA adapters on a backbone, and checks that they learn and can be merged."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import peft
import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from avalanche_dgp.errors import OptionError
from avalanche_dgp.layers.adapters import without_adapters
from avalanche_dgp.models.features import FAILURES, Features
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.randomness import private_randomness

_KEYS_AND_VALUES = {"key", "value", "k_proj", "v_proj", "qkv"}


def add_adapters(body: Features, x: Tensor, rank: int, targets: Sequence[str] | None) -> None:
    if not (usual := _usual_targets(body.network)):
        raise OptionError("Adapters need linear layers or convolutions. Remove lora_rank.")
    chosen = list(options.patterns("lora_targets", targets or usual))
    names = [name for name, _ in body.network.named_modules()]
    for target in chosen:  # peft would pass over one that fits nothing
        if not any(f".{name}".endswith(f".{target}") for name in names):
            raise OptionError(f"lora_targets must name layers such as {usual[0]}, not {target!r}.")
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=chosen)
    try:
        peft.inject_adapter_in_model(config, body.network)
    except ValueError as error:
        raise OptionError(f"lora_targets must name layers such as {usual[0]}: {error}") from None
    layers = {n: m for n, m in body.eval().network.named_modules() if isinstance(m, lora.LoraLayer)}
    with private_randomness("adapters"):
        _make_them_act(body, x, layers)
        _require_exact_merge(body, x, layers)
        fused = [layer for name, layer in layers.items() if name.endswith("qkv") and not targets]
        for layer in _with_queries_first(body, x, fused):
            layer.lora_B["default"].register_forward_hook(_hold_queries)


def _usual_targets(network: nn.Module) -> list[str]:
    modules = dict(network.named_modules())
    linear = [name for name, module in modules.items() if type(module) is nn.Linear]
    attention = [name for name in linear if name.rpartition(".")[2] in _KEYS_AND_VALUES]
    convolutions = [n for n, m in modules.items() if type(m) is nn.Conv2d and m.groups == 1]
    return attention or linear or convolutions


def _make_them_act(body: Features, x: Tensor, layers: dict[str, Any]) -> None:
    for name in _without_gradient(body, x, layers):
        if type(layers[name]) is lora.Linear:
            layers[name].__class__ = _CalledByItsWeight
    if idle := _without_gradient(body, x, layers):
        raise OptionError(
            f"The adapter on {idle[0]} would never learn, since the model does not call that "
            "layer. Name other layers in lora_targets."
        )


@torch.enable_grad()
def _without_gradient(body: Features, x: Tensor, layers: dict[str, Any]) -> list[str]:
    own = {name: [p for p in m.parameters() if p.requires_grad][-1] for name, m in layers.items()}
    try:
        found = torch.autograd.grad(body(x).sum(), [*own.values()], allow_unused=True)
    except FAILURES:
        return [*layers]
    return [name for name, gradient in zip(own, found, strict=True) if gradient is None]


@torch.no_grad()
def _require_exact_merge(body: Features, x: Tensor, layers: dict[str, Any]) -> None:
    ups = [p for layer in layers.values() for p in layer.lora_B.parameters()]
    for up in ups:
        up.normal_(std=0.01)
    try:
        expected, merged = body(x), without_adapters(body)(x)
        is_exact = (merged - expected).norm() <= 1e-3 * expected.norm()
    except (*FAILURES, NotImplementedError):
        is_exact = False
    if not is_exact:
        raise OptionError(
            "Merging these adapters would change the model's output. Name only plain linear "
            "layers and convolutions in lora_targets."
        )
    for up in ups:
        up.zero_()


@torch.enable_grad()
def _with_queries_first(body: Features, x: Tensor, fused: list[Any]) -> list[Any]:
    """Once the middle third is zero, a first third of queries can have no effect."""
    outputs: dict[nn.Module, Tensor] = {}

    def without_keys(layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        outputs[layer], width = output, output.shape[-1]
        return output * (torch.arange(width) * 3 // width != 1)

    if not fused:
        return []
    with ExitStack() as hooks:
        for layer in fused:
            hooks.enter_context(layer.register_forward_hook(without_keys))
        features = body(x)
    gradients = torch.autograd.grad(features, [*outputs.values()], torch.randn_like(features))
    thirds = [gradient.tensor_split(3, -1) for gradient in gradients]
    return [m for m, (q, _, v) in zip(outputs, thirds, strict=True) if q.norm() < 1e-4 * v.norm()]


def _hold_queries(up: Any, args: tuple[Tensor], output: Tensor) -> Tensor:
    queries, others = up.weight.tensor_split([len(up.weight) // 3])
    return F.linear(args[0], torch.cat([queries.detach(), others]))


class _CalledByItsWeight(lora.Linear):
    """For a model that computes `F.linear(x, layer.weight, bias)` and never calls the layer."""

    @property
    def weight(self) -> Any:
        return _Weight(self)


@dataclass
class _Weight:
    layer: Any

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear:
            return NotImplemented
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
        layer, bias = given["weight"].layer, given.get("bias")
        output = layer(given["input"])
        output = output if layer.bias is None else output - layer.bias
        return output if bias is None else output + bias
