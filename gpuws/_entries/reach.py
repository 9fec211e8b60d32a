"""What a cell could get at, starting from the names in its text. Running none of the user's code."""

import functools
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from .. import _origins as origins
from .._memory import foreign
from .._origins import loaded_globals
from .._process import identity
from .._values.holders.links import instance_dict, is_a
from .._values.holders.walk import QUICK_BUDGET, Walk

_REACHES_ANYTHING = frozenset({"eval", "exec", "globals", "locals", "get_ipython"})

_globals_of = functools.lru_cache(maxsize=4096)(loaded_globals)


@dataclass
class Reach:
    names: set[str] = field(default_factory=set)  # Of variables, whether or not they exist yet.
    identities: set[int] = field(default_factory=set)
    addresses: set[int] = field(default_factory=set)  # Of the memory of arrays and tensors.
    is_unbounded: bool = False


class _Follower:
    """Goes through the user's functions, classes and modules, but not through a library's globals."""

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self.reach = Reach()
        self._namespace = namespace

    def values_of(self, names: Iterable[str], scope: Mapping[str, Any]) -> list[Any]:
        is_notebook = scope is self._namespace or scope.get("__name__") == "__main__"
        if is_notebook:
            self.reach.names.update(names)
        self.reach.is_unbounded |= not _REACHES_ANYTHING.isdisjoint(names)
        # A function that was made in a declaration has a few globals of its own, in front of the notebook's.
        return [scope.get(name, self._namespace.get(name) if is_notebook else None) for name in names]

    def follow(self, values: list[Any], barriers: Iterable[object]) -> Reach:
        if not self.reach.is_unbounded:
            barriers = list(barriers)
            walk = Walk(self._look_into, barriers)
            walk.run([values], QUICK_BUDGET)  # Following more would take longer than recording a model.
            self.reach.identities = walk.seen.difference(map(identity, [*barriers, values]))
            self.reach.is_unbounded |= walk.is_partial
        return self.reach

    def _look_into(self, item: Any) -> Iterable[Any]:
        kind = type(item)
        if kind is FunctionType:
            own = [item.__closure__, item.__defaults__, item.__kwdefaults__, vars(item)]
            is_users = not origins.is_library_file(item.__code__.co_filename)
            return own + self.values_of(_globals_of(item.__code__), item.__globals__) if is_users else own
        if is_a(kind, (type, ModuleType)):
            members = instance_dict(item) or {}
            home = members.get("__name__" if is_a(kind, ModuleType) else "__module__")
            if not isinstance(home, str) or origins.is_library_module(home) or home.partition(".")[0] == "gpuws":
                return ()
            bases = [] if is_a(kind, ModuleType) else vars(type)["__bases__"].__get__(item)
            return [*bases, *(value for name, value in list(members.items()) if name != "__builtins__")]
        if (allocation := foreign.allocation_of(item)) is not None:
            self.reach.addresses.add(allocation.address)
        return [item.base] if kind is np.ndarray else ()


def reach_of_frames(frames: Iterable[FrameType], namespace: Mapping[str, Any], barriers: Iterable[object]) -> Reach:
    """What running code could get at, through its variables and the globals that it names."""
    follower, roots = _Follower(namespace), list[Any]()
    for frame in frames:
        roots += follower.values_of(_globals_of(frame.f_code), frame.f_globals)
        roots += list(frame.f_locals.values()) if frame.f_code.co_flags & inspect.CO_OPTIMIZED else ()
    return follower.follow(roots, barriers)


def reach_of(names: set[str], namespace: Mapping[str, Any], barriers: Iterable[object]) -> Reach:
    follower = _Follower(namespace)
    follower.reach.is_unbounded = "vars" in names  # At the top of a cell, and only there, vars() gives the namespace.
    return follower.follow(follower.values_of(names, namespace), barriers)


def reach_from(values: list[object]) -> Reach:
    """What these values lead to, as far as can be told quickly."""
    return _Follower({}).follow(list(values), ())
