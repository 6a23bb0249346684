"""Every supervised strategy of Avalanche keeps the guarantee, or is refused with the reason."""

import inspect
import re

import pytest
import torch
from avalanche import models as stock
from avalanche import training
from avalanche.benchmarks import nc_benchmark, with_task_labels
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.models.generator import MlpVAE
from avalanche.models.packnet import PackNetModel
from avalanche.training import supervised
from avalanche.training.plugins import EvaluationPlugin, GenerativeReplayPlugin, RWalkPlugin
from avalanche.training.supervised.lamaml_v2 import LaMAML
from avalanche.training.templates.base import BaseTemplate
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_dgp import DGPPlugin, GPMPlugin, IGRPlugin, per_task_first_layer
from avalanche_dgp.errors import IncompatibleError
from tests.support import (
    ROOT,
    assert_keeps,
    benchmark_of,
    exact_dgp,
    forgetting,
    mlp,
    movement,
    parameters_of,
    random_tasks,
    relative,
    sgd,
    strategy_of,
    weights,
)

TASKS = random_tasks((1, 6, 6), (6, 12), classes=((0, 1), (2, 3)))


class Network(stock.BaseModel, nn.Module):
    def __init__(self, norm=True):
        super().__init__()
        self.features = nn.Sequential(
            nn.Flatten(),
            nn.Linear(36, 40),
            nn.BatchNorm1d(40) if norm else nn.Identity(),
            nn.Tanh(),
            nn.Linear(40, 40),
        )
        self.classifier = nn.Linear(40, 4)

    def get_features(self, x):
        return self.features(x)

    def forward(self, x, task=None):
        return self.classifier(self.features(x))


def generator():
    vae = MlpVAE((1, 6, 6), nhid=2)
    return supervised.VAETraining(
        model=vae,
        optimizer=torch.optim.Adam(vae.parameters()),
        train_mb_size=6,
        plugins=[GenerativeReplayPlugin()],
        evaluator=EvaluationPlugin(),
    )


REPLAY = {"mem_size": 12, "batch_size_mem": 4}
OPTIONS = {
    "Naive": {},
    "OnlineNaive": {"train_passes": 2, "train_epochs": None},
    "Cumulative": {},
    "Replay": {"mem_size": 6},
    "GenerativeReplay": {"generator_strategy": generator},
    "GSS_greedy": {"mem_size": 48, "train_epochs": 8, "input_size": [1, 6, 6]},
    "LwF": {"alpha": 1, "temperature": 2},
    "AGEM": {"patterns_per_exp": 6, "sample_size": 4},
    "GEM": {"patterns_per_exp": 6},
    "EWC": {"ewc_lambda": 0.1},
    "SynapticIntelligence": {"si_lambda": 0.1},
    "MAS": {"lambda_reg": 0.01},
    "LFL": {"lambda_e": 0.01},
    "CoPE": {"mem_size": 8, "n_classes": 4, "p_size": 4},
    "MIR": {"mem_size": 6, "subsample": 4, "batch_size_mem": 2},
    "ER_ACE": REPLAY,
    # By default it crashes, without any plugin, if its draw has no negative of the batch's task.
    "ER_AML": {**REPLAY, "train_mb_size": 2, "same_task_neg": False},
    "DER": REPLAY,
    "FeatureReplay": REPLAY,
    "SCR": {**REPLAY, "criterion": None},
    "ICaRL": {"memory_size": 8, "buffer_transform": None, "fixed_memory": True, "criterion": None},
    "MER": {**REPLAY, "n_inner_steps": 1, "beta": 0.5, "gamma": 0.5},
    "LaMAML": {"n_inner_updates": 2, "buffer_mb_size": 2},
    "PNNStrategy": {},
    "GDumb": {"mem_size": 12},
    "FromScratchTraining": {},
    "CWRStar": {"cwr_layer_name": "classifier"},
    "BiC": {},
    "JointTraining": {},
    "PackNet": {"post_prune_epochs": 1, "prune_proportion": 0.5},
    "StreamingLDA": {"input_size": 4, "num_classes": 4},
}
DGP_REFUSES = {"GDumb", "FromScratchTraining", "CWRStar", "BiC", "JointTraining", "PackNet"}
DGP_REFUSES |= {"StreamingLDA"}
IGR_REFUSES = {"MER", "LaMAML", "StreamingLDA"}
# These download pretrained weights when they are built, or do not classify.
CANNOT_RUN = {"AR1", "LearningToPrompt", "ExpertGateStrategy", "AETraining", "VAETraining"}


# Their head is left free for the new classes.
REHEARSING = {"Cumulative", "Replay", "GenerativeReplay", "GSS_greedy", "MIR", "DER", "MER"}
REHEARSING |= {"ER_ACE", "ER_AML", "FeatureReplay"}


def build(name, plugins):
    torch.manual_seed(0)
    model = Network(norm=name not in ("MER", "GSS_greedy", "PackNet", "LaMAML", "ER_AML", "SCR"))
    options = {"criterion": nn.CrossEntropyLoss(), "train_mb_size": 6, "train_epochs": 2}
    options = {
        k: v() if callable(v) and k != "criterion" else v
        for k, v in (options | OPTIONS[name]).items()
    }
    options = {k: v for k, v in options.items() if v is not None or k == "buffer_transform"}
    if name == "SCR":
        model = stock.SCRModel(model.features, nn.Linear(40, 8))
    elif name == "PNNStrategy":
        model = stock.PNN(num_layers=2, in_features=36, hidden_features_per_column=16)
    elif name == "PackNet":
        model = PackNetModel(model)
    elif name == "ER_AML":
        options["feature_extractor"] = model.features
    parts = {"model": model, "optimizer": sgd(model)}
    if name == "ICaRL":
        parts = {"feature_extractor": model.features, "classifier": model.classifier}
        parts["optimizer"] = sgd(model)
    elif name == "StreamingLDA":
        parts = {"slda_model": model}
    kind = LaMAML if name == "LaMAML" else getattr(supervised, name)
    strategy = kind(**parts, **options, plugins=list(plugins), evaluator=EvaluationPlugin())
    if name == "PackNet":  # which drops `plugins=`
        strategy.plugins[:0] = plugins
    return strategy


def reorder(strategy, plugins):
    """Put our plugins after the strategy's own."""
    for plugin in plugins:
        strategy.plugins.remove(plugin)
        strategy.plugins.insert(strategy.plugins.index(strategy.evaluator), plugin)


def stream_for(name):
    if name in ("PNNStrategy", "PackNet"):
        return benchmark_of(TASKS).train_stream
    data = TensorDataset(*(torch.cat(parts) for parts in zip(*TASKS, strict=True)))
    data.targets = data.tensors[1].tolist()
    return nc_benchmark(data, data, 2, task_labels=False, shuffle=False).train_stream


def old_outputs_drift(name, strategy):
    stream = stream_for(name)

    def look():
        model = strategy.model.eval()
        if name in ("SCR", "ICaRL"):  # their class means are not weights, and are renewed
            return model.feature_extractor(TASKS[0][0]).detach()
        if name in REHEARSING:
            features = model.feature_extractor if name == "FeatureReplay" else model.features
            return features(TASKS[0][0]).detach()
        return model(TASKS[0][0], *[0] * (name == "PNNStrategy")).detach()

    strategy.train(stream[0])
    old, before = look(), parameters_of(strategy.model)
    strategy.train(stream[1])
    return relative(look(), old), movement(strategy.model, before)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("order", ["ours first", "ours last"])
@pytest.mark.parametrize("name", OPTIONS)
def test_dgp_with_igr_on_every_strategy(name, order):
    plugins = [exact_dgp()] + [IGRPlugin(weight=0.01)] * (name not in IGR_REFUSES)
    strategy = build(name, plugins)
    if order == "ours last":
        reorder(strategy, plugins[::-1])
    if name in DGP_REFUSES:
        with pytest.raises(IncompatibleError, match=f"DGPPlugin cannot work with {name}: "):
            strategy.train(benchmark_of(TASKS).train_stream)
        return
    drift, moved = old_outputs_drift(name, strategy)
    assert drift < 1e-3
    assert bool(plugins[0].state.rehearsed) == (name in REHEARSING)
    if name != "PNNStrategy":  # which freezes its old columns by itself
        assert moved > 1e-3
        assert old_outputs_drift(name, build(name, []))[0] > 1e-2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", [name for name in OPTIONS if name != "BiC"])
def test_igr_acts_on_every_strategy_or_is_refused(name):
    def trained(weight):
        strategy = build(name, [IGRPlugin(weight=weight)])
        strategy.train(stream_for(name))
        return weights(strategy.model)

    if name in IGR_REFUSES:
        with pytest.raises(IncompatibleError, match="IGRPlugin cannot work"):
            trained(1)
    else:
        assert relative(trained(0.02), trained(0)) > 1e-5


def test_the_list_and_the_documented_table_are_complete():
    found = inspect.getmembers(supervised, inspect.isclass) + inspect.getmembers(
        training, inspect.isclass
    )
    strategies = {n for n, cls in found if issubclass(cls, BaseTemplate) and "Template" not in n}
    assert strategies | {"LaMAML", "OnlineNaive"} == set(OPTIONS) | CANNOT_RUN
    documented = {}
    for line in (ROOT / "docs" / "compatibility.md").read_text().splitlines():
        if len(cells := line.split("|")) == 6:
            documented |= dict.fromkeys(re.findall(r"`(\w+)`", cells[1]), cells[2:4])
    for name in OPTIONS:
        refused = ["refused" in cell for cell in documented[name]]
        assert refused == [name in DGP_REFUSES, name in IGR_REFUSES], name
    assert set(documented) >= CANNOT_RUN


def test_rwalk_on_a_fixed_model():
    assert_keeps(mlp, others=lambda: [RWalkPlugin(ewc_lambda=0.01, delta_t=2)])


@pytest.mark.parametrize("name", ["Replay", "GEM", "AGEM", "LwF", "SynapticIntelligence"])
def test_old_per_task_layers_stay_still_when_a_strategy_revisits_them(name):
    strategy = strategy_of(
        per_task_first_layer(mlp(), init="fresh"),
        [exact_dgp()],
        lambda model: torch.optim.AdamW(model.parameters(), 0.01),
        getattr(supervised, name),
        **OPTIONS[name],
    )
    result = forgetting(strategy, random_tasks())
    assert result.drift < 1e-4 < result.moved


@pytest.mark.parametrize("labels", ["distinct", "zero", None])
@pytest.mark.parametrize("classes", [((0, 1, 2),), ((0, 1), (2,))], ids=["domain", "class"])
def test_any_kind_of_stream(labels, classes):
    assert_keeps(mlp, random_tasks(classes=classes), labels=labels)


@pytest.mark.parametrize("size", [3, 4], ids=["dividing", "with a rest"])
@pytest.mark.parametrize("boundaries", [True, False])
def test_online_streams(boundaries, size):
    tasks, plugin = random_tasks(), exact_dgp()
    stream = [
        list(split_online_stream([experience], size, access_task_boundaries=boundaries))
        for experience in benchmark_of(tasks, "zero").train_stream
    ]
    kept = forgetting(strategy_of(mlp(), [plugin]), tasks, stream=stream)
    assert kept.drift < 1e-4 < kept.moved
    assert plugin.state.tasks_seen == 2
    assert forgetting(strategy_of(mlp()), tasks, stream=stream).drift > 1e-2


def test_an_online_stream_with_a_first_layer_per_task():
    tasks = random_tasks()
    stream = [
        list(with_task_labels(split_online_stream([experience], 3, access_task_boundaries=True)))
        for experience in benchmark_of(tasks).train_stream
    ]
    model = per_task_first_layer(mlp())
    kept = forgetting(strategy_of(model, [exact_dgp()]), tasks, stream=stream)
    assert kept.drift < 1e-4 < kept.moved
    assert model.model[1].tasks == [0, 1]


def test_a_change_of_task_labels_ends_a_task_in_a_stream_without_boundaries():
    plugin = DGPPlugin(n_samples=4)
    stream = split_online_stream(benchmark_of(random_tasks(sizes=(9, 9, 9))).train_stream, 2)
    strategy_of(mlp(), [plugin]).train(stream)
    assert plugin.state.tasks_seen == 3


def test_two_projection_plugins_are_refused():
    with pytest.raises(IncompatibleError, match="Keep one"):
        strategy_of(mlp(), [DGPPlugin(), GPMPlugin()]).train(benchmark_of(TASKS).train_stream)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "kind", ["new classes", "new labels", "new domains", "new classes, new labels"]
)
# PNN needs task labels, and GSS fails on this data without any plugin.
@pytest.mark.parametrize("name", sorted({*OPTIONS} - DGP_REFUSES - {"PNNStrategy", "GSS_greedy"}))
def test_what_dgp_adds_by_itself_works_on_every_strategy(name, kind):
    tasks = random_tasks((1, 6, 6), (40, 40), ((0, 1), (2, 3))[: 1 + ("classes" in kind)])
    data = [TensorDataset(x + task / 2, y) for task, (x, y) in enumerate(tasks)]
    for each in data:
        each.targets = each.tensors[1].tolist()
    same = {"class_ids_from_zero_in_each_exp": "classes" not in kind, "shuffle": False}
    benchmark = nc_benchmark(data, data, 2, "labels" in kind, one_dataset_per_exp=True, **same)
    strategy = build(name, [plugin := DGPPlugin()])
    strategy.train_epochs = 1
    for experience in benchmark.train_stream:
        strategy.train(experience)
        strategy.eval(benchmark.test_stream)
    assert weights(strategy.model).isfinite().all()
    assert plugin.state.tasks_seen == 2
