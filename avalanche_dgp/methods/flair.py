"""FLAIR (Cho et al. 2023): robust class-incremental learning by distillation."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from avalanche.training.plugins import ReplayPlugin
from torch import Tensor, nn

from avalanche_dgp.errors import IncompatibleError, OptionError
from avalanche_dgp.integration.adapter import logits_of
from avalanche_dgp.integration.batches import current_batch
from avalanche_dgp.integration.lifetimes import lifetimes
from avalanche_dgp.integration.plugin import Plugin, Strategy
from avalanche_dgp.integration.structure import local_model
from avalanche_dgp.registry import METHODS
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.patching import patched


class FLAIRPlugin(Plugin):
    """Replaces the strategy's loss. Add `AdversarialTrainingPlugin`, and replay if you may.

    New classes learn by binary cross-entropy, and old ones from the previous model, each in
    proportion to their number.

    Args:
        alpha: the weight of the old model's outputs on the attacked inputs.
        beta: the weight of the KL term between the two models' f(x_adv) − f(x).
    """

    leaves_gradients_alone = True

    def __init__(self, *, alpha: float = 1.0, beta: float = 1.0) -> None:
        super().__init__()
        self.alpha, self.beta = options.number("alpha", alpha), options.number("beta", beta)
        self.old_classes: list[int] = []

    def state_dict(self) -> dict[str, Any]:
        return {"old_classes": self.old_classes}

    def load_state_dict(self, state: Mapping[str, Any], model: nn.Module | None = None) -> None:
        self.old_classes = list(state["old_classes"])

    def before_training_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        new = sorted(map(int, strategy.experience.classes_in_this_experience))
        if set(new) & set(self.old_classes):
            raise IncompatibleError(
                "FLAIR needs new class numbers in each experience. Use scenario=class, or Replay."
            )
        teacher = copy.deepcopy(local_model(strategy)).eval() if self.old_classes else None
        unpack, clean = strategy._unpack_minibatch, [torch.empty(0)]

        def noting() -> None:  # before any plugin can attack the inputs
            unpack()
            clean[0] = strategy.mb_x

        def loss(usual: Callable[[], Tensor]) -> Tensor:
            return self._loss(strategy, teacher, clean[0], new) if strategy.is_training else usual()

        patches = lifetimes(strategy).experience
        patches.enter_context(patched(strategy, "_unpack_minibatch", noting))
        patches.enter_context(patched(strategy, "criterion", partial(loss, strategy.criterion)))

    def after_training_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        new = map(int, strategy.experience.classes_in_this_experience)
        self.old_classes = sorted([*self.old_classes, *new])

    def _loss(
        self, strategy: Strategy, teacher: nn.Module | None, clean: Tensor, new: list[int]
    ) -> Tensor:
        batch, logits, old = (
            current_batch(strategy),
            logits_of(strategy.mb_output),
            self.old_classes,
        )
        targets = (batch.y[:, None] == batch.y.new_tensor(new)).to(logits)
        loss = F.binary_cross_entropy_with_logits(logits[:, new], targets)
        if teacher is None:
            return loss
        with torch.no_grad():
            taught, taught_clean = (batch.call(teacher)(x)[:, old] for x in (batch.x, clean))
        kept = F.binary_cross_entropy_with_logits(logits[:, old], taught.sigmoid())
        change = logits[:, old] - batch.call(strategy.model)(clean)[:, old]
        flatness = F.kl_div(
            change.log_softmax(1), (taught - taught_clean).softmax(1), reduction="batchmean"
        )
        share = len(old) / (len(old) + len(new))
        return (1 - share) * loss + self.alpha * share * kept + self.beta * flatness


@METHODS.register("flair")
def with_replay(
    config: Any, *, mem_size: int = 2000, alpha: float = 1.0, beta: float = 1.0
) -> list[Any]:
    if "flair" in config.sections and config.scenario != "class":
        raise OptionError(
            "FLAIR needs new classes in each task. Set scenario=class, or use replay."
        )
    replay = [ReplayPlugin(mem_size)] if options.whole("mem_size", mem_size, low=0) else []
    return [*replay, FLAIRPlugin(alpha=alpha, beta=beta)]
