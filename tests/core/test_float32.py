"""The float32 paths give what float64 gives, up to their precision."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import avalanche_dgp as dgp
from avalanche_dgp.core import products
from avalanche_dgp.core.moments import Moment
from avalanche_dgp.core.subspace import Subspace
from tests import oracles
from tests.support import benchmark_of, strategy_of

WIDTH = 340


@given(st.sampled_from([0, 1, 7, 300]), st.booleans(), st.booleans(), st.booleans())
def test_products_of_any_layout(n_rows, turn_left, turn_right, has_gaps):
    left = torch.randn(260, n_rows).T if turn_left else torch.randn(n_rows, 260)
    right = torch.randn(270, 261).T if turn_right else torch.randn(261, 270)
    right = right[:260, :269] if has_gaps else right[:260].clone()
    expected = (left.double() @ right.double()).float()
    for found in (products.product(left, right), products.FixedMatrix(right).times(left)):
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def rows_of(count, seed):
    source = torch.Generator().manual_seed(seed)
    axes = torch.linalg.qr(torch.randn(WIDTH, WIDTH, generator=source)).Q
    return (
        1 + (torch.randn(count, WIDTH, generator=source) * 8 * 0.96 ** torch.arange(WIDTH)) @ axes
    )


def grown(tasks, shares, dtypes):
    pool = Subspace.empty(WIDTH)
    for rows, share, dtype in zip(tasks, shares, dtypes, strict=True):
        moment = Moment(WIDTH, dtype)
        for part in rows.split(150):
            moment.add(part)
        pool = pool.extended(moment, share)
    return pool.basis


@given(st.sampled_from([100, 900]), st.sampled_from([0.9, 0.99, 0.999]), st.integers(0, 99))
def test_the_pool_equals_the_textbooks(count, share, seed):
    tasks = [rows_of(count, seed), rows_of(count, seed + 1)]
    basis, expected = (
        grown(tasks, [share] * 2, [torch.float32] * 2),
        oracles.gpm_basis(tasks, share),
    )
    assert abs(basis.shape[1] - expected.shape[1]) <= 1
    assert np.linalg.norm(oracles.span(basis) - oracles.span(expected)) ** 2 < 1.01
    np.testing.assert_allclose(basis.T @ basis, np.eye(basis.shape[1]), atol=1e-5)
    assert all(
        (rows.double() @ basis).norm() ** 2 > (share - 1e-5) * rows.norm() ** 2 for rows in tasks
    )


@pytest.mark.parametrize("count", [40, 900])
def test_a_threshold_of_one_after_a_coarse_task_is_exact(count):
    tasks = [rows_of(40, 0), rows_of(40, 0).repeat(count // 40, 1)]
    basis = grown(tasks, [0.99, 1], [torch.float32, torch.float64])
    np.testing.assert_allclose(basis.T @ basis, np.eye(basis.shape[1]), atol=1e-8)
    assert (tasks[1].double() - tasks[1].double() @ basis @ basis.T).norm() < 1e-5 * tasks[1].norm()


def test_float64_steps_in_where_float32_does_not_converge(monkeypatch):
    def eigh(matrix, **options):
        if matrix.dtype == torch.float32:
            raise torch.linalg.LinAlgError
        return original(matrix, **options)

    original, tasks = torch.linalg.eigh, [rows_of(900, 0)]
    monkeypatch.setattr(torch.linalg, "eigh", eigh)
    expected = oracles.span(oracles.gpm_basis(tasks, 0.99))
    np.testing.assert_allclose(
        oracles.span(grown(tasks, [0.99], [torch.float32])), expected, atol=1e-3
    )


@pytest.mark.parametrize(
    ("plugin", "expected"),
    [
        (dgp.DGPPlugin, [torch.float32] * 2),
        (lambda: dgp.GPMPlugin(threshold_step=0.01), [torch.float32, torch.float64]),
        (lambda: dgp.DGPPlugin(gradient_threshold=1), [torch.float64] * 2),
        (dgp.OWMPlugin, [torch.float64] * 2),
    ],
)
def test_the_precision_follows_the_thresholds(plugin, expected):
    plugin, seen = plugin(), []
    remember = plugin.remember
    plugin.setup.method.remember = lambda memory, o: (
        seen.append(o.moments.inputs.dtype) or remember(memory, o)
    )
    tasks = [(rows_of(6, seed), torch.arange(6) % 3) for seed in (0, 1)]
    strategy_of(nn.Linear(WIDTH, 3), [plugin]).train(benchmark_of(tasks).train_stream)
    assert seen == expected
