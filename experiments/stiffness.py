"""Soft DGP's default stiffness beside a quarter of it and four times it, on validation data."""

from typing import Any

from common import experiment

_SHORTENED: dict[str, tuple[float, dict[str, Any]]] = {
    "robust-permuted-mnist": (2000, {"n_tasks": 5, "epochs": 1, "test_samples": 2000}),
    "robust-split-cifar100": (2000, {"n_tasks": 4, "lr_schedule": "cosine", "later_lr": None}),
    "lora-split-cifar100": (150, {"n_tasks": 3, "test_samples": 300}),
}
_TRIAL = {"validation": 0.1, "attacks": ["pgd"], "attack_settings.pgd.schedule": "last"}
_TRIAL |= {"epsilons": [], "similarity_samples": 0}

experiment(
    "stiffness",
    __doc__,
    list(_SHORTENED),
    ["soft-dgp"],
    seeds=[0],
    settings=_TRIAL,
    per_preset={preset: changes for preset, (_, changes) in _SHORTENED.items()},
    candidates=[
        {"preset": preset, "options.soft-dgp.stiffness": default * factor}
        for preset, (default, _) in _SHORTENED.items()
        for factor in (0.25, 1, 4)
    ],
)
