"""Fingerprinting everything that a declaration reads."""

import collections
import contextlib
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import inspect
import itertools
import marshal
import os
import pathlib
import re
import weakref
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from .._memory import foreign
from .._memory.backend import Array, Backend
from .._process import identity, once
from . import files, origins, reads
from .lookup import Lookup, Undefined, items_of
from .reads import Extent, Reads
from .signature import Fingerprint

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_TIMES = (datetime.date, datetime.time, datetime.timedelta)
_BY_REPR = (range, slice, type(...), np.dtype, decimal.Decimal, fractions.Fraction, re.Pattern, *_TIMES)
_BY_REPR_NAMES = {"torch.dtype", "torch.device", "cupy.cuda.device.Device"}
_RECORD_NAMES = {"argparse.Namespace"}
_COMPILED_FUNCTIONS = {"ufunc", "cython_function_or_method", "fused_cython_function", "method_descriptor"}
_CALLED_UNSEEN = frozenset({"forward"})  # Besides the special methods.
_READS_ANYTHING = ("eval", "exec", "globals")
_DEEPEST = 40
_MOST_TEXTS = 10_000


def _serial_number(value: object) -> int:
    """Number an object without keeping it alive. An address alone could pass to its successor."""
    numbers: dict[int, tuple[object, int]] = once("object numbers", dict)
    key = identity(value)
    if key not in numbers:
        try:
            watch = weakref.ref(value, functools.partial(numbers.pop, key))
        except TypeError:
            return key
        numbers[key] = (watch, next(once("object counter", itertools.count)))
    return numbers[key][1]


def _type_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _read_only_memmap(array: Any) -> Any:
    """The outermost read-only `numpy.memmap` under an array, if any."""
    found = None
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and array.mode == "r" and array.filename:
            found = array
        array = array.base
    return found


def _digest(parts: list[bytes]) -> str:
    return xxhash.xxh3_64_hexdigest(marshal.dumps(parts, 2)) if parts else ""


class Reading:
    """One input. It holds the arrays that it found, so it must not outlive the declaration."""

    def __init__(self, label: str, survey: "Survey") -> None:
        self.label = label
        self.arrays: list[Array] = []  # Those whose elements are read.
        self._survey = survey
        self._value: list[bytes] = []
        self._objects: list[bytes] = []
        self._code: list[bytes] = []
        self._in_code = False  # Within code, data is part of the code: a change is reported, not rebuilt.
        self._seen_code: set[int] = set()
        self._path: list[int] = []

    def fingerprint(self, with_contents: bool) -> Fingerprint:
        sums = [b"%x" % self._survey.checksum(array) for array in self.arrays] if with_contents else []
        return Fingerprint(self.label, *map(_digest, (self._value, sums, self._objects, self._code)))

    def _note(self, *parts: Any) -> None:
        (self._code if self._in_code else self._value).append(marshal.dumps(parts, 2))

    @contextlib.contextmanager
    def _as_code(self) -> Iterator[None]:
        was, self._in_code = self._in_code, True
        try:
            yield
        finally:
            self._in_code = was

    def add(self, value: Any, extent: Extent = "all", from_library: bool = False) -> None:
        if identity(value) in self._path:
            self._note("cycle")
            return
        self._path.append(identity(value))
        try:
            if len(self._path) > _DEEPEST or not (self._add_data(value, extent) or self._add_code(value)):
                self.add_object(value, from_library)
        finally:
            self._path.pop()

    def add_object(self, value: object, from_library: bool = False) -> None:
        self._note("object")
        if not self._in_code and not from_library:
            self._objects.append(b"%d" % _serial_number(value))
            self._add_class(type(value))

    def _add_data(self, value: Any, extent: Extent) -> bool:
        kind = type(value)
        if foreign.family_of(kind):
            return self._add_array(value, extent)
        if extent == "length" and kind in (list, tuple, dict, set, str):
            self._note(len(value))
        elif kind in _SCALARS or isinstance(value, pathlib.PurePath):
            self._note(value if kind in _SCALARS else ("path", str(value)))
            self._survey.notice_texts([os.fspath(value)] if isinstance(value, str | os.PathLike) else [])
        elif isinstance(value, np.generic):
            self._note(value.dtype.str, value.tobytes())
        elif isinstance(value, enum.Enum):
            self._note(value.name)
            self.add(value.value)
        elif isinstance(value, _BY_REPR) or _type_name(kind) in _BY_REPR_NAMES:
            self._note(repr(value))
        elif base := next((b for b in (int, float, str, bytes, bytearray) if isinstance(value, b)), None):
            self._note(base.__repr__(value))
        else:
            return self._add_container(value)
        return True

    def _add_container(self, value: Any) -> bool:
        kind = type(value)
        if isinstance(value, list | tuple | collections.deque):
            self._add_items("tuple" if isinstance(value, tuple) else "list", list(value))
        elif isinstance(value, set | frozenset):
            self._add_items("set", sorted(value, key=self._sort_key))
        elif (entries := items_of(value)) is not None:
            self._add_items("dict", [part for entry in list(entries.items()) for part in entry])
        elif self._is_record(value):
            fields = {f.name: getattr(value, f.name, None) for f in _fields(value)}
            self._add_container(fields | getattr(value, "__dict__", {}))
            self._add_class(kind)
        else:
            return False
        return True

    def _is_record(self, value: object) -> bool:
        kind = type(value)
        return kind is SimpleNamespace or bool(_fields(value)) or _type_name(kind) in _RECORD_NAMES

    def _sort_key(self, item: object) -> Any:
        reading = Reading("", self._survey)
        reading.add(item)
        return reading._value, reading._objects, reading._code

    def _add_items(self, kind: str, items: list[Any]) -> None:
        self._note(kind, len(items))
        kinds = set(map(type, items))
        if kinds <= _SCALARS:
            self._note(items)
            self._survey.notice_texts([item for item in items if type(item) is str] if str in kinds else [])
        else:
            for item in items:
                self.add(item)

    def _add_array(self, value: Any, extent: Extent) -> bool:
        try:
            array: Any = foreign.as_native(value, self._survey.backend.xp)
        except (BufferError, RuntimeError, TypeError, ValueError):  # Sparse, quantised or without data.
            return False
        if array is None or array.dtype.hasobject:
            return False
        self._survey.arrays.append(array)
        self._note(array.shape[:1] if extent == "length" else (array.shape, array.dtype.name))
        if extent != "all" or self._in_code:
            return True
        self._note(array.dtype.str, array.flags.f_contiguous and not array.flags.c_contiguous)
        if (memmap := _read_only_memmap(array)) is not None:
            position = array.ctypes.data - memmap.ctypes.data + memmap.offset
            self._note(os.fspath(memmap.filename), files.file_stamp(memmap.filename), position, array.strides)
        else:
            self.arrays.append(array)
        if isinstance(value, np.ma.MaskedArray):
            self.add(np.ma.getmask(value))
        return True

    def _add_code(self, value: Any) -> bool:
        if isinstance(value, type) and origins.is_library_module(value.__module__):
            self._note(_type_name(value))  # Most often a dtype.
        elif isinstance(value, functools.partial):
            self.add((value.func, value.args, value.keywords))
        elif isinstance(value, MethodType):
            self.add((value.__func__, value.__self__))
        elif isinstance(value, BuiltinFunctionType) and not isinstance(value.__self__, ModuleType | None):
            self.add((value.__name__, value.__self__))
        elif isinstance(value, type | ModuleType) or _is_function(value):
            self._note("code")
            self._add_definition(value)
        else:
            return False
        return True

    def _add_definition(self, value: Any) -> None:
        if isinstance(value, type):
            self._add_class(value)
            return
        if identity(value) in self._seen_code:
            return
        self._seen_code.add(identity(value))
        if isinstance(value, FunctionType) and not origins.is_library_file(value.__code__.co_filename):
            self._add_function(value)
        elif isinstance(value, ModuleType) and not origins.is_library_module(value.__name__):
            with self._as_code():
                self.add({name: item for name, item in vars(value).items() if not name.startswith("__")})
        elif (wrapped := _wrapped(value)) is not None:
            self._add_definition(wrapped)
        else:
            with self._as_code():
                self._note(str(getattr(value, "__name__", "")))

    def _add_function(self, function: FunctionType) -> None:
        code = function.__code__
        found = reads.of_function(code, code.co_filename)
        self._survey.attributes |= found.attributes
        in_notebook = function.__globals__ is self._survey.namespace
        if in_notebook:
            self._survey.add_reads(found, function.__globals__)
        with self._as_code():
            self._note(origins.code_digest(code))
            self.add((function.__defaults__, function.__kwdefaults__))
            if not in_notebook:
                for _, extent, reached in self._survey.follow(found, function.__globals__):
                    self.add(reached.value, extent)
        for cell in function.__closure__ or ():
            with (
                contextlib.suppress(ValueError),
                contextlib.nullcontext() if in_notebook else self._as_code(),
            ):
                self.add(cell.cell_contents)

    def _add_class(self, kind: type) -> None:
        """Follow only the members that can be reached by name: another may mention anything."""
        if identity(kind) in self._seen_code:
            return
        self._seen_code.add(identity(kind))
        bases = [base for base in reversed(kind.__mro__) if not origins.is_library_module(base.__module__)]
        members = [(name, member) for base in bases for name, member in vars(base).items()]
        with self._as_code():
            while wanted := [(name, member) for name, member in members if self._is_reached(name, member)]:
                members = [(name, member) for name, member in members if not self._is_reached(name, member)]
                for name, member in wanted:
                    self._note(name)
                    self.add(_function_behind(member))

    def _is_reached(self, name: str, member: object) -> bool:
        if name.startswith("__") and name.endswith("__"):
            return isinstance(member, FunctionType) and name not in ("__repr__", "__str__", "__del__")
        return name in self._survey.attributes or not callable(_function_behind(member))


def _fields(value: object) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(value) if dataclasses.is_dataclass(value) and not isinstance(value, type) else ()


def _wrapped(value: object) -> Any:
    """What a decorator or a just-in-time compiler wraps."""
    wrapped = inspect.getattr_static(value, "__wrapped__", None) if callable(value) else None
    return wrapped if callable(wrapped) else None


def _is_function(value: object) -> bool:
    plain = isinstance(value, FunctionType | BuiltinFunctionType)
    return plain or type(value).__name__ in _COMPILED_FUNCTIONS or _wrapped(value) is not None


def _function_behind(member: object) -> object:
    if isinstance(member, property):
        return member.fget
    if isinstance(member, functools.cached_property):
        return member.func
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


class Survey:
    """All that one declaration reads, through the notebook's functions too."""

    def __init__(self, backend: Backend, namespace: Mapping[str, Any] | None) -> None:
        self.backend = backend
        self.namespace = namespace
        self.readings: dict[str, Reading] = {}
        self.arrays: list[Array] = []  # Also those of which only the layout is read.
        self.attributes = set(_CALLED_UNSEEN)
        self._texts: set[str] = set()
        self._spellings: list[tuple[Lookup, Reads]] = []
        self._checksums: dict[int, int] = {}

    def add_value(self, label: str, value: object) -> None:
        self.readings[label] = Reading(label, self)
        self.readings[label].add(value)

    def add_reads(self, found: Reads, scope: Mapping[str, Any]) -> None:
        self.attributes |= found.attributes
        self._spellings.append((Lookup(scope, found.rebound, self.backend.xp), found))
        for key, extent, reached in self.follow(found, scope):
            if key not in self.readings:
                reading = self.readings[key] = Reading(reached.label, self)
                from_library = reached.module is not None and origins.is_library_module(reached.module.__name__)
                reading.add(reached.value, extent, from_library)
        for name in _READS_ANYTHING:
            if name in found.globals and name not in scope:
                self.readings[name] = Reading(f"what {name}() reads", self)
                self.readings[name].add_object(eval)

    def follow(self, found: Reads, scope: Mapping[str, Any]) -> Iterator[tuple[str, Extent, Any]]:
        lookup = Lookup(scope, found.rebound, self.backend.xp)
        for read in found.paths:
            try:
                reached = lookup.follow(read)
            except Undefined:
                continue
            yield read.key, read.extent if reached.whole else "all", reached

    def checksum(self, array: Array) -> int:
        if identity(array) not in self._checksums:
            self._checksums[identity(array)] = self.backend.checksum(array)
        return self._checksums[identity(array)]

    def notice_texts(self, texts: list[str]) -> None:
        self._texts.update(texts[: max(_MOST_TEXTS - len(self._texts), 0)])

    def possible_paths(self) -> set[str]:
        spelled = (lookup.text(node) for lookup, found in self._spellings for node in found.texts)
        return self._texts | set(filter(None, spelled))

    def close(self) -> None:
        """Let go of the user's arrays now, rather than at the next collection."""
        for reading in self.readings.values():
            reading.arrays.clear()
        self.readings.clear()
        self.arrays.clear()
        self._spellings.clear()
