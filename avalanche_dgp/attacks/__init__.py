"""Attacks. Each is a callable `(forward, x, y) -> x_adv`, where `forward` returns logits."""

from avalanche_dgp.attacks.autoattack import AutoAttack
from avalanche_dgp.attacks.base import Attack, Normalized
from avalanche_dgp.attacks.black_box import Square, Transfer
from avalanche_dgp.attacks.foreign import LibraryAttack
from avalanche_dgp.attacks.gradient import FGSM, PGD
from avalanche_dgp.attacks.patch import Patch
from avalanche_dgp.attacks.sieve import Sieve
from avalanche_dgp.attacks.spatial import Spatial

__all__ = [
    "FGSM",
    "PGD",
    "Attack",
    "AutoAttack",
    "LibraryAttack",
    "Normalized",
    "Patch",
    "Sieve",
    "Spatial",
    "Square",
    "Transfer",
]
