"""Double Gradient Projection (Ru et al. 2024)."""

import torch

from avalanche_dgp.methods.automatic import AutomaticPlugin
from avalanche_dgp.methods.gpm import DEFAULT_THRESHOLD, GPM
from avalanche_dgp.methods.needs import Needs
from avalanche_dgp.projection.collection import JACOBIAN_MODES
from avalanche_dgp.projection.method import PROTECTED, Observation
from avalanche_dgp.projection.state import Memory
from avalanche_dgp.registry import METHODS
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.options import LayerShares, Patterns, Threshold


class _Default(float):
    """A threshold that the user has not chosen."""


_THRESHOLD, _GRADIENT_THRESHOLD = _Default(DEFAULT_THRESHOLD), _Default(0.999)
# Chosen on validation data: higher ones cost Replay over ten points under attack.
_BESIDE_REHEARSAL = 0.5
_KEPT = 0.996
_COMPRESSED = (
    "No room was left in {}, so the subspace was compressed. Old tasks lose the protection of its "
    "weakest directions. compression_threshold=1 keeps them all."
)


class DGP(GPM):
    def __init__(
        self,
        threshold: Threshold,
        threshold_step: float,
        gradient: Threshold,
        compression: Threshold | None,
        jacobian: str,
    ) -> None:
        super().__init__(threshold, threshold_step)
        self.jacobian = options.choice("jacobian", jacobian, JACOBIAN_MODES)
        self.gradient_threshold = LayerShares("gradient_threshold", gradient, _GRADIENT_THRESHOLD)
        self.compression_threshold = None
        if compression is not None:
            self.compression_threshold = LayerShares("compression_threshold", compression, _KEPT)

    def shares(self, layer: str, task_index: int) -> list[float]:
        if self.leaves_room:
            return [_BESIDE_REHEARSAL] * 2
        return [*super().shares(layer, task_index), self.gradient_threshold[layer]]

    def remember(self, memory: Memory, seen: Observation) -> Memory:
        memory = super().remember(memory, seen)
        if not (subspace := self.protected(memory)).is_saturated:
            return memory
        if self.compression_threshold is None:
            kept = subspace.strongest(max(_KEPT, self.threshold[seen.layer]))
        else:
            kept = subspace.strongest(self.compression_threshold[seen.layer])
        if kept.size == subspace.size:
            return memory
        return {**kept.entries(PROTECTED), "released": torch.tensor(subspace.size - kept.size)}

    def remark(self, memory: Memory) -> str | None:
        return _COMPRESSED if "released" in memory else None


@METHODS.register("dgp")
class DGPPlugin(AutomaticPlugin):
    """Keeps old outputs and their input gradients, and with them the robustness of old tasks.

    Args:
        gradient_threshold: α2, the share of the input derivatives' energy to protect.
        compression_threshold: α3, the share of its energy that a full subspace keeps. By default
            0.996, or the layer's α1 if that is higher, so thresholds of 1 never release anything.
        jacobian: differentiate along the all-ones direction ("sum", the paper's weak guarantee),
            every input direction ("exact"), or a few random sign directions ("random").
        first_layer: "auto" gives the first layer a copy for each task label, and for inputs that
            lie far from the earlier ones. "shared" leaves the model as it is.
        new_classes: "auto" adds a closed-form head if new classes come
            without a task label and nothing rehearses. "alone" adds nothing.

    The other options are those of `GPMPlugin`. Beside rehearsal, α1 and α2 default to 0.5.
    """

    name = "dgp"

    def __init__(
        self,
        *,
        threshold: Threshold = _THRESHOLD,
        threshold_step: float = 0.0,
        gradient_threshold: Threshold = _GRADIENT_THRESHOLD,
        compression_threshold: Threshold | None = None,
        jacobian: str = "sum",
        first_layer: str = "auto",
        new_classes: str = "auto",
        n_samples: int | None = 300,
        exclude: Patterns = (),
        freeze: Patterns = (),
        seed: int = 0,
    ) -> None:
        thresholds = threshold, threshold_step, gradient_threshold, compression_threshold
        self._has_defaults = all(isinstance(t, _Default) for t in (threshold, gradient_threshold))
        method = DGP(*thresholds, jacobian)
        super().__init__(
            method,
            first_layer,
            new_classes,
            n_samples=n_samples,
            exclude=exclude,
            freeze=freeze,
            seed=seed,
        )

    def _adopt(self, found: Needs | None) -> None:
        super()._adopt(found)
        self.setup.method.leaves_room = self._has_defaults and found is not None and found.yields
