"""The public functions for pinned host memory."""

import numbers
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from .._data.page_locks import Hold
from .._data.pinned import Pin
from .._errors import Error, public
from .._memory import foreign, system
from .._values import conversion
from .workspace import the_runtime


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
