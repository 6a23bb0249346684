"""The `avalanche-dgp` command. Heavy imports wait until they are needed, so help is instant."""

import argparse
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from avalanche_dgp.cli.arguments import add_run_options as add_run_options
from avalanche_dgp.cli.arguments import add_sweep_options as add_sweep_options
from avalanche_dgp.cli.arguments import build_parser
from avalanche_dgp.errors import DGPError, OptionError
from avalanche_dgp.runtime.heap import keep_heap


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    commands = (_demo, _run, _sweep, _tune, _eval, _export, _report)
    return with_plain_errors({c.__name__[1:]: c for c in commands}[options.command], options)


def with_plain_errors(
    command: Callable[[argparse.Namespace], int], options: argparse.Namespace
) -> int:
    """Run a command, and show its errors and warnings as messages without tracebacks."""
    keep_heap()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *rest: print(f"warning: {text}", file=sys.stderr)
            return command(options)
    except DGPError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, OptionError) else 1
    except OSError as error:
        print(f"error: {error}. Check the path, its permissions and the disk.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Stopped. The same command resumes from the last finished task.", file=sys.stderr)
        return 130


def settings_of(assignments: Sequence[str]) -> dict[str, Any]:
    from avalanche_dgp.harness.config.files import parse_assignment

    return dict(map(parse_assignment, assignments))


def _demo(options: argparse.Namespace) -> int:
    from avalanche_dgp.harness.run.demo import demo

    demo(options.out, settings_of(options.set), options.device)
    return 0


def _run(options: argparse.Namespace) -> int:
    from avalanche_dgp.harness.config.files import load_whole_config

    flags = {name: getattr(options, name) for name in ("method", "defense", "seed")}
    settings = settings_of(options.set) | {k: v for k, v in flags.items() if v is not None}
    config = load_whole_config(options.config, settings)

    from avalanche_dgp.harness.report import group_results, terminal_report
    from avalanche_dgp.harness.results import FILE_NAME, run_directory
    from avalanche_dgp.harness.run.runner import run

    result = run(
        config, data=options.data, out=options.out, device=options.device, wandb=options.wandb
    )
    print(terminal_report(group_results([result])))
    print(f"Result: {run_directory(result.config, options.out) / FILE_NAME}")
    return 0


def _eval(options: argparse.Namespace) -> int:
    if not (options.attack or options.audit) or (options.source and not options.audit):
        raise OptionError("Give --attack NAME, or --audit, which --source belongs to.")
    flags = {"eps": options.eps, "norm": options.norm, "n_samples": options.n_samples}
    if options.norm and not options.eps:
        raise OptionError("A budget belongs to its norm, so give --eps beside --norm.")
    common = settings_of([f"{key}={value}" for key, value in flags.items() if value is not None])
    attacks = {name: dict(common) for name in _words(options.attack)}
    for key, value in settings_of(options.set).items():
        section, name, setting = [*key.split(".", 2), "", ""][:3]
        if section != "attack_settings" or name not in attacks or not setting:
            raise OptionError(f"eval sets attack_settings.NAME.KEY of an --attack, and not {key}.")
        attacks[name][setting] = value

    from avalanche_dgp.harness.run.finished import load_run

    run = load_run(options.run, data=options.data, device=options.device)
    if attacks:
        evaluation, path = run.attack(attacks)
        print(f"{evaluation.table()}\n\nEvaluation: {path}")
    if not options.audit:
        return 0
    if options.n_samples:
        common["n_samples"] *= len(run.stream)
    if options.source:
        common["source"] = load_run(options.source, data=options.data, device=options.device).model
    audit, path = run.audit(**common)
    print(f"{audit}\n\nAudit: {path}")
    return 0 if audit.passed else 1


def _export(options: argparse.Namespace) -> int:
    from avalanche_dgp.harness.run.finished import load_run
    from avalanche_dgp.integration.model_file import save_model

    run = load_run(options.run, data=options.data)
    save_model(run.model, options.file, run.stream)
    print(f"Model: {options.file}")
    return 0


def _sweep(options: argparse.Namespace) -> int:
    from avalanche_dgp.harness.run.sweep import expand_grid

    grid = settings_of(options.grid) | _axes(options)
    return launch(expand_grid(options.configs, settings_of(options.set), grid), options)


def _axes(options: argparse.Namespace) -> dict[str, list[Any]]:
    from avalanche_dgp.harness.config.yaml_reader import parse_yaml

    return {
        name: [parse_yaml(word, f"--{name}s") for word in _words(given)]
        for name in ("method", "defense", "seed")
        if (given := getattr(options, f"{name}s", None))
    }


def _words(arguments: Sequence[str]) -> list[str]:
    return [word for argument in arguments for word in argument.split(",")]


def _tune(options: argparse.Namespace) -> int:
    from avalanche_dgp.harness.config.files import load_whole_config
    from avalanche_dgp.harness.report import group_results, load_results, terminal_report
    from avalanche_dgp.harness.results import run_directory
    from avalanche_dgp.harness.run.tuning import plan_searches
    from avalanche_dgp.runtime.storage import write_text

    axes, settings = _axes(options), settings_of(options.set)
    own = load_whole_config(options.config, settings, beside=axes.get("method", []))
    methods, seeds = axes.get("method", [own.method]), axes.get("seed", [own.seed])
    share = (own.validation or 0.1) if options.validation is None else options.validation
    on_trial = settings | {"validation": share, "seed": seeds[0]} | settings_of(options.trial_set)
    searches = plan_searches(
        options.config, on_trial, settings_of(options.grid), methods, options.by
    )
    folder = Path(options.out).expanduser() / "trials"
    trials = [config for search in searches for _, config in search.trials]
    status = launch(trials, argparse.Namespace(**vars(options) | {"out": folder}))
    if options.dry_run:
        return status
    print(tables := "\n\n".join(search.table(folder) for search in searches))
    write_text(folder / "ranking.txt", tables + "\n")
    finals = [
        load_whole_config(
            options.config,
            settings | search.winner(folder) | {"method": method, "seed": seed, "validation": 0.0},
            beside=methods,
        )
        for method, search in zip(methods, searches, strict=True)
        for seed in seeds
    ]
    if launch(finals, options):
        return 1
    results = load_results(*(run_directory(c.in_effect(), options.out) for c in finals))
    print(f"\n{terminal_report(group_results(results))}")
    return status


def launch(configs: Sequence[Any], options: argparse.Namespace, group: str | None = None) -> int:
    """Run configs as `add_run_options` and `add_sweep_options` say. Returns the exit status."""
    from avalanche_dgp.harness.results import run_directory
    from avalanche_dgp.harness.run.sweep import sweep

    if options.dry_run:
        print(*(run_directory(config.in_effect(), options.out) for config in configs), sep="\n")
        return 0
    failures = sweep(
        configs,
        data=options.data,
        out=options.out,
        device=options.device,
        wandb=options.wandb,
        group=group,
        jobs=options.jobs,
        slurm=None if options.slurm is None else settings_of(options.slurm),
    )
    return 1 if failures else 0


def _report(options: argparse.Namespace) -> int:
    from avalanche_dgp.harness.report import group_results, select, terminal_report, write_report
    from avalanche_dgp.harness.results import load_results

    groups = select(
        group_results(load_results(*options.folders)),
        methods=_words(options.methods),
        attacks=_words(options.attacks),
        columns=_words(options.columns),
        names=dict(pair.rpartition("=")[::2] for pair in options.rename),
        baseline=options.baseline,
    )
    first = Path(options.folders[0])
    page = write_report(
        groups, options.out or (first.parent if first.is_file() else first) / "report"
    )
    print(terminal_report(groups))
    print(f"Report: {page}")
    return 0
