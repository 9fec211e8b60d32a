"""What an evaluation does to the entries that it reads, as a scheduler does to its optimizer.

That is no work, so such an entry goes on counting as unmodified. But the change must not be made twice where a clean
run would make it once. If the result was built into the entry, as LoRA's layers are, it is undone before every
evaluation. Any other change is undone if the entry's own line has run since, as under Run All.
"""

import base64
import math
from typing import NamedTuple

from .._entries import links
from .._entries.contents import Contents
from .._entries.entry import Entry, Member
from .._entries.recorder import Recorder
from .._entries.recording import Recording, Undo
from .._entries.store import Store
from .._errors import Error
from .._process import identity
from .._saved.checkpoints import Checkpoints
from .declaration import Declaration
from .object_rules import wrapping_redone
from .results import NewObject, Result
from .verdicts import is_gone
from .work import Work


class Watched(NamedTuple):
    """An entry as it was before an evaluation."""

    entry: Entry
    is_unmodified: bool
    structure: object  # Of an object: its parameters and arrays.
    earlier: tuple[Recording, list[Member]] | None


class Change(NamedTuple):
    before: Watched
    is_structural: bool


def undo_of(watched: Watched, by: str) -> tuple[Undo, ...]:
    """None is kept for an object that plain cells had modified, since that could not be undone along with it."""
    if watched.earlier is None or not watched.is_unmodified:
        return ()
    (recording, members), wrappings = watched.earlier, len(watched.entry.lineage.wrappings)
    return (Undo(by, wrappings, recording.kind, base64.b64encode(recording.skeleton).decode(), _keys(members)),)


def _keys(members: list[Member]) -> list[str]:
    return [f"{member.buffer and member.buffer.holder} {member.layout.nbytes} {member.checksum}" for member in members]


def _undos(entry: Entry) -> tuple[Undo, ...]:
    return entry.lineage.undos


def _writers(entry: Entry) -> list[str]:
    return (entry.origin.signature and entry.origin.signature.written_by) or []


class InputChanges:
    def __init__(
        self, store: Store, contents: Contents, recorder: Recorder, checkpoints: Checkpoints, work: Work
    ) -> None:
        self._store = store
        self._contents = contents
        self._recorder = recorder
        self._checkpoints = checkpoints
        self._work = work
        # By a declaration's name: the ids of the entries that their lines have handed back with its writes in them.
        self._ahead: dict[str, set[str]] = {}

    # Before an evaluation.

    def undo_earlier(self, declaration: Declaration, sources: list[Entry]) -> bool:
        """Take out of the inputs what this declaration last built into them, and say whether there was any."""
        for entry in (entry for entry in sources if entry.state == "live"):
            name = next((name for name in declaration.names if name in _writers(entry)), None)
            if name is None and self._undo_built_in(declaration, entry):
                return True
            if name is not None and entry.id in self._ahead.get(name, ()) and not self._contents.is_modified(entry):
                undo = next((undo for undo in _undos(entry) if undo.by == name), None)
                if undo is None or not self._undo(entry, undo):
                    raise self._refusal(f"An earlier {name} wrote to {entry.name}", entry, declaration)
                return True
        for name in declaration.names:
            self._ahead.pop(name, None)
        return False

    def _undo_built_in(self, declaration: Declaration, entry: Entry) -> bool:
        lineage, is_own = entry.lineage, entry.name in declaration.names
        wrapping = wrapping_redone(entry, declaration) if is_own else None
        own = [undo for undo in lineage.undos if undo.by in declaration.names]
        undo = next((undo for undo in own if not is_own or undo.wrappings == wrapping), None)
        if undo is not None and self._undo(entry, undo):
            return True
        if wrapping is not None:
            problem = f"{entry.name} is already wrapped by `{lineage.wrappings[wrapping].text:.80}`"
            raise self._refusal(problem, entry, declaration)
        if changer := next((name for name in declaration.names if name in lineage.changed_by), None):
            raise self._refusal(f"An earlier {changer} was built into {entry.name}", entry, declaration)
        return False

    def _refusal(self, problem: str, entry: Entry, declaration: Declaration) -> Error:
        return Error(
            f"{problem}. That cannot be undone now, and must not be done twice. "
            f"Run this once, and then the declaration of {entry.name} and this one:\n"
            f"    {self._work.line_to_free([entry], declaration)}  # Discard them."
        )

    def note_reuse(self, entry: Entry) -> None:
        """It takes out of the entry what was done to it by declarations whose entries are gone."""
        if orphan := next((undo for undo in _undos(entry) if is_gone(self._store.entry(undo.by))), None):
            self._undo(entry, orphan)
        self._ahead.pop(entry.name, None)
        for name in _writers(entry):
            self._ahead.setdefault(name, set()).add(entry.id)

    def _set_writers(self, entry: Entry, names: list[str]) -> None:
        if (signature := entry.origin.signature) is not None:
            self._store.set_origin(entry, entry.origin._replace(signature=signature._replace(written_by=names or None)))

    def _undo(self, entry: Entry, undo: Undo) -> bool:
        """The entries whose changes go with it hold no work, and are made anew when their lines run."""
        lineage, store = entry.lineage, self._store
        position = lineage.undos.index(undo)
        names = {each.by for each in lineage.undos[position:]} - {entry.name}
        changers = list(filter(None, map(store.entry, names)))
        if self._contents.is_modified(entry) or any(map(self._work.is_in, changers)):
            return False
        by_key: dict[str, list[Member]] = {}
        for key, member in zip(_keys(entry.members), entry.members, strict=True):
            by_key.setdefault(key, []).append(member)
        members = [by_key[key].pop(0) for key in undo.buffers if by_key.get(key)]
        if len(members) < len(undo.buffers):
            return False
        sharers = [other for other in self._sharers_of([entry]) if not self._contents.is_modified(other)]
        earlier = lineage._replace(
            undos=lineage.undos[:position],
            wrappings=lineage.wrappings[: undo.wrappings],
            changed_by=tuple(name for name in lineage.changed_by if name not in names),
        )
        self._checkpoints.put_back_as(entry, Recording(undo.kind, base64.b64decode(undo.skeleton)), earlier, members)
        with store.transaction():
            undone = len(lineage.wrappings) - undo.wrappings
            store.set_wrappings_ahead(entry, max(entry.wrappings_ahead - undone, 0))
            self._set_writers(entry, [name for name in _writers(entry) if name not in names])
            for changer in changers:
                if changer.is_current:
                    store.retire(changer, "replaced")
        for each in (entry, *sharers):
            self._take_as_declared(each)
        return True

    def _sharers_of(self, entries: list[Entry]) -> list[Entry]:
        """The other objects that have parts of these, and so may change with them."""
        parts = [entry.footprint.identities for entry in entries if entry.footprint]
        others = ((other, other.footprint) for other in self._store.live_objects() if parts)
        return [e for e, own in others if own and e not in entries and not all(map(own.identities.isdisjoint, parts))]

    def watch(self, declaration: Declaration, sources: list[Entry]) -> list[Watched]:
        entries = [e for e in sources if e.state == "live" and (e.is_object or e.kept) and not (e.attached or e.spread)]
        entries += [other for other in self._sharers_of(entries) if other.name not in declaration.names]
        return [
            Watched(
                entry,
                not self._contents.is_modified(entry, may_have_run=True),
                self._structure(entry),
                (entry.recording, _snapshots(entry.members)) if entry.is_object else None,
            )
            for entry in entries
        ]

    def _structure(self, entry: Entry) -> object:
        link = entry.is_object and links.outline_of(entry.value())
        return link and link.parts

    # After it.

    def found(self, declaration: Declaration, watched: list[Watched]) -> list[Change]:
        changes = []
        for before in watched:
            if before.entry.is_current and before.entry.name not in declaration.names:
                is_structural = self._structure(before.entry) != before.structure
                if is_structural or (
                    before.is_unmodified and self._contents.is_modified(before.entry, may_have_run=True)
                ):
                    changes.append(Change(before, is_structural))
        return changes

    def note(self, declaration: Declaration, changes: list[Change], results: list[Result]) -> None:
        """Call once the results are entries."""
        for before, is_structural in changes:
            entry = before.entry
            for name in (holders := _holders(entry, results)):
                lineage = entry.lineage
                changed_by = (*lineage.changed_by, name) if is_structural else lineage.changed_by
                lineage = lineage._replace(undos=lineage.undos + undo_of(before, name), changed_by=changed_by)
                self._store.set_lineage(entry, lineage)
            if before.is_unmodified and holders:
                self._take_as_declared(entry)
            elif before.is_unmodified:
                self._note_write(declaration, before)
        if changes:
            self._store.keeper.sync()

    def _note_write(self, declaration: Declaration, before: Watched) -> None:
        entry, name = before.entry, declaration.entry_names[0]
        undos = undo_of(before, name) if entry.is_object and self._recorder.record(entry, math.inf) else ()
        undos = tuple(undo for undo in undos if set(undo.buffers) <= set(_keys(entry.members)))
        if declaration.once and not undos:
            return  # Nothing would write that again, so it is work.
        self._take_as_declared(entry)
        if not declaration.once and entry.origin.signature and name not in _writers(entry):
            self._set_writers(entry, [*_writers(entry), name])
            if undos:
                lineage = entry.lineage
                self._store.set_lineage(entry, lineage._replace(undos=lineage.undos + undos))

    def _take_as_declared(self, entry: Entry) -> None:
        if entry.is_current and (not entry.is_object or self._recorder.record(entry, math.inf)):
            self._contents.take_as_declared(entry)


def _holders(entry: Entry, results: list[Result]) -> list[str]:
    """The names of the results that have parts of an entry's object."""
    if not entry.is_object:
        return []
    own = entry.footprint.identities if entry.footprint else {identity(entry.value())}
    linked = ((name, new) for name, new, _ in results if isinstance(new, NewObject) and new.lineage.links)
    return [name for name, new in linked if not new.housed.parts.identities.isdisjoint(own)]


def _snapshots(members: list[Member]) -> list[Member]:
    """They keep the checksums of this moment, and hold no memory."""
    return [Member(m.key, m.layout, m.span, m.checksum, buffer=m.buffer) for m in members]
