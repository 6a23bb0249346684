"""The tables of the papers' protocols, and of speed."""

import json
from collections.abc import Sequence

from avalanche_dgp.harness.report import Group
from avalanche_dgp.harness.report.groups import Estimate, describe, shared_changes
from avalanche_dgp.harness.report.published import published
from avalanche_dgp.harness.report.tables import spell_budget

from .cells import (
    BENCHMARKS,
    EVALUATIONS,
    RESULTS,
    Column,
    grid,
    mark,
    markdown,
    method_name,
    score,
    seed_count,
    stream_name,
    when_learnt,
)


def comparison(groups: Sequence[Group]) -> str:
    common = shared_changes(groups)
    columns: dict[str, Column] = {}
    if len({group.config.benchmark for group in groups}) > 1:
        columns["Stream"] = stream_name
    columns |= {
        "Method": lambda group: method_name(group) + mark(group, common),
        "Seeds": seed_count,
    }
    names = [name for name in EVALUATIONS if any(name in group.evaluations for group in groups)]
    columns |= {EVALUATIONS[name]: score(name, "acc") for name in names}
    with_bwt = [name for name in names if any(group.score(name, "bwt") for group in groups)]
    columns |= {f"BWT, {EVALUATIONS[name]}": score(name, "bwt") for name in with_bwt[-1:]}
    if any(group.runs[0].gradient_similarity for group in groups):
        columns["Similarity"] = _similarity
    printed = [name for name in names if any(published(group.config, name) for group in groups)]
    columns |= {f"Paper, {EVALUATIONS[n]}": _papers_acc(n) for n in printed[:1] + printed[-1:]}
    note = f"\n\n**Reduced**, by `{describe(common)}`." if common else ""
    return markdown(groups, columns) + note


def attacks(groups: Sequence[Group]) -> str:
    run = groups[0].runs[0]
    rows = [["Attack", "L∞ radius", "Steps", "Test images per task"]]
    for name, attack in run.config.attack_settings.items():
        steps = {"fgsm": "1", "pgd": str(attack.steps)}.get(attack.kind, attack.version)
        rows.append(
            [
                EVALUATIONS.get(name, "PGD, for the figure"),
                spell_budget(attack),
                steps,
                f"{run.sample_counts[name][0]:,}",
            ]
        )
    return grid(rows)


def lengths(short: Sequence[Group], long: Sequence[Group]) -> str:
    """Longer runs, after the short one that has their options."""
    groups = [*(g for g in short if g.config.options == long[0].config.options), *long]

    def of_all_tasks(column: Column) -> Column:
        return lambda group: column(group) if group.config.n_tasks > 1 else "–"

    columns: dict[str, Column] = {"Epochs": lambda group: str(group.config.epochs)}
    columns |= {f"{EVALUATIONS[n]}, task 1": when_learnt(n, 0) for n in ("clean", "pgd")}
    for name in ("clean", "pgd", "autoattack"):
        columns[EVALUATIONS[name]] = of_all_tasks(score(name, "acc"))
    columns |= {f"BWT, {EVALUATIONS[n]}": score(n, "bwt") for n in ("clean", "pgd")}
    return markdown(sorted(groups, key=lambda group: group.config.epochs), columns)


def methods(groups: Sequence[Group]) -> str:
    stated = {*shared_changes(groups), "lr"}  # the text gives the rates, which differ by optimizer
    columns: dict[str, Column] = {"Method": lambda group: f"`{group.method}`" + mark(group, stated)}
    return markdown(
        groups, columns | {"Clean": score("clean", "acc"), "BWT": score("clean", "bwt")}
    )


def leaks(groups: Sequence[Group]) -> str:
    """Space Decoupling's grid over the plasticity space's ε and ζ."""
    cells: dict[tuple[str, float], dict[float, str]] = {}
    for group in groups:
        options = group.config.options["sd"]
        row = cells.setdefault(
            (BENCHMARKS[group.config.benchmark], options["plasticity_threshold"]), {}
        )
        row[options["plasticity_leak"]] = score("clean", "acc")(group)
    values = sorted(next(iter(cells.values())))
    rows = [
        [stream, f"{eps:g}", *map(cells[stream, eps].get, values)] for stream, eps in sorted(cells)
    ]
    return grid([["Stream", "ε", *(f"ζ = {leak:g}" for leak in values)], *rows])


def lora_speed() -> str:
    return speed("speed-lora.json")


def speed(file: str = "speed.json") -> str:
    record = json.loads((RESULTS / file).read_text("utf-8"))
    rows = [["Work", "Ours", "Against", "Its figure", "Ratio", "Target"]]
    for row in (row for part in record["parts"].values() for row in part["ratios"]):
        ratio, limit = row["ours"] / row["other"], row["limit"]
        ours, other = (f"{float(f'{row[key]:.3g}'):,g} {row['unit']}" for key in ("ours", "other"))
        shown, target = f"{ratio:.2f}", "" if limit is None else f"≤ {limit:.3g}"
        if row["unit"] == "%":  # accuracies compare by their difference
            shown, target = (f"{(r - 1) * row['other']:+.1f} points" for r in (ratio, limit))
            target = f"≤ {target}"
        target += ", **missed**" if limit is not None and ratio > limit else ""
        work = "" if any(row["work"] == earlier[0] for earlier in rows) else row["work"]
        rows.append([work, ours, row["against"], other, shown, target])
    return f"{grid(rows)}\n\nMeasured on: {record['hardware']}."


def _papers_acc(evaluation: str) -> Column:
    def cell(group: Group) -> str:
        figure = published(group.config, evaluation)
        return f"{figure.acc:.1f}" if figure else "–"

    return cell


def _similarity(group: Group) -> str:
    last = Estimate.of([(run.gradient_similarity or [None])[-1] for run in group.runs])
    return f"{last.mean:.2f}" if last else "–"
