"""What is lost when a value is converted to plain arrays, so that a conversion never drops anything unsaid."""

import collections
import numbers
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .. import _origins as origins
from .._memory import foreign

_PLAIN_CONTAINERS = (dict, collections.OrderedDict, list, tuple)
_NUMBERS = {bool, int, float, complex}
_JUST_ELEMENTS = ("array", "bytearray", "deque", "memmap", "memoryview", "range", "StoredArray")


def _is(value: object, module: str, *names: str) -> bool:
    return any(isinstance(value, origins.library_class(module, name)) for name in names)


def has_text(value: Any) -> bool:
    """Whether this is a table with a column that is not numbers. Trying to convert one would copy all of it."""
    if _is(value, "pandas", "DataFrame"):
        return any(_is(dtype, "pandas", "StringDtype") for dtype in value.dtypes)
    if _is(value, "pyarrow", "Table", "RecordBatch"):
        types = sys.modules["pyarrow"].types
        return any(types.is_string(kind) or types.is_large_string(kind) for kind in value.schema.types)
    return False


def _of_one(value: Any) -> Iterator[str]:
    kind = type(value)
    family = foreign.family_of(kind)
    if _is(value, "pandas", "DataFrame"):
        yield from ("the index", "the column labels")
        yield from ["the columns' own dtypes"] if len(set(value.dtypes)) > 1 else []
    elif _is(value, "pandas", "Series"):
        yield from ["the index", *(["the name"] if value.name is not None else [])]
    elif _is(value, "pyarrow", "Table", "RecordBatch"):
        yield "the column labels"
    elif _is(value, "xarray", "DataArray", "Dataset"):
        yield "the coordinates and labels"
    elif isinstance(value, np.ma.MaskedArray):
        yield "the mask"
    elif _is(value, "torch", "Tensor") and value.requires_grad:
        yield "requires_grad"
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        yield "the field names"
    elif not (
        (family is not None and (kind is family.base or family.label == "Numba device array"))
        or kind in _PLAIN_CONTAINERS
        or isinstance(value, numbers.Number | np.generic)
        or any(base.__name__ in _JUST_ELEMENTS for base in kind.__mro__)
        or (hasattr(kind, "__dlpack__") and family is None)
    ):
        yield f"the type {kind.__name__}"


def _are_tied(values: list[Any]) -> bool:
    tensors = [value for value in values if _is(value, "torch", "Tensor") and value.numel()]
    return len({(tensor.data_ptr(), tensor.shape) for tensor in tensors}) < len(tensors)


def dropped_by_conversion(value: object) -> list[str]:
    """`value` is one that converts."""
    found: dict[str, None] = {}
    parts: list[Any] = [value]
    for part in parts:  # The list grows as the loop runs.
        found |= dict.fromkeys(_of_one(part))
        if isinstance(part, Mapping):
            parts += (members := list(part.values()))
            found |= {"the ties between its tensors": None} if _are_tied(members) else {}
        elif isinstance(part, list | tuple) and not _NUMBERS.issuperset(map(type, part)):
            parts += part
    return list(found)
