"""Which variables hold a run's changes, taking those changes out of them, and putting them back."""

import math
import os
import time
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import msgspec

from .._declarations.cell_inputs import CellInputs
from .._declarations.inputs.signatures import Change
from .._entries.signature import Signature
from .._entries.store import Store
from .._process import once
from .._saved.checkpoints import Checkpoints
from .._values.generators import seedings
from .._values.header import header_of
from .._values.object_ids import is_built_in, known_id
from . import attributes, process_settings
from .attempts import Attempt, Left, in_order
from .cell import Cell
from .handing_back import HandingBack
from .variables import Variables, take_place_of
from .way_back import WayBack


class Holders(NamedTuple):
    as_left: list[str]
    altered: list[str]  # They are the objects that the run changed, and something else has changed them since.


class SinceLeft:
    """What has changed since a run left things. It is found out only if it is needed."""

    def __init__(self, attempt: Attempt, inputs: CellInputs) -> None:
        self._left, self._inputs = attempt.start.left, inputs
        self._labels: set[str] | None = None

    def read(self) -> set[str]:
        if self._labels is None:
            changes = self._inputs.changes(Signature.from_json(self._left.signature)) if self._left else []
            self._labels = {change.label for change in changes}.union(self._left.not_its_own if self._left else ())
        return self._labels

    def excuses(self, change: Change) -> bool:
        """Whether the run itself has made this change."""
        return self._left is not None and change.label not in self.read()


class Changes:
    def __init__(self, store: Store, checkpoints: Checkpoints, variables: Variables, handing_back: HandingBack) -> None:
        self.handed_back: dict[str, str] = {}  # By entry, the run whose changes it has lost.
        self._handing_back = handing_back
        self._store = store
        self._checkpoints = checkpoints
        self._variables = variables
        self._bound_at: dict[str, float] = once("times of binding", dict)

    def note_bound(self, names: Iterable[str]) -> None:
        """A plain cell has given these their values, even if one is by chance what a run had left there."""
        self._bound_at |= dict.fromkeys(names, time.time())

    def was_bound(self, name: str, since: float, until: float = math.inf) -> bool:
        """Whether a plain cell last bound it, or what it is a part of, between these times."""
        whole = "" if process_settings.is_setting(name) else attributes.variable_of(name)
        return since < max(self._bound_at.get(name, 0), self._bound_at.get(whole, 0)) < until

    def note_declared(self, attempts: list[Attempt], name: str) -> None:
        """An ordinary variable that a run had changed is about to be bound to an entry."""
        for attempt in (each for each in attempts if name in each.start.applied):
            attempt.update(applied=[other for other in attempt.start.applied if other != name])

    def note_executing(self, attempt: Attempt) -> None:
        """The cell is about to run, and may change whatever it has found."""
        applied = list(attempt.start.fingerprints)
        attempt.update(
            applied=applied,
            evaluations=[entry.origin.evaluation for entry in map(self._variables.entry_of, applied) if entry],
            left=None,
            order=time.time(),
            is_accepted=False,
            ended=None,
            process=os.getpid(),
        )
        self._handing_back.save_hidden(attempt)

    def note_applied(
        self,
        attempt: Attempt,
        inputs: CellInputs,
        signature: Signature,
        order: float,
        random_state: dict[str, Any],
        added: Iterable[str] = (),
    ) -> None:
        """The variables are as the run leaves them. `random_state` is as it found that, this time.

        It may have `added` attributes and settings since its last save.
        """
        found, may_be_applied = attempt.start.fingerprints, attempt.start.applied
        now = self._variables.fingerprints(found)
        rebound = self._variables.originals.settle(attempt.name, self._variables.values(found))
        applied = [name for name in may_be_applied if now.get(name) != found[name] or name in rebound]
        digests, left_signature = self._handing_back.digests(attempt, applied), inputs.as_it_is_now(signature).as_json()
        new_parts = self._variables.fingerprints([*added, *(last.new_parts if (last := attempt.last) else ())])
        left = Left(now, digests, rebound, left_signature, seedings.moment(), random_state, new_parts=new_parts)
        attempt.update(left=left, applied=applied, order=order)

    def apply(self, attempt: Attempt, way: WayBack, inputs: CellInputs, names: Iterable[str] | None) -> None:
        """Put these variables of the last save back, or all, without going into the cell."""
        start, drawn = attempt.start, seedings.moment()
        holders = Holders(list(start.fingerprints), []) if names is None else self.holders(attempt)
        waiting = self._handing_back.waiting(attempt).intersection(start.applied)
        applied = {*(names or ()), *holders.as_left, *holders.altered, *waiting}
        attempt.update(applied=[name for name in start.fingerprints if name in applied], left=None)
        self._handing_back.save_hidden(attempt)
        way.put_back(names)
        if attempt.is_finished and names is None:
            way.arrive()
        self.note_applied(attempt, inputs, attempt.signature, time.time(), drawn)
        if holders.altered and start.left and (left := attempt.start.left):
            # What the other variables hold must not pass for the run's doing.
            for now, earlier in (left.fingerprints, start.left.fingerprints), (left.digests, start.left.digests):
                now |= {name: earlier[name] for name in holders.altered if name in earlier}
            attempt.update(left=left)
        self.forget_handing_back(attempt.start.applied)

    def put_back(self, attempt: Attempt, names: Iterable[str] | None) -> None:
        """Like `apply`, where the run's inputs may have changed. Those changes must still count afterwards."""
        if (last := attempt.last) is None:
            return
        cell = Cell(last.source)
        inputs = self._variables.inputs_of_cell(cell)
        before, after = SinceLeft(attempt, inputs), SinceLeft(attempt, inputs)
        changes = inputs.changes(attempt.signature)
        anew = [change for change in changes if self.was_bound(change.variable, attempt.start.order)]
        unexplained = [change for change in changes if not before.excuses(change)]
        self.apply(attempt, WayBack(attempt, last, cell, self._variables, False), inputs, names)
        if left := attempt.start.left:
            others = [*anew, *(change for change in unexplained if not after.excuses(change))]
            attempt.update(left=msgspec.structs.replace(left, not_its_own=sorted({each.label for each in others})))

    def forget_handing_back(self, names: Container[str]) -> None:
        self.handed_back = {name: run for name, run in self.handed_back.items() if name not in names}

    def holders(self, attempt: Attempt) -> Holders:
        start, holders = attempt.start, Holders([], [])
        now = self._variables.fingerprints(start.applied)
        as_found = self.as_found(attempt, now)
        for name in (name for name in start.applied if name not in as_found and not self.is_replaced(attempt, name)):
            if start.left is None:
                holders.as_left.extend([name] if self.is_same_object(attempt, name) else [])
            elif now.get(name) == start.left.fingerprints.get(name):  # Both are None for one that the run deleted.
                holders.as_left.append(name)
            elif self.is_same_object(attempt, name):
                holders.altered.append(name)
        return holders

    def as_found(self, attempt: Attempt, fingerprints: dict[str, str]) -> set[str]:
        """The equal copy that the run has made of a value, as by `w = w + 0`, is not what it found."""
        start = attempt.start
        equal = {name for name in fingerprints if fingerprints[name] == start.fingerprints[name]}
        return equal - {name for name in equal & start.rebound if not self.is_same_object(attempt, name)}

    def is_replaced(self, attempt: Attempt, name: str) -> bool:
        """Whether a plain cell has given the variable another object since the run last made its changes."""
        return self.was_bound(name, attempt.start.order) and not self.is_same_object(attempt, name)

    def is_same_object(self, attempt: Attempt, name: str) -> bool:
        """Whether the variable still holds the object that the run began with, whatever has become of that."""
        if (saved := attempt.saved("start").get(name)) is None:
            return False
        if entry := self._variables.entry_of(name):
            return attempt.began_with(entry)
        root = header_of(saved.recording.skeleton).root_node
        return root is not None and root == known_id(self._variables.get(name))

    def undo_later_stages(self, attempt: Attempt) -> None:
        """Those that have gone on from its changes."""
        start, entries = attempt.start, self._handing_back.entries
        for later in reversed(in_order(self._checkpoints)):
            if (order := later.start.order) <= start.order:
                continue
            shared = set(later.start.applied).intersection(start.applied)
            shared -= set(newest.no_inputs if (newest := later.newest) else ())  # Both may bind `loss`, say.
            is_bound_anew = all(self.was_bound(name, start.order, order) for name in shared)
            if not is_bound_anew or entries(later).keys() & entries(attempt):
                self.undo(later, self.holders(later))

    def undo(self, attempt: Attempt, holders: Holders) -> None:
        """Put them back as the run found them."""
        start, saved, names = attempt.start, attempt.saved("start"), [*holders.as_left, *holders.altered]
        self._set_aside(holders.altered)
        self._handing_back.undo_unbound(attempt, names, holders.altered)
        rebound = start.rebound
        lists = self._variables.values(name for name in holders.as_left if name not in rebound)
        held = [
            take_place_of(saved[name], value, is_equal=False) for name, value in lists.items() if is_built_in(value)
        ]
        self._variables.bind(self._variables.originals.of(attempt.name, rebound.intersection(names)))
        self._variables.put_back(attempt.label("start"), names)
        del held
        if start.left is not None:
            self._take_away_new_parts(start.left)
            seedings.go_back(start.left.earlier_random_state, since=start.left.random_state)
        if not (waiting := self._handing_back.waiting(attempt)).issuperset(start.applied):
            attempt.update(applied=[name for name in start.applied if name in waiting])

    def _take_away_new_parts(self, left: Left) -> None:
        """Unlike a new variable, a new attribute would count as an edit to its class."""
        now = self._variables.fingerprints(left.new_parts)
        own = (name for name in now if now[name] == left.new_parts[name])
        self._variables.unbind(name for name in own if not self.was_bound(name, left.moment))

    def _set_aside(self, names: list[str]) -> None:
        if not names:
            return
        values = {name: value for name, value in self._variables.values(names).items() if "." not in name}
        entries = [entry for name in names if name not in values and (entry := self._store.entry(name))]
        chosen = self._variables.choose(values)
        self._handing_back.set_aside(names, [*entries, *chosen.entries], chosen.values)
