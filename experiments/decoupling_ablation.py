"""The Space Decoupling slides' ablation on 20-split CIFAR-100. The report draws Ω too."""

from common import experiment

SETTINGS = {"benchmark": "split-cifar100-20", "n_tasks": 20, "classes_per_task": 5}
SETTINGS["options.gpm.threshold_step"] = 0.0015  # so that α1 ends where it does after ten tasks
experiment(
    "decoupling-ablation",
    __doc__,
    ["authors-gpm-cifar100"],
    ["gpm+sd", "trgp+sd"],
    settings=SETTINGS,
    # With both halves off, Space Decoupling is its base.
    grid={f"options.sd.separate_{half}": [False, True] for half in ("truncation", "projection")},
)
