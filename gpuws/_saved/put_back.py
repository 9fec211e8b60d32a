"""Giving the workspace's entries, and the user's variables, the contents of saved ones."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._entries import sharers
from .._entries.contents import Contents
from .._entries.entry import Entry, Namespace, OutOfDate, spans_of
from .._entries.intake import Intake
from .._entries.recorder import Recorder, footprint_of, recording_of
from .._entries.session import Session
from .._entries.store import Store
from .._errors import Error
from .._memory.backend import Array, Block
from .._memory.heap import Span
from .._memory.selection import LazyBackend
from .._process import identity, uninterrupted
from .._values import object_ids
from .._values.buffers import Buffer
from .._values.header import header_of
from .._values.object_ids import Containers
from .._values.overwriting import Overwriting, rehearse
from .._values.skeleton import Parts, Unloadable
from .capture import GRADIENTS, Capturer, gradients_in, is_wrapped
from .saved import copy_spans, gpu_of, saved_copy, span_at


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
    is_entry: bool = True  # Otherwise it is an ordinary variable, or gradients.
    goes_on_waiting: bool = False

    @property
    def needs_loading(self) -> bool:
        return self.saved.is_object and (self.value is not None or not self.goes_on_waiting)

    def differs_only_in_bytes(self, in_place: Container[Span]) -> bool:
        is_same = self.parts is not None and self.parts.skeleton == self.saved.recording.skeleton
        return is_same and all(member.span in in_place for member in self.saved.members)


@contextlib.contextmanager
def _naming(job: _Job) -> Iterator[None]:
    try:
        yield
    except Unloadable as error:
        raise Error(f"{job.saved.name} cannot be put back. {error}") from None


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
        session: Session,
        capturer: Capturer,
        intake: Intake,
        contents: Contents,
        recorder: Recorder,
    ) -> None:
        self._store = store
        self._backend = backend
        self._session = session
        self._capturer = capturer
        self._intake = intake
        self._contents = contents
        self._recorder = recorder
        self._stands_for: dict[str, tuple[str, str]] = {}  # By name: an entry that was made here, and the saved one.

    def put_back(
        self,
        saved: list[Entry],
        *,
        variables: Container[str] = (),
        namespace: Namespace | None = None,
        keep_waiting: bool = False,
        may_take_memory: bool = False,
        pristine: Container[str] = (),
    ) -> list[Returned]:
        """In place wherever that can be done. The memory of `saved` is mapped, and the caller keeps it alive.

        With `may_take_memory`, what has no place to go stays on that memory, as a dump's does. Otherwise it is copied.
        The `pristine` entries are as their declarations made them, and need checksums for this backend.
        """
        store, namespace = self._store, self._session.namespace if namespace is None else namespace
        self._capturer.wait_for_device()
        jobs, targets = self._plan(saved, variables, namespace, keep_waiting)
        if unsettled := [job.entry for job in jobs if job.entry and self._has_buffers_to_move(job)]:
            del jobs, targets  # They hold those buffers, which could then not move.
            for entry in unsettled:
                self._recorder.record(entry, math.inf)
            jobs, targets = self._plan(saved, variables, namespace, keep_waiting)
        in_place = dict(targets.spans)
        for job in jobs:
            self._find_room(job.saved, targets, may_take_memory)
        copy_spans(self._backend(), {source: new for source, new in targets.spans.items() if source not in in_place})
        self._rehearse(jobs, targets, in_place)
        touched = [job.entry for job in jobs if job.entry]
        idle = [entry for entry in touched if not entry.in_use]
        with uninterrupted():  # From the first write on, only finishing leaves the entries whole.
            store.set_in_use(idle, True)
            try:
                copy_spans(self._backend(), in_place)
                self._load_objects([job for job in jobs if job.needs_loading], targets, in_place)
                returned = [self._commit(job, targets, namespace, job.saved.name in pristine) for job in jobs]
            except BaseException:
                for entry in touched:
                    store.mark_torn(entry)
                raise
            finally:
                store.set_in_use(idle, False)
        self._tell_others([each.entry for each in returned], targets)
        taken = [each.entry for each, job in zip(returned, jobs, strict=True) if job.is_entry]
        self._recorder.note_taken([entry for entry in taken if not entry.is_waiting], namespace)
        return [each for each in returned if not each.entry.name.startswith(GRADIENTS)]

    def pair_arrays(self, saved: list[Entry]) -> None:
        """Have the present entries of these names take the saved arrays in place, although they were declared since."""
        pairs = ((self._store.entry(each.name), each) for each in saved)
        self._stands_for |= {each.name: (entry.id, each.id) for entry, each in pairs if entry}

    def _tell_others(self, entries: list[Entry], targets: _Targets) -> None:
        """Entries that were not put back may share with those that were."""
        store = self._store
        for attached in store.entries_on(targets.read_only):
            if attached.is_object and attached.is_current:
                store.set_out_of_date(attached, OutOfDate(f"putting {entries[0].name} back has moved it onto a copy"))
        others = [other for other in store.live_objects() if other not in entries]
        affected = store.entries_using(spans_of(entry for entry in entries if entry.is_object and entry.is_current))
        affected += sharers.sharing_objects((entry.recording.skeleton for entry in entries), others)
        for other in others:
            if other in affected:
                self._recorder.record(other, math.inf)

    def _plan(
        self, saved: list[Entry], variables: Container[str], namespace: Namespace | None, keep_waiting: bool
    ) -> tuple[list[_Job], _Targets]:
        """Nothing is written yet. Arrays come first, as objects may lie on them, and gradients last."""
        jobs, targets = dict[str, _Job](), _Targets()
        for each in sorted(saved, key=lambda entry: (entry.name.startswith(GRADIENTS), entry.is_object)):
            if each.name.startswith(GRADIENTS):
                if (owner := jobs.get(each.name.removeprefix(GRADIENTS))) and owner.needs_loading:
                    jobs[each.name] = self._job_for_value(each, owner.parts and gradients_in(owner.parts), targets)
            elif each.name not in variables:
                jobs[each.name] = self._job_for_entry(each, targets, keep_waiting)
            elif not keep_waiting:
                jobs[each.name] = self._job_for_value(each, (namespace or {}).get(each.name), targets)
        return list(jobs.values()), targets

    def _has_buffers_to_move(self, job: _Job) -> bool:
        """Those that it has gained in this cell, as an optimizer does. Left outside, they would be held twice."""
        find = self._store.blocks.span_finder()
        buffers = job.parts.buffers if job.parts and job.entry and job.entry.in_use else ()
        return any(find(buffer.address) is None and buffer.can_move() for buffer in buffers)

    def _job_for_value(self, saved: Entry, value: object, targets: _Targets) -> _Job:
        job = _Job(saved, value=value, is_entry=False)
        with contextlib.suppress(Error):
            parts = self._intake.take_apart(saved.name, value)
            if not header_of(parts.skeleton).ids().isdisjoint(header_of(saved.recording.skeleton).ids()):
                job.parts = parts
                self._offer_buffers(job, targets)
        return job

    def _job_for_entry(self, saved: Entry, targets: _Targets, keep_waiting: bool) -> _Job:
        entry = self._store.entry(saved.name)
        job = _Job(saved, goes_on_waiting=keep_waiting and (entry is None or entry.is_waiting))
        if entry is None or entry.attached or entry.is_object != saved.is_object:
            return job
        if not job.goes_on_waiting:
            with contextlib.suppress(Error):  # It may share lists with live entries, which only loading it finds.
                self._contents.put_together(entry)
        with contextlib.suppress(Error):  # An entry that cannot be mapped, or taken apart, is simply replaced.
            self._store.map(entry)
            if not entry.is_object:
                self._offer_arrays(job, entry, targets)
            elif entry.reference is None:
                self._offer_waiting_buffers(job, entry, targets)
            else:
                job.value, job.entry, job.is_wrapped = self._store.value_of(entry), entry, is_wrapped(entry)
                job.parts = self._intake.take_apart(entry.name, job.value)
                self._offer_buffers(job, targets)
        return job

    def _offer_arrays(self, job: _Job, entry: Entry, targets: _Targets) -> None:
        def shape_of(entry: Entry) -> list[object]:
            return [(member.key, member.layout, member.span.block.card) for member in entry.members]

        # An entry that was declared since has other arrays, which the user may hold under other names.
        saved = job.saved
        is_same = entry.id == saved.id or self._stands_for.get(entry.name) == (entry.id, saved.id)
        is_unseen = entry.is_waiting and self._store.entries_using(spans_of([entry])) == [entry]
        fits = (is_same or is_unseen) and not entry.incomplete and shape_of(entry) == shape_of(saved)
        if fits and (arrays := self._store.arrays_of(entry)) is not None:
            job.entry, job.value = entry, arrays
            for old, member in zip(saved.members, entry.members, strict=True):
                targets.offer(old.span, member.span)

    def _offer_waiting_buffers(self, job: _Job, entry: Entry, targets: _Targets) -> None:
        """The same as for a live object, by the holders that were recorded."""
        own = [m for m in entry.members if m.buffer and not m.buffer.is_copy and m.layout.nbytes == m.span.nbytes]
        by_holder = {member.buffer.holder: member.span for member in own if member.buffer and member.buffer.holder}
        job.entry = entry
        for member in job.saved.members:
            if member.buffer and member.buffer.holder in by_holder:
                targets.offer(member.span, by_holder[member.buffer.holder])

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

    def _find_room(self, saved: Entry, targets: _Targets, may_take_memory: bool) -> None:
        """Each value gets blocks of its own, so that they go back with it."""
        sources = [span for span in spans_of([saved]) if span not in targets.spans]
        if may_take_memory:
            targets.spans.update(zip(sources, sources, strict=True))
            return
        for device in set(map(gpu_of, sources)):
            group = [span for span in sources if gpu_of(span) == device]
            memories = self._intake.allocate_spans(saved.name, [span.nbytes for span in group], device)
            targets.spans.update(zip(group, (span for span, _ in memories), strict=True))
            targets.holders.append(memories)

    def _memories(self, job: _Job, targets: _Targets) -> list[Array]:
        def memory_of(span: Span) -> Array:
            buffer = targets.buffers.get(span)
            return self._store.blocks.view(targets.spans[span]) if buffer is None else buffer.as_bytes()

        return [member.part_of(memory_of(member.span)) for member in job.saved.members]

    def _rehearse(self, jobs: list[_Job], targets: _Targets, in_place: Container[Span]) -> None:
        """If anything live is to be overwritten, see first that everything loads."""
        for job in jobs if in_place or any(job.value is not None for job in jobs) else ():
            if job.needs_loading and not job.differs_only_in_bytes(in_place):
                with _naming(job):
                    rehearse(job.saved.recording.skeleton, self._memories(job, targets))

    def _load_objects(self, jobs: list[_Job], targets: _Targets, in_place: Container[Span]) -> None:
        live, is_read_only = [job.parts for job in jobs if job.parts], self._store.blocks.attached_at
        overwriting = Overwriting(
            {node for parts in live for node in parts.writable_arrays(is_read_only)},
            {key: container for parts in live for key, container in parts.containers.by_id.items()},
        )
        for job in sorted(jobs, key=lambda job: -sharers.generation_of(job.saved)):
            if job.parts is not None:
                job.parts.clear_gradients()
                if job.differs_only_in_bytes(in_place):
                    overwriting.done.update(job.parts.nodes, job.parts.containers.by_id)
                    continue
            with _naming(job):
                loaded = overwriting.load(job.saved.recording.skeleton, self._memories(job, targets))
            (job.value, job.containers), job.parts = loaded, None

    def _commit(self, job: _Job, targets: _Targets, namespace: Namespace | None, is_pristine: bool) -> Returned:
        store, saved = self._store, job.saved
        if not job.is_entry:
            self._commit_value(job, namespace)
            return Returned(saved, job.value)
        if not saved.is_object and (job.entry or not job.goes_on_waiting):
            entry = self._commit_arrays(job, targets, is_pristine)
        elif job.needs_loading:
            entry = self._commit_object(job, is_pristine)
        else:
            entry = self._commit_waiting(job, targets)
        keeps_wrapper = job.is_wrapped and is_wrapped(entry)
        binds = namespace is not None and saved.name.isidentifier() and not keeps_wrapper
        with store.transaction():
            if saved.kept and not entry.kept:
                store.set_kept(entry, True)
            hold = namespace is None and job.entry is None
            value = None if job.goes_on_waiting else store.take(entry, namespace if binds else None, hold)
            store.keeper.sync()
        return Returned(entry, value)

    def _commit_value(self, job: _Job, namespace: Namespace | None) -> None:
        name = job.saved.name
        if name.startswith(GRADIENTS):
            tensors: list[Any] = list(map(object_ids.find, job.value))
            for tensor, gradient in zip(tensors, job.value.values(), strict=True):
                tensor.grad = gradient
            return
        if namespace is not None:
            namespace[name] = job.value
        if job.containers is not None:
            self._capturer.hold_containers(job.saved, job.value, job.containers)

    def _commit_waiting(self, job: _Job, targets: _Targets) -> Entry:
        """The entry is as if it had been recorded at that moment, just before a restart."""
        store, entry, saved = self._store, job.entry, saved_copy(job.saved, targets.spans)
        if entry is None:
            store.add_waiting(entry := dataclasses.replace(saved, id=os.urandom(8).hex()))
            self._stands_for[entry.name] = entry.id, saved.id
            return entry
        for member in saved.members:
            member.held = member.span.owner()
        with store.transaction():
            store.record(entry, saved.recording, saved.members, None)
            store.set_lineage(entry, saved.lineage._replace(born=entry.born))
            store.reset(entry, saved, [member.checksum for member in saved.members])
        return entry

    def _commit_arrays(self, job: _Job, targets: _Targets, is_pristine: bool) -> Entry:
        store, backend, saved, entry = self._store, self._backend(), job.saved, job.entry
        if entry is None:
            entry = store.add(
                Entry(saved.name, saved_copy(saved, targets.spans).members, saved.origin, kept=saved.kept)
            )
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
        checksums = backend.checksums(job.value) if is_pristine else [member.checksum for member in saved.members]
        store.reset(entry, saved, list(checksums))
        return entry

    def _commit_object(self, job: _Job, is_pristine: bool) -> Entry:
        store, saved, entry, value = self._store, job.saved, job.entry, job.value
        footprint = entry and entry.footprint
        parts = job.parts or self._intake.take_apart(saved.name, value)
        housed = self._intake.house(
            saved.name, parts, entry.members if entry else (), footprint.copies if footprint else {}
        )
        lineage, members = saved.lineage, housed.members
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
                store.set_value(entry, value)
                store.record(entry, recording, members, footprint)
                store.set_lineage(entry, lineage._replace(born=entry.born))
            store.reset(entry, saved, checksums)
        return entry
