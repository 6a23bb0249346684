import csv
import io
import json
import re

import pytest

from avalanche_dgp.errors import DataError, StateError
from avalanche_dgp.harness.config.files import load_config, protocol_changes
from avalanche_dgp.harness.report import (
    draw_figures,
    group_results,
    load_results,
    select,
    terminal_report,
)
from avalanche_dgp.harness.report.flags import flags
from avalanche_dgp.harness.report.formats import csv_report
from avalanche_dgp.harness.results import Result
from tests.support import ROOT

(TEMPLATE,) = load_results(ROOT / "tests/samples/result-v1.json")


def result(preset="permuted-mnist", counts=None, scores=None, **settings):
    scores = {"clean": 97.0, "fgsm": 75.0, "autoattack": 80.0} if scores is None else scores
    config = load_config(preset, {"attacks": list(scores)[1:], **settings})
    changes = protocol_changes(config)
    return Result.model_validate(
        {
            **TEMPLATE.model_dump(),
            "config": config,
            "protocol": {"full": not changes, "changes": changes},
            "summary": {name: {"acc": acc, "bwt": -2.0} for name, acc in scores.items()},
            "matrices": {name: [[acc + 2, None], [acc, acc]] for name, acc in scores.items()},
            "sample_counts": {name: [(counts or {}).get(name, 1000)] * 2 for name in scores},
            "epsilon_curve": {"eps": [0, 0.1], "acc": [97, 60], "n_samples": [9, 9]},
        }
    )


def test_means_over_seeds_stand_beside_the_paper_and_apart_from_reduced_runs(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    full = [result(seed=s, scores={"clean": acc}) for s, acc in enumerate([96.0, 97.0, 101.0])]
    groups = group_results([*full, full[2], result(epochs=1, scores={"clean": 50.0})])
    text = terminal_report(select(groups, columns=["interval"]))
    assert re.search(
        r"dgp +igr +10 +full +3 +98\.0 ± 2\.6 \(97\.6\) +\[91.4, 100.0\] +-2\.0 ± 0\.0 \(-1\)", text
    )
    assert re.search(r"dgp +igr +1 +reduced +1 +50\.0 \(97\.6\)", text)
    assert all(note in text for note in ("epochs", "repeat a seed", "outside 0 to 100"))
    first, second = csv.DictReader(io.StringIO(csv_report(groups)))
    assert (float(first["acc_std"]), first["bwt"]) == (pytest.approx(7**0.5, abs=1e-4), "-2.0")
    assert (second["protocol"], second["acc_std"], second["published_acc"]) == (
        "reduced",
        "",
        "97.6",
    )


def test_a_variant_stands_under_its_base_method():
    expected = ["gpm", "gpm+sd", "dgp", "dgp+sd", "trgp", "trgp+sd"]
    groups = group_results(result(method=method) for method in reversed(expected))
    assert [group.config.method for group in groups] == expected


def test_a_setting_given_per_layer_is_not_reported_as_unset():
    per_layer = {"options.gpm.threshold": {"body.fc2": 0.95, "head": 0.9}}
    text = terminal_report(group_results([result(method="gpm", **per_layer)]))
    assert "threshold.body.fc2=0.95" in text
    assert "None" not in text


def test_published_figures_only_for_the_papers_data_and_with_their_caveat():
    assert "probably swapped" in terminal_report(group_results([result("split-cifar100")]))
    other = result(dataset="digits", benchmark="permuted-mnist")
    assert "97.6" not in terminal_report(group_results([other]))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, None),  # AutoAttack may beat FGSM's figure, since its budget is smaller
        ({"attack_settings.autoattack.eps": 25 / 255}, "autoattack (80.0) is weaker than fgsm"),
        ({"scores": {"clean": 70.0, "fgsm": 70.1}}, "above clean"),
        ({"scores": {"clean": 70.0, "fgsm": 73.0}, "counts": {"fgsm": 50}}, None),
        ({"scores": {"clean": 70.0, "fgsm": 90.0}, "counts": {"fgsm": 50}}, "above clean"),
        ({"scores": {"clean": 97.0, "fgsm": 70.0, "pgd": 80.0}}, None),  # which reaches 20/255
        ({"scores": {"clean": 97.0, "fgsm": 70.0, "pgd-converged": 80.0}}, "weaker than fgsm"),
    ],
)
def test_impossible_figures_are_flagged(options, expected):
    found = flags(group_results([result(**options)])[0])
    assert [expected in flag for flag in found] == ([True] if expected else [])


def test_an_attack_that_cannot_cover_its_radius_says_so():
    groups = group_results([result(scores={"clean": 97.0, "pgd": 80.0, "pgd-converged": 27.0})])
    text = terminal_report(groups)
    assert "PGD: L∞ ε = 40/255 (reaches 20/255)," in text
    assert "pgd-converged: L∞ ε = 40/255," in text
    assert "reaches 20/255" in next(draw_figures(groups)).figure.axes[1].get_title()


def test_figures_plot_the_recorded_values():
    runs = [result(seed=s, scores={"clean": acc}) for s, acc in enumerate([90.0, 94.0])]
    drawn = {drawing.kind: drawing.figure.axes[0] for drawing in draw_figures(group_results(runs))}
    assert list(drawn["accuracy"].lines[0].get_ydata()) == [94, 92]
    assert list(drawn["similarity"].lines[0].get_ydata()) == TEMPLATE.gradient_similarity
    assert list(drawn["epsilon"].lines[0].get_xdata()) == [0, 25.5]
    assert list(drawn["subspaces"].lines[0].get_ydata()) == TEMPLATE.subspace_sizes["body.fc2"]
    assert drawn["matrices"].images[0].get_array().tolist() == [[94, None], [92, 92]]


def test_the_influence_figure_leaves_empty_spaces_out():
    scores = {"Stability_Influence/a": [0, 2], "Stability_Influence/b": [0, 0]}
    scores |= {"Plasticity_Influence/a": [1, 1], "Plasticity_Influence/b": [1, 2]}
    run = result().model_copy(update={"decoupling": scores | {"Stability_Size/a": [0, 9]}})
    (drawn,) = [each for each in draw_figures(group_results([run])) if each.kind == "influence"]
    points = [panel.lines[0].get_xydata().tolist() for panel in drawn.figure.axes]
    assert points == [[[2, 2]], [[1, 1], [2, 1.5]]]


@pytest.mark.parametrize(("scores", "style"), [([0, 2, 3], "-"), ([1, 0, 3], "None")])
def test_a_curve_may_start_late_but_never_bridges_a_gap(scores, style):
    run = result().model_copy(update={"decoupling": {"Stability_Influence/a": scores}})
    (drawn,) = [each for each in draw_figures(group_results([run])) if each.kind == "influence"]
    assert drawn.figure.axes[0].lines[0].get_linestyle() == style


def test_a_users_text_stays_text_in_every_format(cli, tmp_path):
    name = "=1+1 <b>|x_y & $\\frac{ 100%\x1b[2J/../.."
    result(benchmark=name).save(tmp_path / "runs" / "result.json")
    status, printed = cli("report", tmp_path / "runs")
    out = tmp_path / "out"
    assert status == 0
    assert "\x1b" not in printed
    page = (out / "index.html").read_text()
    assert "<b>" not in page
    assert "&lt;b&gt;" in page
    assert re.findall(r'(?:src|href)="(?!data:image/png|#)', page) == []
    assert page.count("<img") == len(list(out.glob("figures/*.png"))) == 5
    assert r"\<b\>\|x_y \& \$\\frac{" in (out / "table.md").read_text()
    assert r"x\_y \& \${\textbackslash}frac\{ 100\%" in (out / "table.tex").read_text()
    assert (out / "table.csv").read_text().splitlines()[1].startswith("'=1+1")


def test_missing_damaged_and_newer_results_are_named(tmp_path):
    with pytest.raises(DataError, match="--out"):
        load_results(tmp_path)
    path = tmp_path / "result.json"
    for text, message in [
        (TEMPLATE.model_dump_json()[:90], "damaged"),
        (TEMPLATE.model_copy(update={"version": 2}).model_dump_json(), "Upgrade"),
        ('{"format": "avalanche-dgp result", "version": 1}', "damaged"),
    ]:
        path.write_text(text)
        with pytest.raises(StateError, match=rf"result\.json.*{message}"):
            load_results(tmp_path)


def changed(run, **parts):
    return Result.model_validate(run.model_dump() | parts)


def test_runs_are_averaged_only_if_their_plugins_had_the_same_options():
    options = [{"threshold": 0.9}, {"threshold": 0.9, "newer": 1}, {"threshold": 0.5}]
    runs = [changed(result(seed=s), plugin_options={"dgp": o}) for s, o in enumerate(options)]
    assert {group.label: len(group.runs) for group in group_results(runs)} == {
        "dgp (dgp.threshold=0.9)": 2,
        "dgp (dgp.threshold=0.5)": 1,
    }


@pytest.mark.parametrize(
    ("other", "word"),
    [
        (
            lambda: changed(result(), data=TEMPLATE.data.model_dump() | {"digest": "f" * 16}),
            "data=ffffff",
        ),
        (lambda: changed(result(), code="abc"), "code=abc"),
        (lambda: result(epsilon_samples=7), "epsilon_samples=7"),
    ],
)
def test_no_two_rows_have_the_same_label(other, word):
    groups = group_results([result(), other()])
    assert len({group.label for group in groups}) == 2
    assert word in terminal_report(groups)
    assert word in csv_report(groups)


def test_a_foreign_result_is_listed_and_skipped(cli, tmp_path):
    result().save(tmp_path / "runs" / "result.json")
    for name, text in {"a": '{"loss": 1}', "b": "[" * 100_000, "c": "loss: 1"}.items():
        (tmp_path / "runs" / name).mkdir()
        (tmp_path / "runs" / name / "result.json").write_text(text)
    status, printed = cli("report", tmp_path / "runs")
    assert (status, printed.count("warning: Skipped"), "remove" in printed) == (0, 3, False)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda r: r["summary"]["fgsm"].update(acc=float("nan")),
        lambda r: r["matrices"].pop("fgsm"),
        lambda r: r["matrices"]["clean"].pop(),
        lambda r: r["matrices"]["clean"][0].pop(),
        lambda r: r["sample_counts"].pop("clean"),
        lambda r: r["epsilon_curve"]["eps"].pop(),
        lambda r: r["summary"].clear(),
        lambda r: r["config"].update(model_options={"a": json.loads("[" * 500 + "]" * 500)}),
    ],
)
def test_a_spoilt_result_is_named(cli, tmp_path, spoil):
    spoil(content := result().model_dump())
    (tmp_path / "result.json").write_text(json.dumps(content))
    status, printed = cli("report", tmp_path)
    assert (status, "result.json is damaged" in printed) == (1, True)


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("letter", ["猫", "𠮷"])
def test_a_long_name_in_any_script(cli, tmp_path, letter):
    assert cli("run", "permuted-digits", settings=[f"benchmark=α≥ℓ∞{letter * 80}"])[0] == 0
    assert cli("report", tmp_path / "out", out=tmp_path / "report")[0] == 0
    latex = (tmp_path / "report" / "table.tex").read_text()
    assert latex.isascii()
    assert all(
        command in latex for command in (r"\alpha", r"\geq", r"\ell", r"\infty", f"{ord(letter):X}")
    )
