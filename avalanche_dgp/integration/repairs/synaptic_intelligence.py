"""Avalanche's Synaptic Intelligence saves weights with `.cpu()`, which on a CPU is no copy. They
then follow the live ones, and both importance and penalty are always zero."""

from typing import Any

from avalanche.training.plugins import SynapticIntelligencePlugin


class RepairedSIPlugin(SynapticIntelligencePlugin):
    """Synaptic Intelligence that acts on a CPU, for a strategy with no other plugin of ours."""

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        with_copies(self, super().before_training_exp, strategy, **kwargs)

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        with_copies(self, super().before_training_iteration, strategy, **kwargs)


def with_copies(plugin: Any, callback: Any, strategy: Any, **kwargs: Any) -> None:
    callback(strategy, **kwargs)
    live = {parameter.data_ptr() for parameter in strategy.model.parameters()}
    for entry in (*plugin.ewc_data[0].values(), *plugin.syn_data["old_theta"].values()):
        if entry.data.data_ptr() in live:
            entry.data = entry.data.clone()
