"""Dumping the workspace's entries to a folder, and restoring them from one."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from .._data.transfers import Transfers
from .._entries.contents import Contents
from .._entries.entry import Entry, checkpoint_entry, spans_of
from .._entries.intake import Intake, Memory
from .._entries.store import Store
from .._entries.surroundings import Surroundings
from .._errors import Error
from .._memory.heap import Span
from .._memory.selection import LazyBackend
from .._units import format_list
from .capture import Capturer
from .checkpoints import Checkpoints, checkpoint_in, choose_saved
from .dump_reader import Dump, with_saved
from .dump_writer import DumpWriter
from .on_disk import WorkOnDisk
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
        self._on_disk = surroundings.disk = WorkOnDisk(store.settings, store, backend, surroundings, self._read)

    def dump(self, directory: str, names: Sequence[object]) -> Dumped:
        entries = self._capturer.choose(names, only_kept=False)
        if not entries:
            raise Error("The workspace is empty, so there is nothing to dump. %gpu keep --all takes in your variables.")
        captured = self._capturer.capture(entries)
        self._capturer.wait_for_device()
        unmodified = {e.name for e in entries if e.name not in captured.rebound and not self._holds_work(e)}
        writer = DumpWriter(directory, self._backend().name, self._transfers.copier.fetch)
        return Dumped([entry.name for entry in entries], writer.write(captured.entries, unmodified))

    def _holds_work(self, entry: Entry) -> bool:
        if entry.is_object and not entry.is_waiting:
            return self._contents.is_modified(entry)
        self._store.map(entry)
        return entry.altered_dict() is not None or may_hold_work(entry, self._backend())

    def _would_destroy_work(self, name: str, directory: str) -> bool:
        entry, namespace = self._store.entry(name), self._surroundings.frontend.namespace or {}
        if name in namespace and not (entry and entry.is_value(namespace[name])):
            return True
        if entry is not None and (waits_in := self._on_disk.directory_of(entry)) is not None:
            return os.path.realpath(waits_in) != os.path.realpath(directory)
        return entry is not None and not entry.has_lost_name() and self._holds_work(entry)

    def restore(self, directory: str, names: Sequence[object], trust: bool) -> Restored:
        """Without names it brings the checkpoints too, and replaces nothing that a declaration could not make again."""
        backend = self._backend()
        backend.require_no_fatal_error()
        self._store.refresh()
        dump = Dump(directory, trust)
        dump.learn_what_is_shared(dump.entries)
        entries = choose_saved(dump.entries, names, f"The dump in {directory}")
        checkpoints, passed_over = [], []
        if not names:
            in_use = with_sharers_among((e for e in entries if self._would_destroy_work(e.name, directory)), entries)
            entries = [entry for entry in entries if entry not in in_use]
            checkpoints = [each for each in dump.checkpoints if self._checkpoints.find(each.label) is None]
            passed_over = [entry.name for entry in in_use]
            passed_over += [f"checkpoint {c.label}" for c in dump.checkpoints if self._checkpoints.find(c.label)]
        copies = list(map(checkpoint_entry, checkpoints))
        dump.read_skeletons(with_saved([*entries, *copies]))
        dump.carry_over([*entries, *copies], backend.name, dump.is_from_other_machine)
        memories, *apart = (self._read(dump, group) for group in (entries, *([copy] for copy in copies)))
        saved = _moved_onto(memories, entries)
        returned = self._put_back.put_back(saved, may_take_memory=True, pristine=dump.unmodified) if saved else []
        for checkpoint, memory in zip(map(checkpoint_in, copies), apart, strict=True):
            moved = checkpoint._replace(entries=_moved_onto(memory, checkpoint.entries))
            self._checkpoints.add(moved)
        return Restored(returned, [each.label for each in checkpoints], passed_over, dump.is_from_other_machine)

    def _read(self, dump: Dump, entries: list[Entry]) -> dict[Span, Memory]:
        """The one loader: new memory for each span of some entries or checkpoints, filled from the dump and checked."""
        backend, saved = self._backend(), with_saved(entries)
        dump.read_skeletons(saved)
        buffers = dump.open_buffers(saved)
        devices, memories = self._devices(dump, saved), dict[Span, Memory]()
        for entry in entries:  # Each gets blocks of its own, so that it can be freed and parked alone.
            new = [span for span in spans_of([entry]) if span not in memories]
            for device in {devices[span] for span in new}:
                sources = [span for span in new if devices[span] == device]
                sizes = [span.nbytes for span in sources]
                if entry.checkpoint:
                    allocated = self._checkpoints.room.allocate(
                        [(size, backend.card_for(device)) for size in sizes],
                        "RAM" if entry.checkpoint.is_automatic else "anywhere",
                    )
                else:
                    allocated = self._intake.allocate_spans(entry.name, sizes, device)
                memories.update(zip(sources, allocated, strict=True))
        for device in set(devices.values()):
            targets = {source: span for source, (span, _) in memories.items() if devices[source] == device}
            with backend.visiting(backend.current_device() if device is None else device):
                dump.read({source: buffers[source] for source in targets}, targets, self._transfers.copier.mover)
        return memories

    def _devices(self, dump: Dump, entries: list[Entry]) -> dict[Span, int | None]:
        """Arrays, and the buffers of objects that were on a GPU, go back to their card, or else on the current one."""
        backend, arrays = self._backend(), set(spans_of(entry for entry in entries if not entry.is_object))
        current = backend.current_device()

        def device_for(span: Span) -> int | None:
            if span not in arrays and not dump.is_on_gpu(span):
                return None
            return backend.cards.index(card) if (card := dump.card_of(span)) in backend.cards else current

        return {span: device_for(span) for span in spans_of(entries)}


def _moved_onto(memories: dict[Span, Memory], entries: list[Entry]) -> list[Entry]:
    spans = {source: span for source, (span, _) in memories.items()}
    return [saved_copy(entry, spans) for entry in entries]
