"""Saved entries. They are described as the workspace's own are, but are in no ledger and own no memory."""

from collections.abc import Iterable, Mapping

import xxhash

from .._entries.descriptions import skeleton_of
from .._entries.entry import Entry, Member
from .._memory.backend import HOST_CARD, RAM_CARD, Array, Backend, Block
from .._memory.heap import Span
from .._values.header import header_of
from .._values.regions import view_bytes


def saved_copy(entry: Entry, spans: Mapping[Span, Span] | None = None) -> Entry:
    """With `spans`, its members lie on other memory."""
    members = [
        Member(m.key, m.layout, m.span if spans is None else spans[m.span], m.checksum, start=m.start, buffer=m.buffer)
        for m in entry.live_members()
    ]
    return entry.copy(members)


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


def with_sharers_among(chosen: Iterable[Entry], entries: Iterable[Entry]) -> list[Entry]:
    """The chosen entries, and those among `entries` that belong with them. The oldest comes first.

    Entries belong together if they share memory or any object, such as a list, however indirectly. No value is
    unpickled. An object whose skeleton has not been read yet is known only by its memory.
    """
    found, entries = dict.fromkeys(chosen), list(entries)
    if not all(entry in found for entry in entries):
        parts = {entry: parts_of(entry) for entry in (*found, *entries)}
        queue = list(found)
        for entry in queue:  # The list grows as the loop runs.
            sharers = [other for other in entries if other not in found and not parts[entry].isdisjoint(parts[other])]
            found.update(dict.fromkeys(sharers))
            queue += sharers
    return sorted(found, key=lambda entry: entry.born)


def parts_of(entry: Entry) -> set[object]:
    return {*(member.span for member in entry.members), *header_of(skeleton_of(entry)).ids()}


def may_hold_work(entry: Entry, backend: Backend) -> bool:
    """Whether its declaration, if it has one, might not make it again. Nothing is unpickled to find out."""
    if entry.object:
        pristine = entry.object.lineage.pristine
        if pristine is None or pristine.skeleton_digest != xxhash.xxh3_128_hexdigest(entry.object.recording.skeleton):
            return True
    own = (member for member in entry.members if not member.is_borrowed)
    sums = ((m.checksum, m.part_of(bytes_of(m.span))) for m in own)
    return entry.incomplete or any(known is None or known != backend.checksum(memory) for known, memory in sums)
