"""The flags of each command."""

import argparse
import textwrap
from collections.abc import Iterable

from avalanche_dgp import __version__
from avalanche_dgp.registry import ATTACKS, DEFENSES, METHODS, MODELS

_EXAMPLE = "n_tasks=2 attacks=[fgsm] options.dgp.jacobian=random"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="avalanche-dgp", description="Continual learning that keeps adversarial robustness."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    names = (
        "presets: {presets}\n\nmethods: {methods}\n\ndefences: {defenses}\n\nmodels: {models}\n\n"
        "Your own is FILE.py:NAME or MODULE:NAME."
    )

    def command(name: str, text: str, epilog: str = "") -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=text, description=text, epilog=epilog, formatter_class=_Paragraphs
        )

    demo = command("demo", "Learn digits with and without soft DGP, with no download.")
    demo.add_argument("--out", default="runs/demo", help="where results go (%(default)s)")
    _add_settings(demo)

    run = command("run", "Train and evaluate one method, and write result.json.", names)
    run.add_argument("config", metavar="PRESET_OR_YAML")
    run.add_argument("--method", help="(dgp, or the config's)")
    run.add_argument("--defense", help="(igr, or the config's)")
    run.add_argument("--seed", type=int, help="(0, or the config's)")
    add_run_options(run, out="runs")

    sweep = command("sweep", "Run a grid of experiments; finished ones are skipped.", names)
    sweep.add_argument("configs", nargs="+", metavar="PRESET_OR_YAML")
    _add_grid(sweep, "method", "defense", "seed")

    text = "Rank a grid on validation data, then run each method's winner on test data."
    tune = command("tune", text, names)
    tune.add_argument("config", metavar="PRESET_OR_YAML")
    tune.add_argument("--by", help="rank by clean or an attack (union: all attacks together)")
    tune.add_argument("--validation", type=float, help="the share held out (0.1, or the config's)")
    _add_list(tune, "--trial-set", "KEY=VALUE", "settings for the trials alone, such as n_tasks=5")
    _add_grid(tune, "method", "seed")

    kinds = "An attack is one of the run's or its preset's, {attacks} or FILE.py:NAME."
    evaluate = command("eval", "Attack the final model of a finished run.", kinds)
    _add_list(evaluate, "--attack", "NAME", "the attacks to run")
    evaluate.add_argument("--audit", action="store_true", help="check for misleading gradients")
    evaluate.add_argument("--source", metavar="RUN", help="the run that an audit transfers from")
    evaluate.add_argument("--eps", help="the budget of each attack, such as 8/255")
    evaluate.add_argument("--norm", help="linf, l2 or l1")
    evaluate.add_argument("--n-samples", type=int, help="attack this many samples per task")
    _add_settings(evaluate, "attack_settings.pgd.steps=100")

    export = command("export", "Write the final model of a finished run, for load_model.")
    for sub in (evaluate, export):
        sub.add_argument("run", metavar="RUN", help="the folder that holds its result.json")
        sub.add_argument("--data", help="the folder of data sets (where the run found them)")
    export.add_argument("file", metavar="FILE")

    report = command("report", "Make tables, figures and one HTML page from results.")
    report.add_argument("folders", nargs="+", metavar="DIR")
    report.add_argument("--out", help="where the files go (report/ in the first DIR)")
    _add_list(report, "--methods", "METHOD", "show only these, in this order")
    _add_list(report, "--attacks", "NAME", "show only these, beside clean accuracy")
    _add_list(report, "--columns", "KIND", "add any of interval, average, certified and size")
    _add_list(report, "--rename", "METHOD=NAME", "name a method's rows")
    report.add_argument("--baseline", metavar="METHOD", help="add paired differences from this")
    return parser


def _add_list(parser: argparse.ArgumentParser, flag: str, metavar: str, text: str) -> None:
    parser.add_argument(flag, nargs="+", action="extend", default=[], metavar=metavar, help=text)


def _add_grid(parser: argparse.ArgumentParser, *axes: str) -> None:
    for name in axes:
        parser.add_argument(
            f"--{name}s", f"--{name}", nargs="+", action="extend", metavar=name.upper()
        )
    _add_list(parser, "--grid", "KEY=[A,B]", "try each value of a setting, such as lr=[0.01,0.05]")
    add_run_options(parser, out="runs")
    add_sweep_options(parser)


class _Paragraphs(argparse.HelpFormatter):
    def _fill_text(self, text: str, width: int, indent: str) -> str:
        if "{" in text:  # the names take seconds to import, so only help asks for them
            from avalanche_dgp.harness.config.files import preset_names

            kinds: dict[str, Iterable[str]] = {
                "presets": preset_names(),
                "methods": METHODS,
                "defenses": DEFENSES,
            }
            kinds |= {"models": MODELS, "attacks": ATTACKS}
            text = text.format_map({kind: ", ".join(names) for kind, names in kinds.items()})
        parts = text.split("\n\n")
        return "\n".join(textwrap.fill(part, width, break_on_hyphens=False) for part in parts)


def _add_settings(parser: argparse.ArgumentParser, example: str = _EXAMPLE) -> None:
    _add_list(parser, "--set", "KEY=VALUE", f"change settings, such as {example}")
    parser.add_argument("--device", default="auto", help="cpu, cuda:N, or auto: a GPU if any")


def add_run_options(parser: argparse.ArgumentParser, *, out: str, wandb: str | None = None) -> None:
    parser.add_argument("--data", default="data", help="the folder of data sets (%(default)s)")
    parser.add_argument("--out", default=out, help="where results go (%(default)s)")
    _add_settings(parser)
    parser.add_argument(
        "--wandb",
        nargs="?",
        const="avalanche-dgp",
        default=wandb,
        metavar="PROJECT",
        help="log to Weights & Biases: online if you are logged in, otherwise offline",
    )


def add_sweep_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs", type=int, help="runs at a time (one per core or GPU)")
    parser.add_argument(
        "--slurm",
        nargs="*",
        metavar="KEY=VALUE",
        help="submit to Slurm, with submitit's settings, such as partition=gpu gpus_per_node=1",
    )
    parser.add_argument("--dry-run", action="store_true", help="list the runs, and start none")
