"""Answering `%gpu why x`: what holds the memory of an entry or an ordinary variable, and how to let it go."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import TypeAlias

from ..._entries.cluster import Leftover
from ..._entries.entry import Entry, Member
from ..._entries.settings import WorkspaceSettings
from ..._entries.store import Store
from ..._errors import UnknownName, suggestion
from ..._memory import foreign
from ..._memory.heap import Span
from ..._memory.ranges import Ranges
from ..._units import as_word, format_list, format_size, printable, with_article
from ..._values.holders.holder import Holder, condensed, find_holders, named_holder
from ..._values.holders.search import Root, Search, near_modules
from ..._values.holders.walk import QUICK_BUDGET
from ..plugins import Plugins
from . import cluster_rows, plain_text, readers
from .snapshot import Explanation

HoldersOf: TypeAlias = dict[Member, tuple[Holder, ...]]

TRIM = "%gpu trim"

_MOST_HOLDERS_SHOWN = 20
_NOT_FOUND = (
    "gpuws cannot find what holds it. It may be a running function's local variable, "
    "native code, or garbage that %gpu trim collects."
)


def _entry_as_holder(entry: Entry) -> Holder:
    kind = entry.recording.kind or "array"
    state = "waiting " if entry.is_waiting else "kept " if entry.kept else ""
    release = f"del {entry.name}" if entry.is_bound() and not entry.is_held else f"%gpu free {as_word(entry.name)}"
    return named_holder(entry.name, f"{with_article(state + kind)} that shares its memory", release)


def can_be_found(entry: Entry, member: Member) -> bool:
    """Whether a search for this member's holders is of any use.

    Nothing of the user's lies on a copy, and what a departed entry had only borrowed is its owner's concern.
    """
    return not (member.buffer and member.buffer.is_copy) and (entry.is_current or not member.is_borrowed)


def ranges_of(members: Iterable[Member]) -> Ranges[Span]:
    return Ranges((member.span.address, member.span.nbytes, member.span) for member in members)


def visible(holders: Iterable[Holder]) -> tuple[Holder, ...]:
    return tuple(holder for holder in holders if not holder.hidden)


class Why:
    def __init__(self, settings: WorkspaceSettings, store: Store, plugins: Plugins) -> None:
        self._settings = settings
        self._store = store
        self._plugins = plugins

    def sharers(self, members: dict[Member, Entry]) -> HoldersOf:
        """The other entries that use each member's memory and are here to stay, where there are any."""
        found, as_holders = {}, dict[Entry, Holder | None]()
        with self._store.transaction():
            for member, entry in members.items():
                others = [other for other in self._store.entries_using([member.span]) if other is not entry]
                for other in (other for other in others if other not in as_holders):
                    as_holders[other] = None if other.has_lost_name() else _entry_as_holder(other)
                if holders := tuple(filter(None, map(as_holders.__getitem__, others))):
                    found[member] = holders
        return found

    def search(
        self, members: Collection[Member], budget: int | None, modules: Iterable[str] | None, hidden: bool
    ) -> tuple[HoldersOf, bool]:
        """The holders of each member that has any, and whether some variable was too large for the budget."""
        ranges = ranges_of(members)
        findings = find_holders(self._plugins, ranges.match, budget=budget, modules=modules, hidden=hidden)
        by_span: dict[Span, list[Holder]] = {}
        for span, holder in findings.holders:
            by_span.setdefault(span, []).append(holder)
        return {m: tuple(by_span[m.span]) for m in members if m.span in by_span}, findings.skipped_variables

    def _extent(self, deep: bool) -> tuple[int | None, set[str] | None]:
        """The budget of a search, and the modules that it covers."""
        return (None, None) if deep else (QUICK_BUDGET, near_modules(self._plugins))

    def near_holders(self, entries: Iterable[Entry]) -> HoldersOf:
        """What a quick look shows to be holding entries that have lost their names."""
        members = {m: entry for entry in entries for m in entry.live_members() if can_be_found(entry, m)}
        holders = self.sharers(members)
        if sought := members.keys() - holders.keys():
            for member, found in self.search(sought, *self._extent(deep=False), hidden=True)[0].items():
                holders[member] = visible(found) or found
        return holders

    def of_name(self, name: str, deep: bool = False) -> Explanation:
        """Explain every entry that has or had this name, and what an ordinary variable of this name holds or held."""
        entries = [entry for entry in self._store.entries() if entry.name == name]
        answers = self.of_entries(entries, deep) + self.of_leftovers([name])
        variables = self._plugins.variables()
        values = [("not declared", variables[name])] if name in variables else []
        earlier = (value for value in self._plugins.frontend.shown_as(name) if value is not variables.get(name))
        values += [("replaced" if name in variables else "deleted", value) for value in earlier]
        for state, value in values:
            if not any(entry.is_value(value) for entry in entries):
                answers += self._of_ordinary(name, state, value, deep)
        answers += [Explanation(printable(f"{line}.")) for line in readers.left_behind(self._store, [name])]
        if not answers and (self._store.has_departed(name) or any(e.name == name for e in self._store.entries())):
            return Explanation(f"Nothing holds {name}: its memory has been given back.")
        if not answers:
            known = [entry.name for entry in self._store.entries()]
            raise UnknownName(f"Nothing is called {printable(name)}.{suggestion(name, known)} %gpu ls lists them.")
        holders = [holder for answer in answers for holder in answer.holders]
        return Explanation("\n".join(answer.text for answer in answers), tuple(holders))

    def of_leftovers(self, names: Collection[str]) -> list[Explanation]:
        """Explain the arrays that have left the workspace under these names, but are still on a cluster."""
        return [self.of_leftover(each) for each in self.leftovers() if each.name in names]

    def leftovers(self) -> list[Leftover]:
        cluster = self._plugins.cluster
        return cluster.leftovers() if cluster else []

    def of_leftover(self, leftover: Leftover) -> Explanation:
        holders = [named_holder(name, "a Dask array that reads it", f"del {name}") for name in leftover.holders]
        title = cluster_rows.title(leftover.name, leftover.spread, self._plugins.cluster)
        return self._answer(title, holders or [named_holder("a Dask collection", "derived from it", "")], None)

    def _of_ordinary(self, name: str, state: str, value: object, deep: bool) -> list[Explanation]:
        chains = Search(self._plugins).chains([Root(name, value)], foreign.allocation_of)
        sizes = {chain.found.address: chain.found.nbytes for chain in chains}
        if not sizes:
            return []
        match = Ranges((address, nbytes, True) for address, nbytes in sizes.items()).match
        budget, modules = self._extent(deep)
        findings = find_holders(self._plugins, match, budget=budget, modules=modules, hidden=True)
        if not deep and (not findings.holders or (findings.skipped_variables and len(sizes) > 1)):
            findings = find_holders(self._plugins, match, hidden=True)
        holders = condensed((holder for _, holder in findings.holders), of_object=any(c.links for c in chains))
        if self._settings.release_history:
            holders = [dataclasses.replace(h, release=TRIM) if h.hidden and h.model else h for h in holders]
        title = f"{name} ({format_size(sum(sizes.values()))}, {state})"
        return [self._answer(title, holders, name if findings.skipped_variables else None)]

    def of_entries(self, entries: list[Entry], deep: bool = False) -> list[Explanation]:
        """Unless `deep`, the whole heap is searched only if a look near the variables leaves something unexplained."""
        members = {m: e for e in entries for m in e.live_members() if e.is_current or not m.is_borrowed}
        sharers = self.sharers(members)
        sought = [member for member, entry in members.items() if not entry.is_waiting and can_be_found(entry, member)]
        found, is_partial = self.search(sought, *self._extent(deep), hidden=True) if sought else ({}, False)
        if not deep and not all(visible(found.get(m, ())) or m in sharers or members[m].is_held for m in sought):
            found, is_partial = self.search(sought, None, None, hidden=True)
        return [self._of_entry(entry, found, sharers, is_partial) for entry in entries]

    def _of_entry(self, entry: Entry, found: HoldersOf, sharers: HoldersOf, is_partial: bool) -> Explanation:
        state = entry.state if not entry.is_current else "deleted" if entry.has_lost_name() else None
        title = f"{printable(entry.name)} ({format_size(entry.nbytes())}{f', {state}' if state else ''})"
        title = cluster_rows.title(entry.name, entry.spread, self._plugins.cluster) if entry.spread else title
        members = [member for member in entry.live_members() if entry.is_current or not member.is_borrowed]
        if not members and not (entry.is_object and entry.is_current):
            return Explanation(f"{title} is pending: it goes back when earlier device work ends.")
        holders = [holder for member in members for holder in found.get(member, ())]
        if entry.is_dict and entry.is_bound():  # One line for the variable, rather than one for each member.
            own = named_holder(entry.name, "the dict", f"del {entry.name}")
            holders = [own, *(holder for holder in holders if holder.root != entry.name or holder.module)]
        holders = condensed(holders, of_object=entry.is_object)
        if entry.is_object and entry.is_bound() and all(holder.path != entry.name for holder in holders):
            kind = "Dask array" if entry.spread else entry.recording.kind
            own = named_holder(entry.name, with_article(kind), f"del {entry.name}")
            holders = [own, *(holder for holder in holders if holder.root != entry.name or holder.module)]
        for sharer in dict.fromkeys(holder for member in members for holder in sharers.get(member, ())):
            # Deleting the variable of an entry that is kept would let nothing go.
            if not any(holder.release == sharer.release for holder in holders):
                holders = [*(holder for holder in holders if holder.root != sharer.root or holder.module), sharer]
        # IPython's hidden references are then released automatically, so the user need not be told how.
        if self._settings.release_history:
            holders = list(visible(holders)) or holders
        if entry.is_held:
            what = "waiting" if entry.is_waiting else "kept" if entry.kept else "restored"
            holders.append(named_holder("the workspace", what, f"%gpu free {as_word(entry.name)}", hidden=True))
        holders += readers.other_processes(self._store, entry) if holders else []
        return self._answer(title, holders, entry.name if is_partial else None)

    def _answer(self, title: str, holders: list[Holder], partly_searched: str | None) -> Explanation:
        if not holders:
            return Explanation(f"{title}: {_NOT_FOUND}{self._graph_hint()}")
        table = [("", holder.path, holder.what, holder.release) for holder in holders[:_MOST_HOLDERS_SHOWN]]
        first = holders[0]
        is_one_model = len(holders) == 1 and first.model is not None and not first.links
        only = f" {first.path}" if is_one_model and not title.startswith(f"{first.path} (") else ""
        lines = [f"{printable(f'{title} is held by{only}')}:", plain_text.aligned(table)]
        lines += [f"  and {len(holders) - len(table)} more"] if len(holders) > len(table) else []
        if partly_searched is not None:
            name = printable(partly_searched)
            lines.append(f"Very large variables were not searched. %gpu why --deep {as_word(name)} looks there too.")
        return Explanation("\n".join(lines), tuple(holders), is_partial=partly_searched is not None)

    def _graph_hint(self) -> str:
        graphs = find_holders(self._plugins, lambda a: foreign.has_graph(a) or None, budget=QUICK_BUDGET, modules=())
        suspects = format_list([holder.path for holder in condensed(holder for _, holder in graphs.holders)])
        return f" The autograd graphs of these tensors may hold it: {suspects}." if suspects else ""
