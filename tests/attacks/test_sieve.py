import pytest
import torch
from torch import nn

from avalanche_dgp.attacks import FGSM, PGD, AutoAttack, Sieve, Square, side_by_side, sieve
from avalanche_dgp.attacks.autoattack import run_ensemble
from avalanche_dgp.attacks.gradient import log_odds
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
            vars(self).update(budget)

        def __call__(self, forward, x, y):
            self.sizes.append(len(x))
            return PGD(eps=0.3)(forward, x, y) if self.breaks else x

    monkeypatch.setattr(sieve, "AutoAttack", Standard)
    monkeypatch.setattr(sieve, "MOST_IMAGES", 0)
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


@pytest.mark.parametrize("alone", ["apgd_targeted", "fab"])
def test_each_targeted_attack_of_the_audit_reaches_every_target(linear, monkeypatch, alone):
    def run(ensemble, images, labels):
        ensemble.apgd.perturb = lambda x, y: x
        for name, idle in {"apgd_targeted": lambda x, y: [x], "fab": lambda x, **_: x}.items():
            if name != alone:
                getattr(ensemble, name).attack_single_run = idle
        return side_by_side.side_by_side(ensemble, images, labels)

    model, x, y = linear
    model.weight.data[-1] *= 8  # so that the easiest target is often not the runner-up
    model.bias.data[-1] = -model.weight.data[-1].sum() / 2 - 0.5
    y = model(x).argmax(1)
    monkeypatch.setattr(side_by_side, "square", lambda logits, x, *rest: x)
    found = run_ensemble(AutoAttack(eps=0.015), model, x, y, [], seed=0, run=run)
    expected = oracles.linear_robust_mask(model, x, y, 0.015, "linf")
    assert torch.equal(model(found).argmax(1) == y, expected)
    assert (found - x).abs().max() < 0.01501
    second = log_odds(model(x), y).argmax(1)
    at_runner_up = x + 0.015 * (model.weight[second] - model.weight[y]).sign()
    assert model(at_runner_up).argmax(1).eq(y).sum() > expected.sum() > 0


def test_square_gets_as_far_by_trying_ahead_as_its_authors_do_in_turn():
    def lead(found):
        return float(log_odds(model(found), y).amax(1).mean())

    def ahead(queries):
        pairs = zip(x.split(2), y.split(2), strict=True)
        return lead(torch.cat([side_by_side.square(model, *own, 0.03, queries) for own in pairs]))

    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 4)).requires_grad_(False)
    model[1].bias[0], passes = 5, []
    x, y = torch.rand(40, 3, 8, 8), torch.zeros(40).long()
    with model.register_forward_hook(lambda _, args, output: passes.append(output.clone())):
        Square(eps=0.03, queries=400)(model, x, y)  # which returns only what it has broken
    theirs = torch.stack([log_odds(own, y).amax(1) for own in passes if len(own) == 40])
    theirs, passes = float(theirs.amax(0).mean()) - lead(x), []
    in_turn = lead(side_by_side.square(model, x, y, 0.03, 400)) - lead(x)  # as the batch is large
    assert ahead(50) - lead(x) < theirs < in_turn
    model.register_forward_hook(lambda *_: passes.append(1))
    assert ahead(400) - lead(x) == pytest.approx(in_turn, rel=0.03)
    assert len(passes) < 20 * 400 / 2
