"""Seeing to it that a dropped array's memory goes back, or that its holder is known.

An array that dies with its variable costs nothing here. One that lingers is looked into once. From
then on, only the paths of its holders are followed again, and there is a new search or collection
only when those paths break, or, if no holder was found, when a variable that could hide one changes.
"""

import gc
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection
from types import ModuleType

from .._entries.entry import Entry, Member, Namespace, Variable
from .._entries.settings import WorkspaceSettings
from .._entries.store import Store
from .._memory import foreign
from .._memory.ranges import Ranges
from .._process import renew_at_fork
from .._units import format_list
from .._values import conversion
from .._values.holders.holder import QUICK_BUDGET, still_holds
from .._values.holders.reference_steps import is_one_of
from .._workspace.reports.why import Why, can_be_found
from .hidden_references import HiddenReferences
from .namespace_watch import NamespaceWatch

_ROUTINE_CHECKS = 16  # For each sweep, besides the paths whose variable the cell touched.
_HIDES_NOTHING = (type(None), bool, int, float, complex, str, bytes, range, ModuleType)

Suspects = dict[Member, Entry]


class Sweeper:
    def __init__(
        self,
        settings: WorkspaceSettings,
        store: Store,
        why: Why,
        namespace: Namespace,
        hidden: HiddenReferences,
        say: Callable[[str], None],
    ) -> None:
        self._settings = settings
        self._store = store
        self._why = why
        self._namespace = namespace
        self._hidden = hidden
        self._say = say
        self._variables = NamespaceWatch(namespace)
        self._lock = threading.RLock()
        renew_at_fork(self, "_lock")
        self._news: deque[Entry] = deque(store.entries())
        # Variables about which the user has been told that they no longer hold their kept entry.
        self._told: weakref.WeakSet[Variable] = weakref.WeakSet()
        self._unanchored: dict[Entry, None] = {}  # Live arrays with no variable of their own, not yet looked into.
        self._postponed: Suspects = {}  # Dropped during this cell, and in need of the user's own thread.
        self._watched: Suspects = {}  # In the order in which their paths were last followed.
        self._by_root: dict[str, set[Member]] = {}
        self._roots: dict[Member, list[str]] = {}
        self._shared: Suspects = {}  # Dropped, and in use by another entry.
        self._mysteries: Suspects = {}  # Dropped, and held by something that was not found.
        self._mystery_may_be_solved = False
        store.send_news_to(self._news)

    def close(self) -> None:
        self._store.send_news_to(None)

    def reconsider(self) -> None:
        self._news.extend(self._store.entries())

    def sweep(self, mentioned: Collection[str] = ()) -> None:
        """Runs on the user's thread, so it may collect garbage and drop any output."""
        self._store.objects.retire_abandoned()
        with self._lock:
            suspects = self._new_suspects(mentioned)
            suspects |= {member: entry for member, entry in self._postponed.items() if not entry.is_held}
            self._postponed = {}
            if self._mystery_may_be_solved:
                suspects |= self._mysteries
                self._mysteries, self._mystery_may_be_solved = {}, False
            while self._unanchored:
                entry, _ = self._unanchored.popitem()
                if not entry.is_held:
                    suspects |= dict.fromkeys(entry.live_members(), entry)
            if suspects := _lingering(suspects):
                self._investigate_further(self._investigate(suspects, only_inert=False))

    def sweep_during_cell(self) -> None:
        """Runs on the housekeeping thread, so it leaves for later whatever could run a finalizer of the user's."""
        if self._lock.acquire(blocking=False):
            try:
                if suspects := _lingering(self._new_suspects(())):
                    self._postponed |= self._investigate(suspects, only_inert=True)
            finally:
                self._lock.release()

    def _new_suspects(self, mentioned: Collection[str]) -> Suspects:
        """The members whose variable or last known holder has let go since the last sweep."""
        changed = self._variables.changes()
        suspects: Suspects = {}
        for entry in filter(None, map(self._store.entry, mentioned)):
            self._tell_of_alteration(entry)
        if changed or self._news:
            with self._store.transaction():  # A declaration's commit is then seen whole or not at all.
                entries = dict.fromkeys(filter(None, map(self._store.entry, changed)))
                while self._news:
                    entries[self._news.popleft()] = None
                for entry in entries:
                    self._review(entry, suspects)
                if any(entry.object for entry in entries):  # What it shared, it may share no longer.
                    suspects |= self._shared
                    self._shared = {}
            self._tell_of_rebound_objects([entry for entry in entries if _holds_another_object(entry)])
            for entry in entries:
                self._tell_of_rebound_array(entry)
        self._follow_paths([*changed, *mentioned], suspects)
        if self._mysteries:
            self._mystery_may_be_solved |= any(map(_could_hide_a_holder, changed.values()))
        return suspects

    def _review(self, entry: Entry, suspects: Suspects) -> None:
        self._store.note_variable_changed(entry)
        self._unanchored.pop(entry, None)
        if entry.has_lost_name():
            suspects |= {member: entry for member in entry.live_members() if can_be_found(entry, member)}
            return
        for member in entry.members:
            self._unwatch(member)
        if entry.is_dict or (entry.variable is None and not entry.object):
            self._unanchored[entry] = None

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
        if entry.object:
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

    def _follow_paths(self, touched: list[str], suspects: Suspects) -> None:
        if not self._watched:
            return
        due = list(itertools.islice(self._watched, _ROUTINE_CHECKS))
        due += [member for name in touched for member in self._by_root.get(name, ())]
        for member in dict.fromkeys(due):
            entry, span = self._watched[member], member.span
            holders = [h for h in member.holders if still_holds(h, self._namespace, span.address, span.nbytes)]
            if holders and len(holders) == len(member.holders):
                self._watched[member] = self._watched.pop(member)
                continue
            self._unwatch(member)
            self._store.note_holders({member: tuple(holders)})
            if holders:
                self._watch(member, entry)
            elif not entry.is_held:
                suspects[member] = entry

    def _watch(self, member: Member, entry: Entry) -> None:
        self._watched[member] = entry
        for holder in member.holders:
            self._by_root.setdefault(holder.root, set()).add(member)
        self._roots[member] = [holder.root for holder in member.holders]

    def _unwatch(self, member: Member) -> None:
        self._mysteries.pop(member, None)
        self._shared.pop(member, None)
        self._postponed.pop(member, None)
        self._watched.pop(member, None)
        for root in self._roots.pop(member, ()):
            members = self._by_root.get(root, set())
            members.discard(member)
            if not members:
                self._by_root.pop(root, None)

    def _investigate(self, suspects: Suspects, only_inert: bool) -> Suspects:
        """Take the cheap steps, and return what still lingers. Outputs stay while a variable holds the array anyway."""
        for member in suspects:
            self._unwatch(member)
        sharers = self._why.sharers(suspects)
        self._store.note_holders(sharers)
        self._shared |= {member: suspects[member] for member in sharers}
        if not (suspects := {member: entry for member, entry in suspects.items() if member not in sharers}):
            return {}
        self._why.search_holders(list(suspects), QUICK_BUDGET, {entry.origin.module for entry in suspects.values()})
        unexplained = self._watch_explained(suspects)
        if unexplained and self._settings.release_history:
            self._hidden.release(_lies_in(unexplained), only_inert=only_inert)
        return _lingering(unexplained)

    def _investigate_further(self, unexplained: Suspects) -> None:
        if unexplained:
            gc.collect()
        if unexplained := _lingering(unexplained):
            self._why.search_holders(list(unexplained))
        if (unexplained := self._watch_explained(unexplained)) and self._settings.release_history:
            is_wanted = _lies_in(unexplained)

            def holds_wanted(array: object) -> bool:
                # No search can see into an autograd graph, so it is asked what it has saved.
                return is_wanted(array) or (
                    foreign.has_graph(array) and any(map(is_wanted, foreign.tensors_in_graph(array)))
                )

            if self._hidden.release(holds_wanted, shared_too=True):
                gc.collect()
        self._mysteries |= {member: entry for member, entry in _lingering(unexplained).items() if entry.has_lost_name()}

    def _watch_explained(self, suspects: Suspects) -> Suspects:
        """Watch the members that have a visible holder, and return the others."""
        lingering = _lingering(suspects)
        visible = {member: tuple(holder for holder in member.holders if not holder.hidden) for member in lingering}
        self._store.note_holders({member: holders for member, holders in visible.items() if holders})
        for member in filter(visible.__getitem__, lingering):
            self._watch(member, lingering[member])
        return {member: entry for member, entry in lingering.items() if not visible[member]}


def _lies_in(members: Collection[Member]) -> Callable[[object], bool]:
    ranges = Ranges((member.span.address, member.span.nbytes, True) for member in members)
    return lambda array: bool(ranges.match(array))


def _lingering(members: Suspects) -> Suspects:
    return {member: entry for member, entry in members.items() if member.span.owner() is not None}


def _could_hide_a_holder(kind: type) -> bool:
    """Whether a variable of this type could have kept an array alive without a search finding it.

    A search would have seen a view of the array, so arrays do not count. A tensor does, because of its autograd graph.
    """
    family = foreign.family_of(kind)
    return family.label == "PyTorch tensor" if family else not is_one_of(kind, _HIDES_NOTHING)


def _holds_another_object(entry: Entry) -> bool:
    """Whether a kept object's variable has been given another value of the same type."""
    if not (entry.object and entry.kept and entry.variable and entry.name in entry.variable.namespace):
        return False
    return not entry.is_bound() and type(entry.variable_value()).__name__ == entry.object.recording.kind


def _needs_object_flag(value: object) -> bool:
    return conversion.slip_in(value) is not None or conversion.becomes_arrays(value)
