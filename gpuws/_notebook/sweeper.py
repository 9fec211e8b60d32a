"""Seeing to it that neither garbage nor IPython's hidden references keep a dropped array alive.

An array that dies with its variable costs nothing here. One that lingers is looked into once, and again when a
variable that held it is deleted or rebound. While a hidden reference leads to it too, each sweep also checks that
those variables still do.
"""

import gc
import threading
from collections import deque
from collections.abc import Callable, Collection
from itertools import compress
from operator import ne
from types import ModuleType
from typing import NamedTuple

from .._entries.entry import Entry, Member, Namespace
from .._entries.settings import WorkspaceSettings
from .._entries.store import Store
from .._memory import foreign
from .._process import identity, renew_at_fork
from .._values.holders.links import is_one_of
from .._values.holders.search import Root, Search, SearchScope, module_roots
from .._values.holders.walk import QUICK_BUDGET
from .._workspace.reports.why import HoldersOf, Why, can_be_found, ranges_of
from .history import HistoryReleaser, is_history_name
from .rebinding import RebindingNotices

_HIDES_NOTHING = (type(None), bool, int, float, complex, str, bytes, range, ModuleType)

Suspects = dict[Member, Entry]


class _Held(NamedTuple):
    """Why a member lingers. With neither names nor modules, its holder was not found."""

    entry: Entry
    names: frozenset[str] = frozenset()  # Of the variables or entries that hold it.
    modules: frozenset[str] = frozenset()


class Sweeper:
    def __init__(
        self,
        settings: WorkspaceSettings,
        store: Store,
        why: Why,
        scope: SearchScope,
        namespace: Namespace,
        hidden: HistoryReleaser,
        notices: RebindingNotices,
    ) -> None:
        self._settings = settings
        self._store = store
        self._why = why
        self._scope = scope
        self._namespace = namespace
        self._hidden = hidden
        self._notices = notices
        self._variables = NamespaceWatch(namespace)
        self._lock = threading.RLock()
        renew_at_fork(self, "_lock")
        self._news: deque[Entry] = deque(store.entries())
        self._untold: dict[str, None] = {}  # Changed names. A notice must hold when it is printed, so it waits too.
        self._due: Suspects = {}  # To be looked into on the user's thread.
        self._held: dict[Member, _Held] = {}
        self._also_hidden: set[Member] = set()  # Those of them that a hidden reference may lead to.
        store.send_news_to(self._news)

    def close(self) -> None:
        self._store.send_news_to(None)

    def reconsider(self) -> None:
        self._news.extend(self._store.entries())

    def sweep(self, named: Collection[str] = (), left_behind: Collection[object] = ()) -> None:
        """Runs on the user's thread, so it may collect garbage and drop any output.

        After a cell, it is given the names in its text, and its result or error.
        """
        self._store.retire_abandoned()
        with self._lock:
            self._due |= self._new_suspects()
            changed, self._untold = self._untold, {}
            self._notices.tell(self._entries_named(changed), self._entries_named(named))
            if self._held and left_behind:
                self._also_hidden |= self._reached(self._held, [Root("", value) for value in left_behind])
            self._due |= self._left_to_hidden_references(named)
            suspects = {member: entry for member, entry in _lingering(self._due).items() if not entry.is_held}
            self._due = {}
            if suspects and (unexplained := self._look_near(suspects, only_inert=False)):
                self._look_everywhere(unexplained)

    def sweep_during_cell(self) -> None:
        """Runs on the housekeeping thread, so it leaves for later whatever could run a finalizer of the user's."""
        if self._lock.acquire(blocking=False):
            try:
                if suspects := _lingering(self._new_suspects()):
                    self._due |= self._look_near(suspects, only_inert=True)
            finally:
                self._lock.release()

    def _entries_named(self, names: Collection[str]) -> list[Entry]:
        return list(filter(None, map(self._store.entry, names)))

    def _new_suspects(self) -> Suspects:
        """The members whose variable or known holder has changed since the last sweep."""
        changed, entries = self._variables.changes(), dict[Entry, None]()
        suspects: Suspects = {}
        if changed or self._news:
            with self._store.transaction():  # A declaration's commit is then seen whole or not at all.
                entries = dict.fromkeys(self._entries_named(changed))
                while self._news:
                    entries[self._news.popleft()] = None
                for entry in entries:
                    suspects |= self._review(entry)
            names = changed.keys() | {entry.name for entry in entries}
            may_be_garbage = any(map(_could_hide_a_holder, changed.values()))
            for member, held in list(self._held.items()):
                if member.state != "live":
                    self._forget(member)
                elif not names.isdisjoint(held.names) or (may_be_garbage and not (held.names or held.modules)):
                    suspects[member] = held.entry
        self._untold |= dict.fromkeys(entry.name for entry in entries)
        return suspects

    def _review(self, entry: Entry) -> Suspects:
        self._store.note_variable_changed(entry)
        for member in entry.members if self._held or self._due else ():
            self._forget(member)
        if entry.has_lost_name():
            return {member: entry for member in entry.live_members() if can_be_found(entry, member)}
        # These arrays have no variable of their own, whose deletion would show that they were dropped.
        if not entry.is_held and (entry.is_dict or (entry.variable is None and not entry.is_object)):
            self._due |= dict.fromkeys(entry.live_members(), entry)
        return {}

    def _forget(self, member: Member) -> None:
        self._held.pop(member, None)
        self._due.pop(member, None)
        self._also_hidden.discard(member)

    def _reached(self, members: Collection[Member], roots: list[Root]) -> set[Member]:
        """Those that the roots may lead to."""
        search = Search(self._scope, QUICK_BUDGET)
        arrays = search.arrays(roots)
        spans = set(map(ranges_of(members).match, arrays)) if arrays else ()
        return {member for member in members if search.is_partial or member.span in spans}

    def _left_to_hidden_references(self, named: Collection[str]) -> Suspects:
        """A holder can let go although its variable is unchanged, as in `results.clear()`."""
        if not (held := {member: self._held[member] for member in self._also_hidden}):
            return {}
        names = {name for each in held.values() for name in each.names}
        roots = [Root(name, self._namespace.get(name)) for name in names]
        if modules := {module for each in held.values() for module in each.modules}:
            roots += module_roots({}, modules)
        # A vast holder is gone through whole only after a cell that names it.
        search = Search(self._scope, QUICK_BUDGET if names.isdisjoint(named) else None)
        spans = set(map(ranges_of(held).match, search.arrays(roots)))
        return {} if search.is_partial else {m: each.entry for m, each in held.items() if m.span not in spans}

    def _look_near(self, suspects: Suspects, only_inert: bool) -> Suspects:
        """Take the cheap steps, and return what still lingers. Outputs stay while a variable holds the array anyway."""
        for member in suspects:
            self._forget(member)
        if not (suspects := self._note_holders(suspects, self._why.sharers(suspects))):
            return {}
        unexplained = self._search(suspects, QUICK_BUDGET, {entry.origin.module for entry in suspects.values()})
        if unexplained and self._settings.release_history:
            self._hidden.release(_lies_in(unexplained), only_inert=only_inert)
        return _lingering(unexplained)

    def _look_everywhere(self, unexplained: Suspects) -> None:
        gc.collect()
        if unexplained := _lingering(unexplained):
            unexplained = self._search(unexplained, None, None)
        if unexplained and self._settings.release_history:
            is_wanted = _lies_in(unexplained)

            def holds_wanted(array: object) -> bool:
                # No search can see into an autograd graph, so it is asked what it has saved.
                return is_wanted(array) or (
                    foreign.has_graph(array) and any(map(is_wanted, foreign.tensors_in_graph(array)))
                )

            if self._hidden.release(holds_wanted, shared_too=True):
                gc.collect()
        self._held |= {m: _Held(entry) for m, entry in _lingering(unexplained).items() if entry.has_lost_name()}

    def _search(self, suspects: Suspects, budget: int | None, modules: set[str] | None) -> Suspects:
        """Return those that have no holder in the user's sight."""
        found, _ = self._why.search(suspects, budget, modules, hidden=False)
        if found and self._settings.release_history:
            self._also_hidden |= self._reached(found, self._scope.hidden_roots())
        return _lingering(self._note_holders(suspects, found))

    def _note_holders(self, suspects: Suspects, found: HoldersOf) -> Suspects:
        """Return the others."""
        for member, holders in found.items():
            names = frozenset(holder.root for holder in holders if not holder.module)
            self._held[member] = _Held(suspects[member], names, frozenset(filter(None, (h.module for h in holders))))
        return {member: entry for member, entry in suspects.items() if member not in found}


def _lies_in(members: Collection[Member]) -> Callable[[object], bool]:
    ranges = ranges_of(members)
    return lambda array: ranges.match(array) is not None


def _lingering(members: Suspects) -> Suspects:
    return {member: entry for member, entry in members.items() if member.span.owner() is not None}


def _could_hide_a_holder(kind: type) -> bool:
    """Whether a variable of this type could have kept an array alive without a search finding it.

    A search would have seen a view of the array, so arrays do not count. A tensor does, because of its autograd graph.
    """
    family = foreign.family_of(kind)
    return family.label == "PyTorch tensor" if family else not is_one_of(kind, _HIDES_NOTHING)


class NamespaceWatch:
    """Runs after every cell, so the unchanged case is a few C loops over the names."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._keys: list[str] = []
        self._names: list[str] = []  # The keys that are not IPython's history.
        self._identities: list[int] = []
        self._types: list[type] = []

    def changes(self) -> dict[str, type]:
        """Each name that changed since the last call, with the type that it had. A new name had None."""
        keys, get = list(self._namespace), self._namespace.get
        identities = list(map(identity, map(get, self._names)))
        changed = {}
        if identities != self._identities:
            for index in compress(range(len(identities)), map(ne, identities, self._identities)):
                changed[self._names[index]] = self._types[index]
                self._types[index] = type(get(self._names[index]))
            self._identities = identities
        only_grew = keys[: len(self._keys)] == self._keys
        new = keys[len(self._keys) :] if only_grew else self._forget_deleted(keys)
        self._keys = keys
        for name in new:
            if isinstance(name, str) and not is_history_name(name):
                changed.setdefault(name, type(None))
                self._names.append(name)
                self._identities.append(identity(get(name)))
                self._types.append(type(get(name)))
        return changed

    def _forget_deleted(self, keys: list[str]) -> list[str]:
        present, known = set(keys), set(self._keys)
        stays = list(map(present.__contains__, self._names))
        self._names = list(compress(self._names, stays))
        self._identities = list(compress(self._identities, stays))
        self._types = list(compress(self._types, stays))
        return [key for key in keys if key not in known]
