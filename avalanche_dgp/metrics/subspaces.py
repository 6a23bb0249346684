"""The sizes of the protected subspaces, and Space Decoupling's influence scores."""

from typing import Any

from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue

from avalanche_dgp.errors import IncompatibleError
from avalanche_dgp.integration.plugin import Strategy


class _MemoryMetric(PluginMetric[dict[str, float]]):
    """Reports after each task that the strategy's plugin has added to its memory."""

    # Metrics do not import plugins, so they find theirs by a method that only it has.
    method: str
    example: str

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self._values: dict[str, float] = {}
        self._tasks_reported = 0

    def result(self) -> dict[str, float]:
        return self._values

    def read(self, plugin: Any) -> dict[str, float]:
        raise NotImplementedError

    def before_training(self, strategy: Strategy) -> None:
        self._plugin(strategy)

    def after_training_exp(self, strategy: Strategy) -> list[MetricValue]:
        plugin = self._plugin(strategy)
        if plugin.state.tasks_seen == self._tasks_reported:
            return []
        self._tasks_reported, self._values = plugin.state.tasks_seen, self.read(plugin)
        step = strategy.clock.train_iterations
        return [MetricValue(self, name, value, step) for name, value in self._values.items()]

    # A plugin that was appended after the evaluator has its turn after ours.
    after_training = before_training_exp = after_training_exp

    def _plugin(self, strategy: Strategy) -> Any:
        for plugin in strategy.plugins:
            if hasattr(plugin, self.method):
                return plugin
        raise IncompatibleError(f"The metric {self} needs a plugin such as {self.example}.")


class SubspaceSize(_MemoryMetric):
    method, example = "subspace_sizes", "DGPPlugin()"

    def __str__(self) -> str:
        return "Subspace_Size"

    def read(self, plugin: Any) -> dict[str, float]:
        return {f"{self}/{layer}": size for layer, size in plugin.subspace_sizes().items()}


class DecoupledSpaces(_MemoryMetric):
    method, example = "decoupled_spaces", "SpaceDecouplingPlugin()"

    def __str__(self) -> str:
        return "Space_Decoupling"

    def read(self, plugin: Any) -> dict[str, float]:
        values = {}
        for layer, spaces in plugin.decoupled_spaces().items():
            for space, (size, influence) in spaces.items():
                values[f"{space.title()}_Size/{layer}"] = size
                values[f"{space.title()}_Influence/{layer}"] = influence
        return values


def subspace_size_metrics() -> list[PluginMetric]:
    """`Subspace_Size/LAYER`: the number of protected directions, after each task."""
    return [SubspaceSize()]


def space_decoupling_metrics() -> list[PluginMetric]:
    """`{Stability,Plasticity}_{Size,Influence}/LAYER`, after each task."""
    return [DecoupledSpaces()]
