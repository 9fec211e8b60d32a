"""Dumping the workspace's entries to a folder, and restoring them from one."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from .._errors import Error
from .._memory.heap import Span
from .._memory.selection import LazyBackend
from .._objects.contents import Contents
from .._objects.intake import Intake, Memory
from .._store.entry import Checkpoint, Entry, spans_of
from .._store.store import Store
from .._store.surroundings import Surroundings
from .._transfer.transfers import Transfers
from .._units import format_list
from .capture import Capturer
from .checkpoints import Checkpoints, choose_saved
from .dump_reader import Dump
from .dump_writer import DumpWriter
from .put_back import PutBack, Returned
from .saved import may_hold_work, saved_copy, with_sharers_among


class Dumped(NamedTuple):
    names: list[str]
    nbytes: int


class Restored(NamedTuple):
    entries: list[Returned]
    labels: list[str]  # Of the checkpoints.
    passed_over: list[str]  # Entries whose names are in use, and checkpoints whose labels are.
    is_from_other_machine: bool


def passed_over_notice(names: list[str]) -> str:
    return (
        f"passed over {format_list(names)}, as that would replace a variable or work that is here now. "
        "Naming an entry restores it all the same."
    )


class Dumps:
    def __init__(
        self,
        store: Store,
        backend: LazyBackend,
        surroundings: Surroundings,
        transfers: Transfers,
        intake: Intake,
        contents: Contents,
        capturer: Capturer,
        put_back: PutBack,
        checkpoints: Checkpoints,
    ) -> None:
        self._store = store
        self._backend = backend
        self._surroundings = surroundings
        self._transfers = transfers
        self._intake = intake
        self._contents = contents
        self._capturer = capturer
        self._put_back = put_back
        self._checkpoints = checkpoints

    def dump(self, directory: str, names: Sequence[object]) -> Dumped:
        entries = self._capturer.choose(names, only_kept=False)
        if not entries:
            raise Error("The workspace is empty, so there is nothing to dump. %gpu keep --all takes in your variables.")
        captured = self._capturer.capture(entries)
        unmodified = {e.name for e in entries if e.name not in captured.from_variables and not self._holds_work(e)}
        writer = DumpWriter(directory, self._backend().name, self._transfers.copier.fetch)
        return Dumped([entry.name for entry in entries], writer.write(captured.entries, unmodified))

    def _holds_work(self, entry: Entry) -> bool:
        if entry.object and not entry.is_waiting:
            return self._contents.is_modified(entry)
        self._store.values.map(entry)
        return entry.altered_dict() is not None or may_hold_work(entry, self._backend())

    def _would_destroy_work(self, name: str) -> bool:
        entry, namespace = self._store.entry(name), self._surroundings.frontend.namespace or {}
        if name in namespace and not (entry and entry.is_value(namespace[name])):
            return True
        return entry is not None and not entry.has_lost_name() and self._holds_work(entry)

    def restore(self, directory: str, names: Sequence[object], trust: bool) -> Restored:
        """Without names it brings the checkpoints too, and replaces nothing that a declaration could not make again."""
        backend = self._backend()
        backend.require_no_fatal_error()
        self._store.refresh()
        dump = Dump(directory, backend.name, trust)
        entries = choose_saved(dump.entries, names, f"The dump in {directory}")
        checkpoints, passed_over = [], []
        if not names:
            in_use = with_sharers_among((entry for entry in entries if self._would_destroy_work(entry.name)), entries)
            entries = [entry for entry in entries if entry not in in_use]
            checkpoints = [each for each in dump.checkpoints if self._checkpoints.find(each.label) is None]
            passed_over = [entry.name for entry in in_use]
            passed_over += [f"checkpoint {c.label}" for c in dump.checkpoints if self._checkpoints.find(c.label)]
        everything = [*entries, *(entry for checkpoint in checkpoints for entry in checkpoint.entries)]
        dump.read_skeletons(everything)
        buffers = dump.open_buffers(everything)
        memories = self._memory_for_entries(dump, entries)
        apart = [self._memory_for_checkpoint(dump, checkpoint) for checkpoint in checkpoints]
        targets = [{source: span for source, (span, _) in each.items()} for each in (memories, *apart)]
        for each in targets:
            dump.read({span: dataclasses.replace(buffers[span]) for span in each}, each, self._transfers.copier.mover)
        saved = [saved_copy(entry, targets[0]) for entry in entries]
        returned = self._put_back.put_back(saved, True, dump.unmodified) if saved else []
        for checkpoint, spans, memory in zip(checkpoints, targets[1:], apart, strict=True):
            moved = checkpoint._replace(entries=[saved_copy(entry, spans) for entry in checkpoint.entries])
            self._checkpoints.add(moved, list(memory.values()))
        return Restored(returned, [each.label for each in checkpoints], passed_over, dump.is_from_other_machine)

    def _devices(self, dump: Dump, entries: list[Entry]) -> dict[Span, int | None]:
        """Arrays go on the current device. So do the buffers of objects that were on a GPU, if there is one."""
        arrays, device = set(spans_of(entry for entry in entries if not entry.object)), self._backend().current_device()
        return {span: device if span in arrays or dump.is_on_gpu(span) else None for span in spans_of(entries)}

    def _memory_for_entries(self, dump: Dump, entries: list[Entry]) -> dict[Span, Memory]:
        """Each entry gets blocks of its own, so that it can be freed and parked alone."""
        devices, memories = self._devices(dump, entries), dict[Span, Memory]()
        for entry in entries:
            new = [span for span in spans_of([entry]) if span not in memories]
            for device in {devices[span] for span in new}:
                group = [span for span in new if devices[span] == device]
                allocated = self._intake.allocate_spans(entry.name, [span.nbytes for span in group], device)
                memories.update(zip(group, allocated, strict=True))
        return memories

    def _memory_for_checkpoint(self, dump: Dump, checkpoint: Checkpoint) -> dict[Span, Memory]:
        devices = self._devices(dump, checkpoint.entries)
        wanted = [(span.nbytes, self._backend().card_for(device)) for span, device in devices.items()]
        return dict(zip(devices, self._checkpoints.room.allocate(wanted), strict=True))
