"""Whatever a plugin reads, copies or restores in the middle of training is an ordinary model."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import avalanche_dgp as dgp
from avalanche_dgp.projection.shortcuts import thin_gradient
from tests.support import (
    benchmark_of,
    exact_dgp,
    mlp,
    plugin_with,
    random_tasks,
    relative,
    strategy_of,
    weights,
)

TASKS = random_tasks(dtype=torch.float64)
STREAM = benchmark_of(TASKS).train_stream


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


@pytest.mark.parametrize("callback", ["after_update", "before_training_iteration"])
def test_a_state_dict_that_was_taken_earlier_shows_corrected_weights(monkeypatch, callback):
    def drifts(*method):
        def read(strategy):
            output = torch.func.functional_call(model, views, TASKS[0][0])
            found.append(output.detach())

        torch.manual_seed(0)
        model, found = mlp().double(), []
        views = model.state_dict()
        strategy = strategy_of(model, [plugin_with(**{callback: read}), *method], adam)
        strategy.train(STREAM[0])
        old, found = model(TASKS[0][0]), []
        strategy.train(STREAM[1])
        return max(relative(output, old) for output in found)

    monkeypatch.setattr(thin_gradient, "_WORTHWHILE", 0)
    assert drifts(exact_dgp()) < 1e-9 < 1e-2 < drifts()


@pytest.mark.parametrize("callback", ["after_update", "before_training_iteration", "before_update"])
def test_a_state_that_is_restored_in_mid_epoch_stays(callback):
    def restore(strategy):
        if strategy.clock.train_exp_iterations == 4 and best:
            assert relative(weights(model), start) > 1e-3
            model.load_state_dict(best)
            strategy.optimizer.param_groups[0]["lr"] = 0

    model, best = mlp().double(), {}
    strategy = strategy_of(model, [plugin_with(**{callback: restore}), dgp.SoftDGPPlugin()], adam)
    strategy.train(STREAM[0])
    best, start = copy.deepcopy(model.state_dict()), weights(model)
    strategy.train(STREAM[1])
    assert relative(weights(model), start) < 1e-12


@pytest.mark.parametrize("callback", ["after_forward", "after_update", "after_training_exp"])
@pytest.mark.parametrize(
    "clone",
    [copy.deepcopy, lambda m: AveragedModel(m).module, lambda m: pickle.loads(pickle.dumps(m))],
)
def test_a_copy_has_nothing_of_ours(clone, callback):
    model, copies = nn.Sequential(nn.Linear(24, 8), nn.BatchNorm1d(8), mlp(8)).double(), []
    attributes = [sorted(vars(module)) for module in copy.deepcopy(model).modules()]
    spy = plugin_with(**{callback: lambda strategy: copies.append(clone(model))})
    strategy_of(model, [dgp.SoftDGPPlugin(), spy]).train(STREAM)
    assert [sorted(vars(module)) for module in copies[-1].modules()] == attributes
    assert copies[-1].train()[1].training
    assert all(parameter.requires_grad for parameter in copies[-1].parameters())
