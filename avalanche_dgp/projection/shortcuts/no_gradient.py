"""A parameter that cannot move needs no gradient."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from torch import nn

from avalanche_dgp.projection.rules import Rules
from avalanche_dgp.runtime import shortcuts
from avalanche_dgp.runtime.modes import constant, plain_checkpoints


def no_gradient_where_held(rules: Rules) -> Rules:
    if not (rules.held and shortcuts.take("no gradient where held")):
        return rules
    return replace(rules, around_passes=[*rules.around_passes, partial(_skipping, rules.held)])


@contextmanager
def _skipping(held: Sequence[nn.Parameter]) -> Iterator[None]:
    # A reentrant checkpoint gives no gradient at all if its input needs none.
    with constant(held), plain_checkpoints():
        yield
