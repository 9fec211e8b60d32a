"""Waiting for a device, moving bytes between it and the host, and locking host pages for that.

Addresses are the caller's to keep valid.
"""

import contextlib
import ctypes
import mmap
import queue
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from .._process import THREAD_PREFIX
from . import system

_RETRY_SECONDS = 0.05


class Fence(Protocol):
    """A mark behind work that a device has been given."""

    def passed(self) -> bool:
        """Say, without waiting, whether that work has finished."""


class PassedFence:
    def passed(self) -> bool:
        return True


class JointFence:
    """Behind the work of several devices."""

    def __init__(self, fences: list[Fence]) -> None:
        self._fences = fences

    def passed(self) -> bool:
        return all(fence.passed() for fence in self._fences)


class _Ticket:
    is_served = False

    def passed(self) -> bool:
        return self.is_served


class Waiter:
    """Fences for a driver that has no context-wide events: one thread waits for the device on behalf of all.

    `wait` returns True once the work queued before the call has ended, and False if it cannot wait now.
    """

    def __init__(self, wait: Callable[[], bool]) -> None:
        self._wait = wait
        self._tickets: queue.SimpleQueue[_Ticket] = queue.SimpleQueue()  # Its `put` is safe in a finalizer.
        threading.Thread(target=self._serve, name=f"{THREAD_PREFIX}fence", daemon=True).start()

    def fence(self) -> Fence:
        ticket = _Ticket()
        self._tickets.put(ticket)
        return ticket

    def _serve(self) -> None:
        while True:
            # A wait covers only the tickets that were taken before it began.
            tickets = [self._tickets.get()]
            with contextlib.suppress(queue.Empty):
                while True:
                    tickets.append(self._tickets.get_nowait())
            while not self._wait():
                time.sleep(_RETRY_SECONDS)
            for ticket in tickets:
                ticket.is_served = True


class CopyQueue(Protocol):
    """Copies that run in order, apart from all other work."""

    def copy(self, target: int, source: int, nbytes: int) -> None: ...

    def wait(self) -> None: ...


class LockRefused(Exception):
    """The system would not lock some pages. The argument says why."""


class Bus(ABC):
    needs_staging: bool  # Whether the CPU cannot write to the device's memory itself.

    @abstractmethod
    def address_of(self, array: Any) -> int:
        """Of an array on the device."""

    @abstractmethod
    def device_of(self, array: Any) -> int: ...

    @abstractmethod
    def copy_now(self, target: int, source: int, nbytes: int) -> bool:
        """Copy after the current stream's work, and wait. False if the host range is only partly locked."""

    @abstractmethod
    def new_queue(self) -> CopyQueue:
        """On the current device."""

    @abstractmethod
    def stream_fence(self) -> Fence:
        """Mark the work on the calling thread's current stream."""

    @abstractmethod
    def work_aside(self, device: int) -> None:
        """Put one of gpuws's own threads on a device, with a current stream that waits for no other."""

    @abstractmethod
    def map_lockable(self, nbytes: int) -> mmap.mmap:
        """Fresh pages that stay the same pages over a fork, once they are locked."""

    @abstractmethod
    def lock(self, address: int, nbytes: int, read_only: bool) -> None:
        """Lock a range that shares no page with a locked one, or raise `LockRefused`."""

    @abstractmethod
    def unlock(self, address: int, nbytes: int) -> None:
        """Undo one whole `lock`. Blocks while the device is busy."""

    @abstractmethod
    def is_locked(self, address: int, nbytes: int) -> bool:
        """Whether the device can reach all of a host range directly, whoever locked it."""


def host_address(array: np.ndarray[Any, Any]) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


class _Immediate:
    def copy(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def wait(self) -> None:
        pass


class HostBus(Bus):
    """There is no bus to speed up, so pages are locked as far as `ulimit -l` allows, and no refusal is an error."""

    needs_staging = False

    def address_of(self, array: Any) -> int:
        return host_address(array)

    def device_of(self, array: Any) -> int:
        return 0

    def copy_now(self, target: int, source: int, nbytes: int) -> bool:
        ctypes.memmove(target, source, nbytes)
        return True

    def new_queue(self) -> CopyQueue:
        return _Immediate()

    def stream_fence(self) -> Fence:
        return PassedFence()

    def work_aside(self, device: int) -> None:
        pass

    def map_lockable(self, nbytes: int) -> mmap.mmap:
        return mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)

    def lock(self, address: int, nbytes: int, read_only: bool) -> None:
        if sys.platform != "win32":
            system.libc().mlock(address, nbytes)

    def unlock(self, address: int, nbytes: int) -> None:
        if sys.platform != "win32":
            system.libc().munlock(address, nbytes)

    def is_locked(self, address: int, nbytes: int) -> bool:
        return False
