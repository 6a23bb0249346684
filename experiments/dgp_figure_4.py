"""Figure 4 of the DGP paper: distillation on Permuted MNIST."""

from common import AUTOATTACK_THROUGHOUT, experiment

SETTINGS = {"defense": "distillation", **AUTOATTACK_THROUGHOUT}
experiment("distillation", __doc__, ["permuted-mnist"], ["sgd", "gem", "gpm"], settings=SETTINGS)
