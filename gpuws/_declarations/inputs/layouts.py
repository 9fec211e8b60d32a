"""What code reads of a value when it asks only for lengths, shapes and dtypes."""

from types import ModuleType
from typing import Any

from ... import _origins as origins
from ..._memory import foreign
from ..._memory.backend import Array
from ..._values.adapters import modules
from ..._values.reducer import SCALARS
from .syntax import Extent

_ITERATING = ("__iter__", "__getitem__", "items", "keys", "values")
_LISTING_PARAMETERS = ("parameters", "named_parameters", "named_modules")
_DETAILS = ("dtype", "device", "requires_grad")


def as_array(value: object, xp: ModuleType) -> Array | None:
    """A NumPy or CuPy view, if this is an array of numbers."""
    try:
        array = foreign.as_native(value, xp) if foreign.family_of(type(value)) else None
    except (BufferError, RuntimeError, TypeError, ValueError):  # Sparse, quantised or without data.
        return None
    return None if array is None or array.dtype.hasobject else array


def part_read(value: Any, extent: Extent) -> object:
    """Plain data that stands for what is read, or the whole value if it is not of a type that makes that certain."""
    kind = type(value)
    if extent == "length" and kind in (list, tuple, dict, set, str):
        return ["length", len(value)]
    if extent in ("length", "layout") and foreign.family_of(kind):
        return ["length", *value.shape[:1]] if extent == "length" else ["layout", str(value.dtype), *value.shape]
    if extent == "keys" and issubclass(kind, dict) and _are_the_librarys(kind, _ITERATING):
        return ["keys", *value]
    if extent == "members" and issubclass(kind, dict | list | tuple) and _are_the_librarys(kind, _ITERATING):
        members = list(value.items() if issubclass(kind, dict) else enumerate(value))
    elif extent == "parameters" and modules.is_module(value) and _are_the_librarys(kind, _LISTING_PARAMETERS):
        members = list(value.named_parameters())
    else:
        return value
    if not all(type(key) in SCALARS and foreign.family_of(type(array)) for key, array in members):
        return value
    return [[key, *a.shape, *(str(getattr(a, name, None)) for name in _DETAILS)] for key, a in members]


def _are_the_librarys(kind: type, methods: tuple[str, ...]) -> bool:
    own = (base for base in kind.__mro__ if not origins.is_library_module(base.__module__))
    return not any(method in vars(base) for base in own for method in methods)
