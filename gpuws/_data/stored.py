"""A data file, the arrays that lie in it, and what else it holds."""

import contextlib
import functools
import math
import os
import stat
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, TypeGuard

import numpy as np

from .._errors import Error
from .._memory import dtypes
from .._memory.backend import Layout
from .._memory.system import absolute_path, file_version
from .._units import format_list, format_size, printable
from .ring import Bytes, Piece

_MOST_DIMENSIONS = 64


class FileExtras(NamedTuple):
    """What a file holds besides its arrays."""

    metadata: Mapping[str, str] = {}  # Of a safetensors header, or of all the shards' together.
    index_fields: Mapping[str, Any] = {}  # Those of an index, but for its weight map.
    comment: bytes = b""  # Of a zip archive.
    unkept: tuple[str, ...] = ()  # Descriptions of what no save can keep.

    def __bool__(self) -> bool:
        return any(map(len, self))

    def lost_in(self, keeps_metadata: bool, keeps_index: bool, keeps_comment: bool) -> list[str]:
        lost = list(self.unkept)
        if self.metadata and not keeps_metadata:
            lost.append(f"the metadata ({format_list(list(self.metadata))})")
        if self.index_fields and not keeps_index:
            inner = self.index_fields.get("metadata", {})
            names = [*inner, *(name for name in self.index_fields if name != "metadata")]
            lost.append(f"the index's fields ({format_list(names)})")
        if self.comment and not keeps_comment:
            lost.append("the archive's comment")
        return lost


class Inventory(NamedTuple):
    members: list[str]
    extras: FileExtras


class MissingFile(Error, FileNotFoundError):
    pass


class DataFile:
    """A regular file as it was when it was opened. Once closed, it is opened again for each read."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.extras = FileExtras()  # The reader of its format fills this in.
        self._absolute = absolute_path(path)
        self._seeking = threading.Lock()
        try:
            facts = os.stat(path)
            if not stat.S_ISREG(facts.st_mode):  # Opening a pipe would wait for a writer.
                raise self.refusal("it is not a regular file. Give the path of a .npy, .npz or .safetensors file")
            self.handle: BinaryIO = open(path, "rb", buffering=0)  # noqa: SIM115
        except FileNotFoundError:
            where = "" if os.path.isabs(path) else f" The working directory is {os.getcwd()}."
            raise MissingFile(f"Cannot load {printable(path)}: there is no such file. Check the path.{where}") from None
        except OSError as error:
            raise self.refusal(f"{error.strerror}. Check the path and its permissions") from None
        self.size = facts.st_size
        self._version = file_version(facts)

    def close(self) -> None:
        self.handle.close()

    def refusal(self, cause: str, member: str | None = None) -> Error:
        what = self.path if member is None else f"{member!r:.200} from {self.path}"
        is_ended = cause.endswith(".") or "\n" in cause  # A line of its own is code to be copied.
        return Error(f"Cannot load {printable(what)}: {cause}{'' if is_ended else '.'}")

    def damage(self, cause: str, member: str | None = None) -> Error:
        return self.refusal(f"{cause}. The file is damaged or incomplete: copy or save it again", member)

    def require_bytes(self, offset: int, nbytes: int, member: str | None) -> None:
        if offset + nbytes > self.size:
            claimed, held = nbytes, max(self.size - offset, 0)
            raise self.damage(f"its header claims {claimed:,} bytes, but only {held:,} are there", member)

    def read(self, offset: int, nbytes: int) -> bytes:
        """At most `nbytes`."""
        buffer = bytearray(max(min(nbytes, self.size - offset), 0))
        self.read_into(offset, buffer)
        return bytes(buffer)

    def read_into(self, offset: int, buffer: Any) -> None:
        unread = memoryview(buffer)
        try:
            with self._opened() as handle:
                while unread:
                    count = self._read_at(handle, offset, unread)
                    if not count:
                        raise self._changed()
                    unread, offset = unread[count:], offset + count
        except OSError as error:
            raise self.refusal(f"{error.strerror}. Check the disk, and try again") from None

    def _opened(self) -> contextlib.AbstractContextManager[BinaryIO]:
        return open(self._absolute, "rb", buffering=0) if self.handle.closed else contextlib.nullcontext(self.handle)

    def _read_at(self, handle: Any, offset: int, buffer: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(handle.fileno(), [buffer], offset)
        with self._seeking:
            handle.seek(offset)
            return int(handle.readinto(buffer))

    def _changed(self) -> Error:
        return self.refusal("it changed while it was being read. Try again when it has been written")

    def require_unchanged(self) -> None:
        """Otherwise a declaration would record the new file beside the old data."""
        with contextlib.suppress(OSError):
            if file_version(os.stat(self._absolute)) == self._version:
                return
        raise self._changed()


def checked_layout(file: DataFile, member: str | None, shape: Any, dtype: np.dtype[Any], is_fortran: bool) -> Layout:
    if dtype.hasobject:
        raise file.refusal(
            f"its dtype is {dtype!s:.200}, so it holds a pickle, which could run any code. If you trust the file, "
            "read it with np.load(..., allow_pickle=True) and save a numeric array",
            member,
        )
    if not dtypes.is_float8(dtype) and (remedy := dtypes.remedy_for(dtype)):
        others = "" if member is None else " --key or key= loads another member alone."
        raise file.refusal(f"a GPU cannot hold its dtype, {dtype!s:.200}. {remedy}{others}", member)
    is_list = isinstance(shape, list | tuple) and len(shape) <= _MOST_DIMENSIONS
    if not is_list or any(type(n) is not int or n < 0 for n in shape):
        raise file.damage(f"its shape is {shape!r:.100}", member)
    if (nbytes := math.prod(filter(None, shape)) * dtype.itemsize) >> 63:
        raise file.damage(f"its shape claims more than {format_size(min(nbytes, 1 << 63))}", member)
    return Layout(tuple(shape), dtype if dtype.isnative else dtype.newbyteorder("="), "F" if is_fortran else "C")


@dataclass(eq=False)
class StoredArray:
    """Its bytes lie at `offset` in the layout's own order."""

    file: DataFile
    member: str | None
    layout: Layout
    offset: int
    is_swapped: bool = False

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    def runs(self, address: int, most: int) -> Iterator[Iterable[Piece]]:
        return ((piece,) for piece in self._pieces(address, most))

    def _pieces(self, address: int, most: int) -> Iterator[Piece]:
        for start in range(0, self.nbytes, most):
            yield Piece(address + start, min(most, self.nbytes - start), functools.partial(self._fill, start))

    def _fill(self, start: int, staged: Bytes) -> None:
        self._read(start, staged)
        if self.is_swapped:
            staged.view(self.layout.dtype).byteswap(inplace=True)

    def _read(self, start: int, staged: Bytes) -> None:
        self.file.read_into(self.offset + start, staged)

    def verify(self) -> None:
        """Called when every piece has been read."""
        self.file.require_unchanged()


def is_stored(value: object) -> TypeGuard[StoredArray]:
    """By name, because after a reload the workspace and the magics each have a class of their own."""
    return any(kind.__module__ == __name__ and kind.__name__ == "StoredArray" for kind in type(value).__mro__)
