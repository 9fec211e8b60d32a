"""Executing a resume cell: from its start, from its last save, or not at all."""

import contextlib
import time
import weakref
from typing import Any

from .._declarations.cell_inputs import CellInputs
from .._entries.settings import WorkspaceSettings
from .._entries.signature import Signature
from .._entries.store import Store
from .._errors import Error
from .._memory.selection import LazyBackend
from .._saved.checkpoints import Checkpoints
from .._units import format_age, format_list
from .._values.adapters.modules import is_trainer
from .._values.generators import seedings
from .._values.skeleton import Unstorable
from . import obstacles
from .attempts import Attempt, Save, Start, all_attempts
from .cell import Cell
from .changes import Changes
from .choice import Chooser
from .execution import Execution
from .saves import Console, Saves
from .selection import Selection
from .starts import Starts
from .variables import Variables
from .way_back import WayBack


class Runner:
    def __init__(
        self,
        settings: WorkspaceSettings,
        store: Store,
        backend: LazyBackend,
        checkpoints: Checkpoints,
        variables: Variables,
        changes: Changes,
        starts: Starts,
    ) -> None:
        self.running: tuple[Attempt, Execution] | None = None
        self._settings = settings
        self._store = store
        self._backend = backend
        self._checkpoints = checkpoints
        self._variables = variables
        self._changes = changes
        self._starts = starts
        self._chooser = Chooser(checkpoints, variables, changes)
        self._trained_in: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()

    def execute(self, name: str, cell: Cell, console: Console, fresh: bool) -> object:
        """Returns the value of its last expression, if that was evaluated."""
        if self.running is not None:
            raise Error("A resume cell cannot run within another. Give each stage a cell of its own.")
        if self._store.entry(name):
            raise Error(f"{name} is an entry, so %gpu free {name} could mean either. Give the run another name.")
        self._backend().require_no_fatal_error()
        cell.refuse_overwriting()
        inputs = self._variables.inputs_of_cell(cell)
        attempt, reason = self._chooser.choose(name, inputs, fresh)
        if attempt is None:
            obstacles.refuse_missing_names(cell, self._variables.namespace)
            return self._start(name, cell, inputs, console, reason)
        is_accepted = attempt.start.is_accepted
        held = self._starts.pair(attempt, cell, inputs)
        last = attempt.last
        way = WayBack(attempt, last, cell, self._variables, is_accepted) if last else None
        if last and way and last.loop is None:
            self._show_again(attempt, last, way, inputs, console)
            return None
        obstacles.refuse_missing_names(cell, {**dict.fromkeys(attempt.changed()), **self._variables.namespace})
        return self._go_on(attempt, cell, inputs, console, way, held)

    def _start(self, name: str, cell: Cell, inputs: CellInputs, console: Console, reason: str) -> object:
        selection, earlier = (
            Selection(name, cell, self._variables, inputs),
            all_attempts(self._checkpoints).get(name, []),
        )
        aside = next((each for each in earlier if each.is_finished), None)
        for each in (each for each in earlier if each is not aside):
            each.drop()
        self._starts.save(attempt := Attempt(self._checkpoints, name), selection.found, Start({}, []))
        if reason:
            console.tell(f"{name} starts over, as {reason}.{' The finished run is set aside.' if aside else ''}")
        return self._run(attempt, cell, inputs, console, selection, None, None)

    def _go_on(
        self, attempt: Attempt, cell: Cell, inputs: CellInputs, console: Console, way: WayBack | None, held: object
    ) -> object:
        newest, selection = attempt.newest, Selection(attempt.name, cell, self._variables, inputs)
        assert newest is not None
        console.show(attempt.last.output if attempt.last else [])
        console.tell(f"{attempt.name} goes on from {newest.where}, saved {_age_of(attempt)} ago.")
        return self._run(attempt, cell, inputs, console, selection, way, attempt.signature)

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
        self._changes.note_executing(attempt)
        self._changes.forget_handing_back(selection.found)
        budget, backend, drawn = self._settings.checkpoint_budget, self._backend(), seedings.moment()

        def note_applied(signature: Signature) -> None:
            with contextlib.suppress(Unstorable):  # It is then treated as after a crash.
                added = selection.parts.added(selection.parts.to_save(()))
                self._changes.note_applied(attempt, inputs, signature, attempt.start.order, drawn, added)

        # The watch notes the cell's own seedings as it ends, so what the run has left is noted after that.
        with contextlib.ExitStack() as afterwards, inputs.watching(signature) as watch:
            saves = Saves(attempt, cell, self._variables, selection, watch, self._checkpoints, backend, budget, console)
            try:
                if way is not None:
                    way.put_back()
                self.running = attempt, Execution(attempt, cell, self._variables, saves, way)
                return self.running[1].run()
            finally:
                self.running = None
                saves.close()
                if self._checkpoints.can_wait():
                    attempt.update(process=None, ended=time.time())
                    afterwards.callback(note_applied, watch.signature())

    def _show_again(self, attempt: Attempt, last: Save, way: WayBack, inputs: CellInputs, console: Console) -> None:
        self._changes.apply(attempt, way, inputs, None)
        console.show(last.output)
        changed = sorted(name for name in attempt.changed() if "." not in name)
        console.tell(
            f"{attempt.name} finished {_age_of(attempt)} ago. Put back: {format_list(changed, 8) or 'nothing'}."
        )
        for problem in last.left_out:
            console.tell(f"this has not come back with the run: {problem}")

    def follow_trainer(self, trainer: object) -> str | None:
        if not is_trainer(trainer):
            raise Error(f"gpuws.resume takes a Trainer of transformers or Lightning, not a {type(trainer).__name__}.")
        if self.running is None:
            raise Error("gpuws.resume works only within a run. Make %%gpu resume NAME the first line of this cell.")
        attempt, execution = self.running
        known = self._trained_in.setdefault(trainer, {})
        path = execution.follow_trainer(
            trainer, was_used=known.get(attempt.name, attempt.label("")) != attempt.label("")
        )
        known[attempt.name] = attempt.label("")
        return path


def _age_of(attempt: Attempt) -> str:
    return format_age(time.time() - attempt.saved_at)
