"""A grid of runs through submitit, on local processes or on Slurm."""

import itertools
import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import submitit

from avalanche_dgp.errors import DGPError, OptionError
from avalanche_dgp.harness.config.files import load_whole_config
from avalanche_dgp.harness.config.schema import Config
from avalanche_dgp.harness.results import FILE_NAME, load_result, run_directory
from avalanche_dgp.runtime.heap import keep_heap
from avalanche_dgp.runtime.options import whole
from avalanche_dgp.runtime.storage import PathLike

_LOCAL_MINUTES = 60 * 24 * 365
_SLURM_DEFAULTS = {"name": "avalanche-dgp", "timeout_min": 60 * 24, "cpus_per_task": 1}
_REQUEUES = 20
_UNPREFIXED = {*_SLURM_DEFAULTS, "mem_gb", "nodes", "gpus_per_node", "tasks_per_node"}


def expand_grid(
    sources: Sequence[PathLike], settings: Mapping[str, Any], grid: Mapping[str, Any]
) -> list[Config]:
    """A config for each source and each combination of the grid's values."""
    choices = combinations(grid)
    names = [str(name) for key in ("method", "defense") for name in grid.get(key, [])]
    return [
        load_whole_config(source, {**settings, **values}, beside=names)
        for source in sources
        for values in choices
    ]


def combinations(grid: Mapping[str, Any]) -> list[dict[str, Any]]:
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise OptionError(f"Give the grid a list of values for {key}, as in {key}=[A,B].")
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def sweep(
    configs: Sequence[Config],
    *,
    data: PathLike = "data",
    out: PathLike = "runs",
    device: str = "auto",
    wandb: str | None = None,
    group: str | None = None,
    jobs: int | None = None,
    slurm: Mapping[str, Any] | None = None,
) -> dict[Path, str]:
    """Run what is not finished yet. Returns why each failed run failed, by its folder."""
    from avalanche_dgp.harness.run.assembly import pick_device
    from avalanche_dgp.harness.run.catalog import check_options

    if jobs is not None:
        whole("--jobs", jobs)
    if slurm is None:
        pick_device(device)
    out = Path(out).expanduser().resolve()
    runs = {run_directory(config.in_effect(), out): config for config in configs}
    for config in runs.values():
        check_options(config)
    waiting = _unfinished(runs, Path(data))
    _say(f"{len(runs)} runs: {len(runs) - len(waiting)} finished already, {len(waiting)} to do")
    shared = {"data": Path(data).expanduser().resolve(), "out": out, "wandb": wandb, "group": group}
    started: dict[Path, tuple[Any, str]] = {}
    if slurm is None:
        executor: Any = submitit.LocalExecutor(_log_folder(out))
        executor.update_parameters(timeout_min=_LOCAL_MINUTES)
        free = _local_slots(device, jobs, len(waiting))
        work = _Work(shared, max(1, _cores() // len(free)), _visible_gpus())
    else:
        started, waiting, free = _submit_array(waiting, slurm, jobs, device, shared), {}, []
    failures, total = {}, len(waiting) + len(started)
    try:
        while waiting or started:
            while waiting and free:
                folder, slot = next(iter(waiting)), free.pop()
                job = executor.submit(work, waiting.pop(folder), slot)
                started[folder] = job, slot
            for folder in [folder for folder, (job, _) in started.items() if job.done()]:
                job, slot = started.pop(folder)
                free.append(slot)
                if problem := _problem(job):
                    failures[folder] = problem
                verdict = f"FAILED: {problem}" if problem else "finished"
                count = total - len(waiting) - len(started)
                _say(f"[{count}/{total}] {folder.relative_to(out)} {verdict}")
            time.sleep(0.2)
    finally:
        for job, _ in started.values():
            job.cancel(check=False)
    if failures:
        _say(f"{len(failures)} of {total} runs failed. The same command tries those again.")
    return failures


def _unfinished(runs: Mapping[Path, Config], root: Path) -> dict[Path, Config]:
    """A run whose data or code has changed is among these, so that it gets to say so."""
    from avalanche_dgp.harness.run.assembly import load_data
    from avalanche_dgp.harness.run.catalog import code_digest

    digests: dict[tuple[object, ...], str] = {}

    def is_finished(folder: Path, config: Config) -> bool:
        try:
            result = load_result(folder / FILE_NAME)
            source = config.dataset, config.image_size, config.pixel_max, config.channels
            if source not in digests:
                digests[source] = load_data(config, root).digest()
            inputs = config, digests[source], code_digest(config)
        except (DGPError, FileNotFoundError):
            return False
        return (result.config, result.data.digest, result.code) == inputs

    return {folder: c for folder, c in runs.items() if not is_finished(folder, c.in_effect())}


class _Work(submitit.helpers.Checkpointable):
    """One run in a worker. Slurm requeues this kind when its time is up, and the run resumes."""

    def __init__(
        self, shared: dict[str, Any], threads: int | None = None, gpus: str | None = None
    ) -> None:
        self.shared, self.threads, self.gpus = shared, threads, gpus

    def __call__(self, config: Config, device: str) -> str | None:
        keep_heap()
        if self.gpus is not None:  # submitit hides them all, and CUDA has not looked yet
            os.environ["CUDA_VISIBLE_DEVICES"] = self.gpus
        import torch

        from avalanche_dgp.harness.run.runner import run

        if "OMP_NUM_THREADS" not in os.environ:  # which is how users share a machine
            torch.set_num_threads(self.threads or _cores())
        try:
            # A worker of a sweep that was killed may still be on this run.
            run(config, device=device, wait=True, **self.shared)
        except DGPError as error:
            return str(error)
        return None


def _problem(job: Any) -> str | None:
    try:
        return job.result()
    except Exception:  # submitit's report holds the whole traceback, which the log has too
        last_words = (job.stderr() or "").strip().splitlines()[-1:]
        return f"it crashed or was killed ({''.join(last_words)}). See {job.paths.stderr}"


def _visible_gpus() -> str:
    import torch

    every = ",".join(map(str, range(torch.cuda.device_count())))
    return os.environ.get("CUDA_VISIBLE_DEVICES", every)


def _local_slots(device: str, jobs: int | None, n_runs: int) -> list[str]:
    """The device of each run that may go on at the same time."""
    import torch

    n_gpus = torch.cuda.device_count() if device != "cpu" else 0
    devices = [f"cuda:{i}" for i in range(n_gpus)] if n_gpus and device == "auto" else [device]
    count = max(1, min(n_runs, jobs or (len(devices) if n_gpus else _cores())))
    return [devices[i % len(devices)] for i in range(count)]


def _submit_array(
    runs: Mapping[Path, Config],
    slurm: Mapping[str, Any],
    jobs: int | None,
    device: str,
    shared: dict[str, Any],
) -> dict[Path, tuple[Any, str]]:
    if not runs:
        return {}
    parameters = {**_SLURM_DEFAULTS, "array_parallelism": jobs or 256, **slurm}
    try:
        folder = _log_folder(shared["out"])
        executor = submitit.AutoExecutor(folder, cluster="slurm", slurm_max_num_timeout=_REQUEUES)
        executor.update_parameters(
            **{
                key if key in _UNPREFIXED else f"slurm_{key.removeprefix('slurm_')}": value
                for key, value in parameters.items()
            }
        )
        with executor.batch():
            started = {f: executor.submit(_Work(shared), c, device) for f, c in runs.items()}
    except (RuntimeError, ValueError, NameError, AssertionError) as error:
        raise OptionError(
            f"Slurm did not take the jobs: {str(error).strip()[:400]}\n"
            "Check the settings after --slurm, or leave the flag out to run on this machine."
        ) from error
    return {folder: (job, device) for folder, job in started.items()}


def _log_folder(out: Path) -> Path:
    """New for each sweep: a local job is named by its process id, which an old job may have had."""
    return out / ".logs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
