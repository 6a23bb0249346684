"""A finished run is loaded, and attacked again."""

import json

import pytest
import torch

import avalanche_dgp as dgp
from avalanche_dgp import load_model, load_run
from avalanche_dgp.cli import main
from avalanche_dgp.harness.config import load_config
from avalanche_dgp.harness.report import group_results
from avalanche_dgp.harness.results import load_results, run_directory
from avalanche_dgp.harness.run.runner import run
from tests.benchmarks.files import write_image
from tests.support import write_digits_as_mnist


@pytest.mark.parametrize("method", ["dgp", "trgp+sd", "der", "joint"])
def test_a_later_attack_gives_what_the_run_would_have_measured(cli, tmp_path, method):
    arguments, settings = ("run", "permuted-digits", "--method", method), ["epochs=20"]
    cli(*arguments, settings=settings)
    wanted = ["attacks=[pgd]", "attack_settings.pgd={eps: 0.03, steps: 3, n_samples: 50}"]
    cli(*arguments, settings=settings + wanted, out=tmp_path / "other")
    (path,), (other,) = (tmp_path / "out").rglob("result.json"), load_results(tmp_path / "other")
    before, flags = path.read_bytes(), ["--eps", "0.03", "--n-samples", "50"]
    flags += ["--set", "attack_settings.pgd.steps=3"]
    assert main(["eval", str(path.parent), "--attack", "pgd", *flags]) == 0
    found = json.loads(next(path.parent.glob("eval-*.json")).read_text())
    assert found["accuracies"] == {name: other.matrices[name][-1] for name in ("clean", "pgd")}
    assert 0 < found["acc"]["pgd"] < found["acc"]["clean"]
    assert path.read_bytes() == before

    state = torch.get_rng_state()
    finished = dgp.load_run(tmp_path / "out")
    assert torch.equal(torch.get_rng_state(), state)
    x, y, _ = torch.utils.data.default_collate(list(finished.stream[1].dataset))
    accuracy = 100 * finished.model(x, 1).argmax(1).eq(y).double().mean()
    assert accuracy == pytest.approx(other.matrices["clean"][1][1])


def test_what_cannot_be_evaluated_is_named(cli, tmp_path, capsys):
    def message(*arguments):
        assert main(["eval", str(tmp_path), "--attack", *arguments]) != 0
        return capsys.readouterr().err

    assert "0 finished runs" in message("pgd")
    cli("run", "permuted-digits")
    assert "Did you mean 'pgd'" in message("pdg")
    assert "write 8/255" in message("pgd", "--eps", "8")
    assert "and not epochs" in message("pgd", "--set", "epochs=2")
    next(tmp_path.rglob("checkpoint.pt")).unlink()
    assert "holds the model, is missing" in message("pgd")
    cli("run", "permuted-digits", "--seed", 1)
    assert "2 finished runs" in message("pgd")


def test_an_audit_a_transfer_and_an_exported_model(cli, tmp_path, capsys):
    assert cli("run", "permuted-digits", settings=["epochs=10"])[0] == 0
    folder, file = str(tmp_path / "out"), tmp_path / "model.pt"
    assert main(["export", folder, str(file)]) == 0
    x = torch.rand(3, 1, 8, 8)
    assert torch.equal(load_model(file)(x, 1), load_run(folder).model(x, 1))
    assert main(["eval", folder, "--audit", "--source", folder, "--n-samples", "4"]) == 0
    (saved,) = [json.loads(path.read_text()) for path in tmp_path.rglob("audit-linf-*.json")]
    assert [place for place, _ in saved["samples"]] == [0] * 4 + [1] * 4
    assert saved["right"]["transfer"] == saved["right"]["pgd"]
    own = f"attack_settings.transfer.options.source={file}"
    assert main(["eval", folder, "--attack", "transfer", "--eps", "0.5", "--set", own]) == 0
    (saved,) = [json.loads(path.read_text()) for path in tmp_path.rglob("eval-*.json")]
    assert saved["acc"]["transfer"] == 0 < saved["acc"]["clean"]


def test_the_curve_of_eps_takes_the_norm_of_the_attack(cli, tmp_path):
    settings = ["attack_settings.fgsm.norm=l2", "attack_settings.fgsm.eps=0.25", "epochs=10"]
    settings += ["attack_settings.fgsm.n_samples=50", "epsilon_samples=50", "epsilons=[0.25,3]"]
    for named, description in [([], "30-step PGD in l2"), (["epsilon_attack=fgsm"], "fgsm in l2")]:
        assert (
            cli("run", "permuted-digits", settings=settings + named, out=tmp_path / description)[0]
            == 0
        )
        (result,) = load_results(tmp_path / description)
        assert result.epsilon_attack == description
        assert result.epsilon_curve["acc"][0] > 10  # L∞ would leave nothing
    assert result.epsilon_curve["acc"][0] == pytest.approx(result.summary["fgsm"].acc)
    assert "write 3/255" in cli("run", "permuted-digits", settings=["epsilons=[3]"])[1]


def test_the_worst_case_is_a_count_on_the_samples_that_all_attacks_saw(cli, tmp_path):
    few = "attack_settings.few={kind: fgsm, eps: 0.1, n_samples: 3}"
    settings = [few, "attack_settings.fgsm={eps: 0.1, n_samples: null}", "attacks=[fgsm,few]"]
    assert cli("run", "permuted-digits", settings=[*settings, "n_tasks=4", "epochs=10"])[0] == 0
    (result,) = load_results(tmp_path)
    many, few, worst, union = (result.matrices[name] for name in ("fgsm", "few", "worst", "union"))
    assert worst == union == few != many
    assert group_results([result])[0].evaluations == ["clean", "fgsm", "few", "worst"]
    result.sample_counts["worst"] = result.sample_counts["fgsm"]  # as an earlier release had it
    assert group_results([result])[0].evaluations == ["clean", "fgsm", "few"]


def test_a_finished_run_finds_its_data_again(cli, tmp_path, monkeypatch):
    write_digits_as_mnist(tmp_path / "elsewhere")
    monkeypatch.chdir(tmp_path)
    assert cli("run", "permuted-mnist", "--data", "elsewhere")[0] == 0
    monkeypatch.chdir(tmp_path / "out")
    assert main(["export", ".", "model.pt"]) == 0
    assert not (tmp_path / "out" / "data").exists()
    assert len({tuple(task.pixel_sources) for task in dgp.load_tasks("model.pt")}) == 2


def test_a_run_of_a_method_that_has_changed_is_neither_resumed_nor_pooled(tmp_path):
    new = load_config("permuted-digits", {"method": "moment-replay", "n_tasks": 1, "epochs": 1})
    new = new.model_copy(update={"attacks": [], "epsilons": []})
    old = new.model_copy(update={"revision": 0})
    assert run_directory(old, "") != run_directory(new, "")
    with pytest.raises(dgp.DGPError, match="has changed since"):
        run(old, out=tmp_path)
    result = run(new, out=tmp_path)
    groups = group_results([result, result.model_copy(update={"config": old.in_effect()})])
    assert {group.label for group in groups} == {"moment-replay", "moment-replay (revision=old)"}


@pytest.mark.parametrize(("model", "has_changed"), [("timm/resnet18", True), ("convnet", False)])
def test_a_released_run_of_a_librarys_model_counts_as_old(model, has_changed):
    config = load_config("split-cifar100", {"model": model})
    assert config.model_copy(update={"revision": 0}).is_outdated == has_changed


def test_a_run_on_class_folders_that_were_sorted_as_text_opens(cli, tmp_path, monkeypatch):
    for number in range(12):
        for file in "abcde":
            write_image(tmp_path / f"photos/{number}/{file}.png", 20 * number, mode="L")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("avalanche_dgp.benchmarks.folders.class_key", str)
        assert cli("run", "permuted-digits", settings=[f"dataset={tmp_path}/photos"])[0] == 0
    dataset = load_run(tmp_path / "out").stream[0].dataset
    assert [round(255 * float(x.mean())) for x, y, _ in dataset if y == 2] == [200]
    assert (
        "different data"
        in cli("run", "permuted-digits", settings=[f"dataset={tmp_path}/photos"])[1]
    )
