"""Trust Region Gradient Projection (Lin, Yang, Fan and Zhang 2022)."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_dgp.core.moments import ROUND_OFF
from avalanche_dgp.core.subspace import strongest_indices
from avalanche_dgp.errors import IncompatibleError
from avalanche_dgp.integration import online
from avalanche_dgp.integration.adapter import ModelCall, loss_of
from avalanche_dgp.integration.batches import random_subset
from avalanche_dgp.integration.ddp import replace_model
from avalanche_dgp.integration.structure import base_model, local_model
from avalanche_dgp.layers.linear_map import LinearMap
from avalanche_dgp.methods.dgp import DGPPlugin
from avalanche_dgp.methods.gpm import GPMPlugin
from avalanche_dgp.models.task_routing import MethodWrapper
from avalanche_dgp.projection.method import Observation, Wrapper
from avalanche_dgp.projection.plugin import ProjectionPlugin
from avalanche_dgp.projection.state import Memory, ProjectionState
from avalanche_dgp.projection.survey import Survey
from avalanche_dgp.projection.wrapping import WrappingPlugin
from avalanche_dgp.registry import METHODS
from avalanche_dgp.runtime import options, shortcuts
from avalanche_dgp.runtime.distributed import from_main_rank
from avalanche_dgp.runtime.modes import also_when_recomputed
from avalanche_dgp.runtime.patching import patched

_TASK_BASIS = "task_basis."


@dataclass
class TRGP(Wrapper):
    trust_threshold: float
    max_regions: int
    trust_samples: int

    def remember(self, memory: Memory, seen: Observation) -> Memory:
        """The task's own basis is the part of the subspace, old or new, that matters most to it."""
        updated = self.base.remember(memory, seen)
        whole = self.protected(updated).basis
        chosen = torch.zeros(whole.shape[1], dtype=torch.bool)
        for moment, share in self.demands(seen):
            energy, total = moment.along(whole), moment.total
            strongest = strongest_indices(energy, share * total)
            chosen[strongest[energy[strongest] > ROUND_OFF * total]] = True
        older = {key: basis for key, basis in memory.items() if key.startswith(_TASK_BASIS)}
        return {**older, **updated, f"{_TASK_BASIS}{seen.task_index}": whole[:, chosen].float()}

    def wrap(self, model: nn.Module) -> "TrustRegionModel":
        return model if isinstance(model, TrustRegionModel) else TrustRegionModel(model)

    def prepare(self, survey: Survey, layers: list[LinearMap], state: ProjectionState) -> None:
        strategy = survey.strategy
        labels = online.task_labels(strategy.experience)
        if len(labels) != 1 or labels & set(state.task_labels):
            raise IncompatibleError(
                "TRGP keeps weights per task, so each experience needs one task label of its own. "
                "Build the benchmark with task labels (return_task_id=True), or use GPMPlugin."
            )
        (task,) = labels
        model = self.wrap(local_model(strategy))
        model.adaptation(strategy.experience)
        # A region scales the columns of a plain weight matrix.
        plain = [layer for layer in layers if layer.groups == 1 and layer.rule.can_be_per_task]
        layers = [layer for layer in plain if layer.name in state.memories]
        if layers and not model.regions_of(task):
            names = {parameter: name for name, parameter in model.model.named_parameters()}
            chosen = from_main_rank(self._related_tasks(survey, layers, state))
            for layer in layers:
                for key in chosen.get(layer.name, []):
                    basis = state.memories[layer.name][key].to(layer.weight, copy=True)
                    region = TrustRegion(task, [names[p] for p in layer.parameters], basis)
                    model.regions.append(region)
        for region in model.regions_of():
            region.offset.requires_grad_(region.task == task)
        enrol_regions(model, strategy.optimizer)
        replace_model(strategy, model)

    def _related_tasks(
        self, survey: Survey, layers: list[LinearMap], state: ProjectionState
    ) -> dict[str, list[str]]:
        strategy, dataset, seed = survey.strategy, survey.samples, ("trust", *survey.seed)
        size = max(self.trust_samples, strategy.train_mb_size)
        indices = random_subset(len(dataset), size, *seed)
        survey = Survey(strategy, dataset, indices, seed)
        parameters = [p for layer in layers for p in layer.parameters]
        with survey.undisturbed(), torch.enable_grad():
            batch = next(survey.batches(indices, len(indices)))
            loss = loss_of(strategy, batch.call(base_model(strategy)), batch.x, batch.y)
            found = torch.autograd.grad(loss, parameters, materialize_grads=True)
        gradients = dict(zip(parameters, found, strict=True))
        return {
            layer.name: self._most_related(
                layer.matrix([gradients[p] for p in layer.parameters]), state.memories[layer.name]
            )
            for layer in layers
        }

    def _most_related(self, gradient: Tensor, memory: Memory) -> list[str]:
        overlaps = {
            key: float((gradient @ basis.to(gradient)).norm())
            for key, basis in memory.items()
            if key.startswith(_TASK_BASIS)
        }
        needed = self.trust_threshold * float(gradient.norm())
        related = [key for key, overlap in overlaps.items() if overlap > needed]
        return sorted(related, key=lambda key: -overlaps[key])[: self.max_regions]


@METHODS.register("trgp", "dgp+trgp")
class TRGPPlugin(WrappingPlugin):
    """Lets each task rescale the frozen weights inside the subspaces of related old tasks.

    The scales belong to the task, so `strategy.model` becomes a `TrustRegionModel`: predict and
    attack with `strategy.model(x, task_label)`.

    Args:
        trust_threshold: an old task is related if its subspace holds this share of the norm of
            the new task's gradient.
        max_regions: the most old tasks to use per layer.
        trust_samples: that gradient is of one batch of this many samples, or of the strategy's
            batch size if that is larger.
    """

    suffix, accepted_bases = "trgp", (GPMPlugin, DGPPlugin)

    def __init__(
        self,
        base: ProjectionPlugin | None = None,
        *,
        trust_threshold: float = 0.5,
        max_regions: int = 2,
        trust_samples: int = 64,
        **gpm_options: Any,
    ) -> None:
        wrapper = partial(
            TRGP,
            trust_threshold=options.number("trust_threshold", trust_threshold, high=1),
            max_regions=options.whole("max_regions", max_regions, low=0),
            trust_samples=options.whole("trust_samples", trust_samples),
        )
        super().__init__(wrapper, base, gpm_options)


class TrustRegion(nn.Module):
    """One task's learnt scaling of one layer inside the subspace of an older task."""

    basis: Tensor

    def __init__(self, task: int, parameter_names: Sequence[str], basis: Tensor) -> None:
        super().__init__()
        self.task, self.parameter_names = task, tuple(parameter_names)
        self.register_buffer("basis", basis)
        # Q − I is what we learn, so that weight decay pulls Q to the identity.
        self.offset = nn.Parameter(basis.new_zeros(basis.shape[1], basis.shape[1]))

    def forward(self, matrix: Tensor) -> Tensor:
        return matrix @ self.basis @ self.offset @ self.basis.T

    def of_rows(self, rows: Tensor) -> Tensor:
        """R (W B O Bᵀ)ᵀ is (R B Oᵀ Bᵀ) Wᵀ, which is cheaper while R has fewer rows than W."""
        return rows @ self.basis @ self.offset.T @ self.basis.T


class TrustRegionModel(MethodWrapper):
    """Runs `model` with the task's weights W + Σ W B (Q − I) Bᵀ, in training, tests and attacks."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.regions = model, nn.ModuleList()

    def adaptation(self, experience: Any) -> None:
        if self.training:
            self.known_train_tasks_labels |= set(getattr(experience, "task_labels", ()))

    def regions_of(self, task: int | None = None) -> list[TrustRegion]:
        regions = (region for region in self.regions if isinstance(region, TrustRegion))
        return [region for region in regions if task is None or region.task == task]

    def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
        by_layer: dict[tuple[str, ...], list[TrustRegion]] = {}
        for region in self.regions_of(task_label):
            by_layer.setdefault(region.parameter_names, []).append(region)
        # Each is an owner, a name, and what stands there for this task.
        stand_ins = [each for regions in by_layer.values() for each in self._stand_ins(regions)]
        with also_when_recomputed(partial(_all_patched, stand_ins)):
            return ModelCall(self.model, task_label).output(x)

    def _stand_ins(self, regions: list[TrustRegion]) -> list[tuple[Any, str, Any]]:
        owner = self.model.get_submodule(regions[0].parameter_names[0].rpartition(".")[0])
        if type(owner) is nn.Linear:
            return [(owner, "forward", partial(self._scaled_linear, owner, owner.forward, regions))]
        return self._scaled_weights(regions)

    def _scaled_linear(
        self, layer: nn.Linear, usual: Any, regions: list[TrustRegion], input: Tensor
    ) -> Tensor:
        is_thin = not torch.compiler.is_exporting() and input.shape[:-1].numel() < len(layer.weight)
        if not (is_thin and shortcuts.take("scaled inputs")):
            with _all_patched(self._scaled_weights(regions)):
                return F.linear(input, layer.weight, layer.bias)
        scales_bias = len(regions[0].parameter_names) == 2
        rows = F.pad(input, (0, 1), value=1.0) if scales_bias else input
        change: Any = sum(region.of_rows(rows) for region in regions)
        output = usual(input + change[..., : layer.in_features])
        return output + change[..., -1:] * layer.bias if scales_bias else output

    def _scaled_weights(self, regions: list[TrustRegion]) -> list[tuple[Any, str, Any]]:
        names = regions[0].parameter_names
        shared = [self.model.get_parameter(name) for name in names]
        scaled = matrix = torch.cat([p.reshape(len(p), -1) for p in shared], dim=1)
        for region in regions:
            scaled = scaled + region(matrix)
        parts = scaled.split([p.shape[1:].numel() for p in shared], dim=1)
        return [
            (self.model.get_submodule(owner)._parameters, attribute, part.reshape(parameter.shape))
            for (owner, _, attribute), parameter, part in zip(
                (n.rpartition(".") for n in names), shared, parts, strict=True
            )
        ]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Note each region's task and parameters, as tensors like the rest of a state dict."""
        for index, region in enumerate(self.regions_of()):
            label = " ".join([str(region.task), *region.parameter_names]).encode()
            destination[f"{prefix}labels.{index}"] = torch.tensor(list(label), dtype=torch.uint8)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        labels: list[list[str]] = []
        while (label := state_dict.pop(f"{prefix}labels.{len(labels)}", None)) is not None:
            labels.append(bytes(label.tolist()).decode().split(" "))
        for index in range(len(self.regions), len(labels)):
            task, *names = labels[index]
            basis = state_dict[f"{prefix}regions.{index}.basis"].to(next(self.parameters()))
            self.regions.append(TrustRegion(int(task), names, basis.clone()))
        super()._load_from_state_dict(state_dict, prefix, *args)


@contextmanager
def _all_patched(stand_ins: list[tuple[Any, str, Any]]) -> Iterator[None]:
    with ExitStack() as patches:
        for stand_in in stand_ins:
            patches.enter_context(patched(*stand_in))
        yield


def enrol_regions(model: TrustRegionModel, optimizer: torch.optim.Optimizer) -> None:
    """Each scale joins the parameter group of the weight that it scales."""
    groups = {p: group for group in optimizer.param_groups for p in group["params"]}
    for region in model.regions_of():
        if region.offset not in groups:
            groups[model.model.get_parameter(region.parameter_names[0])]["params"].append(
                region.offset
            )
