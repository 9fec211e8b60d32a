"""What an evaluation does to the entries that it reads, as a scheduler does to its optimizer.

That is no work, so such an entry goes on counting as unmodified. If the result was built into it, the change is undone
before the declaration is evaluated again, since LoRA's layers or a first learning rate must not be applied twice.
"""

import base64
import math
from typing import NamedTuple

from .._entries import links
from .._entries.contents import Contents
from .._entries.entry import Entry, Member
from .._entries.held_object import Recording, Undo
from .._entries.recorder import Recorder
from .._entries.store import Store
from .._entries.stored_objects import held_by
from .._errors import Error
from .._process import identity
from .._saved.checkpoints import Checkpoints
from .declaration import Declaration
from .object_rules import wrapping_redone
from .results import NewObject, Result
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
    (recording, members), wrappings = watched.earlier, len(held_by(watched.entry).lineage.wrappings)
    return (Undo(by, wrappings, recording.kind, base64.b64encode(recording.skeleton).decode(), _keys(members)),)


def _keys(members: list[Member]) -> list[str]:
    return [f"{member.buffer and member.buffer.holder} {member.layout.nbytes} {member.checksum}" for member in members]


class InputChanges:
    def __init__(
        self, store: Store, contents: Contents, recorder: Recorder, checkpoints: Checkpoints, work: Work
    ) -> None:
        self._store = store
        self._contents = contents
        self._recorder = recorder
        self._checkpoints = checkpoints
        self._work = work

    # Before an evaluation.

    def undo_earlier(self, declaration: Declaration, sources: list[Entry]) -> bool:
        """Take out of the inputs what this declaration last built into them, and say whether there was any."""
        for entry in (entry for entry in sources if entry.object and entry.state == "live"):
            lineage, is_own = held_by(entry).lineage, entry.name in declaration.names
            wrapping = wrapping_redone(entry, declaration) if is_own else None
            own = [undo for undo in lineage.undos if undo.by in declaration.names]
            undo = next((undo for undo in own if not is_own or undo.wrappings == wrapping), None)
            if undo is not None and self._undo(entry, undo):
                return True
            if wrapping is not None:
                problem = f"{entry.name} is already wrapped by `{lineage.wrappings[wrapping].text:.80}`"
            elif changer := next((name for name in declaration.names if name in lineage.changed_by), None):
                problem = f"An earlier {changer} was built into {entry.name}"
            else:
                continue
            raise Error(
                f"{problem}. That cannot be undone now, and must not be done twice. "
                f"Run this once, and then the declaration of {entry.name} and this one:\n"
                f"    {self._work.line_to_free([entry], declaration)}  # Discard them."
            )
        return False

    def undo_orphaned(self, entry: Entry) -> None:
        """Take out of a reused entry what was built into it by declarations whose entries are gone."""
        for undo in entry.object.lineage.undos if entry.object else ():
            if (changer := self._store.entry(undo.by)) is None or changer.has_lost_name():
                self._undo(entry, undo)
                return

    def _undo(self, entry: Entry, undo: Undo) -> bool:
        """The entries whose changes go with it hold no work, and are made anew when their lines run."""
        lineage, store = held_by(entry).lineage, self._store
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
            store.objects.set_wrappings_ahead(entry, 0)
            for changer in changers:
                if changer.is_current:
                    store.retire(changer, "replaced")
        for each in (entry, *sharers):
            self._take_as_declared(each)
        return True

    def _sharers_of(self, entries: list[Entry]) -> list[Entry]:
        """The other objects that have parts of these, and so may change with them."""
        parts = [entry.object.footprint.identities for entry in entries if entry.object and entry.object.footprint]
        others = ((other, held_by(other).footprint) for other in self._store.objects.live() if parts)
        return [e for e, own in others if own and e not in entries and not all(map(own.identities.isdisjoint, parts))]

    def watch(self, declaration: Declaration, sources: list[Entry]) -> list[Watched]:
        entries = [e for e in sources if e.state == "live" and (e.object or e.kept) and not (e.attached or e.spread)]
        entries += [other for other in self._sharers_of(entries) if other.name not in declaration.names]
        return [
            Watched(
                entry,
                not self._contents.is_modified(entry, may_have_run=True),
                self._structure(entry),
                (entry.object.recording, _snapshots(entry.members)) if entry.object else None,
            )
            for entry in entries
        ]

    def _structure(self, entry: Entry) -> object:
        link = entry.object and links.outline_of(entry.object.value())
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

    def note(self, changes: list[Change], results: list[Result]) -> None:
        """Call once the results are entries."""
        for before, is_structural in changes:
            if (held := before.entry.object) is not None:
                own = held.footprint.identities if held.footprint else {identity(held.value())}
                news = ((name, new) for name, new, _ in results if isinstance(new, NewObject) and new.lineage.links)
                lineage = held.lineage
                for name in (name for name, new in news if not new.housed.parts.identities.isdisjoint(own)):
                    lineage = lineage._replace(undos=lineage.undos + undo_of(before, name))
                    lineage = lineage._replace(changed_by=(*lineage.changed_by, name)) if is_structural else lineage
                self._store.objects.set_lineage(before.entry, lineage)
            if before.is_unmodified:
                self._take_as_declared(before.entry)
        if changes:
            self._store.keeper.sync()

    def _take_as_declared(self, entry: Entry) -> None:
        if entry.is_current and (entry.object is None or self._recorder.record(entry, math.inf)):
            self._contents.take_as_declared(entry)


def _snapshots(members: list[Member]) -> list[Member]:
    """They keep the checksums of this moment, and hold no memory."""
    return [Member(m.key, m.layout, m.span, m.checksum, buffer=m.buffer) for m in members]
