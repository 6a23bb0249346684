"""Advanced Null Space (Kong, Liu, Wang and Tao 2022)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from avalanche_dgp.core.subspace import Subspace, complement
from avalanche_dgp.errors import IncompatibleError
from avalanche_dgp.integration.adapter import logits_of
from avalanche_dgp.integration.batches import Batch
from avalanche_dgp.integration.fitting import (
    fit_teacher,
    require_classification,
    teacher_probabilities,
)
from avalanche_dgp.integration.plugin import steps_by_itself
from avalanche_dgp.integration.structure import per_task_modules
from avalanche_dgp.layers.linear_map import LinearMap
from avalanche_dgp.methods.adam_nscl import SPECTRUM, AdamNSCL
from avalanche_dgp.projection.method import PROTECTED, ExtraLoss, Observation
from avalanche_dgp.projection.plugin import ProjectionPlugin
from avalanche_dgp.projection.state import Memory, ProjectionState
from avalanche_dgp.projection.survey import Survey
from avalanche_dgp.registry import METHODS
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.options import Patterns


@dataclass
class AdNS(AdamNSCL):
    final_ratio: float
    n_tasks: int
    rank_share: float
    distillation_weight: float
    temperature: float
    head_epochs: int

    def ratio_after(self, task_index: int) -> float:
        progress = min(1, task_index / max(1, self.n_tasks - 1))
        return self.eigenvalue_ratio + progress * (self.final_ratio - self.eigenvalue_ratio)

    def remember(self, memory: Memory, seen: Observation) -> Memory:
        updated = super().remember(memory, seen)
        if not memory:
            return updated
        both = torch.cat([complement(self.protected(m).basis) for m in (memory, updated)], dim=1)
        kept = min(both.shape[1], max(1, round(self.rank_share * both.shape[1] / 2)))
        blocked = torch.linalg.svd(both).U[:, kept:].contiguous()
        spectrum = Subspace.read(updated, SPECTRUM)
        energy = (blocked.T @ spectrum.basis).square() @ spectrum.energy
        return {**updated, **Subspace(blocked, energy).entries(PROTECTED)}

    def prepare(
        self, survey: Survey, layers: list[LinearMap], state: ProjectionState
    ) -> ExtraLoss | None:
        if not self.distillation_weight:
            return None
        if steps_by_itself(strategy := survey.strategy):
            raise IncompatibleError(
                f"{type(strategy).__name__} takes no extra loss, which AdNS's distillation is. "
                "Pass distillation_weight=0, or use another strategy."
            )
        require_classification(strategy, "AdNS's distillation (distillation_weight above 0)")
        if state.tasks_seen == 0:
            return None
        batch = Batch.read(next(iter(strategy.dataloader)), strategy, strategy.device)
        few = batch.by_task()[0].select(slice(2))

        def head_and_per_task_layers(model: nn.Module) -> list[nn.Parameter]:
            head = few.call(model).head(few.x)
            return head.parameters + [p for m in per_task_modules(model) for p in m.parameters()]

        teacher = fit_teacher(strategy, epochs=self.head_epochs, select=head_and_per_task_layers)

        def distillation() -> torch.Tensor:
            target = teacher_probabilities(teacher, strategy, self.temperature)
            logits = logits_of(strategy.mb_output) / self.temperature
            return self.distillation_weight * F.cross_entropy(logits, target)

        return distillation


@METHODS.register("adns")
class AdNSPlugin(ProjectionPlugin):
    """Adam-NSCL with a falling ratio, a null space shared with the last one, and distillation.

    Args:
        eigenvalue_ratio, final_ratio, n_tasks: a falls linearly between these over the tasks.
        rank_share: the merged null space keeps this share of the two spaces' mean size.
        distillation_weight, temperature: of the pull towards the logits of a head fitted alone.
        head_epochs: how long that head is fitted before each later task.
    """

    name = "adns"

    def __init__(
        self,
        *,
        eigenvalue_ratio: float = 160.0,
        final_ratio: float = 150.0,
        n_tasks: int = 10,
        rank_share: float = 0.9,
        distillation_weight: float = 0.5,
        temperature: float = 2.0,
        head_epochs: int = 1,
        normalize: bool = True,
        mean_of: int | None = None,
        n_samples: int | None = None,
        exclude: Patterns = (),
        freeze: Patterns = (),
        seed: int = 0,
    ) -> None:
        method = AdNS(
            eigenvalue_ratio,
            normalize,
            mean_of,
            options.number("final_ratio", final_ratio, low=1),
            options.whole("n_tasks", n_tasks),
            options.positive("rank_share", rank_share, high=1),
            options.number("distillation_weight", distillation_weight),
            options.positive("temperature", temperature),
            options.whole("head_epochs", head_epochs),
        )
        super().__init__(method, n_samples=n_samples, exclude=exclude, freeze=freeze, seed=seed)
