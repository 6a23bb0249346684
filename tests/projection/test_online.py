"""Streams of small experiences."""

import pytest
import torch
from avalanche.benchmarks.scenarios.online import split_online_stream
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import avalanche_dgp as dgp
from avalanche_dgp.benchmarks import load_digits, permuted_benchmark
from avalanche_dgp.core.change import has_changed
from avalanche_dgp.metrics import measure_robustness
from tests.support import benchmark_of, mlp, random_tasks, relative, strategy_of, weights


@pytest.mark.parametrize("one_by_one", [False, True])
def test_hidden_boundaries_protect_as_known_ones_do(one_by_one):
    benchmark = permuted_benchmark(load_digits(), 3, scenario="domain", train_samples=900)

    def first_task(plugins, boundaries):
        torch.manual_seed(0)
        model = mlp(64, 64, 10, activation=nn.ReLU)
        strategy = strategy_of(model, plugins, adam, train_epochs=2, train_mb_size=30)
        stream = split_online_stream(benchmark.train_stream, 30, access_task_boundaries=boundaries)
        for part in stream if one_by_one else [stream]:
            strategy.train(part)
        return measure_robustness(model, benchmark.test_stream[0].dataset, [])["clean"].accuracy

    hidden = first_task([plugin := dgp.GPMPlugin()], False)
    assert plugin.state.tasks_seen == 3 - one_by_one
    assert hidden > first_task([dgp.GPMPlugin()], True) - 0.02 > first_task([], False) + 0.1


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


@given(st.integers(0, 10**6), st.sampled_from([1, 5, 200]), st.integers(32, 512))
def test_a_shifted_mean_is_noticed_and_a_steady_stream_is_not(seed, width, count):
    rows = torch.randn(count, width, generator=torch.Generator().manual_seed(seed))
    assert not has_changed(rows)
    rows[-16:] += 5
    assert has_changed(rows)


def test_the_pull_acts_across_short_experiences_also_after_a_resume(monkeypatch):
    first, second = benchmark_of(random_tasks(sizes=(12, 24), dtype=torch.float64)).train_stream
    parts = list(split_online_stream([second], 6, access_task_boundaries=True))

    def trained(is_resumed):
        torch.manual_seed(0)
        model, plugin = mlp().double(), dgp.SoftDGPPlugin(stiffness=20)
        strategy_of(model, [plugin]).train(first)
        for experience in parts:
            if is_resumed:
                state, plugin = plugin.state_dict(), dgp.SoftDGPPlugin(stiffness=20)
                plugin.load_state_dict(state)
            strategy_of(model, [plugin], train_epochs=1).train(experience)
        return weights(model)

    pulled = trained(False)
    assert torch.equal(trained(True), pulled)
    monkeypatch.setattr("avalanche_dgp.methods.soft_dgp.SoftDGP.pull", 0)
    assert relative(trained(False), pulled) > 1e-6
