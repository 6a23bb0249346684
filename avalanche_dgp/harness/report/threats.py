"""The heat map of a run whose threats change."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from avalanche_dgp.core.scores import POOLED
from avalanche_dgp.harness.report.groups import Group

# Past this many tasks, the cells have no room for numbers.
_MOST_NUMBERED = 12


def heat_maps(groups: Mapping[str, Group]) -> Figure:
    """One for each title: the threats by the tasks, as a mean over seeds."""
    figure = Figure((7, 2.6 * len(groups) + 0.6), layout="constrained")
    panels = figure.subplots(len(groups), squeeze=False)[:, 0]
    for panel, (title, group) in zip(panels, groups.items(), strict=True):
        config, tasks = group.config, range(group.config.n_tasks)
        names = [name for name in group.evaluations if name not in POOLED] + ["union"]
        scores = np.array([[run.matrices[name] for name in names] for run in group.runs], float)
        acc = np.stack([scores[:, :, t, : t + 1].mean((0, 2)) for t in tasks], 1)
        image = panel.imshow(acc, vmin=0, vmax=100, aspect="auto")
        for (row, task), value in np.ndenumerate(acc) if len(tasks) <= _MOST_NUMBERED else ():
            is_known = names[row] in ("union", *config.known_at(task))
            look = {"color": "white" if value < 60 else "black", "weight": 700 if is_known else 400}
            panel.text(
                task, row, f"{value:.0f}".replace("nan", ""), ha="center", va="center", **look
            )
        held_out = {*config.attacks} - {*config.known_at(tasks[-1])}
        labels = [name + " (never trained on)" * (name in held_out) for name in names]
        panel.set_yticks(range(len(names)), labels, parse_math=False)
        shown = tasks[:: -(-len(tasks) // _MOST_NUMBERED)]
        panel.set_xticks(shown, [str(task + 1) for task in shown])
        panel.set(title=title, xlabel="after task")
    figure.colorbar(image, ax=panels, label="ACC (%)", shrink=min(1, 2 / len(groups)))
    return figure
