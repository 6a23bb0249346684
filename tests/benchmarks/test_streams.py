import numpy as np
import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import ReplayPlugin
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from avalanche_dgp.benchmarks import (
    FastLoaderPlugin,
    ImageData,
    Images,
    permuted_benchmark,
    rotated_benchmark,
    split_benchmark,
)
from avalanche_dgp.benchmarks.loader import TensorLoader
from avalanche_dgp.benchmarks.streams import rotation_angle
from avalanche_dgp.errors import OptionError
from avalanche_dgp.integration.batches import TensorView
from tests.support import mlp, strategy_of

BUILDERS = [permuted_benchmark, rotated_benchmark, split_benchmark]


def data(channels=1, side=4):
    source = torch.Generator().manual_seed(0)

    def part(n):
        x = torch.randint(1, 256, (n, channels, side, side), generator=source, dtype=torch.uint8)
        return Images(x, torch.arange(n) % 6)

    return ImageData(part(60), part(12), list("abcdef"))


def inputs(experience):
    return torch.stack([experience.dataset[i][0] for i in range(len(experience.dataset))])


def test_a_permutation_is_one_per_task_for_all_channels_and_both_streams():
    numbered = torch.arange(32, dtype=torch.uint8).view(1, 2, 4, 4).repeat(6, 1, 1, 1)
    part = Images(numbered, torch.arange(6))
    benchmark, orders = permuted_benchmark(ImageData(part, part, list("abcdef")), 3), set()
    for train, test in zip(benchmark.train_stream, benchmark.test_stream, strict=True):
        first, second = (inputs(train)[0] * 255).round().flatten(1)
        assert sorted(first.tolist()) == list(range(16))
        assert torch.equal(second, first + 16)
        assert torch.equal(inputs(train), inputs(test))
        orders.add(tuple(first.tolist()))
    assert len(orders) == 3


def test_rotations_match_pillow():
    source = data(side=28)
    for task, experience in enumerate(rotated_benchmark(source, 4, seed=3).test_stream):
        turned = Image.fromarray(source.test.x[0, 0].numpy()).rotate(rotation_angle(3, task))
        found = (inputs(experience)[0, 0] * 255).round().numpy()
        assert (found == np.asarray(turned)).mean() > 0.99  # ties may round either way
        assert (found == source.test.x[0, 0].numpy()).mean() < 0.5


def test_split_tasks_have_disjoint_classes_labelled_from_zero():
    source, seen = data(), []
    for experience in split_benchmark(source, 3).train_stream:
        for x, y, task in experience.dataset:
            (index,) = (source.train.x / 255 == x).flatten(1).all(1).nonzero()[0]
            assert experience.original_classes[y] == source.train.y[index]
            assert task == experience.current_experience
        seen += experience.original_classes
    assert sorted(seen) == list(range(6))
    with pytest.raises(OptionError, match="classes_per_task"):
        split_benchmark(source, 4)


@pytest.mark.parametrize("build", BUILDERS)
def test_a_shorter_stream_is_the_start_of_the_longer_one(build):
    options = {"classes_per_task": 2} if build is split_benchmark else {}
    short, long, other = (build(data(), n, seed=s, **options) for n, s in [(2, 0), (3, 0), (2, 1)])
    assert torch.equal(inputs(short.train_stream[1]), inputs(long.train_stream[1]))
    assert not torch.equal(inputs(short.train_stream[1]), inputs(other.train_stream[1]))


def test_validation_data_is_taken_from_training_data_and_never_trained_on():
    whole, split = (permuted_benchmark(data(), 1, validation=share) for share in (0, 0.2))
    everything, train, valid = (
        {tuple(x.flatten().tolist()) for x in inputs(stream[0])}
        for stream in (whole.train_stream, split.train_stream, split.valid_stream)
    )
    assert (len(train), len(valid)) == (48, 12)
    assert train | valid == everything


@given(st.sampled_from(BUILDERS), st.lists(st.integers(0, 19), min_size=1), st.integers(1, 7))
def test_fast_batches_equal_avalanches_samples(build, subset, batch_size):
    dataset = build(data(channels=3), 2).train_stream[1].dataset.subset(range(5, 25)).subset(subset)
    loader = TensorLoader(
        TensorView.of(dataset), len(subset), batch_size, shuffle=False, drop_last=False
    )
    plain = torch.utils.data.DataLoader(dataset, batch_size)
    assert len(loader) == len(plain)
    torch.testing.assert_close(list(loader), list(plain), rtol=0, atol=0)


class Batches(SupervisedPlugin):
    def before_training_epoch(self, strategy, **kwargs):
        self.x, self.tasks, self.loader = [], set(), strategy.dataloader

    def before_forward(self, strategy, **kwargs):
        self.x.append(strategy.mb_x)
        self.tasks |= set(strategy.mb_task_id.tolist())


def last_epoch(plugins, **options):
    seen = Batches()
    benchmark = permuted_benchmark(data(), 2, **options)
    strategy_of(mlp(16, outputs=6), [*plugins, seen], train_epochs=1).train(benchmark.train_stream)
    return seen, inputs(benchmark.train_stream[1])


def test_the_fast_loader_shuffles_and_visits_each_sample_once():
    seen, expected = last_epoch([FastLoaderPlugin()])
    assert isinstance(seen.loader, TensorLoader)
    assert torch.equal(torch.cat(seen.x).unique(dim=0), expected.unique(dim=0))
    assert len(torch.cat(seen.x)) == len(expected)
    assert not torch.equal(torch.cat(seen.x), expected)


@pytest.mark.parametrize("order", [1, -1])
def test_replay_still_works_in_either_order(order):
    assert last_epoch([FastLoaderPlugin(), ReplayPlugin(10)][::order])[0].tasks == {0, 1}


def test_augmentation_still_works():
    seen, _ = last_epoch([FastLoaderPlugin()], train_transform=torch.zeros_like)
    assert not torch.cat(seen.x).any()
