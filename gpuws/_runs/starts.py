"""The save at a run's start, and matching the present variables with it."""

from collections.abc import Iterable

from .._declarations.cell_inputs import CellInputs
from .._saved.checkpoints import Checkpoints
from . import outputs
from .attempts import Attempt, Start, as_notes
from .cell import Cell
from .saves import save_once
from .selection import Selection
from .variables import Variables, take_place_of


class Starts:
    def __init__(self, checkpoints: Checkpoints, variables: Variables) -> None:
        self._checkpoints = checkpoints
        self._variables = variables

    def save(self, attempt: Attempt, names: Iterable[str], start: Start) -> None:
        values = self._variables.values(sorted(names))
        self._variables.originals.remember(attempt.name, values)
        start.fingerprints, start.applied = self._variables.fingerprints(values), list(values)
        save_once(self._checkpoints, attempt, "start", self._variables.choose(values), as_notes(start))

    def pair(self, attempt: Attempt, cell: Cell, inputs: CellInputs) -> list[object]:
        """Have the present variables stand for those that the run began with. The result must be held meanwhile."""
        start, saved, ordinary = attempt.start, attempt.saved("start"), attempt.ordinary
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
        if not is_as_found or any(is_entry[name] == (name in ordinary) for name in values):
            self._begin_anew(attempt, cell, inputs)
        return held

    def _begin_anew(self, attempt: Attempt, cell: Cell, inputs: CellInputs) -> None:
        """Take the variables as they are now for those that the run began with."""
        start, newest = attempt.start, attempt.newest
        assert newest is not None
        missing = attempt.changed() - self._variables.values(start.fingerprints).keys() - set(newest.no_inputs)
        self._variables.put_back(attempt.label("start"), missing)
        signature = inputs.as_it_is_now(attempt.signature, takes_seeds=True)
        start.outputs = outputs.stamps(attempt.outputs)
        start.signature, start.left, start.is_accepted = signature.as_json(), None, False
        self.save(attempt, {*Selection(attempt.name, cell, self._variables, inputs).found, *start.fingerprints}, start)
