"""Our own passes are exact and differentiable in whatever mode the user has put torch."""

import pytest
import torch
from torch import nn

from avalanche_dgp.attacks import FGSM, PGD, AutoAttack, Normalized
from avalanche_dgp.metrics import GradientProbe, measure_robustness
from avalanche_dgp.runtime import modes, randomness
from avalanche_dgp.runtime.patching import switched
from tests.support import Reentrant, benchmark_of, exact_dgp, mlp, random_tasks, strategy_of

ATTACKS = [FGSM(eps=0.05), PGD(eps=0.05), AutoAttack(eps=0.5, version="quick")]
ATTACKS.append(Normalized(PGD(eps=0.01), mean=0.1, std=0.5))


@pytest.mark.parametrize("attack", ATTACKS)
def test_attacks_under_inference_mode_and_through_a_reentrant_checkpoint(attack):
    model, x = mlp(), torch.rand(6, 24)
    y = model(x).argmax(1)
    expected = attack(model, x, y)
    assert not torch.equal(expected, x)
    assert torch.equal(attack(Reentrant(model), x, y), expected)
    with torch.inference_mode():
        assert torch.equal(attack(model, x.clone(), y.clone()), expected)


def test_metrics_under_inference_mode():
    def measured():
        dataset = benchmark_of(random_tasks(sizes=(12,))).test_stream[0].dataset
        counts = measure_robustness(model, dataset, dict(zip("abcd", ATTACKS, strict=True)))
        return counts, GradientProbe.record(model, dataset).similarity(other)

    model, other = mlp(), mlp()
    expected = measured()
    with torch.inference_mode():
        assert measured() == expected


def test_float32_products_are_exact_where_we_measure_and_project():
    flags, seen = torch.backends.mkldnn.matmul, set()
    model = mlp()
    model.register_forward_pre_hook(lambda m, _: seen.add((m.training, flags.fp32_precision)))
    with switched(flags, "fp32_precision", "bf16"):
        strategy_of(model, [exact_dgp()]).train(benchmark_of(random_tasks()).train_stream)
    assert seen == {(True, "bf16"), (False, "ieee")}
    for gpu_flags in (torch.backends.cuda.matmul, torch.backends.cudnn.conv):
        with switched(gpu_flags, "fp32_precision", "tf32"):
            with modes.full_precision(torch.device("cuda")):
                assert gpu_flags.fp32_precision == "ieee"
            assert gpu_flags.fp32_precision == "tf32"


def test_cudnn_is_off_for_recurrent_layers_alone():
    for model, is_enabled in [(nn.Sequential(nn.LSTM(2, 2)), False), (mlp(), True)]:
        with modes.evaluating(model):
            assert torch.backends.cudnn.enabled == is_enabled
        assert torch.backends.cudnn.enabled


def test_the_generator_of_mps_is_isolated_and_saved(monkeypatch):
    state = [torch.tensor([7])]
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda: state[-1])
    monkeypatch.setattr(torch.mps, "set_rng_state", state.append)
    monkeypatch.setattr(torch.mps, "manual_seed", lambda seed: state.append(torch.tensor([seed])))
    with randomness.private_randomness("purpose"):
        assert state[-1] == randomness.derive_seed("purpose")
    assert state[-1] == randomness.random_state()["mps"] == 7
