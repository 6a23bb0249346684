"""The tables of adapters on a pretrained model."""

import json
from collections.abc import Sequence

from avalanche_dgp.harness.report import Group
from avalanche_dgp.harness.results import run_directory

from .cells import RESULTS, grid, method_name, score
from .searches import trials_in_rows

_NAMES = {"sgd": "Sequential LoRA", "gpm": "GPM (InfLoRA)", "separate": "An adapter per task"}
_NAMES["frozen"] = "LoRA on the first task only"
_ORDER = ["sgd", "frozen", "gpm", "dgp", "soft-dgp", "separate"]
_COLUMNS = {
    "task": [("clean", "acc"), ("pgd", "acc"), ("clean", "bwt"), ("pgd", "bwt")],
    "class": [("clean", "acc"), ("pgd", "acc")],
}


def adapters(groups: Sequence[Group]) -> str:
    found = {(_name(group), group.config.scenario): group for group in _in_order(groups)}
    rows = [["Method", "Clean", "PGD", "BWT, Clean", "BWT, PGD"]]
    rows[0] += ["No labels, Clean", "No labels, PGD"]
    for name in dict.fromkeys(name for name, _ in found):
        cells = [
            score(*column)(found[name, scenario]) if (name, scenario) in found else "–"
            for scenario, columns in _COLUMNS.items()
            for column in columns
        ]
        rows.append([name, *cells])
    return grid(rows)


def adapter_trials(groups: Sequence[Group]) -> str:
    def row_of(group: Group) -> tuple[str, str]:
        rate = "later_lr" if group.config.n_tasks > 1 else "lr"
        return _name(group), "layer_lr.*head" if _is_frozen(group) else rate

    return trials_in_rows(_in_order(groups), row_of)


def longer_attack(groups: Sequence[Group]) -> str:
    """The final models that `avalanche-dgp eval` has attacked again."""
    rows = [["Method", "Images", "PGD, 10 steps", "PGD, 50 steps"]]
    for group in _in_order(groups):
        for path in run_directory(group.config, RESULTS / "lora").glob("eval-*.json"):
            found = json.loads(path.read_text("utf-8"))
            scores = (f"{found['acc'][name]:.1f}" for name in ("pgd", "pgd-converged"))
            rows.append([_name(group), str(sum(found["sample_counts"]["pgd"])), *scores])
    return grid(rows)


def _in_order(groups: Sequence[Group]) -> list[Group]:
    return sorted(
        groups,
        key=lambda g: (not _is_frozen(g), _ORDER.index(g.method), g.config.n_tasks, _name(g)),
    )


def _is_frozen(group: Group) -> bool:
    return bool(group.config.model_options.get("frozen"))


def _name(group: Group) -> str:
    name = "Frozen backbone" if _is_frozen(group) else _NAMES.get(group.method, method_name(group))
    stiffness = group.changes.get("options.soft-dgp.stiffness")
    return f"{name} (`stiffness={stiffness}`)" if stiffness else name
