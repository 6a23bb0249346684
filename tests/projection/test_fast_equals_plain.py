"""The shortcuts change no weight, whatever else is done to the model and the step."""

import pytest
import torch
from avalanche.training import Naive
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import avalanche_dgp as dgp
from avalanche_dgp import AdversarialTrainingPlugin, GPMPlugin, IGRPlugin, without_shortcuts
from avalanche_dgp.attacks import PGD
from avalanche_dgp.projection.shortcuts import thin_gradient
from avalanche_dgp.runtime import shortcuts
from tests.support import (
    Checkpointed,
    Reentrant,
    benchmark_of,
    plugin_with,
    random_tasks,
    relative,
    strategy_of,
    weights,
)

FEATURES = ["hook", "post hook", "late hook", "autocast", "accumulation", "clipping", "igr"]
FEATURES += ["adversarial", "late freeze", "held first layer", "momentum", "adam"]


class Autocast(Naive):
    def forward(self):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward().float()


def triple(parameter):
    parameter.grad *= 3


def optimizer_for(mix, model):
    kind = torch.optim.Adam if "adam" in mix else torch.optim.SGD

    class Accumulating(kind):
        calls = 0

        def zero_grad(self):
            if self.calls % 2 == 0:
                super().zero_grad()

        def step(self):
            self.calls += 1
            if self.calls % 2 == 0:
                super().step()

    options = {"eps": 1e-3} if "adam" in mix else {"momentum": 0.5 * ("momentum" in mix)}
    optimizer = (Accumulating if "accumulation" in mix else kind)(
        model.parameters(), 0.01, **options
    )
    if "clipping" in mix:
        clip = nn.utils.clip_grad_norm_
        optimizer.register_step_pre_hook(lambda *args: (clip(model.parameters(), 0.1), None)[1])
    return optimizer


def change_in_second_task(mix, container, *, sizes=(24, 48), samples=(8, 12)):
    torch.manual_seed(0)
    inputs, width = sizes
    middle = [nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
    model = nn.Sequential(
        nn.Linear(inputs, width), nn.Tanh(), container(*middle), nn.Linear(width, 4)
    )
    if "hook" in mix:
        middle[0].weight.register_hook(lambda gradient: 0.5 * gradient)
    if "post hook" in mix:
        middle[2].weight.register_post_accumulate_grad_hook(triple)

    def meddle(strategy):
        if strategy.clock.train_exp_counter == 1 and strategy.clock.train_exp_epochs == 0:
            if "late hook" in mix:
                middle[2].bias.register_hook(torch.neg)
            middle[0].requires_grad_("late freeze" not in mix)

    plugins = [GPMPlugin(threshold=1, freeze=["0"] * ("held first layer" in mix))]
    plugins += [IGRPlugin(weight=0.1)] * ("igr" in mix)
    plugins += [AdversarialTrainingPlugin(PGD(eps=0.05, steps=2, norm="l2"))] * (
        "adversarial" in mix
    )
    plugins += [dgp.TRADESPlugin(PGD(eps=0.5, steps=1, norm="l2"))] * ("trades" in mix)
    plugins += [plugin_with(after_training_epoch=meddle)]
    kind = Autocast if "autocast" in mix else Naive
    strategy = strategy_of(model, plugins, lambda m: optimizer_for(mix, m), kind, train_epochs=2)
    first, second = benchmark_of(random_tasks((inputs,), samples)).train_stream
    strategy.train(first)
    before = weights(model)
    strategy.train(second)
    return weights(model) - before


def both_ways(change, *args, **options):
    """Its result with and without shortcuts, and the names of those that ran."""
    shortcuts.taken.clear()
    with without_shortcuts():
        plain = change(*args, **options)
    assert not shortcuts.taken
    return change(*args, **options), plain, shortcuts.taken


@settings(max_examples=50)
@given(
    st.sets(st.sampled_from(FEATURES)), st.sampled_from([nn.Sequential, Checkpointed, Reentrant])
)
@example({"trades"}, nn.Sequential)
@example({"trades", "adam"}, Checkpointed)
@example({"held first layer"}, Reentrant)
@example({"igr", "adversarial"}, Checkpointed)
def test_any_mix(monkeypatch, mix, container):
    monkeypatch.setattr(thin_gradient, "_WORTHWHILE", 0)
    fast, plain, taken = both_ways(change_in_second_task, mix, container)
    assert relative(fast, plain) < (2e-2 if "autocast" in mix else 1e-3)
    if not mix & {"autocast", "held first layer"}:
        assert "thin gradient" in taken
    assert ("gradient only" in taken) == (not mix & {"adam", "accumulation", "clipping"})
    assert "no gradient where held" in taken or "held first layer" not in mix


def test_a_wide_network_takes_the_shortcuts_by_itself_also_under_a_checkpoint():
    sizes = {"sizes": (784, 1024), "samples": (24, 6)}
    fast, plain, taken = both_ways(change_in_second_task, set(), Checkpointed, **sizes)
    assert relative(fast, plain) < 1e-3
    assert {"thin gradient", "oneDNN"} <= taken
    assert relative(change_in_second_task({"hook"}, nn.Sequential, **sizes), plain) > 1e-2


METHODS = {
    "hard": lambda: dgp.DGPPlugin(threshold=1, gradient_threshold=1),
    "soft": lambda: dgp.SGPPlugin(threshold=0.99),
    "twice": dgp.SoftDGPPlugin,
    "steps alone": lambda: dgp.AdamNSCLPlugin(eigenvalue_ratio=1e3),
    "trgp": lambda: dgp.TRGPPlugin(threshold=1, trust_threshold=0),
    "frozen biases": lambda: dgp.GPMPlugin(threshold=1, freeze="*.bias"),
}
OPTIMIZERS = {
    "sgd": lambda m: torch.optim.SGD(m.parameters(), 0.05),
    "adamw": lambda m: torch.optim.AdamW(m.parameters(), 0.01, eps=1e-4, weight_decay=1),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("method", METHODS)
def test_any_method_on_a_strided_convolution(monkeypatch, method, optimizer):
    def trained():
        torch.manual_seed(0)
        convolution = nn.Conv2d(8, 100, (3, 2), stride=(2, 3), padding=(1, 0), dilation=(1, 2))
        layers = nn.Conv2d(2, 8, 1), nn.Tanh(), convolution, nn.ReLU(inplace=True), nn.Flatten()
        model = nn.Sequential(*layers, nn.Linear(200, 50), nn.Tanh(), nn.Linear(50, 3)).double()
        plugins = [IGRPlugin(weight=0.1), METHODS[method]()]
        model = model.to(memory_format=torch.channels_last)
        strategy = strategy_of(
            model, plugins, OPTIMIZERS[optimizer], train_mb_size=2, train_epochs=1
        )
        tasks = random_tasks((2, 4, 4), (4, 8, 8), dtype=torch.float64)
        strategy.train(benchmark_of(tasks).train_stream)
        return weights(strategy.model)

    monkeypatch.setattr(thin_gradient, "_WORTHWHILE", 0)
    fast, plain, taken = both_ways(trained)
    assert relative(fast, plain) < 1e-6
    is_on_gradient = optimizer == "sgd" or method not in ("soft", "steps alone")
    assert ("thin gradient" in taken) == is_on_gradient
    assert ("gradient only" in taken) == (optimizer == "sgd")
    assert ("scaled inputs" in taken) == (method == "trgp")
    assert ("constant weights" in taken) == (method == "hard")
