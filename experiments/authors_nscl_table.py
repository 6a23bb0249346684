"""The Space Decoupling table's rows on Adam-NSCL's ResNet-18, with GPM beside them."""

from common import experiment

METHODS = ["adam-nscl+ewc", "adam-nscl+sd+ewc", "adns+ewc", "owm", "gpm"]
METHODS += ["ewc", "mas", "muc-mas", "gem", "agem"]
experiment("authors-nscl", __doc__, ["authors-nscl-cifar100"], METHODS, settings={})
