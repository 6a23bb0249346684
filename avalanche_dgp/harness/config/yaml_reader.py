"""YAML in which `8/255` and `1e-3` are numbers, and a repeated key is an error."""

import re
from typing import Any

import yaml

from avalanche_dgp.errors import OptionError

_DECIMAL = r"(?:\d{1,40}(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_NUMBER = re.compile(rf"^[-+]?{_DECIMAL}(?:\s*/\s*{_DECIMAL})?$")
# YAML 1.1 reads 010 as eight, 1:30 as ninety, and 2024-01-02 as a date.
_REPLACED = tuple(f"tag:yaml.org,2002:{kind}" for kind in ("int", "float", "timestamp"))
# Each is far above what a real config needs.
MAX_BYTES, MAX_DEPTH, MAX_VALUES, MAX_VALUE_LENGTH = 65_536, 20, 10_000, 4096


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag not in _REPLACED]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise _error(key, f"the key {key.value!r} is given twice")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _error(node: yaml.Node, problem: str) -> yaml.YAMLError:
    return yaml.constructor.ConstructorError(None, None, problem, node.start_mark)


def _number(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> float:
    top, _, bottom = node.value.partition("/")
    if not bottom:
        return int(top) if top.lstrip("+-").isdigit() else float(top)
    if float(bottom) == 0:
        raise _error(node, f"{node.value} divides by zero")
    return float(top) / float(bottom)


_Loader.add_implicit_resolver("!number", _NUMBER, list("-+.0123456789"))
_Loader.add_constructor("!number", _number)


def _size(node: yaml.Node | None, depth: int = 0, count: int = 0) -> int:
    """`count` and the values in the node. It stops at a limit, so no alias can keep it long."""
    if depth > MAX_DEPTH or count > MAX_VALUES:
        raise OptionError(
            f"it has over {MAX_DEPTH} levels, or {MAX_VALUES:,} values with its aliases"
        )
    if isinstance(node, yaml.ScalarNode):
        if len(node.value) > MAX_VALUE_LENGTH:
            raise OptionError(f"a value has over {MAX_VALUE_LENGTH:,} characters")
        return count + 1 + len(node.value) // 100
    for child in node.value if node else ():
        for part in child if isinstance(child, tuple) else [child]:
            count = _size(part, depth + 1, count)
    return count + 1


def parse_yaml(text: str, source: str) -> Any:
    try:
        _size(yaml.compose(text, _Loader))
        return yaml.load(text, _Loader)
    except (OptionError, RecursionError) as error:
        raise OptionError(f"{source} is past a limit: {error}. Check it, or simplify it.") from None
    except (yaml.YAMLError, ValueError) as error:  # the latter from a tag such as !!int
        problem = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())[:500]
        raise OptionError(f"{source} is not valid YAML: {problem}") from None
