"""The AlexNets of the DGP paper (appendix B.2) and of GPM."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn

from avalanche_dgp.models.cpu_layers import Dropout, Flatten, channels_last
from avalanche_dgp.models.network import Network, feature_count, standardize
from avalanche_dgp.registry import MODELS
from avalanche_dgp.runtime import options

_UNITS = 2048


@MODELS.register("alexnet")
class AlexNet(Network):
    """32, 64 and 128 filters with average pooling, two layers of 2048 units, and no biases.

    `width` gives the first layer that many filters, and scales the other layers with it.
    """

    filters = (32, 64, 128)
    pooling: type[nn.AvgPool2d | nn.MaxPool2d] = nn.AvgPool2d
    batch_norm = False
    running_statistics = True
    dropout = (0.2, 0.2, 0.5, 0.5, 0.5)
    default_first_layer = "fresh"

    def __init__(
        self,
        *,
        input_shape: Sequence[int] = (3, 32, 32),
        n_classes: int = 10,
        width: int | None = None,
        first_layer: str | None = None,
        multi_head: bool = True,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> None:
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        width = self.filters[0] if width is None else options.whole("width", width)
        *filters, units = (size * width // self.filters[0] for size in (*self.filters, _UNITS))
        channels, tracks = (input_shape[0], *filters), self.running_statistics
        for i, kernel in enumerate([4, 3, 2], start=1):
            layers[f"conv{i}"] = nn.Conv2d(channels[i - 1], channels[i], kernel, bias=False)
            if self.batch_norm:
                layers[f"norm{i}"] = nn.BatchNorm2d(channels[i], track_running_stats=tracks)
            layers[f"relu{i}"] = nn.ReLU()
            if rate := self.dropout[i - 1]:
                layers[f"dropout{i}"] = Dropout(rate)
            layers[f"pool{i}"] = self.pooling(2)
        layers["flatten"] = Flatten()
        for i, inputs in enumerate([feature_count(input_shape, *layers.values()), units], start=4):
            layers[f"fc{i}"] = nn.Linear(inputs, units, bias=False)
            if self.batch_norm:
                layers[f"norm{i}"] = nn.BatchNorm1d(units, track_running_stats=tracks)
            layers[f"relu{i}"] = nn.ReLU()
            if rate := self.dropout[i - 1]:
                layers[f"dropout{i}"] = Dropout(rate)
        super().__init__(
            prepare=standardize(mean, std),
            first=layers.pop("conv1"),
            body=nn.Sequential(layers),
            head=nn.Linear(units, n_classes, bias=False),
            first_layer=first_layer or self.default_first_layer,
            multi_head=multi_head,
        )

    def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
        return super().forward_single_task(channels_last(x), task_label)


@MODELS.register("gpm-alexnet")
class GPMAlexNet(AlexNet):
    """64, 128 and 256 filters with BatchNorm and max-pooling, and a shared first layer.

    Dropout acts only after the last BatchNorm. Before one, it would leave running statistics that
    fit no input at test time.
    """

    filters = (64, 128, 256)
    pooling = nn.MaxPool2d
    batch_norm = True
    dropout = (0.0, 0.0, 0.0, 0.0, 0.5)
    default_first_layer = "shared"


@MODELS.register("authors-alexnet")
class AuthorsAlexNet(GPMAlexNet):
    """As in GPM's code: five dropouts, and BatchNorm on each batch's statistics in testing too.

    A prediction therefore depends on the rest of its batch.
    """

    running_statistics = False
    dropout = AlexNet.dropout
