"""Adam-NSCL (Wang, Li, Sun and Xu 2021)."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_dgp.core.projector import Projector
from avalanche_dgp.core.subspace import Subspace
from avalanche_dgp.integration.batches import Batch
from avalanche_dgp.layers.linear_map import LinearMap, Rule
from avalanche_dgp.projection.method import PROTECTED, Method, Observation, Origin
from avalanche_dgp.projection.plugin import ProjectionPlugin
from avalanche_dgp.projection.rules import Constraint, Rules
from avalanche_dgp.projection.state import Memory, ProjectionState
from avalanche_dgp.projection.survey import Survey
from avalanche_dgp.registry import METHODS
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.options import Patterns

SPECTRUM = "spectrum"


@dataclass
class AdamNSCL(Method):
    eigenvalue_ratio: float
    normalize: bool
    mean_of: int | None

    def __post_init__(self) -> None:
        options.number("eigenvalue_ratio", self.eigenvalue_ratio, low=1)
        options.flag("normalize", self.normalize)
        self.mean_of = None if self.mean_of is None else options.whole("mean_of", self.mean_of)

    def observe(
        self, survey: Survey, layers: list[LinearMap], state: ProjectionState
    ) -> dict[str, Any]:
        if self.mean_of is not None:
            survey = _InBatches(**vars(survey), size=self.mean_of)
            layers = [_of_mean_input(layer) for layer in layers]
        return super().observe(survey, layers, state)

    def ratio_after(self, task_index: int) -> float:
        return self.eigenvalue_ratio

    def remember(self, memory: Memory, seen: Observation) -> Memory:
        spectrum = Subspace.read(memory, SPECTRUM, seen.width).accumulated(seen.moments.inputs)
        blocked = spectrum
        if spectrum.size:
            floor = torch.finfo(torch.float32).eps * float(spectrum.energy[0])
            # A lone direction, as each token of an embedding has, is no null space.
            is_full = spectrum.is_full and seen.width > 1
            smallest = max(float(spectrum.energy[-1]) if is_full else 0, floor)
            blocked = spectrum.select(
                spectrum.energy > self.ratio_after(seen.task_index) * smallest
            )
        return {**spectrum.entries(SPECTRUM), **blocked.entries(PROTECTED)}

    def projector(self, memory: Memory) -> Projector:
        blocked = self.protected(memory)
        norm = math.sqrt(max(1, blocked.width - blocked.size)) if self.normalize else 1
        return Projector(blocked.basis, scale=1 / norm)

    def rules(self, constraints: list[Constraint], origin: Origin) -> Rules:
        """The method is defined on the optimizer's step, and leaves the gradient as it is."""
        return Rules(on_step=constraints)


@METHODS.register("adam-nscl")
class AdamNSCLPlugin(ProjectionPlugin):
    """Confines the optimizer's step to the approximate null space of all old inputs.

    Args:
        eigenvalue_ratio: a. Steps may use eigenvectors whose eigenvalue is at most a times the
            smallest, which is taken to be at least float32 round-off of the largest.
        normalize: divide the projector by its Frobenius norm, as the authors' rates assume.
        mean_of: as the authors do, record only the mean input of each batch of this many samples,
            in linear and convolutional layers. What the mean hides is left unprotected.
    """

    name = "adam-nscl"

    def __init__(
        self,
        *,
        eigenvalue_ratio: float = 10.0,
        normalize: bool = True,
        mean_of: int | None = None,
        n_samples: int | None = None,
        exclude: Patterns = (),
        freeze: Patterns = (),
        seed: int = 0,
    ) -> None:
        method = AdamNSCL(eigenvalue_ratio, normalize, mean_of)
        super().__init__(method, n_samples=n_samples, exclude=exclude, freeze=freeze, seed=seed)


@dataclass(frozen=True)
class _InBatches(Survey):
    size: int

    def batches(self, indices: Sequence[int], size: int | None = None) -> Iterator[Batch]:
        return super().batches(indices, size or self.size)


def _of_mean_input(layer: LinearMap) -> LinearMap:
    if not isinstance(layer.module, nn.Linear | nn.modules.conv._ConvNd):
        return layer
    return replace(layer, rule=replace(layer.rule, rows=partial(_mean_rows, layer.rule)))


def _mean_rows(rule: Rule, module: nn.Module, input: Tensor, *rest: Any, **named: Any) -> Tensor:
    return rule.rows(module, input.mean(0, keepdim=True), *rest, **named)
