"""Other libraries' attacks and black-box ones, against a linear model's closed form."""

import foolbox
import pytest
import torch
import torchattacks
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_dgp import AdversarialTrainingPlugin, PerTask
from avalanche_dgp.attacks import FGSM, PGD, LibraryAttack, Normalized, Square, Transfer
from avalanche_dgp.attacks.foreign import as_attack
from avalanche_dgp.errors import OptionError
from avalanche_dgp.harness.config.schema import AttackSettings
from avalanche_dgp.harness.run.catalog import build_attack
from avalanche_dgp.metrics import measure_robustness
from tests.support import benchmark_of, mlp, random_tasks, strategy_of, weights

EPS = {"linf": 0.01, "l2": 0.05}


@pytest.fixture
def linear():
    """Two classes, and inputs far from the bounds: robust if the margin passes ε ‖w‖."""
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(36, 2)), 0.2 + 0.6 * torch.rand(80, 1, 6, 6)
    with torch.no_grad():
        model[1].bias -= model(x).mean(0)
        margin, w = model(x).diff().abs()[:, 0], model[1].weight.diff(dim=0)
    duals = {"linf": 1, "l2": 2}
    exact = {n: int((margin > EPS[n] * w.norm(p=p)).sum()) for n, p in duals.items()}
    assert all(10 < count < 70 for count in exact.values())
    return model, TensorDataset(x, model(x).argmax(1)), exact


def configured(kind, norm="linf", **settings):
    return build_attack(AttackSettings(kind=kind, eps=EPS[norm], norm=norm, **settings), 0)


def own_foolbox(forward, x, y):
    model = foolbox.PyTorchModel(forward, bounds=(0, 1), device=x.device)
    return foolbox.attacks.LinfPGD(rel_stepsize=0.1)(model, x, y, epsilons=0.01)[1]


@pytest.mark.parametrize(
    ("norm", "build"),
    [
        ("linf", lambda m: torchattacks.PGD(mlp(), eps=0.01)),  # its own model has no part
        ("l2", lambda m: torchattacks.PGDL2(m, eps=0.05, alpha=0.02, steps=30)),
        (
            "linf",
            lambda m: torchattacks.MultiAttack(
                [torchattacks.FGSM(m, eps=e) for e in (0.001, 0.01)]
            ),
        ),
        ("linf", lambda m: lambda forward, x, y: torchattacks.FGSM(forward, eps=0.01)(x, y)),
        ("linf", lambda m: own_foolbox),
        ("linf", lambda m: LibraryAttack(attack=foolbox.attacks.FGSM(), eps=0.01)),
        ("linf", lambda m: configured("torchattacks:PGD")),
        ("l2", lambda m: configured("foolbox.attacks:L2PGD", "l2", steps=40)),
        ("linf", lambda m: torchattacks.APGDT(m, eps=0.01, steps=20)),  # for 10 classes, not 2
        ("linf", lambda m: Transfer(eps=0.01, source=m)),
    ],
)
def test_each_finds_the_exact_robust_accuracy(linear, norm, build):
    model, data, exact = linear
    assert measure_robustness(model, data, {"a": build(model)})["a"].correct == exact[norm]
    assert all(p.grad is None for p in model.parameters())


def test_square_gets_closer_with_more_queries(linear):
    model, data, exact = linear
    few, many = (measure_robustness(model, data, [Square(eps=0.01, queries=n)]) for n in (1, 1500))
    assert exact["linf"] <= many["square"].correct < few["square"].correct - 3


def test_a_transfer_follows_the_source_of_the_same_task_in_pixels(linear):
    model, data, exact = linear
    source = PerTask(mlp(36, outputs=2))
    source.add_task(0), source.add_task(1)
    source.copies[1] = model
    x, y = data.tensors

    def survivors(task, attack):
        samples = TensorDataset(x, y, torch.full_like(y, task))
        target = PerTask(model, init="copy")
        target.add_task(task)
        return measure_robustness(target, samples, {"a": attack})["a"].correct

    assert survivors(1, Transfer(eps=0.01, source=source)) == exact["linf"]
    halved = Normalized(Transfer(eps=0.005, source=source), mean=0.25, std=0.5)
    assert survivors(1, halved) == exact["linf"]
    assert survivors(0, Transfer(eps=0.01, source=source)) > exact["linf"] + 10
    assert exact["linf"] <= survivors(0, Transfer(eps=0.01)) <= exact["linf"] + 10


def test_worst_pools_one_norm_and_union_all_attacks(linear):
    def patch(forward, x, y):
        return torch.where((y == 0).view(-1, *[1] * (x.ndim - 1)), x.roll(1, 0), x)

    model, data, exact = linear
    attacks = {"linf": PGD(eps=0.01), "l2": FGSM(eps=0.05, norm="l2"), "patch": patch}
    counts = measure_robustness(model, data, attacks)
    assert (counts["worst"].correct, counts["worst-l2"].correct) == (exact["linf"], exact["l2"])
    assert counts["union"].correct < min(counts[name].correct for name in ("linf", "l2"))
    del attacks["patch"]
    few = measure_robustness(model, data, attacks, n_samples=25)
    mixed = measure_robustness(model, data, attacks, n_samples={"l2": 25})
    assert mixed["linf"].total == len(data)
    assert all(mixed[name] == few[name] for name in ("worst", "worst-l2", "union"))


def test_training_with_torchattacks_equals_training_with_ours():
    ends = []
    for attack in (FGSM(eps=0.1), torchattacks.FGSM(mlp(), eps=0.1), FGSM(eps=0.0)):
        torch.manual_seed(0)
        strategy = strategy_of(mlp(), [AdversarialTrainingPlugin(attack)])
        strategy.train(benchmark_of(random_tasks()).train_stream[0])
        ends.append(weights(strategy.model))
    assert torch.allclose(ends[0], ends[1], atol=1e-6)
    assert not torch.allclose(ends[0], ends[2], atol=1e-3)


def test_an_attack_without_a_budget_or_in_another_norm_is_refused(linear):
    with pytest.raises(OptionError, match="LibraryAttack"):
        measure_robustness(*linear[:2], [foolbox.attacks.LinfPGD()])
    with pytest.raises(OptionError, match="works in l2"):
        configured("torchattacks:PGDL2")


def test_budgets_above_one_pass_in_l1_and_l0(linear):
    model, data, _ = linear
    settings = AttackSettings(kind="foolbox.attacks:SparseL1DescentAttack", eps=10.0, norm="l1")
    attacks = [
        build_attack(settings, 0),
        LibraryAttack(attack=foolbox.attacks.L0FMNAttack(), eps=2),
    ]
    x, y = data.tensors
    for attack in attacks:
        found = attack(model, x, y)
        assert (found - x).flatten(1).norm(
            p=float(attack.norm[1:]), dim=1
        ).max() <= attack.eps + 1e-4
        assert model(found).argmax(1).ne(y).sum() > 40


def test_of_an_attack_without_a_budget_only_what_is_within_ours_counts(linear):
    model, data, exact = linear
    least = torchattacks.DeepFool(model, overshoot=0.001)
    bounded = LibraryAttack(attack=least, eps=0.05, norm="l2")
    counts = measure_robustness(model, data, {"bounded": bounded, "free": least})
    assert (counts["bounded"].correct, counts["free"].correct) == (exact["l2"], 0)


def test_torchattacks_does_not_reseed_the_global_generator(linear):
    model, data, _ = linear
    attack, draws = as_attack(torchattacks.APGD(model, eps=0.01, steps=2)), []
    for _ in range(2):
        attack(model, *data.tensors)
        draws.append(torch.rand(()))
    assert draws[0] != draws[1]


def test_a_nested_attack_moves_to_the_inputs_device(linear):
    model, data, exact = linear
    nested = torchattacks.MultiAttack([torchattacks.FGSM(model, eps=0.01) for _ in range(2)])
    nested.attacks[0].device = torch.device("meta")
    assert measure_robustness(model, data, {"a": nested})["a"].correct == exact["linf"]
