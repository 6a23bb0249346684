"""Any classifier of timm or torchvision, by its name."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torchvision
from torch import Tensor, nn

from avalanche_dgp.errors import OptionError
from avalanche_dgp.models import preparation
from avalanche_dgp.registry import MODELS
from avalanche_dgp.runtime.options import suggestion


@MODELS.register("timm/NAME")
def timm_model(
    name: str,
    *,
    input_shape: Sequence[int],
    n_classes: int,
    mean: Sequence[float],
    std: Sequence[float],
    pretrained: bool = False,
    image_size: int | None = None,
    **options: Any,
) -> nn.Module:
    try:
        import timm
    except ImportError:
        raise OptionError('This model needs timm. Install it with pip install ".[timm]".') from None
    _require_known(name.partition(".")[0], timm.list_models(), "timm")
    settings = timm.models.get_pretrained_cfg(name)
    if settings is not None and settings.fixed_input_size and (image_size or input_shape):
        options.setdefault("img_size", image_size or tuple(input_shape[1:]))
    network = timm.create_model(name, pretrained=pretrained, num_classes=n_classes, **options)
    if not pretrained:
        return on_pixels(network, preparation.plain(mean, std, image_size))
    steps = timm.data.resolve_model_data_config(network)
    processor, cubic = timm.data.create_transform(**steps), steps["interpolation"] == "bicubic"
    return on_pixels(network, preparation.like(processor, image_size, cubic))


@MODELS.register("torchvision/NAME")
def torchvision_model(
    name: str,
    *,
    input_shape: Sequence[int],
    n_classes: int,
    mean: Sequence[float],
    std: Sequence[float],
    pretrained: bool = False,
    image_size: int | None = None,
    **options: Any,
) -> nn.Module:
    _require_known(name, torchvision.models.list_models(torchvision.models), "torchvision")
    weights = torchvision.models.get_model_weights(name).DEFAULT
    processor = weights.transforms()
    if name.startswith("vit_"):
        options.setdefault("image_size", image_size or (input_shape or processor.crop_size)[-1])
    if name in ("googlenet", "inception_v3"):
        options = {
            "aux_logits": False,
            "init_weights": True,
            "transform_input": pretrained,
        } | options
    network = torchvision.models.get_model(name, num_classes=n_classes, **options)
    if not pretrained:
        return on_pixels(network, preparation.plain(mean, std, image_size))
    _load_all_but_the_head(network, weights.get_state_dict(check_hash=True), name)
    cubic = processor.interpolation.value == "bicubic"
    return on_pixels(network, preparation.like(processor, image_size, cubic))


def on_pixels(network: nn.Module, prepare: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(prepare=prepare, network=network))


def _load_all_but_the_head(network: nn.Module, stored: dict[str, Tensor], name: str) -> None:
    own = network.state_dict()
    head = [*own][-1].rpartition(".")[0]
    body = {key: value for key, value in own.items() if not key.startswith(f"{head}.")}
    unfit = [
        k
        for k, v in body.items()
        if v.is_floating_point() and stored.get(k, v[None]).shape != v.shape
    ]
    if unfit:
        raise OptionError(
            f"The pretrained {name} has no fitting {unfit[0]}. Set model_options.image_size to the "
            f"size that it was trained at, or take timm's version."
        )
    network.load_state_dict({key: stored[key] for key in body if key in stored}, strict=False)


def _require_known(name: str, known: Sequence[str], library: str) -> None:
    if name not in known:
        raise OptionError(
            f"{library} has no classifier {name!r}.{suggestion(name, known)} "
            "Its list_models() gives their names."
        )
