"""Deciding whether a run goes on, is shown again, starts over or asks."""

import math
import os
import time
from typing import NamedTuple

from .._declarations.cell_inputs import CellInputs
from .._declarations.inputs import signatures
from .._declarations.inputs.signatures import Change
from .._errors import Error
from .._saved.checkpoints import Checkpoints
from . import outputs
from .attempts import Attempt, all_attempts
from .changes import Changes, SinceLeft
from .variables import Variables, is_atom


class Choice(NamedTuple):
    attempt: Attempt | None  # The one to go on with, or to show again.
    reason: str = ""  # Why the run starts over, if it had run before.


class Chooser:
    def __init__(self, checkpoints: Checkpoints, variables: Variables, changes: Changes) -> None:
        self._checkpoints = checkpoints
        self._variables = variables
        self._changes = changes

    def choose(self, name: str, inputs: CellInputs, fresh: bool) -> Choice:
        """Afterwards no variable holds the run's changes."""
        if not (attempts := all_attempts(self._checkpoints).get(name)):
            return Choice(None)
        current = attempts[0]
        self._changes.undo_later_stages(current)
        holders, since_left = self._changes.holders(current), SinceLeft(current, inputs)
        is_free = fresh or current.start.is_accepted or current.newest is None
        if holders.as_left or holders.altered:
            since_left.read()
        if holders.altered and not is_free:
            others = self._differences(current, inputs, since_left, {*holders.as_left, *holders.altered})
            if not (others and current.is_finished):
                raise self._question(current, [*(Change(each, "data", each) for each in holders.altered), *others])
        self._changes.undo(current, holders)
        if fresh:
            return Choice(None, "--fresh was given")
        if current.start.is_accepted and current.newest is not None:
            return Choice(current)
        differences = {}
        for attempt in (each for each in attempts if each.newest is not None):
            excuses = since_left if attempt is current else SinceLeft(attempt, inputs)
            found, files = self._differences(attempt, inputs, excuses, set()), self._changed_outputs(attempt)
            if not found and not files:
                return Choice(attempt)
            differences[attempt] = found + files
        for attempt in (each for each in differences if _needs_answer(each, differences[each], each is current)):
            if holders.as_left and current.newest is not None:
                self._variables.originals.remember(name, self._variables.values(holders.as_left))
                self._changes.put_back(current, holders.as_left)
            attempt.update(order=time.time())  # The answer is about this one.
            raise self._question(attempt, differences[attempt])
        return Choice(None, next(map(signatures.describe, differences.values()), ""))

    def _differences(
        self, attempt: Attempt, inputs: CellInputs, since_left: SinceLeft, excused: set[str]
    ) -> list[Change]:
        """Between now and how the run found things. What it changes counts whole, since it is put back whole."""
        start, newest = attempt.start, attempt.newest
        assert newest is not None
        excused = excused.union(newest.no_inputs)
        whole = self._variables.fingerprints(attempt.changed().intersection(start.fingerprints) - excused)
        found = [Change(name, "data", name) for name in whole if whole[name] != start.fingerprints[name]]
        for change in inputs.changes(attempt.signature, newest.no_inputs):
            is_known = change.variable in excused or (change.kind == "data" and change.variable in whole)
            # The run itself may have changed a file, a default, or a trainer.
            may_be_own = change.kind in ("data", "file", "default") and not is_known
            is_anew = self._changes.was_bound(change.variable, start.order)
            is_its_own = may_be_own and not is_anew and since_left.excuses(change)
            found += [] if change.kind == "unchecked" or is_known or is_its_own else [change]
        return found

    def _changed_outputs(self, attempt: Attempt) -> list[Change]:
        own_until = -math.inf if attempt.is_finished else attempt.start.ended or self._variables.session_start
        return [Change(os.path.basename(path), "output") for path in outputs.changed(attempt.outputs, own_until)]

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
        if any(change.kind == "output" for change in changes):
            hint += " The files that it wrote are not written again, so other cells should leave them as they are."
        return Error(
            f"The run {name} {state}, and {signatures.describe(changes)} since.{hint} Run one of these once, and then "
            "this again:\n"
            f"    %gpu free {name}  # Discard the run, and start over from what it began with.\n"
            f"    %gpu restore {name}  # Take the run as it is."
        )

    def _is_as_ever(self, attempt: Attempt, name: str) -> bool:
        entry = self._variables.entry_of(name)
        return bool(entry and entry.kept) or self._changes.is_same_object(attempt, name)


def _needs_answer(attempt: Attempt, changes: list[Change], is_current: bool) -> bool:
    """Nobody who has only tidied up a run's files expects it to start over."""
    return not attempt.is_finished or (is_current and changes[0].kind == "output")
