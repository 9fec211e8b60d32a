"""Trying out the classes that pickle themselves, while the live object still works.

Pickle's default keeps every attribute. A class with its own `__reduce__` or `__getstate__` may lose some, or fail to
load, and nothing would show that until a restart. So a copy is made, on the same arrays, and compared with the
original. What the copy lacks is stored as well. If it fails to load, or has other values, the object is refused.
"""

import gc
import io
import pickle
import weakref
from types import FunctionType
from typing import Any, NamedTuple

from .. import _origins as origins
from .._process import identity
from .adapters import modules, tensors
from .canonical import lasting_names
from .digest import Digester
from .generators import global_state
from .generators.kinds import is_generator_type
from .pickling import PROTOCOL, Reduction, has_default_reduction, own_attributes, with_attributes
from .reducer import Reducer, stays_in_place


class NotWhole(Exception):
    def __init__(self, cause: str, value: object) -> None:
        super().__init__(cause)
        self.identity = identity(value)


class _Findings(NamedTuple):
    tried: set[str]  # The attributes that instances of a class had when they were tried.
    lost: set[str]  # Those that their copies lacked, or in which they had other parameters.


_FINDINGS: weakref.WeakKeyDictionary[type, _Findings] = weakref.WeakKeyDictionary()


class Trial:
    """Serves one traversal. A class is tried once, and again when an instance has an attribute that is new."""

    def __init__(self) -> None:
        self._reducer = Reducer(probes_models=True)
        self._due: list[tuple[object, list[str]]] = []  # Each with the attributes whose values are to be compared.
        self._seen: set[tuple[type, tuple[str, ...]]] = set()

    def completed(self, value: object, reduction: tuple[Any, ...]) -> Reduction:
        """The reduction, with the attributes that it is known to lose. The object is noted if it has to be tried."""
        kind, attributes = type(value), own_attributes(value) or {}
        state, names = reduction[2] if len(reduction) > 2 else None, tuple(attributes)
        has_setstate, findings = hasattr(kind, "__setstate__"), _FINDINGS.get(kind)
        # State that names its attributes leaves out the rest on purpose, to make them afresh. Without such state a
        # constructor may reset a counter, which only shows once it has counted, so those objects are tried each time.
        is_named = type(state) is dict or (state is not None and not has_setstate)
        compared = [] if is_named else [name for name in names if not str(name).startswith("_")]
        if compared and (stays_in_place(value) or is_generator_type(kind)):  # Their state is known to be whole.
            compared = []
        if compared or not ((findings and findings.tried.issuperset(names)) or (kind, names) in self._seen):
            self._seen.add((kind, names))
            if _can_copy(value, self._reducer):
                self._due.append((value, compared))
            else:
                is_all = type(state) is dict and has_default_reduction(kind) and not has_setstate
                findings = _note(value, [name for name in names if is_all and name not in (state or ())])
        lost = {name: attributes[name] for name in names if name in findings.lost} if findings else {}
        added = {name: part for name, part in lost.items() if self._reducer.can_store(part)}
        return with_attributes(reduction, added) if added else reduction

    def run(self) -> bool:
        """Say whether more attributes were found to be lost, so that the value has to be pickled again."""
        if not self._due:
            return False
        positions = global_state.capture()  # A constructor may draw random numbers.
        try:
            return self._compare_copies()
        finally:
            self._due.clear()
            if global_state.capture() != positions:
                global_state.restore(positions)
            gc.collect(0)  # A copy with a cycle would count as another user of the value's arrays.

    def _compare_copies(self) -> bool:
        stream, has_lost_more = io.BytesIO(), False
        pickler = _CopyingPickler(stream, self._reducer)
        for value, _ in self._due:
            pickler.dump(value)
        stream.seek(0)
        unpickler = _CopyingUnpickler(stream)
        unpickler.shared = pickler.shared
        for value, compared in self._due:
            try:
                copied = own_attributes(unpickler.load()) or {}
            except Exception as error:
                if isinstance(error, (MemoryError, origins.library_class("torch", "OutOfMemoryError"))):
                    break  # No room for a copy is no fault of the object's.
                raise NotWhole(f"loading it fails with {type(error).__name__}: {error}", value) from None
            attributes = own_attributes(value) or {}
            lost = [name for name, part in attributes.items() if name not in copied or _is_cut_off(part, copied[name])]
            for name in compared:
                if name not in lost and not _are_alike(attributes[name], copied[name]):
                    raise NotWhole(f"its own pickling loses the value of {name}", value)
            known = len(_FINDINGS[type(value)].lost) if type(value) in _FINDINGS else 0
            has_lost_more |= len(_note(value, lost).lost) > known
        return has_lost_more


def _note(value: object, lost: list[str]) -> _Findings:
    findings = _FINDINGS.setdefault(type(value), _Findings(set(), set()))
    findings.tried.update(own_attributes(value) or ())
    findings.lost.update(lasting_names(type(value), [name for name in lost if type(name) is str]) if lost else ())
    return findings


def _can_copy(value: object, reducer: Reducer) -> bool:
    """A copy of an object that owns something outside the process might reopen, close or delete that."""
    attributes = own_attributes(value) if reducer.rules[type(value)].needs_trial else None
    has_finalizer = type(getattr(type(value), "__del__", None)) is FunctionType
    return not has_finalizer and all(map(reducer.can_store, (attributes or {}).values()))


def _is_cut_off(original: Any, copy: object) -> bool:
    """Whether a copy has other parameters than the original, which an optimizer would go on training."""
    items = original.values() if type(original) is dict else original if type(original) in (list, tuple) else [original]
    if original is copy or not any(map(modules.is_trained_type, set(map(type, items)))):
        return False
    theirs, ours = (Digester(tensors.is_parameter_type).summarise([each]).set_aside for each in (copy, original))
    return not set(map(identity, ours)) <= set(map(identity, theirs))


def _are_alike(original: object, copy: object) -> bool:
    """Large arrays are compared by their layout alone, since the device may be busy with them."""
    summaries = [] if original is copy else [Digester().summarise([each]) for each in (original, copy)]
    return len({(summary.structure.digest(), summary.values.digest()) for summary in summaries}) < 2


def _shared(position: int) -> None:
    """Stands in the pickle for the unpickler's own way to find a shared object."""


class _CopyingPickler(pickle.Pickler):
    """Arrays, code and whatever must not be copied are shared with the copy."""

    def __init__(self, stream: io.BytesIO, reducer: Reducer) -> None:
        super().__init__(stream, PROTOCOL)
        self._reducer = reducer
        self.shared: list[object] = []

    def reducer_override(self, value: object) -> Any:
        if value is _shared:
            return NotImplemented
        if self._reducer.rules[type(value)].is_copied and _can_copy(value, self._reducer):
            reduction = self._reducer.reduce(value)
            if not isinstance(reduction, str):
                return with_attributes(reduction, {})  # So its state is set as a skeleton's would be.
        self.shared.append(value)
        return _shared, (len(self.shared) - 1,)


class _CopyingUnpickler(pickle.Unpickler):
    shared: list[object]

    def find_class(self, module: str, name: str) -> Any:
        return self.shared.__getitem__ if module == __name__ else super().find_class(module, name)
