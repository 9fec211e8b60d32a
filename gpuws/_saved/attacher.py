"""Making entries of other workspaces' memory, and marking them when their owners move on."""

import dataclasses
import functools
import os
import sys
import threading
import time
from typing import NamedTuple

import numpy as np

from .._entries import foreign_entries, out_of_date
from .._entries.entry import Entry, Member, Namespace, Origin, Outcome, OutOfDate, refuse_on_cluster, spans_of
from .._entries.notices import Notices
from .._entries.recording import Lineage
from .._entries.session import Session
from .._entries.settings import WorkspaceSettings
from .._entries.store import Store
from .._errors import Error
from .._memory.backend import Array, Block, Owner
from .._memory.heap import Span
from .._memory.selection import LazyBackend
from .._process import collection_paused, renew_at_fork, uninterrupted
from .._values.attaching import put_together_attached
from .._values.skeleton import Unloadable
from .borrowing import Borrowing, Overtaken, Wanted

_MOST_TRIES = 20


class _Followed(NamedTuple):
    borrowing: Borrowing
    entry: Entry


class Attacher:
    def __init__(
        self, settings: WorkspaceSettings, store: Store, backend: LazyBackend, session: Session, notices: Notices
    ) -> None:
        self._settings = settings
        self._store = store
        self._backend = backend
        self._session = session
        self._notices = notices
        self._followed: list[_Followed] = []
        self._following = threading.RLock()
        renew_at_fork(self, "_following")

    def attach(self, wanted: Wanted, name: str | None = None, namespace: Namespace | None = None) -> Outcome:
        """With a `namespace`, it is bound there as `name`. Without a `name`, it gets one that is not in use."""
        backend = self._backend()
        backend.require_no_fatal_error()
        if not backend.shareable:
            raise Error("This process uses plain allocations, so it cannot attach. %gpu doctor says why.")
        self.follow()
        for _ in range(_MOST_TRIES):
            try:
                borrowing = Borrowing(self._settings.runtime_dir, wanted)
                try:
                    return self._attach(borrowing, name or self._free_name(borrowing), namespace)
                finally:
                    if all(each.borrowing is not borrowing for each in list(self._followed)):
                        borrowing.end()
            except Overtaken:
                continue
        raise Error(
            f"{wanted.workspace} replaces {wanted.name} faster than it can be attached. "
            "Pause it, or take a checkpoint there under a label of its own, and attach that."
        )

    def attach_again(self, entry: Entry, namespace: Namespace | None) -> Outcome:
        assert entry.attached is not None
        facts = entry.attached
        return self.attach(Wanted(facts.name, facts.workspace, facts.checkpoint), entry.name, namespace)

    def _free_name(self, borrowing: Borrowing) -> str:
        facts = borrowing.facts
        entry = self._store.entry(facts.name)
        if entry is None or (entry.variable is None and entry.attached and entry.attached.title == facts.title):
            return facts.name
        return facts.title

    def _attach(self, borrowing: Borrowing, name: str, namespace: Namespace | None) -> Outcome:
        store, source = self._store, borrowing.entry
        refuse_on_cluster([source], "attached")
        self._require_replaceable(name)
        if (outcome := self._reuse(borrowing, name, namespace)) is not None:
            return outcome
        self._require_visible(borrowing)
        borrowing.begin(self._reader_name(), name)
        members = self._mapped(borrowing)
        value, members = self._object_on(borrowing, members) if source.is_object else (None, members)
        recording, lineage = source.recording._replace(skeleton=b""), Lineage(time.time() if source.is_object else 0.0)
        origin = Origin(None, "__main__", self._session.cell)
        entry = Entry(name, members, origin, recording, lineage, attached=borrowing.facts, torn=borrowing.is_torn)
        with store.transaction():
            self._require_replaceable(name)
            out_of_date.note_replacement(store, store.entry(name))
            store.add(entry, value)
            self._followed.append(_Followed(borrowing, entry))
            out_of_date.mark(store, entry, _mark_of(borrowing))
            value = store.take(entry, namespace)
        warnings = ("possibly torn, as its process died in code that used it",) if entry.torn else ()
        return Outcome(entry, value, _status("attached", borrowing), warnings)

    def _require_replaceable(self, name: str) -> None:
        if (old := self._store.entry(name)) is not None and not old.attached and not old.has_lost_name():
            raise Error(
                f"This workspace has a {name} of its own, which attaching would discard. "
                f"Add --as with another name, or %gpu free {name} first."
            )

    def _reuse(self, borrowing: Borrowing, name: str, namespace: Namespace | None) -> Outcome | None:
        """An object is always put together anew, as its private copies and attributes may have fallen behind."""
        with self._store.transaction():
            entry = self._store.entry(name)
            earlier = next((each.borrowing for each in self._followed if each.entry is entry), None)
            if entry is None or earlier is None or entry.is_object or entry.incomplete or earlier.change is not None:
                return None
            if not earlier.is_loan_of(borrowing) or entry.altered_dict() is not None:
                return None
            return Outcome(entry, self._store.take(entry, namespace), _status("reused, attached", borrowing))

    def _require_visible(self, borrowing: Borrowing) -> None:
        backend, facts = self._backend(), borrowing.facts
        for card in {span.block.card for span in spans_of([borrowing.entry])}:
            if foreign_entries.card_here(backend, card) is None:
                cause = "is on the host backend" if backend.name == "host" else "cannot see that card"
                raise Error(
                    f"{facts.title} lies on {card}, and this process {cause}. Restart it with "
                    f"CUDA_VISIBLE_DEVICES={card} and GPUWS_BACKEND=cuda, or use %gpu dump there and %gpu restore here."
                )

    def _reader_name(self) -> str | None:
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        keeper = self._store.keeper
        return (
            keeper.workspace_name if keeper.choice.kernel or not isinstance(script, str) else os.path.basename(script)
        )

    def _mapped(self, borrowing: Borrowing) -> list[Member]:
        """The entry's members on this process's own mappings. If they are dropped, so are those."""
        backend, source = self._backend(), borrowing.entry
        by_block: dict[Block, list[Span]] = {}
        for span in spans_of([source]):
            by_block.setdefault(span.block, []).append(span)
        memories: dict[Span, tuple[Span, Owner]] = {}
        for theirs, spans in by_block.items():
            # It gets an id of its own, since this process may be the owner too, or attach the block twice.
            card = foreign_entries.card_here(backend, theirs.card) or theirs.card
            block = Block(theirs.size, card, parked=theirs.parked, shareable=False, is_read_only=True)
            with uninterrupted():
                foreign_entries.map_block(backend, block, functools.partial(borrowing.descriptor, theirs.id))
                places = [(span.offset, span.nbytes) for span in spans]
                memories.update(zip(spans, self._store.blocks.admit_attached(block, places), strict=True))
        members = []
        for member in source.members:
            span, owner = memories[member.span]
            members.append(dataclasses.replace(member, span=span, checksum=None, held=owner, is_borrowed=False))
        return members

    def _object_on(self, borrowing: Borrowing, members: list[Member]) -> tuple[object, list[Member]]:
        """The object, and the members that it lies on."""
        blocks, skeleton = self._store.blocks, borrowing.entry.recording.skeleton
        memories = [blocks.bytes_of(member) for member in members]
        roles = [member.buffer.role if member.buffer else "data" for member in members]
        try:
            value, copied = put_together_attached(skeleton, memories, roles, self._private_copy, blocks.is_read_only)
        except Unloadable as error:
            raise Error(f"{borrowing.facts.title} cannot be attached in this process. {error}") from None
        shared = [member for position, member in enumerate(members) if position not in copied]
        for member in shared:  # Whatever it is to its owner, here the object lies on it.
            member.buffer = member.buffer and member.buffer._replace(is_copy=False)
        return value, shared

    def _private_copy(self, memory: Array) -> Array:
        if isinstance(memory, np.ndarray):
            return memory.copy()
        backend = self._backend()
        with backend.using(memory.device.id):
            copy = backend.xp.empty(memory.nbytes, np.uint8)
        backend.write(copy, memory)
        return copy

    def follow(self, may_wait: bool = True) -> None:
        """Mark the entries whose owners have moved on, and end the loans of those whose memory has gone."""
        if not self._followed or not self._following.acquire(blocking=may_wait):
            return
        notices = []
        try:
            with uninterrupted(), collection_paused():
                for followed in list(self._followed):
                    borrowing, entry = followed
                    if entry.state == "released":
                        borrowing.end()
                        self._followed.remove(followed)
                        continue
                    borrowing.follow(may_wait)
                    notices += self._note(entry, borrowing)
        finally:
            self._following.release()
        for notice in notices:
            self._notices.say(notice)

    def _note(self, entry: Entry, borrowing: Borrowing) -> list[str]:
        mark = _mark_of(borrowing)
        if mark is None and entry.is_object:  # Something here may have marked it, and only attaching again mends that.
            mark = entry.out_of_date
        if entry.attached == borrowing.facts and (entry.out_of_date == mark or not entry.is_current):
            return []
        with self._store.transaction():
            self._store.set_attached(entry, borrowing.facts)
            if not entry.is_current or entry.out_of_date == mark:
                return []
            out_of_date.mark(self._store, entry, mark)
        if mark is None or entry.has_lost_name():
            return []
        remedy = f"%gpu refresh {entry.name}" if entry.variable else "gpuws.attach"
        return [f"{entry.name} is out of date, as {mark.reason}. Its memory stays valid; {remedy} attaches it again."]

    def leave_to_parent(self) -> None:
        """A forked child keeps its mappings, and must not read the parent's connections or hold them open."""
        while self._followed:
            self._followed.pop().borrowing.end()


def _mark_of(borrowing: Borrowing) -> OutOfDate | None:
    if borrowing.change is not None:
        return OutOfDate(borrowing.change)
    theirs = borrowing.owners_mark
    return theirs and OutOfDate(f"it is so in {borrowing.facts.workspace}, where {theirs.reason}")


def _status(verb: str, borrowing: Borrowing) -> str:
    return f"{verb} read-only from {borrowing.facts.place}"
