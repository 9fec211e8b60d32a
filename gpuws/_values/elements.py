"""Getting at the elements of any library's array, in order to compare them."""

import functools
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _origins as origins
from .._memory import foreign
from .adapters import arrays, arrow, jax_arrays, tensors
from .regions import Elements, Region, view_bytes
from .slots import own_attributes

# It gives the elements, if they lie in memory, and whatever else there is to the array.
Reader = Callable[[Any], tuple[Elements | None, object]]


class NotDense(Exception):
    """The tensor is made of other tensors, or has no memory. Its reduction says which."""


@functools.lru_cache(maxsize=256)
def dtype_label(dtype: np.dtype[Any]) -> str:
    return f"{dtype} {dtype.str}"


def _of_numpy(original: Any) -> tuple[Elements | None, object]:
    array, attributes = arrays.plain(original), arrays.attributes_of(original)
    label = dtype_label(array.dtype)
    if array.dtype.names:  # The padding between fields may hold anything.
        return None, [label, array.shape, [array[name] for name in array.dtype.names], attributes]
    if array.dtype.hasobject:
        return None, [label, array.shape, array.ravel().tolist(), attributes]
    return Elements(label, array.shape, lambda: array), attributes or None


def _of_cupy(array: Any) -> tuple[Elements, object]:
    return Elements(dtype_label(array.dtype), array.shape, lambda: array), own_attributes(array) or None


def _of_tensor(tensor: Any) -> tuple[Elements, object]:
    with tensors.without_overrides():
        if not tensors.is_dense(tensor):
            raise NotDense
        elements = tensors.elements_of(tensor)
        if tensors.wants_gradient(tensor):
            elements = elements._replace(dtype=f"{elements.dtype} with a gradient")
        return elements, tensors.attributes_of(tensor) or None


def _of_region(region: Region) -> tuple[Elements, None]:
    place = (region.address, region.nbytes, region.device, region.holder)
    return Elements("bytes", (region.nbytes,), lambda: view_bytes(*place)), None


def _of_buffer(buffer: Any) -> tuple[Elements, None]:
    array = np.asarray(memoryview(buffer))
    return Elements(dtype_label(array.dtype), array.shape, lambda: array), None


def _of_other_array(value: Any) -> tuple[Elements, object]:
    array = foreign.as_native(value, sys.modules.get("cupy", np))
    if array is None:
        raise TypeError("its elements cannot be read")
    return _of_cupy(array)[0], None


def reader_for(kind: type) -> Reader | None:
    readers: tuple[tuple[str, str, Reader], ...] = (
        ("numpy", "ndarray", _of_numpy),
        ("cupy", "ndarray", _of_cupy),
        ("torch", "Tensor", _of_tensor),
        ("jax._src.array", "ArrayImpl", lambda array: (jax_arrays.elements_of(array), None)),
        ("pyarrow", "Array", lambda column: (arrow.elements_of(column), None)),
        ("pyarrow", "ChunkedArray", lambda column: (arrow.elements_of(column), None)),
    )
    for module, name, reader in readers:
        if issubclass(kind, origins.library_class(module, name)):
            return reader
    if issubclass(kind, Region):
        return _of_region
    if kind in (bytearray, memoryview, pickle.PickleBuffer):
        return _of_buffer
    return _of_other_array if foreign.family_of(kind) else None
