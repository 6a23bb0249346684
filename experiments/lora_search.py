"""Trials for the LoRA presets, on validation data: the first task's rates, then the later ones."""

from typing import Any

from common import experiment

_STIFFNESS = "options.soft-dgp.stiffness"
_ONE_TASK = {"n_tasks": 1, "test_samples": 300, "later_lr": None}
_THREE_TASKS = {"n_tasks": 3, "test_samples": 200}
_NO_LABELS = {"method": "soft-dgp", "scenario": "class", "n_tasks": 5, "test_samples": 200}
_METHODS = ["sgd", "gpm", "soft-dgp"]
_TRIALS: list[dict[str, Any]] = [
    *(_ONE_TASK | {"method": m, "lr": rate} for m in _METHODS[:2] for rate in (0.002, 0.004)),
    *(_THREE_TASKS | {"later_lr": rate} for rate in (0.0003, 0.001)),
    *(_THREE_TASKS | {"method": "soft-dgp", _STIFFNESS: value} for value in (10, 150)),
    *(
        _NO_LABELS | {"options.adversarial.warmup": warmup, "later_lr": rate, _STIFFNESS: value}
        for warmup, rate, value in [
            (0.5, 0.001, 150),
            (0.1, 0.004, 150),
            (0.1, 0.0015, 50),
            (0.1, 0.003, 30),
        ]
    ),
]

experiment(
    "lora-search",
    __doc__,
    ["lora-split-cifar100"],
    _METHODS,
    seeds=[0],
    settings={"validation": 0.1, "attack_settings.pgd.schedule": "last"},
    candidates=_TRIALS,
)
