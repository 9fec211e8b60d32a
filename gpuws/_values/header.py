"""The stored form of a skeleton: a mark, a header of plain data, and then the value's pickle."""

import io
import pickle
from typing import Any, NamedTuple

import numpy as np

from .pickling import PROTOCOL, Unloadable

_MARK = b"gpuws skeleton "
_FIRST_LINE = _MARK + b"2\n"  # With the format's version.
_FIRST_LINE_OF_VERSION_1 = _MARK + b"1\n"
# Next comes the generation. Of two skeletons that share objects, the one with the higher has their later state.
_GENERATION = slice(len(_FIRST_LINE), len(_FIRST_LINE) + 8)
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
    # Version 1 lacks the rest.
    storages: tuple[tuple[int, str], ...] = ()  # The region and the id of each of PyTorch's storages.
    container_places: bytes = b""  # The index of each container in the pickle's memo, packed.
    container_ids: bytes = b""
    writable_files: tuple[str, ...] = ()  # Those that it maps for writing. Their contents are in no buffer.

    def containers(self) -> dict[int, int]:
        """The id of each container, by its index in the memo."""
        places = np.frombuffer(self.container_places, "<u4").tolist()
        return dict(zip(places, np.frombuffer(self.container_ids, "<u8").tolist(), strict=True))

    def with_containers(self, places: list[int], ids: list[int]) -> "Header":
        packed = np.array(places, "<u4").tobytes(), np.array(ids, "<u8").tobytes()
        return self._replace(container_places=packed[0], container_ids=packed[1])

    def without_ids(self) -> "Header":
        """What is loaded with this neither uses live objects nor displaces them."""
        return self._replace(nodes=[None] * len(self.nodes), storages=()).with_containers([], [])

    def ids(self) -> set[str | int]:
        """Those of all the objects that another skeleton may have too."""
        return {*filter(None, self.nodes), *np.frombuffer(self.container_ids, "<u8").tolist()}


class _PlainUnpickler(pickle.Unpickler):
    """Runs no code, so a header may be read before its skeleton is trusted."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError


def join(header: Header, body: bytes) -> bytes:
    stream = io.BytesIO()
    stream.write(_FIRST_LINE.ljust(_GENERATION.stop, b"\0"))
    pickler = pickle.Pickler(stream, PROTOCOL)
    pickler.fast = True  # Without a memo, equal headers give equal bytes.
    pickler.dump(header._asdict())
    return stream.getvalue() + body


def split(skeleton: bytes) -> tuple[Header, io.BytesIO]:
    stream = io.BytesIO(skeleton)
    first_line = stream.readline(len(_MARK) + 10)
    if first_line == _FIRST_LINE:
        stream.seek(_GENERATION.stop)
    elif first_line != _FIRST_LINE_OF_VERSION_1:
        raise Unloadable(TOO_NEW if first_line.startswith(_MARK) else _DAMAGED)
    try:
        return Header(**_PlainUnpickler(stream).load()), stream
    except Exception:
        raise Unloadable(_DAMAGED) from None


def header_of(skeleton: bytes) -> Header:
    """An empty one for a skeleton that cannot be read. Loading that skeleton says what is wrong with it."""
    try:
        return split(skeleton)[0]
    except Unloadable:
        return Header([], [], [], [], [], None)


def generation_in(skeleton: bytes) -> int:
    return int.from_bytes(skeleton[_GENERATION], "little") if skeleton.startswith(_FIRST_LINE) else 0


def with_generation(skeleton: bytes, generation: int) -> bytes:
    """For a skeleton of the present version."""
    if generation_in(skeleton) == generation:
        return skeleton
    return b"".join([_FIRST_LINE, generation.to_bytes(8, "little"), memoryview(skeleton)[_GENERATION.stop :]])
