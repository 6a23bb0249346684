"""The places where Avalanche's strategies draw stored samples past the minibatch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from avalanche_dgp.integration.batches import Samples
from avalanche_dgp.integration.plugin import Strategy, class_names
from avalanche_dgp.runtime.patching import patched

Change = Callable[[Sequence[Tensor]], Tensor]


_REHEARSING = {"ReplayPlugin", "GenerativeReplayPlugin", "GSS_greedyPlugin", "MIRPlugin", "DER"}
_REHEARSING |= {"ER_ACE", "ER_AML", "MER", "Cumulative", "FeatureReplay"}


def rehearses(strategy: Strategy) -> bool:
    """Whether old classes go on being trained."""
    parts = [strategy, *strategy.plugins]
    return bool(class_names(parts) & _REHEARSING) or any(
        getattr(p, "rehearses", False) for p in parts
    )


def trains_old_classes(strategy: Strategy) -> bool:
    """Whether a step needs their logits, as also for distilling or for a constraint."""
    others = {"GEMPlugin", "AGEMPlugin", "LwFPlugin", "JointTraining"}
    return rehearses(strategy) or bool(class_names([strategy, *strategy.plugins]) & others)


def stored_samples(strategy: Strategy) -> list[Samples]:
    """What the strategy and its plugins rehearse from."""
    parts = [strategy, *strategy.plugins]
    stored = [part.storage_policy.buffer for part in parts if hasattr(part, "storage_policy")]
    stored += [part.stand_ins() for part in parts if hasattr(part, "stand_ins")]
    return [samples for samples in stored if len(samples)]


def replays_apart(strategy: Strategy) -> bool:
    """ER_ACE and ER_AML keep the replayed batch in `mb_buffer_x`."""
    return hasattr(strategy, "mb_buffer_x") and getattr(strategy, "replay_loader", None) is not None


@contextmanager
def replayed_inputs_changed(strategy: Strategy, change: Change) -> Iterator[None]:
    """`change` gets each such `(x, y, task)`, and returns the inputs to train on."""

    def changed(batch: Sequence[Tensor]) -> list[Tensor]:
        return [change(batch), *batch[1:]]

    def mixed(draw: Callable[..., Sequence[Tensor]], *given: Tensor) -> list[Tensor]:
        """MER puts the samples that it was given before those that it draws."""
        x, y, task = draw(*given)
        start = len(given[0]) if given else 0
        drawn = [change([x[start:], y[start:], task[start:]])] if len(x) > start else []
        return [torch.cat([x[:start], *drawn]), y, task]

    with ExitStack() as patches:
        for owner in (strategy, *strategy.plugins):
            loader = getattr(owner, "replay_loader", None)
            if loader is not None and class_names([owner]) & {"ER_ACE", "ER_AML", "MIRPlugin"}:
                patches.enter_context(patched(owner, "replay_loader", map(changed, loader)))
        buffer: Any = getattr(strategy, "buffer", None)
        for method in ("get_batch", "get_buffer_batch"):  # MER and LaMAML
            if hasattr(buffer, method):
                patches.enter_context(
                    patched(buffer, method, partial(mixed, getattr(buffer, method)))
                )
        yield
