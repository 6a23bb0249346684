"""Space Decoupling (Zhao et al. 2023), as we reconstruct it from the authors' slides."""

from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch

from avalanche_dgp.core import decoupling
from avalanche_dgp.core.moments import Moment
from avalanche_dgp.core.projector import Projector
from avalanche_dgp.core.subspace import Subspace
from avalanche_dgp.methods.adam_nscl import AdamNSCLPlugin
from avalanche_dgp.methods.dgp import DGPPlugin
from avalanche_dgp.methods.gpm import GPMPlugin
from avalanche_dgp.methods.trgp import TRGPPlugin
from avalanche_dgp.projection.method import Observation, Wrapper
from avalanche_dgp.projection.plugin import ProjectionPlugin
from avalanche_dgp.projection.state import Memory
from avalanche_dgp.projection.wrapping import WrappingPlugin
from avalanche_dgp.registry import METHODS
from avalanche_dgp.runtime import options

SPACES = ("stability", "plasticity")


@dataclass
class SpaceDecoupling(Wrapper):
    # For each of the `SPACES`.
    thresholds: tuple[float, float]
    leaks: tuple[float, float]
    min_cosine: float

    def remember(self, memory: Memory, seen: Observation) -> Memory:
        updated = self.base.remember(memory, seen)
        # From the raw inputs: the directions that a subspace gains never intersect the old ones.
        own = self.protected(self.base.remember({}, seen) if memory else updated).basis
        shared = Subspace.read(memory, "stability", seen.width).basis
        if memory:
            common = decoupling.intersection(self.protected(memory).basis, own, self.min_cosine)
            shared = decoupling.subspace_sum(shared, common, self.min_cosine)
        spaces = decoupling.split(self.protected(updated), shared, self.min_cosine)
        overlap = Subspace.read(memory, "overlap", seen.width).accumulated(Moment.of(own.T))
        for key, space in [*zip(SPACES, spaces, strict=True), ("overlap", overlap)]:
            updated = {**updated, **space.entries(key)}
        return updated

    def projector(self, memory: Memory) -> Projector:
        spaces = self.truncated(memory)
        strengths = [
            torch.full_like(space.energy, 1 - leak)
            for space, leak in zip(spaces, self.leaks, strict=True)
        ]
        basis = torch.cat([space.basis for space in spaces], dim=1)
        return Projector(basis, torch.cat(strengths), self.base.projector(memory).scale)

    def truncated(self, memory: Memory) -> list[Subspace]:
        return [
            Subspace.read(memory, key).strongest(threshold)
            for key, threshold in zip(SPACES, self.thresholds, strict=True)
        ]


@METHODS.register("gpm+sd", "dgp+sd", "adam-nscl+sd", "trgp+sd", "dgp+trgp+sd")
class SpaceDecouplingPlugin(WrappingPlugin):
    """Guards what tasks share (stability space) more strictly than the rest (plasticity space).

    Args:
        base: a GPM (the default), DGP, TRGP or Adam-NSCL plugin, whose subspace is split.
        stability_threshold, plasticity_threshold: ε, the share of each space's energy to protect.
        stability_leak, plasticity_leak: ζ, the share of a step that may pass into each space.
        separate_truncation: False protects the base's whole subspace, as if both ε were 1.
        separate_projection: False projects fully, as if both ζ were 0.
        min_cosine: two tasks share a direction if its principal angle has this cosine.
    """

    suffix = "sd"
    accepted_bases = (GPMPlugin, DGPPlugin, TRGPPlugin, AdamNSCLPlugin)

    def __init__(
        self,
        base: ProjectionPlugin | None = None,
        *,
        stability_threshold: float = 1.0,
        plasticity_threshold: float = 0.95,
        stability_leak: float = 0.0,
        plasticity_leak: float = 0.1,
        separate_truncation: bool = True,
        separate_projection: bool = True,
        min_cosine: float = 0.9,
        **gpm_options: Any,
    ) -> None:
        thresholds = (
            options.positive("stability_threshold", stability_threshold, high=1),
            options.positive("plasticity_threshold", plasticity_threshold, high=1),
        )
        leaks = (
            options.number("stability_leak", stability_leak, high=1),
            options.number("plasticity_leak", plasticity_leak, high=1),
        )
        truncates = options.flag("separate_truncation", separate_truncation)
        wrapper = partial(
            SpaceDecoupling,
            thresholds=thresholds if truncates else (1, 1),
            leaks=leaks if options.flag("separate_projection", separate_projection) else (0, 0),
            min_cosine=options.positive("min_cosine", min_cosine, high=1),
        )
        super().__init__(wrapper, base, gpm_options)

    def decoupled_spaces(self) -> dict[str, dict[str, tuple[int, float]]]:
        """For each layer and space, the size after truncation and the influence score Ω."""
        method = cast(SpaceDecoupling, self.setup.method)
        return {
            layer: {
                key: (space.size, decoupling.influence(space, Subspace.read(memory, "overlap")))
                for key, space in zip(SPACES, method.truncated(memory), strict=True)
            }
            for layer, memory in self.state.memories.items()
        }
