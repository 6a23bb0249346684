"""Soft DGP with one part changed, for its ablation: `--method experiments.variants.soft:NAME`."""

from dataclasses import replace

import torch

from avalanche_dgp import ProjectionPlugin
from avalanche_dgp.core.projector import Projector
from avalanche_dgp.methods.soft_dgp import SoftDGP, probed_gradients
from avalanche_dgp.projection.survey import AttackedSurvey


class _AttackedMoments(SoftDGP):
    def observe(self, survey, layers, state):
        return super().observe(AttackedSurvey(**vars(survey)), layers, state)


class _Cut(SoftDGP):
    """Closes the directions in which a step would keep under a quarter of its length."""

    def projector(self, memory):
        soft = super().projector(memory)
        return Projector(soft.basis[:, soft.strength > 0.5])


class _StepOnly(SoftDGP):
    """Leaves the gradient alone, and scales the step by the square of the usual factor."""

    def rules(self, constraints, origin):
        return replace(super().rules(constraints, origin), on_gradient=[])

    def projector(self, memory):
        soft = super().projector(memory)
        return Projector(soft.basis, 1 - (1 - soft.strength) ** 2)


class _NoPull(SoftDGP):
    pull = 0.0


class _BothSides(SoftDGP):
    """Also weighs each direction of a layer's output, by the moment of the gradients there."""

    def observe(self, survey, layers, state):
        """Each layer's whole new memory, since the second pass needs the first one's result."""
        seen, memories, sums, whitening = super().observe(survey, layers, state), {}, {}, {}
        for layer in layers:
            old = state.memories.get(layer.name, {})
            memories[layer.name] = SoftDGP.remember(self, old, seen[layer.name])
            cost = self.protected(memories[layer.name])
            whitening[layer] = (
                cost.basis / (cost.energy + cost.energy.mean() / 1e3).sqrt()
            ).float()
        for gradients in probed_gradients(survey, layers, survey.indices[:256]):
            for layer, gradient in gradients.items():
                rows = gradient.flatten(1) @ whitening[layer][: gradient[0].numel()]
                sums[layer.name] = sums.get(layer.name, 0) + rows @ rows.T
        for name, moment in sums.items():
            old = state.memories.get(name, {}).get("outputs", 0)
            memories[name]["outputs"] = old + moment / moment.trace()
        return memories

    def remember(self, memory, seen):
        return seen

    def constraints(self, layers, state):
        return [_TwoSided(self, layer, state.memories[layer.name]) for layer in layers], []


class _TwoSided:
    is_hard = False

    def __init__(self, method, layer, memory):
        self.layer, self.parameters, cost = layer, layer.parameters, method.protected(memory)
        energy, self.left = torch.linalg.eigh(memory["outputs"])
        pairs = (energy / energy.mean() + 0.01)[:, None] * cost.energy.float()
        self.right, self.removed = cost.basis.float(), 1 - 1 / (1 + method.stiffness * pairs)

    def project_(self, tensors):
        step = self.layer.matrix(tensors)
        step -= self.left @ (self.left.T @ step @ self.right * self.removed) @ self.right.T
        self.layer.write_(tensors, step)


def _plugin(kind):
    def build(*, stiffness=2000.0, n_samples=1000, exclude=(), freeze=(), seed=0):
        options = {"n_samples": n_samples, "exclude": exclude, "freeze": freeze, "seed": seed}
        plugin = ProjectionPlugin(kind(stiffness), **options)
        plugin.name = "soft-dgp"
        return plugin

    return build


AttackedMoments = _plugin(_AttackedMoments)
Cut = _plugin(_Cut)
StepOnly = _plugin(_StepOnly)
NoPull = _plugin(_NoPull)
BothSides = _plugin(_BothSides)
