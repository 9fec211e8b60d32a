"""Lasting ids for live objects, by which separate skeletons come to share them.

A *node* is an object that can be referred to weakly, and has its id for as long as it lives. A *container* is a list,
dict, set or other mutable object that cannot. An address does not tell it from a later one that takes its place, so it
has an id only while it is held. Each recording holds the containers of its value in a table, and they are let go with
it. Nothing else holds a table.
"""

import collections
import gc
import itertools
import os
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from .._process import identity, once
from .pickling import has_default_reduction


class _Link(weakref.ref[object]):
    __slots__ = ("key", "node")
    key: int
    node: str


_BY_NODE, _BY_IDENTITY = once("nodes", lambda: (dict[str, _Link](), dict[int, _Link]()))


def _forget(link: _Link, by_node: dict[str, _Link] = _BY_NODE, by_identity: dict[int, _Link] = _BY_IDENTITY) -> None:
    """It may run at any allocation, on any thread and during shutdown, so it takes no lock and reads no global."""
    if by_node.get(link.node) is link:
        by_node.pop(link.node, None)
    if by_identity.get(link.key) is link:
        by_identity.pop(link.key, None)


def find(node: str) -> object | None:
    """The live object that has this id."""
    link = _BY_NODE.get(node)
    return None if link is None else link()


def known_id(value: object) -> str | None:
    link = _BY_IDENTITY.get(identity(value))
    return link.node if link is not None and link() is value else None


def register(node: str, value: object) -> None:
    """Give `value` this id, which its former bearer loses."""
    if (former := _BY_NODE.get(node)) is not None:
        _forget(former)
    link = _Link(value, _forget)
    link.node, link.key = node, identity(value)
    _BY_NODE[node] = _BY_IDENTITY[link.key] = link


def id_of(value: object) -> str:
    """The object's id, which is made on first use."""
    node = known_id(value)
    if node is None:
        register(node := os.urandom(8).hex(), value)
    return node


_BUILT_IN = frozenset({dict, list, set, bytearray, collections.OrderedDict, collections.defaultdict, collections.deque})

_TABLES: "set[weakref.ref[Containers]]" = once("containers", set)


def _tables() -> Iterator["Containers"]:
    return filter(None, (link() for link in list(_TABLES)))


class Containers:
    """The containers of one value, with the arrays outside the workspace that it has views of."""

    def __init__(self, label: str, by_id: dict[int, Any]) -> None:
        self.label = label
        self.by_id = by_id
        self.ids = dict(zip(map(identity, by_id.values()), by_id, strict=True))  # By identity.
        self.bases: set[int] = set()  # The addresses of those arrays.
        self.shared_bases: set[int] = set()  # Those that another value had views of too.
        self.has_new_sharer = False  # Another value has since been found with a view of one of the rest.
        self.root: weakref.ref[object] | None = None  # The value, if it can be referred to weakly.
        self._keeps_root_alive: bool | None = None
        _TABLES.add(weakref.ref(self, _TABLES.discard))

    def clear(self) -> None:
        """Let the containers go, unless the value is alive without their help. Then they can keep their ids.

        It may run in a finalizer, so it changes no dict that another thread could be reading.
        """
        root = self.root and self.root()
        if root is not None and self._keeps_root_alive is None:
            self._keeps_root_alive = _leads_to(list(self.by_id.values()), root)
        if root is None or self._keeps_root_alive:
            self.by_id, self.ids = {}, {}

    def set_bases(self, bases: set[int]) -> None:
        self.bases = bases
        for other in _tables() if bases else ():
            if other.label != self.label and (both := bases & other.bases):
                self.shared_bases |= both
                other.has_new_sharer |= not both <= other.shared_bases


def _leads_to(level: list[Any], target: object) -> bool:
    """It does not go through classes, modules or a function's globals, which live on in any case."""
    seen = {identity(vars(module)) for module in list(sys.modules.values()) if type(module) is types.ModuleType}
    while level:
        fresh = {key: item for item in filter(gc.is_tracked, level) if (key := identity(item)) not in seen}
        if identity(target) in fresh:
            return True
        seen.update(fresh)
        level = gc.get_referents(*(item for item in fresh.values() if not issubclass(type(item), type)))
    return False


def name_containers(label: str, found: list[Any]) -> Containers:
    """A table of these containers, in their order. Each keeps the id that it has, or gets a new one."""
    ids = dict(zip(map(identity, found), itertools.count(int.from_bytes(os.urandom(8)) >> 1)))
    for table in _tables() if found else ():
        known = table.ids
        both = known.keys() & ids.keys()
        ids.update(zip(both, map(known.__getitem__, both), strict=True))
    return Containers(label, dict(zip(ids.values(), found, strict=True)))


def register_containers(by_id: dict[int, Any]) -> Containers:
    """A table of containers that were just loaded. Other containers that had their ids lose them."""
    for table in _tables():
        known = table.by_id
        if lost := {key for key in known.keys() & by_id.keys() if known[key] is not by_id[key]}:
            table.ids = {address: key for address, key in table.ids.items() if key not in lost}
            table.by_id = {key: value for key, value in known.items() if key not in lost}
    return Containers("", by_id)


def rename_containers(by_id: dict[int, Any]) -> Containers:
    """Like `register_containers`, for live containers, which lose the ids that they had."""
    renamed = register_containers(by_id)
    for table in _tables():
        if any(renamed.ids[address] != table.ids[address] for address in renamed.ids.keys() & table.ids.keys()):
            table.ids = {address: renamed.ids.get(address, key) for address, key in table.ids.items()}
            table.by_id = {table.ids[identity(value)]: value for value in table.by_id.values()}
    return renamed


def find_containers(ids: Iterable[int]) -> dict[int, Any]:
    """The live containers that have any of these ids."""
    wanted, found = set(ids), dict[int, Any]()
    for table in _tables():
        known = table.by_id
        found.update((key, known[key]) for key in known.keys() & wanted)
    return found


def times_held(key: int) -> int:
    """How many references the tables have to the object with this identity."""
    return sum(key in table.ids for table in _tables())


def can_refill(kind: type) -> bool:
    """Whether pickle makes an empty one of this type and then fills it, so that a live one can take its place."""
    if kind in _BUILT_IN or kind is types.SimpleNamespace:
        return True
    has_only_slots = not issubclass(kind, tuple) and all("__slots__" in vars(base) for base in kind.__mro__[:-1])
    takes_arguments = hasattr(kind, "__getnewargs__") or hasattr(kind, "__getnewargs_ex__")
    return has_only_slots and has_default_reduction(kind) and not takes_arguments


def is_built_in(value: object) -> bool:
    return type(value) in _BUILT_IN
