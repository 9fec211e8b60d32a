"""Evaluating a declaration and giving its results memory of their own."""

import threading
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from .._data.mover import Pair
from .._data.stored import is_stored
from .._data.transfers import Transfers
from .._entries.blocks import Blocks
from .._entries.entry import Member
from .._entries.ladder import Ladder, Need
from .._errors import out_of_memory
from .._memory import pools, system
from .._memory.backend import Array, Backend, Block, Layout, Owner, layout_of
from .._memory.cupy_allocator import Scratch
from .._memory.heap import LARGEST_SMALL, Span
from .._memory.selection import LazyBackend
from .._process import in_forked_child, uninterrupted
from .._units import GiB, format_size
from .._values.conversion import Key

T = TypeVar("T")


class Placement:
    """One declaration's work on one device."""

    def __init__(self, blocks: Blocks, backend: Backend, transfers: Transfers, ladder: Ladder, device: int) -> None:
        self.thread = threading.get_ident()
        self.running = threading.Lock()  # A bare lock is the one thing that no Ctrl-C can leave held.
        self._blocks = blocks
        self._backend = backend
        self._transfers = transfers
        self._ladder = ladder
        self._device = device
        self._scratch = Scratch(backend, device, self._with_room, blocks.retire) if backend.name == "cuda" else None
        self._torch_bytes = pools.torch_reserved_bytes(device)

    def empty_torch_cache(self) -> None:
        """What PyTorch took for the evaluation would otherwise stay in its cache, beside the workspace's copy."""
        if pools.torch_reserved_bytes(self._device) > self._torch_bytes and self._backend.wait_idle(self._device):
            pools.empty_torch_cache()

    def close(self) -> None:
        with uninterrupted():
            scratch, self._scratch = self._scratch, None
            if scratch is not None:
                scratch.close()

    def evaluate(self, expression: Callable[[], T]) -> T:
        if self._scratch is None:
            return expression()
        with self._backend.xp.cuda.using_allocator(self._scratch.malloc), pools.expandable_torch_segments():
            return expression()

    def _with_room(self, attempt: Callable[[], Block], size: int) -> Block:
        return self._ladder.make_room(Need(attempt, format_size(size), self._device, size, 0))

    def retire_spares(self) -> None:
        if self._scratch is not None:
            self._scratch.retire_spares()

    def place(self, sources: dict[str, dict[Key, Array]]) -> dict[str, list[Member]]:
        """Empties each of `sources`: an array can be taken over where it lies only if nothing else refers to it."""
        self._refuse_if_hopeless(list(sources), [a.nbytes for group in sources.values() for a in group.values()])
        placed: dict[str, list[Member]] = {name: [] for name in sources}
        uploads: list[Pair] = []  # They go in one transfer, which keeps the bus full over many small arrays.
        for name, group in sources.items():
            for key in list(group):
                layout = group[key].layout if is_stored(group[key]) else layout_of(group[key])
                span, owner = self._house(name, [group.pop(key)], layout, uploads)
                placed[name].append(Member(key, layout, span, None, held=owner))
        if uploads:
            self._transfers.copier.mover.upload(uploads, f"loading {', '.join(sources)}")
        # Taking a checksum also waits until the array has been written.
        for members in placed.values():
            for member in members:
                member.checksum = self._backend.checksum(self._blocks.view(member.span))
        return placed

    def claim(self, address: int, nbytes: int) -> tuple[Span, Owner] | None:
        """Make a buffer of an object the workspace's where it lies, if this evaluation gave it a block of its own."""
        block = self._scratch.block_at(address) if self._scratch else None
        if self._scratch is None or block is None or (owner := self._scratch.owner_of(block)) is None:
            return None
        return self._take_over(self._scratch, block, nbytes, format_size(nbytes), owner)

    def _refuse_if_hopeless(self, names: list[str], sizes: list[int]) -> None:
        capacity = self._blocks.capacity
        if capacity is None:
            return
        small = [size for size in sizes if size <= LARGEST_SMALL]
        needed = sum(self._blocks.size_for(size) for size in sizes if size > LARGEST_SMALL)
        needed += self._blocks.size_for(sum(small)) if small else 0
        if needed > capacity:
            raise out_of_memory(
                f"{', '.join(names)} would take {format_size(needed)} in whole blocks, more than the capacity of "
                f"{format_size(capacity)}. Make it smaller, or raise the limit: %config GPUWorkspace.capacity"
            )

    def _house(self, name: str, box: list[Array], layout: Layout, uploads: list[Pair]) -> tuple[Span, Owner]:
        """`box` holds the only reference that gpuws has to the source. One on the host is added to `uploads`."""
        nbytes = layout.nbytes
        size = self._blocks.size_for(nbytes)
        what = f"{name} ({format_size(nbytes)})"
        block = self._scratch.block_under(box[0]) if self._scratch and nbytes > LARGEST_SMALL else None
        if self._scratch and block and (block.size == size or not self._has_room_for_copy(size)):
            box.clear()
            owner = self._scratch.owner_of(block)
            if owner is None:
                return self._take_over(self._scratch, block, nbytes, what)
            box.append(self._backend.wrap(owner, block.address, self._device, layout))
        if self._cannot_fit_twice(box[0], size):
            box.append(self._on_host(box.pop(), layout))
            self._ladder.empty_caches(self._device)
        need = Need(lambda: self._blocks.allocate(nbytes, self._device), what, self._device, size, size)
        span, owner = self._ladder.make_room(need)
        target = self._backend.wrap(owner, span.address, self._device, layout)
        if isinstance(box[0], np.ndarray) or is_stored(box[0]):
            uploads.append(Pair(target, box.pop()))
        else:
            self._backend.write(target, box.pop())
        return span, owner

    def _cannot_fit_twice(self, source: Array, size: int) -> bool:
        if self._backend.name != "cuda" or size < GiB or not isinstance(source, self._backend.xp.ndarray):
            return False
        is_contiguous = source.flags.c_contiguous or source.flags.f_contiguous
        free = self._backend.state(self._device).free_bytes or 0
        return is_contiguous and free + self._blocks.device_bytes < size < system.available_ram() // 2

    def _on_host(self, source: Array, layout: Layout) -> Array:
        """Another framework's array goes by way of the host, so that its memory can be given back first."""
        staged = np.empty(layout.shape, layout.dtype, layout.order)
        self._transfers.copier.fetch(source, staged)
        return staged

    def _has_room_for_copy(self, size: int) -> bool:
        return (self._backend.state(self._device).free_bytes or 0) > 2 * size

    def _take_over(
        self, scratch: Scratch, block: Block, nbytes: int, what: str, owner: Owner | None = None
    ) -> tuple[Span, Owner]:
        with uninterrupted():
            scratch.hand_over(block)
            span, owner = self._blocks.take_over(block, nbytes, owner)
        self._ladder.make_room(Need(lambda: self._blocks.count(block), what, self._device, 0, block.size))
        return span, owner


class Placer:
    """Runs placements, and sees that each is closed however many times Ctrl-C cuts its clean-up short."""

    def __init__(self, blocks: Blocks, backend: LazyBackend, transfers: Transfers, ladder: Ladder) -> None:
        self._blocks = blocks
        self._backend = backend
        self._transfers = transfers
        self._ladder = ladder
        self._open: set[Placement] = set()
        in_forked_child(self._open.clear)

    def run(self, device: int, work: Callable[[Placement], T]) -> T:
        with self._backend().using(device):
            placement = Placement(self._blocks, self._backend(), self._transfers, self._ladder, device)
            try:
                with placement.running:
                    self._open.add(placement)
                    result = work(placement)
                    placement.empty_torch_cache()
                    return result
            finally:
                self.close_abandoned()

    def close_abandoned(self) -> None:
        for placement in list(self._open):
            if not placement.running.locked():
                placement.close()
                self._open.discard(placement)

    def retire_spares(self) -> None:
        """Give up the spare temporaries of the declarations that this thread is evaluating."""
        for placement in list(self._open):
            if placement.thread == threading.get_ident():
                placement.retire_spares()
