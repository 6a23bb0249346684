"""Chooses Space Decoupling's defaults, on validation splits of MNIST and CIFAR-100."""

from common import experiment

# A shared first layer, as in the Space Decoupling table, so that projection has work to do.
SETTINGS = {
    "defense": "none",
    "validation": 0.1,
    "n_tasks": 5,
    "model": "mlp",
    "first_layer": "shared",
    "batch_size": 32,
    "attacks": [],
    "epsilons": [],
    "similarity_samples": 0,
    "options.gpm": {"threshold": 0.99, "threshold_step": 0, "n_samples": 300},
}
GRID = {
    "options.sd.plasticity_threshold": [1.0, 0.99, 0.95],
    "options.sd.plasticity_leak": [0.0, 0.001, 0.01, 0.1, 0.3, 1.0],
}
STABILITY = {"options.sd.stability_threshold": 1.0, "options.sd.stability_leak": 0.0}
# A leak acts at every step, so each task gets thousands of steps.
PER_PRESET = {"permuted-mnist": {"epochs": 2}, "split-cifar100": {"epochs": 10}}
experiment(
    "decoupling-defaults",
    __doc__,
    list(PER_PRESET),
    ["gpm+sd"],
    seeds=[0],
    settings=SETTINGS | STABILITY,
    per_preset=PER_PRESET,
    grid=GRID,
)
