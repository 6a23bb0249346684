"""One task of `authors-nscl-cifar100`, against the algorithm of Adam-NSCL's code in plain torch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

from avalanche_dgp.benchmarks import ImageData, Images
from avalanche_dgp.harness.config import load_config
from avalanche_dgp.harness.run import assembly, catalog
from avalanche_dgp.integration.batches import random_subset
from tests.support import plugin_with, relative

SIZE, BATCH = 640, 4
SMALL = {"n_tasks": 2, "classes_per_task": 2, "epochs": 1, "augment": [], "batch_size": BATCH}
SMALL |= {"model_options.width": 2, "options.adam-nscl.mean_of": BATCH}
SMALL |= {"options.ewc.ewc_lambda": 100 * BATCH}


def projectors(model, x):
    moments = {}

    def note(layer, inputs):
        mean = inputs[0].mean(0, keepdim=True)
        rows = F.unfold(mean, layer.kernel_size, padding=layer.padding, stride=layer.stride)[0]
        moments[layer.weight] = moments.get(layer.weight, 0) + rows @ rows.T

    layers = [m for m in model.modules() if isinstance(m, nn.Conv2d)]
    hooks = [layer.register_forward_pre_hook(note) for layer in layers]
    with torch.no_grad():
        for batch in x.split(BATCH):
            model(batch, 0)
    for hook in hooks:
        hook.remove()
    for weight, moment in moments.items():
        vectors, values, _ = torch.linalg.svd(moment)
        null = vectors[:, values <= 10 * values[-1]]
        yield weight, null @ null.T / (null @ null.T).norm()


def authors_task(model, x, y, order, batches, penalty=100):
    """Their importance takes predicted labels, which after their 80 epochs are the true ones."""
    allowed = dict(projectors(model.eval(), x[order]))
    norms = [p for name, p in model.named_parameters() if "norm" in name]
    anchors, importances = copy.deepcopy(norms), [0] * len(norms)
    for own, labels in zip(x.split(BATCH), y.split(BATCH), strict=True):
        gradients = torch.autograd.grad(F.cross_entropy(model(own, 0), labels), norms)
        for i, gradient in enumerate(gradients):
            importances[i] += gradient**2 * BATCH / (len(x) / BATCH)
    groups = [{"params": [*allowed], "lr": 5e-5}, {"params": norms, "lr": 5e-4}]
    groups += [{"params": model.head.copies[1].parameters(), "lr": 1e-3, "weight_decay": 0}]
    adam = torch.optim.Adam(groups, weight_decay=5e-5)
    for own, labels, _ in batches:
        pulls = zip(importances, norms, anchors, strict=True)
        loss = penalty * sum((w * (now - then.detach()) ** 2).sum() for w, now, then in pulls)
        adam.zero_grad()
        (loss + F.cross_entropy(model.train()(own, 1), labels)).backward()
        before = {weight: weight.detach().clone() for weight in allowed}
        adam.step()
        for weight, start in before.items():
            weight.data = start + ((weight.data - start).flatten(1) @ allowed[weight]).view_as(
                start
            )
    return model.state_dict()


@pytest.mark.filterwarnings("ignore")
def test_a_task_changes_the_resnet_as_the_authors_algorithm_does():
    def note(strategy):
        starts.extend([] if starts else [copy.deepcopy(strategy.model)])
        batches.append(strategy.mbatch)
        if len(batches) == 30:
            strategy.stop_training()

    images = Images(torch.rand(2 * SIZE, 3, 16, 16), torch.arange(2 * SIZE) % 4)
    config, data = load_config("authors-nscl-cifar100", SMALL), ImageData(images, images, [*"abcd"])
    first, second = assembly.build_benchmark(config, data).train_stream
    model, plugins = assembly.build_model(config, data, 2), catalog.build_plugins(config)
    plugins.append(plugin_with(before_forward=note))
    strategy = assembly.build_strategy(config, model, plugins, torch.device("cpu"))
    for experience in (first, second):
        starts, batches = [], []
        strategy.train(experience)
    x, y, _ = default_collate(list(first.dataset))
    (seed,) = [plugin.setup.seed for plugin in plugins if hasattr(plugin, "setup")]
    order = random_subset(SIZE, None, "memory", seed, 0)  # so that the batches' means are the same

    def worst_gap(**options):
        start, ours = starts[0].state_dict(), model.state_dict()
        theirs = authors_task(copy.deepcopy(starts[0]), x, y, order, batches, **options)
        moved = [n for n, t in theirs.items() if t.is_floating_point() and not t.equal(start[n])]
        assert len(moved) > 80
        return max(relative(ours[n] - start[n], theirs[n] - start[n]) for n in moved)

    assert worst_gap() < 0.05 < worst_gap(penalty=25)
