"""A gradient that misleads attacks does not pass for robustness."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_dgp.attacks import FGSM, PGD, LibraryAttack, Normalized
from avalanche_dgp.benchmarks import load_digits
from avalanche_dgp.errors import IncompatibleError, RobustnessWarning
from avalanche_dgp.metrics import adversarial_accuracy_metrics, measure_robustness
from tests.support import benchmark_of, mlp, random_tasks, strategy_of, warnings_of

DIGITS = load_digits()


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(300):
        optimizer.zero_grad()
        F.cross_entropy(model(DIGITS.train.x), DIGITS.train.y).backward()
        optimizer.step()
    return model


class Wrapped(nn.Module):
    def __init__(self, model, forward):
        super().__init__()
        self.model, self.run = model, forward

    def forward(self, x):
        return self.run(self.model, x)


def measured(model, attack):
    with warnings_of(RobustnessWarning) as messages:
        counts = measure_robustness(
            model, TensorDataset(DIGITS.test.x, DIGITS.test.y), {"a": attack}
        )
    return counts["a"].accuracy, messages


MASKS = {
    "rounding": (lambda f, x: f((x * 255).round() / 255), "gradient is zero"),
    "softmax": (lambda f, x: (10 * f(x)).softmax(1), "probabilities"),
    "ripple": (lambda f, x: f(x + 1e-3 * (1e5 * f[0](x).cumsum(1)).sin().view_as(x)), "uphill"),
}


@pytest.mark.parametrize("name", MASKS)
def test_further_attacks_find_what_a_misled_one_misses(network, name):
    forward, cause = MASKS[name]
    model, x, y = Wrapped(network, forward), DIGITS.test.x, DIGITS.test.y
    assert model(PGD(eps=0.2)(model, x, y)).argmax(1).eq(y).float().mean() > 0.1
    accuracy, (message,) = measured(model, PGD(eps=0.2))
    assert accuracy <= (0.02 if name == "ripple" else 0.01)
    assert cause in message
    assert ("transfer" if name == "ripple" else "PGD on the unmasked logits") in message


def test_a_tie_of_saturated_outputs_is_no_win(network):
    assert measured(Wrapped(network, lambda f, x: (50 * f(x)).sigmoid()), PGD(eps=0.2))[0] <= 0.01


def test_further_attacks_keep_to_the_budget(network):
    def normalised(forward):
        data = TensorDataset(2 * DIGITS.test.x[:40] - 1, DIGITS.test.y[:40])
        model = Wrapped(network, lambda f, x: forward(f, (x + 1) / 2))
        attack = Normalized(PGD(eps=0.06, steps=50), mean=0.5, std=0.5)
        return measure_robustness(model, data, {"a": attack})["a"].correct

    honest = normalised(lambda f, x: f(x))
    with pytest.warns(RobustnessWarning):
        assert 5 < honest - 2 <= normalised(MASKS["softmax"][0]) <= honest < 35


def test_a_single_survivor_is_checked_and_a_misled_attack_needs_a_budget(network):
    def own(forward, x, y):
        return PGD(eps=0.2)(forward, x, y)

    model, data = (
        Wrapped(network, MASKS["rounding"][0]),
        TensorDataset(DIGITS.train.x, DIGITS.train.y),
    )
    with pytest.raises(IncompatibleError, match="LibraryAttack"):
        measure_robustness(model, data, [own], n_samples=1)
    with pytest.warns(RobustnessWarning):
        counts = measure_robustness(model, data, LibraryAttack(attack=own, eps=0.2), n_samples=1)
    assert (counts["clean"].correct, counts["union"].correct) == (1, 0)


def test_half_precision_rounds_no_small_step_away(network):
    attack, x, y = PGD(eps=0.06, steps=200, random_start=False), DIGITS.test.x, DIGITS.test.y
    counts = [
        measure_robustness(copy.deepcopy(network).to(kind), TensorDataset(x.to(kind), y), attack)
        for kind in (torch.float32, torch.bfloat16)
    ]
    assert abs(counts[0]["pgd"].accuracy - counts[1]["pgd"].accuracy) < 0.03


@pytest.mark.parametrize("attack", [FGSM(eps=1e-9), FGSM(eps=0.1), PGD(eps=0.05), PGD(eps=0.15)])
@pytest.mark.parametrize(
    "forward",
    [
        lambda f, x: f(x),
        lambda f, x: (100 * f(x)).log_softmax(1),
        lambda f, x: f(x + ((x * 255).round() / 255 - x).detach()),
        lambda f, x: 0 * f(x) + torch.arange(10),
    ],
    ids=["plain", "log-probabilities", "rounding that lets the gradient pass", "constant"],
)
def test_an_honest_model_gets_no_warning(network, forward, attack):
    accuracy, messages = measured(Wrapped(network, forward), attack)
    assert (accuracy > 0, messages) == (True, [])


def test_the_check_costs_a_few_passes_of_a_few_samples(network):
    sizes = []
    measured(Wrapped(network, lambda f, x: sizes.append(len(x)) or f(x)), FGSM(eps=0.01))
    assert sum(sizes) <= 2 * len(DIGITS.test.y) + 4 * 32 + 6


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (nn.BatchNorm1d(10, track_running_stats=False), "track_running_stats"),
        (Wrapped(None, lambda f, x: x - x.mean(0)), "depends on the rest of its batch"),
        (Wrapped(None, lambda f, x: x + torch.randn_like(x)), "random"),
    ],
)
def test_a_prediction_that_is_not_the_samples_own_is_refused(network, layer, cause):
    model, data = nn.Sequential(network, layer), TensorDataset(DIGITS.test.x, DIGITS.test.y)
    assert measure_robustness(model, data, [])["clean"].accuracy > 0.8
    with pytest.raises(IncompatibleError, match=cause):
        measure_robustness(model, data, FGSM(eps=0.01))


def test_batch_statistics_are_refused_before_training():
    model = nn.Sequential(mlp(), nn.BatchNorm1d(3, track_running_stats=False))
    strategy = strategy_of(model, metrics=adversarial_accuracy_metrics(FGSM(eps=0.1)))
    with pytest.raises(IncompatibleError, match="track_running_stats"):
        strategy.train(benchmark_of(random_tasks()).train_stream)
    assert strategy.clock.train_iterations == 0
