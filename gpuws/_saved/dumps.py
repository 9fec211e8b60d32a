"""Dumping the workspace's entries to a folder, and restoring them from one."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from .._data.transfers import Transfers
from .._entries.contents import Contents
from .._entries.entry import Entry
from .._entries.notices import Notices
from .._entries.session import Session
from .._entries.store import Store
from .._errors import Error
from .._memory.selection import LazyBackend
from .._units import format_list
from .capture import Capturer
from .checkpoints import Checkpoints, checkpoint_in, choose_saved
from .dump_reader import Dump, Loader
from .dump_writer import DumpWriter
from .on_disk import WorkOnDisk
from .put_back import PutBack, Returned
from .saved import may_hold_work, saved_copy, with_sharers_among
from .saver import label_of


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
        session: Session,
        notices: Notices,
        transfers: Transfers,
        loader: Loader,
        contents: Contents,
        capturer: Capturer,
        put_back: PutBack,
        checkpoints: Checkpoints,
    ) -> None:
        self._store = store
        self._backend = backend
        self._session = session
        self._transfers = transfers
        self._loader = loader
        self._contents = contents
        self._capturer = capturer
        self._put_back = put_back
        self._checkpoints = checkpoints
        self._on_disk = store.disk = WorkOnDisk(store, backend, notices, loader)

    def dump(self, directory: str, names: Sequence[object]) -> Dumped:
        """Without names it takes the automatic checkpoints too, since the work of a run is in those."""
        store, entries = self._store, self._capturer.choose(names, only_kept=False)
        copies = [] if names else [entry for entry in store.checkpoints() if checkpoint_in(entry).is_automatic]
        if not entries and not copies:
            raise Error("The workspace is empty, so there is nothing to dump. %gpu keep --all takes in your variables.")
        captured = self._capturer.capture([*entries, *copies])
        self._capturer.wait_for_device()
        unmodified = {e.name for e in entries if e.name not in captured.rebound and not self._holds_work(e)}
        writer = DumpWriter(directory, self._backend().name, self._transfers.copier.fetch)
        return Dumped([entry.title for entry in captured.entries], writer.write(captured.entries, unmodified))

    def _holds_work(self, entry: Entry) -> bool:
        if entry.is_object and not entry.is_waiting:
            return self._contents.is_modified(entry)
        self._store.map(entry)
        return entry.altered_dict() is not None or may_hold_work(entry, self._backend())

    def _would_destroy_work(self, name: str, directory: str) -> bool:
        entry, namespace = self._store.entry(name), self._session.namespace or {}
        if name in namespace and not (entry and entry.is_value(namespace[name])):
            return True
        if entry is not None and (waits_in := self._on_disk.directory_of(entry)) is not None:
            return os.path.realpath(waits_in) != os.path.realpath(directory)
        return entry is not None and not entry.has_lost_name() and self._holds_work(entry)

    def restore(self, directory: str, names: Sequence[object], trust: bool) -> Restored:
        """Without names it brings the checkpoints too, and replaces nothing that a declaration could not make again."""
        backend, labels = self._backend(), {checkpoint.label for checkpoint in self._checkpoints.all()}
        backend.require_no_fatal_error()
        dump = Dump(directory, trust)
        dump.learn_what_is_shared(dump.entries)
        entries, copies, in_use = choose_saved(dump.entries, names, f"The dump in {directory}"), [], []
        if not names:
            in_use = with_sharers_among((e for e in entries if self._would_destroy_work(e.name, directory)), entries)
            in_use += [copy for copy in dump.checkpoints if label_of(copy) in labels]
            entries, copies = ([each for each in found if each not in in_use] for found in (entries, dump.checkpoints))
        dump.carry_over([*entries, *copies], backend.name, dump.is_from_other_machine)
        memories = self._loader.load(dump, [*entries, *copies])
        spans = {source: span for source, (span, _) in memories.items()}
        saved = [saved_copy(entry, spans) for entry in entries]
        returned = self._put_back.put_back(saved, may_take_memory=True, pristine=dump.unmodified)
        for each in map(checkpoint_in, copies):
            self._checkpoints.add(each._replace(entries=[saved_copy(entry, spans) for entry in each.entries]))
        restored, passed_over = list(map(label_of, copies)), [each.title for each in in_use]
        return Restored(returned, restored, passed_over, dump.is_from_other_machine)
