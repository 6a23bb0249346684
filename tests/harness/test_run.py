import importlib.util
import json

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image

from avalanche_dgp.cli import main
from avalanche_dgp.harness.config.files import preset_names
from avalanche_dgp.harness.results import load_results
from avalanche_dgp.harness.run import assembly, evaluation
from avalanche_dgp.registry import DEFENSES, METHODS
from avalanche_dgp.runtime.storage import load_tensors
from tests.benchmarks.files import pixels, write_cifar_npz, write_mini_imagenet, write_mnist
from tests.models.tiny import write_tiny_model
from tests.support import relative

SMALL = ["model_options.hidden=[24,24]"]


def final_weights(folder):
    (checkpoint,) = folder.rglob("checkpoint.pt")
    return {k.removeprefix("model."): v for k, v in load_tensors(checkpoint)["model"].items()}


def test_the_result_file(cli, tmp_path):
    status, printed = cli(
        "run",
        "permuted-digits",
        "--seed",
        3,
        settings=["n_tasks=3", "attacks=[fgsm,apgd]", "attack_settings.apgd.n_samples=3"],
    )
    (path,) = tmp_path.rglob("result.json")
    result = json.loads(path.read_text())
    assert (status, result["version"], result["config"]["seed"]) == (0, 1, 3)
    assert str(path) in printed
    assert result["versions"]["avalanche-lib"] == "0.6.0"
    assert result["sample_counts"] == {
        "clean": [450] * 3,
        "fgsm": [20] * 3,
        "apgd": [3] * 3,
        "worst": [3] * 3,
        "union": [3] * 3,
    }
    assert result["protocol"]["changes"]["epochs"] == 1
    assert not result["protocol"]["full"]
    for name, matrix in result["matrices"].items():
        assert (matrix[1][0] is None) == (name in ("apgd", "worst", "union"))
        bwt = (matrix[2][0] - matrix[0][0] + matrix[2][1] - matrix[1][1]) / 2
        acc = np.mean(matrix[2])
        assert result["summary"][name] == pytest.approx({"acc": acc, "bwt": bwt})


# Those left out leave no shared layer to compare, or need another scenario: see test_scenarios.
LEFT_OUT = {"flair", "router", "separate", "closed-head"}


@pytest.mark.parametrize("method", [m for m in METHODS if m not in LEFT_OUT])
def test_every_method_runs_with_every_defence_and_each_acts(cli, tmp_path, method):
    def shared_weights(method, defense):
        out = tmp_path / method / defense
        settings = [*SMALL, "epochs=12", "lr=0.2", "optimizer=sgd", "options.si.si_lambda=100"]
        settings += ["options.mas.lambda_reg=0.1", "options.muc-mas.lambda_reg=0.1"]
        settings += ["train_samples=400", "epochs=2"] * (method == "moment-replay")
        settings += ["options.gem.patterns_per_experience=1"]  # so noisy that gradients conflict
        settings += ["options.muc-mas.side_steps=5", "options.agem.sample_size=2"]
        status, printed = cli(
            "run",
            "permuted-digits",
            "--method",
            method,
            "--defense",
            defense,
            settings=settings,
            out=out,
        )
        assert status == 0, printed
        return final_weights(out)["body.fc2.weight"]

    # These two compute a loss of their own, and refuse distillation.
    defenses = [
        name for name in DEFENSES if name != "distillation" or method not in ("der", "er-ace")
    ]
    undefended, *defended = (shared_weights(method, defense) for defense in defenses)
    assert all(relative(found, undefended) > 0 for found in defended)
    if method != "sgd":
        assert relative(undefended, shared_weights("sgd", "none")) > 0


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_mnist(root)
    write_cifar_npz(root)
    write_mini_imagenet(root / "mini-imagenet", "csv", n_classes=10, per_class=3)
    for seed, file in enumerate(sorted(root.rglob("*.jpg"))):  # BatchNorm needs some variance
        Image.fromarray(pixels(84, 84, 3, seed=seed)).save(file)
    return root


@pytest.mark.parametrize("preset", preset_names())
def test_every_preset_runs_at_reduced_size(cli, tmp_path, data, preset):
    settings, evaluation = ["train_samples=4", "lr=0.001"], "fgsm"
    if preset.startswith("lora-"):  # its own model would be downloaded
        tiny = write_tiny_model("dinov2", tmp_path / "tiny")
        settings += [f"model=pretrained/{tiny}", "model_options.image_size=16"]
        settings += ["options.soft-dgp.stiffness=1e12"]  # random keys hardly matter to the output
    if preset.startswith("threats-"):
        settings += ["method=gpm", "test_samples=2"]
    if "domain-" in preset or "class-" in preset:  # a class needs 20 samples
        settings += ["dataset=digits", "classes_per_task=null", "train_samples=400"]
        settings += ["model=mlp"] * (preset == "class-split-cifar100")
    elif preset == "authors-gpm-cifar100":  # batch statistics cannot be attacked on so few images
        settings, evaluation = [*settings, "attacks=[]"], "clean"
    elif preset == "authors-nscl-cifar100":  # a mean of noise is white, and so all null space
        settings += ["model_options.width=4", "options.adam-nscl.eigenvalue_ratio=1"]
    status, printed = cli("run", preset, "--data", data, settings=settings)
    assert status == 0, printed
    (result,) = load_results(tmp_path)
    assert result.summary[evaluation].bwt is not None
    assert result.stored_bytes["memory"] > 0 or result.certified_routes
    if result.config.scenario == "task":
        assert min(sizes[-1] for sizes in result.subspace_sizes.values()) > 0


def test_own_data_and_model_with_paths_relative_to_the_config(cli, tmp_path):
    np.savez(tmp_path / "pets.npz", x=pixels(80, 6, 6, 3), y=np.arange(80) % 4 + 1)
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def build(input_shape, n_classes, width):\n"
        "    return nn.Sequential(nn.Conv2d(input_shape[0], width, 6), nn.Flatten(),\n"
        "                         nn.Linear(width, width), nn.Linear(width, n_classes))\n"
    )
    (config := tmp_path / "pets.yaml").write_text(
        "extends: permuted-digits\ndataset: pets.npz\nstream: split\nmulti_head: true\n"
        "model: net.py:build\nmodel_options: {width: 7}\nvalidation: 0.25\n"
    )
    assert cli("run", config)[0] == 0
    (result,) = load_results(tmp_path)
    assert (result.config.benchmark, result.data.evaluated_on) == ("pets", "validation")
    assert (result.data.train_samples, result.sample_counts["clean"]) == ([24, 24], [8, 8])
    assert result.subspace_widths == {"model.2": 8}
    assert final_weights(tmp_path)["3.copies.1.weight"].shape == (2, 7)

    np.savez(tmp_path / "pets.npz", x=pixels(80, 6, 6, 3, seed=1), y=np.arange(80) % 4)
    status, printed = cli("run", config)
    assert status == 1
    assert "different data" in printed
    assert load_results(tmp_path) == [result]
    assert (
        "Did you mean 'build'" in cli("run", config, settings=[f"model={tmp_path}/net.py:biuld"])[1]
    )
    assert "model_options" in cli("run", config, settings=["model_options.depth=2"])[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "options.dgp.treshold=0.9"], "Did you mean 'threshold'"),
        (["--set", "options.dgp.threshold=1.5"], "options.dgp: threshold must be between 0 and 1"),
        (["--set", "options.ewc.ewc_lambda=-1"], "ewc_lambda must be at least 0"),
        (["--set", "options.dgp.exclude=[haed]"], "matches nothing"),
        (["--set", "model=alexnet"], "too small for this network"),
        (["--set", "dataset=nowhere.npz"], "There is nothing at"),
        (["--device", "cuda:99"], "cannot be used"),
        (["--defense", "irg"], "defense must be one of"),
    ],
)
def test_bad_options_are_refused_before_training(cli, tmp_path, arguments, message):
    status, printed = cli("run", "permuted-digits", *arguments)
    assert status != 0
    assert message in printed
    assert not list(tmp_path.rglob("checkpoint.pt"))


def test_gem_without_its_solver_is_refused_before_training(cli, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "quadprog" in cli("run", "permuted-digits", "--method", "gem")[1]


def test_a_nan_loss_stops_the_run_with_advice(cli, tmp_path):
    status, printed = cli("run", "permuted-digits", settings=["lr=1e9", "epochs=5"])
    assert status == 1
    assert "Lower the learning rate" in printed
    assert not list(tmp_path.rglob("result.json"))


@pytest.mark.parametrize(
    "method", ["dgp", "trgp+sd", "agem", "lwf", "joint", "replay", "er-ace", "der"]
)
def test_an_interrupted_run_resumes_to_the_same_result(cli, tmp_path, monkeypatch, method):
    arguments, settings = ("run", "permuted-digits", "--method", method), ["n_tasks=3", *SMALL]
    settings += ["stream=rotated", "augment=[flip]"] * (method == "der")
    cli(*arguments, settings=settings, out=tmp_path / "whole")
    measure = evaluation.Measurements.measure

    def stop_at_second_task(self, config, strategy, stream, task):
        if task:
            raise KeyboardInterrupt
        measure(self, config, strategy, stream, task)

    with monkeypatch.context() as patch:
        patch.setattr(evaluation.Measurements, "measure", stop_at_second_task)
        assert cli(*arguments, settings=settings)[0] == 130
    assert "resuming after task" in cli(*arguments, settings=settings)[1]
    whole, resumed = (load_results(tmp_path / name)[0] for name in ("whole", "out"))
    assert resumed.model_dump(exclude={"seconds"}) == whole.model_dump(exclude={"seconds"})
    expected = final_weights(tmp_path / "whole")
    assert all(found.equal(expected[k]) for k, found in final_weights(tmp_path / "out").items())


def test_a_run_never_overwrites_or_resumes_another_config(cli, tmp_path):
    cli("run", "permuted-digits")
    (first,) = tmp_path.rglob("result.json")
    content = first.read_bytes()
    assert "finished already" in cli("run", "permuted-digits")[1]
    cli("run", "permuted-digits", settings=["lr=0.01"])
    (second,) = set(tmp_path.rglob("result.json")) - {first}
    assert first.read_bytes() == content
    for name in ("result.json", "checkpoint.pt"):  # as if a user had mixed up the folders
        second.unlink(missing_ok=True)
        second.with_name(name).write_bytes(first.with_name(name).read_bytes())
        assert "different config" in cli("run", "permuted-digits", settings=["lr=0.01"])[1]
    with FileLock(first.with_name(".lock")):
        assert "Another process" in cli("run", "permuted-digits")[1]


@pytest.mark.parametrize(("available", "expected"), [(True, "cuda"), (False, "cpu")])
def test_auto_picks_a_gpu_where_there_is_one(monkeypatch, available, expected):
    monkeypatch.setattr(assembly.torch.cuda, "is_available", lambda: available)
    assert assembly.pick_device("auto").type == expected


def test_the_demo_shows_soft_dgp_keeping_what_is_otherwise_lost(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path)]) == 0
    robust = {result.config.method: result.summary["pgd"].acc for result in load_results(tmp_path)}
    assert "pgd ACC" in capsys.readouterr().out
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
    assert robust["sgd"] < 25 < 55 < robust["soft-dgp"]


def test_a_run_says_and_shows_what_it_read(cli, tmp_path):
    y = np.arange(40) % 2
    x = np.broadcast_to(np.uint8([[10, 0, 0], [0, 0, 200]])[y, None, None], (40, 6, 5, 3))
    np.savez(tmp_path / "pets.npz", x=x, y=np.array(["cat", "dog\x1b"])[y])
    printed = cli("run", "permuted-digits", settings=[f"dataset={tmp_path}/pets.npz"])[1]
    assert (
        "read 2 classes ('cat', 'dog\\x1b'), 32 training and 8 test images of 3 × 6 × 5, "
        "with pixels from 0 to 200 of 255"
    ) in printed
    sheet = Image.open(next(tmp_path.rglob("result.json")).with_name("samples.png"))
    assert [sheet.getpixel((30, top)) for top in (50, 140)] == [(10, 0, 0), (0, 0, 200)]
