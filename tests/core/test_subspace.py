import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from avalanche_dgp.core.moments import Moment
from avalanche_dgp.core.projector import CompiledProjector, Projector
from avalanche_dgp.core.subspace import Subspace
from tests import oracles


def decaying_rows(n, width):
    return torch.randn(n, width).double() * 0.8 ** torch.arange(width) @ orthonormal(width, width)


def orthonormal(width, size):
    return torch.linalg.qr(torch.randn(width, width).double()).Q[:, :size]


@given(st.integers(1, 40), st.integers(2, 20), st.floats(0.5, 0.999), st.integers(1, 9))
def test_subspaces_match_a_numpy_svd_whatever_the_batch_size(n, width, share, batch):
    tasks, pool = [decaying_rows(n, width) for _ in range(3)], Subspace.empty(width)
    for rows in tasks:
        moment = Moment(width)
        for part in rows.split(batch):
            moment.add(part)
        pool = pool.extended(moment, share)
    expected = oracles.gpm_basis(tasks, share)
    assert pool.size == expected.shape[1]
    np.testing.assert_allclose(oracles.span(pool.basis), oracles.span(expected), atol=1e-7)


def test_the_threshold_counts_what_the_pool_holds_already():
    pool = Subspace.empty(3).extended(Moment.of(torch.eye(3)[:1]), 1.0)
    task = Moment.of(torch.diag(torch.tensor([96.0, 3, 1]).sqrt()))
    assert [pool.extended(task, share).size for share in (0.95, 0.98, 0.995)] == [1, 2, 3]


@pytest.mark.parametrize("n", [20, 500])
def test_a_threshold_of_one_keeps_weak_directions_but_no_round_off(n):
    scales = torch.logspace(0, -4, 7).double()
    rows = (torch.randn(n, 7).double() * scales @ orthonormal(200, 7).T).float()
    pool = Subspace.empty(200).extended(Moment.of(rows), 1.0).extended(Moment.of(rows), 1.0)
    assert pool.size == 7
    torch.testing.assert_close(pool.basis.T @ pool.basis, torch.eye(7).double())


def test_compression_keeps_the_strongest_directions():
    pool = Subspace(torch.eye(4).double(), torch.tensor([0.05, 0.6, 0.01, 0.34]).double())
    assert pool.strongest(0.9).basis.argmax(0).tolist() == [1, 3]
    assert pool.strongest(1.0).size == 4


def test_a_moment_does_not_grow_with_its_rows():
    moment = Moment(8)
    for _ in range(200):
        moment.add(torch.randn(5, 8))
        assert sum(map(len, moment._rows)) < 8
    assert moment._upper.shape == (8, 8)


@given(st.integers(0, 15), st.integers(0, 15))
def test_merged_moments_equal_the_moment_of_all_rows(first, second):
    rows, directions = torch.randn(first + second, 6).double(), orthonormal(6, 6)
    merged = Moment.of(rows[:first])
    merged.merge(Moment.of(rows[first:]))
    torch.testing.assert_close(merged.along(directions), (rows @ directions).square().sum(0))


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(
    ("width", "size"), [(10, 0), (10, 3), (10, 8), (10, 10), (900, 430), (900, 480)]
)
def test_every_compiled_form_equals_the_dense_projector(width, size, soft):
    basis, rows = orthonormal(width, size), torch.randn(5, width)
    strength = torch.rand(size).double() if soft else torch.ones(size).double()
    projector = Projector(basis, strength if soft else None, scale=0.5 if soft else 1)
    expected = projector.scale * (rows.double() - (rows.double() @ basis * strength) @ basis.T)
    compiled = CompiledProjector(projector, torch.device("cpu"), torch.float32)
    torch.testing.assert_close(compiled.project_(rows), expected.float(), atol=2e-5, rtol=0)
    assert compiled.multiplications_per_row <= width**2
