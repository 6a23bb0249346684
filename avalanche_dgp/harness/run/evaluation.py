"""Everything that a run measures after each task."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from torch import nn

from avalanche_dgp.core.scores import POOLED, average_accuracy, backward_transfer
from avalanche_dgp.errors import RobustnessWarning
from avalanche_dgp.harness.config.schema import AttackSettings, Config
from avalanche_dgp.harness.results import RELEASED_CURVE
from avalanche_dgp.harness.run.catalog import build_attack
from avalanche_dgp.integration.plugin import Strategy
from avalanche_dgp.metrics import Count, GradientProbe, measure_robustness
from avalanche_dgp.metrics.robustness import measure_together
from avalanche_dgp.metrics.scoring import CERTIFIED, CLEAN
from avalanche_dgp.metrics.subspaces import DecoupledSpaces
from avalanche_dgp.runtime.randomness import derive_seed


def counts_on_tasks(
    model: nn.Module,
    stream: Any,
    tasks: range,
    attacks: Mapping[str, AttackSettings],
    config: Config,
    known: Sequence[str] = (),
) -> list[dict[str, Count]]:
    """Each call of the sieve pays for an audit, so tasks that share a label meet it together."""
    if config.stream == "repeated" and tasks and tasks != range(1):
        (counts,) = counts_on_tasks(model, stream, range(1), attacks, config, known)
        return [dict(counts) for _ in tasks]
    has_sieve = any(attack.kind == "sieve" for attack in attacks.values())
    mixes = has_sieve and config.scenario != "task" and tasks
    together = [[*tasks]] if mixes else [[task] for task in tasks]
    return [
        counts
        for group in together
        for counts in measure_together(
            model,
            [stream[task].dataset for task in group],
            {name: build_attack(settings, config.seed) for name, settings in attacks.items()},
            {name: settings.n_samples for name, settings in attacks.items()},
            [derive_seed(config.seed, task) for task in group],
            1024 if has_sieve else 256,
            known,
        )
    ]


@contextmanager
def doubts_kept(kept: list[str]) -> Iterator[None]:
    """A warning about a figure must stay with the figure. It is still shown."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RobustnessWarning)
        yield
    for warning in caught:
        if (text := str(warning.message)) not in kept:
            warnings.warn(warning.message, stacklevel=3)
            kept += [text] if warning.category is RobustnessWarning else []


@dataclass
class Measurements:
    """`matrices[name][i][j]` is the accuracy in percent on task j after task i, or None."""

    tasks_measured: int = 0
    matrices: dict[str, list[list[float | None]]] = field(default_factory=dict)
    sample_counts: dict[str, list[int]] = field(default_factory=dict)
    gradient_similarity: list[float] = field(default_factory=list)
    subspace_sizes: dict[str, list[int]] = field(default_factory=dict)
    subspace_widths: dict[str, int] = field(default_factory=dict)
    decoupling: dict[str, list[float]] = field(default_factory=dict)
    epsilon_curve: dict[str, list[float]] = field(default_factory=dict)
    epsilon_attack: str = RELEASED_CURVE
    seconds: dict[str, float] = field(default_factory=lambda: {"training": 0.0, "evaluation": 0.0})
    probe: list[dict] | None = None
    certified_routes: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def summary(
        self, task: int, config: Config | None = None
    ) -> dict[str, dict[str, float | None]]:
        """ACC and BWT as they stand after `task`."""
        summary = {}
        for name, matrix in self.matrices.items():
            row, diagonal = matrix[task][: task + 1], [matrix[t][t] for t in range(task + 1)]
            summary[name] = {"acc": average_accuracy(row), "bwt": backward_transfer(row, diagonal)}
            if config and config.scenario != "task":
                after = [average_accuracy(matrix[t][: t + 1]) for t in range(task + 1)]
                summary[name]["average"] = average_accuracy(after)
        return summary

    def measure(self, config: Config, strategy: Strategy, stream: Any, task: int) -> None:
        """Record the state after `task`, on the evaluation `stream`."""
        is_last = task == config.n_tasks - 1
        at_once = is_last or config.stream == "repeated"
        for tasks in [range(task + 1)] if at_once else [range(task), range(task, task + 1)]:
            is_due = {"all": True, "ends": task in tasks, "last": is_last}
            due = {n: s for n, s in config.attack_settings.items() if is_due[s.schedule]}
            rows = counts_on_tasks(
                strategy.model, stream, tasks, due, config, config.known_at(task)
            )
            for seen, counts in zip(tasks, rows, strict=True):
                self._record(config, counts, [*due], task, seen)
        if config.similarity_samples and config.method != "joint" and not config.is_routed:
            if self.probe is None:
                self.probe = GradientProbe.record(
                    strategy.model,
                    stream[0].dataset,
                    n_samples=config.similarity_samples,
                    seed=config.seed,
                ).batches
            self.gradient_similarity.append(GradientProbe(self.probe).similarity(strategy.model))
        for plugin in strategy.plugins:
            if hasattr(plugin, "subspace_sizes"):
                self.subspace_widths = plugin.state.total_widths()
                for layer, size in plugin.subspace_sizes().items():
                    self.subspace_sizes.setdefault(layer, [0] * task).append(size)
            if hasattr(plugin, "decoupled_spaces"):
                for name, value in DecoupledSpaces().read(plugin).items():
                    self.decoupling.setdefault(name, [0.0] * task).append(value)
        if is_last and config.epsilons:
            self._epsilon_curve(config, strategy, stream)
        self.tasks_measured = task + 1

    def _record(
        self, config: Config, counts: dict[str, Count], due: list[str], task: int, seen: int
    ) -> None:
        is_last = task == config.n_tasks - 1
        if len(due) < len(config.attacks):  # only all of them make the worst case
            counts = {name: count for name, count in counts.items() if name not in POOLED}
        size = config.n_tasks
        for name in due:
            if (certified := counts.pop(name + CERTIFIED, None)) and is_last:
                so_far = self.certified_routes.get(name, 0.0)
                self.certified_routes[name] = so_far + 100 * certified.accuracy / size
        for name, count in counts.items():
            matrix = self.matrices.setdefault(name, [[None] * size for _ in range(size)])
            totals = self.sample_counts.setdefault(name, [0] * size)
            for row in matrix if totals[seen] != count.total else ():
                row[seen] = None  # a resumed run may hold an estimate, which is no such count
            matrix[task][seen], totals[seen] = 100 * count.correct / count.total, count.total

    def _epsilon_curve(self, config: Config, strategy: Strategy, stream: Any) -> None:
        budgets = sorted(set(config.epsilons))
        settings = [config.curve_attack.model_copy(update={"eps": eps}) for eps in budgets]
        attacks = {str(own.eps): build_attack(own, config.seed) for own in settings if own.eps}
        rows = [
            measure_robustness(
                strategy.model,
                experience.dataset,
                attacks,
                n_samples=config.epsilon_samples,
                seed=derive_seed(config.seed, task),
            )
            for task, experience in enumerate(stream)
        ]
        names = [str(eps) if eps else CLEAN for eps in budgets]
        self.epsilon_attack = config.curve_attack.description
        self.epsilon_curve = {
            "eps": budgets,
            "acc": [100 * fmean(row[name].accuracy for row in rows) for name in names],
            "n_samples": [row[CLEAN].total for row in rows],
        }
