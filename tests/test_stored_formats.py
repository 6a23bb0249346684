"""Files that an earlier release wrote. They must open whole, so they are never regenerated."""

import json

import pytest
import torch
from avalanche.training import DER, Replay
from torch import nn

import avalanche_dgp as dgp
from avalanche_dgp.harness.config.files import load_config
from avalanche_dgp.harness.results import load_result
from avalanche_dgp.harness.run.finished import Evaluation
from tests import resumable
from tests.support import (
    ROOT,
    benchmark_of,
    mlp,
    parameters_of,
    random_tasks,
    relative,
    strategy_of,
    weights,
)

SAMPLES = ROOT / "tests" / "samples"


def assert_contains(found, stored):
    """A later release may add keys, but must keep all that was stored."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_contains(found[key], value)
    elif isinstance(stored, list | tuple):
        for pair in zip(found, stored, strict=True):
            assert_contains(*pair)
    else:
        assert found.equal(stored) if isinstance(stored, torch.Tensor) else found == stored


@pytest.mark.parametrize("name", resumable.PLUGINS)
def test_checkpoints_of_version_1_with_the_state_of_each_plugin(name, tmp_path):
    path, strategy = SAMPLES / "checkpoints-v1" / f"{name}.pt", resumable.build(name, seed=5)
    assert dgp.load_checkpoint(strategy, path) == (2, {"note": "sample"})
    stored = torch.load(path, weights_only=True)
    assert_contains(strategy.model.state_dict(), stored["model"])
    again = tmp_path / "again.pt"
    dgp.save_checkpoint(strategy, again, extra={"note": "sample"})
    assert_contains(torch.load(again, weights_only=True), stored)

    x = resumable.BENCHMARK.train_stream[0].dataset[0][0][None]
    old, before = strategy.model.eval()(x, 0), weights(strategy.model)
    scores = resumable.train(strategy, 2, 3)["scores"]
    assert "Adv_BWT/fgsm/eval_phase/test_stream" in scores  # which needs the stored accuracies
    assert not torch.equal(weights(strategy.model)[: len(before)], before)
    if name in ("owm", "dgp", "sgp", "trgp+sd"):
        assert relative(strategy.model.eval()(x, 0), old) < 0.1


def test_the_comparison_notices_a_lost_or_changed_value():
    stored = {"a": [torch.ones(2), {"b": 1}]}
    for found in ({"a": [torch.ones(2), {}]}, {"a": [torch.zeros(2), {"b": 1}]}, {"a": []}):
        with pytest.raises((AssertionError, KeyError, ValueError)):
            assert_contains(found, stored)


def test_a_memory_that_all_groups_shared_and_a_layer_that_was_frozen_go_on_protecting():
    layers = nn.Conv1d(2, 2, 4, groups=2), nn.ConvTranspose1d(2, 2, 1)
    model, plugin = (
        nn.Sequential(*layers, nn.Flatten(), nn.Linear(2, 3)),
        dgp.GPMPlugin(threshold=1),
    )
    strategy, tasks = strategy_of(model, [plugin]), random_tasks((2, 4), (1, 6))
    dgp.load_checkpoint(strategy, SAMPLES / "checkpoints-v1" / "grouped.pt")
    old, before = model(tasks[0][0]), parameters_of(model)
    with pytest.warns(dgp.ProjectionWarning, match=r"1\.weight \(earlier tasks left no record"):
        strategy.train(benchmark_of(tasks).train_stream[1])
    assert relative(model(tasks[0][0]), old) < 1e-5 < relative(model[0].weight, before["0.weight"])
    assert torch.equal(model[1].weight, before["1.weight"])
    assert list(plugin.subspaces()) == ["3", "0[0]", "0[1]"]


@pytest.mark.parametrize("kind", [Replay, DER])
def test_checkpoints_of_version_1_with_a_replay_buffer(kind, tmp_path):
    path, strategy = SAMPLES / "checkpoints-v1" / f"{kind.__name__.lower()}.pt", with_buffer(kind)
    assert dgp.load_checkpoint(strategy, path)[0] == 1
    dgp.save_checkpoint(strategy, tmp_path / "again.pt")
    assert_contains(torch.load(tmp_path / "again.pt"), torch.load(path))
    owner = strategy if kind is DER else strategy.plugins[0]
    assert len(owner.storage_policy.buffer) == 3


def with_buffer(kind):
    return strategy_of(mlp(width=2), kind=kind, mem_size=3)


def test_an_evaluation_of_version_1():
    text = (SAMPLES / "evaluation-v1.json").read_text()
    assert_contains(Evaluation.model_validate_json(text).model_dump(), json.loads(text))


def test_plugin_state_of_version_1():
    plugin = dgp.DGPPlugin()
    plugin.load(SAMPLES / "plugin-state-v1.pt")
    assert_contains(plugin.state_dict(), torch.load(SAMPLES / "plugin-state-v1.pt"))
    assert "model.features.3.weight" in plugin.summary()


def test_a_result_of_version_1_and_the_name_of_its_folder():
    path = SAMPLES / "result-v1.json"
    result = load_result(path)
    assert_contains(result.model_dump(), json.loads(path.read_text()))
    assert result.config.fingerprint() == "df8e7eddad"
    assert (
        load_config("permuted-digits", result.protocol.changes | {"attacks": ["fgsm"]})
        == result.config
    )
