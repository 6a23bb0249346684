"""The tables of adapters on a pretrained model."""

from collections.abc import Sequence

from avalanche_dgp.harness.report import Group

from .cells import grid, method_name, score

_NAMES = {"sgd": "Sequential LoRA", "gpm": "GPM (InfLoRA)", "separate": "An adapter per task"}
_NAMES["frozen"] = "LoRA on the first task only"
_ORDER = ["sgd", "frozen", "gpm", "dgp", "soft-dgp", "separate"]
_COLUMNS = {
    "task": [("clean", "acc"), ("pgd", "acc"), ("pgd", "bwt")],
    "class": [("clean", "acc"), ("pgd", "acc")],
}


def adapters(groups: Sequence[Group]) -> str:
    found = {(_name(group), group.config.scenario): group for group in _in_order(groups)}
    rows = [["Method", "Clean", "PGD", "BWT, PGD"]]
    rows[0] += ["No labels, Clean", "No labels, PGD"]
    for name in dict.fromkeys(name for name, _ in found):
        cells = [
            score(*column)(found[name, scenario]) if (name, scenario) in found else "–"
            for scenario, columns in _COLUMNS.items()
            for column in columns
        ]
        rows.append([name, *cells])
    return grid(rows)


def _in_order(groups: Sequence[Group]) -> list[Group]:
    return sorted(
        groups,
        key=lambda g: (not _is_frozen(g), _ORDER.index(g.method), g.config.n_tasks, _name(g)),
    )


def _is_frozen(group: Group) -> bool:
    return bool(group.config.model_options.get("frozen"))


def _name(group: Group) -> str:
    name = (
        "Frozen backbone"
        if _is_frozen(group)
        else _NAMES.get(group.method, method_name(group.method))
    )
    stiffness = group.changes.get("options.soft-dgp.stiffness")
    return f"{name} (`stiffness={stiffness}`)" if stiffness else name
