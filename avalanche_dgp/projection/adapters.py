"""Adapters inside the free subspace, after InfLoRA (Liang and Li 2024).

Whatever the up-projection learns, the layer changes only along the rows of the down-projection. So
no step needs projecting.
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from avalanche_dgp.layers.adapters import Adapter
from avalanche_dgp.projection.method import Method
from avalanche_dgp.projection.state import ProjectionState
from avalanche_dgp.projection.survey import Survey


def aim(
    method: Method, state: ProjectionState, survey: Survey, adapters: Sequence[Adapter]
) -> None:
    """Point each at the new task's strongest input directions that the memory leaves free."""
    moments = survey.moments(adapters, None, [adapter.name for adapter in adapters])
    for adapter in adapters:
        adapter.merge()
        survey.strategy.optimizer.state.pop(adapter.up, None)  # it was for other directions
        free = torch.eye(adapter.width, dtype=torch.float64)
        if memory := state.memories.get(adapter.name):
            free = method.projector(memory).matrix()
        rows = torch.zeros(adapter.down.shape, dtype=torch.float64)
        if adapter.name in moments:
            directions, energy = moments.pop(adapter.name).inputs.leading()
            left = free @ directions * energy.sqrt()
            strongest = torch.linalg.eigh(left @ left.T).eigenvectors.T.flip(0)[: len(rows)]
            # Unit rows on the strongest directions would multiply the rate that suits plain LoRA.
            excess = (strongest @ directions).square() @ (energy / energy.sum()) * adapter.width
            rows[: len(strongest)] = strongest @ free / excess.clamp(min=1).sqrt()[:, None]
        with torch.no_grad():
            adapter.down.copy_(rows)


def save_whole(model: nn.Module) -> None:
    """peft would save the adapters alone, which are empty once they are merged."""
    for module in model.modules():
        if any(kind.__name__ == "PeftModel" for kind in type(module).__mro__):
            vars(module)["save_pretrained"] = partial(_save_merged, module)


def _save_merged(model: Any, folder: Any, **options: Any) -> None:
    copy.deepcopy(model).merge_and_unload().save_pretrained(folder, **options)
