"""After Ctrl-C nothing of ours is left behind, and the next train() is an ordinary one."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils import checkpoint

import avalanche_dgp as dgp
from avalanche_dgp.attacks import PGD
from avalanche_dgp.errors import ProjectionWarning
from avalanche_dgp.projection.shortcuts import thin_gradient
from tests.support import (
    benchmark_of,
    exact_dgp,
    mlp,
    plugin_with,
    random_tasks,
    relative,
    strategy_of,
    warnings_of,
    weights,
)

TASKS = random_tasks(dtype=torch.float64)
STREAM = benchmark_of(TASKS).train_stream
DEFENCES = {
    "igr": lambda: dgp.IGRPlugin(weight=0.1),
    "adversarial": lambda: dgp.AdversarialTrainingPlugin(PGD(eps=0.1, steps=1)),
    "distillation": dgp.DistillationPlugin,
}


class Key(nn.Module):
    """Presses Ctrl-C at the n-th forward pass from now."""

    countdown = -1

    def forward(self, x):
        Key.countdown -= 1
        if Key.countdown == 0:
            raise KeyboardInterrupt
        return x


def after_one_task(*others, optimizer=torch.optim.SGD):
    torch.manual_seed(0)
    model, Key.countdown = mlp(), -1
    model.insert(2, nn.BatchNorm1d(32))
    model.insert(5, Key())
    strategy = strategy_of(
        model.double(), [*others, exact_dgp()], lambda m: optimizer(m.parameters(), 0.05)
    )
    strategy.train(STREAM[0])
    return strategy


def traces(strategy):
    modules = list(strategy.model.modules())
    return {
        "trainable": [parameter.requires_grad for parameter in strategy.model.parameters()],
        "attributes": [sorted(vars(owner)) for owner in (strategy, *modules)],
        "hooks": [len(m._forward_pre_hooks) + len(m._forward_hooks) for m in modules],
        "modes": [module.training for module in modules],
        "criterion": strategy._criterion,
        "attention": (
            torch.backends.mha.get_fastpath_enabled(),
            torch.backends.cuda.flash_sdp_enabled(),
        ),
        "checkpoints": checkpoint.CheckpointFunction,
        "compiler": torch._dynamo.eval_frame._stance.stance,
    }


@pytest.mark.parametrize("defence", DEFENCES)
def test_at_any_forward_pass_of_a_task(defence, monkeypatch):
    monkeypatch.setattr(thin_gradient, "_WORTHWHILE", 0)
    whole = after_one_task(DEFENCES[defence]())
    Key.countdown = 0
    whole.train(STREAM[1])
    for passes in range(1, -Key.countdown + 1):
        strategy = after_one_task(DEFENCES[defence]())
        old, Key.countdown = strategy.model.eval()(TASKS[0][0]), passes
        strategy.model.train()
        before = traces(strategy)
        with pytest.raises(KeyboardInterrupt):
            strategy.train(STREAM[1])
        assert traces(strategy) == before
        with warnings_of(ProjectionWarning) as messages:
            strategy.train(STREAM[1])
        assert [text for text in messages if "No room" not in text] == []
        assert strategy.plugins[1].state.tasks_seen == 2
        assert relative(strategy.model.eval()(TASKS[0][0]), old) < 1e-9


def test_before_the_first_step_the_next_train_gives_the_same_weights():
    def trained(is_interrupted):
        def press(strategy):
            Key.countdown = 1 if is_interrupted and Key.countdown < -1e9 else Key.countdown

        strategy = after_one_task(dgp.IGRPlugin(), plugin_with(before_training_epoch=press))
        if is_interrupted:
            Key.countdown = -2e9
            with pytest.raises(KeyboardInterrupt):
                strategy.train(STREAM[1])
        torch.manual_seed(1)
        strategy.train(STREAM[1])
        return weights(strategy.model)

    assert relative(trained(True), trained(False)) < 1e-12


@pytest.mark.parametrize("method", [exact_dgp, dgp.SoftDGPPlugin])
def test_between_a_step_and_its_correction(method):
    def drift_after(is_interrupted):
        def press(*args):
            raw.append(relative(model(TASKS[0][0]), old))
            if is_interrupted:
                raise KeyboardInterrupt

        torch.manual_seed(0)
        model, raw = mlp().double(), []
        strategy = strategy_of(
            model, [method()], lambda m: torch.optim.Adam(m.parameters(), 0.05), train_mb_size=12
        )
        strategy.train(STREAM[0])
        old, strategy.train_epochs = model(TASKS[0][0]), 1
        strategy.optimizer.register_step_post_hook(press)
        with pytest.raises(KeyboardInterrupt) if is_interrupted else nullcontext():
            strategy.train(STREAM[1])
        return relative(model(TASKS[0][0]), old), raw[0]

    (interrupted, raw), (corrected, _) = drift_after(True), drift_after(False)
    assert interrupted <= corrected + 1e-9 < raw / 2
