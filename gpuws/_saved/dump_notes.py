"""The notes that say whose work waits in each dump under `dump_dir`, and how much of it is still wanted.

A note lies beside its dump, and a copy in the keeper's directory, where a process with another `dump_dir` finds it. An
entry waits on disk for as long as a note lists it. docs/internals/dump-format.md is the specification.
"""

import contextlib
import json
import os
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import msgspec

from .._data.saving import replacing
from .._entries.dump_plan import OWNER_VARIABLE
from .._entries.ownership import Label, read_label
from .._entries.settings import WorkspaceSettings
from .._keeper.client import HeldWorkspace
from .._keeper.overnight import NOTE_SUFFIX
from .._keeper.protocol import Message
from .._keeper.rendezvous import keeper_directories, present_directory
from . import manifest
from .dump_writer import remove_files

_PRIVATE = 0o600


class Fields(msgspec.Struct, omit_defaults=True):
    version: Literal[1, 2]
    workspace: str
    directory: str
    moment: float
    expires: float | None
    saved: list[str]  # The entries and checkpoints that are still waiting, as the dump calls them.
    label: Message | None = None
    owner: str | None = None
    renamed: dict[str, str] = {}
    # Only version 1 has the rest.
    lost: list[str] = []
    reason: str | None = None
    was_restored: bool = False


@dataclass(eq=False)
class Note:
    paths: list[str]  # Of its copies.
    fields: Fields

    @property
    def name(self) -> str:
        return os.path.basename(self.paths[0])

    @property
    def label(self) -> Label | None:
        return read_label(self.fields.label)

    @property
    def directory(self) -> str:
        """The folder beside the note comes first, since the two may have been moved together."""
        beside = (path.removesuffix(NOTE_SUFFIX) for path in self.paths)
        return next(filter(os.path.isdir, beside), self.fields.directory)

    def belongs_to(self, workspace: str, notebook: Label | None) -> bool:
        """`notebook` is None for a workspace that is asked for by its name."""
        if notebook is None or (label := self.label) is None:
            return self.fields.workspace == workspace
        return notebook.is_same_notebook(label)

    def expiry(self, settings: WorkspaceSettings) -> float | None:
        """Version 1 has a date that nobody asked for."""
        return self.fields.expires if self.fields.version > 1 or settings.dump_days else None

    def stamps(self) -> list[tuple[int, int] | None]:
        """They differ once another process has changed the note."""
        return list(map(_stamp, self.paths))

    def read_again(self) -> None:
        """Keep only what every copy lists. Copies that cannot be read just now say nothing."""
        copies = [set(fields.saved) for fields in map(_read, self.paths) if fields]
        titles = self.fields.saved if any(self.stamps()) else []
        self.fields.saved = [title for title in titles if all(title in listed for listed in copies)]

    def rename(self, titles: Mapping[str, str]) -> None:
        self.read_again()
        self.fields.renamed |= titles
        with contextlib.suppress(OSError):  # They are then renamed again next time.
            self._write()

    def strike_off(self, titles: Collection[str]) -> None:
        """The dump is deleted with the last of them."""
        self.read_again()
        self.fields.saved = [title for title in self.fields.saved if title not in titles]
        if self.fields.saved:
            self._write()
            return
        directory = self.directory
        for path in self.paths:  # First, so that nothing is taken for work whose files are missing.
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        with contextlib.suppress(OSError):
            remove_files(directory)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(directory, manifest.MANIFEST))
            os.rmdir(directory)

    def _write(self) -> None:
        for path in filter(os.path.exists, self.paths):
            _write(path, self.fields)


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        facts = os.stat(path)
    except OSError:
        return None
    return facts.st_ino, facts.st_mtime_ns


def _write(path: str, fields: Fields) -> None:
    with replacing(path, _PRIVATE) as file:
        file.write(json.dumps(msgspec.to_builtins(fields)).encode())


def _read(path: str) -> Fields | None:
    """None for a note that is another user's, a later release's, or damaged."""
    with contextlib.suppress(OSError, ValueError, msgspec.ValidationError), open(path) as file:
        if os.fstat(file.fileno()).st_uid == os.geteuid():
            return msgspec.convert(json.load(file), Fields)
    return None


def _paths(settings: WorkspaceSettings) -> Iterator[str]:
    for directory in (settings.dump_dir, *keeper_directories(settings.runtime_dir)) if os.name == "posix" else ():
        with contextlib.suppress(OSError):
            yield from (os.path.join(directory, name) for name in os.listdir(directory) if name.endswith(NOTE_SUFFIX))


def find_notes(settings: WorkspaceSettings) -> list[Note]:
    """Newest first. Those whose time is up are deleted, with their dumps."""
    found: dict[str, Note] = {}
    for path in _paths(settings):
        if (fields := _read(path)) is not None:
            note = found.setdefault(os.path.basename(path), Note([], fields))
            note.paths.append(path)
    current = []
    for note in found.values():
        # Without its other copy, a note that is struck off here would be found again by a process that looks there.
        if (beside := note.fields.directory + NOTE_SUFFIX) not in note.paths and _read(beside) is not None:
            note.paths.insert(0, beside)
        note.read_again()
        if (expiry := note.expiry(settings)) is not None and expiry <= time.time():
            with contextlib.suppress(OSError):
                note.strike_off(note.fields.saved)
        else:
            current.append(note)
    return sorted(current, key=lambda note: -note.fields.moment)


def publish(settings: WorkspaceSettings, written: str, directory: str, held: HeldWorkspace, titles: list[str]) -> None:
    """Move a finished dump to `directory`, and leave its note. On return both would outlast a power cut."""
    now = time.time()
    expires = now + 86400 * settings.dump_days if settings.dump_days else None
    fields = Fields(2, held.name, directory, now, expires, titles, held.label, os.environ.get(OWNER_VARIABLE))
    # The note is written first and travels with the folder, so a full disk cannot leave a dump that has none.
    _write(os.path.join(written, "note"), fields)
    os.rename(written, directory)
    os.rename(os.path.join(directory, "note"), directory + NOTE_SUFFIX)
    descriptor = os.open(os.path.dirname(directory), os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    with contextlib.suppress(OSError):
        _write(os.path.join(present_directory(settings.runtime_dir), os.path.basename(directory) + NOTE_SUFFIX), fields)
