"""Routing, rehearsal from moments and FLAIR."""

import copy

import pytest
import torch
import torch.nn.functional as F
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training.plugins import EarlyStoppingPlugin, ReplayPlugin
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_dgp import (
    AdversarialTrainingPlugin,
    DGPPlugin,
    FLAIRPlugin,
    FrozenPlugin,
    GPMPlugin,
    MomentReplayPlugin,
    PerTask,
    ProjectionWarning,
    SoftDGPPlugin,
    TaskRouter,
    TaskRouterPlugin,
    per_task_first_layer,
)
from avalanche_dgp.attacks import FGSM, PGD, Patch, Spatial
from avalanche_dgp.attacks.base import ball
from avalanche_dgp.benchmarks import load_digits, permuted_benchmark, split_benchmark
from avalanche_dgp.core.mixture import Mixture, draw
from avalanche_dgp.errors import IncompatibleError
from avalanche_dgp.metrics import measure_robustness
from avalanche_dgp.models import MLP
from avalanche_dgp.models.per_task import with_growing_head
from tests.support import (
    ROOT,
    benchmark_of,
    mlp,
    plugin_with,
    random_tasks,
    strategy_of,
    warnings_of,
)


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


def mean_accuracy(model, plugins, benchmark, attacks=(), epochs=5):
    strategy = strategy_of(model, plugins, adam, train_mb_size=64, train_epochs=epochs)
    for experience in benchmark.train_stream:
        strategy.train(experience)
    rows = [measure_robustness(model, e.dataset, attacks) for e in benchmark.test_stream]
    return {name: sum(row[name].accuracy for row in rows) / len(rows) for name in rows[0]}


def router_of(means, routes):
    experts = PerTask(nn.Linear(means.shape[1], 2))
    router = TaskRouter(experts)
    for route, own in enumerate(means.chunk(routes)):
        experts.add_task(route)
        router.add_route(own)
    return router.eval()


def grid(x, eps, points=41):
    offsets = torch.cartesian_prod(*[torch.linspace(-eps, eps, points)] * x.shape[1])
    return (x[:, None] + offsets).clamp(0, 1)


def test_a_router_that_is_easy_to_fool_scores_what_brute_force_finds():
    """Each route answers with its own number, so a gradient leads nowhere."""
    router = router_of(torch.tensor([[0.3, 0.4], [0.7, 0.6]]), 2)
    for route, expert in enumerate(router.model.copies):
        expert.weight.data, expert.bias.data = 0.01 * torch.eye(2), torch.eye(2)[route]
    x = torch.rand(300, 2, generator=torch.Generator().manual_seed(0))
    y = router(x).argmax(1)
    everywhere = router(grid(x, 0.15).flatten(0, 1)).argmax(1).view(300, -1)
    exact = int(everywhere.eq(y[:, None]).all(1).sum())
    counts = measure_robustness(router, TensorDataset(x, y), [PGD(eps=0.15)])
    assert counts["pgd"].correct == counts["pgd-route-certified"].correct == exact < 200
    assert measure_robustness(router.model, TensorDataset(x, y, y), [PGD(eps=0.15)])["pgd"] == (
        300,
        300,
    )
    for model, attack in [(nn.Sequential(router), PGD(eps=0.1)), (router, lambda f, x, y: x)]:
        with pytest.raises(IncompatibleError, match="route"):
            measure_robustness(model, TensorDataset(x, y), [attack])


@given(st.integers(0, 10**6), st.floats(0.01, 0.5), st.sampled_from(["linf", "l2", "l1"]))
def test_no_route_that_a_search_can_reach_is_ruled_out(seed, eps, norm):
    source = torch.Generator().manual_seed(seed)
    router, x = router_of(torch.rand(8, 2, generator=source), 4), torch.rand(9, 2, generator=source)
    reach = router.reachable(*ball(PGD(eps=eps, norm=norm), x), norm)
    for own, centre, points in zip(reach, x, grid(x, eps, 15), strict=True):
        inside = points[(points - centre).norm(p=float(norm[1:]), dim=1) <= eps + 1e-7]
        assert own[router.route(inside).unique()].all()
    assert (router.reachable(x, x, norm).sum(1) == 1).all()


def test_the_l1_certificate_is_tight_and_other_threats_are_refused():
    router, x = router_of(torch.tensor([[0.2, 0.3], [0.8, 0.5]]), 2), torch.tensor([[0.3, 0.4]])
    # The boundary is 0.2 away along the first axis, which is the cheapest way there.
    reach = [router.reachable(*ball(PGD(eps=e, norm="l1"), x), "l1").sum() for e in (0.19, 0.21)]
    assert reach == [1, 2]
    for attack in (Patch(size=1), Spatial(degrees=5, pixels=1)):
        with pytest.raises(IncompatibleError, match=f"threat '{attack.threat}'.*routes"):
            measure_robustness(router, TensorDataset(x, torch.tensor([0])), [attack])


def test_routing_keeps_robustness_on_permuted_digits():
    benchmark, attacks = permuted_benchmark(load_digits(), 3, scenario="domain"), [PGD(eps=0.05)]
    model = mlp(64, 64, 10, activation=nn.ReLU)
    shared = mean_accuracy(copy.deepcopy(model), [], benchmark, attacks)
    router = TaskRouter(per_task_first_layer(model, init="fresh"))
    routed = mean_accuracy(router, [TaskRouterPlugin(), FrozenPlugin()], benchmark, attacks)
    assert routed["pgd"] > max(0.65, shared["pgd"] + 0.15)
    assert routed["pgd-route-certified"] > 0.9


def test_no_certified_route_flips_in_half_precision():
    router = router_of(0.5 + 0.02 * torch.randn(6, 3072), 6).bfloat16()
    x, eps = (0.5 + 0.2 * torch.randn(300, 3072)).clamp(0, 1).bfloat16(), 1 / 1024
    reach = router.reachable(*ball(PGD(eps=eps), x), "linf")
    assert (reach.sum(1) == 1).sum() > 50
    for mean in router.means.float():
        towards = (mean - router.means[router.route(x)]).sign()
        moved = (x + eps * towards).clamp(0, 1).bfloat16()
        assert reach.gather(1, router.route(moved)[:, None]).all()


def routed_digits(*plugins, **options):
    torch.manual_seed(0)
    benchmark = permuted_benchmark(load_digits(), 3, scenario="domain", validation=0.1)
    router = TaskRouter(per_task_first_layer(mlp(64, 64, 10, activation=nn.ReLU), init="fresh"))
    plugins = [TaskRouterPlugin(), FrozenPlugin(), *plugins]
    strategy = strategy_of(router, plugins, adam, train_mb_size=64, train_epochs=6, **options)
    return strategy, benchmark


def on_each_task(model, benchmark):
    return [
        measure_robustness(model, e.dataset, [])["clean"].accuracy for e in benchmark.test_stream
    ]


@pytest.mark.filterwarnings("ignore:Metric Top1")
def test_early_stopping_validates_the_route_that_is_being_trained():
    strategy, benchmark = routed_digits(
        EarlyStoppingPlugin(2, "valid_stream"), eval_every=1, metrics=accuracy_metrics(stream=True)
    )
    for experience, held_out in zip(benchmark.train_stream, benchmark.valid_stream, strict=True):
        strategy.train(experience, eval_streams=[held_out])
    assert min(on_each_task(strategy.model, benchmark)) > 0.9


def test_a_copy_routes_by_itself_and_an_interrupted_task_leaves_no_route():
    def copy_or_stop(strategy):
        copies.append(copy.deepcopy(strategy.model))
        if len(copies) == 8:
            raise KeyboardInterrupt

    copies, (strategy, benchmark) = (
        [],
        routed_digits(plugin_with(after_training_epoch=copy_or_stop)),
    )
    with pytest.raises(KeyboardInterrupt):
        strategy.train(benchmark.train_stream)
    strategy.train(benchmark.train_stream[1:])
    assert strategy.model.n_routes == 3
    assert on_each_task(copies[-1], benchmark) == on_each_task(strategy.model, benchmark)
    assert min(on_each_task(copies[-1], benchmark)) > 0.9


def test_draws_have_the_moments_of_the_samples():
    x = torch.randn(4000, 2) @ torch.randn(2, 6) + torch.arange(6)
    drawn, labels, _ = draw([Mixture.fit(x, 7, 0, rank=2, clusters=1)], 20_000, torch.Generator())
    assert torch.allclose(drawn.mean(0), x.mean(0), atol=0.1)
    assert (drawn.T.cov() - x.T.cov()).norm() < 0.05 * x.T.cov().norm()
    assert set(labels.tolist()) == {7}


@pytest.fixture(scope="module")
def split():
    return split_benchmark(load_digits(), 3, classes_per_task=3, scenario="class")


def growing():
    torch.manual_seed(0)
    return with_growing_head(MLP(input_shape=(1, 8, 8), hidden=(64, 64), first_layer="shared"))


@pytest.mark.parametrize(("layer", "least"), [(None, 0.88), ("body.fc2", 0.65)])
def test_rehearsal_from_moments_keeps_old_classes(split, layer, least):
    plugin = MomentReplayPlugin(rank=8, layer=layer)
    assert mean_accuracy(growing(), [plugin], split)["clean"] > least
    assert mean_accuracy(growing(), [], split)["clean"] < 0.45
    assert plugin.state_dict()["mixture"]["counts"].min() >= 20


@pytest.mark.parametrize("order", [1, -1])
def test_adversarial_training_attacks_the_draws_too(order):
    seen = []

    def marking(forward, x, y):
        return x + 10

    plugins = [MomentReplayPlugin(rank=2), AdversarialTrainingPlugin(marking)][::order]
    spy = plugin_with(after_forward=lambda s: seen.append((len(s.mb_x), s.mb_x.min() >= 10)))
    tasks = random_tasks(sizes=(60, 60))
    strategy_of(mlp(), [*plugins, spy], train_epochs=1).train(
        benchmark_of(tasks, "zero").train_stream
    )
    assert seen[-1] == (12, True)


def test_version_1_of_the_moments_opens():
    plugin = MomentReplayPlugin(rank=2)
    plugin.load_state_dict(torch.load(ROOT / "tests/samples/moment-replay-v1.pt"))
    assert {int(label) for _, label, _ in plugin.stand_ins()} == {0, 1, 2}


@pytest.mark.parametrize("kind", [DGPPlugin, GPMPlugin, SoftDGPPlugin])
def test_projection_beside_replay_costs_little_or_names_the_remedy(split, kind):
    alone = mean_accuracy(growing(), [ReplayPlugin(200)], split)["clean"]
    with warnings_of(ProjectionWarning) as messages:
        beside = mean_accuracy(growing(), [ReplayPlugin(200), kind()], split)["clean"]
    assert alone > 0.8
    assert beside > 0.55  # a third if new classes are not learnt
    assert beside > alone - 0.02 or any("rehears" in text for text in messages)


def test_flairs_loss_is_its_formula():
    tasks, model, losses = random_tasks(classes=((0, 1), (2, 3, 4))), mlp(outputs=5), []
    plugins = [AdversarialTrainingPlugin(FGSM(eps=0.1)), FLAIRPlugin(alpha=2, beta=30)]
    spy = plugin_with(
        before_backward=lambda s: losses.append((float(s.loss), copy.deepcopy(model)))
    )
    strategy = strategy_of(model, [*plugins, spy], train_mb_size=12, train_epochs=2)
    strategy.train(benchmark_of(tasks, "zero").train_stream)
    (_, old), (loss, new), (x, y) = *losses[-2:], tasks[1]
    attacked, bce = FGSM(eps=0.1)(new, x, y), F.binary_cross_entropy
    ours, theirs = ((f(attacked) - f(x))[:, :2].softmax(1) for f in (new, old))
    p = new(attacked).sigmoid()
    expected = 0.6 * bce(p[:, 2:], F.one_hot(y - 2).float())
    expected += 0.8 * bce(p[:, :2], old(attacked).sigmoid()[:, :2].detach())
    expected += 30 * (theirs * (theirs / ours).log()).sum(1).mean()
    assert loss == pytest.approx(float(expected), abs=1e-5)


@pytest.mark.parametrize("count", [1, 300])
def test_draws_from_parts_are_those_from_the_parts_joined(count):
    parts = [
        Mixture.fit(i + torch.rand(50 * i, 2, 3), i, -i, rank=2, clusters=3) for i in (1, 3, 2)
    ]
    ours, joined = (
        draw(each, count, torch.Generator().manual_seed(0))
        for each in (parts, [Mixture.joined(parts)])
    )
    torch.testing.assert_close(ours, joined, rtol=0, atol=0)
    assert ours[0].floor().eq(ours[1][:, None, None]).all()
