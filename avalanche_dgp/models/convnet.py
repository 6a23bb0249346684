"""A small convolutional network, which adversarial training on a CPU can afford."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from avalanche_dgp.models.cpu_layers import Flatten, channels_last
from avalanche_dgp.models.network import Network, standardize
from avalanche_dgp.models.per_task import PerTask
from avalanche_dgp.registry import MODELS

_HALVINGS = 3


@MODELS.register("convnet")
class ConvNet(Network):
    """Convolutions with BatchNorm, of which the first three halve the image.

    Where tasks have a first layer of their own, they have their own BatchNorm too.
    """

    def __init__(
        self,
        *,
        input_shape: Sequence[int] = (3, 32, 32),
        n_classes: int = 10,
        filters: Sequence[int] = (32, 64, 128, 128),
        first_layer: str = "copy",
        multi_head: bool = True,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> None:
        layers: OrderedDict[str, nn.Module] = OrderedDict(relu1=nn.ReLU())
        for i, (inputs, outputs) in enumerate(pairwise(filters), start=2):
            stride, norm = 2 if i <= _HALVINGS else 1, nn.BatchNorm2d(outputs)
            layers[f"conv{i}"] = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
            layers[f"norm{i}"] = norm if first_layer == "shared" else PerTask(norm, init="copy")
            layers[f"relu{i}"] = nn.ReLU()
        layers.update(pool=nn.AdaptiveAvgPool2d(2), flatten=Flatten())
        super().__init__(
            prepare=standardize(mean, std),
            first=nn.Conv2d(input_shape[0], filters[0], 4, stride=2, padding=1),
            body=nn.Sequential(layers),
            head=nn.Linear(4 * filters[-1], n_classes),
            first_layer=first_layer,
            multi_head=multi_head,
        )

    def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
        x = channels_last(self.prepare(x))
        for layer in (self.first, *self.body.children(), self.head):
            x = layer(x, task_label) if isinstance(layer, PerTask) else layer(x)
        return x
