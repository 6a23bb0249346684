"""Every row of the robust CIFAR-100 table, with the settings that the search chose."""

from common import experiment
from robust_cifar100_search import LADDERS

experiment(
    "robust-cifar100",
    __doc__,
    ["robust-split-cifar100"],
    list(LADDERS),
    seeds=range(3),
    settings={},
)
