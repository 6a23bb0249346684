"""The control that every projection method has to beat."""

from avalanche_dgp.core.options import Patterns
from avalanche_dgp.plugins.projection import ProjectionPlugin


class FrozenPlugin(ProjectionPlugin):
    """Holds all shared layers still after the first task. Only per-task parts go on learning."""

    name = "frozen"

    def __init__(self, *, exclude: Patterns = ()) -> None:
        super().__init__(exclude=exclude, freeze="*")
