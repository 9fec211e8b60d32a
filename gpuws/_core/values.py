"""Turning what an expression gave into arrays that a GPU can hold, or saying why not."""

import itertools
from collections.abc import Mapping
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from .._errors import Error
from .._memory import foreign
from .._memory.backend import Array, Layout
from .._units import plural

Key: TypeAlias = str | int | None  # None where the value is a single array.

_WIDEST = {"b": 1, "i": 8, "u": 8, "f": 8, "c": 16}
_DTYPE_REMEDIES = {
    "U": "Encode the text as numbers first.",
    "S": "View the bytes as numbers with .view('u1').",
    "M": "Convert it with .astype('int64').",
    "m": "Convert it with .astype('int64').",
    "V": "Declare a dict of its fields, or view its bytes with .view('u1').",
}


def unpack(value: Any, names: tuple[str, ...]) -> list[Any]:
    wanted = f"{', '.join(names)} need {plural(len(names), 'value')}"
    if isinstance(value, Mapping) or not np.iterable(value):
        raise Error(f"{wanted}, but the expression gave one {type(value).__name__}. Declare a single name.")
    items = list(itertools.islice(value, len(names) + 1))
    if len(items) != len(names):
        count = "more" if len(items) > len(names) else len(items)
        raise Error(f"{wanted}, but the expression gave {count}. Write one name for each, or _ to skip one.")
    return items


def sources_of(name: str, value: Any, xp: ModuleType) -> dict[Key, Array]:
    """The array or arrays in `value`, as NumPy or CuPy arrays that may still share the user's memory."""
    if not isinstance(value, Mapping):
        return {None: _array(name, value, xp)}
    if not value:
        raise Error(f"{name} would be an empty dict. Give it at least one array.")
    for key in value:
        if type(key) not in (str, int):
            raise Error(f"{name} has the key {key!r}. The keys of a declared dict must be str or int.")
    return {key: _array(f"{name}[{key!r}]", member, xp) for key, member in value.items()}


def layout_of(source: Array) -> Layout:
    is_fortran = source.flags.f_contiguous and not source.flags.c_contiguous
    dtype = source.dtype if source.dtype.isnative else source.dtype.newbyteorder("=")
    return Layout(tuple(source.shape), dtype, "F" if is_fortran else "C")


def _array(label: str, value: Any, xp: ModuleType) -> Array:
    if isinstance(value, np.ma.MaskedArray):
        raise Error(f"{label} is a masked array, and would lose its mask. Use .filled(...), or declare both parts.")
    if isinstance(value, Mapping):
        raise Error(f"{label} is a dict inside a dict. Flatten it, with keys such as 'layer.weight'.")
    if isinstance(value, tuple) and any(foreign.family_of(type(item)) and item.ndim for item in value):
        raise Error(f"{label} would be a tuple of arrays. Unpack it (%gpu a, b = ...), or make it a dict.")
    try:
        array = foreign.as_native(value, xp)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        if foreign.family_of(type(value)) or not hasattr(value, "__array__"):
            remedy = "Convert it to a dense array of a standard dtype."
            raise Error(f"{label} is a {type(value).__name__} that cannot be read ({error}). {remedy}") from None
        array = None
    if array is None:
        array = _from_python(label, value, xp)
    dtype = array.dtype
    if dtype != foreign.BFLOAT16 and (dtype.isbuiltin == 2 or dtype.itemsize > _WIDEST.get(dtype.kind, -1)):
        remedy = _DTYPE_REMEDIES.get(dtype.kind, "Convert it with .astype('float32') or another numeric dtype.")
        raise Error(f"{label} has dtype {dtype}, which a GPU cannot hold. {remedy}")
    return array


def _on_host(value: Any, xp: ModuleType) -> Any:
    """Bring over the device arrays in a list, such as [a.min(), a.max()]."""
    if isinstance(value, list | tuple):
        return value if set(map(type, value)) <= {int, float} else [_on_host(item, xp) for item in value]
    array = foreign.as_native(value, xp) if foreign.family_of(type(value)) else None
    return value if array is None else array if isinstance(array, np.ndarray) else array.get()


def _from_python(label: str, value: Any, xp: ModuleType) -> Array:
    kind = type(value).__name__
    if hasattr(value, "toarray"):
        raise Error(f"{label} is a sparse {kind}. Use .toarray(), or declare a dict of its parts.")
    if not isinstance(value, list | tuple):
        array = np.asarray(value)
        if array.dtype.kind in "OUS" and not hasattr(value, "__array__"):
            given = "None" if value is None else f"a {kind}"
            raise Error(f"{label} would be {given}, which a GPU cannot hold. Give an array, or a list of numbers.")
        return array
    try:
        return np.asarray(_on_host(value, xp))
    except ValueError:
        raise Error(f"{label} is a {kind} whose rows differ in length. Pad them, or make it a dict.") from None
