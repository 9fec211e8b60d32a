"""Deciding what becomes of a run when its cell is executed, and freeing and restoring runs."""

import ast
import contextlib
import os
import time
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .._declarations.cell_inputs import CellInputs
from .._declarations.inputs import signatures
from .._declarations.inputs.signatures import Change
from .._entries.recorder import Recorder
from .._entries.settings import WorkspaceSettings
from .._entries.signature import Signature
from .._entries.store import Store
from .._entries.surroundings import Surroundings
from .._errors import Error
from .._memory.selection import LazyBackend
from .._saved.checkpoints import Checkpoints
from .._saved.saved import with_sharers_among
from .._units import format_age, format_list, is_name
from .._values.adapters.modules import is_trainer
from .._values.generators import seedings
from .._values.skeleton import Unstorable
from . import obstacles
from .attempts import Attempt, Save, Start, all_attempts, as_notes
from .cell import Cell
from .changes import Changes
from .execution import Execution
from .flow import flow_of
from .saves import Console, Saves, no_room
from .selection import Selection
from .variables import Variables, is_atom, take_place_of
from .way_back import WayBack


class _Choice(NamedTuple):
    attempt: Attempt | None  # The one to go on with, or to show again.
    reason: str = ""  # Why the run starts over, if it had run before.


class Runs:
    def __init__(
        self,
        settings: WorkspaceSettings,
        store: Store,
        backend: LazyBackend,
        surroundings: Surroundings,
        recorder: Recorder,
        checkpoints: Checkpoints,
    ) -> None:
        self._settings = settings
        self._store = store
        self._backend = backend
        self._surroundings = surroundings
        self._checkpoints = checkpoints
        self._variables = Variables(surroundings, store, backend, recorder, checkpoints)
        self._changes = Changes(store, checkpoints, self._variables)
        self._running: tuple[Attempt, Execution] | None = None
        self._handed_back: dict[str, str] = {}  # By entry, the run whose changes it has lost.
        self._trained_in: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()

    def names(self) -> list[str]:
        return list(all_attempts(self._checkpoints))

    def _in_order(self) -> list[Attempt]:
        """The attempt of each run that ran last, from the earliest."""
        return [attempts[0] for attempts in all_attempts(self._checkpoints).values()][::-1]

    def _say(self, lines: Iterable[str]) -> None:
        for line in lines:
            self._surroundings.say(line)

    # Executing a cell.

    def execute(self, name: str, cell: Cell, console: Console, fresh: bool) -> object:
        """Returns the value of its last expression, if that was evaluated."""
        if self._running is not None:
            raise Error("A resume cell cannot run within another. Give each stage a cell of its own.")
        if self._store.entry(name):
            raise Error(f"{name} is an entry, so %gpu free {name} could mean either. Give the run another name.")
        self._backend().require_no_fatal_error()
        cell.refuse_overwriting()
        inputs = self._inputs_of(cell)
        attempt, reason = self._choose(name, inputs, fresh)
        if attempt is None:
            obstacles.refuse_missing_names(cell, self._variables.namespace)
            return self._start(name, cell, inputs, console, reason)
        is_accepted = attempt.start.is_accepted
        held = self._pair(attempt, cell, inputs)
        last = attempt.last
        way = WayBack(attempt, last, cell, self._variables, is_accepted) if last else None
        if last and way and last.loop is None:
            self._show_again(attempt, last, way, inputs, console)
            return None
        obstacles.refuse_missing_names(cell, {**dict.fromkeys(attempt.changed()), **self._variables.namespace})
        return self._go_on(attempt, cell, inputs, console, way, held)

    def _inputs_of(self, cell: Cell) -> CellInputs:
        """A variable that the cell may leave as it is counts as read, since later cells get that value."""
        hidden = (cell.binds - cell.surely_own) | cell.words_in_magics()
        return self._variables.inputs("\n".join([*sorted(filter(is_name, hidden)), cell.plain_text()]))

    def _choose(self, name: str, inputs: CellInputs, fresh: bool) -> _Choice:
        """Afterwards no variable holds the run's changes."""
        if not (attempts := all_attempts(self._checkpoints).get(name)):
            return _Choice(None)
        current = attempts[0]
        self._undo_later_stages(current)
        holders, since_left = self._changes.holders(current), _Lazily(current, inputs)
        is_free = fresh or current.start.is_accepted or current.newest is None
        if holders.as_left or holders.altered:
            since_left.read()
        if holders.altered and not is_free:
            others = self._differences(current, inputs, since_left, {*holders.as_left, *holders.altered})
            if not (others and current.is_finished):
                raise self._question(current, [*(Change(each, "data", each) for each in holders.altered), *others])
        self._say(self._changes.undo(current, holders))
        if fresh:
            return _Choice(None, "--fresh was given")
        if current.start.is_accepted and current.newest is not None:
            return _Choice(current)
        differences = {}
        for attempt in (each for each in attempts if each.newest is not None):
            excuses = since_left if attempt is current else _Lazily(attempt, inputs)
            if not (found := self._differences(attempt, inputs, excuses, set())):
                return _Choice(attempt)
            differences[attempt] = found
        for attempt in (each for each in differences if not each.is_finished):
            if holders.as_left and current.newest is not None:
                self._variables.originals.remember(name, self._variables.values(holders.as_left))
                self._put_back(current, holders.as_left)
            attempt.update(order=time.time())  # The answer is about this one.
            raise self._question(attempt, differences[attempt])
        return _Choice(None, next(map(signatures.describe, differences.values()), ""))

    def _undo_later_stages(self, attempt: Attempt) -> None:
        """Those that have gone on from its changes."""
        start = attempt.start
        for later in reversed(self._in_order()):
            order, shared = later.start.order, set(later.start.applied).intersection(start.applied)
            if order > start.order and not all(self._changes.was_bound(name, start.order, order) for name in shared):
                self._say(self._changes.undo(later, self._changes.holders(later)))

    def _differences(
        self, attempt: Attempt, inputs: CellInputs, since_left: "_Lazily", excused: set[str]
    ) -> list[Change]:
        """Between now and how the run found things. What it changes counts whole, since it is put back whole."""
        start, newest = attempt.start, attempt.newest
        assert newest is not None
        excused = excused.union(newest.no_inputs)
        whole = self._variables.fingerprints(attempt.changed().intersection(start.fingerprints) - excused)
        found = [Change(name, "data", name) for name in whole if whole[name] != start.fingerprints[name]]
        for change in inputs.changes(Signature.from_json(start.signature or newest.signature), newest.no_inputs):
            is_known = change.variable in excused or (change.kind == "data" and change.variable in whole)
            # The run itself may have changed a file, a default, or a trainer.
            may_be_own = change.kind in ("data", "file", "default") and not is_known
            is_anew = self._changes.was_bound(change.variable, start.order)
            is_its_own = may_be_own and not is_anew and since_left.excuses(change)
            found += [] if change.kind == "unchecked" or is_known or is_its_own else [change]
        return found

    def _question(self, attempt: Attempt, changes: list[Change]) -> Error:
        name, newest = attempt.name, attempt.newest
        assert newest is not None
        state = "has finished" if attempt.is_finished else f"was cut short at {newest.where}"
        values = self._variables.values(change.variable for change in changes if change.kind == "data")
        remade = [each for each, value in values.items() if not is_atom(value) and not self._is_as_ever(attempt, each)]
        hint = f" If {remade[0]} is drawn at random, declare it with %gpu --keep, or set a seed." if remade else ""
        entries = filter(None, map(self._variables.entry_of, values))
        if kept := [entry.name for entry in entries if entry.kept and attempt.began_with(entry)]:
            hint += f" If a cell above changes {kept[0]} each time, make that a part of its declaration."
        return Error(
            f"The run {name} {state}, and {signatures.describe(changes)} since.{hint} Run one of these once, and then "
            "this again:\n"
            f"    %gpu free {name}  # Discard the run, and start over from what it began with.\n"
            f"    %gpu restore {name}  # Take the run as it is."
        )

    def _is_as_ever(self, attempt: Attempt, name: str) -> bool:
        entry = self._variables.entry_of(name)
        return bool(entry and entry.kept) or self._changes.is_same_object(attempt, name)

    def _pair(self, attempt: Attempt, cell: Cell, inputs: CellInputs) -> list[object]:
        """Have the present variables stand for those that the run began with. The result must be held meanwhile."""
        start, saved, (copy,) = attempt.start, attempt.saved("start"), attempt.copies("start")
        values = self._variables.values(saved.keys() & start.fingerprints.keys())
        now = self._variables.fingerprints(values) if start.is_accepted else start.fingerprints
        changed, newest = attempt.changed(), attempt.newest
        assert newest is not None
        self._variables.originals.remember(attempt.name, values)
        held = [
            take_place_of(saved[name], value, is_equal=now[name] == start.fingerprints[name])
            for name, value in values.items()
            if name not in newest.no_inputs and (name in changed or now[name] == start.fingerprints[name])
        ]
        is_entry = {name: self._variables.entry_of(name) is not None for name in values}
        # What the cell does not read may differ, and starting over must not bring its earlier value back.
        unread = {name: start.fingerprints[name] for name in newest.no_inputs if name in start.fingerprints}
        is_as_found = not start.is_accepted and self._variables.fingerprints(unread) == unread
        if not is_as_found or any(is_entry[name] == (name in copy.variables) for name in values):
            self._begin_anew(attempt, cell, inputs)
        return held

    def _begin_anew(self, attempt: Attempt, cell: Cell, inputs: CellInputs) -> None:
        """Take the variables as they are now for those that the run began with."""
        start, newest = attempt.start, attempt.newest
        assert newest is not None
        missing = attempt.changed() - self._variables.values(start.fingerprints).keys() - set(newest.no_inputs)
        self._variables.put_back(attempt.label("start"), missing)
        signature = inputs.as_it_is_now(Signature.from_json(start.signature or newest.signature), takes_seeds=True)
        start.signature, start.left, start.is_accepted = signature.as_json(), None, False
        self._save_start(
            attempt, {*Selection(attempt.name, cell, self._variables, inputs).found, *start.fingerprints}, start
        )

    def _save_start(self, attempt: Attempt, names: Iterable[str], start: Start) -> None:
        values = self._variables.values(sorted(names))
        self._variables.originals.remember(attempt.name, values)
        start.fingerprints, start.applied = self._variables.fingerprints(values), list(values)
        with contextlib.closing(self._checkpoints.saver()) as saver:
            try:
                saver.save(
                    attempt.label("start"), *self._variables.choose(values), notes=as_notes(start), gradients=True
                )
            except MemoryError as error:
                raise no_room(attempt.name, error) from None

    def _start(self, name: str, cell: Cell, inputs: CellInputs, console: Console, reason: str) -> object:
        selection, earlier = (
            Selection(name, cell, self._variables, inputs),
            all_attempts(self._checkpoints).get(name, []),
        )
        aside = next((each for each in earlier if each.is_finished), None)
        for each in (each for each in earlier if each is not aside):
            each.drop()
        self._save_start(attempt := Attempt(self._checkpoints, name), selection.found, Start({}, []))
        if reason:
            console.tell(f"{name} starts over, as {reason}.{' The finished run is set aside.' if aside else ''}")
        return self._run(attempt, cell, inputs, console, selection, None, None)

    def _go_on(
        self, attempt: Attempt, cell: Cell, inputs: CellInputs, console: Console, way: WayBack | None, held: object
    ) -> object:
        start, newest, selection = attempt.start, attempt.newest, Selection(attempt.name, cell, self._variables, inputs)
        assert newest is not None
        console.show(attempt.last.output if attempt.last else [])
        console.tell(f"{attempt.name} goes on from {newest.where}, saved {_age_of(attempt)} ago.")
        signature = Signature.from_json(start.signature or newest.signature)
        return self._run(attempt, cell, inputs, console, selection, way, signature)

    def _run(
        self,
        attempt: Attempt,
        cell: Cell,
        inputs: CellInputs,
        console: Console,
        selection: Selection,
        way: WayBack | None,
        signature: Signature | None,
    ) -> object:
        applied = list(attempt.start.fingerprints)
        attempt.update(applied=applied, left=None, order=time.time(), is_accepted=False, process=os.getpid())
        self._handed_back = {name: run for name, run in self._handed_back.items() if name not in selection.found}
        budget, backend, drawn = self._settings.checkpoint_budget, self._backend(), seedings.moment()

        def note_applied(signature: Signature) -> None:
            with contextlib.suppress(Unstorable):  # It is then treated as after a crash.
                self._changes.note_applied(attempt, inputs, signature, attempt.start.order, drawn)

        # The watch notes the cell's own seedings as it ends, so what the run has left is noted after that.
        with contextlib.ExitStack() as afterwards, inputs.watching(signature) as watch:
            saves = Saves(attempt, cell, self._variables, selection, watch, self._checkpoints, backend, budget, console)
            try:
                if way is not None:
                    way.put_back()
                self._running = attempt, Execution(attempt, cell, self._variables, saves, way)
                return self._running[1].run()
            finally:
                self._running = None
                saves.close()
                if self._checkpoints.can_wait():
                    attempt.update(process=None)
                    afterwards.callback(note_applied, watch.signature())

    def _show_again(self, attempt: Attempt, last: Save, way: WayBack, inputs: CellInputs, console: Console) -> None:
        self._apply(attempt, way, inputs, None)
        console.show(last.output)
        changed = sorted(name for name in attempt.changed() if "." not in name)
        console.tell(
            f"{attempt.name} finished {_age_of(attempt)} ago. Put back: {format_list(changed, 8) or 'nothing'}."
        )
        for problem in last.left_out:
            console.tell(f"this has not come back with the run: {problem}")

    def _apply(self, attempt: Attempt, way: WayBack, inputs: CellInputs, names: Iterable[str] | None) -> None:
        """Put the last save back, without going into the cell."""
        newest = attempt.newest
        assert newest is not None
        drawn = seedings.moment()
        with self._changes.applying(attempt, names):
            way.put_back(names)
            if attempt.is_finished and names is None:
                way.arrive()
            signature = Signature.from_json(attempt.start.signature or newest.signature)
            self._changes.note_applied(attempt, inputs, signature, time.time(), drawn)
        self._handed_back = {name: run for name, run in self._handed_back.items() if name not in attempt.start.applied}

    def _put_back(self, attempt: Attempt, names: Iterable[str] | None) -> None:
        if (last := attempt.last) is not None:
            cell = Cell(last.source)
            self._apply(attempt, WayBack(attempt, last, cell, self._variables, False), self._inputs_of(cell), names)

    def follow_trainer(self, trainer: object) -> str | None:
        if not is_trainer(trainer):
            raise Error(f"gpuws.resume takes a Trainer of transformers or Lightning, not a {type(trainer).__name__}.")
        if self._running is None:
            raise Error("gpuws.resume works only within a run. Make %%gpu resume NAME the first line of this cell.")
        attempt, execution = self._running
        known = self._trained_in.setdefault(trainer, {})
        path = execution.follow_trainer(
            trainer, was_used=known.get(attempt.name, attempt.label("")) != attempt.label("")
        )
        known[attempt.name] = attempt.label("")
        return path

    # What other commands do to runs.

    def note_cell(self, source: str) -> None:
        """Call after each cell that has run to its end, with its text as plain Python."""
        self._changes.note_bound(flow_of(ast.parse(source).body, loops_run=False).bound)

    def hand_back(self, names: Iterable[str]) -> dict[str, str]:
        """Call before these entries are declared. Returns a note for the status of each that a run had changed."""
        names = list(names)
        for name in names if self._running is None else ():
            attempts = self._in_order()
            handed, said = self._changes.hand_back(attempts, name)
            self._changes.note_declared(attempts, name)
            self._handed_back |= handed
            self._say(said)
        return {name: f"as before the run {run}" for name in names if (run := self._handed_back.pop(name, None))}

    def free(self, name: str) -> str:
        """Returns what there is to say."""
        attempts = all_attempts(self._checkpoints)[name]
        if self._running is not None:
            raise Error(f"The run {name} cannot be freed from within a resume cell.")
        current, aside = attempts[0], next((each for each in attempts[1:] if _is_finished(each)), None)
        with contextlib.suppress(_UNREADABLE):
            self._undo_later_stages(current)
            self._say(self._changes.undo(current, self._changes.holders(current)))
            for waiting in current.start.applied:
                self._say(self._changes.hand_back([current], waiting)[1])
        is_last = aside is None or _is_finished(current)
        for attempt in attempts if is_last else [current]:
            attempt.drop()
        self._variables.originals.forget(name)
        return f"freed the run {name}" + ("" if is_last else ". Its last finished one is still set aside")

    def undo_all(self) -> None:
        """Call before all entries and checkpoints are freed. Ordinary variables go back to how the runs found them."""
        if self._running is not None:
            raise Error("Runs cannot be freed from within a resume cell.")
        for attempt in reversed(self._in_order()):
            with contextlib.suppress(_UNREADABLE):
                if (holders := self._changes.holders(attempt)).as_left and not holders.altered:
                    self._changes.undo(attempt, holders)
            self._variables.originals.forget(attempt.name)

    def accept(self, name: str) -> str:
        """Put a run's changes back, and have the next execution of its cell take it as it is."""
        attempt = all_attempts(self._checkpoints)[name][0]
        if (newest := attempt.newest) is None:
            raise Error(f"The run {name} has no save past its start. Run its cell, which starts it over.")
        self._undo_later_stages(attempt)
        self._say(self._changes.undo(attempt, self._changes.holders(attempt)))
        attempt.update(is_accepted=True)
        cell = Cell(newest.source)
        held = self._pair(attempt, cell, self._inputs_of(cell))
        self._put_back(attempt, None)
        del held
        attempt.update(is_accepted=True)
        return f"accepted the run {name} as it is, and put back its changes up to {newest.where}"

    def before_restoring(self, names: Sequence[str]) -> None:
        """What a crash has left of a run's changes is of no one moment. Its last save takes its place."""
        for attempt in (each for each in self._in_order() if each.start.left is None):
            for name in set(attempt.start.applied).intersection(names or attempt.start.applied):
                self._changes.hand_back([attempt], name)

    def restore_changes(self, names: Sequence[str]) -> list[str]:
        """Put back the changes of the runs that changed these entries, or of all. Returns what there is to say."""
        said, put_back = [], set[str]()
        for attempt in self._in_order():
            start, changed = attempt.start, attempt.changed()
            if names and changed.isdisjoint(names):
                continue
            now, left = self._variables.fingerprints(changed & start.fingerprints.keys()), start.left
            as_left = {name for name in now if left and now[name] == left.fingerprints.get(name)}
            as_found = {name for name in now if now[name] == start.fingerprints[name]} - as_left
            absent = changed - self._variables.values(changed).keys()
            saved = attempt.saved("last")
            others = [saved[name] for name in now.keys() - as_left - as_found if name in saved]
            barred = {each.name for each in with_sharers_among(others, saved.values())}
            if wanted := ((as_found | absent | (put_back & changed - now.keys())) & saved.keys()) - barred:
                begun = attempt.saved("start")
                self._variables.originals.remember(attempt.name, self._variables.values(as_found))
                held = [take_place_of(begun[name], self._variables.get(name), is_equal=True) for name in as_found]
                self._put_back(attempt, wanted | as_left - barred)
                del held
                put_back |= wanted
                said.append(f"put back from the run {attempt.name}: {format_list(sorted(wanted), 8)}")
        return said


_UNREADABLE = Error


def _is_finished(attempt: Attempt) -> bool:
    with contextlib.suppress(Error):  # It cannot be read, and is only going to be freed.
        return attempt.is_finished
    return False


def _age_of(attempt: Attempt) -> str:
    return format_age(time.time() - max(copy.moment for copy in [*attempt.copies("last"), *attempt.copies("trainer")]))


class _Lazily:
    """What has changed since a run left things. It is found out only if it is needed."""

    def __init__(self, attempt: Attempt, inputs: CellInputs) -> None:
        self._left, self._inputs = attempt.start.left, inputs
        self._labels: set[str] | None = None

    def read(self) -> set[str]:
        if self._labels is None:
            changes = self._inputs.changes(Signature.from_json(self._left.signature)) if self._left else []
            self._labels = {change.label for change in changes}
        return self._labels

    def excuses(self, change: Change) -> bool:
        return self._left is not None and change.label not in self.read()
