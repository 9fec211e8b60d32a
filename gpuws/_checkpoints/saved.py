"""Saved entries. They are described as the workspace's own are, but are in no ledger and own no memory."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

import xxhash

from .._memory.backend import HOST_CARD, RAM_CARD, Array, Backend, Block
from .._memory.heap import Span
from .._store.entry import Entry, Member
from .._store.held_object import HeldObject
from .._values.regions import view_bytes


def saved_copy(entry: Entry, spans: Mapping[Span, Span] | None = None) -> Entry:
    """With `spans`, its members lie on other memory."""
    members = [
        Member(m.key, m.layout, m.span if spans is None else spans[m.span], m.checksum, start=m.start, buffer=m.buffer)
        for m in entry.live_members()
    ]
    held = entry.object and HeldObject(entry.object.recording, entry.object.lineage)
    return dataclasses.replace(entry, members=members, object=held, state="live", variable=None, in_use=False)


def span_at(backend: Backend, address: int, nbytes: int, device: int | None) -> Span:
    """Stands for memory that is not the workspace's. The caller keeps that alive."""
    return Span(Block(nbytes, backend.card_for(device), device or 0, address), 0, nbytes)


def gpu_of(span: Span) -> int | None:
    """None for a span in host memory."""
    return None if span.block.card in (HOST_CARD, RAM_CARD) else span.block.device


def bytes_of(span: Span) -> Array:
    """The view keeps nothing alive."""
    return view_bytes(span.address, span.nbytes, gpu_of(span), None)


def copy_spans(backend: Backend, pairs: Iterable[tuple[Span, Span]]) -> None:
    """Each pair is a target and a source on one card, which is idle."""
    by_card: dict[tuple[str, int], list[tuple[int, int, int]]] = {}
    for target, source in pairs:
        if source.nbytes and target is not source:
            place = (target.block.card, target.block.device or 0)
            by_card.setdefault(place, []).append((target.address, source.address, source.nbytes))
    for (card, device), copies in by_card.items():
        backend.serving(card).copy_bytes(device, copies)


def with_sharers(chosen: Iterable[Entry], sharers_of: Callable[[Entry], Iterable[Entry]]) -> list[Entry]:
    """These and all that share memory with them, however indirectly. The oldest comes first, as it owns that."""
    entries = list(found := dict.fromkeys(chosen))
    for entry in entries:  # The list grows as the loop runs.
        for other in sharers_of(entry):
            if other not in found:
                found[other] = None
                entries.append(other)
    return sorted(entries, key=lambda entry: entry.born)


def with_sharers_among(chosen: Iterable[Entry], entries: list[Entry]) -> list[Entry]:
    users: dict[Span, list[Entry]] = {}
    for entry in entries:
        for member in entry.members:
            users.setdefault(member.span, []).append(entry)
    return with_sharers(chosen, lambda entry: (other for member in entry.members for other in users[member.span]))


def may_hold_work(entry: Entry, backend: Backend) -> bool:
    """Whether its declaration, if it has one, might not make it again. Nothing is unpickled to find out."""
    if entry.object:
        pristine = entry.object.lineage.pristine
        if pristine is None or pristine.skeleton_digest != xxhash.xxh3_128_hexdigest(entry.object.recording.skeleton):
            return True
    own = (member for member in entry.members if not member.is_borrowed)
    sums = ((m.checksum, m.part_of(bytes_of(m.span))) for m in own)
    return entry.incomplete or any(known is None or known != backend.checksum(memory) for known, memory in sums)
