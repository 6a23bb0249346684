import csv
import io

import pytest
from scipy import stats

from avalanche_dgp.errors import OptionError
from avalanche_dgp.harness.report import draw_figures, group_results, markdown_report, select
from avalanche_dgp.harness.report.formats import csv_report, latex_report, seeds_report
from tests.harness.test_report import result

BASE = [70.0, 80.0, 90.0]


def runs(scores, **settings):
    return [
        result(seed=s, scores={"clean": 99.0, "fgsm": a}, **settings) for s, a in enumerate(scores)
    ]


def rows(text):
    return [row for row in csv.DictReader(io.StringIO(text)) if row.get("evaluation") != "clean"]


@pytest.mark.parametrize(
    ("ours", "is_best"), [([71.0, 81.2, 91.1], True), ([75.0, 79.0, 99.0], False), ([98.0], False)]
)
def test_differences_are_paired_and_the_mark_follows_their_interval(ours, is_best):
    groups = select(group_results(runs(ours) + runs(BASE, method="gpm")), baseline="gpm")
    theirs, own = rows(csv_report(groups))
    assert (own["best"], theirs["best"], theirs["difference"]) == (str(is_best), "False", "")
    assert (r")\*" in markdown_report(groups)) == is_best
    if len(ours) > 1:
        paired = stats.ttest_rel(ours, BASE).confidence_interval()
        alone = stats.ttest_1samp(ours, 0).confidence_interval()
        found = [float(own[f"{a}_{b}"]) for a in ("difference", "acc") for b in ("low", "high")]
        assert found == pytest.approx([*paired, alone.low, min(100, alone.high)], abs=1e-3)


def test_the_latex_table_is_a_papers_until_more_columns_are_asked_for():
    scores = {"clean": 97.0, "fgsm": 75.0, "pgd": 70.0}
    results = [
        result(method=m, seed=s, scores=scores, epochs=2) for m in ("gpm", "dgp") for s in (0, 1)
    ]
    latex = latex_report(group_results(results))
    header, first, _ = cells_of(latex)
    assert header == [
        "method",
        *(f"{n} {k}" for n in ("Clean", "FGSM", "PGD") for k in ("ACC", "BWT")),
    ]
    assert first[:2] == ["gpm", r"97.0 \ensuremath{\pm} 0.0"]
    (caption,) = [line for line in latex.splitlines() if line.startswith(r"\caption")]
    assert "over 2 seeds" in caption
    assert "epochs" not in caption
    assert "% All rows depart from the preset by epochs=2" in latex
    more = latex_report(select(group_results(results), columns=["interval", "size"]))
    assert len(cells_of(more)[0]) == len(header) + 3 + 2


def cells_of(latex):
    rows = [line.removesuffix(r"\\") for line in latex.splitlines() if line.endswith(r"\\")]
    return [[cell.strip() for cell in row.split("&")] for row in rows]


def test_a_row_under_a_weaker_attack_is_not_compared():
    weaker = runs([71.0, 81.2, 91.1], **{"attack_settings.fgsm.eps": 0.01})
    groups = select(group_results(weaker + runs(BASE, method="gpm")), baseline="gpm")
    assert [(row["best"], row["difference"]) for row in rows(csv_report(groups))] == [
        ("False", "")
    ] * 2


def test_a_sweeps_setting_is_a_column_and_an_axis():
    sweep = [run for lr in (0.1, 0.02, 0.005) for run in runs([700 * lr, 710 * lr], lr=lr)]
    groups = group_results(sweep + runs([1.0], lr=0.02, method="gpm"))
    assert [row["lr"] for row in rows(csv_report(groups))] == ["0.02", "0.005", "0.02", "0.1"]
    assert [(row["lr"], row["seed"], row["fgsm_acc"]) for row in rows(seeds_report(groups))][
        -2:
    ] == [
        ("0.1", "0", "70.0"),
        ("0.1", "1", "71.0"),
    ]
    assert ["dgp", "0.005", "2"] in [row[:3] for row in cells_of(latex_report(groups))]
    figure = next(d.figure for d in draw_figures(groups) if d.kind == "setting-lr")
    line = figure.axes[1].containers[1].lines[0]
    assert line.get_xydata().round(6).tolist() == [[0.005, 3.525], [0.02, 14.1], [0.1, 70.5]]
    with pytest.raises(OptionError, match="3 rows of dgp"):
        select(group_results(sweep + runs([1.0], method="gpm")), baseline="dgp")
    paired = select(groups, baseline="dgp")[0]
    assert paired.baseline.config.lr == 0.02


def test_own_data_is_not_called_reduced_and_shows_no_path(tmp_path):
    groups = group_results(runs(BASE, dataset=str(tmp_path / "cats.npz"), epochs=1))
    titles = [drawing.figure.get_suptitle() for drawing in draw_figures(groups)]
    text = "".join([latex_report(groups), markdown_report(groups), csv_report(groups), *titles])
    assert ("cats.npz" in text, "reduced" in text.lower(), str(tmp_path.parent) in text) == (
        True,
        False,
        False,
    )


def test_report_selects_and_renames(cli, tmp_path):
    for method in ("sgd", "gpm", "dgp"):
        result(method=method).save(tmp_path / method / "result.json")
    flags = [
        "--methods",
        "dgp,gpm",
        "--attacks",
        "fgsm",
        "--rename",
        "dgp=Ours",
        "--baseline",
        "gpm",
    ]
    status, printed = cli("report", tmp_path, *flags)
    assert (status, "sgd" in printed, "autoattack" in printed, "fgsm Δ" in printed) == (
        0,
        False,
        False,
        True,
    )
    assert [row["method"] for row in rows((tmp_path / "out/seeds.csv").read_text())] == [
        "Ours",
        "gpm",
    ]
    assert list(tmp_path.glob("out/figures/*.pdf"))
    assert cli("report", tmp_path, "--methods", "dpg")[0] == 2
