"""The robust recipe on both MNIST streams, with the same training for GPM and the control."""

from common import experiment

PRESETS = ["robust-permuted-mnist", "robust-rotated-mnist"]
experiment("recipe", __doc__, PRESETS, ["dgp", "gpm", "frozen"], settings={})
