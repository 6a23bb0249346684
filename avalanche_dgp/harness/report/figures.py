"""The figures of a report. Each compares the methods on one benchmark under one defence."""

import math
import textwrap
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from avalanche_dgp.core.scores import POOLED, average_accuracy
from avalanche_dgp.harness.report.comparison import interval
from avalanche_dgp.harness.report.formats import printable
from avalanche_dgp.harness.report.groups import (
    FIRST_METHODS,
    Estimate,
    Group,
    by_benchmark,
    spell_setting,
    varied_settings,
)
from avalanche_dgp.harness.report.tables import evaluations_of, setting_columns, spell_threat
from avalanche_dgp.harness.report.threats import heat_maps
from avalanche_dgp.harness.results import Result

# The main methods keep the colours of the DGP paper's figures.
_COLOURS = {"gpm": "tab:blue", "dgp": "tab:orange", "sgd": "tab:green", "gem": "tab:purple"}
_COLOURS |= {"si": "tab:red", "ewc": "tab:brown", "agem": "tab:pink", "ogd": "tab:olive"}
_COLOURS |= {"frozen": "tab:gray", "soft-dgp": "black"}
_MARKERS = "osD^vP*X"
_PANELS_PER_ROW = 4
_MATRIX_ROWS = 6


class Drawing(NamedTuple):
    benchmark: str
    defense: str
    kind: str
    caption: str
    figure: Figure


class _Series(NamedTuple):
    group: Group
    label: str
    style: dict[str, Any]


def draw_figures(groups: Sequence[Group]) -> Iterator[Drawing]:
    for benchmark, members in by_benchmark(groups).items():
        by_defense = defaultdict(list)
        for group in members:
            by_defense[group.defense].append(group)
        for defense, own in by_defense.items():
            for kind, caption, figure in _figures(_styled(own)):
                is_reduced = all(group.protocol == "reduced" for group in own)
                title = f"{benchmark}, defence: {defense}" + " (reduced protocol)" * is_reduced
                figure.suptitle(_plain(textwrap.fill(printable(title), 60)))
                yield Drawing(benchmark, defense, kind, caption, figure)


def _styled(groups: list[Group]) -> list[_Series]:
    series, seen, settings = [], defaultdict[str, int](int), setting_columns(groups)
    for row, group in enumerate(groups):
        method = group.method
        place = (
            FIRST_METHODS.index(method) if method in FIRST_METHODS else zlib.crc32(method.encode())
        )
        style = {
            "color": _COLOURS.get(method) or colormaps["tab20b"](place * 7 % 20),
            "marker": _MARKERS[(place + seen[method]) % len(_MARKERS)],
            "linestyle": ["-", "--", ":", "-."][seen[method] % 4],
        }
        seen[method] += 1
        own = ", ".join(
            f"{key}={cells[row]}" for key, cells in settings.items() if cells[row] != "–"
        )
        series.append(_Series(group, f"{group.label} ({own})" if own else group.label, style))
    return series


def _figures(series: list[_Series]) -> Iterator[tuple[str, str, Figure]]:
    runs = [line.group.runs[0] for line in series]
    caption = (
        "ACC on the tasks learnt so far, as in the DGP paper's Figure 3 (IGR) and Figure 4 "
        "(distillation). Bars are deviations over seeds. An attack that is run only at the ends "
        "has two points, and one that is run only after the last task has one."
    )
    yield "accuracy", caption, _accuracy(series)
    if threatened := [line for line in series if line.group.config.threats]:
        caption = (
            "ACC under each threat after each task. A threat's figures are bold once it is known, "
            "and the union is over those."
        )
        yield "threats", caption, heat_maps({_plain(s.label): s.group for s in threatened})
    if any(run.gradient_similarity for run in runs):
        caption = "Similarity of the first task's input gradients, as in the DGP paper's Figure 5."
        yield "similarity", caption, _similarity(series)
    for key, title in varied_settings([line.group for line in series]).items():
        if (
            len({str(value) for line in series if (value := line.group.setting(key)) is not None})
            > 1
        ):
            caption = f"Final ACC against {title}. Bars are 95% intervals over seeds."
            yield f"setting-{title}"[:60], caption, _against_setting(series, key, title)
    if attacks := sorted({run.epsilon_attack for run in runs if run.epsilon_curve}):
        caption = f"Final ACC under {' and '.join(attacks)}, against its budget."
        yield "epsilon", caption, _epsilon(series, attacks)
    if any(run.subspace_sizes for run in runs):
        yield (
            "subspaces",
            "Protected directions in each layer (OGD: stored gradients).",
            _subspaces(series),
        )
    if any(run.decoupling for run in runs):
        caption = (
            "Space Decoupling's influence score Ω, as a mean over the layers that have the space."
        )
        yield "influence", caption, _influence(series)
    for start in range(0, len(series), _MATRIX_ROWS):
        kind = "matrices" if start == 0 else f"matrices-{start // _MATRIX_ROWS + 1}"
        caption = "Accuracy on each task after each task. Blank cells were not measured."
        yield kind, caption, _matrices(series[start : start + _MATRIX_ROWS])


def _accuracy(series: list[_Series]) -> Figure:
    names = _panel_names(series)
    figure, panels = _panels(len(names))
    for name, panel in zip(names, panels, strict=True):

        def curve(run: Result, name: str = name) -> list[float | None]:
            matrix = run.matrices.get(name, [])
            return [average_accuracy(row[: task + 1]) for task, row in enumerate(matrix)]

        _plot(panel, series, curve)
        attacks = [line.group.config.attack_settings.get(name) for line in series]
        budgets = ", ".join(sorted({spell_threat(attack) for attack in attacks if attack}))
        panel.set_title(_plain(f"{name}, {budgets}" if budgets else name), fontsize=10)
        panel.set(ylabel="ACC (%)", ylim=(0, 102))
    return _with_legend(figure, panels)


def _similarity(series: list[_Series]) -> Figure:
    figure, panels = _panels(1)
    _plot(panels[0], series, lambda run: run.gradient_similarity)
    panels[0].set_ylabel("cosine to the gradients after task 1")
    return _with_legend(figure, panels)


def _against_setting(series: list[_Series], key: str, title: str) -> Figure:
    """One line for each method and each value of the other settings."""
    groups = [line.group for line in series]
    others = {other: name for other, name in varied_settings(groups).items() if other != key}
    lines = defaultdict(list)
    for line in series:
        if line.group.setting(key) is not None:
            rest = {name: line.group.setting(other) for other, name in others.items()}
            spelt = [f"{k}={spell_setting(v)}" for k, v in rest.items() if v is not None]
            lines[", ".join([line.group.label, *spelt])].append(line)
    values = [line.group.setting(key) for members in lines.values() for line in members]
    are_numbers = all(type(value) in (int, float) for value in values)
    place: Any = float if are_numbers else lambda value: _plain(spell_setting(value))
    names = _panel_names(series)
    figure, panels = _panels(len(names))
    for name, panel in zip(names, panels, strict=True):
        for label, members in lines.items():
            points = sorted(
                (
                    place(line.group.setting(key)),
                    found.mean,
                    (found.high or found.mean) - found.mean,
                )
                for line in members
                if (found := interval(line.group, name))
            )
            if points:
                panel.errorbar(*zip(*points, strict=True), label=label, **members[0].style)
        panel.set(title=_plain(name), xlabel=_plain(title), ylabel="ACC (%)")
        if are_numbers and 0 < 10 * min(values) <= max(values):
            panel.set_xscale("log")
    return _with_legend(figure, panels)


def _epsilon(series: list[_Series], attacks: list[str]) -> Figure:
    figure, panels = _panels(len(attacks))
    for attack, panel in zip(attacks, panels, strict=True):
        scale = 255 if attack.endswith("linf") else 1

        def budgets(run: Result, scale: int = scale) -> list[float]:
            return [scale * eps for eps in run.epsilon_curve["eps"]]

        own = [line for line in series if line.group.runs[0].epsilon_attack == attack]
        _plot(panel, own, lambda run: run.epsilon_curve.get("acc", []), budgets)
        panel.xaxis.set_major_locator(MaxNLocator())
        panel.set(xlabel="ε × 255" if scale > 1 else "ε", ylabel="ACC (%)", ylim=(0, 102))
        panel.set_title(_plain(attack), fontsize=10)
    return _with_legend(figure, panels)


def _subspaces(series: list[_Series]) -> Figure:
    widths = {k: w for line in series for k, w in line.group.runs[0].subspace_widths.items()}
    figure, panels = _panels(len(widths))
    for (layer, width), panel in zip(widths.items(), panels, strict=True):

        def curve(run: Result, layer: str = layer) -> list[int]:
            return run.subspace_sizes.get(layer, [])

        _plot(panel, series, curve)
        panel.axhline(width, color="black", linewidth=0.8, linestyle=":", label="layer's width")
        panel.set(title=_plain(layer), ylabel="directions", ylim=(0, None))
    return _with_legend(figure, panels)


def _influence(series: list[_Series]) -> Figure:
    figure, panels = _panels(2)
    for space, panel in zip(("Stability", "Plasticity"), panels, strict=True):

        def curve(run: Result, prefix: str = f"{space}_Influence/") -> list[float | None]:
            layers = [values for name, values in run.decoupling.items() if name.startswith(prefix)]
            present = ([*filter(None, task)] for task in zip(*layers, strict=True))
            return [sum(values) / len(values) if values else None for values in present]

        _plot(panel, series, curve)
        panel.set(title=f"{space} space", ylabel="Ω")
    panels[1].sharey(panels[0])
    return _with_legend(figure, panels)


def _matrices(series: list[_Series]) -> Figure:
    names = _panel_names(series)
    figure = Figure((2.5 * len(names) + 2, 2.3 * len(series) + 0.8), layout="constrained")
    grid = figure.subplots(len(series), len(names), squeeze=False)
    for line, panels in zip(series, grid, strict=True):
        for name, panel in zip(names, panels, strict=True):
            if name not in line.group.evaluations:
                panel.set_axis_off()
                continue
            mean = np.array([run.matrices[name] for run in line.group.runs], dtype=float).mean(0)
            edge = len(mean) + 0.5
            image = panel.imshow(mean, vmin=0, vmax=100, extent=(0.5, edge, edge, 0.5))
            panel.set_title(_plain(f"{line.label}: {name}"), fontsize=10)
            panel.set(xlabel="tested task", ylabel="after task")
            for axis in (panel.xaxis, panel.yaxis):
                axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    figure.colorbar(image, ax=grid, label="accuracy (%)", shrink=min(1, 2 / len(series)))
    return figure


def _panel_names(series: list[_Series]) -> list[str]:
    return [n for n in evaluations_of([line.group for line in series]) if n not in POOLED]


def _panels(count: int) -> tuple[Figure, list[Any]]:
    rows = math.ceil(count / _PANELS_PER_ROW)
    columns = math.ceil(count / rows)
    figure = Figure((3.2 * columns + 2.4, 2.8 * rows + 0.8))
    figure.set_layout_engine("constrained", hspace=0.08, wspace=0.04)
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def _plot(
    panel: Any,
    series: list[_Series],
    values: Callable[[Result], Sequence[float | None]],
    places: Callable[[Result], Sequence[float]] | None = None,
) -> None:
    for line in series:
        columns = zip(*(values(run) for run in line.group.runs), strict=False)
        if not (estimates := [Estimate.of(column) for column in columns]):
            continue
        xs = places(line.group.runs[0]) if places else range(1, len(estimates) + 1)
        points = [(x, e.mean, e.deviation or 0) for x, e in zip(xs, estimates, strict=True) if e]
        # A line across unmeasured tasks would claim values for them.
        has_gap = not all(dropwhile(lambda estimate: estimate is None, estimates))
        style = line.style | ({"linestyle": "none"} if has_gap else {})
        if points:
            panel.errorbar(*zip(*points, strict=True), label=line.label, markersize=4.5, **style)
    panel.set_xlabel("tasks learnt")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    panel.grid(alpha=0.3)


def _with_legend(figure: Figure, panels: list[Any]) -> Figure:
    entries: dict[str, Any] = {}
    for panel in panels:
        for handle, label in zip(*panel.get_legend_handles_labels(), strict=True):
            entries.setdefault(label, handle)
    width, height = figure.get_size_inches()
    figure.set_size_inches(width, max(height, 0.21 * len(entries) + 1))
    figure.legend(
        entries.values(),
        map(_plain, entries),
        loc="outside right center",
        frameon=False,
        fontsize=9,
    )
    return figure


def _plain(text: str) -> str:
    """Matplotlib reads what stands between dollar signs as a formula."""
    return text.replace("$", r"\$")
