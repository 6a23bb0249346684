"""Rewrites the manual's tables and figures from experiments/results."""

import argparse

from avalanche_dgp.harness.report import Group, draw_figures
from avalanche_dgp.runtime.storage import read_text, write_text

from .cells import ROOT, groups_in
from .decoupling import is_whole
from .gain import draw_gain
from .pages import PAGES, with_current_tables


def figures() -> list[tuple[list[Group], tuple[str, ...]]]:
    """The runs of each figure, and the kinds of drawing that the manual shows of them."""
    return [
        (groups_in("mnist"), ("accuracy", "similarity")),
        (groups_in("distillation"), ("accuracy",)),
        (groups_in("cifar100"), ("accuracy",)),
        ([*filter(is_whole, groups_in("decoupling-ablation"))], ("influence",)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables-only", action="store_true", help="leave the figures as they are")
    tables_only = parser.parse_args().tables_only
    for page in PAGES:
        write_text(page, with_current_tables(read_text(page)))
    if tables_only:
        return
    draw_gain().savefig(ROOT / "docs" / "figures" / "gain.png", dpi=110)
    for groups, kinds in figures():
        for drawing in draw_figures(groups):
            if drawing.kind in kinds:
                name = f"{drawing.benchmark}-{drawing.defense}-{drawing.kind}.png"
                drawing.figure.savefig(ROOT / "docs" / "figures" / name, dpi=100)


if __name__ == "__main__":
    main()
