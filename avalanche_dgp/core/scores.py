"""How accuracies are summed up: over tasks (Eq. 20 of the DGP paper), and over attacks."""

from collections.abc import Mapping, Sequence
from statistics import fmean

Row = Sequence[float | None]
POOLED = ("worst", "worst-l2", "worst-l1", "union")


def pools(threats: Mapping[str, str | None]) -> dict[str, list[str]]:
    """The attacks behind each of the `POOLED` figures, given the threat that each one states."""
    found: dict[str, list[str]] = {}
    for norm in ("linf", "l2", "l1"):
        if members := [name for name in threats if threats[name] == norm]:
            found[f"worst-{norm}" if found else "worst"] = members
    return found | {"union": list(threats)} if threats else {}


def average_accuracy(final: Row) -> float | None:
    """The mean over the tasks learnt so far, or None if one was not measured."""
    values = [value for value in final if value is not None]
    return fmean(values) if values and len(values) == len(final) else None


def backward_transfer(final: Row, when_learnt: Row) -> float | None:
    """The mean change, since each was learnt, of all tasks but the last."""
    pairs = zip(final[:-1], when_learnt, strict=False)
    return average_accuracy([None if a is None or b is None else a - b for a, b in pairs])
