"""Listing what objects refer to, and sorting that by what a search should do with it, in C loops."""

import collections
import gc
from collections.abc import Iterator
from itertools import compress, islice
from types import CodeType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from ... import _origins as origins
from ..._memory import foreign
from ..._process import identity
from .reference_steps import is_a

CHUNK = 2048  # So many objects stay in the processor's cache.
_LARGE = 10_000
_LONGEST_PERIOD = 12
_CONTAINERS = set(map(identity, (list, tuple, dict, set, frozenset, collections.deque)))
_CAN_HOLD_REFERENCES = 1 << 14  # Py_TPFLAGS_HAVE_GC
_DEAD_ENDS = (ModuleType, CodeType, MemberDescriptorType, GetSetDescriptorType)

_flags_of = vars(type)["__flags__"].__get__


def is_large_container(value: Any) -> bool:
    return identity(type(value)) in _CONTAINERS and len(value) > _LARGE


def referents(parents: list[Any]) -> list[Any]:
    children = gc.get_referents(*parents)
    if len(parents) == 1 and type(parents[0]) is np.ndarray:  # The collector cannot see into these.
        children += parents[0].ravel().tolist()
    return children


def referents_in_parts(parents: list[Any]) -> Iterator[list[Any]]:
    """All of them at once could be millions, which would have left the cache before they were sifted."""
    if len(parents) > CHUNK // 4:
        step = max(4 * CHUNK // max(len(gc.get_referents(*parents[:4])), 1), 1)
        yield from (gc.get_referents(*parents[start : start + step]) for start in range(0, len(parents), step))
    elif len(parents) == 1 and is_large_container(parents[0]):
        try:
            for items in map(iter, (parents[0], parents[0].values()) if type(parents[0]) is dict else parents):
                while part := list(islice(items, CHUNK)):
                    yield part
        except RuntimeError:  # Another thread has changed its size.
            yield referents(parents)
    else:
        yield referents(parents)


def _period_of(kinds: list[type]) -> int | None:
    periods = (n for n in range(1, min(_LONGEST_PERIOD, len(kinds) // 4)) if kinds[n : 2 * n] == kinds[:n])
    return next((n for n in periods if kinds[n:] == kinds[:-n]), None)


def _classes_hash_plainly() -> bool:
    """Putting classes in a set is much quicker than taking their identities, but runs a metaclass's code."""
    metaclasses: list[type] = [type]
    for metaclass in metaclasses:
        metaclasses += type.__subclasses__(metaclass)
        members = vars(metaclass)
        if "__hash__" in members and not (members["__hash__"] and origins.is_library_module(metaclass.__module__)):
            return False
    return True


class Sorter:
    """The roles are "array", "class", "class with a metaclass", "enter" for what may lead to an array, and "skip"."""

    def __init__(self) -> None:
        self._roles: dict[int, tuple[type, str]] = {}
        self._can_hash_classes = _classes_hash_plainly()

    def _role(self, kind: type) -> str:
        if identity(kind) not in self._roles:
            role = "enter" if _flags_of(kind) & _CAN_HOLD_REFERENCES and not is_a(kind, _DEAD_ENDS) else "skip"
            role = "array" if foreign.holder_family_of(kind) else "class" if kind is type else role
            role = "class with a metaclass" if role == "enter" and is_a(kind, type) else role
            self._roles[identity(kind)] = kind, role
        return self._roles[identity(kind)][1]

    def by_role(self, part: list[Any]) -> dict[str, list[Any]]:
        """Takes the objects out of `part`, so that their reference counts tell how many others hold them."""
        by_role: dict[str, list[Any]] = collections.defaultdict(list)
        kinds: list[Any] = list(map(type, part))
        # The types repeat, as in a list of like records, so each field can be taken as one slice.
        if self._can_hash_classes and (period := _period_of(kinds)):
            for field_number, role in enumerate(map(self._role, kinds[:period])):
                if role != "skip":
                    by_role[role] += part[field_number::period]
        else:
            keys = kinds if self._can_hash_classes else list(map(identity, kinds))
            distinct = {kind: kind for kind in set(kinds)} if keys is kinds else dict(zip(keys, kinds, strict=True))
            keys_by_role = collections.defaultdict(set)
            for key, kind in distinct.items():
                keys_by_role[self._role(kind)].add(key)
            for role in keys_by_role.keys() - {"skip"}:
                by_role[role] += compress(part, map(keys_by_role[role].__contains__, keys))
        part.clear()
        return by_role
