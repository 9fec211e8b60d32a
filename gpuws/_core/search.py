"""Finding the chains of references that lead from some roots to arrays.

The search runs forwards, because `gc.get_referrers` misses untracked containers and views. It goes
level by level, so that nearly all the work on a large heap happens in C loops, and it touches
objects only through the collector and built-in descriptors, so that no user code runs.
"""

import collections
import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import compress, count
from types import CellType, CodeType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from .._memory import foreign
from .._process import identity

T = TypeVar("T")

_CHUNK = 4096
_MOST_CHAINS = 24  # To any one array.
_CAN_HOLD_REFERENCES = 1 << 14  # Py_TPFLAGS_HAVE_GC
_DEAD_ENDS = (ModuleType, CodeType, MemberDescriptorType, GetSetDescriptorType)
_SAFE_GETTERS = {"cell_contents", "__defaults__", "__kwdefaults__", "__traceback__", "args"}
_LITERAL_KEYS = (str, int, float, bool, bytes, type(None))

# The count that `_unseen` reads for an object that has a single referrer.
_SINGLY_HELD = next(map(sys.getrefcount, [object()])) + 1

_flags_of = vars(type)["__flags__"].__get__
_bases_of = vars(type)["__mro__"].__get__
_members_of = vars(type)["__dict__"].__get__


class Root(NamedTuple):
    label: str
    value: Any
    module: str | None = None  # If set, `value` is this module's dict.
    release: str | None = None  # The line that lets go, if `del` would not.


class Step(NamedTuple):
    """From an object to one that it refers to. An `inside` step has no spelling in Python."""

    kind: Literal["item", "attribute", "vars", "inside"]
    key: Any
    settable: bool
    source: int  # The identity of the object that it starts from.


class Chain(NamedTuple, Generic[T]):
    root: Root
    steps: tuple[Step, ...]
    array: Any
    found: T


def _is_a(kind: type, bases: tuple[type, ...] | type) -> bool:
    return any(type.__subclasscheck__(base, kind) for base in (bases if isinstance(bases, tuple) else (bases,)))


def _is_one_of(kind: type, kinds: tuple[type, ...]) -> bool:
    return any(kind is other for other in kinds)  # `in` would call a metaclass's __eq__.


def instance_dict(value: object) -> dict[str, Any] | None:
    if _is_a(type(value), type):
        (members,) = gc.get_referents(_members_of(value))
        return members  # type: ignore[no-any-return]
    for base in _bases_of(type(value)):
        descriptor = _members_of(base).get("__dict__")
        if _is_one_of(type(descriptor), (GetSetDescriptorType, MemberDescriptorType)):
            found = descriptor.__get__(value)
            return found if type(found) is dict else None
    return None


def fields_of(value: object) -> Iterator[tuple[str, object]]:
    """Slots, and the fields of built-in types such as a function's closure."""
    for base in _bases_of(type(value)):
        for name, descriptor in _members_of(base).items():
            readable = type(descriptor) is MemberDescriptorType or (
                type(descriptor) is GetSetDescriptorType and name in _SAFE_GETTERS and base.__module__ == "builtins"
            )
            if readable:
                try:
                    yield name, descriptor.__get__(value)
                except (AttributeError, ValueError):
                    continue


def _is_literal(key: object) -> bool:
    return all(map(_is_literal, key)) if type(key) is tuple else _is_one_of(type(key), _LITERAL_KEYS)


def _steps_to(parent: Any, wanted: set[int]) -> Iterator[tuple[int, Step]]:
    """Spell each reference from `parent` to a wanted object."""
    kind, source = type(parent), identity(parent)

    def among(children: Iterable[object]) -> Iterator[bool]:
        return map(wanted.__contains__, map(identity, children))

    for base in (list, tuple, collections.deque):
        if _is_a(kind, base):
            for index in list(compress(count(), among(base.__iter__(parent)))):
                yield (
                    identity(base.__getitem__(parent, index)),
                    Step("item", index, base is not tuple, source),
                )
    if _is_a(kind, dict):
        for key, child in list(compress(dict.items(parent), among(dict.values(parent)))):
            if _is_literal(key):
                yield identity(child), Step("item", key, True, source)
    if _is_one_of(kind, (list, tuple, dict)):
        return
    settable = kind is not CellType and not _is_frozen(kind)
    if (attributes := instance_dict(parent)) is not None:
        if identity(attributes) in wanted:
            yield identity(attributes), Step("vars", None, settable, source)
        for name, child in list(compress(attributes.items(), among(attributes.values()))):
            yield identity(child), Step("attribute", name, settable, source)
    for name, child in fields_of(parent):
        if identity(child) in wanted and child is not attributes:
            yield (
                identity(child),
                Step("attribute", name, settable and _class_member(kind, "__slots__") is not None, source),
            )
    if identity(kind) in wanted:
        yield identity(kind), Step("attribute", "__class__", False, source)


def _class_member(kind: type, name: str) -> Any:
    return next((members[name] for members in map(_members_of, _bases_of(kind)) if name in members), None)


def _is_frozen(kind: type) -> bool:
    return bool(getattr(_class_member(kind, "__dataclass_params__"), "frozen", False))


def _referents(parents: list[Any]) -> list[Any]:
    children = gc.get_referents(*parents)
    if len(parents) == 1 and type(parents[0]) is np.ndarray:  # The collector cannot see into these.
        children += parents[0].ravel().tolist()
    return children


class Search(Generic[T]):
    """`match` says what, if anything, an array is. One search never enters an object twice."""

    def __init__(self, match: Callable[[Any], T | None], barriers: Iterable[object]) -> None:
        self._match = match
        self._barriers = list(barriers)  # Held, so that their identities stay theirs.
        self._seen = set(map(identity, self._barriers))
        self._entered: list[list[list[Any]]] = []  # Likewise.
        self._roles: dict[int, tuple[type, str]] = {}

    def run(self, roots: list[Root], budget: int | None = None) -> list[Chain[T]]:
        """Look at no more than about `budget` references. Module dicts among the roots are entered."""
        self._seen -= {identity(root.value) for root in roots if root.module}
        levels: list[list[list[Any]]] = []
        hits: list[dict[int, tuple[Any, T]]] = []
        candidates = [root.value for root in roots]
        while candidates:
            level, found = self._sift(candidates)
            levels.append(level)
            hits.append(found)
            for chunk in level:
                children = _referents(chunk)
                if budget is None or len(candidates) + len(children) <= budget:
                    candidates += children
                del children  # A second reference would only slow `_unseen` down.
            budget = None if budget is None else budget - len(candidates)
        self._entered += levels
        return self._chains(roots, levels, hits)

    def _role(self, kind: type) -> str:
        if identity(kind) not in self._roles:
            enter = _flags_of(kind) & _CAN_HOLD_REFERENCES and not _is_a(kind, _DEAD_ENDS)
            self._roles[identity(kind)] = (
                kind,
                "array" if foreign.holder_family_of(kind) else "enter" if enter else "skip",
            )
        return self._roles[identity(kind)][1]

    def _sift(self, candidates: list[Any]) -> tuple[list[list[Any]], dict[int, tuple[Any, T]]]:
        """Empty `candidates` into chunks of objects to enter, and the arrays that match."""
        level: list[list[Any]] = []
        found: dict[int, tuple[Any, T]] = {}
        while candidates:
            part = candidates[-_CHUNK:]
            del candidates[-_CHUNK:]
            kinds: list[Any] = list(map(type, part))
            if set(map(type, kinds)) == {type}:
                roles = {kind: self._role(kind) for kind in set(kinds)}
            else:  # Hashing a class would run its metaclass's code.
                distinct = dict(zip(map(identity, kinds), kinds, strict=True))
                roles, kinds = (
                    {key: self._role(kind) for key, kind in distinct.items()},
                    list(map(identity, kinds)),
                )
            present = set(roles.values())
            if "array" in present:
                for array in compress(part, map("array".__eq__, map(roles.__getitem__, kinds))):
                    if type(array) is np.ndarray and array.dtype == object:
                        level += [[array]] if self._unseen([array], shared=True) else []
                    elif identity(array) not in found and (what := self._match(array)) is not None:
                        found[identity(array)] = array, what
            if "enter" in present:
                if len(present) > 1:
                    entered = {kind for kind, role in roles.items() if role == "enter"}
                    part = list(compress(part, map(entered.__contains__, kinds)))
                level.append(self._unseen(part))
        return level, found

    def _unseen(self, objects: list[Any], shared: bool = False) -> list[Any]:
        # An object with one referrer can be reached only once, so it needs no place in `_seen`.
        counts = list(map(sys.getrefcount, objects))
        if max(counts) <= _SINGLY_HELD and not shared:
            return objects
        several = list(compress(objects, map(_SINGLY_HELD.__lt__, counts))) if not shared else objects
        by_identity = dict(zip(map(identity, several), several, strict=True))
        fresh = by_identity.keys() - self._seen
        self._seen |= fresh
        single = [] if shared else list(compress(objects, map(_SINGLY_HELD.__ge__, counts)))
        return single + list(map(by_identity.__getitem__, fresh))

    def _chains(
        self, roots: list[Root], levels: list[list[list[Any]]], hits: list[dict[int, tuple[Any, T]]]
    ) -> list[Chain[T]]:
        """Walk back from the hits, one level at a time."""
        onward: dict[int, list[tuple[tuple[Step, ...], Any, T]]] = {}
        for depth in reversed(range(len(levels))):
            for key, (array, what) in hits[depth].items():
                onward.setdefault(key, []).append(((), array, what))
            if depth and onward:
                onward = self._step_back(levels[depth - 1], onward)
        return [Chain(root, *rest) for root in roots for rest in onward.get(identity(root.value), ())]

    def _step_back(
        self, level: list[list[Any]], onward: dict[int, list[tuple[tuple[Step, ...], Any, T]]]
    ) -> dict[int, list[tuple[tuple[Step, ...], Any, T]]]:
        wanted = set(onward)
        earlier: dict[int, list[tuple[tuple[Step, ...], Any, T]]] = {}
        per_array: collections.Counter[int] = collections.Counter()
        for parent, children in _parents(level, wanted):
            steps = [(child, step) for child, step in _steps_to(parent, children)]
            inside = Step("inside", type(parent).__name__, False, identity(parent))
            steps += [(child, inside) for child in children - {child for child, _ in steps}]
            for child, step in steps:
                for rest, array, what in onward[child]:
                    per_array[identity(array)] += 1
                    if per_array[identity(array)] <= _MOST_CHAINS:
                        earlier.setdefault(identity(parent), []).append(((step, *rest), array, what))
        return earlier


def _parents(level: list[list[Any]], wanted: set[int]) -> Iterator[tuple[Any, set[int]]]:
    for chunk in level:
        if len(chunk) > 8 and wanted.isdisjoint(map(identity, _referents(chunk))):
            continue
        for parent in chunk:
            if children := wanted.intersection(map(identity, _referents([parent]))):
                yield parent, children
