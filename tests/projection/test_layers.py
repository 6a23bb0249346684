import warnings

import pytest
import torch
import torch.nn.functional as F
import torchvision
from avalanche import models as stock
from hypothesis import given
from torch import nn

from avalanche_dgp import IGRPlugin, per_task_first_layer, register_layer
from avalanche_dgp.errors import IncompatibleError, ProjectionWarning
from avalanche_dgp.metrics import measure_robustness
from tests.core.test_collection import convolutions
from tests.support import (
    assert_keeps,
    benchmark_of,
    exact_dgp,
    forgetting,
    mlp,
    parameters_of,
    random_tasks,
    relative,
    strategy_of,
)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(convolutions(channels=6))
def test_any_convolution(case):
    layer, shape = case
    tasks = random_tasks(shape, (3, 6))
    tasks[0][0][:, 1::2] = tasks[0][0][:, ::2]  # twin channels leave the convolution room
    n_features = layer(tasks[0][0]).flatten(1).shape[1]
    model = nn.Sequential(layer, nn.Tanh(), nn.Flatten(), nn.Linear(n_features, 3))
    plugin = exact_dgp(freeze="3")  # so that what moves is the convolution
    strategy = strategy_of(model, [plugin], lambda m: torch.optim.SGD(m.parameters(), 0.02))
    kept = forgetting(strategy, tasks)
    assert kept.drift < 1e-5 < kept.moved
    assert forgetting(strategy_of(model), tasks).drift > 1e-3


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Attention(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.attention = nn.MultiheadAttention(32, 2, batch_first=True, **options)

    def forward(self, x):
        memory = x[..., : self.attention.kdim]
        return self.attention(x, key=memory, value=memory, need_weights=False)[0]


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(32, 32) / 6)

    def forward(self, x):
        return (2 * x) @ self.matrix.T


class RegisteredScaled(Scaled):
    pass


@register_layer(RegisteredScaled, weight="matrix", bias=None)
def scaled_rows(layer, x):
    return 2 * x.flatten(0, -2)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)

    def forward(self, x):
        return F.linear(self.layer(x).tanh(), self.layer.weight.T)


class Standardised(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight / self.weight.norm(), self.bias)


def tied():
    first, second = nn.Linear(32, 32), nn.Linear(32, 32)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


# Each takes [batch, 2, 32], and has the role that its largest parameter should get.
BLOCKS = {
    "batch norm": (lambda: nn.BatchNorm1d(2), "frozen"),
    "instance norm": (
        lambda: nn.InstanceNorm1d(2, affine=True, track_running_stats=True),
        "frozen",
    ),
    "layer norm": (lambda: nn.LayerNorm(32), "frozen"),
    "group norm": (lambda: nn.GroupNorm(1, 2), "frozen"),
    "residual": (lambda: Residual(nn.Linear(32, 32), nn.ReLU(inplace=True)), "projected"),
    "self-attention": (Attention, "projected"),
    "cross-attention": (lambda: Attention(kdim=20, vdim=20, add_bias_kv=True), "projected"),
    "transformer": (lambda: nn.TransformerEncoderLayer(32, 2, 48, batch_first=True), "projected"),
    "used twice": (lambda: nn.Sequential(*[nn.Linear(32, 32), nn.Tanh()] * 2), "projected"),
    "registered": (RegisteredScaled, "projected"),
    "unregistered": (Scaled, "frozen"),
    "functional use": (Functional, "frozen"),
    "subclass": (lambda: Standardised(32, 32), "frozen"),
    "tied": (tied, "frozen"),
    "transposed": (lambda: nn.ConvTranspose1d(2, 2, 1), "projected"),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32)), "frozen"),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_any_block(name):
    block, role = BLOCKS[name]

    def build():
        return nn.Sequential(nn.Linear(24, 32), block(), nn.Tanh(), nn.Flatten(), nn.Linear(64, 3))

    tasks = random_tasks((2, 24), (3, 12))
    strategy = assert_keeps(build, tasks, others=lambda: [IGRPlugin(weight=0.01)])
    model, roles = strategy.model, strategy.plugins[0].roles()
    assert set(roles) == set(parameters_of(model))
    largest = max(model[1].named_parameters(prefix="1"), key=lambda item: item[1].numel())[0]
    assert roles[largest] == role
    assert not any(m._forward_pre_hooks or m._forward_hooks for m in model.modules())


IMAGE = (3, 32, 32)
NETWORKS = {
    "resnet18": (lambda: torchvision.models.resnet18(num_classes=3), IMAGE),
    "mobilenet": (lambda: torchvision.models.mobilenet_v3_small(num_classes=3), IMAGE),
    "vit": (
        lambda: torchvision.models.VisionTransformer(32, 16, 2, 2, 64, 64, num_classes=3),
        IMAGE,
    ),
    "SimpleMLP": (lambda: stock.SimpleMLP(3, 24), (24,)),
    "SimpleCNN": (lambda: stock.SimpleCNN(3), IMAGE),
    "MTSlimResNet18": (lambda: stock.MTSlimResNet18(3, nf=8), IMAGE),
    "per-task MTSlimResNet18": (lambda: per_task_first_layer(stock.MTSlimResNet18(3, nf=8)), IMAGE),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_stock_networks(name):
    build, shape = NETWORKS[name]
    assert_keeps(
        build,
        random_tasks(shape, (3, 3)),
        optimizer=lambda model: torch.optim.Adam(model.parameters(), 0.001),
        train_epochs=4,
    )


@pytest.mark.parametrize(
    ("head", "labels"),
    [
        (stock.IncrementalClassifier, "zero"),
        (stock.IncrementalClassifier, None),
        (stock.MultiHeadClassifier, "zero"),
        (stock.MultiHeadClassifier, "distinct"),
    ],
)
def test_rows_for_new_classes_are_free_even_if_evaluation_grew_them(head, labels):
    class Model(stock.MultiTaskModule if head is stock.MultiHeadClassifier else nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(24, 8), head(8)

        def forward(self, x, *task):
            return self.head(self.body(x).tanh(), *task)

    # The first task fills every pool, so only free rows can learn the second.
    tasks = random_tasks(sizes=(40, 2), classes=((0, 1), (2, 3)))
    benchmark = benchmark_of(tasks, labels)
    optimizer = lambda model: torch.optim.AdamW(model.parameters(), 0.1)  # noqa: E731
    strategy = strategy_of(Model(), [exact_dgp()], optimizer, train_epochs=40, train_mb_size=40)
    strategy.train(benchmark.train_stream[0])
    strategy.eval(benchmark.test_stream)
    arguments = [
        (t if labels == "distinct" else 0,) * (head is stock.MultiHeadClassifier) for t in (0, 1)
    ]
    old = strategy.model(tasks[0][0], *arguments[0])[:, :2]
    strategy.train(benchmark.train_stream[1])
    assert relative(strategy.model(tasks[0][0], *arguments[0])[:, :2], old) < 1e-5
    assert strategy.model(tasks[1][0], *arguments[1]).argmax(1).tolist() == [2, 3]


def test_a_frozen_backbone_stays_safe_even_if_it_is_thawed_later():
    model, tasks = mlp(), random_tasks()
    model[1].requires_grad_(False)
    stream, strategy = benchmark_of(tasks).train_stream, strategy_of(model, [exact_dgp()])
    strategy.train(stream[0])
    assert list(strategy.plugins[0].subspace_sizes()) == ["3", "5"]
    old = model(tasks[0][0])
    model[1].requires_grad_(True)
    with pytest.warns(ProjectionWarning, match="not trainable during an earlier task"):
        strategy.train(stream[1])
    assert relative(model(tasks[0][0]), old) < 1e-5


def test_exclude_and_freeze_show_in_the_summary_and_take_effect():
    model, plugin = mlp(), exact_dgp(exclude="5", freeze=["1"])
    assert "in freeze" in plugin.summary(model)
    strategy, stream = strategy_of(model, [plugin]), benchmark_of(random_tasks()).train_stream
    strategy.train(stream[0])
    assert f"{plugin.subspace_sizes()['3']} of 33" in plugin.summary()
    assert [plugin.roles()[f"{i}.bias"] for i in (1, 3, 5)] == ["frozen", "projected", "free"]
    before = parameters_of(model)
    strategy.train(stream[1])
    assert [torch.equal(model[i].weight, before[f"{i}.weight"]) for i in (1, 3, 5)] == [1, 0, 0]


def caught(model, labels="distinct"):
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        stream = benchmark_of(random_tasks(sizes=(3, 3, 3)), labels).train_stream
        strategy_of(model, [exact_dgp()]).train(stream)
    return [str(w.message) for w in found if w.category is ProjectionWarning]


def test_each_warning_comes_once_and_only_when_it_applies():
    (shared,) = caught(mlp())
    assert "per_task_first_layer(model, '1')" in shared
    assert caught(per_task_first_layer(mlp())) == []
    assert caught(per_task_first_layer(mlp()), "zero") == []
    odd = nn.Sequential(nn.Linear(24, 32), Scaled(), Functional(), nn.Linear(32, 3))
    (unprojectable,) = caught(per_task_first_layer(odd))
    assert "1.matrix" in unprojectable
    assert "2.layer.weight" in unprojectable


def test_a_multi_task_model_that_takes_only_tensors_of_labels():
    class Model(stock.MTSimpleMLP):
        def forward(self, x, task_labels):
            return super().forward(x, task_labels.long())

    benchmark, plugin = benchmark_of(random_tasks()), exact_dgp()
    strategy = strategy_of(Model(24, 16), [plugin])
    strategy.train(benchmark.train_stream)
    assert plugin.subspace_sizes()["features.0"] == 6 + 12 + 1  # the inputs, and the all-ones row
    with pytest.raises(IncompatibleError, match="int as its task label"):
        measure_robustness(strategy.model, benchmark.test_stream[0].dataset, {})
