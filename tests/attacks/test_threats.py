"""L1, patches and rotations, against closed forms and exhaustive searches."""

from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog
from torch import nn

from avalanche_dgp.attacks import FGSM, PGD, AutoAttack, Patch, Spatial
from avalanche_dgp.errors import DataError, OptionError
from tests import oracles
from tests.attacks.test_attacks import linear_case


def leads(model, x, y):
    logits = model(x).detach()
    return (logits - logits.gather(1, y[:, None])).scatter(1, y[:, None], -torch.inf).amax(1)


@given(st.integers(0, 999), st.floats(0.05, 4))
def test_l1_attacks_reach_the_optimum_of_a_linear_program(seed, eps):
    torch.manual_seed(seed)
    model, x, y = nn.Linear(8, 2), torch.rand(1, 8), torch.tensor([0])
    w, pixels = model.weight.diff(dim=0)[0].detach().numpy(), x[0].numpy()
    limits = [(0, room) for room in (*(1 - pixels), *pixels)]
    best = -linprog(np.r_[-w, w], np.ones((1, 16)), [eps], bounds=limits).fun
    for attack in (FGSM(eps=eps, norm="l1"), PGD(eps=eps, norm="L1", steps=5)):
        found = attack(model, x, y)
        assert (found - x).abs().sum() <= eps + 1e-5
        assert float(leads(model, found, y) - leads(model, x, y)) == pytest.approx(best, abs=1e-5)


def test_autoattack_in_l1_comes_close_to_the_closed_form():
    model, x, y = linear_case(4, (1, 5, 5))
    exact, near = (oracles.linear_robust_mask(model[1], x, y, eps, "l1") for eps in (0.15, 0.12))
    found = AutoAttack(eps=0.15, norm="l1", version="quick")(model, x, y)
    stands = model(found).argmax(1) == y
    assert 3 < exact.sum() <= near.sum() < 21
    assert ((exact <= stands) & (stands <= near)).all()
    assert (found - x).flatten(1).abs().sum(1).max() <= 0.15 + 1e-5


def every_black_and_white_patch(x, size):
    places = product(range(x.shape[2] - size + 1), range(x.shape[3] - size + 1))
    for (top, left), values in product(places, product([0.0, 1.0], repeat=size * size)):
        patched = x.clone()
        patched[:, :, top : top + size, left : left + size] = torch.tensor(values).view(size, size)
        yield patched


@pytest.mark.parametrize("places", [1, 1000])
def test_a_patch_equals_an_exhaustive_search_on_a_linear_model(places):
    model, x, y = linear_case(2, (1, 4, 6))
    best = torch.stack([leads(model, z, y) for z in every_black_and_white_patch(x, 2)]).amax(0)
    torch.testing.assert_close(leads(model, Patch(size=2, places=places)(model, x, y), y), best)
    assert (leads(model, Patch(size=1)(model, x, y), y) < best).all()


def test_a_patch_breaks_nearly_all_that_an_exhaustive_search_breaks_on_a_network():
    model = nn.Sequential(nn.Flatten(), nn.Linear(30, 16), nn.ReLU(), nn.Linear(16, 4))
    x = torch.rand(200, 1, 5, 6)
    for parameter in model[3].parameters():  # logits on the scale of a trained network's
        parameter.data *= 30
    y = model(x).argmax(1)
    broken = torch.stack([leads(model, z, y) for z in every_black_and_white_patch(x, 2)]) > 0
    missed = broken.any(0) & (leads(model, Patch(size=2)(model, x, y), y) < 0)
    assert 20 < broken.any(0).sum() < 195
    assert missed.sum() <= 0.05 * broken.any(0).sum()


@given(st.integers(1, 4), st.integers(1, 30), st.integers(1, 3), st.integers(0, 99))
def test_a_patch_keeps_to_one_square_and_to_the_bounds(size, places, steps, seed):
    model, x, y = linear_case(3, (2, 4, 7), n=5)
    attack = Patch(size=size, places=places, steps=steps, seed=seed, bounds=(0.2, 0.8))
    found = attack(model, x, y)
    for changed in (found != x).any(1):
        corners = changed.nonzero()
        assert (corners.amax(0) - corners.amin(0) < size).all()
    assert 0.2 - 1e-6 <= found.min() <= found.max() <= 0.8 + 1e-6


def test_spatial_equals_an_exhaustive_search_by_quarter_turns_and_whole_pixels():
    model, x, y = linear_case(3, (2, 5, 5))
    moved = [
        nn.functional.pad(x.rot90(turn, (2, 3)), (right, -right, down, -down))
        for turn, right, down in product((-1, 0, 1), repeat=3)
    ]
    grid = {"degrees": 90, "pixels": 1, "angles": 3, "shifts": 3}
    found, best = Spatial(**grid)(model, x, y), torch.stack([leads(model, z, y) for z in moved])
    torch.testing.assert_close(leads(model, found, y), best.amax(0))
    few = Spatial(**grid, tries=2)(model, x, y)
    assert leads(model, few, y).sum() < best.amax(0).sum()
    assert (torch.stack(moved) - few).flatten(2).abs().amax(2).amin(0).max() < 1e-5
    torch.testing.assert_close(Spatial(degrees=0, pixels=0)(model, x, y), x)


def test_bad_limits_and_flat_inputs_are_refused():
    for attack in (Patch(size=3), Spatial(degrees=5, pixels=1)):
        with pytest.raises(DataError, match="needs images"):
            attack(*linear_case(2, (9,)))
    with pytest.raises(DataError, match="lower size"):
        Patch(size=5)(*linear_case(2, (1, 4, 9)))
    with pytest.raises(OptionError, match="size must be"):
        Patch(size=0.5)
    with pytest.raises(OptionError, match="degrees must be"):
        Spatial(degrees=200, pixels=1)
