"""The committed results, and how a table spells them."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from avalanche_dgp.harness.report import Group, group_results, load_results
from avalanche_dgp.harness.report.tables import spell

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "experiments" / "results"
METHODS = {"agem": "A-GEM", "frozen": "`frozen`", "soft-dgp": "Soft DGP", "lwf": "LwF"}
METHODS |= {"replay": "Replay", "separate": "A network per task", "joint": "Joint training"}
METHODS |= {"router": "Router", "moment-replay": "Moment replay", "hold": "hold"}
METHODS |= {"adam-nscl": "Adam-NSCL", "adns": "AdNS", "closed-head": "head", "sgd": "Fine-tuning"}
METHODS |= {"FrozenBackbone": "Frozen backbone", "FirstTaskOnly": "First task only"}
METHODS |= {"RanPAC": "RanPAC", "HardenedRanPAC": "RanPAC, attacked regression"}
EVALUATIONS = {
    "clean": "Clean",
    "pgd": "PGD",
    "pgd-converged": "Converged PGD",
    "apgd": "APGD",
    "sieve": "Sieve",
    "autoattack": "AutoAttack",
}

Column = Callable[[Group], str]


@cache
def groups_in(folder: str) -> list[Group]:
    """Seeds of one config stay together, even if the preset has changed between their runs."""
    results = load_results(RESULTS / folder)
    protocols = {result.config.fingerprint(): result.protocol for result in results}
    for result in results:
        result.protocol = protocols[result.config.fingerprint()]
    return group_results(results)


def markdown(groups: Sequence[Group], columns: dict[str, Column]) -> str:
    return grid([list(columns), *([cell(g) for cell in columns.values()] for g in groups)])


def grid(rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def method_name(method: str) -> str:
    names = [METHODS.get(part, part.upper()) for part in method.split("+")]
    return ("+" if all(name.isupper() and "-" not in name for name in names) else " + ").join(names)


def seed_count(group: Group) -> str:
    return str(len(group.runs))


def score(evaluation: str, kind: str) -> Column:
    return lambda group: spell(group.score(evaluation, kind)).replace("-", "−")
