"""The Space Decoupling table's rows on GPM's AlexNet, set up as in their authors' code."""

from common import experiment

METHODS = ["gpm", "gpm+sd", "trgp", "trgp+sd", "sgp", "joint", "frozen"]
experiment("authors-gpm", __doc__, ["authors-gpm-cifar100"], METHODS, settings={})
