import pytest
import torch

from avalanche_dgp.core import decoupling
from avalanche_dgp.core.subspace import Subspace

AXES = torch.eye(6).double()


def test_intersection_keeps_only_small_principal_angles():
    tilted = torch.stack([AXES[0] * 0.96 + AXES[4] * 0.28, AXES[1] * 0.6 + AXES[5] * 0.8], dim=1)
    common = decoupling.intersection(AXES[:, :3], tilted, 0.9)
    torch.testing.assert_close(common.abs(), AXES[:, :1])
    assert decoupling.intersection(AXES[:, :3], tilted, 0.5).shape[1] == 2


def test_influence_is_the_mean_number_of_tasks_that_use_a_direction():
    uses = Subspace(AXES[:, :3], torch.tensor([3.0, 2, 1]).double())
    assert decoupling.influence(uses.select(torch.tensor([0, 1])), uses) == pytest.approx(2.5)
    assert decoupling.influence(Subspace(AXES[:, 4:], torch.ones(2)), uses) == 0
