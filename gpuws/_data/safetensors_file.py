"""The .safetensors format, and the index of a sharded checkpoint.

The safetensors library keeps offsets to itself and does not say which tensor a short file cuts off,
so the header, which is JSON, is read here. The tests hold this reader to the library's.
"""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._errors import Error
from .._memory.backend import Layout
from .._memory.dtypes import as_dtype
from .._units import MiB, round_up
from .stored import DataFile, FileExtras, StoredArray, checked_layout

LONGEST_HEADER = 100_000_000  # The safetensors library's own limit.

METADATA = "__metadata__"

_USUAL_METADATA = {"format": "pt"}  # transformers wants a format.
# Each is enough for some 200,000 tensors.
_MOST_HEADER_TOKENS = 2_800_000
_MOST_INDEX_TOKENS = 700_000

_CODES = {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (16, 32, 64)}


def _has_more_tokens_than(most: int, file: DataFile, offset: int, length: int) -> bool:
    """Count the strings, and the commas and opening brackets outside them. Each costs the parser an object."""
    count, is_in_string, carried = 0, False, b""
    for start in range(0, length, MiB):
        text = (carried + file.read(offset + start, min(MiB, length - start))).replace(b"\\\\", b"")
        carried = b"\\" if text.endswith(b"\\") else b""
        pieces = text.replace(b'\\"', b"").split(b'"')
        outside = b"".join(pieces[is_in_string::2])
        count += len(pieces) // 2 + sum(map(outside.count, (b",", b"[", b"{")))
        is_in_string ^= len(pieces) % 2 == 0
        if count > most:
            return True
    return False


def _read_object(file: DataFile, offset: int, length: int, most_tokens: int, what: str) -> dict[str, Any]:
    """Read a JSON header that may be of any size, without letting it fill the memory."""
    if length > LONGEST_HEADER:
        raise file.damage(f"{what} claims {length:,} bytes, and the limit is {LONGEST_HEADER:,}")
    file.require_bytes(offset, length, None)
    if length > most_tokens and _has_more_tokens_than(most_tokens, file, offset, length):
        raise file.refusal(f"{what} has more than {most_tokens:,} parts. Unless it is damaged, split the checkpoint")
    try:
        header = json.loads(file.read(offset, length))
    except (RecursionError, ValueError) as error:
        raise file.damage(f"{what} is not JSON ({error!s:.100})") from None
    except MemoryError:
        raise file.refusal(f"there is not enough RAM to read {what} of {length:,} bytes. Free some") from None
    if not isinstance(header, dict):
        raise file.damage(f"{what} is not a JSON object")
    return header


_CODES |= {"BOOL": "bool", "I8": "int8", "U8": "uint8", "BF16": "bfloat16", "C64": "complex64"}
_CODES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
_CODES |= {"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"}


def is_tensor_file(start: bytes) -> bool:
    """Text has no zero bytes where the top of the header's length would be."""
    return start[8:].lstrip(b" \t\r\n")[:1] == b"{" and b"\0" in start[:8]


class Archive:
    def __init__(self, file: DataFile) -> None:
        self._file = file
        length = int.from_bytes(file.read(0, 8), "little")
        self._start = 8 + length
        self.entries = _read_object(file, 8, length, _MOST_HEADER_TOKENS, "its header")
        if isinstance(metadata := self.entries.pop(METADATA, None), dict):
            texts = {key: value for key, value in metadata.items() if isinstance(value, str)}
            file.extras = FileExtras(dict(item for item in texts.items() if item not in _USUAL_METADATA.items()))
        position, previous = 0, None
        for begin, end, name in sorted((*self._offsets(name), name) for name in self.entries):
            if begin != position:
                cause = f"it overlaps {previous!r:.200}" if begin < position else "unused bytes lie before it"
                raise file.damage(cause, name)
            file.require_bytes(self._start + begin, end - begin, name)
            position, previous = end, name
        if self._start + position != file.size:
            raise file.damage("unused bytes follow its last tensor")

    def _offsets(self, name: str) -> tuple[int, int]:
        match self.entries[name]:
            case {"data_offsets": [int(begin), int(end)], "dtype": str(), "shape": list()} if 0 <= begin <= end:
                return begin, end
        raise self._file.damage("its entry in the header lacks a dtype, a shape or valid offsets", name)

    def open_array(self, name: str) -> StoredArray:
        file, entry, (begin, end) = self._file, self.entries[name], self._offsets(name)
        if entry["dtype"] not in _CODES:
            raise file.refusal(
                f"CuPy cannot hold its dtype, {entry['dtype']:.20}. Convert the checkpoint to BF16 or F16; "
                "--key or key= loads another member alone",
                name,
            )
        layout = checked_layout(file, name, entry["shape"], as_dtype(_CODES[entry["dtype"]]), False)
        if layout.nbytes != end - begin:
            raise file.damage(f"its shape claims {layout.nbytes:,} bytes, but it holds {end - begin:,}", name)
        return StoredArray(file, name, layout, self._start + begin)


def is_index(file: DataFile, start: bytes) -> bool:
    return start.removeprefix(b"\xef\xbb\xbf").lstrip()[:1] == b"{" and b'"weight_map"' in file.read(0, 1 << 16)


class Shards:
    """Each shard is closed once its header is read, so that any number of them fit the descriptor limit."""

    def __init__(self, index: DataFile) -> None:
        self._index = index
        self._archives: dict[str, Archive] = {}
        fields = _read_object(index, 0, index.size, _MOST_INDEX_TOKENS, "the index")
        entries, metadata = fields.pop("weight_map", None), fields.pop("metadata", None)
        if not isinstance(entries, dict):
            raise index.damage("its weight_map is missing, or is not a JSON object")
        self.entries: dict[str, Any] = entries
        if isinstance(metadata, dict) and metadata.keys() - {"total_size"}:
            fields["metadata"] = {key: value for key, value in metadata.items() if key != "total_size"}
        index.extras = FileExtras(index_fields=fields)

    def _add_metadata(self, more: Mapping[str, str]) -> None:
        known = self._index.extras
        clashes = [f"each shard's own {key!r:.60}" for key in more if known.metadata.get(key, more[key]) != more[key]]
        unkept = tuple(dict.fromkeys([*known.unkept, *clashes]))
        self._index.extras = known._replace(metadata={**more, **known.metadata}, unkept=unkept)

    def open_array(self, name: str) -> StoredArray:
        shard = self.entries[name]
        if not isinstance(shard, str) or "\0" in shard or os.path.isabs(shard) or ".." in shard.split("/"):
            raise self._index.damage(f"its shard, {shard!r:.100}, is not a file in the index's directory", name)
        if shard not in self._archives:
            file = DataFile(os.path.join(os.path.dirname(self._index.path), shard))
            try:
                if not is_tensor_file(file.read(0, 64)):
                    raise file.refusal(f"{self._index.path} names it as a shard, but it is not a safetensors file")
                self._archives[shard] = Archive(file)
                self._add_metadata(file.extras.metadata)
            finally:
                file.close()
        if name not in self._archives[shard].entries:
            raise self._index.damage(f"it is not in its shard, {shard}", name)
        return self._archives[shard].open_array(name)


def can_store(dtype: np.dtype[Any]) -> bool:
    return dtype.name in _CODES.values()


def header_for(layouts: Mapping[str, Layout], metadata: Mapping[str, str] | None = None) -> tuple[bytes, list[str]]:
    """Return the header, and the order in which the tensors must follow it: widest first, so that all are aligned."""
    codes = {dtype: code for code, dtype in _CODES.items()}
    header: dict[str, Any] = {METADATA: {**_USUAL_METADATA, **(metadata or {})}} | dict.fromkeys(layouts)
    order, position = sorted(layouts, key=lambda name: -layouts[name].dtype.itemsize), 0
    for name in order:
        shape, dtype, _ = layout = layouts[name]
        if name == METADATA or dtype.name not in codes:
            raise Error(f"{name} ({dtype}) has a name or dtype that safetensors does not allow. Save it as .npz.")
        header[name] = {
            "dtype": codes[dtype.name],
            "shape": shape,
            "data_offsets": [position, position + layout.nbytes],
        }
        position += layout.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text = text.ljust(round_up(len(text), 8))
    return len(text).to_bytes(8, "little") + text, order
