"""DINOv2 with adapters on Split CIFAR-100, with task labels and without."""

from typing import Any

from common import experiment
from lora_search import BACKBONE, STIFFNESS

METHODS = ["sgd", "gpm", "dgp", "soft-dgp"]
# Without task labels, a task's figure also falls as classes are added, so BWT is not forgetting.
_CLASS = {"scenario": "class", "attack_settings.pgd.schedule": "last"}
_BACKBONE = BACKBONE | {"layer_lr.*head": 0.008, "attack_settings.pgd.schedule": "last"}
_ROWS: list[dict[str, Any]] = [
    *({"method": method} for method in METHODS),
    *({"method": m, "attack_settings.pgd.schedule": "last"} for m in ("frozen", "separate")),
    *({"method": method} | _CLASS for method in ("sgd", "gpm")),
    *({"method": "soft-dgp", STIFFNESS: 150} | own for own in ({}, _CLASS)),
    _BACKBONE,
    _BACKBONE | _CLASS,
]
experiment(
    "lora",
    __doc__,
    ["lora-split-cifar100"],
    [*METHODS, "frozen", "separate"],
    seeds=[0],
    settings={},
    candidates=_ROWS,
)
