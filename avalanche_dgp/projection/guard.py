"""Takes back any change that the rules forbid, whoever has made it."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from avalanche_dgp.models.per_task import PerTask
from avalanche_dgp.projection.rules import Rules
from avalanche_dgp.runtime import shortcuts
from avalanche_dgp.runtime.patching import patched

# A leak below this share of the weights' norm may be the round-off of a long task.
_ROUND_OFF = 1e-4


class Guard:
    """Keeps the weights as they are now, and the buffers of the modules named in `statistics`."""

    def __init__(self, model: nn.Module, rules: Rules, statistics: Collection[str]) -> None:
        self._model, self._constraints = model, rules.on_step
        self._names = {tensor: name for name, tensor in tensors_of(model).items()}
        self._still = [*rules.held, *own_buffers(model, statistics).values()]
        watched = [*(p for c in self._constraints for p in c.parameters), *self._still]
        lazy = _weights_per_task(model) & {*rules.held}
        self.start = {t: _copy_on_write(t) if t in lazy else t.detach().clone() for t in watched}

    @torch.no_grad()
    def take_back(self) -> list[str]:
        """Returns the names of all that had changed in a way that is not allowed."""
        tensors, moved = tensors_of(self._model), []

        def now(tensor: Tensor) -> Tensor:
            """Another object may have taken its place."""
            found = tensors.get(self._names.get(tensor, ""), tensor)
            return found if found.shape == tensor.shape else tensor

        for tensor in self._still:
            if not now(tensor).equal(start := self.start[tensor]) and not start.isnan().any():
                moved.append(tensor)
                now(tensor).copy_(start)
        for constraint in self._constraints:
            parameters = constraint.parameters
            changes = [now(p) - self.start[p] for p in parameters]
            if strict := constraint if constraint.is_hard else getattr(constraint, "strict", None):
                strict.project_(changes)
            allowed = [own.add_(self.start[p]) for own, p in zip(changes, parameters, strict=True)]
            noise = _ROUND_OFF * sum(float(tensor.norm()) for tensor in allowed)
            for parameter, right in zip(parameters, allowed, strict=True):
                if has_leaked := float(now(parameter).dist(right)) > noise:
                    moved.append(parameter)
                if has_leaked or (constraint.is_hard and parameter.requires_grad):
                    now(parameter).copy_(right)
        return [self._names.get(tensor, "a tensor outside the model") for tensor in moved]


def _weights_per_task(model: nn.Module) -> set[Tensor]:
    """These grow with the stream. Only torch's own kernels are known to take a lazy copy."""
    layers = [own for m in model.modules() if isinstance(m, PerTask) for own in m.copies]
    return {m.weight for m in layers if type(m) is nn.Linear or type(m) is nn.Conv2d}


def _copy_on_write(tensor: Tensor) -> Tensor:
    """It takes no memory until someone writes. The tensor then moves, which a view from outside
    torch would not survive, so it must be its memory's only user."""
    if type(tensor) is nn.Parameter and tensor.is_cpu and tensor.requires_grad:
        storage = tensor.untyped_storage()
        is_only_user = torch._C._storage_Use_Count(storage._cdata) == 2  # `storage` is the other
        is_plain = storage.resizable() and not (tensor.is_shared() or tensor.is_pinned())
        if is_only_user and is_plain and shortcuts.take("copy on write"):
            return torch._lazy_clone(tensor.detach())
    return tensor.detach().clone()


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])


def own_buffers(model: nn.Module, modules: Collection[str]) -> dict[str, Tensor]:
    return {name: b for name, b in model.named_buffers() if name.rpartition(".")[0] in modules}


@contextmanager
def statistics_held(model: nn.Module, names: Collection[str]) -> Iterator[None]:
    """Keep these modules in eval mode, though not their children, whoever calls `train()`.

    A hook would not do: others may run before it, and compiled code ignores a new one.
    """
    with ExitStack() as patches:
        for name, module in model.named_modules():
            if name in names:
                patches.callback(setattr, module, "training", module.training)
                patches.enter_context(patched(module, "train", partial(_train_children, module)))
                module.training = False
        yield


def _train_children(module: nn.Module, mode: bool = True) -> nn.Module:
    type(module).train(module, mode)
    module.training = False
    return module
