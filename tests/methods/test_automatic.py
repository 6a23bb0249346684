"""What DGP and soft DGP add by themselves."""

import copy
import pickle

import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.models import MTSimpleMLP, SimpleMLP
from avalanche.training.plugins import ReplayPlugin
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_dgp import (
    DGPPlugin,
    PerTask,
    SoftDGPPlugin,
    load_checkpoint,
    load_model,
    save_checkpoint,
    save_model,
)
from avalanche_dgp.attacks import PGD
from avalanche_dgp.benchmarks import load_digits, permuted_benchmark, split_benchmark
from avalanche_dgp.metrics import measure_robustness
from experiments.stock_matrix import Cell, run
from tests.support import benchmark_of, mlp, random_tasks, strategy_of, write_digits_as_mnist


def dataset_of(part):
    dataset = TensorDataset(part.x, part.y)
    dataset.targets = part.y.tolist()
    return dataset


DIGITS = load_digits()
X = DIGITS.test.x[:30]
LABELLED, DOMAINS = (permuted_benchmark(DIGITS, 3, scenario=s) for s in ("task", "domain"))
CLASSES = split_benchmark(DIGITS, 5, scenario="class")
PAIRS = nc_benchmark(
    *(dataset_of(part) for part in (DIGITS.train, DIGITS.test)), 5, task_labels=True, seed=0
)


def plain():
    torch.manual_seed(0)
    return SimpleMLP(input_size=64, hidden_size=64, drop_rate=0)


def multi_task():
    torch.manual_seed(0)
    return MTSimpleMLP(input_size=64, hidden_size=64)


def trained(model, plugins, benchmark, count=None):
    adam = lambda model: torch.optim.Adam(model.parameters(), 0.01)  # noqa: E731
    strategy = strategy_of(model, plugins, adam, train_mb_size=64, train_epochs=2)
    for experience in list(benchmark.train_stream)[:count]:
        strategy.train(experience)
    return strategy


def copies(model):
    return sum(len(layer.copies) for layer in model.modules() if isinstance(layer, PerTask))


def accuracy(model, experience):
    return measure_robustness(model, experience.dataset, [])["clean"].accuracy


@pytest.mark.parametrize(
    "cell",
    [
        Cell("SimpleMLP", "Permuted", False),
        Cell("MTSimpleMLP", "Split", True),
        Cell("SimpleMLP", "Split", False),
    ],
    ids=str,
)
def test_a_small_stock_matrix(cell, tmp_path):
    write_digits_as_mnist(tmp_path)
    alone, *guarded = (run(cell, m, tmp_path, size=400) for m in ("none", "dgp", "soft-dgp"))
    has_new_classes = cell.stream == "Split" and not cell.has_labels
    for scores in guarded:
        assert scores["clean"] > max(70, alone["clean"] - 3)
        assert scores["pgd"] > alone["pgd"] - 3 or has_new_classes
        assert scores["lost"] <= 3 or has_new_classes
    assert alone["lost"] > 3


@pytest.mark.parametrize("plugin", [DGPPlugin, SoftDGPPlugin])
@pytest.mark.parametrize("benchmark", [LABELLED, DOMAINS], ids=["labels", "no labels"])
def test_the_users_model_stays_valid(plugin, benchmark):
    trained(model := plain(), [plugin := plugin()], benchmark)
    assert copies(model) == 3
    assert "'features.0' gets a copy" in plugin.summary()
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert min(accuracy(twin, experience) for experience in benchmark.test_stream) > 0.8


def test_shared_turns_it_off():
    trained(model := plain(), [SoftDGPPlugin(first_layer="shared")], LABELLED)
    assert model.state_dict().keys() == plain().state_dict().keys()


def test_inputs_that_no_route_tells_apart_share_the_layer():
    trained(model := mlp(), [SoftDGPPlugin()], benchmark_of(random_tasks(sizes=(300, 300)), "zero"))
    assert copies(model) == 1


def test_replayed_samples_get_no_route_of_another_experience():
    trained(model := plain(), [SoftDGPPlugin(), ReplayPlugin(50)], DOMAINS)
    assert copies(model) == 0


def test_the_metric_attacks_every_route_within_reach():
    trained(model := plain(), [SoftDGPPlugin()], DOMAINS)
    dataset, idle = DOMAINS.test_stream[0].dataset, PGD(eps=0.9, step_size=1e-9, random_start=False)
    counts = measure_robustness(model, dataset, {"idle": idle})
    assert counts["idle"].accuracy < 0.6 < 0.8 < counts["clean"].accuracy


def test_a_label_that_comes_back_goes_on_learning():
    trained(model := multi_task(), [SoftDGPPlugin()], DOMAINS)
    assert min(accuracy(model, experience) for experience in DOMAINS.test_stream) > 0.75


@pytest.mark.parametrize("plugin", [DGPPlugin, SoftDGPPlugin])
def test_labels_with_classes_of_their_own_mask_the_others(plugin):
    strategy = trained(model := plain(), [plugin := plugin()], PAIRS)
    assert "New classes: a mask for each task label" in plugin.summary()
    labels = torch.arange(30) % 5
    for logits, label in zip(strategy.model.eval()(X, labels), labels.tolist(), strict=True):
        own = PAIRS.train_stream[label].classes_in_this_experience
        assert (logits > -1000).nonzero()[:, 0].tolist() == sorted(own)
    assert min(accuracy(strategy, experience) for experience in PAIRS.test_stream) > 0.9
    # Without a label, the route tells it.
    x, y = DIGITS.test.x, DIGITS.test.y
    is_right = pickle.loads(pickle.dumps(model))(x).argmax(1) == y
    assert is_right.float().mean() > 0.85
    assert torch.export.export(model, (X,)).module()(X).allclose(model(X), atol=1e-4)
    counts = measure_robustness(model, dataset_of(DIGITS.test), {"pgd": PGD(eps=0.01)})
    assert counts["clean"].accuracy == pytest.approx(is_right.float().mean())
    assert 0.5 < counts["pgd"].accuracy < counts["clean"].accuracy


@pytest.mark.parametrize(
    ("benchmark", "options", "criterion"),
    [
        (LABELLED, {}, nn.CrossEntropyLoss()),
        (PAIRS, {"new_classes": "alone"}, nn.CrossEntropyLoss()),
        (PAIRS, {}, nn.CrossEntropyLoss(label_smoothing=0.1)),
        (PAIRS, {}, nn.MultiMarginLoss()),
    ],
)
def test_otherwise_nothing_is_masked(benchmark, options, criterion):
    strategy = strategy_of(plain(), [SoftDGPPlugin(**options)], criterion=criterion)
    strategy.train(benchmark.train_stream[0])
    assert strategy.model(X, 0).min() > -1000


def test_the_choice_for_new_classes_follows_the_data():
    noise = benchmark_of(random_tasks(sizes=(200, 200), classes=((0, 1), (2, 3))), "zero")
    for plugin, model, benchmark, others, choice in [
        (SoftDGPPlugin(), plain(), CLASSES, [], "moment replay, as Gaussians classify"),
        (SoftDGPPlugin(), mlp(outputs=4), noise, [], "a closed-form head, as Gaussians classify"),
        (DGPPlugin(), plain(), CLASSES, [], "a closed-form head."),
        (SoftDGPPlugin(), plain(), CLASSES, [ReplayPlugin(50)], "nothing added"),
        (SoftDGPPlugin(new_classes="alone"), plain(), CLASSES, [], "nothing added"),
    ]:
        trained(model, [plugin, *others], benchmark, 1)
        assert f"New classes: {choice}" in plugin.summary()
        assert copies(model) == 0


@pytest.mark.parametrize(
    ("build", "plugin", "benchmark"),
    [
        (plain, SoftDGPPlugin, LABELLED),
        (multi_task, DGPPlugin, LABELLED),
        (plain, SoftDGPPlugin, PAIRS),
        (plain, DGPPlugin, DOMAINS),
        (plain, DGPPlugin, CLASSES),
        (plain, SoftDGPPlugin, CLASSES),
    ],
)
def test_what_was_added_is_stored_and_resumed(build, plugin, benchmark, tmp_path):
    def output(model):
        return model.eval()(X, *[1] * (benchmark in (LABELLED, PAIRS)))

    first, second = (trained(build(), [plugin()], benchmark, count) for count in (2, 0))
    save_checkpoint(first, tmp_path / "run.pt")
    first.train(benchmark.train_stream[2])
    load_checkpoint(second, tmp_path / "run.pt")
    second.train(benchmark.train_stream[2])
    save_model(second, tmp_path / "model.pt")
    assert output(load_model(tmp_path / "model.pt", build())).allclose(
        output(first.model), atol=1e-4
    )


@pytest.mark.parametrize("benchmark", [DOMAINS, CLASSES, PAIRS], ids=["routes", "head", "masks"])
def test_a_plain_state_dict_loads_into_a_fresh_model(benchmark, tmp_path):
    trained(model := plain(), [DGPPlugin()], benchmark, 2)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    assert load_model(tmp_path / "weights.pt", plain())(X).equal(model.eval()(X))


def test_a_first_layer_behind_pooling_gets_no_routes():
    trained(model := nn.Sequential(nn.MaxPool2d(2), mlp(16, 32, 10)), [SoftDGPPlugin()], DOMAINS)
    assert copies(model) == 0


def test_beside_rehearsal_dgp_leaves_room_unless_its_thresholds_are_given():
    plugins = [DGPPlugin(), DGPPlugin(threshold=0.99, gradient_threshold=0.999), DGPPlugin()]
    for plugin, others in zip(plugins, ([ReplayPlugin(50)], [ReplayPlugin(50)], []), strict=True):
        trained(plain(), [plugin, *others], CLASSES, 1)
    light, given, alone = (plugin.subspace_sizes()["features.0"] for plugin in plugins)
    assert 5 * light < given == alone
