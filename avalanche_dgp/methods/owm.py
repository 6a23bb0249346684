"""Orthogonal Weights Modification (Zeng, Chen, Cui and Yu 2019)."""

from dataclasses import dataclass

from avalanche_dgp.core.projector import Projector
from avalanche_dgp.core.subspace import Subspace
from avalanche_dgp.projection.method import PROTECTED, Method, Observation
from avalanche_dgp.projection.plugin import ProjectionPlugin
from avalanche_dgp.projection.state import Memory
from avalanche_dgp.registry import METHODS
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.options import Patterns


@dataclass
class OWM(Method):
    alpha: float

    def remember(self, memory: Memory, seen: Observation) -> Memory:
        spectrum = Subspace.read(memory, PROTECTED, seen.width)
        return spectrum.accumulated(seen.moments.inputs).entries(PROTECTED)

    def projector(self, memory: Memory) -> Projector:
        spectrum = self.protected(memory)
        return Projector(spectrum.basis, spectrum.energy / (spectrum.energy + self.alpha))


@METHODS.register("owm")
class OWMPlugin(ProjectionPlugin):
    """Multiplies steps by α (RᵀR + α I)⁻¹, where R holds the sampled inputs of all old tasks.

    Args:
        alpha: α. Directions with much less energy than this stay free.
    """

    name = "owm"

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        n_samples: int | None = 300,
        exclude: Patterns = (),
        freeze: Patterns = (),
        seed: int = 0,
    ) -> None:
        method = OWM(options.positive("alpha", alpha))
        super().__init__(method, n_samples=n_samples, exclude=exclude, freeze=freeze, seed=seed)
