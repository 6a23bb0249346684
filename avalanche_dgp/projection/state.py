"""What a projection plugin remembers, and the format that it is stored in."""

import copy
import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_dgp.errors import StateError
from avalanche_dgp.layers.linear_map import LinearMap
from avalanche_dgp.projection.guard import own_buffers, tensors_of
from avalanche_dgp.projection.reservoir import Reservoir
from avalanche_dgp.runtime.storage import require_format

Memory = dict[str, Tensor]
FORMAT, VERSION = "avalanche-dgp plugin state", 1


def group_key(layer: str, group: int) -> str:
    """Where the memory of one group of a layer is kept."""
    return f"{layer}[{group}]"


def layer_of(key: str) -> str:
    return re.sub(r"\[\d+\]$", "", key)


@dataclass(frozen=True)
class ProjectionState:
    """Replaced whole after each task, so a failed update loses nothing. Keys are names."""

    tasks_seen: int = 0
    task_labels: list[int] = field(default_factory=list)
    memories: dict[str, Memory] = field(default_factory=dict)
    # The inputs of each layer that has a memory, or of one of its groups.
    widths: dict[str, int] = field(default_factory=dict)
    # Parameters, and modules with running statistics, that a finished task depends on.
    used: list[str] = field(default_factory=list)
    held_statistics: list[str] = field(default_factory=list)
    # Why a registered layer's parameter must be frozen instead of projected.
    unprojectable: dict[str, str] = field(default_factory=dict)
    # For a growing classifier, the rows of the classes seen so far.
    old_rows: dict[str, list[int]] = field(default_factory=dict)
    # The number of rows and the norm of each projected weight, to notice outside changes.
    fingerprints: dict[str, list[float]] = field(default_factory=dict)
    # Role, note and layer of each parameter.
    roles: dict[str, list[str]] = field(default_factory=dict)
    # The samples of an online task that has not ended yet.
    reservoir: Reservoir = field(default=Reservoir())
    # The classes seen so far, and the head that rehearsal needs free in order to add more.
    classes: list[int] = field(default_factory=list)
    rehearsed: list[str] = field(default_factory=list)
    # Task labels come back, so per-task layers have a memory too, and go on learning.
    revisits: bool = False

    def to_dict(self, method: str) -> dict[str, Any]:
        """As in torch's own, the memories' tensors are not copied, for they may take gigabytes."""
        memories = {name: dict(memory) for name, memory in self.memories.items()}
        content = asdict(replace(self, memories={})) | {"memories": memories}
        return {"format": FORMAT, "version": VERSION, "method": method, **content}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], method: str) -> "ProjectionState":
        require_format(stored, FORMAT, VERSION)
        if stored.get("method") != method:
            raise StateError(
                f"The state was saved by the method {stored.get('method')!r}, and this plugin is "
                f"{method!r}. Load it into a plugin of the same kind."
            )
        reservoir = Reservoir(**stored.get("reservoir", {}))
        stored = {
            "classes": [],
            "rehearsed": [],
            "revisits": False,
            **stored,
            "reservoir": reservoir,
        }
        if missing := [f.name for f in fields(cls) if f.name not in stored]:
            raise StateError(f"The state lacks {', '.join(missing)}. Restore it from a copy.")
        content = copy.deepcopy({f.name: stored[f.name] for f in fields(cls)})
        for layer, memory in content["memories"].items():
            for key, tensor in memory.items():
                if not isinstance(tensor, Tensor) or not tensor.isfinite().all():
                    raise StateError(f"The memory of {layer!r} is damaged. Restore it from a copy.")
                memory[key] = tensor.cpu()
        return cls(**content)

    def memories_of(self, layer: LinearMap) -> dict[int, Memory]:
        """By group. A stored state may have one memory for all groups, which protects each."""
        if layer.name in self.memories:
            return dict.fromkeys(range(layer.groups), self.memories[layer.name])
        keys = {group: group_key(layer.name, group) for group in range(layer.groups)}
        return {group: self.memories[key] for group, key in keys.items() if key in self.memories}

    def rows_to_keep(self, layer: str, parameter: Tensor) -> list[int] | None:
        """The old classes' rows of a growing classifier, or None if all rows are old."""
        rows = self.old_rows.get(layer)
        return None if rows is None or len(rows) == len(parameter) else rows

    def by_layer(self) -> dict[str, list[Memory]]:
        layers: dict[str, list[Memory]] = {}
        for key, memory in self.memories.items():
            layers.setdefault(layer_of(key), []).append(memory)
        return layers

    def total_widths(self) -> dict[str, int]:
        """Summed over the groups that have a memory."""
        return {name: self.widths[name] * len(groups) for name, groups in self.by_layer().items()}

    def require_model(self, model: nn.Module, layers: list[LinearMap]) -> None:
        parameters = dict(model.named_parameters())
        problems = [f"{name!r} is missing" for name in self.used if name not in parameters]
        problems += [
            f"{layer.name!r} has {layer.width} inputs (with a trainable bias), not {width}"
            for layer in layers
            if (width := self.widths.get(layer.name, layer.width)) != layer.width
        ]
        if problems:
            raise StateError(
                f"The plugin's memory belongs to another model: {'; '.join(problems[:5])}. Give "
                "it the model that it was trained with, or use a new plugin for this one."
            )

    def require_weights(self, layers: list[LinearMap]) -> None:
        for layer in layers:
            rows, norm = self.fingerprints.get(layer.name, [0, 0])
            if rows and not math.isclose(fingerprint(layer, int(rows))[1], norm, rel_tol=1e-5):
                raise StateError(
                    f"The weights of {layer.name!r} are not those that the last task ended with, "
                    "so the memory would protect the wrong thing. Load the model's state as well. "
                    "If you changed them on purpose, call the plugin's accept_weights()."
                )


class Checksums:
    """Notices a write to any weight or statistic that finished tasks depend on."""

    def __init__(self, model: nn.Module, state: ProjectionState) -> None:
        names = {*state.used, *own_buffers(model, state.held_statistics)}
        tensors = {name: t for name, t in tensors_of(model).items() if name in names}
        self._model, self._sizes = model, {name: t.numel() for name, t in tensors.items()}
        self._kinds, self._sums = self._read()

    def belong_to(self, model: nn.Module) -> bool:
        return model is self._model and self._read()[0] == self._kinds

    def have_changed(self) -> bool:
        return self._read()[1] != self._sums

    def _read(self) -> tuple[list[object], list[float]]:
        now = tensors_of(self._model)
        # A head may have grown since.
        parts = [now[n].detach().flatten()[:size] for n, size in self._sizes.items() if n in now]
        return [(t.dtype, t.device) for t in parts], [float(t.sum()) for t in parts]


def fingerprint(layer: LinearMap, rows: int | None = None) -> list[float]:
    weight = layer.weight.detach()[:rows]
    return [
        len(weight),
        float(torch.linalg.vector_norm(weight.flatten(1), dim=1).cpu().double().sum()),
    ]
