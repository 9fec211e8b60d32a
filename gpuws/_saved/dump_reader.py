"""Reading a dump: what it holds, and then its buffers, each checked before anything is restored.

Its entries and checkpoints are described as any others are, on spans that only stand for its buffers. Loading gives
each of those a span in memory, for `%gpu restore --from` and for work on disk alike.
"""

import contextlib
import functools
import hashlib
import os
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import msgspec
import numpy as np

from .._data import safetensors_file
from .._data.mover import Pair
from .._data.ring import Bytes, Piece
from .._data.stored import DataFile, StoredArray
from .._data.transfers import Transfers
from .._entries import descriptions
from .._entries.entry import Checkpoint, Entry, checkpoint_entry, spans_of
from .._entries.intake import Intake, Memory
from .._entries.signature import Signature, carried_over
from .._errors import Error
from .._keeper.protocol import Message
from .._memory import dtypes
from .._memory.backend import DISK_CARD, Block, bytes_layout
from .._memory.heap import Span
from .._memory.selection import LazyBackend
from .._progress import Progress
from .._units import MiB, format_list
from . import manifest
from .dump_writer import Copied
from .room import Room
from .saved import bytes_of

_PIECE_BYTES = 16 * MiB
_LONGEST_NAME = 256


@dataclass(eq=False)
class _CheckedBytes(StoredArray):
    buffer: manifest.Buffer = field(kw_only=True)
    _sums: list[int] = field(default_factory=list, init=False)  # Several threads add to it.

    def _pieces(self, address: int, most: int) -> Iterator[Piece]:
        return super()._pieces(address, most // manifest.CHUNK_BYTES * manifest.CHUNK_BYTES)

    def _read(self, start: int, staged: Bytes) -> None:
        super()._read(start, staged)
        self._sums.append(manifest.digest_of_chunks(start, staged.data))

    def write_to(self, write: Callable[[memoryview], object]) -> None:
        staging = np.empty(min(self.nbytes, _PIECE_BYTES), np.uint8)
        for start in range(0, self.nbytes, _PIECE_BYTES):
            self._read(start, piece := staging[: self.nbytes - start])
            write(piece.data)
        self.verify()

    def read_into(self, memory: Bytes, progress: Progress) -> None:
        for start in range(0, self.nbytes, _PIECE_BYTES):
            self._read(start, memory[start : start + _PIECE_BYTES])
            progress.show(start, self.nbytes)
        self.verify()

    def verify(self) -> None:
        if manifest.checksum_text(sum(self._sums)) != self.buffer.checksum:
            raise manifest.damage(self.file.path, f"{self.member!r:.100} in this file has been altered")


class _StoredCheckpoint(msgspec.Struct):
    label: Annotated[str, msgspec.Meta(min_length=1)]
    moment: Annotated[float, msgspec.Meta(gt=0, lt=2**33)]
    entries: Annotated[list[Message], msgspec.Meta(min_length=1)]
    non_finite: dict[str, int]
    variables: list[str] = []


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"{what} is not as it should be")


def _are_distinct(values: Sequence[object]) -> bool:
    return len(set(values)) == len(values)


def _check_entry(entry: Entry) -> None:
    """Its types are right. A manifest that anyone could have written must not leave an entry that fails later."""
    _require(0 < len(entry.name) <= _LONGEST_NAME, "a name")
    for member in entry.members:
        _require(member.layout.dtype.isnative and not dtypes.remedy_for(member.layout.dtype), "a dtype")
        _require(member.span.nbytes == member.span.block.size and bool(member.buffer) == entry.is_object, "a buffer")
        _require(entry.is_object or member.layout.nbytes == member.span.nbytes, "an array's size")
    keys = [member.key for member in entry.members]
    _require(entry.is_object or keys == [None] or (None not in keys and _are_distinct(keys)), "a key")


def _change_signatures(entry: Entry, change: Callable[[Signature], Signature]) -> None:
    entry.origin = entry.origin._replace(signature=entry.origin.signature and change(entry.origin.signature))
    entry.lineage = entry.lineage._replace(wrappings=tuple(map(change, entry.lineage.wrappings)))


def _distrust(entry: Entry) -> None:
    entry.origin = entry.origin._replace(source=None)  # %gpu refresh would run the text of a declaration that has one.
    _change_signatures(entry, lambda signature: signature._replace(draws=None, defaults=None))


def _with_saved(entries: Iterable[Entry]) -> list[Entry]:
    """These, with what each checkpoint holds in its place."""
    return [each for entry in entries for each in (entry.checkpoint.entries if entry.checkpoint else [entry])]


class Dump:
    def __init__(self, directory: str, trust: bool) -> None:
        contents, is_own = manifest.read(directory)
        self.directory = directory
        self.is_trusted = trust or is_own
        self.backend_name = contents.backend
        self.is_from_other_machine = contents.machine != platform.node()
        self._files = contents.files
        self._buffers = {str(number): buffer for number, buffer in enumerate(contents.buffers)}
        self._spans = descriptions.SpanTable({n: Block(b.nbytes, DISK_CARD, id=n) for n, b in self._buffers.items()})
        self._skeletons: dict[Entry, str] = {}
        with manifest.checking(directory):
            self.entries = self._entries(contents.entries)
            self.unmodified = {facts["name"] for facts in contents.entries if facts["unmodified"]}
            self.checkpoints = list(filter(None, map(self._checkpoint, contents.checkpoints)))
            _require(set(spans_of(self.entries)).isdisjoint(spans_of(self.checkpoints)), "a checkpoint's buffer")

    def _entries(self, listed: list[Message]) -> list[Entry]:
        entries = [descriptions.saved_from(facts, self._spans, b"") for facts in listed]
        arrays = [member.span for entry in entries if not entry.is_object for member in entry.members]
        for entry, facts in zip(entries, listed, strict=True):
            _check_entry(entry)
            if not self.is_trusted:
                _distrust(entry)
            if entry.is_object:
                self._skeletons[entry] = facts["skeleton"]
        _require(_are_distinct([entry.name for entry in entries]) and _are_distinct(arrays), "the list of entries")
        return entries

    def _checkpoint(self, facts: Message) -> Entry | None:
        """A stranger's automatic checkpoints are passed over, since gpuws would act on them unasked."""
        stored = msgspec.convert(facts, _StoredCheckpoint)
        checkpoint = descriptions.checkpoint_from(facts, stored.label, self._entries(stored.entries))
        if self.is_trusted:
            return checkpoint_entry(checkpoint._replace(cell=None))
        plain = Checkpoint(stored.label, stored.moment, None, checkpoint.entries, {}, stored.non_finite)
        return None if checkpoint.is_automatic else checkpoint_entry(plain)

    def carry_over(self, entries: list[Entry], backend_name: str, is_other_machine: bool = False) -> None:
        """Make what is known of these entries fit to be compared here. Each backend has its own checksums."""
        is_other_backend = self.backend_name != backend_name
        for entry in _with_saved(entries):
            _change_signatures(entry, lambda signature: carried_over(signature, is_other_backend, is_other_machine))
        for entry in {*entries, *_with_saved(entries)} if is_other_backend else ():
            entry.checkpoint = entry.checkpoint and entry.checkpoint._replace(checksums=())
            entry.lineage = entry.lineage._replace(pristine=None)
            for member in entry.members:
                member.checksum = None

    def learn_what_is_shared(self, entries: list[Entry]) -> None:
        """Only their skeletons show which objects share parts. One that is damaged matters only if it is wanted."""
        for entry in entries:
            with contextlib.suppress(Error):
                self._read_skeleton(entry)

    def _read_skeleton(self, entry: Entry) -> None:
        """It is still only bytes."""
        if entry not in self._skeletons or entry.recording.skeleton:
            return
        with manifest.checking(self.directory):
            facts = self._files[name := self._skeletons[entry]]
        with contextlib.closing(DataFile(manifest.path_of(self.directory, name, facts.size))) as file:
            skeleton = file.read(0, file.size)
        if hashlib.sha256(skeleton).hexdigest() != facts.sha256:
            raise manifest.damage(file.path, "this file has been altered")
        entry.recording = entry.recording._replace(skeleton=skeleton)

    def open(self, entries: list[Entry]) -> dict[Span, _CheckedBytes]:
        """Checks all that can be checked without reading the data, so that no memory is taken for a bad dump."""
        objects = [entry for entry in _with_saved(entries) if entry.is_object]
        if objects and not self.is_trusted:
            names = format_list(list(dict.fromkeys(entry.name for entry in objects)))
            raise Error(
                f"{names} in {self.directory} is stored as a pickle, which could run any code, and the dump is not "
                "signed with your key. Nothing was restored. If you trust where it came from, add --trust or "
                "trust=True. Plain arrays can be restored by name without that."
            )
        for entry in objects:
            self._read_skeleton(entry)
        archive, found = functools.cache(self._archive), {}
        with manifest.checking(self.directory):
            for span in spans_of(entries):
                buffer, layout = self._buffers[span.block.id], bytes_layout(span.nbytes)
                stored = archive(buffer.file).open_array(buffer.tensor)
                _require(stored.nbytes == span.nbytes, "a size")
                found[span] = _CheckedBytes(stored.file, stored.member, layout, stored.offset, buffer=buffer)
        return found

    def _archive(self, name: str) -> safetensors_file.Archive:
        """The file is closed again, so that any number of them fit the descriptor limit."""
        facts = self._files[name]
        with contextlib.closing(DataFile(manifest.path_of(self.directory, name, facts.size))) as file:
            length = min(int.from_bytes(file.read(0, 8), "little"), safetensors_file.LONGEST_HEADER)
            if hashlib.sha256(file.read(0, 8 + length)).hexdigest() != facts.header:
                raise manifest.damage(file.path, "this file's header has been altered")
            return safetensors_file.Archive(file)

    def copies_of(self, entries: list[Entry]) -> dict[Span, Copied]:
        """What a writer needs to put these entries into another dump, without their ever being in memory."""
        return {span: Copied(stored.write_to, stored.buffer.on_gpu) for span, stored in self.open(entries).items()}


class Loader:
    def __init__(self, backend: LazyBackend, transfers: Transfers, intake: Intake, room: Room) -> None:
        self._backend = backend
        self._transfers = transfers
        self._intake = intake
        self._room = room

    def load(self, dump: Dump, entries: list[Entry]) -> dict[Span, Memory]:
        """New memory for each span of some entries and checkpoints, filled from the dump and checked."""
        backend, buffers = self._backend(), dump.open(entries)
        arrays = set(spans_of(entry for entry in _with_saved(entries) if not entry.is_object))
        devices = {span: self._device_for(stored.buffer, span in arrays) for span, stored in buffers.items()}
        memories: dict[Span, Memory] = {}
        # What an automatic checkpoint shares must not lie on the card, so those choose first.
        for entry in sorted(entries, key=lambda entry: not (entry.checkpoint and entry.checkpoint.is_automatic)):
            new = [span for span in spans_of([entry]) if span not in memories]
            for device in {devices[span] for span in new}:
                sources = [span for span in new if devices[span] == device]
                memories.update(zip(sources, self._allocate(entry, [s.nbytes for s in sources], device), strict=True))
        label = f"restoring {os.path.basename(dump.directory.rstrip(os.sep))}"
        for device in set(devices.values()):
            pairs = [
                (bytes_of(memories[span][0]), stored) for span, stored in buffers.items() if devices[span] == device
            ]
            if device is None and backend.name == "cuda":
                with Progress(label) as progress:
                    for target, stored in pairs:
                        stored.read_into(target, progress)
            else:
                with backend.visiting(device or 0):
                    self._transfers.copier.mover.upload([Pair(*pair) for pair in pairs], label)
        return memories

    def _device_for(self, buffer: manifest.Buffer, is_array: bool) -> int | None:
        """Arrays, and the buffers of objects that were on a GPU, go back to their card, or else on the current one."""
        backend = self._backend()
        if not is_array and not buffer.on_gpu:
            return None
        return backend.cards.index(buffer.card) if buffer.card in backend.cards else backend.current_device()

    def _allocate(self, entry: Entry, sizes: list[int], device: int | None) -> list[Memory]:
        """Each entry gets blocks of its own, so that it can be freed and parked alone."""
        if entry.checkpoint is None:
            return self._intake.allocate_spans(entry.name, sizes, device)
        wanted = [(size, self._backend().card_for(device)) for size in sizes]
        return self._room.allocate(wanted, "RAM" if entry.checkpoint.is_automatic else "anywhere")
