"""Making arrays of memory that native code allocated, and freeing it exactly once."""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

from .._errors import Error, public
from .._memory.backend import Array
from .._memory.foreign import Adopted
from .._units import format_size
from .._values import conversion
from .._workspace.workspace import the_runtime
from . import libraries
from .state import Native, native


def _call(free: Callable[[Any], object], address: int) -> None:
    # Without argtypes, ctypes would cut a plain integer to 32 bits.
    if hasattr(free, "argtypes") and not (free.argtypes and issubclass(free.argtypes[0], ctypes._SimpleCData)):
        free(ctypes.cast(address, free.argtypes[0] if free.argtypes else ctypes.c_void_p))
    else:
        free(address)


def _device_of(state: Native, address: int, nbytes: int) -> int:
    device = state.backend().device_holding(address, max(nbytes, 1)) if 0 < address < 1 << 64 else None
    if device is None:
        kind = "device" if state.backend().name == "cuda" else "writable host"
        is_cut_short = address != 0 and abs(address) < 1 << 32
        hint = "Set the function's restype to ctypes.c_void_p." if is_cut_short else "Check the address and the shape."
        raise Error(f"{address:#x} is not the address of {format_size(nbytes)} of {kind} memory. {hint}")
    return device


def _require_unowned(state: Native, address: int, nbytes: int) -> None:
    blocks, adopted = the_runtime().store.blocks.all(), list(state.adopted.values())
    owned = [*((block.address, block.size) for block in blocks), *((a.address, a.layout.nbytes) for a in adopted)]
    if any(start and start < address + max(nbytes, 1) and address < start + max(size, 1) for start, size in owned):
        raise Error(f"The memory at {address:#x} already belongs to an array, and would be freed twice. Use a view.")


@public
def adopt(address: Any, shape: Any, dtype: Any, free: Callable[[Any], object] | None = None, order: str = "C") -> Array:
    """Make an array of memory that native code allocated on the device. If this raises, it is still the caller's.

    `free(address)` runs once: after the last view and queued work, or at exit. Without it, the caller must keep
    the memory valid.
    """
    state, layout, start = native(), conversion.requested_layout(shape, dtype, order), conversion.address_in(address)
    if start is None:
        raise Error(
            f"The address must be an integer or a ctypes pointer, not {address!r:.40}. Did the allocation fail?"
        )
    if free is not None and not callable(free):
        raise Error(f"free must be a function that takes the address, not {type(free).__name__}.")
    device = _device_of(state, start, layout.nbytes)
    if start % layout.dtype.alignment:
        raise Error(f"{start:#x} is not a multiple of {layout.dtype.alignment}, as {layout.dtype} needs. Check it.")
    state.idle.run()
    owner = state.backend().make_owner(start, layout.nbytes)
    array = state.backend().wrap(owner, start, device, layout)
    if free is None:
        return array
    with state.idle.held_off():
        _require_unowned(state, start, layout.nbytes)
        lease = libraries.LibraryLease(state, free)

        def give_back() -> None:
            if state.adopted.get(start) is record:
                del state.adopted[start]
                task = f"freeing the memory adopted at {start:#x}"
                with state.reporting(task), lease, state.backend().visiting(device):
                    _call(free, start)

        record = state.adopted[start] = Adopted(start, device, layout, give_back)
        weakref.finalize(owner, state.idle.add, give_back).atexit = False
        the_runtime().housekeeper.start()
    return array
