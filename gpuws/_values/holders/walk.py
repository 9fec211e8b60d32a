"""The one walk over references. It runs none of the user's code.

It goes forwards, because `gc.get_referrers` misses views and the containers that the collector does not track. It
takes a few thousand objects at a time, so that nearly all the work on a large heap happens in C loops.
"""

import collections
import gc
import math
import operator
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress, filterfalse, repeat
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any, Literal, TypeAlias

from ... import _origins as origins
from ..._memory import foreign
from ..._memory.backend import Array
from ..._process import gc_disabled, identity
from .links import is_a, is_one_of

QUICK_BUDGET = 100_000  # References from each starting value: some tens of milliseconds.

_Role: TypeAlias = Literal["array", "code", "plain"]

_CHUNK = 2048  # So many objects stay in the processor's cache.
_MOST_SHARES = 64  # With more starting values than this, several have one budget between them.
_FEW_REFERENCES = 8  # To one object, of which the walk's own lists may hold four.
_LEAF_COST = 0.1  # Passing over a number or a text costs this much of following a reference.
_LEAVES = (type(None), bool, int, float, complex, str, bytes, CodeType, MemberDescriptorType, GetSetDescriptorType)


def _role_of(kind: type) -> _Role | None:
    """None is for what leads nowhere."""
    if foreign.holder_family_of(kind):
        return "array"
    if is_a(kind, (FunctionType, type, ModuleType)):
        return "code"
    return None if is_one_of(kind, _LEAVES) else "plain"


def _classes_hash_plainly() -> bool:
    """Putting classes in a set is much quicker than taking their identities, but could run a metaclass's code."""
    metaclasses: list[type] = [type]
    for metaclass in metaclasses:
        metaclasses += type.__subclasses__(metaclass)
        members = vars(metaclass)
        if "__hash__" in members and not (members["__hash__"] and origins.is_library_module(metaclass.__module__)):
            return False
    return True


def _parts(objects: list[Any], size: int = _CHUNK) -> Iterator[list[Any]]:
    return (objects[start : start + size] for start in range(0, len(objects), size))


@dataclass(eq=False, slots=True)
class _Share:
    left: float  # Of its budget.


@dataclass(eq=False, slots=True)
class _Chunk:
    """Objects of one role, at one distance from the start."""

    objects: list[Any]
    role: _Role
    share: _Share
    children: set[int] = field(default_factory=set)  # The identities of what they refer to, for the way back.


class Walk:
    """Enters each object once, and no barrier.

    Functions, classes and modules lead to nearly everything, and the collector cannot see into arrays. So for these
    `look_into` says what the walk goes on to.
    """

    def __init__(self, look_into: Callable[[Any], Iterable[Any]], barriers: Iterable[object]) -> None:
        self._look_into = look_into
        # Kept alive, so that no new object can take an identity that is in `seen`.
        self._held: list[object] = list(barriers)
        self.seen = set(map(identity, self._held))
        self._levels: list[list[_Chunk]] = []
        self._can_hash_classes = False
        self._roles: dict[Hashable, _Role | None] = {}  # By class, or by its identity.
        self.arrays: list[dict[int, Array]] = []  # At each distance from the start of the last run, by identity.
        self.is_partial = False  # Whether a budget has made it leave something out.

    @gc_disabled()
    def run(self, values: list[Any], budget: float | None = None) -> None:
        """Follow no more than about `budget` references from each value, so that a vast one hides no other."""
        self._held.append(self._levels)
        self._levels, self.arrays = [], []
        self._can_hash_classes = budget is None and _classes_hash_plainly()
        size = len(values) // _MOST_SHARES + 1
        level = [_Chunk([share], "plain", _Share((budget or math.inf) + size)) for share in _parts(values, size)]
        while level:
            self._levels.append(level)
            self.arrays.append({})
            following = collections.defaultdict[tuple[_Role, _Share], list[Any]](list)
            for chunk in level:
                for role, objects in self._follow(chunk):
                    following[role, chunk.share] += objects
            level = [
                _Chunk(part, role, share) for (role, share), objects in following.items() for part in _parts(objects)
            ]

    def all_arrays(self) -> Iterable[Array]:
        return {key: array for level in self.arrays for key, array in level.items()}.values()

    def referrers(self, distance: int, wanted: set[int]) -> Iterator[tuple[Any, set[int]]]:
        """The objects one step nearer the start that refer to any of `wanted`, each with those that it refers to."""
        for chunk in self._levels[distance]:
            for parent in () if wanted.isdisjoint(chunk.children) else chunk.objects:
                if children := wanted.intersection(map(identity, self._referents([parent], chunk.role))):
                    yield parent, children

    def _referents(self, objects: list[Any], role: _Role) -> list[Any]:
        if role == "plain":
            return gc.get_referents(*objects)
        return [child for each in objects for child in self._look_into(each)]

    def _follow(self, chunk: _Chunk) -> Iterator[tuple[_Role, list[Any]]]:
        """What the chunk refers to that has not been seen."""
        share, first = chunk.share, chunk.objects[0]
        if is_one_of(type(first), (list, tuple, dict)) and len(first) * _LEAF_COST > share.left:
            self.is_partial = True  # Even listing its items would take too long.
            return
        for part in _parts(self._referents(chunk.objects, chunk.role)):
            if share.left <= 0:
                self.is_partial = True
                return
            share.left -= len(part) * _LEAF_COST
            for role, objects in self._by_role(part).items():
                share.left -= len(objects)
                if role == "plain" and share.left == math.inf and self._lead_nowhere(objects):
                    continue
                by_identity = dict(zip(map(identity, objects), objects, strict=True))
                chunk.children.update(by_identity)
                if role == "array":
                    self.arrays[-1] |= by_identity
                yield role, list(map(by_identity.__getitem__, filterfalse(self.seen.__contains__, by_identity)))
                self.seen.update(by_identity)

    def _lead_nowhere(self, objects: list[Any]) -> bool:
        """Most of a large heap is records of numbers, and it takes longer to remember them than to look into them.

        One that many others refer to must be remembered, or it would be looked into once for each of them.
        """
        if len(objects) < _CHUNK // 4 or max(map(sys.getrefcount, objects)) > _FEW_REFERENCES:
            return False
        by_role = self._by_role(gc.get_referents(*objects))
        classes, kind = by_role.pop("code", ()), type(objects[0])  # Every instance refers to its class.
        if by_role or (classes and identity(kind) not in self.seen):
            return False
        return all(map(operator.is_, classes, repeat(kind)))

    def _by_role(self, objects: list[Any]) -> dict[_Role, list[Any]]:
        keys: list[Any] = list(map(type, objects) if self._can_hash_classes else map(identity, map(type, objects)))
        distinct = set(keys)
        for key in distinct.difference(self._roles):
            self._held.append(kind := type(objects[keys.index(key)]))
            self._roles[key] = _role_of(kind)
        keys_by_role: dict[_Role, set[Hashable]] = {}
        for key in distinct:
            if role := self._roles[key]:
                keys_by_role.setdefault(role, set()).add(key)
        if len(distinct) == 1:
            return dict.fromkeys(keys_by_role, objects)
        return {role: list(compress(objects, map(own.__contains__, keys))) for role, own in keys_by_role.items()}
