"""The data that lies on the user's classes, functions and modules, which a run saves as it does variables.

Each has a name with a dot, by which it is found again after a restart: `Stats.count` in the notebook, and
`utils.py:STEP` or `utils.py:Stats.count` in a module.
"""

import ast
import inspect
import sys
from collections.abc import Container, Iterable, Iterator, Mapping, Set
from types import FunctionType, ModuleType
from typing import Any

from .. import _origins as origins
from .._process import identity

_IN_MODULE = ".py:"
_DEFAULTS = ("__defaults__", "__kwdefaults__")


def holder_of(name: str, namespace: Mapping[str, Any]) -> tuple[Any, str]:
    """What has the attribute now, or None, and the attribute's own name."""
    module, _, path = name.rpartition(_IN_MODULE)
    *way, attribute = path.split(".")
    holder = sys.modules.get(module) if module else namespace.get(way.pop(0))
    for step in way:
        holder = inspect.getattr_static(holder, step, None)
        holder = holder.__func__ if type(holder) in (classmethod, staticmethod) else holder
    return holder, attribute


def is_holder(value: Any) -> bool:
    if issubclass(type(value), ModuleType):
        return value.__name__ != "__main__" and not origins.is_library_module(value.__name__)
    return issubclass(type(value), type | FunctionType) and not origins.is_library_module(value.__module__)


def fields_of(holder: Any) -> Mapping[str, Any]:
    if type(holder) is FunctionType:
        return vars(holder) | {name: getattr(holder, name) for name in _DEFAULTS}
    return vars(holder) if is_holder(holder) else {}


def _prefix_of(holder: Any) -> str:
    if issubclass(type(holder), ModuleType):
        return f"{holder.__name__}{_IN_MODULE}"
    module = "" if holder.__module__ == "__main__" else f"{holder.__module__}{_IN_MODULE}"
    return f"{module}{holder.__qualname__}."


def assigned_by(tree: ast.Module, namespace: Mapping[str, Any]) -> Iterator[str]:
    """Those that a plain cell has just given a value, by a statement such as `Stats.count = 0`."""
    for target in (each for node in tree.body if isinstance(node, ast.Assign) for each in node.targets):
        match target:
            case ast.Attribute(ast.Name(variable), attribute) if is_holder(holder := namespace.get(variable)):
                yield _prefix_of(holder) + attribute


def variable_of(name: str) -> str:
    """The notebook's variable with which it is made anew. For a module's attribute, that is none."""
    return "" if _IN_MODULE in name else name.partition(".")[0]


def _is_data(value: object) -> bool:
    """Methods, properties and whatever was imported are code."""
    is_code = inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)
    return not is_code and not hasattr(type(value), "__get__") and type(value).__module__ != "typing"


def _is_mutable(defaults: Any) -> bool:
    values = defaults.values() if isinstance(defaults, dict) else defaults or ()
    return any(isinstance(value, list | dict | set) for value in values)


class Attributes:
    """Those that some code names. It holds their holders, and none of their values."""

    def __init__(self, definitions: Iterable[Any], named: Set[str], namespace: Mapping[str, Any]) -> None:
        self._named = {name for name in named if not name.startswith("__")}
        self._namespace = namespace
        self._holders: dict[str, Any] = {}
        self.add([*definitions, *map(namespace.get, self._named)])

    def forget(self, variables: Container[str]) -> None:
        """The notebook's definitions of these names are about to be made anew."""
        self._holders = {key: holder for key, holder in self._holders.items() if variable_of(key) not in variables}

    def holders(self) -> set[int]:
        return set(map(identity, self._holders.values()))

    def add(self, definitions: Iterable[Any]) -> None:
        """With the base classes and modules of these, and the definitions that the code names in them."""
        queue = list(definitions)
        for holder in filter(is_holder, queue):  # The list grows as the loop runs.
            prefix = _prefix_of(holder)
            if self._holders.get(prefix) is not holder and holder_of(prefix, self._namespace)[0] is holder:
                self._holders[prefix] = holder
                queue += map(vars(holder).get, self._named & vars(holder).keys())
                queue += [*getattr(holder, "__bases__", ()), sys.modules.get(getattr(holder, "__module__", ""))]

    def names(self) -> set[str]:
        """Of those that there are now."""
        found = set()
        for prefix, holder in self._holders.items():
            fields = fields_of(holder)
            found |= {prefix + name for name in self._named & fields.keys() if _is_data(fields[name])}
            found |= {prefix + name for name in _DEFAULTS if _is_mutable(fields.get(name))}
        return found
