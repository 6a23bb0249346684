"""What is said to be held does not move, and whatever moves anyway is named."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import nn
from torch.optim.swa_utils import AveragedModel

import avalanche_dgp as dgp
from avalanche_dgp.errors import IncompatibleError, ProjectionWarning
from tests import oracles
from tests.support import (
    Checkpointed,
    Reentrant,
    benchmark_of,
    exact_dgp,
    forgetting,
    mlp,
    plugin_with,
    random_tasks,
    relative,
    strategy_of,
    warnings_of,
    weights,
)

TASKS = random_tasks(sizes=(4, 12, 12), dtype=torch.float64)


class Centring(nn.Module):
    """Statistics of its own, in a module that is no kind of torch's normalisation."""

    def __init__(self):
        super().__init__()
        self.after = nn.Tanh()
        self.register_buffer("centre", torch.zeros(32))

    def forward(self, x):
        if self.training:
            self.centre = 0.5 * self.centre + 0.5 * x.detach().mean(0)
        return self.after(x - self.centre)


class Reuses(nn.Module):
    def __init__(self, use=lambda weight: weight):
        super().__init__()
        self.layer, self.use = nn.Linear(32, 32), use

    def forward(self, x):
        return F.linear(self.layer(x).tanh(), self.use(self.layer.weight))


class OwnCheckpoint(nn.Sequential):
    """As other libraries write theirs."""

    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(ctx, run, x):
            ctx.run, ctx.x = run, x.detach().requires_grad_()
            return run(x)

        @staticmethod
        def backward(ctx, upstream):
            with torch.enable_grad():
                output = ctx.run(ctx.x)
            if torch.is_grad_enabled():
                return None, *torch.autograd.grad(output, ctx.x, upstream, create_graph=True)
            output.backward(upstream)
            return None, ctx.x.grad

    def forward(self, x):
        return self.Recompute.apply(super().forward, x)


def plain_block():
    return nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)


BLOCKS = {
    "timm's BatchNormAct2d": lambda: nn.Sequential(
        nn.Unflatten(1, (8, 2, 2)), BatchNormAct2d(8, act_layer=nn.Tanh), nn.Flatten()
    ),
    "statistics beside a child": Centring,
    "spectral_norm by a hook": lambda: nn.utils.spectral_norm(nn.Linear(32, 32)),
    "reentrant checkpoint": lambda: Reentrant(*plain_block()),
    "checkpoint": lambda: Checkpointed(*plain_block()),
    "another library's checkpoint": lambda: OwnCheckpoint(*plain_block()),
    "reuse in a checkpoint": lambda: Reentrant(Reuses()),
    "reuse in another library's checkpoint": lambda: OwnCheckpoint(Reuses()),
    "detached reuse": lambda: Reuses(torch.Tensor.detach),
}


def around(block):
    torch.manual_seed(0)
    layers = nn.Linear(24, 32), nn.Tanh(), block(), nn.Tanh(), nn.Linear(32, 3)
    return dgp.per_task_first_layer(nn.Sequential(*layers).double())


def outputs_and_slopes(forward, x):
    return torch.cat([forward(x), oracles.finite_difference(forward, x, torch.ones_like(x))])


@pytest.mark.parametrize("name", BLOCKS)
def test_outputs_and_slopes_are_kept(name):
    def result(*plugins):
        strategy = strategy_of(around(BLOCKS[name]), plugins)
        return forgetting(strategy, TASKS, observe=outputs_and_slopes)

    kept = result(exact_dgp())
    assert kept.drift < 1e-6 < 1e-3 < kept.moved
    assert result().drift > 1e-2


def test_a_module_with_a_constant_buffer_and_a_held_ones_children_stay_in_training_mode():
    class Noisy(nn.Sequential):
        def forward(self, x):
            modes.append((self.training, self[0].training, self[0].after.training))
            return super().forward(x + self.shift)

    modes, block = [], Noisy(Centring())
    block.register_buffer("shift", torch.ones(32))
    strategy = strategy_of(around(lambda: block), [exact_dgp()])
    strategy.train(benchmark_of(TASKS).train_stream)
    assert {mode for mode in modes if mode[0]} == {(True, True, True), (True, False, True)}
    assert block[0].training


def test_each_task_learns_the_statistics_of_its_own_first_block():
    first = nn.Sequential(nn.Linear(24, 32), nn.BatchNorm1d(32))
    model = dgp.per_task_first_layer(nn.Sequential(first, nn.Linear(32, 3)).double(), "0")
    strategy = strategy_of(model, [exact_dgp()])
    assert forgetting(strategy, TASKS[:2]).drift < 1e-9
    assert [int(copy[1].num_batches_tracked) for copy in model.model[0].copies] == [3, 3 + 6]


def normalised():
    model = mlp().double()
    model.insert(2, nn.BatchNorm1d(32).double())
    return model


def nudge(name):
    def write(strategy):
        if strategy.clock.train_exp_counter == 1:
            tensor = strategy.model.state_dict()[name]
            tensor += 0.1 * torch.randn_like(tensor)

    return write


def replace_the_scale(strategy):
    if strategy.clock.train_exp_counter == 1:
        strategy.model[2].weight = nn.Parameter(strategy.model[2].weight + 1)


@pytest.mark.parametrize("method", [exact_dgp, lambda: dgp.SGPPlugin(exact_dgp(), scale=1e30)])
@pytest.mark.parametrize(
    ("name", "write"),
    [(name, nudge(name)) for name in ("2.running_mean", "2.bias", "4.weight")]
    + [("2.weight", replace_the_scale)],
)
def test_what_moved_is_named_and_taken_back(name, write, method):
    strategy = strategy_of(normalised(), [method(), plugin_with(after_training_epoch=write)])
    with warnings_of(ProjectionWarning) as messages:
        assert forgetting(strategy, TASKS[:2]).drift < 1e-9
    (message,) = [text for text in messages if "moved" in text]
    assert name in message
    assert "taken back" in message
    assert "6.weight" not in message


def test_a_soft_projector_is_guarded_along_the_directions_that_it_closes():
    def closed_part(meddlers):
        torch.manual_seed(0)
        plugin, model = dgp.SGPPlugin(threshold=1), mlp(bias=False).double()
        strategy, stream = strategy_of(model, [plugin, *meddlers]), benchmark_of(TASKS).train_stream
        strategy.train(stream[0])
        memory, before = plugin.state.memories["3"], model[3].weight.detach().clone()
        with warnings_of(ProjectionWarning) as messages:
            strategy.train(stream[1])
        along = ((model[3].weight.detach() - before) @ memory["pool.basis"]).norm(dim=0)
        assert along[memory["strength"] < 1].min() > 1e-6 > along[memory["strength"] == 1].max()
        return [text for text in messages if "moved" in text]

    assert closed_part([]) == []
    assert "3.weight" in closed_part([plugin_with(after_training_epoch=nudge("3.weight"))])[0]


def test_a_write_after_our_turn_is_taken_back():
    strategy = strategy_of(
        normalised(), [exact_dgp(), plugin_with(after_training_exp=nudge("2.bias"))]
    )
    with pytest.warns(ProjectionWarning, match=r"2\.bias, which moved"):
        assert forgetting(strategy, TASKS[:2]).drift < 1e-9


@pytest.mark.parametrize("moment", ["after_training_exp", "after_training"])
def test_averaged_weights_that_are_written_at_the_end_are_the_ones_protected(moment):
    def average(strategy):
        averages[-1].update_parameters(strategy.model)

    def write(strategy):
        assert relative(weights(averages[-1]), weights(strategy.model)) > 1e-3
        strategy.model.load_state_dict(averages[-1].module.state_dict())

    averages, plugin = [], exact_dgp()
    swa = plugin_with(
        before_training_exp=lambda strategy: averages.append(AveragedModel(strategy.model)),
        after_update=average,
        **{moment: write},
    )
    kept = forgetting(strategy_of(mlp().double(), [plugin, swa]), TASKS[:2])
    assert kept.drift < 1e-9 < 1e-3 < kept.moved
    assert plugin.state.tasks_seen == 2


def test_half_precision_weights_are_refused_before_training():
    strategy = strategy_of(mlp().bfloat16(), [exact_dgp()])
    with pytest.raises(IncompatibleError, match=r"torch\.autocast"):
        strategy.train(benchmark_of(random_tasks(dtype=torch.bfloat16)).train_stream)
    assert strategy.clock.train_iterations == 0


@pytest.mark.parametrize("frozen", ["3", "3.weight", "3.bias"])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize("method", [exact_dgp, dgp.OGDPlugin])
def test_what_is_frozen_in_the_middle_of_a_task_stays_still(method, optimizer, frozen):
    model, then = mlp().double(), []
    chosen = [p for name, p in model.named_parameters() if name.startswith(frozen)]

    def freeze(strategy):
        if strategy.clock.train_exp_counter == 1 and not then:
            then.extend(p.requires_grad_(False).clone() for p in chosen)

    plugins = [method(), plugin_with(after_training_epoch=freeze)]
    kept = forgetting(strategy_of(model, plugins, lambda m: optimizer(m.parameters(), 0.01)), TASKS)
    assert all(map(torch.equal, chosen, then))
    assert kept.drift < 1e-9 or method is dgp.OGDPlugin  # which keeps the first order only


def test_what_is_thawed_in_the_middle_of_a_task_is_held():
    model = mlp().double()
    model[3].requires_grad_(False)

    def thaw(strategy):
        model[3].requires_grad_(strategy.clock.train_exp_counter > 0)

    strategy = strategy_of(model, [exact_dgp(), plugin_with(after_training_epoch=thaw)])
    assert forgetting(strategy, TASKS).drift < 1e-9


@pytest.mark.parametrize(
    ("key", "is_idle"),
    [("model.3.bias", True), ("model.1", True), ("model.3", False), ("model.*.weight", False)],
)
@pytest.mark.parametrize("wrap", [lambda base: base, dgp.SGPPlugin])
def test_a_threshold_that_can_have_no_effect_is_named(wrap, key, is_idle):
    plugin = wrap(dgp.DGPPlugin(gradient_threshold={key: 0.5}))
    strategy = strategy_of(dgp.per_task_first_layer(mlp().double()), [plugin])
    with warnings_of(ProjectionWarning) as messages:
        strategy.train(benchmark_of(TASKS).train_stream)
    assert sum(f"gradient_threshold['{key}'] can have no effect" in m for m in messages) == is_idle


@pytest.mark.parametrize("defence", [list, lambda: [dgp.IGRPlugin(weight=0.1)]])
@pytest.mark.parametrize("how", ["model", "submodule", "wrapped submodule"])
def test_a_compiled_model_trains_as_the_eager_one(how, defence):
    def trained(is_compiled):
        torch.manual_seed(0)
        torch.compiler.reset()
        body = normalised()
        model = nn.Sequential(body[:5], body[5:])
        if is_compiled and how == "wrapped submodule":
            model[0] = torch.compile(model[0], backend="aot_eager")
        elif is_compiled:
            (model if how == "model" else model[0]).compile(backend="aot_eager")
        kept = forgetting(strategy_of(model, [exact_dgp(), *defence()]), TASKS[:2])
        assert kept.drift < 1e-9 < 1e-3 < kept.moved
        return weights(model)

    assert relative(trained(True), trained(False)) < 1e-9


@pytest.mark.parametrize("kind", [Checkpointed, Reentrant])
@pytest.mark.parametrize("method", [exact_dgp, lambda: dgp.TRGPPlugin(trust_threshold=0)])
def test_a_checkpoint_recomputes_with_the_weights_of_the_task(kind, method):
    def trained(container):
        torch.manual_seed(0)
        model = dgp.per_task_first_layer(container(*mlp().double()))
        strategy = strategy_of(model, [method(), dgp.IGRPlugin(weight=0.1)])
        strategy.train(benchmark_of(TASKS).train_stream)
        return weights(strategy.model)

    assert relative(trained(kind), trained(nn.Sequential)) < 1e-9


def test_a_finished_task_lets_go_of_its_copy_of_the_weights():
    guards = weakref.WeakSet()
    watch = plugin_with(before_update=lambda _: guards.add(plugin._task.steps._guard))
    strategy = strategy_of(mlp(), [plugin := exact_dgp(), watch])
    gc.disable()  # a GPU's memory runs out long before the collector comes
    try:
        strategy.train(benchmark_of(random_tasks(sizes=[3] * 5)).train_stream)
        assert len(guards) == 1
    finally:
        gc.enable()


@pytest.mark.parametrize("is_viewed", [False, True])
@pytest.mark.parametrize("through", [torch.Tensor.detach, lambda p: p.detach().numpy()])
def test_an_old_first_layer_is_copied_only_when_written_and_is_taken_back(through, is_viewed):
    def write(strategy):
        assert torch._C._is_cow_tensor(old) != is_viewed
        through(old)[0] += 1

    model = dgp.per_task_first_layer(mlp().double())
    strategy, stream = strategy_of(model, [exact_dgp()]), benchmark_of(TASKS).train_stream
    strategy.train(stream[0])
    old = next(model.parameters())
    before, view = old.detach().clone(), old.detach().numpy() if is_viewed else None
    strategy.plugins.insert(0, plugin_with(after_training_exp=write))
    with pytest.warns(ProjectionWarning, match="taken back"):
        strategy.train(stream[1])
    assert old.equal(before)
    assert view is None or view.ctypes.data == old.data_ptr()
