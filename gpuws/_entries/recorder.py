"""Keeping the workspace's record of its objects up with the code that uses them.

Before a cell, the entries that it could reach are marked as in use, so that after a crash they are known to be
possibly torn. After it, their objects are recorded and the marks are cleared. A script has no cells, so its objects
count as in use until it exits.
"""

import sys
import threading
import traceback
from collections.abc import Iterable
from types import FrameType

from .. import _origins as origins
from .._data.transfers import Transfers
from .._errors import Error
from .._memory.backend import IDLE_GRACE_SECONDS
from .._memory.ranges import Ranges
from .._memory.selection import LazyBackend
from .._process import gc_disabled, identity, renew_at_fork
from .._units import format_list
from .._values import code
from .._values.definitions import follow_definitions
from .._values.skeleton import Unstorable
from . import sharers, torn
from .entry import Entry, Namespace
from .intake import Housed, Intake
from .notices import Notices
from .reach import Reach, reach_of, reach_of_frames
from .recording import Footprint, Recording
from .session import Session
from .store import Store
from .user_threads import other_user_threads

_DEVICE_IS_BUSY = "the device was busy"
_THREAD_IS_BUSY = "another thread could be using it"


def footprint_of(housed: Housed) -> Footprint:
    parts = housed.parts
    memory = Ranges((buffer.address, buffer.nbytes, True) for buffer in parts.buffers if not buffer.is_temporary)
    definitions = {name: code.look_up(*name) for name in parts.definitions}
    return Footprint(
        parts.containers, parts.root_node, parts.identities, memory, parts.parameters, definitions, housed.copies
    )


def recording_of(value: object, housed: Housed) -> Recording:
    return Recording(type(value).__name__, housed.parts.skeleton, tuple(housed.parts.left_out))


def left_out_notice(paths: list[str]) -> str:
    return f"{format_list(paths, 3)} cannot be pickled, and would be left out at a restart"


def _has_old_definitions(footprint: Footprint) -> bool:
    return any(code.look_up(*name) is not known for name, known in footprint.definitions.items())


def _users_frames_in_other_threads(namespace: Namespace | None) -> list[FrameType]:
    # This thread's own frames must not be held: the cycle would keep its callers' variables until a collection.
    threads = {thread.ident for thread in other_user_threads(namespace) if thread is not threading.main_thread()}
    others = [frame for thread, frame in sys._current_frames().items() if thread in threads]
    running = ((frame, frame.f_code.co_filename) for newest in others for frame, _ in traceback.walk_stack(newest))
    return [frame for frame, file in running if not origins.is_library_file(file) and file != "<string>"]


class Recorder:
    def __init__(
        self,
        store: Store,
        backend: LazyBackend,
        session: Session,
        notices: Notices,
        transfers: Transfers,
        intake: Intake,
    ) -> None:
        self._store = store
        self._backend = backend
        self._session = session
        self._notices = notices
        self._transfers = transfers
        self._intake = intake
        self.grace = IDLE_GRACE_SECONDS  # How long a cell hook gives the device to become idle.
        self._due: dict[Entry, None] = {}  # In use, and to be settled at the next chance.
        self._reach: Reach | None = None  # Of the running cell. None until some entry could be in it.
        self._names: set[str] | None = set()  # In the running cell's text.
        self._turn = threading.RLock()
        renew_at_fork(self, "_turn")

    def before_cell(self, names: set[str] | None, namespace: Namespace, is_nested: bool) -> None:
        """`names` are those in the cell's text, or None if it can run code that is not there."""
        if is_nested:  # The outer cell goes on afterwards, and its marks stay until it ends.
            names = None if names is None or self._names is None else names | self._names
        self._names, self._reach = names, None
        if (names is None or names) and (self._store.object_entries() or self._store.has_kept()):
            entries = self.entries_in(self._reach_of_cell(namespace))
            self._note_whole([e for e in entries if e.whole_digest is None and not e.in_use], self.grace)
            self._mark(entries)

    def after_cell(self) -> bool:
        """Say whether any object is due to be recorded. `catch_up` does that."""
        self._names, self._reach = set(), None
        return any(entry.is_object for entry in list(self._due))  # Other threads may add to it.

    @property
    def is_behind(self) -> bool:
        """Whether something is still to be recorded, as when the device was busy."""
        return bool(self._due) and not self._backend.fatal_error()

    def is_due(self, entry: Entry) -> bool:
        """Whether it is in use, and is still going to be recorded."""
        return entry in self._due

    def may_name(self, name: str) -> bool:
        """Whether the running cell could use this variable."""
        return self._reach is not None and (self._reach.is_unbounded or name in self._reach.names)

    def is_as_recorded(self, entry: Entry) -> bool:
        """Whether a crash now would bring a live entry back just as it is. The device is idle."""
        if entry.is_object:
            parts = self._intake.take_apart(entry.name, entry.value())
            places = [(buffer.address, buffer.nbytes) for buffer in parts.buffers]
            recorded = [(member.span.address + member.start, member.layout.nbytes) for member in entry.members]
            if (parts.skeleton, places) != (entry.recording.skeleton, recorded):
                return False
        return not torn.written_to(self._backend(), [entry])

    def expect_changes_anywhere(self) -> None:
        """Have the next `catch_up` record every kept object."""
        self._due.update((entry, None) for entry in self._store.live_objects() if entry.kept)

    def _reach_of_cell(self, namespace: Namespace) -> Reach:
        if self._reach is None and self._names is None:
            self._reach = Reach(is_unbounded=True)
        elif self._reach is None:
            self._reach = reach_of(self._names or set(), namespace, self._session.machinery)
        return self._reach

    def entries_in(self, reach: Reach) -> list[Entry]:
        if reach.is_unbounded:
            return self._store.current()
        spans = map(self._store.blocks.span_finder(), reach.addresses) if reach.addresses else ()
        entries = self._store.entries_using(filter(None, spans))
        for entry in self._store.live_objects():
            footprint = entry.footprint
            if (
                footprint is None
                or identity(entry.value()) in reach.identities
                or not footprint.identities.isdisjoint(reach.identities)
                or any(map(footprint.memory.at, reach.addresses))
            ):
                entries.append(entry)
        return entries

    def note_taken(self, entries: Iterable[Entry], namespace: Namespace | None) -> None:
        """The running code has just been given these: bound in `namespace`, or else returned to it."""
        if not (entries := [entry for entry in entries if entry.is_object or entry.kept]):
            return
        if self._session.namespace is None:
            self._mark(entry for entry in entries if entry.is_object)
        elif namespace is None or (reach := self._reach_of_cell(namespace)).is_unbounded:
            self._mark(entries)
        else:
            self._mark(entry for entry in entries if entry.name in reach.names)

    def _mark(self, entries: Iterable[Entry]) -> None:
        """A waiting entry counts too, as it may share memory with a live one."""
        if entries := [e for e in entries if e.is_current and (e.is_object or e.kept) and not e.attached]:
            self._due.update(dict.fromkeys(entries))
            self._store.set_in_use(entries, True)

    def catch_up(self, first_recordings_too: bool = False, wait: float | None = None) -> None:
        """Record what is due, and clear the marks. `wait` is how long the device may take to become idle."""
        objects, wait = self._store.live_objects(), self.grace if wait is None else wait
        if not (self._due or objects) or self._backend.fatal_error():
            return
        with self._turn:
            for entry in objects:
                footprint = entry.footprint
                if _has_old_definitions(footprint) if footprint else first_recordings_too and not entry.in_use:
                    self._due[entry] = None
            if not self._due:
                self._record_new_sharers(wait)
                return
            due, whole = list(self._due), []
            # The device has the time that the first object takes to be taken apart, so arrays come last.
            for entry in (entry for entry in due if entry.is_object and entry.state == "live"):
                whole += [entry] if self.record(entry, wait) else []
            self._record_new_sharers(wait)
            if rest := [entry for entry in due if not (entry.is_object and entry.state == "live")]:
                is_idle = self._is_idle(wait)
                whole += [entry for entry in rest if is_idle or not entry.is_current]
            for entry in whole:
                self._due.pop(entry, None)
            self._note_whole(whole, wait)
            self._store.set_in_use(whole, False)

    def _note_whole(self, entries: list[Entry], wait: float) -> None:
        if kept := [entry for entry in entries if entry.kept and not entry.attached]:
            with self._store.transaction():
                for entry in kept:
                    self._store.set_whole_digest(entry, None)
            if all(entry.device() is None for entry in kept) or self._is_idle(wait):
                torn.note_whole(self._store, self._backend(), kept)

    def _record_new_sharers(self, wait: float) -> None:
        """Record again the entries that had an array to themselves, of which another entry now has a view too."""
        for entry in self._store.live_objects():
            footprint = entry.footprint
            if footprint and footprint.containers.has_new_sharer:
                footprint.containers.has_new_sharer = False
                self.record(entry, wait)

    def ahead_of_waiting(self, recording: Recording, entry: Entry | None) -> Recording:
        skeleton = sharers.ahead_of_waiting(recording.skeleton, entry, self._store.object_entries())
        return recording._replace(skeleton=skeleton)

    def _is_idle(self, wait: float) -> bool:
        return all(self._transfers.wait_idle(device, wait) for device in self._backend().active_devices())

    def record(self, entry: Entry, wait: float) -> bool:
        """Say whether a restart would now bring back the object as it is."""
        with self._turn:
            try:
                obstacle = self._record(entry, wait)
            except (Error, MemoryError) as error:
                cause = str(error).partition("\n")[0]
                self._due.pop(entry, None)  # Trying again is of no use until some code has changed the object.
                remedy = "" if isinstance(error, Unstorable) else f" Make room, and run a cell that names {entry.name}."
                self._notices.say_once(
                    f"{cause}{remedy} Until then, a restart brings back {entry.name} as last recorded."
                )
                obstacle = f"{error.path} cannot be stored" if isinstance(error, Unstorable) else "there was no room"
            if obstacle is not None:
                self._store.note_unrecorded(entry, obstacle)
            return obstacle is None

    def _is_in_reach_of_a_thread(self, entry: Entry) -> bool:
        """Moving a buffer under a thread that is writing to it would lose that write."""
        if not (frames := _users_frames_in_other_threads(self._session.namespace)):
            return False
        namespace = self._session.namespace or {}
        return entry in self.entries_in(reach_of_frames(frames, namespace, self._session.machinery))

    @gc_disabled()
    def _record(self, entry: Entry, wait: float) -> str | None:
        value, earlier = entry.value(), entry.footprint
        if entry.reference is None or entry.reference.is_dead():
            return None
        if self._is_in_reach_of_a_thread(entry):
            self._notices.say_once(
                f"{entry.name} is not recorded while another thread could be using it. "
                "Until that thread ends, a restart would lose what has been added to it or replaced in it."
            )
            return _THREAD_IS_BUSY
        if earlier is not None and _has_old_definitions(earlier):
            follow_definitions(value)
        if entry.unrecorded == _DEVICE_IS_BUSY and not self._is_idle(wait):
            return _DEVICE_IS_BUSY
        parts = self._intake.take_apart(entry.name, value)
        if earlier is None and parts.definitions:  # It may have been put together before they were last run.
            follow_definitions(value)
        if any(buffer.device is not None for buffer in parts.buffers) and not self._is_idle(wait):
            return _DEVICE_IS_BUSY
        self._intake.move_in(entry.name, parts, is_new=False)
        housed = self._intake.house(entry.name, parts, entry.members, earlier.copies if earlier else {})
        if newly_left_out := [path for path in parts.left_out if path not in entry.recording.left_out]:
            self._notices.say_once(f"{left_out_notice(newly_left_out)}.")
        recording = self.ahead_of_waiting(recording_of(value, housed), entry)
        self._store.record(entry, recording, housed.members, footprint_of(housed))
        return None
