"""Tests that need a process of their own. `test_devices.py` runs them."""

import pytest
import torch

from avalanche_dgp import AdversarialTrainingPlugin, SoftDGPPlugin, load_run
from avalanche_dgp.attacks import FGSM, PGD, Patch, Sieve, Spatial, Square, Transfer
from avalanche_dgp.errors import DataError
from avalanche_dgp.harness.config import load_config
from avalanche_dgp.harness.run.runner import Run, run
from avalanche_dgp.models.preparation import Arrange
from avalanche_dgp.registry import METHODS
from experiments import gpu_check
from tests.attacks.test_attacks import linear_case
from tests.second_device import DEVICE, reads
from tests.support import benchmark_of, mlp, plugin_with, random_tasks, strategy_of, weights

TINY = {"n_tasks": 2, "epochs": 1, "train_samples": 16, "batch_size": 8, "test_samples": 8}
TINY |= {"attacks": ["fgsm"], "epsilons": [], "similarity_samples": 2, "lr": 0.01}
TINY |= {"model_options.hidden": [12, 12], "options.muc-mas.side_steps": 2}
CLASSES = {"stream": "split", "scenario": "class", "classes_per_task": 2, "train_samples": 64}
CLASSES |= {"batch_size": 32}
OWN = dict.fromkeys(["closed-head", "moment-replay", "flair", "er-ace"], CLASSES)
OWN["router"] = {"scenario": "domain", "train_samples": 300, "batch_size": 150}


def test_the_device_refuses_what_a_gpu_refuses_and_counts_its_reads():
    x = torch.ones(3, device=DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        torch.cat([x, torch.ones(3)])
    with pytest.raises(TypeError, match="float64"):
        x.double()
    reads.clear()
    assert ((2 * x).sum().item(), x.tolist(), len(x.nonzero())) == (6, [1, 1, 1], 3)
    assert len(reads) == 3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", METHODS)
def test_a_run_equals_that_on_the_cpu(method, tmp_path):
    defenses = ["adversarial", "igr", "trades", "distillation"]
    defense = defenses[[*METHODS].index(method) % (3 if method in (*OWN, "der") else 4)]
    settings = TINY | OWN.get(method, {}) | {"method": method, "defense": defense}
    config, ends = load_config("permuted-digits", settings), []
    for device in ("cpu", "second"):
        result = run(config, out=tmp_path / device, device=device, quiet=True)
        ends.append((weights(load_run(tmp_path / device).model), result.summary["fgsm"].acc))
    torch.testing.assert_close(*ends, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize(
    "attack",
    [
        *(PGD(eps=0.05, norm=norm, steps=2) for norm in ("linf", "l2", "l1")),
        Patch(size=2, steps=2, places=3, finalists=2),
        Spatial(degrees=10, pixels=1, tries=2),
        Square(eps=0.05, queries=3),
        Sieve(eps=0.3),
        Transfer(eps=0.05, source=mlp(25), steps=2),
    ],
    ids=lambda attack: type(attack).__name__,
)
def test_an_attack_finds_what_it_finds_on_the_cpu(attack):
    model, x, y = linear_case(3, (1, 5, 5), n=4)
    expected = attack(model, x, y)
    found = attack(model.to(DEVICE), x.to(DEVICE), y.to(DEVICE))
    torch.testing.assert_close(found.cpu(), expected)


def reads_in_each_step():
    steps = []
    note = plugin_with(after_training_iteration=lambda _: steps.append(reads[:]) or reads.clear())
    return steps, note


def test_a_step_of_soft_dgp_with_adversarial_training_never_waits_for_the_host(tmp_path):
    steps, note = reads_in_each_step()
    settings = gpu_check._BASE | {"epochs": 1, "batch_size": 2}
    job = Run(load_config("robust-split-cifar100", settings), tmp_path, DEVICE, quiet=True)
    job.strategy(note).train(job.benchmark.train_stream)
    plugins = [
        AdversarialTrainingPlugin(PGD(eps=0.1, steps=2)),
        SoftDGPPlugin(first_layer="shared"),
    ]
    strategy = strategy_of(mlp(), [*plugins, note], device=DEVICE, train_epochs=1, train_mb_size=2)
    strategy.train(benchmark_of(random_tasks(sizes=(8, 8)), "zero").train_stream)
    assert [own for index, own in enumerate(steps) if index % 4] == [[]] * 12
    assert all(steps[::4])  # the first step of a task follows the reads that prepare it


def test_input_out_of_range_in_a_later_step_is_still_refused():
    def spoil(strategy):
        strategy.mbatch[0] = strategy.mbatch[0] + 3 * (strategy.clock.train_iterations == 1)

    plugins = [
        plugin_with(before_training_iteration=spoil),
        AdversarialTrainingPlugin(FGSM(eps=0.1)),
    ]
    strategy = strategy_of(mlp(), plugins, device=DEVICE, train_mb_size=2)
    with pytest.raises(DataError, match="outside the attack's bounds"):
        strategy.train(benchmark_of(random_tasks()).train_stream[0])


@pytest.mark.parametrize(("size", "cubic"), [(5, False), ((14, 6), True)])
def test_a_resize_is_two_products_whose_gradient_sums_in_a_fixed_order(size, cubic):
    arrange, x = Arrange(size, cubic, [0, 1, 2]), torch.rand(2, 3, 9, 8)
    found = arrange(x.to(DEVICE).requires_grad_())
    torch.testing.assert_close(found.detach().cpu(), arrange(x))
    assert "Upsample" not in found.grad_fn.name()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("check", [gpu_check.guarantee, gpu_check.resume])
def test_the_checks_for_a_gpu_pass_here(check):
    assert (found := check(DEVICE))["passed"], found
