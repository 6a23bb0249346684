"""Trials for the LoRA table, on validation data: the first task's rates, then the later ones."""

from typing import Any

from common import experiment

BACKBONE: dict[str, Any] = {"method": "sgd", "lr": 0.001, "later_lr": None}
BACKBONE |= {"model_options.frozen": True, "model_options.lora_rank": None}
STIFFNESS = "options.soft-dgp.stiffness"
_ONE_TASK = {"n_tasks": 1, "test_samples": 300, "later_lr": None}
_THREE_TASKS = {"n_tasks": 3, "test_samples": 200}
_METHODS = ["sgd", "gpm", "soft-dgp"]
_TRIALS: list[dict[str, Any]] = [
    *(_ONE_TASK | BACKBONE | {"layer_lr.*head": rate} for rate in (0.0005, 0.002, 0.008)),
    *(_ONE_TASK | {"method": m, "lr": rate} for m in _METHODS[:2] for rate in (0.002, 0.004)),
    *(_THREE_TASKS | {"later_lr": rate} for rate in (0.0003, 0.001)),
    *(_THREE_TASKS | {"method": "soft-dgp", STIFFNESS: value} for value in (10, 150)),
]

if __name__ == "__main__":
    experiment(
        "lora-search",
        __doc__,
        ["lora-split-cifar100"],
        _METHODS,
        seeds=[0],
        settings={"validation": 0.1, "attack_settings.pgd.schedule": "last"},
        candidates=_TRIALS,
    )
