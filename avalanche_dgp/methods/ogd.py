"""Orthogonal Gradient Descent (Farajtabar, Azizan, Mott and Li 2020).

For a linear layer that sees one row per sample, a gradient is the outer product of "delta" and
"rows", and is kept as those. Any other layer keeps its `[n, out · width]` gradients as "dense".
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_dgp.core.moments import float64_device
from avalanche_dgp.core.subspace import Subspace
from avalanche_dgp.errors import IncompatibleError
from avalanche_dgp.integration.adapter import loss_of
from avalanche_dgp.integration.batches import Batch
from avalanche_dgp.layers.linear_map import LinearMap
from avalanche_dgp.projection.method import Method
from avalanche_dgp.projection.plugin import ProjectionPlugin
from avalanche_dgp.projection.rules import Constraint
from avalanche_dgp.projection.state import Memory, ProjectionState
from avalanche_dgp.projection.survey import Survey, require_finite
from avalanche_dgp.registry import METHODS
from avalanche_dgp.runtime.distributed import on_all_ranks, own_share
from avalanche_dgp.runtime.options import Patterns

Gradients = dict[str, Tensor]
# Directions weaker than this, as a share of the strongest, are lost in float32 products.
_GRAM_CUTOFF = 1e-9


class OGD(Method):
    def observe(
        self, survey: Survey, layers: list[LinearMap], state: ProjectionState
    ) -> dict[str, Any]:
        """For each layer: its name, how many gradients are stored, and each new sample's."""

        def own_gradients() -> list[dict[str, Gradients]]:
            with survey.undisturbed():
                own = survey.batches(own_share(survey.indices), 1)
                return [sample_gradient(layers, partial(_score, survey, sample)) for sample in own]

        samples = [found for share in on_all_ranks(own_gradients) for found in share]
        n_stored = max((self.protected_size(m) for m in state.memories.values()), default=0)
        names = sorted({*state.memories, *(name for found in samples for name in found)})
        return {name: (name, n_stored, [own.get(name, {}) for own in samples]) for name in names}

    def remember(self, memory: Memory, seen: tuple[str, int, list[Gradients]]) -> Memory:
        layer, n_stored, new = seen
        memory = stack([memory, *new], [n_stored] + [1] * len(new))
        for tensor in memory.values():
            require_finite(layer, tensor.sum())
        return memory

    def constraints(
        self, layers: list[LinearMap], state: ProjectionState
    ) -> tuple[list[Constraint], list[nn.Parameter]]:
        return [OrthogonalToSamples(layers, state.memories)] if layers else [], []

    def protected(self, memory: Memory) -> Subspace:
        raise IncompatibleError("OGD has no subspace per layer. Use subspace_sizes() or summary().")

    def protected_size(self, memory: Memory) -> int:
        return len(next(iter(memory.values())))

    def has_room(self, memory: Memory) -> bool:
        return True


@METHODS.register("ogd")
class OGDPlugin(ProjectionPlugin):
    """Keeps steps orthogonal to the gradient of each stored sample's true-class logit.

    It stores `n_samples` gradients per task, over all projected layers at once. Its "subspace
    size" is the number of stored gradients. Where a target is no class, it takes the gradient of
    the strategy's loss on the sample.
    """

    name = "ogd"

    def __init__(
        self,
        *,
        n_samples: int | None = 300,
        exclude: Patterns = (),
        freeze: Patterns = (),
        seed: int = 0,
    ) -> None:
        super().__init__(OGD(), n_samples=n_samples, exclude=exclude, freeze=freeze, seed=seed)


def _score(survey: Survey, sample: Batch) -> Tensor:
    call = sample.call(survey.model)
    if sample.has_classes:
        return call(sample.x)[0, sample.y[0]]
    return loss_of(survey.strategy, call, sample.x, sample.y)


def sample_gradient(
    layers: Sequence[LinearMap], logit: Callable[[], Tensor]
) -> dict[str, Gradients]:
    """The gradient of one sample's logit for each layer that has a part in it."""
    calls: dict[str, list[tuple[Tensor, Tensor]]] = {layer.name: [] for layer in layers}

    def tap(layer: LinearMap, module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        calls[layer.name].append((layer.rows(args, kwargs).detach().clone(), output))
        return output.clone()  # an in-place activation must not overwrite the one we keep

    with ExitStack() as hooks, torch.enable_grad():
        for layer in layers:
            if type(layer.module) is nn.Linear:
                hook = partial(tap, layer)
                hooks.enter_context(layer.module.register_forward_hook(hook, with_kwargs=True))
        value = logit()
    factored = {name for name, seen in calls.items() if sum(len(rows) for rows, _ in seen) == 1}
    targets = [
        [calls[layer.name][0][1]] if layer.name in factored else layer.parameters
        for layer in layers
    ]
    if not layers or not value.requires_grad:
        return {}
    flat = iter(torch.autograd.grad(value, [t for ts in targets for t in ts], allow_unused=True))
    found = {}
    for layer, wanted in zip(layers, targets, strict=True):
        parts = [next(flat) for _ in wanted]
        if parts[0] is None:
            continue
        if layer.name in factored:
            found[layer.name] = {"delta": parts[0].reshape(1, -1), "rows": calls[layer.name][0][0]}
        else:
            found[layer.name] = {"dense": layer.matrix(parts).reshape(1, -1)}
    # Another rank would unpickle them on this rank's GPU.
    return {name: {key: part.cpu() for key, part in own.items()} for name, own in found.items()}


def stack(batches: Sequence[Gradients], counts: Sequence[int]) -> Gradients:
    """Join batches of `counts` samples. What a batch lacks, grown outputs included, is zero."""
    if any("dense" in batch for batch in batches):
        batches = [_as_dense(batch) for batch in batches]
    joined = {}
    for key in sorted({key for batch in batches for key in batch}):
        present = [batch[key] for batch in batches if key in batch]
        columns = max(part.shape[1] for part in present)
        joined[key] = torch.zeros(sum(counts), columns, dtype=present[0].dtype)
        for batch, block in zip(batches, joined[key].split(list(counts)), strict=True):
            if key in batch:
                block[:, : batch[key].shape[1]] = batch[key]
    return joined


def _inner_products(gradients: Gradients) -> Tensor:
    def gram(key: str) -> Tensor:
        count = len(gradients[key])
        total = torch.zeros(count, count, dtype=torch.float64)
        for columns in gradients[key].split(2048, dim=1):
            total.addmm_(columns.double(), columns.double().T)
        return total

    if "dense" in gradients:
        return gram("dense")
    return gram("delta").mul_(gram("rows"))


def _as_dense(gradients: Gradients) -> Gradients:
    if "delta" not in gradients:
        return gradients
    return {"dense": (gradients["delta"][:, :, None] * gradients["rows"][:, None]).flatten(1)}


def whitening(gradients: Sequence[Gradients]) -> Tensor:
    """A matrix T such that the rows of Tᵀ J are an orthonormal basis of the gradients J."""
    gram = _inner_products(gradients[0])
    for layer_gradients in gradients[1:]:
        gram += _inner_products(layer_gradients)
    norms = gram.diagonal().sqrt()
    inverse_norms = torch.where(norms > 0, 1 / norms, 0)
    values, vectors = torch.linalg.eigh(gram.mul_(inverse_norms).mul_(inverse_norms[:, None]))
    keep = values > _GRAM_CUTOFF * values[-1].clamp(min=1)
    return inverse_norms[:, None] * vectors[:, keep] / values[keep].sqrt()


class OrthogonalToSamples:
    """The constraint g ↦ g − Jᵀ (J Jᵀ)⁺ J g, on all layers at once."""

    is_hard = True

    def __init__(self, layers: Sequence[LinearMap], memory: Mapping[str, Gradients]) -> None:
        self.layers = list(layers)
        self.parameters = [p for layer in layers for p in layer.parameters]
        stored = [memory[layer.name] for layer in layers]
        self._whitening = whitening(stored).to(float64_device(layers[0].weight.device))
        self.size = self._whitening.shape[1]
        self._gradients = [
            {key: _grown(part, key, layer).to(layer.weight) for key, part in gradients.items()}
            for layer, gradients in zip(layers, stored, strict=True)
        ]

    def project_(self, tensors: Sequence[Tensor]) -> None:
        remaining = iter(tensors)
        groups = [[next(remaining) for _ in layer.parameters] for layer in self.layers]
        overlaps = self._whitening.new_zeros(len(self._whitening))
        matrices = [layer.matrix(group) for layer, group in zip(self.layers, groups, strict=True)]
        for matrix, stored in zip(matrices, self._gradients, strict=True):
            if "dense" in stored:
                overlap = stored["dense"] @ matrix.flatten()
            else:
                overlap = ((stored["delta"] @ matrix) * stored["rows"]).sum(1)
            overlaps += overlap.to(overlaps.device)
        coefficients = self._whitening @ (overlaps @ self._whitening)
        for index, (matrix, stored) in enumerate(zip(matrices, self._gradients, strict=True)):
            shares = coefficients.to(matrix.dtype).to(matrix.device)
            if "dense" in stored:
                matrix -= (shares @ stored["dense"]).view(matrix.shape)
            else:
                matrix -= (stored["delta"].T * shares) @ stored["rows"]
            self.layers[index].write_(groups[index], matrix)


def _grown(part: Tensor, key: str, layer: LinearMap) -> Tensor:
    size = sum(parameter.numel() for parameter in layer.parameters)
    columns = {"delta": len(layer.weight), "rows": layer.width, "dense": size}[key]
    return part if columns == part.shape[1] else F.pad(part, (0, columns - part.shape[1]))
