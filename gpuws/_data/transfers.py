"""Copies between host and device arrays of any strides, now or in the background."""

import contextlib
import functools
import math
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from .._errors import public
from .._memory import system
from .._memory.backend import Array, Backend, Layout, layout_of, piece_indices, wait_until
from .._memory.bus import Fence, host_address
from .._process import THREAD_PREFIX, Flag, in_forked_child, uninterrupted
from .mover import LARGEST_DIRECT, HostArray, Mover, Pair
from .pinned import PinnedMemory

K = TypeVar("K")

_EXIT_SECONDS = 2.0
_PLAIN_DTYPES = frozenset(map(np.dtype, "?bBhHiIqQefdFD"))


class Transfer:
    """A copy in progress. It keeps both arrays alive until it is done, even if it is dropped."""

    def __init__(self, work: Callable[[], object], target: Array, device: int, after: Fence) -> None:
        self._work: Callable[[], object] | None = work
        self._target = target
        self._device = device
        self._after = after
        self._error: BaseException | None = None
        self._over = Flag()

    @property
    def done(self) -> bool:
        return self._over.is_set

    @public
    def result(self, timeout: float | None = None) -> Array:
        """Wait, and return the target. After a `TimeoutError` or Ctrl-C the copy goes on."""
        if not self._over.wait(timeout):
            raise TimeoutError(f"The transfer is still under way after {timeout} s. Call result() again.")
        if self._error is not None:
            raise self._error
        return self._target

    def __repr__(self) -> str:
        return f"<Transfer: {'failed' if self._error else 'done' if self.done else 'under way'}>"


class Background:
    """One thread for each direction runs its transfers in the order given."""

    def __init__(self, mover: Mover) -> None:
        self._mover = mover
        self._lines: dict[bool, queue.SimpleQueue[Transfer]] = {}
        self._unfinished: set[Transfer] = set()

    def start(self, work: Callable[[], object], target: Array, device: int, is_upload: bool) -> Transfer:
        """`work` runs on `device` once the work now on the caller's current stream there is over."""
        transfer = Transfer(work, target, device, self._mover.backend.bus.stream_fence())
        with uninterrupted():
            new: queue.SimpleQueue[Transfer] = queue.SimpleQueue()
            if self._lines.setdefault(is_upload, new) is new:
                threading.Thread(target=self._serve, args=(new,), name=f"{THREAD_PREFIX}transfer", daemon=True).start()
            self._unfinished.add(transfer)
            self._lines[is_upload].put(transfer)
        return transfer

    def _serve(self, line: "queue.SimpleQueue[Transfer]") -> None:
        while True:
            self._carry_out(line.get()).set()  # By then this thread holds neither array.

    def _carry_out(self, transfer: Transfer) -> Flag:
        try:
            assert transfer._work is not None
            self._mover.backend.bus.work_aside(transfer._device)
            self._mover.wait_for(transfer._after.passed)
            transfer._work()
        except BaseException as error:
            transfer._error = error.with_traceback(None)
        transfer._work = None
        self._unfinished.discard(transfer)
        return transfer._over

    def wait(self, seconds: float = math.inf) -> bool:
        """Say whether every transfer has ended within that time."""
        return wait_until(lambda: not self._unfinished, seconds)


def _is_contiguous(array: Array) -> bool:
    """On the host backend a "device" array may have any byte order."""
    return bool(array.flags.c_contiguous or array.flags.f_contiguous) and array.dtype.isnative


def _is_small_and_plain(array: Array, is_upload: bool) -> bool:
    return (
        0 < array.nbytes <= LARGEST_DIRECT[is_upload]
        and array.dtype in _PLAIN_DTYPES
        and bool(array.flags.c_contiguous)
    )


def new_on_host(layout: Layout) -> HostArray:
    system.require_ram(layout.nbytes)
    return np.empty(layout.shape, layout.dtype, layout.order)


class Copier:
    """Each method takes pairs whose device arrays are all on one device."""

    def __init__(self, backend: Backend, pinned: PinnedMemory) -> None:
        self.backend = backend
        self.mover = Mover(backend, pinned)
        self.background = Background(self.mover)
        pinned.make_room = self.mover.trim

    def is_on_device(self, array: Array) -> bool:
        return isinstance(array, self.backend.xp.ndarray)

    def new_on_device(self, layout: Layout) -> Array:
        if self.backend.name == "host":
            return new_on_host(layout)
        return self.backend.xp.ndarray(layout.shape, layout.dtype, order=layout.order)

    def new_arrays(self, layouts: Mapping[K, Layout], on_device: bool) -> dict[K, Array]:
        # RAM counts as used only once it is written, so each array could pass its own check although the total does not
        # fit.
        if not on_device or self.backend.name == "host":
            system.require_ram(sum(layout.nbytes for layout in layouts.values()))
        return {
            key: self.new_on_device(layout) if on_device else new_on_host(layout) for key, layout in layouts.items()
        }

    def small_to_device(self, source: object) -> Array | None:
        """The common case, with none of the general one's microseconds. None if it does not apply."""
        if type(source) is not np.ndarray or not _is_small_and_plain(source, True):
            return None
        target, bus = self.backend.xp.ndarray(source.shape, source.dtype), self.backend.bus
        return target if bus.copy_now(bus.address_of(target), host_address(source), source.nbytes) else None

    def small_to_host(self, source: Array) -> HostArray | None:
        backend, bus = self.backend, self.backend.bus
        if type(source) is not backend.xp.ndarray or not _is_small_and_plain(source, False):
            return None
        if len(backend.cards) > 1 and bus.device_of(source) != backend.current_device():
            return None
        target = np.empty(source.shape, source.dtype)
        return target if bus.copy_now(host_address(target), bus.address_of(source), source.nbytes) else None

    def _beside(self, pairs: Sequence[Pair]) -> contextlib.AbstractContextManager[object]:
        backend = self.backend
        return backend.visiting(backend.bus.device_of(pairs[0].on_device)) if pairs else contextlib.nullcontext()

    def copy(self, pairs: Sequence[Pair], is_upload: bool, label: str | None = None, share: int = 1) -> None:
        whole = [pair for pair in pairs if _is_contiguous(pair.on_device)]
        with self._beside(pairs):
            if is_upload:
                self.mover.upload(whole, label, share)
            else:
                self.mover.download(whole, share)
            for pair in pairs if len(whole) < len(pairs) else ():
                if not _is_contiguous(pair.on_device):
                    self._copy_strided(pair, is_upload, share)

    def _copy_strided(self, pair: Pair, is_upload: bool, share: int) -> None:
        """The device gathers or scatters, a piece at a time."""
        on_device, on_host = pair
        assert isinstance(on_host, np.ndarray)
        for index in piece_indices(on_device.shape, on_device.nbytes):
            part = on_device[index]
            packed = self.new_on_device(layout_of(part))
            if is_upload:
                self.mover.upload([Pair(packed, on_host[index])], share=share)
                part[...] = packed
            else:
                packed[...] = part
                self.mover.download([Pair(packed, on_host[index])], share)
        self.mover.wait_for(self.backend.bus.stream_fence().passed)

    def start(self, pairs: Sequence[Pair], is_upload: bool, result: object, share: int = 1) -> Transfer:
        work = functools.partial(self.copy, pairs, is_upload, share=share)
        with self._beside(pairs):
            return self.background.start(work, result, self.backend.current_device(), is_upload)

    def fetch(self, source: Array, out: HostArray) -> None:
        """Copy a host or device array to the host."""
        if self.is_on_device(source):
            self.copy([Pair(source, out)], is_upload=False)
        else:
            np.copyto(out, source if isinstance(source, np.ndarray) else source.get())

    def close(self) -> None:
        """Stop the background threads, which must not be inside the driver when it shuts down."""
        self.mover.is_closing = True
        self.mover.is_closing = not self.background.wait(_EXIT_SECONDS)  # The user's exit handlers may still save.


class Transfers:
    """A process's pinned memory, and a copier that is made when first needed."""

    def __init__(self, backend: Callable[[], Backend], pinned: PinnedMemory) -> None:
        self.pinned = pinned
        self._backend = backend
        self._forget_copier()
        in_forked_child(self._forget_copier)  # Its threads are gone there.

    def _forget_copier(self) -> None:
        self._copier: Copier | None = None
        self._starting = threading.RLock()

    @property
    def has_copier(self) -> bool:
        return self._copier is not None

    @property
    def copier(self) -> Copier:
        if self._copier is None:
            with self._starting:
                self._copier = self._copier or Copier(self._backend(), self.pinned)
        return self._copier

    def wait_idle(self, device: int, seconds: float) -> bool:
        """Transfers in the background count as work, although the device may be idle between their pieces."""
        is_quiet = self._copier is None or self._copier.background.wait(seconds)
        return is_quiet and self._backend().wait_idle(device, seconds)

    def close(self) -> None:
        if self._copier is not None:
            self._copier.close()
