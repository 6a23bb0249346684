"""Counts the samples that a model gets right, clean and under attack."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avalanche_dgp.attacks.base import Attack, Forward, ball, budget_of, check_input
from avalanche_dgp.attacks.foreign import as_attack
from avalanche_dgp.attacks.gradient import FGSM, nan_gradient_error
from avalanche_dgp.errors import DataError, DivergenceError, IncompatibleError, OptionError
from avalanche_dgp.integration.adapter import ActiveLogits, predicting
from avalanche_dgp.integration.batches import Batch, Samples, random_subset, task_batches
from avalanche_dgp.integration.structure import local_model
from avalanche_dgp.metrics.masking import PROBED_SAMPLES, batch_statistics_named, warn_of_masking
from avalanche_dgp.models.router import TaskRouter
from avalanche_dgp.runtime.distributed import on_all_ranks, own_share
from avalanche_dgp.runtime.modes import constant_weights, differentiable, evaluating
from avalanche_dgp.runtime.randomness import private_randomness

CLEAN, WORST, CERTIFIED = "clean", "worst", "-route-certified"
Attacks = Attack | Iterable[Attack] | Mapping[str, Attack]


class Count(NamedTuple):
    correct: int
    total: int

    @property
    def accuracy(self) -> float:
        return self.correct / self.total


@differentiable()
def measure_robustness(
    model: Any,
    dataset: Samples,
    attacks: Attacks,
    *,
    n_samples: int | Mapping[str, int | None] | None = None,
    seed: int = 0,
    batch_size: int = 256,
    cap_worst: bool = True,
) -> dict[str, Count]:
    """Counts for "clean", for each attack, and for the "worst" case over the attacks.

    A sample withstands an attack if it is right both before and after it. `n_samples` limits all
    counts, or each by name, to the start of one seeded random order. Beside L∞ attacks, those in
    L2 have a "worst-l2" of their own. Under DDP, every rank must call this, and all get the sum.

    Where attacks see different numbers of samples, "worst" is an estimate, and is capped at each
    attack's accuracy. Before averaging many, set `cap_worst=False`: each cap takes bad luck along.

    A `TaskRouter`'s sample must withstand the attack on every route within its reach.
    "NAME-route-certified" counts the samples that have only one.

    `model` may be a strategy, which CoPE needs, since it keeps its prototypes outside the model.
    A `RobustnessWarning` tells of a gradient that misleads attacks, and of batch statistics.
    """
    attacks = named_attacks(attacks)
    _, right = withstood(model, dataset, attacks, n_samples, seed, batch_size)
    counts = {name: Count(int(mask.sum()), len(mask)) for name, mask in right.items()}
    by_norm = defaultdict(list)
    for name, attack in attacks.items():
        by_norm[getattr(budget_of(attack), "norm", "linf")].append(right[name])
    for norm, masks in sorted(by_norm.items(), reverse=True):
        counts[f"{WORST}-{norm}" if WORST in counts else WORST] = _worst(masks, cap_worst)
    return counts


def is_worst(name: str) -> bool:
    return name in (WORST, f"{WORST}-l2")


def named_attacks(attacks: Attacks) -> dict[str, Attack]:
    if isinstance(attacks, Mapping):
        named = dict(attacks)
    else:
        named, seen = {}, Counter[str]()
        for attack in attacks if isinstance(attacks, Iterable) else [attacks]:
            name = getattr(attack, "__name__", type(attack).__name__).lower()
            seen[name] += 1
            named[name if seen[name] == 1 else f"{name}_{seen[name]}"] = attack
    if CLEAN in named or any(map(is_worst, named)):
        raise OptionError(f"No attack may be named {CLEAN!r} or {WORST!r}. Rename it.")
    return {name: as_attack(attack) for name, attack in named.items()}


def _worst(masks: list[Tensor], is_capped: bool) -> Count:
    """An attack on fewer samples tells what share it breaks of those that others have left."""
    masks = sorted(masks, key=len, reverse=True)
    total, share, left = len(masks[0]), Fraction(1), torch.ones_like(masks[0])
    for mask in masks:
        before, left = left[: len(mask)], left[: len(mask)] & mask
        share *= Fraction(int(left.sum()), int(before.sum())) if before.any() else 1
    if is_capped:
        share = min(share, *(Fraction(int(mask.sum()), len(mask)) for mask in masks))
    return Count(int(share * total), total)


def withstood(
    model: Any,
    dataset: Samples,
    attacks: Mapping[str, Attack],
    n_samples: int | Mapping[str, int | None] | None,
    seed: int,
    batch_size: int,
) -> tuple[list[int], dict[str, Tensor]]:
    """The samples' indices, and for "clean" and each attack which of them stay right."""
    if len(dataset) == 0:
        raise DataError("There are no samples to evaluate. Leave this experience out.")
    names, network = [CLEAN, *attacks], local_model(model)
    given = n_samples if isinstance(n_samples, Mapping) else dict.fromkeys(names, n_samples)
    limits = {name: min(given.get(name) or len(dataset), len(dataset)) for name in names}
    if is_routed := isinstance(network, TaskRouter) and network.pinned_route is None:
        limits |= {name + CERTIFIED: limits[name] for name in attacks}
    order = random_subset(len(dataset), max(limits.values()), "evaluation", seed)
    position = {index: place for place, index in enumerate(order)}
    right = {name: torch.zeros(limit, dtype=torch.bool) for name, limit in limits.items()}

    def own_share_of_samples() -> dict[str, Tensor]:
        scorer = _Scorer(network)
        with (
            constant_weights(network),
            evaluating(network),
            predicting(model),
            batch_statistics_named(network) if attacks else nullcontext(),
            private_randomness("robustness", seed),
        ):
            loaded = task_batches(dataset, own_share(order), batch_size, model)
            for batch in (part for whole in loaded for part in whole.for_attacks()):
                places = torch.tensor([position[index] for index in batch.places.tolist()])
                batch = batch._replace(y=batch.classes("Accuracy under attack"), places=places)
                (scorer.on_every_route if is_routed else scorer)(batch, attacks, right)
        return right

    for part in on_all_ranks(own_share_of_samples):
        right = {name: right[name] | part[name] for name in right}
    return order, right


class _Scorer:
    """Fills `right` in, a batch at a time. It checks each task's gradients once."""

    def __init__(self, network: Any) -> None:
        self._network = network
        self._logits: dict[Any, ActiveLogits] = {}
        self._probed: set[Any] = set()

    def __call__(
        self, batch: Batch, attacks: Mapping[str, Attack], right: dict[str, Tensor]
    ) -> None:
        if (task := batch.task) not in self._logits:
            self._logits[task] = ActiveLogits.find(self._network, task, batch.x, batch.extras)
        forward = self._logits[task].given(batch.extras)
        survivors = _score(
            forward, batch._replace(y=(y := forward.labels(batch.y))), attacks, right
        )
        if task not in self._probed and len(chosen := survivors.nonzero()[:PROBED_SAMPLES, 0]):
            self._probed.add(task)
            warn_of_masking(forward, batch.x, y, chosen)

    def on_every_route(
        self, batch: Batch, attacks: Mapping[str, Attack], right: dict[str, Tensor]
    ) -> None:
        """Each route is attacked in the whole ball, wherever it is taken: the safe side."""
        router, is_right = self._network, _predict(self._network, batch.x).eq(batch.y).cpu()
        right[CLEAN][batch.places[is_right & (batch.places < len(right[CLEAN]))]] = True
        for name, attack in attacks.items():
            if (budget := budget_of(attack)) is None:
                raise IncompatibleError(
                    f"The attack {name!r} states no budget, so the routes within its reach are "
                    "unknown. Make it a subclass of BoundedAttack, or use one of ours."
                )
            check_input(attack, batch.x)
            if not (is_due := batch.places < len(right[name])).any():
                continue
            own, left = batch.select(is_due), is_right[is_due]
            reach = router.reachable(*ball(attack, own.x), budget.norm).cpu()
            right[name + CERTIFIED][own.places] = reach.sum(1) == 1
            for route in range(router.n_routes):
                if count := int((members := left & reach[:, route]).sum()):
                    found = {name: torch.zeros(count, dtype=torch.bool)}
                    part = own.select(members)._replace(task=route, places=torch.arange(count))
                    with router.pinned(route):
                        self(part, {name: attack}, found)
                    left[members] = found[name]
            right[name][own.places] = left


def _score(
    logits: ActiveLogits, batch: Batch, attacks: Mapping[str, Attack], right: dict[str, Tensor]
) -> Tensor:
    """Fills `right` in. Returns which of the batch's samples withstood some attack."""
    y, places, survivors = batch.y, batch.places, torch.zeros(len(batch.y), dtype=torch.bool)
    if len(logits.units) == 0:  # a head that is not trained yet gets nothing right
        return survivors
    wanted = {n: a for n, a in attacks.items() if bool((places < len(right[n])).all())}
    predictions, early = _clean_pass(logits, batch.x, y, wanted)
    correct = predictions.eq(y).cpu()
    for name, mask in right.items():
        chosen = correct & (places < len(mask))
        if name != CLEAN and name not in early and not chosen.all():
            check_input(attacks[name], batch.x)  # even where no sample is left to attack
        if name == CLEAN or len(logits.units) == 1 or not chosen.any():
            mask[places[chosen]] = True
            continue
        members = slice(None) if chosen.all() else chosen
        x, labels = batch.x[members], y[members]
        with torch.enable_grad():
            adversarial = (
                early[name][members] if name in early else attacks[name](logits, x.clone(), labels)
            )
        if not isinstance(adversarial, Tensor) or adversarial.shape != x.shape:
            raise IncompatibleError(
                f"The attack {name!r} must return a tensor shaped like its input."
            )
        if not adversarial.sum().isfinite():
            raise nan_gradient_error()
        mask[places[chosen]] = withstood = _predict(logits, adversarial).eq(labels).cpu()
        survivors[chosen] |= withstood
    return survivors


def _clean_pass(
    logits: ActiveLogits, x: Tensor, y: Tensor, attacks: Mapping[str, Attack]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The clean predictions. FGSM's only forward pass gives them too, so it comes along here."""
    outputs: list[Tensor] = []

    def noting(inputs: Tensor) -> Tensor:
        outputs.append(_checked(logits(inputs)))
        return outputs[-1]

    for name, attack in attacks.items():
        if type(attack) is FGSM and attack.eps > 0 and len(logits.units) > 1:
            adversarial = attack(noting, x, y.clamp(min=0))
            return outputs[0].argmax(1), {name: adversarial}
    return _predict(logits, x), {}


@torch.no_grad()
def _predict(logits: Forward, x: Tensor) -> Tensor:
    return _checked(logits(x)).argmax(1)


def _checked(output: Tensor) -> Tensor:
    if not output.isfinite().all():
        raise DivergenceError(
            "The model's output is NaN or infinite, so no accuracy can be given. Check the data "
            "for NaN, or train again with a lower learning rate or IGR weight."
        )
    return output
