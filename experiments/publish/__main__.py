"""Rewrites the manual's tables and figures from experiments/results."""

import argparse

from avalanche_dgp.harness.report import draw_figures
from avalanche_dgp.runtime.storage import read_text, write_text

from .cells import ROOT, groups_in
from .idea import draw_idea
from .pages import PAGES, with_current_tables


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables-only", action="store_true", help="leave the figures as they are")
    tables_only = parser.parse_args().tables_only
    for page in PAGES:
        write_text(page, with_current_tables(read_text(page)))
    if tables_only:
        return
    draw_idea().savefig(ROOT / "docs" / "figures" / "idea.png", dpi=100)
    drawing = next(draw_figures(groups_in("mnist/permuted-mnist")))
    drawing.figure.savefig(ROOT / "docs" / "figures" / "permuted-mnist-igr-accuracy.png", dpi=100)


if __name__ == "__main__":
    main()
