"""Digesting a value by its contents, so that an equal copy, or the same value in another process, digests alike.

A pickle will not do for this: it shows the order of sets, which strings are shared, and what is in caches. So the
objects that a pickle would visit are visited here, one level at a time, with all those of one type handled together.
That needs no recursion, and leaves the work on many small records to loops that run in C.
"""

import copyreg
import datetime
import decimal
import enum
import fractions
import importlib
import marshal
import operator
import os
import pathlib
import re
import uuid
from collections.abc import Callable, Iterable, Set
from itertools import chain, compress, count, islice
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import xxhash

from .. import _origins as origins
from .._memory.backend import Array
from .._process import gc_disabled, identity
from . import canonical, code
from .adapters import arrays, modules
from .canonical import Comparer, SetOrder, by_reduction, form_for
from .code import own_variables
from .pickling import Unstorable, has_default_reduction, own_attributes
from .reducer import SCALARS
from .regions import SMALL_BYTES, Elements, place_of

Checksum = Callable[[Array], int]

_TEXTS = frozenset({str, bytes})
_LONG_TEXT = 1024
_LONGEST_FLAT_TUPLE = 16
_MOST_TEXTS = 10_000
_TIMES = (datetime.date, datetime.datetime, datetime.time, datetime.timedelta)
_NUMBERS = (decimal.Decimal, fractions.Fraction, np.generic, range, slice, type(...))
_LABELS = (datetime.tzinfo, enum.Enum, np.dtype, pathlib.PurePath, re.Pattern, uuid.UUID)
_SPELLED_OUT = {"torch.dtype", "torch.device", "torch.layout", "torch.memory_format", "cupy.cuda.device.Device"}


def type_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def is_immutable(kind: type) -> bool:
    """Whether this is a type of small values, of which it cannot matter whether two equal ones are the same object."""
    pandas_dtype = origins.library_class("pandas.api.extensions", "ExtensionDtype")
    return issubclass(kind, (_TIMES, _NUMBERS, _LABELS, MethodType, pandas_dtype)) or type_name(kind) in _SPELLED_OUT


def _feed(digest: xxhash.xxh3_128, facts: Any) -> None:
    digest.update(marshal.dumps(facts, 2))  # Later versions of the format show which objects are shared.


class Summary:
    """What one traversal found. It holds parts of the value, so it must not outlive the comparison."""

    def __init__(self) -> None:
        self.structure = xxhash.xxh3_128()  # Types, keys, lengths, shapes, and which object refers to which.
        self.values = xxhash.xxh3_128()  # Numbers and text.
        self.names = xxhash.xxh3_128()  # Those of the definitions.
        self.arrays: list[tuple[object, Elements]] = []  # They are yet to be read.
        self.small_arrays: list[Array] = []  # These are among the values.
        self.mapped_files: list[str] = []  # Those that read-only arrays lie in.
        self.definitions: list[Any] = []  # Functions, modules and the user's classes. They are not looked into.
        self.kinds: dict[type, None] = {}  # The types of the objects that were looked into, but for the commonest.
        self.set_aside: list[Any] = []
        self.texts: list[str] = []
        self.is_partial = False  # Hooks that cannot be pickled were left out.
        self.has_passed_over = False


def sum_of(found: Elements, checksum: Checksum) -> tuple[int, bool]:
    """A checksum goes through an array in the order of its memory, so that order is part of the result."""
    if 0 in found.shape:
        return 0, False
    array = found.read()
    return checksum(array), bool(array.flags.f_contiguous and not array.flags.c_contiguous)


class _Group(NamedTuple):
    """How the objects of one type, or of several that are alike, are digested."""

    label: str
    open: Callable[["Digester", list[Any]], Iterable[Any]]  # It notes what they are, and gives their children.
    is_numbered: bool = True  # Whether an object that is met again is noted as such, and not opened again.


class Digester:
    """Visits each object once over all its traversals. Objects whose type `sets_aside` picks are only listed.

    Any other object whose identity is in `passes_over` counts only as being there.
    """

    def __init__(
        self,
        sets_aside: Callable[[type], bool] = lambda kind: False,
        comparer: Comparer | None = None,
        passes_over: Set[int] = frozenset(),
    ) -> None:
        self._sets_aside = sets_aside
        self._passes_over = passes_over
        self._comparer = comparer or Comparer()
        self._groups = dict(_BUILT_IN_GROUPS)
        self._may_be_functions: set[type] = set()
        self._numbers: dict[int, int] = {}
        self._visited: list[list[Any]] = []  # It keeps what reducing makes alive, so that no identity is used twice.
        self._visits = 0
        self._long_texts: dict[int, tuple[object, tuple[bytes]]] = {}
        self._set_order = SetOrder(self._numbers)
        self._summary = Summary()

    def summarise(self, roots: list[Any]) -> Summary:
        """If some part cannot be taken apart, this raises what that part did, and counts nothing as visited."""
        summary = self._summary = Summary()
        known, visits, left_out = len(self._numbers), self._visits, len(self._comparer.left_out)
        try:
            with gc_disabled():
                while roots:
                    roots = self._next_level(roots)
        except BaseException:
            while len(self._numbers) > known:
                self._numbers.popitem()
            self._visits = visits
            raise
        summary.is_partial = any(part != modules.COMPILED for _, part in self._comparer.left_out[left_out:])
        return summary

    def _next_level(self, level: list[Any]) -> list[Any]:
        if self._passes_over and not self._passes_over.isdisjoint(map(identity, level)):
            level = list(map(self._unless_passed_over, level))
        kinds = list(map(type, level))
        groups = {kind: self._groups.get(kind) or self._group_for(kind) for kind in dict.fromkeys(kinds)}
        if unsure := self._may_be_functions.intersection(groups):
            kinds = [
                FunctionType if k in unsure and code.is_function(v) else k for k, v in zip(kinds, level, strict=True)
            ]
            groups = {kind: self._groups[kind] for kind in dict.fromkeys(kinds)}
        for kind, group in groups.items():
            if kind not in _BUILT_IN_GROUPS and group is not _SET_ASIDE:
                self._summary.kinds[kind] = None
        positions = {group: position for position, group in enumerate(dict.fromkeys(groups.values()))}
        batches = [level]
        if len(positions) > 1:
            batches = [[] for _ in positions]
            choices = list(map({kind: positions[group] for kind, group in groups.items()}.__getitem__, kinds))
            for choice, value in zip(choices, level, strict=True):
                batches[choice].append(value)
            _feed(self._summary.structure, choices)
        children: list[Any] = []
        for group, batch in zip(positions, batches, strict=True):
            _feed(self._summary.structure, (group.label, len(batch)))
            if batch := self._first_visits(batch) if group.is_numbered else batch:
                children += group.open(self, batch)
        return children

    def _unless_passed_over(self, value: object) -> object:
        if identity(value) not in self._passes_over or self._sets_aside(type(value)):
            return value
        self._summary.has_passed_over = True
        return "passed over"

    def _first_visits(self, batch: list[Any]) -> list[Any]:
        first, self._visits = self._visits, self._visits + len(batch)
        numbers = list(map(self._numbers.setdefault, map(identity, batch), count(first)))
        _feed(self._summary.structure, numbers)
        self._visited.append(batch)
        return list(compress(batch, map(operator.eq, numbers, count(first))))

    def _group_for(self, kind: type) -> _Group:
        label = type_name(kind)
        if issubclass(kind, type | ModuleType):
            group = _CODE
        elif self._sets_aside(kind):
            group = _SET_ASIDE
        elif label in _SPELLED_OUT or kind in _TIMES:
            group = _Group(label, Digester._open_spelled_out, is_numbered=False)
        elif issubclass(kind, np.generic) and kind is not np.void:
            group = _Group(label, Digester._open_numpy_scalars, is_numbered=False)
        elif form_for(kind) is None and canonical.reader_for(kind):
            group = _Group(label, Digester._open_arrays)
        else:
            # A user's subclass may have attributes that lead back to it.
            is_value = is_immutable(kind) and (
                issubclass(kind, enum.Enum) or origins.is_library_module(kind.__module__)
            )
            group = _Group(label, Digester._open_objects, is_numbered=not is_value)
        is_callable = any("__call__" in vars(base) for base in kind.__mro__)
        if is_callable and group is not _CODE and not modules.is_module_type(kind):
            self._may_be_functions.add(kind)
        self._groups[kind] = group
        return group

    def _open_scalars(self, scalars: list[Any]) -> Iterable[Any]:
        texts = list(compress(scalars, map(_TEXTS.__contains__, map(type, scalars))))
        if max(map(len, texts), default=0) > _LONG_TEXT:  # Many records may share it.
            scalars = [self._shortened(s) if type(s) in _TEXTS and len(s) > _LONG_TEXT else s for s in scalars]
        self._notice_texts(texts)
        _feed(self._summary.values, scalars)
        return ()

    def _shortened(self, text: str | bytes) -> tuple[bytes]:
        if identity(text) not in self._long_texts:
            self._long_texts[identity(text)] = (text, (xxhash.xxh3_128_digest(marshal.dumps(text, 2)),))
        return self._long_texts[identity(text)][1]

    def _notice_texts(self, scalars: list[Any]) -> None:
        texts = self._summary.texts
        texts += islice(
            (text for text in scalars if type(text) is str and len(text) <= _LONG_TEXT), _MOST_TEXTS - len(texts)
        )

    def _open_lists(self, sequences: list[Any]) -> Iterable[Any]:
        _feed(self._summary.structure, list(map(len, sequences)))
        return chain.from_iterable(sequences)

    def _open_tuples(self, tuples: list[Any]) -> Iterable[Any]:
        """Python shares equal constants when it sees fit, so a short tuple of scalars is opened each time it is met."""
        is_flat = [len(items) <= _LONGEST_FLAT_TUPLE and SCALARS.issuperset(map(type, items)) for items in tuples]
        _feed(self._summary.structure, is_flat)
        nested = self._first_visits(list(compress(tuples, map(operator.not_, is_flat))))
        return self._open_lists([*compress(tuples, is_flat), *nested])

    def _open_sets(self, sets: list[Any]) -> Iterable[Any]:
        return self._open_lists(list(map(self._set_order.sorted, sets)))

    def _open_dicts(self, dicts: list[Any]) -> Iterable[Any]:
        keys, values = list(self._open_lists(dicts)), chain.from_iterable(map(dict.values, dicts))
        if not SCALARS.issuperset(map(type, keys)):
            return chain(keys, values)
        _feed(self._summary.structure, keys)
        self._notice_texts(keys[:_MOST_TEXTS])
        return values

    def _open_spelled_out(self, values: list[Any]) -> Iterable[Any]:
        zones = [value.tzinfo for value in values] if hasattr(values[0], "tzinfo") else []
        if any(zones):  # The text of a time zone may show its address.
            values = [value.replace(tzinfo=None) for value in values]
        _feed(self._summary.values, list(map(repr, values)))
        return zones

    def _open_numpy_scalars(self, scalars: list[Any]) -> Iterable[Any]:
        if isinstance(scalars[0], np.str_):
            return map(str, scalars)
        _feed(self._summary.values, [(canonical.dtype_label(scalar.dtype), scalar.tobytes()) for scalar in scalars])
        return ()

    def _open_arrays(self, batch: list[Any]) -> Iterable[Any]:
        kind, summary = type(batch[0]), self._summary
        read: Any = canonical.reader_for(kind)
        layouts, children = list[object](), list[object]()
        for array in batch:
            try:
                found, rest = read(array)
            except canonical.NotDense:
                found, rest = None, by_reduction(array, self._comparer)
            rest = self._comparer.state_of(kind, rest) or None
            layouts.append((found and found[:2], rest is None))
            children += [] if rest is None else [rest]
            if found and not (issubclass(kind, np.ndarray) and self._add_host_array(found.read())):
                summary.arrays.append((array, found))
        _feed(summary.structure, layouts)
        return children

    def _add_host_array(self, array: Array) -> bool:
        """False if it needs a checksum. One that lies in a read-only file counts as its place in that file."""
        mapping = arrays.file_under(array) if array.base is not None else None
        if mapping is not None and mapping.mode == "r":
            position = place_of(array)[0] - place_of(mapping)[0] + mapping.offset
            self._summary.mapped_files.append(filename := os.fspath(mapping.filename))
            _feed(self._summary.values, (filename, position, array.strides))
        elif array.nbytes < SMALL_BYTES:
            _feed(self._summary.values, array.tobytes())
            self._summary.small_arrays.append(array)
        else:
            return False
        return True

    def _open_objects(self, objects: list[Any]) -> Iterable[Any]:
        kind = type(objects[0])
        form = form_for(kind)
        if form is None and len(objects) > 1 and (children := self._open_records(kind, objects)) is not None:
            return children
        return [(form or by_reduction)(value, self._comparer) for value in objects]

    def _open_records(self, kind: Any, records: list[Any]) -> Iterable[Any] | None:
        """A quicker way for instances that are no more than their fields. None if these are more."""
        if not has_default_reduction(kind) or kind.__getstate__ is not object.__getstate__:
            return None
        if issubclass(kind, tuple):
            return None if kind.__dictoffset__ else self._open_lists([tuple.__add__((), items) for items in records])
        reduction = self._comparer.reduce(records[0])
        if reduction[:2] != (vars(copyreg)["__newobj__"], (kind,)) or any(reduction[3:]):
            return None
        slots = [m for base in kind.__mro__ for m in vars(base).values() if type(m) is MemberDescriptorType]
        try:
            fields = [list(map(slot.__get__, records)) for slot in slots]
        except AttributeError:  # A slot is empty.
            return None
        tables: list[Any] = list(map(own_attributes, records)) if kind.__dictoffset__ else []
        plans = {self._comparer.lasting_names(kind, names) for names in set(map(tuple, tables))}
        if len(plans) > 1:
            return [*chain.from_iterable(fields), *(self._comparer.state_of(kind, table) for table in tables)]
        names = next(iter(plans), ())
        _feed(self._summary.structure, ([slot.__name__ for slot in slots], names))
        return chain(*fields, *(map(operator.itemgetter(name), tables) for name in names))

    def _open_code(self, definitions: list[Any]) -> Iterable[Any]:
        for definition in definitions:
            kind = type(definition)
            if issubclass(kind, type) and origins.is_library_module(definition.__module__):
                _feed(self._summary.values, type_name(definition))  # Most often it is a dtype.
            elif kind is CodeType:
                _feed(self._summary.names, origins.code_digest(definition))
            else:
                name = vars(definition).get("__name__") if issubclass(kind, ModuleType) else _name_of(definition)
                _feed(self._summary.names, str(name))
                self._summary.definitions.append(definition)
        return ()

    def _set_aside(self, objects: list[Any]) -> Iterable[Any]:
        self._summary.set_aside += objects
        return ()


def _name_of(definition: Any) -> str:
    name = getattr(definition, "__qualname__", None) or getattr(definition, "__name__", "")
    return f"{getattr(definition, '__module__', '')}.{name}"


_CODE = _Group("code", Digester._open_code)
_SET_ASIDE = _Group("object", Digester._set_aside)
_BUILT_IN_GROUPS: dict[type, _Group] = {
    **dict.fromkeys(SCALARS, _Group("scalar", Digester._open_scalars, is_numbered=False)),
    tuple: _Group("tuple", Digester._open_tuples, is_numbered=False),
    list: _Group("list", Digester._open_lists),
    dict: _Group("dict", Digester._open_dicts),
    set: _Group("set", Digester._open_sets),
    frozenset: _Group("frozenset", Digester._open_sets),
    np.ndarray: _Group("numpy.ndarray", Digester._open_arrays),
    FunctionType: _CODE,
    CodeType: _CODE,
}


def fingerprint(value: object, checksum: Checksum, ignores: Callable[[type], bool] = lambda kind: False) -> str:
    """Raises `Unstorable` if a part cannot be taken apart. Named functions and classes count by their names alone."""
    digester, structure, contents = Digester(ignores), xxhash.xxh3_128(), xxhash.xxh3_128()
    roots = [value]
    while roots:
        try:
            summary = digester.summarise(roots)
        except MemoryError:
            raise
        except Exception as error:
            raise Unstorable(f"This {type(value).__name__} has a part that cannot be compared ({error}).") from None
        structure.update(summary.structure.digest())
        sums = [sum_of(found, checksum) for _, found in summary.arrays]
        _feed(contents, (structure.digest(), summary.values.digest(), summary.names.digest(), sums))
        roots = [part for definition in summary.definitions for part in _stored_parts(definition)]
    return contents.hexdigest()


def _stored_parts(definition: Any) -> list[object]:
    """What a skeleton holds of a function that it cannot find by name."""
    if type(definition) is not FunctionType or code.current_version(definition) is not None:
        return []
    own = own_variables(definition.__globals__, code.names_in(definition.__code__)).values()
    # A declaration's `xp` stops being its own when the notebook imports that too, which is no change.
    captured = code.captured_by(definition) + [value for value in own if type(value) is not ModuleType]
    return [definition.__code__, definition.__defaults__, definition.__kwdefaults__, captured]


class _Nowhere:
    def write(self, data: object) -> None:
        pass


def texts_in(value: object) -> set[str]:
    found: set[str] = set()

    def notice(part: object) -> int | None:
        if isinstance(part, str | pathlib.PurePath):
            found.add(os.fspath(part))
            return 0  # A path would otherwise be pickled as its steps, each of which might name another directory.
        return None

    finder = type(
        "TextFinder", (importlib.import_module("cloudpickle").Pickler,), {"persistent_id": staticmethod(notice)}
    )
    finder(_Nowhere(), protocol=5, buffer_callback=lambda buffer: None).dump(value)
    return found
