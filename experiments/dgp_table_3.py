"""Table 3 of the DGP paper, and the CIFAR-100 row of its Figures 3 and 5."""

from common import AUTOATTACK_THROUGHOUT, PAPER_METHODS, experiment

experiment("cifar100", __doc__, ["split-cifar100"], PAPER_METHODS, settings=AUTOATTACK_THROUGHOUT)
