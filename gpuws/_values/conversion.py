"""Which values become arrays on the device, and reading any library's data as arrays that a GPU can hold."""

import ctypes
import functools
import itertools
import numbers
import operator
from collections.abc import Mapping
from types import BuiltinFunctionType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from .. import _origins as origins
from .._data.stored import is_stored
from .._errors import Error
from .._memory import dtypes, foreign
from .._memory.backend import Array, Layout
from .._units import plural

Key: TypeAlias = str | int | None  # None where the value is a single array.

_NUMBERS = (bool, int, float, complex)
_ARRAYS_IN_FILES = (("h5py", "Dataset"), ("zarr", "Array"))
_DICTS_IN_FILES = (("numpy.lib.npyio", "NpzFile"), ("h5py", "Group"))  # Being open files, these cannot be stored.

# These are nearly always mistakes, so they are held only on request.
_SLIPS: tuple[tuple[Any, str], ...] = (
    (type(None), "None, which a GPU cannot hold. Give an array or a model, and see that the function returns it."),
    (str, "text, which a GPU cannot hold. To read a file, write %gpu load NAME PATH."),
    (type, "a class, which a GPU cannot hold. Call it, to make an instance."),
    (
        (FunctionType, BuiltinFunctionType, MethodType, functools.partial),
        "a function, which a GPU cannot hold. Call it.",
    ),
    (ModuleType, "a module, which a GPU cannot hold. Call one of its functions."),
    ((GeneratorType, map, filter, zip), "a generator, which a GPU cannot hold. Make a list or an array of it."),
)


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
    members = {key.item() if isinstance(key, np.str_ | np.integer) else key: member for key, member in value.items()}
    for key in members:
        if type(key) not in (str, int):
            raise Error(f"{name} has the key {key!r}. The keys of a dict of arrays must be str or int.")
    return {key: _array(f"{name}[{key!r}]", member, xp) for key, member in members.items()}


def slip_in(value: object) -> str | None:
    """What to say of a value that is seldom meant to be held."""
    return next((words for kinds, words in _SLIPS if isinstance(value, kinds)), None)


def refuse_slip(name: str, value: object) -> None:
    if slip := slip_in(value):
        raise Error(f"{name} would be {slip} If that is meant, --object or as_object=True holds it as it is.")


def becomes_arrays(value: Any) -> bool:
    """Whether this is a plain array, a flat dict of them or a number. Every other value stays what it is."""
    if _is_any_of(type(value), _DICTS_IN_FILES):
        return True
    if type(value) is dict:
        has_plain_keys = all(type(key) in (str, int, np.str_) or isinstance(key, np.integer) for key in value)
        return bool(value) and has_plain_keys and all(map(_is_plain_array, value.values()))
    if type(value) in _NUMBERS or isinstance(value, np.generic):
        value = np.asarray(value)
    return _is_plain_array(value)


def _is_plain_array(value: Any) -> bool:
    """A subclass, such as a masked array, is not plain: its elements are not all that there is to it."""
    if is_stored(value):
        return True
    kind = type(value)
    family = foreign.family_of(kind)
    is_array = (
        kind in (np.ndarray, np.memmap, origins.library_class("cupy", "ndarray"))
        or (family is not None and family.label == "Numba device array")
        or _is_any_of(kind, _ARRAYS_IN_FILES)
    )
    return is_array and dtypes.remedy_for(value.dtype) is None


def _is_any_of(kind: type, classes: tuple[tuple[str, str], ...]) -> bool:
    return any(issubclass(kind, origins.library_class(module, name)) for module, name in classes)


def requested_layout(shape: Any, dtype: Any, order: str = "C") -> Layout:
    try:
        lengths = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        lengths = (-1,)
    if any(length < 0 for length in lengths):
        raise Error(f"{shape!r:.60} is not a shape. Give whole numbers that are not negative, such as (1024, 3).")
    try:
        checked = dtypes.as_dtype(dtype)
    except (TypeError, ValueError):
        raise Error(f"{dtype!r:.60} is not a dtype. Give one such as 'float32'.") from None
    if dtypes.remedy_for(checked) or not checked.isnative:
        raise Error(f"A GPU cannot hold the dtype {checked}. Give a numeric one, in native byte order.")
    if order not in ("C", "F"):
        raise Error(f"order must be 'C' or 'F', not {order!r:.60}.")
    return Layout(lengths, checked, "F" if order == "F" else "C")


def address_in(value: Any) -> int | None:
    """The address that an integer or a ctypes pointer stands for."""
    if isinstance(value, ctypes.c_void_p | ctypes._Pointer):
        return ctypes.cast(value, ctypes.c_void_p).value or 0
    return int(value) if isinstance(value, numbers.Integral) else None


def _array(label: str, value: Any, xp: ModuleType) -> Array:
    if is_stored(value):  # From %gpu load, which reads it straight into its block.
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise Error(f"{label} is a masked array, and would lose its mask. Use .filled(...), or a dict of both parts.")
    if isinstance(value, Mapping):
        raise Error(f"{label} is a dict inside a dict. Flatten it, with keys such as 'layer.weight'.")
    if isinstance(value, tuple) and any(foreign.family_of(type(item)) and item.ndim for item in value):
        raise Error(f"{label} would be a tuple of arrays. Stack them, or make it a dict.")
    try:
        array = foreign.as_native(value, xp)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        if foreign.family_of(type(value)) or not hasattr(value, "__array__"):
            remedy = "Convert it to a dense array of a standard dtype."
            raise Error(f"{label} is a {type(value).__name__} that cannot be read ({error}). {remedy}") from None
        array = None
    if array is None:
        array = _from_python(label, value, xp)
    if advice := dtypes.remedy_for(array.dtype):
        raise Error(f"{label} has dtype {array.dtype}, which a GPU cannot hold. {advice}")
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
        raise Error(f"{label} is a sparse {kind}. Use .toarray(), or a dict of its parts.")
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
