"""The README's figure: accuracy under attack as tasks are learnt."""

import numpy as np
from matplotlib.figure import Figure

from .cells import groups_in, name_of
from .robust import ranked

_COLOURS = {"soft-dgp": "black", "dgp": "tab:orange", "gpm": "tab:blue", "sgp": "tab:cyan"}
_COLOURS |= {"frozen": "tab:gray", "ewc": "tab:brown", "lwf": "tab:pink", "sgd": "tab:green"}
_COLOURS |= {"replay": "tab:purple", "separate": "tab:red", "joint": "tab:olive"}


def draw_gain() -> Figure:
    """Seed 0 alone, which every row has: each seed has other tasks."""
    figure = Figure((8, 4.2), layout="constrained")
    panel = figure.subplots()
    for group in ranked(groups_in("robust-cifar100")):
        matrix = np.array(group.runs[0].matrices["pgd-curve"], float)
        measured = [task for task, row in enumerate(matrix) if not np.isnan(row).all()]
        panel.plot(
            np.add(measured, 1),
            np.nanmean(matrix[measured], axis=1),
            {"joint": "*", "separate": "--"}.get(group.method, "-"),
            color=_COLOURS[group.method],
            label=name_of(group).replace("`", ""),
            lw=3 if group.method == "soft-dgp" else 1.4,
            markersize=10,
        )
    panel.set_title("Split CIFAR-100 under PGD at 4/255: seed 0, 100 images a task", fontsize=11)
    panel.set(xlabel="tasks learnt", ylabel="mean accuracy so far (%)", xticks=range(1, 11))
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    return figure
