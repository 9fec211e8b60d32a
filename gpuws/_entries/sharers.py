"""Entries that have objects in common, such as an optimizer and its scheduler, or two dicts that hold one list.

The skeleton of each has the shared objects in full, and whichever is loaded first builds them. Live entries are
recorded together, but a waiting one is not, so its skeleton may have an older state of them. A skeleton's generation
says which to load first.
"""

from collections.abc import Iterable

from .._values.header import generation_in, header_of, with_generation
from .entry import Entry


def generation_of(entry: Entry) -> int:
    return generation_in(entry.recording.skeleton)


def sharing_objects(skeletons: Iterable[bytes], entries: Iterable[Entry]) -> list[Entry]:
    """Those of the entries that have some object of these skeletons."""
    entries = [entry for entry in entries if entry.recording.skeleton]
    ids = set[str | int]().union(*(header_of(skeleton).ids() for skeleton in skeletons if entries))
    return [entry for entry in entries if not ids.isdisjoint(header_of(entry.recording.skeleton).ids())]


def to_load_first(entry: Entry, entries: Iterable[Entry]) -> list[Entry]:
    """Those of the entries that wait with a later state of something that this one has, the latest first."""
    own = generation_of(entry)
    later = (other for other in entries if other.is_waiting and generation_of(other) > own)
    return sorted(sharing_objects([entry.recording.skeleton], later), key=generation_of, reverse=True)


def ahead_of_waiting(skeleton: bytes, entry: Entry | None, entries: Iterable[Entry]) -> bytes:
    """A new skeleton for `entry`, with a generation that has it loaded before those that wait with the same objects."""
    earlier, generation = (entry.recording.skeleton, generation_of(entry)) if entry else (b"", 0)
    is_unchanged = with_generation(skeleton, generation) == earlier
    if is_unchanged and not generation:
        return skeleton
    waiting = sharing_objects([skeleton], (other for other in entries if other.is_waiting and other is not entry))
    if not waiting:
        return skeleton
    return earlier if is_unchanged else with_generation(skeleton, 1 + max(map(generation_of, waiting)))
