"""Finding the range of addresses in which an address or an array lies."""

import bisect
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from .._process import identity
from . import foreign

T = TypeVar("T")


class Ranges(Generic[T]):
    """Made from each range's address and size, and what it stands for."""

    def __init__(self, ranges: Iterable[tuple[int, int, T]]) -> None:
        self._ranges = sorted(((a, a + max(n, 1), what) for a, n, what in ranges if a), key=lambda r: r[0])
        self._starts = [start for start, _, _ in self._ranges]
        self._readers: dict[int, tuple[type, Callable[[Any], foreign.Allocation | None]]] = {}

    def at(self, address: int) -> T | None:
        position = bisect.bisect(self._starts, address) - 1
        return self._ranges[position][2] if position >= 0 and address < self._ranges[position][1] else None

    def match(self, array: object) -> T | None:
        kind = type(array)
        if identity(kind) not in self._readers:
            family = foreign.holder_family_of(kind)
            self._readers[identity(kind)] = kind, family.allocation if family else lambda _: None
        allocation = self._readers[identity(kind)][1](array)
        return None if allocation is None else self.at(allocation.address)
