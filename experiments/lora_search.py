"""Trials for each row of the LoRA table, on validation data: rates on one task, then memories."""

from typing import Any

from common import experiment

BACKBONE = {"method": "sgd", "model_options.frozen": True, "model_options.lora_rank": None}
_TRIAL = {"validation": 0.1, "attack_settings.pgd.schedule": "last"}
_ONE_TASK = {"n_tasks": 1, "test_samples": 300}
_RATES: list[dict[str, Any]] = [
    *({"method": "sgd", "lr": rate} for rate in (0.0005, 0.0015, 0.004)),
    *({"method": "gpm", "lr": rate} for rate in (0.0002, 0.0005, 0.0015)),
    *(BACKBONE | {"lr": 0.001, "layer_lr.*head": rate} for rate in (0.0005, 0.002, 0.008)),
]

if __name__ == "__main__":
    experiment(
        "lora-search",
        __doc__,
        ["lora-split-cifar100"],
        ["sgd", "gpm", "dgp", "soft-dgp"],
        seeds=[0],
        settings=_TRIAL,
        candidates=[_ONE_TASK | trial for trial in _RATES],
    )
