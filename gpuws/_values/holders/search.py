"""Searching for the chains of references that lead to some arrays."""

import collections
import functools
import gc
import sys
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from ... import _origins as origins
from ..._memory.backend import Array
from ..._process import identity, lasting_state
from .links import Link, is_a, is_library_class, links_to
from .walk import Walk

T = TypeVar("T")

_MOST_CHAINS = 24  # To any one array.
# These packages hold only IPython's hidden references, which are reported separately, or gpuws's own.
_MACHINERY_PACKAGES = {"sys", "__main__", "gpuws", "IPython", "ipykernel"}


class Root(NamedTuple):
    label: str
    value: Any
    module: str | None = None  # If set, `value` is this module's dict.
    release: str | None = None  # The line that lets go, if `del` would not.


class Chain(NamedTuple, Generic[T]):
    root: Root
    links: tuple[Link, ...]
    array: Array
    found: T


class SearchScope(Protocol):
    """Where a search starts, and what it must keep out of."""

    def variables(self) -> dict[str, Any]: ...

    def hidden_roots(self) -> list[Root]: ...

    def native_roots(self) -> list[Root]: ...

    def machinery(self) -> list[object]: ...


def _module_dicts() -> dict[str, dict[str, Any]]:
    """Each search needs them all, and PyTorch alone brings thousands, so they are read the quickest safe way."""
    is_module, members_of = functools.partial(type.__subclasscheck__, ModuleType), vars(ModuleType)["__dict__"].__get__
    return {name: members_of(module) for name, module in list(sys.modules.items()) if is_module(type(module))}


def near_modules(scope: SearchScope) -> set[str]:
    """The modules in which the user may have put something: their own, and those that a variable names."""
    named = {identity(value) for value in scope.variables().values() if type(value) is ModuleType}
    files = {name: members.get("__file__") for name, members in _module_dicts().items()}
    own = {name for name, file in files.items() if type(file) is str and not origins.is_library_file(file)}
    return own | {name for name, module in list(sys.modules.items()) if identity(module) in named}


def variable_roots(variables: Mapping[str, Any]) -> list[Root]:
    return [Root(name, value) for name, value in variables.items()]


def module_roots(variables: Mapping[str, Any], only: Iterable[str] | None) -> list[Root]:
    aliases = {identity(value): name for name, value in variables.items() if type(value) is ModuleType}
    dicts = _module_dicts()
    return [
        Root(aliases.get(identity(sys.modules.get(name)), name), dicts[name], module=name)
        for name in (dicts if only is None else only)
        if name in dicts
        and name.partition(".")[0] not in _MACHINERY_PACKAGES
        and dicts[name] is not dicts.get("__main__")
    ]


def _look_into(value: Any, is_quick: bool) -> list[Any]:
    kind = type(value)
    if kind is np.ndarray:
        return value.ravel().tolist() if value.dtype == object else []
    if is_a(kind, type):  # From one model, a library's classes would lead through most of that library.
        return [] if is_quick and is_library_class(value) else gc.get_referents(value)
    return gc.get_referents(value) if kind is FunctionType else []


class Search:
    """It enters no object twice, so it finds only the shortest ways to each. With a budget it is quick."""

    def __init__(self, scope: SearchScope, budget: int | None = None) -> None:
        barriers = [*_module_dicts().values(), sys.modules, *lasting_state().values(), *scope.machinery()]
        self._walk = Walk(functools.partial(_look_into, is_quick=budget is not None), barriers)
        self._budget = budget

    @property
    def is_partial(self) -> bool:
        return self._walk.is_partial

    def arrays(self, roots: list[Root]) -> Iterable[Array]:
        self._run(roots)
        return self._walk.all_arrays()

    def chains(self, roots: list[Root], match: Callable[[Array], T | None]) -> list[Chain[T]]:
        """`match` says what, if anything, an array is."""
        self._run(roots)
        tails: dict[int, list[tuple[tuple[Link, ...], Array, T]]] = {}  # From each object on to the arrays.
        for distance in reversed(range(len(self._walk.arrays))):
            for key, array in self._walk.arrays[distance].items():
                if (found := match(array)) is not None:
                    tails.setdefault(key, []).append(((), array, found))
            if distance and tails:
                shorter, tails, per_array = tails, {}, collections.Counter[int]()
                for parent, children in self._walk.referrers(distance, set(shorter)):
                    for child, link in links_to(parent, children):
                        for rest, array, found in shorter[child]:
                            per_array[identity(array)] += 1
                            if per_array[identity(array)] <= _MOST_CHAINS:
                                tails.setdefault(identity(parent), []).append(((link, *rest), array, found))
        return [Chain(root, *tail) for root in roots for tail in tails.get(identity(root.value), ())]

    def _run(self, roots: list[Root]) -> None:
        self._walk.seen -= {identity(root.value) for root in roots if root.module}
        self._walk.run([root.value for root in roots], self._budget)
