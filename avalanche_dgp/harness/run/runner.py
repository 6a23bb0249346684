"""One run, from a config to its `result.json`. It resumes from its last finished task."""

import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from avalanche_dgp.errors import OptionError, StateError
from avalanche_dgp.harness.config.files import protocol_changes
from avalanche_dgp.harness.config.schema import Config, short_name
from avalanche_dgp.harness.results import FILE_NAME, Result, load_result, run_directory
from avalanche_dgp.harness.run import assembly, catalog, provenance
from avalanche_dgp.harness.run.current_classes import CurrentClassesOnly
from avalanche_dgp.harness.run.early_stopping import EarlyStopping
from avalanche_dgp.harness.run.evaluation import Measurements, doubts_kept
from avalanche_dgp.harness.run.precision import HalfPrecision
from avalanche_dgp.harness.run.sample_sheet import save_sample_sheet
from avalanche_dgp.harness.tracking.progress import LossMonitor
from avalanche_dgp.harness.tracking.tracker import Tracker
from avalanche_dgp.integration.checkpoint import (
    load_checkpoint,
    save_checkpoint,
    save_weights,
    stored_bytes,
)
from avalanche_dgp.integration.plugin import Strategy
from avalanche_dgp.metrics.masking import require_running_statistics
from avalanche_dgp.runtime.modes import repeatable
from avalanche_dgp.runtime.randomness import derive_seed, seed_everything
from avalanche_dgp.runtime.storage import PathLike, load_tensors

CHECKPOINT_NAME = "checkpoint.pt"


def run(
    config: Config,
    *,
    data: PathLike = "data",
    out: PathLike = "runs",
    device: str = "auto",
    wandb: str | None = None,
    group: str | None = None,
    wait: bool = False,
    quiet: bool = False,
) -> Result:
    """Train and evaluate, or return the result that is there already.

    Args:
        wandb, group: the W&B project to log to, and the experiment that the run belongs to.
        wait: if another process is on this very run, wait for it instead of raising.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise OptionError("A run uses one device. Use a sweep, or the plugins in your own script.")
    catalog.check_options(config)
    config = config.in_effect()
    job = Run(config, Path(data), assembly.pick_device(device), quiet)
    directory = run_directory(config, out)
    with _exclusive(directory, wait):
        if (path := directory / FILE_NAME).exists():
            result = load_result(path)
            job.require_same(result.config, result.data.digest, result.code, path)
            job.say("finished already")
            return result
        if config.is_outdated:
            raise OptionError(
                f"{config.method} or its model has changed since. Build the config by load_config."
            )
        if config.attacks or config.epsilons:
            require_running_statistics(job.model)
        save_sample_sheet(job.data, directory / "samples.png")
        with Tracker(config, directory, wandb, group) as tracker, repeatable():
            result = job.complete(directory / CHECKPOINT_NAME, tracker)
            result.save(path)
            tracker.log_result(result)
        return result


@contextmanager
def _exclusive(directory: Path, wait: bool) -> Iterator[None]:
    """The system frees the lock of a process that was killed."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory / ".lock").acquire(blocking=wait)
    except Timeout:
        raise StateError(f"Another process is working in {directory}. Wait for it.") from None
    except OSError as error:
        raise OptionError(f"Cannot write to {directory} ({error}). Give another --out.") from None
    with lock:
        for left_over in directory.glob(".*.partial"):
            left_over.unlink()
        yield


class Run:
    def __init__(self, config: Config, data_root: Path, device: torch.device, quiet: bool) -> None:
        self.config, self.data_root, self.device, self.quiet = config, data_root, device, quiet
        data = self.data = assembly.load_data(config, data_root)
        self.say(f"read {data.describe()}")
        self.digest, self.code = data.digest(), catalog.code_digest(config)
        self.benchmark = assembly.build_benchmark(config, data)
        self.evaluation = self.benchmark.streams["valid" if config.validation else "test"]
        n_classes = max(self.benchmark.train_stream[-1].classes_in_this_experience) + 1
        seed_everything(derive_seed("model", config.seed))
        self.model = assembly.build_model(config, data, n_classes)

    def say(self, message: str) -> None:
        if not self.quiet:
            config = self.config
            method, defense = short_name(config.method), short_name(config.defense)
            name = f"{config.benchmark} {method} {defense} seed {config.seed}"
            print(f"{name}: {message}", file=sys.stderr, flush=True)

    def require_same(self, config: Config, digest: str, code: str | None, path: Path) -> None:
        if code is None and self.code is not None:
            warnings.warn(
                f"{path} does not record the code that made it. If you have changed yours since, "
                "give another --out.",
                stacklevel=2,
            )
        differs = {"config": config != self.config, "code": code not in (None, self.code)}
        for what, is_different in (differs | {"data": digest != self.digest}).items():
            if is_different:
                raise StateError(
                    f"{path} was made from different {what}, and is left as it is. Restore the "
                    f"{what}, or run anew: give another --out, or move that folder away."
                )

    def strategy(self, *watchers: Any) -> Strategy:
        plugins = [*catalog.build_plugins(self.config), *watchers]
        if self.config.precision == "bfloat16":
            plugins.insert(0, HalfPrecision(self.device))
        if self.config.loss_classes == "current" and self.config.scenario == "class":
            plugins.insert(0, CurrentClassesOnly())
        if self.config.patience:
            held_out, halves = self.benchmark.streams["stop"], self.config.lr_schedule == "plateau"
            plugins.insert(0, EarlyStopping(held_out, self.config.patience, halves))
        return assembly.build_strategy(self.config, self.model, plugins, self.device)

    def complete(self, checkpoint: Path, tracker: Tracker) -> Result:
        config, train = self.config, self.benchmark.train_stream
        strategy = self.strategy(LossMonitor(tracker.log_epoch, quiet=self.quiet))
        record, trained, commit = Measurements(), 0, provenance.commit()
        if checkpoint.exists() and "plugins" in (content := load_tensors(checkpoint)):
            extra = content.get("extra", {})
            del content
            stored = Config.model_validate(
                extra.get("config", {**config.model_dump(), "preset": ""})
            )
            self.require_same(stored, extra.get("digest"), extra.get("code"), checkpoint)
            load_checkpoint(strategy, checkpoint, train)
            record, trained = Measurements(**extra["measurements"]), extra["trained"]
            if extra["commit"] != commit:
                commit = f"{extra['commit']}, then {commit}"
            self.say(f"resuming after task {trained}")

        def save() -> None:
            extra: dict[str, Any] = {
                "config": config.model_dump(),
                "data": str(self.data_root.expanduser().resolve()),
                "digest": self.digest,
                "code": self.code,
                "commit": commit,
            }
            extra |= {"trained": trained, "measurements": record.to_dict()}
            try:
                save_checkpoint(strategy, checkpoint, extra=extra)
            except StateError as error:  # a plugin of the user's, whose state we cannot know
                save_weights(strategy, checkpoint, extra)
                if record.tasks_measured == 0:
                    self.say(f"if it is stopped, this run starts again: {error}")

        is_joint = config.method == "joint"
        for task in range(
            config.n_tasks - 1 if is_joint else record.tasks_measured, config.n_tasks
        ):
            if trained <= task:
                seed_everything(derive_seed("task", config.seed, task))
                with _timed(record, "training"):
                    strategy.train(train if is_joint else train[task], drop_last=self._drops(task))
                trained = task + 1
                save()
            if record.tasks_measured <= task:
                self.say(f"task {task + 1}/{config.n_tasks} trained, evaluating")
                with _timed(record, "evaluation"), doubts_kept(record.warnings):
                    record.measure(config, strategy, self.evaluation, task)
                save()
            summary = record.summary(task, config)
            trivial = [name for name, members in config.pools.items() if not members[1:]]
            shown = {name: own["acc"] for name, own in summary.items() if name not in trivial}
            scores = [f"{name} {acc:.1f}" for name, acc in shown.items() if acc is not None]
            self.say(f"ACC after task {task + 1}: {', '.join(scores)}")
            tracker.log_task(task, record)
        result = self._result(record, commit)
        with suppress(StateError):  # a plugin of the user's, as above
            result.stored_bytes = stored_bytes(strategy)
        return result

    def _drops(self, task: int) -> bool:
        """BatchNorm cannot train on a last batch of one sample."""
        size, batch = len(self.benchmark.train_stream[task].dataset), self.config.batch_size
        return size > batch > 1 and size % batch == 1

    def _result(self, record: Measurements, commit: str | None) -> Result:
        config = self.config
        changes = protocol_changes(config)
        content: dict[str, Any] = {
            **record.to_dict(),
            "summary": record.summary(config.n_tasks - 1, config),
            "protocol": {"full": not changes, "changes": changes},
            "config": config,
            "plugin_options": catalog.options_in_effect(config),
            "versions": provenance.versions(),
            "commit": commit,
            "code": self.code,
            "hardware": provenance.hardware(self.device),
            "data": {
                "digest": self.digest,
                "evaluated_on": "validation" if config.validation else "test",
                "train_samples": [len(e.dataset) for e in self.benchmark.train_stream],
            },
        }
        return Result.model_validate(content)


@contextmanager
def _timed(record: Measurements, phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    record.seconds[phase] = round(record.seconds[phase] + time.perf_counter() - start, 3)
