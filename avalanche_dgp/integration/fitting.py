"""Training a copy of the model on the side, as a teacher."""

import copy
from collections.abc import Callable, Collection

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_dgp.integration.batches import Batch, first_samples
from avalanche_dgp.integration.plugin import Strategy
from avalanche_dgp.integration.structure import local_model
from avalanche_dgp.models.routes import Routes
from avalanche_dgp.runtime.distributed import average_


def require_classification(strategy: Strategy, user: str) -> None:
    """A teacher's probabilities mean nothing for other targets."""
    batch = first_samples(strategy)
    are_shares = batch.y.ndim == 2 and bool(((batch.y.sum(1) - 1).abs() < 1e-4).all())
    if not are_shares:
        batch.classes(user)


def teacher_probabilities(teacher: nn.Module, strategy: Strategy, temperature: float) -> Tensor:
    batch = Batch.read(strategy.mbatch, strategy)
    with torch.no_grad():
        return F.softmax(batch.call(teacher)(batch.x) / temperature, 1)


def fit_teacher(
    strategy: Strategy,
    *,
    epochs: int,
    temperature: float = 1.0,
    select: Callable[[nn.Module], Collection[nn.Parameter]] | None = None,
) -> nn.Module:
    """Fit a copy of the model, or only its `select`ed parameters, to the current experience."""
    teacher, optimizer = copy.deepcopy((local_model(strategy.model), strategy.optimizer))
    teacher.train(select is None)
    for module in teacher.modules():
        if isinstance(module, Routes):  # it learns the same route as the model
            module.pinned_route = module.trained_route
    if select is not None:
        chosen = set(select(teacher))
        for parameter in teacher.parameters():
            parameter.requires_grad_(parameter in chosen)
    for _ in range(epochs):
        for loaded in strategy.dataloader:
            batch = Batch.read(loaded, strategy, strategy.device)
            optimizer.zero_grad()
            with torch.enable_grad():
                F.cross_entropy(batch.call(teacher)(batch.x) / temperature, batch.y).backward()
            for parameter in teacher.parameters():
                if parameter.grad is not None:
                    average_(parameter.grad)
            optimizer.step()
    optimizer.zero_grad()
    return teacher.eval().requires_grad_(False)
