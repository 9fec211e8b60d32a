"""Copies between host and device arrays of any strides, now or in the background."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from .._memory import system
from .._memory.backend import Array, Backend, Layout, layout_of
from .._memory.bus import host_address
from .._memory.pieces import piece_indices
from .background import Background, Transfer
from .mover import LARGEST_DIRECT, HostArray, Mover, Pair
from .pinned import PinnedMemory

K = TypeVar("K")

_EXIT_SECONDS = 2.0
_PLAIN_DTYPES = frozenset(map(np.dtype, "?bBhHiIqQefdFD"))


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
