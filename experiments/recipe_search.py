"""Chooses the robust recipe's settings, on a validation split of Rotated MNIST."""

from itertools import product

from common import experiment

SETTINGS = {
    "defense": "adversarial",
    "validation": 0.1,
    "n_tasks": 3,
    "attacks": ["pgd-20"],
    "attack_settings.pgd-20": {"kind": "pgd", "eps": 20 / 255, "schedule": "ends"},
    "epsilons": [],
    "similarity_samples": 0,
}
MOMENTUM = {"batch_size": 128, "lr": 0.05, "momentum": 0.9}
ADAM = {"batch_size": 128, "lr": 0.001, "optimizer": "adam"}
WIDER = {"options.adversarial": {"eps": 0.125, "step_size": 0.075}}
COSINE = MOMENTUM | {"lr": 0.1, "lr_schedule": "cosine"}
TRAINING = [{}, MOMENTUM, ADAM, MOMENTUM | WIDER, COSINE, COSINE | {"first_layer": "copy"}]
# With the best of those, the methods.
METHODS = ["dgp", "dgp+sd", "dgp+sgp"]
RANDOM = {"method": "dgp", **COSINE, "options.dgp.jacobian": "random"}
CANDIDATES = [
    *({"method": "dgp", **settings} for settings in TRAINING),
    *({"method": "dgp", **COSINE, "options.dgp.jacobian": mode} for mode in ("random", "exact")),
    *({"method": method, **COSINE} for method in METHODS[1:]),
    # Then a warm-up of the perturbation, for the later tasks' sake.
    *(
        RANDOM | {"options.adversarial.warmup": share, "later_lr": rate}
        for share, rate in product((0.3, 0.6), (0.1, 0.3))
    ),
]
experiment(
    "recipe-search",
    __doc__,
    ["rotated-mnist"],
    METHODS,
    seeds=[0],
    settings=SETTINGS,
    candidates=CANDIDATES,
)
