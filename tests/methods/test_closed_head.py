"""The head in closed form."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
from avalanche.models import IncrementalClassifier
from avalanche.training import Naive
from avalanche.training.plugins import LwFPlugin, ReplayPlugin
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import MultivariateNormal

from avalanche_dgp import (
    AdversarialTrainingPlugin,
    ClosedFormHeadPlugin,
    FrozenPlugin,
    SoftDGPPlugin,
    load_checkpoint,
    load_model,
    per_task_first_layer,
    save_checkpoint,
    save_model,
)
from avalanche_dgp.benchmarks import load_digits, split_benchmark
from avalanche_dgp.core.discriminant import ClassMoments
from avalanche_dgp.errors import DataError, IncompatibleError, StateError
from avalanche_dgp.metrics import audit, measure_robustness
from tests.support import ROOT, benchmark_of, mlp, plugin_with, random_tasks, strategy_of

STREAM = split_benchmark(load_digits(), 5, scenario="class")
DIGITS = load_digits().test.x[:40]


def network():
    torch.manual_seed(0)
    return mlp(64, 48, 10, activation=nn.ReLU)


def growing():
    return nn.Sequential(*network()[:-1], IncrementalClassifier(48))


def adapted():
    config = peft.LoraConfig(r=4, target_modules=["1"])
    model = peft.inject_adapter_in_model(config, network())
    model[-1].requires_grad_()
    return model


def trained(model, plugins, count=5):
    adam = lambda model: torch.optim.Adam(model.parameters(), 0.003)  # noqa: E731
    strategy = strategy_of(model, plugins, adam, train_mb_size=32, train_epochs=2)
    for experience in list(STREAM.train_stream)[:count]:
        strategy.train(experience)
    return strategy


def accuracies(model):
    return [measure_robustness(model, e.dataset, [])["clean"].accuracy for e in STREAM.test_stream]


def clouds(seed, width=5, size=200):
    torch.manual_seed(seed)
    return {k: torch.randn(size, width) @ torch.randn(width, width) + k for k in (0, 1, 3)}


@given(st.integers(0, 999))
def test_scores_are_the_log_densities_of_shrunk_gaussians(seed):
    features, x = clouds(seed), torch.randn(7, 5)
    own = [rows.double().T.cov(correction=0) for rows in features.values()]
    shared = sum(own) / 3
    shared += 0.1 * shared.trace() / 5 * torch.eye(5)
    root, expected = torch.linalg.cholesky(shared), []
    for rows, covariance in zip(features.values(), own, strict=True):
        values, axes = torch.linalg.eigh(root.inverse() @ covariance @ root.inverse().T)
        excess = root @ (axes * 0.2 * (values - 1).clamp(min=0)) @ axes.T @ root.T
        gaussian = MultivariateNormal(rows.double().mean(0), shared + (excess + excess.T) / 2)
        expected.append(gaussian.log_prob(x.double()).float())
    expected = torch.stack(expected, 1)
    scores = ClassMoments.fit(features, 5, None).discriminant().scores(x, 4, -1000)
    assert scores[:, [0, 1, 3]].allclose(expected - expected.mean(1, keepdim=True), atol=0.02)
    assert scores[:, 2].eq(-1000).all()


@given(st.integers(0, 999))
def test_moments_follow_an_affine_drift(seed):
    features, probes = clouds(seed), torch.randn(2000, 5)
    slope, shift = torch.eye(5) + 0.3 * torch.randn(5, 5), torch.randn(5)
    old = ClassMoments.fit(features, 5, None)
    true = ClassMoments.fit({k: x @ slope + shift for k, x in features.items()}, 5, None)
    carried = old.carried(probes, probes @ slope + shift, torch.full([2000], -1))
    for name in ("means", "shared"):
        errors = [(getattr(each, name) - getattr(true, name)).norm() for each in (carried, old)]
        assert errors[0] < 0.25 * errors[1]


def test_no_sample_lies_in_the_span_of_the_stored_moments():
    features = {k: torch.randn(20, 200, generator=torch.Generator().manual_seed(k)) for k in (0, 1)}
    moments, rows = ClassMoments.fit(features, 32, None), features[0]
    values, axes = torch.linalg.eigh(moments.shared.double())
    leading = axes[:, values > values[0] * 1.001].T.float()
    span = torch.cat([moments.means, moments.factors.flatten(0, 1), leading])

    def share_outside(span):
        inside = rows @ torch.linalg.pinv(span, rtol=1e-5) @ span
        return ((rows - inside).norm(dim=1) / rows.norm(dim=1)).min()

    assert share_outside(span) > 0.3
    assert share_outside(torch.cat([span, rows - rows.mean(0)])) < 1e-3


@pytest.mark.parametrize(
    ("model", "others"),
    [
        (network, list),
        (growing, lambda: [SoftDGPPlugin()]),
        (network, lambda: [FrozenPlugin()]),
        (growing, lambda: [LwFPlugin()]),
        (network, lambda: [ReplayPlugin(100)]),
        (adapted, lambda: [SoftDGPPlugin(new_classes="alone")]),
        (adapted, lambda: [FrozenPlugin()]),
    ],
)
def test_it_keeps_old_classes_beside_any_method(model, others):
    with_it, without = (
        sum(accuracies(trained(model(), [*others(), *head]).model)) / 5
        for head in ([ClosedFormHeadPlugin()], [])
    )
    assert with_it > max(0.5, without + 0.15)


@pytest.mark.parametrize(("build", "rivals"), [(adapted, 4), (network, 2)])
def test_only_adapters_train_against_the_old_classes_too(build, rivals):
    steps = []
    strategy = trained(build(), [ClosedFormHeadPlugin()], 1)
    strategy.plugins.append(
        plugin_with(after_forward=lambda s: steps.append((s.mb_output, s.mb_y)))
    )
    strategy.train(STREAM.train_stream[1])
    logits, y = steps[0]
    assert (logits > -1000).sum(1).eq(rivals).all()
    assert ((logits.argmax(1) == y).float().mean() > 0.9) == (build is adapted)  # before any step


@pytest.mark.parametrize("head_first", [False, True])
def test_attacked_features_of_adapters_are_held_to_the_old_clean_ones(head_first):
    plugins = [SoftDGPPlugin(new_classes="alone"), ClosedFormHeadPlugin()]
    defence = AdversarialTrainingPlugin(lambda forward, x, y: 1 - x)
    strategy = trained(adapted(), [defence, *plugins[:: -1 if head_first else 1]], 1)
    old, experience, steps = copy.deepcopy(strategy.model[:-1]), STREAM.train_stream[1], []
    spread = old(torch.stack([sample[0] for sample in experience.dataset])).var(0).sum()

    @torch.no_grad()
    def compare(strategy):
        distance = (strategy.model[:-1](strategy.mb_x) - old(1 - strategy.mb_x)).square().sum(1)
        added = strategy.loss - F.cross_entropy(strategy.mb_output, strategy.mb_y)
        steps.append((added.item(), (6 * distance.mean() / spread).item()))

    strategy.plugins.append(plugin_with(before_backward=compare))
    strategy.train(experience)
    added, expected = zip(*steps, strict=True)
    assert added == pytest.approx(expected, rel=1e-3)
    assert min(expected) > 1
    assert not {"forward", "criterion"} & {*vars(strategy)}


def test_a_strategy_that_skips_forward_is_refused_by_the_hold():
    class Direct(Naive):
        def training_epoch(self, **kwargs):
            self.mbatch = next(iter(self.dataloader))
            self._unpack_minibatch()
            self.mb_output = self.model(self.mb_x)
            self.criterion()

    with pytest.raises(IncompatibleError, match=r"Direct does not call forward.*hold=0"):
        strategy_of(adapted(), [ClosedFormHeadPlugin()], kind=Direct).train(STREAM.train_stream[0])


def test_attacks_can_use_its_scores():
    model = trained(network(), [ClosedFormHeadPlugin()]).model
    report = audit(model, STREAM.test_stream[0].dataset, eps=0.1, n_samples=20, queries=100)
    assert report.passed, report


@pytest.mark.parametrize("build", [network, growing, adapted])
def test_a_checkpoint_and_a_model_file_hold_it(build, tmp_path):
    first = trained(build(), [ClosedFormHeadPlugin()], 2)
    save_checkpoint(first, tmp_path / "run.pt")
    first.train(STREAM.train_stream[2])
    second = trained(build(), [ClosedFormHeadPlugin()], 0)
    load_checkpoint(second, tmp_path / "run.pt")
    second.train(STREAM.train_stream[2])
    save_model(second, tmp_path / "model.pt")
    loaded, expected = load_model(tmp_path / "model.pt", build()), first.model.eval()(DIGITS)
    assert loaded(DIGITS).allclose(expected, atol=1e-4)
    assert torch.export.export(loaded, (DIGITS,)).module()(DIGITS).allclose(expected, atol=1e-4)
    assert copy.deepcopy(loaded).double()(DIGITS.double()).float().allclose(expected, atol=1e-3)


def test_an_interrupt_leaves_the_old_head():
    def interrupt(strategy):
        raise KeyboardInterrupt

    strategy = trained(network(), [ClosedFormHeadPlugin()], 2)
    before = strategy.model.eval()(DIGITS)
    strategy.plugins.append(plugin_with(before_backward=interrupt))
    with pytest.raises(KeyboardInterrupt):
        strategy.train(STREAM.train_stream[2])
    assert strategy.model.eval()(DIGITS).equal(before)


def test_a_write_after_its_turn_is_followed():
    late = plugin_with(after_training_exp=lambda s: s.model[3].bias.data.add_(1))
    assert (
        min(
            accuracies(
                trained(
                    network(), [FrozenPlugin(exclude="3.bias"), ClosedFormHeadPlugin(), late]
                ).model
            )
        )
        > 0.7
    )


def test_what_cannot_have_one_is_refused_by_name():
    with pytest.raises(IncompatibleError, match="without parts per task"):
        trained(per_task_first_layer(network()), [ClosedFormHeadPlugin()])
    with pytest.raises(DataError, match="distinct sample"):
        strategy_of(mlp(), [ClosedFormHeadPlugin()]).train(
            benchmark_of(random_tasks()).train_stream
        )
    with pytest.raises(StateError, match="same run"):
        trained(trained(network(), [ClosedFormHeadPlugin()], 1).model, [ClosedFormHeadPlugin()])


def test_a_stored_state_opens():
    plugin = ClosedFormHeadPlugin(rank=2)
    plugin.load_state_dict(torch.load(ROOT / "tests" / "samples" / "closed-head-v1.pt"))
    scores = plugin.moments.discriminant().scores(torch.tensor([[0.0] * 3, [9.0] * 3]), 2, 0)
    assert scores.argmax(1).tolist() == [0, 1]
