"""What each script here does: sweep its grid with W&B logging, then report."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from avalanche_dgp import cli
from avalanche_dgp.harness.run.sweep import expand_grid

PAPER_METHODS = ["sgd", "si", "agem", "ewc", "gem", "ogd", "gpm", "dgp", "frozen"]
# Figure 3 draws AutoAttack after every task, and not only at the ends.
AUTOATTACK_THROUGHOUT = {"attack_settings.autoattack.schedule": "all"}


def experiment(
    name: str,
    description: str | None,
    presets: Sequence[str],
    methods: Sequence[str],
    *,
    seeds: Sequence[int] = range(5),
    settings: Mapping[str, Any],
    per_preset: Mapping[str, Mapping[str, Any]] | None = None,
    grid: Mapping[str, list[Any]] | None = None,
    candidates: Sequence[Mapping[str, Any]] = ({},),
) -> None:
    """The grid runs once for each of the `candidates`, whose settings go on top of the others.

    A candidate that names a method or a preset runs with that one alone.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--presets", nargs="+", default=list(presets), help="(%(default)s)")
    parser.add_argument("--methods", nargs="+", default=list(methods), help="(%(default)s)")
    parser.add_argument("--seeds", nargs="+", type=int, default=list(seeds), help="(%(default)s)")
    cli.add_run_options(parser, out=f"runs/{name}", wandb="avalanche-dgp")
    cli.add_sweep_options(parser)

    def command(options: argparse.Namespace) -> int:
        configs = []
        for preset, candidate in product(options.presets, candidates):
            own = {**settings, **(per_preset or {}).get(preset, {}), **candidate}
            chosen = [each for each in options.methods if candidate.get("method", each) == each]
            if own.pop("preset", preset) == preset and chosen:
                axes = {"seed": options.seeds, "method": chosen, **(grid or {})}
                configs += expand_grid([preset], own | cli.settings_of(options.set), axes)
        status = cli.launch(configs, options, group=name)
        return status if options.dry_run else max(status, cli.main(["report", options.out]))

    sys.exit(cli.with_plain_errors(command, parser.parse_args()))
