import math
from copy import deepcopy

import pytest
import torch
from torch import nn

from avalanche_dgp import OGDPlugin, per_task_first_layer
from avalanche_dgp.models import AlexNet, GPMAlexNet
from avalanche_dgp.models.cpu_layers import Dropout, Flatten, channels_last
from tests.support import benchmark_of, exact_dgp, random_tasks, relative, strategy_of, weights


def is_bernoulli(events, p):
    return abs(events.double().mean() - p) < 5 * math.sqrt(p * (1 - p) / events.numel())


@pytest.mark.parametrize("p", [0.02, 0.2, 0.5, 0.9])
def test_dropout_drops_each_unit_independently_and_keeps_the_mean(p):
    torch.manual_seed(0)
    output = Dropout(p)(torch.ones(100_000, 4))
    dropped = output == 0
    assert all(is_bernoulli(column, p) for column in dropped.T)
    assert is_bernoulli(dropped[:, 0] & dropped[:, 1], p**2)
    assert not is_bernoulli(dropped, p + 0.01)
    assert output[~dropped].unique().tolist() == [pytest.approx(1 / (1 - p), rel=1e-4)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("arrange", [torch.clone, channels_last, lambda x: x[:, ::2, 1:]])
def test_dropout_takes_any_layout_and_its_gradient_is_its_mask(arrange, dtype):
    x = arrange(torch.ones(3, 5, 7, 9, dtype=dtype)).requires_grad_()
    output = Dropout(0.5)(x)
    assert output.dtype == dtype
    assert output.unique().tolist() == [0, 2]
    assert torch.equal(torch.autograd.grad(output.sum(), x)[0], output)


def test_dropout_follows_the_seed_and_the_mode():
    def draw(seed):
        torch.manual_seed(seed)
        return Dropout()(x)

    x = torch.rand(99)
    assert torch.equal(draw(0), draw(0))
    assert not torch.equal(draw(0), draw(1))
    assert torch.equal(Dropout().eval()(x), x)
    assert torch.equal(Dropout(0)(x), x)
    assert not Dropout(1)(x).any()


@pytest.mark.parametrize("network", [AlexNet, GPMAlexNet])
def test_the_memory_order_changes_no_output_and_no_gradient(network):
    def output_and_gradients(model, *task):
        x = images.clone().requires_grad_()
        output = model(x, *task)
        return output, *torch.autograd.grad(output.square().sum(), [x, *model.parameters()])

    images = torch.rand(3, 3, 32, 32, dtype=torch.float64)
    model = network(first_layer="shared", multi_head=False).double().eval()
    plain = deepcopy(nn.Sequential(model.first, model.body, model.head))
    torch.testing.assert_close(output_and_gradients(model, 0), output_and_gradients(plain))
    assert not channels_last(images).is_contiguous()


@pytest.mark.parametrize("plugin", [exact_dgp, OGDPlugin])
def test_the_memory_order_changes_no_projected_step(plugin):
    def trained(arrange, plugins):
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 4, 3), nn.Flatten(), nn.Linear(16, 3)
        model = per_task_first_layer(nn.Sequential(*layers).double())
        model.register_forward_pre_hook(lambda _, inputs: (arrange(inputs[0]), *inputs[1:]))
        tasks = random_tasks((3, 6, 6), sizes=(3, 12), dtype=torch.float64)
        strategy_of(model, plugins).train(benchmark_of(tasks).train_stream)
        return weights(model)

    plain = trained(torch.clone, [plugin()])
    assert relative(trained(channels_last, [plugin()]), plain) < 1e-9
    assert relative(trained(channels_last, []), plain) > 1e-4


def test_flatten_keeps_the_values_and_hands_back_the_order_that_it_got():
    x, upstream = channels_last(torch.randn(2, 3, 4, 5)).requires_grad_(), torch.randn(2, 60)
    ours, torchs = (torch.autograd.grad(f(x), x, upstream)[0] for f in (Flatten(), nn.Flatten()))
    assert Flatten()(x).equal(x.flatten(1))
    assert ours.equal(torchs)
    assert ours.stride() == x.stride() != torchs.stride()
