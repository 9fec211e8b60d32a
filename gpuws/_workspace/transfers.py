"""The public functions for moving data and pinning host memory. They check what the user gave, and call down."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from .._data import chunks
from .._data.mover import HostArray, Pair
from .._data.page_locks import Hold
from .._data.pinned import Pin
from .._data.transfers import Copier, Transfer
from .._errors import Error, public
from .._memory import foreign, system
from .._memory.backend import Array, layout_of
from .._memory.bus import host_address
from .._values import conversion
from .workspace import the_runtime

_OVERLAP_EFFORT = 10_000


def the_copier() -> Copier:
    runtime = the_runtime()
    if not runtime.transfers.has_copier:
        runtime.backend()  # This imports CuPy, whose allocator can only then be wrapped.
        runtime.watch_cupy()
    return runtime.transfers.copier


def _checked_out(copier: Copier, label: str, out: Any, source: Array, is_upload: bool) -> Array:
    can_be_viewed = foreign.family_of(type(out)) and not foreign.is_lazy(out)
    target = foreign.as_native(out, copier.backend.xp) if can_be_viewed else None
    is_writable = target is not None and (not isinstance(target, np.ndarray) or target.flags.writeable)
    is_in_place = copier.is_on_device(target) if is_upload else isinstance(target, np.ndarray)
    if target is None or not (is_writable and is_in_place):
        place = "on the device" if is_upload else "on the host"
        raise Error(f"{label} must be a writable array {place}, and this {type(out).__name__} is not.")
    if layout_of(target)[:2] != layout_of(source)[:2]:
        raise Error(
            f"{label} is {target.shape} {target.dtype}, and the source is {source.shape} {source.dtype}. "
            "They must agree: transfers neither broadcast nor convert."
        )
    return target


def _prepare(copier: Copier, value: Any, out: Any, is_upload: bool) -> tuple[list[Pair], Any]:
    """Return what has to cross the bus, and the result. Arrays that are already on the right side are copied now."""
    sources = conversion.sources_of("the array", value, copier.backend.xp)
    if out is None:
        targets = copier.new_arrays({key: layout_of(source) for key, source in sources.items()}, is_upload)
        out = targets.get(None, targets)
    elif None in sources:
        targets = {None: _checked_out(copier, "out", out, sources[None], is_upload)}
    elif isinstance(out, Mapping) and out.keys() == sources.keys():
        targets = {key: _checked_out(copier, f"out[{key!r}]", out[key], a, is_upload) for key, a in sources.items()}
    else:
        raise Error("For a dict of arrays, out must be a dict with the same keys.")
    on_device = [a for a in (targets if is_upload else sources).values() if copier.is_on_device(a)]
    if len(set(map(copier.backend.bus.device_of, on_device))) > 1:
        raise Error("The dict's arrays are on several devices. Transfer those of each device in a call of their own.")
    pairs = []
    for key, source in sources.items():
        target, is_numpy = targets[key], isinstance(source, np.ndarray)
        library = np if is_numpy else copier.backend.xp
        if all(isinstance(a, library.ndarray) for a in (source, target)) and library.may_share_memory(source, target):
            source = source.copy()
        if is_numpy if is_upload else copier.is_on_device(source):
            pairs.append(Pair(target, source) if is_upload else Pair(source, target))
        elif is_numpy:
            np.copyto(target, source)
        else:
            copier.backend.write(target, source)
    return pairs, out


@public
def to_device(a: Any, out: Any = None) -> Any:
    """Copy an array, or a dict of them, to the current device or into `out`.

    The copy comes after the work on the current stream, and is over on return.
    """
    copier = the_copier()
    if out is None and (result := copier.small_to_device(a)) is not None:
        return result
    pairs, result = _prepare(copier, a, out, is_upload=True)
    copier.copy(pairs, is_upload=True)
    return result


@public
def to_host(a: Any, out: Any = None) -> Any:
    """Copy an array, or a dict of them, to a new NumPy array or into `out`. Ordered like `to_device`."""
    copier = the_copier()
    if out is None and (result := copier.small_to_host(a)) is not None:
        return result
    pairs, result = _prepare(copier, a, out, is_upload=False)
    copier.copy(pairs, is_upload=False)
    return result


@public
def to_device_async(a: Any, out: Any = None) -> Transfer:
    """Start `to_device`. Leave both arrays alone until the result is `done`, or `result()` has returned."""
    copier = the_copier()
    pairs, result = _prepare(copier, a, out, is_upload=True)
    return copier.start(pairs, True, result)


@public
def to_host_async(a: Any, out: Any = None) -> Transfer:
    """Start `to_host`. Leave both arrays alone until the result is `done`, or `result()` has returned."""
    copier = the_copier()
    pairs, result = _prepare(copier, a, out, is_upload=False)
    return copier.start(pairs, False, result)


def _rows_cross(source: HostArray, out: HostArray) -> bool:
    """Whether writing some rows of `out` could change other rows of `source`."""
    if (host_address(source), source.strides) == (host_address(out), out.strides):
        return False
    try:
        return bool(np.shares_memory(source, out, max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


@public
def map_chunks(f: Callable[[Any], Any], a: Any, out: Any = None, rows: int | None = None) -> Any:
    """Run `f` on the device over a host array, `rows` at a time, and return the results on the host.

    `f` gives one row for each row of its chunk, or always None. `out` may be `a` itself, or a memmap.
    """
    copier = the_copier()
    xp = copier.backend.xp
    if not callable(f):
        raise Error(f"The function comes first, not a {type(f).__name__}: gpuws.map_chunks(f, array)")
    source = conversion.sources_of("the array", a, xp).get(None)
    if not isinstance(source, np.ndarray) or not source.ndim:
        raise Error("map_chunks takes one host array with at least one axis. For a device array, call f itself.")
    if rows is not None and (not isinstance(rows, numbers.Integral) or rows < 1):
        raise Error(f"rows must be a positive whole number, not {rows!r:.60}.")
    if out is not None:
        if not isinstance(out, np.ndarray) or not out.flags.writeable or out.shape[:1] != source.shape[:1]:
            raise Error(f"out must be a writable NumPy array with {len(source)} rows, as the array has.")
        if _rows_cross(source, out):
            raise Error("out overlaps the array without being the same view of it. Pass that view, or other memory.")

    def on_chunk(chunk: Array) -> Array:
        result = f(chunk)
        if result is None:
            return None
        if (array := conversion.sources_of("the function's result", result, xp).get(None)) is None:
            raise Error("The function gave a dict. It must give one array, or None.")
        # The function may write to the same buffer for the next chunk, while this one is on its way down.
        return xp.array(array, layout_of(array).dtype, order="C")

    return chunks.ChunkedMap(copier, on_chunk, source, out).run(int(rows or 0) or chunks.default_rows(copier, source))


@public
def pinned(shape: Any, dtype: Any = float, order: str = "C") -> np.ndarray[Any, Any]:
    """Make an uninitialised NumPy array in page-locked memory. It goes back to the system with its last view."""
    layout = conversion.requested_layout(shape, dtype, order)
    owner = the_runtime().transfers.pinned.allocate(layout.nbytes)
    return np.ndarray(layout.shape, layout.dtype, buffer=owner, order=layout.order)


def _raw_hold(address: int, nbytes: Any) -> Hold:
    if not isinstance(nbytes, numbers.Integral) or int(nbytes) < 0:
        raise Error(f"An address needs its length in bytes, not {nbytes!r:.60}: gpuws.pin(address, nbytes)")
    access = system.access_to(address, int(nbytes)) if address > 0 else "none"
    if access == "none":
        raise Error(
            f"The {nbytes} bytes at {address:#x} are not all mapped host memory. Check the address and the length, "
            "and that the memory has not been freed."
        )
    return Hold(address, address + int(nbytes), access == "read")


def _host_view(buffer: Any) -> np.ndarray[Any, Any]:
    """While the view lives, an mmap cannot be closed nor a bytearray resized."""
    if not foreign.family_of(type(buffer)):
        try:
            return np.frombuffer(buffer, np.uint8)
        except (BufferError, TypeError, ValueError):
            raise Error(
                f"A {type(buffer).__name__} has no contiguous memory to pin. Give a host array, an mmap, or an "
                "address and a length."
            ) from None
    allocation = foreign.allocation_of(buffer)
    if allocation is None or allocation.device is not None:
        raise Error("Only host memory can be pinned, and this array is not in it. Give a NumPy array.")
    return np.asarray(foreign.as_native(buffer, np))


@public
def pin(buffer: Any, nbytes: int | None = None) -> Pin:
    """Page-lock an array, a buffer, or `nbytes` at an address, until the result is closed or collected.

    A buffer is kept alive meanwhile. The owner of an address must close the pin before freeing it.
    """
    memory = the_runtime().transfers.pinned
    address = conversion.address_in(buffer)
    if address is not None:
        return memory.pin(_raw_hold(address, nbytes), None)
    if nbytes is not None:
        raise Error("A length goes with an address only. To pin a part of a buffer, pass a slice of it.")
    view = _host_view(buffer)
    start, end = byte_bounds(view)
    return memory.pin(Hold(start, end if view.size else start, not view.flags.writeable), view)
