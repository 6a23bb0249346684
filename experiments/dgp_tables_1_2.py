"""Tables 1 and 2 of the DGP paper, and the MNIST rows of its Figures 3 and 5."""

from common import AUTOATTACK_THROUGHOUT, PAPER_METHODS, experiment

experiment(
    "mnist",
    __doc__,
    ["permuted-mnist", "rotated-mnist"],
    PAPER_METHODS,
    settings=AUTOATTACK_THROUGHOUT,
)
