"""Choosing the entries that a checkpoint or a dump takes, and finding what each consists of now."""

import math
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._data.transfers import Transfers
from .._entries import reach
from .._entries.descriptions import skeleton_of
from .._entries.entry import Entry, Member, refuse_on_cluster, require_own
from .._entries.held_object import Lineage, Recording
from .._entries.intake import Intake, facts_of
from .._entries.recorder import Recorder
from .._entries.store import Store
from .._errors import Error
from .._memory import dtypes
from .._memory.backend import bytes_layout, layout_of
from .._memory.heap import Span
from .._memory.selection import LazyBackend
from .._process import identity
from .._values import conversion
from .._values.header import header_of
from .._values.regions import place_of
from .saved import saved_copy, span_at, with_sharers_among


class Captured(NamedTuple):
    entries: list[Entry]  # Their members lie on the live memory.
    from_variables: set[str]  # Those for which a variable's new value was taken.
    holders: list[object]  # They keep that memory alive.


def is_wrapped(entry: Entry) -> bool:
    """Whether the entry's variable now holds something built round its object, as a compiled module is."""
    if entry.object is None or entry.variable is None or entry.is_bound() or entry.object.reference is None:
        return False
    return identity(entry.object.value()) in reach.reach_from([entry.variable_value()]).identities


def is_rebound(entry: Entry) -> bool:
    """Whether the variable of a kept entry has been given another value, which is then where the work is."""
    variable, value = entry.variable, entry.variable_value()
    if not entry.kept or variable is None or entry.name not in variable.namespace:
        return False
    if conversion.slip_in(value) and not (entry.object and conversion.slip_in(entry.object.value())):
        return False  # As after `model = None`. An entry that is itself text or None may be given another such value.
    return not entry.is_exactly(value) and not is_wrapped(entry)


def _refuse_writable_files(entries: list[Entry]) -> None:
    for entry in entries:
        if files := header_of(skeleton_of(entry)).writable_files:
            raise Error(
                f"{entry.name} maps {files[0]} for writing, and a rollback could not undo changes to that file, so no "
                'checkpoint was taken. Open it with mode="r", hold np.array(...) of it, or name only other entries.'
            )


class Capturer:
    def __init__(
        self, store: Store, backend: LazyBackend, transfers: Transfers, intake: Intake, recorder: Recorder
    ) -> None:
        self._store = store
        self._backend = backend
        self._transfers = transfers
        self._intake = intake
        self._recorder = recorder

    def choose(self, names: Iterable[object], only_kept: bool) -> list[Entry]:
        """The named entries, or else all or the kept ones, with whatever shares memory or objects with them.

        A checkpoint takes `only_kept` ones, and a dump all.
        """
        store = self._store
        store.refresh()
        present = {entry for entry in store.current() if not entry.has_lost_name() or is_wrapped(entry)}
        chosen = [store.entry(name) if isinstance(name, str) else None for name in names]
        store.require(name for name, entry in zip(names, chosen, strict=True) if entry not in present)
        require_own(filter(None, chosen), "checkpointed or dumped")
        refuse_on_cluster(chosen, "copied")
        present = {entry for entry in present if not entry.attached and not entry.spread}
        chosen = chosen or [entry for entry in store.current() if entry in present and (entry.kept or not only_kept)]
        store.values.load(list(filter(None, chosen)))
        entries = with_sharers_among(filter(None, chosen), (entry for entry in store.current() if entry in present))
        if only_kept:
            _refuse_writable_files(entries)
        return entries

    def wait_for_device(self) -> None:
        backend = self._backend()
        if not all(self._transfers.wait_idle(device, math.inf) for device in backend.active_devices()):
            backend.require_no_fatal_error()
            raise Error("This must wait for the device, so do it outside any graph capture or forked child.")

    def capture(self, entries: list[Entry]) -> Captured:
        self._store.values.load(entries)
        self.wait_for_device()
        captured, outside = Captured([], set(), []), dict[tuple[int, int], Span]()
        for entry in entries:
            if is_rebound(entry):
                captured.from_variables.add(entry.name)
                saved = self._of_value(entry, entry.variable_value(), captured.holders, outside)
            elif entry.object and not entry.is_waiting and not self._recorder.record(entry, math.inf):
                saved = self._of_value(entry, entry.object.value(), captured.holders, outside)
            else:
                with self._store.transaction():
                    self._store.values.map(entry)
                    saved = saved_copy(entry)
                    captured.holders.append([member.span.owner() for member in saved.members])
            captured.entries.append(saved)
        self.wait_for_device()
        return captured

    def _of_value(self, entry: Entry, value: Any, holders: list[object], outside: dict[tuple[int, int], Span]) -> Entry:
        """An entry as it would be if it held `value`, which stays where it lies."""
        backend, saved = self._backend(), saved_copy(entry)
        saved.incomplete = False
        if not entry.object:  # These are not the entry's own arrays, so a rollback must not write to those.
            saved.id = os.urandom(8).hex()
        if not entry.object and type(value) is backend.xp.ndarray and not dtypes.remedy_for(value.dtype):
            layout = layout_of(value)
            holders.append(array := backend.xp.asarray(value, layout.dtype, layout.order))
            address, device = place_of(array)
            saved.members = [Member(None, layout, span_at(backend, address, layout.nbytes, device), None)]
            return saved
        holders.append(parts := self._intake.take_apart(entry.name, value))
        lineage = entry.object.lineage._replace(pristine=None) if entry.object else Lineage(entry.born)
        saved.recording, saved.lineage = Recording(type(value).__name__, parts.skeleton, tuple(parts.left_out)), lineage
        saved.members, find = [], self._store.blocks.span_finder()
        for buffer in parts.buffers:
            holders.append(buffer.as_bytes())  # This also waits for a library that computes in the background.
            place, span = (buffer.address, buffer.nbytes), find(buffer.address)
            if span is None or sum(place) > span.address + span.nbytes:
                span = outside.setdefault(place, span_at(backend, *place, buffer.device))
            start, facts = buffer.address - span.address, facts_of(buffer, False)
            saved.members.append(
                Member(buffer.path, bytes_layout(buffer.nbytes), span, None, start=start, buffer=facts)
            )
        return saved
