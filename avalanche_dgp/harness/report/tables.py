"""The content of each benchmark's table, as plain text that every format then escapes."""

from collections.abc import Sequence
from dataclasses import dataclass

from avalanche_dgp.core.scores import POOLED
from avalanche_dgp.harness.config.schema import AttackSettings
from avalanche_dgp.harness.report.comparison import Interval, difference, interval, is_best
from avalanche_dgp.harness.report.flags import flags
from avalanche_dgp.harness.report.groups import (
    Estimate,
    Group,
    by_benchmark,
    describe,
    shared_changes,
    spell_setting,
    varied_settings,
)
from avalanche_dgp.harness.report.published import SWAPPED_COLUMNS, published

# Each title, with a cell for each row.
Columns = dict[str, list[str]]
BEST = "*"


@dataclass(frozen=True)
class Table:
    """`sections` hold the places of columns that belong together. The first names the rows."""

    title: str
    header: list[str]
    rows: list[list[str]]
    sections: list[range]
    notes: list[str]
    flags: list[str]


def build_tables(groups: Sequence[Group]) -> list[Table]:
    return [_table(name, members) for name, members in by_benchmark(groups).items()]


def evaluations_of(groups: Sequence[Group]) -> list[str]:
    names = dict.fromkeys(name for group in groups for name in group.evaluations)
    return sorted(names, key=lambda name: (name != "clean", name in POOLED))


def setting_columns(groups: Sequence[Group]) -> Columns:
    return {
        title: ["–" if (value := g.setting(key)) is None else spell_setting(value) for g in groups]
        for key, title in varied_settings(groups).items()
    }


def _table(benchmark: str, groups: list[Group]) -> Table:
    names = {"method": [g.label for g in groups], "defence": [g.defense for g in groups]}
    names |= setting_columns(groups)
    if any(group.protocol for group in groups):
        names["protocol"] = [group.protocol or "–" for group in groups]
    names["seeds"] = [str(len(group.runs)) for group in groups]
    parts = [names, *(_scores(groups, name) for name in evaluations_of(groups)), _sizes(groups)]
    header: list[str] = []
    sections = []
    for part in filter(None, parts):
        sections.append(range(len(header), len(header) + len(part)))
        header += part
    rows = [[cells[i] for part in parts for cells in part.values()] for i in range(len(groups))]
    problems = [flag for group in groups for flag in flags(group)]
    return Table(benchmark, header, rows, sections, _notes(groups), problems)


def _scores(groups: list[Group], name: str) -> Columns:
    certified = [[run.certified_routes.get(name) for run in group.runs] for group in groups]
    columns = {
        "ACC": [_cell(g, name, "acc") + BEST * is_best(g, groups, name) for g in groups],
        "95%": [_bounds(interval(group, name)) or "–" for group in groups],
        "Δ": [spell_difference(difference(g, g.baseline, name)) for g in groups],
        "AVG": [spell(group.score(name, "average")) for group in groups],
        "BWT": [_cell(group, name, "bwt") for group in groups],
        "certified": [spell(Estimate.of(shares)) for shares in certified],
    }
    always = ("ACC", "BWT")
    return {
        f"{name} {k}": cells for k, cells in columns.items() if k in always or {*cells} != {"–"}
    }


def _sizes(groups: list[Group]) -> Columns:
    if not any(group.runs[0].stored_bytes for group in groups):
        return {}
    return {f"{part} MB": [megabytes(g, part) for g in groups] for part in ("model", "memory")}


def megabytes(group: Group, part: str) -> str:
    size = Estimate.of([run.stored_bytes.get(part) for run in group.runs])
    return "–" if size is None else f"{size.mean / 1e6:.1f}"


def _bounds(found: Interval | None) -> str:
    return "" if found is None or found.low is None else f"[{found.low:.1f}, {found.high:.1f}]"


def spell_difference(found: Interval | None) -> str:
    return "–" if found is None else f"{found.mean:+.1f} {_bounds(found)}".strip()


def _cell(group: Group, evaluation: str, kind: str) -> str:
    ours = spell(group.score(evaluation, kind))
    theirs = getattr(published(group.config, evaluation), kind, None)
    return ours if theirs is None or ours == "–" else f"{ours} ({theirs:g})"


def spell(estimate: Estimate | None) -> str:
    if estimate is None:
        return "–"
    mean = f"{round(estimate.mean, 1) + 0:.1f}"  # adding 0 turns −0.0 into 0.0
    return mean if estimate.deviation is None else f"{mean} ± {estimate.deviation:.1f}"


def _notes(groups: list[Group]) -> list[str]:
    notes = ["Percent, as mean ± standard deviation over seeds."]
    if any(group.runs[1:] for group in groups):
        notes.append(
            f"95%: the mean's interval by Student's t. {BEST} marks a row whose lead over every "
            "other, paired by seed, has such an interval above zero."
        )
    if baseline := next((group.baseline for group in groups if group.baseline), None):
        notes.append(f"Δ: the ACC less that of {baseline.name or baseline.method}, paired by seed.")
    figures = [published(g.config, name) for g in groups for name in g.evaluations]
    if sources := sorted({figure.source for figure in figures if figure}):
        notes.append(f"In brackets: as published ({'; '.join(sources)}), at the paper's protocol.")
    if groups[0].config.benchmark == "split-cifar100" and "Ru 2024" in sources:
        notes.append(SWAPPED_COLUMNS)
    if common := shared_changes(groups):
        notes.append(f"All rows depart from the preset by {describe(common)}.")
    for name in evaluations_of(groups):
        users = [group for group in groups if name in group.evaluations]
        counts = sorted({n for g in users for run in g.runs for n in run.sample_counts[name]})
        parts = " and ".join(sorted({group.runs[0].data.evaluated_on for group in users}))
        amount = f"{counts[0]:,}" + (f" to {counts[-1]:,}" if counts[1:] else "")
        attacks = [group.config.attack_settings.get(name) for group in users]
        budgets = sorted({f"{a.norm} ε = {spell_budget(a)}" for a in attacks if a})
        notes.append(f"{name}: {', '.join([*budgets, f'{amount} {parts} samples per task'])}.")
    return notes


def spell_budget(attack: AttackSettings) -> str:
    """An attack whose steps cannot cover its radius must not pass for one that does."""
    if attack.norm == "l2" and attack.reach == attack.eps:
        return f"{attack.eps:.4g}"
    radius, reach = _in_grey_levels(attack.eps), _in_grey_levels(attack.reach)
    return radius if reach == radius else f"{radius} (reaches {reach})"


def _in_grey_levels(eps: float) -> str:
    levels = eps * 255
    return f"{levels:.0f}/255" if eps and abs(levels - round(levels)) < 1e-9 else f"{eps:.4g}"
