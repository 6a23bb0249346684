import pytest

from avalanche_dgp.harness.results import load_results

GRID = ["lr=[0.00001,0.05]", "options.gpm.threshold=[0.5,0.9]"]


def test_the_best_trial_on_validation_data_runs_on_test_data(cli, tmp_path, monkeypatch):
    def in_this_process(configs, *, jobs, slurm, **options):
        for config in configs:
            run(config, **options)

    from avalanche_dgp.harness.run.runner import run

    monkeypatch.setattr("avalanche_dgp.harness.run.sweep.sweep", in_this_process)
    arguments = [
        "--methods",
        "sgd",
        "gpm",
        "--seeds",
        3,
        4,
        "--trial-set",
        "n_tasks=1",
        "--by",
        "clean",
    ]
    status, printed = cli(
        "tune", "permuted-digits", *arguments, "--grid", *GRID, settings=["epochs=5"]
    )
    assert status == 0
    assert all(text in printed for text in ("sgd 2, gpm 4", "lr is at an end of the grid"))
    results = load_results(tmp_path)
    trials = [r for r in results if r.data.evaluated_on == "validation"]
    finals = [r.config for r in results if r not in trials]
    assert [(r.config.n_tasks, r.config.seed) for r in trials] == [(1, 3)] * 6
    scores = {r.config.lr: r.summary["clean"].acc for r in trials if r.config.method == "sgd"}
    assert scores[0.05] > scores[0.00001]
    assert sorted((c.method, c.seed, c.lr, c.n_tasks) for c in finals) == [
        (method, seed, 0.05, 2) for method in ("gpm", "sgd") for seed in (3, 4)
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--grid", GRID[0], "--validation", 0], "must not see the test data"),
        (["--grid", GRID[0], "--trial-set", "validation=0"], "must not see the test data"),
        (["--grid", GRID[0], "--trial-set", "per_method.dgp.validation=0"], "must not see the"),
        *(
            (["--grid", prefix + setting], "changes what is scored")
            for prefix in ("", "per_method.dgp.")
            for setting in (
                "attack_settings.fgsm.eps=[0,0.1]",
                "validation=[0.1,0]",
                "test_samples=[5,50]",
                "stream=[rotated]",
                "seed=[1,2]",
                "method=[sgd]",
            )
        ),
        (["--grid", GRID[0], "--by", "pdg"], "--by must be"),
        ([], "Give the values"),
    ],
)
def test_a_search_that_would_mislead_is_refused(cli, arguments, message):
    status, printed = cli("tune", "permuted-digits", *arguments, "--dry-run")
    assert (status, message in printed) == (2, True)
