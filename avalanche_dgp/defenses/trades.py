"""TRADES (Zhang et al. 2019)."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from avalanche.models import avalanche_forward
from torch import Tensor

from avalanche_dgp.attacks import Attack, AutoAttack, Sieve, Square, Transfer
from avalanche_dgp.attacks.base import Forward
from avalanche_dgp.defenses.adversarial_training import AdversarialTrainingPlugin, with_pgd
from avalanche_dgp.defenses.compatibility import NO_EXTRA_LOSS
from avalanche_dgp.defenses.threats import Threats, in_force
from avalanche_dgp.errors import IncompatibleError
from avalanche_dgp.integration.adapter import logits_of
from avalanche_dgp.integration.batches import Batch, current_batch, replace_input
from avalanche_dgp.integration.plugin import Strategy, refuse
from avalanche_dgp.integration.replay import replays_apart
from avalanche_dgp.integration.structure import local_model
from avalanche_dgp.registry import DEFENSES
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.patching import patched
from avalanche_dgp.runtime.randomness import generator

_REFUSALS = NO_EXTRA_LOSS | {"MIRPlugin": "MIR replays within its own loss, and so without TRADES"}
# The divergence has no gradient at the input itself, so it is taken from a point beside that.
_NUDGE = 0.001
_NEED_A_MISTAKE = {kind.__name__ for kind in (AutoAttack, Sieve, Square, Transfer)}
_NEED_A_MISTAKE |= {"APGD", "APGDT", "FAB"}


class TRADESPlugin(AdversarialTrainingPlugin):
    """Trains on clean inputs, and adds `weight` times the KL divergence from the clean prediction
    to the attacked one. The attack makes that divergence large.

    Its other arguments are those of `AdversarialTrainingPlugin`.
    """

    def __init__(self, attack: Threats, *, weight: float = 6.0, **others: Any) -> None:
        super().__init__(attack, **others)
        self.weight = options.number("weight", weight)
        for each in in_force(attack, "all", 0):
            if (name := type(getattr(each, "attack", each)).__name__) in _NEED_A_MISTAKE:
                raise IncompatibleError(
                    f"{name} looks for a wrong class, and TRADES for a large divergence. Give it "
                    "PGD, FGSM, Patch or Spatial."
                )

    def before_training(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        refuse(self, strategy, _REFUSALS)
        super().before_training(strategy)

    def before_training_iteration(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        self._choose_attack(strategy)

    def after_forward(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """The clean error says nothing of the attack."""

    def before_backward(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        batch, model = current_batch(strategy), local_model(strategy)
        replace_input(strategy, self._attacked(strategy, batch))
        with patched(strategy, "model", model):  # a second pass through DDP would rewrite buffers
            attacked = logits_of(strategy.forward())
        replace_input(strategy, batch.x)
        self._lottery.note(attacked, batch.y)
        penalty = divergence(logits_of(strategy.mb_output), attacked).mean()
        if replays_apart(strategy):
            stored = strategy.mb_buffer_x, strategy.mb_buffer_y, strategy.mb_buffer_tid
            x = self._attacked(strategy, Batch.read(stored, strategy), "replay")
            attacked = logits_of(avalanche_forward(model, x, stored[2]))
            penalty = (penalty + divergence(logits_of(strategy.mb_buffer_out), attacked).mean()) / 2
        strategy.loss = strategy.loss + self.weight * penalty

    def _run(self, attack: Attack, forward: Forward, x: Tensor, y: Tensor) -> Tensor:
        with torch.no_grad():
            nudge = torch.randn(x.shape[1:], generator=generator("trades", self._step_seed))
            clean = forward(x + _NUDGE * nudge.to(x, non_blocking=True))
        return attack(partial(_as_two_classes, clean, forward), x, torch.zeros_like(y))


def _as_two_classes(clean: Tensor, forward: Forward, x: Tensor) -> Tensor:
    """Whatever attack makes the second class likelier raises the divergence."""
    if len(x) != len(clean):
        raise IncompatibleError("TRADES needs an attack that keeps its batch whole, such as PGD.")
    return F.pad(divergence(clean, forward(x))[:, None], (1, 0))


def divergence(clean: Tensor, attacked: Tensor) -> Tensor:
    p, q = (logits.float().log_softmax(1).clamp(min=-1e4) for logits in (clean, attacked))
    return (p.exp() * (p - q)).sum(1)


@DEFENSES.register("trades")
def for_the_bench(
    *, weight: float = 6.0, threats: Threats | None = None, seed: int = 0, **others: Any
) -> TRADESPlugin:
    plain = with_pgd(threats=threats, **others)
    return TRADESPlugin(
        plain.attack, weight=weight, against=plain.against, warmup=plain.warmup, seed=seed
    )
