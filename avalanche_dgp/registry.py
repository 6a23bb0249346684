"""The names of methods, defences, attacks, models and data sets: ours, and the user's."""

import pkgutil
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module, metadata
from typing import Any, TypeVar

from avalanche_dgp.errors import OptionError
from avalanche_dgp.runtime import user_code
from avalanche_dgp.runtime.options import suggestion

Factory = TypeVar("Factory", bound=Callable[..., Any])


class Registry:
    """Maps a name, `FILE.py:NAME` or `MODULE:NAME` to the class or function that builds it.

    Another package adds names through the entry point group `avalanche_dgp.methods`, `.defenses`,
    `.attacks`, `.models` or `.datasets`.
    """

    def __init__(self, kind: str, package: str) -> None:
        self.kind, self._package = kind, f"{__package__}.{package}"
        self._own: dict[str, Callable[..., Any]] = {}
        self._added: dict[str, Callable[..., Any]] = {}

    def register(self, *names: str) -> Callable[[Factory], Factory]:
        """Decorate a class or a function. One of this package's own names cannot be taken."""

        def register(factory: Factory) -> Factory:
            is_ours = f"{factory.__module__}.".startswith(f"{self._package}.")
            if not is_ours and (taken := self.built_in().keys() & {*names}):
                raise OptionError(f"The {self.kind} {min(taken)!r} exists. Choose another name.")
            (self._own if is_ours else self._added).update(dict.fromkeys(names, factory))
            return factory

        return register

    def __iter__(self) -> Iterator[str]:
        return iter({**self.built_in(), **self._entry_points(), **self._added})

    def __contains__(self, name: object) -> bool:
        return name in {*self} or self._family(str(name)) is not None

    def check(self, name: str, setting: str | None = None) -> None:
        """Refuse an unknown name, without running any of the user's code."""
        if not (user_code.is_reference(name) or name in self):
            raise OptionError(
                f"{setting or self.kind} must be one of {', '.join(self)}, or FILE.py:NAME, "
                f"not {name!r}.{suggestion(name, self)}"
            )

    def __getitem__(self, name: str) -> Callable[..., Any]:
        self.check(name)
        if user_code.is_reference(name):
            return user_code.load(name, self.kind)
        if family := self._family(name):
            return partial(self[family], name.partition("/")[2])
        found = self.built_in().get(name) or self._added.get(name)
        return found or user_code.load(self._entry_points()[name], self.kind)

    def built_in(self) -> dict[str, Callable[..., Any]]:
        """Each module of the package registers its names as it is imported."""
        _import_all(self._package)
        return dict(sorted(self._own.items()))

    def _family(self, name: str) -> str | None:
        """The factory that is registered as "timm/NAME" gets the NAME as its first argument."""
        family = f"{name.partition('/')[0]}/NAME"
        return family if "/" in name and name != family and family in {*self} else None

    def _entry_points(self) -> dict[str, str]:
        return _installed(f"{__package__}.{self.kind}s", *sys.path)


@cache
def _import_all(package: str) -> None:
    for module in pkgutil.iter_modules(import_module(package).__path__):
        import_module(f"{package}.{module.name}")


@cache
def _installed(group: str, *search_path: str) -> dict[str, str]:
    return {point.name: point.value for point in metadata.entry_points(group=group)}


METHODS = Registry("method", "methods")
DEFENSES = Registry("defense", "defenses")
ATTACKS = Registry("attack", "attacks")
MODELS = Registry("model", "models")
DATASETS = Registry("dataset", "benchmarks")
