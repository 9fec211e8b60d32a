"""The stored form of a skeleton: a mark, a header of plain data, and then the value's pickle."""

import io
import pickle
from typing import NamedTuple

from .steps import PROTOCOL, Unloadable

_MARK = b"gpuws skeleton "
_FIRST_LINE = _MARK + b"1\n"  # With the format's version.
_DAMAGED = "Its stored pickle is damaged. Declare it again."
TOO_NEW = "A newer gpuws stored it. Upgrade gpuws to load it."


class Header(NamedTuple):
    """The pickle refers to nodes and regions by their positions here, which are known only once it is written."""

    nodes: list[str | None]  # None for an object that pickling made.
    regions: list[tuple[int, int, int]]  # Memory, offset and size. The buffers come first, then the small memories.
    buffer_sizes: list[int]
    small_memories: list[bytes]
    small_nodes: list[str]  # The arrays that lie in those.
    root_node: str | None


def join(header: Header, body: bytes) -> bytes:
    return b"".join([_FIRST_LINE, pickle.dumps(header._asdict(), PROTOCOL), body])


def split(skeleton: bytes) -> tuple[Header, io.BytesIO]:
    stream = io.BytesIO(skeleton)
    first_line = stream.readline(len(_MARK) + 10)
    if first_line != _FIRST_LINE:
        raise Unloadable(TOO_NEW if first_line.startswith(_MARK) else _DAMAGED)
    try:
        fields = pickle.load(stream)
        return Header(*(fields[name] for name in Header._fields)), stream
    except Exception:
        raise Unloadable(_DAMAGED) from None
