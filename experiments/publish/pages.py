"""The places in the manual where tables go."""

import re
from collections.abc import Callable

from . import decoupling, robust, search, stock, tables, threats
from .cells import ROOT, groups_in

PAGES = (ROOT / "README.md", ROOT / "docs" / "results.md", ROOT / "docs" / "speed.md")
_BUILDERS = vars(tables) | vars(robust) | vars(decoupling) | vars(stock) | vars(threats)
_BUILDERS |= vars(search)
_SLOT = re.compile(r"<!-- results: ([^\n]+) -->\n.*?<!-- end -->", re.DOTALL)


def with_current_tables(page: str) -> str:
    """Fill what stands between `<!-- results: KIND [FOLDER] -->` and `<!-- end -->`."""

    def filled(slot: re.Match[str]) -> str:
        kind, *folders = slot[1].split()
        build: Callable[..., str] = _BUILDERS[kind]
        return f"<!-- results: {slot[1]} -->\n{build(*map(groups_in, folders))}\n<!-- end -->"

    return _SLOT.sub(filled, page)
