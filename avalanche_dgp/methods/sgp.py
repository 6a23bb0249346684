"""Scaled Gradient Projection (Saha and Roy 2023)."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from avalanche_dgp.core.projector import Projector
from avalanche_dgp.methods.dgp import DGPPlugin
from avalanche_dgp.methods.gpm import GPMPlugin
from avalanche_dgp.projection.method import Observation, Wrapper
from avalanche_dgp.projection.plugin import ProjectionPlugin
from avalanche_dgp.projection.state import Memory
from avalanche_dgp.projection.wrapping import WrappingPlugin
from avalanche_dgp.registry import METHODS
from avalanche_dgp.runtime import options


@dataclass
class SGP(Wrapper):
    scale: float

    def remember(self, memory: Memory, seen: Observation) -> Memory:
        updated = self.base.remember(memory, seen)
        basis = self.protected(updated).basis
        strength = basis.new_zeros(basis.shape[1])
        for moment, _ in self.demands(seen):
            singular = moment.along(basis).sqrt()
            if singular.sum() > 0:
                gain = (self.scale + 1) * singular / (self.scale * singular + singular.max())
                strength = torch.maximum(strength, gain)
        if memory:
            # Compression may have dropped or reordered directions, so match them by overlap.
            same = (basis.T @ self.protected(memory).basis).square().round()
            strength += same @ memory["strength"]
        return {**updated, "strength": strength.clamp(max=1)}

    def projector(self, memory: Memory) -> Projector:
        return Projector(self.protected(memory).basis, memory["strength"])


@METHODS.register("sgp", "dgp+sgp")
class SGPPlugin(WrappingPlugin):
    """Projects softly: a direction with singular value s gains (a + 1) s / (a s + max s).

    Strengths add up over tasks, to at most 1. With `base=DGPPlugin()`, a direction gains the
    larger of its strengths for inputs and for derivatives.

    Args:
        scale: a. The larger it is, the closer the method is to its base.
    """

    suffix, accepted_bases = "sgp", (GPMPlugin, DGPPlugin)

    def __init__(
        self, base: ProjectionPlugin | None = None, *, scale: float = 10.0, **gpm_options: Any
    ) -> None:
        super().__init__(partial(SGP, scale=options.number("scale", scale)), base, gpm_options)
