"""Taking the saves of one execution of a resume cell."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from .._declarations.cell_inputs import CellWatch
from .._errors import Error, out_of_memory
from .._memory.backend import Backend
from .._saved.checkpoints import Checkpoints
from .._units import format_list
from .._values.generators import global_state
from .._values.skeleton import Unstorable
from . import obstacles, outputs
from .attempts import Attempt, Save, as_notes
from .cell import Cell
from .pace import Pace
from .selection import Place, Selected, Selection
from .variables import Chosen, Variables, is_code

TRAINER = "(trainer)"

_END = "its end"
_COPIES_OF_WHAT_CHANGES = 2  # The last save stays whole while the next is written.


class Console(Protocol):
    """Where the cell's output goes."""

    def records(self) -> list[dict[str, Any]]:
        """What the cell has shown so far, as plain data."""

    def show(self, records: list[dict[str, Any]]) -> None: ...

    def recording(self) -> contextlib.AbstractContextManager[None]: ...

    def finish(self, value: object) -> None:
        """The cell has ended, with this as the value of its last expression."""

    def tell(self, text: str) -> None:
        """A status line, which is no part of the cell's own output."""


class Saves:
    """`last` is the save that the execution goes on from. The variables that it has not changed are `as_found`."""

    def __init__(
        self,
        attempt: Attempt,
        cell: Cell,
        variables: Variables,
        selection: Selection,
        watch: CellWatch,
        checkpoints: Checkpoints,
        backend: Backend,
        budget: float,
        console: Console,
    ) -> None:
        self.budget, self.selection, self.console = budget, selection, console
        self._attempt, self._cell, self._variables, self._watch = attempt, cell, variables, watch
        self._checkpoints, self._backend, self._saver = checkpoints, backend, checkpoints.saver()
        self._earlier = attempt.last or Save(cell.source, "", {})
        self._needed_headers, self._outputs = self._earlier.headers, attempt.outputs
        selection.earlier = attempt.changed()
        unchanged = variables.values(set(selection.found) - selection.earlier)
        survey = checkpoints.survey(*variables.choose(unchanged))
        self._baseline, self._random_state = survey.digests, global_state.capture()
        self._started = time.monotonic()
        self._pace = Pace(backend, budget, survey.nbytes, self._started)
        self._next_survey = 0.0

    @property
    def due(self) -> float:
        return self._pace.due

    def close(self) -> None:
        self._saver.close()

    def can_save(self) -> bool:
        """False within a graph capture."""
        return self._checkpoints.can_wait()

    def check(self, place: Place, is_thorough: bool) -> None:
        """Raise now what a save would raise later. A thorough check reads all the variables."""
        values = self._checked(place).values
        try:
            if is_thorough and (now := time.monotonic()) >= self._next_survey and self.can_save():
                survey = self._checkpoints.survey(*self._variables.choose(values))
                changed = [e for e in survey.entries if survey.digests[e.name] != self._baseline.get(e.name)]
                spans = {member.span for entry in changed for member in entry.members}
                self._require_room(sum(span.nbytes for span in spans))
                self._next_survey = now + 2 * (time.monotonic() - now)  # Many short loops are not worth one each.
            else:
                self._variables.require_storable(self.selection.rebound().intersection(values))
        except Unstorable as error:
            raise self.selection.refusal(error) from None

    def _require_room(self, nbytes: int) -> None:
        try:
            self._checkpoints.require_room(0 if self._attempt.copies("last") else _COPIES_OF_WHAT_CHANGES * nbytes)
        except MemoryError as error:
            raise _no_room(self._attempt.name, error) from None

    def _checked(self, place: Place) -> Selected:
        selected = self.selection.select(place)
        obstacles.refuse_cudnn_dropout(selected.values)
        for error in self.selection.changed_but_unsaved():
            raise self.selection.refusal(error)
        for name in self.selection.with_other_hooks(selected.values):
            raise Error(
                f"The cell has added or removed a hook of {name}, and a resumed run would not do that again. Register "
                "it in a cell above and remove it in one below, or do both within one iteration."
            )
        for name in self.selection.compiled_in_place(selected.values):
            raise Error(
                f"The cell has called compile() on {name}, and a resumed run would not do that again. Call it in a "
                f"cell above, or write {name} = torch.compile({name})."
            )
        return selected

    def attempt(self, save: Callable[[], object]) -> None:
        self._pace.attempt(lambda: self._saver.can_save() and save())

    def _record(self, where: str, **fields: Any) -> Save:
        no_inputs = self.selection.no_inputs(is_first=not self._earlier.where, is_finished=where == _END)
        with self._watch.observation.written_files() as written:
            self._outputs = outputs.stamps(self._outputs, written | self.selection.mapped_files)
        return Save(
            self._cell.source,
            where,
            self._watch.signature().as_json(),
            no_inputs=sorted(no_inputs.union(self._earlier.no_inputs)),
            outputs=self._outputs,
            output=self.console.records(),
            **fields,
        )

    def _moved_generators(self) -> dict[str, Any]:
        """A seeding counts, although it may leave a generator where it was."""
        used = self._watch.observation.seeded_generators().union(self._earlier.random_state)
        now = global_state.capture()
        return {key: at for key, at in now.items() if at != self._random_state.get(key) or key in used}

    def _write(self, part: str, values: dict[str, Any], record: Save | None, wait: bool) -> bool:
        notes, label = {} if record is None else as_notes(record), self._attempt.label(part)
        try:
            chosen = self._variables.choose(values)
            return self._saver.save(label, *chosen, notes=notes, gradients=True, wait=wait) is not None
        except MemoryError as error:
            raise _no_room(self._attempt.name, error) from None

    def _write_last(self, values: dict[str, Any], wait: bool, where: str, **fields: Any) -> bool:
        known = {*self.selection.found, *self._cell.deletes}
        gone = known - self._variables.values(known).keys()
        # A setting may have had its new value already, from an earlier execution of the cell.
        bound = (self.selection.rebound() | self.selection.parts.settings) & values.keys()
        changed = self.selection.earlier | bound | gone
        new_parts = sorted(self.selection.parts.added(values).union(self._earlier.new_parts))
        record = self._record(where, changed=sorted(changed), baseline=self._baseline, new_parts=new_parts, **fields)
        if is_saved := self._write("last", values, record, wait):
            self._needed_headers = record.headers
            self._attempt.drop("trainer")
            if self._attempt.start.signature is not None:
                self._attempt.update(signature=None, outputs=None)
        return is_saved

    def save(self, place: Place, where: str, extras: dict[str, Any], headers: list[str], wait: bool) -> bool:
        values, remade, marks = self._checked(place)
        moved = self._moved_generators()
        if lost := global_state.unreachable(moved):
            raise Error(
                f"The state of {format_list(lost)} cannot be saved, as it has drawn too often since it was seeded, so "
                "a resumed run would draw other numbers. Seed it in each iteration, as by cupy.random.seed(step), or "
                "draw from a variable that holds cupy.random.default_rng(seed)."
            )
        fields = {"loop": place.loop, "remade": remade, "marks": marks, "random_state": moved, "headers": headers}
        try:
            return self._write_last(values | extras, wait, where, **fields)
        except Unstorable as error:
            raise self.selection.refusal(error) from None

    def finish(self, extras: dict[str, Any]) -> list[str]:
        """The work is done by now, so what cannot be saved is left out. Returns the reasons for that."""
        values, remade, marks = self.selection.select(Place())
        left_out = [str(error) for error in self.selection.changed_but_unsaved()]
        left_out += [f"the change to the hooks of {name}" for name in self.selection.with_other_hooks(values)]
        fields = {"remade": remade, "marks": marks, "random_state": self._moved_generators(), "left_out": left_out}
        while True:
            try:
                self._write_last(values | extras, True, _END, **fields)
                self.drop_headers(in_use=[])
                return left_out
            except Unstorable as error:
                del values[max((name for name in values if error.path.startswith(name)), key=len)]
                left_out.append(str(error))

    def drop_headers(self, in_use: Iterable[str]) -> None:
        self._attempt.drop("header", but=(*self._needed_headers, *in_use))

    def save_header(self, names: Iterable[str]) -> str | None:
        """Save those of the variables that are data, and return the label."""
        values = self.selection.select(Place()).values
        if not (values := {name: values[name] for name in names if name in values and not is_code(values[name])}):
            return None
        try:
            self._write(part := f"header {os.urandom(4).hex()}", values, None, wait=True)
        except Unstorable as error:
            raise self.selection.refusal(error) from None
        return self._attempt.label(part)

    def save_trainer(self, number: int, step: int, state: Callable[[], object]) -> bool:
        record = self._record(f"step {step:,} of the trainer")
        return self._write(f"trainer {number}", {TRAINER: state()}, record, wait=False)


def save_once(
    checkpoints: Checkpoints, attempt: Attempt, part: str, chosen: Chosen, notes: Mapping[str, Any] = {}
) -> None:
    """For a part that is not written over as the run goes on."""
    with contextlib.closing(checkpoints.saver()) as saver:
        try:
            saver.save(attempt.label(part), *chosen, notes=notes, gradients=True)
        except MemoryError as error:
            raise _no_room(attempt.name, error) from None


def _no_room(name: str, error: MemoryError) -> Error:
    return out_of_memory(
        f"The run {name} cannot be saved, as it would not fit in RAM. Free other runs, have the cell read large data "
        f"from a file, or take the line %%gpu resume out. {error}"
    )
