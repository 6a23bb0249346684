"""A user's method, defence, attack, model and data set need no change to the package."""

import json
import shutil

import pytest

from avalanche_dgp import load_run
from avalanche_dgp.errors import OptionError
from avalanche_dgp.harness.results import load_results
from avalanche_dgp.registry import METHODS, Registry
from tests.harness.test_run import final_weights

OWN = """
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from avalanche_dgp import GPMPlugin
from avalanche_dgp.benchmarks import load_digits
from own_sizes import WIDTH

class Fills(SupervisedPlugin):
    def __init__(self, value=0.0):
        super().__init__()
        self.value = value

    def after_training_exp(self, strategy, **kwargs):
        strategy.model.state_dict()["body.fc2.weight"].fill_(self.value)

class Strict(GPMPlugin):
    pass

class Idle(Naive):
    def optimizer_step(self):
        self.model.state_dict()["body.fc2.weight"].fill_(7)

def blank(eps, level=0.0):
    return lambda forward, x, y: torch.full_like(x, level)

def rounding(n_classes):
    class Rounding(torch.nn.Linear):
        def forward(self, x):
            return super().forward((x.flatten(1) * 255).round() / 255)
    return Rounding(64, n_classes)

def net(n_classes):
    layers = torch.nn.Linear(64, WIDTH), torch.nn.Linear(WIDTH, n_classes)
    return torch.nn.Sequential(torch.nn.Flatten(), *layers)

def data():
    return load_digits()
"""


@pytest.fixture(autouse=True)
def _own_files(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "own_sizes.py").write_text("WIDTH = 9\n")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("flag", ["--method", "--defense"])
def test_a_plugin_with_its_options_and_its_report_without_its_code(cli, tmp_path, flag):
    status, printed = cli(
        "run", "permuted-digits", flag, "own.py:Fills", settings=["options.Fills.value=0.25"]
    )
    assert status == 0, printed
    assert final_weights(tmp_path)["body.fc2.weight"].unique().tolist() == [0.25]
    assert load_results(tmp_path)[0].plugin_options["Fills"] == {"value": 0.25}
    assert printed.count("this run starts again: Fills has no state_dict") == 1
    assert load_run(tmp_path).model.body.fc2.weight.unique().tolist() == [0.25]
    next(tmp_path.rglob("result.json")).unlink()
    again = cli(
        "run", "permuted-digits", flag, "own.py:Fills", settings=["options.Fills.value=0.25"]
    )
    assert (again[0], "resuming" in again[1]) == (0, False)
    wrong = cli("run", "permuted-digits", flag, "own.py:Fills", settings=["options.Fills.valeu=1"])
    assert "Did you mean 'value'" in wrong[1]
    (tmp_path / "own.py").unlink()
    status, printed = cli("report", tmp_path / "out", out=tmp_path / "report")
    assert (status, "Fills" in printed) == (0, True)


def test_an_extension_over_a_users_base_and_a_users_strategy(cli, tmp_path):
    settings = ["options.Strict.threshold=0.5"]
    assert cli("run", "permuted-digits", "--method", "own.py:Strict+sd", settings=settings)[0] == 0
    (result,) = load_results(tmp_path)
    assert result.decoupling
    assert result.subspace_sizes["head"][0] == 1
    assert cli("run", "permuted-digits", "--method", "own.py:Idle", out=tmp_path / "idle")[0] == 0
    assert final_weights(tmp_path / "idle")["body.fc2.weight"].unique().tolist() == [7]


def test_an_attack_and_a_data_set(cli, tmp_path):
    attack = "attack_settings.blank={kind: 'own.py:blank', eps: 1, options: {level: 0.5}}"
    settings = [attack, "attacks=[blank]", "dataset=own.py:data", "epochs=5", "train_samples=null"]
    assert cli("run", "permuted-digits", settings=settings)[0] == 0
    (result,) = load_results(tmp_path)
    assert result.summary["blank"].acc < 11 < 40 < result.summary["clean"].acc


def test_a_sweep_gives_options_to_a_users_method_beside_ours(cli):
    methods = "--methods", "own.py:Fills", "dgp"
    status, printed = cli(
        "sweep", "permuted-digits", *methods, "--dry-run", settings=["options.Fills.value=1"]
    )
    assert (status, len(printed.splitlines())) == (0, 2)


def test_an_entry_point(cli, tmp_path, monkeypatch):
    assert "method must be one of" in cli("run", "permuted-digits", "--method", "fills")[1]
    (info := tmp_path / "site" / "own-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: own\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[avalanche_dgp.methods]\nfills = own_package:Fills\n")
    shutil.copy("own.py", tmp_path / "site" / "own_package.py")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path / "site")
        assert cli("run", "permuted-digits", "--method", "fills")[0] == 0
    assert not final_weights(tmp_path)["body.fc2.weight"].any()
    assert cli("report", tmp_path / "out", out=tmp_path / "report")[0] == 0


def test_a_name_is_registered_in_python_unless_it_is_ours():
    registry = Registry("method", "methods")
    assert registry.register("mine")(dict) is registry["mine"]
    with pytest.raises(OptionError, match="exists"):
        METHODS.register("dgp")(dict)


@pytest.mark.parametrize("stored", ["result.json", "checkpoint.pt"])
@pytest.mark.parametrize("model", ["own.py:net", "own:net"])
def test_an_edit_of_the_code_or_of_what_it_imports_is_noticed(cli, tmp_path, model, stored):
    def run():
        return cli("run", "permuted-digits", settings=[f"model={model}"])

    assert run()[0] == 0
    (tmp_path / "own.py").write_text(f"# only a comment\n{OWN}")
    assert "finished already" in run()[1]
    if stored == "checkpoint.pt":
        next(tmp_path.rglob("result.json")).unlink()
    for name, text in [
        ("own.py", OWN.replace("Flatten()", "Flatten(1)")),
        ("own_sizes.py", "WIDTH = 8"),
    ]:
        original = (tmp_path / name).read_text()
        (tmp_path / name).write_text(text)
        status, printed = run()
        assert (status, f"{stored} was made from different code" in printed) == (1, True)
        (tmp_path / name).write_text(original)
    assert run()[0] == 0


def test_an_older_result_that_records_no_code_is_kept_with_a_warning(cli, tmp_path):
    cli("run", "permuted-digits", settings=["model=own.py:net"])
    (path,) = tmp_path.rglob("result.json")
    path.write_text(
        json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "code"})
    )
    status, printed = cli("run", "permuted-digits", settings=["model=own.py:net"])
    assert (status, "does not record the code" in printed) == (0, True)


def test_a_masked_gradient_is_flagged_in_the_result_and_in_every_later_report(cli, tmp_path):
    settings = ["model=own.py:rounding", "first_layer=shared", "epochs=20", "defense=none"]
    assert (
        "warning: Attacks were misled"
        in cli("run", "permuted-digits", "--method", "sgd", settings=settings)[1]
    )
    printed = cli("report", tmp_path / "out", out=tmp_path / "report")[1]
    assert printed.count("FLAG: sgd + none, seed 0: Attacks were misled") == 1
