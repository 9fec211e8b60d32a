"""Giving the workspace's entries, and the user's variables, the contents of saved ones."""

import contextlib
import math
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._entries import sharers
from .._entries.contents import Contents
from .._entries.descriptions import skeleton_of
from .._entries.entry import Entry, Member, OutOfDate, spans_of
from .._entries.intake import Intake
from .._entries.recorder import Recorder, footprint_of, recording_of
from .._entries.store import Store
from .._entries.stored_objects import held_by
from .._entries.surroundings import Surroundings
from .._errors import Error
from .._memory.backend import Array, Block
from .._memory.heap import Span
from .._memory.selection import LazyBackend
from .._process import identity, uninterrupted
from .._values import code
from .._values.buffers import Buffer
from .._values.object_ids import Containers
from .._values.overwriting import Overwriting
from .._values.skeleton import Parts, Unloadable
from .capture import Capturer, is_wrapped
from .saved import copy_spans, gpu_of, span_at


class Returned(NamedTuple):
    entry: Entry
    value: object


@dataclass
class _Job:
    saved: Entry
    entry: Entry | None = None  # The one of that name, if it can take the contents and stay the same entry.
    value: Any = None
    parts: Parts | None = None  # Of its object, if those are still good.
    containers: Containers | None = None  # It holds the ids of what was loaded, until that is recorded.
    is_wrapped: bool = False


class _Targets:
    """Where the bytes of each saved span go."""

    def __init__(self) -> None:
        self.spans: dict[Span, Span] = {}
        self.buffers: dict[Span, Buffer] = {}  # For those that go into a live object.
        self.holders: list[object] = []
        self.read_only: set[Block] = set()  # Attached memory, off which some tensors will have to move.
        self._taken: set[int] = set()

    def offer(self, source: Span, target: Span, buffer: Buffer | None = None) -> None:
        is_fit = (target.nbytes, target.block.card) == (source.nbytes, source.block.card)
        if is_fit and source not in self.spans and (target.address not in self._taken or not target.nbytes):
            self.spans[source] = target
            self._taken.add(target.address)
            if buffer is not None:
                self.buffers[source] = buffer


class PutBack:
    def __init__(
        self,
        store: Store,
        backend: LazyBackend,
        surroundings: Surroundings,
        capturer: Capturer,
        intake: Intake,
        contents: Contents,
        recorder: Recorder,
    ) -> None:
        self._store = store
        self._backend = backend
        self._surroundings = surroundings
        self._capturer = capturer
        self._intake = intake
        self._contents = contents
        self._recorder = recorder
        self._stands_for: dict[str, tuple[str, str]] = {}  # By name: an entry that was made here, and the saved one.

    def put_back(self, saved: list[Entry], may_take_memory: bool, pristine: Container[str] = ()) -> list[Returned]:
        """In place wherever that can be done. The memory of `saved` is mapped, and the caller keeps it alive.

        With `may_take_memory`, what has no place to go stays on that memory, as a dump's does. Otherwise it is copied.
        The `pristine` entries are as their declarations made them, and need checksums for this backend.
        """
        store, targets = self._store, _Targets()
        for entry in saved:
            _require_classes(entry)
        self._capturer.wait_for_device()
        jobs = [self._job_for(entry, targets) for entry in sorted(saved, key=lambda entry: entry.object is not None)]
        in_place = dict(targets.spans)
        homeless = [span for span in spans_of(saved) if span not in in_place]
        self._find_room(homeless, targets, may_take_memory, saved[0].name)
        touched = [job.entry for job in jobs if job.entry]
        idle = [entry for entry in touched if not entry.in_use]
        with uninterrupted():  # From the first write on, only finishing leaves the entries whole.
            store.set_in_use(idle, True)
            try:
                copy_spans(self._backend(), ((target, source) for source, target in targets.spans.items()))
                self._load_objects([job for job in jobs if job.saved.object], targets, in_place)
                returned = [self._commit(job, targets, job.saved.name in pristine) for job in jobs]
            except BaseException:
                for entry in touched:
                    store.mark_torn(entry)
                raise
            finally:
                store.set_in_use(idle, False)
        for attached in store.entries_on(targets.read_only):
            if attached.object and attached.is_current:
                store.set_out_of_date(attached, OutOfDate(f"putting {saved[0].name} back has moved it onto a copy"))
        entries = [entry for entry, _ in returned]
        others = [other for other in store.objects.live() if other not in entries]
        affected = store.entries_using(spans_of(entry for entry in entries if entry.object))
        affected += sharers.sharing_objects(map(skeleton_of, entries), others)
        for other in others:
            if other in affected:
                self._recorder.record(other, math.inf)
        self._recorder.note_taken(entries, self._surroundings.frontend.namespace)
        return returned

    def _job_for(self, saved: Entry, targets: _Targets) -> _Job:
        entry = self._store.entry(saved.name)
        if entry is None or entry.attached or (entry.object is None) != (saved.object is None):
            return _Job(saved)
        if entry.object is None:
            return self._job_for_arrays(saved, entry, targets)
        with contextlib.suppress(Error):  # An entry that cannot be loaded, or taken apart, is simply replaced.
            self._contents.put_together(entry)
            value = self._store.values.value_of(entry)
            job = _Job(saved, entry, value, is_wrapped=is_wrapped(entry))
            with contextlib.suppress(Error):
                job.parts = self._intake.take_apart(entry.name, value)
            self._offer_buffers(job, targets)
            return job
        return _Job(saved)

    def _job_for_arrays(self, saved: Entry, entry: Entry, targets: _Targets) -> _Job:
        def shape_of(entry: Entry) -> list[object]:
            return [(member.key, member.layout, member.span.block.card) for member in entry.members]

        # An entry that was declared since has other arrays, which the user may hold under other names.
        is_same = entry.id == saved.id or self._stands_for.get(entry.name) == (entry.id, saved.id)
        is_unseen = entry.is_waiting and self._store.entries_using(spans_of([entry])) == [entry]
        fits = (is_same or is_unseen) and not entry.incomplete and shape_of(entry) == shape_of(saved)
        if not fits or (arrays := self._store.values.arrays_of(entry)) is None:
            return _Job(saved)
        for old, member in zip(saved.members, entry.members, strict=True):
            targets.offer(old.span, member.span)
        return _Job(saved, entry, arrays)

    def _offer_buffers(self, job: _Job, targets: _Targets) -> None:
        """A saved buffer goes back under the very storage or array that it was taken from."""
        by_holder = {holder: buffer for buffer in (job.parts.buffers if job.parts else ()) for holder in buffer.holders}
        for member in job.saved.members:
            buffer = by_holder.get(member.buffer.holder or "") if member.buffer else None
            if buffer is not None and (read_only := self._store.blocks.attached_at(buffer.address)):
                targets.read_only.add(read_only)
            elif buffer is not None and member.layout.nbytes == member.span.nbytes:
                target = span_at(self._backend(), buffer.address, buffer.nbytes, buffer.device)
                targets.offer(member.span, target, buffer)

    def _find_room(self, sources: list[Span], targets: _Targets, may_take_memory: bool, name: str) -> None:
        if may_take_memory:
            targets.spans.update(zip(sources, sources, strict=True))
            return
        for device in set(map(gpu_of, sources)):
            group = [span for span in sources if gpu_of(span) == device]
            memories = self._intake.allocate_spans(name, [span.nbytes for span in group], device)
            targets.spans.update(zip(group, (span for span, _ in memories), strict=True))
            targets.holders.append(memories)

    def _load_objects(self, jobs: list[_Job], targets: _Targets, in_place: Container[Span]) -> None:
        def memory_of(span: Span) -> Array:
            buffer = targets.buffers.get(span)
            return self._store.blocks.view(targets.spans[span]) if buffer is None else buffer.as_bytes()

        live, is_read_only = [job.parts for job in jobs if job.parts], self._store.blocks.attached_at
        overwriting = Overwriting(
            {node for parts in live for node in parts.writable_arrays(is_read_only)},
            {key: container for parts in live for key, container in parts.containers.by_id.items()},
        )
        for job in sorted(jobs, key=lambda job: -sharers.generation_of(job.saved)):
            skeleton, members = skeleton_of(job.saved), job.saved.members
            if job.parts is not None:
                job.parts.clear_gradients()
                if job.parts.skeleton == skeleton and all(member.span in in_place for member in members):
                    overwriting.done.update(job.parts.nodes, job.parts.containers.by_id)  # Only buffers had changed.
                    continue
            memories = [member.part_of(memory_of(member.span)) for member in members]
            try:
                (job.value, job.containers), job.parts = overwriting.load(skeleton, memories), None
            except Unloadable as error:
                raise Error(f"{job.saved.name} cannot be put back. {error}") from None

    def _commit(self, job: _Job, targets: _Targets, is_pristine: bool) -> Returned:
        store, saved, namespace = self._store, job.saved, self._surroundings.frontend.namespace
        entry = (
            self._commit_object(job, is_pristine) if saved.object else self._commit_arrays(job, targets, is_pristine)
        )
        keeps_wrapper = job.is_wrapped and is_wrapped(entry)
        binds = namespace is not None and saved.name.isidentifier() and not keeps_wrapper
        with store.transaction():
            if saved.kept and not entry.kept:
                store.set_kept(entry, True)
            value = store.take(entry, namespace if binds else None, hold=namespace is None and job.entry is None)
            store.keeper.sync()
        return Returned(entry, value)

    def _commit_arrays(self, job: _Job, targets: _Targets, is_pristine: bool) -> Entry:
        store, backend, saved, entry = self._store, self._backend(), job.saved, job.entry
        if entry is None:
            placed = [Member(m.key, m.layout, targets.spans[m.span], None) for m in saved.members]
            entry = store.add(Entry(saved.name, placed, saved.origin, kept=saved.kept))
            job.value = store.arrays_of(entry)
        elif entry.variable and (altered := entry.altered_dict()) is not None:
            members = dict(zip((member.key for member in entry.members), job.value, strict=True))
            if identity(altered) == entry.variable.identity:
                altered.clear()
                altered.update(members)
            else:
                entry.variable.namespace[entry.name] = members
        if entry.id != saved.id:
            self._stands_for[entry.name] = entry.id, saved.id
        checksums = map(backend.checksum, job.value) if is_pristine else (member.checksum for member in saved.members)
        store.reset(entry, saved, list(checksums))
        return entry

    def _commit_object(self, job: _Job, is_pristine: bool) -> Entry:
        store, saved, entry, value = self._store, job.saved, job.entry, job.value
        footprint = entry and held_by(entry).footprint
        parts = job.parts or self._intake.take_apart(saved.name, value)
        housed = self._intake.house(
            saved.name, parts, entry.members if entry else (), footprint.copies if footprint else {}
        )
        lineage, members = held_by(saved).lineage, housed.members
        known = {member.key: member.checksum for member in saved.members}
        checksums = [known.get(member.key) for member in members]
        if is_pristine:
            own = [m for m in members if all(user.name == saved.name for user in store.entries_using([m.span]))]
            lineage = lineage._replace(pristine=self._contents.pristine(value, parts.skeleton, members, own))
            checksums = [member.checksum for member in members]
        recording, footprint = self._recorder.ahead_of_waiting(recording_of(value, housed), entry), footprint_of(housed)
        with store.transaction():
            if entry is None or not entry.is_current:
                entry = Entry(saved.name, members, saved.origin, recording, lineage, kept=saved.kept)
                entry.footprint = footprint
                store.add(entry, value)
            else:
                store.objects.set_value(entry, value)
                store.objects.record(entry, recording, members, footprint)
                store.objects.set_lineage(entry, lineage._replace(born=entry.born))
            store.reset(entry, saved, checksums)
        return entry


def _require_classes(saved: Entry) -> None:
    """Asked before anything is overwritten."""
    for module, name in saved.object.lineage.live_classes if saved.object else ():
        if module == "__main__" and code.look_up(module, name) is None:
            raise Error(f"{saved.name} needs {name}, which is not defined yet. Run the cell that defines it first.")
