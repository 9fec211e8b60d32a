"""What declarations, `free` and `restore` do to runs."""

import ast
import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from .._entries.entry import Namespace
from .._entries.notices import Notices
from .._entries.recorder import Recorder
from .._entries.session import Session
from .._entries.settings import WorkspaceSettings
from .._entries.store import Store
from .._errors import Error
from .._memory.selection import LazyBackend
from .._saved.checkpoints import Checkpoints
from .._saved.saved import with_sharers_among
from .._units import format_list
from .attempts import Attempt, all_attempts, in_order
from .cell import Cell
from .changes import Changes
from .flow import flow_of
from .runner import Runner
from .starts import Starts
from .variables import Variables, take_place_of


class _Compared(NamedTuple):
    """The variables that a run has changed, by how they are now."""

    as_found: set[str]
    as_left: set[str]
    others: set[str]
    absent: set[str]
    unread: set[str]  # The cell only binds these, so there is nothing to compare them with.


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
        self._changes = Changes(store, checkpoints, variables, notices.say)
        self._starts = Starts(checkpoints, variables)
        self.runner = Runner(settings, store, backend, checkpoints, variables, self._changes, self._starts)

    def names(self) -> list[str]:
        return list(all_attempts(self._checkpoints))

    def note_cell(self, source: str) -> None:
        """Call after each cell that has run to its end, with its text as plain Python."""
        self._changes.note_bound(flow_of(ast.parse(source).body, loops_run=False).bound)

    def hand_back(self, names: Iterable[str]) -> dict[str, str]:
        """Call before these entries are declared. Returns a note for the status of each that a run had changed."""
        names = list(names)
        for name in names if self.runner.running is None else ():
            attempts = in_order(self._checkpoints)
            self._changes.handed_back |= self._changes.hand_back(attempts, name)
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
            for waiting in current.start.applied:
                self._changes.hand_back([current], waiting)
        is_last = aside is None or _is_finished(current)
        for attempt in attempts if is_last else [current]:
            attempt.drop()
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

    def before_restoring(self, names: Sequence[str]) -> None:
        """What a crash has left of a run's changes is of no one moment. Its last save takes its place."""
        for attempt in (each for each in in_order(self._checkpoints) if each.start.left is None):
            for name in set(attempt.start.applied).intersection(names or attempt.start.applied):
                self._changes.hand_back([attempt], name)

    def restore_changes(self, names: Sequence[str]) -> list[str]:
        """Put back the changes of the runs that changed these entries, or of all. Returns what there is to say."""
        attempts = [each for each in in_order(self._checkpoints) if not names or not each.changed().isdisjoint(names)]
        said, put_back, settled = [], set[str](), []
        # A stage ran after those that it goes on from, although a Run All may have put those back since.
        for attempt in sorted(attempts, key=lambda attempt: attempt.saved_at):
            if not (now := self._compare(attempt)).as_found:
                continue
            settled.append(attempt)
            if now.others and now.as_found.isdisjoint(names):  # Half of it is a state that the notebook never had.
                altered = format_list(sorted(now.others), 8)
                said.append(f"the run {attempt.name} is not put back, as {altered} changed since it ran")
            else:
                said += self._restore(attempt, now, now.as_found | now.absent | (put_back & now.unread), put_back)
        # What a restart has taken comes from the run that was the last to change it.
        for attempt in (each for each in reversed(attempts) if each not in settled):
            now = self._compare(attempt)
            said += self._restore(attempt, now, now.absent, put_back)
        return said

    def _compare(self, attempt: Attempt) -> _Compared:
        start, changed = attempt.start, attempt.changed()
        now, left = self._variables.fingerprints(changed & start.fingerprints.keys()), start.left
        as_left = {name for name in now if left and now[name] == left.fingerprints.get(name)}
        as_found = {name for name in now if now[name] == start.fingerprints[name]} - as_left
        present = self._variables.values(changed).keys()
        return _Compared(as_found, as_left, now.keys() - as_left - as_found, changed - present, present - now.keys())

    def _restore(self, attempt: Attempt, now: _Compared, wanted: set[str], put_back: set[str]) -> list[str]:
        """Adds to `put_back` those of the `wanted` variables that share with none that has to stay."""
        saved = attempt.saved("last")
        staying = [saved[name] for name in now.others & saved.keys()]
        barred = {each.name for each in with_sharers_among(staying, saved.values())}
        if not (wanted := (wanted & saved.keys()) - barred):
            return []
        begun, found = attempt.saved("start"), self._variables.values(now.as_found & wanted)
        self._variables.originals.remember(attempt.name, found)
        held = [take_place_of(begun[name], value, is_equal=True) for name, value in found.items()]
        self._changes.put_back(attempt, wanted | now.as_left - barred)
        del held
        put_back |= wanted
        shown = sorted(name for name in wanted if "." not in name)
        return [f"put back from the run {attempt.name}: {format_list(shown, 8)}"] if shown else []


_UNREADABLE = Error


def _is_finished(attempt: Attempt) -> bool:
    with contextlib.suppress(Error):  # It cannot be read, and is only going to be freed.
        return attempt.is_finished
    return False
