"""The store: the only way in to the entries, the ledger and the keeper link.

Each method takes the lock for itself, and `transaction` makes several into one step. The lock is never
held across a copy or a wait for the device, so a cell hook that takes it waits for bookkeeping only.
"""

import functools
import operator
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple

from .._errors import UnknownName, suggestion
from .._memory.backend import IDLE_GRACE_SECONDS, Array, Block, Layout, Owner
from .._memory.heap import Heap, Span
from .._memory.selection import LazyBackend
from .._process import identity
from .._units import printable
from .._values.conversion import Key
from .._values.holders.holder import Holder
from .blocks import Blocks, new_descriptor
from .entry import (
    Attached,
    Checkpoint,
    Entry,
    LastUse,
    Member,
    Namespace,
    Origin,
    OutOfDate,
    Variable,
    checkpoint_entry,
)
from .held_object import HeldObject
from .housekeeping import Housekeeper
from .keeper import Keeper
from .keeper_link import KeeperLink, LinkHost
from .ledger import Ledger
from .lock import StoreLock
from .settings import WorkspaceSettings
from .stored_objects import StoredObjects
from .stored_values import StoredValues
from .surroundings import Surroundings


class Placed(NamedTuple):
    """An array on the workspace's memory that no entry has yet. If it is dropped, its memory goes back."""

    key: Key
    layout: Layout
    span: Span
    array: Array
    checksum: int | None = None


def _without_checkpoints(entries: list[Entry]) -> list[Entry]:
    """Checkpoints are entries to the ledger and the keeper, but not to the user."""
    return [entry for entry in entries if not entry.checkpoint]


class Store:
    def __init__(
        self, settings: WorkspaceSettings, backend: LazyBackend, surroundings: Surroundings, housekeeper: Housekeeper
    ) -> None:
        self.settings = settings
        self._backend = backend
        self._surroundings = surroundings
        self._housekeeper = housekeeper
        self._lock = StoreLock(self._notice_drops)
        self._heap = Heap(backend, lambda: settings.capacity, housekeeper.wake)
        self._ledger = Ledger(lambda name: self._link.mark(name))
        say, say_once = map(self._outside_lock, (surroundings.say, surroundings.say_once))
        release = functools.partial(self._release, may_fence=False)
        host = LinkHost(
            functools.partial(new_descriptor, backend), self.retire, release, self._leave_disk, say, say_once
        )
        self._link: KeeperLink = KeeperLink(settings, self._heap, self._ledger, host)
        self._bound_names: tuple[int, frozenset[str]] = (-1, frozenset())
        self._has_kept = -1, False
        self.blocks = Blocks(self._lock, self._heap, self._ledger, self._link, backend, housekeeper)
        self.values = StoredValues(
            self._lock, self._heap, self._ledger, self.blocks, backend, surroundings, self._unknown
        )
        self.objects = StoredObjects(self._lock, self._ledger, housekeeper.wake, self.retire)
        self.keeper = Keeper(self._lock, self._heap, self._ledger, self._link, backend)

    def _outside_lock(self, say: Callable[[str], None]) -> Callable[[str], None]:
        return lambda text: self._lock.run_afterwards(functools.partial(say, text))

    def _leave_disk(self) -> None:
        self._surroundings.disk.leave()

    def transaction(self) -> AbstractContextManager[None]:
        """One step that Ctrl-C cannot cut short, on a ledger that knows of every drop. Run no user code in it."""
        return self._lock.held()

    # Looking entries up.

    @property
    def version(self) -> int:
        """Goes up with every change that a snapshot would show."""
        return self._ledger.version

    def entry(self, name: str) -> Entry | None:
        return self._ledger.current.get(name)

    def current(self) -> list[Entry]:
        return _without_checkpoints(list(self._ledger.current.values()))

    def checkpoints(self) -> list[Entry]:
        """Oldest first."""
        return sorted(self._ledger.checkpoints, key=operator.attrgetter("born"))

    def names(self) -> list[str]:
        return [entry.name for entry in self.current()] if self._ledger.checkpoints else list(self._ledger.current)

    def entries(self) -> list[Entry]:
        """The current entries, and then those whose memory is not back yet."""
        with self._lock.held():
            return _without_checkpoints(self._ledger.entries())

    def entries_on(self, blocks: Iterable[Block]) -> list[Entry]:
        with self._lock.held():
            return self._ledger.entries_on(blocks)

    def entries_using(self, spans: Iterable[Span]) -> list[Entry]:
        with self._lock.held():
            return list(dict.fromkeys(entry for span in spans for entry, _ in self._ledger.users_of(span)))

    def spans_in_use(self, spans: Iterable[Span], except_by: str | None = None) -> set[Span]:
        """Those that some entry has, other than one that is called `except_by`."""
        with self._lock.held():
            return {span for span in spans if any(entry.name != except_by for entry, _ in self._ledger.users_of(span))}

    def is_on_disk(self, entry: Entry) -> bool:
        return entry in self._ledger.on_disk

    def has_departed(self, name: str) -> bool:
        """Whether an entry of this name has lately given its memory back."""
        return name in self._ledger.departed

    def bound_names(self) -> frozenset[str]:
        """The variables that held their own entry at the last change."""
        with self._lock.held():
            if self._bound_names[0] != self.version:
                self._bound_names = self.version, frozenset(e.name for e in self.current() if e.is_bound())
            return self._bound_names[1]

    def has_kept(self) -> bool:
        """It is asked before every cell, so the answer stands until the next change."""
        if self._has_kept[0] != (version := self.version):
            self._has_kept = version, any(map(operator.attrgetter("kept"), self.current()))
        return self._has_kept[1]

    def require(self, names: Iterable[object], nameless_too: bool = False) -> list[Entry]:
        """One unknown name refuses them all. `nameless_too` accepts an entry whose variable is gone."""
        entries = []
        for name in dict.fromkeys(names):
            entry = self.entry(name) if isinstance(name, str) else None
            if entry is None or (entry.has_lost_name() and not nameless_too):
                raise self._unknown(str(name))
            entries.append(entry)
        return entries

    def _unknown(self, name: str) -> UnknownName:
        shown = printable(name)
        if self.has_departed(name) or any(entry.name == name for entry in self.entries()):
            return UnknownName(
                f"{shown} was dropped or freed. Unless kept, an entry ends with its variable. Declare it again."
            )
        hint = suggestion(name, self.names())
        return UnknownName(f"The workspace has nothing called {shown}.{hint} %gpu ls lists them.")

    # Handing entries out.

    def take(self, entry: Entry, namespace: Namespace | None, hold: bool = False) -> object:
        """Hand an entry to the user, ending its wait. The caller then owns it, unless it is kept or to be held."""
        with self._lock.held():
            value = self.values.value_of(entry)
            if entry.is_waiting:
                self._ledger.move(entry, "live")
                self._housekeeper.wake()
            if not entry.kept and not hold:
                self._let_go(entry)
            is_bound = entry.variable is not None and entry.variable.namespace is namespace
            if namespace is not None and not (is_bound and entry.variable_value() is value):
                self._lock.drop_afterwards(namespace.get(entry.name))
                namespace[entry.name], entry.variable = value, Variable(namespace, identity(value))
                self._ledger.announce(entry)
            self.note_use([entry])
            return value

    # Changing entries.

    def add(self, name: str, arrays: Iterable[Placed], origin: Origin, keep: bool) -> Entry:
        """Make an entry, in place of any other of its name, whose mark it inherits. The caller must `take` it."""
        members = [
            Member(key, layout, span, checksum, handed_out=weakref.ref(array), held=array)
            for key, layout, span, array, checksum in arrays
        ]
        return self._add(Entry(name, members, origin, kept=keep))

    def add_object(
        self, name: str, value: object, held: HeldObject, members: list[Member], origin: Origin, keep: bool
    ) -> Entry:
        """Like `add`. Each of `members` holds its span."""
        with self._lock.held():
            entry = self._add(Entry(name, members, origin, held, kept=keep))
            self.objects.set_value(entry, value)
            return entry

    def add_attached(self, entry: Entry, value: object) -> None:
        """Like `add`. Each member holds its span, and `value` is the entry's object if it has one."""
        with self._lock.held():
            for member in () if entry.object else entry.members:
                member.held = self.values.array_of(member)
            self._add(entry)
            entry.kept = False
            if entry.object:
                self.objects.set_value(entry, value)

    def add_on_disk(self, entry: Entry) -> None:
        """Admit a waiting entry whose spans stand for buffers in a dump. Its name must be free."""
        with self._lock.held():
            for span in {member.span for member in entry.members if not self._ledger.users_of(member.span)}:
                span.block.users += 1
            self._ledger.on_disk.add(entry)
            self._ledger.add(entry)
            self._housekeeper.start()

    def bring_from_disk(self, entries: list[Entry], memories: Mapping[Span, tuple[Span, Owner]]) -> None:
        """`memories` has a copy of each of their spans. They go on waiting, now with the keeper."""
        with self._lock.held():
            entries = list(filter(self.is_on_disk, entries))  # Another thread may have freed some.
            self._ledger.bring_from_disk(entries, {source: span for source, (span, _) in memories.items()})
            for entry in entries:
                for member in entry.members:
                    member.held = member.span.owner() if entry.object else self.values.array_of(member)
            self._link.sync()

    def set_attached(self, entry: Entry, facts: Attached) -> None:
        with self._lock.held():
            entry.attached = facts
            self._ledger.touch(entry)

    def add_checkpoint(self, checkpoint: Checkpoint) -> Entry:
        """Its spans have owners. Other checkpoints may have some of them too, or have had them."""
        entry = checkpoint_entry(checkpoint)
        for member in entry.members:
            member.held = member.span.owner()
        with self._lock.held():
            self._ledger.add(entry)
            for other in self.entries_using(member.span for member in entry.members):
                if not other.is_current:
                    self._ledger.hand_over(other, entry)
            return entry

    def add_waiting(self, entry: Entry) -> None:
        """Admit a saved entry whose spans have owners, in place of any other of its name. It waits to be taken."""
        with self._lock.held():
            entry.state, entry.rescued = "waiting", not entry.kept
            for member in entry.members:
                member.held = member.span.owner() if entry.object else self.values.array_of(member)
            self._add(entry)

    def relabel(self, entry: Entry, label: str) -> None:
        with self._lock.held():
            assert entry.checkpoint is not None
            entry.checkpoint = entry.checkpoint._replace(label=label)
            self._link.mark(entry.name, only_outline=True)
            self._ledger.touch(entry)

    def reset(self, entry: Entry, saved: Entry, checksums: list[int | None]) -> None:
        """An entry has been given the contents of a saved one, and takes its history too."""
        with self._lock.held():
            earlier = entry.origin, entry.out_of_date, entry.torn, [member.checksum for member in entry.members]
            if earlier != (saved.origin, saved.out_of_date, saved.torn, checksums):
                entry.origin, entry.out_of_date, entry.torn = saved.origin, saved.out_of_date, saved.torn
                for member, checksum in zip(entry.members, checksums, strict=True):
                    member.checksum = checksum
                self._ledger.changed(entry)

    def mark_torn(self, entry: Entry) -> None:
        with self._lock.held():
            entry.torn = True
            self._ledger.changed(entry)

    def _add(self, entry: Entry) -> Entry:
        with self._lock.held():
            if (old := self.entry(entry.name)) is not None:
                entry.kept |= old.kept
                self.retire(old, "replaced")
            self._ledger.add(entry)
            if old is not None:
                self._ledger.hand_over(old, entry)
            return entry

    def set_origin(self, entry: Entry, origin: Origin) -> None:
        with self._lock.held():
            earlier, entry.origin = entry.origin, origin
            if origin != earlier:
                self._ledger.changed(entry)

    def set_out_of_date(self, entry: Entry, state: OutOfDate | None) -> None:
        with self._lock.held():
            entry.out_of_date = state
            self._ledger.changed(entry)

    def set_kept(self, entry: Entry, kept: bool) -> None:
        with self._lock.held():
            if entry.is_waiting:
                entry.expires = None if kept else entry.expires or time.time() + self.settings.linger
                self._link.check_clocks()
            elif kept and entry.object:
                entry.object.held = (self.values.value_of(entry),)
            elif kept:
                for member in entry.live_members():
                    member.held = self.values.array_of(member)
            else:
                self._let_go(entry)
            entry.kept = kept
            self._ledger.changed(entry)

    def set_in_use(self, entries: Iterable[Entry], in_use: bool) -> None:
        """While an entry is in use, the keeper has it down as one that a crash would leave torn."""
        with self._lock.held():
            for entry in entries:
                if entry.is_current and entry.in_use != in_use:
                    entry.in_use = in_use
                    self._link.mark(entry.name, only_outline=True)
            self._link.sync()

    def accept_torn(self, entry: Entry) -> None:
        with self._lock.held():
            if entry.torn:
                entry.torn = False
                self._ledger.changed(entry)

    def _let_go(self, entry: Entry) -> None:
        if entry.object:
            self._lock.drop_afterwards(entry.object.held)
            entry.object.held = ()
            if entry.is_current:
                return
            self._lock.drop_afterwards((entry.object.reference, entry.object.footprint))
            entry.object.reference = entry.object.footprint = None
        for member in entry.members:
            if member.held is not None:
                self._lock.drop_afterwards(member.held)
                member.held = None

    def retire(self, entry: Entry, state: Literal["dropped", "freed", "replaced"] = "freed") -> None:
        """Take an entry out of the workspace. Its memory goes back once nothing refers to it."""
        with self._lock.held():
            unheld = dict.fromkeys(m.span for m in entry.members if entry.is_waiting and m.held is None)
            self._ledger.move(entry, state)
            self._let_go(entry)
            never_mapped = [span for span in unheld if not any(e.is_current for e, _ in self._ledger.users_of(span))]
            for span in never_mapped:
                self._heap.discard(span)
            self._ledger.spans_dropped(never_mapped)
            self._ledger.strike_off(entry, operator.attrgetter("is_borrowed"))
            if entry.checkpoint:  # What a later one shares is that one's from now on.
                self._ledger.strike_off(entry, lambda member: len(self._ledger.users_of(member.span)) > 1)

    def free(self, names: Iterable[object], namespace: Namespace | None = None) -> list[Entry]:
        """Retire entries by name, and delete the variables in `namespace` that hold them."""
        with self._lock.held():
            entries = self.require(names, nameless_too=True)
            for entry in entries:
                if namespace is not None and entry.is_value(namespace.get(entry.name)):
                    self._lock.drop_afterwards(namespace.pop(entry.name, None))
                self.retire(entry)
            return entries

    def note_use(self, entries: Iterable[Entry]) -> None:
        """The running cell has named these, so they are the last that should be parked."""
        cell, now = self._surroundings.frontend.cell, time.monotonic()
        with self._lock.held():
            for entry in entries:
                earlier, entry.last_use = entry.last_use, LastUse(cell or entry.last_use.cell, now)
                if earlier.cell != entry.last_use.cell:
                    self._ledger.touch(entry)

    def note_holders(self, holders: Mapping[Member, tuple[Holder, ...]]) -> None:
        with self._lock.held():
            for member, found in holders.items():
                member.holders = found if member.state == "live" else ()
                for entry, _ in self._ledger.users_of(member.span):
                    self._ledger.touch(entry)

    def note_variable_changed(self, entry: Entry) -> None:
        with self._lock.held():
            self._ledger.touch(entry)

    def send_news_to(self, news: deque[Entry] | None) -> None:
        """Append to `news` each entry that is made, bound, marked or retired from now on."""
        self._ledger.news = news

    # Giving memory back.

    def refresh(self) -> None:
        """Learn what has been dropped and what is waiting."""
        if self._has_drops() or self._link.wants_to_open():
            with self._lock.held():
                self._link.look()
                if self._heap.blocks or self._link.problem:
                    self._housekeeper.start()
        self._surroundings.disk.look()

    def settle(self) -> None:
        """Give back what can be given back now. Does not wait for device work."""
        self.objects.retire_abandoned()
        self._surroundings.disk.tend()
        while self._is_unsettled():
            self._release(may_fence=True)
            if time.monotonic() > self._heap.last_fenced + IDLE_GRACE_SECONDS:
                return
            time.sleep(0)

    def tidy(self) -> None:
        """The housekeeping thread's part. It makes no fence, as the user's code may be capturing a graph."""
        self._surroundings.disk.tend()
        self._release(may_fence=False)
        if self._heap.pending and not self._link.is_behind():
            self._housekeeper.hurry()

    def _is_unsettled(self) -> bool:
        with self._lock.bare:  # The housekeeping thread may be halfway through a release, with nothing listed.
            return bool(self._has_drops() or self._heap.pending or self._link.is_behind())

    def _has_drops(self) -> bool:
        return self._heap.has_dropped() or self.objects.has_dead()

    def _notice_drops(self) -> None:
        self.objects.retire_dead()
        if self._heap.has_dropped():
            self._ledger.spans_dropped(self._heap.take_dropped())

    def _release(self, may_fence: bool) -> None:
        with self._lock.held():
            # The keeper goes first: after a crash it must not offer a range that was given to another array.
            if self._link.is_behind():
                self._link.sync()
            self._heap.release_finished(may_fence, self._link.held_back(), self._ledger.spans_released)
