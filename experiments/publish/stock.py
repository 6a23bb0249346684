"""The tables of Avalanche's own models and streams."""

import json
from statistics import mean

from experiments.stock_matrix import CELLS, REHEARSED, Cell

from .cells import RESULTS, grid

Scores = dict[str, dict[str, float]]
_HEADER = ["Model", "Stream", "Task labels", "No plugin", "DGP", "Soft DGP"]


def matrix() -> str:
    rows = [[*_HEADER, "Missed goals"]]
    return grid(rows + [[*_row(cell), "; ".join(misses(cell, _scores(cell)))] for cell in CELLS])


def short_matrix() -> str:
    return grid([_HEADER, *(_row(cell) for cell in CELLS if "MLP" in cell.model)])


def rehearsal() -> str:
    names = ["replay", "replay+dgp", "replay+soft-dgp"]
    return grid([["Replay alone", "With DGP", "With soft DGP"], _shown(REHEARSED, names)])


def misses(cell: Cell, scores: Scores) -> list[str]:
    alone, found = scores["none"], []
    for method, name, slack in [("dgp", "DGP", 2), ("soft-dgp", "soft DGP", 1)]:
        own, is_soft = scores[method], method == "soft-dgp"
        cost = max(alone[kind] - own[kind] for kind in ("clean", "pgd"))
        if (is_soft or cell.has_labels) and cost > slack:
            found.append(f"{name} costs {cost:.1f}")
        if (cell.has_labels or cell.stream == "Permuted") and own["lost"] > 3:
            found.append(f"{name} forgets {own['lost']:.1f}")
        if is_soft and "router" in scores and own["pgd"] < scores["router"]["pgd"]:
            found.append(f"a router by hand leads by {scores['router']['pgd'] - own['pgd']:.1f}")
        goals = {"clean": 88, "pgd": 60} if is_soft else {"clean": 75}
        if cell.stream == "Split" and not cell.has_labels:
            found += [f"{name} under {goal}" for kind, goal in goals.items() if own[kind] < goal]
    return found


def _scores(cell: Cell) -> Scores:
    runs = [json.loads(path.read_text("utf-8")) for path in RESULTS.glob("stock-matrix/*.json")]
    own = [run["scores"] for run in runs if cell == tuple(map(run.get, Cell._fields))]
    return {m: {k: mean(run[m][k] for run in own) for k in own[0][m]} for m in own[0]}


def _shown(cell: Cell, methods: list[str]) -> list[str]:
    return ["{clean:.0f} / {pgd:.0f}".format(**_scores(cell)[method]) for method in methods]


def _row(cell: Cell) -> list[str]:
    labels = "yes" if cell.has_labels else "no"
    return [f"`{cell.model}`", cell.stream, labels, *_shown(cell, ["none", "dgp", "soft-dgp"])]
