"""The host backend: NumPy arrays on memfd blocks, or on anonymous memory where there is no memfd."""

import ctypes
import errno
import mmap
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence

import numpy as np
import xxhash

from .._errors import Error, OutOfMemory
from .._units import format_size
from . import system
from .backend import HOST_CARD, RAM_CARD, Array, Backend, Block, DeviceState, Layout, Owner, bytes_at, piece_indices
from .bus import HostBus
from .scans import Scan, Scanned, scan_on_host

_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_MFD_CLOEXEC = 1
_MAP_FAILED = ctypes.c_void_p(-1).value


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _map(descriptor: int, size: int, flags: int, address: int = 0) -> int:
    flags |= _MAP_FIXED if address else 0
    mapped: int = system.libc().mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
    if mapped == _MAP_FAILED:
        raise _last_error()
    return mapped


def new_memfd() -> int:
    """Through libc, because conda's Python is built without `os.memfd_create`."""
    descriptor: int = system.libc().memfd_create(b"gpuws", _MFD_CLOEXEC)
    if descriptor < 0:
        raise _last_error()
    return descriptor


def memfd_holding(contents: bytes) -> int:
    with open(new_memfd(), "wb") as file:
        file.write(contents)
        return os.dup(file.fileno())


def _unnamed_file(directory: str) -> int:
    os.makedirs(directory, mode=0o700, exist_ok=True)
    with tempfile.TemporaryFile(dir=directory) as file:
        return os.dup(file.fileno())


def host_checksum(array: Array) -> int:
    digest = xxhash.xxh3_64()
    array = array.T if array.flags.f_contiguous else array
    for index in piece_indices(array.shape, array.nbytes):
        digest.update(np.ascontiguousarray(array[index]).reshape(-1).view(np.uint8).data)
    return digest.intdigest()


class HostBackend(Backend):
    name = "host"
    xp = np
    bus = HostBus()

    def __init__(self, shareable: bool, card: str = HOST_CARD) -> None:
        self.cards = (card,)
        self.shareable = shareable and sys.platform == "linux" and hasattr(system.libc(), "memfd_create")

    def serving(self, card: str) -> Backend:
        return HostBackend(self.shareable, card) if card == RAM_CARD else self

    def create(self, size: int, device: int) -> Block:
        system.require_ram(size)
        block = Block(size, self.cards[device], device)
        try:
            block.descriptor = self._new_descriptor()
            if block.descriptor is None:
                block.shareable = False
                block.handle = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
                block.address = np.frombuffer(block.handle, np.uint8).ctypes.data
            else:
                os.posix_fallocate(block.descriptor, 0, size)
                block.address = _map(block.descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        except OSError as error:
            block.close_descriptor()
            raise OutOfMemory(f"The system refused {format_size(size)}: {error.strerror}.") from None
        return block

    def create_parked(self, size: int, device: int, directory: str | None) -> Block:
        if directory is None:
            block = self.create(size, device)
            block.parked = True
            return block
        block = Block(size, self.cards[device], device, parked=True)
        try:
            block.descriptor = _unnamed_file(directory)
            os.posix_fallocate(block.descriptor, 0, size)
            block.address = _map(block.descriptor, size, mmap.MAP_SHARED)
        except OSError as error:
            block.close_descriptor()
            raise OutOfMemory(f"Cannot write to {directory}: {error.strerror}.") from None
        return block

    def _new_descriptor(self) -> int | None:
        if not self.shareable:
            return None
        try:
            descriptor = new_memfd()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOSYS, errno.EPERM):
                return None
            raise
        if system.can_spare(descriptor):
            return descriptor
        os.close(descriptor)
        return None

    def release(self, block: Block) -> None:
        if block.handle is None:
            system.libc().munmap(block.address, block.size)
        else:
            block.handle.close()
        block.close_descriptor()

    def export(self, block: Block) -> int:
        if block.descriptor is None:
            raise OSError(errno.EMFILE, "the block's descriptor could not be spared")
        return os.dup(block.descriptor)

    def attach(self, block: Block) -> None:
        assert block.descriptor is not None
        # PyTorch has no read-only tensors, so a reader's write gets a private page. The others show the owner's writes.
        flags = mmap.MAP_PRIVATE | _MAP_NORESERVE if block.is_read_only else mmap.MAP_SHARED
        block.address = _map(block.descriptor, block.size, flags)

    def move(self, block: Block, parked: bool, directory: str) -> Callable[[], None]:
        if not parked:
            system.require_ram(block.size)
        descriptor = None
        try:
            descriptor = _unnamed_file(directory) if parked else new_memfd()
            os.posix_fallocate(descriptor, 0, block.size)
            unwritten = self.make_owner(block.address, block.size).data
            while unwritten:
                unwritten = unwritten[os.write(descriptor, unwritten) :]
            _map(descriptor, block.size, mmap.MAP_SHARED, block.address)
        except OSError as error:
            if descriptor is not None:
                os.close(descriptor)
            place = f"{directory}: {error.strerror}. Set GPUWorkspace.park_dir to a directory with room"
            raise Error(f"Cannot write to {place if parked else f'RAM: {error.strerror}'}.") from None
        old = Block(block.size, block.card, descriptor=block.descriptor)
        block.descriptor = descriptor
        return old.close_descriptor

    def parking_room(self, directory: str) -> tuple[int, str]:
        existing = os.path.abspath(directory)
        while not os.path.exists(existing):
            existing = os.path.dirname(existing)
        return shutil.disk_usage(existing).free, f"the disk of {directory}"

    def make_owner(self, address: int, nbytes: int) -> Owner:
        return bytes_at(address, max(nbytes, 1))

    def wrap(self, owner: Owner, address: int, device: int, layout: Layout) -> Array:
        return np.ndarray(layout.shape, layout.dtype, buffer=owner, order=layout.order)

    def write(self, target: Array, source: Array) -> None:
        np.copyto(target, source.get())

    def copy_bytes(self, device: int, copies: Sequence[tuple[int, int, int]]) -> None:
        for target, source, nbytes in copies:
            ctypes.memmove(target, source, nbytes)

    def scan(self, device: int, scans: Sequence[Scan]) -> list[Scanned]:
        return [scan_on_host(bytes_at(address, nbytes), format) for address, nbytes, format in scans]

    def checksum(self, array: Array) -> int:
        return host_checksum(array if isinstance(array, np.ndarray) else array.get())

    def state(self, device: int) -> DeviceState:
        return DeviceState("host RAM", system.machine_ram(), system.available_ram(), None)

    def device_holding(self, address: int, nbytes: int) -> int | None:
        return 0 if system.access_to(address, nbytes) == "write" else None

    def leave_to_parent(self, blocks: list[Block]) -> None:
        for block in blocks:
            if block.address and block.handle is None:
                self._map_copy_on_write(block)
            block.shareable = False

    def _map_copy_on_write(self, block: Block) -> None:
        if block.descriptor is not None:
            _map(block.descriptor, block.size, mmap.MAP_PRIVATE, block.address)
        elif block.shareable:  # Its descriptor was closed at the limit, so it takes a real copy.
            memory = self.make_owner(block.address, block.size)
            contents = memory.copy()
            _map(-1, block.size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, block.address)
            memory[:] = contents
