import pytest
import torch
from avalanche.models import MTSimpleMLP
from torch import nn

from avalanche_dgp import PerTask, per_task_first_layer
from avalanche_dgp.errors import IncompatibleError, OptionError
from avalanche_dgp.models import (
    MLP,
    AlexNet,
    AuthorsAlexNet,
    FullResNet18,
    GPMAlexNet,
    PreActResNet18,
    ResNet18,
)
from tests.support import benchmark_of, mlp, random_tasks, relative, strategy_of


def shapes(model, kind):
    return [tuple(m.weight.shape) for m in model.modules() if isinstance(m, kind)]


@pytest.mark.parametrize("init", ["fresh", "copy"])
def test_each_task_gets_its_own_copy(init):
    layer = PerTask(nn.Conv2d(1, 2, 2), init=init).double()
    layer.add_task(4)
    layer.add_task(7)
    assert torch.equal(layer.layer_of(4).weight, layer.layer_of(7).weight) == (init == "copy")
    assert layer.layer_of(4).weight is not layer.layer_of(7).weight
    x, tasks = torch.rand(5, 1, 3, 3).double(), [7, 4, 4, 7, 4]
    expected = torch.stack([layer.layer_of(t)(sample) for t, sample in zip(tasks, x, strict=True)])
    torch.testing.assert_close(layer(x, torch.tensor(tasks)), expected)


def test_evaluating_an_unseen_task_adds_no_copy():
    benchmark, model = benchmark_of(random_tasks()), MLP(input_shape=(24,), n_classes=3)
    strategy = strategy_of(model)
    strategy.train(benchmark.train_stream[0])
    strategy.eval(benchmark.test_stream)
    assert model.first.tasks == [0]
    strategy.train(benchmark.train_stream[1])
    assert model.first.tasks == [0, 1]


def test_a_new_model_loads_a_trained_one():
    trained, new = per_task_first_layer(mlp()), per_task_first_layer(mlp())
    strategy_of(trained).train(benchmark_of(random_tasks()).train_stream)
    new.load_state_dict(trained.state_dict())
    x = torch.rand(3, 24)
    assert torch.equal(new(x, 1), trained(x, 1))
    assert not torch.equal(new(x, 0), new(x, 1))


def test_the_first_layer_of_a_multi_head_model():
    model = per_task_first_layer(MTSimpleMLP(input_size=24, hidden_size=16))
    strategy_of(model).train(benchmark_of(random_tasks()).train_stream)
    assert shapes(model, nn.Linear) == [(16, 24), (16, 24), (3, 16), (3, 16)]


def test_mistakes_are_named():
    with pytest.raises(OptionError, match="no module 'conv'"):
        per_task_first_layer(mlp(), "conv")
    with pytest.raises(IncompatibleError, match="needs task labels"):
        strategy_of(per_task_first_layer(mlp())).train(
            benchmark_of(random_tasks(), None).train_stream
        )


def test_the_networks_are_those_of_appendix_b2():
    assert shapes(MLP(), nn.Linear) == [(256, 784), (256, 256), (10, 256)]
    alexnet, resnet = AlexNet(), ResNet18()
    assert shapes(alexnet, nn.Conv2d) == [(32, 3, 4, 4), (64, 32, 3, 3), (128, 64, 2, 2)]
    assert shapes(alexnet, nn.Linear) == [(2048, 512), (2048, 2048), (10, 2048)]
    assert [m.p for m in alexnet.modules() if isinstance(m, nn.Dropout)] == [
        0.2,
        0.2,
        0.5,
        0.5,
        0.5,
    ]
    convolutions = [m for m in resnet.modules() if isinstance(m, nn.Conv2d)]
    assert [m.out_channels for m in convolutions] == [40] * 5 + [80] * 4 + [160] * 4 + [320] * 4
    assert [m.stride[0] for m in convolutions] == [2] + [2, 1, 1, 1] * 4
    assert {(m.kernel_size, m.padding, m.bias) for m in convolutions} == {((3, 3), (1, 1), None)}
    assert len(shapes(resnet, nn.BatchNorm2d)) == 17
    assert [shape[0] for shape in shapes(GPMAlexNet(), nn.Conv2d)] == [64, 128, 256]


@pytest.mark.parametrize("size", [32, 84])
@pytest.mark.parametrize("network", [AlexNet, GPMAlexNet, ResNet18, FullResNet18])
def test_networks_take_both_image_sizes(network, size):
    model = network(input_shape=(3, size, size), n_classes=7, mean=[0.5] * 3, std=[0.2] * 3)
    assert model(torch.rand(2, 3, size, size), 0).shape == (2, 7)


def test_the_running_statistics_of_gpms_alexnet_fit_its_test_time_input():
    def misfit(model):
        """Between the variance that the last BatchNorm saw in training, and sees in evaluation."""
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                layer.momentum = 1
        seen = []
        model.body.norm5.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].var(0)))
        with torch.no_grad():
            model.train()(x, 0)
            model.eval()(x, 0)
        return relative(seen[1], seen[0])

    torch.manual_seed(0)
    x = torch.rand(64, 3, 32, 32)
    with_early_dropout = GPMAlexNet()
    with_early_dropout.body.relu3 = nn.Sequential(nn.ReLU(), nn.Dropout(0.5))
    assert misfit(GPMAlexNet()) < 0.1
    assert misfit(with_early_dropout) > 0.3


def test_the_authors_networks():
    alexnet, x = AuthorsAlexNet().eval(), torch.rand(4, 3, 32, 32)
    rates = [module.p for module in alexnet.modules() if isinstance(module, nn.Dropout)]
    assert rates == [0.2, 0.2, 0.5, 0.5, 0.5]
    for model, depends in [(alexnet, True), (GPMAlexNet().eval(), False)]:
        assert (relative(model(x, 0)[:2], model(x[:2], 0)) > 1e-3) == depends
    # ResNet-18 for CIFAR-10 has 11,173,962, less 1,792 for the BatchNorms of three skips.
    assert sum(p.numel() for p in PreActResNet18().parameters()) == 11_172_170


def test_width_scales_every_layer_of_an_alexnet():
    def outputs(model):
        return [shape[0] for shape in shapes(model, nn.Conv2d | nn.Linear)]

    assert outputs(AuthorsAlexNet()) == [64, 128, 256, 2048, 2048, 10]
    assert outputs(AuthorsAlexNet(width=32)) == [32, 64, 128, 1024, 1024, 10]
    assert outputs(AlexNet(width=1)) == [1, 2, 4, 64, 64, 10]
    with pytest.raises(OptionError, match="width"):
        AlexNet(width=0)


@pytest.mark.parametrize(("width", "size"), [(1, 32), (3, 32), (4, 15), (7, 32)])
def test_a_narrow_preactivation_resnet_trains_with_skips_of_stride_two(width, size):
    torch.manual_seed(0)
    model, seen = PreActResNet18(width=width, multi_head=False), {}
    block = model.body.block3
    block.conv1.register_forward_pre_hook(lambda _, args: seen.update(x=args[0].detach()))
    block.skip.register_forward_hook(lambda _, args, output: seen.update(y=output))
    model.forward_single_task(torch.rand(7, 3, size, size), 0).square().sum().backward()
    x, weight = seen["x"].double(), block.skip.weight.double()
    assert relative(seen["y"].double(), torch.conv2d(x, weight, stride=2)) < 1e-5
    assert relative(seen["y"].double(), torch.conv2d(x.flip(3), weight, stride=2)) > 0.1
    assert block.skip.weight.grad.norm() > 0
