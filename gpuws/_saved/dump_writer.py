"""Writing a dump. Its files have new names, so an older dump in the folder is whole until the manifest is replaced."""

import contextlib
import errno
import hashlib
import itertools
import os
import platform
import re
import shutil
import time
from collections.abc import Callable, Container, Iterator, Mapping
from typing import IO, NamedTuple

import numpy as np

from .._data import safetensors_file
from .._data.direct_writer import Sink, fast_writes, write_bytes
from .._data.mover import HostArray
from .._data.saving import replacing
from .._entries import descriptions
from .._entries.entry import Checkpoint, Entry, Member, spans_of
from .._errors import Error
from .._keeper.protocol import Message
from .._memory.backend import Array, Block, Layout, bytes_layout
from .._memory.dtypes import as_dtype
from .._memory.heap import Span
from .._progress import Progress
from .._units import format_size
from . import manifest
from .saved import bytes_of, gpu_of, saved_copy

_PRIVATE = 0o600


class Copied(NamedTuple):
    """A buffer that comes from another dump."""

    write_to: Callable[[Callable[[memoryview], object]], None]
    on_gpu: bool


def _as_tensor(entry: Entry, member: Member) -> tuple[str, Layout]:
    """The name and layout by which another program should see a span, whose bytes are written as they are."""
    name, layout = entry.name if member.key is None else str(member.key), member.layout
    if member.buffer:
        layout = Layout(member.buffer.shape, as_dtype(member.buffer.dtype), "C")
    if layout.order == "F":
        name, layout = f"{name}.T", Layout(layout.shape[::-1], layout.dtype, "C")
    if layout.dtype == np.complex128:
        layout = Layout((*layout.shape, 2), np.dtype(np.float64), "C")
    if layout.nbytes != member.span.nbytes or not safetensors_file.can_store(layout.dtype):
        layout = bytes_layout(member.span.nbytes)
    return name.encode(errors="replace").decode(), layout


def _make_private_folder(directory: str) -> None:
    """`os.makedirs` would leave the mode of any parents that it makes to the umask."""
    parent = os.path.dirname(directory := os.path.abspath(directory))
    if not os.path.exists(parent):
        _make_private_folder(parent)
    os.makedirs(directory, mode=0o700, exist_ok=True)


def _unused(name: str, taken: Container[str], fold: Callable[[str], str] = str) -> str:
    names = itertools.chain([name], (f"{name}~{number}" for number in itertools.count(2)))
    return next(each for each in names if fold(each) not in taken and each != safetensors_file.METADATA)


@contextlib.contextmanager
def _locked(directory: str) -> Iterator[int]:
    """Another dump into the folder would take this one's files for leftovers."""
    import fcntl  # Windows has none.

    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error("another dump is being written there. Wait for it, or choose another folder.") from None
        except OSError:  # Some network file systems have no locks.
            pass
        yield descriptor
    finally:
        os.close(descriptor)


def remove_files(directory: str, keep: Container[str] = ()) -> None:
    """Remove the data files of dumps, and nothing else."""
    for name in os.listdir(directory):
        if manifest.is_own_file(name) and name not in keep:
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(directory, name))


class DumpWriter:
    """`fetch(source, out)` copies a device array to the host. `copied` has the spans that are on disk."""

    def __init__(
        self,
        directory: str,
        backend_name: str,
        fetch: Callable[[Array, HostArray], object],
        copied: Mapping[Span, Copied] | None = None,
    ) -> None:
        self._copied = copied or {}
        self._directory = directory
        self._fetch = fetch
        self._generation = os.urandom(4).hex()
        self._stems: set[str] = set()
        self._contents = manifest.Contents(backend_name, platform.node(), time.time())
        self._files = self._contents.files
        self._stand_ins: dict[Span, Span] = {}  # Each lies on a block whose id is its buffer's number.
        self._progress = Progress(f"dumping to {os.path.basename(directory.rstrip(os.sep))}")
        self._written = self._total = 0

    def write(self, entries: list[Entry], unmodified: Container[str], share_left_free: float = 0.0) -> int:
        """Return the bytes of data. The entries, of which some may be checkpoints, are mapped and idle."""
        self._total = sum(span.nbytes for span in spans_of(entries))
        try:
            _make_private_folder(self._directory)
            with _locked(self._directory) as directory, self._progress:
                manifest.require_replaceable(self._directory)
                self._require_room(share_left_free)
                self._write_or_clean_up(entries, unmodified)
                os.fsync(directory)
                remove_files(self._directory, keep=self._files)
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = "Make room, or choose another disk." if is_full else "Check the folder and its permissions."
            raise Error(
                f"Cannot dump to {self._directory}: {error.strerror}. {remedy} Any older dump is whole."
            ) from None
        except Error as error:
            raise Error(f"Cannot dump to {self._directory}: {error}") from None
        return self._total

    def _require_room(self, share_left_free: float) -> None:
        size, _, free = shutil.disk_usage(self._directory)
        if size and self._total > free - share_left_free * size:  # Some network file systems report no size.
            reserve = f", of which {share_left_free:.0%} of the disk must stay free" if share_left_free else ""
            raise Error(
                f"it takes {format_size(self._total)}, and the disk has {format_size(free)}{reserve}. Make room."
            )

    def _write_or_clean_up(self, entries: list[Entry], unmodified: Container[str]) -> None:
        path = os.path.join(self._directory, manifest.MANIFEST)
        earlier = os.stat(path).st_ino if os.path.exists(path) else None
        try:
            for entry in sorted(entries, key=lambda entry: entry.born if entry.checkpoint else 0.0):
                if entry.checkpoint:
                    self._contents.checkpoints.append(self._checkpoint(entry.checkpoint))
                else:
                    facts = self._entry(entry, entry.name)
                    self._contents.entries.append(facts | {"unmodified": entry.name in unmodified})
            with self._new_file(manifest.MANIFEST) as file:
                file.write(manifest.seal(self._contents))
        except BaseException:
            # Ctrl-C may land just after the manifest was replaced, and the new files are then the dump.
            if (os.stat(path).st_ino if os.path.exists(path) else None) == earlier:
                remove_files(self._directory, keep=set(os.listdir(self._directory)) - self._files.keys())
            raise

    def _new_file(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Its temporary name is one that the next dump removes, in case this process is killed."""
        return replacing(os.path.join(self._directory, name), _PRIVATE, f"partial.gpuws-{self._generation}.tmp")

    def _checkpoint(self, checkpoint: Checkpoint) -> Message:
        entries = [self._entry(entry, f"checkpoint-{checkpoint.label}-{entry.name}") for entry in checkpoint.entries]
        return {"label": checkpoint.label, **descriptions.checkpoint_facts(checkpoint), "entries": entries}

    def _entry(self, entry: Entry, title: str) -> Message:
        stem = re.sub(r"[^\w.~-]", "_", title, flags=re.ASCII)[:100].lstrip(".") or "_"
        stem = _unused(stem, self._stems, str.lower)  # The file system may ignore case.
        self._stems.add(stem.lower())
        tensors: dict[str, tuple[Span, Layout]] = {}
        for member in entry.members:
            if member.span not in self._stand_ins:
                block = Block(member.span.nbytes, "", id=str(len(self._stand_ins)))
                self._stand_ins[member.span] = Span(block, 0, member.span.nbytes)
                name, layout = _as_tensor(entry, member)
                tensors[_unused(name, tensors)] = member.span, layout
        if tensors:
            self._write_tensors(f"{stem}.gpuws-{self._generation}.safetensors", tensors)
        skeleton = f"{stem}.gpuws-{self._generation}.skeleton" if entry.is_object else None
        if skeleton is not None:
            data = entry.recording.skeleton
            self._files[skeleton] = manifest.File(len(data), sha256=hashlib.sha256(data).hexdigest())
            with self._new_file(skeleton) as file:
                file.write(data)
        return descriptions.saved_facts(saved_copy(entry, self._stand_ins)) | {"skeleton": skeleton}

    def _write_tensors(self, filename: str, tensors: dict[str, tuple[Span, Layout]]) -> None:
        header, order = safetensors_file.header_for({name: layout for name, (_, layout) in tensors.items()})
        size = len(header) + sum(span.nbytes for span, _ in tensors.values())
        self._files[filename] = manifest.File(size, header=hashlib.sha256(header).hexdigest())
        with self._new_file(filename) as file, fast_writes(file, size) as sink:
            sink.write(header)
            checksums = {name: self._write_span(sink, tensors[name][0]) for name in order}
        for name, (span, _) in tensors.items():
            on_gpu = self._copied[span].on_gpu if span in self._copied else gpu_of(span) is not None
            buffer = manifest.Buffer(filename, name, span.nbytes, checksums[name], on_gpu, span.block.card)
            self._contents.buffers.append(buffer)

    def _write_span(self, sink: Sink, span: Span) -> str:
        checksum = manifest.RunningChecksum()

        def on_written(piece: memoryview) -> None:
            checksum.update(piece)
            self._written += piece.nbytes
            self._progress.show(self._written, self._total)

        def write(piece: memoryview) -> None:
            sink.write(piece)
            on_written(piece)

        if span in self._copied:
            self._copied[span].write_to(write)
        elif span.nbytes:
            write_bytes(sink, bytes_of(span), self._fetch, on_written)
        return checksum.text()
