"""The automatic checkpoints of one cell that trains kept parameters."""

import os
import re
import time
from collections.abc import Callable

from .._entries.entry import Entry
from .._entries.recorder import Recorder
from .._entries.store import Store
from .._errors import Error
from .._memory.backend import Backend
from .._saved.checkpoints import Checkpoints
from .._saved.recovery import AUTOMATIC
from .._units import MiB, format_list, format_size
from .._values.skeleton import Unstorable
from .pace import Pace

_LARGE_BYTES = 256 * MiB
_WITHOUT = "A crash in this cell could leave what it trains half-written."


class AutomaticCheckpoints:
    """Each is taken just before an iteration's first step. `prepare` is called first, within the stall.

    The copy does not overlap the forward and backward pass. Launches wait behind it on the bus, so that gains
    little, and hides a part of the stall from the budget.
    """

    def __init__(
        self,
        store: Store,
        backend: Backend,
        recorder: Recorder,
        checkpoints: Checkpoints,
        pace: Pace,
        prepare: Callable[[], None],
        say_once: Callable[[str], None],
    ) -> None:
        self._store = store
        self._backend = backend
        self._recorder = recorder
        self._checkpoints = checkpoints
        self._pace = pace
        self._prepare = prepare
        self._say_once = say_once
        self._saver = checkpoints.saver()
        self._label = AUTOMATIC + os.urandom(4).hex()  # That of an earlier crash may still be waiting.
        self._unstorable: set[str] = set()
        self._has_given_up = False

    def require_room(self, trained: list[Entry], nbytes: int) -> None:
        """Say at once if they will not fit, rather than when the first is due."""
        try:
            self._checkpoints.require_room(nbytes)
        except MemoryError:
            self._give_up_for_room(trained, f" ({format_size(nbytes)})")

    def before_iteration(self) -> None:
        if time.monotonic() >= self._pace.due and not self._has_given_up:
            self._attempt()

    def close(self) -> None:
        self._saver.close()

    def _attempt(self) -> None:
        """Whatever goes wrong here, the training goes on."""
        try:
            self._pace.attempt(self._save)
        except Unstorable as error:
            name = re.split(r"\W", error.path)[0]
            self._has_given_up = name in self._unstorable  # It was not the one to leave out.
            self._unstorable.add(name)
            self._say_once(f"automatic checkpoints leave out {name}: {error}")
        except MemoryError:
            self._give_up_for_room(self._reached(), "")
        except Exception as error:
            self._has_given_up = True
            if not self._backend.fatal_error():  # The cell is about to hear of that from PyTorch.
                report = "" if isinstance(error, Error) else " Please report this."
                self._say_once(f"an automatic checkpoint failed ({type(error).__name__}: {error}). {_WITHOUT}{report}")

    def _give_up_for_room(self, entries: list[Entry], size: str) -> None:
        self._has_given_up = True
        self._say_once(
            f"automatic checkpoints of {format_list([entry.name for entry in entries])} would take more than half of "
            f"the available RAM{size}, so no more are taken. {_WITHOUT} Free some RAM, or save to disk in the loop."
        )

    def _save(self) -> bool:
        if not self._saver.can_save():
            return False
        self._prepare()
        entries = [entry for entry in self._reached() if not self._is_large_and_unchanged(entry)]
        entries = [e for e in self._checkpoints.with_sharers(entries) if e.name not in self._unstorable]
        return bool(entries) and self._saver.save(self._label, entries, wait=False) is not None

    def _reached(self) -> list[Entry]:
        return [e for e in self._store.current() if e.kept and e.in_use and not (e.is_waiting or e.spread)]

    def _is_large_and_unchanged(self, entry: Entry) -> bool:
        """A data set that the cell only reads needs no copy: after a crash it is seen to be as it was."""
        is_model = any(member.buffer and member.buffer.role == "parameter" for member in entry.members)
        return entry.nbytes() >= _LARGE_BYTES and not is_model and self._recorder.is_as_recorded(entry)
