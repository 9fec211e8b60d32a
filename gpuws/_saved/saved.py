"""Saved entries. They are described as the workspace's own are, but are in no ledger and own no memory."""

from collections.abc import Iterable, Mapping

import xxhash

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


def by_place(spans: Iterable[Span]) -> dict[tuple[str, int], list[Span]]:
    """By card and device."""
    groups: dict[tuple[str, int], list[Span]] = {}
    for span in spans:
        groups.setdefault((span.block.card, span.block.device or 0), []).append(span)
    return groups


def copy_spans(backend: Backend, targets: Mapping[Span, Span]) -> None:
    """Each source has its target on the same card, which is idle."""
    for (card, device), sources in by_place(targets).items():
        moving = (source for source in sources if source.nbytes and targets[source] is not source)
        backend.serving(card).copy_bytes(device, [(targets[s].address, s.address, s.nbytes) for s in moving])


def groups_of(chosen: Iterable[Entry], entries: Iterable[Entry]) -> list[list[Entry]]:
    """Each of `chosen` with those among `entries` that belong with it. In each group the oldest comes first.

    Entries belong together if they share memory or any object, such as a list, however indirectly. No value is
    unpickled. An object whose skeleton has not been read yet is known only by its memory.
    """
    chosen = list(chosen)
    parts = {entry: _parts_of(entry) for entry in dict.fromkeys((*entries, *chosen))}
    users: dict[object, list[Entry]] = {}
    for entry, its_parts in parts.items():
        for part in its_parts:
            users.setdefault(part, []).append(entry)
    groups, placed = [], set[Entry]()
    for first in chosen:
        if first in placed:
            continue
        placed.add(first)
        group = [first]
        for entry in group:  # The list grows as the loop runs.
            sharers = dict.fromkeys(user for part in parts[entry] for user in users.pop(part, ()) if user not in placed)
            placed.update(sharers)
            group += sharers
        groups.append(sorted(group, key=lambda entry: entry.born))
    return groups


def with_sharers_among(chosen: Iterable[Entry], entries: Iterable[Entry]) -> list[Entry]:
    """The chosen entries, and those among `entries` that belong with them. The oldest comes first."""
    found, entries = dict.fromkeys(chosen), list(entries)
    if not all(entry in found for entry in entries):
        found.update((entry, None) for group in groups_of(found, entries) for entry in group)
    return sorted(found, key=lambda entry: entry.born)


def _parts_of(entry: Entry) -> set[object]:
    return {*(member.span for member in entry.members), *header_of(entry.recording.skeleton).ids()}


def may_hold_work(entry: Entry, backend: Backend) -> bool:
    """Whether its declaration, if it has one, might not make it again. Nothing is unpickled to find out."""
    if entry.is_object:
        pristine = entry.lineage.pristine
        if pristine is None or pristine.skeleton_digest != xxhash.xxh3_128_hexdigest(entry.recording.skeleton):
            return True
    own = [member for member in entry.members if not member.is_borrowed]
    if entry.incomplete or any(member.checksum is None for member in own):
        return True
    return [member.checksum for member in own] != backend.checksums([m.part_of(bytes_of(m.span)) for m in own])
