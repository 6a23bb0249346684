from avalanche_dgp.harness.results import load_results


def test_a_schedule_leaves_out_measurements_and_changes_none(cli, tmp_path):
    def measured(schedule):
        settings = ["n_tasks=3", f"attack_settings.fgsm.schedule={schedule}"]
        assert cli("run", "permuted-digits", settings=settings, out=tmp_path / schedule)[0] == 0
        (result,) = load_results(tmp_path / schedule)
        return result.matrices["fgsm"], result.summary["fgsm"]

    (first, (_, second, _), final), whole = measured("all")
    assert whole.bwt is not None
    assert measured("ends") == ([first, [None, second, None], final], whole)
    matrix, summary = measured("last")
    assert matrix == [[None] * 3, [None] * 3, final]
    assert (summary.acc, summary.bwt) == (whole.acc, None)
    assert cli("report", tmp_path / "last", out=tmp_path / "report")[0] == 0
