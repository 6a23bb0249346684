"""Ranks a grid of settings on validation data. The test data has no part in it."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from avalanche_dgp.errors import OptionError, StateError
from avalanche_dgp.harness.config.files import load_whole_config
from avalanche_dgp.harness.config.schema import Config
from avalanche_dgp.harness.report.formats import printable
from avalanche_dgp.harness.report.groups import describe
from avalanche_dgp.harness.results import FILE_NAME, load_result, run_directory
from avalanche_dgp.harness.run.sweep import combinations
from avalanche_dgp.runtime.options import choice
from avalanche_dgp.runtime.storage import PathLike


@dataclass(frozen=True)
class Search:
    """One method's trials: the values that each takes from the grid, and its config."""

    method: str
    trials: list[tuple[dict[str, Any], Config]]
    by: str

    def ranking(self, out: PathLike) -> list[tuple[dict[str, Any], float | None]]:
        """The best first. A trial that failed has no score, and comes last."""
        scored = []
        for values, config in self.trials:
            path = run_directory(config.in_effect(), out) / FILE_NAME
            scored.append(
                (values, load_result(path).summary[self.by].acc if path.exists() else None)
            )
        return sorted(scored, key=lambda trial: 1 if trial[1] is None else -trial[1])

    def winner(self, out: PathLike) -> dict[str, Any]:
        values, score = self.ranking(out)[0]
        if score is None:
            raise StateError(f"Every trial of {self.method} failed, as shown. Try other values.")
        return values

    def table(self, out: PathLike) -> str:
        ranking = self.ranking(out)
        rows = [(printable(describe(values)) or "as given", score) for values, score in ranking]
        header = [printable(self.method), printable(f"{self.by} ACC, validation")]
        lines = [tabulate(rows, header, floatfmt=".2f", missingval="failed")]
        for key, best in ranking[0][0].items():
            tried = [values[key] for values, _ in ranking]
            are_numbers = all(type(value) in (int, float) for value in tried)
            if are_numbers and len(set(tried)) > 1 and best in (min(tried), max(tried)):
                lines.append(f"The best {key} is at an end of the grid, so try beyond it.")
        return "\n".join(lines)


def plan_searches(
    source: PathLike,
    settings: Mapping[str, Any],
    grid: Mapping[str, Any],
    methods: Sequence[str],
    by: str | None = None,
) -> list[Search]:
    """Each method tries the combinations of those settings in the grid that act on it."""
    if not grid:
        raise OptionError("Give the values to try, as in --grid 'lr=[0.01,0.05]'.")

    def config(method: str, values: Mapping[str, Any]) -> Config:
        return load_whole_config(source, {**settings, "method": method, **values}, beside=methods)

    def acts(key: str, method: str) -> bool:
        plain, *tried = (config(method, v) for v in [{}, *combinations({key: grid[key]})])
        # A trial would win through being scored on something easier.
        if any((each.exam, each.method) != (plain.exam, method) for each in tried):
            raise OptionError(f"{key} changes what is scored. Take it out of --grid.")
        return any(each.in_effect() != plain.in_effect() for each in tried)

    searches = []
    for method in methods:
        own = {key: values for key, values in grid.items() if acts(key, method)}
        trials = [(values, config(method, values)) for values in combinations(own)]
        if not (plain := config(method, {})).validation:
            raise OptionError("Trials must not see the test data. Give --validation above 0.")
        names = ["clean", *plain.attacks, *plain.pools]
        searches.append(Search(method, trials, choice("--by", by or names[-1], names)))
    if len({len(search.trials) for search in searches}) > 1:
        counts = ", ".join(f"{search.method} {len(search.trials)}" for search in searches)
        warnings.warn(f"The methods get unequal numbers of trials: {counts}.", stacklevel=2)
    return searches
