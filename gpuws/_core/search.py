"""Finding the chains of references that lead from some roots to arrays.

The search runs forwards, because `gc.get_referrers` misses untracked containers and views. It goes
level by level, a few thousand objects at a time, so that nearly all the work on a large heap
happens in C loops over data that is still in the processor's cache.
"""

import collections
import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress
from types import CodeType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from .._memory import foreign
from .._process import identity
from . import origins
from .steps import Step, is_a, steps_to

T = TypeVar("T")

_CHUNK = 2048
_LARGE = 10_000
_CONTAINERS = set(map(identity, (list, tuple, dict, set, frozenset, collections.deque)))
_MOST_CHAINS = 24  # To any one array.
_CAN_HOLD_REFERENCES = 1 << 14  # Py_TPFLAGS_HAVE_GC
_DEAD_ENDS = (ModuleType, CodeType, MemberDescriptorType, GetSetDescriptorType)

# The count that `_enter` reads for an object that has a single referrer.
_SINGLY_HELD = next(map(sys.getrefcount, [object()])) + 1

_flags_of = vars(type)["__flags__"].__get__


class Root(NamedTuple):
    label: str
    value: Any
    module: str | None = None  # If set, `value` is this module's dict.
    release: str | None = None  # The line that lets go, if `del` would not.


class Chain(NamedTuple, Generic[T]):
    root: Root
    steps: tuple[Step, ...]
    array: Any
    found: T


@dataclass(eq=False, slots=True)
class _Chunk:
    """Objects of one level. `origin` and `shared` tell the way back without a second pass over the heap."""

    objects: list[Any]
    origin: "_Chunk | None"
    shared: set[int] = field(default_factory=set)  # Its referents that may have other referrers too.


_Tails: TypeAlias = dict[int, list[tuple[tuple[Step, ...], Any, T]]]


def _referents(parents: list[Any]) -> list[Any]:
    children = gc.get_referents(*parents)
    if len(parents) == 1 and type(parents[0]) is np.ndarray:  # The collector cannot see into these.
        children += parents[0].ravel().tolist()
    return children


def _set_apart(chunk: _Chunk) -> list[_Chunk]:
    """Give each large container a chunk of its own, so that its small neighbours do not pay for it."""
    is_large = [identity(type(value)) in _CONTAINERS and len(value) > _LARGE for value in chunk.objects]
    apart = [_Chunk([container], chunk.origin) for container in compress(chunk.objects, is_large)]
    chunk.objects = [small for small, large in zip(chunk.objects, is_large, strict=True) if not large]
    return apart


def _classes_hash_plainly() -> bool:
    """Putting classes in a set is much quicker than taking their identities, but runs a metaclass's code."""
    metaclasses: list[type] = [type]
    for metaclass in metaclasses:
        metaclasses += type.__subclasses__(metaclass)
        members = vars(metaclass)
        if "__hash__" in members and not (members["__hash__"] and origins.is_library_module(metaclass.__module__)):
            return False
    return True


class Search(Generic[T]):
    """`match` says what, if anything, an array is. One search never enters an object twice."""

    def __init__(self, match: Callable[[Any], T | None], barriers: Iterable[object]) -> None:
        self._match = match
        self._held: list[object] = list(barriers)  # So that the identities in `_seen` stay theirs.
        self._seen = set(map(identity, self._held))
        self._roles: dict[int, tuple[type, str]] = {}
        self._can_hash_classes = _classes_hash_plainly()

    def run(self, roots: list[Root], budget: float | None = None) -> list[Chain[T]]:
        """Follow no more than about `budget` references. Module dicts among the roots are entered."""
        budget = float("inf") if budget is None else budget
        self._seen -= {identity(root.value) for root in roots if root.module}
        levels = [[_Chunk([[root.value for root in roots]], None)]]
        hits: list[dict[int, tuple[Any, T]]] = [{}]
        while levels[-1]:
            parents = levels[-1]
            levels.append([])
            hits.append({})
            for parent in parents:  # It grows as large containers are set apart.
                parents += _set_apart(parent) if 1 < len(parent.objects) <= _CHUNK // 4 else []
                children = _referents(parent.objects)
                if len(children) > budget and parent.origin is not None:
                    continue
                budget -= len(children)
                while children:
                    self._sift(children, parent, levels[-1], hits[-1])
        self._held.append(levels)
        tails = self._walk_back(levels, hits)
        return [Chain(root, *tail) for root in roots for tail in tails.get(identity(root.value), ())]

    def _role(self, kind: type) -> str:
        if identity(kind) not in self._roles:
            role = "enter" if _flags_of(kind) & _CAN_HOLD_REFERENCES and not is_a(kind, _DEAD_ENDS) else "skip"
            role = "array" if foreign.holder_family_of(kind) else "class" if kind is type else role
            self._roles[identity(kind)] = kind, role
        return self._roles[identity(kind)][1]

    def _sift(self, children: list[Any], parent: _Chunk, level: list[_Chunk], hits: dict[int, tuple[Any, T]]) -> None:
        """Take a chunk off the end of `children`, and sort it into matching arrays and objects to enter."""
        part = children[-_CHUNK:]
        del children[-_CHUNK:]
        kinds: list[Any] = list(map(type, part))
        if self._can_hash_classes:
            distinct = {kind: kind for kind in set(kinds)}
        else:
            distinct = dict(zip(map(identity, kinds), kinds, strict=True))
            kinds = list(map(identity, kinds))
        by_role = collections.defaultdict(set)
        for key, kind in distinct.items():
            by_role[self._role(kind)].add(key)

        def those(role: str) -> Iterator[Any]:
            return compress(part, map(by_role[role].__contains__, kinds))

        for array in those("array") if "array" in by_role else ():
            if type(array) is np.ndarray and array.dtype == object:
                level += [_Chunk([array], parent)] if self._unseen([array], parent) else []
            elif (found := self._match(array)) is not None:
                hits[identity(array)] = array, found
                parent.shared.add(identity(array))
        # Every instance refers to its class, so most of these are the same few.
        entered = self._unseen(list(set(those("class"))), parent) if "class" in by_role else []
        if "enter" in by_role:
            part = list(those("enter")) if len(by_role) > 1 else part
            entered += self._enter(part, parent)
        level += [_Chunk(entered, parent)] if entered else []

    def _enter(self, objects: list[Any], parent: _Chunk) -> list[Any]:
        # An object with one referrer can be reached only once, so it needs no place in `_seen`.
        if sum(map(sys.getrefcount, objects)) == _SINGLY_HELD * len(objects):
            return objects
        counts = list(map(sys.getrefcount, objects))
        single = list(compress(objects, map(_SINGLY_HELD.__ge__, counts)))
        return single + self._unseen(list(compress(objects, map(_SINGLY_HELD.__lt__, counts))), parent)

    def _unseen(self, objects: list[Any], parent: _Chunk) -> list[Any]:
        by_identity = dict(zip(map(identity, objects), objects, strict=True))
        parent.shared.update(by_identity)
        fresh = set(by_identity).difference(self._seen)
        self._seen |= fresh
        return list(map(by_identity.__getitem__, fresh))

    def _walk_back(self, levels: list[list[_Chunk]], hits: list[dict[int, tuple[Any, T]]]) -> _Tails[T]:
        """For each root's value, the ways on from it to the hits."""
        tails: _Tails[T] = {}
        origins_of_tails: set[_Chunk | None] = set()
        for depth in reversed(range(1, len(levels))):
            for key, (array, found) in hits[depth].items():
                tails.setdefault(key, []).append(((), array, found))
            if depth > 1 and tails:
                wanted = set(tails)
                chunks = [c for c in levels[depth - 1] if c in origins_of_tails or not wanted.isdisjoint(c.shared)]
                tails, origins_of_tails = _step_back(chunks, tails), {chunk.origin for chunk in chunks}
        return tails


def _step_back(chunks: list[_Chunk], tails: _Tails[T]) -> _Tails[T]:
    wanted = set(tails)
    longer: _Tails[T] = {}
    per_array: collections.Counter[int] = collections.Counter()
    for parent in (parent for chunk in chunks for parent in chunk.objects):
        children = wanted.intersection(map(identity, _referents([parent])))
        if not children:
            continue
        steps = list(steps_to(parent, children))
        inside = Step("inside", type(parent).__name__, False, identity(parent))
        steps += [(child, inside) for child in children - {child for child, _ in steps}]
        for child, step in steps:
            for rest, array, found in tails[child]:
                per_array[identity(array)] += 1
                if per_array[identity(array)] <= _MOST_CHAINS:
                    longer.setdefault(identity(parent), []).append(((step, *rest), array, found))
    return longer
