"""The miniImageNet row of the DGP paper's Figures 3 and 5."""

from common import AUTOATTACK_THROUGHOUT, PAPER_METHODS, experiment

experiment(
    "mini-imagenet",
    __doc__,
    ["split-mini-imagenet"],
    PAPER_METHODS,
    settings=AUTOATTACK_THROUGHOUT,
)
