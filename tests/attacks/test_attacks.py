import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from avalanche_dgp.attacks import FGSM, PGD, AutoAttack, Normalized
from avalanche_dgp.attacks.autoattack import run_ensemble
from avalanche_dgp.errors import DataError, IncompatibleError, OptionError
from tests import oracles


def linear_case(n_classes, shape, n=24, scale=1.0):
    """Inputs stay away from 0 and 1, so that the closed form holds."""
    x = 0.3 + 0.4 * torch.rand(n, *shape)
    layer = nn.Linear(x[0].numel(), n_classes)
    with torch.no_grad():
        layer.weight.mul_(scale)
        layer.bias.copy_(-layer.weight.sum(1) / 2)
    model = nn.Sequential(nn.Flatten(), layer)
    return model, x, model(x).argmax(1)


@given(st.floats(0.001, 0.2), st.sampled_from([1.0, 1e5]))
def test_fgsm_and_pgd_reach_the_closed_form_even_where_the_softmax_saturates(eps, scale):
    model, x, y = linear_case(2, (7,), scale=scale)
    uphill = (model[1].weight[1 - y] - model[1].weight[y]).detach()
    for attack in (FGSM, PGD):
        torch.testing.assert_close(attack(eps=eps)(model, x, y), x + eps * uphill.sign())
    expected = x + eps * uphill / uphill.norm(dim=1, keepdim=True)
    torch.testing.assert_close(FGSM(eps=eps, norm="l2")(model, x, y), expected)
    found = PGD(eps=eps, norm="L2", steps=60, step_size=eps)(model, x, y)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_fgsm_follows_the_cross_entropy():
    model = nn.Sequential(nn.Linear(9, 8), nn.Tanh(), nn.Linear(8, 5))
    x, y = torch.rand(20, 9).requires_grad_(), torch.arange(20) % 5
    (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(model(x), y), x)
    torch.testing.assert_close(FGSM(eps=0.1)(model, x, y), (x + 0.1 * gradient.sign()).clamp(0, 1))


@given(st.sampled_from(["linf", "l2", "l1"]), st.floats(0, 0.9), st.integers(1, 3), st.booleans())
def test_pgd_stays_in_its_ball_and_bounds(norm, eps, restarts, random_start):
    model, x, y = linear_case(4, (2, 3, 3))
    attack = PGD(eps=eps, norm=norm, steps=3, restarts=restarts, random_start=random_start)
    found = attack(model, x, y)
    assert (found - x).flatten(1).norm(p=float(norm[1:]), dim=1).max() <= eps + 1e-6
    assert found.min() >= 0
    assert found.max() <= 1


def test_restarts_only_strengthen_pgd():
    model = nn.Sequential(nn.Linear(6, 40), nn.Tanh(), nn.Linear(40, 6))
    x = torch.rand(300, 6)
    y = model(x).argmax(1)
    attacks = [PGD(eps=0.15, steps=1, step_size=0.02, restarts=n) for n in (1, 8)]
    once, often = (model(attack(model, x, y)).argmax(1) == y for attack in attacks)
    assert not (often & ~once).any()
    assert often.sum() < once.sum()


@pytest.mark.parametrize(
    ("n_classes", "shape", "version", "norm"),
    [
        (2, (7,), "standard", "linf"),
        (3, (1, 2, 4), "standard", "l2"),
        (5, (1, 6, 6), "standard", "linf"),
        (3, (3, 5), "quick", "linf"),
        (12, (10,), "quick", "l2"),
    ],
)
def test_autoattack_matches_the_closed_form(n_classes, shape, version, norm, monkeypatch):
    model, x, y = linear_case(n_classes, shape)
    eps = 0.012 if norm == "linf" else 0.04
    expected = oracles.linear_robust_mask(model[1], x, y, eps, norm)
    assert 0 < expected.sum() < len(x)  # some samples reach the ensemble's later attacks
    state, tracer = torch.get_rng_state(), sys.gettrace()
    monkeypatch.setitem(run_ensemble.__kwdefaults__, "queries", 100)
    found = AutoAttack(eps=eps, version=version, norm=norm)(model, x, y)
    assert torch.equal(model(found).argmax(1) == y, expected)
    assert found.shape == x.shape
    assert model[1].weight.grad is None
    assert torch.equal(torch.get_rng_state(), state)
    assert sys.gettrace() is tracer


def test_the_adapter_returns_what_the_library_returns(monkeypatch):
    from pyautoattack import AutoAttack as Library

    model, x, y = linear_case(10, (1, 6, 6), n=8)
    library = Library(model, eps=0.01, seed=3)
    assert library.square.n_queries == run_ensemble.__kwdefaults__["queries"]
    monkeypatch.setitem(run_ensemble.__kwdefaults__, "queries", 100)
    library.square.n_queries = 100
    theirs, _ = library.run_standard_evaluation(x, y)
    assert not torch.equal(theirs, x)
    torch.testing.assert_close(AutoAttack(eps=0.01, seed=3)(model, x, y), theirs)


ATTACKS = [FGSM(eps=0.1), PGD(eps=0.1), AutoAttack(eps=0.1, version="quick")]


@pytest.mark.parametrize("attack", ATTACKS)
def test_normalised_input_is_refused_with_the_remedy(attack):
    model, x, y = linear_case(3, (7,))
    with pytest.raises(DataError, match="mean= and std="):
        attack(model, (x - 0.5) / 0.1, y)


@pytest.mark.parametrize("attack", ATTACKS)
def test_a_model_without_gradients_does_not_pass_for_robust(attack):
    model, x, y = linear_case(3, (7,))
    with pytest.raises(IncompatibleError, match="look robust"):
        attack(lambda z: model(z.detach()), x, y)


def test_eps_stays_in_pixels_on_normalised_data():
    model, x, y = linear_case(2, (2, 3, 3))
    mean, std = torch.tensor([0.1, 0.4]).view(2, 1, 1), torch.tensor([0.2, 0.5]).view(2, 1, 1)
    attack = Normalized(FGSM(eps=0.05), mean=[0.1, 0.4], std=[0.2, 0.5])
    found = attack(lambda z: model(z * std + mean), (x - mean) / std, y)
    torch.testing.assert_close(found * std + mean, FGSM(eps=0.05)(model, x, y))


def test_other_bounds_and_float64():
    model, x, y = linear_case(4, (9,))
    expected = oracles.linear_robust_mask(model[1], x, y, 0.012)
    attack = AutoAttack(eps=0.012 * 255, bounds=(0, 255), version="quick")
    found = attack(lambda z: model.double()(z / 255), x.double() * 255, y)
    assert torch.equal(model(found / 255).argmax(1) == y, expected)


@pytest.mark.parametrize(
    "options", [{"eps": -1}, {"eps": 8}, {"eps": 0.1, "steps": 0}, {"eps": 0.1, "norm": "l3"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(OptionError):
        PGD(**options)
