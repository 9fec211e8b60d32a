"""The arrays and objects that entries stand for. Each method but `load` and `array_of` takes the store's lock."""

import weakref
from collections.abc import Callable, Iterable

from .._errors import UnknownName
from .._memory.backend import Array, Owner
from .._memory.heap import Heap
from .._memory.selection import LazyBackend
from .blocks import Blocks
from .entry import Entry, Member
from .ledger import Ledger
from .lock import StoreLock
from .surroundings import Surroundings


class StoredValues:
    """`unknown(name)` makes the error for an entry that has gone."""

    def __init__(
        self,
        lock: StoreLock,
        heap: Heap,
        ledger: Ledger,
        blocks: Blocks,
        backend: LazyBackend,
        surroundings: Surroundings,
        unknown: Callable[[str], UnknownName],
    ) -> None:
        self._lock = lock
        self._heap = heap
        self._ledger = ledger
        self._blocks = blocks
        self._backend = backend
        self._surroundings = surroundings
        self._unknown = unknown

    def load(self, entries: Iterable[Entry | None]) -> None:
        """Bring into memory those that are waiting on disk, and whatever shares with them. They go on waiting.

        The other methods do this by themselves. But it copies and may have to make room, so whoever is going to call
        them within a transaction calls this first.
        """
        if on_disk := [entry for entry in entries if entry is not None and entry in self._ledger.on_disk]:
            self._surroundings.disk.load(on_disk)

    def arrays_of(self, entry: Entry) -> list[Array] | None:
        """The entry's arrays, mapped first if it is waiting. None if they have been dropped.

        For an object they are the bytes of its buffers.
        """
        self.load([entry])
        with self._lock.held():
            self.map(entry)
            if entry.object:
                return [self._blocks.bytes_of(member) for member in entry.members] if entry.is_current else None
            arrays = [self.array_of(member) for member in entry.live_members()]
            return arrays if arrays and all(array is not None for array in arrays) else None

    def map(self, entry: Entry) -> None:
        """Give a waiting entry's spans their addresses."""
        self.load([entry])
        with self._lock.held():
            if entry.is_waiting:
                self._map_waiting(entry)

    def array_of(self, member: Member, owner: Owner | None = None) -> Array | None:
        """The array that was handed out, or a new one on the same memory if only views are left."""
        array, span = member.present_array(), member.span
        owner = span.owner() if owner is None else owner
        if array is None and owner is not None:
            assert span.block.device is not None
            array = self._backend().serving(span.block.card).wrap(owner, span.address, span.block.device, member.layout)
            member.handed_out = weakref.ref(array)
        return array

    def _map_waiting(self, entry: Entry) -> None:
        unmapped = [member for member in entry.members if member.held is None]
        for block in dict.fromkeys(member.span.block for member in unmapped):
            if not block.address:
                self._blocks.map(block, entry.title)
                self._ledger.touch(entry)
        for member in unmapped:
            if member.held is None:
                owner = self._heap.own(member.span)
                # Every entry that waits on the span holds it from now on, or it would go back with the first.
                for user, shared in self._ledger.users_of(member.span):
                    if user.is_waiting:
                        shared.held = owner if user.object else self.array_of(shared, owner)

    def value_of(self, entry: Entry) -> object:
        """What the entry's name stands for: its array, a dict of them, or its object. A waiting entry goes on waiting.

        A waiting object must have been put together first, which cannot be done under the lock.
        """
        self.load([entry])
        with self._lock.held():
            if entry.object:
                if entry.object.reference is None or entry.object.reference.is_dead():
                    raise self._unknown(entry.name)
                return entry.object.value()
            arrays = self.arrays_of(entry)
            if arrays is None:
                raise self._unknown(entry.name)
            if not entry.is_dict:
                return arrays[0]
            if (altered := entry.altered_dict()) is not None:
                return altered
            members = {member.key: array for member, array in zip(entry.live_members(), arrays, strict=True)}
            bound = entry.variable_value()
            same = isinstance(bound, dict) and all(dict.get(bound, key) is array for key, array in members.items())
            return bound if same else members
