"""Trials for the rows of the ResNet-18 table at its reduced budget, on validation data."""

from common import experiment

BUDGET = {"image_size": 16, "model_options.width": 16, "augment": [], "epochs": 2, "batch_size": 64}
BUDGET |= {"lr": 0.001, "later_lr": 0.001, "lr_schedule": "linear", "layer_lr.*head": 0.01}
_RATES = [0.001, 0.005, 0.025]  # high, since these two divide their projector by its norm
GRIDS = {
    "adam-nscl+ewc": ("later_lr", _RATES),
    "adns+ewc": ("later_lr", _RATES),
    "owm": ("options.owm.alpha", [1, 100, 10000]),
    "gpm": ("later_lr", [0.0003, 0.001]),
    "ewc": ("options.ewc.ewc_lambda", [100, 1000, 10000]),
    "mas": ("options.mas.lambda_reg", [0.03, 0.3, 3]),
    "agem": ("later_lr", [0.0003, 0.001]),
}
experiment(
    "nscl-search",
    __doc__,
    ["authors-nscl-cifar100"],
    list(GRIDS),
    seeds=[0],
    settings=BUDGET | {"validation": 0.2, "n_tasks": 3},
    candidates=[{"method": m, key: v} for m, (key, values) in GRIDS.items() for v in values],
)
