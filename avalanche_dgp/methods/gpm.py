"""Gradient Projection Memory (Saha, Garg and Roy 2021)."""

from avalanche_dgp.core.subspace import Subspace
from avalanche_dgp.projection.method import PROTECTED, Method, Observation
from avalanche_dgp.projection.plugin import ProjectionPlugin
from avalanche_dgp.projection.state import Memory
from avalanche_dgp.registry import METHODS
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.options import LayerShares, Patterns, Threshold

DEFAULT_THRESHOLD = 0.99


class GPM(Method):
    aims_adapters = True

    def __init__(self, threshold: Threshold, threshold_step: float) -> None:
        self.threshold = LayerShares("threshold", threshold, DEFAULT_THRESHOLD)
        self.threshold_step = options.number("threshold_step", threshold_step, high=1)

    def shares(self, layer: str, task_index: int) -> list[float]:
        return [min(1.0, self.threshold[layer] + self.threshold_step * task_index)]

    def remember(self, memory: Memory, seen: Observation) -> Memory:
        subspace = Subspace.read(memory, PROTECTED, seen.width)
        for moment, share in self.demands(seen):
            subspace = subspace.extended(moment, share)
        return subspace.entries(PROTECTED)


@METHODS.register("gpm")
class GPMPlugin(ProjectionPlugin):
    """Keeps old outputs: steps stay orthogonal to each layer's inputs on old tasks.

    Args:
        threshold: α1, the share of the inputs' energy to protect. A mapping gives it per layer.
        threshold_step: added to α1 for each task after the first, up to 1.

    The other options are those of `ProjectionPlugin`.
    """

    name = "gpm"

    def __init__(
        self,
        *,
        threshold: Threshold = DEFAULT_THRESHOLD,
        threshold_step: float = 0.0,
        n_samples: int | None = 300,
        exclude: Patterns = (),
        freeze: Patterns = (),
        seed: int = 0,
    ) -> None:
        method = GPM(threshold, threshold_step)
        super().__init__(method, n_samples=n_samples, exclude=exclude, freeze=freeze, seed=seed)
