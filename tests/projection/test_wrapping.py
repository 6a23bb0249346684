"""A method that wraps another keeps what the user's subclass of that one adds."""

import pytest
import torch

import avalanche_dgp as dgp
from avalanche_dgp.core.subspace import Subspace
from tests.support import benchmark_of, mlp, random_tasks, strategy_of, weights

STREAM = benchmark_of(random_tasks(sizes=(6, 6, 6))).train_stream
WRAPPERS = {
    "sd": dgp.SpaceDecouplingPlugin,
    "sgp": dgp.SGPPlugin,
    "trgp": dgp.TRGPPlugin,
    "trgp+sd": lambda base: dgp.SpaceDecouplingPlugin(dgp.TRGPPlugin(base)),
}


class Particular(dgp.GPMPlugin):
    """Protects one direction of each layer, and takes notes."""

    def __init__(self):
        super().__init__()
        self.notes = []

    def remember(self, memory, seen):
        subspace = Subspace.read(super().remember(memory, seen), "pool")
        return subspace.select(torch.arange(1)).entries("pool")

    def after_training_epoch(self, strategy, **kwargs):
        self.notes.append("epoch")

    def after_training_exp(self, strategy, **kwargs):
        super().after_training_exp(strategy, **kwargs)
        self.notes.append(self.state.tasks_seen)


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_bases_memory_and_callbacks_act_once(name):
    plugin = WRAPPERS[name](base := Particular())
    strategy_of(mlp(), [plugin], train_epochs=1).train(STREAM[:2])
    assert base.notes == ["epoch", 1, "epoch", 2]
    assert plugin.subspace_sizes() == {"1": 1, "3": 1, "5": 1}
    assert base.state.tasks_seen == 0  # so that it can serve another wrapper


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_base_that_only_passes_calls_on_changes_nothing(name):
    class Relays(dgp.GPMPlugin):
        def remember(self, *args):
            return super().remember(*args)

        def before_update(self, strategy, **kwargs):
            super().before_update(strategy, **kwargs)

    def trained(plugin):
        torch.manual_seed(0)
        strategy = strategy_of(mlp(), [plugin])
        strategy.train(STREAM)
        return weights(strategy.model)[:1000]

    expected = trained(WRAPPERS[name](dgp.GPMPlugin()))
    assert torch.equal(trained(WRAPPERS[name](Relays())), expected)
    assert not torch.equal(trained(Relays()), expected)
