"""Tunes each row of the robust CIFAR-100 table on validation data, by accuracy under PGD.

Each setting in turn moves along its ladder until both of its neighbours do worse. So no winner lies
at an end of what was tried.
"""

import argparse
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from avalanche_dgp import cli
from avalanche_dgp.harness.config import Config, load_config
from avalanche_dgp.harness.results import load_results, run_directory


class Ladder(NamedTuple):
    rungs: list[float]
    start: float


_RATES = [3e-5, 1e-4, 3e-4, 0.001, 0.003, 0.008, 0.02, 0.05]
_WEIGHTS = [0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000]
_STIFFNESS = [30, 100, 400, 2000, 8000, 30000]
_SHARES = [0.1, 0.3, 0.5, 0.7, 0.85, 0.94, 0.97, 0.99, 0.997]
LADDERS = {
    "soft-dgp+hold": {
        "options.soft-dgp.stiffness": Ladder(_STIFFNESS, 400),
        "options.hold.weight": Ladder(_WEIGHTS, 3),
        "later_lr": Ladder(_RATES, 0.008),
    },
    "soft-dgp": {
        "options.soft-dgp.stiffness": Ladder(_STIFFNESS, 2000),
        "later_lr": Ladder(_RATES, 0.003),
    },
    "sgp": {
        "options.gpm.threshold": Ladder(_SHARES, 0.97),
        "options.sgp.scale": Ladder(_WEIGHTS, 30),
        "later_lr": Ladder(_RATES, 0.003),
    },
    "lwf": {"options.lwf.alpha": Ladder(_WEIGHTS, 10), "later_lr": Ladder(_RATES, 0.003)},
    "gpm": {"options.gpm.threshold": Ladder(_SHARES, 0.94), "later_lr": Ladder(_RATES, 0.003)},
    "dgp": {
        "options.dgp.gradient_threshold": Ladder(_SHARES, 0.7),
        "later_lr": Ladder(_RATES, 0.003),
    },
    "frozen": {"lr": Ladder(_RATES, 0.008)},
    "joint": {"lr": Ladder(_RATES, 0.003)},
    "ewc": {"options.ewc.ewc_lambda": Ladder([300, 3e3, 3e4, 3e5, 3e6], 3e4)},
    "replay": {"lr": Ladder(_RATES, 0.001)},
    "sgd": {"later_lr": Ladder(_RATES, 1e-4)},
    "separate": {"lr": Ladder(_RATES, 0.003)},
}
# More tasks may need more protection, so on all ten the first setting rises while it gains.
_ON_TEN_TASKS = ("soft-dgp+hold", "soft-dgp", "sgp", "lwf", "gpm", "dgp", "ewc")
TRIAL = {"validation": 0.2, "n_tasks": 5, "attacks": ["pgd"]}
TRIAL |= {"attack_settings.pgd.schedule": "last"}


def starts(ladders: Mapping[str, Ladder]) -> dict[str, Any]:
    return {key: ladder.start for key, ladder in ladders.items()}


def climb(
    ladders: Mapping[str, Ladder], score: Callable[[dict[str, Any]], float]
) -> dict[str, Any]:
    best = starts(ladders)
    for key, (rungs, _) in ladders.items():
        while 0 < (place := rungs.index(best[key])) < len(rungs) - 1:
            winner = max((best | {key: rungs[place + step]} for step in (0, -1, 1)), key=score)
            if winner == best:
                break
            best = winner
        else:
            raise SystemExit(f"The best {key} is at an end of its ladder. Extend it.")
    return best


def tuned(method: str, score: Callable[[dict[str, Any]], float]) -> dict[str, Any]:
    best = climb(LADDERS[method], score)
    if method in _ON_TEN_TASKS:
        key, (rungs, _) = next(iter(LADDERS[method].items()))
        for rung in rungs[rungs.index(best[key]) + 1 :]:
            if score(best | {"n_tasks": 10, key: rung}) <= score(best | {"n_tasks": 10}):
                break
            best[key] = rung
    return best


def trial(method: str, changes: Mapping[str, Any], settings: Mapping[str, Any]) -> Config:
    own = {**TRIAL, **settings, **changes, "method": method}
    return load_config("robust-split-cifar100", own).in_effect()


def main(options: argparse.Namespace) -> int:
    changes, group = cli.settings_of(options.set), "robust-cifar100-search"

    def score(method: str, settings: dict[str, Any]) -> float:
        cli.launch([config := trial(method, changes, settings)], options, group=group)
        return load_results(run_directory(config, options.out))[0].summary["pgd"].acc

    if options.dry_run:  # what follows the first trials depends on their results
        firsts = [trial(method, changes, starts(LADDERS[method])) for method in options.methods]
        return cli.launch(firsts, options, group=group)
    for method in options.methods:
        print(method, tuned(method, partial(score, method)), flush=True)
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=LADDERS, default=LADDERS)
    cli.add_run_options(parser, out="runs/robust-cifar100-search", wandb="avalanche-dgp")
    cli.add_sweep_options(parser)
    raise SystemExit(cli.with_plain_errors(main, parser.parse_args()))
