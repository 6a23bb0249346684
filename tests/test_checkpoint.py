import copy
import errno
import io
import os
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.benchmarks.utils.transform_groups import TransformGroups
from avalanche.training import DER, ER_ACE, MIR, GDumb, Replay
from avalanche.training.storage_policy import ParametricBuffer
from avalanche.training.supervised import ER_AML
from hypothesis import given
from hypothesis import strategies as st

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


@pytest.mark.parametrize(
    "method", [dgp.DGPPlugin, dgp.SoftDGPPlugin, dgp.OGDPlugin, dgp.SGPPlugin, dgp.OWMPlugin]
)
def test_a_state_dict_copies_no_memory_and_outlasts_further_training(method):
    strategy, stream = strategy_of(mlp(), [plugin := method()]), benchmark_of(random_tasks())
    strategy.train(stream.train_stream[0])
    taken = plugin.state_dict()["memories"]
    before = copy.deepcopy(taken)
    assert all(t is plugin.state.memories[n][k] for n in taken for k, t in taken[n].items())
    strategy.train(stream.train_stream[1])
    torch.testing.assert_close(taken, before, rtol=0, atol=0)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(plugin.state.memories, before)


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
    unusual = strategy_of(mlp(), kind=Replay)
    unusual.plugins[0].storage_policy = ParametricBuffer(200)
    others = strategy_of(mlp(), kind=GDumb), strategy_of(mlp(), kind=MIR, mem_size=4, subsample=2)
    for strategy in (unusual, *others):
        with pytest.raises(StateError, match=r"save\(\)"):
            dgp.save_checkpoint(strategy, path)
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


def augmented(dataset):
    def jitter(x):
        return x.flip(0) if torch.rand(1) < 0.2 else x

    groups = TransformGroups({"train": jitter, "eval": None})
    return type(dataset)([dataset], transform_groups=groups)


@pytest.mark.parametrize("is_augmented", [False, True])
@pytest.mark.parametrize("kind", [Replay, ER_ACE, ER_AML, DER])
def test_replay_buffers_resume_exactly(tmp_path, kind, is_augmented):
    def build(seed):
        torch.manual_seed(seed)
        model, options = mlp(outputs=4), {} if kind is Replay else {"batch_size_mem": 3}
        if kind is ER_AML:
            options |= {"feature_extractor": model[:-1], "train_mb_size": 1}
        return strategy_of(model, [dgp.GPMPlugin(threshold=0.8)], kind=kind, mem_size=11, **options)

    tasks = random_tasks(sizes=[12] * 4, classes=((0, 1), (2, 3, 1)))
    stream = benchmark_of(tasks, "zero" if kind is ER_AML else "distinct").train_stream
    for experience in stream if is_augmented else []:
        experience._dataset = augmented(experience.dataset)
    whole, path = build(0), tmp_path / "checkpoint.pt"
    whole.train(stream[:2])
    dgp.save_checkpoint(whole, path)
    whole.train(stream[2:])
    if is_augmented:
        with pytest.raises(StateError, match="train_stream"):
            dgp.load_checkpoint(build(1), path)
    resumed = build(1)
    assert dgp.load_checkpoint(resumed, path, stream if is_augmented else ())[0] == 2
    dgp.save_checkpoint(resumed, tmp_path / "again.pt")
    resumed.train(stream[2:])
    assert torch.equal(weights(resumed.model), weights(whole.model))
    with pytest.raises(StateError, match="was saved from"):
        dgp.load_checkpoint(strategy_of(mlp(outputs=4), [dgp.GPMPlugin()]), path)


@given(st.floats(0, 1), st.sampled_from([1, 100, 65536]))
def test_a_damaged_checkpoint_never_loads_with_other_values(tmp_path, place, length):
    torch.manual_seed(0)
    saved, path = strategy_of(mlp(width=256), [dgp.GPMPlugin()]), tmp_path / "checkpoint.pt"
    dgp.save_checkpoint(saved, path)
    content = bytearray(path.read_bytes())
    start = int(place * (len(content) - length))
    content[start : start + length] = bytes(length)
    path.write_bytes(content)
    loaded = strategy_of(mlp(width=256), [dgp.GPMPlugin()])
    try:
        dgp.load_checkpoint(loaded, path)
    except StateError as error:
        outcome = "damaged" in str(error)
    else:  # padding was hit
        outcome = length < 65536 and torch.equal(weights(loaded.model), weights(saved.model))
    assert outcome


def test_a_disk_that_fills_up_is_named(tmp_path):
    class FillsUp(io.FileIO):
        def write(self, data):
            if self.tell() + len(data) > 20_000:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(data)

    strategy = strategy_of(mlp(width=256))
    full = mock.patch.object(Path, "open", lambda path, mode: FillsUp(path, mode))
    with full, pytest.raises(dgp.DGPError, match=r"checkpoint\.pt could not be written: No space"):
        dgp.save_checkpoint(strategy, tmp_path / "checkpoint.pt")
    assert list(tmp_path.iterdir()) == []
