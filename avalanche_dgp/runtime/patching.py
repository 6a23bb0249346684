"""Changes to other people's objects that last for one `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

_ABSENT = object()


@contextmanager
def patched(owner: object, name: str, value: Any) -> Iterator[None]:
    """Shadow an attribute on one object. A copy or a pickle of a model never has the patch."""
    own = owner if isinstance(owner, dict) else vars(owner)
    patch, before = {name: value}, {name: own.get(name, _ABSENT)}
    if "_modules" in own:
        before["__getstate__"] = earlier = own.get("__getstate__", _ABSENT)
        originals = before if earlier is _ABSENT else before | earlier.args[1]
        patch["__getstate__"] = partial(_unpatched_state, owner, originals)
    try:
        own.update(patch)
        yield
    finally:
        _restore(own, before)


def _unpatched_state(module: Any, originals: dict[str, Any]) -> dict[str, Any]:
    kind: Any = type(module)
    return _restore(dict(kind.__getstate__(module)), originals)


def _restore(state: dict[str, Any], originals: dict[str, Any]) -> dict[str, Any]:
    for name, original in originals.items():
        if original is _ABSENT:
            state.pop(name, None)
        else:
            state[name] = original
    return state


@contextmanager
def switched(flags: object, name: str, value: Any) -> Iterator[None]:
    """Set a property, such as one of `torch.backends`."""
    before = getattr(flags, name)
    try:
        setattr(flags, name, value)
        yield
    finally:
        setattr(flags, name, before)
