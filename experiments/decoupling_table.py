"""The 10-split CIFAR-100 column of the Space Decoupling table."""

from common import experiment

METHODS = ["lwf", "ewc", "mas", "muc-mas", "gem", "agem", "adns", "owm", "frozen"]
METHODS += [f"{base}{suffix}" for base in ("gpm", "adam-nscl", "trgp") for suffix in ("", "+sd")]
experiment("decoupling", __doc__, ["decoupling-cifar100"], METHODS, settings={})
