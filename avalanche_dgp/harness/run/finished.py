"""A finished run: its model, and attacks on it at any later time."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel
from tabulate import tabulate
from torch import nn

from avalanche_dgp.benchmarks import folders
from avalanche_dgp.core.scores import POOLED
from avalanche_dgp.errors import DataError, OptionError
from avalanche_dgp.harness.config.files import with_attacks
from avalanche_dgp.harness.config.schema import AttackSettings, Config
from avalanche_dgp.harness.report.tables import spell_threat
from avalanche_dgp.harness.results import FILE_NAME, load_result
from avalanche_dgp.harness.run import assembly, provenance
from avalanche_dgp.harness.run.evaluation import counts_on_tasks, doubts_kept
from avalanche_dgp.harness.run.runner import CHECKPOINT_NAME, Run
from avalanche_dgp.integration.checkpoint import load_weights
from avalanche_dgp.metrics import Audit, audit
from avalanche_dgp.runtime.patching import patched
from avalanche_dgp.runtime.randomness import private_randomness
from avalanche_dgp.runtime.storage import PathLike, load_tensors, write_text


class Evaluation(BaseModel):
    """`accuracies[name]` has the percentage for each task, and `acc[name]` their mean."""

    format: str = "avalanche-dgp evaluation"
    version: int = 1
    acc: dict[str, float]
    accuracies: dict[str, list[float]]
    sample_counts: dict[str, list[int]]
    attack_settings: dict[str, AttackSettings]
    warnings: list[str]
    commit: str | None

    def table(self) -> str:
        budgets = {n: spell_threat(a) for n, a in self.attack_settings.items()}
        rows = [
            [name, budgets.get(name), min(self.sample_counts[name]), self.acc[name], *per_task]
            for name, per_task in self.accuracies.items()
        ]
        tasks = [f"task {task + 1}" for task in range(len(rows[0]) - 4)]
        return tabulate(rows, ["", "threat", "samples per task", "ACC", *tasks], floatfmt=".1f")


@dataclass(frozen=True)
class FinishedRun:
    """Call the model as `model(x, task_label)`. `stream` is the data that the run was scored on."""

    model: nn.Module
    config: Config
    stream: Any
    folder: Path

    def attack(self, attacks: Mapping[str, dict[str, Any]]) -> tuple[Evaluation, Path]:
        """Each name comes with the changes to its settings. The evaluation is also saved."""
        config, doubts = with_attacks(self.config, attacks), list[str]()
        with doubts_kept(doubts):
            tasks = range(len(self.stream))
            rows = counts_on_tasks(self.model, self.stream, tasks, config.attack_settings, config)
        names = [name for name in rows[0] if name not in POOLED or config.attacks[1:]]
        accuracies = {n: [100 * row[n].correct / row[n].total for row in rows] for n in names}
        evaluation = Evaluation(
            acc={name: fmean(per_task) for name, per_task in accuracies.items()},
            accuracies=accuracies,
            sample_counts={name: [row[name].total for row in rows] for name in accuracies},
            attack_settings=config.attack_settings,
            warnings=doubts,
            commit=provenance.commit(),
        )
        write_text(
            path := self.folder / f"eval-{config.fingerprint()}.json",
            evaluation.model_dump_json(indent=1),
        )
        return evaluation, path

    def audit(self, **options: Any) -> tuple[Audit, Path]:
        """Takes the options of `metrics.audit`. The budget is by default the last attack's."""
        settings = [self.config.attack_settings[name] for name in self.config.attacks]
        last = [attack for attack in settings if attack.threat == attack.norm][-1:]
        if "eps" not in options and not last:
            raise OptionError("The run has no attack to take a budget from. Give --eps.")
        budget = {"eps": last[0].eps, "norm": last[0].norm} if last else {}
        found = audit(self.model, self.stream, **{**budget, "seed": self.config.seed, **options})
        return found, found.save(self.folder, f"audit-{found.norm}-{found.eps:.4g}")


def load_run(folder: PathLike, *, data: PathLike | None = None, device: str = "cpu") -> FinishedRun:
    """The run in this folder, with its final model in eval mode.

    The model is built as the run built it, so this reads the data, and runs any code of the
    user's that the config names. `data` is by default where the run found it.
    """
    place = Path(folder).expanduser()
    found = [place] if place.is_file() else sorted(place.rglob(FILE_NAME))
    if len(found) != 1:
        raise DataError(
            f"There are {len(found)} finished runs in {place}. Give the folder of one, which holds "
            f"its {FILE_NAME}" + (f", such as {found[0].parent}." if found else ".")
        )
    result, checkpoint = (
        load_result(path := found[0].with_name(FILE_NAME)),
        found[0].with_name(CHECKPOINT_NAME),
    )
    if not checkpoint.is_file():
        raise DataError(
            f"{checkpoint}, which holds the model, is missing. Restore it, or run again."
        )
    if data is None:
        recorded = load_tensors(checkpoint).get("extra", {}).get("data", "data")
        data = recorded if Path(recorded).is_dir() else "data"
    with private_randomness("load_run"):
        run = Run(result.config, Path(data), assembly.pick_device(device), quiet=True)
        if run.digest != result.data.digest:  # earlier releases sorted class folders as text
            with patched(folders, "class_key", str):
                run = Run(result.config, Path(data), run.device, quiet=True)
        run.require_same(result.config, result.data.digest, result.code, path)
        load_weights(strategy := run.strategy(), checkpoint, run.benchmark.train_stream)
    return FinishedRun(strategy.model.eval(), result.config, run.evaluation, path.parent)
