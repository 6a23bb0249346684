"""Threats that become known as a run goes on."""

import pytest
import torch

from avalanche_dgp import load_run
from avalanche_dgp.attacks import PGD, Patch
from avalanche_dgp.benchmarks import load_digits, repeated_benchmark
from avalanche_dgp.errors import OptionError
from avalanche_dgp.harness.config import load_config
from avalanche_dgp.harness.report import draw_figures, group_results, terminal_report
from avalanche_dgp.harness.run import catalog
from avalanche_dgp.harness.run.runner import Run, run
from avalanche_dgp.metrics import measure_robustness
from avalanche_dgp.runtime.randomness import derive_seed
from tests.support import weights

DIGITS = {"dataset": "digits", "batch_size": 32, "epochs": 1, "test_samples": 60, "lr": 0.05}
DIGITS |= {f"attack_settings.{name}.steps": 5 for name in ("linf", "l2", "l1", "patch")}
DIGITS |= {"attack_settings.l2.eps": 0.8, "attack_settings.patch.options.size": 1}


def test_the_union_covers_the_known_threats_and_the_heat_map_shows_them(tmp_path):
    result = run(config := load_config("threats-mnist", DIGITS), out=tmp_path, quiet=True)
    after = {name: [row[0] for row in matrix] for name, matrix in result.matrices.items()}
    assert after["union"][0] == after["linf"][0] > after["l2"][0]
    assert after["union"][2] > after["l1"][2]
    finished = load_run(tmp_path)
    known = {name: catalog.build_attack(config.attack_settings[name], 0) for name in config.threats}
    data = finished.stream[2].dataset
    counts = measure_robustness(finished.model, data, known, seed=derive_seed(0, 0))
    assert result.summary["union"].acc == pytest.approx(100 * counts["union"].accuracy)
    groups = group_results([result])
    (panel, _) = next(d for d in draw_figures(groups) if d.kind == "threats").figure.axes
    assert panel.images[0].get_array()[-1].tolist() == pytest.approx(after["union"])
    assert "l1 (never trained on)" in [label.get_text() for label in panel.get_yticklabels()]
    assert "patch with size=1, known from task 3" in terminal_report(groups)
    assert finished.attack({"patch": {}})[0].acc["patch"] == pytest.approx(after["patch"][2])


def test_a_config_trains_on_cheap_attacks_with_the_budgets_of_its_threats():
    (plugin,) = catalog.build_plugins(load_config("threats-mnist", {"threats.l2": None}))
    assert [*plugin.attack] == [0, 2]
    (first,), (last,) = plugin.attack.values()
    assert (type(first), first.eps, first.steps) == (PGD, 0.1, 2)
    assert (type(last), last.size, last.steps, last.finalists) == (Patch, 5, 2, 1)


@pytest.mark.parametrize("method", ["soft-dgp", "er-ace"])
def test_trades_with_new_classes_and_new_threats_resumes_exactly(tmp_path, monkeypatch, method):
    settings = {"defense": "trades", "method": method, "stream": "split", "scenario": "class"}
    config = load_config("threats-mnist", DIGITS | settings | {"n_tasks": 2, "train_samples": 200})
    run(config, out=tmp_path / "whole", quiet=True)
    with monkeypatch.context() as patch:
        patch.setattr(Run, "_drops", lambda self, task: 1 / (1 - task) < 0)
        with pytest.raises(ZeroDivisionError):
            run(config, out=tmp_path / "resumed", quiet=True)
    run(config, out=tmp_path / "resumed", quiet=True)
    assert torch.equal(*(weights(load_run(tmp_path / own).model) for own in ("whole", "resumed")))


def test_a_threat_is_measured_even_if_the_attacks_leave_it_out():
    config = load_config("threats-mnist", {"attacks": ["fgsm"]})
    assert config.pools["union"] == ["linf", "l2", "patch"] == config.attacks[1:]


def test_trades_starts_from_the_presets_attack():
    settings = {"defense": "trades", "options.trades.weight": 3, "options.trades.steps": 4}
    plugin, _ = catalog.build_plugins(load_config("robust-split-cifar100", settings))
    assert (plugin.weight, plugin.attack.eps, plugin.attack.steps) == (3, 4 / 255, 4)


def test_a_repeated_stream_has_the_same_samples_each_time():
    stream = repeated_benchmark(load_digits(), 2, scenario="domain", train_samples=9).train_stream
    assert torch.equal(*(torch.stack([x for x, *_ in each.dataset]) for each in stream))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"threats.l3": 1}, "not 'l3'"),
        ({"threats.linf": 1}, "No threat is known at the start"),
        ({"attack_settings.patch.eps": 0.1}, "patch has no eps"),
        ({"attack_settings.patch.options.size": 0}, "size must be"),
        ({"attack_settings.l1.norm": "linf"}, "norm=l1"),
        ({"options.adversarial.eps": 0.1}, "threats bring their budgets"),
        ({"options.adversarial.against": "new"}, "newest"),
        ({"epsilon_attack": "patch"}, "epsilon_attack"),
        ({"scenario": "task"}, "scenario=domain"),
    ],
)
def test_bad_settings_name_their_cause(settings, cause):
    with pytest.raises(OptionError, match=cause):
        catalog.check_options(load_config("threats-mnist", settings))
