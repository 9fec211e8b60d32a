"""The chunks in one worker's workspace. Each is an ordinary entry, so the keeper holds it when the worker dies."""

import contextlib
import threading
from collections.abc import Collection, Mapping

from .._errors import Error
from .._memory.backend import Array
from .._process import once
from .._workspace.workspace import the_runtime, the_workspace
from . import names
from .directory import Held

_CHECKSUM_RANGE = 1 << 32  # Sums of them must fit the integers in Dask's messages.


class WorkerChunks:
    def __init__(self) -> None:
        self._chunks: dict[str, dict[int, Array]] = {}  # By array. These references own the chunks that are not kept.
        self._computing: dict[tuple[str, int], threading.Lock] = {}
        self._lock = threading.RLock()

    def claim_waiting(self) -> list[tuple[str, int, Held]]:
        """Claim what an earlier process left, and give the array, number and facts of every chunk."""
        ws = the_workspace()
        with self._lock:
            for name in ws:
                if (chunk := names.chunk_called(name)) is not None:
                    with contextlib.suppress(Error):  # One on a card that this worker cannot see goes on waiting.
                        array = ws[name]
                        self._chunks.setdefault(chunk[0], {})[chunk[1]] = array
            return [(id_, n, self.facts(id_, n)) for id_, chunks in self._chunks.items() for n in chunks]

    def facts(self, array_id: str, number: int) -> Held:
        (entry,) = the_runtime().store.require([names.chunk_name(array_id, number)])
        (member,) = entry.members
        return Held(member.layout.nbytes, (member.checksum or 0) % _CHECKSUM_RANGE)

    def get(self, array_id: str, number: int) -> Array | None:
        return self._chunks.get(array_id, {}).get(number)

    def computing(self, array_id: str, number: int) -> threading.Lock:
        """Held while a lost chunk is computed, so that two tasks which miss it compute it once."""
        return self._computing.setdefault((array_id, number), threading.Lock())

    def put(self, array_id: str, number: int, value: Array) -> tuple[Array, Held]:
        with self._lock:
            if (array := self.get(array_id, number)) is None:
                array = the_workspace().declare(names.chunk_name(array_id, number), lambda: value, fresh=True)
                self._chunks.setdefault(array_id, {})[number] = array
            return array, self.facts(array_id, number)

    def mark(self, array_id: str, kept: bool, numbers: Collection[int] | None = None) -> None:
        ws = the_workspace()
        with self._lock:
            (ws.keep if kept else ws.unkeep)(*self._entries(array_id, numbers))

    def drop(self, array_id: str, numbers: Collection[int] | None = None) -> None:
        with self._lock:
            entries, chunks = self._entries(array_id, numbers), self._chunks.get(array_id, {})
            for number in list(chunks) if numbers is None else numbers:
                chunks.pop(number, None)
                self._computing.pop((array_id, number), None)
            if not chunks:
                self._chunks.pop(array_id, None)
            store = the_runtime().store
            with store.transaction():  # Those that nothing else held have left by now.
                store.free([name for name in entries if store.entry(name)])
        the_runtime().settle()

    def follow(self, marks: Mapping[str, bool | None]) -> None:
        """Each array is to be kept, not kept, or for None freed."""
        for array_id, kept in marks.items():
            if kept is None:
                self.drop(array_id)
            else:
                self.mark(array_id, kept)

    def _entries(self, array_id: str, numbers: Collection[int] | None) -> list[str]:
        store = the_runtime().store
        chosen = self._chunks.get(array_id, {}) if numbers is None else numbers
        return [name for number in chosen if store.entry(name := names.chunk_name(array_id, number))]


def worker_chunks() -> WorkerChunks:
    return once("a Dask worker's chunks", WorkerChunks)
