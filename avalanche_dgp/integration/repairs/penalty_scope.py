"""Keeps the penalties of EWC and SI to the layers that tasks share."""

from typing import Any

from avalanche.training.plugins import EWCPlugin, SynapticIntelligencePlugin

from avalanche_dgp.integration.plugin import Plugin, Strategy
from avalanche_dgp.integration.structure import per_task_modules
from avalanche_dgp.runtime.options import matches, require_match


class SharedLayersOnly(Plugin):
    """Goes before `method`. No task of the bench returns, so its own layers never move again.

    Their penalty is then always zero, yet on ten MNIST tasks they hold 97% of the weights. The
    pattern `only` narrows EWC's penalty further.
    """

    def __init__(self, method: EWCPlugin | SynapticIntelligencePlugin, only: str = "*") -> None:
        super().__init__()
        self.method, self.only = method, only

    def before_training_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        model = strategy.model
        require_match("only", self.only, [name for name, _ in model.named_parameters()])
        per_task = per_task_modules(model)
        prefixes = tuple(f"{name}." for name, module in model.named_modules() if module in per_task)
        if isinstance(self.method, EWCPlugin):
            for table in (*self.method.saved_params.values(), *self.method.importances.values()):
                for name in [
                    n for n in table if n.startswith(prefixes) or not matches(n, self.only)
                ]:
                    del table[name]
        else:
            self.method.excluded_parameters |= {f"{prefix}*" for prefix in prefixes}
