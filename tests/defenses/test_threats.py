"""Training on several attacks, and TRADES."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from avalanche_dgp import AdversarialTrainingPlugin, TRADESPlugin
from avalanche_dgp.attacks import FGSM, PGD, AutoAttack, Patch, Spatial
from avalanche_dgp.defenses.threats import Lottery
from avalanche_dgp.errors import IncompatibleError, OptionError
from tests.defenses.test_defenses import TASK, after_one_step, one_step
from tests.defenses.test_replayed import times_attacked
from tests.support import (
    assert_keeps,
    benchmark_of,
    mlp,
    plugin_with,
    random_tasks,
    relative,
    strategy_of,
    weights,
)


def calls_by_experience(arrivals, experiences=(0, 1, 2), **options):
    calls = []

    def attack(name):
        return lambda forward, x, y: calls[-1].update([name]) or x

    threats = {at: [*map(attack, names)] for at, names in arrivals.items()}
    plugin = AdversarialTrainingPlugin(threats, **options)
    strategy = strategy_of(mlp(), [plugin], train_mb_size=1, train_epochs=1)
    stream = benchmark_of(random_tasks(sizes=(30,) * 3), "zero").train_stream
    for index in experiences:
        calls.append(Counter())
        strategy.train(stream[index])
    return calls


@pytest.mark.parametrize(
    ("against", "expected"),
    [("known", ["a", "a", "abc"]), ("newest", ["a", "a", "bc"]), ("all", ["abc"] * 3)],
)
def test_each_step_runs_one_of_the_attacks_in_force(against, expected):
    calls = calls_by_experience({2: "bc", 0: "a"}, against=against)
    assert ["".join(sorted(own)) for own in calls] == expected
    assert [own.total() for own in calls] == [30] * 3


@pytest.mark.parametrize(("experiences", "expected"), [((0, 0), ["", "a"]), ((2,), ["a"])])
def test_a_threat_arrives_on_repeated_data_and_after_a_late_start(experiences, expected):
    assert ["".join(own) for own in calls_by_experience({1: "a"}, experiences)] == expected


@pytest.mark.parametrize(("newcomers", "shares"), [(0, [2, 1, 1]), (1, [2, 1, 5]), (2, [2, 3, 3])])
def test_new_threats_get_half_of_the_steps_beforehand(newcomers, shares):
    lottery, source, drawn = Lottery(3), torch.Generator().manual_seed(0), Counter()
    lottery.errors = torch.tensor([0.5, 0.25, 0.25])
    for _ in range(4000):
        lottery.draw(source, newcomers)
        drawn[lottery.drawn] += 1 / 4000
    assert [drawn[i] for i in range(3)] == pytest.approx(
        [s / sum(shares) for s in shares], abs=0.03
    )


def test_a_threat_is_new_for_one_experience():
    _, arrival, later = calls_by_experience({0: "abcde", 1: "f"})
    assert arrival["f"] > 12 > later["f"]


def test_an_attack_that_is_swapped_by_hand_acts_from_the_next_step():
    calls = []
    plugin = AdversarialTrainingPlugin(lambda forward, x, y: calls.append("old") or x)

    def swap(strategy):
        plugin.attack = lambda forward, x, y: calls.append("new") or x

    one_step(mlp(), [plugin, plugin_with(after_training_iteration=swap)], train_mb_size=2)
    assert calls == ["old", "new", "new"]


def test_the_attack_that_does_more_harm_is_drawn_more_often():
    x, calls = torch.eye(2).repeat(100, 1), Counter()
    model = nn.Linear(2, 2, bias=False).requires_grad_(False)
    model.weight.copy_(100 * torch.eye(2))
    model.requires_grad_()
    attacks = [
        lambda forward, x, y: calls.update(["harmless"]) or x,
        lambda forward, x, y: calls.update(["harmful"]) or x.flip(1),
    ]
    plugins = [AdversarialTrainingPlugin(attacks)]
    strategy = strategy_of(model, plugins, train_mb_size=1, train_epochs=1)
    strategy.train(benchmark_of([(x, x.argmax(1))]).train_stream)
    assert calls["harmful"] > 4 * calls["harmless"] > 0


@pytest.mark.parametrize(
    "threats", [[], {}, {0: []}, {-1: FGSM(eps=0.1)}, {"a": FGSM(eps=0.1)}, [3]]
)
def test_bad_threats_are_refused(threats):
    with pytest.raises(OptionError):
        AdversarialTrainingPlugin(threats)


def kl(model, x, other):
    return F.kl_div(model(other).log_softmax(1), model(x).softmax(1), reduction="none").sum(1)


def test_a_step_of_trades_follows_the_papers_loss():
    model, ((x, y),) = mlp(), TASK

    def loss(weight):
        return lambda m: F.cross_entropy(m(x), y) + weight * kl(m, x, 3 * x.flip(1)).mean()

    found = one_step(model, [TRADESPlugin(lambda forward, x, y: 3 * x.flip(1), weight=6)])
    torch.testing.assert_close(found, weights(after_one_step(model, loss(6))))
    assert relative(found, weights(after_one_step(model, loss(0)))) > 1e-3


@pytest.mark.parametrize("attack", [FGSM(eps=0.1), PGD(eps=0.1, steps=3, random_start=False)])
def test_the_attack_of_trades_reaches_a_corner_of_greatest_divergence(attack):
    """With two classes that is one of the two corners along the weights, whatever the label."""
    model, x, seen = nn.Linear(24, 2), 0.2 + 0.6 * torch.rand(1, 24), []
    model.register_forward_pre_hook(lambda m, args: seen.append(args[0]) if m.training else None)
    corner = 0.1 * model.weight.diff(dim=0).sign().detach()
    strategy = strategy_of(model, [TRADESPlugin(attack)], train_epochs=1)
    strategy.train(benchmark_of([(x, torch.tensor([0]))]).train_stream)
    clean, attacked = seen
    assert clean.equal(x)
    assert min((attacked - x - sign * corner).abs().max() for sign in (1, -1)) < 1e-6


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["Replay", "DER", "ER_ACE", "GenerativeReplay"])
def test_trades_sees_each_replayed_sample_clean_and_attacked(name):
    counts = Counter(times_attacked(name, [TRADESPlugin(lambda forward, x, y: x + 10)]))
    assert counts.keys() == {0, 1}
    assert counts[1] > 2 * (12 + 6)
    assert counts[0] == counts[1]


@pytest.mark.parametrize("kind", [AdversarialTrainingPlugin, TRADESPlugin])
def test_the_guarantee_holds_under_every_kind_of_threat(kind):
    threats = [PGD(eps=1, norm="l1", steps=2), Patch(size=2, steps=2, places=2, finalists=1)]
    threats += [Spatial(degrees=20, pixels=1, tries=2)]
    assert_keeps(mlp, random_tasks((1, 4, 6)), others=lambda: [kind(threats)])


def test_trades_refuses_what_it_would_leave_unhardened():
    with pytest.raises(IncompatibleError, match="MIR replays"):
        times_attacked("MIR", [TRADESPlugin(FGSM(eps=0.1))])
    with pytest.raises(IncompatibleError, match="AutoAttack looks for a wrong class"):
        TRADESPlugin({0: FGSM(eps=0.1), 1: AutoAttack(eps=0.1)})
