"""What averaged weights add to our method and its nearest rival, on validation data."""

from common import experiment
from robust_cifar100_search import TRIAL

AVERAGED = "experiments.variants.averaging:Averaged"
candidates = [
    {"method": "soft-dgp+hold"},
    {"method": "lwf"},
    {"method": f"{AVERAGED}+soft-dgp+hold", "lr_schedule": "constant", "later_lr": 0.005},
    {"method": f"{AVERAGED}+lwf", "lr_schedule": "constant"},
    {"method": "experiments.variants.soft:BothSides+hold", "later_lr": 0.008},
]
experiment(
    "averaged-weights",
    __doc__,
    ["robust-split-cifar100"],
    [candidate["method"] for candidate in candidates],
    seeds=range(3),
    settings=TRIAL | {"n_tasks": 10},
    candidates=candidates,
)
