"""The one way in which plugins, defences and metrics call a model."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from avalanche.models import MultiTaskModule, NCMClassifier
from avalanche.training.plugins import CoPEPlugin
from torch import Tensor, nn

from avalanche_dgp.errors import IncompatibleError
from avalanche_dgp.integration.structure import local_model
from avalanche_dgp.layers.linear_map import LinearMap, end_candidates
from avalanche_dgp.layers.tracing import called_modules
from avalanche_dgp.models.routes import Routes
from avalanche_dgp.runtime.patching import patched

Task = int | Tensor | None


class ModelCall:
    """Calls a model on new inputs for one task, or for a label per sample, and gives its logits.

    `extras` are further arguments, such as an attention mask. Those of a single sample serve any
    number of inputs.
    """

    def __init__(
        self, model: nn.Module, task: Task, extras: Mapping[str, Tensor] | None = None
    ) -> None:
        self.model, self.extras = local_model(model), extras or {}
        self.task = task if isinstance(self.model, MultiTaskModule) else None
        self.failure_of_int: Exception | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return logits_of(self.output(x))

    def output(self, x: Tensor) -> Any:
        """Whatever the model returns."""
        extras = {name: t.expand(len(x), *t.shape[1:]) for name, t in self.extras.items()}
        if not isinstance(self.task, int):
            return self.model(x, *([] if self.task is None else [self.task]), **extras)
        if self.failure_of_int is None:
            try:  # an int skips the code in MultiTaskModule that pads outputs with zeros
                return self.model(x, self.task, **extras)
            except (AttributeError, TypeError) as error:
                self.failure_of_int = error
        return self.model(x, torch.full((len(x),), self.task, device=x.device), **extras)

    def head(self, x: Tensor) -> LinearMap:
        """The last linear layer that the call reaches."""
        with called_modules(self.model) as called, torch.no_grad():
            self.output(x)
        layers = end_candidates(self.model)
        return [layer for module in called.values() for layer in layers if layer.module is module][
            -1
        ]


def logits_of(output: Any) -> Tensor:
    """What is named `logits`, or else the first tensor that is no scalar, as a loss is."""
    if found := _batched(output):
        return found[0]
    raise IncompatibleError(
        f"The model's output, a {type(output).__name__}, holds no logits. Return a tensor, a tuple "
        "that starts with them, or a dict or an object that names them `logits`."
    )


def as_criterion_takes(criterion: Any, output: Any) -> Any:
    """Torch's losses take logits. A user's own gets the output as the model returns it."""
    is_torchs = getattr(criterion, "__module__", "").startswith("torch.")
    return logits_of(output) if is_torchs else output


def loss_of(strategy: Any, call: ModelCall, x: Tensor, y: Tensor) -> Tensor:
    """By the strategy's criterion. Avalanche's own keep state, and stand for cross-entropy."""

    def is_the_users(name: str) -> bool:
        member = getattr(type(strategy), name)
        return not getattr(member, "fget", member).__module__.startswith("avalanche")

    output, criterion = call(x) if is_the_users("forward") else call.output(x), strategy._criterion
    if is_the_users("criterion") and not is_the_users("mb_y"):
        tasks = torch.full((len(x),), int(call.task or 0), device=x.device)
        with patched(strategy, "mbatch", [x, y, tasks]), patched(strategy, "mb_output", output):
            return strategy.criterion().sum()
    if type(criterion).__module__.startswith("avalanche."):
        criterion = nn.CrossEntropyLoss()
    return criterion(as_criterion_takes(criterion, output), y).sum()


def _batched(output: Any) -> list[Tensor]:
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if named is not None:
        return _batched(named)
    if isinstance(output, Mapping | list | tuple):
        items = output.values() if isinstance(output, Mapping) else output
        return [tensor for item in items for tensor in _batched(item)]
    return [output] if isinstance(output, Tensor) and output.ndim else []


@contextmanager
def predicting(source: Any) -> Iterator[None]:
    """Give a model, or a strategy's, a gradient through the class means that it predicts by."""
    model = local_model(source)
    with ExitStack() as patches:
        for module in model.modules():
            if isinstance(module, NCMClassifier):  # whose forward is wrapped in no_grad
                plain = partial(inspect.unwrap(type(module).forward), module)
                patches.enter_context(patched(module, "forward", plain))
        for plugin in getattr(source, "plugins", []):
            if isinstance(plugin, CoPEPlugin):
                patches.enter_context(model.register_forward_hook(partial(_by_prototypes, plugin)))
        yield


def _by_prototypes(cope: Any, model: nn.Module, args: Any, features: Tensor) -> Tensor:
    scores = features.new_full((len(features), cope.n_classes), -torch.inf)
    for label, prototype in cope.p_mem.items():
        scores[:, label] = features @ prototype.detach().flatten().clone()
    return scores


@dataclass(frozen=True)
class ActiveLogits:
    """A task's logits without the units that Avalanche masks, which would mislead an attack."""

    forward: ModelCall
    units: Tensor
    n_outputs: int

    @classmethod
    def find(
        cls, model: nn.Module, task: Task, x: Tensor, extras: Mapping[str, Tensor] | None = None
    ) -> "ActiveLogits":
        forward = ModelCall(model, task, {name: t[:2] for name, t in (extras or {}).items()})
        with torch.no_grad():
            output = forward.output(x[:2].clone())
        if forward.failure_of_int is not None:
            raise IncompatibleError(
                f"The model failed on an int as its task label ({forward.failure_of_int}). Attacks "
                "need that, since a tensor of labels makes Avalanche pad the logits. Let its "
                "forward accept both."
            ) from forward.failure_of_int
        logits = logits_of(output)
        if logits.ndim != 2 or logits.shape[1] < 2:
            raise IncompatibleError(
                "Attacks need logits of shape [batch, classes], with at least two classes. "
                "Wrap the model so that it returns them; for one logit z, return (0, z)."
            )
        if len(_batched(output)) > 1 and x.is_floating_point():
            _require_no_features(forward.output, x[:2])
        masked = logits.isneginf().all(0)
        for module in model.modules():
            if isinstance(value := getattr(module, "mask_value", None), int | float):
                masked |= (logits == value).all(0)
        return cls(forward, (~masked).nonzero()[:, 0], logits.shape[1]).given(extras or {})

    def given(self, extras: Mapping[str, Tensor]) -> "ActiveLogits":
        """The same units, for the further arguments of another batch."""
        return replace(self, forward=ModelCall(self.forward.model, self.forward.task, extras))

    @contextmanager
    def on(self, model: nn.Module) -> Iterator["ActiveLogits"]:
        """The same task's logits from another model."""
        own = self.forward
        route = next((m.pinned_route for m in own.model.modules() if isinstance(m, Routes)), None)
        with ExitStack() as pins:
            for routes in (module for module in model.modules() if isinstance(module, Routes)):
                pins.enter_context(routes.pinned(route))
            task = route if isinstance(own.model, Routes) else own.task
            yield replace(self, forward=ModelCall(model, task or 0, own.extras))

    def __call__(self, x: Tensor) -> Tensor:
        logits = self.forward(x)
        return logits if len(self.units) == self.n_outputs else logits[:, self.units]

    def labels(self, y: Tensor) -> Tensor:
        """Labels as positions among the active units; −1 for a class that has no active unit."""
        if len(self.units) == 0:
            return torch.full_like(y, -1)
        position = torch.searchsorted(self.units, y.contiguous()).clamp(max=len(self.units) - 1)
        return torch.where(self.units[position] == y, position, -1)


@torch.enable_grad()
def _require_no_features(call: Callable[[Tensor], Any], x: Tensor) -> None:
    """In `(features, logits)` the first would be attacked, and give a figure that means nothing."""
    output = call(x.clone().requires_grad_())
    first = logits_of(output)
    others = [t.sum() for t in _batched(output) if t.ndim == 2 and t.shape != first.shape]
    if first.requires_grad and (others := [total for total in others if total.requires_grad]):
        (gradient,) = torch.autograd.grad(others, first, allow_unused=True)
        if gradient is not None:
            raise IncompatibleError(
                "The model returns several tensors, and the first feeds a later one, so it is "
                "unclear which are the logits. Return them first, or in a dict as `logits`."
            )
