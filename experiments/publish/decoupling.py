"""The ablation of Space Decoupling."""

from collections.abc import Sequence

from avalanche_dgp.harness.config.schema import base_method
from avalanche_dgp.harness.report import Group

from .cells import Column, markdown, score

# As printed on the slides, by base, separate projection and separate truncation.
_SLIDES = {
    ("gpm", False, False): 77.53,
    ("gpm", False, True): 79.99,
    ("gpm", True, False): 78.41,
    ("gpm", True, True): 80.71,
    ("trgp", False, False): 80.68,
    ("trgp", False, True): 83.21,
    ("trgp", True, False): 81.15,
    ("trgp", True, True): 83.84,
}


def halves(groups: Sequence[Group]) -> str:
    columns: dict[str, Column] = {
        "Base": lambda group: _variant(group)[0].upper(),
        "Separate truncation": lambda group: "yes" if _variant(group)[2] else "–",
        "Separate projection": lambda group: "yes" if _variant(group)[1] else "–",
        "Clean": score("clean", "acc"),
        "BWT": score("clean", "bwt"),
        "Paper, Clean": lambda group: f"{_SLIDES[_variant(group)]:.1f}",
    }
    return markdown(sorted(groups, key=_variant), columns)


def _variant(group: Group) -> tuple[str, bool, bool]:
    options = group.config.options["sd"]
    return base_method(group.method), options["separate_projection"], options["separate_truncation"]
