"""The runs of a workspace: what declarations do to them, and freeing and accepting one."""

import ast
import contextlib
from collections.abc import Callable, Iterable

from .._entries.entry import Namespace
from .._entries.notices import Notices
from .._entries.recorder import Recorder
from .._entries.session import Session
from .._entries.settings import WorkspaceSettings
from .._entries.store import Store
from .._errors import Error
from .._memory.selection import LazyBackend
from .._saved.checkpoints import Checkpoints
from . import attributes
from .attempts import Attempt, all_attempts, in_order
from .cell import Cell
from .changes import Changes
from .flow import flow_of
from .handing_back import HandingBack
from .restoring import Restoring
from .runner import Runner
from .starts import Starts
from .variables import Variables


class Runs:
    def __init__(
        self,
        settings: WorkspaceSettings,
        store: Store,
        backend: LazyBackend,
        session: Session,
        notices: Notices,
        visible: Callable[[], Namespace],
        recorder: Recorder,
        checkpoints: Checkpoints,
    ) -> None:
        self._checkpoints = checkpoints
        self._variables = variables = Variables(session, visible, store, backend, recorder, checkpoints)
        self._handing_back = HandingBack(store, checkpoints, variables, notices.say)
        self._changes = Changes(store, checkpoints, variables, self._handing_back)
        self._starts = Starts(checkpoints, variables)
        self.restoring = Restoring(store, checkpoints, variables, self._changes, self._handing_back)
        self.runner = Runner(settings, store, backend, checkpoints, variables, self._changes, self._starts)

    def names(self) -> list[str]:
        return list(all_attempts(self._checkpoints))

    def note_cell(self, source: str) -> None:
        """Call after each cell that has run to its end, with its text as plain Python."""
        tree = ast.parse(source)
        self._changes.note_bound(flow_of(tree.body, loops_run=False).bound)
        self._changes.note_bound(attributes.assigned_by(tree, self._variables.namespace))

    def hand_back(self, names: Iterable[str]) -> dict[str, str]:
        """Call before these entries are declared. Returns a note for the status of each that a run had changed."""
        names = list(names)
        for name in names if self.runner.running is None else ():
            attempts = in_order(self._checkpoints)
            self._changes.handed_back |= self._handing_back.hand_back(attempts, name)
            self._changes.note_declared(attempts, name)
        return {
            name: f"as before the run {run}" for name in names if (run := self._changes.handed_back.pop(name, None))
        }

    def free(self, name: str) -> str:
        """Returns what there is to say."""
        attempts = all_attempts(self._checkpoints)[name]
        if self.runner.running is not None:
            raise Error(f"The run {name} cannot be freed from within a resume cell.")
        current, aside = attempts[0], next((each for each in attempts[1:] if _is_finished(each)), None)
        with contextlib.suppress(_UNREADABLE):
            self._changes.undo_later_stages(current)
            self._changes.undo(current, self._changes.holders(current))
            for waiting in self._handing_back.entries(current):
                self._handing_back.hand_back([current], waiting)
        is_last = aside is None or _is_finished(current)
        for attempt in attempts if is_last else [current]:
            attempt.drop()
        if is_last or aside is None or not aside.start.applied:  # A question may have been about the other attempt.
            self._variables.originals.forget(name)
        return f"freed the run {name}" + ("" if is_last else ". Its last finished one is still set aside")

    def undo_all(self) -> None:
        """Call before all entries and checkpoints are freed. Ordinary variables go back to how the runs found them."""
        if self.runner.running is not None:
            raise Error("Runs cannot be freed from within a resume cell.")
        for attempt in reversed(in_order(self._checkpoints)):
            with contextlib.suppress(_UNREADABLE):
                if (holders := self._changes.holders(attempt)).as_left and not holders.altered:
                    self._changes.undo(attempt, holders)
            self._variables.originals.forget(attempt.name)

    def accept(self, name: str) -> str:
        """Put a run's changes back, and have the next execution of its cell take it as it is."""
        attempt = all_attempts(self._checkpoints)[name][0]
        if (newest := attempt.newest) is None:
            raise Error(f"The run {name} has no save past its start. Run its cell, which starts it over.")
        self._changes.undo_later_stages(attempt)
        self._changes.undo(attempt, self._changes.holders(attempt))
        attempt.update(is_accepted=True)
        cell = Cell(newest.source)
        held = self._starts.pair(attempt, cell, self._variables.inputs_of_cell(cell))
        self._changes.put_back(attempt, None)
        del held
        attempt.update(is_accepted=True)
        return f"accepted the run {name} as it is, and put back its changes up to {newest.where}"


_UNREADABLE = Error


def _is_finished(attempt: Attempt) -> bool:
    with contextlib.suppress(Error):  # It cannot be read, and is only going to be freed.
        return attempt.is_finished
    return False
