"""Following a read such as `cfg.sizes[:n]` to its value, without running any of the user's code."""

import ast
import collections
import contextlib
import inspect
import operator
import os
import pathlib
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from ... import _origins as origins
from ..._memory import foreign
from .syntax import MEMBER_ATTRIBUTES, Extent, Read, Reads, called_name, split_path, unparse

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
_CALLS: dict[str | None, Callable[..., Any]] = {"Path": pathlib.Path, "str": str, "int": int, "slice": slice}


class Undefined(Exception):
    """The read needs a name that has no value now."""


class _Unknowable(Exception):
    """Only running the user's code would tell."""


class Found(NamedTuple):
    label: str  # As much of the read as could be followed.
    value: Any
    rest: tuple[str | ast.expr, ...] = ()  # The steps that could not be.
    module: ModuleType | None = None  # The module that it was last taken from.

    @property
    def is_from_library(self) -> bool:
        return self.module is not None and origins.is_library_module(self.module.__name__)


def items_of(value: object) -> Mapping[Any, Any] | None:
    """The entries of a mapping that has nothing more to it than its entries."""
    if isinstance(value, dict | MappingProxyType) or value is os.environ:
        return value
    return value.data if isinstance(value, collections.UserDict) else None


class Lookup:
    def __init__(self, scope: Mapping[str, Any], rebound: frozenset[str], xp: ModuleType) -> None:
        self._scope = scope
        self._rebound = rebound
        self._xp = xp

    def follow(self, read: Read) -> Found:
        value = self._scope.get(read.root, _ABSENT)
        if value is _ABSENT:
            raise Undefined
        label, module = read.root, None
        for position, step in enumerate(read.steps):
            try:
                inner = self._attribute(value, step) if isinstance(step, str) else self._item(value, step)
            except _Unknowable:
                return Found(label, value, read.steps[position:], module)
            label += f".{step}" if isinstance(step, str) else unparse(ast.Subscript(ast.Name(""), step))
            module = value if isinstance(value, ModuleType) else None
            value = inner
        return Found(label, value, (), module)

    def _attribute(self, value: Any, name: str) -> Any:
        if isinstance(value, ModuleType):
            if name not in vars(value):
                raise Undefined  # Perhaps a submodule that is loaded on first use.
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
            entries = items_of(value)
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
        except (Undefined, _Unknowable):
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
        found = self.follow(Read("", root.id, steps, "all"))
        if found.rest:
            raise _Unknowable
        return found.value


def follow_all(found: Reads, scope: Mapping[str, Any], xp: ModuleType) -> Iterator[tuple[Read, Extent, Found]]:
    """Each read that is defined now, with how much it takes of the value that it leads to."""
    lookup = Lookup(scope, found.rebound, xp)
    for read in found.paths:
        try:
            reached = lookup.follow(read)
        except Undefined:
            continue
        is_as_written = all(_is_the_librarys(callee, scope, found) for callee in read.callees)
        yield read, _extent_of(reached, read.extent if is_as_written else "all"), reached


def _extent_of(reached: Found, written: Extent) -> Extent:
    match reached.rest:
        case ():
            return written
        case (ast.expr(),) if written in ("layout", "length"):  # As in zeros_like(w[key]), whichever key it is.
            return "members"
        case (ast.expr(), str(attribute), *_) if attribute in MEMBER_ATTRIBUTES:
            return "members"
    return "all"


def _is_the_librarys(callee: str, scope: Mapping[str, Any], found: Reads) -> bool:
    """Whether `len`, `xp.zeros_like` and the like are what they seem, and not a function of the user's."""
    root, dot, _ = callee.partition(".")
    value = scope.get(root, _ABSENT)
    if root in found.rebound:
        return False
    if value is _ABSENT:
        return True  # A builtin, or a module that has not been imported since the restart.
    module = value.__name__ if isinstance(value, ModuleType) else None if dot else getattr(value, "__module__", None)
    return origins.is_library_module(module)


def _is_plain(value: object) -> bool:
    if isinstance(value, slice):
        return _is_plain((value.start, value.stop, value.step))
    return all(map(_is_plain, value)) if type(value) is tuple else isinstance(value, _PLAIN)
