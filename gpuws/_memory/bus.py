"""Moving bytes between host and device, and locking host pages for it. Addresses are the caller's to keep valid."""

import ctypes
import mmap
import sys
from abc import ABC, abstractmethod
from typing import Any, Protocol

import numpy as np

from . import system


class Fence(Protocol):
    """A mark behind work that a device has been given."""

    def passed(self) -> bool:
        """Say, without waiting, whether that work has finished."""


class PassedFence:
    def passed(self) -> bool:
        return True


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
