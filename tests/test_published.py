"""The manual's tables say what the committed result files say."""

import json

import pytest

from avalanche_dgp.harness.config import load_config
from avalanche_dgp.harness.report import group_results
from avalanche_dgp.harness.results import Result
from avalanche_dgp.harness.run.catalog import options_in_effect
from avalanche_dgp.methods.soft_dgp import SoftDGP
from experiments.publish.cells import groups_in
from experiments.publish.pages import PAGES, with_current_tables
from experiments.publish.search import winners
from experiments.publish.stock import misses
from experiments.publish.tables import papers
from experiments.robust_cifar100_search import Ladder, climb
from experiments.stock_matrix import Cell
from tests.support import ROOT


def paper_run(seed, acc, method="dgp", **changes):
    path = next(ROOT.glob(f"experiments/results/mnist/permuted-mnist/{method}-*/seed-0/*.json"))
    content = json.loads(path.read_text())
    content["config"] |= {"seed": seed, **changes}
    content["summary"] = {"autoattack": {"acc": acc, "bwt": 0}}
    content["protocol"] = {"full": not changes, "changes": changes}
    return Result.model_validate(content)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_tables_are_current(page):
    text = page.read_text("utf-8")
    assert with_current_tables(text) == text, "Run `make docs`."
    tampered = text.replace("|---|\n| ", "|---|\n| x")
    assert with_current_tables(tampered) != tampered


def test_a_row_has_our_figure_and_budget_beside_the_papers():
    runs = [paper_run(0, 70), paper_run(1, 80), paper_run(2, 90), paper_run(0, 50, "gpm", epochs=1)]
    rows = papers(group_results(runs)).splitlines()
    assert "|  | DGP | full, 3 seeds | – (97.6) | – (81.2) | 80.0 ± 10.0 (81.6) |" in rows
    assert any("| GPM | 1 of 10 epochs |" in row and "50.0 (70.4)" in row for row in rows)
    assert any("| EWC | not measured |" in row for row in rows)


def test_the_robust_preset_has_what_its_search_chose():
    for method, best in winners(groups_in("robust-cifar100-search")).items():
        assert best.pop("options.soft-dgp.stiffness", 2000) == SoftDGP.stiffness  # the default
        plain, chosen = (
            load_config("robust-split-cifar100", {"method": method, **own}) for own in ({}, best)
        )
        assert options_in_effect(plain) == options_in_effect(chosen)
        assert (plain.lr, plain.later_lr or plain.lr) == (chosen.lr, chosen.later_lr or chosen.lr)


def test_a_search_ends_between_two_worse_neighbours():
    ladders = {"a": Ladder([*range(9)], 1), "b": Ladder([*range(9)], 7)}
    assert climb(ladders, lambda s: -abs(s["a"] - 5) - abs(s["b"] - 2)) == {"a": 5, "b": 2}
    with pytest.raises(SystemExit, match="best a is at an end"):
        climb(ladders, lambda s: s["a"])


def test_a_missed_goal_is_named():
    good = {"clean": 90, "pgd": 70, "lost": 0}
    scores = dict.fromkeys(("none", "dgp", "soft-dgp"), good)
    cell = Cell("SimpleMLP", "Permuted", True)
    assert misses(cell, scores) == []
    worse = scores | {"soft-dgp": good | {"pgd": 68.5}, "dgp": good | {"lost": 4}}
    assert misses(cell, worse) == ["DGP forgets 4.0", "soft DGP costs 1.5"]
