import copy
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

from avalanche_dgp import DGPPlugin, GPMPlugin, OGDPlugin, SpaceDecouplingPlugin, TRGPPlugin
from avalanche_dgp.errors import (
    DataError,
    DivergenceError,
    LayerTooWideError,
    OptionError,
    StateError,
)
from tests.support import (
    benchmark_of,
    exact_dgp,
    forgetting,
    mlp,
    random_tasks,
    strategy_of,
    weights,
)


def after_one_task(plugin=None):
    strategy = strategy_of(mlp(), [plugin or exact_dgp()])
    strategy.train(benchmark_of(random_tasks()).train_stream[0])
    return strategy, strategy.plugins[0]


def assert_same_memory(plugin, state):
    assert plugin.state.tasks_seen == state["tasks_seen"]
    torch.testing.assert_close(plugin.state_dict()["memories"], state["memories"], rtol=0, atol=0)


def test_an_empty_experience():
    strategy, plugin = after_one_task()
    state, experience = plugin.state_dict(), benchmark_of(random_tasks()).train_stream[1]
    experience._dataset = experience.dataset.subset([])
    with pytest.raises(DataError, match="no samples"):
        strategy.train(experience)
    assert_same_memory(plugin, state)


@pytest.mark.parametrize("kind", [DGPPlugin, OGDPlugin])
def test_nan_activations_leave_the_memory_intact_and_training_can_go_on(kind):
    strategy, plugin = after_one_task(kind())
    state, good = plugin.state_dict(), copy.deepcopy(strategy.model.state_dict())
    tasks = random_tasks()
    tasks[1][0][0, 0] = torch.nan
    with pytest.raises(DivergenceError, match="intact"):
        strategy.train(benchmark_of(tasks).train_stream[1])
    assert_same_memory(plugin, state)
    strategy.model.load_state_dict(good)
    strategy.train(benchmark_of(random_tasks()).train_stream[1])
    assert plugin.state.tasks_seen == 2
    assert weights(strategy.model).isfinite().all()


def test_fewer_samples_than_asked_for():
    assert after_one_task(GPMPlugin(threshold=1, n_samples=1000))[1].subspace_sizes()["1"] == 6
    assert after_one_task(GPMPlugin(threshold=1, n_samples=2))[1].subspace_sizes()["1"] == 2


@pytest.mark.parametrize("kind", [DGPPlugin, TRGPPlugin, SpaceDecouplingPlugin, OGDPlugin])
def test_dead_layers(kind):
    model, plugin = mlp(bias=False, activation=nn.ReLU), kind()
    nn.init.zeros_(model[1].weight)
    strategy_of(model, [plugin]).train(benchmark_of(random_tasks()).train_stream)
    assert weights(model).isfinite().all()
    assert kind is OGDPlugin or plugin.subspace_sizes()["3"] == 0


@pytest.mark.parametrize(
    "options",
    [
        {"exclude": "haed"},
        {"freeze": ["9"]},
        {"threshold": {"fc": 0.9}},
        {"gradient_threshold": {"x*": 1}},
    ],
)
def test_a_pattern_that_matches_nothing_is_refused_before_training(options):
    strategy = strategy_of(mlp(), [DGPPlugin(**options)])
    before = weights(strategy.model)
    with pytest.raises(OptionError, match="matches nothing"):
        strategy.train(benchmark_of(random_tasks()).train_stream)
    assert torch.equal(weights(strategy.model), before)


@pytest.mark.parametrize(
    "options",
    [
        {"threshold": 0},
        {"threshold": 97},
        {"threshold": [0.9, 0.9]},
        {"threshold": float("nan")},
        {"threshold_step": -1},
        {"compression_threshold": {"1": 2}},
        {"jacobian": "full"},
        {"n_samples": 0},
        {"n_samples": 2.5},
        {"exclude": [3]},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        DGPPlugin(**options)


@pytest.mark.parametrize("other", [lambda: mlp(width=20), lambda: nn.Sequential(mlp())])
def test_state_from_another_model(other):
    state = after_one_task()[1].state_dict()
    plugin = DGPPlugin()
    with pytest.raises(StateError, match="another model"):
        plugin.load_state_dict(state, other())
    assert plugin.state.tasks_seen == 0
    plugin.load_state_dict(state)
    with pytest.raises(StateError, match="another model"):
        strategy_of(other(), [plugin]).train(benchmark_of(random_tasks()).train_stream)
    assert_same_memory(plugin, state)


def test_state_from_other_weights_is_refused_until_they_are_accepted():
    plugin, second = DGPPlugin(), benchmark_of(random_tasks()).train_stream[1]
    plugin.load_state_dict(after_one_task()[1].state_dict())
    strategy = strategy_of(mlp(), [plugin])
    with pytest.raises(StateError, match="not those that the last task ended with"):
        strategy.train(second)
    assert strategy.clock.train_iterations == 0
    plugin.accept_weights()
    strategy.train(second)
    assert plugin.state.tasks_seen == 2


def test_state_from_another_method_or_a_later_release():
    _, plugin = after_one_task()
    state = plugin.state_dict()
    with pytest.raises(StateError, match="same kind"):
        GPMPlugin().load_state_dict(state)
    with pytest.raises(StateError, match="Upgrade"):
        plugin.load_state_dict({**state, "version": 99})
    with pytest.raises(StateError, match="format"):
        plugin.load_state_dict(mlp().state_dict())
    assert_same_memory(plugin, state)


def test_a_layer_too_wide_for_memory_is_refused_before_training(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**24))
    tasks = random_tasks((100_000,), (6, 6))
    strategy = strategy_of(mlp(100_000, 4), [exact_dgp()])
    with pytest.raises(LayerTooWideError, match=r"freeze=\['1'\]"):
        strategy.train(benchmark_of(tasks).train_stream)
    assert strategy.clock.train_iterations == 0
    assert forgetting(strategy_of(mlp(100_000, 4), [exact_dgp(freeze="1")]), tasks).drift < 1e-4


def test_a_very_wide_layer_needs_no_square_matrix():
    strategy = strategy_of(
        nn.Linear(200_000, 3), [exact_dgp()], lambda m: torch.optim.SGD(m.parameters(), 1e-4)
    )
    assert forgetting(strategy, random_tasks((200_000,), (6, 6))).drift < 1e-3
