import pytest
import torch
from torch import nn

from avalanche_dgp.attacks import FGSM, PGD, AutoAttack, Sieve, sieve
from tests import oracles


@pytest.fixture
def linear():
    model, x = nn.Linear(25, 6), 0.3 + 0.4 * torch.rand(60, 25)
    model.bias.data = -model.weight.data.sum(1) / 2
    return model, x, model(x).argmax(1)


@pytest.fixture
def audits(monkeypatch):
    """Stands in for the standard AutoAttack, notes its samples, and breaks them if told to."""

    class Standard:
        sizes, breaks = [], False

        def __init__(self, **budget):
            pass

        def __call__(self, forward, x, y):
            self.sizes.append(len(x))
            return PGD(eps=0.3)(forward, x, y) if self.breaks else x

    monkeypatch.setattr(sieve, "AutoAttack", Standard)
    return Standard


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.01), ("l2", 0.04), ("l1", 0.1)])
def test_it_finds_exactly_the_samples_that_can_be_broken(linear, audits, norm, eps):
    model, x, y = linear
    found = Sieve(eps=eps, norm=norm, audit=0.1)(model, x, y)
    expected = oracles.linear_robust_mask(model, x, y, eps, norm)
    assert 10 < expected.sum() < 50
    assert torch.equal(model(found).argmax(1) == y, expected)
    assert (found - x).norm(p=float(norm[1:]), dim=1).max() < eps * 1.001
    assert audits.sizes == [-(-int(expected.sum()) // 10)]


def test_after_a_failed_audit_every_survivor_meets_the_standard_attack(linear, audits):
    model, x, y = linear
    audits.breaks = True
    assert not model(Sieve(eps=0.01)(model, x, y)).argmax(1).eq(y).any()
    assert audits.sizes == [1, oracles.linear_robust_mask(model, x, y, 0.01).sum() - 1]


def test_the_real_audit_breaks_a_model_without_a_gradient(linear):
    model, x, y = linear
    rounded = lambda z: model((z * 255).round() / 255)  # noqa: E731
    x, y = x[:4], rounded(x[:4]).argmax(1)
    assert not rounded(Sieve(eps=0.05)(rounded, x, y)).argmax(1).eq(y).any()


def test_it_breaks_what_autoattack_breaks_on_a_network_at_a_fraction_of_the_work(audits):
    model = nn.Sequential(nn.Linear(25, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
    model.append(nn.Linear(64, 12, bias=False))
    x, work = torch.rand(200, 25), []
    y = model(x).argmax(1)
    model.register_forward_pre_hook(lambda _, args: work.append(work.pop() + len(args[0])))
    left = []
    for attack in (Sieve(eps=0.06), AutoAttack(eps=0.06, version="quick"), FGSM(eps=0.06)):
        work.append(0)
        left.append(model(attack(model, x, y)).argmax(1).eq(y).sum())
    assert 20 < left[0] <= left[1] + 1 < left[2]
    assert work[0] < work[1] / 4
