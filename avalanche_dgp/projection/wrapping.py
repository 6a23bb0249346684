"""The constructor of a plugin whose method builds on that of another plugin."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from avalanche.core import SupervisedPlugin

from avalanche_dgp.errors import OptionError
from avalanche_dgp.integration.plugin import Strategy, overrides
from avalanche_dgp.projection.method import Method, Wrapper
from avalanche_dgp.projection.plugin import ProjectionPlugin
from avalanche_dgp.runtime.patching import patched


class WrappingPlugin(ProjectionPlugin):
    """Only this plugin joins the strategy. Without a `base`, `base_options` make the usual one."""

    suffix: str
    accepted_bases: tuple[type[ProjectionPlugin], ...]

    def __init__(
        self,
        wrapper: Callable[[Method], Wrapper],
        base: ProjectionPlugin | None,
        base_options: Mapping[str, Any],
    ) -> None:
        if base is not None and base_options:
            raise OptionError(f"Give {', '.join(base_options)} to the base plugin itself.")
        self.base = self.accepted_bases[0](**base_options) if base is None else base
        if not isinstance(self.base, self.accepted_bases):
            accepted = ", ".join(kind.__name__ for kind in self.accepted_bases)
            raise OptionError(f"{type(self).__name__} builds on {accepted}, not on {base!r}.")
        self.name, common = f"{self.base.name}+{self.suffix}", dict(vars(self.base.setup))
        super().__init__(wrapper(common.pop("method")), **common)
        for name in dir(SupervisedPlugin):
            is_callback = name.startswith(("before_", "after_"))
            if is_callback and overrides(self.base, name, ProjectionPlugin):
                setattr(self, name, partial(self._also_on_the_base, name))

    def _also_on_the_base(self, name: str, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """For a callback that the user's subclass of the base has added."""
        getattr(type(self), name)(self, strategy, *args, **kwargs)
        with patched(self.base, "state", self.state):
            getattr(self.base, name)(strategy, *args, **kwargs)
