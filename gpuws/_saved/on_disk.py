"""Work that went to disk when its wait ran out. It is still waiting, only elsewhere.

Such an entry is in the ledger like any other that waits, but its spans only stand for buffers in a dump. They are
exchanged for memory when it is first mapped. The dump stays until the keeper has the entry again, or it is freed.
"""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .._entries.entry import Checkpoint, Entry, LastUse, Origin, checkpoint_entry
from .._entries.notices import Notices
from .._entries.recording import Recording
from .._entries.settings import WorkspaceSettings
from .._entries.store import Disk, Store
from .._errors import Error, out_of_memory
from .._memory.selection import LazyBackend
from .._process import renew_at_fork
from .._units import as_word, format_list
from .dump_notes import Note, find_notes
from .dump_reader import Dump, Loader
from .saved import with_sharers_among

_CHECKPOINT = "checkpoint "
_EARLIER = "_earlier"
_WATCH_SECONDS = 0.5


class Stored(NamedTuple):
    """One entry or checkpoint on disk."""

    note: Note
    title: str  # As the note and the dump have it. The entry may have been renamed.
    entry: Entry
    dump: Dump | str  # Or why that cannot be opened.

    def open_dump(self) -> Dump:
        if isinstance(self.dump, str):
            raise Error(self.dump)
        return self.dump


def _unreadable(title: str, moment: float) -> Entry:
    """It holds the name, so that a declaration fails and does not start anew."""
    if title.startswith(_CHECKPOINT):
        return checkpoint_entry(Checkpoint(title.removeprefix(_CHECKPOINT), moment, None, [], {}, {}))
    return Entry(title, [], Origin(None, "__main__"), Recording("unreadable", b""), kept=True)


def stored_in(note: Note) -> Iterator[Stored]:
    """Reads only the dump's manifest."""
    dump: Dump | str
    try:
        dump = Dump(note.directory, trust=False)
        entries = {entry.title: entry for entry in (*dump.entries, *dump.checkpoints)}
    except Error as error:
        dump, entries = f"{error} Restart the kernel once the folder is whole again.", {}
    for title in note.fields.saved:
        entry = entries.get(title) or _unreadable(title, note.fields.moment)
        entry.state, entry.rescued, entry.last_use = "waiting", not entry.kept, LastUse(None, 0.0)
        is_missing = title not in entries and not isinstance(dump, str)
        yield Stored(note, title, entry, f"The dump in {note.directory} does not have it." if is_missing else dump)


def identity_of(entry: Entry) -> str | float:
    """The same for an entry in memory and its copy on disk. A dump has no id for a checkpoint."""
    return entry.checkpoint.moment if entry.checkpoint else entry.id


def name_apart(found: list[Stored], taken: set[str]) -> list[Stored]:
    """Rename for good those whose titles are `taken`, or are a newer one's. Returns the newly renamed."""
    renamed = []
    for stored in found:
        fields, entry = stored.note.fields, stored.entry
        # The line that marked a note as restored may have passed over all of it, so its work is kept, but set apart.
        earlier = fields.renamed.get(stored.title)
        title = earlier or stored.title + (_EARLIER if fields.was_restored else "")
        while title in taken:
            title += _EARLIER
        taken.add(title)
        if entry.checkpoint:
            entry.checkpoint = entry.checkpoint._replace(label=title.removeprefix(_CHECKPOINT))
        else:
            entry.name = title
        if title != (earlier or stored.title):
            renamed.append(stored)
    return renamed


def record_names(renamed: list[Stored]) -> None:
    """Otherwise earlier work would take the name back, once the newer has been freed."""
    for note, group in by_note(renamed).items():
        note.rename({stored.title: stored.entry.title for stored in group})


def by_note(found: Iterable[Stored]) -> dict[Note, list[Stored]]:
    groups: dict[Note, list[Stored]] = {}
    for stored in found:
        groups.setdefault(stored.note, []).append(stored)
    return groups


def free_line(entry: Entry) -> str:
    return f"%gpu free {f'--checkpoint {as_word(entry.checkpoint.label)}' if entry.checkpoint else as_word(entry.name)}"


class WorkOnDisk(Disk):
    def __init__(self, store: Store, backend: LazyBackend, notices: Notices, loader: Loader) -> None:
        self._settings = store.settings
        self._store = store
        self._backend = backend
        self._notices = notices
        self._loader = loader
        self._stored: dict[Entry, Stored] = {}  # Until their notes no longer list them.
        self._by_note: dict[Note, list[Stored]] = {}
        self._stamps: dict[Note, object] = {}
        self._watched_at = 0.0
        self._seen: set[str] = set()  # The names of the notes that have been admitted.
        self._looked_for: object = None
        self._turn = threading.RLock()  # It is taken before the store's lock, never after.
        self._tending = threading.Lock()
        renew_at_fork(self, "_turn")
        renew_at_fork(self, "_tending", threading.Lock)

    def look(self) -> None:
        if self._looked_for == self._wanted():
            return
        with self._turn:
            wanted, workspace = self._wanted(), self._store.keeper.workspace_name
            if self._looked_for != wanted and workspace is not None:
                self._admit(self._own_notes(workspace))
            self._looked_for = wanted
        self.tend()

    def _wanted(self) -> object:
        return self._settings.dump_dir, self._store.keeper.choice.kernel

    def _own_notes(self, workspace: str) -> list[Note]:
        keeper = self._store.keeper
        notes = [note for note in find_notes(self._settings) if note.name not in self._seen]
        own = [note for note in notes if note.belongs_to(workspace, keeper.choice.label())]
        if keeper.choice.kernel is not None:
            return own
        # Scripts that share a name are numbered in the order in which they start, which may be another today.
        mine = [note for note in notes if note.fields.owner == keeper.choice.owner()]
        titles = {*self._titles(), *(title for note in mine for title in note.fields.saved)}
        return [note for note in notes if note in mine or (note in own and titles.isdisjoint(note.fields.saved))]

    def _entries(self) -> list[Entry]:
        return [*self._store.current(), *self._store.checkpoints()]

    def _titles(self) -> set[str]:
        return {entry.title for entry in self._entries()}

    def _admit(self, notes: list[Note]) -> None:
        stamps = {note: note.stamps() for note in notes}
        found = [stored for note in notes for stored in stored_in(note)]
        new, superseded = [], []
        with self._store.transaction():
            known = {identity_of(entry): entry for entry in self._entries()}
            for stored in found:
                # A process may have died before it deleted what it had brought back, or a dump was cut short.
                entry = known.setdefault(identity_of(stored.entry), stored.entry)
                if entry is stored.entry:
                    new.append(stored)
                elif entry in self._stored:
                    superseded.append(stored)
                self._stored.setdefault(entry, stored)
            renamed = name_apart(new, self._titles())
            for stored in sorted(new, key=lambda stored: stored.note.fields.moment):
                self._store.add_on_disk(stored.entry)
            self._seen.update(note.name for note in notes)
            self._by_note |= by_note(new)
            self._stamps |= stamps
        record_names(renamed)
        self._strike_off(superseded)
        for stored in renamed:
            self._notices.say(f"an earlier {stored.title} was on disk. It is now called {stored.entry.title}.")
        for note in (note for note in notes if note.fields.lost):  # An earlier release's keeper let it go.
            self._notices.say(f"{format_list(note.fields.lost)} was lost, as {note.fields.reason}.")
            with contextlib.suppress(OSError):
                note.fields.lost = []
                note.strike_off(())

    def load(self, entries: Iterable[Entry]) -> None:
        with self._turn:
            for entry in entries:
                if self._store.is_on_disk(entry):
                    self._notice_change(self._stored[entry].note)
                if self._store.is_on_disk(entry):
                    self._load(entry)
        self.tend()

    def _load(self, entry: Entry) -> None:
        backend, stored = self._backend(), self._stored[entry]
        backend.require_no_fatal_error()
        beside = [other.entry for other in self._by_note[stored.note]]
        beside = [e for e in beside if self._store.is_on_disk(e) and bool(e.checkpoint) == bool(entry.checkpoint)]
        try:
            dump = stored.open_dump()
            # Entries that share must never be apart, or one would go on with a part that the other has changed.
            dump.learn_what_is_shared(beside)
            group = with_sharers_among([entry], beside)
            memories = self._loader.load(dump, group)
        except (Error, MemoryError) as error:
            message = (
                f"{entry.title} is waiting on disk, and could not be brought back. {error}\n"
                f"It goes on waiting; {free_line(entry)} discards it."
            )
            raise (out_of_memory if isinstance(error, MemoryError) else Error)(message) from None
        if memories:  # With no buffers, the process that wrote it could not tell which backend it was from.
            dump.carry_over(group, backend.name)
        self._store.bring_from_disk(group, memories)

    def directory_of(self, entry: Entry) -> str | None:
        stored = self._stored.get(entry)
        return stored.note.directory if stored and self._store.is_on_disk(entry) else None

    def tend(self) -> None:
        if not self._stored or not self._tending.acquire(blocking=False):
            return
        try:
            if (now := time.monotonic()) > self._watched_at + _WATCH_SECONDS:
                self._watched_at = now
                for note in list(self._by_note):
                    self._notice_change(note)
            store = self._store
            with store.transaction():
                off_disk = [entry for entry in self._stored if not store.is_on_disk(entry)]
                done = [self._stored.pop(e) for e in off_disk if not e.is_current or store.keeper.has(e)]
            self._strike_off(done)
        finally:
            self._tending.release()

    def _strike_off(self, done: list[Stored]) -> None:
        for note, group in by_note(done).items():
            try:
                note.strike_off({stored.title for stored in group})
            except OSError as error:
                self._notices.say_once(
                    f"an old copy of {format_list([stored.title for stored in group])} could not be deleted from "
                    f"{note.directory} ({error.strerror}), and will be waiting again after a restart."
                )

    def _notice_change(self, note: Note) -> None:
        """`gpuws free`, or another kernel of this notebook, may have taken some of the work."""
        if self._stamps.get(note) == (stamps := note.stamps()):
            return
        self._stamps[note] = stamps
        note.read_again()
        titles = set(note.fields.saved)
        with self._store.transaction():
            for stored in self._by_note.get(note, ()):
                if stored.title not in titles and self._store.is_on_disk(stored.entry):
                    self._store.retire(stored.entry)
            if not titles:
                self._by_note.pop(note, None)

    def leave(self) -> None:
        self._stored, self._by_note, self._stamps, self._seen, self._looked_for = {}, {}, {}, set(), None


def offers(settings: WorkspaceSettings, store: Store) -> Iterator[str]:
    """What a notebook should hear of work on disk that cannot be told to be its own or another's."""
    mine, titles = store.keeper.choice.label(), dict[str, list[str]]()
    for note in find_notes(settings) if mine is not None and store.keeper.workspace_name else ():
        assert mine is not None
        if note.label and not mine.is_same_notebook(note.label) and mine.may_be_same_notebook(note.label):
            titles.setdefault(note.fields.workspace, []).extend(note.fields.saved)
    for workspace, names in titles.items():
        if names:
            yield (
                f"{format_list(names)} is waiting on disk in another workspace, and it may or may not be this "
                f"notebook's. This takes it: %config GPUWorkspace.name = {workspace!r}"
            )
