"""The committed results, and how a table spells them."""

from collections.abc import Callable, Container, Sequence
from functools import cache
from pathlib import Path

from avalanche_dgp.harness.report import Group, group_results, load_results
from avalanche_dgp.harness.report.groups import Estimate, describe
from avalanche_dgp.harness.report.tables import spell

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "experiments" / "results"
METHODS = {"agem": "A-GEM", "frozen": "`frozen`", "soft-dgp": "Soft DGP", "lwf": "LwF"}
METHODS |= {"replay": "Replay", "separate": "A network per task", "joint": "Joint training"}
METHODS |= {"router": "Router", "moment-replay": "Moment replay"}
METHODS |= {"adam-nscl": "Adam-NSCL", "adns": "AdNS"}
DEFENSES = {"igr": "IGR", "adversarial": "Adversarial training", "none": "None"}
BENCHMARKS = {"permuted-mnist": "Permuted MNIST", "split-cifar100": "Split CIFAR-100"}
EVALUATIONS = {
    "clean": "Clean",
    "fgsm": "FGSM",
    "pgd": "PGD",
    "pgd-converged": "Converged PGD",
    "apgd": "APGD",
    "autoattack": "AutoAttack",
}

Column = Callable[[Group], str]


@cache
def groups_in(folder: str) -> list[Group]:
    return group_results(load_results(RESULTS / folder))


def markdown(groups: Sequence[Group], columns: dict[str, Column]) -> str:
    return grid([list(columns), *([cell(g) for cell in columns.values()] for g in groups)])


def grid(rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def stream_name(group: Group) -> str:
    return group.config.stream.capitalize()


def method_name(group: Group) -> str:
    names = [METHODS.get(part, part.upper()) for part in group.method.split("+")]
    return ("+" if all(name.isupper() and "-" not in name for name in names) else " + ").join(names)


def name_of(group: Group) -> str:
    return "Fine-tuning" if group.method == "sgd" else method_name(group)


def mark(group: Group, stated_elsewhere: Container[str]) -> str:
    own = group.changes_beyond(stated_elsewhere)
    return f" (`{describe(own, short=True)}`)" if own else ""


def seed_count(group: Group) -> str:
    return str(len(group.runs))


def score(evaluation: str, kind: str) -> Column:
    return lambda group: spell(group.score(evaluation, kind)).replace("-", "−")


def when_learnt(evaluation: str, task: int) -> Column:
    def cell(group: Group) -> str:
        matrices = [run.matrices[evaluation] for run in group.runs]
        return spell(Estimate.of([m[task][task] if task < len(m) else None for m in matrices]))

    return cell
