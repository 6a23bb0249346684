"""Looks at a model on one task's samples: which parts it uses, and what each layer sees."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from avalanche_dgp.attacks import FGSM, Attack
from avalanche_dgp.attacks.base import in_pixels
from avalanche_dgp.attacks.foreign import as_attack
from avalanche_dgp.core.moments import LayerMoments
from avalanche_dgp.errors import DivergenceError, IncompatibleError
from avalanche_dgp.integration.batches import Batch, Samples, task_batches
from avalanche_dgp.integration.plugin import Strategy
from avalanche_dgp.integration.structure import base_model, weighted_part
from avalanche_dgp.layers.linear_map import LinearMap, linear_maps
from avalanche_dgp.layers.tracing import called_modules, hidden_layers, used_outside_layers
from avalanche_dgp.models.routes import on_trained_routes
from avalanche_dgp.projection.collection import Collector, input_directions, require_memory
from avalanche_dgp.runtime.distributed import on_all_ranks, own_share
from avalanche_dgp.runtime.modes import differentiable_attention, evaluating, full_precision
from avalanche_dgp.runtime.randomness import private_randomness

# A batch has about this many input values, which bounds the memory that its patches take.
_VALUES_PER_BATCH = 2**19
_MAX_BATCH = 128
_TRACED_SAMPLES = 2
# The budget where no attack is known, as a share of the input's standard deviation.
_BUDGET = 0.1


@dataclass(frozen=True)
class Usage:
    """The modules in order of call, the parameters used, and why some cannot be projected."""

    modules: list[str]
    parameters: set[str]
    unprojectable: dict[str, str]


@dataclass(frozen=True)
class Survey:
    strategy: Strategy
    samples: Samples
    indices: list[int]
    seed: tuple[object, ...]

    @property
    def model(self) -> nn.Module:
        return self.strategy.model

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        with (
            evaluating(self.model),
            private_randomness("survey", *self.seed),
            full_precision(self.strategy.device),
            differentiable_attention(),
            on_trained_routes(self.model),
        ):
            yield

    def batches(self, indices: Sequence[int], size: int | None = None) -> Iterator[Batch]:
        if size is None:
            sample = next(self.batches(self.indices[:1], 1)).x
            size = max(1, min(_MAX_BATCH, _VALUES_PER_BATCH // sample.numel()))
        return task_batches(self.samples, indices, size, self.strategy)

    def usage(self, *, quick: bool, needs_derivatives: bool) -> Usage:
        """Trace a few samples of each task label; with `quick`, of the first one only."""
        model = base_model(self.model)
        layers = [layer for layer in linear_maps(model) if layer.weight.requires_grad]
        outside, traced = set(), set()
        with self.undisturbed(), called_modules(model) as called, hidden_layers(layers) as hidden:
            for batch in self.batches(self.indices[:_TRACED_SAMPLES] if quick else self.indices):
                if needs_derivatives and not batch.x.is_floating_point():
                    raise IncompatibleError(
                        f"This method differentiates by the input, which is {batch.x.dtype} here. "
                        "Give the model floating-point input, or use GPMPlugin."
                    )
                if batch.task not in traced:
                    traced.add(batch.task)
                    few = batch.select(slice(_TRACED_SAMPLES))
                    call = few.call(weighted_part(model)).output
                    outside |= used_outside_layers(layers, call, few.x)
        names: dict[torch.Tensor, str] = {p: name for name, p in model.named_parameters()}
        used = outside | {p for module in called.values() for p in module.parameters(recurse=False)}
        reasons: dict[str, str] = {}
        for layer in layers:
            used |= {*layer.parameters} if layer.module in called.values() else set()
            own = [names[parameter] for parameter in layer.parameters]
            if outside & {*layer.parameters}:
                reasons |= dict.fromkeys(own, "it is used outside its layer's forward")
            elif needs_derivatives and layer in hidden:
                reasons |= dict.fromkeys(own, "an autograd Function hides its input's derivative")
        return Usage(list(called), {names[p] for p in used if p in names}, reasons)

    def moments(
        self, layers: Sequence[LinearMap], jacobian: str | None, coarse: Collection[str] = ()
    ) -> dict[str, LayerMoments]:
        """By layer, or by group. Each rank takes a share of the samples, and all get the sum."""
        total: dict[str, LayerMoments] = {}
        for moments in on_all_ranks(
            partial(
                self._own_moments, Collector(layers, coarse, len(own_share(self.indices))), jacobian
            )
        ):
            for name, pair in moments.items():
                if total.setdefault(name, pair) is not pair:
                    for moment, part in zip(total[name], pair, strict=True):
                        moment.merge(part)
        for name, pair in total.items():
            require_finite(name, torch.tensor([m.total for m in pair], dtype=torch.float64))
        return total

    def require_memory(self, layers: Sequence[LinearMap]) -> None:
        """Fail before training if even one row per sample would not fit."""
        for layer in layers:
            require_memory(layer, len(self.indices))

    def _own_moments(self, collector: Collector, jacobian: str | None) -> dict[str, LayerMoments]:
        with self.undisturbed():
            for batch in self.batches(own_share(self.indices) if collector.layers else []):
                seeds = [(*self.seed, index) for index in batch.places.tolist()]
                forward = batch.call(weighted_part(self.model)).output
                collector.observe(forward, batch.x, input_directions(batch.x, jacobian, seeds))
        return collector.moments


@dataclass(frozen=True)
class AttackedSurvey(Survey):
    """Attacks what the model predicts, as the strategy does in training.

    Tokens, and inputs whose targets are no classes, stay as they are.
    """

    def batches(self, indices: Sequence[int], size: int | None = None) -> Iterator[Batch]:
        for number, batch in enumerate(super().batches(indices, size)):
            x = batch.x.clone()
            if batch.has_classes and x.is_floating_point() and x.min() < x.max():
                attack = self._attack(x, number)
                for part in batch._replace(places=torch.arange(len(x))).for_attacks():
                    forward = part.call(weighted_part(self.model))
                    if are_classes(logits := forward(part.x.clone()).detach()):
                        x[part.places] = attack(forward, part.x, logits.argmax(1)).detach()
            yield batch._replace(x=x)

    def _attack(self, x: torch.Tensor, turn: int) -> Attack:
        for plugin in self.strategy.plugins:
            is_defence = all(hasattr(plugin, name) for name in ("against", "mean", "std"))
            if is_defence and (known := plugin.attacks(self.strategy)):
                return in_pixels(as_attack(known[turn % len(known)]), plugin.mean, plugin.std)
        return FGSM(eps=_BUDGET * float(x.std()), bounds=(float(x.min()), float(x.max())))


def are_classes(output: torch.Tensor) -> bool:
    return output.ndim == 2 and output.shape[1] > 1


def require_finite(layer: str, values: torch.Tensor) -> None:
    if not values.isfinite().all():
        raise DivergenceError(
            f"Layer {layer!r} received NaN or infinite values, so this task was not added to the "
            "plugin's memory, which is intact. Check the data for NaN, or lower the learning rate "
            "or the IGR weight and go back to the last good weights."
        )
