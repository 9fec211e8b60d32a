"""An order for the members of a set that does not depend on their hashes, and so is the same in every process."""

import itertools
import marshal
from collections.abc import Mapping
from typing import Any

from .._process import identity
from .reducer import SCALARS
from .slots import own_attributes, slots_of

_DEEPEST, _WIDEST = 3, 12
_SPELLED_OUT = ("datetime", "decimal", "numpy", "pandas", "pathlib", "uuid")


class SetOrder:
    """Objects are told apart by a glimpse of their attributes, since following them could lead anywhere.

    Members that look alike may come in either order. An unchanged set can then seem changed, but never the reverse.
    """

    def __init__(self, numbers: Mapping[int, int]) -> None:
        self._numbers = numbers  # Of the objects that the traversal has met, by identity.
        self._glimpses: dict[tuple[int, int], tuple[object, bytes]] = {}

    def sorted(self, members: Any) -> list[Any]:
        if SCALARS.issuperset(map(type, members)):
            return sorted(members, key=_marshalled)
        return sorted(members, key=lambda item: (self._glimpse(item, _DEEPEST), self._numbers.get(identity(item), -1)))

    def _glimpse(self, value: Any, depth: int) -> bytes:
        if type(value) in SCALARS:
            return _marshalled(value)
        if not depth:
            return b""
        key = (identity(value), depth)
        if key not in self._glimpses:
            self._glimpses[key] = (value, _marshalled([type(value).__qualname__, self._details(value, depth - 1)]))
        return self._glimpses[key][1]

    def _details(self, value: Any, depth: int) -> object:
        kind = type(value)
        if issubclass(kind, set | frozenset):
            return sorted(self._glimpse(item, depth) for item in value) if len(value) <= _WIDEST else len(value)
        if kind.__module__.partition(".")[0] in _SPELLED_OUT:
            return str(value)
        if callable(value) and kind.__module__ == "builtins":
            return getattr(value, "__qualname__", None)
        items = tuple.__iter__(value) if issubclass(kind, tuple) else (item for _, item in slots_of(value))
        parts = itertools.chain(items, (own_attributes(value) or {}).values())
        return [self._glimpse(part, depth) for part in itertools.islice(parts, _WIDEST)]


def _marshalled(value: Any) -> bytes:
    return marshal.dumps(value, 2)
