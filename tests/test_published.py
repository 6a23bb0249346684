"""The manual's tables say what the committed result files say."""

import json

import pytest

from avalanche_dgp.harness.report import group_results
from avalanche_dgp.harness.results import Result
from experiments.publish.pages import PAGES, with_current_tables
from experiments.publish.stock import misses
from experiments.publish.tables import papers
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


def test_a_missed_goal_is_named():
    good = {"clean": 90, "pgd": 70, "lost": 0}
    scores = dict.fromkeys(("none", "dgp", "soft-dgp"), good)
    cell = Cell("SimpleMLP", "Permuted", True)
    assert misses(cell, scores) == []
    worse = scores | {"soft-dgp": good | {"pgd": 68.5}, "dgp": good | {"lost": 4}}
    assert misses(cell, worse) == ["DGP forgets 4.0", "soft DGP costs 1.5"]
