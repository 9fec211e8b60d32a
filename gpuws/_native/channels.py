"""The host's end of a channel to a running kernel. gpuws.cuh has the other end.

Each direction is a ring of slots and two counts, each written by one side only. A message is written
before its count is raised, and read before the other count is, so none is ever torn.
"""

import math
import numbers
import platform
import struct
import threading
import time
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from .._data.mover import HostArray
from .._data.transfers import Transfers
from .._errors import Error, hide_own_frames, public
from .._memory.backend import Layout, wait_until
from .._memory.bus import host_address
from .._units import KiB, round_up
from .._values import conversion
from .._workspace.workspace import the_runtime
from .launches import Launch

LARGEST_MAPPED = 16 * KiB  # Past this, a copy engine moves a message faster than a kernel reads it over the bus.
MOST_DEPTH = 1 << 16

_HOST_SENT, _HOST_TAKEN, _DEVICE_TAKEN, _DEVICE_SENT = 0, 16, 32, 48
_COUNTS_BYTES = 512
_CURSORS_BYTES = 128
_SLOT_ALIGNMENT = 128
_CLOSED = 1 << 63
# Spin for about 15 us before sleeping, since a kernel that answers at once takes less than that.
_SPINS = range(400)
_SPIN_SECONDS = 0.001
_KEEPS_ORDER = platform.machine().lower() in ("x86_64", "amd64")


class ChannelClosed(Error, EOFError):
    """No message can come or go any more."""


def _order_memory(lock: Any = threading.Lock) -> None:
    """On Arm, a release followed by an acquire is a full barrier. Python offers no other."""
    with (barrier := lock()):
        pass
    barrier.acquire()


class Channel:
    """Messages of one shape and dtype, in both directions. Each method may be called from any thread."""

    def __init__(self, transfers: Transfers, layout: Layout, depth: int) -> None:
        self.shape, self.dtype, self.nbytes, self.depth = layout.shape, layout.dtype, layout.nbytes, depth
        self._launch: Launch | None = None
        self._closed = False
        self._sent = self._taken = 0
        self._sending, self._receiving = threading.Lock(), threading.Lock()
        copier = transfers.copier
        self._backend = backend = copier.backend
        self._device = backend.current_device()
        self._stride = stride = round_up(self.nbytes, _SLOT_ALIGNMENT)
        self._is_mapped = self.nbytes <= LARGEST_MAPPED
        # A large channel's slots are on the device, and the host has one buffer for each direction.
        host_slots, device_slots = (depth, 0) if self._is_mapped else (1, depth)
        pinned = transfers.pinned.allocate(_COUNTS_BYTES + 2 * host_slots * stride)
        pinned[:_COUNTS_BYTES] = 0
        self._counts = pinned[:_COUNTS_BYTES].data.cast("Q")
        starts = range(_COUNTS_BYTES, pinned.size, stride)
        slots = [np.ndarray(self.shape, self.dtype, pinned, start) for start in starts]
        self._outgoing, self._incoming = slots[:host_slots], slots[host_slots:]
        self._on_device = copier.new_on_device(Layout((_CURSORS_BYTES + 2 * device_slots * stride,), pinned.dtype, "C"))
        self._cursors = backend.bus.address_of(self._on_device)
        backend.bus.copy_now(self._cursors, host_address(pinned), _CURSORS_BYTES)
        self._counts_address = host_address(pinned)
        self._inbox = self._counts_address + _COUNTS_BYTES if self._is_mapped else self._cursors + _CURSORS_BYTES
        self._outbox = self._inbox + depth * stride
        self._queues = () if self._is_mapped else (backend.bus.new_queue(), backend.bus.new_queue())

    def _obstacle(self, device: int) -> str | None:
        """Why a kernel cannot be given this channel, if so."""
        if device != self._device:
            return f"is a channel on device {self._device}, but the current device is {device}. Make another."
        if self._launch is not None and not self._launch.done:
            return f"is in use by {self._launch!r}. Cancel that launch, or make another channel."
        return None

    def _kernels_end(self, task: bytes, element_size: int) -> bytes:
        places = self._inbox, self._outbox, self._counts_address, self._cursors
        return struct.pack("=7Q8sQ", *places, self.nbytes // element_size, self._stride, self.depth, task, 0)

    def send(self, message: Any, timeout: float | None = None) -> None:
        """Queue a copy of an array. Waits while `depth` messages are unread, or raises `TimeoutError`."""
        try:
            if type(message) is not np.ndarray or message.dtype != self.dtype or message.shape != self.shape:
                message = self._checked(message)
            start = time.perf_counter()
            while True:
                with self._sending:  # Never held over a wait, or another thread could not keep its own time-out.
                    if self._can_send():
                        return self._put(message)
                self._await(self._can_send, "go", timeout, start)
        except BaseException as error:
            hide_own_frames(error)
            raise

    def receive(self, timeout: float | None = None) -> HostArray:
        """Return the oldest message as a new NumPy array. Raises `TimeoutError`, or `EOFError` if none can come."""
        try:
            counts, start = self._counts, time.perf_counter()
            while True:
                for _ in _SPINS:
                    if counts[_DEVICE_SENT] > self._taken:
                        break
                else:
                    self._await(lambda: counts[_DEVICE_SENT] > self._taken, "come", timeout, start)
                with self._receiving:
                    if counts[_DEVICE_SENT] > self._taken:
                        return self._take()
        except BaseException as error:
            hide_own_frames(error)
            raise

    def _can_send(self) -> bool:
        return not self._closed and self._sent - self._counts[_DEVICE_TAKEN] < self.depth

    def _put(self, message: HostArray) -> None:
        slot = self._sent % self.depth
        if not _KEEPS_ORDER:
            _order_memory()
        if self._is_mapped:
            self._outgoing[slot][...] = message
        else:
            self._outgoing[0][...] = message
            self._copy(0, self._inbox + slot * self._stride, host_address(self._outgoing[0]))
        if not _KEEPS_ORDER:
            _order_memory()
        self._counts[_HOST_SENT] = self._sent = self._sent + 1

    def _take(self) -> HostArray:
        slot = self._taken % self.depth
        if not _KEEPS_ORDER:
            _order_memory()
        if not self._is_mapped:
            self._copy(1, host_address(self._incoming[0]), self._outbox + slot * self._stride)
        message = self._incoming[slot if self._is_mapped else 0].copy()
        if not _KEEPS_ORDER:
            _order_memory()
        self._taken += 1
        self._counts[_HOST_TAKEN] = self._taken | _CLOSED if self._closed else self._taken
        return message

    def _copy(self, direction: int, target: int, source: int) -> None:
        try:
            self._queues[direction].copy(target, source, self.nbytes)
        finally:
            self._queues[direction].wait()

    def _checked(self, message: Any) -> HostArray:
        array = conversion.sources_of("the message", message, self._backend.xp).get(None)
        if array is None or array.shape != self.shape:
            given = "a dict" if array is None else f"of the shape {array.shape}"
            raise Error(f"The message is {given}, and the channel carries {self.shape}. Reshape it.")
        if not isinstance(array, np.ndarray):
            if not array.flags.c_contiguous:  # Gathering it would launch a kernel, which may wait for the reader.
                raise Error("A message on the device must be C-contiguous. Copy it first.")
            on_device, array = array, np.empty(array.shape, array.dtype)
            self._backend.bus.copy_now(host_address(array), self._backend.bus.address_of(on_device), array.nbytes)
        with np.errstate(all="ignore"):
            converted = array.astype(self.dtype) if array.dtype.kind != "c" or self.dtype.kind == "c" else None
        is_exact = self.dtype.kind in "biu"
        if converted is None or (converted != array if is_exact else np.isfinite(converted) < np.isfinite(array)).any():
            raise Error(f"The message's values do not fit {self.dtype}. Convert it yourself with .astype().")
        return converted

    def _await(self, is_ready: Callable[[], bool], verb: str, timeout: float | None, start: float) -> None:
        deadline = math.inf if timeout is None else start + timeout

        def has_ended() -> bool:
            return self._closed or (self._launch is not None and self._launch.done)

        spin_until = min(deadline, time.perf_counter() + _SPIN_SECONDS)
        while time.perf_counter() < spin_until:
            if is_ready():
                return
        ended = ready = False

        def is_decided() -> bool:
            nonlocal ended, ready
            # The end is checked first, so that a message sent just before the kernel ended is not missed.
            ended, ready = has_ended(), is_ready()
            return ended or ready

        if not wait_until(is_decided, deadline - time.perf_counter()):
            what = f"The kernel has left {self.depth} messages unread" if verb == "go" else "No message has come"
            raise TimeoutError(f"{what} after {timeout} s.")
        if not ready:
            cause = "The channel is closed" if self._closed else f"Its kernel has ended ({self._launch!r})"
            raise ChannelClosed(f"{cause}, so no message can {verb}.")

    def close(self) -> None:
        """End the waits on both sides. Messages that have been sent can still be received."""
        self._closed = True
        with self._sending, self._receiving:
            self._counts[_HOST_SENT], self._counts[_HOST_TAKEN] = self._sent | _CLOSED, self._taken | _CLOSED

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        unread = (
            f"{self._sent - self._counts[_DEVICE_TAKEN]} unread, {self._counts[_DEVICE_SENT] - self._taken} to receive"
        )
        return f"<Channel of {self.shape} {self.dtype}: {'closed, ' if self._closed else ''}{unread}>"


@public
def channel(shape: Any, dtype: Any = "float32", depth: int = 4) -> Channel:
    """Make a channel, to pass to a kernel's `gpuws::channel<T>` parameter. It holds `depth` messages each way."""
    layout = conversion.requested_layout(shape, dtype)
    if not layout.nbytes:
        raise Error(f"A message needs at least one element, and {layout.shape} has none. For one number, give ().")
    if not isinstance(depth, numbers.Integral) or not 1 <= depth <= MOST_DEPTH:
        raise Error(f"depth must be a whole number from 1 to {MOST_DEPTH}, not {depth!r:.40}.")
    return Channel(the_runtime().transfers, layout, int(depth))
