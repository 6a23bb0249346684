import json

import pytest
import torch

from experiments import gpu_check
from tests.support import python


def test_plugins_attacks_metrics_and_resuming_on_a_second_device():
    """A device, once registered, would stay for all later tests."""
    assert " passed" in python("-m", "pytest", "-q", "tests/on_second_device.py")


def test_the_gpu_check_fails_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *args: None)
    monkeypatch.setattr("sys.argv", ["gpu-check"])
    with pytest.raises(SystemExit, match="no GPU"):
        gpu_check.main()


def test_the_gpu_check_records_a_crash_as_a_failure_and_goes_on(monkeypatch, tmp_path):
    checks = {"crash": lambda _: 1 / 0, "times": lambda cpu: gpu_check.step_times(cpu, {})}
    monkeypatch.setattr(gpu_check, "CHECKS", checks)
    assert gpu_check.report(torch.device("cpu"), tmp_path / "out.json") == 1
    found = json.loads((tmp_path / "out.json").read_text())["checks"]
    assert "ZeroDivisionError" in found["crash"]["error"]
    assert found["times"].keys() == {"soft-dgp", "sgd", "ratio"}
