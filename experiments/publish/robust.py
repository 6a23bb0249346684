"""The tables of our own comparisons under adversarial training."""

import json
from collections.abc import Sequence
from functools import partial

from avalanche_dgp.harness.report import Group
from avalanche_dgp.harness.report.comparison import difference
from avalanche_dgp.harness.report.groups import Estimate
from avalanche_dgp.harness.report.tables import megabytes, spell, spell_difference

from .cells import (
    EVALUATIONS,
    RESULTS,
    Column,
    grid,
    groups_in,
    markdown,
    name_of,
    score,
    seed_count,
)

_CEILINGS = ("separate", "joint")
_TITLES = EVALUATIONS | {"worst": "Worst"}
_VARIANTS = {
    "AttackedMoments": "Moments of attacked inputs",
    "Cut": "A cut in place of strengths",
    "BothSides": "The output side weighted too",
    "StepOnly": "The gradient left alone",
    "NoPull": "No pull",
}


def ranked(groups: Sequence[Group]) -> list[Group]:
    """For each stream, by falling accuracy under PGD, with the ceilings last."""
    return sorted(
        groups,
        key=lambda g: (_stream(g), g.method in _CEILINGS, -g.score("pgd", "acc").mean),
    )


def scores(*folders: Sequence[Group]) -> str:
    groups = ranked([group for folder in folders for group in folder])
    columns: dict[str, Column] = {"Stream": _stream} if len({*map(_stream, groups)}) > 1 else {}
    columns |= {"Method": name_of, "Seeds": seed_count}
    for kind, prefix in [("acc", ""), ("average", "AVG, "), ("bwt", "BWT, ")]:
        for name, title in _TITLES.items():
            has_figure = any(
                group.score(name, kind) for group in groups if name in group.evaluations
            )
            if has_figure:
                columns[prefix + title] = score(name, kind)
    if any(group.runs[0].certified_routes for group in groups):
        columns["Route certified"] = lambda g: spell(
            Estimate.of([run.certified_routes.get("pgd") for run in g.runs])
        )
    columns["Model, MB"] = lambda group: megabytes(group, "model")
    columns["Memory, MB"] = lambda group: megabytes(group, "memory")
    return markdown(groups, columns)


def headline(groups: Sequence[Group]) -> str:
    columns: dict[str, Column] = {"Method": name_of, "Seeds": seed_count}
    columns |= {_TITLES[name]: score(name, "acc") for name in ("clean", "pgd", "worst")}
    return markdown(ranked(groups), columns | {"BWT, PGD": score("pgd", "bwt")})


def unlabelled(groups: Sequence[Group]) -> str:
    columns: dict[str, Column] = {"Stream": _stream, "Method": name_of, "Seeds": seed_count}
    columns |= {EVALUATIONS[name]: score(name, "acc") for name in ("clean", "pgd", "autoattack")}
    return markdown([group for group in ranked(groups) if group.method != "joint"], columns)


def leads(groups: Sequence[Group]) -> str:
    (ours,) = [group for group in groups if group.method == "soft-dgp"]
    names = ["clean", "pgd", "apgd", "worst"]
    rows = [
        [name_of(other), *(_lead(ours, other, name) for name in names)]
        for other in ranked(groups)
        if other is not ours
    ]
    return grid([["Soft DGP less", *map(_TITLES.get, names)], *rows])


def ablation(groups: Sequence[Group]) -> str:
    (whole,) = [group for group in groups if group.method == "soft-dgp"]
    columns: dict[str, Column] = {
        "Change": lambda group: _VARIANTS.get(group.method, "None"),
        "Seeds": seed_count,
    }
    for name in ("clean", "pgd"):
        columns[_TITLES[name]] = score(name, "acc")
        columns[f"{_TITLES[name]}, paired change"] = partial(_lead, other=whole, name=name)
        if whole.score(name, "bwt"):
            columns[f"BWT, {_TITLES[name]}"] = score(name, "bwt")
    return markdown([whole, *(group for group in ranked(groups) if group is not whole)], columns)


def audits() -> str:
    rows = [["Stream", "Method", "Samples", "Checks passed"]]
    for path in sorted(RESULTS.glob("*/*/*/*/audit-*.json")):
        audit = json.loads(path.read_text("utf-8"))
        (group,) = groups_in(str(path.parent))
        passed = [verdict["passed"] for verdict in audit["verdicts"]]
        rows[0][4:] = map("`{}`".format, audit["accuracies"])
        row = [_stream(group), name_of(group), str(len(audit["samples"]))]
        row.append(f"{sum(passed)} of {len(passed)}")
        rows.append(row + [f"{100 * value:.1f}" for value in audit["accuracies"].values()])
    return grid(rows)


def _lead(group: Group, other: Group, name: str) -> str:
    return spell_difference(difference(group, other, name)).replace("-", "−")


def _stream(group: Group) -> str:
    data = {"mnist": "MNIST", "cifar100": "CIFAR-100"}[group.config.dataset]
    return f"{group.config.stream.capitalize()} {data}"
