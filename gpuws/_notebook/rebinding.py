"""Telling the user, once, that a variable no longer holds its kept entry."""

import weakref
from collections.abc import Callable, Collection

from .._entries.entry import Entry, Variable
from .._memory import foreign
from .._units import format_list
from .._values import conversion


class RebindingNotices:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._told: weakref.WeakSet[Variable] = weakref.WeakSet()

    def tell(self, changed: Collection[Entry], used: Collection[Entry]) -> None:
        """Of the entries whose variables have changed, and of those that a cell has named."""
        for entry in used:
            self._tell_of_alteration(entry)
        self._tell_of_rebound_objects([entry for entry in changed if _holds_another_object(entry)])
        for entry in changed:
            self._tell_of_rebound_array(entry)

    def _tell_once(self, entry: Entry, text: str) -> None:
        if entry.variable is not None and entry.variable not in self._told:
            self._told.add(entry.variable)
            self._say(text)

    def _tell_of_rebound_objects(self, entries: list[Entry]) -> None:
        """One line serves them all, since a cell of settings may rebind dozens after `%gpu keep --all`."""
        entries = [entry for entry in entries if entry.variable not in self._told]
        if len(entries) == 1:
            name, kind = entries[0].name, type(entries[0].variable_value()).__name__
            flag = "--object " if _needs_object_flag(entries[0].variable_value()) else ""
            self._say(
                f"{name} is now another {kind}, and the workspace still holds the earlier, kept one. "
                f"%gpu keep {flag}{name} keeps the new one instead; %gpu restore {name} binds the earlier."
            )
        elif entries:
            self._say(
                f"{format_list([entry.name for entry in entries])} now have other values, and the workspace still "
                "holds the earlier, kept ones. %gpu keep --all keeps the new ones instead."
            )
        self._told.update(entry.variable for entry in entries if entry.variable)

    def _tell_of_rebound_array(self, entry: Entry) -> None:
        name, kind = entry.name, type(entry.variable_value())
        if entry.is_object:
            return
        if entry.kept and not entry.is_bound() and (foreign.family_of(kind) or (entry.is_dict and kind is dict)):
            self._tell_once(
                entry,
                f"{name} is now an ordinary array, and the workspace still holds the earlier, kept {name}. "
                f"Write {name}[...] = ... to update in place, or %gpu keep {name} to keep the new one instead. "
                f"%gpu restore {name} binds the earlier one again.",
            )

    def _tell_of_alteration(self, entry: Entry) -> None:
        if entry.kept and entry.is_dict and entry.variable not in self._told and entry.altered_dict() is not None:
            self._tell_once(
                entry,
                f"{entry.name} now has ordinary arrays among its items, and those are not kept. "
                f"Write {entry.name}[key][...] = ... to update in place, or %gpu keep {entry.name} to copy them in.",
            )


def _holds_another_object(entry: Entry) -> bool:
    """Whether a kept object's variable has been given another value of the same type."""
    if not (entry.is_object and entry.kept and entry.variable and entry.name in entry.variable.namespace):
        return False
    return not entry.is_bound() and type(entry.variable_value()).__name__ == entry.recording.kind


def _needs_object_flag(value: object) -> bool:
    return conversion.slip_in(value) is not None or conversion.becomes_arrays(value)
