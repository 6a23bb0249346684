"""Applies the repairs to a strategy's own parts, for as long as one of our plugins trains in it."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from avalanche.training import DER as StockDER
from avalanche.training import plugins as stock

from avalanche_dgp.integration.repairs import der, synaptic_intelligence
from avalanche_dgp.integration.repairs.dense_gradients import fill_gradients
from avalanche_dgp.runtime.patching import patched


def repair(strategy: Any, lifetime: ExitStack) -> None:
    def wrap(owner: object, name: str, repaired: Any) -> None:
        if getattr(vars(owner).get(name), "func", None) is not repaired:  # not twice
            wrapped = partial(repaired, owner, getattr(owner, name))
            lifetime.enter_context(patched(owner, name, wrapped))

    for plugin in strategy.plugins:
        if isinstance(plugin, stock.GEMPlugin | stock.AGEMPlugin):
            wrap(plugin, "after_backward", _with_gradients)
        if isinstance(plugin, stock.SynapticIntelligencePlugin):
            wrap(plugin, "before_training_exp", synaptic_intelligence.with_copies)
            wrap(plugin, "before_training_iteration", synaptic_intelligence.with_copies)
            wrap(plugin, "after_training_iteration", _with_gradients)
    if isinstance(strategy, StockDER):
        wrap(strategy, "_after_forward", der.without_masked_logits)
        wrap(strategy.storage_policy, "update", der.with_task_label)


def _with_gradients(plugin: object, callback: Any, strategy: Any, **kwargs: Any) -> None:
    fill_gradients(strategy)
    callback(strategy, **kwargs)
