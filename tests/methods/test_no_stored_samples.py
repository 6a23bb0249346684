"""No sample can be rebuilt from what moment replay and the router store."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from avalanche_dgp import MomentReplayPlugin, TaskRouter, TaskRouterPlugin, per_task_first_layer
from avalanche_dgp.core.mixture import Mixture
from avalanche_dgp.errors import DataError
from tests.support import benchmark_of, mlp, strategy_of


def distance_from_span(mean, factors, x):
    """As a share of each sample's distance from the mean. At 0 the sample can be searched for."""
    offsets = (x - mean).flatten(1).double()
    inverse = torch.linalg.pinv(factors.double(), rtol=1e-5)
    return (offsets - offsets @ inverse @ factors.double()).norm(dim=1) / offsets.norm(dim=1)


@given(st.integers(0, 10**6), st.integers(20, 150), st.integers(1, 200), st.sampled_from([1, 30]))
def test_no_sample_lies_in_a_stored_span_or_sets_a_bound(seed, count, rank, outlier):
    x = torch.rand(count, 300, generator=torch.Generator().manual_seed(seed))
    x[0] *= outlier
    mixture = Mixture.fit(x, 0, 0, rank=rank, clusters=4)
    assert mixture.counts.min() >= 20
    for mean, factors, (low, high) in zip(*mixture[:3], strict=True):
        assert factors.any()
        assert distance_from_span(mean, factors, x)[outlier > 1 :].min() > 0.4
        assert (x.amin(0) < low).all()
        assert (x.amax(0) > high).all()
        if outlier > 1:
            assert torch.cosine_similarity(factors, x[0] - mean).abs().max() < 0.5
    assert distance_from_span(x.mean(0), x - x.mean(0), x).max() < 1e-4  # all directions would


@pytest.mark.parametrize("repeats", [1, 30])
@pytest.mark.parametrize("is_routed", [False, True])
def test_a_class_of_few_distinct_samples_is_refused_before_training(is_routed, repeats):
    x = torch.cat([torch.rand(20, 24), torch.rand(19, 24).repeat(repeats, 1)])
    stream = benchmark_of([(x, (torch.arange(len(x)) >= 20).long())], "zero").train_stream
    model = TaskRouter(per_task_first_layer(mlp())) if is_routed else mlp()
    strategy = strategy_of(model, [TaskRouterPlugin() if is_routed else MomentReplayPlugin()])
    with pytest.raises(DataError, match=r"19 distinct sample\(s\) of class 1"):
        strategy.train(stream)
    assert strategy.clock.train_iterations == 0
