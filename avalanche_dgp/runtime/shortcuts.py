"""The one switch for every path that gives the plain path's result, only sooner."""

from collections.abc import Iterator
from contextlib import contextmanager

_are_on = True
# The names of the shortcuts that have been taken, by which a test can prove that one ran.
taken: set[str] = set()


def take(name: str) -> bool:
    """Ask this last, once the shortcut is known to apply."""
    if _are_on:
        taken.add(name)
    return _are_on


@contextmanager
def without_shortcuts() -> Iterator[None]:
    """Within it, steps and attacks take the plain way: slower, with the same result."""
    global _are_on
    before, _are_on = _are_on, False
    try:
        yield
    finally:
        _are_on = before
