"""The tables of threats that change."""

from collections.abc import Sequence

from avalanche_dgp.harness.report.comparison import difference
from avalanche_dgp.harness.report.groups import Estimate, Group
from avalanche_dgp.harness.report.tables import spell, spell_difference

from .cells import Column, markdown, method_name, score, seed_count

_TITLES = {"clean": "Clean", "linf": "L∞", "l2": "L2", "l1": "L1", "patch": "Patch"}
_TRAINED_ON = {"known": "Every known threat", "newest": "The newest", "all": "All from the start"}


def threats(groups: Sequence[Group]) -> str:
    by_rule = {group.setting("options.adversarial.against"): group for group in groups}
    ours = by_rule["known"]
    (held_out,) = {*ours.config.attacks} - {*ours.config.threats}

    def lead(other: Group) -> str:
        return "" if other is ours else spell_difference(difference(ours, other, "union"))

    columns: dict[str, Column] = {
        "Trained on": lambda group: _TRAINED_ON[group.setting("options.adversarial.against")],
        "Seeds": seed_count,
    }
    columns |= {_TITLES[name]: score(name, "acc") for name in ("clean", *ours.config.threats)}
    columns |= {
        f"{_TITLES[held_out]}, unseen": score(held_out, "acc"),
        "Union": score("union", "acc"),
    }
    columns["The default's lead"] = lambda group: lead(group).replace("-", "−")
    return markdown([by_rule[rule] for rule in _TRAINED_ON], columns)


def first_task(groups: Sequence[Group]) -> str:
    """Its accuracy when it was learnt, and the change by the end."""

    def change(name: str) -> Column:
        def cell(group: Group) -> str:
            ends = [(run.matrices[name][0][0], run.matrices[name][-1][0]) for run in group.runs]
            start = Estimate.of([first for first, _ in ends]).mean
            moved = spell(Estimate.of([last - first for first, last in ends]))
            return f"{start:.1f}, then {'+' * moved[0].isdigit()}{moved}".replace("-", "−")

        return cell

    columns: dict[str, Column] = {"Method": lambda g: method_name(g.method), "Seeds": seed_count}
    names = "clean", *groups[0].config.attacks
    return markdown(groups, columns | {_TITLES[name]: change(name) for name in names})
