"""Counts the samples that a model gets right, clean and under attack."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch

from avalanche_dgp.attacks.base import Attack, budget_of, threat_of
from avalanche_dgp.attacks.foreign import as_attack
from avalanche_dgp.attacks.unmasking import FURTHER_ATTACKS, further_attack
from avalanche_dgp.core.scores import POOLED, pools
from avalanche_dgp.errors import OptionError, RobustnessWarning
from avalanche_dgp.integration.batches import Samples
from avalanche_dgp.metrics.scoring import CLEAN, Masks, Scorer, no_budget_error

Attacks = Attack | Iterable[Attack] | Mapping[str, Attack]


class Count(NamedTuple):
    correct: int
    total: int

    @property
    def accuracy(self) -> float:
        return self.correct / self.total


def measure_robustness(
    model: Any,
    dataset: Samples,
    attacks: Attacks,
    *,
    n_samples: int | Mapping[str, int | None] | None = None,
    seed: int = 0,
    batch_size: int = 256,
) -> dict[str, Count]:
    """Count the samples that are right when "clean", and that stay right under each attack.

    "union" counts those that withstand every attack, and "worst" every attack of one norm, both
    among the samples that all attacks saw. Further norms have "worst-l2" and "worst-l1".

    If the model's gradient misleads, further attacks take on each attack's survivors, and a
    `RobustnessWarning` says which of them found more.

    Args:
        model: a model, or a strategy. Under DDP, every rank must call this, and all get the sum.
            A `TaskRouter`'s sample must withstand the attack on every route within its reach, and
            "NAME-route-certified" counts the samples that have only one.
        n_samples: limits all counts, or each by name, to the start of one seeded random order.
    """
    return measure_together(model, [dataset], attacks, n_samples, [seed], batch_size)[0]


def measure_together(
    model: Any,
    datasets: Sequence[Samples],
    attacks: Attacks,
    n_samples: int | Mapping[str, int | None] | None,
    seeds: Sequence[int],
    batch_size: int,
    united: Sequence[str] = (),
) -> list[dict[str, Count]]:
    """`measure_robustness` for each data set and seed, in batches that mix the data sets.

    `united` names the attacks of "union", if those are not all.
    """
    attacks, scorer = named_attacks(attacks), Scorer(model, datasets, seeds, batch_size)
    names = [CLEAN, *attacks]
    limits = n_samples if isinstance(n_samples, Mapping) else dict.fromkeys(names, n_samples)
    right = scorer.withstood(attacks, {name: scorer.first(limits.get(name)) for name in names})
    if scorer.faults:
        right |= _attacked_further(scorer, attacks, right)
    for pool, members in pools({name: threat_of(a) for name, a in attacks.items()}).items():
        members = [name for name in members if name in united and pool == "union"] or members
        shared = min(len(right[name]) for name in attacks)
        right[pool] = torch.stack([right[name][:shared] for name in members]).all(0)
    counts: list[dict[str, Count]] = [{} for _ in datasets]
    for (name, mask), index in product(right.items(), range(len(datasets))):
        own = mask[scorer.owners[: len(mask)] == index]
        counts[index][name] = Count(int(own.sum()), len(own))
    return counts


def named_attacks(attacks: Attacks) -> dict[str, Attack]:
    if isinstance(attacks, Mapping):
        named = dict(attacks)
    else:
        named, seen = {}, Counter[str]()
        for attack in attacks if isinstance(attacks, Iterable) else [attacks]:
            name = getattr(attack, "__name__", type(attack).__name__).lower()
            seen[name] += 1
            named[name if seen[name] == 1 else f"{name}_{seen[name]}"] = attack
    if taken := named.keys() & {CLEAN, *POOLED}:
        raise OptionError(f"No attack may be named {min(taken)!r}. Rename it.")
    return {name: as_attack(attack) for name, attack in named.items()}


def _attacked_further(scorer: Scorer, attacks: Mapping[str, Attack], right: Masks) -> Masks:
    fault, finders = " and ".join(sorted(scorer.faults)), []
    # A grid of rotations reads no gradient.
    if not (attacks := {n: a for n, a in attacks.items() if threat_of(a) != "spatial"}):
        return {}
    for name, attack in attacks.items():
        if budget_of(attack) is None:
            raise no_budget_error(name, attack, f"nothing can make up for the fact that {fault}")
    left = {name: right[name] for name in attacks}
    for kind in FURTHER_ATTACKS:
        found = scorer.withstood({n: further_attack(kind, a) for n, a in attacks.items()}, left)
        if any(not found[name].equal(left[name]) for name in attacks):
            finders.append(kind)
        left = {name: found[name] for name in attacks}
    warnings.warn(
        f"Attacks were misled, since {fault}. Each figure counts only what withstood further "
        f"attacks too, of which these found more: {', '.join(finders) or 'none'}.",
        RobustnessWarning,
        stacklevel=3,
    )
    return left
