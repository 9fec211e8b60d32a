"""What `%gpu restore` does about runs. A run is put back whole or not at all, so the state is one that it had."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from .._entries.store import Store
from .._saved.checkpoints import Checkpoints
from .._saved.saved import with_sharers_among
from .._units import format_list
from .attempts import Attempt, in_order
from .cell import Cell
from .changes import Changes
from .handing_back import HandingBack
from .originals import is_original
from .variables import Variables, take_place_of
from .way_back import WayBack


class _Compared(NamedTuple):
    """The variables that a run has changed, by how they are now."""

    as_found: set[str]
    as_left: set[str]
    others: set[str]
    absent: set[str]
    unread: set[str]  # The cell only binds these, so there is nothing to compare them with.


class Restoring:
    def __init__(
        self, store: Store, checkpoints: Checkpoints, variables: Variables, changes: Changes, handing_back: HandingBack
    ) -> None:
        self._store = store
        self._checkpoints = checkpoints
        self._variables = variables
        self._changes = changes
        self._handing_back = handing_back

    def _involved(self, names: Sequence[str]) -> list[Attempt]:
        """The runs that changed these entries, or entries that those runs changed, and so on. With no names, all."""
        attempts = in_order(self._checkpoints)
        entries = {attempt: set(filter(self._store.entry, attempt.changed())) for attempt in attempts}
        reached = set(names)
        for _ in attempts:
            reached.update(*(each for each in entries.values() if each & reached))
        return [attempt for attempt in attempts if not names or entries[attempt] & reached]

    def prepare(self, names: Sequence[str]) -> list[str]:
        """Call before these entries, or all, are bound. Returns the waiting ones that must be bound with them."""
        changed = {name for attempt in self._involved(names) for name in attempt.changed()}
        absent = filter(None, map(self._store.entry, sorted(changed - {*names, *self._variables.namespace})))
        others = [entry.name for entry in absent if entry.is_waiting and names]
        # What a crash has left of a run's changes is of no one moment. Its last save takes its place.
        for attempt in (each for each in in_order(self._checkpoints) if each.start.left is None):
            self._handing_back.forget_unchanged(attempt)  # An earlier stage may be about to be put back after it.
            for name, part in self._handing_back.entries(attempt).items():
                if part == "start" and (not names or name in names or name in others):
                    self._handing_back.hand_back([attempt], name)
        return others

    def put_back(self, names: Sequence[str]) -> list[str]:
        """Call after the entries have been bound. Returns what there is to say."""
        attempts, said, settled, put_back = self._involved(names), [], [], set[str]()
        # A stage ran after those that it goes on from, although a Run All may have put those back since.
        for attempt in sorted(attempts, key=lambda attempt: attempt.saved_at):
            if not (now := self._compare(attempt)).as_found:
                continue
            settled.append(attempt)
            if now.others:
                altered = format_list(sorted(now.others), 8)
                said.append(f"the run {attempt.name} is not put back, as {altered} changed since it ran")
            else:
                wanted = self._apply(attempt, now, now.as_found | now.absent | (put_back & now.unread))
                put_back |= wanted
                said += _told(attempt, wanted)
        # What a restart has taken comes from the run that was the last to change it.
        for attempt in (each for each in reversed(attempts) if each not in settled):
            said += _told(attempt, self._fill_in(attempt))
        return said

    def _compare(self, attempt: Attempt) -> _Compared:
        start, changed = attempt.start, attempt.changed()
        now, left = self._variables.fingerprints(changed & start.fingerprints.keys()), start.left
        foreign = {name for name in now if self._changes.is_replaced(attempt, name) or self._is_rebuilt(attempt, name)}
        as_left = {name for name in now.keys() - foreign if left and now[name] == left.fingerprints.get(name)}
        as_left -= self._changes.as_found(attempt, now) & start.rebound
        as_found = {name for name in now if now[name] == start.fingerprints[name]} - as_left
        present = self._variables.values(changed).keys()
        return _Compared(as_found, as_left, now.keys() - as_left - as_found, changed - present, present - now.keys())

    def _is_rebuilt(self, attempt: Attempt, name: str) -> bool:
        """A declaration may give, by chance, what the run had left."""
        entry = self._variables.entry_of(name)
        return bool(entry and entry.origin.signature and not attempt.began_with(entry))

    def _apply(self, attempt: Attempt, now: _Compared, wanted: set[str]) -> set[str]:
        """Returns those of the `wanted` variables that the last save has."""
        if wanted := wanted & attempt.saved("last").keys():
            begun, found = attempt.saved("start"), self._variables.values(now.as_found)
            self._variables.originals.remember(attempt.name, found)
            held = [take_place_of(begun[name], value, is_equal=True) for name, value in found.items()]
            originals = set(filter(is_original, attempt.saved("last"))) if found else set()
            self._changes.put_back(attempt, wanted | now.as_left | originals)
            del held
        return wanted

    def _fill_in(self, attempt: Attempt) -> set[str]:
        """Bind the variables that are absent, and return them. The run keeps its place among the stages."""
        now, order, last, saved = self._compare(attempt), attempt.start.order, attempt.last, attempt.saved("last")
        if not now.others:
            wanted = self._apply(attempt, now, now.absent)
            attempt.update(order=order)
            return wanted
        # A later stage or a plain cell has gone on from it, so whatever shares with their variables must stay out.
        staying = with_sharers_among([saved[name] for name in now.others & saved.keys()], saved.values())
        wanted = (now.absent & saved.keys()) - {each.name for each in staying}
        if last and (wanted := {name for name in wanted if not self._store.entry(name)}):
            WayBack(attempt, last, Cell(last.source), self._variables, False).put_back(wanted)
            if (left := attempt.start.left) and wanted & left.new_parts.keys():  # Starting over takes these away.
                left.moment = time.time()
                attempt.update(left=left)
        return wanted


def _told(attempt: Attempt, names: set[str]) -> list[str]:
    shown = sorted(name for name in names if "." not in name)
    return [f"put back from the run {attempt.name}: {format_list(shown, 8)}"] if shown else []
