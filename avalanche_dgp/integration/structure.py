"""Reaching through wrappers to the user's model, and to its parts."""

from typing import Any

from avalanche.models import IncrementalClassifier, MultiHeadClassifier
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from avalanche_dgp.models.per_task import PerTask
from avalanche_dgp.models.router import TaskRouter
from avalanche_dgp.models.task_routing import MethodWrapper


def local_model(source: Any) -> nn.Module:
    """A model, or a strategy's, without DDP, which expects a backward pass on every rank."""
    model = source if isinstance(source, nn.Module) else source.model
    while True:
        if isinstance(model, DistributedDataParallel):
            model = model.module
        elif isinstance(inner := model._modules.get("_orig_mod"), nn.Module):  # torch.compile
            model = inner
        else:
            return model


def base_model(source: Any) -> nn.Module:
    """The model whose parameter names the user knows."""
    model = local_model(source)
    return local_model(model.model) if isinstance(model, MethodWrapper) else model


def weighted_part(source: Any) -> nn.Module:
    """Without a classifier by class means, which has no weights and may have no means yet."""
    model = local_model(source)
    classifier, features = (model._modules.get(n) for n in ("eval_classifier", "feature_extractor"))
    if classifier is not None and features is not None and not list(classifier.parameters()):
        return features
    return model


def is_routed(model: nn.Module) -> bool:
    return any(isinstance(module, TaskRouter) for module in model.modules())


def per_task_modules(model: nn.Module) -> list[nn.Module]:
    return [m for m in model.modules() if isinstance(m, PerTask | MultiHeadClassifier)]


def needs_task_labels(source: Any) -> bool:
    model = local_model(source)
    return isinstance(model, MethodWrapper) or bool(per_task_modules(model))


def growing_classifiers(model: nn.Module) -> dict[str, IncrementalClassifier]:
    """Each classifier that gains rows, by the name of its linear layer."""
    return {
        f"{name}.classifier".removeprefix("."): module
        for name, module in model.named_modules()
        if isinstance(module, IncrementalClassifier)
    }
