"""The record of which name has which memory. Each public method that changes it takes the lock."""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Literal

from .._errors import UnknownName, suggestion
from .._memory.backend import Block
from .._memory.heap import Heap, Span
from .._units import printable
from .entry import NEXT_STATES, Attached, Entry, Member, Origin, OutOfDate, State, spans_of
from .lock import StoreLock
from .recording import Lineage


def _without_checkpoints(entries: list[Entry]) -> list[Entry]:
    """Checkpoints are entries to the ledger and the keeper, but not to the user."""
    return [entry for entry in entries if not entry.checkpoint]


class Ledger:
    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        self.lock = StoreLock(self._notice_drops)
        self.version = 0  # Goes up with every change that a snapshot would show.
        self.by_name: dict[str, Entry] = {}  # The current entries and checkpoints.
        self.on_disk: set[Entry] = set()  # The waiting entries whose spans only stand for buffers in a dump.
        self.unsent: dict[str, None] | None = None  # The names whose changes the keeper lacks, while there is one.
        self._objects: dict[Entry, None] = {}  # The current entries that hold objects.
        self._checkpoints: dict[Entry, None] = {}
        self._retired: dict[str, Entry] = {}  # By id: out of the workspace, but their memory is not back yet.
        self._departed: deque[str] = deque(maxlen=1000)  # Recent names whose memory is back.
        self._dead: deque[Entry] = deque()  # Their objects have died, which is noticed in a finalizer.
        self._news: deque[Entry] | None = None
        self._users: dict[Block, dict[Span, tuple[tuple[Entry, Member], ...]]] = {}

    def transaction(self) -> AbstractContextManager[None]:
        """One step that Ctrl-C cannot cut short, on a ledger that knows of every drop. Run no user code in it."""
        return self.lock.held()

    # Looking entries up.

    def entry(self, name: str) -> Entry | None:
        return self.by_name.get(name)

    def current(self) -> list[Entry]:
        return _without_checkpoints(list(self.by_name.values()))

    def names(self) -> list[str]:
        return [entry.name for entry in self.current()] if self._checkpoints else list(self.by_name)

    def checkpoints(self) -> list[Entry]:
        """Oldest first."""
        return sorted(self._checkpoints, key=operator.attrgetter("born"))

    def users_checkpoints(self) -> list[Entry]:
        return [entry for entry in self.checkpoints() if entry.checkpoint and not entry.checkpoint.is_automatic]

    def object_entries(self) -> list[Entry]:
        return list(self._objects)

    def live_objects(self) -> list[Entry]:
        """The entries whose objects are in the user's hands, other than attached ones, which are never recorded."""
        return [entry for entry in list(self._objects) if entry.state == "live" and not entry.attached]

    def entries(self, checkpoints_too: bool = False) -> list[Entry]:
        """The current entries, and then those whose memory is not back yet."""
        with self.lock.held():
            entries = [*self.by_name.values(), *self._retired.values()]
            return entries if checkpoints_too else _without_checkpoints(entries)

    def users_of(self, span: Span) -> tuple[tuple[Entry, Member], ...]:
        """The oldest first."""
        return self._users.get(span.block, {}).get(span, ())

    def spans_on(self, block: Block) -> list[Span]:
        return list(self._users.get(block, ()))

    def entries_on(self, blocks: Iterable[Block]) -> list[Entry]:
        """The entries that have live members on these blocks."""
        with self.lock.held():
            users = (user for block in blocks for users in self._users.get(block, {}).values() for user in users)
            return list(dict.fromkeys(entry for entry, member in users if member.state == "live"))

    def entries_using(self, spans: Iterable[Span]) -> list[Entry]:
        with self.lock.held():
            return list(dict.fromkeys(entry for span in spans for entry, _ in self.users_of(span)))

    def spans_in_use(self, spans: Iterable[Span], except_by: str | None = None) -> set[Span]:
        """Those that some entry has, other than one that is called `except_by`."""
        with self.lock.held():
            return {span for span in spans if any(entry.name != except_by for entry, _ in self.users_of(span))}

    def is_on_disk(self, entry: Entry) -> bool:
        return entry in self.on_disk

    def has_departed(self, name: str) -> bool:
        """Whether an entry of this name has lately given its memory back."""
        return name in self._departed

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

    # Telling of changes. Callers hold the lock.

    def touch(self, entry: Entry) -> None:
        """Note a change to something that a snapshot shows."""
        entry.revision = self.version = self.version + 1

    def send_news_to(self, news: deque[Entry] | None) -> None:
        """Append to `news` each entry that is made, bound, marked or retired from now on."""
        self._news = news

    def _announce(self, entry: Entry) -> None:
        self.touch(entry)
        may_linger = entry.state != "dropped" or entry.is_object  # Parts of an object may live on.
        if self._news is not None and may_linger and not entry.checkpoint:
            self._news.append(entry)

    def _outline_changed(self, entry: Entry) -> None:
        """Describing a model takes milliseconds, which a change to its outline alone need not cost."""
        if self.unsent is not None:
            self.unsent[entry.name] = None

    def _changed(self, entry: Entry) -> None:
        """Note a change to something that the keeper stores."""
        entry.attachment_id = None
        self._outline_changed(entry)
        self._announce(entry)

    # What is said of an entry.

    def _set(self, entry: Entry, field: str, value: object, tell: Callable[[Entry], None]) -> None:
        with self.lock.held():
            is_new = getattr(entry, field) != value
            setattr(entry, field, value)
            if is_new:
                tell(entry)

    def set_origin(self, entry: Entry, origin: Origin) -> None:
        self._set(entry, "origin", origin, self._changed)

    def set_lineage(self, entry: Entry, lineage: Lineage) -> None:
        self._set(entry, "lineage", lineage, self._changed)

    def set_out_of_date(self, entry: Entry, state: OutOfDate | None) -> None:
        self._set(entry, "out_of_date", state, self._changed)

    def mark_torn(self, entry: Entry) -> None:
        self._set(entry, "torn", True, self._changed)

    def accept_torn(self, entry: Entry) -> None:
        self._set(entry, "torn", False, self._changed)

    def set_whole_digest(self, entry: Entry, digest: str | None) -> None:
        self._set(entry, "whole_digest", digest, self._outline_changed)

    def set_crash_note(self, entry: Entry, note: str | None) -> None:
        entry.crash_note = note

    def note_handed_back(self, entry: Entry) -> None:
        """By its declaration. The cells that have trained it must now ask before they do so again."""
        entry.trained_before, entry.crash_note = frozenset(entry.origin.trained_by), None

    def note_training_stopped(self, entry: Entry) -> None:
        entry.was_stopped = True

    def allow_training(self, entry: Entry) -> None:
        """The user has restored it or rolled it back. As an answer to the question, that outlasts a Run All."""
        if entry.was_stopped:
            self.set_origin(entry, entry.origin._replace(trained_by=()))
        entry.trained_before, entry.was_stopped = frozenset(), False

    def accept(self, entry: Entry) -> None:
        """The user has restored it, and so takes it as it is."""
        if entry.torn:
            self.accept_torn(entry)
            self.set_whole_digest(entry, None)
        self.allow_training(entry)

    def set_attached(self, entry: Entry, facts: Attached) -> None:
        self._set(entry, "attached", facts, self.touch)

    def note_unrecorded(self, entry: Entry, reason: str | None) -> None:
        self._set(entry, "unrecorded", reason, self.touch)

    def set_wrappings_ahead(self, entry: Entry, count: int) -> None:
        entry.wrappings_ahead = count

    def note_variable_changed(self, entry: Entry) -> None:
        with self.lock.held():
            self.touch(entry)

    def note_cluster_changed(self) -> None:
        with self.lock.held():
            self.version += 1  # A snapshot also shows the arrays that have no entry any more.
            for entry in self._objects:
                if entry.spread:
                    self.touch(entry)

    def relabel(self, entry: Entry, label: str) -> None:
        with self.lock.held():
            assert entry.checkpoint is not None
            entry.checkpoint = entry.checkpoint._replace(label=label)
            self._outline_changed(entry)
            self.touch(entry)

    def reset(self, entry: Entry, saved: Entry, checksums: list[int | None]) -> None:
        """An entry has been given the contents of a saved one, and takes its history too."""
        with self.lock.held():
            for sharer in (entry, *self.entries_using(member.span for member in entry.members)):
                self.set_whole_digest(sharer, None)
            earlier = entry.origin, entry.out_of_date, entry.torn, [member.checksum for member in entry.members]
            if earlier != (saved.origin, saved.out_of_date, saved.torn, checksums):
                entry.origin, entry.out_of_date, entry.torn = saved.origin, saved.out_of_date, saved.torn
                for member, checksum in zip(entry.members, checksums, strict=True):
                    member.checksum = checksum
                self._changed(entry)

    # Coming and going.

    def _enter(self, entry: Entry) -> None:
        self._attach(entry, entry.members)
        self.by_name[entry.name] = entry
        if entry.is_object:
            (self._checkpoints if entry.checkpoint else self._objects)[entry] = None
        self._changed(entry)

    def admit(self, entry: Entry) -> None:
        """Enter a waiting entry whose spans are not mapped, and do not count for their blocks. Its name is free."""
        with self.lock.held():
            for span in {member.span for member in entry.members if not self.users_of(member.span)}:
                span.block.users += 1
            self._enter(entry)

    def retire(self, entry: Entry, state: Literal["dropped", "freed", "replaced"] = "freed") -> None:
        """Take an entry out of the workspace. Its memory goes back once nothing refers to it."""
        with self.lock.held():
            unheld = dict.fromkeys(m.span for m in entry.members if entry.is_waiting and m.held is None)
            self._move(entry, state)
            self._let_go(entry)
            never_mapped = [span for span in unheld if not any(e.is_current for e, _ in self.users_of(span))]
            for span in never_mapped:
                self.heap.discard(span)
            self._spans_dropped(never_mapped)
            self._strike_off(entry, operator.attrgetter("is_borrowed"))
            if entry.checkpoint:  # What a later one shares is that one's from now on.
                self._strike_off(entry, lambda member: len(self.users_of(member.span)) > 1)

    def _let_go(self, entry: Entry) -> None:
        """End the workspace's own references, but for the buffers that a current entry's skeleton needs."""
        self.lock.drop_afterwards(entry.held)
        entry.held = ()
        if not (entry.is_object and entry.is_current):
            self.lock.drop_afterwards((entry.reference, entry.footprint))
            entry.reference = entry.footprint = None
            self._let_members_go(entry.members)

    def _let_members_go(self, members: Iterable[Member]) -> None:
        for member in members:
            self.lock.drop_afterwards(member.held)
            member.held = None

    def _move(self, entry: Entry, state: State) -> None:
        """Change an entry's state."""
        assert state in NEXT_STATES[entry.state], f"{entry.name} cannot go from {entry.state} to {state}"
        entry.state, entry.expires = state, None
        if state == "released":
            del self._retired[entry.id]
            self._departed.append(entry.name)
            self.touch(entry)
            return
        if state != "live":
            entry.kept, entry.at_risk = False, None
            self._retired[entry.id] = self.by_name.pop(entry.name)
            self._objects.pop(entry, None)
            self._checkpoints.pop(entry, None)
            self.on_disk.discard(entry)
        self._changed(entry)
        if state != "live":
            self._release_if_empty(entry)  # An object may have no buffers.

    def _release_if_empty(self, entry: Entry) -> None:
        if entry.state != "released" and all(member.state == "released" for member in entry.members):
            self._move(entry, "released")

    # Who uses which span.

    def _attach(self, entry: Entry, members: Iterable[Member]) -> None:
        for member in members:
            self._set_users(member.span, (*self.users_of(member.span), (entry, member)))

    def _detach(self, members: Iterable[Member]) -> None:
        for member in members:
            self._set_users(member.span, tuple(user for user in self.users_of(member.span) if user[1] is not member))

    def _set_users(self, span: Span, users: tuple[tuple[Entry, Member], ...]) -> None:
        users = self._users.setdefault(span.block, {})[span] = tuple(sorted(users, key=lambda user: user[0].born))
        for position, (entry, member) in enumerate(users):
            if member.is_borrowed != bool(position):
                member.is_borrowed = bool(position)
                self.touch(entry)

    def _set_members(self, entry: Entry, members: list[Member]) -> None:
        """Give an object its buffers as they are now. Those that nothing uses any more leave as a replaced entry."""
        earlier, present, entry.members = dict.fromkeys(entry.members), set(members), members
        leaving = [member for member in earlier if member not in present]
        self._detach(leaving)
        self._attach(entry, (member for member in members if member not in earlier))
        self._changed(entry)
        self._let_members_go(leaving)
        if leftovers := [member for member in leaving if not self.users_of(member.span)]:
            recording = entry.recording._replace(skeleton=b"")
            remains = Entry(entry.name, leftovers, entry.origin, recording, entry.lineage, "replaced")
            self._attach(remains, leftovers)
            self._retired[remains.id] = remains
            self._announce(remains)

    def _replace_spans(self, entries: list[Entry], spans: Mapping[Span, Span]) -> None:
        """Have the entries' members lie on these spans in memory, in place of those on disk."""
        for source in spans_of(entries):
            users = self._users.pop(source.block)[source]  # A freed entry may be among them.
            for _, member in users:
                member.span = spans[source]
            self._set_users(spans[source], users)
        for entry in entries:
            for saved in entry.checkpoint.entries if entry.checkpoint else ():
                for member in saved.members:
                    member.span = spans[member.span]

    def _strike_off(self, entry: Entry, is_anothers: Callable[[Member], bool]) -> None:
        """Take from a retired entry the members whose memory is some other entry's to account for."""
        if struck := set(filter(is_anothers, entry.members)):
            entry.members = [member for member in entry.members if member not in struck]
            self._detach(struck)
            self._release_if_empty(entry)

    # Noticing what the user has dropped.

    def _has_drops(self) -> bool:
        return self.heap.has_dropped() or bool(self._dead)

    def _notice_drops(self) -> None:
        while self._dead:
            if (entry := self._dead.popleft()).state == "live":
                self.retire(entry, "dropped")
        if self.heap.has_dropped():
            self._spans_dropped(self.heap.take_dropped())

    def _spans_dropped(self, spans: Iterable[Span]) -> None:
        """Nothing refers to these any more. Each entry is looked at once, so a large dict costs linear time."""
        affected: dict[Entry, None] = {}
        for span in spans:
            for entry, member in self.users_of(span):
                member.state, affected[entry] = "pending", None
        for entry in affected:
            self.touch(entry)
            if entry.is_object:  # Its spans go only after the object, whose death is noticed by itself.
                continue
            if entry.is_current and not entry.live_members():
                self._move(entry, "dropped")
            elif entry.is_current:
                entry.incomplete = True
                self._changed(entry)

    def spans_released(self, spans: Iterable[Span]) -> None:
        affected: dict[Entry, None] = {}
        for span in spans:
            for entry, member in self._users.get(span.block, {}).pop(span, ()):
                member.state, affected[entry] = "released", None
            if not self._users.get(span.block, True):
                del self._users[span.block]
        for entry in affected:
            self.touch(entry)
            self._release_if_empty(entry)
