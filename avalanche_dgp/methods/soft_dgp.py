"""Soft DGP: each direction resists a step by what moving it costs the old tasks.

To second order, changing a layer by ΔW costs ½ tr(ΔW C ΔWᵀ). C is the second moment of the layer's
rows, scaled so that its mean eigenvalue is the mean Fisher information of the layer's weights. It
is summed over tasks. Steps are multiplied by (I + λ C)⁻¹.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from avalanche_dgp.core.moments import Moment
from avalanche_dgp.core.projector import Projector
from avalanche_dgp.core.subspace import Subspace
from avalanche_dgp.integration.structure import weighted_part
from avalanche_dgp.layers.adapters import Adapter
from avalanche_dgp.layers.linear_map import LinearMap
from avalanche_dgp.methods.automatic import AutomaticPlugin
from avalanche_dgp.projection.method import PROTECTED, Method, Origin
from avalanche_dgp.projection.rules import Constraint, Pull, Rules
from avalanche_dgp.projection.state import Memory, ProjectionState, layer_of
from avalanche_dgp.projection.survey import Survey, are_classes, require_finite
from avalanche_dgp.registry import METHODS
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.options import Patterns
from avalanche_dgp.runtime.randomness import generator

# One number per layer needs fewer samples than a moment does.
_FISHER_SAMPLES, _FISHER_BATCH = 256, 16
_STIFFNESS, _ON_ADAPTERS = 2000.0, 150.0
# Marks the memory of an adapter.
_ADAPTER = "adapter"


@dataclass
class SoftDGP(Method):
    stiffness: float = _STIFFNESS
    on_adapters: float = _ON_ADAPTERS
    # The rate of a decay towards the task's first weights, along what the projector resists.
    pull = 0.005
    aims_adapters = True

    def observe(
        self, survey: Survey, layers: list[LinearMap], state: ProjectionState
    ) -> dict[str, Any]:
        """For each layer: its inputs' moment, its mean Fisher information, if it is an adapter."""
        moments = survey.moments(layers, None, [layer.name for layer in layers])
        fisher = mean_fisher(survey, layers)
        adapters = {layer.name for layer in layers if isinstance(layer, Adapter)}
        return {k: (own.inputs, fisher[layer_of(k)], k in adapters) for k, own in moments.items()}

    def remember(self, memory: Memory, seen: tuple[Moment, float, bool]) -> Memory:
        inputs, fisher, is_adapter = seen
        cost = self.protected(memory) if memory else Subspace.empty(inputs.width)
        if fisher and inputs.total:
            unit = fisher * inputs.width / inputs.total
            summed = Subspace(cost.basis, cost.energy / unit).accumulated(inputs)
            cost = Subspace(summed.basis, summed.energy * unit)
        is_marked = _ADAPTER in memory if memory else is_adapter
        mark = {_ADAPTER: torch.tensor(True)} if is_marked else {}
        # No direction is closed, so none needs float64.
        return Subspace(cost.basis.float(), cost.energy).entries(PROTECTED) | mark

    def protected(self, memory: Memory) -> Subspace:
        """The eigenvectors and eigenvalues of C."""
        cost = Subspace.read(memory, PROTECTED)
        return Subspace(cost.basis.double(), cost.energy)

    def projector(self, memory: Memory) -> Projector:
        cost = self.protected(memory)
        stiffness = self.on_adapters if _ADAPTER in memory else self.stiffness
        return Projector(cost.basis, 1 - 1 / (1 + stiffness * cost.energy))

    def rules(self, constraints: list[Constraint], origin: Origin) -> Rules:
        """The projector acts on the gradient and again on the step, under any optimizer."""
        soft = [constraint for constraint in constraints if not constraint.is_hard]
        pulls = [Pull(c, self.pull, [*map(origin, c.parameters)]) for c in soft]
        return Rules(on_gradient=constraints, pulls=pulls, on_step=constraints)

    def protected_size(self, memory: Memory) -> int:
        """The sum of the strengths."""
        strength = self.projector(memory).strength
        return 0 if strength is None else round(float(strength.sum()))


@METHODS.register("soft-dgp")
class SoftDGPPlugin(AutomaticPlugin):
    """Keeps the robustness of old tasks, and closes no direction for good.

    Args:
        stiffness: λ. Raise it to forget less, and lower it to learn more. By default it is 2000,
            and 150 on LoRA adapters.
        first_layer: "auto" gives the first layer a copy for each task label, and for inputs that
            lie far from the earlier ones. "shared" leaves the model as it is.
        new_classes: "auto" adds moment replay or a closed-form head if new classes come
            without a task label and nothing rehearses. "alone" adds nothing.

    The other options are those of `ProjectionPlugin`.
    """

    name, may_replay = "soft-dgp", True

    def __init__(
        self,
        *,
        stiffness: float | None = None,
        first_layer: str = "auto",
        new_classes: str = "auto",
        n_samples: int | None = 1000,
        exclude: Patterns = (),
        freeze: Patterns = (),
        seed: int = 0,
    ) -> None:
        method = SoftDGP()
        if stiffness is not None:
            method.stiffness = method.on_adapters = options.positive("stiffness", stiffness)
        super().__init__(
            method,
            first_layer,
            new_classes,
            n_samples=n_samples,
            exclude=exclude,
            freeze=freeze,
            seed=seed,
        )


def mean_fisher(survey: Survey, layers: Sequence[LinearMap]) -> dict[str, float]:
    """The mean diagonal of each weight's Fisher matrix, per sample."""
    totals, indices = dict.fromkeys(layers, 0.0), survey.indices[:_FISHER_SAMPLES]
    for gradients in probed_gradients(survey, layers, indices):
        for layer, gradient in gradients.items():
            require_finite(layer.name, square := gradient.float().square().mean())
            totals[layer] += float(square)
    return {layer.name: total / len(indices) for layer, total in totals.items()}


def probed_gradients(
    survey: Survey, layers: Sequence[LinearMap], indices: Sequence[int]
) -> Iterator[dict[LinearMap, Tensor]]:
    """For each batch, weight gradients whose covariance is the sum of its Fisher matrices.

    Each sample's probe has random signs, so the terms between samples cancel on average.
    """
    source, weights = generator("fisher", *survey.seed), [layer.weight for layer in layers]
    with survey.undisturbed(), torch.enable_grad(), ExitStack() as thawed:
        for weight in weights:  # an adapter's base weight is frozen
            thawed.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_()
        for batch in survey.batches(indices if layers else [], _FISHER_BATCH):
            output = batch.call(weighted_part(survey.model))(batch.x)
            probe = (2 * torch.randint(2, output.shape, generator=source) - 1).to(output)
            if batch.has_classes and are_classes(output):  # its covariance is diag(p) − p pᵀ
                p = output.detach().softmax(1)
                probe = p.sqrt() * probe - p * (p.sqrt() * probe).sum(1, keepdim=True)
            if output.requires_grad:
                found = torch.autograd.grad(output, weights, probe, allow_unused=True)
                yield {m: g for m, g in zip(layers, found, strict=True) if g is not None}
