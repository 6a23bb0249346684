"""The manual's tables, and the places where they go."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from avalanche_dgp.harness.report import Group, group_results, load_results
from avalanche_dgp.harness.report.groups import Estimate, describe, shared_changes
from avalanche_dgp.harness.report.published import published
from avalanche_dgp.harness.report.tables import spell

ROOT = Path(__file__).parents[2]
PAGES = (ROOT / "README.md", ROOT / "docs" / "results.md")

_METHODS = {"agem": "A-GEM", "frozen": "`frozen`"}
_DEFENSES = {"igr": "IGR", "adversarial": "our recipe"}
_EVALUATIONS = {
    "clean": "Clean",
    "fgsm": "FGSM",
    "pgd": "PGD",
    "pgd-converged": "Converged PGD",
    "autoattack": "AutoAttack",
}
_SLOT = re.compile(r"<!-- results: ([^\n]+) -->\n.*?<!-- end -->", re.DOTALL)

Column = Callable[[Group], str]


@cache
def groups_in(folder: str) -> list[Group]:
    return group_results(load_results(ROOT / "experiments" / "results" / folder))


def with_current_tables(page: str) -> str:
    """Fill what stands between `<!-- results: FOLDER -->` and `<!-- end -->`."""

    def filled(slot: re.Match[str]) -> str:
        table = headline() if slot[1] == "headline" else comparison(groups_in(slot[1]))
        return f"<!-- results: {slot[1]} -->\n{table}\n<!-- end -->"

    return _SLOT.sub(filled, page)


def comparison(groups: Sequence[Group]) -> str:
    common = shared_changes(groups)
    columns: dict[str, Column] = {}
    if len({group.config.benchmark for group in groups}) > 1:
        columns["Stream"] = _stream
    columns |= {"Method": lambda group: _method(group) + _mark(group, common), "Seeds": _seeds}
    for name, title in _EVALUATIONS.items():
        if any(name in group.evaluations for group in groups):
            columns[title] = lambda group, name=name: _beside_the_paper(group, name)
    if any(group.runs[0].gradient_similarity for group in groups):
        columns["Similarity"] = _similarity
    note = f"\n\n**Reduced**, by `{describe(common)}`." if common else ""
    return _markdown(groups, columns) + note


def headline() -> str:
    groups = [g for g in groups_in("mnist") if g.config.method in ("sgd", "gpm", "dgp", "frozen")]
    groups += [g for g in groups_in("recipe") if g.config.method in ("dgp", "frozen")]
    columns: dict[str, Column] = {
        "Stream": _stream,
        "Method": lambda group: (
            f"{_method(group)} with {_DEFENSES[group.config.defense]}{_mark(group, {})}"
        ),
        "Seeds": _seeds,
        "Clean": lambda group: _signed(group.score("clean", "acc")),
        "AutoAttack": lambda group: _signed(group.score("autoattack", "acc")),
        "Its BWT": lambda group: _signed(group.score("autoattack", "bwt")),
        "AutoAttack in the paper": lambda group: _papers_acc(group, "autoattack") or "–",
    }
    return _markdown(sorted(groups, key=_stream), columns)


def _markdown(groups: Sequence[Group], columns: dict[str, Column]) -> str:
    rows = [list(columns), *([cell(group) for cell in columns.values()] for group in groups)]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]])


def _stream(group: Group) -> str:
    return group.config.stream.capitalize()


def _method(group: Group) -> str:
    return _METHODS.get(group.config.method, group.config.method.upper())


def _mark(group: Group, stated_elsewhere: dict[str, object]) -> str:
    own = group.changes_beyond(stated_elsewhere)
    return f" (reduced: `{describe(own, short=True)}`)" if own else ""


def _seeds(group: Group) -> str:
    return str(len(group.runs))


def _beside_the_paper(group: Group, evaluation: str) -> str:
    acc, bwt = (group.score(evaluation, kind) for kind in ("acc", "bwt"))
    if acc is None:
        return "–"
    ours = _signed(acc) + (f" ({_signed(Estimate(bwt.mean, None))})" if bwt else "")
    theirs = _papers_acc(group, evaluation)
    return f"{ours} / {theirs}" if theirs else ours


def _papers_acc(group: Group, evaluation: str) -> str | None:
    figure = published(group.config, evaluation)
    return f"{figure.acc:.1f}" if figure else None


def _similarity(group: Group) -> str:
    last = Estimate.of([(run.gradient_similarity or [None])[-1] for run in group.runs])
    return f"{last.mean:.2f}" if last else "–"


def _signed(estimate: Estimate | None) -> str:
    return spell(estimate).replace("-", "−")
