"""Following a read such as `cfg.sizes[:n]` to its value, without running any of the user's code."""

import ast
import collections
import contextlib
import inspect
import operator
import os
import pathlib
import sys
from collections.abc import Callable, Mapping
from types import MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from ... import _origins as origins
from ..._memory import foreign
from ..._values.adapters import modules
from ..._values.reducer import SCALARS
from .syntax import MEMBER_ATTRIBUTES, Extent, Read, Steps, called_name, split_path, unparse

_ABSENT = object()
_LAYOUT_ATTRIBUTES = {"shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "device"}
_FIELD_DESCRIPTORS = (MemberDescriptorType, type(vars(collections.namedtuple("_", "field"))["field"]))
_PLAIN = (int, float, str, type(None), type(...), np.integer, pathlib.PurePath)
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
}
_ITERATING = ("__iter__", "__getitem__", "items", "keys", "values")
_LISTING_PARAMETERS = ("parameters", "named_parameters", "named_modules")
_MEMBER_DETAILS = ("dtype", "device", "requires_grad")
_CALLS: dict[str | None, Callable[..., Any]] = {"Path": pathlib.Path, "str": str, "int": int, "slice": slice}


class _Undefined(Exception):
    """The read needs a name that has no value now."""


class _Unknowable(Exception):
    """Only running the user's code would tell."""


class Input(NamedTuple):
    """The value that a read leads to."""

    label: str  # As much of the read as could be followed.
    value: Any
    extent: Extent = "all"
    is_from_library: bool = False  # It is an attribute of a library's module.

    def part_read(self) -> object:
        """Plain data that stands for what is read, or the whole value unless its type makes that certain."""
        value, extent, kind = self.value, self.extent, type(self.value)
        if extent == "length" and kind in (list, tuple, dict, set, str):
            return ["length", len(value)]
        if extent in ("length", "layout") and foreign.family_of(kind):
            return ["length", *value.shape[:1]] if extent == "length" else ["layout", str(value.dtype), *value.shape]
        if extent == "keys" and issubclass(kind, dict) and not _overrides(kind, _ITERATING):
            return ["keys", *value]
        if extent == "members" and issubclass(kind, dict | list | tuple) and not _overrides(kind, _ITERATING):
            members = list(value.items() if issubclass(kind, dict) else enumerate(value))
        elif extent == "parameters" and modules.is_module(value) and not _overrides(kind, _LISTING_PARAMETERS):
            members = list(value.named_parameters())
        else:
            return value
        if not all(type(key) in SCALARS and foreign.family_of(type(array)) for key, array in members):
            return value
        return [[key, *a.shape, *(str(getattr(a, name, None)) for name in _MEMBER_DETAILS)] for key, a in members]


def _overrides(kind: type, methods: tuple[str, ...]) -> bool:
    own = (base for base in kind.__mro__ if not origins.is_library_module(base.__module__))
    return any(method in vars(base) for base in own for method in methods)


def _items_of(value: object) -> Mapping[Any, Any] | None:
    """The entries of a mapping that has nothing more to it than its entries."""
    if isinstance(value, dict | MappingProxyType) or value is os.environ:
        return value
    return value.data if isinstance(value, collections.UserDict) else None


class Lookup:
    def __init__(self, scope: Mapping[str, Any], rebound: frozenset[str], xp: ModuleType) -> None:
        self._scope = scope
        self._rebound = rebound
        self._xp = xp

    def follow(self, read: Read) -> Input | None:
        """None if it needs a name that has no value now."""
        try:
            found, rest = self._follow(read.root, read.steps)
        except _Undefined:
            return None
        extent = read.extent if all(map(self._is_the_librarys, read.callees)) else "all"
        match rest:
            case ():
                return found._replace(extent=extent)
            case (ast.expr(),) if extent in ("layout", "length"):  # As in zeros_like(w[key]), whichever key it is.
                return found._replace(extent="members")
            case (ast.expr(), str(attribute), *_) if attribute in MEMBER_ATTRIBUTES:
                return found._replace(extent="members")
        return found

    def _follow(self, root: str, steps: Steps) -> tuple[Input, Steps]:
        """Also gives the steps that could not be taken."""
        if (value := self._scope.get(root, _ABSENT)) is _ABSENT:
            raise _Undefined
        found = Input(root, value)
        for position, step in enumerate(steps):
            try:
                inner = self._attribute(found.value, step) if isinstance(step, str) else self._item(found.value, step)
            except _Unknowable:
                return found, steps[position:]
            if inner is sys.modules:  # It grows with every import, and imports are no inputs.
                return found, steps[position:]
            label = found.label + (f".{step}" if isinstance(step, str) else unparse(ast.Subscript(ast.Name(""), step)))
            is_from_library = isinstance(found.value, ModuleType) and origins.is_library_module(found.value.__name__)
            found = Input(label, inner, "all", is_from_library)
        return found, ()

    def _is_the_librarys(self, callee: str) -> bool:
        """Whether `len`, `xp.zeros_like` and the like are what they seem, and not a function of the user's."""
        root, dot, _ = callee.partition(".")
        if root in self._rebound:
            return False
        if (value := self._scope.get(root, _ABSENT)) is _ABSENT:
            return True  # A builtin, or a module that has not been imported since the restart.
        if isinstance(value, ModuleType):
            return origins.is_library_module(value.__name__)
        return not dot and origins.is_library_module(getattr(value, "__module__", None))

    def _attribute(self, value: Any, name: str) -> Any:
        if isinstance(value, ModuleType):
            if name not in vars(value):  # Perhaps it is loaded on first use.
                raise _Undefined if origins.is_library_module(value.__name__) else _Unknowable
            return vars(value)[name]
        if foreign.family_of(type(value)):
            if name not in _LAYOUT_ATTRIBUTES or callable(found := getattr(value, name, None)):
                raise _Unknowable
            return str(found) if name in ("dtype", "device") else found
        found = inspect.getattr_static(value, name, _ABSENT)
        if isinstance(found, _FIELD_DESCRIPTORS) and not isinstance(value, type):
            with contextlib.suppress(AttributeError):
                return found.__get__(value)
        is_method_or_property = hasattr(type(found), "__get__") and (
            isinstance(value, type) or found is inspect.getattr_static(type(value), name, _ABSENT)
        )
        if found is _ABSENT or is_method_or_property:
            raise _Unknowable
        return found

    def _item(self, value: Any, step: ast.expr) -> Any:
        index = self.evaluate(step)
        try:
            if foreign.family_of(type(value)) and not isinstance(value, np.ma.MaskedArray):
                parts = index if isinstance(index, tuple) else (index,)
                if any(isinstance(part, bool | tuple) for part in parts):  # These would gather a copy.
                    raise _Unknowable
                # With the ellipsis, even a single element comes as a view.
                array: Any = foreign.as_native(value, self._xp)
                return array[parts if ... in parts else (*parts, ...)]
            if type(value) in (list, str, range) or isinstance(value, tuple):
                return value[index]
            entries = _items_of(value)
            if entries is not None and index in entries:
                return dict.__getitem__(entries, index) if isinstance(entries, dict) else entries[index]
            if type(value) is dict or value is os.environ:
                return ("no such key",)
        except (BufferError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
            pass
        raise _Unknowable

    def evaluate(self, node: ast.expr | None) -> Any:
        """Compute an index or a file name from plain values."""
        try:
            return self._evaluate(node)
        except (ArithmeticError, KeyError, RecursionError, TypeError, ValueError):
            raise _Unknowable from None

    def text(self, node: ast.expr) -> str | None:
        try:
            value = self.evaluate(node)
        except (_Undefined, _Unknowable):
            return None
        return os.fspath(value) if isinstance(value, str | pathlib.PurePath) else None

    def _evaluate(self, node: ast.expr | None) -> Any:
        each = self._evaluate
        match node:
            case None:
                return None
            case ast.Constant(value):
                return value
            case ast.Tuple(elements):
                return tuple(map(each, elements))
            case ast.Slice(lower, upper, step):
                return slice(each(lower), each(upper), each(step))
            case ast.UnaryOp(sign, operand):
                return _OPERATORS[type(sign)](each(operand))
            case ast.BinOp(left, sign, right):
                return _OPERATORS[type(sign)](each(left), each(right))
            case ast.JoinedStr(parts):
                return "".join(map(each, parts))
            case ast.FormattedValue(value, -1, spec):
                return format(each(value), each(spec) or "")
            case ast.Call(ast.Name("len"), [argument], []):
                sized = self._named(argument)
                if type(sized) in (list, tuple, dict, str) or foreign.family_of(type(sized)):
                    return len(sized)
            case ast.Call(function, arguments, []):
                is_join = ast.unparse(function).endswith("path.join")
                return (os.path.join if is_join else _CALLS[called_name(node)])(*map(each, arguments))
            case ast.Name() | ast.Attribute() | ast.Subscript():
                if _is_plain(named := self._named(node)):
                    return named
        raise _Unknowable

    def _named(self, node: ast.expr) -> Any:
        root, steps = split_path(node)
        if not isinstance(root, ast.Name) or root.id in self._rebound:
            raise _Unknowable
        found, rest = self._follow(root.id, steps)
        if rest:
            raise _Unknowable
        return found.value


def _is_plain(value: object) -> bool:
    if isinstance(value, slice):
        return _is_plain((value.start, value.stop, value.step))
    return all(map(_is_plain, value)) if type(value) is tuple else isinstance(value, _PLAIN)
