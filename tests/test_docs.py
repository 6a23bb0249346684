"""The manual's examples run, and the scripts in experiments/ describe valid runs."""

import inspect
import re
import runpy
import shlex
import sys
from string import Template

import pytest

import avalanche_dgp
from avalanche_dgp.cli import main
from avalanche_dgp.cli.arguments import build_parser
from avalanche_dgp.harness.config import load_config
from avalanche_dgp.harness.config.files import protocol_changes
from avalanche_dgp.harness.config.schema import Config
from avalanche_dgp.harness.report import group_results, load_results
from avalanche_dgp.harness.report.flags import flags
from avalanche_dgp.harness.results import run_directory
from avalanche_dgp.harness.run.catalog import build_plugins, check_options
from avalanche_dgp.registry import DEFENSES, METHODS
from avalanche_dgp.runtime.randomness import seed_everything
from tests.support import ROOT, write_digits_as_mnist

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SCRIPTS = sorted(
    path
    for path in ROOT.glob("experiments/*.py")
    if "experiment(" in path.read_text() and path.stem != "common"
)


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_readme_example_and_the_guide_that_continues_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(METHODS._added, "top-ten", None)  # so that it is removed again
    write_digits_as_mnist(tmp_path / "data")
    names = {}
    exec(examples(ROOT / "README.md")[0], names)
    results = names["strategy"].evaluator.get_last_metrics()
    assert results["Adv_ACC/pgd/eval_phase/test_stream"] > 0.5  # the last task alone is a fifth
    control = dict(names)
    seed_everything(0)
    first = examples(ROOT / "docs" / "use.md")[0].partition("print(")[0]
    exec(first.replace("SoftDGPPlugin(), ", ""), control)
    seed_everything(0)
    for page in ("use", "architecture"):
        for example in examples(ROOT / "docs" / f"{page}.md"):
            exec(example, names)
    assert names["results"]["Adv_ACC/clean/eval_phase/test_stream"] > 0.9
    change = "Adv_BWT/pgd/eval_phase/test_stream"
    assert names["results"][change] > control["results"][change] / 2


def test_the_added_method_is_known_to_the_bench(monkeypatch):
    monkeypatch.setitem(METHODS._added, "top-ten", None)  # so that it is removed again
    names = {}
    exec(examples(ROOT / "docs" / "architecture.md")[0].partition("\ntop_ten")[0], names)
    config = load_config("permuted-digits", {"method": "top-ten", "options.top-ten.n_samples": 7})
    assert build_plugins(config)[-1].setup.n_samples == 7


def commands(page):
    """Each command of ours in the page's shell examples, with its variables filled in."""
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
        variables = dict(re.findall(r'^(\w+)="(.*?)"', block, re.DOTALL | re.MULTILINE))
        lines = re.sub(r'^\w+=".*?"', "", block, flags=re.DOTALL | re.MULTILINE).replace("\\\n", "")
        for line in lines.splitlines():
            words = shlex.split(Template(line).substitute(variables), comments=True)
            if words[:1] in (["avalanche-dgp"], ["python"]) and "my.py:MyPlugin" not in words:
                yield words


def test_the_commands_of_the_results_page_lead_to_the_committed_results(monkeypatch):
    folders = set()

    def launch(configs, *args, **kwargs):
        folders.update(run_directory(config.in_effect(), "") for config in configs)
        return 0

    monkeypatch.syspath_prepend(ROOT / "experiments")
    monkeypatch.setattr("avalanche_dgp.cli.launch", launch)
    for _, *words in commands(ROOT / "docs" / "results.md"):
        if words[0] in ("run", "sweep"):
            assert main(["sweep", *words[1:]]) == 0
            continue
        monkeypatch.setattr(sys, "argv", [*words, "--dry-run"])
        with pytest.raises(SystemExit, match="0"):
            runpy.run_path(str(ROOT / words[0]), run_name="__main__")
    results = ROOT / "experiments" / "results"
    assert folders
    assert [folder for folder in folders if not any(results.glob(f"*/{folder}"))] == []


def test_the_commands_of_the_bench_page_parse():
    parsed = [
        build_parser().parse_args(words[1:]) for words in commands(ROOT / "docs" / "bench.md")
    ]
    assert len({options.command for options in parsed}) == 6


def test_the_config_of_the_bench_page_loads(tmp_path):
    (text,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "bench.md").read_text(), re.DOTALL)
    (tmp_path / "mine.yaml").write_text(text)
    config = load_config(tmp_path / "mine.yaml")
    assert (config.dataset, config.attack_settings["fgsm"].eps) == (
        f"{tmp_path}/my-photos",
        8 / 255,
    )


def test_the_options_in_the_api_page_are_those_of_the_plugins():
    text, checked, listed = (ROOT / "docs" / "api.md").read_text(), [], set()
    for name, cell in re.findall(r"^\| `(\w+Plugin)\S*` \|(.*)\|$", text, re.MULTILINE):
        listed = set(re.findall(r"`([a-z_]+)`", cell)) | (listed if "those" in cell else set())
        parameters = inspect.signature(getattr(avalanche_dgp, name)).parameters
        real = {n for n, p in parameters.items() if p.kind is p.KEYWORD_ONLY}
        assert real - {"n_samples", "exclude", "freeze", "seed"} <= listed <= real, name
        checked.append(name)
    assert checked


def test_every_name_and_setting_is_documented_and_every_named_file_exists():
    pages = {page.stem: page.read_text() for page in PAGES}
    assert [name for name in avalanche_dgp.__all__ if f"`{name}" not in pages["api"]] == []
    assert [name for name in Config.model_fields if f"`{name}`" not in pages["bench"]] == []
    assert [name for name in (*METHODS, *DEFENSES) if f"`{name}`" not in pages["methods"]] == [
        "none"
    ]
    files = re.findall(r"`((?:\w+/)+\w+\.py)`", "".join(pages.values()))
    assert files
    assert [
        f for f in files if not any((r / f).exists() for r in (ROOT, ROOT / "avalanche_dgp"))
    ] == []


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_experiment_scripts_log_to_wandb_and_default_to_the_papers_protocol(script, monkeypatch):
    launched = []
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(sys, "argv", [script.name, "--dry-run"])
    monkeypatch.setattr("avalanche_dgp.cli.launch", lambda *a, **k: launched.append(a) or 0)
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(script), run_name="__main__")
    ((configs, options),) = launched
    assert options.wandb == "avalanche-dgp"
    for config in configs:
        check_options(config)
    if script.stem.startswith("dgp_") or script.stem in ("decoupling_table", "recipe"):
        assert {config.seed for config in configs} == set(range(5))
        assert not any(protocol_changes(config.in_effect()) for config in configs)


def test_the_committed_results_open_and_hold_no_impossible_figure():
    groups = group_results(load_results(ROOT / "experiments" / "results"))
    assert [flag for group in groups for flag in flags(group)] == []
