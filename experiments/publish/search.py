"""What the search for the robust CIFAR-100 table chose, replayed on its committed trials."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from avalanche_dgp.harness.report import Group
from experiments.robust_cifar100_search import LADDERS, trial, tuned

from .cells import grid, method_name


def winners(groups: Sequence[Group]) -> dict[str, dict[str, Any]]:
    scores = {group.config.fingerprint(): group.score("pgd", "acc").mean for group in groups}

    def score(method: str, settings: dict[str, Any]) -> float:
        return scores[trial(method, {"precision": "bfloat16"}, settings).fingerprint()]

    return {method: tuned(method, partial(score, method)) for method in LADDERS}


def search(groups: Sequence[Group]) -> str:
    rows = [["Method", "Trials", "Chosen"]]
    for method, best in winners(groups).items():
        chosen = ", ".join(f"`{key.rpartition('.')[2]}={value:g}`" for key, value in best.items())
        rows.append([method_name(method), str(sum(g.method == method for g in groups)), chosen])
    return grid(rows)
