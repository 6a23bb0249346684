"""DINOv2 with adapters on CIFAR-100 without task labels: soft DGP and its rivals."""

from typing import Any

from common import experiment

_OWN = "experiments.variants.pretrained:"
_ROWS: list[dict[str, Any]] = [
    {"method": "soft-dgp", "attacks": ["pgd", "sieve"]},
    *({"method": f"{_OWN}{name}+closed-head"} for name in ("FrozenBackbone", "FirstTaskOnly")),
    {"method": f"{_OWN}RanPAC", "defense": "none"},
    *({"method": method} for method in (f"{_OWN}HardenedRanPAC", "sgd", "gpm")),
    {"method": "joint", "loss_classes": "seen"},
]
experiment(
    "lora",
    __doc__,
    ["lora-class-cifar100"],
    [row["method"] for row in _ROWS],
    seeds=range(3),
    settings={},
    candidates=_ROWS,
)
