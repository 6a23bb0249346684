"""A LoRA layer of peft as one linear map, W + scaling · up · down."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_dgp.layers.linear_map import LinearMap, linear_maps


@dataclass(frozen=True, eq=False)
class Adapter(LinearMap):
    """`weight` is the base layer's, which changes only by `merge`."""

    down: nn.Parameter
    up: nn.Parameter
    scaling: float

    def rows(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        base = self.module.get_submodule("base_layer")
        return LinearMap.rows(replace(self, module=base), args, kwargs)

    @torch.no_grad()
    def merge(self) -> None:
        change = self.up.flatten(1) @ self.down.flatten(1)
        self.weight.add_(change.view(self.weight.shape), alpha=self.scaling)
        self.up.zero_()

    def widen(self) -> None:
        """Half precision would round most of a merge away, so this layer goes on in float32."""
        if self.weight.element_size() < 4:
            vars(self.module.float())["forward"] = partial(_in_own_precision, self.module)


def adapters_of(model: nn.Module) -> list[Adapter]:
    """Plain LoRA on a frozen layer. The parts of any other kind stay ordinary layers."""
    found = []
    for path, module in _lora_layers(model).items():
        active = [name for name in module.active_adapters if name in module.lora_A]
        if len(active) != 1 or module.lora_variant or module.merged or module.disable_adapters:
            continue
        base, down, up = module.base_layer, module.lora_A[active[0]], module.lora_B[active[0]]
        if _reads_the_same_rows(base, down) and up.bias is None and not base.weight.requires_grad:
            rule, scaling = replace(linear_maps(base)[0].rule, view=None), module.scaling[active[0]]
            parts = down.weight, up.weight, scaling
            found.append(Adapter(path, module, base.weight, None, rule, *parts))
    return found


def without_adapters(model: nn.Module) -> Any:
    """A copy in float32 that computes the same with its base layers alone."""
    plain = copy.deepcopy(model).float()
    for path, module in _lora_layers(plain).items():
        module.merge()
        plain.set_submodule(path, module.base_layer)
    return plain


def save_whole(model: nn.Module) -> None:
    """peft would save the adapters alone, which are empty once they are merged."""
    for module in model.modules():
        if any(kind.__name__ == "PeftModel" for kind in type(module).__mro__):
            vars(module)["save_pretrained"] = partial(_save_merged, module)


def _save_merged(model: Any, folder: Any, **options: Any) -> None:
    from safetensors.torch import save_model

    merged = copy.deepcopy(model).float().merge_and_unload()
    if hasattr(merged, "save_pretrained"):
        return merged.save_pretrained(folder, **options)
    Path(folder).mkdir(parents=True, exist_ok=True)
    save_model(merged, str(Path(folder) / "model.safetensors"))


def _lora_layers(model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules()
    return {path: m for path, m in modules if hasattr(m, "lora_A") and hasattr(m, "base_layer")}


def _reads_the_same_rows(base: Any, down: Any) -> bool:
    if type(base) is not nn.Conv2d:
        return type(base) is nn.Linear
    return (base.groups, base.dilation, base.padding_mode) == (1, down.dilation, down.padding_mode)


def _in_own_precision(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    own = x.to(layer.base_layer.weight.dtype)
    return type(layer).forward(layer, own, *args, **kwargs).to(x.dtype)
