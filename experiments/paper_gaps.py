"""Tests an explanation for each MNIST baseline that is far from the DGP paper's figure."""

from common import experiment

CANDIDATES = [
    # Avalanche squares the batch's mean gradient, which divides the Fisher information by 32.
    {"method": "ewc", "options.ewc.ewc_lambda": 320},
    # The paper's first α1 may belong to the first layer that is projected.
    {"method": "gpm", "options.gpm.threshold": {"body.fc2": 0.95, "head": 0.99}},
]
experiment(
    "paper-gaps",
    __doc__,
    ["permuted-mnist"],
    [candidate["method"] for candidate in CANDIDATES],
    seeds=[0],
    settings={"attacks": ["pgd"], "epsilons": []},
    candidates=CANDIDATES,
)
