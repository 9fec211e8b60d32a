"""Writing arrays to a file, so that it holds either all of the old contents or all of the new."""

import contextlib
import errno
import json
import os
import re
import shutil
import stat
import sys
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np

from .._errors import Error
from .._memory.backend import Array, Layout, layout_of, piece_indices
from .._memory.dtypes import is_bfloat16, is_float8
from .._memory.system import file_version
from .._progress import Progress
from .._units import MiB, format_size, printable
from . import npy, safetensors_file, shards
from .direct_writer import Fetch, Sink, fast_writes, write_bytes
from .shards import INDEX_ENDING, INDEX_SUFFIX
from .stored import FileExtras

SUFFIXES = (".npy", ".npz", ".safetensors", INDEX_SUFFIX)

_PIECE_BYTES = 32 * MiB
# Hugging Face's cache, like others, names a blob by the hash of its contents, and every snapshot links to it.
_BLOB = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def suffix_of(path: str) -> str:
    if INDEX_ENDING.search(path):
        return INDEX_SUFFIX
    suffix = next((suffix for suffix in SUFFIXES if path.lower().endswith(suffix)), None)
    if suffix is None:
        raise Error(
            f"Cannot save {printable(path)}: its suffix names no format. End it in one of {', '.join(SUFFIXES)}."
        )
    return suffix


def stem_of(path: str) -> str:
    filename = os.path.basename(path)
    ending = INDEX_ENDING.search(filename)
    return filename[: ending.start() if ending else -len(suffix_of(path))]


def _target_of(path: str) -> str:
    """Write through a link, as open() would. But an index must lie beside its shards, and a blob is shared."""
    directory, filename = os.path.split(path)
    real = os.path.realpath(path)
    if suffix_of(path) == INDEX_SUFFIX or _BLOB.fullmatch(os.path.basename(real)):
        return os.path.join(os.path.realpath(directory), filename)
    return real


def _unnamed_file(directory: str) -> IO[bytes] | None:
    """Where the system offers one, a save that is killed leaves nothing behind."""
    with contextlib.suppress(OSError):
        if sys.platform == "linux" and os.path.isdir("/proc/self/fd"):
            unnamed = getattr(os, "O_TMPFILE", 0o20000000 | os.O_DIRECTORY)  # conda's Python lacks the name.
            return open(os.open(directory, unnamed | os.O_WRONLY, 0o666), "wb")
    return None


@contextlib.contextmanager
def replacing(path: str, mode: int | None = None, temporary_name: str | None = None) -> Iterator[IO[bytes]]:
    """A file that appears at `path` only once it is whole and synced. `mode` is for one that is not there yet."""
    directory = os.path.dirname(path)
    with contextlib.suppress(FileNotFoundError):
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode) or not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, "it exists, and is not a writable file")
    temporary = os.path.join(directory, temporary_name or f".gpuws-{os.urandom(6).hex()}.tmp")
    unnamed = _unnamed_file(directory)
    try:
        with unnamed or open(temporary, "xb") as file:
            if mode is not None:
                os.chmod(file.fileno() if unnamed else temporary, stat.S_IMODE(mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
            # os.link follows the /proc link to the unnamed file only if it is given a directory descriptor.
            if unnamed:
                os.link(f"/proc/self/fd/{file.fileno()}", temporary, src_dir_fd=file.fileno())
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


class Saver:
    """`extras` is written as far as it can be."""

    def __init__(self, path: str, arrays: Mapping[str, Array], fetch: Fetch, extras: FileExtras) -> None:
        self._path = path
        self._target = _target_of(path)
        self._extras = extras
        self._arrays = arrays
        self._fetch = fetch
        self._total = sum(array.nbytes for array in arrays.values())
        self._written = 0
        self._buffer = np.empty(min(self._total, _PIECE_BYTES), np.uint8)
        self._progress = Progress(f"saving {printable(os.path.basename(path))}")

    def losses(self) -> list[str]:
        """The parts of the extras for which this format has no place."""
        suffix = suffix_of(self._path)
        return self._extras.lost_in(suffix in (".safetensors", INDEX_SUFFIX), suffix == INDEX_SUFFIX, suffix == ".npz")

    def save(self, compress: bool, shard_bytes: int) -> None:
        path, suffix = printable(self._path), suffix_of(self._path)
        try:
            if suffix == INDEX_SUFFIX:
                shards.clear_up_after_killed_saves(os.path.dirname(self._target))
            size, _, free = shutil.disk_usage(os.path.dirname(self._target))
            if size and self._total > free and not compress:  # Some network file systems report no size.
                raise Error(f"it takes {format_size(self._total)}, and the disk has {format_size(free)}. Make room.")
            with self._progress:
                if suffix == INDEX_SUFFIX:
                    self._write_shards(shard_bytes)
                elif suffix == ".safetensors":
                    self._write_tensors(self._target, list(self._arrays))
                else:
                    self._write_numpy(suffix == ".npz", compress)
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = "Make room, or choose another disk." if is_full else "Check its directory and permissions."
            raise Error(f"Cannot save {path}: {error.strerror}. {remedy} Any old file is unchanged.") from None
        except Error as error:
            raise Error(f"Cannot save {path}: {error}") from None

    def _write_data(self, file: Sink, array: Array) -> None:
        """In C order and native byte order."""
        if array.size and array.flags.c_contiguous and array.dtype.isnative:
            write_bytes(file, array.reshape(-1).view(np.uint8), self._fetch, self._count)
            return
        for index in piece_indices(array.shape, array.nbytes, _PIECE_BYTES) if array.size else ():
            part = array[index]
            self._fetch(part, np.ndarray(part.shape, layout_of(part).dtype, self._buffer))
            file.write(self._buffer[: part.nbytes].data)
            self._count(self._buffer[: part.nbytes].data)

    def _count(self, piece: memoryview) -> None:
        self._written += piece.nbytes
        self._progress.show(self._written, self._total)

    def _write_npy(self, file: Sink, array: Array) -> None:
        layout = layout_of(array)
        file.write(npy.header_for(layout))
        self._write_data(file, array.T if layout.order == "F" else array)

    def _write_numpy(self, is_archive: bool, compress: bool) -> None:
        for name, array in self._arrays.items():
            if is_bfloat16(array.dtype) or is_float8(array.dtype):
                raise Error(f"{name} is {array.dtype}, which NumPy's formats cannot record. Save it as .safetensors.")
        with replacing(self._target) as file:
            if not is_archive:
                with fast_writes(file, self._total) as sink:
                    return self._write_npy(sink, *self._arrays.values())
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED) as archive:
                archive.comment = self._extras.comment
                for name, array in self._arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        self._write_npy(member, array)

    def _layouts(self, names: list[str]) -> dict[str, Layout]:
        return {name: layout_of(self._arrays[name]) for name in names}

    def _write_tensors(self, path: str, names: list[str]) -> None:
        header, order = safetensors_file.header_for(self._layouts(names), self._extras.metadata)
        with replacing(path) as file, fast_writes(file, sum(self._arrays[name].nbytes for name in names)) as sink:
            sink.write(header)
            for name in order:
                self._write_data(sink, self._arrays[name])

    def _write_shards(self, shard_bytes: int) -> None:
        """The shards get new names, so the old index and its shards are whole until the index is replaced."""
        safetensors_file.header_for(self._layouts(list(self._arrays)))  # Refuse before anything is written.
        groups: list[list[str]] = []
        filled = 0
        for name, array in self._arrays.items():
            if not groups or filled + array.nbytes > shard_bytes:
                groups, filled = [*groups, []], 0
            groups[-1].append(name)
            filled += array.nbytes
        directory, filename = os.path.split(self._target)
        stem, mark = stem_of(filename), os.urandom(4).hex()
        new = {f"{stem}-{n:05}-of-{len(groups):05}-{mark}.safetensors": names for n, names in enumerate(groups, 1)}
        old = {
            name for name in shards.named_by(self._target) if shards.OWN_SHARD.fullmatch(name) and name.startswith(stem)
        }
        old -= shards.in_use(directory, but_for=filename)
        before = _identity(self._target)
        with shards.journal(directory, mark, [*new, *old]):
            try:
                for shard, names in new.items():
                    self._write_tensors(os.path.join(directory, shard), names)
                with replacing(self._target) as file:
                    file.write(self._index({name: shard for shard, names in new.items() for name in names}))
            finally:
                # The disk says whether the index was replaced, because Ctrl-C may come just after the replacement.
                shards.remove(directory, new if _identity(self._target) == before else old)

    def _index(self, weight_map: dict[str, str]) -> bytes:
        fields = self._extras.index_fields
        metadata = {**fields.get("metadata", {}), "total_size": self._total}
        return json.dumps({**fields, "metadata": metadata, "weight_map": weight_map}, indent=2).encode()


def _identity(path: str) -> tuple[int, int, int] | None:
    with contextlib.suppress(FileNotFoundError):
        return file_version(os.lstat(path))
    return None
