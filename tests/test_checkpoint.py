import copy
import pickle

import pytest
import torch
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.training import DER, Replay

import avalanche_dgp as dgp
from avalanche_dgp.errors import StateError
from tests import resumable
from tests.support import benchmark_of, exact_dgp, mlp, python, random_tasks, strategy_of, weights


def test_a_run_resumed_in_a_new_process_equals_an_uninterrupted_one_bit_for_bit(tmp_path):
    expected = {}
    for name in resumable.PLUGINS:
        expected[name] = resumable.train(resumable.build(name), 0, 3)
        interrupted = resumable.build(name)
        resumable.train(interrupted, 0, 2)
        dgp.save_checkpoint(interrupted, tmp_path / f"{name}.pt")
    python("-m", "tests.resumable", tmp_path)
    found = {name: torch.load(tmp_path / f"{name}.resumed") for name in expected}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert "Adv_BWT/fgsm/eval_phase/test_stream" in found["dgp"]["scores"]


def test_plugin_state_loads_with_weights_only_and_follows_the_model(tmp_path):
    tasks, plugin, model = random_tasks(), exact_dgp(), mlp()
    strategy_of(model, [plugin]).train(benchmark_of(tasks).train_stream[0])
    plugin.save(tmp_path / "dgp.pt")
    loaded = exact_dgp()
    loaded.load_state_dict(torch.load(tmp_path / "dgp.pt", weights_only=True))
    assert loaded.summary() == plugin.summary() == pickle.loads(pickle.dumps(plugin)).summary()
    # Memory is kept on the CPU in float64, and takes the model's device and type when it is used.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, old = tasks[0][0].to(device, torch.float64), model(tasks[0][0]).double()
    later = benchmark_of(random_tasks(dtype=torch.float64)).train_stream[1]
    strategy_of(model.to(device, torch.float64), [loaded], device=device).train(later)
    torch.testing.assert_close(model(x).cpu(), old, atol=1e-5, rtol=0)


def test_state_in_the_middle_of_an_online_task(tmp_path):
    task = benchmark_of(random_tasks(sizes=(12,))).train_stream
    first, *rest = split_online_stream(task, 4, access_task_boundaries=True)
    strategy = strategy_of(mlp(), [dgp.GPMPlugin(threshold=1)])
    strategy.train(first)
    strategy.plugins[0].save(tmp_path / "gpm.pt")
    plugin = dgp.GPMPlugin(threshold=1)
    plugin.load(tmp_path / "gpm.pt")
    strategy_of(copy.deepcopy(strategy.model), [plugin]).train(rest)
    assert plugin.subspace_sizes()["1"] == 12


def test_a_save_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    strategy, path = strategy_of(mlp(), [dgp.DGPPlugin()]), tmp_path / "checkpoint.pt"
    dgp.save_checkpoint(strategy, path, extra={"note": "first"})

    def disk_full(content, file):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", disk_full)
    for save in (
        lambda: dgp.save_checkpoint(strategy, path),
        lambda: strategy.plugins[0].save(path),
    ):
        with pytest.raises(OSError, match="No space"):
            save()
    assert dgp.load_checkpoint(strategy, path) == (0, {"note": "first"})
    assert list(tmp_path.iterdir()) == [path]


def test_what_cannot_be_saved_or_loaded_is_named(tmp_path):
    path = tmp_path / "checkpoint.pt"
    for kind in (Replay, DER):
        with pytest.raises(StateError, match=r"save\(\)"):
            dgp.save_checkpoint(strategy_of(mlp(), kind=kind), path)
    assert dgp.load_checkpoint(strategy_of(mlp()), path) == (0, {})
    dgp.save_checkpoint(strategy_of(mlp(), [dgp.DGPPlugin()]), path)
    other = strategy_of(mlp(), [dgp.GPMPlugin()])
    before = weights(other.model)
    with pytest.raises(StateError, match="DGPPlugin"):
        dgp.load_checkpoint(other, path)
    assert torch.equal(weights(other.model), before)
    with pytest.raises(StateError, match="another model"):
        dgp.load_checkpoint(strategy_of(mlp(width=5), [dgp.DGPPlugin()]), path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(StateError, match="damaged"):
        dgp.load_checkpoint(other, path)
