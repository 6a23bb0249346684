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
_PROPER_NAMES = {"clean": "Clean", "fgsm": "FGSM", "pgd": "PGD", "apgd": "APGD", "sieve": "Sieve"}
_PROPER_NAMES |= {"autoattack": "AutoAttack", "worst": "Worst", "union": "Union"}
_PROPER_NAMES |= {"linf": "L∞", "l2": "L2", "l1": "L1", "l0": "L0"}
_POOLS = {"worst": ["under every attack of one norm"], "union": ["under every attack"]}


@dataclass(frozen=True)
class Table:
    """`sections` hold the places of columns that belong together. The first names the rows.

    `notes` say what the figures are, and `provenance` how the runs relate to presets and papers.
    """

    title: str
    header: list[str]
    rows: list[list[str]]
    sections: list[range]
    notes: list[str]
    provenance: list[str]
    flags: list[str]

    @property
    def n_names(self) -> int:
        return len(self.sections[0]) - ("seeds" in self.header)


def build_tables(groups: Sequence[Group], *, for_paper: bool = False) -> list[Table]:
    """A paper's table has no column that is the same in all rows, and no published figure."""
    return [_table(name, own, for_paper) for name, own in by_benchmark(groups).items()]


def evaluations_of(groups: Sequence[Group]) -> list[str]:
    names = dict.fromkeys(name for group in groups for name in group.evaluations)
    return sorted(names, key=lambda name: (name != "clean", name in POOLED))


def setting_columns(groups: Sequence[Group]) -> Columns:
    return {
        title: ["–" if (value := g.setting(key)) is None else spell_setting(value) for g in groups]
        for key, title in varied_settings(groups).items()
    }


def _table(benchmark: str, groups: list[Group], for_paper: bool) -> Table:
    names = {"method": [g.label for g in groups], "defence": [g.defense for g in groups]}
    names |= setting_columns(groups)
    if any(group.protocol for group in groups) and not for_paper:
        names["protocol"] = [group.protocol or "–" for group in groups]
    names["seeds"] = [str(len(group.runs)) for group in groups]
    if for_paper:
        names = {title: own for title, own in names.items() if title == "method" or len({*own}) > 1}
    parts = [names, *(_scores(groups, name, for_paper) for name in evaluations_of(groups))]
    if "size" in groups[0].columns:
        parts.append({f"{p} MB": [megabytes(g, p) for g in groups] for p in ("model", "memory")})
    header: list[str] = []
    sections = []
    for part in parts:
        sections.append(range(len(header), len(header) + len(part)))
        header += part
    rows = [[cells[i] for part in parts for cells in part.values()] for i in range(len(groups))]
    problems = [flag for group in groups for flag in flags(group)]
    notes = _notes(groups, has_best=any(cell.endswith(BEST) for row in rows for cell in row))
    return Table(benchmark, header, rows, sections, notes, _provenance(groups, for_paper), problems)


def _scores(groups: list[Group], name: str, for_paper: bool) -> Columns:
    def cell(group: Group, kind: str) -> str:
        ours, theirs = spell(group.score(name, kind)), published(group.config, name)
        is_alone = for_paper or ours == "–" or getattr(theirs, kind, None) is None
        return ours if is_alone else f"{ours} ({getattr(theirs, kind):g})"

    asked, leads = groups[0].columns, [difference(g, g.baseline, name) for g in groups]
    columns = {"ACC": [cell(g, "acc") + BEST * is_best(g, groups, name) for g in groups]}
    if "interval" in asked:
        columns["95%"] = [_bounds(interval(group, name)) or "–" for group in groups]
    columns["Δ"] = [spell_difference(lead, bounds="interval" in asked) for lead in leads]
    if "average" in asked:
        columns["AVG"] = [spell(group.score(name, "average")) for group in groups]
    if name not in POOLED:
        columns["BWT"] = [cell(group, "bwt") for group in groups]
    if "certified" in asked:
        shares = [[run.certified_routes.get(name) for run in group.runs] for group in groups]
        columns["certified"] = [spell(Estimate.of(own)) for own in shares]
    shown = _PROPER_NAMES.get(name, name) if for_paper else name
    return {f"{shown} {kind}": cells for kind, cells in columns.items() if {*cells} != {"–"}}


def megabytes(group: Group, part: str) -> str:
    size = Estimate.of([run.stored_bytes.get(part) for run in group.runs])
    return "–" if size is None else f"{size.mean / 1e6:.1f}"


def _bounds(found: Interval | None) -> str:
    return "" if found is None or found.low is None else f"[{found.low:.1f}, {found.high:.1f}]"


def spell_difference(found: Interval | None, *, bounds: bool = True) -> str:
    return "–" if found is None else f"{found.mean:+.1f} {_bounds(found) * bounds}".strip()


def spell(estimate: Estimate | None) -> str:
    if estimate is None:
        return "–"
    mean = f"{round(estimate.mean, 1) + 0:.1f}"  # adding 0 turns −0.0 into 0.0
    return mean if estimate.deviation is None else f"{mean} ± {estimate.deviation:.1f}"


def _notes(groups: list[Group], has_best: bool) -> list[str]:
    seeds = {len(group.runs) for group in groups}
    over = f"over {max(seeds)} seeds" if len(seeds) == 1 else "over seeds"
    spread = "for one seed" if seeds == {1} else f"as mean ± standard deviation {over}"
    notes = [
        f"Final accuracy (ACC) and backward transfer (BWT) on {groups[0].config.benchmark}, in "
        f"percent, {spread}."
    ]
    if "interval" in groups[0].columns:
        notes.append("Intervals are Student's, at 95%.")
    if has_best:
        notes.append(f"{BEST} marks a lead over every other row that is significant at 95%.")
    if baseline := next((group.baseline for group in groups if group.baseline), None):
        notes.append(f"Δ: the ACC less that of {baseline.name or baseline.method}, paired by seed.")
    for name in evaluations_of(groups):
        users = [group for group in groups if name in group.evaluations]
        counts = sorted({n for g in users for run in g.runs for n in run.sample_counts[name]})
        parts = " and ".join(sorted({group.runs[0].data.evaluated_on for group in users}))
        amount = f"{counts[0]:,}" + (f" to {counts[-1]:,}" if counts[1:] else "")
        attacks = [group.config.attack_settings.get(name) for group in users]
        budgets = sorted({spell_threat(attack) for attack in attacks if attack})
        pooled = _POOLS.get(name, [])
        if threats := [group.config.threats for group in users if group.config.threats]:
            budgets += sorted({_arrival(own.get(name)) for own in threats if any(attacks)})
            pooled = ["under every known threat"] if name == "union" else pooled
        facts = [*budgets, *pooled, f"{amount} {parts} samples per task"]
        notes.append(f"{_PROPER_NAMES.get(name, name)}: {', '.join(facts)}.")
    return notes


def _provenance(groups: list[Group], for_paper: bool) -> list[str]:
    figures, notes = [published(g.config, name) for g in groups for name in g.evaluations], []
    if not for_paper and (sources := sorted({figure.source for figure in figures if figure})):
        notes.append(f"In brackets: as published ({'; '.join(sources)}), at the paper's protocol.")
        if groups[0].config.benchmark == "split-cifar100" and "Ru 2024" in sources:
            notes.append(SWAPPED_COLUMNS)
    if common := shared_changes(groups):
        notes.append(f"All rows depart from the preset by {describe(common)}.")
    return notes


def _arrival(experience: int | None) -> str:
    return "never trained on" if experience is None else f"known from task {experience + 1}"


def spell_threat(attack: AttackSettings) -> str:
    if attack.threat != attack.norm:
        return f"{attack.kind} with {describe(attack.options)}"
    return f"{_PROPER_NAMES[attack.norm]} ε = {spell_budget(attack)}"


def spell_budget(attack: AttackSettings) -> str:
    """An attack whose steps cannot cover its radius must not pass for one that does."""
    if attack.norm != "linf" and attack.reach == attack.eps:
        return f"{attack.eps:.4g}"
    radius, reach = _in_grey_levels(attack.eps), _in_grey_levels(attack.reach)
    return radius if reach == radius else f"{radius} (reaches {reach})"


def _in_grey_levels(eps: float) -> str:
    levels = eps * 255
    return f"{levels:.0f}/255" if eps and abs(levels - round(levels)) < 1e-9 else f"{eps:.4g}"
