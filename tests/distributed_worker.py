"""Trains each method, alone or as one rank under torchrun."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import avalanche_dgp as dgp
from avalanche_dgp.attacks import FGSM
from avalanche_dgp.metrics import adversarial_accuracy_metrics
from avalanche_dgp.models import MLP
from tests.support import benchmark_of, exact_dgp, forgetting, mlp, random_tasks, strategy_of

PLUGINS = {
    "dgp": lambda: [dgp.DGPPlugin(n_samples=7, jacobian="random"), dgp.IGRPlugin(weight=0.1)],
    "wide moments": lambda: [dgp.GPMPlugin(n_samples=None, threshold=0.999)],
    "trgp+sd": lambda: [dgp.SpaceDecouplingPlugin(dgp.TRGPPlugin(n_samples=7))],
    "ogd": lambda: [dgp.OGDPlugin(n_samples=5), dgp.AdversarialTrainingPlugin(FGSM(eps=0.01))],
    "adns": lambda: [dgp.AdNSPlugin(eigenvalue_ratio=1e3), dgp.DistillationPlugin(temperature=2)],
}


def train_all(rank=0, world=1):
    benchmark = benchmark_of(random_tasks(sizes=(40, 40, 40), dtype=torch.float64))
    outcomes = {}
    for name, plugins in PLUGINS.items():
        torch.manual_seed(rank)  # so that new layers start different on each rank
        model = MLP(input_shape=(24,), n_classes=3, hidden=(16, 16), multi_head=True).double()
        strategy = strategy_of(
            DistributedDataParallel(model) if world > 1 else model,
            plugins(),
            metrics=adversarial_accuracy_metrics(FGSM(eps=0.01), n_samples=33),
            train_mb_size=40 // world,
        )
        for index, experience in enumerate(benchmark.train_stream):
            torch.manual_seed(10 * index + rank)
            strategy.train(experience)
            scores = strategy.eval(benchmark.test_stream)
        outcomes[name] = {"weights": dict(model.state_dict()), "scores": scores}
    return outcomes


def with_additions(world=1):
    """The outputs of plain models to which DGP has added a head, and copies of the first layer."""
    outputs = {}
    for labels, classes in [("zero", ((0, 1), (2, 3))), ("distinct", ((0, 1),))]:
        tasks = random_tasks(sizes=(60, 60), classes=classes, dtype=torch.float64)
        torch.manual_seed(0)
        model = mlp(outputs=4).double()
        wrapped = DistributedDataParallel(model) if world > 1 else model
        strategy = strategy_of(wrapped, [dgp.DGPPlugin()], train_mb_size=60 // world)
        strategy.train(benchmark_of(tasks, labels).train_stream)
        assert len(model.state_dict()) > len(mlp().state_dict())
        outputs[labels] = model.eval()(tasks[0][0]).detach()
    return outputs


def drift_with_batch_norm():
    """Each rank ends a task with its own statistics, so this has no one-process twin."""
    model = mlp()
    model.insert(2, torch.nn.BatchNorm1d(32))
    strategy = strategy_of(DistributedDataParallel(model), [exact_dgp()])
    return tuple(forgetting(strategy, random_tasks()))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    found = train_all(dist.get_rank(), dist.get_world_size())
    found["additions"] = with_additions(dist.get_world_size())
    found["batch norm"] = drift_with_batch_norm()
    torch.save(found, Path(sys.argv[1]) / f"rank{os.environ['RANK']}.pt")
    dist.destroy_process_group()
