"""Intervals over seeds, differences between rows, and the choice of rows to show."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import NamedTuple

from avalanche_dgp.errors import OptionError
from avalanche_dgp.harness.report.groups import Group, by_benchmark, varied_settings
from avalanche_dgp.runtime.options import choice

COLUMNS = ("interval", "average", "certified", "size")


class Interval(NamedTuple):
    """A mean and its 95% interval by Student's t, which one seed does not have."""

    mean: float
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Interval | None":
        if len(values) < 2:
            return cls(values[0]) if values else None
        from scipy.stats import t

        half = float(t.ppf(0.975, len(values) - 1)) * stdev(values) / len(values) ** 0.5
        return cls(mean := fmean(values), mean - half, mean + half)


def interval(group: Group, evaluation: str) -> Interval | None:
    """Of the ACC, which cannot lie outside 0 to 100."""
    found = Interval.of([*_by_seed(group, evaluation).values()])
    if found is None or found.low is None or found.high is None:
        return found
    return Interval(found.mean, max(0.0, found.low), min(100.0, found.high))


def difference(group: Group, other: Group | None, evaluation: str) -> Interval | None:
    """Of the ACC, seed by seed: a seed fixes the stream and the samples that are attacked."""
    if other is None or other is group or _exam(group, evaluation) != _exam(other, evaluation):
        return None
    ours, theirs = _by_seed(group, evaluation), _by_seed(other, evaluation)
    return Interval.of([ours[seed] - theirs[seed] for seed in ours if seed in theirs])


def is_best(group: Group, groups: Sequence[Group], evaluation: str) -> bool:
    """Whether the interval of its difference from every other row lies above zero."""
    rivals = [other for other in groups if other is not group and _by_seed(other, evaluation)]
    leads = [difference(group, other, evaluation) for other in rivals]
    return bool(leads) and all(lead is not None and (lead.low or 0) > 0 for lead in leads)


def select(
    groups: Sequence[Group],
    *,
    methods: Sequence[str] = (),
    attacks: Sequence[str] = (),
    columns: Sequence[str] = (),
    names: Mapping[str, str] | None = None,
    baseline: str | None = None,
) -> list[Group]:
    """The rows of these `methods`, under these `attacks`, with other `names` for methods.

    `columns` adds any of "interval", "average", "certified" and "size" to the tables.
    Each row is compared with the row of the method `baseline` that has its defence and settings.
    """
    known = list(dict.fromkeys(group.method for group in groups))
    for method in (*methods, *(names or {}), *filter(None, [baseline])):
        choice("A method to show, to rename (METHOD=NAME) or to compare with", method, known)
    for attack in attacks:
        choice("An attack to show", attack, sorted({e for g in groups for e in g.evaluations}))
    for column in columns:
        choice("A further column", column, COLUMNS)
    order = list(dict.fromkeys([*methods, baseline])) if methods else known
    chosen = [
        replace(group, name=(names or {}).get(group.method), attacks=attacks, columns=columns)
        for group in groups
        if group.method in order
    ]
    if methods:
        chosen.sort(key=lambda group: order.index(group.method))
    for members in by_benchmark(chosen).values():
        candidates = [group for group in members if group.method == baseline]
        for group in members if candidates else ():
            group.baseline = _counterpart(group, candidates)
    return chosen


def _counterpart(group: Group, candidates: list[Group]) -> Group:
    def likeness(other: Group) -> tuple[bool, int]:
        same = sum(group.setting(key) == other.setting(key) for key in varied_settings(candidates))
        return other.defense == group.defense, same + (other.distinction == group.distinction)

    best = [c for c in candidates if likeness(c) == max(map(likeness, candidates))]
    if group in best or len(best) == 1:
        return group if group in best else best[0]
    raise OptionError(
        f"{len(best)} rows of {best[0].method} could be the baseline of {group.label}. Give report "
        "the folder of only one of them, beside those of the other methods."
    )


def _by_seed(group: Group, evaluation: str) -> dict[int, float]:
    scores = {run.config.seed: run.summary.get(evaluation) for run in group.runs}
    return {seed: s.acc for seed, s in scores.items() if s is not None and s.acc is not None}


def _exam(group: Group, evaluation: str) -> object:
    """Two figures compare only if they were taken on the same data under the same attack."""
    config, data = group.config, group.runs[0].data
    names = config.pools.get(evaluation, [evaluation])
    attacks = [config.attack_settings[name] for name in names if name in config.attack_settings]
    stream = {"stream", "scenario", "n_tasks", "classes_per_task", "class_order", "validation"}
    return (
        data.digest,
        config.model_dump(include=stream),
        [attack.model_dump(exclude={"schedule", "n_samples"}) for attack in attacks],
    )
