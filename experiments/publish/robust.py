"""The tables of our own comparisons under adversarial training."""

import json
from collections.abc import Sequence
from functools import partial

from avalanche_dgp.harness.report import Group
from avalanche_dgp.harness.report.comparison import difference
from avalanche_dgp.harness.report.tables import megabytes, spell_difference

from .cells import (
    EVALUATIONS,
    RESULTS,
    Column,
    grid,
    groups_in,
    markdown,
    method_name,
    score,
    seed_count,
)

_CEILINGS = ("separate", "joint")
_DEFENCES = {"trades": ", with TRADES", "none": ", undefended"}
_VARIANTS = {
    "AttackedMoments": "Moments of attacked inputs",
    "Averaged": "Averaged weights",
    "Cut": "A cut in place of strengths",
    "BothSides": "The output side weighted too",
    "StepOnly": "The gradient left alone",
}


def ranked(groups: Sequence[Group]) -> list[Group]:
    """For each stream, by falling accuracy under the sieve, then PGD, with the ceilings last."""

    def key(group: Group) -> tuple[object, ...]:
        scores = (group.score(name, "acc") for name in ("sieve", "pgd"))
        return _stream(group), group.method in _CEILINGS, *(-s.mean if s else 0 for s in scores)

    return sorted(groups, key=key)


def scores(*folders: Sequence[Group], with_memory: bool = True) -> str:
    groups = ranked([group for folder in folders for group in folder])
    columns: dict[str, Column] = {"Stream": _stream} if len({*map(_stream, groups)}) > 1 else {}
    columns |= {"Method": _row_name, "Seeds": seed_count}
    for name, title in EVALUATIONS.items():
        if any(name in group.evaluations for group in groups):
            columns[title] = score(name, "acc")
    if all(group.score("pgd", "bwt") for group in groups if group.method != "joint"):
        columns["BWT, PGD"] = score("pgd", "bwt")
    if with_memory and any(group.runs[0].stored_bytes for group in groups):
        columns["Memory, MB"] = lambda group: megabytes(group, "memory")
    return markdown(groups, columns)


def accuracies(groups: Sequence[Group]) -> str:
    """For rows such as RanPAC's, whose memory the bench cannot count."""
    return scores(groups, with_memory=False)


def headline(groups: Sequence[Group]) -> str:
    return scores([g for g in groups if "+" not in g.method])


def leads(groups: Sequence[Group]) -> str:
    """Over the rows that have several seeds."""
    by_name = {group.method: group for group in groups if group.defense == "adversarial"}
    ours = by_name.get("soft-dgp+hold") or by_name["soft-dgp"]
    names = [name for name in EVALUATIONS if name in ours.evaluations]
    rows = [
        [_row_name(other), *(_lead(ours, other, name) for name in names)]
        for other in ranked(groups)
        if other is not ours and len(other.runs) > 1
    ]
    return grid([[f"{_row_name(ours)}'s lead over", *map(EVALUATIONS.get, names)], *rows])


def ablation(groups: Sequence[Group]) -> str:
    (whole,) = [group for group in groups if group.method == "soft-dgp"]
    columns: dict[str, Column] = {"Change": lambda g: _VARIANTS[g.method], "Seeds": seed_count}
    columns |= {EVALUATIONS[n]: partial(_lead, other=whole, name=n) for n in ("clean", "pgd")}
    return markdown([group for group in ranked(groups) if group is not whole], columns)


def gains(groups: Sequence[Group]) -> str:
    """Of each variant over the method that it changes."""
    plain = {group.method: group for group in groups}
    rows = [["Method", "Change", "Seeds", "Clean", "PGD"]]
    for group in ranked(groups):
        variant, _, rest = group.method.partition("+")
        if variant in _VARIANTS:
            base = plain.get(rest) or plain[f"soft-dgp+{rest}"]
            added = [_lead(group, base, name) for name in ("clean", "pgd")]
            rows.append([_row_name(base), _VARIANTS[variant], seed_count(group), *added])
    return grid(rows)


def stiffness(groups: Sequence[Group]) -> str:
    """For each preset, clean / PGD at three rising values."""
    rows: dict[str, list[str]] = {}
    for group in sorted(groups, key=lambda g: g.setting("options.soft-dgp.stiffness")):
        cell = " / ".join(score(name, "acc")(group) for name in ("clean", "pgd"))
        rows.setdefault(f"`{group.config.preset}`", []).append(cell)
    header = ["Preset", "A quarter", "The default", "Four times"]
    return grid([header, *([name, *rows[name]] for name in sorted(rows))])


def audits() -> str:
    rows = [["Stream", "Method", "Checks passed", "Clean", "PGD", "All of its attacks"]]
    for path in sorted(RESULTS.glob("*/*/*/*/audit-*.json")):
        audit = json.loads(path.read_text("utf-8"))
        (group,) = groups_in(str(path.parent))
        passed = [verdict["passed"] for verdict in audit["verdicts"]]
        stream = f"{_stream(group)}, {'no labels' if group.config.scenario != 'task' else 'labels'}"
        figures = [f"{100 * audit['accuracies'][name]:.1f}" for name in ("clean", "pgd", "worst")]
        rows.append(
            [stream, method_name(group.method), f"{sum(passed)} of {len(passed)}", *figures]
        )
    return grid(rows)


def _row_name(group: Group) -> str:
    is_unheld = group.setting("options.closed-head.hold") == 0
    return method_name(group.method) + _DEFENCES.get(group.defense, "") + ", no hold" * is_unheld


def _lead(group: Group, other: Group, name: str) -> str:
    return spell_difference(difference(group, other, name)).replace("-", "−")


def _stream(group: Group) -> str:
    data = {"mnist": "MNIST", "cifar100": "CIFAR-100"}[group.config.dataset]
    return f"{group.config.stream.capitalize()} {data}"
