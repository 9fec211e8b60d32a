"""Pinned host memory under one budget: arrays of gpuws's own, and pins on the memory of others."""

import mmap
import weakref
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from .._errors import Error, OutOfMemory
from .._memory import system
from .._memory.backend import GRANULARITY, HOST_CARD, Backend, Block, Owner, bytes_at
from .._memory.bus import LockRefused, host_address
from .._memory.heap import LARGEST_SMALL, Slabs
from .._memory.idle import IdleWork
from .._units import format_size, round_up
from .page_locks import Hold, PageLocks

_ROOM_WAIT_SECONDS = 10.0


class PinnedMemory:
    """`make_room()` drops what gpuws has pinned for itself and can do without."""

    def __init__(self, backend: Callable[[], Backend], limit: Callable[[], int | None], idle: IdleWork) -> None:
        self._backend = backend
        self._idle = idle
        self._slabs = Slabs()
        self.locks = PageLocks(lambda: backend().bus, limit)
        self.make_room: Callable[[], None] = lambda: None

    def allocate(self, nbytes: int, insist: bool = True) -> Owner:
        """Bytes that go back with their last view. Unless it is to `insist`, it never waits for room."""
        self._idle.run(0)
        return self._with_room(lambda: self._allocate(nbytes)) if insist else self._allocate(nbytes)

    def _with_room(self, attempt: Callable[[], Any]) -> Any:
        try:
            return attempt()
        except OutOfMemory:
            self.make_room()
        self._idle.finish(_ROOM_WAIT_SECONDS)
        return attempt()

    def _allocate(self, nbytes: int) -> Owner:
        with self._idle.held_off():
            small = nbytes <= LARGEST_SMALL
            place = self._slabs.take(nbytes, HOST_CARD) if small else None
            if place is None and small and self.locks.room() >= GRANULARITY:
                self._slabs.open(self._new_block(GRANULARITY))
                place = self._slabs.take(nbytes, HOST_CARD)
            block, offset = place or (self._new_block(round_up(max(nbytes, 1), mmap.PAGESIZE)), 0)
            block.users += 1
            owner = bytes_at(block.address + offset, nbytes)
            weakref.finalize(owner, self._idle.add, lambda: self._give_back(block, offset, nbytes)).atexit = False
            return owner

    def _new_block(self, size: int) -> Block:
        try:
            system.require_ram(size)
            pages = self._backend().bus.map_lockable(size)
        except (OSError, OverflowError, OutOfMemory) as error:
            raise OutOfMemory(f"No room for {format_size(size)} of pinned host memory. {error}") from None
        address = host_address(np.frombuffer(pages, np.uint8))
        hold = Hold(address, address + size)
        try:
            self.locks.add(hold)
        except LockRefused as refusal:
            raise OutOfMemory(
                f"No room for {format_size(size)} of pinned host memory: {refusal}, with "
                f"{format_size(self.locks.nbytes)} pinned. Use an ordinary array: transfers are nearly as fast."
            ) from None
        return Block(size, HOST_CARD, 0, address, handle=(pages, hold))

    def _give_back(self, block: Block, offset: int, nbytes: int) -> None:
        self._slabs.give_back(block, offset, nbytes)
        block.users -= 1
        if not block.users:
            self._slabs.close(block)
            pages, hold = block.handle
            self.locks.remove(hold)
            pages.close()
            block.address = 0

    def pin(self, hold: Hold, buffer: object) -> "Pin":
        """Lock someone else's memory. The pin keeps `buffer` alive."""
        nbytes, pin = hold.end - hold.start, Pin(self, hold)
        with self._idle.held_off():
            pinned_by_others = not self.locks.touches(hold) and self._backend().bus.is_locked(hold.start, nbytes)
        if not nbytes or pinned_by_others:
            return pin

        def remove(kept_alive: object = buffer) -> None:
            self.locks.remove(hold)

        def add() -> None:
            self.locks.add(hold)
            pin._release = weakref.finalize(pin, self._idle.add, remove)
            pin._release.atexit = False

        try:
            self._with_room(lambda: self.change(hold, add))
        except LockRefused as refusal:
            raise Error(
                f"{format_size(nbytes)} of host memory cannot be pinned: {refusal}. Mapped files often cannot. "
                "Transfers work without it; or copy the data into gpuws.pinned(...)."
            ) from None
        return pin

    def change(self, hold: Hold, apply: Callable[[], None]) -> None:
        """Add or remove a hold, first waiting for the device if that unlocks pages which a copy may be using."""
        with self._idle.held_off():
            if not self.locks.unlocks(hold):
                return apply()
        self._backend().drain(self._backend().active_devices())
        with self._idle.held_off():
            apply()


class Pin:
    """Keeps `nbytes` at `address` page-locked until it is closed or collected."""

    def __init__(self, memory: PinnedMemory, hold: Hold) -> None:
        self.address = hold.start
        self.nbytes = hold.end - hold.start
        self._memory = memory
        self._hold = hold
        self._release: Any = None

    def close(self) -> None:
        """Wait for the device, and unlock. After this the memory's owner may free it."""

        def remove() -> None:
            if self._release.detach() is not None:
                self._memory.locks.remove(self._hold)

        if self._release is not None and self._release.alive:
            self._memory.change(self._hold, remove)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Pin of {format_size(self.nbytes)} at {self.address:#x}>"
