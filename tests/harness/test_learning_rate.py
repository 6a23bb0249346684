import pytest
import torch
from avalanche.core import SupervisedPlugin

from avalanche_dgp.benchmarks import load_digits
from avalanche_dgp.errors import OptionError
from avalanche_dgp.harness.config.files import load_config
from avalanche_dgp.harness.run import assembly
from avalanche_dgp.harness.run.early_stopping import EarlyStopping
from avalanche_dgp.harness.run.runner import Run
from tests.support import parameters_of, plugin_with


class Rates(SupervisedPlugin):
    def __init__(self):
        super().__init__()
        self.seen = []

    def note(self, strategy, **kwargs):
        self.seen.append(strategy.optimizer.param_groups[0]["lr"])

    before_training_exp = before_update = note


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.4] * 8),
        ({"later_lr": 0.04}, [0.4] * 4 + [0.04] * 4),
        ({"lr_schedule": "cosine"}, [0.4, 0.4, 0.3, 0.1] * 2),
        ({"lr_schedule": "cosine", "later_lr": 0.04}, [0.4, 0.4, 0.3, 0.1, 0.04, 0.04, 0.03, 0.01]),
        ({"lr_schedule": "steps", "epochs": 8, "n_tasks": 1}, [0.4] * 4 + [0.2] * 3 + [0.1] * 2),
    ],
)
def test_the_rate_before_each_task_and_in_each_epoch(settings, expected):
    one_step_an_epoch = {"n_tasks": 2, "epochs": 3, "train_samples": 20, "lr": 0.4}
    config, data = load_config("permuted-digits", one_step_an_epoch | settings), load_digits()
    model, rates = assembly.build_model(config, data, 10), Rates()
    strategy = assembly.build_strategy(config, model, [rates], torch.device("cpu"))
    strategy.train(assembly.build_benchmark(config, data).train_stream)
    assert rates.seen == pytest.approx(expected)


def run_of(**settings):
    own = {"method": "sgd", "defense": "none", "n_tasks": 2, "epochs": 1, "train_samples": 20}
    return Run(load_config("permuted-digits", own | settings), None, torch.device("cpu"), True)


def test_a_plateau_halves_the_rate_until_it_is_too_low_and_the_best_epoch_stays(monkeypatch):
    losses, states = iter([5, 6, 6, 4, 6, 6, 6, 6, 1]), []
    monkeypatch.setattr(EarlyStopping, "_loss", lambda *_: next(losses))
    run, rates = run_of(lr=5e-5, lr_schedule="plateau", patience=2, epochs=20), Rates()
    spy = plugin_with(after_update=lambda s: states.append(parameters_of(s.model)))
    run.strategy(rates, spy).train(run.benchmark.train_stream[0])
    assert rates.seen[1:] == pytest.approx([5e-5] * 3 + [2.5e-5] * 3 + [1.25e-5] * 2)
    kept = parameters_of(run.model)["head.weight"]
    assert [state["head.weight"].equal(kept) for state in states] == [i == 3 for i in range(8)]
    with pytest.raises(OptionError, match="Set patience"):
        run_of(lr_schedule="plateau")


@pytest.mark.parametrize("is_fresh", [True, False])
def test_a_fresh_adams_first_step_has_the_size_of_each_layers_rate(is_fresh):
    rates = {"*head": 0.03, "first": 0.02}
    run = run_of(optimizer="adam", lr=0.01, layer_lr=rates, fresh_optimizer=is_fresh)
    states = []
    note = lambda strategy: states.append(parameters_of(strategy.model))  # noqa: E731
    strategy = run.strategy(plugin_with(before_update=note, after_update=note))
    strategy.train(run.benchmark.train_stream)
    expected = {"head.weight": 0.03, "first.copies.1.weight": 0.02, "body.fc2.weight": 0.01}
    steps = {name: (states[3][name] - states[2][name]).abs() for name in expected}
    sizes = {name: float(step[step > 0].median()) for name, step in steps.items()}
    assert (sizes == pytest.approx(expected, rel=0.01)) == is_fresh
    assert len(strategy.optimizer.param_groups) == 1


def test_a_rate_for_no_layer_is_refused():
    run = run_of(layer_lr={"haed": 0.1})
    with pytest.raises(OptionError, match="layer_lr names 'haed'"):
        run.strategy().train(run.benchmark.train_stream)
