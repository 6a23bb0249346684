"""Each method against its defining equation."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from avalanche.core import SupervisedPlugin
from avalanche.training import DER
from avalanche.training import plugins as stock
from torch import nn

import avalanche_dgp as dgp
from avalanche_dgp.attacks import FGSM
from avalanche_dgp.errors import IncompatibleError, OptionError
from avalanche_dgp.integration.adapter import ModelCall
from avalanche_dgp.integration.fitting import fit_teacher
from avalanche_dgp.integration.repairs import der
from avalanche_dgp.methods import adns
from avalanche_dgp.methods.muc_mas import disagreement
from avalanche_dgp.metrics import measure_robustness
from tests import oracles
from tests.support import (
    assert_keeps,
    benchmark_of,
    exact_dgp,
    mlp,
    parameters_of,
    random_tasks,
    relative,
    strategy_of,
    weights,
)

TASKS = random_tasks(sizes=(8, 8, 8), dtype=torch.float64)


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


def trained(plugin, tasks=TASKS, network=mlp, **options):
    torch.manual_seed(0)
    strategy = strategy_of(network().double(), [plugin], **options)
    for index, experience in enumerate(benchmark_of(tasks).train_stream):
        torch.manual_seed(index)
        strategy.train(experience)
    return strategy


def last_step(plugin, tasks, **options):
    """For a linear model: the one step of the last task, and the gradient that it came from."""
    model = nn.Linear(tasks[0][0].shape[1], 3, bias=False).double()
    strategy = strategy_of(model, [plugin], train_epochs=1, train_mb_size=1000, **options)
    *earlier, last = benchmark_of(tasks).train_stream
    strategy.train(earlier)
    before = model.weight.detach().clone()
    (gradient,) = torch.autograd.grad(
        F.cross_entropy(model(tasks[-1][0]), tasks[-1][1]), model.weight
    )
    strategy.optimizer.state.clear()
    strategy.train(last)
    return (model.weight.detach() - before).numpy(), gradient.numpy()


def with_spectrum(energies, axes=None):
    """A task whose second moment has these eigenvalues along the axes."""
    x = torch.diag(torch.tensor(energies).double().sqrt())
    return x if axes is None else x @ axes, torch.arange(len(energies)) % 3


def test_owm_equals_its_recursion():
    step, gradient = last_step(dgp.OWMPlugin(alpha=0.7), TASKS)
    projector = oracles.owm_recursion(torch.cat([TASKS[0][0], TASKS[1][0]]), 0.7)
    np.testing.assert_allclose(step, -0.2 * gradient @ projector, atol=1e-10)


def test_sgp_scales_by_singular_values_and_adds_up_to_one():
    tasks = [
        with_spectrum([16, 4, 1, 0]),
        with_spectrum([0, 0, 0.01, 4]),
        *random_tasks((4,), (5,), dtype=torch.float64),
    ]
    step, gradient = last_step(dgp.SGPPlugin(scale=2, threshold=1), tasks)
    first, second = np.array([4, 2, 1, 0]), np.array([0, 0, 0.1, 2])
    strength = np.minimum(1, sum(3 * s / (2 * s + s.max()) for s in (first, second)))
    assert 0 < strength[2] < strength[1] < 1
    np.testing.assert_allclose(step, -0.2 * gradient * (1 - strength), atol=1e-10)


def test_adam_nscl_projects_adams_step_onto_the_normalised_null_space():
    axes = torch.linalg.qr(torch.randn(5, 5).double()).Q
    tasks = [with_spectrum([50, 10, 1, 2, 0.5], axes), with_spectrum([50, 10, 8, 0, 0.5], axes)]
    tasks += random_tasks((5,), (6,), dtype=torch.float64)
    step, gradient = last_step(dgp.AdamNSCLPlugin(eigenvalue_ratio=10), tasks, optimizer=adam)
    projector = oracles.span(axes[2:].T)  # the summed eigenvalues are 100, 20, 9, 2 and 1
    adams_step = -0.01 * gradient / (np.abs(gradient) + 1e-8)
    np.testing.assert_allclose(step, adams_step @ projector / np.linalg.norm(projector), atol=1e-9)


@pytest.mark.parametrize("kind", [dgp.AdamNSCLPlugin, dgp.AdNSPlugin])
def test_the_authors_covariance_is_of_each_batchs_mean_input(kind):
    tasks = random_tasks((2, 4, 4), sizes=(6,), dtype=torch.float64)

    def covariance(mean_of):
        network = lambda: nn.Sequential(nn.Conv2d(2, 3, 3, bias=False), mlp(12))  # noqa: E731
        trained(plugin := kind(mean_of=mean_of), tasks, network)
        basis, energy = (plugin.state.memories["0"][f"spectrum.{k}"] for k in ("basis", "energy"))
        return basis * energy @ basis.T

    for mean_of, images in [(6, tasks[0][0].mean(0, keepdim=True)), (1, tasks[0][0])]:
        patches = F.unfold(images, 3).mT.flatten(0, 1)
        torch.testing.assert_close(covariance(mean_of), patches.T @ patches)


def test_trgp_picks_its_regions_from_as_many_samples_as_it_is_told():
    def largest_batch(size):
        sizes = []

        def network():
            (model := mlp()).register_forward_pre_hook(lambda _, x: sizes.append(len(x[0])))
            return model

        tasks = random_tasks(sizes=(6, 30), dtype=torch.float64)
        trained(dgp.TRGPPlugin(trust_samples=size, n_samples=4), tasks, network, train_epochs=1)
        return max(sizes)

    assert [largest_batch(size) for size in (2, 20)] == [6, 20]


def test_adns_merges_the_null_spaces_at_a_falling_ratio():
    tasks = [
        (x * 0.7 ** torch.arange(24), y)
        for x, y in random_tasks(sizes=(40, 40, 6), dtype=torch.float64)
    ]
    plugin = dgp.AdNSPlugin(
        eigenvalue_ratio=900, final_ratio=100, n_tasks=3, distillation_weight=0, normalize=False
    )
    step, gradient = last_step(plugin, tasks)
    allowed = []
    for count, ratio in [(1, 900), (2, 500)]:
        rows = torch.cat([x for x, _ in tasks[:count]]).numpy()
        values, vectors = np.linalg.eigh(rows.T @ rows)
        allowed.append(vectors[:, values <= ratio * max(values[0], 2**-23 * values[-1])])
    both = np.hstack(allowed)
    merged = np.linalg.svd(both)[0][:, : round(0.9 * both.shape[1] / 2)]
    np.testing.assert_allclose(step, -0.2 * gradient @ oracles.span(merged), atol=1e-7)


def test_adns_distils_from_a_head_that_was_fitted_alone(monkeypatch):
    checked, teachers = [], []
    monkeypatch.setattr(
        adns, "fit_teacher", lambda *a, **k: teachers.append(fit_teacher(*a, **k)) or teachers[-1]
    )

    class Check(SupervisedPlugin):
        def before_backward(self, strategy, **kwargs):
            if teachers and not checked:
                teacher = teachers[-1]
                assert torch.equal(teacher[3].weight, strategy.model[3].weight)
                assert not torch.equal(teacher[5].weight, strategy.model[5].weight)
                target = (teacher(strategy.mb_x) / 2).softmax(1)
                pull = -(target * (strategy.mb_output / 2).log_softmax(1)).sum(1).mean()
                expected = F.cross_entropy(strategy.mb_output, strategy.mb_y) + 0.5 * pull
                checked.append((strategy.loss.item(), expected.item()))

    plugin = dgp.AdNSPlugin()
    strategy_of(mlp().double(), [plugin, Check()]).train(benchmark_of(TASKS).train_stream)
    assert checked[0][0] == pytest.approx(checked[0][1], rel=1e-5)


def test_factored_ogd_equals_dense_ogd():
    tasks = random_tasks((1, 4, 4), (5, 5, 6), dtype=torch.float64)
    layers = nn.Conv2d(1, 3, 2), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(27, 9)
    model = nn.Sequential(*layers, nn.ReLU(inplace=True), nn.Linear(9, 3, bias=False)).double()
    plugin, stored, parameters = dgp.OGDPlugin(), [], list(model.parameters())
    strategy = strategy_of(model, [plugin], train_epochs=1)
    stream = benchmark_of(tasks).train_stream
    for index in range(2):
        strategy.train(stream[index])
        stored.append(oracles.true_logit_gradients(model, parameters, *tasks[index]))
    assert {key: tuple(t.shape) for key, t in plugin.state.memories["3"].items()} == {
        "delta": (10, 9),
        "rows": (10, 28),
    }
    loss, before = F.cross_entropy(model(tasks[2][0]), tasks[2][1]), weights(model)
    gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, parameters)]).numpy()
    strategy.train(stream[2])
    expected = gradient - oracles.span(oracles.row_space(torch.cat(stored))) @ gradient
    assert np.linalg.norm(expected) < 0.9 * np.linalg.norm(gradient)
    np.testing.assert_allclose(weights(model) - before, -0.2 * expected, atol=1e-9)


def test_trgp_with_identity_scales_equals_gpm():
    class HoldScales(SupervisedPlugin):
        def before_update(self, strategy, **kwargs):
            for region in strategy.model.regions:
                region.offset.grad = None

    gpm = trained(dgp.GPMPlugin(threshold=0.95))
    torch.manual_seed(0)
    held = strategy_of(mlp().double(), [HoldScales(), dgp.TRGPPlugin(threshold=0.95)])
    for index, experience in enumerate(benchmark_of(TASKS).train_stream):
        torch.manual_seed(index)
        held.train(experience)
    assert len(held.model.regions) > 0
    torch.testing.assert_close(parameters_of(held.model), parameters_of(gpm.model))
    free = trained(dgp.TRGPPlugin(threshold=0.95))
    assert relative(free.model(TASKS[2][0], 2), gpm.model(TASKS[2][0])) > 1e-2


def test_trgp_picks_related_tasks_and_attacks_meet_its_scaled_weights():
    x, y = torch.rand(12, 8).double() * 0.4 + 0.3, torch.arange(12) % 3
    left, right = x * (torch.arange(8) < 4), x * (torch.arange(8) >= 4)
    tasks = [(left, y), (right, y), (left, (y + 1) % 3)]
    strategy = trained(
        dgp.TRGPPlugin(threshold=1), tasks, lambda: nn.Linear(8, 3, bias=False), train_epochs=30
    )
    model = strategy.model
    assert model.regions_of(1) == []
    (region,) = model.regions_of(2)
    np.testing.assert_allclose(oracles.span(region.basis), np.diag([1] * 4 + [0] * 4), atol=1e-6)
    real = copy.deepcopy(model.model)
    real.weight.data += real.weight @ region.basis @ region.offset @ region.basis.T
    assert relative(real.weight, model.model.weight) > 0.01
    torch.testing.assert_close(model(left, 2), real(left))
    dataset, seen = benchmark_of(tasks).test_stream[2].dataset, []

    def spy(forward, x, y):
        seen.append(torch.allclose(FGSM(eps=0.1)(forward, x, y), FGSM(eps=0.1)(real, x, y)))
        torch.testing.assert_close(forward(x), real(x))
        return x

    measure_robustness(model, dataset, {"spy": spy})
    assert seen == [True]


def test_trgp_needs_distinct_task_labels():
    with pytest.raises(IncompatibleError, match="task label of its own"):
        strategy_of(mlp().double(), [dgp.TRGPPlugin()]).train(
            benchmark_of(TASKS, "zero").train_stream
        )


@pytest.mark.parametrize(
    "plugin",
    [
        lambda: dgp.TRGPPlugin(threshold=1),
        lambda: dgp.TRGPPlugin(exact_dgp()),
        lambda: dgp.SGPPlugin(exact_dgp(), scale=1e9),
        lambda: dgp.SpaceDecouplingPlugin(exact_dgp(), plasticity_threshold=1, plasticity_leak=0),
        lambda: dgp.AdamNSCLPlugin(eigenvalue_ratio=1, normalize=False),
        lambda: dgp.OWMPlugin(alpha=1e-8),
    ],
)
def test_methods_inherit_the_guarantee_under_adamw(plugin):
    optimizer = lambda model: torch.optim.AdamW(model.parameters(), 0.01)  # noqa: E731
    assert_keeps(mlp, random_tasks(sizes=(6, 6, 6)), plugin, optimizer=optimizer)


def test_frozen_moves_only_per_task_layers():
    model = dgp.per_task_first_layer(mlp().double())
    strategy, stream = strategy_of(model, [dgp.FrozenPlugin()]), benchmark_of(TASKS).train_stream
    strategy.train(stream[0])
    before = parameters_of(model)
    strategy.train(stream[1])
    assert all(torch.equal(parameters_of(model)[name], old) for name, old in before.items())
    assert not torch.equal(*(layer.weight for layer in model.model[1].copies))


BASES = {
    "gpm": lambda: dgp.GPMPlugin(threshold=0.97),
    "dgp": lambda: dgp.DGPPlugin(threshold=0.97, gradient_threshold=0.97),
    "trgp": lambda: dgp.TRGPPlugin(threshold=0.97),
    "adam-nscl": lambda: dgp.AdamNSCLPlugin(eigenvalue_ratio=1e4),
}


@pytest.mark.parametrize("base", BASES)
def test_neutral_space_decoupling_equals_its_base(base):
    def outputs(plugin):
        model = trained(plugin).model
        return torch.cat([ModelCall(model, task)(x) for task, (x, _) in enumerate(TASKS)])

    def result(**options):
        return outputs(dgp.SpaceDecouplingPlugin(BASES[base](), **options))

    expected = outputs(BASES[base]())
    active = {"plasticity_threshold": 0.5, "plasticity_leak": 0.5}
    neutral = {"plasticity_threshold": 1, "plasticity_leak": 0, "stability_threshold": 1}
    torch.testing.assert_close(result(**neutral, stability_leak=0), expected)
    off = {"separate_truncation": False, "separate_projection": False}
    torch.testing.assert_close(result(**active, **off), expected)
    for half in off:
        assert relative(result(**active, **{half: False}), expected) > 1e-4


def test_space_decoupling_recovers_a_planted_shared_subspace():
    axes = torch.linalg.qr(torch.randn(40, 40).double()).Q

    def task(index):
        basis = torch.cat([axes[:3], axes[3 + 4 * index : 7 + 4 * index]])
        x = torch.randn(200, 7).double() @ basis + 0.02 * torch.randn(200, 40).double()
        return x, torch.arange(200) % 3

    plugin = dgp.SpaceDecouplingPlugin(
        threshold=0.99, plasticity_threshold=1, stability_threshold=1
    )
    trained(
        plugin, [task(i) for i in range(4)], lambda: nn.Linear(40, 3, bias=False), train_mb_size=200
    )
    found = plugin.state.memories["weight"]["stability.basis"]
    np.testing.assert_allclose(oracles.span(found), oracles.span(axes[:3].T), atol=0.01)
    spaces = plugin.decoupled_spaces()["weight"]
    assert spaces["stability"] == (3, pytest.approx(4, abs=0.01))
    assert spaces["plasticity"] == (16, pytest.approx(1, abs=0.01))


def test_space_decoupling_truncates_and_leaks_each_space_by_its_own_settings():
    tasks = [with_spectrum([9, 8, 0.1, 0, 0]), with_spectrum([9, 0, 0, 8, 0])]
    tasks += random_tasks((5,), (6,), dtype=torch.float64)
    plugin = dgp.SpaceDecouplingPlugin(
        threshold=1, plasticity_threshold=0.9, stability_leak=0.1, plasticity_leak=0.4
    )
    step, gradient = last_step(plugin, tasks)
    np.testing.assert_allclose(step, -0.2 * gradient * [0.1, 0.4, 1, 0.4, 1], atol=1e-10)


def test_an_extension_names_what_it_builds_on():
    with pytest.raises(OptionError, match="builds on"):
        dgp.SpaceDecouplingPlugin(dgp.OGDPlugin())
    with pytest.raises(OptionError, match="base plugin itself"):
        dgp.SGPPlugin(dgp.DGPPlugin(), threshold=0.9)


def test_muc_mas_adds_the_side_heads_importance_to_mas():
    outside = torch.randn(40, 24).double()
    plugin = dgp.MUCMASPlugin(unlabeled=outside, side_steps=400, side_lr=0.05)
    strategy = trained(plugin, TASKS[:1], train_mb_size=8)
    model, (x, y) = strategy.model, TASKS[0]
    heads, features = plugin.side_heads, model[:5]
    assert all(torch.equal(head(features(x)).argmax(1), y) for head in heads)
    apart, together = (disagreement([head(features(z)) for head in heads]) for z in (outside, x))
    assert apart > 5 * together
    sizes = [head(features(x)).square().sum(1).mean() for head in heads]
    expected = sum(torch.autograd.grad(size, model[3].weight)[0].abs() for size in sizes) / 3
    torch.testing.assert_close(plugin.side_importance["3.weight"], expected)

    model[3].weight.data += 0.1
    strategy.loss = torch.ones(1).double()
    plugin.before_backward(strategy)
    penalty = 0.01 * (expected.sum() + plugin.importance["3.weight"].data.sum())
    assert strategy.loss.item() == pytest.approx(1 + penalty.item())
    without = trained(dgp.MUCMASPlugin(side_lambda=0, lambda_reg=0.1))
    torch.testing.assert_close(weights(without.model), weights(trained(stock.MASPlugin(0.1)).model))


def test_agem_keeps_its_constraint_on_per_task_models_only_with_dense_gradients():
    class Check(SupervisedPlugin):
        worst = 0.0

        def before_update(self, strategy, **kwargs):
            if agem.buffers:
                parts = [
                    torch.zeros_like(p) if p.grad is None else p.grad
                    for p in strategy.model.parameters()
                ]
                gradient = torch.cat([part.flatten() for part in parts])
                self.worst = min(
                    self.worst, float(F.cosine_similarity(gradient, agem.reference_gradients, 0))
                )

    x, y = random_tasks()[0]
    worst = []
    for extra in ([], [dgp.DenseGradientsPlugin()], [dgp.IGRPlugin(weight=0)]):
        agem, check = stock.AGEMPlugin(6, 6), Check()
        strategy = strategy_of(dgp.per_task_first_layer(mlp()), [agem, *extra, check])
        strategy.train(benchmark_of([(x, y), (x, (y + 1) % 3)]).train_stream)
        worst.append(check.worst)
    assert worst[0] < -0.01
    assert min(worst[1:]) > -1e-5


def test_avalanches_si_does_nothing_on_a_cpu_until_it_is_repaired():
    def result(*plugins):
        torch.manual_seed(0)
        strategy = strategy_of(mlp(), plugins)
        strategy.train(benchmark_of(random_tasks()).train_stream)
        return weights(strategy.model)

    assert torch.equal(result(stock.SynapticIntelligencePlugin(1000)), result())
    repaired = result(dgp.RepairedSIPlugin(1000))
    assert relative(repaired, result()) > 1e-3
    beside_ours = result(stock.SynapticIntelligencePlugin(1000), dgp.IGRPlugin(weight=0))
    torch.testing.assert_close(beside_ours, repaired)


def test_der_is_repaired_beside_a_plugin_of_ours():
    def result(kind, *plugins):
        torch.manual_seed(0)
        model = dgp.per_task_first_layer(mlp())
        strategy = strategy_of(model, plugins, kind=kind, mem_size=6, batch_size_mem=3)
        strategy.train(benchmark_of(random_tasks()).train_stream)
        return weights(model)

    with pytest.raises(IncompatibleError, match="needs task labels"):
        result(DER)
    torch.testing.assert_close(result(DER, dgp.IGRPlugin(weight=0)), result(der.DER))


@pytest.mark.parametrize("n_samples", [2, 40], ids=["by inputs", "by weights"])
@pytest.mark.parametrize("bias", [True, False])
def test_trgp_gives_the_outputs_and_gradients_of_its_scaled_weights(bias, n_samples):
    plugin = dgp.TRGPPlugin(trust_threshold=0)
    model = trained(plugin, network=lambda: mlp(bias=bias)).model
    x = z = torch.rand(n_samples, 24).double()
    for index in (1, 3, 5):
        layer = model.model[index]
        matrix = torch.cat([layer.weight, *([layer.bias[:, None]] if bias else [])], dim=1)
        regions = [r for r in model.regions_of(2) if r.parameter_names[0] == f"{index}.weight"]
        assert len(regions) == 2
        matrix = matrix + sum(matrix @ r.basis @ r.offset @ r.basis.T for r in regions)
        z = F.pad(z if index == 1 else z.tanh(), (0, int(bias)), value=1) @ matrix.T
    free = [p for p in model.parameters() if p.requires_grad]
    found, expected = ((out, torch.autograd.grad(out.sum(), free)) for out in (model(x, 2), z))
    torch.testing.assert_close(found, expected)
    assert relative(model.model(x), z) > 1e-3
