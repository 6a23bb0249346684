"""The papers' figures, as printed."""

import csv
from functools import cache
from pathlib import Path
from typing import NamedTuple

from avalanche_dgp.harness.config.schema import Config

PAPERS_PRESETS = {"permuted-mnist", "rotated-mnist", "split-cifar100", "split-cifar100-20"}
PAPERS_PRESETS |= {"split-mini-imagenet", "split-mini-imagenet-20", "decoupling-cifar100"}
PAPERS_PRESETS |= {"authors-gpm-cifar100", "authors-nscl-cifar100"}
SWAPPED_COLUMNS = (
    "Table 3 of the DGP paper prints FGSM above clean accuracy in every row. Its two columns are "
    "probably swapped; they are shown here as printed."
)


class Published(NamedTuple):
    acc: float
    bwt: float | None
    source: str


@cache
def figures() -> dict[tuple[str, ...], Published]:
    with Path(__file__).with_name("published.csv").open(encoding="utf-8", newline="") as file:
        return {
            (row["benchmark"], row["method"], row["defense"], row["evaluation"]): Published(
                float(row["acc"]), float(row["bwt"]) if row["bwt"] else None, row["source"]
            )
            for row in csv.DictReader(file)
        }


def paper_row(config: Config) -> tuple[str, ...]:
    """Empty where the run has only the name of a paper's benchmark, and not its data."""
    is_theirs = config.benchmark.startswith(f"{config.stream}-{config.dataset}")
    if not is_theirs or config.scenario != "task":
        return ()
    method = config.method
    if config.preset == "authors-nscl-cifar100":  # their Adam-NSCL and AdNS include EWC
        method = method.removesuffix("+ewc")
    return config.benchmark, method, config.defense


def published(config: Config, evaluation: str) -> Published | None:
    return figures().get((*paper_row(config), evaluation))
