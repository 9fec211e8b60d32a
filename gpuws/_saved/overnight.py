"""The process that the keeper starts when a wait runs out. It writes the work to disk, and reports what is safe.

Each group of entries or checkpoints that share becomes a dump of its own. So one that does not fit costs no other, and
each can be deleted as soon as it is back.
"""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Container
from typing import NoReturn

from .._data.transfers import Transfers
from .._entries import file_stamps
from .._entries.dump_plan import FOLDER_VARIABLE, OWNER_VARIABLE
from .._entries.entry import Entry
from .._entries.settings import WorkspaceSettings
from .._errors import Error
from .._keeper import client
from .._keeper.protocol import Message
from .._keeper.rendezvous import Unavailable
from .._memory.backend import Backend
from . import dump_notes
from .dump_writer import DumpWriter
from .saved import groups_of, may_hold_work
from .waiting import BorrowedWorkspace

_SHARE_LEFT_FREE = 0.1  # Of the disk, by a dump that nobody asked for.
_RETRY_SECONDS = 600.0
# A generator that is made and used up within an evaluation leaves no trace but its name. Nor does the clock.
_MAY_DRAW = re.compile(r"rand|rng|generator|seed|sample|shuffl|permut|uuid|secrets|\b(time|now|today)\b", re.IGNORECASE)


def _may_come_out_differently(entry: Entry) -> bool:
    """Whether its declaration might not give the same again, even if the entries that it reads are the same."""
    signature = entry.origin.signature
    if signature is None or entry.origin.once or entry.out_of_date or entry.torn:
        return True
    # The function that `ws.declare` calls is not looked into. A cluster's chunks are declared so, but have a recipe.
    if signature.text.startswith("ws.declare(") and not entry.origin.module.startswith("gpuws."):
        return True
    entries_read = dict(entry.origin.reads)
    for each in (signature, *entry.lineage.wrappings):
        if each.draws or any(map(_MAY_DRAW.search, (each.text, *each.inputs))):
            return True
        for key, read in each.inputs.items():
            # An ordinary array or object may have been drawn, or changed in place since, and it has not been kept.
            is_changeable = read.contents or read.is_partial or read.is_foreign
            if is_changeable and key.partition(".")[0] not in entries_read:
                return True
        if file_stamps.changed(each.files | (each.watched or {})):
            return True
    return False


def _irreplaceable(entries: list[Entry], work: Container[Entry]) -> set[Entry]:
    """Those that could not be made again the same, and all that were declared from them."""
    ids = {entry.id for entry in entries}
    readers: dict[str, list[Entry]] = {}
    queue = []
    for entry in entries:
        sources = [source for _, source in entry.origin.reads]
        for source in sources:
            readers.setdefault(source, []).append(entry)
        # Nothing is known of a source that is no longer here.
        if entry in work or not ids.issuperset(sources) or _may_come_out_differently(entry):
            queue.append(entry)
    for entry in queue:  # The list grows as the loop runs.
        queue += readers.pop(entry.id, ())
    return set(queue)


def _report(report: Message) -> None:
    """On a line of its own, whatever else has been printed."""
    with open(1, "wb", closefd=False) as output:
        output.write(f"\n{json.dumps(report)}\n".encode())


class _Night:
    def __init__(self, settings: WorkspaceSettings, workspace: BorrowedWorkspace, folder: str) -> None:
        self.done: dict[Entry, None] = {}
        self.reason = "it was left by a later gpuws" if workspace.waiting.unreadable else None
        self._settings = settings
        self._workspace = workspace
        self._folder = folder

    def write(self, backend: Backend, transfers: Transfers) -> None:
        """Entries go first, work before the rest. Checkpoints follow, newest first, and never take an entry's room."""
        everything = self._workspace.waiting.entries
        entries = [entry for entry in everything if not entry.checkpoint]
        self._workspace.map(entries, backend)
        work = {entry for entry in entries if may_hold_work(entry, backend)}
        irreplaceable = _irreplaceable(entries, work)
        chosen = sorted((e for e in entries if e.kept and e in irreplaceable), key=lambda entry: entry not in work)
        groups = groups_of(chosen, entries)
        needed = {entry for group in groups for entry in group}
        self._note_done([entry for entry in entries if entry not in needed])
        write = functools.partial(self._write_group, {e.name for e in entries if e not in work}, backend, transfers)
        if [group for group in groups if not write(group)]:
            return
        copies = sorted((entry for entry in everything if entry.checkpoint), key=lambda entry: -entry.born)
        for group in groups_of(copies, copies):
            # Checkpoints that do not fit together are tried alone, although each then has all of its buffers.
            if not write(group) and (len(group) == 1 or not all(write([copy]) for copy in reversed(group))):
                return

    def _write_group(self, unmodified: set[str], backend: Backend, transfers: Transfers, group: list[Entry]) -> bool:
        workspace, directory = self._workspace, f"{self._folder}-{len(self.done)}"
        try:
            workspace.map(group, backend)
            writer = DumpWriter(self._folder, workspace.backend_name(), transfers.copier.fetch)
            writer.write(group, unmodified, _SHARE_LEFT_FREE)
            dump_notes.publish(self._settings, self._folder, directory, workspace.held, [e.title for e in group])
        except (Error, OSError) as error:
            self.reason = self.reason or str(error)
            return False
        self._note_done(group)
        return True

    def _note_done(self, entries: list[Entry]) -> None:
        self.done.update(dict.fromkeys(entries))
        _report({"done": [self._workspace.waiting.keys[entry] for entry in entries]})

    def left(self) -> list[str]:
        waiting = self._workspace.waiting
        return [*(entry.title for entry in waiting.entries if entry not in self.done), *waiting.unreadable]

    def prolong_wait(self) -> None:
        """A keeper from an earlier release drops everything when this process ends, written or not.

        But opening a workspace and leaving it starts its clocks again. That keeper ends this process as it opens it.
        """
        runtime_dir, name = self._settings.runtime_dir, self._workspace.held.name
        done = [self._workspace.waiting.keys[entry] for entry in self.done]
        client.ask_once(runtime_dir, {"op": "free", "workspace": name, "names": done})
        owner = os.environ.get(OWNER_VARIABLE)
        client.ask_once(runtime_dir, {"op": "open", "name": name, "owner": owner, "linger": _RETRY_SECONDS})


def run(
    settings: WorkspaceSettings,
    workspace: BorrowedWorkspace,
    folder: str,
    start: Callable[[], tuple[Backend, Transfers]],
) -> NoReturn:
    """Each dump is written in `folder` and then moved beside it, since the keeper deletes that folder at the end."""
    with contextlib.suppress(KeyError, OSError):  # Files that are not found count as changed, which is safe.
        os.chdir(os.environ[FOLDER_VARIABLE])
    night = _Night(settings, workspace, folder)
    try:
        dump_notes.find_notes(settings)  # Dumps whose time is up make room.
        night.write(*start())
    except (Error, Unavailable, OSError, MemoryError) as error:
        night.reason = str(error)
    finally:
        if night.left() and not client.has_feature(settings.runtime_dir, "retry"):
            night.prolong_wait()
    _report({"done": [], "saved": [], "lost": night.left(), "reason": night.reason})
    os._exit(0)  # An earlier release's keeper reads only the last line, and exit handlers may print.
