"""A gradient that misleads attacks does not pass for robustness."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_dgp.attacks import FGSM, PGD
from avalanche_dgp.benchmarks import load_digits
from avalanche_dgp.errors import IncompatibleError, RobustnessWarning
from avalanche_dgp.metrics import measure_robustness
from tests.support import warnings_of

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
    "sigmoid": (lambda f, x: (50 * f(x)).sigmoid(), "saturated"),
    "ripple": (lambda f, x: f(x + 1e-3 * (1e5 * f[0](x).cumsum(1)).sin().view_as(x)), "uphill"),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_masked_gradient_is_named(network, name):
    forward, cause = MASKS[name]
    accuracy, (message,) = measured(Wrapped(network, forward), PGD(eps=0.2))
    assert accuracy > measured(network, PGD(eps=0.2))[0] + 0.1
    assert cause in message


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
    assert sum(sizes) <= 2 * len(DIGITS.test.y) + 4 * 32 + 2


@pytest.mark.parametrize("tracks", [True, False])
def test_batch_statistics_are_not_attacked_in_silence(network, tracks):
    model = nn.Sequential(network, nn.BatchNorm1d(10, track_running_stats=tracks))
    data = TensorDataset(DIGITS.test.x, DIGITS.test.y)
    with warnings_of(RobustnessWarning) as clean:
        measure_robustness(model, data, [], n_samples=40)
    with warnings_of(RobustnessWarning) as attacked:
        measure_robustness(model, data, FGSM(eps=0.01), n_samples=40)
    assert clean == []
    assert ["'1' normalises by its batch" in text for text in attacked] == [True] * (not tracks)
    if not tracks:
        with (
            pytest.raises(IncompatibleError, match="track_running"),
            pytest.warns(RobustnessWarning),
        ):
            measure_robustness(model, data, FGSM(eps=0.01), n_samples=1)
