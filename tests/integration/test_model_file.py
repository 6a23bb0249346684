"""A model that is handed over, and what else can go wrong when something is loaded."""

import pytest
import torch
from torch import nn

from avalanche_dgp import (
    DGPPlugin,
    GPMPlugin,
    ProjectionWarning,
    SGPPlugin,
    SoftDGPPlugin,
    TaskRouter,
    TaskRouterPlugin,
    TRGPPlugin,
    load_checkpoint,
    load_model,
    load_tasks,
    per_task_first_layer,
    save_checkpoint,
    save_model,
)
from avalanche_dgp.attacks import FGSM
from avalanche_dgp.benchmarks import (
    load_digits,
    permuted_benchmark,
    rotated_benchmark,
    split_benchmark,
)
from avalanche_dgp.errors import IncompatibleError, OptionError, StateError
from avalanche_dgp.integration.adapter import ModelCall
from avalanche_dgp.metrics import adversarial_accuracy_metrics
from avalanche_dgp.models import MLP, AlexNet, ConvNet, SingleTask
from avalanche_dgp.models.per_task import SeparateNetworks, with_growing_head
from avalanche_dgp.registry import MODELS
from tests.support import ROOT, benchmark_of, mlp, random_tasks, strategy_of, warnings_of

SHAPE = (3, 32, 32)
TASKS = random_tasks(SHAPE, sizes=(40, 40), classes=((0, 1), (2, 3)))
X = torch.cat([x[:6] for x, _ in TASKS])


def small(**options):
    return MLP(input_shape=SHAPE, n_classes=4, hidden=(8, 8), **options)


def trained(model, *plugins, labels="distinct"):
    strategy = strategy_of(model, plugins, train_epochs=1, train_mb_size=20)
    strategy.train(benchmark_of(TASKS, labels).train_stream)
    return strategy.model.eval()


BUILDS = {
    "mlp": lambda: trained(small(multi_head=True)),
    "alexnet": lambda: trained(AlexNet(n_classes=4, mean=[0.4] * 3, std=[0.3] * 3)),
    "convnet": lambda: trained(ConvNet(n_classes=4, filters=(4, 4, 4))),
    "trgp": lambda: trained(small(), TRGPPlugin(trust_threshold=0.01)),
    "separate": lambda: trained(SeparateNetworks(small(first_layer="shared"))),
    "growing": lambda: trained(with_growing_head(small(first_layer="shared")), labels="zero"),
    "routed": lambda: trained(
        TaskRouter(small(multi_head=True)), TaskRouterPlugin(), labels="zero"
    ),
}


@pytest.mark.parametrize("name", BUILDS)
def test_our_networks_load_from_the_file_alone_and_export(name, tmp_path):
    model = BUILDS[name]()
    save_model(model, tmp_path / "model.pt")
    loaded = load_model(tmp_path / "model.pt")
    for task in (0, 1):
        assert torch.equal(ModelCall(loaded, task)(X), ModelCall(model, task)(X))
    single = loaded if name == "routed" else SingleTask(loaded, 1)
    batch = {"x": {0: torch.export.Dim.AUTO}}
    exported = torch.export.export(single, (X[:3],), dynamic_shapes=batch).module()
    assert torch.allclose(exported(X), ModelCall(model, 1)(X), atol=1e-5)
    if name not in ("routed", "growing"):
        assert not torch.allclose(exported(X), ModelCall(model, 0)(X), atol=1e-3)


def test_a_network_of_the_users_needs_its_object_and_no_file_can_name_code(tmp_path):
    def build():
        return per_task_first_layer(mlp(3072, 8, 4))

    save_model(model := trained(build()), path := tmp_path / "model.pt")
    with pytest.raises(OptionError, match=r"load_model\(path, model\)"):
        load_model(path)
    assert torch.equal(load_model(path, build())(X, 1), model(X, 1))
    torch.save(torch.load(path) | {"build": {"kind": "per_task_first_layer"}}, path)
    with pytest.raises(StateError, match="unknown network"):
        load_model(path)
    torch.save(torch.load(path) | {"build": nn.ReLU()}, path)
    with pytest.raises(StateError):
        load_model(path)


def test_version_1_opens():
    model = load_model(ROOT / "tests/samples/model-v1.pt")
    stored = torch.load(ROOT / "tests/samples/model-v1.pt")["model"]
    x = stored["means"][-1]
    by_hand = (stored["model.first.copies.1.weight"] @ x).relu()
    assert torch.allclose(model(x[None])[0], stored["model.head.weight"] @ by_hand)


def test_an_untrained_task_is_refused_except_in_a_strategys_evaluation():
    strategy, benchmark = strategy_of(small()), benchmark_of(TASKS)
    strategy.train(benchmark.train_stream[0])
    strategy.eval(benchmark.test_stream)
    assert strategy.model.eval()(X, 0).shape == (12, 4)
    with pytest.raises(IncompatibleError, match=r"task 1: it was trained on the tasks \[0\]"):
        strategy.model(X, 1)


@pytest.mark.parametrize(
    ("first_layer", "is_loaded", "position", "counted"),
    [
        ("shared", True, 2, [0, 1, 2]),
        ("fresh", True, 2, [0, 1, 2]),
        ("fresh", True, 3, [0, 1, 3]),
        ("fresh", False, 2, [2]),
    ],
)
def test_the_mean_counts_the_tasks_of_a_loaded_model(first_layer, is_loaded, position, counted):
    benchmark = benchmark_of(random_tasks(SHAPE, sizes=(7, 9, 11, 13)))
    first, model = strategy_of(small(first_layer=first_layer)), small(first_layer=first_layer)
    first.train(benchmark.train_stream[:2])
    if is_loaded:
        model.load_state_dict(first.model.state_dict())
    second = strategy_of(model, metrics=adversarial_accuracy_metrics([FGSM(eps=0.01)]))
    second.train(benchmark.train_stream[position])
    results = second.eval(benchmark.test_stream)
    each = [value for key, value in results.items() if key.startswith("Adv_Acc_Exp/clean")]
    assert len(set(each)) > 2
    expected = sum(each[task] for task in counted) / len(counted)
    assert results["Adv_ACC/clean/eval_phase/test_stream"] == pytest.approx(expected)


@pytest.mark.parametrize("name", [name for name in MODELS if "/" not in name])
def test_every_network_of_ours_loads_from_its_file(name, tmp_path):
    narrow = {"width": 8} if "alexnet" in name or "preact" in name else {}
    save_model(model := MODELS[name](input_shape=SHAPE, **narrow).eval(), tmp_path / "model.pt")
    assert torch.equal(load_model(tmp_path / "model.pt")(X, 0), model(X, 0))


@pytest.mark.parametrize("build", [permuted_benchmark, rotated_benchmark, split_benchmark])
def test_the_file_tells_how_each_task_shows_its_data(build, tmp_path):
    stream, path = build(data := load_digits(), 2).test_stream, tmp_path / "model.pt"
    save_model(small(), path, stream)
    for task, experience in zip(load_tasks(path), stream, strict=True):
        x, y, _ = torch.utils.data.default_collate(list(experience.dataset))
        own = torch.isin(data.test.y, torch.tensor(task.classes))
        assert torch.equal(task.transform(data.test.x[own]), x)
        assert torch.equal(torch.tensor(task.classes)[y], data.test.y[own])
    with pytest.raises(StateError, match="names no tasks"):
        load_tasks(ROOT / "tests/samples/model-v1.pt")


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda value: GPMPlugin(threshold=value), "threshold"),
        (lambda value: DGPPlugin(gradient_threshold={"head": value}), "gradient_threshold"),
        (lambda value: SGPPlugin(threshold=value), "threshold"),
        (lambda value: SoftDGPPlugin(stiffness=value), "stiffness"),
    ],
)
def test_a_state_of_other_options_is_named(build, name):
    with warnings_of(ProjectionWarning) as messages:
        build(0.9).load_state_dict(build(0.9).state_dict())
    assert messages == []
    with pytest.warns(ProjectionWarning, match=rf"with {name}=.*0\.9.*now .*0\.5"):
        build(0.5).load_state_dict(build(0.9).state_dict())


def test_a_wrong_use_of_checkpoints_names_the_cause(tmp_path):
    save_checkpoint(strategy_of(small(), [GPMPlugin()]), path := tmp_path / "checkpoint.pt")
    metrics = adversarial_accuracy_metrics([FGSM(eps=0.1)])
    with pytest.raises(StateError, match=r"0 of our metrics; .* 1 of our metrics"):
        load_checkpoint(strategy_of(small(), [GPMPlugin()], metrics=metrics), path)
    for call, remedy in [(load_checkpoint, "load_model"), (save_checkpoint, "save_model")]:
        with pytest.raises(OptionError, match=remedy):
            call(small(), path)
