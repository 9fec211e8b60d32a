"""The .npy format. NumPy writes the headers, and reads all but the usual ones."""

import io
import re
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from .._memory.backend import Layout
from .._units import plural
from .stored import DataFile, FileExtras, StoredArray, checked_layout

MAGIC = npy_format.MAGIC_PREFIX
LONGEST_HEADER = 10_000  # NumPy's own limit: it parses the header as Python.
# What np.save writes for numbers. NumPy's reader takes longer over it than a small array takes to load.
_USUAL = re.compile(
    rb"\{'descr': '([<>|][biufc]\d+)', 'fortran_order': (True|False), "
    rb"'shape': \((|[1-9]\d*,|[1-9]\d*(?:, [1-9]\d*)+)\), \} *\n"
)
_LENGTH_BYTES = {b"\1\0": 2, b"\2\0": 4, b"\3\0": 4}


def _parse(text: bytes, is_version_1: bool) -> tuple[Any, bool, np.dtype[Any]]:
    if usual := _USUAL.fullmatch(text, 2 if is_version_1 else 4):
        return tuple(map(int, usual[3].replace(b",", b" ").split())), usual[2] == b"True", np.dtype(usual[1].decode())
    # Version 3 differs from 2 only in how it encodes the names of fields, which a GPU cannot hold anyway.
    read = npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
    if b"L" not in text:
        return read(io.BytesIO(text))
    # NumPy warns if Python 2 wrote the header, which it reads correctly anyway.
    with warnings.catch_warnings(action="ignore"):
        return read(io.BytesIO(text))


def read_header(file: DataFile, member: str | None, read: Callable[[int], bytes]) -> tuple[Layout, bool, bytes]:
    """Return the layout, whether the bytes are swapped, and the header itself. `read` goes on where it stopped."""
    start = read(len(MAGIC) + 2)
    if not start.startswith(MAGIC):
        raise file.refusal("it is not an array in the .npy format. --key or key= loads another member alone", member)
    width = _LENGTH_BYTES.get(start[len(MAGIC) :])
    if width is None:
        raise file.damage(f"its .npy version is {tuple(start[len(MAGIC) :])}, not 1, 2 or 3", member)
    text = read(width)
    if (length := int.from_bytes(text, "little")) > LONGEST_HEADER:
        raise file.damage(f"its header claims {length:,} bytes, and the limit is {LONGEST_HEADER:,}", member)
    text += read(length)
    try:
        shape, is_fortran, dtype = _parse(text, width == 2)
    except Exception as error:  # Python's parser has many ways to fail.
        raise file.damage(f"its header cannot be read ({error!s:.100})", member) from None
    return checked_layout(file, member, shape, dtype, is_fortran), not dtype.isnative, start + text


def open_array(file: DataFile) -> StoredArray:
    layout, is_swapped, header = read_header(file, None, io.BytesIO(file.read(0, 12 + LONGEST_HEADER)).read)
    file.require_bytes(len(header), layout.nbytes, None)
    if rest := file.size - len(header) - layout.nbytes:  # Calling np.save twice on one open file does this.
        file.extras = FileExtras(unkept=(f"the {plural(rest, 'byte')} after the first array",))
    return StoredArray(file, None, layout, len(header), is_swapped)


def header_for(layout: Layout) -> bytes:
    buffer = io.BytesIO()
    fields = {"descr": layout.dtype.str, "fortran_order": layout.order == "F", "shape": layout.shape}
    npy_format.write_array_header_1_0(buffer, fields)
    return buffer.getvalue()
