"""Reading a dump: what it holds, and then its buffers, each checked before anything is restored."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._data import safetensors_file
from .._data.mover import Mover, Pair
from .._data.ring import Bytes, Piece
from .._data.stored import DataFile, StoredArray
from .._entries import descriptions
from .._entries.entry import Checkpoint, Entry, spans_of
from .._entries.signature import Signature, carried_over
from .._errors import Error
from .._keeper.protocol import Message
from .._memory import dtypes
from .._memory.backend import DISK_CARD, Block, bytes_layout
from .._memory.heap import Span
from .._progress import Progress
from .._units import MiB, format_list
from . import manifest
from .dump_writer import Copied, machine_name
from .saved import bytes_of, gpu_of

_PIECE_BYTES = 16 * MiB
_LONGEST_NAME = 256


@dataclass(eq=False)
class _CheckedBytes(StoredArray):
    checksum: str = ""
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
        if manifest.checksum_text(sum(self._sums)) != self.checksum:
            raise manifest.damage(self.file.path, f"{self.member!r:.100} in this file has been altered")


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"{what} is not as it should be")


def _are_texts(*values: object) -> bool:
    return all(type(value) is str for value in values)


def _are_distinct(values: Sequence[object]) -> bool:
    return len(set(values)) == len(values)


def _check_signature(signature: Signature) -> None:
    stamps = (text for table in (signature.files, signature.watched or {}) for item in table.items() for text in item)
    _require(_are_texts(signature.text, *stamps), "a declaration")
    for fingerprint in signature.inputs.values():
        _require(_are_texts(*fingerprint[:4], *fingerprint[6:]), "an input")


def _check_entry(entry: Entry) -> None:
    """A manifest that anyone could have written must not leave an entry that fails later."""
    origin, keys = entry.origin, [member.key for member in entry.members]
    _require(_are_texts(entry.name, entry.id, origin.module) and 0 < len(entry.name) <= _LONGEST_NAME, "a name")
    _require(all(len(read) == 2 and _are_texts(*read) for read in origin.reads), "what an entry reads")
    _require(entry.out_of_date is None or _are_texts(entry.out_of_date.reason), "a reason")
    if origin.signature is not None:
        _check_signature(origin.signature)
    for member in entry.members:
        shape, dtype, order = member.layout
        _require(len(shape) <= 64 and all(type(n) is int and 0 <= n < 2**62 for n in shape), "a shape")
        _require(order in ("C", "F") and dtype.isnative and not dtypes.remedy_for(dtype), "a layout")
        _require(type(member.start) is int and member.span.offset == 0, "a place")
        _require(
            member.span.nbytes == member.span.block.size and bool(member.buffer) == bool(entry.is_object), "a buffer"
        )
        _require(entry.is_object or member.layout.nbytes == member.span.nbytes, "an array's size")
    is_dict = all(type(key) in (str, int) for key in keys) and _are_distinct(keys)
    _require(entry.is_object or keys == [None] or is_dict, "a key")


def _change_signatures(entry: Entry, change: Callable[[Signature], Signature]) -> None:
    entry.origin = entry.origin._replace(signature=entry.origin.signature and change(entry.origin.signature))
    if entry.is_object:
        lineage = entry.lineage
        entry.lineage = lineage._replace(wrappings=tuple(map(change, lineage.wrappings)))


def _distrust(entry: Entry) -> None:
    entry.origin = entry.origin._replace(source=None)  # %gpu refresh would run the text of a declaration that has one.
    _change_signatures(entry, lambda signature: signature._replace(draws=None, defaults=None))


def with_saved(entries: Iterable[Entry]) -> list[Entry]:
    """These, with what each checkpoint holds in its place."""
    return [each for entry in entries for each in (entry.checkpoint.entries if entry.checkpoint else [entry])]


class Dump:
    """The spans of its entries stand for its buffers, and have no memory."""

    def __init__(self, directory: str, trust: bool) -> None:
        found = manifest.read(directory)
        self.directory = directory
        self.is_trusted = trust or found.is_own
        self._skeletons: dict[Entry, str] = {}
        with manifest.checking(directory):
            contents = self._contents = found.contents
            self.backend_name = str(contents["backend"])
            self.is_from_other_machine = contents["machine"] != machine_name()
            self._buffers = {str(number): facts for number, facts in enumerate(contents["buffers"])}
            _require(all(type(facts["nbytes"]) is int for facts in self._buffers.values()), "a size")
            blocks = {id_: Block(facts["nbytes"], DISK_CARD, id=id_) for id_, facts in self._buffers.items()}
            self._spans = descriptions.SpanTable(blocks)
            self.entries = self._entries(contents["entries"])
            self.unmodified = {facts["name"] for facts in contents["entries"] if facts["unmodified"]}
            self.checkpoints = list(map(self._checkpoint, contents["checkpoints"]))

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

    def carry_over(self, entries: list[Entry], backend_name: str, is_other_machine: bool = False) -> None:
        """Make what is known of these entries fit to be compared here. Each backend has its own checksums."""
        is_other_backend = self.backend_name != backend_name
        for entry in entries if is_other_backend else ():
            entry.checkpoint = entry.checkpoint and entry.checkpoint._replace(checksums=())
        for entry in with_saved(entries):
            _change_signatures(entry, lambda signature: carried_over(signature, is_other_backend, is_other_machine))
            for member in entry.members if is_other_backend else ():
                member.checksum = None
            if entry.is_object and is_other_backend:
                entry.lineage = entry.lineage._replace(pristine=None)

    def _checkpoint(self, facts: Message) -> Checkpoint:
        checkpoint = descriptions.checkpoint_from(facts, facts["label"], self._entries(facts["entries"]))
        _require(_are_texts(checkpoint.label) and checkpoint.entries and 0 < checkpoint.moment < 2**33, "a checkpoint")
        _require(all(type(worst) is int for worst in checkpoint.non_finite.values()), "a checkpoint")
        distrusted = checkpoint._replace(random_state={}, checksums=(), notes={})
        return (checkpoint if self.is_trusted else distrusted)._replace(cell=None)

    def is_on_gpu(self, span: Span) -> bool:
        return bool(self._buffers[span.block.id].get("on_gpu"))

    def card_of(self, span: Span) -> object:
        """Where the buffer was, if the dump says."""
        return self._buffers[span.block.id].get("card")

    def copies_of(self, entries: list[Entry]) -> dict[Span, Copied]:
        """What a writer needs to put these entries into another dump, without their ever being in memory."""
        self.read_skeletons(entries := with_saved(entries))
        buffers = self.open_buffers(entries).items()
        return {span: Copied(stored.write_to, self.is_on_gpu(span)) for span, stored in buffers}

    def _path(self, name: Any) -> tuple[str, Message]:
        facts = self._contents["files"].get(name, {})
        return manifest.path_of(self.directory, name, facts.get("size")), facts

    def read_skeletons(self, entries: list[Entry]) -> None:
        """Give the objects among them their skeletons, which are still only bytes."""
        objects = [entry for entry in entries if entry.is_object]
        if objects and not self.is_trusted:
            names = format_list(list(dict.fromkeys(entry.name for entry in objects)))
            raise Error(
                f"{names} in {self.directory} is stored as a pickle, which could run any code, and the dump is not "
                "signed with your key. Nothing was restored. If you trust where it came from, add --trust or "
                "trust=True. Plain arrays can be restored by name without that."
            )
        for entry in objects:
            self._read_skeleton(entry)

    def learn_what_is_shared(self, entries: list[Entry]) -> None:
        """Only their skeletons show which objects share parts. One that is damaged matters only if it is wanted."""
        for entry in entries:
            with contextlib.suppress(Error):
                self._read_skeleton(entry)

    def _read_skeleton(self, entry: Entry) -> None:
        if not entry.is_object or entry.checkpoint or entry.recording.skeleton:
            return
        with manifest.checking(self.directory):
            path, facts = self._path(self._skeletons[entry])
        with contextlib.closing(DataFile(path)) as file:
            skeleton = file.read(0, file.size)
        if hashlib.sha256(skeleton).hexdigest() != facts.get("sha256"):
            raise manifest.damage(path, "this file has been altered")
        entry.recording = entry.recording._replace(skeleton=skeleton)

    def open_buffers(self, entries: list[Entry]) -> dict[Span, _CheckedBytes]:
        """Checks all that can be checked without reading the data, so that no memory is taken for a bad dump."""
        archives: dict[str, safetensors_file.Archive] = {}
        found = {}
        with manifest.checking(self.directory):
            for span in spans_of(entries):
                facts = self._buffers[span.block.id]
                if facts["file"] not in archives:
                    archives[facts["file"]] = self._archive(facts["file"])
                stored = archives[facts["file"]].open_array(facts["tensor"])
                _require(stored.nbytes == span.nbytes, "a size")
                layout = bytes_layout(span.nbytes)
                found[span] = _CheckedBytes(
                    stored.file, stored.member, layout, stored.offset, checksum=facts["checksum"]
                )
        return found

    def _archive(self, name: str) -> safetensors_file.Archive:
        """The file is closed again, so that any number of them fit the descriptor limit."""
        path, facts = self._path(name)
        with contextlib.closing(DataFile(path)) as file:
            length = min(int.from_bytes(file.read(0, 8), "little"), safetensors_file.LONGEST_HEADER)
            if hashlib.sha256(file.read(0, 8 + length)).hexdigest() != facts["header"]:
                raise manifest.damage(path, "this file's header has been altered")
            return safetensors_file.Archive(file)

    def read(self, buffers: Mapping[Span, _CheckedBytes], targets: Mapping[Span, Span], mover: Mover) -> None:
        """The targets are on the current device, or in host memory."""
        label, uploads = f"restoring {os.path.basename(self.directory.rstrip(os.sep))}", []
        with Progress(label) as progress:
            for span, stored in buffers.items():
                if gpu_of(targets[span]) is None and mover.backend.name == "cuda":
                    stored.read_into(bytes_of(targets[span]), progress)
                else:
                    uploads.append(Pair(bytes_of(targets[span]), stored))
        mover.upload(uploads, label)
