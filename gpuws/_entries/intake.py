"""Giving an object's buffers a home in the workspace.

A buffer moves there if all its users can be pointed at the new memory. Otherwise the workspace has only a copy,
which is never written to: when the buffer changes, a new copy takes its place, so a crash leaves one that is whole.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from .._memory import pools
from .._memory.backend import RAM_CARD, Array, Owner, bytes_layout
from .._memory.heap import LARGEST_SMALL, Span
from .._memory.ranges import Ranges
from .._memory.selection import LazyBackend
from .._process import gc_disabled
from .._units import GiB, MiB, format_size
from .._values.buffers import Buffer
from .._values.skeleton import Parts, Unstorable, put_together, take_apart
from .entry import Member
from .ladder import Ladder, Need
from .recording import BufferFacts, CopyKey
from .store import Store

# Buffers move in batches, each to one block. A batch is on the device twice while it moves, so it is a small
# part of the object; and it is not tiny, as each block costs a descriptor and is rounded up to whole pages.
_BATCHES = 32
_SMALLEST_BATCH, _LARGEST_BATCH = 32 * MiB, GiB

Memory: TypeAlias = tuple[Span, Owner]
Claim: TypeAlias = Callable[[int, int], Memory | None]


class Housed(NamedTuple):
    """An object whose buffers are all in the workspace, in the order of its skeleton."""

    parts: Parts
    members: list[Member]
    copies: dict[CopyKey, Span]


class _Place(NamedTuple):
    """Where the workspace has a buffer, or a copy of it."""

    span: Span
    start: int
    is_copy: bool
    owner: Owner


def batches(sizes: Sequence[int]) -> Iterator[slice]:
    limit = min(max(sum(sizes) // _BATCHES, _SMALLEST_BATCH), _LARGEST_BATCH)
    start, total = 0, 0
    for position, size in enumerate(sizes):
        if total and total + size > limit:
            yield slice(start, position)
            start, total = position, 0
        total += size
    if start < len(sizes):
        yield slice(start, len(sizes))


class Intake:
    """The device must be idle while its memory is moved or copied. Only `take_in` waits for that."""

    def __init__(self, store: Store, backend: LazyBackend, ladder: Ladder) -> None:
        self._store = store
        self._blocks = store.blocks
        self._backend = backend
        self._ladder = ladder
        self._loose: list[Span] = []  # In use, but of no entry yet. An interrupted move is taken up again from these.

    def take_apart(self, name: str, value: object) -> Parts:
        find = self._finder()
        parts = take_apart(value, name, lambda address: find(address) is not None)
        if self._backend().name == "host" and (stray := next((b for b in parts.buffers if b.device is not None), None)):
            raise Unstorable(
                f"{name} has memory on a GPU ({stray.path}), and the workspace is on the host backend. "
                "Move it to the CPU, or restart with GPUWS_BACKEND=auto.",
                stray.path,
            )
        return parts

    def _finder(self) -> Callable[[int], Span | None]:
        if self._loose:
            in_use = self._store.spans_in_use(self._loose)
            self._loose = [span for span in self._loose if span.owner() is not None and span not in in_use]
        in_ledger, loose = self._blocks.span_finder(), Ranges((s.address, s.nbytes, s) for s in self._loose)
        return lambda address: in_ledger(address) or loose.at(address)

    def _homes(self, buffers: Sequence[Buffer]) -> list[Memory | None]:
        find, homes = self._finder(), list[Memory | None]()
        for buffer in buffers:
            span = None if buffer.is_temporary else find(buffer.address)
            owner = span.owner() if span and buffer.address + buffer.nbytes <= span.address + span.nbytes else None
            homes.append(None if span is None or owner is None else (span, owner))
        return homes

    def _outside(self, parts: Parts) -> list[Buffer]:
        return [buffer for buffer, home in zip(parts.buffers, self._homes(parts.buffers), strict=True) if not home]

    @gc_disabled()
    def take_in(self, name: str, box: list[object], claim: Claim | None = None) -> Housed:
        """House the object in `box`, and put another there if it has to be built anew on the workspace's memory.

        A declaration's result comes with a `claim`, which may give the memory at an address as it lies.
        """
        parts = self.take_apart(name, box[0])
        self._backend().drain(sorted({buffer.device for buffer in self._outside(parts) if buffer.device is not None}))
        if claim is not None:
            claimed = [claim(buffer.address, buffer.nbytes) for buffer in self._outside(parts)]
            self._loose += [span for span, _ in filter(None, claimed)]
        self.move_in(name, parts, is_new=claim is not None)
        if unswappable := [buffer for buffer in self._outside(parts) if buffer.can_rebuild()]:
            box[0] = self._rebuilt(name, parts, unswappable)
            del parts, unswappable
            parts = self.take_apart(name, box[0])
            self._empty_caches(parts.buffers)
        return self.house(name, parts, (), {})

    def _rebuilt(self, name: str, parts: Parts, unswappable: list[Buffer]) -> object:
        copies = {buffer: memory for batch in self._copied(name, parts, unswappable) for buffer, memory in batch}
        memories = [copies[buffer] if buffer in copies else buffer.as_bytes() for buffer in parts.buffers]
        return put_together(parts.skeleton, memories, anew=True)

    def move_in(self, name: str, parts: Parts, is_new: bool) -> None:
        """Move in place what can be moved. `is_new` says that the user's code has not had the object yet."""
        # What is attached stays on its owner's memory, and goes on following the owner.
        movable = [b for b in self._outside(parts) if b.can_move() and not self._blocks.is_read_only(b.address)]
        if not is_new and any(buffer.device is not None for buffer in movable) and pools.torch_has_graphs():
            # A captured graph would go on using the old addresses.
            movable = [buffer for buffer in movable if buffer.device is None]
        self._empty_caches(movable)
        for group in [movable] if is_new else self._by_likely_life(name, movable):
            for batch in self._copied(name, parts, group):
                for buffer, memory in batch:
                    buffer.move_to(memory)
                self._empty_caches([buffer for buffer, _ in batch])

    def _by_likely_life(self, name: str, buffers: list[Buffer]) -> Iterable[list[Buffer]]:
        """A block goes back only with its last buffer, so what a loop appends must not lie beside what it replaces.

        A buffer that has taken another's place is likely to be replaced again. Sizes tell the two apart where places
        do not, as when each step's weights are stored under a new key.
        """
        entry, groups = self._store.entry(name), dict[tuple[bool, bool], list[Buffer]]()
        places = {member.key for member in entry.members} if entry and buffers else ()
        for buffer in buffers:
            is_replacement = bool(places) and buffer.path in places
            groups.setdefault((is_replacement, buffer.nbytes <= LARGEST_SMALL), []).append(buffer)
        return groups.values()

    def _empty_caches(self, buffers: Sequence[Buffer]) -> None:
        for device in {buffer.device for buffer in buffers if buffer.device is not None}:
            self._ladder.empty_caches(device)

    def _copied(self, name: str, parts: Parts, buffers: list[Buffer]) -> Iterator[list[tuple[Buffer, Array]]]:
        """Copy buffers a batch at a time. By address, so that a framework's segments empty one after another."""
        for device in {buffer.device for buffer in buffers}:
            group = sorted((buffer for buffer in buffers if buffer.device == device), key=lambda b: b.address)
            for batch in (group[part] for part in batches([buffer.nbytes for buffer in group])):
                memories = self._allocate(name, [buffer.nbytes for buffer in batch], device, parts)
                yield [(b, self._fill(span, b.as_bytes())) for b, (span, _) in zip(batch, memories, strict=True)]

    def allocate(self, name: str, sizes: Sequence[int], device: int | None) -> list[Array]:
        """Bytes in the workspace, on which to build an object that is then taken in without a copy."""
        return [self._blocks.view(span) for span, _ in self.allocate_spans(name, sizes, device)]

    def allocate_spans(self, name: str, sizes: Sequence[int], device: int | None) -> list[Memory]:
        return [memory for part in batches(sizes) for memory in self._allocate(name, sizes[part], device, None)]

    def _allocate(self, name: str, sizes: Sequence[int], device: int | None, parts: Parts | None) -> list[Memory]:
        card = self._backend().card_for(device)
        attempt = functools.partial(self._blocks.allocate_together, sizes, card)
        try:
            memories = attempt()
        except MemoryError:
            if card == RAM_CARD:  # Nothing on the ladder makes room there.
                raise
            size, own = self._blocks.size_for(sum(sizes)), self._homes(parts.buffers if parts else ())
            spare = frozenset(span.block for span, _ in filter(None, own))
            what = f"{format_size(sum(sizes))} of {name}"
            memories = self._ladder.make_room(Need(attempt, what, device or 0, size, size, spare))
        self._loose += [span for span, _ in memories]
        return memories

    def _fill(self, span: Span, source: Array) -> Array:
        target = self._blocks.view(span)
        if isinstance(source, np.ndarray):
            np.copyto(target, source)
        else:
            self._backend().write(target, source)
        return target

    def house(self, name: str, parts: Parts, earlier: Sequence[Member], known: dict[CopyKey, Span]) -> Housed:
        """Copy the buffers that lie outside the workspace, unless one of the `known` copies is still good.

        The `earlier` members are used again where they still apply.
        """
        places, copies = [], {}
        homes, checksum = self._homes(parts.buffers), self._backend().checksum
        if parts.containers.shared_bases:
            known = self._copies_of_others() | known
        for position, (buffer, home) in enumerate(zip(parts.buffers, homes, strict=True)):
            if home is None:
                source = buffer.as_bytes()
                # Pickling makes a temporary at another address each time, so it goes by its position.
                key = (-1 - position if buffer.is_temporary else buffer.address, buffer.nbytes, checksum(source))
                span = known.get(key)
                if span is None or (owner := span.owner()) is None:
                    span, owner = self._allocate(name, [buffer.nbytes], buffer.device, parts)[0]
                    self._fill(span, source)
                copies[key] = span
                places.append(_Place(span, 0, True, owner))
            else:
                span, owner = home
                places.append(_Place(span, buffer.address - span.address, False, owner))
        return Housed(parts, _members(parts.buffers, places, earlier), copies)

    def _copies_of_others(self) -> dict[CopyKey, Span]:
        """Entries that share a buffer share its copy too."""
        footprints = (entry.footprint for entry in self._store.live_objects())
        return {key: span for each in filter(None, footprints) for key, span in each.copies.items() if key[0] > 0}


def facts_of(buffer: Buffer, is_copy: bool) -> BufferFacts:
    return BufferFacts(buffer.role, buffer.dtype, buffer.shape, is_copy, next(iter(buffer.holders), None))


def _still_applies(member: Member | None, buffer: Buffer, place: _Place) -> bool:
    if member is None or member.buffer is None or member.buffer.is_copy != place.is_copy:
        return False
    storages = buffer.storage_ids
    return not storages or member.buffer.holder in storages or member.buffer.holder == next(iter(buffer.holders), None)


def _members(buffers: list[Buffer], places: list[_Place], earlier: Sequence[Member]) -> list[Member]:
    """Finding the paths of buffers takes a second traversal, so it is done only if some buffer is new."""
    known = {(m.span, m.start, m.layout.nbytes): m for m in earlier}
    matches = [known.get((p.span, p.start, buffer.nbytes)) for buffer, p in zip(buffers, places, strict=True)]
    if all(map(_still_applies, matches, buffers, places)):
        return list(filter(None, matches))
    return [
        Member(
            buffer.path,
            bytes_layout(buffer.nbytes),
            place.span,
            match.checksum if match else None,
            held=place.owner,
            start=place.start,
            buffer=facts_of(buffer, place.is_copy),
        )
        for buffer, place, match in zip(buffers, places, matches, strict=True)
    ]
