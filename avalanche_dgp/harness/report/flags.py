"""Finds figures that cannot be true, and so point to a fault in an evaluation."""

import math
from collections.abc import Iterator
from itertools import pairwise

from avalanche_dgp.core.scores import POOLED
from avalanche_dgp.harness.report.groups import Group
from avalanche_dgp.harness.results import Result

_STANDARD_ERRORS = 3
# On the same samples, one long step may still beat many short ones on a few of them.
_LUCK = 1.0


def flags(group: Group) -> list[str]:
    name = f"{group.label} + {group.defense}"
    found = [f"{name}, seed {r.config.seed}: {problem}" for r in group.runs for problem in _of(r)]
    if group.repeats:
        found.append(f"{name}: {group.repeats} result(s) repeat a seed, and were left out.")
    return found


def _of(result: Result) -> Iterator[str]:
    yield from result.warnings
    accuracy = {name: score.acc for name, score in result.summary.items() if score.acc is not None}
    settings = result.config.attack_settings

    def exceeds(name: str, other: str, allowance: float = 0.0) -> bool:
        counts = [sum(result.sample_counts.get(n, [1])) for n in (name, other)]
        if counts[0] != counts[1]:  # on different samples, sampling noise is allowed for
            share = min(0.99, max(0.01, accuracy[other] / 100))
            allowance += _STANDARD_ERRORS * 100 * math.sqrt(share * (1 - share) / min(counts))
        return accuracy[name] > accuracy[other] + allowance + 1e-9

    for name, value in accuracy.items():
        if not 0 <= value <= 100:
            yield f"{name} accuracy is {value:.1f}, outside 0 to 100."
        if name not in ("clean", *POOLED) and "clean" in accuracy and exceeds(name, "clean"):
            yield f"{name} accuracy ({value:.1f}) is above clean ({accuracy['clean']:.1f})."
    measured = {name: attack for name, attack in settings.items() if name in accuracy}
    for weak, single_step in measured.items():
        for strong, attack in measured.items():
            if (
                single_step.kind == "fgsm"
                and attack.kind in ("pgd", "autoattack", "sieve")
                and attack.norm == single_step.norm
                and attack.reach >= single_step.eps - 1e-12
                and exceeds(strong, weak, _LUCK)
            ):
                yield (
                    f"{strong} ({accuracy[strong]:.1f}) is weaker than {weak} "
                    f"({accuracy[weak]:.1f}) with at least its budget. Suspect masked gradients."
                )
    curve = result.epsilon_curve.get("acc", [])
    if any(later > earlier + _LUCK for earlier, later in pairwise(curve)):
        yield "accuracy rises with the budget ε. Suspect masked gradients."
