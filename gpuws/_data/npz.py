"""The .npz format: a zip archive of .npy members. Stored members are read in parallel, like any file."""

import contextlib
import functools
import itertools
import re
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .._units import KiB, MiB
from . import npy
from .ring import Bytes, Piece
from .stored import DataFile, FileExtras, StoredArray

MAGICS = (b"PK\3\4", b"PK\5\6")

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_CLUTTER = re.compile(r"/$|^__MACOSX/|(^|/)\.DS_Store$")  # What desktop archivers add.
_MOST_ENTRIES = 250_000
_LONGEST_DIRECTORY = 32 * MiB
_ENCRYPTED = 1
_BEST_DEFLATION = 1032  # No deflated stream grows by more than this factor.
_INFLATED_AT_ONCE = 256 * KiB  # zipfile holds several copies of what it is asked for.
_CRC_POLYNOMIAL = 0xEDB88320
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError, OverflowError, ValueError)


def _product(a: int, b: int) -> int:
    """Of two polynomials modulo CRC-32's, each with its constant term in the top bit."""
    result = 0
    for bit in reversed(range(32)):
        result ^= b if a >> bit & 1 else 0
        b = b >> 1 ^ (_CRC_POLYNOMIAL if b & 1 else 0)
    return result


@functools.lru_cache(maxsize=256)
def _shift(nbytes: int) -> int:
    """What a CRC is multiplied by when `nbytes` follow it."""
    if nbytes <= 1:
        return 1 << (31 - 8 * nbytes)
    half = _shift(nbytes // 2)
    return _product(_product(half, half), _shift(nbytes % 2))


@contextlib.contextmanager
def _reading(file: DataFile, member: str | None) -> Iterator[None]:
    try:
        yield
    except _ZIP_ERRORS as error:
        raise file.damage(f"the archive cannot be read ({error!s:.100})", member) from None


@dataclass(eq=False, kw_only=True)
class _StoredMember(StoredArray):
    header: bytes
    crc: int
    _parts: list[tuple[int, int, int]] = field(default_factory=list)

    def _read(self, start: int, staged: Bytes) -> None:
        super()._read(start, staged)
        self._parts.append((start, staged.size, zlib.crc32(staged.data)))

    def verify(self) -> None:
        super().verify()
        crc = zlib.crc32(self.header)
        for _, nbytes, part in sorted(self._parts):
            crc = _product(crc, _shift(nbytes)) ^ part
        if crc != self.crc:
            raise self.file.damage("its checksum is wrong", self.member)


class _Cursor:
    """A position of its own in a file. ZipFile's members share one, on which some Pythons' threads collide."""

    def __init__(self, file: DataFile, offset: int) -> None:
        self._file, self._offset = file, offset

    def read(self, nbytes: int) -> bytes:
        data = self._file.read(self._offset, nbytes)
        self._offset += len(data)
        return data


@dataclass(eq=False, kw_only=True)
class _DeflatedMember(StoredArray):
    """`offset` is that of the deflated bytes. zipfile checks the CRC with the last one."""

    header: bytes
    entry: zipfile.ZipInfo
    _stream: zipfile.ZipExtFile | None = None

    def runs(self, address: int, most: int) -> Iterator[Iterable[Piece]]:
        yield self._pieces(address, most)

    def _read(self, start: int, staged: Bytes) -> None:
        with _reading(self.file, self.member):
            if self._stream is None:
                cursor: Any = _Cursor(self.file, self.offset)
                self._stream = zipfile.ZipExtFile(cursor, "r", self.entry)
                self._stream.read(len(self.header))
            for begin in range(0, staged.size, _INFLATED_AT_ONCE):
                part = staged[begin : begin + _INFLATED_AT_ONCE]
                if self._stream.readinto(part.data) < part.size:
                    raise self.file.damage("it ends before its array does", self.member)
        if start + staged.size == self.nbytes:
            self._stream = None


def _require_modest_directory(file: DataFile) -> None:
    """ZipFile reads all of it at once, and has no public way to ask its size first."""
    end = getattr(zipfile, "_EndRecData", lambda handle: None)(file.handle)
    count, nbytes = end[4:6] if end else (0, 0)
    if count > _MOST_ENTRIES or _LONGEST_DIRECTORY < nbytes <= file.size:
        raise file.refusal(f"it has over {_MOST_ENTRIES:,} members, or 32 MiB of names. Unless it is damaged, split it")


class Archive:
    def __init__(self, file: DataFile) -> None:
        self._file = file
        with _reading(file, None):
            _require_modest_directory(file)
            self._zip = zipfile.ZipFile(file.handle)
        entries = [entry for entry in self._zip.infolist() if not self._is_clutter(entry)]
        file.extras = FileExtras(comment=self._zip.comment)
        self.entries = {entry.filename.removesuffix(".npy"): entry for entry in entries}
        starts = sorted(entry.header_offset for entry in entries)
        self._ends = dict(itertools.pairwise([*starts, self._zip.start_dir]))
        self._shared_starts = {a for a, b in itertools.pairwise(starts) if a == b}

    def _is_clutter(self, entry: zipfile.ZipInfo) -> bool:
        if not _CLUTTER.search(entry.filename):
            return False
        with contextlib.suppress(RuntimeError, *_ZIP_ERRORS), self._zip.open(entry) as stream:
            return stream.read(len(npy.MAGIC)) != npy.MAGIC  # An array may have such a name too.
        return True

    def _data_offset(self, name: str, entry: zipfile.ZipInfo) -> int:
        file = self._file
        local = file.read(entry.header_offset, _LOCAL_HEADER.size) if entry.header_offset >= 0 else b""
        if len(local) < _LOCAL_HEADER.size or not local.startswith(MAGICS[0]):
            raise file.damage("it is not where the archive's directory says", name)
        offset = entry.header_offset + _LOCAL_HEADER.size + int(sum(_LOCAL_HEADER.unpack(local)[1:]))
        file.require_bytes(offset, entry.compress_size, name)
        if entry.header_offset in self._shared_starts or offset + entry.compress_size > self._ends[entry.header_offset]:
            raise file.damage("it overlaps another part of the archive", name)
        return offset

    def open_array(self, name: str) -> StoredArray:
        file, entry = self._file, self.entries[name]
        is_stored = entry.compress_type == zipfile.ZIP_STORED
        if entry.flag_bits & _ENCRYPTED or not (is_stored or entry.compress_type == zipfile.ZIP_DEFLATED):
            raise file.refusal("it is encrypted, or compressed other than by deflate. Unpack the archive first", name)
        offset = self._data_offset(name, entry)
        with _reading(file, name), self._zip.open(entry) as stream:
            layout, is_swapped, header = npy.read_header(file, name, stream.read)
        claimed = len(header) + layout.nbytes
        held = min(entry.file_size, entry.compress_size * (1 if is_stored else _BEST_DEFLATION))
        if claimed != entry.file_size or claimed > held:
            raise file.damage(f"its header claims {claimed:,} bytes, but it holds {held:,}", name)
        if is_stored:
            return _StoredMember(file, name, layout, offset + len(header), is_swapped, header=header, crc=entry.CRC)
        return _DeflatedMember(file, name, layout, offset, is_swapped, header=header, entry=entry)
