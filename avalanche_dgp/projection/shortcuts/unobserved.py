"""Whether a gradient may be left out, or formed late, without anyone noticing."""

from avalanche.core import SupervisedPlugin
from avalanche.evaluation import PluginMetric
from avalanche.training.templates import SupervisedTemplate

from avalanche_dgp.integration.plugin import Strategy, overrides
from avalanche_dgp.runtime.distributed import is_distributed

CALLBACKS = "before_forward", "after_forward", "before_backward", "after_backward", "before_update"
_STAGES = "training_epoch", "criterion", "backward", "optimizer_step"


def is_unobserved(strategy: Strategy) -> bool:
    criterion, stages = strategy._criterion, [*_STAGES, *(f"_{name}" for name in CALLBACKS)]
    plugins = [p for p in strategy.plugins if not getattr(p, "leaves_gradients_alone", False)]
    metrics = strategy.evaluator.metrics
    return not (
        is_distributed()
        or any(overrides(strategy, stage, SupervisedTemplate) for stage in stages)
        or any(overrides(p, name, SupervisedPlugin) for p in plugins for name in CALLBACKS)
        or any(overrides(metric, name, PluginMetric) for metric in metrics for name in CALLBACKS)
    ) and (
        type(criterion).__module__.startswith("torch.nn")
        or getattr(criterion, "leaves_gradients_alone", False)
    )
