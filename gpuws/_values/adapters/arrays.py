"""NumPy and CuPy arrays."""

import mmap
import os
import sys
from typing import Any

import numpy as np

from ..._memory.backend import Array
from ..pickling import PROTOCOL, Reduction, Traversal, Unloadable, own_attributes, rebuilder, set_attributes
from ..regions import Region, extent, place_of, view_bytes

_MEMMAP_ATTRIBUTES = ("_mmap", "filename", "offset", "mode")


class ArrayRegion(Region):
    """An array's pointer is fixed, so it moves by being replaced with a twin."""

    __slots__ = ()

    may_lie_in_skeleton = True

    def alignment(self) -> int:
        return int(self.holder.dtype.alignment)

    def layout(self) -> tuple[str, tuple[int, ...]] | None:
        array = self.holder
        is_number = array.dtype.kind in "biufc" or array.dtype.type.__module__ == "ml_dtypes"
        is_plain = is_number and array.dtype.isnative and array.flags.c_contiguous
        return (array.dtype.name, array.shape) if is_plain else None

    def has_gaps(self) -> bool:
        return bool(self.holder.nbytes < self.nbytes)

    def whole(self) -> tuple[int, int]:
        array = self.holder
        while isinstance(array.base, np.ndarray if self.device is None else sys.modules["cupy"].ndarray):
            array = array.base
        if array is self.holder or not (array.flags.c_contiguous or array.flags.f_contiguous):
            return self.address, self.nbytes
        address = place_of(plain(array))[0]
        contains = address <= self.address and self.address + self.nbytes <= address + array.nbytes
        return (address, array.nbytes) if contains else (self.address, self.nbytes)

    def twin_on(self, memory: Array) -> Array:
        twin = _array(memory, *_geometry(self.holder)[1])
        if (attributes := own_attributes(self.holder)) is not None:
            twin.__dict__ = attributes  # The very same dict, since an array in it may move next.
        return twin


def plain(array: Array) -> Array:
    """The array without its subclass, whose methods must not run."""
    return (
        array if type(array) is np.ndarray or not isinstance(array, np.ndarray) else np.ndarray.view(array, np.ndarray)
    )


def _geometry(original: Array) -> tuple[ArrayRegion, tuple[Any, ...]]:
    array = plain(original)
    address, device = place_of(array)
    before, nbytes = (0, array.nbytes)
    if not array.flags.c_contiguous:
        before, nbytes = extent(array.shape, array.strides, array.itemsize)
    is_writable = device is not None or array.flags.writeable
    subclass = None if type(original) is (np if device is None else sys.modules["cupy"]).ndarray else type(original)
    region = ArrayRegion(original, address - before, nbytes, device)
    return region, (array.dtype, array.shape, array.strides, before, is_writable, subclass)


@rebuilder("array")
def _array(
    memory: Array,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    before: int,
    is_writable: bool,
    subclass: type | None,
) -> Array:
    if isinstance(memory, np.ndarray):
        array = np.ndarray(shape, dtype, memory, before, strides)
        if not is_writable:
            array.flags.writeable = False
        return array.view(subclass) if subclass and issubclass(subclass, np.ndarray) else array
    cupy = sys.modules["cupy"]
    address, device = place_of(memory)
    pointer = view_bytes(address, memory.nbytes, device, memory).data + before
    on_device = cupy.ndarray(shape, dtype, pointer, strides)
    return on_device.view(type=subclass) if subclass else on_device


def has_own_pickling(kind: type, base: type) -> bool:
    methods = ("__reduce_ex__", "__reduce__", "__setstate__")
    return kind is not base and any(getattr(kind, name, None) is not getattr(base, name, None) for name in methods)


def is_plain_memory(array: Array) -> bool:
    """Whether a NumPy array's bytes and attributes say all that there is to say about it."""
    kind = type(array)
    masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", np.ndarray)
    return not array.dtype.hasobject and not has_own_pickling(kind, masked if issubclass(kind, masked) else np.ndarray)


def attributes_of(array: Array) -> dict[str, Any]:
    attributes = own_attributes(array) or {}
    if isinstance(array, np.memmap):
        return {name: value for name, value in attributes.items() if name not in _MEMMAP_ATTRIBUTES}
    return attributes


def _over_region(array: Array) -> Reduction:
    region, geometry = _geometry(array)
    return _array, (region, *geometry), attributes_of(array) or None, None, None, set_attributes


def reduce_numpy(array: Array, traversal: Traversal) -> Reduction:
    if not array.nbytes or not is_plain_memory(array):
        reduction: Reduction = array.__reduce_ex__(PROTOCOL - 1)
        return reduction
    mapping = file_under(array)
    if mapping is None or mapping.mode == "c":
        return _over_region(array)
    region, geometry = _geometry(array)
    position = region.address - place_of(mapping)[0] + mapping.offset
    mode = "r" if mapping.mode == "r" else "r+"
    return _mapped_array, (os.fspath(mapping.filename), mode, position, region.nbytes, geometry)


def file_under(array: Array) -> Any:
    """The `numpy.memmap` that opened the file in which an array lies, if that file is still there."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    is_mapping = isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)
    return array if is_mapping and array.filename and os.path.exists(array.filename) else None


@rebuilder("mapped array")
def _mapped_array(filename: str, mode: Any, position: int, nbytes: int, geometry: tuple[Any, ...]) -> Array:
    if not os.path.isfile(filename) or os.path.getsize(filename) < position + nbytes:
        raise Unloadable(f"It maps the file {filename}, which is gone or has shrunk. Put the file back.")
    mapping = np.memmap(filename, np.uint8, mode, position, (nbytes,))
    array = _array(mapping, *geometry)
    if isinstance(array, np.memmap):
        vars(array).update(vars(mapping))
    return array


def file_written_through(make: object, arguments: tuple[Any, ...]) -> str | None:
    """The file that a reduction maps for writing, if it does."""
    return arguments[0] if make is _mapped_array and arguments[1] == "r+" else None


def reduce_cupy(array: Array, traversal: Traversal) -> Reduction:
    return _over_region(array) if array.nbytes else (_empty_cupy_array, (array.shape, array.dtype))


@rebuilder("empty cupy array")
def _empty_cupy_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return sys.modules.get("cupy", np).empty(shape, dtype)


def _is_arrows(owner: object) -> bool:
    """Arrow lends its memory to the DataFrames that it reads, and never writes to it again."""
    return type(owner).__name__ == "PyCapsule" and '"arrow' in repr(owner)


def supports_of(link: Any) -> list[object] | None:
    """The objects through which an array, or one of those objects, holds its memory.

    None if the memory is borrowed from something whose other users cannot be counted.
    """
    if isinstance(link, np.ndarray):
        return [link.base] if link.base is not None else [] if link.flags.owndata else None
    if type(link) in (bytes, bytearray) or _is_arrows(link):
        return []
    cupy = sys.modules.get("cupy")
    if cupy is None:
        return None
    if isinstance(link, cupy.ndarray):
        return [link.data] if link.base is None else [link.data, link.base]
    if isinstance(link, cupy.cuda.MemoryPointer):
        return [link.mem]
    is_own = type(link).__name__ in ("PooledMemory", "Memory", "MemoryAsync", "PythonFunctionAllocatorMemory")
    return [] if is_own else None
