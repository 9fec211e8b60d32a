"""The record of which name has which memory. Callers hold the store's lock."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping

from .._memory.backend import Block
from .._memory.heap import Span
from .entry import NEXT_STATES, Entry, Member, State, spans_of
from .held_object import HeldObject


class Ledger:
    """`on_change(name)` is called when something that the keeper stores about that name has changed."""

    def __init__(self, on_change: Callable[[str], None]) -> None:
        self.current: dict[str, Entry] = {}
        self.objects: dict[Entry, None] = {}  # The current entries that hold objects.
        self.checkpoints: dict[Entry, None] = {}
        self.on_disk: set[Entry] = set()  # The waiting entries whose spans only stand for buffers in a dump.
        self.retired: dict[str, Entry] = {}  # By id: out of the workspace, but their memory is not back yet.
        self.news: deque[Entry] | None = None  # Entries that came or went, for a front end that asks.
        self.departed: deque[str] = deque(maxlen=1000)  # Recent names whose memory is back.
        self.version = 0
        self._on_change = on_change
        self._users: dict[Block, dict[Span, tuple[tuple[Entry, Member], ...]]] = {}

    def entries(self) -> list[Entry]:
        return [*self.current.values(), *self.retired.values()]

    def users_of(self, span: Span) -> tuple[tuple[Entry, Member], ...]:
        return self._users.get(span.block, {}).get(span, ())

    def spans_on(self, block: Block) -> list[Span]:
        return list(self._users.get(block, ()))

    def entries_on(self, blocks: Iterable[Block]) -> list[Entry]:
        """The entries that have live members on these blocks."""
        users = (user for block in blocks for users in self._users.get(block, {}).values() for user in users)
        return list(dict.fromkeys(entry for entry, member in users if member.state == "live"))

    def add(self, entry: Entry) -> None:
        self._attach(entry, entry.members)
        self.current[entry.name] = entry
        if entry.object:
            (self.checkpoints if entry.checkpoint else self.objects)[entry] = None
        self.changed(entry)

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

    def set_members(self, entry: Entry, members: list[Member]) -> None:
        """Give an object its buffers as they are now. Those that nothing uses any more leave as a replaced entry."""
        assert entry.object
        earlier, entry.members = entry.members, members
        self._detach(earlier)
        self._attach(entry, members)
        self.changed(entry)
        if leftovers := [member for member in earlier if not self.users_of(member.span)]:
            remains = HeldObject(entry.object.recording._replace(skeleton=b""), entry.object.lineage)
            leaving = Entry(entry.name, leftovers, entry.origin, remains, "replaced")
            self._attach(leaving, leftovers)
            self.retired[leaving.id] = leaving
            self.announce(leaving)

    def bring_from_disk(self, entries: list[Entry], spans: Mapping[Span, Span]) -> None:
        """The entries' members now lie on these spans in memory, in place of those on disk."""
        for source in spans_of(entries):
            users = self._users.pop(source.block)[source]  # A freed entry may be among them.
            for _, member in users:
                member.span = spans[source]
            self._set_users(spans[source], users)
        for entry in entries:
            for saved in entry.checkpoint.entries if entry.checkpoint else ():
                for member in saved.members:
                    member.span = spans[member.span]
            self.on_disk.remove(entry)
            self.changed(entry)

    def hand_over(self, old: Entry, new: Entry) -> None:
        """A replaced entry is not left lingering on memory that its successor uses."""
        spans = {member.span for member in new.members}
        self.strike_off(old, lambda member: member.span in spans)

    def strike_off(self, entry: Entry, is_anothers: Callable[[Member], bool]) -> None:
        """Take from a retired entry the members whose memory is some other entry's to account for."""
        if struck := set(filter(is_anothers, entry.members)):
            entry.members = [member for member in entry.members if member not in struck]
            self._detach(struck)
            self._release_if_empty(entry)

    def _release_if_empty(self, entry: Entry) -> None:
        if entry.state != "released" and all(member.state == "released" for member in entry.members):
            self.move(entry, "released")

    def move(self, entry: Entry, state: State) -> None:
        """Change an entry's state."""
        assert state in NEXT_STATES[entry.state], f"{entry.name} cannot go from {entry.state} to {state}"
        entry.state, entry.expires = state, None
        if state == "released":
            del self.retired[entry.id]
            self.departed.append(entry.name)
            self.touch(entry)
            return
        if state != "live":
            entry.kept, entry.at_risk = False, None
            self.retired[entry.id] = self.current.pop(entry.name)
            self.objects.pop(entry, None)
            self.checkpoints.pop(entry, None)
            self.on_disk.discard(entry)
        self.changed(entry)
        if state != "live":
            self._release_if_empty(entry)  # An object may have no buffers.

    def changed(self, entry: Entry) -> None:
        """Note a change to something that the keeper stores."""
        self._on_change(entry.name)
        self.announce(entry)

    def announce(self, entry: Entry) -> None:
        """Note a change that the front end should look into."""
        self.touch(entry)
        may_linger = entry.state != "dropped" or entry.object  # Parts of an object may live on.
        if self.news is not None and may_linger and not entry.checkpoint:
            self.news.append(entry)

    def touch(self, entry: Entry) -> None:
        """Note a change to something that a snapshot shows."""
        entry.revision = self.version = self.version + 1

    def spans_dropped(self, spans: Iterable[Span]) -> None:
        """Nothing refers to these any more. Each entry is looked at once, so a large dict costs linear time."""
        affected: dict[Entry, None] = {}
        for span in spans:
            for entry, member in self.users_of(span):
                member.state, member.holders, affected[entry] = "pending", (), None
        for entry in affected:
            self.touch(entry)
            if entry.object:  # Its spans go only after the object, whose death is noticed by itself.
                continue
            if entry.is_current and not entry.live_members():
                self.move(entry, "dropped")
            elif entry.is_current:
                entry.incomplete = True
                self.changed(entry)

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
