"""Finding the arrays whose memory nothing outside a value can reach, by accounting for every reference to it."""

import collections
import gc
import itertools
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from .._process import identity
from .adapters import arrays
from .reducer import SCALARS, stays_in_place
from .slots import own_attributes


def other_references(objects: list[Any]) -> list[int]:
    """How many references each object has besides the one from this list."""
    return [count - 2 for count in map(sys.getrefcount, objects)]


def drop_temporaries(objects: list[Any]) -> None:
    """Take from the list what nothing else holds, which is what pickling made."""
    while not all(counts := other_references(objects)):
        objects[:] = itertools.compress(objects, counts)


def private_arrays(candidates: list[Any], expected: collections.Counter[int]) -> set[int]:
    """The identities of the arrays that have only the expected references, as has all that holds their memory.

    It empties `candidates`, whose own references would count otherwise.
    """
    keys = set(map(identity, candidates))
    links, supports = _links_under(candidates)
    expected = expected + collections.Counter(key for below in supports.values() for key in below or ())
    counts = dict(zip(map(identity, links), other_references(links), strict=True))

    def is_private(key: int) -> bool:
        below = supports[key]
        return counts[key] == expected[key] and below is not None and all(map(is_private, below))

    return set(filter(is_private, keys))


def _links_under(holders: list[Any]) -> tuple[list[Any], dict[int, list[int] | None]]:
    """The arrays and all that they hold their memory through, with the identities of what each holds directly."""
    links, supports = [], {}
    while holders:
        link = holders.pop()
        if identity(link) not in supports:
            below = arrays.supports_of(link)
            supports[identity(link)] = None if below is None else list(map(identity, below))
            links.append(link)
            holders += below or ()
    return links, supports


def references_within(root: object) -> tuple[collections.Counter[int], list[Any]]:
    """How often each object is referred to by the parts of a value that can be built anew, and the arrays among those.

    A tuple that is also held from outside would go on showing the old arrays, so its references do not count.
    """
    counts, found, tuples = _count_references(root)
    for items, count in zip(tuples, other_references(tuples), strict=True):
        if items is not root and count > counts[identity(items)]:
            counts.subtract(map(identity, items))
    return counts, found


def _count_references(root: object) -> tuple[collections.Counter[int], list[Any], list[Any]]:
    array_types = (np.ndarray, getattr(sys.modules.get("cupy"), "ndarray", np.ndarray))
    counts: collections.Counter[int] = collections.Counter()
    found, tuples, pending = [], [], [root]
    while pending:
        item = pending.pop()
        kind, referents = type(item), list[Any]()
        if issubclass(kind, array_types):
            found.append(item)
            referents = [own_attributes(item)]
        elif not issubclass(kind, type | ModuleType | FunctionType) and not stays_in_place(item):
            tuples += [item] if issubclass(kind, tuple) else []
            referents = gc.get_referents(item)
        for referent in _without_scalars(referents):
            counts[identity(referent)] += 1
            if counts[identity(referent)] == 1 and referent is not root:
                pending.append(referent)
    return counts, found, tuples


def _without_scalars(objects: list[Any]) -> Iterable[Any]:
    return (item for item in objects if type(item) not in SCALARS)
