"""Runs that differ only in their seed. Nothing else is ever averaged."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from statistics import fmean, stdev
from typing import Any, NamedTuple

from avalanche_dgp.harness.config.files import flat
from avalanche_dgp.harness.config.schema import Config, base_method, short_name
from avalanche_dgp.harness.report.published import PAPERS_PRESETS
from avalanche_dgp.harness.results import Result

# Listed first, in the order of the paper's tables. Any others follow by name.
FIRST_METHODS = ("sgd", "si", "agem", "ewc", "gem", "ogd", "gpm", "dgp", "frozen")
_FIRST_DEFENSES = ("none", "igr", "distillation", "adversarial", "trades")


class Estimate(NamedTuple):
    """The deviation is the sample standard deviation, and None for a single seed."""

    mean: float
    deviation: float | None

    @classmethod
    def of(cls, values: Sequence[float | None]) -> "Estimate | None":
        known = [value for value in values if value is not None]
        if not known or len(known) < len(values):
            return None
        return cls(fmean(known), stdev(known) if len(known) > 1 else None)


@dataclass
class Group:
    runs: list[Result]
    repeats: int = 0
    # What tells the group from another that would otherwise read the same.
    distinction: dict[str, Any] = field(default_factory=dict)
    # What `select` sets: the row's name, what it shows, and the row to compare it with.
    name: str | None = None
    attacks: Sequence[str] = ()
    columns: Sequence[str] = ()
    baseline: "Group | None" = field(default=None, repr=False, compare=False)

    @property
    def config(self) -> Config:
        return self.runs[0].config

    @property
    def method(self) -> str:
        return short_name(self.config.method)

    @property
    def label(self) -> str:
        return (self.name or self.method) + (
            f" ({describe(self.distinction)})" if self.distinction else ""
        )

    @property
    def defense(self) -> str:
        return short_name(self.config.defense)

    @property
    def changes(self) -> dict[str, Any]:
        stored = self.runs[0].protocol.changes
        # A setting given per layer is stored as unset, beside its layers' values.
        return {
            key: value
            for key, value in stored.items()
            if value is not None or not any(other.startswith(f"{key}.") for other in stored)
        }

    @property
    def is_full(self) -> bool:
        return self.runs[0].protocol.full

    @property
    def evaluations(self) -> list[str]:
        run, pools = self.runs[0], self.config.pools
        # A pool says nothing new if it is one attack, or the pool before it.
        new = [
            n for n, own in pools.items() if own[1:] and (n == "worst" or own != pools.get("worst"))
        ]
        names = [name for name in run.summary if name not in pools or name in new]
        names = [name for name in names if not any(r.is_estimate(name) for r in self.runs)]
        return [name for name in names if not self.attacks or name in ("clean", *self.attacks)]

    @property
    def protocol(self) -> str | None:
        """Only a paper's preset, on the paper's data, can be run in full or be reduced."""
        if self.config.preset not in PAPERS_PRESETS or "dataset" in self.changes:
            return None
        return "full" if self.is_full else "reduced"

    def setting(self, key: str) -> Any:
        """Its value in these runs, which may be a plugin's default. None if they have no such."""
        run = self.runs[0]
        return (flat(run.plugin_options, "options.") | flat(run.config.model_dump())).get(key)

    def changes_beyond(self, common: Container[str]) -> dict[str, Any]:
        return {key: value for key, value in self.changes.items() if key not in common}

    def score(self, evaluation: str, kind: str) -> Estimate | None:
        scores = [run.summary.get(evaluation) for run in self.runs]
        return Estimate.of([getattr(score, kind, None) for score in scores])


def group_results(results: Iterable[Result]) -> list[Group]:
    by_setup: dict[tuple[object, ...], list[Result]] = defaultdict(list)
    for result in results:
        inputs = result.data.digest, result.code, result.protocol.model_dump_json()
        by_setup[result.config.fingerprint(), *inputs].append(result)
    groups = []
    for alike in by_setup.values():
        # A plugin's defaults may have changed between runs. One that only some record is newer.
        by_options = defaultdict(list)
        for run, own in zip(
            alike, _differences([flat(r.plugin_options) for r in alike]), strict=True
        ):
            by_options[repr(own)].append(run)
        for runs in by_options.values():
            # A copy of a run is not another seed.
            by_seed = {run.config.seed: run for run in reversed(runs)}
            groups.append(
                Group([by_seed[seed] for seed in sorted(by_seed)], len(runs) - len(by_seed))
            )
    for members in by_benchmark(groups).values():
        _tell_apart(members)
    return sorted(groups, key=_place)


def _differences(settings: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Of each, the entries that all have and that not all agree on."""
    shared = [key for key in settings[0] if all(key in other for other in settings)]
    varied = [key for key in shared if any(other[key] != settings[0][key] for other in settings)]
    return [{key: own[key] for key in varied} for own in settings]


def _tell_apart(groups: list[Group]) -> None:
    twins = defaultdict(list)
    data = _differences([{"data": group.runs[0].data.digest[:6]} for group in groups])
    for group, own in zip(groups, data, strict=True):
        group.distinction = own | ({"revision": "old"} if group.config.is_outdated else {})
        twins[group.label, group.defense, describe(group.changes)].append(group)
    for alike in twins.values():
        settings = [
            {
                "code": run.code,
                **flat(run.plugin_options),
                **flat(run.config.model_dump(exclude={"seed", "attack_settings"})),
                "config": run.config.fingerprint(),
            }
            for run in (group.runs[0] for group in alike)
        ]
        for group, own in zip(alike, _differences(settings), strict=True):
            group.distinction |= {k: v for k, v in own.items() if k != "config"} or own


def by_benchmark(groups: Iterable[Group]) -> dict[str, list[Group]]:
    benchmarks = defaultdict(list)
    for group in groups:
        benchmarks[group.config.benchmark].append(group)
    return dict(benchmarks)


def shared_changes(groups: Sequence[Group]) -> dict[str, Any]:
    first = groups[0].changes
    return {k: v for k, v in first.items() if all(g.changes.get(k, ...) == v for g in groups)}


def varied_settings(groups: Sequence[Group]) -> dict[str, str]:
    """The settings that the user has varied among these rows, each with its title."""
    common = shared_changes(groups)
    keys = dict.fromkeys(key for group in groups for key in group.changes_beyond(common))
    titles = [key.removeprefix("options.").removeprefix("attack_settings.") for key in keys]
    return dict(zip(keys, titles, strict=True))


def spell_setting(value: Any) -> str:
    """A path is cut to its last part, since the rest tells only of one machine."""
    if isinstance(value, str) and PurePath(value).is_absolute():
        return PurePath(value).name
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def describe(changes: dict[str, Any], *, short: bool = False) -> str:
    return ", ".join(
        f"{key.rpartition('.')[2] if short else key}={spell_setting(value)}"
        for key, value in changes.items()
    )


def _rank(name: str, first: Sequence[str]) -> tuple[int, str]:
    return first.index(name) if name in first else len(first), name


def _place(group: Group) -> tuple[object, ...]:
    config = group.config
    return (
        config.benchmark,
        _rank(group.defense, _FIRST_DEFENSES),
        not group.is_full,
        _rank(base_method(group.method), FIRST_METHODS),
        group.method,
        [(key, *_sortable(value)) for key, value in group.changes.items()],
    )


def _sortable(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (0, str(value))
