"""Per-task layers, and the networks of the two papers."""

from avalanche_dgp.models.alexnet import AlexNet, AuthorsAlexNet, GPMAlexNet
from avalanche_dgp.models.backbones import pretrained
from avalanche_dgp.models.convnet import ConvNet
from avalanche_dgp.models.mlp import MLP
from avalanche_dgp.models.per_task import PerTask, SingleTask, per_task_first_layer
from avalanche_dgp.models.resnet import FullResNet18, PreActResNet18, ResNet18
from avalanche_dgp.models.router import TaskRouter

__all__ = [
    "MLP",
    "AlexNet",
    "AuthorsAlexNet",
    "ConvNet",
    "FullResNet18",
    "GPMAlexNet",
    "PerTask",
    "PreActResNet18",
    "ResNet18",
    "SingleTask",
    "TaskRouter",
    "per_task_first_layer",
    "pretrained",
]
