"""A trained model in one file, which opens without a strategy and runs no code."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from avalanche.models import IncrementalClassifier
from torch import Tensor, nn

from avalanche_dgp import models
from avalanche_dgp.errors import OptionError, StateError
from avalanche_dgp.integration.structure import local_model
from avalanche_dgp.integration.weights import restore_weights, weights_of
from avalanche_dgp.models.network import Network
from avalanche_dgp.models.per_task import LabelWrapper, SeparateNetworks, with_growing_head
from avalanche_dgp.models.task_routing import MethodWrapper
from avalanche_dgp.registry import METHODS, MODELS
from avalanche_dgp.runtime.randomness import private_randomness
from avalanche_dgp.runtime.storage import PathLike, load_tensors, require_format, save_tensors

FORMAT, VERSION = "avalanche-dgp model", 1


class TaskData(NamedTuple):
    """How one task of a stream presents its data to the model.

    Attributes:
        classes: the data set's class behind each of the task's labels.
        pixel_sources: for a permuted or rotated task, where each pixel comes from; −1 is black.
    """

    classes: list[int]
    pixel_sources: Tensor | None

    def transform(self, images: Tensor) -> Tensor:
        """Images of the data set as this task shows them."""
        if self.pixel_sources is None:
            return images
        sources = self.pixel_sources.to(images.device)
        return (images.flatten(-2)[..., sources] * (sources >= 0)).view(images.shape)


def save_model(model: Any, path: PathLike, stream: Iterable[Any] = ()) -> None:
    """Save a model, or a strategy's. With one of our streams, `load_tasks` gives its tasks back."""
    model = local_model(model)
    content = {"format": FORMAT, "version": VERSION, **weights_of(model)}
    content["takes_labels"] = isinstance(model, LabelWrapper)
    content["is_wrapped"] = isinstance(model, MethodWrapper) and not content["takes_labels"]
    content["build"] = _description(model.model if isinstance(model, MethodWrapper) else model)
    try:
        content["tasks"] = [[each.original_classes, each.pixel_sources] for each in stream]
    except AttributeError:
        raise OptionError("Give a stream of avalanche_dgp.benchmarks, or none.") from None
    save_tensors(path, content)


def load_tasks(path: PathLike) -> list[TaskData]:
    """The classes and the permutation or rotation of each task that a saved model has learnt."""
    require_format(content := load_tensors(path), FORMAT, VERSION)
    if not content.get("tasks"):
        raise StateError(f"{path} names no tasks. Export it again, or give save_model the stream.")
    return [TaskData(*task) for task in content["tasks"]]


def load_model(path: PathLike, model: nn.Module | None = None) -> nn.Module:
    """The saved model, in eval mode. Give a newly built `model` if the network is your own.

    With `model`, the file may also hold a plain `state_dict`.
    """
    content = load_tensors(path)
    if model is not None and "format" not in content:
        with private_randomness("load_model"):
            restore_weights(model, {"model": content, "multi_task": {}})
        return model.eval()
    require_format(content, FORMAT, VERSION)
    if model is None and content["build"] is None:
        raise OptionError(
            f"{path} holds a network that is not one of ours. Build it as it was before training, "
            "and call load_model(path, model)."
        )
    with private_randomness("load_model"):
        if model is None:
            weight = next(t for name, t in content["model"].items() if name.endswith("weight"))
            model = _built(content["build"]).to(weight.dtype)
        if content["is_wrapped"]:
            model = METHODS["trgp"]().wrap(model)
        elif content.get("takes_labels"):
            model = LabelWrapper(model)
        restore_weights(model, content)
    return model.eval()


def _networks() -> dict[str, Any]:
    """A file can name these, and no other code."""
    return {kind.__name__: kind for kind in MODELS.built_in().values() if isinstance(kind, type)}


def _description(model: nn.Module) -> dict[str, Any] | None:
    name = type(model).__name__
    if type(model) in (models.TaskRouter, SeparateNetworks):
        inner = model.get_submodule("copies.0" if name == "SeparateNetworks" else "model")
        return (around := _description(inner)) and {"kind": name, "around": around}
    if not isinstance(model, Network) or _networks().get(name) is not type(model):
        return None
    arguments = json.dumps(model.arguments, default=lambda array: array.tolist())
    grows = isinstance(model.head, IncrementalClassifier)
    return {"kind": name, "arguments": json.loads(arguments), "grows": grows}


def _built(description: dict[str, Any]) -> nn.Module:
    wrappers: dict[str, Any] = {
        "TaskRouter": models.TaskRouter,
        "SeparateNetworks": SeparateNetworks,
    }
    if (kind := description["kind"]) in wrappers:
        return wrappers[kind](_built(description["around"]))
    if kind not in _networks():
        raise StateError(f"The file names the unknown network {kind!r}. Upgrade avalanche-dgp.")
    network = _networks()[kind](**description["arguments"])
    return with_growing_head(network) if description["grows"] else network
