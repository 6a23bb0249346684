import copy
import random

import numpy as np
import pytest
import torch
from avalanche.models import MTSimpleMLP, MultiHeadClassifier
from avalanche.training import Naive
from torch import nn

from avalanche_dgp import DGPPlugin, SpaceDecouplingPlugin, per_task_first_layer
from avalanche_dgp.attacks import FGSM, PGD, AutoAttack
from avalanche_dgp.errors import DataError, DivergenceError, IncompatibleError
from avalanche_dgp.metrics import (
    adversarial_accuracy_metrics,
    gradient_similarity_metrics,
    measure_robustness,
    space_decoupling_metrics,
    subspace_size_metrics,
)
from avalanche_dgp.metrics.robustness import measure_together
from tests import oracles
from tests.support import benchmark_of, mlp, random_tasks, strategy_of, weights

STREAM = "eval_phase/test_stream"


def separable(sizes, classes):
    tasks = []
    for x, y in random_tasks((8,), sizes, classes):
        tasks.append((0.3 + 0.25 * x + 0.15 * nn.functional.one_hot(y, 8), y))
    return tasks


def test_accuracies_acc_and_bwt_match_the_closed_form():
    tasks = separable((30, 50, 20), ((0, 1),))
    tasks[1] = tasks[1][0].flip(1), tasks[1][1]
    benchmark, model = benchmark_of(tasks), nn.Linear(8, 2)
    metrics = adversarial_accuracy_metrics([FGSM(eps=0.01), FGSM(eps=0.04)], batch_size=16)
    strategy, matrix = strategy_of(model, metrics=metrics, train_epochs=15), []
    for index, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        results = strategy.eval(benchmark.test_stream)
        row = [
            float(oracles.linear_robust_mask(model, x, y, 0.04).float().mean()) for x, y in tasks
        ]
        matrix.append(row)
        for name in ("fgsm_2", "worst"):
            found = [results[f"Adv_Acc_Exp/{name}/{STREAM}/Task00{t}/Exp00{t}"] for t in range(3)]
            assert found == pytest.approx(row)
        assert results[f"Adv_ACC/fgsm_2/{STREAM}"] == pytest.approx(np.mean(row[: index + 1]))
        assert (f"Adv_BWT/fgsm_2/{STREAM}" in results) == (index > 0)
    bwt = (row[0] - matrix[0][0] + row[1] - matrix[1][1]) / 2
    assert bwt != 0
    assert results[f"Adv_BWT/fgsm_2/{STREAM}"] == pytest.approx(bwt)
    assert results[f"Adv_Acc_Stream/fgsm_2/{STREAM}"] == pytest.approx(np.dot(row, [0.3, 0.5, 0.2]))
    assert results[f"Adv_ACC/clean/{STREAM}"] >= results[f"Adv_ACC/fgsm/{STREAM}"] > np.mean(row)


def test_acc_and_bwt_are_left_out_rather_than_stale():
    benchmark = benchmark_of(random_tasks(sizes=(6, 6, 6)))
    strategy = strategy_of(mlp(), metrics=adversarial_accuracy_metrics(FGSM(eps=0.1)))
    strategy.train(benchmark.train_stream[0])
    assert f"Adv_ACC/fgsm/{STREAM}" in strategy.eval(benchmark.test_stream[0])
    strategy.train([benchmark.train_stream[1], benchmark.train_stream[2]])
    assert f"Adv_ACC/fgsm/{STREAM}" not in strategy.eval(benchmark.test_stream[2])
    results = strategy.eval(benchmark.test_stream)
    assert f"Adv_ACC/fgsm/{STREAM}" in results
    assert f"Adv_BWT/fgsm/{STREAM}" not in results  # task 1 was not evaluated when it was learnt


def test_the_worst_case_is_taken_per_sample():
    x, y = torch.tensor([[1.0, 0]] * 4), torch.zeros(4).long()
    x[:, 1] = torch.arange(4) / 10

    def flips(low):
        return lambda forward, x, y: torch.where((x[:, 1:] - low).abs() < 0.01, x.flip(1), x)

    dataset = benchmark_of([(x, y)]).test_stream[0].dataset
    counts = measure_robustness(nn.Identity(), dataset, {"a": flips(0.1), "b": flips(0.2)})
    assert counts == {"clean": (4, 4), "a": (3, 4), "b": (3, 4), "union": (2, 4)}


@pytest.mark.parametrize("attack", [PGD(eps=0.02, steps=30), AutoAttack(eps=0.02, version="quick")])
def test_multi_head_models_are_attacked_on_their_own_units(attack):
    tasks = separable((30, 30, 30), ((0, 1), (2, 5), (6, 7)))
    benchmark, model = benchmark_of(tasks), MultiHeadClassifier(8)
    strategy = strategy_of(
        model, metrics=adversarial_accuracy_metrics({"a": attack}), train_epochs=20
    )
    strategy.train([benchmark.train_stream[0], benchmark.train_stream[1]])
    for head in model.classifiers.values():  # now the padding of zeros would beat every class
        head.classifier.bias.data -= 50
    results = strategy.eval(benchmark.test_stream)
    for task, units in enumerate([[0, 1], [2, 5]]):
        head, own = model.classifiers[str(task)].classifier, nn.Linear(8, 2)
        own.weight.data, own.bias.data = head.weight[units], head.bias[units]
        x, y = tasks[task]
        expected = oracles.linear_robust_mask(own, x, (y == units[1]).long(), 0.02).float().mean()
        assert 0 < expected < 1
        assert results[f"Adv_Acc_Exp/a/{STREAM}/Task00{task}/Exp00{task}"] == pytest.approx(
            expected
        )
    assert results[f"Adv_Acc_Exp/a/{STREAM}/Task002/Exp002"] == 0  # untrained is not robust


def test_subsets_are_random_seeded_and_nested():
    x = torch.arange(100.0)[:, None].expand(100, 2) / 100
    dataset = benchmark_of([(x, torch.zeros(100).long())]).test_stream[0].dataset

    def attacked(n_samples, seed):
        seen = set()
        spy = lambda forward, x, y: (seen.update(x[:, 0].tolist()), x)[1]  # noqa: E731
        measure_robustness(nn.Identity(), dataset, {"spy": spy}, n_samples=n_samples, seed=seed)
        return seen

    assert attacked(10, 0) == attacked(10, 0) != attacked(10, 1)
    assert attacked(10, 0) < attacked(30, 0)
    assert max(attacked(10, 0)) > 0.3
    assert len(attacked(None, 0)) == len(attacked(500, 0)) == 100


def test_normalised_data_is_refused_before_training_unless_its_statistics_are_given():
    (x, y), model = separable((40,), ((0, 1),))[0], nn.Linear(8, 2)
    benchmark = benchmark_of([((x - 0.5) / 0.1, y)])
    strategy = strategy_of(model, metrics=adversarial_accuracy_metrics([FGSM(eps=0.03)]))
    with pytest.raises(DataError, match="mean= and std="):
        strategy.train(benchmark.train_stream)
    assert strategy.clock.train_iterations == 0
    metrics = adversarial_accuracy_metrics([FGSM(eps=0.03)], mean=0.5, std=0.1)
    strategy = strategy_of(model, metrics=metrics)
    strategy.train(benchmark.train_stream)
    expected = oracles.linear_robust_mask(model, (x - 0.5) / 0.1, y, 0.3).float().mean()
    assert 0 < expected < 1
    assert strategy.eval(benchmark.test_stream)[f"Adv_ACC/fgsm/{STREAM}"] == pytest.approx(expected)


def test_evaluating_changes_neither_weights_gradients_nor_later_training():
    def careless(forward, x, y):
        forward(x.requires_grad_()).sum().backward()
        return x + 0 * (torch.rand(1) + random.random() + np.random.rand())

    attacks = [PGD(eps=0.01, steps=2), AutoAttack(eps=0.01, version="quick"), careless]
    body = nn.Sequential(nn.Linear(24, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 3))
    benchmark, outcomes = benchmark_of(random_tasks()), []
    for metrics in ([], [*adversarial_accuracy_metrics(attacks), *gradient_similarity_metrics()]):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model = per_task_first_layer(copy.deepcopy(body), init="fresh")
        strategy = strategy_of(model, [DGPPlugin()], metrics=metrics)
        for experience in benchmark.train_stream:
            strategy.train(experience)
            strategy.eval(benchmark.test_stream)
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        outcomes.append(
            [weights(model), *model.buffers(), *gradients, random.random(), np.random.rand()]
        )
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_a_strategy_that_predicts_in_its_own_way_is_refused():
    class Rescales(Naive):
        def forward(self):
            return super().forward() * torch.tensor([1, -1, 1])

    strategy = strategy_of(
        mlp(), kind=Rescales, metrics=adversarial_accuracy_metrics(FGSM(eps=0.1))
    )
    with pytest.raises(IncompatibleError, match="does not predict with the model's logits"):
        strategy.eval(benchmark_of(random_tasks()).test_stream)


def test_nan_outputs_and_nan_gradients_give_no_figure():
    class Root(nn.Module):
        def forward(self, x):
            return x + (0 * x).sqrt()

    dataset = benchmark_of([(torch.eye(3), torch.arange(3))]).test_stream[0].dataset
    for attack in (FGSM(eps=0.1), PGD(eps=0.1), AutoAttack(eps=0.1, version="quick")):
        with pytest.raises(DivergenceError, match="NaN"):
            measure_robustness(Root(), dataset, {"attack": attack})
    with pytest.raises(DivergenceError, match="output is NaN"):
        measure_robustness(nn.Threshold(2, torch.nan), dataset, {})


@pytest.mark.parametrize("network", [mlp, lambda: MTSimpleMLP(24, 16)])
def test_gradient_similarity_is_equation_21(network):
    tasks, model = random_tasks(), network()
    strategy, jacobians = strategy_of(model, metrics=gradient_similarity_metrics()), []
    for experience in benchmark_of(tasks).train_stream:
        results = strategy.train(experience)
        forward = model.eval() if network is mlp else lambda x: model.eval()(x, 0)
        jacobians.append(oracles.input_jacobian(forward, tasks[0][0]).flatten())
    expected = float(jacobians[0] @ jacobians[1] / jacobians[0].norm() / jacobians[1].norm())
    assert expected < 0.999
    assert results["Gradient_Similarity/train_phase"] == pytest.approx(expected, abs=1e-5)


def test_subspace_metrics():
    stream, metrics = benchmark_of(random_tasks(sizes=(5, 4))).train_stream, subspace_size_metrics()
    plugin = SpaceDecouplingPlugin(threshold=1, plasticity_threshold=1, min_cosine=1)
    strategy = strategy_of(mlp(), [plugin], metrics=[*metrics, *space_decoupling_metrics()])
    results = strategy.train(stream)
    assert strategy.evaluator.get_all_metrics()["Subspace_Size/1"][1] == [5, 9]
    assert (results["Stability_Size/1"], results["Plasticity_Size/1"]) == (0, 9)
    assert results["Plasticity_Influence/1"] == pytest.approx(1)
    with pytest.raises(IncompatibleError, match="needs a plugin"):
        strategy_of(mlp(), metrics=metrics).train(stream)


def test_data_sets_that_share_batches_get_the_counts_that_they_get_alone():
    torch.manual_seed(0)
    model, attacks = mlp(), {"weak": FGSM(eps=0.03), "strong": FGSM(eps=0.1)}
    inputs = [torch.rand(size, 24) for size in (40, 9, 25)]
    tasks = [(x, model(x + 0.3 * torch.randn_like(x)).argmax(1)) for x in inputs]
    datasets = [experience.dataset for experience in benchmark_of(tasks, "zero").train_stream]
    limits = {"weak": 30, "strong": 12}
    alone = [
        measure_robustness(model, dataset, attacks, n_samples=limits, seed=seed)
        for seed, dataset in enumerate(datasets)
    ]
    assert measure_together(model, datasets, attacks, limits, [0, 1, 2], 16) == alone
    assert measure_together(model, datasets, attacks, limits, [3, 4, 5], 16) != alone
