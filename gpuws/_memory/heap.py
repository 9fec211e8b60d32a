"""The workspace's memory: which blocks exist, who uses them, and when they can go back.

A span's life is: owned, dropped (its owner died), pending (behind a fence), released. The step to
"dropped" happens in a finalizer, on any thread and possibly inside any other call here, so it takes
no lock and only appends to queues. Callers hold the store's lock for everything else.
"""

import bisect
import itertools
import time
import weakref
from collections import deque
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from .._errors import OutOfMemory
from .._units import MiB, format_size, round_up
from .backend import RAM_CARD, Backend, Block, Owner
from .bus import Fence

LARGEST_SMALL = MiB
_ALIGNMENT = 512  # What CuPy's own pool gives.


def padded(nbytes: int) -> int:
    return round_up(max(nbytes, 1), _ALIGNMENT)


class Slabs:
    """Small arrays share blocks, so that each costs neither a whole block nor a descriptor.

    It is first fit over the gaps of each open slab. A block that is not open gives out nothing.
    """

    def __init__(self) -> None:
        self._gaps: dict[Block, list[tuple[int, int]]] = {}  # Sorted (start, end) pairs.
        self._spent_once: set[Block] = set()

    def open(self, block: Block) -> None:
        self._gaps[block] = [(0, block.size)]

    def close(self, block: Block) -> None:
        self._gaps.pop(block, None)
        self._spent_once.discard(block)

    def stop_reuse(self, *cards: str) -> None:
        """Never give out again a range that is in use now: another process may still take it for an array.

        This applies to the slabs of `cards`, or else to all.
        """
        self._spent_once.update(block for block in self._gaps if not cards or block.card in cards)

    def stop_reuse_of(self, block: Block) -> None:
        if block in self._gaps:
            self._spent_once.add(block)

    def take(self, nbytes: int, card: str) -> tuple[Block, int] | None:
        size = padded(nbytes)
        for block, gaps in reversed(self._gaps.items()):
            if block.card != card:
                continue
            for position, (start, end) in enumerate(gaps):
                if end - start >= size:
                    gaps[position : position + 1] = [(start + size, end)] if end - start > size else []
                    return block, start
        return None

    def give_back(self, block: Block, offset: int, nbytes: int) -> None:
        gaps = self._gaps.get(block)
        if gaps is None or block in self._spent_once:
            return
        start, end = offset, offset + padded(nbytes)
        first = last = bisect.bisect(gaps, (start, end))
        if first > 0 and gaps[first - 1][1] == start:
            first -= 1
            start = gaps[first][0]
        if last < len(gaps) and gaps[last][0] == end:
            end = gaps[last][1]
            last += 1
        gaps[first:last] = [(start, end)]


@dataclass(eq=False, slots=True)
class Span:
    """The bytes of one array within a block."""

    block: Block
    offset: int
    nbytes: int
    fence: Fence | None = None
    watches: tuple["_Watch", ...] = ()

    @property
    def address(self) -> int:
        return self.block.address + self.offset if self.block.address else 0

    def owner(self) -> Owner | None:
        watches = self.watches
        return watches[0]() if watches else None


class _Watch(weakref.ref[Owner]):
    __slots__ = ("span",)
    span: Span


class Heap:
    def __init__(
        self, backend: Callable[[], Backend], capacity: Callable[[], int | None], wake: Callable[[], None]
    ) -> None:
        self._backend = backend
        self.capacity = capacity
        self._wake = wake
        self.blocks: dict[str, Block] = {}  # Those that count as the workspace's.
        self.attached: dict[Block, None] = {}  # Those of other workspaces that are mapped here.
        self.device_bytes = 0
        self.slabs = Slabs()
        self.pending: list[Span] = []
        self.last_fenced = 0.0
        self.closed = False
        # A weak reference calls back only while it is itself alive, so the spans that hold them are kept here.
        self._owned: set[Span] = set()
        self._dropped: deque[_Watch] = deque()

    def block_size(self, nbytes: int) -> int:
        return round_up(max(nbytes, 1), self._backend().granularity)

    def excess(self, nbytes: int) -> int:
        """By how much `nbytes` more would pass the capacity."""
        capacity = self.capacity()
        return 0 if capacity is None else max(self.device_bytes + nbytes - capacity, 0)

    def require_capacity(self, nbytes: int) -> None:
        if self.excess(nbytes):
            raise OutOfMemory(f"That would pass the capacity of {format_size(self.capacity())}.")

    def allocate(self, nbytes: int, card: str) -> tuple[Span, Owner]:
        small = nbytes <= LARGEST_SMALL
        place = self.slabs.take(nbytes, card) if small else None
        if place is None:
            block = self._create(nbytes, card)
            if small:
                self.slabs.open(block)
            place = (self.slabs.take(nbytes, card) if small else None) or (block, 0)
        span = self.span(*place, nbytes)
        return span, self.own(span)

    def allocate_together(self, sizes: Sequence[int], card: str) -> list[tuple[Span, Owner]]:
        """Put spans side by side in one block, which goes back with the last of them."""
        if (total := sum(map(padded, sizes))) <= LARGEST_SMALL:
            return [self.allocate(nbytes, card) for nbytes in sizes]
        return self.divide(self._create(total, card), sizes)

    def divide(self, block: Block, sizes: Sequence[int]) -> list[tuple[Span, Owner]]:
        offsets = itertools.accumulate(map(padded, sizes), initial=0)
        spans = [self.span(block, offset, nbytes) for offset, nbytes in zip(offsets, sizes, strict=False)]
        return [(span, self.own(span)) for span in spans]

    def _create(self, nbytes: int, card: str) -> Block:
        backend, size = self._backend().serving(card), self.block_size(nbytes)
        if card != RAM_CARD:
            self.require_capacity(size)
        block = backend.create(size, backend.cards.index(card))
        self.count(block)
        return block

    def _backend_of(self, block: Block) -> Backend:
        return self._backend().serving(block.card)

    def count(self, block: Block) -> None:
        """Count a block as the workspace's."""
        self.blocks[block.id] = block
        self.device_bytes += block.size if block.is_on_device else 0

    def moved(self, block: Block, parked: bool) -> None:
        self.device_bytes += -block.size if parked else block.size
        block.parked = parked
        block.moves += 1

    def span(self, block: Block, offset: int, nbytes: int) -> Span:
        """Use part of a block. The caller must `own` or `discard` the span."""
        block.users += 1
        return Span(block, offset, nbytes)

    def own(self, span: Span, owner: Owner | None = None) -> Owner:
        """Tie a span's life to an owner."""
        if owner is None:
            owner = self._backend_of(span.block).make_owner(span.address, span.nbytes)
        # Callbacks run in reverse order, so the span is queued before it is fenced. The callback that
        # queues it is a C function, which Ctrl-C cannot cut short.
        span.watches = (_Watch(owner, self._mark), _Watch(owner, self._dropped.append))
        for watch in span.watches:
            watch.span = span
        self._owned.add(span)
        return owner

    def _mark(self, watch: _Watch) -> None:
        # Fenced here and not later, so that work queued after the drop does not delay the release.
        if not self.closed:
            watch.span.fence = self._fence(watch.span)
            self._wake()

    def _fence(self, span: Span) -> Fence | None:
        device = span.block.device
        fence = self._backend_of(span.block).fence(device) if device is not None and span.block.address else None
        if fence is not None:
            self.last_fenced = time.monotonic()
        return fence

    def discard(self, span: Span) -> None:
        """Queue a span that never had an owner."""
        span.fence = self._fence(span)
        self.pending.append(span)
        self._wake()

    def has_dropped(self) -> bool:
        return bool(self._dropped)

    def take_dropped(self) -> list[Span]:
        """Move the spans whose owners have died to `pending`, and return them."""
        spans = []
        while self._dropped:
            span = self._dropped.popleft().span
            span.watches = ()
            self._owned.discard(span)
            spans.append(span)
        self.pending += spans
        return spans

    def release_finished(
        self, may_fence: bool, held_back: Container[str], on_released: Callable[[list[Span]], None]
    ) -> None:
        """Release the pending spans that no device work can reach, outside the blocks that are `held_back`.

        If the driver refuses a block, those released so far are still reported, and the rest stay pending.
        That block stays counted and is not tried again, since half of its release may have happened.
        """
        finished: list[Span] = []
        idle: dict[int, bool] = {}
        waiting, self.pending = self.pending, []
        try:
            while waiting:
                span = waiting[-1]
                if span.block.id not in held_back and self._is_finished(span, may_fence, idle):
                    finished.append(waiting.pop())
                    self._release(span)
                else:
                    self.pending.append(waiting.pop())
        finally:
            self.pending += waiting
            on_released(finished)

    def _is_finished(self, span: Span, may_fence: bool, idle: dict[int, bool]) -> bool:
        device = span.block.device
        if device is None or not span.block.address:
            return True
        if span.fence is None and may_fence:
            span.fence = self._fence(span)
        if span.fence is None or not span.fence.passed():
            return False
        if not self._backend_of(span.block).release_waits:
            return True
        if device not in idle:
            idle[device] = self._backend().wait_idle(device)
        return idle[device]

    def _release(self, span: Span) -> None:
        span.fence = None
        self.slabs.give_back(span.block, span.offset, span.nbytes)
        self.let_go(span.block)

    def let_go(self, block: Block) -> None:
        """End one use of a block, and give it back with the last."""
        block.users -= 1
        if block.users:
            return
        self.slabs.close(block)
        if block.address:
            self._backend_of(block).release(block)
        block.close_descriptor()
        block.address = 0
        self.attached.pop(block, None)
        if self.blocks.pop(block.id, None) is not None and block.is_on_device:
            self.device_bytes -= block.size
