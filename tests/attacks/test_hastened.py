import pytest
import torch
from torch import nn

from avalanche_dgp import without_shortcuts
from avalanche_dgp.attacks import PGD, AutoAttack, Normalized
from avalanche_dgp.attacks.hastened import hastened
from tests import oracles


def outcome(attack, model, x, y):
    """Which samples stand, and the size of each pass."""
    sizes = []
    found = attack(lambda z: sizes.append(len(z)) or model(z), x, y)
    budget = getattr(attack, "attack", attack)
    order = {"linf": torch.inf, "l2": 2, "l1": 1}[budget.norm]
    assert (found - x).norm(order, dim=1).max() <= budget.eps * 1.0001
    return model(found).argmax(1) == y, sizes


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.03), ("l2", 0.1), ("l1", 0.2)])
@pytest.mark.parametrize("step_size", [None, 1])  # long steps leave a broken point again
@pytest.mark.parametrize("wrap", [lambda a: a, lambda a: Normalized(a, mean=0, std=1)])
def test_pgd_breaks_the_same_samples_in_fewer_passes(norm, eps, step_size, wrap):
    layers = nn.Linear(12, 30), nn.Linear(30, 4)
    x = torch.rand(200, 12).double()

    def model(z):
        return layers[1].double()((6 * layers[0].double()(z)).sin())

    y = model(x).argmax(1)
    attack = wrap(PGD(eps=eps / 2, norm=norm, steps=8, step_size=step_size))
    (expected, all_sizes), (stands, sizes) = (
        outcome(each, model, x, y) for each in (attack, hastened(attack, 200, 256))
    )
    assert 20 < expected.sum() < 180
    assert stands.equal(expected)
    assert sum(sizes[:-1]) < 0.88 * sum(all_sizes)
    assert sizes[-1] == 200  # the check of its breaks


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.012), ("l2", 0.05)])
@pytest.mark.parametrize("n_classes", [2, 10])
def test_all_targets_at_once_reach_the_closed_form(norm, eps, n_classes):
    model, x = nn.Linear(25, n_classes), 0.3 + 0.4 * torch.rand(28, 25)
    model.bias.data = -model.weight.data.sum(1) / 2
    y, attack = model(x).argmax(1), AutoAttack(eps=eps, norm=norm, version="quick")
    stands, sizes = outcome(hastened(attack, 28, 256), model, x, y)
    assert stands.equal(oracles.linear_robust_mask(model, x, y, eps, norm))
    assert 0 < stands.sum() < 28
    assert len(sizes) < 250
    assert max(sizes) <= 256


def test_a_target_that_the_cross_entropy_misses_is_found():
    """Class 1 is near but out of reach, and draws the gradient away from class 2."""
    model, x, y = nn.Linear(1, 3), torch.full((20, 1), 0.5), torch.zeros(20).long()
    model.weight.data = torch.tensor([[0.0], [5], [-1000]])
    model.bias.data = torch.tensor([0.0, -3.5, 401])
    assert outcome(PGD(eps=0.1, random_start=False), model, x, y)[0].all()
    attack = hastened(AutoAttack(eps=0.1, version="quick"), 20, 256)
    assert not outcome(attack, model, x, y)[0].any()


def test_what_it_cannot_vouch_for_stays_as_it_is():
    class Own(PGD):
        pass

    quick = AutoAttack(eps=0.1, version="quick")
    for attack in (Own(eps=0.1), PGD(eps=0.1, restarts=2), AutoAttack(eps=0.1), quick):
        assert hastened(attack, 16, 64) is attack
    with without_shortcuts():
        assert hastened(quick, 1, 64) is quick
    assert hastened(quick, 1, 64) is not quick


def test_a_break_that_holds_only_in_a_smaller_batch_is_followed_up():
    """As in half precision, whose rounding varies with the batch."""

    def model(z):
        return torch.cat([0 * z, z - 0.5 + 0.03 * (len(z) < 64)], dim=1)

    x, y = torch.tensor([0.495, 0.42]).repeat(32)[:, None], torch.zeros(64).long()
    attack = PGD(eps=0.1, step_size=0.01, steps=10, random_start=False)
    assert not outcome(hastened(attack, 64, 64), model, x, y)[0].any()
