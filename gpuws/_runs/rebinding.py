"""Setting aside the value that a cell has given a kept name, as `best = 0.3` does. No declaration gives it."""

from collections.abc import Callable

from .._entries.entry import Entry
from .._entries.recorder import Recorder
from .._entries.store import Store
from .._errors import Error
from .._memory import foreign
from .._memory.selection import LazyBackend
from .._process import identity
from .._saved.capture import is_rebound
from .._saved.checkpoints import Checkpoints


class Rebinding:
    def __init__(
        self,
        store: Store,
        backend: LazyBackend,
        recorder: Recorder,
        checkpoints: Checkpoints,
        say_once: Callable[[str], None],
    ) -> None:
        self._store = store
        self._backend = backend
        self._recorder = recorder
        self._checkpoints = checkpoints
        self._say_once = say_once
        self._seen: dict[str, int] = {}  # By an entry's id, the identity of its variable's value, if that is another.
        self._due: dict[Entry, None] = {}

    @property
    def is_behind(self) -> bool:
        return bool(self._due) and not self._backend.fatal_error()

    def look(self, is_wanted: bool = True) -> None:
        """Find the kept names that the running cell has rebound, or whose new values it may have changed."""
        seen, self._seen = self._seen, {}
        for entry in self._store.current() if self._store.has_kept() else ():
            if entry.kept and entry.variable is not None:
                if (now := identity(entry.variable_value())) != entry.variable.identity:
                    self._seen[entry.id] = now
                is_touched = self._recorder.may_name(entry.name) or now != seen.get(entry.id, entry.variable.identity)
                if is_wanted and is_touched and self._has_other_value(entry):
                    self._due[entry] = None

    def _has_other_value(self, entry: Entry) -> bool:
        """A view of the entry, as after `x = x.reshape(-1)`, has nothing to lose."""
        if not entry.is_current or not is_rebound(entry):
            return False
        allocation = foreign.allocation_of(entry.variable_value())
        spans = (member.span for member in entry.members)
        return allocation is None or not any(0 <= allocation.address - s.address < s.nbytes for s in spans)

    def set_aside(self, wait: float) -> None:
        """`wait` is how long the device may take to become idle. Otherwise this is left for the next call."""
        if not self.is_behind or not self._backend().wait_all_idle(wait):
            return
        for entry in list(self._due):
            try:
                if self._has_other_value(entry):
                    self._checkpoints.set_aside(entry)
            except (Error, MemoryError) as error:
                self._say_once(f"{entry.name} has been rebound, and a restart would lose its new value. {error}")
            self._due.pop(entry, None)
