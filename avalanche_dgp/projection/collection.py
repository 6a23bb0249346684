"""Runs a model on samples and accumulates what each layer sees, with its derivatives."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from avalanche_dgp.core.moments import WIDE, GroupMoments, LayerMoments, Moment
from avalanche_dgp.core.tangents import ConstantWeights
from avalanche_dgp.errors import IncompatibleError, LayerTooWideError
from avalanche_dgp.layers.linear_map import LinearMap
from avalanche_dgp.projection.state import group_key
from avalanche_dgp.runtime import shortcuts
from avalanche_dgp.runtime.randomness import generator

Forward = Callable[[Tensor], Any]
# A layer, its rows, and their derivatives if they depend on the input.
_Seen = tuple[LinearMap, Tensor, Tensor | None]
JACOBIAN_MODES = ("sum", "exact", "random")
RANDOM_DIRECTIONS = 4
# Decomposing a moment takes it, its residual, the eigenvectors and LAPACK's work space.
_COPIES_IN_DECOMPOSITION = 6


def input_directions(x: Tensor, mode: str | None, seeds: Sequence[object]) -> Iterator[Tensor]:
    """The directions to differentiate along. Each sample has a seed, so batching is immaterial."""
    if mode == "sum":
        yield torch.ones_like(x)
    elif mode == "exact":
        for feature in range(x[0].numel()):
            direction = x.new_zeros(len(x), x[0].numel())
            direction[:, feature] = 1
            yield direction.view(x.shape)
    elif mode == "random":
        shape = (RANDOM_DIRECTIONS, *x.shape[1:])
        bits = [torch.randint(2, shape, generator=generator(seed)) for seed in seeds]
        yield from (2 * torch.stack(bits, dim=1) - 1).to(x)


class Collector:
    """The moments of the layers named in `coarse` need no more than float32.

    Told the `n_samples` to come, it does not first gather rows that it would only fold later.
    """

    def __init__(
        self, layers: Sequence[LinearMap], coarse: Collection[str] = (), n_samples: int = 0
    ) -> None:
        self.layers, self._coarse, self._n_samples = layers, coarse, n_samples
        self._batches_to_come = 0.0
        # Those of the inputs and of the derivatives, for each layer that the model has called.
        self._sums: dict[LinearMap, tuple[Any, Any]] = {}
        self._forward_mode = True

    @property
    def moments(self) -> dict[str, LayerMoments]:
        """By layer, or by group. A group that has seen only zeros is left out, unless all have."""
        moments = {}
        for layer, (inputs, derivatives) in self._sums.items():
            if layer.groups == 1:
                moments[layer.name] = LayerMoments(inputs.cpu(), derivatives.cpu())
                continue
            for group in sorted({*inputs.nonzero(), *derivatives.nonzero()}) or [0]:
                moments[group_key(layer.name, group)] = LayerMoments(
                    inputs[group], derivatives[group]
                )
        return moments

    def observe(self, forward: Forward, x: Tensor, directions: Iterable[Tensor]) -> None:
        has_inputs, self._batches_to_come = False, self._n_samples / len(x)
        for direction in directions:
            for layer, rows, derivatives in self._differentiate(forward, x, direction):
                if not has_inputs:
                    self._add_inputs(layer, rows)
                if derivatives is not None:
                    self._add(layer, self._sums[layer][1], derivatives)
            has_inputs = True
        if not has_inputs:
            with torch.no_grad(), self._tapping(self._add_inputs):
                forward(x)

    def _differentiate(self, forward: Forward, x: Tensor, direction: Tensor) -> list[_Seen]:
        if self._forward_mode:
            try:
                return self._by_forward_mode(forward, x, direction)
            except (NotImplementedError, RuntimeError):
                # Some operators lack forward mode. Any other fault recurs below.
                self._forward_mode = False
        return self._by_double_backward(forward, x, direction)

    def _by_forward_mode(self, forward: Forward, x: Tensor, direction: Tensor) -> list[_Seen]:
        found: list[_Seen] = []

        def keep(layer: LinearMap, rows: Tensor) -> None:
            primal, tangent = forward_ad.unpack_dual(rows)
            found.append((layer, primal.detach(), None if tangent is None else tangent.detach()))

        with torch.no_grad(), forward_ad.dual_level(), self._tapping(keep):
            with warnings.catch_warnings():  # torch's first dual warns about torch's own code
                warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")
                dual = forward_ad.make_dual(x.clone(), direction.clone())
            with ConstantWeights() if shortcuts.take("constant weights") else nullcontext():
                forward(dual)
        return found

    def _by_double_backward(self, forward: Forward, x: Tensor, direction: Tensor) -> list[_Seen]:
        """J v is the derivative of (Jᵀu) · v by u."""
        seen: list[tuple[LinearMap, Tensor]] = []
        tangents: dict[Tensor, Tensor | None] = {}
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            with self._tapping(lambda layer, rows: seen.append((layer, rows))):
                forward(x.clone())
            if varying := [rows for _, rows in seen if rows.requires_grad]:
                probes = [torch.zeros_like(rows, requires_grad=True) for rows in varying]
                try:
                    pulled = torch.autograd.grad(varying, x, probes, create_graph=True)
                    pushed = torch.autograd.grad(pulled, probes, direction, allow_unused=True)
                except RuntimeError as error:
                    raise IncompatibleError(
                        "The model has an operation with neither a forward-mode nor a second "
                        f"derivative, and DGP needs one ({error}). Replace it, or use GPMPlugin."
                    ) from error
                tangents = dict(zip(varying, pushed, strict=True))
        return [(layer, rows.detach(), tangents.get(rows)) for layer, rows in seen]

    def _add_inputs(self, layer: LinearMap, rows: Tensor) -> None:
        if layer not in self._sums:
            require_memory(layer, rows.shape[-2])
            is_coarse = (
                layer.name in self._coarse
                and layer.width >= WIDE
                and rows.element_size() < 8
                and shortcuts.take("float32 moments")
            )
            new: Any = partial(
                Moment,
                dtype=torch.float32 if is_coarse else torch.float64,
                expected_rows=round(self._batches_to_come * len(rows)),
            )
            new = new if layer.groups == 1 else partial(GroupMoments, layer.groups)
            self._sums[layer] = new(layer.width), new(layer.width)
        self._add(layer, self._sums[layer][0], rows)

    def _add(self, layer: LinearMap, moment: Moment | GroupMoments, rows: Tensor) -> None:
        if moment.n_rows < layer.width:
            require_memory(layer, moment.n_rows + rows.shape[-2])
        moment.add(rows)

    @contextmanager
    def _tapping(self, receive: Callable[[LinearMap, Tensor], None]) -> Iterator[None]:
        def tap(layer: LinearMap, module: nn.Module, args: Any, kwargs: Any) -> None:
            # On copies, since the model may go on to change its activations in place.
            args, kwargs = _copies(args, kwargs)
            receive(layer, layer.rows(args, kwargs))

        with ExitStack() as hooks:
            for layer in self.layers:
                hook = partial(tap, layer)
                hooks.enter_context(layer.module.register_forward_pre_hook(hook, with_kwargs=True))
            yield


def _copies(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A tensor that is given twice, as in self-attention, stays one tensor."""
    clones = {id(a): a.clone() for a in (*args, *kwargs.values()) if isinstance(a, Tensor)}
    return (
        tuple(clones.get(id(a), a) for a in args),
        {name: clones.get(id(a), a) for name, a in kwargs.items()},
    )


def require_memory(layer: LinearMap, n_rows: int) -> None:
    height = min(n_rows, layer.width) if layer.groups == 1 else layer.groups * layer.width
    needed = _COPIES_IN_DECOMPOSITION * 8 * layer.width * height
    if needed > 2**24 and needed > (free := psutil.virtual_memory().available):
        raise LayerTooWideError(
            f"Layer {layer.name!r} has {layer.width:,} inputs. Its subspace needs about "
            f"{needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free. Lower n_samples, "
            f"or pass freeze=[{layer.name!r}] to hold the layer still instead."
        )
