import pytest
import torch

from avalanche_dgp import load_run
from avalanche_dgp.harness.results import load_results

DIGITS = ["dataset=digits", "lr=0.01", "train_samples=400", "attack_settings.fgsm.eps=0.02"]


@pytest.mark.parametrize(
    ("preset", "method"),
    [
        ("domain-permuted-mnist", "frozen+router"),
        ("domain-rotated-mnist", "moment-replay"),
        ("class-split-mnist", "soft-dgp+router"),
        ("class-split-mnist", "flair"),
        ("class-split-mnist", "dgp"),
        ("class-split-mnist", "lwf+closed-head"),
        ("class-split-mnist", "er-ace+soft-dgp"),
        ("class-split-mnist", "der+dgp"),
        ("class-split-mnist", "joint"),
    ],
)
def test_a_run_scores_what_its_model_predicts_without_a_label(cli, tmp_path, preset, method):
    assert cli("run", preset, "--method", method, settings=DIGITS)[0] == 0
    (result,), run = load_results(tmp_path), load_run(tmp_path)
    for task, experience in enumerate(run.stream):
        x, y, labels = next(iter(torch.utils.data.DataLoader(experience.dataset, 1000)))
        assert not labels.any()
        with torch.no_grad():
            accuracy = 100 * float(run.model(x).argmax(1).eq(y).double().mean())
        assert result.matrices["clean"][-1][task] == pytest.approx(accuracy)
    (first, _), last = result.matrices["clean"]
    average = None if method == "joint" else pytest.approx((first + sum(last) / 2) / 2)
    assert result.summary["clean"].average == average
    assert bool(result.certified_routes) == ("router" in method)


def test_separate_networks_share_nothing(cli, tmp_path):
    assert cli("run", "permuted-digits", "--method", "separate")[0] == 0
    (result,), (first, second) = load_results(tmp_path), load_run(tmp_path).model.copies
    assert result.summary["clean"].bwt == 0
    assert not torch.equal(first.body.fc2.weight, second.body.fc2.weight)


@pytest.mark.parametrize(
    ("preset", "method", "remedy"),
    [("class-split-mnist", "separate", "scenario=task"), ("permuted-digits", "flair", "=class")],
)
def test_a_method_in_the_wrong_scenario_is_refused_before_training(cli, preset, method, remedy):
    status, printed = cli("run", preset, "--method", method, settings=DIGITS)
    assert (status, remedy in printed, "trained" in printed) == (2, True, False)
