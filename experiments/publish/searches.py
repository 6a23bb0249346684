"""The tables of searches on validation data."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from avalanche_dgp.harness.report import Group
from avalanche_dgp.harness.report.groups import describe, shared_changes

from .cells import DEFENSES, Column, grid, markdown, method_name, name_of, score, when_learnt


def search(groups: Sequence[Group]) -> str:
    """Each method's trials, which differ in one setting."""

    def row_of(group: Group) -> tuple[str, str]:
        method = group.method
        options = (f"options.{method}.{key}" for key in group.config.options.get(method, {}))
        rivals = [other for other in groups if other.method == method]
        keys = ("lr", "later_lr", *options)
        return name_of(group), next(k for k in keys if len({r.setting(k) for r in rivals}) > 1)

    return trials_in_rows(groups, row_of)


def trials_in_rows(groups: Sequence[Group], row_of: Callable[[Group], tuple[str, str]]) -> str:
    """`row_of` names a trial's method and the setting that it varies. The most robust is bold."""
    by_row = defaultdict(list)
    for group in groups:
        by_row[row_of(group)].append(group)
    rows, names = [], [name for name in ("clean", "pgd") if name in groups[0].evaluations]
    for (method, key), rivals in by_row.items():
        best = max(rivals, key=lambda g: [round(g.score(n, "acc").mean, 6) for n in names[::-1]])
        cells = [
            ("**{}**" if trial is best and len(rivals) > 1 else "{}").format(
                f"{trial.setting(key):g}: {' / '.join(score(n, 'acc')(trial) for n in names)}"
            )
            for trial in sorted(rivals, key=lambda trial: trial.setting(key))
        ]
        setting = key.removeprefix(f"options.{best.method}.")
        rows.append([method, f"`{setting}`", *cells])
    width = max(map(len, rows))
    header = ["Method", "Setting", *(f"Trial {number}" for number in range(1, width - 1))]
    return grid([header, *(row + ["–"] * (width - len(row)) for row in rows)])


def trials(groups: Sequence[Group]) -> str:
    """A search on validation data. Each task's figure is from when it was learnt."""
    common, (attack,) = shared_changes(groups), groups[0].config.attacks

    def settings(group: Group) -> str:
        own = {k: v for k, v in group.changes_beyond(common).items() if k != "n_tasks"}
        return f"`{describe(own, short=True)}`" if own else "The preset's"

    columns: dict[str, Column] = {
        "Method": method_name,
        "Defence": lambda group: DEFENSES[group.defense],
        "Settings": settings,
    }
    last = max(group.config.n_tasks for group in groups) - 1
    for name, title in [("clean", "Clean"), (attack, "PGD")]:
        if all(group.config.n_tasks == last + 1 for group in groups):
            columns[title] = score(name, "acc")
        else:
            columns[f"{title}, task 1"] = when_learnt(name, 0)
        columns[f"{title}, task {last + 1}"] = when_learnt(name, last)
    return markdown(groups, columns) + f"\n\nAll have `{describe(common)}`."
