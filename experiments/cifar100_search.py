"""Chooses how to train Split CIFAR-100 in 10 epochs a task, on a validation split."""

from common import experiment

SETTINGS = {
    "validation": 0.1,
    "n_tasks": 1,
    "epochs": 10,
    "lr_schedule": "cosine",
    "attacks": ["pgd"],
    "attack_settings.pgd": {"eps": 2 / 255, "step_size": 0.5 / 255},
    "epsilons": [],
    "similarity_samples": 0,
}
MOMENTUM = {"batch_size": 64, "momentum": 0.9}
ADAM = {"optimizer": "adam", "batch_size": 128, "lr": 0.002}
UNDEFENDED = {"defense": "none"}
ADVERSARIAL = {"defense": "adversarial", "options.adversarial": {"eps": 2 / 255, "steps": 1}}
CANDIDATES = [
    MOMENTUM | {"lr": 0.03, "options.igr.weight": 0.02},
    MOMENTUM | {"lr": 0.03} | ADVERSARIAL,
    MOMENTUM | {"lr": 0.1, "n_tasks": 2} | UNDEFENDED,
    MOMENTUM | {"lr": 0.1, "n_tasks": 2, "first_layer": "copy"} | UNDEFENDED,
    ADAM | {"batch_size": 64, "lr": 0.001} | UNDEFENDED,
    ADAM | UNDEFENDED,
    ADAM | {"n_tasks": 2, "options.igr.weight": 0.03},
    ADAM | {"n_tasks": 2, "options.igr.weight": 0.03, "options.dgp.gradient_threshold": 0.95},
    ADAM | ADVERSARIAL,
]
experiment(
    "cifar100-search",
    __doc__,
    ["split-cifar100"],
    ["dgp"],
    seeds=[0],
    settings=SETTINGS,
    candidates=CANDIDATES,
)
