"""The store's part in holding objects. Each method takes the store's lock, and none runs the object's code."""

import functools
from collections import deque
from collections.abc import Callable
from typing import Literal

from .._values.object_ids import Containers
from .entry import Entry, Member
from .held_object import Footprint, HeldObject, Lineage, Recording, Reference
from .ledger import Ledger
from .lock import StoreLock


def held_by(entry: Entry) -> HeldObject:
    assert entry.object is not None, f"{entry.name} holds arrays"
    return entry.object


class StoredObjects:
    def __init__(
        self,
        lock: StoreLock,
        ledger: Ledger,
        wake: Callable[[], None],
        retire: Callable[[Entry, Literal["dropped"]], None],
    ) -> None:
        self._lock = lock
        self._ledger = ledger
        self._wake = wake
        self._retire = retire
        self._dead: deque[Entry] = deque()

    def __bool__(self) -> bool:
        return bool(self._ledger.objects)

    def all(self) -> list[Entry]:
        return list(self._ledger.objects)

    def live(self) -> list[Entry]:
        """The entries whose objects are in the user's hands, other than attached ones, which are never recorded."""
        return [entry for entry in list(self._ledger.objects) if entry.state == "live" and not entry.attached]

    def set_value(self, entry: Entry, value: object, loaded: Containers | None = None) -> None:
        """Give an entry its live object. The workspace holds that until the entry is taken."""
        with self._lock.held():
            held = held_by(entry)
            if entry.is_current:
                self._lock.drop_afterwards((held.reference, held.held))
                held.reference = Reference(value, functools.partial(self._on_death, entry), loaded)
                held.held = (value,)

    def _on_death(self, entry: Entry, _: object) -> None:
        """Runs in a finalizer, on any thread, so it takes no lock."""
        reference = held_by(entry).reference
        if reference is None or not reference.is_dead():  # The entry has left, or has been given another object.
            return
        self._dead.append(entry)
        held_by(entry).let_containers_go()
        for member in entry.members:
            member.held = None
        self._wake()

    def has_dead(self) -> bool:
        return bool(self._dead)

    def retire_dead(self) -> None:
        """Call with the lock held."""
        while self._dead:
            if (entry := self._dead.popleft()).state == "live":
                self._retire(entry, "dropped")

    def retire_abandoned(self) -> None:
        """Let go of the objects whose death would never be noticed. Call it where the user's finalizers may run.

        That is so if the workspace itself holds the object, or if the object lies on none of the workspace's
        memory, by which an old output that holds it could be found.
        """
        for entry in [entry for entry in list(self._ledger.objects) if entry.state == "live"]:
            held = held_by(entry)
            if entry.is_held or (reference := held.reference) is None:
                continue
            if reference.is_weak and not entry.is_bound():  # One of them may lead back to the object.
                held.let_containers_go()
            if reference.is_only_one() or (entry.has_lost_name() and not (reference.is_weak and _is_resident(entry))):
                with self._lock.held():
                    if entry.state == "live":
                        self._retire(entry, "dropped")

    def record(self, entry: Entry, recording: Recording, members: list[Member], footprint: Footprint) -> None:
        """Replace what a restart would bring back. `members` may include the entry's present ones."""
        with self._lock.held():
            held = held_by(entry)
            if not entry.is_current:
                return
            self._lock.drop_afterwards(held.footprint)
            held.footprint = footprint
            if held.reference is not None:
                self._lock.drop_afterwards(held.reference.loaded)
                held.reference.loaded = None
            self.note_unrecorded(entry, None)
            if recording != held.recording or members != entry.members:
                leaving = set(entry.members).difference(members)
                held.recording = recording
                self._ledger.set_members(entry, members)
                for member in leaving:
                    self._lock.drop_afterwards(member.held)
                    member.held = None

    def note_unrecorded(self, entry: Entry, reason: str | None) -> None:
        with self._lock.held():
            if held_by(entry).unrecorded != reason:
                held_by(entry).unrecorded = reason
                self._ledger.touch(entry)

    def note_cluster_changed(self) -> None:
        with self._lock.held():
            self._ledger.version += 1  # A snapshot also shows the arrays that have no entry any more.
            for entry in self.all():
                if entry.spread:
                    self._ledger.touch(entry)

    def set_lineage(self, entry: Entry, lineage: Lineage) -> None:
        with self._lock.held():
            if held_by(entry).lineage != lineage:
                held_by(entry).lineage = lineage
                self._ledger.changed(entry)

    def set_wrappings_ahead(self, entry: Entry, count: int) -> None:
        held_by(entry).wrappings_ahead = count


def _is_resident(entry: Entry) -> bool:
    return any(member.buffer and not member.buffer.is_copy for member in entry.members)
