"""Adapters inside the free subspace, after InfLoRA (Liang and Li 2024).

Whatever the up-projection learns, the layer changes only along the rows of the down-projection. So
no step needs projecting.
"""

from collections.abc import Sequence

import torch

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
        rows = torch.zeros(len(adapter.down), adapter.width, dtype=torch.float64)
        if adapter.name in moments:
            directions, energy = moments.pop(adapter.name).inputs.leading()
            left = free @ directions * energy.sqrt()
            strongest = torch.linalg.eigh(left @ left.T).eigenvectors.T.flip(0)[: len(rows)]
            # Unit rows on the strongest directions would multiply the rate that suits plain LoRA.
            excess = (strongest @ directions).square() @ (energy / energy.sum()) * adapter.width
            rows[: len(strongest)] = strongest @ free / excess.clamp(min=1).sqrt()[:, None]
        with torch.no_grad():
            adapter.down.copy_(rows.view(adapter.down.shape))
