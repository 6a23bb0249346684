"""Adversarial training (Madry et al. 2018)."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from avalanche.models import MultiTaskModule
from torch import Tensor

from avalanche_dgp.attacks import PGD, Attack, Patch, Spatial
from avalanche_dgp.attacks.base import (
    Forward,
    PerChannel,
    Ranges,
    check_range,
    in_pixels,
    ranges_noted,
)
from avalanche_dgp.attacks.foreign import as_attack
from avalanche_dgp.defenses.compatibility import NO_GRADIENTS
from avalanche_dgp.defenses.threats import (
    AGAINST,
    Lottery,
    Threats,
    by_experience,
    for_training,
    in_force,
)
from avalanche_dgp.errors import OptionError
from avalanche_dgp.integration import online
from avalanche_dgp.integration.adapter import ActiveLogits, Task, logits_of
from avalanche_dgp.integration.batches import Batch, current_batch, replace_input
from avalanche_dgp.integration.lifetimes import lifetimes
from avalanche_dgp.integration.plugin import Plugin, Strategy, class_names, refuse
from avalanche_dgp.integration.replay import replayed_inputs_changed
from avalanche_dgp.integration.structure import local_model
from avalanche_dgp.layers.stem import fast_stems
from avalanche_dgp.registry import DEFENSES
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.modes import constant_weights, evaluating
from avalanche_dgp.runtime.patching import patched
from avalanche_dgp.runtime.randomness import derive_seed, generator

_REFUSALS = NO_GRADIENTS | {
    name: f"{name} predicts by class means, which it has only after it has learnt a class"
    for name in ("ICaRL", "SCR", "CoPE")
}


class AdversarialTrainingPlugin(Plugin):
    """Replaces each training sample, replayed ones included, by its adversarial version.

    Args:
        attack: such as `PGD(eps=0.1, step_size=0.06, steps=2)`. Single steps tend to collapse.
            It may be a list, or a mapping from the experience, counted from 0, at which attacks
            become known. A step runs one of them, and more often those that are new or do harm.
        against: the attacks that are "known" so far, the "newest" alone, or "all" from the start.
        warmup: the share of each experience's steps over which the perturbation grows from nothing
            to its full size. A fresh first layer under protected ones learns far better this way.
        mean, std: the data's normalisation, if any, so that the attack's eps stays in pixels.
        seed: seeds the attacks' random choices, which differ from step to step.
    """

    leaves_gradients_alone = True

    def __init__(
        self,
        attack: Threats,
        *,
        against: str = "known",
        warmup: float = 0.0,
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        for each in in_force(attack, "all", 0):
            in_pixels(as_attack(each), mean, std)
        self.against = options.choice("against", against, AGAINST)
        self.attack, self.mean, self.std = attack, mean, std
        self.warmup = options.number("warmup", warmup, high=1)
        self.seed = options.whole("seed", seed, low=0)
        self._logits: dict[Any, ActiveLogits] = {}
        self._ranges: Ranges = {}
        self._attacks: list[Attack] = []

    def attacks(self, strategy: Strategy) -> list[Attack]:
        """Those that the present experience trains on."""
        return in_force(self.attack, self.against, self._place(strategy))

    def before_training(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        refuse(self, strategy, _REFUSALS)
        super().before_training(strategy)

    def before_training_epoch(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        self._logits, self._experience, self._lottery = {}, self._place(strategy), Lottery(0)

    def before_training_iteration(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        self._choose_attack(strategy)
        attacked, step = self._attacked(strategy, current_batch(strategy)), lifetimes(strategy).step
        replace_input(strategy, attacked)

        def replayed(loaded: Any) -> Tensor:
            return self._attacked(strategy, Batch.read(loaded, strategy, strategy.device), "replay")

        step.enter_context(replayed_inputs_changed(strategy, replayed))
        forward = partial(self._forward_with_additions, strategy, strategy.forward, attacked)
        step.enter_context(patched(strategy, "forward", forward))

    def after_forward(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        if self._attacks[1:] and strategy.mb_output is not None:
            logits = logits_of(strategy.mb_output)
            if len(logits) == len(strategy.mb_y):  # LaMAML's is of a part of the batch
                self._lottery.note(logits, strategy.mb_y)

    def after_training_epoch(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        self._logits = {}
        self._check_ranges()

    def _check_ranges(self) -> None:
        while self._ranges:
            check_range(*self._ranges.popitem())

    def _place(self, strategy: Strategy) -> float:
        if not isinstance(self.attack, Mapping) or "JointTraining" in class_names([strategy]):
            return math.inf
        place = online.position_in_stream(experience := strategy.experience)
        # The same experience may be trained again, for a new threat.
        return (
            place if online.is_online(experience) else max(place, strategy.clock.train_exp_counter)
        )

    def _choose_attack(self, strategy: Strategy) -> None:
        """`attack` is read anew, as a schedule of the user's may have replaced it."""
        self._attacks = in_force(self.attack, self.against, self._experience)
        if len(self._attacks) != len(self._lottery.errors):
            self._lottery = Lottery(len(self._attacks))
        self._step_seed = self.seed, strategy.clock.train_iterations
        if self._attacks[1:]:
            older = in_force(self.attack, self.against, self._experience - 1)
            newcomers = len(self._attacks) - len(older) if self.against == "known" else 0
            self._lottery.draw(generator("threat", *self._step_seed), newcomers)

    def _forward_with_additions(
        self, strategy: Strategy, forward: Callable[[], Any], attacked: Tensor
    ) -> Any:
        """DER and generative replay add samples to the minibatch after we have had our turn."""
        if strategy.is_training and len(strategy.mb_x) > len(attacked):
            batch = current_batch(strategy)
            added = ~torch.isin(_checksums(batch.x), _checksums(attacked)).cpu()
            x = batch.x.detach().clone()
            x[added] = self._attacked(strategy, batch.select(added), "replay")
            replace_input(strategy, x.requires_grad_(batch.x.requires_grad))
        return forward()

    def _attacked(self, strategy: Strategy, batch: Batch, *purpose: str) -> Tensor:
        if not self._attacks:
            return batch.x
        attack, model = self._attacks[self._lottery.drawn], local_model(strategy)
        if isinstance(attack, PGD | Patch | Spatial):
            step = strategy.clock.train_iterations
            attack = replace(attack, seed=derive_seed(self.seed, attack.seed, step, *purpose))
        attack, clean = in_pixels(as_attack(attack), self.mean, self.std), batch.x.detach()
        x, y = clean.clone(), batch.classes("Adversarial training")
        batch = Batch(
            clean.clone(), y, _task_of(strategy, batch), batch.extras, torch.arange(len(x))
        )
        # In eval mode, so that the attack moves no running statistics.
        with (
            evaluating(model),
            constant_weights(model),
            fast_stems(model),
            ranges_noted(self._ranges),
        ):
            for part in batch.for_attacks():
                if part.task not in self._logits:
                    self._logits[part.task] = ActiveLogits.find(
                        model, part.task, part.x, part.extras
                    )
                logits = self._logits[part.task].given(part.extras)
                if len(logits.units) > 1:
                    found = self._run(attack, logits, part.x, logits.labels(part.y))
                    x[part.places] = found.detach()
        if strategy.clock.train_epoch_iterations == 0:
            self._check_ranges()
        share = self._share_of_perturbation(strategy)
        return x if share == 1 else torch.lerp(clean, x, share)

    def _run(self, attack: Attack, forward: Forward, x: Tensor, y: Tensor) -> Tensor:
        return attack(forward, x, y)

    def _share_of_perturbation(self, strategy: Strategy) -> float:
        """This step counts as done, so an online experience of one step is attacked in full."""
        if not self.warmup:
            return 1.0
        clock, steps = strategy.clock, len(strategy.dataloader)
        epochs_done = clock.train_exp_epochs + (clock.train_epoch_iterations + 1) / steps
        return min(1.0, epochs_done / (self.warmup * strategy.train_epochs))


@DEFENSES.register("adversarial")
def with_pgd(
    *,
    eps: Any = None,
    step_size: float | None = None,
    steps: int = 2,
    norm: str = "linf",
    keep_worst: bool = True,
    warmup: float = 0.0,
    against: str = "known",
    threats: Threats | None = None,
    seed: int = 0,
) -> AdversarialTrainingPlugin:
    """It trains on the config's `threats`, or else on the PGD of these options."""
    attacks: Threats
    if not threats:
        attacks = PGD(eps=eps, step_size=step_size, steps=steps, norm=norm, keep_worst=keep_worst)
    elif (eps, step_size, norm) != (None, None, "linf"):
        raise OptionError("The threats bring their budgets. Set eps and step_size to null.")
    else:
        attacks = {
            at: [for_training(attack, options.whole("steps", steps), keep_worst) for attack in own]
            for at, own in by_experience(threats).items()
        }
    return AdversarialTrainingPlugin(attacks, against=against, warmup=warmup, seed=seed)


def _task_of(strategy: Strategy, batch: Batch) -> Task:
    """Without a look at the labels where that can be avoided, since it makes a GPU wait."""
    if not isinstance(local_model(strategy), MultiTaskModule):
        return None
    labels, task = getattr(strategy, "known_task", (None, None))
    return task if labels is batch.task else batch.task


def _checksums(x: Tensor) -> Tensor:
    return x.detach().flatten(1).float().contiguous().view(torch.int32).sum(1)
