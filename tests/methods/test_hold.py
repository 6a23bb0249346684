import copy

import pytest
import torch
import torch.nn.functional as F
from avalanche.models import MTSimpleMLP

from avalanche_dgp import HoldPlugin, SoftDGPPlugin, load_checkpoint, save_checkpoint
from avalanche_dgp.errors import IncompatibleError
from avalanche_dgp.models import MLP
from tests.support import (
    benchmark_of,
    forgetting,
    mlp,
    plugin_with,
    random_tasks,
    strategy_of,
    weights,
)

TASKS = random_tasks(sizes=(24, 24, 12))


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.003)


def network():
    torch.manual_seed(0)
    return MLP(input_shape=(24,), n_classes=3, hidden=[16, 16], multi_head=True)


def test_the_loss_gains_the_drift_of_each_old_tasks_features_in_turn():
    def features(model, x, task):
        return model.body(model.first(model.prepare(x), task))

    def check(strategy):
        step = strategy.clock.train_iterations
        if strategy.experience.task_label == 2:
            old, new = (features(m, strategy.mb_x, step % 2) for m in (start, strategy.model))
            drift = F.mse_loss(new, old) / (old - old.mean(0)).square().mean()
            gained = strategy.loss - F.cross_entropy(strategy.mb_output, strategy.mb_y)
            assert gained.item() == pytest.approx(2 * drift.item(), rel=1e-3, abs=1e-6)
            drifts.append(drift)

    strategy = strategy_of(
        network(), [HoldPlugin(weight=2), plugin_with(before_backward=check)], adam
    )
    drifts = []
    for experience in benchmark_of(TASKS).train_stream:
        start = copy.deepcopy(strategy.model)
        strategy.train(experience)
    assert drifts[0] == 0 < 1e-4 < min(drifts[1:])


@pytest.mark.parametrize(
    ("build", "first"), [(mlp, "auto"), (network, "auto"), (lambda: MTSimpleMLP(24, 16), "shared")]
)
def test_beside_soft_dgp_the_first_task_drifts_less(build, first):
    def drift(*others):
        torch.manual_seed(0)
        plugins = [*others, SoftDGPPlugin(stiffness=0.1, first_layer=first)]
        strategy = strategy_of(build(), plugins, adam)
        strategy.train_epochs = 20
        return forgetting(strategy, TASKS[:2]).drift

    assert drift(HoldPlugin()) < 0.9 * drift()


def test_a_resumed_run_holds_the_same_tasks(tmp_path):
    *earlier, last = benchmark_of(TASKS).train_stream
    first, second = (strategy_of(network(), [SoftDGPPlugin(), HoldPlugin()]) for _ in range(2))
    first.train(earlier)
    save_checkpoint(first, tmp_path / "run.pt")
    first.train(last)
    load_checkpoint(second, tmp_path / "run.pt")
    second.train(last)
    assert weights(first.model).equal(weights(second.model))


@pytest.mark.parametrize(("build", "labels"), [(mlp, "distinct"), (network, "zero")])
def test_it_refuses_where_no_old_task_has_a_path_of_its_own(build, labels):
    with pytest.raises(IncompatibleError, match="a task label each"):
        strategy_of(build(), [HoldPlugin()]).train(benchmark_of(TASKS, labels).train_stream)
