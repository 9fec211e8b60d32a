"""The store: the ledger, with the values that its entries stand for, their memory and their keeper.

Each method takes the lock for itself, and `transaction` makes several into one step. The lock is never
held across a copy or a wait for the device, so a cell hook that takes it waits for bookkeeping only.
"""

import functools
import operator
import time
import weakref
from collections.abc import Iterable, Mapping

from .._memory.backend import HOST_CARD, IDLE_GRACE_SECONDS, RAM_CARD, Array, Owner
from .._memory.heap import Heap, Span
from .._memory.selection import LazyBackend
from .._process import identity
from .._values.object_ids import Containers
from .blocks import Blocks
from .entry import Checkpoint, Entry, LastUse, Member, Namespace, Variable, checkpoint_entry
from .housekeeping import Housekeeper
from .keeper_link import KeeperLink
from .ledger import Ledger
from .notices import Notices
from .recording import Footprint, Recording, Reference
from .session import Session
from .settings import WorkspaceSettings


class Disk:
    """Work that went to disk when its wait ran out. This class answers where nothing can read it."""

    def look(self) -> None:
        """Admit the workspace's work on disk to the ledger, unless that has been done."""

    def load(self, entries: Iterable[Entry]) -> None:
        """Give these waiting entries memory, and fill it from the disk."""

    def tend(self) -> None:
        """Delete what has been freed, or is back and safe, and notice what another process has freed."""

    def leave(self) -> None:
        """The workspace is being closed, so its entries are about to leave the ledger without having been freed."""


class Store(Ledger):
    def __init__(
        self,
        settings: WorkspaceSettings,
        backend: LazyBackend,
        session: Session,
        notices: Notices,
        housekeeper: Housekeeper,
    ) -> None:
        super().__init__(Heap(backend, lambda: settings.capacity, housekeeper.wake))
        self.settings = settings
        self.disk = Disk()
        self.keeper = KeeperLink(settings, self, backend, notices, lambda: self.disk.leave())
        self.blocks = Blocks(self, self.keeper, backend, housekeeper)
        self._backend = backend
        self._session = session
        self._housekeeper = housekeeper
        self._bound_names: tuple[int, frozenset[str]] = (-1, frozenset())
        self._has_kept = -1, False

    def bound_names(self) -> frozenset[str]:
        """The variables that held their own entry at the last change."""
        with self.lock.held():
            if self._bound_names[0] != self.version:
                self._bound_names = self.version, frozenset(e.name for e in self.current() if e.is_bound())
            return self._bound_names[1]

    def has_kept(self) -> bool:
        """It is asked before every cell, so the answer stands until the next change."""
        if self._has_kept[0] != (version := self.version):
            self._has_kept = version, any(map(operator.attrgetter("kept"), self.current()))
        return self._has_kept[1]

    # From memory to values.

    def load(self, entries: Iterable[Entry | None]) -> None:
        """Bring into memory those that are waiting on disk, and whatever shares with them. They go on waiting.

        The methods below do this by themselves. But it copies and may have to make room, so whoever is going to call
        them within a transaction calls this first.
        """
        if self.on_disk and (on_disk := [entry for entry in entries if entry is not None and entry in self.on_disk]):
            self.disk.load(on_disk)

    def map(self, entry: Entry) -> None:
        """Give a waiting entry's spans their addresses."""
        if not entry.is_waiting:
            return
        self.load([entry])
        with self.lock.held():
            unmapped = dict.fromkeys([m.span for m in entry.members if m.held is None])
            if not unmapped or not entry.is_waiting:
                return
            for block in dict.fromkeys(span.block for span in unmapped):
                if not block.address:
                    self.blocks.map(block, entry.title)
                    self.touch(entry)
            for span in unmapped:
                owner = self.heap.own(span)
                # Every entry that waits on the span holds it from now on, or it would go back with the first.
                for user, member in self.users_of(span):
                    if user.is_waiting:
                        member.held = owner

    def arrays_of(self, entry: Entry) -> list[Array] | None:
        """The entry's arrays, or the bytes of an object's buffers. None if they have been dropped."""
        self.map(entry)
        with self.lock.held():
            if entry.is_object:
                return list(map(self.blocks.bytes_of, entry.members)) if entry.is_current else None
            arrays = list(map(self._array_of, entry.live_members()))
            return arrays if arrays and all(array is not None for array in arrays) else None

    def _array_of(self, member: Member) -> Array | None:
        """The array that was handed out, or else a new one on the same memory."""
        array, span = member.present_array(), member.span
        if array is None and (owner := span.owner()) is not None:
            assert span.block.device is not None
            array = self._backend().serving(span.block.card).wrap(owner, span.address, span.block.device, member.layout)
            member.handed_out = weakref.ref(array)
        return array

    def value_of(self, entry: Entry) -> object:
        """What the entry's name stands for: its array, a dict of them, or its object. A waiting entry goes on waiting.

        A waiting object must have been put together first, which cannot be done under the lock.
        """
        self.load([entry])
        with self.lock.held():
            if entry.reference is not None and not entry.reference.is_dead():
                return entry.value()
            if entry.is_object or (arrays := self.arrays_of(entry)) is None:
                raise self._unknown(entry.name)
            if not entry.is_dict:
                return arrays[0]
            if (altered := entry.altered_dict()) is not None:
                return altered
            members = {member.key: array for member, array in zip(entry.live_members(), arrays, strict=True)}
            bound = entry.variable_value()
            same = isinstance(bound, dict) and all(dict.get(bound, key) is array for key, array in members.items())
            return bound if same else members

    def take(self, entry: Entry, namespace: Namespace | None, hold: bool = False) -> object:
        """Hand an entry to the user, ending its wait. The caller then owns it, unless it is kept or to be held."""
        with self.lock.held():
            value = self.value_of(entry)
            if entry.is_waiting:
                self._hold(entry)
                self._move(entry, "live")
                self._housekeeper.wake()
            if not entry.kept and not hold:
                self._let_go(entry)
            is_bound = entry.variable is not None and entry.variable.namespace is namespace
            if namespace is not None and not (is_bound and entry.variable_value() is value):
                self.lock.drop_afterwards(namespace.get(entry.name))
                namespace[entry.name], entry.variable = value, Variable(namespace, identity(value))
                self._announce(entry)
            self.note_use([entry])
            return value

    def _hold(self, entry: Entry) -> None:
        """Keep its value and its memory alive. `_let_go` undoes this."""
        entry.held = (entry.value(),)
        for member in entry.live_members():
            member.held = member.span.owner()

    # Making and changing entries.

    def add(self, entry: Entry, value: object = None) -> Entry:
        """Put an entry in place of any other of its name, whose mark it inherits. It is held until it is taken.

        Its spans have owners. `value` is its object, unless it has none or is waiting.
        """
        with self.lock.held():
            self._hold(entry)
            if (old := self.entry(entry.name)) is not None:
                entry.kept |= old.kept and not entry.attached
                self.retire(old, "replaced")
            self._enter(entry)
            if entry.is_object and not (entry.is_waiting or entry.checkpoint):
                self.set_value(entry, value)
            self._take_over_from_retired(entry)
            return entry

    def _take_over_from_retired(self, entry: Entry) -> None:
        """An earlier entry of its name, or an earlier checkpoint, is not left lingering on memory that it uses."""
        spans = {member.span for member in entry.members}
        for other in self.entries_using(spans):
            if not other.is_current and (other.name == entry.name or entry.checkpoint):
                self._strike_off(other, lambda member: member.span in spans)

    def add_checkpoint(self, checkpoint: Checkpoint) -> Entry:
        """Its spans have owners. Other checkpoints may have some of them too, or have had them."""
        return self.add(checkpoint_entry(checkpoint))

    def add_waiting(self, entry: Entry) -> None:
        """Admit a saved entry whose spans have owners, in place of any other of its name. It waits to be taken."""
        entry.state, entry.rescued = "waiting", not entry.kept
        self.add(entry)

    def add_on_disk(self, entry: Entry) -> None:
        """Admit a waiting entry whose spans stand for buffers in a dump. Its name must be free."""
        with self.lock.held():
            self.on_disk.add(entry)
            self.admit(entry)
            self._housekeeper.start()

    def bring_from_disk(self, entries: list[Entry], memories: Mapping[Span, tuple[Span, Owner]]) -> None:
        """`memories` has a copy of each of their spans. They go on waiting, now with the keeper."""
        with self.lock.held():
            entries = list(filter(self.is_on_disk, entries))  # Another thread may have freed some.
            self._replace_spans(entries, {source: span for source, (span, _) in memories.items()})
            for entry in entries:
                self.on_disk.remove(entry)
                self._hold(entry)
                self._changed(entry)
            self.keeper.sync()

    def set_value(self, entry: Entry, value: object, loaded: Containers | None = None) -> None:
        """Give an entry its live object. The workspace holds that until the entry is taken."""
        with self.lock.held():
            if entry.is_current:
                self.lock.drop_afterwards((entry.reference, entry.held))
                entry.reference = Reference(value, functools.partial(self._on_death, entry), loaded)
                entry.held = (value,)

    def _on_death(self, entry: Entry, _: object) -> None:
        """Runs in a finalizer, on any thread, so it takes no lock."""
        reference = entry.reference
        if reference is None or not reference.is_dead():  # The entry has left, or has been given another object.
            return
        self._dead.append(entry)
        entry.let_containers_go()
        for member in entry.members:
            member.held = None
        self._housekeeper.wake()

    def record(self, entry: Entry, recording: Recording, members: list[Member], footprint: Footprint | None) -> None:
        """Replace what a restart would bring back. `members` may include the entry's present ones."""
        with self.lock.held():
            if not entry.is_current:
                return
            self.lock.drop_afterwards(entry.footprint)
            entry.footprint = footprint
            if entry.reference is not None:
                self.lock.drop_afterwards(entry.reference.loaded)
                entry.reference.loaded = None
            self.note_unrecorded(entry, None)
            self.set_whole_digest(entry, None)
            if recording != entry.recording or members != entry.members:
                entry.recording = recording
                self._set_members(entry, members)

    def set_kept(self, entry: Entry, kept: bool) -> None:
        with self.lock.held():
            if entry.is_waiting:
                entry.expires = None if kept else entry.expires or time.time() + self.settings.linger
                self.keeper.check_clocks()
            elif kept:
                self._hold(entry)
            else:
                self._let_go(entry)
            entry.kept = kept
            self._changed(entry)

    def set_in_use(self, entries: Iterable[Entry], in_use: bool) -> None:
        """While an entry is in use, the keeper has it down as one that a crash would leave torn."""
        with self.lock.held():
            for entry in entries:
                if entry.is_current and entry.in_use != in_use:
                    entry.in_use = in_use
                    self._outline_changed(entry)
            self.keeper.sync()

    def free(self, names: Iterable[object], namespace: Namespace | None = None) -> list[Entry]:
        """Retire entries by name, and delete the variables in `namespace` that hold them."""
        with self.lock.held():
            entries = self.require(names, nameless_too=True)
            for entry in entries:
                if namespace is not None and entry.is_value(namespace.get(entry.name)):
                    self.lock.drop_afterwards(namespace.pop(entry.name, None))
                self.retire(entry)
            return entries

    def note_use(self, entries: Iterable[Entry]) -> None:
        """The running cell has named these, so they are the last that should be parked."""
        cell, now = self._session.cell, time.monotonic()
        with self.lock.held():
            for entry in entries:
                earlier, entry.last_use = entry.last_use, LastUse(cell or entry.last_use.cell, now)
                if earlier.cell != entry.last_use.cell:
                    self.touch(entry)

    # Giving memory back.

    def refresh(self) -> None:
        """Learn what has been dropped and what is waiting."""
        if self._has_drops() or self.keeper.wants_to_open():
            with self.lock.held():
                if self.keeper.wants_to_open():
                    self.keeper.sync()
                if self.heap.blocks or self.keeper.problem:
                    self._housekeeper.start()
        self.disk.look()

    def retire_abandoned(self) -> None:
        """Let go of the objects whose death would never be noticed. Call it where the user's finalizers may run.

        That is so if the workspace itself holds the object, or if the object lies on none of the workspace's
        memory, by which an old output that holds it could be found.
        """
        for entry in self.object_entries():
            if entry.state != "live" or entry.is_held or (reference := entry.reference) is None:
                continue
            if reference.is_weak and not entry.is_bound():  # One of them may lead back to the object.
                entry.let_containers_go()
            if reference.is_only_one() or (entry.has_lost_name() and not (reference.is_weak and _is_resident(entry))):
                with self.lock.held():
                    if entry.state == "live":
                        self.retire(entry, "dropped")

    def settle(self) -> None:
        """Give back what can be given back now. Does not wait for device work."""
        self.retire_abandoned()
        self.disk.tend()
        while self._is_unsettled():
            self._release(may_fence=True)
            if time.monotonic() > self.heap.last_fenced + IDLE_GRACE_SECONDS:
                return
            time.sleep(0)

    def tidy(self) -> None:
        """The housekeeping thread's part. It makes no fence, as the user's code may be capturing a graph."""
        self.disk.tend()
        self._release(may_fence=False)
        if self.heap.pending and not self.keeper.is_behind():
            self._housekeeper.hurry()

    def _is_unsettled(self) -> bool:
        with self.lock.bare:  # The housekeeping thread may be halfway through a release, with nothing listed.
            return bool(self._has_drops() or self.heap.pending or self.keeper.is_behind())

    def _release(self, may_fence: bool) -> None:
        with self.lock.held():
            # The keeper goes first: after a crash it must not offer a range that was given to another array.
            if self.keeper.is_behind():
                self.keeper.sync()
            self.heap.release_finished(may_fence, self.keeper.held_back(), self.spans_released)

    # Forks.

    def before_fork(self) -> None:
        self.lock.bare.acquire()
        self.heap.slabs.stop_reuse(HOST_CARD, RAM_CARD)  # The child goes on reading the pages that it has not written.

    def after_fork_in_parent(self) -> None:
        self.lock.bare.release()

    def after_fork_in_child(self) -> None:
        """The child must neither keep the parent's memory taken nor free it."""
        self.lock.bare.release()
        with self.lock.held():
            blocks = self.blocks.all()
            if self._backend.started:
                self._backend.started.leave_to_parent(blocks)
            for block in blocks:
                block.close_descriptor()
                self.heap.slabs.close(block)
            self.keeper.leave_to_parent()


def _is_resident(entry: Entry) -> bool:
    return any(member.buffer and not member.buffer.is_copy for member in entry.members)
