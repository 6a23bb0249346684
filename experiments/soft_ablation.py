"""Soft DGP with one part changed at a time, on the search's validation data."""

from common import experiment
from robust_cifar100_search import TRIAL

methods = ["soft-dgp"]
methods += [
    f"experiments.variants.soft:{name}"
    for name in ("AttackedMoments", "BothSides", "Cut", "StepOnly", "NoPull")
]
settings = TRIAL | {"lr_schedule": "cosine", "later_lr": None}
experiment(
    "soft-ablation", __doc__, ["robust-split-cifar100"], methods, seeds=range(3), settings=settings
)
