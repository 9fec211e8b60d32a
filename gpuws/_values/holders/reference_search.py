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
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ..._memory.backend import Array
from ..._process import identity
from .reference_steps import Step, is_library_class, steps_to
from .referents import CHUNK, Sorter, is_large_container, referents, referents_in_parts

T = TypeVar("T")

_MOST_CHAINS = 24  # To any one array.
# A search with a budget divides it among the roots, so that a vast variable cannot hide what a small one holds.
_MOST_SHARES = 64
_SMALLEST_SHARE = 1000

# The count that `_enter` reads for an object that has a single referrer.
_SINGLY_HELD = next(map(sys.getrefcount, [object()])) + 1


class Root(NamedTuple):
    label: str
    value: Any
    module: str | None = None  # If set, `value` is this module's dict.
    release: str | None = None  # The line that lets go, if `del` would not.


class Chain(NamedTuple, Generic[T]):
    root: Root
    steps: tuple[Step, ...]
    array: Array
    found: T


@dataclass(eq=False, slots=True)
class _Share:
    """How many references have been followed from some of the roots."""

    spent: int = 0


@dataclass(eq=False, slots=True)
class _Chunk:
    """Objects of one level. `origin` and `shared` tell the way back without a second pass over the heap."""

    objects: list[Any]
    origin: "_Chunk | None"
    share: _Share
    shared: set[int] = field(default_factory=set)  # Its referents that may have other referrers too.


_Tails: TypeAlias = dict[int, list[tuple[tuple[Step, ...], Any, T]]]


def _set_apart(chunk: _Chunk) -> list[_Chunk]:
    """Give each large container a chunk of its own, so that its small neighbours do not pay for it."""
    is_large = list(map(is_large_container, chunk.objects))
    apart = [_Chunk([container], chunk.origin, chunk.share) for container in compress(chunk.objects, is_large)]
    chunk.objects = [small for small, large in zip(chunk.objects, is_large, strict=True) if not large]
    return apart


def _in_shares(chunks: list[_Chunk]) -> list[_Chunk]:
    objects = [each for chunk in chunks for each in chunk.objects]
    step = min(len(objects) // _MOST_SHARES + 1, CHUNK)
    return [_Chunk(objects[i : i + step], chunks[0].origin, _Share()) for i in range(0, len(objects), step)]


class Search(Generic[T]):
    """`match` says what, if anything, an array is. One search never enters an object twice."""

    def __init__(self, match: Callable[[Array], T | None], barriers: Iterable[object]) -> None:
        self._match = match
        # These are kept alive, so that no new object can take an identity that is in `_seen`.
        self._held: list[object] = list(barriers)
        self._seen = set(map(identity, self._held))
        self._sorter = Sorter()
        self._is_quick = False
        self.has_skipped = False  # Whether a budget has made it leave something out.

    def run(self, roots: list[Root], budget: float | None = None) -> list[Chain[T]]:
        """Follow no more than about `budget` references. Module dicts among the roots are entered."""
        # If collections are already off or paused, enabling them afterwards would undo someone's choice.
        collects = gc.isenabled() and gc.get_threshold()[0] > 0
        try:
            if collects:
                gc.disable()  # Each young collection would visit every object in the search's own lists.
            return self._run(roots, float("inf") if budget is None else budget)
        finally:
            if collects:
                gc.enable()

    def _run(self, roots: list[Root], budget: float) -> list[Chain[T]]:
        self._seen -= {identity(root.value) for root in roots if root.module}
        self._is_quick = budget != float("inf")
        levels = [[_Chunk([[root.value for root in roots]], None, _Share())]]
        hits: list[dict[int, tuple[Any, T]]] = [{}]
        spent = 0
        while levels[-1]:
            parents = levels[-1]
            levels.append([])
            hits.append({})
            for parent in parents:  # It grows as large containers are set apart.
                parents += _set_apart(parent) if 1 < len(parent.objects) <= CHUNK // 4 else []
                if not self._is_quick or parent.origin is None:
                    parts = referents_in_parts(parent.objects)
                else:
                    parts = self._affordable(parent, max(budget - spent, _SMALLEST_SHARE - parent.share.spent))
                for children in parts:
                    spent += len(children)
                    parent.share.spent += len(children)
                    while children:
                        self._sift(children, parent, levels[-1], hits[-1])
            if len(levels) == 2 and self._is_quick:
                levels[1] = _in_shares(levels[1])
        tails = self._walk_back(levels, hits)
        return [Chain(root, *tail) for root in roots for tail in tails.get(identity(root.value), ())]

    def _affordable(self, chunk: _Chunk, allowance: float) -> Iterator[list[Any]]:
        """The chunk's referents, unless there are too many."""
        objects = chunk.objects
        is_vast = len(objects) == 1 and is_large_container(objects[0]) and len(objects[0]) > allowance
        if is_vast or len(children := referents(objects)) > allowance:
            self.has_skipped = True
        else:
            yield children

    def _sift(self, children: list[Any], parent: _Chunk, level: list[_Chunk], hits: dict[int, tuple[Any, T]]) -> None:
        """Take a chunk off the end of `children`, and sort it into matching arrays and objects to enter."""
        part = children[-CHUNK:]
        del children[-CHUNK:]
        by_role = self._sorter.by_role(part)
        for array in by_role.get("array", ()):
            if type(array) is np.ndarray and array.dtype == object:
                level += [_Chunk([array], parent, parent.share)] if self._unseen([array], parent) else []
            elif (found := self._match(array)) is not None:
                hits[identity(array)] = array, found
                parent.shared.add(identity(array))
        # Every instance refers to its class, so most of these are the same few.
        entered = self._unseen(list(set(by_role["class"])), parent) if "class" in by_role else []
        entered += self._unseen(by_role.get("class with a metaclass", []), parent)
        if self._is_quick:  # From one model, a library's classes would lead through most of that library.
            entered = [kind for kind in entered if not is_library_class(kind)]
        if "enter" in by_role:
            entered += self._enter(by_role["enter"], parent)
        if entered and not (len(entered) > CHUNK // 4 and self._are_leaves(entered[:4]) and self._are_leaves(entered)):
            level.append(_Chunk(entered, parent, parent.share))

    def _are_leaves(self, objects: list[Any]) -> bool:
        """Asked while they are still in the cache, which spares most of a large heap two more visits."""
        by_role = self._sorter.by_role(gc.get_referents(*objects))
        return by_role.keys() <= {"class"} and self._seen.issuperset(map(identity, set(by_role["class"])))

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
        unseen = list(map(by_identity.__getitem__, fresh))
        self._held += unseen
        return unseen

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
        children = wanted.intersection(map(identity, referents([parent])))
        if not children:
            continue
        for child, step in steps_to(parent, children):
            for rest, array, found in tails[child]:
                per_array[identity(array)] += 1
                if per_array[identity(array)] <= _MOST_CHAINS:
                    longer.setdefault(identity(parent), []).append(((step, *rest), array, found))
    return longer
