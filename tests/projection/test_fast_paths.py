"""Each shortcut gives what the plain path gives."""

import copy
from dataclasses import replace

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import EWCPlugin
from torch import nn

from avalanche_dgp import DGPPlugin, IGRPlugin, SGPPlugin, SoftDGPPlugin, without_shortcuts
from avalanche_dgp.projection.shortcuts import thin_gradient
from avalanche_dgp.runtime import shortcuts
from tests.support import benchmark_of, mlp, random_tasks, relative, strategy_of, weights


class Reuses(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.twice, self.last = nn.Linear(24, 32), nn.Linear(32, 32), nn.Linear(32, 3)

    def forward(self, x):
        x = self.twice(self.first(x).relu_())
        return self.last(self.twice(x[:, None].tanh())[:, 0] + x)  # once thin, once not


@pytest.fixture
def taken(monkeypatch):
    """Every layer counts as large."""
    monkeypatch.setattr(thin_gradient, "_WORTHWHILE", 0)
    shortcuts.taken.clear()
    return shortcuts.taken


def trained(model, plugins, **options):
    torch.manual_seed(0)
    strategy = strategy_of(copy.deepcopy(model), plugins, **options)
    strategy.train(benchmark_of(random_tasks(sizes=(6, 12, 12), dtype=torch.float64)).train_stream)
    return weights(strategy.model)


@pytest.mark.parametrize("igr", [0, 1])
@pytest.mark.parametrize("method", [DGPPlugin, SGPPlugin, lambda: DGPPlugin(freeze="*.bias")])
@pytest.mark.parametrize("network", [mlp, Reuses])
def test_thin_factors_equal_the_dense_projection(network, method, igr, taken):
    model = network().double()
    with without_shortcuts():
        plain = trained(model, [method(), *[IGRPlugin()] * igr])
    assert not taken
    assert relative(trained(model, [method(), *[IGRPlugin()] * igr]), plain) < 1e-9
    assert "thin gradient" in taken
    assert relative(trained(model, [IGRPlugin()] * igr), plain) > 1e-3


def test_thin_factors_with_adam(taken):
    model, adam = mlp().double(), lambda m: torch.optim.Adam(m.parameters(), 0.01)
    with without_shortcuts():
        plain = trained(model, [DGPPlugin(), IGRPlugin()], optimizer=adam)
    assert relative(trained(model, [DGPPlugin(), IGRPlugin()], optimizer=adam), plain) < 1e-6
    assert "thin gradient" in taken


def test_a_full_rank_penalty_falls_back(taken):
    trained(mlp().double(), [DGPPlugin(), EWCPlugin(1.0)])
    assert "thin gradient" not in taken


def test_a_layer_that_cannot_move_gets_no_gradient_computed():
    model, computed = mlp(), []
    model[1].weight.register_hook(lambda gradient: computed.append(gradient))
    strategy = strategy_of(model, [DGPPlugin(freeze="1"), IGRPlugin()])
    stream = benchmark_of(random_tasks()).train_stream
    strategy.train(stream[0])
    assert computed
    computed.clear()
    strategy.train(stream[1])
    assert not computed
    assert model[1].weight.requires_grad


def test_a_step_never_reads_a_value_back_from_the_device(taken):
    """Such a read is what makes the host wait for a GPU."""

    class Profile(SupervisedPlugin):
        def before_training_iteration(self, strategy, **kwargs):
            self.profile = torch.profiler.profile().__enter__()

        def after_training_iteration(self, strategy, **kwargs):
            self.profile.__exit__(None, None, None)

    strategy = strategy_of(mlp(), [DGPPlugin(), IGRPlugin(), Profile()], train_epochs=1)
    strategy.train(benchmark_of(random_tasks()).train_stream)
    operations = {event.name for event in strategy.plugins[2].profile.events()}
    assert "aten::addmm_" in operations
    assert not operations & {"aten::item", "aten::nonzero", "aten::_unique2"}


@pytest.mark.parametrize("scale", [1, 0.5])
def test_the_pull_passes_the_projector_as_the_step_does(scale, taken):
    class Scaled(SoftDGPPlugin):
        def projector(self, memory):
            return replace(super().projector(memory), scale=scale)

    model = mlp().double()
    with without_shortcuts():
        plain = trained(model, [Scaled(first_layer="shared")], train_epochs=20)
    assert relative(trained(model, [Scaled(first_layer="shared")], train_epochs=20), plain) < 1e-7
    assert ("gradient only" in taken) == (scale == 1)
