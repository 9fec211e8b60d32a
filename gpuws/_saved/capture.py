"""Choosing the entries that a checkpoint or a dump takes, and finding what each consists of now.

Nothing that is live is moved or recorded here, so it can be done in the middle of a cell.
"""

import math
import os
import time
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import xxhash

from .._data.transfers import Transfers
from .._entries import reach, sharers
from .._entries.entry import Entry, Member, Namespace, Origin, refuse_on_cluster, require_own, spans_of
from .._entries.intake import Intake, facts_of
from .._entries.recording import Lineage, Recording
from .._entries.store import Store
from .._errors import Error
from .._memory import dtypes
from .._memory.backend import bytes_layout, layout_of
from .._memory.heap import Span
from .._memory.scans import FORMATS, Scan
from .._memory.selection import LazyBackend
from .._process import identity
from .._units import MiB
from .._values import conversion, object_ids
from .._values.header import split
from .._values.object_ids import Containers
from .._values.regions import place_of
from .._values.skeleton import Parts
from .saved import by_place, saved_copy, span_at, with_sharers_among

GRADIENTS = "~gradients of "  # With a name, it is what a checkpoint calls the gradients of that value's tensors.

# A list or dict has an id, by which it is put back in place, only while it is held. An automatic checkpoint holds
# those of small values alone: a loop such as `params = step(params)` must not find its old arrays kept alive.
_MOST_HELD_BYTES = 16 * MiB


@dataclass
class Captured:
    entries: list[Entry] = field(default_factory=list)  # Their members lie on the live memory.
    variables: frozenset[str] = frozenset()  # The names among them that are ordinary variables.
    rebound: set[str] = field(default_factory=set)  # The entries for which a variable's new value was taken.
    holders: list[object] = field(default_factory=list)  # They keep that memory alive.
    outside: dict[tuple[int, int], Span] = field(default_factory=dict)  # What stands for memory of no entry.


class Survey(NamedTuple):
    """What one read of some captured values shows."""

    entries: list[Entry]
    checksums: dict[Span, int]
    non_finite: dict[str, int]  # The worst that each array or buffer holds, by its title, unless all is finite.

    @property
    def nbytes(self) -> int:
        return sum(span.nbytes for span in self.checksums)

    @property
    def digests(self) -> dict[str, str]:
        """By name. They go by contents alone, and not by which objects hold those."""
        return {entry.name: self._digest(entry) for entry in self.entries}

    def _digest(self, entry: Entry) -> str:
        facts: list[object] = [(member.layout, member.start, self.checksums[member.span]) for member in entry.members]
        if not (skeleton := entry.recording.skeleton):
            return xxhash.xxh3_128_hexdigest(repr([*facts, *(member.key for member in entry.members)]).encode())
        header, body = split(skeleton)
        return xxhash.xxh3_128_hexdigest(repr([facts, header.regions, header.small_memories]).encode() + body.read())


def is_wrapped(entry: Entry) -> bool:
    """Whether the entry's variable now holds something built round its object, as a compiled module is."""
    if entry.reference is None or entry.variable is None or entry.is_bound():
        return False
    return identity(entry.value()) in reach.reach_from([entry.variable_value()]).identities


def is_rebound(entry: Entry) -> bool:
    """Whether the variable of a kept entry has been given another value, which is then where the work is."""
    variable, value = entry.variable, entry.variable_value()
    if not entry.kept or variable is None or entry.name not in variable.namespace:
        return False
    if conversion.slip_in(value) and not (entry.is_object and conversion.slip_in(entry.value())):
        return False  # As after `model = None`. An entry that is itself text or None may be given another such value.
    return not entry.is_exactly(value) and not is_wrapped(entry)


def gradients_in(parts: Parts, taken: Container[str] = ()) -> dict[str, Any]:
    """Each by the lasting id of its tensor, unless that is `taken`."""
    tensors: dict[str, Any] = {node: object_ids.find(node) for node, _ in parts.parameters if node not in taken}
    return {node: tensor.grad for node, tensor in tensors.items() if tensor.grad is not None}


def _title_of(entry: Entry, member: Member) -> str:
    if member.key is None or member.key == entry.name:
        return entry.name
    if not entry.is_object:
        return f"{entry.name}[{member.key!r}]"
    return f"{entry.name}{member.key}" if str(member.key).startswith("[") else f"{entry.name}.{member.key}"


def _is_small(saved: Entry) -> bool:
    return sum(member.layout.nbytes for member in saved.members) <= _MOST_HELD_BYTES


def _stand_in(name: str) -> Entry:
    """What an ordinary variable is saved as."""
    return Entry(name, [], Origin(None, "__main__"), Recording("object", b""), Lineage(time.time()))


class Capturer:
    def __init__(self, store: Store, backend: LazyBackend, transfers: Transfers, intake: Intake) -> None:
        self._store = store
        self._backend = backend
        self._transfers = transfers
        self._intake = intake
        self._last_members: dict[str, list[Member]] = {}  # By name.
        self._containers: dict[str, tuple[int, Containers]] = {}  # By variable, with the identity of its value.

    def choose(self, names: Iterable[object], only_kept: bool) -> list[Entry]:
        """The named entries, or else all or the kept ones, with whatever shares memory or objects with them."""
        store = self._store
        store.refresh()
        present = self._present()
        chosen = [store.entry(name) if isinstance(name, str) else None for name in names]
        store.require(name for name, entry in zip(names, chosen, strict=True) if entry not in present)
        require_own(filter(None, chosen), "checkpointed or dumped")
        refuse_on_cluster(chosen, "copied")
        return self.with_sharers(list(filter(None, chosen)) or [e for e in present if e.kept or not only_kept])

    def _present(self) -> dict[Entry, None]:
        return dict.fromkeys(e for e in self._store.current() if not e.has_lost_name() or is_wrapped(e))

    def with_sharers(self, entries: Iterable[Entry]) -> list[Entry]:
        """Those that are attached, or lie on a cluster, are left out."""
        self._store.load(chosen := [entry for entry in entries if not entry.attached and not entry.spread])
        return with_sharers_among(chosen, (e for e in self._present() if not e.attached and not e.spread))

    def can_wait(self) -> bool:
        """False within a graph capture, in a forked child, and after a fatal CUDA error."""
        backend = self._backend()
        return not backend.fatal_error() and all(map(backend.fence, backend.active_devices()))

    def wait_for_device(self) -> None:
        backend = self._backend()
        if not all(self._transfers.wait_idle(device, math.inf) for device in backend.active_devices()):
            backend.require_no_fatal_error()
            raise Error("This must wait for the device, so do it outside any graph capture or forked child.")

    def capture(
        self,
        entries: list[Entry],
        variables: Mapping[str, object] = {},
        *,
        is_automatic: bool = False,
        gradients: bool = False,
    ) -> Captured:
        """It reads no buffer, so the device goes on with its work meanwhile.

        Where a kept name has been rebound, the user's own copies take the variable's value.
        """
        if not self.can_wait():
            self.wait_for_device()
        entries = [entry for entry in entries if entry.name not in variables]
        self._store.load(entries)
        captured, values = Captured(variables=frozenset(variables)), dict[Entry, object]()
        for entry in entries:
            if entry.altered_dict() is not None if is_automatic else is_rebound(entry):
                captured.rebound.add(entry.name)
                values[entry] = entry.variable_value()
            elif entry.state == "live" and entry.reference is not None:
                values[entry] = entry.value()
        values |= {_stand_in(name): value for name, value in variables.items()}
        parts = self._take_apart(values, gradients)
        find_span, chosen = self._store.blocks.span_finder(), set(spans_of(entries))

        def find_chosen(address: int) -> Span | None:  # A variable may be one batch of a vast entry.
            return span if (span := find_span(address)) in chosen else None

        for entry in dict.fromkeys((*entries, *parts)):
            if entry in parts:
                find = find_span if self._store.entry(entry.name) is entry else find_chosen
                saved = self._of_object(entry, type(values.get(entry, {})).__name__, parts[entry], find, captured)
                if entry.name in variables:
                    self.hold_containers(saved, values[entry], parts[entry].containers)
                elif entry.reference and entry.name not in captured.rebound and (not is_automatic or _is_small(saved)):
                    entry.reference.loaded = parts[entry].containers  # Until it is next recorded.
            elif entry in values:
                saved = self._of_array(entry, values[entry], captured)
            else:
                with self._store.transaction():
                    self._store.map(entry)
                    saved = saved_copy(entry)
                    captured.holders.append([member.span.owner() for member in saved.members])
            captured.entries.append(saved)
        return captured

    def _take_apart(self, values: dict[Entry, Any], gradients: bool) -> dict[Entry, Parts]:
        """All but the plain arrays that the variables of array entries now hold."""
        take_apart, array_type = self._intake.take_apart, self._backend().xp.ndarray
        parts = {
            entry: take_apart(entry.name, value)
            for entry, value in values.items()
            if entry.is_object or type(value) is not array_type or dtypes.remedy_for(value.dtype)
        }
        for entry in [entry for entry, each in parts.items() if each.containers.has_new_sharer]:
            parts[entry] = take_apart(entry.name, values[entry])  # A later value has a view of one of its arrays.
        taken: set[str] = set()
        for entry, each in list(parts.items()) if gradients else ():
            if found := gradients_in(each, taken):
                taken.update(found)
                parts[_stand_in(GRADIENTS + entry.name)] = take_apart(f"the gradients of {entry.name}", found)
        return parts

    def _of_array(self, entry: Entry, value: Any, captured: Captured) -> Entry:
        backend, saved, layout = self._backend(), saved_copy(entry), layout_of(value)
        captured.holders.append(array := backend.xp.asarray(value, layout.dtype, layout.order))
        address, device = place_of(array)
        saved.members = [Member(None, layout, span_at(backend, address, layout.nbytes, device), None)]
        # This is not the entry's own array, so a rollback must not write to that.
        saved.incomplete, saved.id = False, os.urandom(8).hex()
        return saved

    def _of_object(
        self, entry: Entry, kind: str, parts: Parts, find: Callable[[int], Span | None], captured: Captured
    ) -> Entry:
        """An entry as it would be if it had been recorded with these parts, which stay where they lie."""
        saved = entry.copy(self._members(entry, parts, find, captured))
        skeleton = sharers.ahead_of_waiting(parts.skeleton, entry, self._store.object_entries())
        if entry.name in captured.rebound:
            saved.lineage = entry.lineage._replace(pristine=None)
            saved.incomplete, saved.id = False, entry.id if entry.is_object else os.urandom(8).hex()
        else:
            declared = {member.key: member.checksum for member in entry.members}
            for member in saved.members:
                member.checksum = declared.get(member.key)
        saved.recording = Recording(kind, skeleton, tuple(parts.left_out))
        return saved

    def _members(
        self, entry: Entry, parts: Parts, find: Callable[[int], Span | None], captured: Captured
    ) -> list[Member]:
        captured.holders.append(parts)
        members, marks = [], list[tuple[str | Span, int]]()
        for buffer in parts.buffers:
            if (holder := next(iter(buffer.holders), None)) is None:
                captured.holders.append(buffer.as_bytes())  # This waits for a library that computes in the background.
            place, span = (buffer.address, buffer.nbytes), find(buffer.address)
            if span is None or sum(place) > span.address + span.nbytes:
                span = captured.outside.get(place) or span_at(self._backend(), *place, buffer.device)
                captured.outside[place] = span
            members.append(Member(None, bytes_layout(buffer.nbytes), span, None, start=buffer.address - span.address))
            marks.append((holder or span, buffer.nbytes))
        # Finding the paths of buffers takes a second traversal, so it is done only if some buffer is new.
        for earlier in (self._last_members.get(entry.name, []), entry.members):
            known = {(m.buffer.holder or m.span, m.layout.nbytes): (m.key, m.buffer) for m in earlier if m.buffer}
            if len(known) == len(earlier) == len(members) and known.keys() == set(marks):
                described = [known[mark] for mark in marks]
                break
        else:
            described = [(buffer.path, facts_of(buffer, False)) for buffer in parts.buffers]
        for member, (key, facts) in zip(members, described, strict=True):
            member.key, member.buffer = key, facts._replace(is_copy=False) if facts.is_copy else facts
        self._last_members[entry.name] = members
        return members

    def hold_containers(self, saved: Entry, value: object, containers: Containers) -> None:
        """Those of an ordinary variable, for as long as it has this value."""
        if _is_small(saved):
            containers.bases = set()  # What it has views of is no concern of the entries that are recorded later.
            self._containers[saved.name] = identity(value), containers

    def forget_replaced(self, namespace: Namespace) -> None:
        """Let go of what is known of the values that these variables no longer hold."""
        for name, (known, _) in list(self._containers.items()):
            if name not in namespace or identity(namespace[name]) != known:
                self._containers.pop(name, None)
        for name in [name for name in list(self._last_members) if name not in namespace]:
            if not self._store.entry(name):
                self._last_members.pop(name, None)

    def survey(self, captured: Captured, numbers_too: bool = False) -> Survey:
        """Wait for the device, and read every buffer once. `numbers_too` looks for NaNs and infinities meanwhile."""
        self.wait_for_device()
        floats: dict[Span, dict[Scan, tuple[Entry, Member]]] = {span: {} for span in spans_of(captured.entries)}
        for entry in captured.entries if numbers_too else ():
            for member in entry.members:
                if format := FORMATS.get(member.buffer.dtype if member.buffer else member.layout.dtype.name):
                    scan = Scan(member.span.address + member.start, member.layout.nbytes, format)
                    floats[member.span].setdefault(scan, (entry, member))
        survey = Survey(captured.entries, dict.fromkeys(floats, 0), {})
        for (card, device), spans in by_place(floats).items():
            scans = [(span, scan) for span in spans for scan in floats[span]]
            covered = {span for span, scan in scans if scan.nbytes == span.nbytes}
            scans += [(span, Scan(span.address, span.nbytes)) for span in spans if span not in covered]
            results = self._backend().serving(card).scan(device, [scan for _, scan in scans])
            for (span, scan), (checksum, worst) in zip(scans, results, strict=True):
                if scan.nbytes == span.nbytes:
                    survey.checksums[span] = checksum
                if worst:
                    survey.non_finite[_title_of(*floats[span][scan])] = worst
        return survey
