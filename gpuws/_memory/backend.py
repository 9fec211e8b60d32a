"""What a backend provides. The layers above it are the same with and without a GPU."""

import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from .._errors import Error
from .._units import MiB
from .bus import Bus, Fence, PassedFence
from .scans import Scan, Scanned

Array: TypeAlias = Any  # A cupy.ndarray or a numpy.ndarray.

# Every array, view and export of a piece of memory refers to its owner. It is a NumPy array because
# those are invisible to the cycle collector, which clears weak references *before* it runs the
# `__del__` methods that may still read the memory.
Owner: TypeAlias = np.ndarray[Any, Any]

GRANULARITY = 2 * MiB
HOST_CARD = "host"
RAM_CARD = "host RAM"  # Where an object's host buffers lie while the workspace is on a GPU.
DISK_CARD = "disk"  # A block there only stands for a buffer in a dump. It has no memory, and is never mapped.

# An event on an idle device still takes some microseconds to complete.
IDLE_GRACE_SECONDS = 0.002

PIECE_BYTES = 64 * MiB  # A large array is read in pieces, so that a copy of it never exists whole.


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Literal["C", "F"]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def bytes_layout(nbytes: int) -> Layout:
    return Layout((nbytes,), np.dtype(np.uint8), "C")


def layout_of(source: Array) -> Layout:
    """The layout that a copy of an array gets on the device."""
    is_fortran = source.flags.f_contiguous and not source.flags.c_contiguous
    dtype = source.dtype if source.dtype.isnative else source.dtype.newbyteorder("=")
    return Layout(tuple(source.shape), dtype, "F" if is_fortran else "C")


@dataclass(slots=True)
class _Bytes:
    address: int
    length: int
    holder: object

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "data": (self.address, False), "shape": (self.length,), "typestr": "|u1"}


def bytes_at(address: int, nbytes: int, holder: object = None) -> Owner:
    """View host memory that something else keeps valid. The view keeps `holder` alive."""
    return np.asarray(_Bytes(address, nbytes, holder))


@dataclass(eq=False, slots=True)
class Block:
    """Physical memory, mapped at an address that never changes. The address is 0 until it is mapped."""

    size: int
    card: str
    device: int | None = None
    address: int = 0
    parked: bool = False
    shareable: bool = True
    descriptor: int | None = None
    handle: Any = None
    id: str = field(default_factory=lambda: os.urandom(8).hex())
    moves: int = 0
    users: int = 0
    is_read_only: bool = False  # It is another workspace's, and counts towards none of this one's totals.

    @property
    def is_on_device(self) -> bool:
        """Whether it takes up the memory that `capacity` caps."""
        return not self.parked and self.card not in (RAM_CARD, DISK_CARD) and not self.is_read_only

    def close_descriptor(self) -> None:
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)


class DeviceState(NamedTuple):
    """A device as its driver sees it. None means that the figure is unavailable."""

    name: str
    total_bytes: int | None
    free_bytes: int | None
    utilisation: int | None


def fatal_error_notice(fatal_error: str | None) -> str:
    return f"There has been a fatal CUDA error ({fatal_error}). Restart the kernel."


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Poll rather than block in the driver, so that the wait has an end and Ctrl-C works."""
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited >= seconds:
            return False
        time.sleep(min(waited / 8, 0.01))
    return True


class Backend(ABC):
    name: Literal["cuda", "host"]
    xp: ModuleType
    bus: Bus
    cards: tuple[str, ...]  # One lasting identifier for each device.
    earlier_cards: Mapping[str, str] = {}  # The same, by the identifiers that the first release gave them.
    shareable: bool  # Whether blocks can be handed to the keeper, and parked.
    granularity = GRANULARITY
    release_waits = False  # Whether `release` blocks while the device is busy.

    def card_for(self, device: int | None) -> str:
        """Where a buffer of that device is kept. None stands for host memory."""
        return HOST_CARD if self.name == "host" else RAM_CARD if device is None else self.cards[device]

    @abstractmethod
    def serving(self, card: str) -> "Backend":
        """The backend that handles the blocks of a card. It is this one, except for `RAM_CARD`."""

    @abstractmethod
    def create(self, size: int, device: int) -> Block:
        """Make and map a block, or raise `OutOfMemory`. The caller must `release` it."""

    @abstractmethod
    def create_parked(self, size: int, device: int, directory: str | None) -> Block:
        """Like `create`, but the block lies where parked ones do from the start. With no `directory`, that is RAM."""

    @abstractmethod
    def release(self, block: Block) -> None:
        """Unmap a block that nothing can reach any more."""

    @abstractmethod
    def export(self, block: Block) -> int:
        """Return a new descriptor for a mapped, shareable block. The caller closes it."""

    @abstractmethod
    def attach(self, block: Block) -> None:
        """Map a block that has a descriptor and a device but no address."""

    @abstractmethod
    def move(self, block: Block, parked: bool, directory: str) -> Callable[[], None]:
        """Put a copy of an idle block behind its address. The result gives back the old pages."""

    @abstractmethod
    def parking_room(self, directory: str) -> tuple[int, str]:
        """Return how many bytes can still be parked, and where they would go."""

    @abstractmethod
    def make_owner(self, address: int, nbytes: int) -> Owner: ...

    @abstractmethod
    def wrap(self, owner: Owner, address: int, device: int, layout: Layout) -> Array:
        """Make a plain array that keeps `owner` alive."""

    @abstractmethod
    def write(self, target: Array, source: Array) -> None:
        """Copy a CuPy array of any layout, on any device, into an array on the device, and wait."""

    @abstractmethod
    def copy_bytes(self, device: int, copies: Sequence[tuple[int, int, int]]) -> None:
        """Make many copies within an idle device, each a target, a source and a size, and wait for them."""

    @abstractmethod
    def scan(self, device: int, scans: Sequence[Scan]) -> list[Scanned]:
        """Read many pieces of an idle device's memory at once. Their checksums are those that `checksum` gives."""

    @abstractmethod
    def checksum(self, array: Array) -> int:
        """Digest the contents of a host or device array, in a way that is sensitive to position."""

    def checksums(self, arrays: Sequence[Array]) -> list[int]:
        """The same for many arrays, with one launch and one wait."""
        return list(map(self.checksum, arrays))

    @abstractmethod
    def state(self, device: int) -> DeviceState: ...

    @abstractmethod
    def device_holding(self, address: int, nbytes: int) -> int | None:
        """The device on which all of a range lies, within one allocation as far as the system can tell."""

    def findings(self, device: int) -> list[tuple[str, str]]:
        """What a device supports, as rows of the doctor's report."""
        return []

    def why_no_parking(self) -> str | None:
        """What keeps shareable blocks from being parked, if anything."""
        return None

    def follow_captures(self) -> None:  # noqa: B027
        """Have the libraries that are imported by now report their graph captures."""

    def current_device(self) -> int:
        return 0

    def active_devices(self) -> list[int]:
        """The devices worth showing: those that this process uses, or else the current one."""
        return [0]

    def has_context(self, device: int) -> bool:
        """Whether this process uses the device through CUDA, so that frameworks may have pools on it."""
        return False

    def using(self, device: int) -> AbstractContextManager[object]:
        """Make `device` the one on which the calling thread's array code runs."""
        return nullcontext()

    def visiting(self, device: int) -> AbstractContextManager[object]:
        """Like `using`, but loads no code if that is the current device already."""
        return nullcontext() if device == self.current_device() else self.using(device)

    def fence(self, device: int) -> Fence | None:
        """Mark the work queued so far. None if no mark can be made at this moment."""
        return PassedFence()

    def wait_idle(self, device: int, seconds: float = IDLE_GRACE_SECONDS) -> bool:
        """Say whether the work queued so far has ended. After a fatal error it never will, so that ends the wait."""
        fence = self.fence(device)
        if fence is None:
            return False
        return wait_until(lambda: fence.passed() or self.fatal_error() is not None, seconds) and fence.passed()

    def wait_all_idle(self, seconds: float) -> bool:
        return all(self.wait_idle(device, seconds) for device in self.active_devices())

    def drain(self, devices: list[int]) -> None:
        """Wait for as long as it takes, ahead of a driver call that would do so without hearing Ctrl-C."""
        if not all(self.wait_idle(device, math.inf) for device in devices) and not self.fatal_error():
            raise Error("This must wait for the device, so do it outside any graph capture or forked child.")

    def fatal_error(self) -> str | None:
        """Name the fatal CUDA error, if any device has had one. Never waits."""
        return None

    def require_no_fatal_error(self) -> None:
        if error := self.fatal_error():
            raise Error(fatal_error_notice(error))

    def enter_background_thread(self) -> None:  # noqa: B027
        """Prepare the calling thread to poll fences and release blocks."""

    @abstractmethod
    def leave_to_parent(self, blocks: list[Block]) -> None:
        """In a forked child, stop sharing `blocks` with the parent."""


def piece_indices(shape: tuple[int, ...], nbytes: int, most: int = PIECE_BYTES) -> Iterator[tuple[Any, ...]]:
    """Yield indices that cover an array in C order, at most `most` bytes at a time."""
    if nbytes <= most or not shape:
        yield (...,)
        return
    row_bytes = nbytes // shape[0]
    if row_bytes > most:
        for row in range(shape[0]):
            for rest in piece_indices(shape[1:], row_bytes, most):
                yield (row, *rest)
        return
    rows = most // row_bytes
    for start in range(0, shape[0], rows):
        yield (slice(start, start + rows),)
