"""The ResNet18 of the DGP paper (appendix B.2), and those of the Space Decoupling table."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import resnet18

from avalanche_dgp.errors import OptionError
from avalanche_dgp.models.cpu_layers import Flatten, channels_last
from avalanche_dgp.models.network import Network, feature_count, standardize
from avalanche_dgp.registry import MODELS
from avalanche_dgp.runtime import options


def _convolution(inputs: int, outputs: int, stride: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)


class _BasicModule(nn.Module):
    """Four convolutional blocks, the first with stride 2, and one skip connection around them.

    The paper counts 17 convolutions, all 3 × 3, which leaves none for the skip. So it has no
    weights: it takes every second pixel and fills the new channels with zeros.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for i in range(1, 5):
            layers[f"conv{i}"] = _convolution(
                *((inputs, outputs, 2) if i == 1 else (outputs, outputs, 1))
            )
            layers[f"norm{i}"] = nn.BatchNorm2d(outputs)
            if i < 4:
                layers[f"relu{i}"] = nn.ReLU()
        self.blocks = nn.Sequential(layers)
        self.new_channels = outputs - inputs

    def forward(self, x: Tensor) -> Tensor:
        skip = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.new_channels))
        return F.relu(self.blocks(x) + skip)


@MODELS.register("resnet18")
class ResNet18(Network):
    """17 convolutions of 40 to 320 filters, with a first layer and a head per task."""

    def __init__(
        self,
        *,
        input_shape: Sequence[int] = (3, 84, 84),
        n_classes: int = 5,
        first_layer: str = "fresh",
        multi_head: bool = True,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> None:
        first = _convolution(input_shape[0], 40, 2)
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            norm=nn.BatchNorm2d(40), relu=nn.ReLU(), pool=nn.AvgPool2d(2)
        )
        for i, (inputs, outputs) in enumerate(pairwise([40, 40, 80, 160, 320]), start=1):
            layers[f"module{i}"] = _BasicModule(inputs, outputs)
        # Rounding up lets 32 × 32 images through, which are one pixel wide by now.
        layers.update(final_pool=nn.AvgPool2d(2, ceil_mode=True), flatten=Flatten())
        body = nn.Sequential(layers)
        super().__init__(
            prepare=standardize(mean, std),
            first=first,
            body=body,
            head=nn.Linear(feature_count(input_shape, first, body), n_classes, bias=False),
            first_layer=first_layer,
            multi_head=multi_head,
        )


class _PreActivationBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.norm1, self.conv1 = nn.BatchNorm2d(inputs), _convolution(inputs, outputs, stride)
        self.norm2, self.conv2 = nn.BatchNorm2d(outputs), _convolution(outputs, outputs, 1)
        self.skip = nn.Conv2d(inputs, outputs, 1, bias=False) if stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm1(x)  # Adam-NSCL's skip starts after the normalisation, unlike He et al.'s
        active = F.relu(x)
        # Sliced, since PyTorch's AVX2 kernel for a strided 1 × 1 crashes on under eight channels.
        skip = x if self.skip is None else self.skip(active[..., ::2, ::2])
        return self.conv2(F.relu(self.norm2(self.conv1(active)))) + skip


@MODELS.register("preact-resnet18")
class PreActResNet18(Network):
    """Adam-NSCL's pre-activation ResNet-18, with `width` to 8 × `width` filters."""

    pre_activation = True

    def __init__(
        self,
        *,
        input_shape: Sequence[int] = (3, 32, 32),
        n_classes: int = 10,
        width: int = 64,
        first_layer: str = "shared",
        multi_head: bool = True,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> None:
        stages = _pre_activation_stages if self.pre_activation else _torchvision_stages
        body = nn.Sequential(stages(options.whole("width", width)) | {"flatten": nn.Flatten()})
        stride = 1 if self.pre_activation or input_shape[-1] <= 32 else 2
        super().__init__(
            prepare=standardize(mean, std),
            first=_convolution(input_shape[0], width, stride),
            body=body,
            head=nn.Linear(8 * width, n_classes),
            first_layer=first_layer,
            multi_head=multi_head,
        )

    def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
        x = channels_last(x) if self.pre_activation else x
        return super().forward_single_task(x, task_label)


@MODELS.register("full-resnet18")
class FullResNet18(PreActResNet18):
    """The same with torchvision's blocks, which have a fixed width."""

    pre_activation = False


def _pre_activation_stages(width: int) -> OrderedDict[str, nn.Module]:
    widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        (f"block{i}", _PreActivationBlock(*pair)) for i, pair in enumerate(pairwise(widths), 1)
    )
    layers.update(norm=nn.BatchNorm2d(widths[-1]), relu=nn.ReLU(), pool=nn.AdaptiveAvgPool2d(1))
    return layers


def _torchvision_stages(width: int) -> OrderedDict[str, nn.Module]:
    if width != 64:
        raise OptionError("This network has a width of 64. PreActResNet18 takes any.")
    stages = resnet18().named_children()
    return OrderedDict(stage for stage in stages if stage[0] not in ("conv1", "maxpool", "fc"))
