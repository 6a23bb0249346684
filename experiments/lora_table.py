"""DINOv2 with adapters on CIFAR-100 without task labels: soft DGP and its rivals."""

from typing import Any

from common import experiment

_OWN = "experiments.variants.pretrained:"
_HARDENED = ["FrozenBackbone+closed-head", "FirstTaskOnly+closed-head", "HardenedRanPAC", "RanPAC"]
_SHORT_WARMUP = {"options.adversarial.warmup": 0.1}
_ROWS: list[dict[str, Any]] = [
    {"method": "soft-dgp", "attacks": ["pgd", "sieve"]},
    *({"method": _OWN + name, **_SHORT_WARMUP} for name in _HARDENED),
    {"method": _OWN + _HARDENED[1], **_SHORT_WARMUP, "options.closed-head.hold": 0},
    {"method": f"{_OWN}RanPAC", "defense": "none"},
    *({"method": method} for method in ("sgd", "gpm", "joint")),
]
experiment(
    "lora",
    __doc__,
    ["lora-class-cifar100"],
    [*dict.fromkeys(row["method"] for row in _ROWS)],
    seeds=range(3),
    settings={},
    candidates=_ROWS,
)
