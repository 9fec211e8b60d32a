"""Waiting work as another process sees it: on disk, and with the keeper, from which it borrows the memory."""

import functools
import itertools
import os
from dataclasses import dataclass, field

from .._data.transfers import Transfers
from .._entries import descriptions, foreign_entries
from .._entries.entry import Entry, spans_of
from .._entries.foreign_entries import Found
from .._entries.ownership import find_workspace, read_label
from .._entries.settings import WorkspaceSettings
from .._errors import Error
from .._keeper import client
from .._keeper.client import HeldWorkspace
from .._memory import system
from .._memory.backend import HOST_CARD, RAM_CARD, Backend, Block
from .._memory.heap import Span
from .dump_notes import find_notes
from .dump_writer import Copied, DumpWriter
from .on_disk import Stored, by_note, name_apart, record_names, stored_in
from .saved import may_hold_work


@dataclass
class Workspace:
    held: HeldWorkspace  # It has no arrays if all is on disk.
    on_disk: list[Stored] = field(default_factory=list)


def survey(settings: WorkspaceSettings) -> list[Workspace]:
    """Every workspace that holds anything, wherever that is."""
    workspaces = [Workspace(held) for held in client.survey(settings.runtime_dir)[1]]
    for note in (note for note in find_notes(settings) if note.fields.saved):
        owner = next((w for w in workspaces if note.belongs_to(w.held.name, read_label(w.held.label))), None)
        if owner is None:  # Its name may be in use, by a notebook that was given the same path.
            names = itertools.chain(
                [note.fields.workspace], (f"{note.fields.workspace} ({n})" for n in itertools.count(2))
            )
            name = next(name for name in names if all(w.held.name != name for w in workspaces))
            workspaces.append(owner := Workspace(HeldWorkspace(name, label=note.fields.label)))
        owner.on_disk += stored_in(note)
    for workspace in (workspace for workspace in workspaces if workspace.on_disk):
        # A name that is in memory too may be the same work, in a dump that is just being made or deleted.
        record_names(name_apart(workspace.on_disk, set()))
        name_apart(workspace.on_disk, {descriptions.outline_of(record).name for record in workspace.held.arrays})
        workspace.on_disk.sort(key=lambda stored: stored.note.fields.moment)
    return workspaces


def automatic_checkpoints(runtime_dir: str, workspace: Workspace) -> list[Entry]:
    """Those in use too. One that its process replaces meanwhile is left out."""
    held = workspace.held
    records = [record for record in held.arrays if descriptions.outline_of(record).name.startswith("checkpoint ~")]
    attachments = {
        id_: system.read_and_close(descriptor)
        for id_ in foreign_entries.attachment_ids(records, held.blocks)
        if (descriptor := client.borrow(runtime_dir, held.name, id_)) is not None
    }
    found = foreign_entries.read_entries(records, held.blocks, attachments)
    in_use = {record["name"] for record in records if not record["waiting"]}
    for entry in found.entries:
        entry.state = "live" if found.keys[entry] in in_use else "waiting"
    on_disk = (stored.entry for stored in workspace.on_disk)
    return [*found.entries, *(entry for entry in on_disk if entry.checkpoint and entry.checkpoint.is_automatic)]


def find(workspaces: list[Workspace], name_or_path: str) -> Workspace:
    held = find_workspace([workspace.held for workspace in workspaces], name_or_path)
    return next(workspace for workspace in workspaces if workspace.held is held)


class BorrowedWorkspace:
    """Opening it as a kernel does would change whose it is, and stop its clocks."""

    def __init__(self, runtime_dir: str, held: HeldWorkspace) -> None:
        self._runtime_dir = runtime_dir
        self.held = held
        self.waiting = self._read_descriptions()
        self._cards = {span.block.card for span in spans_of(self.waiting.entries)}

    def _descriptor(self, block_id: str) -> int:
        descriptor = client.borrow(self._runtime_dir, self.held.name, block_id)
        if descriptor is None:
            raise Error(f"{self.held.name} changed while it was being read. Try again.")
        return descriptor

    def _read_descriptions(self) -> Found:
        held = self.held
        records = [record for record in held.arrays if record["waiting"]]
        attached = foreign_entries.attachment_ids(records, held.blocks)
        attachments = {id_: system.read_and_close(self._descriptor(id_)) for id_ in attached}
        found = foreign_entries.read_entries(records, held.blocks, attachments)
        counted = set()
        for member in (member for entry in sorted(found.entries, key=lambda e: e.born) for member in entry.members):
            member.is_borrowed = member.span in counted
            counted.add(member.span)
        return found

    def choose_backend(self) -> str:
        """Call before CUDA starts. It hides the cards that the entries are not on, and shows those that they are."""
        if cards := sorted(self._cards - {HOST_CARD, RAM_CARD}):
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(cards)
        return "cuda" if cards else "host"

    def backend_name(self) -> str:
        """That of the process which left the entries. This one needs no GPU for those that are in host RAM."""
        return "cuda" if self._cards - {HOST_CARD} else "host"

    def map(self, entries: list[Entry], backend: Backend) -> None:
        blocks: set[Block] = {span.block for span in spans_of(entries) if not span.block.address}
        for block in blocks:
            foreign_entries.map_block(backend, block, functools.partial(self._descriptor, block.id))

    def dump(self, directory: str, on_disk: list[Stored], backend: Backend, transfers: Transfers) -> list[str]:
        """Write all that is waiting, in memory and on disk, and return its names."""
        self.map(in_memory := self.waiting.entries, backend)
        unmodified = {entry.name for entry in in_memory if not entry.checkpoint and not may_hold_work(entry, backend)}
        backend_name = self.backend_name() if self._cards or not on_disk else on_disk[0].open_dump().backend_name
        copied: dict[Span, Copied] = {}
        for group in by_note(on_disk).values():
            (dump, *_), its_entries = [stored.open_dump() for stored in group], [stored.entry for stored in group]
            copied |= dump.copies_of(its_entries)
            dump.carry_over(its_entries, backend_name)
            unmodified |= {stored.entry.name for stored in group if stored.title in dump.unmodified}
        entries = sorted([*in_memory, *(stored.entry for stored in on_disk)], key=lambda entry: bool(entry.checkpoint))
        if entries:
            DumpWriter(directory, backend_name, transfers.copier.fetch, copied).write(entries, unmodified)
        return [entry.title for entry in entries]
