"""Telling whether a crash has left an entry half written, and what is said of one that it may have."""

import time
from collections.abc import Iterable

import xxhash

from .._memory.backend import HOST_CARD, Backend
from .._memory.scans import Scan
from .._units import MiB, as_word, format_age
from .entry import Checkpoint, Entry, Member
from .store import Store

_MOST_SLOW_BYTES = 512 * MiB  # Reading more than this from host memory would hold up every cell that names the entry.


def _own_memory(entry: Entry) -> list[Member]:
    """A copy of a buffer that lies elsewhere is never written to."""
    return [member for member in entry.live_members() if not (member.buffer and member.buffer.is_copy)]


def _checksums(backend: Backend, entries: Iterable[Entry]) -> dict[Member, int]:
    """Memory that several of them share is read once. It is mapped, and the device is idle."""
    by_place: dict[tuple[str, int], dict[Member, Scan]] = {}
    for member in (member for entry in entries for member in _own_memory(entry)):
        block, scan = member.span.block, Scan(member.span.address + member.start, member.layout.nbytes)
        by_place.setdefault((block.card, block.device or 0), {})[member] = scan
    found: dict[Member, int] = {}
    for (card, device), scans in by_place.items():
        distinct = list(dict.fromkeys(scans.values()))
        results = dict(zip(distinct, backend.serving(card).scan(device, distinct), strict=True))
        found.update((member, results[scan].checksum) for member, scan in scans.items())
    return found


def _digest(entry: Entry, checksums: dict[Member, int]) -> str:
    return xxhash.xxh3_64_hexdigest(repr([checksums[member] for member in _own_memory(entry)]).encode())


def _is_quick_to_read(entry: Entry) -> bool:
    members = _own_memory(entry)
    slow = (m for m in members if not m.span.block.is_on_device or m.span.block.card == HOST_CARD)
    return all(m.held is not None for m in members) and sum(m.layout.nbytes for m in slow) <= _MOST_SLOW_BYTES


def note_whole(store: Store, backend: Backend, entries: Iterable[Entry]) -> None:
    """Note what the buffers of kept entries hold, now that they agree with their skeletons and the device is idle."""
    quick = {entry: _is_quick_to_read(entry) for entry in entries if entry.kept and entry.is_current and not entry.torn}
    _holders = [member.held for entry in quick for member in entry.members]  # In case another thread frees one.
    checksums = _checksums(backend, filter(quick.get, quick))
    with store.transaction():
        for entry, is_quick in quick.items():
            store.set_whole_digest(entry, _digest(entry, checksums) if is_quick and entry.is_current else None)


def written_to(backend: Backend, entries: list[Entry]) -> list[Entry]:
    """Those whose buffers have changed since they were noted as whole, or failing that since they were declared."""
    checksums = _checksums(backend, entries)

    def has_changed(entry: Entry) -> bool:
        if entry.whole_digest is not None:
            return entry.whole_digest != _digest(entry, checksums)
        return any(member.checksum != checksums[member] for member in _own_memory(entry) if not member.is_borrowed)

    return list(filter(has_changed, entries))


def last_checkpoint_of(store: Store, entry: Entry) -> Checkpoint | None:
    """The one that a rollback would go back to. gpuws's own labels have a tilde, as does the older copy of a label."""
    copies = (each.checkpoint for each in reversed(store.checkpoints()) if each.checkpoint)
    own = (copy for copy in copies if "~" not in copy.label.removesuffix("~1"))
    return next((copy for copy in own if any(saved.name == entry.name for saved in copy.entries)), None)


def rollback_offer(checkpoint: Checkpoint) -> str:
    return f"back to checkpoint {checkpoint.label}, taken {format_age(time.time() - checkpoint.moment)} ago"


def notice(store: Store, entry: Entry) -> str:
    problem = "possibly torn: its process died while it was being changed"
    if (checkpoint := last_checkpoint_of(store, entry)) is None:
        return f"{problem}; it has no checkpoint, and %gpu restore {as_word(entry.name)} accepts it as it is"
    return f"{problem}; %gpu rollback goes {rollback_offer(checkpoint)}"
